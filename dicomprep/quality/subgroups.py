"""`dp.subgroups`: how labels, and a model's figures, vary with view, sex, age and scanner."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Rows
from dicomprep.cache.conditions import Texts, split_commas
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.labels import Labels
from dicomprep.lists import is_gap
from dicomprep.quality.scores import Scores, read_scores, targets_of
from dicomprep.tables import TableSource

#: Index columns; or by name, a value for each row of the cache.
Attributes = Texts | Mapping[str, ArrayLike]

_USUAL = {"view": ["view_position"], "sex": ["sex"], "age": ["age"], "scanner": ["manufacturer", "model"]}
_UNKNOWN = "unknown"
_MOST_VALUES = 100  # of an attribute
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


def subgroup_records(cache: Cache, labels: Labels, scores: Scores | None, side: str = "") -> Iterator[Record]:
    """Yield the records of the `subgroups` table, each with the `side` of a split that it is of, and `is_few`.

    With two classes, only the second is reported, since the first is its complement.
    """
    from dicomprep.quality.figures import FEW, auc  # only now, since scikit-learn takes long to load

    rows = scores.rows if scores else np.intersect1d(labels.rows, cache.rows)
    attributes = {"all": np.full(len(rows), "all")}
    attributes |= {name: values[rows] for name, values in subgroups_by(cache, rows).items()}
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
            for group in sorted(range(len(kinds)), key=lambda group: rank_of_value(str(kinds[group]))):
                inside = groups == group
                record = {
                    "target": name,
                    "attribute": attribute,
                    "value": str(kinds[group]),
                    "images": int(inside.sum()),
                }
                record |= {"side": side, "is_few": min(is_positive[inside].sum(), (~is_positive[inside]).sum()) < FEW}
                record |= {"mean": float(means[group]), "attribute_auc": alone, "model_auc": None, "model_error": None}
                if scores:
                    given = scores.values[known[inside], column]
                    record["model_auc"] = auc(given, is_positive[inside])
                    record["model_error"] = float(np.abs(given - values[inside]).mean())
                yield record


def subgroups_by(cache: Cache, rows: Rows, by: Attributes | None = None) -> dict[str, NDArray[np.str_]]:
    """For each attribute, the subgroup of each of the cache's rows. Only those of `rows` count.

    By default the attributes are the view, sex, age and scanner, as far as any row states them.
    """
    if isinstance(by, Mapping):
        if any(np.shape(values) != (len(cache),) for values in by.values()):
            raise SettingError(f"Each attribute in by must have a value for each of the cache's {len(cache)} rows.")
        found = {str(name): np.asarray(values, object)[rows].tolist() for name, values in by.items()}
    else:
        found = {name: _values_of(cache, rows, name) for name in (_USUAL if by is None else split_commas(by))}
    subgroups = {}
    for name, values in found.items():
        texts = [_UNKNOWN if value is None or is_gap(str(value)) else str(value) for value in values]
        counts = Counter(texts)
        if by is None and counts.keys() == {_UNKNOWN}:
            continue
        if by is None and name != "age":
            rare = {value for value, number in counts.items() if number < _SMALLEST}
            pooled = (rare if len(rare) > 2 else set()) | {value for value, _ in counts.most_common()[_MOST_VALUES:]}
            texts = ["other" if text in pooled and text != _UNKNOWN else text for text in texts]
        elif len(counts) > _MOST_VALUES:
            raise SettingError(
                f"{name} has {len(counts):,} values, and subgroups take up to {_MOST_VALUES}. Sort them into ranges, "
                "and give those as by={'name': values}."
            )
        subgroups[name] = np.full(len(cache), _UNKNOWN, np.array([_UNKNOWN, *set(texts)]).dtype)
        subgroups[name][rows] = texts
    return subgroups


def _values_of(cache: Cache, rows: Rows, attribute: str) -> list:
    """Some rows' values of an index column, or of one of the usual attributes."""
    columns = cache.columns(*_USUAL.get(attribute, [attribute])).take(rows).to_pydict().values()
    if attribute == "scanner":
        return [" ".join(filter(None, pair)) for pair in zip(*columns, strict=True)]
    (values,) = columns
    if attribute == "age":
        return [None if age is None else _AGE_NAMES[sum(age >= least for least in _AGES)] for age in values]
    return [value and value.upper() for value in values] if attribute in _USUAL else values


def rank_of_value(value: str) -> tuple[int, str]:
    """A key that sorts subgroups: by name, but ages by their number, and the unnamed last."""
    last = (*_AGE_NAMES, "mixed", "other", _UNKNOWN)
    return last.index(value) if value in last else -1, value


def describe_subgroups(records: list[Record]) -> list[str]:
    """A line for each target, which says how well each attribute alone predicts it."""
    aucs: dict[str, dict[str, float]] = {}
    for record in records:
        if record["attribute_auc"] is not None:
            aucs.setdefault(f"{record['target']!r} {record['side']}".strip(), {})[record["attribute"]] = record[
                "attribute_auc"
            ]
    return [
        f"The label {target} follows from one attribute alone with an AUC of: "
        + ", ".join(f"{name} {value:.2f}" for name, value in Counter(by_attribute).most_common())
        + "."
        for target, by_attribute in aucs.items()
    ]
