"""Masks on the planes of a cache, kept as the packed bits of their bounding boxes."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.labels import base
from dicomprep.labels.base import Regions
from dicomprep.labels.boxes import Boxes
from dicomprep.text import count

_ROW = 0
_CLASS = 1
_BOX = slice(2, 6)


class Piece(NamedTuple):
    """One mask that isn't empty, as its bounding box and the bits within. They are deflated, since a join has many."""

    box: tuple[int, int, int, int]
    deflated: bytes

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> "Piece | None":
        """The piece of a 2D mask, or None if the mask is empty."""
        ys = np.flatnonzero(mask.any(axis=1))
        xs = np.flatnonzero(mask.any(axis=0))
        if not ys.size:
            return None
        x0, y0, x1, y1 = box = int(xs[0]), int(ys[0]), int(xs[-1]) + 1, int(ys[-1]) + 1
        return cls(box, zlib.compress(np.packbits(mask[y0:y1, x0:x1]).data, 1))

    @property
    def bits(self) -> NDArray[np.uint8]:
        return np.frombuffer(zlib.decompress(self.deflated), np.uint8)

    def cropped(self) -> NDArray[np.bool_]:
        """The mask within its box."""
        return _unpacked(self.bits, *self.box)

    def paint(self, mask: NDArray[np.bool_]) -> None:
        """Set the piece's pixels in a mask of its frame's size."""
        x0, y0, x1, y1 = self.box
        mask[y0:y1, x0:x1] |= self.cropped()

    def unpacked(self, shape: tuple[int, int]) -> NDArray[np.bool_]:
        mask = np.zeros(shape, bool)
        self.paint(mask)
        return mask


def _unpacked(bits: NDArray[np.uint8], x0: int, y0: int, x1: int, y1: int) -> NDArray[np.bool_]:
    return np.unpackbits(bits, count=(y1 - y0) * (x1 - x0)).view(bool).reshape(y1 - y0, -1)


def _offsets(pieces: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the bits of each piece begin, and then their end."""
    areas = (pieces[:, 4:] - pieces[:, 2:4]).prod(axis=1)
    return np.append(0, np.cumsum(-(-areas // 8)))


class Masks(Regions):
    """A mask of each class for each annotated row, as `join_masks` gives them. Classes may overlap.

    Attributes:
        names: The names of the classes.
        rows: The annotated rows, including those whose masks are empty.
        shape: The planes' height and width.
        report: A pyarrow table of what became of each file. It is None for an array, and for loaded masks.

    Examples:
        >>> masks = dp.join_masks(ct, dp.to_hu(ct[:])[:, None] > 300, ["bone"])
        >>> masks.save("masks.npz")
        >>> dp.Masks.load("masks.npz", ct).take([5, 6]).shape
        (2, 1, 224, 224)
    """

    def __init__(
        self,
        names: list[str],
        images: RowIdentities,
        shape: tuple[int, int],
        pieces: NDArray[np.int64],
        bits: NDArray[np.uint8],
    ) -> None:
        super().__init__(names, images)
        self.shape = shape
        self.report: pa.Table | None = None
        self._pieces = pieces  # (N, 6): row, class and box, in order
        self._bits = bits
        self._offsets = _offsets(pieces)
        self._starts = np.append(np.searchsorted(pieces[:, _ROW], self.rows), len(pieces))  # of each row's pieces

    @classmethod
    def of_pieces(
        cls, cache: Cache, names: list[str], rows: ArrayLike, pieces: Mapping[tuple[int, int], Piece]
    ) -> "Masks":
        """Gather pieces, which are keyed by row and class."""
        keys = sorted(pieces)
        table = np.array([(*key, *pieces[key].box) for key in keys], np.int64).reshape(-1, 6)
        offsets = _offsets(table).tolist()
        bits = np.empty(offsets[-1], np.uint8)
        for key, (start, end) in zip(keys, pairwise(offsets), strict=True):
            bits[start:end] = pieces[key].bits
        annotated = np.unique(np.asarray(rows, np.int64))
        return cls(names, RowIdentities.of_frames(cache, annotated, drawn=True), cache.recipe.shape, table, bits)

    def __repr__(self) -> str:
        marked = len(np.unique(self._pieces[:, _ROW]))
        return f"Masks({self.names[:20]} on {count(len(self), 'row')}, of which {len(self) - marked:,} are empty)"

    def take(self, rows: ArrayLike, classes: Sequence[int] | None = None) -> NDArray[np.bool_]:
        """The masks of some rows, as (*rows.shape, classes, H, W).

        Args:
            rows: Regions rows, in any shape.
            classes: Some places in `names`; by default all.
        """
        places = self._places(rows)
        kinds = range(len(self.names)) if classes is None else classes
        masks = np.zeros((places.size, len(kinds), *self.shape), bool)
        for of_row, place in zip(masks, places.ravel().tolist(), strict=True):
            start, end = self._starts[place : place + 2].tolist()
            numbers = dict(zip(self._pieces[start:end, _CLASS].tolist(), range(start, end), strict=True))
            for mask, kind in zip(of_row, kinds, strict=True):
                if (number := numbers.get(kind)) is not None:
                    x0, y0, x1, y1 = self._pieces[number, _BOX].tolist()
                    bits = self._bits[self._offsets[number] : self._offsets[number + 1]]
                    mask[y0:y1, x0:x1] = _unpacked(bits, x0, y0, x1, y1)
        return masks.reshape(*places.shape, *masks.shape[1:])

    def areas(self, rows: ArrayLike) -> NDArray[np.int64]:
        """Count the pixels of each class, as (*rows.shape, classes).

        Args:
            rows: Regions rows, in any shape.
        """
        return self._areas[self._places(rows)]

    @cached_property
    def _areas(self) -> NDArray[np.int64]:
        areas = np.zeros((len(self), len(self.names)), np.int64)
        counts = [np.bitwise_count(self._bits[start:end]).sum() for start, end in pairwise(self._offsets.tolist())]
        areas[self._places(self._pieces[:, _ROW]), self._pieces[:, _CLASS]] = counts
        return areas

    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        return self.areas(rows) > 0

    def boxes(self, *, islands: bool = True) -> Boxes:
        """Make the tightest boxes around the masks.

        Args:
            islands: A box for each connected part, where touching corners connect. Otherwise one for each class.
        """
        pieces = self._pieces
        if islands:
            from dicomprep.pixels.islands import island_boxes

            found = [
                (row, kind, *box)
                for row in np.unique(pieces[:, _ROW]).tolist()
                for kind in np.flatnonzero(self.present(row)).tolist()
                for box in island_boxes(self.take(row, [kind])[0])
            ]
            pieces = np.array(found, np.int64).reshape(-1, 6)
        return Boxes(list(self.names), self.images, pieces[:, _ROW], pieces[:, _BOX], pieces[:, _CLASS])

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too.

        Args:
            path: Such as "masks.npz".
        """
        about = {"names": self.names, "shape": self.shape}
        base.save(path, "masks", self.images, about, pieces=self._pieces, bits=self._bits)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Masks":
        """Open saved masks. This needs no decoder.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with base.loading(path, "masks") as (about, images, arrays):
            height, width = about["shape"]
            masks = cls(about["names"], images, (height, width), arrays["pieces"], arrays["bits"])
        return masks._loaded_for(cache)

    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> "Masks":
        order, new_rows = self._order_on(rows, self._pieces[:, _ROW])
        pieces = self._pieces[order]
        pieces[:, _ROW] = new_rows
        bits = self._bits
        if not np.array_equal(order, np.arange(len(self._pieces))):
            spans = zip(self._offsets[order].tolist(), self._offsets[order + 1].tolist(), strict=True)
            bits = np.concatenate([bits[:0], *(bits[start:end] for start, end in spans)])
        images = RowIdentities.of_frames(cache, np.sort(rows[rows >= 0]), drawn=True)
        return Masks(list(self.names), images, self.shape, pieces, bits)

    def classes_in_use(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.names)), self._pieces[:, _CLASS])


def as_masks(cache: Cache, rows: NDArray[np.int64], given: ArrayLike, names: Sequence[object] | None) -> Masks:
    """Masks from (rows, classes, H, W), or from a label map (rows, H, W) with 0 for none."""
    if hasattr(given, "detach"):  # NumPy has no bfloat16
        given = given.detach().cpu().float() if given.is_floating_point() else given.detach().cpu()  # type: ignore[union-attr]
    array = np.asarray(given)
    shape = cache.recipe.shape
    fits = array.ndim in (3, 4) and len(array) == len(rows) and array.shape[-2:] == shape
    if not fits or array.dtype.kind not in "biuf":
        raise SettingError(
            f"Masks must be numbers on the cache's planes, of shape {(len(rows), 'classes', *shape)} or "
            f"{(len(rows), *shape)}, not {array.dtype} of shape {array.shape}. Undo a transform's crop or size with "
            "its warp's inverse()."
        )
    values = [np.array([0, 1]) if array.dtype == bool else np.unique(of_row) for of_row in array]
    found = np.unique(np.concatenate([[0], *values]))
    as_picture = found.tolist() == [0, 255]
    highest = 1 if as_picture else max(int(np.nan_to_num(found, posinf=0).max()), 1)
    top = 1 if array.ndim == 4 else highest if names is None else len(names)
    if not as_picture and not np.isin(found, np.arange(top + 1)).all():
        raise SettingError(
            f"These masks may hold only whole numbers from 0 to {top}. Threshold scores first, as in p > 0.5."
        )
    classes = array.shape[1] if array.ndim == 4 else top
    titles = [str(name) for name in (range(1, classes + 1) if names is None else names)]
    if len(set(titles)) != classes or len(titles) != classes:
        raise SettingError(f"There are {classes} masks for each row, which need as many names, not {titles[:20]}.")
    pieces: dict[tuple[int, int], Piece] = {}
    for row, of_row, present in zip(rows.tolist(), array, values, strict=True):
        if array.ndim == 4:
            masks = ((kind, mask != 0) for kind, mask in enumerate(of_row))
        else:
            masks = ((0 if as_picture else int(value) - 1, of_row == value) for value in present if value)
        pieces.update(((row, kind), piece) for kind, mask in masks if (piece := Piece.of(mask)))
    return Masks.of_pieces(cache, titles, rows, pieces)
