"""The cases on which a classifier is judged, from the model itself or from its scores."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.arrays import Booleans, Floats, Int64s, Rows
from dicomprep.cache.levels import LEVELS, group_numbers, members_of, parse_level
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of, within
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.labels import Labels
from dicomprep.quality.decisions import REDUCTIONS, DecisionRule, check_name
from dicomprep.quality.figures import Figures, FindingFigures, MeanFigures
from dicomprep.quality.scores import check_labels, check_names, check_probabilities, read_scores, shared_targets
from dicomprep.text import count

Threshold = float | Mapping[str, float]

_ROUNDING = 0.05  # by which the scores of classes may miss a sum of 1


class ScoredCases(NamedTuple):
    """What a classifier is judged on. A case is an image, or a sample or a pool of several."""

    members: list[Rows]  #: the rows of each case
    noun: str  #: what a case is
    rule: DecisionRule
    scores: Floats  #: (cases, names)
    calls: Booleans  #: the same: what is predicted
    targets: Floats  #: the same, with NaN for gaps

    @property
    def names(self) -> Sequence[str]:
        return self.rule.names

    def figures(self, column: int, cases: Int64s, patients: Int64s, everyone: int) -> tuple[Figures, Record] | None:
        """The figures of one name on some cases, and the columns of the table that they share."""
        known = ~np.isnan(self.targets[cases, column])
        if not known.any():
            return None
        scores, calls, targets = (values[cases[known], column] for values in (self.scores, self.calls, self.targets))
        patients = patients[known]
        shared: Record = {"cases": len(scores), "patients": len(np.unique(patients))}
        if self.rule.kind == "numbers":
            errors = scores - targets
            values = {"mae": np.abs(errors), "rmse": errors**2, "bias": errors}
            return MeanFigures(values, patients, everyone, roots=["rmse"]), shared
        truth = targets >= 0.5
        shared |= {"positives": int(truth.sum()), "threshold": self.rule.threshold_of(self.names[column])}
        return FindingFigures(scores, truth, calls, patients, everyone), shared


class Judging(NamedTuple):
    """The arguments of `evaluate` that say what a case is, and when it counts as positive."""

    threshold: Threshold | None
    positive: str | None
    pool: str | None
    reduce: str

    def rule(self, names: Sequence[str], kind: str, stored: Mapping[str, float]) -> DecisionRule:
        """The rule to judge by. One threshold is that of the class that is looked for, or else of each name."""
        rule = DecisionRule(list(names), kind, stored, self.positive and check_name(self.positive, names))
        threshold = self.threshold
        if threshold is None:
            return rule
        if kind == "numbers":
            raise SettingError("These targets are numbers, so they take no threshold.")
        if not isinstance(threshold, Mapping):
            threshold = dict.fromkeys([rule.finding] if rule.finding and kind == "classes" else names, threshold)
        given = {check_name(name, names): within("threshold", least, 0, 1) for name, least in threshold.items()}
        return rule._replace(thresholds={**stored, **given} if kind == "multilabel" else given)

    def checked(self, cases: ScoredCases) -> ScoredCases:
        """Some cases. Raises if the user has given a threshold that none of their scores reaches."""
        columns = [cases.names.index(name) for name in cases.rule.thresholds]
        if self.threshold is not None and columns and not cases.calls[:, columns].any():
            name, least = next(iter(cases.rule.thresholds.items()))
            highest = cases.scores[:, columns[0]].max()
            raise SettingError(f"No score reaches the threshold {least:g}: the highest of {name!r} is {highest:.4g}.")
        return cases


def cases_of_classifier(
    cache: Cache,
    classifier: Any,
    labels: Labels,
    rows: Rows,
    judging: Judging,
    remarks: list[str],
    options: dict[str, Any],
) -> ScoredCases:
    """Run a classifier on some labelled rows. What it leaves out is added to `remarks`."""
    from dicomprep.models.classifier import Classifier  # only now, since scores alone need no torch
    from dicomprep.models.left_out import LeftOut

    if not isinstance(classifier, Classifier):
        raise SettingError(
            f"Labels are for a dp.Classifier, not a {type(classifier).__name__}. A segmenter takes masks."
        )
    rule = judging.rule(classifier.names, classifier.kind, classifier.thresholds)
    check_names(labels, rule.names, rule.kind)
    left_out = LeftOut()
    options = options | {"rows": rows, "pool": judging.pool, "reduce": judging.reduce}
    with classifier.predicting(cache, left_out, rule, **options) as found:
        targets = shared_targets(labels, rule.names, rule.kind, found.rows, found.owners)
    remarks += [left_out.in_short()] if left_out.omissions else []
    noun = found.units.noun if found.units else "image"
    return judging.checked(ScoredCases(found.members, noun, rule, found.scores.astype(float), found.calls, targets))


def cases_of_scores(
    cache: Cache, scores: Any, labels: Labels, given: ArrayLike | None, judging: Judging, remarks: list[str]
) -> ScoredCases:
    """Hold an array or a table of scores against the labels of the `given` rows. `remarks` gets what has none."""
    rule = judging.rule(labels.names, labels.kind, {})
    labelled = check_labels(cache, labels, given)
    scored, values = _scores_by_row(cache, scores, labels, given, rule)
    is_kept = np.isin(scored, labelled) & ~np.isnan(values).any(axis=1)
    rows, places = np.unique(scored[is_kept], return_index=True)
    values = values[is_kept][places]
    if not rows.size:
        raise SettingError("None of the rows to evaluate has a score.")
    if unscored := len(labelled) - len(rows):
        remarks.append(f"Left out {count(unscored, 'image')} without a score.")
    if rule.kind == "classes" and (wrong := np.abs(values.sum(axis=1) - 1) > _ROUNDING).any():
        raise SettingError(
            f"The scores of row {rows[wrong][0]} add up to {values[wrong][0].sum():.3g}, so they are not the "
            "probabilities of classes. Take the softmax of the logits."
        )
    if judging.pool is None:
        remarks += _remark_on_samples(cache, rows, values)
        targets = shared_targets(labels, rule.names, rule.kind, rows, np.arange(len(rows)))
        return judging.checked(ScoredCases(list(rows[:, None]), "image", rule, values, rule.calls(values), targets))
    level = parse_level(judging.pool)
    owners = group_numbers(cache, rows, LEVELS[level][-1:], by_modality=True)
    if (owners < 0).any():
        raise SettingError(f"Can't pool by {level}: row {rows[owners < 0][0]} has no {LEVELS[level][-1]}.")
    pooled = rule.pooled(values, members_of(owners, np.arange(len(rows))), one_of("reduce", judging.reduce, REDUCTIONS))
    targets = shared_targets(labels, rule.names, rule.kind, rows, owners)
    return judging.checked(ScoredCases(members_of(owners, rows), level, rule, *pooled, targets))


def _scores_by_row(
    cache: Cache, scores: Any, labels: Labels, given: ArrayLike | None, rule: DecisionRule
) -> tuple[Rows, Floats]:
    """The rows that some scores are of, and those as (rows, names)."""
    if isinstance(scores, str | os.PathLike | Mapping) or hasattr(scores, "columns"):
        return read_scores(scores, cache, labels)[:2]
    try:
        values = np.asarray(scores.detach().cpu().double() if hasattr(scores, "detach") else scores, np.float64)
    except (TypeError, ValueError):
        raise SettingError(
            f"scores must be a model, numbers or a table of them, not {type(scores).__name__}."
        ) from None
    candidates = [cache.rows, np.arange(len(cache))] if given is None else [cache.check_rows(given), cache.rows]
    rows = next((rows for rows in candidates if values.shape[:1] == rows.shape), None)
    if rows is None:
        raise SettingError(
            f"scores must have a line for each of the {len(candidates[0]):,} rows, in their order, and not the shape "
            f"{values.shape}. Pass the rows that you gave to predict."
        )
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] == (1,) and rule.kind == "classes" and len(rule.names) == 2 and rule.finding:
        values = np.where(np.array(rule.names) == rule.finding, values, 1 - values)
    if values.shape[1:] != (len(rule.names),):
        raise SettingError(
            f"scores must have a column for each of {rule.names[:20]}, not the shape {values.shape}. Of two classes, "
            "one is enough with positive=."
        )
    check_probabilities(values, rule.kind, lambda line: f"The scores of row {rows[line]}")
    return rows, values


def _remark_on_samples(cache: Cache, rows: Rows, values: Floats) -> list[str]:
    """A remark if scores look like those of whole series, each of which would count as often as it has images."""
    series = group_numbers(cache, rows, ["series_uid"])
    firsts = np.unique(series, return_index=True)[1]
    if (series < 0).any() or len(firsts) == len(rows) or not np.array_equal(values, values[firsts][series]):
        return []
    return [
        "All images of each series have the same scores, and each image counts as a case. For a model of series or "
        "studies, pass the classifier in place of its scores, or pool=."
    ]
