"""Files that list rows of a cache: a number on each line, or a table with a column `row`.

A table that also says which images it means, as those of dicomprep do, is refused by any other cache.
"""

import os
import re

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.arrays import Rows
from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.labels.tables import DataFrame, Table, read_table
from dicomprep.text import printable, read_text

Pairs = DataFrame | PathLike | ArrayLike
_NUMBER = re.compile(r"\"?([0-9]{1,18})(?:\.0+)?\"?[,;\s]*")  # also as a spreadsheet or pandas saves it


def read_rows(path: PathLike, cache: Cache) -> Rows:
    """The rows of a cache that a file lists, rising and each once. In a list, `#` begins a comment."""
    lines = [(number, line.partition("#")[0].strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    cells = [(number, text) for number, text in lines if text.strip(",;")]
    if cells and re.search("[a-zA-Z]", cells[0][1]):
        table = read_table(path, ["row"], alone=True)
        return np.unique(rows_of(table.only(map(bool, table.column("row"))), cache))
    return np.unique(cache.check_range(np.array([_number(text, f"{path}, line {n}") for n, text in cells], np.int64)))


def rows_of(table: Table, cache: Cache) -> Rows:
    """A table's column `row`. Raises if its `identity`, or else its `sop_uid`, shows that it is of another cache."""
    rows = _column(table, "row", cache)
    if table.has("identity"):
        pairs = table.column("identity"), list(map(identity_text, cache.identities(rows).tolist()))
    elif table.has("sop_uid"):
        pairs = table.column("sop_uid"), cache.columns("sop_uid")[0].take(rows).to_pylist()
    else:
        return rows
    for record, (stated, own) in enumerate(zip(*pairs, strict=True)):
        if stated and stated != own and not cache.is_absent(rows[record]):
            raise SettingError(
                f"{table.at(record)}: this table is of another cache. Row {rows[record]} of {cache.path} shows "
                "another image."
            )
    return rows


def read_pairs(pairs: Pairs | None, cache: Cache) -> Rows:
    """(N, 2) rows, from those or from the findings of an audit."""
    if pairs is None:
        return np.empty((0, 2), np.int64)
    if isinstance(pairs, str | os.PathLike) or hasattr(pairs, "columns"):
        table = read_table(pairs, ["row", "other"], alone=True)  # type: ignore[arg-type]
        table = table.only(map(bool, table.column("other")))
        return np.stack([rows_of(table, cache), _column(table, "other", cache)], axis=1)
    rows = cache.check_range(pairs)
    if rows.size and rows.shape[1:] != (2,):
        raise SettingError(f"together must be the findings of an audit, or pairs of rows, not of shape {rows.shape}.")
    return rows.reshape(-1, 2)


def _column(table: Table, name: str, cache: Cache) -> Rows:
    numbers = [_number(text, table.at(record)) for record, text in enumerate(table.column(name))]
    return cache.check_range(np.array(numbers, np.int64))


def _number(text: str, place: str) -> int:
    if not (found := _NUMBER.fullmatch(text)):
        raise SettingError(printable(f"{place}: {text[:40]!r} is not one row's number."))
    return int(found[1])
