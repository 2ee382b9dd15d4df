"""Seeded, stratified splits that keep each patient on one side."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, whole, within
from dicomprep.labels.rows import Annotated
from dicomprep.labels.selection import Annotation, Annotations, select_rows, values_of
from dicomprep.text import count

Rows = NDArray[np.int64]


def split(
    cache: Cache | PathLike,
    fractions: Sequence[float] = (0.8, 0.2),
    *,
    labels: Annotations | None = None,
    rows: ArrayLike | None = None,
    by: str = "patient_id",
    seed: int = 0,
    groups: ArrayLike | None = None,
) -> list[Rows]:
    """Split the rows of a cache into parts, such that no patient is in two, and labels are spread evenly.

    Args:
        cache: A `Cache` or its folder.
        fractions: The parts' shares of the rows.
        labels: Whatever `Loader` takes. Masks and boxes count by which classes a row has.
        rows: A subset; by default the rows that have all the labels.
        by: The index column whose equal values stay together.
        seed: Fixes the split.
        groups: In place of `by`, a value of your own for each row of the cache, such as its site.

    Returns:
        The rows of each part.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> train, test = dp.split(cache, (0.75, 0.25), labels=labels)
        >>> len(train), len(test)
        (12, 4)
    """
    if not isinstance(fractions, Sequence) or len(fractions) < 2:
        raise SettingError(f"fractions must be two or more shares, such as (0.8, 0.2), not {fractions!r}.")
    shares = np.array([within("A fraction", fraction, 1e-6, 1) for fraction in fractions])
    if abs(shares.sum() - 1) > 0.011:
        raise SettingError(f"fractions must add up to 1, not {shares.sum():g}.")
    cache = as_cache(cache)
    annotations = list(labels.values()) if isinstance(labels, Mapping) else [] if labels is None else [labels]
    rows = select_rows(cache, rows, annotations)
    ids = _ids(cache, rows, by) if groups is None else _own_ids(cache, rows, groups)
    owners = _numbered(ids, by if groups is None else "groups", len(shares))
    strata = _strata([_values(cache, rows, annotation) for annotation in annotations], len(rows))
    parts = _assign(owners, strata, shares, np.random.default_rng(whole("seed", seed, 0)))
    return [rows[parts[owners] == part] for part in range(len(shares))]


def kfold(
    cache: Cache | PathLike,
    folds: int = 5,
    *,
    labels: Annotations | None = None,
    rows: ArrayLike | None = None,
    by: str = "patient_id",
    seed: int = 0,
    groups: ArrayLike | None = None,
) -> list[tuple[Rows, Rows]]:
    """Split the rows of a cache for cross-validation, as `split` makes its parts.

    Args:
        cache: A `Cache` or its folder.
        folds: How many.
        labels: As for `split`.
        rows: As for `split`.
        by: As for `split`.
        seed: As for `split`.
        groups: As for `split`.

    Returns:
        The training and the test rows of each fold.

    Examples:
        >>> [(len(train), len(test)) for train, test in dp.kfold(cache, 4)]
        [(12, 4), (12, 4), (12, 4), (12, 4)]
    """
    shares = [1 / whole("folds", folds, 2)] * folds
    parts = split(cache, shares, labels=labels, rows=rows, by=by, seed=seed, groups=groups)
    return [(np.sort(np.concatenate(parts[:i] + parts[i + 1 :])), part) for i, part in enumerate(parts)]


def _values(cache: Cache, rows: Rows, annotation: Annotation) -> NDArray:
    return annotation.present(rows) if isinstance(annotation, Annotated) else values_of(cache, rows, annotation)


def _own_ids(cache: Cache, rows: Rows, groups: ArrayLike) -> list[object]:
    ids = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups, object)
    if ids.shape != (len(cache),):
        raise SettingError(
            f"groups must have one value for each of the cache's {len(cache)} rows, not shape {ids.shape}."
        )
    for row in rows.tolist():
        if str(ids[row]) in ("None", "nan", "<NA>", ""):
            raise SettingError(f"groups has no value for row {row}. Give it one, or leave it out with rows=.")
    return ids[rows].tolist()


def _ids(cache: Cache, rows: Rows, by: str) -> list[object]:
    if not isinstance(by, str):
        raise SettingError(f"by must name one index column, not {by!r}.")
    values = patients(cache) if by == "patient_id" else cache.columns(by)[0].to_pylist()
    ids: list[object] = [values[row] for row in rows.tolist()]
    if missing := ids.count(None):
        raise DicomprepError(
            f"{by} is missing for {missing:,} of {count(len(rows), 'row')}, such as row {rows[ids.index(None)]}, so "
            "one patient could end up on both sides. Group by another column, as with by='study_uid' or by='path'; "
            "give groups= of your own; or leave those rows out with rows=."
        )
    return ids


def _numbered(ids: list[object], by: str, parts: int) -> Rows:
    """Each row's group, counted from 0."""
    numbers: dict[object, int] = {}
    groups = np.array([numbers.setdefault(id_, len(numbers)) for id_ in ids])
    if len(numbers) < parts:
        problem = f"is {ids[0]!r} for all rows alike" if len(numbers) == 1 else f"has only {len(numbers)} values"
        raise DicomprepError(
            f"Can't split into {parts} parts: {by} {problem}. If an anonymiser did that, group by another "
            "column, such as by='study_uid'."
        )
    return groups


def _strata(labels: list[NDArray], length: int) -> np.ndarray:
    """(rows, strata): whether each row counts towards each of the totals that are to be shared out."""
    columns = [np.ones((length, 1), bool)]
    for column in (column for values in labels for column in values.reshape(length, -1).T):
        known = np.unique(column[~np.isnan(column)])
        if column.dtype.kind == "f" and len(known) > 4:
            quarters = np.searchsorted(np.nanquantile(column, [0.25, 0.5, 0.75]), column)
            column = quarters
            known = np.unique(quarters)
        columns.append(column[:, None] == known)
    return np.concatenate(columns, axis=1)


def _assign(groups: np.ndarray, strata: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each group's part. The weightiest go first, each to the part that lacks its strata most."""
    holdings = np.stack([np.bincount(groups, column) for column in strata.T], axis=1) / strata.sum(axis=0)
    order = np.argsort(-holdings.max(axis=1) * rng.uniform(0.25, 1, len(holdings)))
    filled = np.zeros((len(shares), strata.shape[1]))
    parts = np.empty(len(holdings), int)
    noise = rng.uniform(1, 1 + 1e-6, (len(holdings), len(shares)))  # breaks ties
    for group in order:
        held = holdings[group]
        parts[group] = part = ((filled + held / 2) @ held / shares * noise[group]).argmin()
        filled[part] += held
    for part in np.setdiff1d(np.arange(len(shares)), parts):  # none may stay empty
        parts[order[parts[order] == np.bincount(parts).argmax()][-1]] = part
    return parts
