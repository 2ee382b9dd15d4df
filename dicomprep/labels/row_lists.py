"""The files that `--rows` takes: a number on each line, or a table with a column `row`."""

import re

import numpy as np
from numpy.typing import NDArray

from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.labels.tables import read_table
from dicomprep.text import printable, read_text

_NUMBER = re.compile(r"\"?([0-9]{1,18})(?:\.0+)?\"?[,;\s]*")  # also as a spreadsheet or pandas saves it


def read_rows(path: PathLike) -> NDArray[np.int64]:
    """The rows that a file lists, rising and each once. In a list, `#` begins a comment."""
    lines = [(number, line.partition("#")[0].strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    cells = [(number, text) for number, text in lines if text.strip(",;")]
    if cells and re.search("[a-zA-Z]", cells[0][1]):
        table = read_table(path, ["row"], alone=True)
        cells = [(line, text) for (line, _), text in zip(table.records, table.column("row"), strict=True) if text]
    rows = []
    for number, text in cells:
        if not (found := _NUMBER.fullmatch(text)):
            raise SettingError(printable(f"{path}, line {number}: {text[:40]!r} is not one row's number."))
        rows.append(int(found[1]))
    return np.unique(np.array(rows, np.int64))
