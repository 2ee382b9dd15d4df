"""Masks as PNG, TIFF or JPEG pictures, each named after its image."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dicomprep.cache.records import Record
from dicomprep.labels.classes import Classes
from dicomprep.labels.keys import spell, without_suffix
from dicomprep.labels.masks.canvas import Canvas, source_shape
from dicomprep.labels.masks.catalogue import Catalogue, Misfit, OfOtherRows
from dicomprep.labels.masks.label_maps import labels_in
from dicomprep.space.raster import Mask

_MOST_LABELS = 100
_ENDING = re.compile(r"[ _.-](masks?|seg|segmentation|labels?|gt)$", re.IGNORECASE)
_FRAME = re.compile(r"(.*)\.frame(\d+)")


def read_picture(path: Path, name: Path, catalogue: Catalogue, classes: Classes) -> Canvas:
    """Draw the chosen values. `name` is the part of the file's path that may say whose it is."""
    records = _own_records(catalogue, name)
    canvas = Canvas()
    canvas.names_its_patient = _common_folders(Path(records[0]["path"]), name) > 0
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) != len(records):
            raise Misfit(f"{records[0]['path']} has {len(records)} frames; name each mask like a.frame0.png")
        for number, record in enumerate(records):
            picture.seek(number)
            upright = ImageOps.exif_transpose(picture)
            if upright.size[::-1] != source_shape(record):
                sizes = ("{} x {}".format(*shape) for shape in (upright.size[::-1], source_shape(record)))
                raise Misfit(f"it has the wrong size: {next(sizes)}, where {record['path']} has {next(sizes)}")
            canvas.annotate([record])
            for title, mask in _structures(upright, picture.format == "JPEG"):
                canvas.draw(record, classes.of(title, name.parent.name), mask)
    return canvas


def _own_records(catalogue: Catalogue, name: Path) -> list[Record]:
    """The frames of the one file that has a picture's stem or UID. Of several, that whose folders agree furthest."""
    whole = spell("stem", name.name)
    stem, frame = match.groups() if (match := _FRAME.fullmatch(whole)) else (whole, None)
    stems = (spell("stem", stem), _ENDING.sub("", stem))
    found = (catalogue.whole.named(on, text) for text in stems for on in ("stem", "sop_uid"))
    records = next(filter(None, found), None)
    if not records:
        raise Misfit(f"it matches no image: none has the name or the SOP Instance UID {stem!r}")
    depths = [_common_folders(Path(without_suffix(record["path"])), name) for record in records]
    best = max(depths)
    owners = [record for record, depth in zip(records, depths, strict=True) if depth == best]
    records = [record for record in owners if record["row"] in catalogue.records]
    if not records:
        raise OfOtherRows(owners[0]["path"])
    if len({(record["source"], record["path"]) for record in records}) > 1:
        raise Misfit(
            f"it fits several images, such as {records[0]['path']} and {records[-1]['path']}; mirror their folders"
        )
    records = [record for record in records if frame is None or record["frame"] == int(frame)]
    if not records:
        raise Misfit(f"it matches no image: there is no frame {frame}")
    return records


def _common_folders(one: Path, other: Path) -> int:
    same = [a == b for a, b in zip(one.parent.parts[::-1], other.parent.parts[::-1], strict=False)]
    return [*same, False].index(False)


def _structures(picture: Image.Image, lossy: bool) -> Iterator[tuple[str, Mask]]:
    """Named by value, or by colour as "#ff0000". A JPEG has lost its values, so it is one mask, from mid-grey up."""
    if lossy:
        yield "255", np.asarray(picture.convert("L")) >= 128
        return
    values = np.asarray(picture)
    if values.ndim == 3:
        red, green, blue, alpha = np.moveaxis(np.asarray(picture.convert("RGBA")).astype(np.int32), -1, 0)
        if (red != green).any() or (red != blue).any():
            colours = (red << 16 | green << 8 | blue) * (alpha > 0)
            yield from ((f"#{colour:06x}", colours == colour) for colour in labels_in(colours, _MOST_LABELS))
            return
        values = red * (alpha > 0) if red.any() or alpha.all() else alpha
    yield from ((str(value), values == value) for value in labels_in(values.astype(np.float64), _MOST_LABELS))
