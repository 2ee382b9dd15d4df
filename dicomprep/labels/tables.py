"""A table as columns of text, however it was saved."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from dicomprep.checks import suggest
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.text import decode_text, printable

_TITLE_LINES = 30  # how far down the header may be
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_LONGEST_CELL = 1 << 28  # run lengths are long
#: What other encodings look like when they are read as Windows-1252.
_GARBLED = re.compile("[\x80-\xffŒœŠšŸŽžƒˆ˜\u2013-\u2122\ufffd]{3}|[ƒˆ†‡‰‹›‚\ufffd]")

#: A line's number, and its cells.
Line = tuple[int, list[str]]


class DataFrame(Protocol):
    """Of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Iterable[object]: ...


TableSource = PathLike | Mapping[str, Iterable[object]] | DataFrame


def plain_name(name: object) -> str:
    """A column's name without case, spaces and punctuation: "Patient ID" is "patient_id"."""
    return re.sub(r"[\W_]", "", str(name)).casefold() or str(name).strip()


def encoding_hint(texts: Iterable[str]) -> str:
    """A sentence for the end of a message, if some texts look as if they were read in the wrong encoding."""
    garbled = next(filter(_GARBLED.search, texts), None)
    return f" {garbled[:40]!r} looks garbled: give the file's encoding=, such as 'cp1251' or 'gbk'." if garbled else ""


class Table(NamedTuple):
    origin: str
    names: list[str]
    records: list[Line]
    unit: str = "line"  #: what their numbers count

    def has(self, name: str) -> bool:
        return plain_name(name) in map(plain_name, self.names)

    def column(self, name: str) -> list[str]:
        places = [i for i, own in enumerate(self.names) if plain_name(own) == plain_name(name)]
        if len(places) > 1:
            places = [i for i in places if self.names[i] == name] or places
        if len(places) > 1:
            raise DicomprepError(f"{self.origin} has more than one column {name!r}. Rename all but one.")
        if not places:
            hint = suggest(name, self.names, 40) + encoding_hint(self.names)
            raise SettingError(printable(f"{self.origin} has no column {name!r}. {hint}"))
        return [cells[places[0]] if places[0] < len(cells) else "" for _, cells in self.records]

    def at(self, record: int) -> str:
        """Where a record is, for the start of a message."""
        return f"{self.origin}, {self.unit} {self.records[record][0]}"

    def only(self, kept: Iterable[bool]) -> "Table":
        return self._replace(records=[record for record, keep in zip(self.records, kept, strict=True) if keep])


def read_table(source: TableSource, wanted: Sequence[str], encoding: str | None = None, alone: bool = False) -> Table:
    """Read a CSV or TSV file, which may be compressed; a Parquet file; a data frame; or a dict of columns.

    Args:
        wanted: Names that help to find the header.
        alone: Accept a first line with nothing under it.
    """
    if not isinstance(source, str | os.PathLike):
        return _from_columns("The table", source)
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file, pa.input_stream(file, _COMPRESSIONS.get(path.suffix.lower())) as stream:
            data = stream.read()
        if data.startswith(b"PAR1"):
            return _from_columns(str(path), pq.ParquetFile(pa.BufferReader(data)).read())
    except (OSError, pa.ArrowException) as error:
        raise DicomprepError(f"Can't read {path}: {cause(error)}.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DicomprepError(f"{path} is a workbook or a zip file. Save the sheet as CSV.")
    table = _from_text(str(path), decode_text(data, path, encoding), wanted)
    if not table.names or not (table.records or alone):
        raise DicomprepError(f"{path} has no rows under a header.")
    return table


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


def _text(value: object) -> str:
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
        cells = next(csv.reader([lines[choice[0]][:100_000]], delimiter=choice[1]), [])
        names = [name for name in cells if name.strip()]
        found = len(sought.intersection(map(plain_name, names))) * (len(names) > 1)
        return found, len(names)

    first, delimiter = max(((i, d) for i in range(min(len(lines), _TITLE_LINES)) for d in ",;\t|"), key=fit)
    records = list(_lines(origin, "\n".join(lines[first:]), first + 1, delimiter))
    names = records[0][1] if records else []
    for line, cells in records[1:]:
        if any(cells[len(names) :]):
            raise DicomprepError(
                f"{origin}, line {line}: there are more cells than the header's {len(names)}. "
                f"Put quotes around values that hold {delimiter!r}."
            )
        if any(cell.count("\n") and cell.count(delimiter) >= cell.count("\n") * (len(names) - 1) > 0 for cell in cells):
            raise unclosed_quote(f"{origin}, line {line}")
    return Table(origin, names, [record for record in records[1:] if record[1] != names])


def _lines(origin: str, text: str, first: int, delimiter: str) -> Iterator[Line]:
    """The records that aren't empty."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        if reader.line_num > start + 1 and any("\n" in cell.strip() for cell in cells):
            try:
                list(
                    csv.reader(lines[start : reader.line_num], delimiter=delimiter, skipinitialspace=True, strict=True)
                )
            except csv.Error:
                raise unclosed_quote(f"{origin}, line {first + start}") from None
        cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in cells]  # how Excel keeps 007 as text
        if any(cells):
            yield first + start, cells
        start = reader.line_num


def unclosed_quote(place: str) -> DicomprepError:
    return DicomprepError(f"{place}: a quote isn't closed, and swallows the lines after it.")
