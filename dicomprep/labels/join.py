"""Joining a table of labels to the rows of a cache."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, within
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels import saving, targets
from dicomprep.labels.matching import Columns, Matching, as_list, likely_keys
from dicomprep.labels.tables import TableSource, read_table
from dicomprep.labels.targets import KINDS, Policy, Targets
from dicomprep.text import count, printable

_UNCERTAIN = {"positive": 1.0, "negative": 0.0, "ignore": math.nan}


@dataclass(frozen=True, eq=False, repr=False)
class Labels:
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

    rows: NDArray[np.int64]
    values: NDArray
    kind: str
    names: list[str]
    unlabelled_rows: NDArray[np.int64]
    unmatched_keys: list[str]
    images: RowIdentities

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[NDArray]:
        return iter(self.values)

    def __getitem__(self, rows: ArrayLike) -> NDArray:
        rows = np.asarray(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Labels are looked up by row numbers, not by {rows.dtype}. All are in `values`.")
        places = np.searchsorted(self.rows, rows).clip(max=len(self) - 1)
        if (lacking := self.rows[places] != rows).any():
            raise DicomprepError(f"Row {rows[lacking].flat[0]} has no label. Keep to `labels.rows`.")
        return self.values[places]

    def check_cache(self, cache: Cache) -> None:
        """Raise unless the rows of a cache are those that the labels were joined to."""
        if problem := self.images.mismatch(cache):
            raise SettingError(
                f"These labels were joined to other rows than those of {cache.path}: {problem}. Join them to it."
            )

    def save(self, path: PathLike) -> None:
        """Write one file that `np.load` can open too. To give it out, include it in a copy with a key.

        Args:
            path: Such as "labels.npz".
        """
        about = {"kind": self.kind, "names": self.names}
        saving.save(path, "labels", self.images, about, values=self.values, unlabelled_rows=self.unlabelled_rows)

    @classmethod
    def load(cls, path: PathLike, cache: Cache | PathLike | None = None) -> "Labels":
        """Open saved labels.

        Args:
            path: What `save` wrote.
            cache: Their cache, or a copy without a key; any other is refused. Rows that it lacks are dropped.
        """
        with saving.loading(path, "labels") as (about, images, arrays):
            rows = images.rows.astype(np.int64)
            labels = cls(rows, arrays["values"], about["kind"], about["names"], arrays["unlabelled_rows"], [], images)
        if cache is None:
            return labels
        cache = as_cache(cache)
        labels.check_cache(cache)
        return labels.moved_to(cache, np.where(cache.is_erased(rows), -1, rows))

    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> "Labels":
        """The same labels on other rows of a cache: one for each of `self.rows`, or -1 to drop it."""
        order = np.argsort(rows)
        order = order[rows[order] >= 0]
        rows = rows[order]
        images = RowIdentities.of_frames(cache, rows, drawn=False)
        return Labels(rows, self.values[order], self.kind, list(self.names), np.setdiff1d(cache.rows, rows), [], images)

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


def join_labels(
    cache: Cache | PathLike,
    table: TableSource,
    target: str | Sequence[str],
    *,
    on: Columns = None,
    key: Columns = None,
    kind: str = "auto",
    names: Sequence[str] | None = None,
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
        kind: "classes", "multilabel" or "numbers". "auto" takes one target as classes unless it has fractions, and
            several as multilabel if they hold only 0 and 1. One multilabel target of text lists findings.
        names: The classes in their order, or the findings to keep; by default those in the table, sorted. Give the
            training labels' names when joining a second table, which may lack some.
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
    merge = None if merge is None else one_of("merge", merge, targets.MERGES)
    policy = Policy(_parse_uncertain(uncertain), None if blank is None else within("blank", blank, -1e30, 1e30))
    content = read_table(table, [*columns, *likely_keys(on, key)], encoding)
    matching = Matching(cache, content, on, key, prefix, key_separator)
    content = matching.table
    findings = content.column(finding) if finding else matching.suffixes
    numeric = all(targets.holds_numbers(content, column) for column in columns)
    listed = len(columns) == 1 and not numeric and (kind == "multilabel" or (kind == "auto" and merge is not None))
    if listed:
        found = targets.parse_findings(content, columns[0], separator, names, policy.blank)
    elif findings or (merge and kind == "auto"):
        found = _as_columns(matching, columns, kind, policy, findings, names)
    else:
        found = targets.parse_targets(content, columns, kind if names is None else "classes", names, policy)
        if names is None and len(columns) == 1 and _ends_in_a_footer(matching, found):
            own = found.names[int(found.values[-1, 0])]
            warnings.warn(
                printable(f"{content.at(-1)} names no row, and is the only one of the class {own!r}. ")
                + "It is left out as a footer. If that is a class, list it in names=.",
                stacklevel=2,
            )
            found = targets.parse_targets(content._replace(records=content.records[:-1]), columns, kind, None, policy)

    records = np.flatnonzero(~np.isnan(found.values).all(axis=1))
    lines = targets.Lines([matching.keys[record] for record in records], found.values[records], records)
    if not any(map(matching.rows, lines.keys)):
        raise matching.nothing_matches("label")
    lines = _one_line_each(matching, lines, found, rater, merge, partial=bool(findings), listed=listed)
    return _labels(cache, matching, lines, found)


def _parse_uncertain(uncertain: str | float | None) -> float | None:
    if isinstance(uncertain, str):
        return _UNCERTAIN[one_of("uncertain", uncertain, _UNCERTAIN)]
    return None if uncertain is None else within("uncertain", uncertain, 0, 1)


def _as_columns(
    matching: Matching, columns: list[str], kind: str, policy: Policy, findings: list[str], names: Sequence[str] | None
) -> Targets:
    """Targets that are numbers even if there is only one, as a long form and a vote need them."""
    if findings and (len(columns) > 1 or kind == "classes"):
        raise SettingError("A long form has one target, of numbers.")
    policy = policy._replace(blank=math.nan) if policy.blank is None else policy
    found = targets.parse_targets(matching.table, columns, kind, None, policy)
    return targets.spread(matching.table, found, findings, names) if findings else found


def _one_line_each(
    matching: Matching,
    lines: targets.Lines,
    found: Targets,
    rater: str | None,
    merge: str | None,
    partial: bool,
    listed: bool,
) -> targets.Lines:
    """Only lines that name a row are looked at, so that the others may disagree."""
    table = matching.table
    matched = np.flatnonzero([bool(matching.rows(key)) for key in lines.keys])
    lines = lines.of_groups(matched, lines.values[matched])
    if rater:
        raters = table.column(rater)
        opinions = [(key, raters[record]) for key, record in zip(lines.keys, lines.records, strict=True)]
        lines = targets.unite(table, lines, opinions, partial, listed)
    if merge:
        return targets.vote(lines, found, merge)
    return targets.unite(table, lines, lines.keys, partial, listed and not rater)


def _labels(cache: Cache, matching: Matching, lines: targets.Lines, found: Targets) -> Labels:
    chosen = np.full(len(cache), -1)
    for line in np.flatnonzero(~np.isnan(lines.values).all(axis=1)).tolist():
        for row in matching.rows(lines.keys[line]):
            if chosen[row] >= 0 and not np.array_equal(lines.values[chosen[row]], lines.values[line], equal_nan=True):
                raise targets.conflict(matching.table, lines, chosen[row], line)
            chosen[row] = line
    rows = np.flatnonzero(chosen >= 0)
    if not rows.size:
        raise DicomprepError(f"No row has a majority in {matching.table.origin}.")
    values = lines.values[chosen[rows]]
    values = values[:, 0].astype(np.int64) if found.kind == "classes" else values.astype(np.float32)
    unlabelled = np.setdiff1d(cache.rows, rows)
    images = RowIdentities.of_frames(cache, rows, drawn=False)
    labels = Labels(rows, values, found.kind, found.names, unlabelled, matching.unmatched, images)
    if matching.unmatched or unlabelled.size:
        warnings.warn(f"Not everything matched: {labels}", stacklevel=3)
    return labels


def _ends_in_a_footer(matching: Matching, found: Targets) -> bool:
    """A footer in words that aren't known shows as a last line that names no row, and has a class of its own."""
    *others, last = found.values[:, 0].tolist()
    is_own = found.kind == "classes" and bool(others) and not math.isnan(last) and last not in others
    return is_own and not matching.rows(matching.keys[-1])
