"""`Labels` and `join_labels`: the cells of a table as classes, findings or numbers for the rows of a cache."""

import math
import re
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Floats, Int64s, Rows
from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, suggest, within
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels import base
from dicomprep.labels.base import RowAnnotations, absent_is_empty
from dicomprep.labels.match import ImageIndex, Names, TableKey, TableMatch, as_list, likely_keys
from dicomprep.tables import Table, TableSource, as_number, holds_numbers, numbers, plain_cell, plain_cells, read_table
from dicomprep.text import count, printable

KINDS = ("classes", "multilabel", "numbers")
_IGNORED = -100  # the class that torch's losses pass over
_MERGES = ("any", "majority", "mean")
_UNCERTAIN = {"positive": 1.0, "negative": 0.0, "ignore": math.nan}
#: What people write where they have no label, and what spreadsheets show for a failed formula.
_PLACEHOLDER = re.compile(r"[-\u2010-\u2015\u2212?._*/#]+|#[A-Z/0_ ]+[!?]|#NV|Err:\d+", re.IGNORECASE)


class ClassNames(list[str]):
    """The names of some classes, which remember the column that they are the values of.

    So a report of a `Classifier` that is given them can say "pneumonia" where the table has only 0 and 1.
    """

    def __init__(self, names: Iterable[str] = (), target: str | None = None) -> None:
        super().__init__(names)
        self.target = target or getattr(names, "target", None)


@dataclass(frozen=True, eq=False, repr=False)
class Labels(RowAnnotations):
    """Classes, findings or numbers for some rows of a cache, as `join_labels` gives them.

    Attributes:
        rows: The labelled rows, rising.
        values: int64 (N,) for classes; else float32 (N, targets), with NaN for gaps.
        kind: "classes", "multilabel" or "numbers".
        names: The names of the classes, or else of the targets: one for each output of a model.
        unlabelled_rows: Rows of the cache that got no label.
        unmatched_keys: Keys of the table that name no row.
        images: Which images the labelled rows show, so that another cache is refused.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> labels.names, labels[[0, 1]]  # the values of those rows of the cache
        (['mass', 'normal'], array([1, 0]))
    """

    rows: Rows
    values: NDArray
    kind: str
    names: list[str]
    unlabelled_rows: Rows
    unmatched_keys: list[str]
    images: RowIdentities

    def __iter__(self) -> Iterator[NDArray]:
        return iter(self.values)

    def __getitem__(self, rows: ArrayLike) -> NDArray:
        return self.values[self._places(rows)]

    def per_image(self) -> "ImageLabels":
        """The same labels for a loader of `Groups` or `Slices`, which then gives one for each image of a sample.

        They have the shape of `batch.rows`. Where that has -1, a class is -100, which torch's losses ignore, and a
        finding or a number is NaN.

        Examples:
            >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
            >>> next(iter(dp.Loader(cache, 2, labels=labels.per_image(), sample=dp.Groups()))).labels.tolist()
            [[1], [0]]
        """
        return ImageLabels(**vars(self))

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too. To give it out, include it in a copy with a key.

        Args:
            path: Such as "labels.npz".
        """
        about = {"kind": self.kind, "names": self.names, "target": ClassNames(self.names).target}
        base.save(path, "labels", self.images, about, values=self.values, unlabelled_rows=self.unlabelled_rows)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Labels":
        """Open saved labels.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with base.loading(path, "labels") as (about, images, arrays):
            rows = images.rows.astype(np.int64)
            names = ClassNames(about["names"], about.get("target"))
            labels = cls(rows, arrays["values"], about["kind"], names, arrays["unlabelled_rows"], [], images)
        return labels._loaded_for(cache)

    def moved_to(self, cache: Cache, rows: Rows) -> "Labels":
        """The same labels on other rows of a cache: one for each of `self.rows`, or -1 to drop it."""
        order = np.argsort(rows)
        order = order[rows[order] >= 0]
        rows = rows[order]
        images = RowIdentities.of_frames(cache, rows, drawn=False)
        return Labels(
            rows, self.values[order], self.kind, ClassNames(self.names), np.setdiff1d(cache.rows, rows), [], images
        )

    def classes_in_use(self) -> NDArray[np.bool_]:
        """For each name, whether any row has that class or finding, or a number for that target."""
        if self.kind == "classes":
            return np.isin(np.arange(len(self.names)), self.values)
        is_stated = ~np.isnan(self.values)
        return (is_stated if self.kind == "numbers" else is_stated & (self.values != 0)).any(axis=0)

    def __repr__(self) -> str:
        examples = f", such as {self.unmatched_keys[0]!r}" if self.unmatched_keys else ""
        return (
            f"Labels({self.kind} {self.names[:20]} on {count(len(self), 'row')}; "
            f"{count(len(self.unlabelled_rows), 'row')} without a label; "
            f"{count(len(self.unmatched_keys), 'key')} without a row{examples})"
        )


class ImageLabels(Labels):
    """Labels that a loader gives for each image of a sample, and not once for the whole sample."""

    def padded(self, rows: Rows) -> NDArray:
        """The labels of some rows in any shape, among which -1 stands for no image."""
        filling = _IGNORED if self.kind == "classes" else np.nan
        labels = np.full((*rows.shape, *self.values.shape[1:]), filling, self.values.dtype)
        labels[rows >= 0] = self[rows[rows >= 0]]
        return labels


class _Targets(NamedTuple):
    """The labels in each record of a table."""

    kind: str
    values: Floats  #: (records, targets) with NaN for gaps; for classes, one column of their numbers
    names: list[str]


class _Policy(NamedTuple):
    """What becomes of the cells that are neither 0 nor 1. None leaves them as they are."""

    uncertain: float | None = None  #: for -1
    blank: float | None = None


class _Wanted(NamedTuple):
    """What `names=` and `absent=` say about the findings of a table."""

    names: Sequence[str] | None
    may_be_absent: bool


class _Lines(NamedTuple):
    """Some lines of a table, or merged groups of them: the key and the labels of each."""

    keys: list[TableKey]
    values: Floats
    records: Int64s  #: the first of each in the table

    def grouped(self, by: Iterable[Hashable]) -> tuple[Int64s, Int64s]:
        """The group of each line, and the first line of each group."""
        numbers: dict[Hashable, int] = {}
        groups = np.array([numbers.setdefault(name, len(numbers)) for name in by], np.int64)
        return groups, np.unique(groups, return_index=True)[1]

    def of_groups(self, firsts: Int64s, values: Floats) -> "_Lines":
        return _Lines([self.keys[first] for first in firsts], values, self.records[firsts])


def join_labels(
    cache: Cache | PathLike,
    table: TableSource,
    target: str | Sequence[str],
    *,
    on: Names = None,
    key: Names = None,
    pattern: Names = None,
    kind: str = "auto",
    names: Sequence[str] | None = None,
    absent: str = "unknown",
    prefix: str = "",
    separator: str = "|",
    finding: str | None = None,
    key_separator: str | None = None,
    uncertain: str | float | None = None,
    blank: float | None = None,
    rater: str | None = None,
    merge: str | None = None,
    encoding: str | None = None,
) -> Labels:
    """Join a table of labels to the rows of a cache. It warns of whatever finds no partner.

    Args:
        cache: A `Cache` or its folder.
        table: A CSV or TSV file, which may be compressed; a Parquet file; a data frame; or a dict of columns.
        target: The table's column of labels, or several.
        on: What names a row: "path", "stem", "folder" or any index column; or several, such as ("path", "frame").
            By default it follows from the table's column names.
        key: The table's columns that hold those values; by default the ones of the same name.
        pattern: In place of `on`, a pattern that the end of each key fits, such as "*_{patient_id}". It is written as
            for `join_masks`.
        kind: "classes", "multilabel" or "numbers". "auto" takes one target as classes unless it has fractions, and
            several as multilabel if they hold only 0 and 1. One multilabel target of text lists findings.
        names: The classes in their order, or the findings to keep; by default those in the table, sorted. Give the
            training labels' names when joining a second table, which may lack some.
        absent: "empty" allows a finding among `names` that the table never mentions. In cells that list findings it
            is then negative, and in a long form a gap. By default it is an error, since its name may be misspelt.
        prefix: Is taken off the start of each key, such as a folder that the archive lacks.
        separator: Stands between the findings in one cell.
        finding: For a long form: the column that says which finding a line's target is of.
        key_separator: For a long form with keys like "ID_abc_subdural": what comes before the finding, here "_".
        uncertain: What -1 counts as: "positive", "negative", "ignore" for a gap, or a number from 0 to 1.
        blank: What an empty cell counts as, such as 0. By default it is a gap.
        rater: The column that says whose opinion a line is. Without it, each line is one opinion.
        merge: How to combine several opinions: "any", "majority" (more than half) or "mean". Otherwise they must agree.
        encoding: The encoding of a file that is not UTF-8, UTF-16 or Windows-1252.

    Examples:
        >>> dp.join_labels(cache, "archive/labels.csv", "finding", on="patient_id").names
        ['mass', 'normal']
        >>> table = {"Image": ["00", "01"], "Findings": ["Edema", "Edema|Mass"]}
        >>> dp.join_labels(cache, table, "Findings", on="stem", key="Image", kind="multilabel").values.tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    cache = as_cache(cache)
    columns = as_list(target)
    if not columns:
        raise SettingError("target must name at least one column of the table.")
    kind = one_of("kind", kind, ("auto", *KINDS))
    merge = None if merge is None else one_of("merge", merge, _MERGES)
    blank = None if blank is None else within("blank", blank, -1e30, 1e30)
    policy = _Policy(_parse_uncertain(uncertain), blank)
    wanted = _Wanted(names, absent_is_empty(absent))
    content = read_table(table, [*columns, *likely_keys(on, key)], encoding)
    match = TableMatch(ImageIndex(cache, cache.rows), content, on, key, pattern, prefix, key_separator)
    content = match.table
    findings = content.column(finding) if finding else match.suffixes
    numeric = all(holds_numbers(content, column) for column in columns)
    listed = len(columns) == 1 and not numeric and (kind == "multilabel" or (kind == "auto" and merge is not None))
    if listed:
        found = _parse_findings(content, columns[0], separator, wanted, policy.blank)
    elif findings or (merge and kind == "auto"):
        found = _as_columns(match, columns, kind, policy, findings, wanted)
    else:
        found = _parse_targets(content, columns, kind if names is None else "classes", names, policy)

    records = np.flatnonzero(~np.isnan(found.values).all(axis=1))
    lines = _Lines([match.keys[record] for record in records], found.values[records], records)
    if not any(map(match.rows, lines.keys)):
        raise match.nothing_matches("label")
    lines = _one_line_each(match, lines, found, rater, merge, partial=bool(findings), listed=listed)
    return _labels(cache, match, lines, found)


def _parse_uncertain(uncertain: str | float | None) -> float | None:
    if isinstance(uncertain, str):
        return _UNCERTAIN[one_of("uncertain", uncertain, _UNCERTAIN)]
    return None if uncertain is None else within("uncertain", uncertain, 0, 1)


def _as_columns(
    match: TableMatch, columns: list[str], kind: str, policy: _Policy, findings: list[str], wanted: _Wanted
) -> _Targets:
    """Read the targets as numbers even if there is only one column, as a long form and a vote need them."""
    if findings and (len(columns) > 1 or kind == "classes"):
        raise SettingError("A long form has one target, of numbers.")
    policy = policy._replace(blank=math.nan) if policy.blank is None else policy
    found = _parse_targets(match.table, columns, kind, None, policy)
    return _spread(match.table, found, findings, wanted) if findings else found


def _one_line_each(
    match: TableMatch,
    lines: _Lines,
    found: _Targets,
    rater: str | None,
    merge: str | None,
    partial: bool,
    listed: bool,
) -> _Lines:
    """Merge the lines of each key into one. _Lines that name no row are dropped first, so they may disagree."""
    table = match.table
    matched = np.flatnonzero([bool(match.rows(key)) for key in lines.keys])
    lines = lines.of_groups(matched, lines.values[matched])
    if rater:
        raters = table.column(rater)
        opinions = [(key, raters[record]) for key, record in zip(lines.keys, lines.records, strict=True)]
        lines = _unite(table, lines, opinions, partial, listed)
    if merge:
        return _vote(lines, found, merge)
    return _unite(table, lines, lines.keys, partial, listed and not rater)


def _labels(cache: Cache, match: TableMatch, lines: _Lines, found: _Targets) -> Labels:
    """Give each row the label of its key. Raises if two keys of one row, such as a file and its copy, disagree."""
    chosen = np.full(len(cache), -1)
    for line in np.flatnonzero(~np.isnan(lines.values).all(axis=1)).tolist():
        for row in match.rows(lines.keys[line]):
            if chosen[row] >= 0 and not np.array_equal(lines.values[chosen[row]], lines.values[line], equal_nan=True):
                raise _conflict(match.table, lines, chosen[row], line)
            chosen[row] = line
    rows = np.flatnonzero(chosen >= 0)
    if not rows.size:
        raise DicomprepError(f"No row has a majority in {match.table.origin}.")
    values = lines.values[chosen[rows]]
    values = values[:, 0].astype(np.int64) if found.kind == "classes" else values.astype(np.float32)
    unlabelled = np.setdiff1d(cache.rows, rows)
    images = RowIdentities.of_frames(cache, rows, drawn=False)
    labels = Labels(rows, values, found.kind, found.names, unlabelled, match.unmatched, images)
    if match.unmatched or unlabelled.size:
        warnings.warn(f"Not everything matched: {labels}", stacklevel=3)
    return labels


def _parse_targets(
    table: Table, columns: Sequence[str], kind: str, names: Sequence[str] | None, policy: _Policy
) -> _Targets:
    """Read one class, or a number for each column."""
    cells = [plain_cells(table, name) for name in columns]
    if not any(map(any, cells)):
        raise DicomprepError(f"{table.origin} has no label at all under {', '.join(columns)}.")
    if kind == "auto" and len(columns) == 1 and policy == _Policy():
        found = [as_number(cell) for cell in set(cells[0]) if cell]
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
        found_classes = _classes(table, columns[0], cells[0], names)
        return found_classes._replace(names=ClassNames(found_classes.names, columns[0]))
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
    return _Targets(kind, values, list(columns))


def _uncertain(table: Table, kind: str) -> SettingError:
    return SettingError(
        f"{table.origin} has -1 among 0 and 1. If that means uncertain, say what it counts as with uncertain=. "
        f"Otherwise pass kind={kind!r}."
    )


def _parse_findings(table: Table, column: str, separator: str, wanted: _Wanted, blank: float | None) -> _Targets:
    """Read cells that list findings, such as "Mass|Nodule"."""
    cells = _without_placeholders(table, column, plain_cells(table, column), wanted.names)
    listed = [[_spelled(part) for part in cell.split(separator) if part.strip()] for cell in cells]
    found = _in_order(table, column, {finding for findings in listed for finding in findings})
    chosen = _choose(table, found, wanted)
    places = {name: place for place, name in enumerate(chosen)}
    values = np.zeros((len(listed), len(chosen)))
    for line, findings in zip(values, listed, strict=True):
        line[[places[finding] for finding in findings if finding in places]] = 1
        if not findings:
            line[:] = math.nan if blank is None else blank
    return _Targets("multilabel", values, chosen)


def _spread(table: Table, targets: _Targets, findings: list[str], wanted: _Wanted) -> _Targets:
    """From a long form, in which each record has the value of one finding, to a column for each finding."""
    findings = [_spelled(plain_cell(finding)) for finding in findings]
    chosen = _choose(table, _in_order(table, "The findings", set(findings) - {""}), wanted)
    is_of_finding = np.array(findings)[:, None] == np.array(chosen)
    return _Targets(targets.kind, np.where(is_of_finding, targets.values, math.nan), chosen)


def _choose(table: Table, found: list[str], wanted: _Wanted) -> list[str]:
    """The findings to keep, in order. Raises for one that the table never names, unless the user has said so."""
    if wanted.names is None:
        return found
    chosen = [class_name(str(name)) for name in wanted.names]
    spellings = {name.casefold(): name for name in found}
    for name in (name for name in chosen if name not in found):
        if name.casefold() in spellings:
            raise SettingError(
                printable(f"{table.origin} never names {name!r}, but {spellings[name.casefold()]!r}. Spell it so.")
            )
        if not wanted.may_be_absent:
            raise SettingError(
                printable(f"{table.origin} never names {name!r}. {suggest(name, found, 40)} ")
                + "If no image of this table has that finding, pass absent='empty'."
            )
    return chosen


def class_name(text: str) -> str:
    """A class's name in the spelling that `class_names` gives it."""
    return _spelled(plain_cell(text))


def class_names(table: Table, name: str) -> list[str]:
    """A column of class names, each spelled one way, with "" for gaps."""
    cells = [_spelled(cell) for cell in _without_placeholders(table, name, plain_cells(table, name), None)]
    _in_order(table, name, set(cells) - {""})
    return cells


def _spelled(cell: str) -> str:
    """A class with single spaces, and without the ".0" that pandas gives a whole number."""
    return re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", " ".join(cell.split()))


def _without_placeholders(table: Table, name: str, cells: list[str], given: Sequence[str] | None) -> list[str]:
    """Cells with gaps in place of placeholders such as "?". A minus beside a plus is a class, as is any in `given`."""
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
    """Sort classes by number if all are numbers, and else by name. Raises if one is spelled in two ways."""
    classes = sorted(found, key=lambda word: (word.casefold(), word))
    firsts: dict[str, str] = {}
    for word in classes:
        if (first := firsts.setdefault(word.casefold().rstrip("."), word)) != word:
            raise DicomprepError(f"{table.origin}: {name} has both {first!r} and {word!r}. Spell each class one way.")
    if all(as_number(word) is not None for word in classes):
        classes.sort(key=lambda word: as_number(word) or 0)
    return classes


def _classes(table: Table, name: str, cells: list[str], given: Sequence[str] | None) -> _Targets:
    """Read a column that holds one class in each cell."""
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
    return _Targets(
        "classes", np.array([codes[spelled[cell]] if cell else math.nan for cell in cells])[:, None], classes
    )


def _one_hot(table: Table, columns: Sequence[str], values: Floats, names: Sequence[str] | None) -> _Targets:
    """Read a column for each class, of which one holds 1."""
    marked = np.nan_to_num(values)
    wrong = np.flatnonzero(~np.isin(marked, (0, 1)).all(axis=1) | (marked.sum(axis=1) > 1))
    if wrong.size or names is not None:
        raise SettingError(
            "kind 'classes' takes one target, or else no names= and a column for each class, of which one is 1."
            + (f" {table.at(wrong[0])} is not so." if wrong.size else "")
        )
    return _Targets("classes", np.where(marked.any(axis=1), marked.argmax(axis=1), math.nan)[:, None], list(columns))


def _unite(table: Table, lines: _Lines, by: Iterable[Hashable], partial: bool, listed: bool) -> _Lines:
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
        raise _conflict(table, lines, *sorted((line, other)))
    return lines.of_groups(firsts, united)


def _conflict(table: Table, lines: _Lines, one: int, other: int) -> DicomprepError:
    numbers = " and ".join(str(table.records[lines.records[line]][0]) for line in (one, other))
    names = " and its copy ".join(dict.fromkeys(repr(", ".join(lines.keys[line])) for line in (one, other)))
    return DicomprepError(f"{table.origin}, lines {numbers}: conflicting labels for {names}. Keep one, or pass merge=.")


def _vote(lines: _Lines, targets: _Targets, merge: str) -> _Lines:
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


def _reduce(operation: np.ufunc, groups: Int64s, values: Floats) -> Floats:
    order = np.argsort(groups, kind="stable")
    return operation.reduceat(values[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))
