"""Masks as PNG, TIFF or JPEG pictures."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dicomprep.labels.masks.label_maps import whole_labels
from dicomprep.labels.masks.mask_file import Choose, MaskFile, Section, Structure
from dicomprep.labels.masks.storage import Piece
from dicomprep.labels.match import PlacementError
from dicomprep.space.raster import Mask

_MOST_LABELS = 100
_LEAST_BLENDED = 32  # a picture whose brightest value is below this holds labels, however they lie
_JPEG_NOISE = 16  # by which ringing may lift a pixel of an empty area


class PictureMask(MaskFile):
    """A picture of its image's size, in which each structure has a value or a colour."""

    by_value = True
    is_flat = True

    def __init__(self, path: Path) -> None:
        self._path = path
        with Image.open(path) as picture:
            self.pages = getattr(picture, "n_frames", 1)
        super().__init__()

    def drawings(self, choose: Choose, phases: int) -> Iterator[Section]:
        """Each page gives at least one section, so that the size of an empty one is checked too."""
        with Image.open(self._path) as picture:
            for page in range(self.pages):
                picture.seek(page)
                upright = ImageOps.exif_transpose(picture)
                shape = upright.size[::-1]
                yield Section(Structure(""), shape=shape, page=page)
                for structure, mask in _lossy(upright) if picture.format == "JPEG" else _lossless(upright):
                    if choose(structure):
                        yield Section(structure, pixels=Piece.of(mask), shape=shape, page=page)


def _lossy(picture: Image.Image) -> Iterator[tuple[Structure, Mask]]:
    """A JPEG has lost its values, so it is one mask: from half of its drawing's brightness."""
    grey = np.asarray(picture.convert("L"))
    level = float(np.median(grey[grey >= grey.max() / 2]))
    mask = grey >= max(level / 2, 1)
    dim = ~mask & (grey >= _JPEG_NOISE)
    core = dim & _inner(dim)
    if (core & _inner(core)).any():
        raise PlacementError("it is a JPEG of several shades, which has lost its labels; save it as PNG")
    yield Structure("255"), mask


def _lossless(picture: Image.Image) -> Iterator[tuple[Structure, Mask]]:
    """The structures of a PNG or TIFF, named by value or as "#ff0000". An antialiased edge counts from half way."""
    values, in_colour = _values(picture)
    brightness = np.maximum.reduce([values >> 16, values >> 8 & 255, values & 255]) if in_colour else values
    palette = np.reshape(picture.getpalette() or (), (-1, 3)) if _indices_are_labels(picture) else None

    def structure(value: int) -> Structure:
        colours = () if palette is None or value >= len(palette) else ("#" + bytes(palette[value].tolist()).hex(),)
        return Structure(f"#{value:06x}" if in_colour else str(value), colours)

    if palette is None and (full := _antialiased(values, brightness)) is not None:
        level = float(brightness.flat[full])
        colour = bytes(round(part * 255 / level) for part in int(values.flat[full]).to_bytes(3)) if in_colour else None
        yield Structure("255" if colour is None else f"#{colour.hex()}"), brightness >= level / 2
        return
    labels, found = whole_labels(values[None], _MOST_LABELS)
    if palette is None and _has_blends(values, found):
        raise PlacementError(
            "it has several colours with blended edges, so its labels are lost; save it without antialiasing"
        )
    yield from ((structure(value), labels[0] == value) for value in found)


def _values(picture: Image.Image) -> tuple[NDArray, bool]:
    """Each pixel's value or colour, which is 0 where it is black or clear; and whether they are colours."""
    values = np.asarray(picture)
    if _indices_are_labels(picture):
        return values, False
    if values.ndim == 2 and picture.mode != "P":
        return values.astype(np.uint8) if values.dtype == bool else values, False
    rgba = np.asarray(picture.convert("RGBA")).astype(np.int32)
    alpha = rgba[..., 3]
    if not rgba[..., :3].any() and not alpha.all():
        return alpha, False
    red, green, blue = np.moveaxis(rgba[..., :3] * alpha[..., None] // max(alpha.max(), 1), -1, 0)
    if (red == green).all() and (red == blue).all():
        return red, False
    return red << 16 | green << 8 | blue, True


def _indices_are_labels(picture: Image.Image) -> bool:
    """Whether a picture's palette indices are labels. An adaptive palette has black at any index, or only greys."""
    if picture.mode != "P":
        return False
    palette = np.reshape(picture.getpalette() or (), (-1, 3))
    used = [index for index, pixels in enumerate(picture.histogram()[: len(palette)]) if pixels]
    alpha = np.asarray(picture.convert("RGBA"))[..., 3]
    empty = {index for index in used if not palette[index].any()} | set(np.asarray(picture)[alpha == 0].tolist())
    if empty and 0 not in empty:
        return False
    return max(used, default=0) < 8 or bool(np.ptp(palette[used], axis=1).any())


def _neighbours(values: NDArray) -> list[NDArray]:
    """The picture shifted by a pixel in each direction."""
    padded = np.pad(values, 1, "edge")
    height, width = values.shape
    return [padded[y : y + height, x : x + width] for y, x in np.ndindex(3, 3)]


def _inner(values: NDArray) -> Mask:
    """Where a pixel is like all eight around it."""
    return reduce(np.logical_and, (shifted == values for shifted in _neighbours(values)))


def _antialiased(values: NDArray, brightness: NDArray) -> int | None:
    """If a picture is one drawing with antialiased edges, the flat index of a pixel in its full shade."""
    if brightness.max() < _LEAST_BLENDED or len(shades := np.unique(values[values != 0])) < 3:
        return None
    inner = _inner(values) & (values != 0)
    if len(np.unique(values[inner])) > 1:
        return None
    full = int((inner if inner.any() else brightness).argmax())
    shaded = (values != 0) & (values != values.flat[full])
    darkest, brightest = (reduce(extreme, _neighbours(brightness)) for extreme in (np.minimum, np.maximum))
    slopes = (darkest < brightness) & (brightness < brightest)
    return full if len(shades) > 8 or slopes[shaded].all() else None


def _has_blends(values: NDArray, found: list[int]) -> bool:
    """Whether a picture has many values that occur only along edges, as when several colours were antialiased."""
    return len(found) > 8 and max(found) >= _LEAST_BLENDED and 4 * len(np.unique(values[_inner(values)])) < len(found)
