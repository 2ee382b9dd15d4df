"""The rows whose scores are pooled to one line for a series, a study or a patient. Unlike modalities never are."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, one_of

#: The index columns that the rows of each level share. The last names them.
LEVELS = {
    "patient": ("patient_id",),
    "study": ("patient_id", "study_uid"),
    "series": ("patient_id", "study_uid", "series_uid"),
}
_REDUCTIONS: dict[str, Callable[..., NDArray]] = {"mean": np.mean, "max": np.max}
_ALIKE = {"DX": "CR"}  # both are plain radiographs


def columns_of(level: str) -> tuple[str, ...]:
    return LEVELS[one_of("pool", level.removesuffix("_uid").removesuffix("_id"), LEVELS)]


def reduction(name: str) -> Callable[..., NDArray]:
    return _REDUCTIONS[one_of("reduce", name, _REDUCTIONS)]


def groups_of(cache: Cache, rows: NDArray[np.int64], level: str) -> dict[tuple[str, str | None], list[int]]:
    """For each UID or ID and each of its modalities, the places among some rows."""
    column = columns_of(level)[-1]
    groups = defaultdict(list)
    owners: dict[str, str | None] = {}
    people = patients(cache)
    for place, record in enumerate(cache.columns(*{column, "row", "path", "modality"}).take(rows).to_pylist()):
        record["patient_id"] = people[record["row"]]
        if (name := record[column]) is None:
            raise DicomprepError(f"Can't pool by {level}: {record['path']!r} has no {column}.")
        if owners.setdefault(name, record["patient_id"]) != record["patient_id"]:
            raise DicomprepError(f"Can't pool by {level}: several patients have the {column} {name!r}.")
        groups[name, _ALIKE.get(record["modality"], record["modality"])].append(place)
    return dict(groups)


def pool_by_name(cache: Cache, rows: NDArray[np.int64], scores: NDArray, level: str, reduce: str) -> dict[str, NDArray]:
    """The pooled scores of some rows, by UID or ID. Raises if one of those has unlike modalities."""
    pooled = {}
    for (name, modality), places in groups_of(cache, rows, level).items():
        if name in pooled:
            raise DicomprepError(
                f"Can't pool by {level}: {name!r} has images of {modality or 'no modality'} and of another modality. "
                "Choose one with modality=."
            )
        pooled[name] = reduction(reduce)(scores[places], axis=0)
    return pooled
