"""The cells of a table as classes, findings or numbers, with one label for each key however many lines it has."""

import difflib
import math
import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.keys import Key
from dicomprep.labels.tables import Table, encoding_hint
from dicomprep.text import count, printable

KINDS = ("classes", "multilabel", "numbers")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>"}
#: What people write where they have no label, and what spreadsheets show for a failed formula.
_PLACEHOLDER = re.compile(r"[-\u2010-\u2015\u2212?._*/#]+|#[A-Z/0_ ]+[!?]|#NV|Err:\d+", re.IGNORECASE)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
MERGES = ("any", "majority", "mean")


class Targets(NamedTuple):
    kind: str
    values: NDArray[np.float64]  #: (records, targets) with NaN for gaps; for classes, one column of their numbers
    names: list[str]


class Policy(NamedTuple):
    """What becomes of the cells that are neither 0 nor 1. None leaves them as they are."""

    uncertain: float | None = None  #: for -1
    blank: float | None = None


def parse_targets(
    table: Table, columns: Sequence[str], kind: str, names: Sequence[str] | None, policy: Policy
) -> Targets:
    """Read one class, or a number for each column."""
    cells = [_cells(table, name) for name in columns]
    if not any(map(any, cells)):
        raise DicomprepError(f"{table.origin} has no label at all under {', '.join(columns)}.")
    if kind == "auto" and len(columns) == 1 and policy == Policy():
        found = [_number(cell) for cell in set(cells[0]) if cell]
        fractions = any(number is not None and number % 1 for number in found)
        kind = "numbers" if fractions and 2 * found.count(None) < len(found) else "classes"
        if set(found) == {-1, 0, 1}:
            raise _uncertain(table, "classes")
        if mixed := next((cell for cell in cells[0] if "|" in cell), None):
            raise SettingError(
                printable(f"{table.origin}: {columns[0]} has cells such as {mixed!r}. ")
                + "Pass kind='multilabel' if those list findings, or kind='classes' if each mix is one class."
            )
    if kind == "classes" and len(columns) == 1:
        return _classes(table, columns[0], cells[0], names)
    values = np.array([numbers(table, name) for name in columns]).T
    if policy.blank is not None:
        values[np.isnan(values)] = policy.blank
    if policy.uncertain is not None:
        values[values == -1] = policy.uncertain
    if kind == "classes":
        return _one_hot(table, columns, values, names)
    known = values[~np.isnan(values)]
    if kind == "auto":
        kind = "multilabel" if np.isin(known, (0, 1, *filter(None, policy))).all() else "numbers"
        if kind == "numbers" and np.isin(known, (-1, 0, 1)).all():
            raise _uncertain(table, "numbers")
    if kind == "multilabel" and (outside := np.argwhere((values < 0) | (values > 1))).size:
        record, column = outside[0].tolist()
        mend = " Say what that counts as, with uncertain=." * bool(values[record, column] == -1)
        raise DicomprepError(
            f"{table.at(record)}: multilabel targets run from 0 to 1, but {columns[column]} is "
            f"{values[record, column]:g}.{mend}"
        )
    return Targets(kind, values, list(columns))


def _uncertain(table: Table, kind: str) -> SettingError:
    return SettingError(
        f"{table.origin} has -1 among 0 and 1. If that means uncertain, say what it counts as with uncertain=. "
        f"Otherwise pass kind={kind!r}."
    )


def holds_numbers(table: Table, column: str) -> bool:
    """Whether most of a column's different cells are numbers, or yes and no."""
    numeric = [cell.lower() in _TRUTHS or _number(cell) is not None for cell in set(_cells(table, column)) if cell]
    return 2 * sum(numeric) >= len(numeric)


def parse_findings(
    table: Table, column: str, separator: str, names: Sequence[str] | None, blank: float | None
) -> Targets:
    """Read cells that list findings, such as "Mass|Nodule"."""
    cells = _without_placeholders(table, column, _cells(table, column), names)
    listed = [[_spelled(part) for part in cell.split(separator) if part.strip()] for cell in cells]
    found = _in_order(table, column, {finding for findings in listed for finding in findings})
    chosen = choose(table, found, names)
    places = {name: place for place, name in enumerate(chosen)}
    values = np.zeros((len(listed), len(chosen)))
    for line, findings in zip(values, listed, strict=True):
        line[[places[finding] for finding in findings if finding in places]] = 1
        if not findings:
            line[:] = math.nan if blank is None else blank
    return Targets("multilabel", values, chosen)


def spread(table: Table, targets: Targets, findings: list[str], names: Sequence[str] | None) -> Targets:
    """From a long form, in which each record has the value of one finding, to a column for each finding."""
    findings = [_spelled(_plain(finding)) for finding in findings]
    chosen = choose(table, _in_order(table, "The findings", set(findings) - {""}), names)
    own = np.array(findings)[:, None] == np.array(chosen)
    return Targets(targets.kind, np.where(own, targets.values, math.nan), chosen)


def choose(table: Table, found: list[str], names: Sequence[str] | None) -> list[str]:
    chosen = found if names is None else [_spelled(_plain(str(name))) for name in names]
    if absent := [name for name in chosen if name not in found]:
        unchosen = {name.casefold(): name for name in found if name not in chosen}
        for name in absent:
            if near := difflib.get_close_matches(name.casefold(), unchosen, 1, 0.8):
                raise SettingError(
                    printable(f"{table.origin} never names {name!r}, but {unchosen[near[0]]!r}. Spell it so.")
                )
        warnings.warn(printable(f"{table.origin} never names {absent}. It has {found[:40]}."), stacklevel=5)
    return chosen


def _cells(table: Table, name: str) -> list[str]:
    cells = table.column(name)
    plain = {cell: _plain(cell) for cell in set(cells)}
    return [plain[cell] for cell in cells]


def _plain(cell: str) -> str:
    """One spelling of accents and full-width letters, and "" for a gap."""
    cell = unicodedata.normalize("NFKC", cell)
    return "" if is_missing(cell) else cell


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds what programs write for a gap, such as NaN."""
    return cell.lower() in _MISSING


def _number(cell: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.inf
    return number if math.isfinite(number) else None


def numbers(table: Table, name: str) -> list[float]:
    """A column as numbers, with NaN for gaps."""
    cells = _cells(table, name)
    decimal_commas = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in set(cells))
    parsed = {"": math.nan}
    for record, cell in enumerate(cells):
        if cell in parsed:
            continue
        number = _TRUTHS.get(cell.lower(), _number(cell))
        if number is None or (not decimal_commas and _THOUSANDS.fullmatch(cell)):
            problem = "is not a number" if number is None else "could be a fraction or thousands"
            raise DicomprepError(
                f"{table.at(record)}: {name} {cell!r} {problem}. Write it like 1234.5, or leave it empty."
            )
        parsed[cell] = number
    return [parsed[cell] for cell in cells]


def word(text: str) -> str:
    """A class's name in the spelling that `words` gives it."""
    return _spelled(_plain(text))


def words(table: Table, name: str) -> list[str]:
    """A column of class names, each spelled one way, with "" for gaps."""
    cells = [_spelled(cell) for cell in _without_placeholders(table, name, _cells(table, name), None)]
    _in_order(table, name, set(cells) - {""})
    return cells


def _spelled(cell: str) -> str:
    return re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", " ".join(cell.split()))


def _without_placeholders(table: Table, name: str, cells: list[str], given: Sequence[str] | None) -> list[str]:
    """A minus is a class beside a plus, and so is whatever the user lists."""
    meant = {*map(str, given or ()), *(["-"] if "+" in cells else [])}
    placeholders = {cell for cell in set(cells) - meant if _PLACEHOLDER.fullmatch(cell)}
    if not placeholders:
        return cells
    records = [record for record, cell in enumerate(cells) if cell in placeholders]
    warnings.warn(
        printable(
            f"{table.at(records[0])}: {name} {cells[records[0]]!r} counts as no label, "
            f"on {count(len(records), 'line')} in all. If it is a class, list it in names=."
        ),
        stacklevel=6,
    )
    return ["" if cell in placeholders else cell for cell in cells]


def _in_order(table: Table, name: str, found: set[str]) -> list[str]:
    """Classes are in order of number if all are numbers, and else of name."""
    classes = sorted(found, key=lambda word: (word.casefold(), word))
    firsts: dict[str, str] = {}
    for word in classes:
        if (first := firsts.setdefault(word.casefold().rstrip("."), word)) != word:
            raise DicomprepError(f"{table.origin}: {name} has both {first!r} and {word!r}. Spell each class one way.")
    if all(_number(word) is not None for word in classes):
        classes.sort(key=lambda word: _number(word) or 0)
    if hint := encoding_hint(classes):
        warnings.warn(printable(f"{table.origin}:{hint}"), stacklevel=6)
    return classes


def _classes(table: Table, name: str, cells: list[str], given: Sequence[str] | None) -> Targets:
    cells = _without_placeholders(table, name, cells, given)
    mixes: dict[frozenset[str], str] = {}  # a|b and b|a are one class
    spelled = {
        cell: mixes.setdefault(frozenset(map(_spelled, cell.split("|"))), _spelled(cell))
        for cell in [*map(str, given or ()), *sorted(set(cells) - {""})]
    }
    classes = _in_order(table, name, {spelled[cell] for cell in cells if cell})
    if given is not None:
        classes = [str(word) for word in given]
        for record, cell in enumerate(cells):
            if cell and spelled[cell] not in classes:
                raise DicomprepError(
                    f"{table.at(record)}: {name} has the class {spelled[cell]!r}, which is not in {classes}."
                )
    codes = {word: code for code, word in enumerate(classes)}
    return Targets(
        "classes", np.array([codes[spelled[cell]] if cell else math.nan for cell in cells])[:, None], classes
    )


def _one_hot(table: Table, columns: Sequence[str], values: NDArray[np.float64], names: Sequence[str] | None) -> Targets:
    marked = np.nan_to_num(values)
    wrong = np.flatnonzero(~np.isin(marked, (0, 1)).all(axis=1) | (marked.sum(axis=1) > 1))
    if wrong.size or names is not None:
        raise SettingError(
            "kind 'classes' takes one target, or else no names= and a column for each class, of which one is 1."
            + (f" {table.at(wrong[0])} is not so." if wrong.size else "")
        )
    return Targets("classes", np.where(marked.any(axis=1), marked.argmax(axis=1), math.nan)[:, None], list(columns))


class Lines(NamedTuple):
    """The labels of some keys."""

    keys: list[Key]
    values: Floats
    records: NDArray[np.int64]  #: the first of each in the table

    def grouped(self, by: Iterable[Hashable]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The group of each line, and the first line of each group."""
        numbers: dict[Hashable, int] = {}
        groups = np.array([numbers.setdefault(name, len(numbers)) for name in by], np.int64)
        return groups, np.unique(groups, return_index=True)[1]

    def of_groups(self, firsts: NDArray[np.int64], values: Floats) -> "Lines":
        return Lines([self.keys[first] for first in firsts], values, self.records[firsts])


def unite(table: Table, lines: Lines, by: Iterable[Hashable], partial: bool, listed: bool) -> Lines:
    """Make one line of those that belong together.

    Args:
        partial: Each line has only some of the targets. Otherwise the lines must be the same.
        listed: Lines name what is there, so that they can't conflict.
    """
    groups, firsts = lines.grouped(by)
    united = _reduce(np.fmax, groups, lines.values)
    differs = (lines.values != united[groups]) & ~(np.isnan(lines.values) & (partial | np.isnan(united[groups])))
    if differs.any() and not listed:
        line, target = np.argwhere(differs)[0]
        other = np.flatnonzero((groups == groups[line]) & (lines.values[:, target] == united[groups[line], target]))[0]
        raise conflict(table, lines, *sorted((line, other)))
    return lines.of_groups(firsts, united)


def conflict(table: Table, lines: Lines, one: int, other: int) -> DicomprepError:
    numbers = " and ".join(str(table.records[lines.records[line]][0]) for line in (one, other))
    names = " and its copy ".join(dict.fromkeys(repr(", ".join(lines.keys[line])) for line in (one, other)))
    return DicomprepError(f"{table.origin}, lines {numbers}: conflicting labels for {names}. Keep one, or pass merge=.")


def vote(lines: Lines, targets: Targets, merge: str) -> Lines:
    """Merge the opinions on each key. Gaps have no vote, and a majority is more than half."""
    groups, firsts = lines.grouped(lines.keys)
    values = lines.values
    if targets.kind != "multilabel" and merge != {"classes": "majority", "numbers": "mean"}[targets.kind]:
        raise SettingError(f"merge={merge!r} doesn't apply to {targets.kind}. Pass kind='multilabel'.")
    if merge == "any":
        return lines.of_groups(firsts, _reduce(np.fmax, groups, values))
    if targets.kind == "classes":
        values = (values == np.arange(len(targets.names))).astype(np.float64)
    with np.errstate(invalid="ignore"):
        mean = _reduce(np.add, groups, np.nan_to_num(values)) / _reduce(np.add, groups, 1.0 - np.isnan(values))
    if targets.kind == "classes":
        return lines.of_groups(firsts, np.where(mean.max(axis=1) > 0.5, mean.argmax(axis=1), np.nan)[:, None])
    return lines.of_groups(firsts, mean if merge == "mean" else np.where(np.isnan(mean), np.nan, mean > 0.5))


def _reduce(operation: np.ufunc, groups: NDArray[np.int64], values: Floats) -> Floats:
    order = np.argsort(groups, kind="stable")
    return operation.reduceat(values[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))
