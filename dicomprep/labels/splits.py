"""Seeded, stratified splits that keep each patient on one side, and with a file keep them there for good."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Rows
from dicomprep.cache.erasures import Patient
from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.cache.writer import safe_output
from dicomprep.checks import whole, within
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.owners import Owners
from dicomprep.labels.row_lists import Pairs, read_pairs
from dicomprep.labels.rows import Annotated
from dicomprep.labels.selection import Annotation, Annotations, select_rows, values_of
from dicomprep.labels.sides import OPEN, StoredSplit
from dicomprep.text import count


def split(
    cache: Cache | PathLike,
    fractions: Sequence[float] = (0.8, 0.2),
    *,
    labels: Annotations | None = None,
    rows: ArrayLike | None = None,
    by: str = "patient_id",
    seed: int = 0,
    groups: ArrayLike | None = None,
    file: PathLike | None = None,
    together: Pairs | None = None,
) -> list[Rows]:
    """Split the rows of a cache into parts, such that no patient is in two, and labels are spread evenly.

    Patients who share an identical plane stay together too, unless it is blank.

    Args:
        cache: A `Cache` or its folder.
        fractions: The parts' shares of the rows.
        labels: Whatever `Loader` takes. Masks and boxes count by which classes a row has.
        rows: A subset; by default the rows that have all the labels.
        by: The index column whose equal values stay together.
        seed: Fixes the split.
        groups: In place of `by`, a value of your own for each row of the cache, such as its site.
        file: A CSV file that stores the split. Patients who are in it keep their side, and newcomers, who fill up the
            shares, are added to it.
        together: Rows whose patients must stay on one side: what `dp.audit` found, or its CSV file, or (N, 2) rows.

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
    cache = up_to_date(cache)
    annotations = list(labels.values()) if isinstance(labels, Mapping) else [] if labels is None else [labels]
    rows = select_rows(cache, rows, annotations)
    strata = _strata([_values(cache, rows, annotation) for annotation in annotations], len(rows))
    rng = np.random.default_rng(whole("seed", seed, 0))
    ids = _ids(cache, rows, by) if groups is None else _own_ids(cache, rows, groups)
    if file is not None:  # an ID may get a second issuer only later
        ids = [name.id if isinstance(name, Patient) else name for name in ids]
    owners = Owners(cache, rows, ids, by if groups is None else "groups", read_pairs(together, cache))
    stored = None if file is None else StoredSplit(safe_output(file, cache), len(shares), cache, owners)
    sides = stored.sides if stored else np.full(len(owners.ids), OPEN)
    if (sides == OPEN).all():
        owners.check_enough(rows, len(shares))
    if stored and (is_torn := stored.is_torn[rows]).any():
        warnings.warn(
            f"Left out {count(int(is_torn.sum()), 'row')}, such as row {rows[is_torn][0]}, which would put one image "
            f"or one patient on two sides of {file}.",
            stacklevel=2,
        )
        rows = rows[~is_torn]
        strata = strata[~is_torn]
    _fill_in(sides, owners, rows, strata, shares, rng)
    if stored:
        stored.save()
    return [rows[sides[owners.of_row[rows]] == part] for part in range(len(shares))]


def kfold(
    cache: Cache | PathLike,
    folds: int = 5,
    *,
    labels: Annotations | None = None,
    rows: ArrayLike | None = None,
    by: str = "patient_id",
    seed: int = 0,
    groups: ArrayLike | None = None,
    file: PathLike | None = None,
    together: Pairs | None = None,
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
        file: As for `split`.
        together: As for `split`.

    Returns:
        The training and the test rows of each fold.

    Examples:
        >>> [(len(train), len(test)) for train, test in dp.kfold(cache, 4)]
        [(12, 4), (12, 4), (12, 4), (12, 4)]
    """
    shares = [1 / whole("folds", folds, 2)] * folds
    parts = split(
        cache, shares, labels=labels, rows=rows, by=by, seed=seed, groups=groups, file=file, together=together
    )
    return [(np.sort(np.concatenate(parts[:i] + parts[i + 1 :])), part) for i, part in enumerate(parts)]


def stored_parts(cache: Cache, file: PathLike) -> Rows:
    """The part of each row by a stored split, which is not changed; or -1 for a newcomer."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise SettingError(f"There is no split {path}. Store one with dp.split(..., file=).")
    ids = [patient and patient.id for patient in patients(cache)]
    owners = Owners(cache, cache.rows, [name or (row,) for row, name in enumerate(ids)], "patient_id")
    stored = StoredSplit(path, None, cache, owners)
    parts = np.where(stored.sides[owners.of_row] >= 0, stored.sides[owners.of_row], stored.of_images)
    if (parts[cache.rows] < 0).all():
        raise SettingError(f"{path} is a split of another cache: it has no patient and no image of {cache.path}.")
    return parts


def _values(cache: Cache, rows: Rows, annotation: Annotation) -> NDArray:
    return annotation.present(rows) if isinstance(annotation, Annotated) else values_of(cache, rows, annotation)


def _own_ids(cache: Cache, rows: Rows, groups: ArrayLike) -> list[object]:
    """The user's group of each row of the cache. Raises if one of `rows` has none."""
    given = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups, object)
    if given.shape != (len(cache),):
        raise SettingError(
            f"groups must have one value for each of the cache's {len(cache)} rows, not shape {given.shape}."
        )
    ids = [None if str(value) in ("None", "nan", "<NA>", "") else value for value in given.tolist()]
    for row in rows.tolist():
        if ids[row] is None:
            raise SettingError(f"groups has no value for row {row}. Give it one, or leave it out with rows=.")
    return ids


def _ids(cache: Cache, rows: Rows, by: str) -> list[object]:
    """The value of a column for each row of the cache. Raises if one of `rows` has none."""
    if not isinstance(by, str):
        raise SettingError(f"by must name one index column, not {by!r}.")
    ids: list[object] = [*(patients(cache) if by == "patient_id" else cache.columns(by)[0].to_pylist())]
    if missing := [row for row in rows.tolist() if ids[row] is None]:
        raise DicomprepError(
            f"{by} is missing for {len(missing):,} of {count(len(rows), 'row')}, such as row {missing[0]}, so "
            "one patient could end up on both sides. Group by another column, as with by='study_uid' or by='path'; "
            "give groups= of your own; or leave those rows out with rows=."
        )
    return ids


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


def _fill_in(
    sides: Rows, owners: Owners, rows: Rows, strata: NDArray, shares: NDArray, rng: np.random.Generator
) -> None:
    """Give a side to each newcomer among the owners of some rows, and to those who are tied to one."""
    is_open = sides == OPEN
    units = np.where(is_open, owners.leaders, np.arange(len(sides)))
    present, groups = np.unique(units[owners.of_row[rows]], return_inverse=True)
    if is_open[present].any():
        sides[present] = _assign(groups, sides[present], strata, shares, rng)
        sides[is_open] = sides[units[is_open]]


def _assign(groups: Rows, fixed: Rows, strata: NDArray, shares: NDArray, rng: np.random.Generator) -> Rows:
    """Each group's part, unless `fixed`. The weightiest go first, each to the part that lacks its strata most."""
    holdings = np.stack([np.bincount(groups, column) for column in strata.T], axis=1) / strata.sum(axis=0).clip(1)
    order = np.argsort(-holdings.max(axis=1) * rng.uniform(0.25, 1, len(holdings)))
    order = order[fixed[order] == OPEN]
    filled = np.stack([holdings[fixed == part].sum(axis=0) for part in range(len(shares))])
    parts = fixed.copy()
    noise = rng.uniform(1, 1 + 1e-6, (len(holdings), len(shares)))  # breaks ties
    for group in order:
        held = holdings[group]
        parts[group] = part = ((filled + held / 2) @ held / shares * noise[group]).argmin()
        filled[part] += held
    for part in np.setdiff1d(np.arange(len(shares)), parts):  # none stays empty, if a newcomer can fill it
        sizes = np.bincount(parts)
        sizes[np.setdiff1d(np.arange(len(sizes)), parts[order])] = 0
        if sizes.max() > 1:
            parts[order[parts[order] == sizes.argmax()][-1]] = part
    return parts
