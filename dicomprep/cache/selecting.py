"""Evaluating the conditions of `--where` on the rows of a cache."""

import re
import warnings
from collections.abc import Iterable
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dicomprep.arrays import Booleans, Rows
from dicomprep.cache.conditions import INDEXED, Condition, FromList, age_as_text, say_unmatched
from dicomprep.cache.parquet import ADDED_BY_RULES, as_mask, booleans, integers, tags_hash
from dicomprep.cache.snapshot import Snapshot
from dicomprep.errors import SettingError
from dicomprep.text import count

_MOST_PREFILTERED = 50  # patterns


def passing(snapshot: Snapshot, conditions: Iterable[Condition], rows: Rows) -> Booleans:
    """Which of some rows meet all the conditions. Raises if that depends on a value which the index lacks."""
    passes = np.ones(len(rows), bool)
    unknowns = []
    for condition in conditions:
        column = _column_of(snapshot, condition.keyword)
        unknown = unread(snapshot, column)[rows]
        passes &= unknown | _holds(condition, snapshot.columns(column)[0])[rows]
        if isinstance(condition, FromList) and (left := unmatched_in(condition, snapshot.columns(column)[0])):
            warnings.warn(say_unmatched(str(condition), left), stacklevel=4)
        unknowns.append((condition.keyword, column, unknown))
    for keyword, column, unknown in unknowns:
        if (lacking := rows[unknown & passes]).size:
            mend = "an earlier release read them. Run its ingest again with --renew"
            if snapshot.manifest.withheld is not None:
                mend = "the original cache lacked it. Ingest into that with --renew and copy it again"
            elif column == keyword:
                mend = "their files were gone when that tag was added. Restore the files and ingest again"
            raise SettingError(
                f"The {keyword} of {count(len(lacking), 'row')} of {snapshot.name}, such as row {lacking[0]}, is "
                f"unknown: {mend}, or leave those rows out with --rows or rows=."
            )
    return passes


def may_pass(index: pa.Table, conditions: Iterable[Condition]) -> Booleans:
    """Which records of an index no condition rules out. One on an attribute that it lacks rules out none."""
    passes = np.ones(len(index), bool)
    for condition in conditions:
        if condition.column in index.column_names:
            values = index[condition.column]
            passes &= _holds(condition, values) | booleans(values.is_null())
    return passes


def unmatched_in(condition: FromList, values: pa.ChunkedArray) -> list[str]:
    """The values of a list that match nothing in a column of the index."""
    return condition.unmatched(_as_text(value, condition.vr) for value in pc.unique(values).to_pylist())


def _column_of(snapshot: Snapshot, keyword: str) -> str:
    manifest = snapshot.manifest
    column = INDEXED[keyword][0] if keyword in INDEXED else None
    if keyword in manifest.tags and (column is None or unread(snapshot, column).any()):
        return keyword
    if manifest.withheld is not None and (column is None or column in manifest.withheld):
        raise SettingError(
            f"{snapshot.name} is pseudonymised, and has no {keyword}. Choose the rows in the cache that it was "
            f"copied from and copy those, or copy that again with --keep {column or keyword}."
        )
    if column is None:
        raise SettingError(
            f"The index of {snapshot.name} has no {keyword}. Add it by running its ingest again with --tag {keyword}."
        )
    return column


def unread(snapshot: Snapshot, column: str) -> Booleans:
    """For each row, whether its file was last read before the index had a column, so that a null says nothing."""
    tags = snapshot.manifest.tags
    if column not in tags:
        return read_before(snapshot, ADDED_BY_RULES.get(column, 0))
    earlier = np.array([tags_hash(tags[:length]) for length in range(tags.index(column) + 1)], np.uint64)
    return _rows_of_files(snapshot, np.isin(integers(snapshot.file_columns("settings")[0]), earlier))


def read_before(snapshot: Snapshot, rules: int) -> Booleans:
    """For each row, whether its file was last read under an earlier version of the reading rules than `rules`."""
    is_earlier = integers(snapshot.file_columns("rules")[0], missing=1) < rules if rules else np.zeros(0, bool)
    return _rows_of_files(snapshot, is_earlier)


def _rows_of_files(snapshot: Snapshot, files: Booleans) -> Booleans:
    found = np.zeros(snapshot.manifest.rows, bool)
    if files.any():
        found[integers(pc.list_flatten(snapshot.file_columns("rows")[0].filter(files)))] = True
    return found


def _holds(condition: Condition, values: pa.ChunkedArray) -> Booleans:
    """Whether a condition holds for each value of a column. It is asked once for each distinct value that may match."""
    is_negative = condition.operator == "!="
    is_prefiltered = condition.is_textual and len(condition.patterns) <= _MOST_PREFILTERED
    distinct = pc.unique(_candidates(condition, values) if is_prefiltered else values)
    matches = [condition.holds(_as_text(value, condition.vr)) != is_negative for value in distinct.to_pylist()]
    return booleans(pc.is_in(values, distinct.filter(as_mask(np.array(matches, bool))))) != is_negative


def _candidates(condition: Condition, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefilter the texts to those that contain the longest literal part of a pattern. Of a million IDs, few do."""
    parts = (max(re.split(r"[*?]", pattern.upper()), key=len) for pattern in condition.patterns)
    may_match = pc.match_substring_regex(pc.ascii_upper(values), "|".join(map(re.escape, parts)))
    return values.filter(pc.or_(may_match, pc.invert(pc.string_is_ascii(values))), null_selection_behavior="emit_null")


def _as_text(value: object, vr: str) -> str | None:
    """A value of the index as its header had it."""
    if isinstance(value, date):
        return value.isoformat().replace("-", "")
    if isinstance(value, float) and vr == "AS":
        return age_as_text(value)
    return None if value is None else str(value)
