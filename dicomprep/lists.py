"""Lists of values that users supply, such as IDs: one on each line, or in one column of a table."""

import csv
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.text import plain_name, printable, read_text

#: A comment; also a fence of Markdown, and Excel's first line.
COMMENT = re.compile(r"(^|\s)#(\s.*|#.*)?$|^```.*|^sep=.$")
_DELIMITERS = ",;\t|"
_ROUNDED = re.compile(r"\d[.,]\d+E\+?\d+|\dE\+\d+", re.IGNORECASE)  # as a spreadsheet shows a long number
_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "<na>"}


class ListLine(NamedTuple):
    """A line of a list, without its comment."""

    number: int
    text: str

    def cells(self, delimiter: str) -> list[str]:
        """Its cells, empty ones included."""
        return [visible(cell) for cell in next(csv.reader([self.text], delimiter=delimiter, skipinitialspace=True), [])]

    @property
    def delimiter(self) -> str:
        """Whichever usual delimiter gives it the most cells."""
        return max(_DELIMITERS, key=lambda delimiter: len(self.cells(delimiter)))

    @property
    def values(self) -> list[str]:
        """Its cells that aren't empty."""
        return [cell for cell in self.cells(self.delimiter) if cell]


def read_lines(path: PathLike, encoding: str | None = None) -> list[ListLine]:
    """The lines of a text file that hold anything but a comment."""
    path = Path(path).expanduser()
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise SettingError(f"{path} is a workbook. Save its sheet as CSV, with the IDs as text.")
    texts = enumerate(read_text(path, encoding).split("\n"), 1)
    lines = (ListLine(number, COMMENT.sub("", text).strip(" ")) for number, text in texts)
    try:
        return [line for line in lines if line.values]
    except csv.Error as error:
        raise SettingError(f"{path} is no list of values: {error}.") from None


def read_values(path: PathLike, headings: Collection[str], encoding: str | None = None) -> list[str]:
    """The values of a list, each once.

    Args:
        path: A file with a value on each line, or a table.
        headings: What their column may be called, the best name first. Whatever stands above that line is a title.
        encoding: That of the file, if it is not a usual one.
    """
    lines = read_lines(path, encoding)
    names = list(map(plain_name, headings))
    header = next((line for line in lines if set(names) & set(map(plain_name, line.values))), None)
    if header and len(header.cells(header.delimiter)) > 1:
        cells = _column(path, header, lines[lines.index(header) + 1 :], names)
    else:
        # Two lists that were joined have a heading in the middle, and what stands above that is no title.
        first = lines.index(header) if header else 0
        titles = [line for line in lines[:first] if len(line.text.split()) > 1 or not re.search(r"\d", line.text)]
        cells = {line.number: _sole_value(path, line, next(iter(headings))) for line in lines if line not in titles}
    values: dict[str, None] = {}
    for number, cell in cells.items():
        value = unquoted(cell)
        check_not_rounded(value, f"{path}, line {number}")
        if value and not value.strip("*?"):
            raise SettingError(f"{path}, line {number}: {value} would match almost anything. Remove that line.")
        if not is_gap(value) and plain_name(value) not in names:
            values[value] = None
    if not values:
        raise SettingError(f"{path} lists no value, as after a failed export.")
    return list(values)


def _column(path: PathLike, header: ListLine, lines: list[ListLine], names: list[str]) -> dict[int, str]:
    """By line, the cells of the column that has the best of some names."""
    delimiter = header.delimiter
    headings = list(map(plain_name, header.cells(delimiter)))
    name = next(name for name in names if name in headings)
    if headings.count(name) > 1:
        raise SettingError(f"{path} has more than one column {name!r}. Rename all but one.")
    place = headings.index(name)
    cells = {}
    for line in lines:
        record = line.cells(delimiter)
        if any(record[len(headings) :]) or line.text.count('"') % 2:
            raise SettingError(
                f"{path}, line {line.number}: the cells don't fit the header. Save the column of values by itself."
            )
        cells[line.number] = record[place] if place < len(record) else ""
    return cells


def _sole_value(path: PathLike, line: ListLine, heading: str) -> str:
    if len(values := line.values) > 1:
        raise SettingError(
            f"{path}, line {line.number}: there are {len(values)} values. Put one on each line, or give the table a "
            f"header in which their column is called {heading}."
        )
    return values[0]


def visible(cell: str) -> str:
    """A cell without padding, and without the invisible marks that come along from web pages."""
    return cell.strip() if cell.isascii() else "".join(c for c in cell if unicodedata.category(c) != "Cf").strip()


def unquoted(cell: str) -> str:
    """An ID without what spreadsheets add to keep 007 as text, and pandas to a column of numbers that has gaps."""
    return re.sub(r"""^="(.*)"$|^'(.*?)'?$|^(\d+)\.0$""", r"\1\2\3", cell)


def is_gap(cell: str) -> bool:
    """Whether a cell is empty, or holds what programs write for a missing value, such as NaN."""
    return cell.lower() in _GAPS


def check_not_rounded(value: str, place: str) -> None:
    """Raise if a spreadsheet has taken an ID for a number, and rounded it."""
    if _ROUNDED.fullmatch(value):
        raise SettingError(
            printable(f"{place}: a spreadsheet has rounded the ID to {value}. Save that column as text.")
        )
