"""`Boxes` and `join_boxes`: boxes in source pixels, from tables and COCO files, on the planes of a cache."""

import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.labels import base
from dicomprep.labels.base import ClassChoice, Classes, Regions, absent_is_empty
from dicomprep.labels.labels import class_name, class_names
from dicomprep.labels.match import ImageIndex, Names, TableMatch, as_list, likely_keys
from dicomprep.space import geometry
from dicomprep.tables import Table, TableSource, numbers, read_table
from dicomprep.text import count, plain_name, printable, read_text

#: The format of a table's boxes, by the name of their third column.
_FORMATS = {"w": "xywh", "width": "xywh", "xmax": "xyxy", "maxx": "xyxy", "x2": "xyxy", "x1": "xyxy", "right": "xyxy"}
_CORNER = re.compile(r"(?:top|upper|bottom|lower)(?:left|right)|(?<=[xy])(?:tl|br)$|^(?:tl|br)(?=[xy])")
_FILLER = re.compile(r"b?box|min|max|start|end|\d")
_ALONG_X = re.compile("x|left|right|w|width|c|col|column")
_ALONG_Y = re.compile("y|top|bottom|h|height|r|row")
_FAR_END = re.compile("max|end|right|bottom|lower|br|width|height|^(b?box)?[wh]$")
_LARGEST_FRACTION = 1.5  # a box in fractions may reach past its image
_CENTRE = re.compile("center|centre|mid|^c[xy]$|^[xy]c$")
#: The columns of the table that COCO JSON is read into.
_KEY = "file_name"
_LABEL = "category"
_BOX = ("x", "y", "width", "height")
_SIZE = ("image_height", "image_width")


class Boxes(Regions):
    """Any number of boxes for each annotated row, as `join_boxes` or `Masks.boxes` gives them.

    Attributes:
        names: The names of the classes.
        rows: The annotated rows, including those without a box.

    Examples:
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> [corners.shape for corners in boxes.take([0, 1])]  # the first chest is normal, and the second has a mass
        [(0, 4), (1, 4)]
    """

    def __init__(
        self,
        names: list[str],
        images: RowIdentities,
        rows_of_boxes: ArrayLike,
        boxes: ArrayLike,
        classes: ArrayLike,
    ) -> None:
        super().__init__(names, images)
        order = np.argsort(rows_of_boxes, kind="stable")
        self._boxes = np.asarray(boxes, np.float32).reshape(-1, 4)[order]
        self._classes = np.asarray(classes, np.int64)[order]
        self._rows_of_boxes = np.asarray(rows_of_boxes, np.int64)[order]
        self._starts = np.append(np.searchsorted(self._rows_of_boxes, self.rows), len(order))

    def __repr__(self) -> str:
        return f"Boxes({len(self._boxes):,} of {self.names[:20]} on {count(len(self), 'row')})"

    def take(self, rows: ArrayLike) -> list[NDArray[np.float32]]:
        """The boxes of some rows: for each, (n, 4) as x0, y0, x1, y1 in plane pixels.

        Args:
            rows: A flat list of annotated rows.
        """
        return [self._boxes[span].copy() for span in self._spans(rows)]

    def classes(self, rows: ArrayLike) -> list[NDArray[np.int64]]:
        """The classes of those boxes: for each row, (n,) places in `names`.

        Args:
            rows: A flat list of annotated rows.
        """
        return [self._classes[span].copy() for span in self._spans(rows)]

    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        return np.array([np.isin(np.arange(len(self.names)), kinds) for kinds in self.classes(rows)])

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too.

        Args:
            path: Such as "boxes.npz".
        """
        arrays: dict[str, NDArray] = {"owners": self._rows_of_boxes, "boxes": self._boxes, "classes": self._classes}
        base.save(path, "boxes", self.images, {"names": self.names}, **arrays)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Boxes":
        """Open saved boxes.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with base.loading(path, "boxes") as (about, images, arrays):
            boxes = cls(about["names"], images, arrays["owners"], arrays["boxes"], arrays["classes"])
        return boxes._loaded_for(cache)

    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> "Boxes":
        order, rows_of_boxes = self._order_on(rows, self._rows_of_boxes)
        images = RowIdentities.of_frames(cache, np.sort(rows[rows >= 0]), drawn=True)
        return Boxes(list(self.names), images, rows_of_boxes, self._boxes[order], self._classes[order])

    def classes_in_use(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.names)), self._classes)

    def _spans(self, rows: ArrayLike) -> list[slice]:
        return [slice(self._starts[place], self._starts[place + 1]) for place in self._places(rows).ravel()]


def join_boxes(
    cache: Cache | PathLike,
    table: TableSource,
    columns: Sequence[str] | None = None,
    *,
    format: str | None = None,
    on: Names = None,
    key: Names = None,
    pattern: Names = None,
    label: str | None = None,
    classes: ClassChoice = None,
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
        pattern: As for `join_labels`.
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
    index = ImageIndex(cache, cache.rows)
    is_coco = "annotations" in table if isinstance(table, Mapping) else str(table).lower().endswith(".json")
    if is_coco:
        content, categories = _read_coco(table, encoding)  # type: ignore[arg-type]
        for category in categories:
            chosen.of(class_name(category))
        match = TableMatch(index, content, on or (None if pattern else "stem"), _KEY, pattern, prefix)
        boxes = _corners(match.table, _BOX, "xywh")
        label = _LABEL
    else:
        columns = as_list(columns)
        if len(columns) != 4:
            raise SettingError(f"columns must name four, such as ('x', 'y', 'width', 'height'), not {columns}.")
        content = read_table(table, [*columns, *likely_keys(on, key)], encoding)
        match = TableMatch(index, content, on, key, pattern, prefix)
        boxes = _corners(match.table, columns, format)
    names = class_names(match.table, label) if label else ["box"] * len(boxes)
    has_box = ~np.isnan(boxes[:, 0])
    if nameless := [record for record in np.flatnonzero(has_box).tolist() if not names[record]]:
        raise DicomprepError(f"{match.table.at(nameless[0])}: the box has no {label}.")
    classes_of = {name: chosen.of(name) for name in sorted({names[record] for record in np.flatnonzero(has_box)})}
    order = chosen.names(match.table.origin, lambda name: absent_is_empty(absent)) or ["box"]
    kinds = [
        [order.index(kind) for kind in classes_of[name]] if there else []
        for name, there in zip(names, has_box, strict=True)
    ]
    return _on_planes(cache, match, boxes, kinds, order, is_coco)


def _x_first(columns: Sequence[str]) -> Sequence[str]:
    """Put the columns of a box in the order x, y, x, y, if their names say their axes. Otherwise keep their order."""
    words = [re.split(r"[\W_]+", column.casefold()) for column in columns]
    shared = len(os.path.commonprefix(words))
    names = {column: "".join(parts[shared:]) for column, parts in zip(columns, words, strict=True)}
    if centres := [column for column in columns if _CENTRE.search(names[column])]:
        raise SettingError(f"{centres[0]!r} is a box's centre. Give its top left corner, as in x_center - width / 2.")
    bare = {column: _FILLER.sub("", _CORNER.sub("", name)) for column, name in names.items()}
    xs, ys = ([column for column in columns if axis.fullmatch(bare[column])] for axis in (_ALONG_X, _ALONG_Y))
    if len(xs) != 2 or len(ys) != 2:
        return columns
    xs, ys = (
        sorted(pair, key=lambda column: (bool(_FAR_END.search(names[column])), names[column])) for pair in (xs, ys)
    )
    return xs[0], ys[0], xs[1], ys[1]


def _corners(table: Table, columns: Sequence[str], format: str | None) -> NDArray[np.float64]:
    """Each record's box as x0, y0, x1, y1, or NaN where it has none."""
    columns = _x_first(columns)
    format = format or _FORMATS.get(plain_name(columns[2]))
    if format is None:
        raise SettingError(f"Can't tell what the columns {list(columns)} hold. Pass format='xywh' or 'xyxy'.")
    boxes = np.array([numbers(table, name) for name in columns]).T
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
    cache: Cache, match: TableMatch, boxes: NDArray[np.float64], kinds: list[list[int]], names: list[str], sized: bool
) -> Boxes:
    """Move each record's box from its source frame to the plane. If `sized`, the table says the frames' sizes."""
    table = match.table
    pairs = [(record, row) for record, key in enumerate(match.keys) for row in match.rows(key)]
    if not pairs:
        raise match.nothing_matches("box")
    rows = np.unique([row for _, row in pairs])
    index = cache.columns("source_height", "source_width", *geometry.COLUMNS).take(rows).to_pylist()
    frames = dict(zip(rows.tolist(), index, strict=True))
    sizes = np.array([numbers(table, name) for name in _SIZE]).T if sized else np.full((len(boxes), 2), np.nan)
    found = []
    for record, row in pairs:
        height, width = size = frames[row]["source_height"], frames[row]["source_width"]
        x0, y0, x1, y1 = boxes[record]
        if (np.abs(sizes[record] - size) > 0).any():
            raise DicomprepError(
                printable(f"{table.origin}: {match.keys[record][0]!r} was annotated at another size than its ")
                + f"{height} x {width} pixels: {sizes[record, 0]:g} x {sizes[record, 1]:g}."
            )
        if kinds[record] and (x0 >= width or y0 >= height or x1 <= 0 or y1 <= 0):
            raise DicomprepError(f"{table.at(record)}: the box lies outside its image of {height} x {width} pixels.")
        found += [(row, kind, *geometry.geometry_of(frames[row]).to_plane(boxes[record])) for kind in kinds[record]]
    if match.unmatched:
        lost = f"{count(len(match.unmatched), 'key')} without a row, such as {match.unmatched[0]!r}"
        warnings.warn(printable(f"Not everything matched: {table.origin} has {lost}."), stacklevel=3)
    columns = np.array(found).reshape(-1, 6)
    return Boxes(names, RowIdentities.of_frames(cache, rows, drawn=True), columns[:, 0], columns[:, 2:], columns[:, 1])


def _read_coco(source: PathLike | Mapping[str, Any], encoding: str | None) -> tuple[Table, list[str]]:
    """Read COCO JSON as a table and its categories. Each annotation is a record, and each image an empty record."""
    origin = "The COCO data" if isinstance(source, Mapping) else str(source)
    try:
        content = source if isinstance(source, Mapping) else json.loads(read_text(Path(source).expanduser(), encoding))
        categories = {int(entry["id"]): str(entry["name"]).strip() for entry in content.get("categories", ())}
        images = {
            image["id"]: [str(image[_KEY]), str(image.get("height") or ""), str(image.get("width") or "")]
            for image in content["images"]
        }
        crowds = [_subject(entry) for entry in content["annotations"] if _is_crowd(entry)]
        boxed = {_subject(entry) for entry in content["annotations"] if not _is_crowd(entry)}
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
    return Table(origin, [_KEY, *_SIZE, _LABEL, *_BOX], records, "entry"), [
        categories[id_] for id_ in sorted(categories)
    ]


def _is_crowd(annotation: Mapping[str, Any]) -> bool:
    """Whether a COCO annotation is a region of many objects, and so the box of none."""
    return bool(int(annotation.get("iscrowd") or 0))


def _subject(annotation: Mapping[str, Any]) -> tuple[object, str]:
    """The image and the category of a COCO annotation."""
    return annotation["image_id"], str(annotation.get("category_id"))
