"""Grouping rows by patient, study, series or any columns of the index."""

from collections.abc import Sequence

import numpy as np

from dicomprep.arrays import Int64s, Rows
from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of

#: The index columns that the rows of each level share. The last names them.
LEVELS = {
    "patient": ("patient_id",),
    "study": ("patient_id", "study_uid"),
    "series": ("patient_id", "study_uid", "series_uid"),
}
_ALIKE = {"DX": "CR"}  # both are plain radiographs


def parse_level(level: object) -> str:
    """One of `LEVELS`, which may also be called by its column."""
    return one_of("pool", str(level).lower().removesuffix("_uid").removesuffix("_id"), LEVELS)


def group_numbers(cache: Cache, rows: Rows, columns: Sequence[str], by_modality: bool = False) -> Int64s:
    """Number the groups of rows that share their patient and some columns, in the order of their first rows.

    A row that lacks a value gets -1. With `by_modality`, unlike modalities are never in one group.
    """
    values = [column.to_pylist() for column in cache.columns(*columns).take(rows).columns]
    modalities = cache.columns("modality")[0].take(rows).to_pylist() if by_modality else [None] * len(rows)
    people = patients(cache)
    numbers: dict[object, int] = {}
    found = np.full(len(rows), -1)
    for place, (row, modality, *shared) in enumerate(zip(rows.tolist(), modalities, *values, strict=True)):
        if None not in shared:
            key = people[row], _ALIKE.get(modality, modality), repr(shared)
            found[place] = numbers.setdefault(key, len(numbers))
    return found


def members_of(groups: Int64s, rows: Rows) -> list[Rows]:
    """The rows of each group, given a group's number for each row. Within a group they keep their order."""
    order = np.argsort(groups, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(groups[order])) + 1)
