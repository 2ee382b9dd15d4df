"""Seeded, stratified splits that keep each patient on one side."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, whole, within
from dicomprep.labels.selection import select
from dicomprep.text import count


def split(
    cache: Cache | PathLike,
    fractions: Sequence[float] = (0.8, 0.2),
    *,
    labels: Any = None,
    rows: Any = None,
    by: str = "patient_id",
    seed: int = 0,
) -> list[np.ndarray]:
    """The rows of each part. Rows that share the index column `by` stay together, and labels are spread evenly.

    >>> train, test = dp.split(cache, (0.8, 0.2), labels=labels)
    """
    if not isinstance(fractions, Sequence) or len(fractions) < 2:
        raise SettingError(f"fractions must be two or more shares, such as (0.8, 0.2), not {fractions!r}.")
    shares = np.array([within("A fraction", fraction, 1e-6, 1) for fraction in fractions])
    if abs(shares.sum() - 1) > 0.011:
        raise SettingError(f"fractions must add up to 1, not {shares.sum():g}.")
    cache = as_cache(cache)
    rows, values = select(cache, rows, labels)
    groups = _groups(cache, rows, by, len(shares))
    parts = _assign(groups, _strata(values, len(rows)), shares, np.random.default_rng(whole("seed", seed, 0)))
    return [rows[parts[groups] == part] for part in range(len(shares))]


def kfold(
    cache: Cache | PathLike,
    folds: int = 5,
    *,
    labels: Any = None,
    rows: Any = None,
    by: str = "patient_id",
    seed: int = 0,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test rows of each fold, made as `split` makes its parts."""
    parts = split(cache, [1 / whole("folds", folds, 2)] * folds, labels=labels, rows=rows, by=by, seed=seed)
    return [(np.sort(np.concatenate(parts[:i] + parts[i + 1 :])), part) for i, part in enumerate(parts)]


def _groups(cache: Cache, rows: np.ndarray, by: str, parts: int) -> np.ndarray:
    """Each row's group, counted from 0."""
    if not isinstance(by, str):
        raise SettingError(f"by must name one index column, not {by!r}.")
    table = cache.columns(*dict.fromkeys([by, "study_uid", "series_uid", "path"])).take(rows)
    ids = table[by].to_pylist()
    if missing := ids.count(None):
        warnings.warn(
            f"{by} is missing for {missing:,} of {count(len(rows), 'row')}. They are grouped by study, series or "
            "file instead, so one patient may end up on both sides.",
            stacklevel=3,
        )
        others = zip(*(table[name].to_pylist() for name in ("study_uid", "series_uid", "path")), strict=True)
        ids = [(next(filter(None, other)),) if id_ is None else id_ for id_, other in zip(ids, others, strict=True)]
    numbers: dict[object, int] = {}
    groups = np.array([numbers.setdefault(id_, len(numbers)) for id_ in ids])
    if len(numbers) < parts:
        problem = f"is {ids[0]!r} for all rows alike" if len(numbers) == 1 else f"has only {len(numbers)} values"
        raise DicomprepError(
            f"Can't split into {parts} parts: {by} {problem}. If an anonymiser did that, group by another "
            "column, such as by='study_uid'."
        )
    return groups


def _strata(values: np.ndarray | None, length: int) -> np.ndarray:
    """(rows, strata): whether each row counts towards each of the totals that are to be shared out."""
    columns = [np.ones((length, 1), bool)]
    for column in [] if values is None else values.reshape(length, -1).T:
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
