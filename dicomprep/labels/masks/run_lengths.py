"""Masks as run lengths in a table. Both forms are pairs of a start and a length, and go column by column.

In the SIIM form a start counts the pixels skipped since the last run. In the Kaggle form it is a place, from 1.
"""

import re
from collections.abc import Iterator, Set

import numpy as np
from numpy.typing import NDArray

from dicomprep.checks import one_of
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import Record
from dicomprep.labels import targets
from dicomprep.labels.classes import Classes
from dicomprep.labels.keys import rows_by_key, spell
from dicomprep.labels.masks.annotation import Structure
from dicomprep.labels.masks.canvas import Placed
from dicomprep.labels.masks.catalogue import Catalogue, source_shape
from dicomprep.labels.masks.store import Piece
from dicomprep.labels.matching import Columns, Matching, likely_keys
from dicomprep.labels.tables import Table, TableSource, read_table
from dicomprep.space.raster import Mask
from dicomprep.text import count

FORMATS = ("siim", "kaggle")
_COLUMNS = ("EncodedPixels", "rle", "rle_mask", "segmentation", "encoding", "pixels", "mask")
_KEYS = ("ImageId", "id", "SOPInstanceUID", "file name", "file")
_LABELS = ("ClassId", "class", "class_name")
_RUNS = re.compile(r"-1|[\d\s]*")

Runs = NDArray[np.int64]


def read_run_lengths(
    source: TableSource,
    catalogue: Catalogue,
    wanted: Set[int],
    classes: Classes,
    *,
    format: str | None,
    on: Columns,
    key: Columns,
    column: str | None,
    label: str | None,
    encoding: str | None,
) -> Placed:
    """The masks of a table, whose keys name their images as those of any table do."""
    table = _with_header(read_table(source, [column or "", *_COLUMNS, *likely_keys(on, key)], encoding, alone=True))
    column = column or next(filter(table.has, _COLUMNS), table.names[-1])
    key = key or next(filter(table.has, _KEYS), table.names[0])
    matching = Matching(catalogue.cache, table, on or _likeliest_on(table, key, catalogue), key)
    table = matching.table
    label = label or next(filter(table.has, _LABELS), None)
    names = targets.words(table, label) if label else ["mask"] * len(table.records)
    cells = ["" if targets.is_missing(cell) else cell for cell in table.column(column)]
    pairs = [
        (line, catalogue.records[row])
        for line, own in enumerate(matching.keys)
        for row in matching.rows(own)
        if row in wanted and row in catalogue.records
    ]
    if not pairs:
        raise matching.nothing_matches("mask")
    format = _only_format(table, cells, pairs, FORMATS if format is None else (one_of("format", format, FORMATS),))
    structures = [Structure(name) for name in sorted(set(names) - {""}, key=lambda name: (name.casefold(), name))]
    rows = {record["row"] for _, record in pairs}
    placed = Placed(table.origin, ", ".join(matching.on), rows, structures, {}, [], is_complete=True)
    if lost := matching.unmatched:
        placed.notes.append(f"it has {count(len(lost), 'key')} without a row, such as {lost[0]!r}")
    for line, record in pairs:
        mask = _decoded(cells[line], format, source_shape(record))
        if not names[line] and mask.any():
            raise DicomprepError(f"{table.at(line)}: the mask has no {label}.")
        place = record["row"], Structure(names[line])
        if place in placed.pieces:
            placed.pieces[place].paint(mask)
        if classes.wants(names[line]) and (piece := Piece.of(mask)):
            placed.pieces[place] = piece
    return placed


def _decoded(cell: str, format: str, shape: tuple[int, int]) -> Mask:
    height, width = shape
    changes = np.zeros(height * width + 1, np.int8)
    for edges, change in zip(_runs(cell, format), (1, -1), strict=True):
        np.add.at(changes, edges, change)
    return np.cumsum(changes[:-1], dtype=np.int8).reshape(width, height).T > 0


def _with_header(table: Table) -> Table:
    """Some tables begin with their first mask."""
    if len(table.names) != 2 or not (_RUNS.fullmatch(table.names[1]) or targets.is_missing(table.names[1])):
        return table
    return Table(table.origin, ["ImageId", "EncodedPixels"], [(1, table.names), *table.records])


def _likeliest_on(table: Table, key: Columns, catalogue: Catalogue) -> str:
    if not isinstance(key, str):
        raise SettingError("With several columns as key=, say with on= what they hold.")
    cells = table.column(key)
    known = {on: rows_by_key(catalogue.cache, [on]) for on in ("stem", "sop_uid")}
    return max(known, key=lambda on: sum((spell(on, cell),) in known[on] for cell in cells))


def _runs(cell: str, format: str) -> tuple[Runs, Runs]:
    """Where each run starts and stops, from 0."""
    starts, lengths = np.array([] if cell == "-1" else cell.split(), np.int64).reshape(-1, 2).T
    stops = np.cumsum(starts + lengths) if format == "siim" else starts - 1 + lengths
    return stops - lengths, stops


def _objections(table: Table, cells: list[str], pairs: list[tuple[int, Record]], format: str) -> Iterator[str]:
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
