"""A model's scores beside a cache's labels: reading what `dicomprep predict` wrote, and finding the targets."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Int64s, Rows
from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.labels.base import select_rows
from dicomprep.labels.labels import Labels
from dicomprep.tables import Table, TableSource, read_table, rows_of
from dicomprep.text import printable, read_text


class Scores(NamedTuple):
    """A model's scores and errors, for the rows that have both a score and a label."""

    rows: Rows  #: rising
    values: NDArray[np.float64]  #: (rows, names)
    errors: NDArray[np.float64]  #: for each row, how far its worst score is from its label


def targets_of(labels: Labels, rows: Rows) -> NDArray[np.float64]:
    """What a perfect model would score for some rows, as (rows, names), with NaN for gaps."""
    values = labels[rows]
    return np.eye(len(labels.names))[values] if labels.kind == "classes" else values.astype(np.float64)


def check_labels(cache: Cache, labels: object, rows: ArrayLike | None) -> Rows:
    """The rows to hold scores against some labels on: those given that have a label, or else all that have one."""
    if not isinstance(labels, Labels):
        raise SettingError(f"labels must come from dp.join_labels, not be {type(labels).__name__}.")
    labelled = np.intersect1d(select_rows(cache, rows, [labels]), labels.rows)
    if not labelled.size:
        raise SettingError("None of the rows has a label.")
    return labelled


def check_names(labels: Labels, names: Sequence[str], kind: str) -> None:
    """Raise unless some labels say what a model of some names should have scored."""
    if kind == "classes":
        is_covered = labels.kind == kind and set(labels.names) <= set(names)
    else:
        is_covered = (kind == "numbers") == (labels.kind == "numbers") and not set(names).isdisjoint(labels.names)
    if not is_covered:
        ours = f"The model gives the {kind} {list(names)[:20]}"
        theirs = f"the labels are the {labels.kind} {labels.names[:20]}"
        raise SettingError(printable(f"{ours}, but {theirs}. Join them as those of its training were."))


def shared_targets(labels: Labels, names: Sequence[str], kind: str, rows: Rows, owners: Int64s) -> NDArray[np.float64]:
    """What a perfect model of some names would score for each sample. `owners` numbers the samples of `rows` from 0.

    Raises if the labels differ within a sample.
    """
    columns = [labels.names.index(name) if name in labels.names else -1 for name in names]
    absent = np.full(len(rows), 0 if kind == "classes" else np.nan)
    targets = np.column_stack([targets_of(labels, rows), absent])[:, columns]
    firsts = np.unique(owners, return_index=True)[1]
    if (differs := ~np.isclose(targets, targets[firsts][owners], equal_nan=True).all(axis=1)).any():
        place = differs.argmax()
        raise DicomprepError(
            f"Rows {rows[firsts[owners[place]]]} and {rows[place]} are scored together, but their labels differ. Join "
            "labels at that level. For a pool that is positive if any of its images is, pass reduce='max'."
        )
    return targets[firsts]


def check_probabilities(values: NDArray[np.float64], kind: str, place_of: Callable[[int], str]) -> None:
    """Raise unless some (lines, names) scores are NaN or from 0 to 1; or for numbers, are not infinite."""
    is_wrong = np.isinf(values) if kind == "numbers" else (values < 0) | (values > 1)
    if is_wrong.any():
        raise SettingError(
            f"{place_of(int(is_wrong.any(axis=1).argmax()))}: {values[is_wrong][0]:g} is no probability. Scores lie "
            "from 0 to 1, so take the softmax or the sigmoid of any logits."
        )


def read_scores(source: TableSource | Table, cache: Cache, labels: Labels) -> Scores:
    """Read scores from a table. Raises if they are for another cache, or for other classes than the labels have."""
    table = score_table(source)
    names = [f"score_{name}" for name in labels.names]
    if missing := [name for name in names if not table.has(name)]:
        found = ", ".join(name for name in table.names if name.startswith("score_")) or "none"
        raise SettingError(
            printable(f"{table.origin} has no {missing[0]} to go with the labels. Its scores are: {found}.")
        )
    rows = _rows(table, cache)
    values = np.array([[_score(table, *cell) for cell in enumerate(table.column(name))] for name in names]).T
    check_probabilities(values, labels.kind, table.at)
    rows, first, same = np.unique(rows, return_index=True, return_inverse=True)
    if (differs := ~np.isclose(values, values[first][same], equal_nan=True).all(axis=1)).any():
        raise DicomprepError(f"{table.at(int(differs.argmax()))}: an earlier line has other scores for this image.")
    is_kept = np.isin(rows, np.intersect1d(labels.rows, cache.rows)) & ~np.isnan(values[first]).any(axis=1)
    if not is_kept.any():
        raise SettingError(f"No image of {table.origin} has a label, or is among the chosen rows.")
    rows, values = rows[is_kept], values[first][is_kept]
    return Scores(rows, values, np.nan_to_num(np.abs(values - targets_of(labels, rows))).max(axis=1))


def score_table(source: TableSource | Table) -> Table:
    """A table of scores, which may be the JSON that `dicomprep predict` wrote."""
    if isinstance(source, Table):
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".json":
        return read_table(source, ["row", "identity"])
    try:
        records = [
            record | {f"score_{name}": value for name, value in record["scores"].items()}
            for record in json.loads(read_text(source))
        ]
        columns = {name: [record[name] for record in records] for name in records[0]}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DicomprepError(f"{source} is not what `dicomprep predict --json` writes: {cause(error)}.") from error
    return read_table(columns, [])._replace(origin=str(source), unit="record")


def thresholds_in(table: Table, names: Sequence[str]) -> dict[str, float]:
    """The thresholds that a table's predictions went by. Raises unless all its lines have the same."""
    thresholds: dict[str, float] = {}
    for name in (name for name in names if table.has(f"threshold_{name}")):
        values = [_score(table, *cell) for cell in enumerate(table.column(f"threshold_{name}"))]
        if odd := [record for record, value in enumerate(values) if not math.isclose(value, values[0], rel_tol=1e-6)]:
            raise SettingError(printable(f"{table.at(odd[0])}: all lines must have the same threshold_{name}."))
        thresholds |= {name: values[0]} if values else {}
    return thresholds


def _rows(table: Table, cache: Cache) -> Rows:
    """The row of each line. Scores of files, and not of a cache, are matched by their identities."""
    if table.has("row") and all(table.column("row")):
        return rows_of(table, cache)
    if not table.has("identity"):
        raise SettingError(f"{table.origin} doesn't say which rows it is of. Predict without --pool, and pool here.")
    live = np.flatnonzero(cache.has_pixels())[::-1]  # so that the first of equal planes counts
    known = dict(zip(map(identity_text, cache.identities(live).tolist()), live.tolist(), strict=True))
    rows = [known.get(identity, -1) for identity in table.column("identity")]
    if -1 in rows:
        raise SettingError(f"{table.at(rows.index(-1))}: this image is not in {cache.path}. Predict on that cache.")
    return np.array(rows, np.int64)


def _score(table: Table, record: int, text: str) -> float:
    try:
        score = float(text.replace(",", ".") or "nan")
    except ValueError:
        score = math.inf
    if math.isinf(score):
        raise DicomprepError(printable(f"{table.at(record)}: {text[:40]!r} is no score."))
    return score
