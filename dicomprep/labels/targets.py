"""The text of label cells as classes or numbers."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.tables import Table

KINDS = ("classes", "multilabel", "numbers")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def parse_targets(
    table: Table, names: Sequence[str], kind: str, classes: Sequence[str] | None
) -> tuple[str, np.ndarray, list[str]]:
    """The kind, the values as (records, targets) with NaN for gaps, and the names of the classes."""
    columns = [[_plain(cell) for cell in table.column(name)] for name in names]
    if not any(map(any, columns)):
        raise DicomprepError(f"{table.origin} has no label at all under {', '.join(names)}.")
    if kind == "classes" and len(names) > 1:
        raise SettingError(f"kind 'classes' takes one target, not {len(names)}.")
    if kind == "auto" and len(names) == 1:
        numbers = [_number(cell) for cell in set(columns[0]) if cell]
        fractions = any(number is not None and number % 1 for number in numbers)
        kind = "numbers" if fractions and 2 * numbers.count(None) < len(numbers) else "classes"
    if kind == "classes":
        return kind, *_classes(table, names[0], columns[0], classes)
    values = np.array([_numbers(table, name, cells) for name, cells in zip(names, columns, strict=True)]).T
    known = values[~np.isnan(values)]
    if kind == "auto":
        kind = "multilabel" if np.isin(known, (0, 1)).all() else "numbers"
    if kind == "multilabel" and (outside := known[(known < 0) | (known > 1)]).size:
        raise DicomprepError(f"{table.origin}: multilabel targets run from 0 to 1, but one is {outside[0]:g}.")
    return kind, values, []


def _plain(cell: str) -> str:
    """One spelling of accents and full-width letters, and "" for a gap."""
    cell = unicodedata.normalize("NFKC", cell)
    return "" if cell.lower() in _MISSING else cell


def _number(cell: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.inf
    return number if math.isfinite(number) else None


def _numbers(table: Table, name: str, cells: list[str]) -> list[float]:
    decimal_commas = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells)
    numbers = []
    for (line, _), cell in zip(table.records, cells, strict=True):
        number = _TRUTHS.get(cell.lower(), _number(cell)) if cell else math.nan
        if number is None or (not decimal_commas and _THOUSANDS.fullmatch(cell)):
            problem = "is not a number" if number is None else "could be a fraction or thousands"
            raise DicomprepError(
                f"{table.origin}, line {line}: {name} {cell!r} {problem}. Write it like 1234.5, or leave it empty."
            )
        numbers.append(number)
    return numbers


def _classes(table: Table, name: str, cells: list[str], given: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """Classes are in order of number if all are numbers, and else of name."""
    spelled = {cell: re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", " ".join(cell.split())) for cell in set(cells) if cell}
    classes = sorted(set(spelled.values()), key=lambda word: (word.casefold(), word))
    firsts: dict[str, str] = {}
    for word in classes:
        if (first := firsts.setdefault(word.casefold().rstrip("."), word)) != word:
            raise DicomprepError(f"{table.origin}: {name} has both {first!r} and {word!r}. Spell each class one way.")
    if all(_number(word) is not None for word in classes):
        classes.sort(key=lambda word: _number(word) or 0)
    if given is not None:
        found = classes
        classes = [str(word) for word in given]
        if unknown := [word for word in found if word not in classes]:
            raise DicomprepError(f"{table.origin}: {name} has the class {unknown[0]!r}, which is not in {classes}.")
    codes = {word: code for code, word in enumerate(classes)}
    return np.array([[codes[spelled[cell]] if cell else math.nan] for cell in cells]).reshape(-1, 1), classes
