"""The cases on which a classifier is judged, from the model itself or from its scores."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Booleans, Floats, Int64s, Rows
from dicomprep.cache.levels import LEVELS, group_numbers, members_of, parse_level
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of, within
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.labels import Labels
from dicomprep.quality.decisions import REDUCTIONS, DecisionRule, check_name
from dicomprep.quality.figures import Figures, FindingFigures, MeanFigures
from dicomprep.quality.scores import (
    check_labels,
    check_names,
    check_probabilities,
    read_scores,
    score_table,
    shared_targets,
    thresholds_in,
)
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

    def figures(self, column: int, cases: Int64s, patients: Int64s, headcount: int) -> tuple[Figures, Record] | None:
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
            return MeanFigures(values, patients, headcount, roots=["rmse"]), shared
        truth = targets >= 0.5
        shared |= {"positives": int(truth.sum()), "threshold": self.rule.threshold_of(self.names[column])}
        return FindingFigures(scores, truth, calls, patients, headcount), shared


class CaseSettings(NamedTuple):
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

    def cases(
        self, labels: Labels, rule: DecisionRule, members: list[Rows], noun: str, scores: NDArray, calls: Booleans
    ) -> ScoredCases:
        """The cases that some rows make, with their targets. Raises if they can't be judged as the user has asked."""
        scores = scores.astype(np.float64)
        rows = np.concatenate(members)
        owners = np.repeat(np.arange(len(members)), list(map(len, members)))
        is_by_max = self.pool is not None and self.reduce.lower() == "max"
        targets = shared_targets(labels, rule.names, rule.kind, rows, np.arange(len(rows)) if is_by_max else owners)
        cases = ScoredCases(members, noun, rule, scores, calls, targets)
        cases = _by_any_image(cases, owners) if is_by_max else cases
        if isinstance(self.threshold, Mapping):
            for name in self.threshold:
                _check_reached(cases, [str(name)])
        elif self.threshold is not None:
            _check_reached(cases, list(rule.thresholds))
        return cases


def _by_any_image(cases: ScoredCases, owners: Int64s) -> ScoredCases:
    """Cases that are pooled by "max", given a target for each of their images: one image with a finding is enough."""
    rule = cases.rule
    lines = members_of(owners, np.arange(len(owners)))
    if rule.kind != "classes":
        return cases._replace(targets=np.fmax.reduceat(cases.targets, [some[0] for some in lines]))
    truth = rule._replace(thresholds={}, positive=rule.finding).pooled(cases.targets, lines, "max")[1]
    if not (cases.calls.any(axis=1) & truth.any(axis=1)).all():
        raise SettingError("The images of a pool have different classes. Name the one to look for with positive=.")
    scores = cases.scores
    if (is_finding := rule.ranks >= 0).any():  # a negative class says that no image has a finding
        scores = np.where(is_finding, scores, 1 - scores[:, is_finding].max(axis=1, keepdims=True))
    return cases._replace(scores=scores, targets=truth.astype(np.float64))


def _check_reached(cases: ScoredCases, names: list[str]) -> None:
    """Raise unless some score of these names reaches its threshold."""
    columns = list(map(cases.names.index, names))
    if not cases.calls[:, columns].any():
        least = cases.rule.thresholds[names[0]]
        highest = cases.scores[:, columns[0]].max()
        raise SettingError(f"No score reaches the threshold {least:g}: the highest of {names[0]!r} is {highest:.4g}.")


def cases_of_classifier(
    cache: Cache,
    classifier: Any,
    labels: Labels,
    rows: Rows,
    settings: CaseSettings,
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
    rule = settings.rule(classifier.names, classifier.kind, classifier.thresholds)
    check_names(labels, rule.names, rule.kind)
    left_out = LeftOut()
    options = options | {"rows": rows, "pool": settings.pool, "reduce": settings.reduce}
    with classifier.scorer().predicting(cache, left_out, rule, **options) as found:
        remarks += left_out.remarks()
        noun = found.units.noun if found.units else "image"
        return settings.cases(labels, rule, found.members, noun, found.scores, found.calls)


def cases_of_scores(
    cache: Cache, scores: Any, labels: Labels, given: ArrayLike | None, settings: CaseSettings, remarks: list[str]
) -> ScoredCases:
    """Hold an array or a table of scores against the labels of the `given` rows. `remarks` gets what has none."""
    is_table = isinstance(scores, str | os.PathLike | Mapping) or hasattr(scores, "columns")
    table = score_table(scores) if is_table else None
    rule = settings.rule(labels.names, labels.kind, thresholds_in(table, labels.names) if table else {})
    labelled = check_labels(cache, labels, given)
    scored, values = read_scores(table, cache, labels)[:2] if table else _scores_by_row(cache, scores, given, rule)
    noun = "sample" if table and table.has("images") else "image"  # a line of such a table names its first row
    is_kept = np.isin(scored, labelled) & ~np.isnan(values).any(axis=1)
    rows, places = np.unique(scored[is_kept], return_index=True)
    values = values[is_kept][places]
    if not rows.size:
        raise SettingError("None of the rows to evaluate has a score.")
    if noun == "image" and (unscored := len(labelled) - len(rows)):
        remarks.append(f"Left out {count(unscored, 'image')} without a score.")
    if rule.kind == "classes" and (wrong := np.abs(values.sum(axis=1) - 1) > _ROUNDING).any():
        raise SettingError(
            f"The scores of row {rows[wrong][0]} add up to {values[wrong][0].sum():.3g}, so they are not the "
            "probabilities of classes. Take the softmax of the logits."
        )
    if settings.pool is None:
        remarks += _remark_on_samples(cache, rows, values)
        return settings.cases(labels, rule, list(rows[:, None]), noun, values, rule.calls(values))
    level = parse_level(settings.pool)
    asked = labelled if noun == "image" else rows
    pools = group_numbers(cache, asked, LEVELS[level][-1:], by_modality=True)
    is_scored = np.isin(asked, rows)
    is_whole = (pools >= 0) & ~np.isin(pools, pools[~is_scored])  # as in `predict`, a pool that lacks a score has none
    if not is_whole.any():
        raise SettingError(
            f"Can't pool by {level}: each row lacks its {LEVELS[level][-1]}, or is beside one without a score."
        )
    if unpooled := int((is_scored & ~is_whole).sum()):
        remarks.append(f"Left out {count(unpooled, noun)} without a {level}, or of one that lacks a score.")
    members = members_of(pools[is_whole], asked[is_whole])
    lines = [rows.searchsorted(some) for some in members]
    return settings.cases(
        labels, rule, members, level, *rule.pooled(values, lines, one_of("reduce", settings.reduce, REDUCTIONS))
    )


def _scores_by_row(cache: Cache, scores: Any, given: ArrayLike | None, rule: DecisionRule) -> tuple[Rows, Floats]:
    """The rows that an array of scores is of, and the scores as (rows, names)."""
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
    """A remark if scores look like those of whole studies or series, each of which counts as often as it has images."""
    for level in ("study", "series"):
        groups = group_numbers(cache, rows, LEVELS[level][-1:])
        firsts = np.unique(groups, return_index=True)[1]
        if (groups >= 0).all() and len(firsts) < len(rows) and np.array_equal(values, values[firsts][groups]):
            return [
                f"All images of each {level} have the same scores, and each image counts as a case. To count each "
                f"{level} once, pass pool={level!r}, or the classifier in place of its scores."
            ]
    return []
