"""Joining boxes, which are given in source pixels, to the planes of a cache."""

import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.labels import targets
from dicomprep.labels.boxes.store import Boxes
from dicomprep.labels.classes import Choice, Classes, is_empty
from dicomprep.labels.keys import spell
from dicomprep.labels.matching import Columns, Matching, as_list, likely_keys
from dicomprep.labels.tables import Table, TableSource, plain_name, read_table
from dicomprep.space import geometry
from dicomprep.text import count, printable, read_text

#: By the name of the third column.
_FORMATS = {"w": "xywh", "width": "xywh", "xmax": "xyxy", "maxx": "xyxy", "x2": "xyxy", "x1": "xyxy", "right": "xyxy"}
_CORNER = re.compile(r"(?:top|upper|bottom|lower)(?:left|right)|(?<=[xy])(?:tl|br)$|^(?:tl|br)(?=[xy])")
_FILLER = re.compile(r"b?box|min|max|start|end|\d")
_ALONG_X = re.compile("x|left|right|w|width|c|col|column")
_ALONG_Y = re.compile("y|top|bottom|h|height|r|row")
_FAR_END = re.compile("max|end|right|bottom|lower|br|width|height|^(b?box)?[wh]$")
_LARGEST_FRACTION = 1.5  # a box in fractions may reach past its image
_CENTRE = re.compile("center|centre|mid|^c[xy]$|^[xy]c$")
KEY = "file_name"
LABEL = "category"
BOX = ("x", "y", "width", "height")
SIZE = ("image_height", "image_width")


def join_boxes(
    cache: Cache | PathLike,
    table: TableSource,
    columns: Sequence[str] | None = None,
    *,
    format: str | None = None,
    on: Columns = None,
    key: Columns = None,
    label: str | None = None,
    classes: Choice = None,
    absent: str = "unknown",
    prefix: str = "",
    encoding: str | None = None,
) -> Boxes:
    """Join boxes in source pixels to the planes of a cache. A line with empty cells marks an image without any.

    Args:
        cache: A `Cache` or its folder.
        table: As for `join_labels`, with a line for each box; or COCO JSON, as a file or a dict.
        columns: The table's four columns of a box. COCO needs none.
        format: "xywh" or "xyxy"; by default it follows from the columns' names, where those tell.
        on: As for `join_labels`. For COCO it is "stem" by default, and the key is `file_name`.
        key: As for `join_labels`.
        label: The column of each box's class. Without it all are of one class, "box".
        classes: As for `join_masks`.
        absent: "empty" allows a class of which the table has no box at all.
        prefix: As for `join_labels`.
        encoding: As for `join_labels`.

    Examples:
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"), format="xyxy")
        >>> len(boxes.rows)
        16
    """
    cache = as_cache(cache)
    chosen = Classes(classes)
    is_coco = "annotations" in table if isinstance(table, Mapping) else str(table).lower().endswith(".json")
    if is_coco:
        content, categories = read_coco(table, encoding)  # type: ignore[arg-type]
        for category in categories:
            chosen.of(targets.word(category))
        matching = Matching(cache, content, on or "stem", KEY, prefix)
        boxes = _corners(matching.table, BOX, "xywh")
        label = LABEL
    else:
        columns = as_list(columns)
        if len(columns) != 4:
            raise SettingError(f"columns must name four, such as ('x', 'y', 'width', 'height'), not {columns}.")
        matching = Matching(cache, read_table(table, [*columns, *likely_keys(on, key)], encoding), on, key, prefix)
        boxes = _corners(matching.table, columns, format)
    names = targets.words(matching.table, label) if label else ["box"] * len(boxes)
    has_box = ~np.isnan(boxes[:, 0])
    if nameless := [record for record in np.flatnonzero(has_box).tolist() if not names[record]]:
        raise DicomprepError(f"{matching.table.at(nameless[0])}: the box has no {label}.")
    own = {name: chosen.of(name) for name in sorted({names[record] for record in np.flatnonzero(has_box)})}
    order = chosen.names(matching.table.origin, lambda name: is_empty(absent)) or ["box"]
    kinds = [
        [order.index(kind) for kind in own[name]] if there else [] for name, there in zip(names, has_box, strict=True)
    ]
    return _on_planes(cache, matching, boxes, kinds, order, is_coco)


def _x_first(columns: Sequence[str]) -> Sequence[str]:
    """The columns of a box as x, y, x, y, if their names tell their axes. Else they are taken to be so."""
    words = [re.split(r"[\W_]+", column.casefold()) for column in columns]
    shared = len(os.path.commonprefix(words))
    names = {column: "".join(own[shared:]) for column, own in zip(columns, words, strict=True)}
    if centres := [column for column in columns if _CENTRE.search(names[column])]:
        raise SettingError(f"{centres[0]!r} is a box's centre. Give its top left corner, as in x_center - width / 2.")
    bare = {column: _FILLER.sub("", _CORNER.sub("", name)) for column, name in names.items()}
    xs, ys = ([column for column in columns if axis.fullmatch(bare[column])] for axis in (_ALONG_X, _ALONG_Y))
    if len(xs) != 2 or len(ys) != 2:
        return columns
    xs, ys = (sorted(own, key=lambda column: (bool(_FAR_END.search(names[column])), names[column])) for own in (xs, ys))
    return xs[0], ys[0], xs[1], ys[1]


def _corners(table: Table, columns: Sequence[str], format: str | None) -> NDArray[np.float64]:
    """Each record's box as x0, y0, x1, y1, or NaN where it has none."""
    columns = _x_first(columns)
    format = format or _FORMATS.get(plain_name(columns[2]))
    if format is None:
        raise SettingError(f"Can't tell what the columns {list(columns)} hold. Pass format='xywh' or 'xyxy'.")
    boxes = np.array([targets.numbers(table, name) for name in columns]).T
    if one_of("format", format, ("xywh", "xyxy")) == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    empty = np.isnan(boxes).all(axis=1)
    for record in np.flatnonzero(~empty & ~(boxes[:, 2:] > boxes[:, :2]).all(axis=1)).tolist():
        problem = "lacks some of its numbers" if np.isnan(boxes[record]).any() else f"has no area as {format}"
        raise DicomprepError(f"{table.at(record)}: the box {problem}. For an image without one, leave all four empty.")
    small = ~empty & (boxes.max(axis=1) < _LARGEST_FRACTION)
    if (in_fractions := np.flatnonzero(small & ((boxes % 1).any(axis=1) | (small | empty).all()))).size:
        raise DicomprepError(f"{table.at(in_fractions[0])}: the box lies between 0 and 1. Give it in source pixels.")
    return boxes


def _on_planes(
    cache: Cache, matching: Matching, boxes: NDArray[np.float64], kinds: list[list[int]], names: list[str], sized: bool
) -> Boxes:
    table = matching.table
    pairs = [(record, row) for record, key in enumerate(matching.keys) for row in matching.rows(key)]
    if not pairs:
        raise matching.nothing_matches("box")
    rows = np.unique([row for _, row in pairs])
    index = cache.columns("source_height", "source_width", *geometry.COLUMNS).take(rows).to_pylist()
    frames = dict(zip(rows.tolist(), index, strict=True))
    sizes = np.array([targets.numbers(table, name) for name in SIZE]).T if sized else np.full((len(boxes), 2), np.nan)
    found = []
    for record, row in pairs:
        height, width = size = frames[row]["source_height"], frames[row]["source_width"]
        x0, y0, x1, y1 = boxes[record]
        if (np.abs(sizes[record] - size) > 0).any():
            raise DicomprepError(
                printable(f"{table.origin}: {matching.keys[record][0]!r} was annotated at another size than its ")
                + f"{height} x {width} pixels: {sizes[record, 0]:g} x {sizes[record, 1]:g}."
            )
        if kinds[record] and (x0 >= width or y0 >= height or x1 <= 0 or y1 <= 0):
            raise DicomprepError(f"{table.at(record)}: the box lies outside its image of {height} x {width} pixels.")
        found += [(row, kind, *geometry.geometry_of(frames[row]).to_plane(boxes[record])) for kind in kinds[record]]
    if matching.unmatched:
        lost = f"{count(len(matching.unmatched), 'key')} without a row, such as {matching.unmatched[0]!r}"
        warnings.warn(printable(f"Not everything matched: {table.origin} has {lost}."), stacklevel=3)
    columns = np.array(found).reshape(-1, 6)
    return Boxes(names, RowIdentities.of_frames(cache, rows, drawn=True), columns[:, 0], columns[:, 2:], columns[:, 1])


def read_coco(source: PathLike | Mapping[str, Any], encoding: str | None) -> tuple[Table, list[str]]:
    """A record for each annotation and an empty one for each image, numbered as in their lists; and the categories."""
    origin = "The COCO data" if isinstance(source, Mapping) else str(source)
    try:
        content = source if isinstance(source, Mapping) else json.loads(read_text(Path(source).expanduser(), encoding))
        categories = {int(entry["id"]): spell("name", entry["name"]) for entry in content.get("categories", ())}
        images = {
            image["id"]: [str(image[KEY]), str(image.get("height") or ""), str(image.get("width") or "")]
            for image in content["images"]
        }
        crowds = [_subject(own) for own in content["annotations"] if _is_crowd(own)]
        boxed = {_subject(own) for own in content["annotations"] if not _is_crowd(own)}
        unknown = {image for image, _ in set(crowds) - boxed}  # it would pass for a negative of the crowd's class
        records = [(number, images[id_]) for number, id_ in enumerate(images, 1) if id_ not in unknown]
        for number, annotation in enumerate(content["annotations"], 1):
            if _is_crowd(annotation) or annotation["image_id"] in unknown:
                continue
            category = int(annotation["category_id"]) if "category_id" in annotation else None
            x, y, width, height = map(str, annotation["bbox"])
            label = "box" if category is None else categories.get(category, str(category))
            records.append((number, [*images[annotation["image_id"]], label, x, y, width, height]))
    except KeyError as error:
        raise DicomprepError(f"{origin} is not whole COCO data: it lacks the entry or the image {error}.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise DicomprepError(f"{origin} is not COCO JSON: {cause(error)}.") from error
    if crowds:
        warnings.warn(
            f"{origin} has {count(len(crowds), 'annotation')} marked iscrowd, which are left out.", stacklevel=3
        )
    return Table(origin, [KEY, *SIZE, LABEL, *BOX], records, "entry"), [categories[id_] for id_ in sorted(categories)]


def _is_crowd(annotation: Mapping[str, Any]) -> bool:
    """Whether it is a region of many objects, and so the box of none."""
    return bool(int(annotation.get("iscrowd") or 0))


def _subject(annotation: Mapping[str, Any]) -> tuple[object, str]:
    return annotation["image_id"], str(annotation.get("category_id"))
