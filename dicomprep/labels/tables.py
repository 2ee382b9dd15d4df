"""A label table as columns of text, however it was saved."""

import csv
import io
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dicomprep.errors import DicomprepError, SettingError, cause, suggest
from dicomprep.text import printable, read_text

_TITLE_LINES = 30  # how far down the header may be


def plain_name(name: object) -> str:
    """A column's name without case, spaces and punctuation: "Patient ID" is "patient_id"."""
    return re.sub(r"[\W_]", "", str(name)).casefold() or str(name).strip()


class Table(NamedTuple):
    origin: str
    names: list[str]
    records: list[tuple[int, list[str]]]  # each with its line or row number

    def has(self, name: str) -> bool:
        return plain_name(name) in map(plain_name, self.names)

    def column(self, name: str) -> list[str]:
        places = [i for i, own in enumerate(self.names) if plain_name(own) == plain_name(name)]
        if len(places) > 1:
            places = [i for i in places if self.names[i] == name] or places
        if len(places) > 1:
            raise DicomprepError(f"{self.origin} has more than one column {name!r}. Rename all but one.")
        if not places:
            raise SettingError(printable(f"{self.origin} has no column {name!r}. {suggest(name, self.names, 40)}"))
        return [cells[places[0]] if places[0] < len(cells) else "" for _, cells in self.records]


def read_table(source: Any, wanted: Sequence[str]) -> Table:
    """From a CSV, TSV or Parquet file, a data frame, or a dict of columns. `wanted` names help find the header."""
    if not isinstance(source, str | os.PathLike):
        return _from_columns("The table", source)
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return _from_columns(str(path), pq.ParquetFile(path).read())
    except (OSError, pa.ArrowException) as error:
        raise DicomprepError(f"Can't read {path}: {cause(error)}.") from error
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise DicomprepError(f"{path} is a workbook or a zip file. Save the sheet as CSV.")
    return _from_text(str(path), read_text(path), wanted)


def _from_columns(origin: str, source: Any) -> Table:
    if hasattr(source, "reset_index") and any(source.index.names):
        source = source.reset_index(drop=source.index.name in source.columns)
    try:
        columns = (
            source.to_pydict()
            if isinstance(source, pa.Table)
            else {name: list(source[name]) for name in getattr(source, "columns", source)}
        )
        records = [[_text(value) for value in record] for record in zip(*columns.values(), strict=True)]
    except (TypeError, ValueError, KeyError, IndexError):
        raise SettingError(
            f"The table must be a path, a data frame or a dict of equal columns, not {type(source).__name__}."
        ) from None
    return Table(origin, [str(name).strip() for name in columns], list(enumerate(records, 1)))


def _text(value: Any) -> str:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, float) and (math.isnan(value) or value.is_integer()):  # a gap turns pandas' ints to floats
        return "" if math.isnan(value) else str(int(value))
    return str(value).strip()


def _from_text(origin: str, text: str, wanted: Sequence[str]) -> Table:
    """The header is the line, and the delimiter the character, that give the most of the wanted names."""
    sought = set(map(plain_name, wanted))
    lines = text.split("\n", _TITLE_LINES)

    def fit(choice: tuple[int, str]) -> tuple[int, int]:
        names = [
            name for name in next(csv.reader([lines[choice[0]][:100_000]], delimiter=choice[1]), []) if name.strip()
        ]
        found = len(sought.intersection(map(plain_name, names))) * (len(names) > 1)
        return found, len(names)

    first, delimiter = max(((i, d) for i in range(min(len(lines), _TITLE_LINES)) for d in ",;\t|"), key=fit)
    body = io.StringIO("\n".join(lines[first:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    records = []
    line = first + 1
    try:
        for cells in reader:
            cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in cells]  # how Excel keeps 007 as text
            if any(cells):
                records.append((line, cells))
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise DicomprepError(f"{origin}, line {line}: {error}. Look for a quote that isn't closed.") from error
    if len(records) < 2:
        raise DicomprepError(f"{origin} has no rows under a header.")
    names = records[0][1]
    for line, cells in records[1:]:
        if any(cells[len(names) :]):
            raise DicomprepError(
                f"{origin}, line {line}: there are more cells than the header's {len(names)}. "
                f"Put quotes around values that hold {delimiter!r}."
            )
        if any(cell.count("\n") and cell.count(delimiter) >= cell.count("\n") * (len(names) - 1) > 0 for cell in cells):
            raise DicomprepError(f"{origin}, line {line}: a quote isn't closed, and swallows the lines after it.")
    return Table(origin, names, [record for record in records[1:] if record[1] != names])
