"""One label for each key, from the several lines that a table may have for it."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.keys import Key
from dicomprep.labels.tables import Table
from dicomprep.labels.targets import Targets

MERGES = ("any", "majority", "mean")
Floats = NDArray[np.float64]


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
        raise SettingError(f"merge={merge!r} can't be had for {targets.kind}. Pass kind='multilabel'.")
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
