"""`dp.subgroups`: how labels, and a model's figures, vary with view, sex, age and scanner."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dicomprep.arrays import Rows
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.labels import Labels
from dicomprep.quality.scores import Scores, read_scores, targets_of
from dicomprep.tables import TableSource

_AGES = (18, 40, 60, 80)
_AGE_NAMES = ("under 18", "18 to 39", "40 to 59", "60 to 79", "80 and over")
_SMALLEST = 10  # rarer values are pooled, or each would seem to predict its own few labels
_SCHEMA = pa.schema(
    dict.fromkeys(("target", "attribute", "value"), pa.string())
    | {"images": pa.int64()}
    | dict.fromkeys(("mean", "attribute_auc", "model_auc", "model_error"), pa.float64())
)


def subgroups(cache: Cache | PathLike, labels: Labels, scores: TableSource | None = None) -> pa.Table:
    """Show how labels vary with view, sex, age and scanner. A model will learn whichever of those predicts them.

    Args:
        cache: A `Cache` or its folder.
        labels: From `join_labels`.
        scores: A table that `dicomprep predict` wrote. Only its images then count.

    Returns:
        A record for each `target`, `attribute` and `value`, the first for all images. It has the number of `images`,
        and their `mean` label, which for a class is its share. `attribute_auc` is how well the attribute alone predicts
        the target, from 0.5 for not at all to 1; for numbers, whether they are above their median. With scores there
        are the `model_auc` and the mean absolute `model_error` in that subgroup.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> dp.subgroups(cache, labels).select(["target", "attribute", "images", "mean"]).to_pylist()[0]
        {'target': 'normal', 'attribute': 'all', 'images': 16, 'mean': 0.5}
    """
    cache = up_to_date(cache)
    if not isinstance(labels, Labels):
        raise SettingError(f"labels must come from dp.join_labels, not be {type(labels).__name__}.")
    labels.check_cache(cache)
    read = None if scores is None else read_scores(scores, cache, labels)
    return pa.Table.from_pylist(list(subgroup_records(cache, labels, read)), _SCHEMA)


def subgroup_records(cache: Cache, labels: Labels, scores: Scores | None) -> Iterator[Record]:
    """Yield the records of the `subgroups` table.

    With two classes, only the second is reported, since the first is its complement.
    """
    rows = scores.rows if scores else np.intersect1d(labels.rows, cache.rows)
    attributes = _attributes(cache, rows)
    targets = targets_of(labels, rows)
    first = int(labels.kind == "classes" and len(labels.names) == 2)
    for column, name in list(enumerate(labels.names))[first:]:
        known = np.flatnonzero(~np.isnan(targets[:, column]))
        if not known.size:
            continue
        values = targets[known, column]
        is_positive = values > np.median(values) if labels.kind == "numbers" else values >= 0.5
        for attribute, attribute_values in attributes.items():
            kinds, groups = np.unique(attribute_values[known], return_inverse=True)
            if len(kinds) == 1 and attribute != "all":
                continue
            means = np.bincount(groups, values) / np.bincount(groups)
            alone = auc(means[groups], is_positive) if attribute != "all" else None
            for group in sorted(range(len(kinds)), key=lambda group: _rank(str(kinds[group]))):
                inside = groups == group
                record = {
                    "target": name,
                    "attribute": attribute,
                    "value": str(kinds[group]),
                    "images": int(inside.sum()),
                }
                record |= {"mean": float(means[group]), "attribute_auc": alone, "model_auc": None, "model_error": None}
                if scores:
                    given = scores.values[known[inside], column]
                    record["model_auc"] = auc(given, is_positive[inside])
                    record["model_error"] = float(np.abs(given - values[inside]).mean())
                yield record


def _attributes(cache: Cache, rows: Rows) -> dict[str, NDArray[np.str_]]:
    """For each attribute, such as view or sex, the subgroup that each row is in."""
    index = cache.columns("view_position", "sex", "age", "manufacturer", "model").take(rows).to_pydict()
    found = {
        "view": [view and view.upper() for view in index["view_position"]],
        "sex": [sex and sex.upper() for sex in index["sex"]],
        "scanner": [" ".join(filter(None, pair)) for pair in zip(index["manufacturer"], index["model"], strict=True)],
    }
    for name, values in found.items():
        counts = Counter(values)
        is_many = sum(number < _SMALLEST for number in counts.values()) > 2
        found[name] = [value and ("other" if is_many and counts[value] < _SMALLEST else value) for value in values]
    found["age"] = [None if age is None else _AGE_NAMES[sum(age >= least for least in _AGES)] for age in index["age"]]
    named = {
        name: np.array([value or "unknown" for value in found[name]]) for name in ("view", "sex", "age", "scanner")
    }
    return {"all": np.full(len(rows), "all")} | named


def _rank(value: str) -> tuple[int, str]:
    last = (*_AGE_NAMES, "other", "unknown")
    return last.index(value) if value in last else -1, value


def auc(scores: NDArray, is_positive: NDArray[np.bool_]) -> float | None:
    """The area under the ROC curve: how often a positive scores above a negative, with a tie counting half."""
    negatives = np.sort(scores[~is_positive])
    positives = scores[is_positive]
    if not negatives.size or not positives.size:
        return None
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / 2 / len(negatives))


def describe_subgroups(records: list[Record]) -> list[str]:
    """A line for each target, which says how well each attribute alone predicts it."""
    aucs: dict[str, dict[str, float]] = {}
    for record in records:
        if record["attribute_auc"] is not None:
            aucs.setdefault(record["target"], {})[record["attribute"]] = record["attribute_auc"]
    return [
        f"The label {target!r} follows from one attribute alone with an AUC of: "
        + ", ".join(f"{name} {value:.2f}" for name, value in Counter(by_attribute).most_common())
        + "."
        for target, by_attribute in aucs.items()
    ]
