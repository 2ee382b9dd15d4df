"""Masks as run lengths in a table. Both forms are pairs of a start and a length, and go column by column.

In the SIIM form a start counts the pixels skipped since the last run. In the Kaggle form it is a place, from 1.
"""

import re
from collections.abc import Iterator, Set

import numpy as np

from dicomprep.arrays import Int64s
from dicomprep.checks import one_of
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import Record
from dicomprep.labels.base import Classes
from dicomprep.labels.labels import class_names
from dicomprep.labels.masks.mask_file import Structure
from dicomprep.labels.masks.placing import CachedImages, Placed
from dicomprep.labels.masks.storage import Piece
from dicomprep.labels.match import ImageIndex, Match, Names, TableMatch, likely_keys
from dicomprep.labels.patterns import without_suffix
from dicomprep.lists import is_gap
from dicomprep.space.patient import source_shape
from dicomprep.space.raster import Mask
from dicomprep.tables import Table, TableSource, read_table
from dicomprep.text import count

FORMATS = ("siim", "kaggle")
_COLUMNS = ("EncodedPixels", "rle", "rle_mask", "segmentation", "encoding", "pixels", "mask")
_KEYS = ("ImageId", "id", "SOPInstanceUID", "file name", "file")
_LABELS = ("ClassId", "class", "class_name")
_RUNS = re.compile(r"-1|[\d\s]*")


def read_run_lengths(
    source: TableSource,
    images: CachedImages,
    wanted: Set[int],
    classes: Classes,
    *,
    format: str | None,
    on: Names,
    key: Names,
    pattern: Names,
    column: str | None,
    label: str | None,
    encoding: str | None,
) -> Placed:
    """The masks of a table, whose keys name their images as those of any table do."""
    table = _with_header(read_table(source, [column or "", *_COLUMNS, *likely_keys(on, key)], encoding, alone=True))
    column = column or next(filter(table.has, _COLUMNS), table.names[-1])
    key = key or next(filter(table.has, _KEYS), table.names[0])
    if not on and not pattern:
        on = _stem_or_uid(table, key, images.index)
    match = TableMatch(images.index, table, on, key, pattern)
    table = match.table
    label = label or next(filter(table.has, _LABELS), None)
    names = class_names(table, label) if label else ["mask"] * len(table.records)
    cells = ["" if is_gap(cell) else cell for cell in table.column(column)]
    pairs = [
        (line, images.records[row])
        for line, image in enumerate(match.keys)
        for row in match.rows(image)
        if row in wanted and row in images.records
    ]
    if not pairs:
        raise match.nothing_matches("mask")
    format = _only_format(table, cells, pairs, FORMATS if format is None else (one_of("format", format, FORMATS),))
    structures = [Structure(name) for name in sorted(set(names) - {""}, key=lambda name: (name.casefold(), name))]
    rows = {record["row"] for _, record in pairs}
    lost = match.unmatched
    notes = [f"it has {count(len(lost), 'key')} without a row, such as {lost[0]!r}"] if lost else []
    pieces: dict[tuple[int, Structure], Piece] = {}
    for line, record in pairs:
        mask = _decoded(cells[line], format, source_shape(record))
        if not names[line] and mask.any():
            raise DicomprepError(f"{table.at(line)}: the mask has no {label}.")
        place = record["row"], Structure(names[line])
        if place in pieces:
            pieces[place].paint(mask)
        if classes.wants(names[line]) and (piece := Piece.of(mask)):
            pieces[place] = piece
    whose = Match(rows, ", ".join(match.on))
    return Placed(table.origin, whose, rows, structures, pieces, notes, is_complete=True)


def _decoded(cell: str, format: str, shape: tuple[int, int]) -> Mask:
    """The mask that the runs of one cell give on a frame."""
    height, width = shape
    changes = np.zeros(height * width + 1, np.int8)
    for edges, change in zip(_runs(cell, format), (1, -1), strict=True):
        np.add.at(changes, edges, change)
    return np.cumsum(changes[:-1], dtype=np.int8).reshape(width, height).T > 0


def _with_header(table: Table) -> Table:
    """Give a header to a table of two columns that begins with its first mask."""
    if len(table.names) != 2 or not (_RUNS.fullmatch(table.names[1]) or is_gap(table.names[1])):
        return table
    return Table(table.origin, ["ImageId", "EncodedPixels"], [(1, table.names), *table.records])


def _stem_or_uid(table: Table, key: Names, index: ImageIndex) -> str:
    """Whether more of a table's keys are the stems of images, or their SOP Instance UIDs."""
    if not isinstance(key, str):
        raise SettingError("With several columns as key=, say with on= what they hold.")
    stems = [without_suffix(re.split(r"[/\\]", cell)[-1]) for cell in table.column(key)]
    return max(("stem", "sop_uid"), key=lambda kind: sum(bool(index.rows_with(kind, stem)) for stem in stems))


def _runs(cell: str, format: str) -> tuple[Int64s, Int64s]:
    """Where each run starts and stops, from 0."""
    starts, lengths = np.array([] if cell == "-1" else cell.split(), np.int64).reshape(-1, 2).T
    stops = np.cumsum(starts + lengths) if format == "siim" else starts - 1 + lengths
    return stops - lengths, stops


def _objections(table: Table, cells: list[str], pairs: list[tuple[int, Record]], format: str) -> Iterator[str]:
    """A clause for each line that can't be read in one format."""
    for line, record in pairs:
        height, width = source_shape(record)
        starts, stops = _runs(cells[line], format)
        if stops.max(initial=0) > height * width:
            yield f"{table.at(line)}: as {format}, its runs have the wrong size for an image of {height} x {width}"
        elif (starts < np.append(0, stops[:-1])).any():
            yield f"{table.at(line)}: as {format}, its runs overlap or start before the first pixel"


def _only_format(table: Table, cells: list[str], pairs: list[tuple[int, Record]], formats: tuple[str, ...]) -> str:
    """The one form in which the whole table can be read."""
    for line, _ in pairs:
        numbers = cells[line].split()
        if (
            not _RUNS.fullmatch(cells[line])
            or (cells[line] != "-1" and len(numbers) % 2)
            or max(map(len, numbers), default=0) > 12
        ):
            raise DicomprepError(f"{table.at(line)}: {cells[line][:40]!r} is not pairs of a start and a length.")
    formats = ("siim",) if len(formats) > 1 and "-1" in cells else formats
    objections = {format: next(_objections(table, cells, pairs, format), None) for format in formats}
    readable = [format for format, objection in objections.items() if objection is None]
    if not readable:
        raise DicomprepError(f"{'; '.join(filter(None, objections.values()))}.")
    if len(readable) > 1 and any(cells[line] for line, _ in pairs):
        raise SettingError(
            f"The run lengths of {table.origin} read both ways. Pass format='siim' if a start counts from the end of "
            "the last run, or format='kaggle' if it counts from the first pixel, which is 1."
        )
    return readable[0]
