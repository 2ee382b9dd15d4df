"""A model's figures on some cases, with 95% intervals that come from resampling patients.

The figures are scikit-learn's. That would take minutes for a thousand resamples of a large set. So a resample is a
weight for each patient, and each class here works out its figures for many sets of weights at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from dicomprep.arrays import Booleans, Floats, Int64s
from dicomprep.jit import kernel
from dicomprep.text import count

RESAMPLES = 1000
FEW = 10  #: patients. A figure that rests on fewer says so
_FEWEST = 5  # that give an interval at all
_ENDS = (0.025, 0.975)  # of an interval
_WEIGHTS_AT_ONCE = 4_000_000
_SUREST = 1e-7  # the least distance of a probability from 0 and 1, where its logit is taken


class Estimate(NamedTuple):
    """One figure, before its interval is known."""

    metric: str
    value: float | None  #: None where it is not defined
    patients: int  #: that it rests on: the fewest of any kind that it needs
    patient_kind: str = "patient"  #: that kind
    is_share: bool = True  #: it lies between 0 and 1


class Figure(NamedTuple):
    """One figure with its interval."""

    metric: str
    value: float | None
    low: float | None
    high: float | None
    note: str | None


class Figures(ABC):
    """The figures of one class or target.

    Args:
        patients: Of each case, as a number from 0.
        headcount: How many patients are resampled, also those who have no case here.
    """

    estimates: list[Estimate]

    def __init__(self, patients: Int64s, headcount: int) -> None:
        self._patients = patients
        self._headcount = headcount

    @abstractmethod
    def resampled(self, weights: Floats) -> Floats:
        """The figures as (estimates, resamples), given how often each patient is in each resample."""

    def _by_patient(self, *values: NDArray) -> Floats:
        """(values, patients): the sums of some values of the cases."""
        return np.array([np.bincount(self._patients, of_cases, self._headcount) for of_cases in values])

    def _among(self, cases: Booleans) -> int:
        return len(np.unique(self._patients[cases]))


class FindingFigures(Figures):
    """How well some probabilities find one class or finding. `calls` says where the model predicts it."""

    def __init__(self, scores: Floats, truth: Booleans, calls: Booleans, patients: Int64s, headcount: int) -> None:
        super().__init__(patients, headcount)
        slope, self._influences = self._calibration_slope(scores, truth)
        outcomes = truth & calls, ~truth & calls, truth & ~calls, ~truth & ~calls
        self._sums = self._by_patient(*outcomes, (scores - truth) ** 2, scores - truth)
        self._slope = np.nan if slope is None else slope
        order = np.argsort(-scores)
        self._ranked = scores[order], truth[order], patients[order]
        ill = self._among(truth), "positive patient"
        well = self._among(~truth), "negative patient"
        rarer = min(ill, well)
        (true_negatives, false_positives), (false_negatives, true_positives) = metrics.confusion_matrix(
            truth, calls, labels=[False, True]
        ).tolist()
        self.estimates = [
            Estimate("auc", auc(scores, truth), *rarer),
            Estimate("average_precision", metrics.average_precision_score(truth, scores) if rarer[0] else None, *rarer),
            Estimate("sensitivity", _share(true_positives, false_negatives), *ill),
            Estimate("specificity", _share(true_negatives, false_positives), *well),
            Estimate("ppv", _share(true_positives, false_positives), self._among(calls), "flagged patient"),
            Estimate("npv", _share(true_negatives, false_negatives), self._among(~calls), "unflagged patient"),
            Estimate("brier", metrics.brier_score_loss(truth, scores, pos_label=True), len(np.unique(patients))),
            Estimate("calibration_bias", float(np.mean(scores - truth)), len(np.unique(patients)), is_share=False),
            Estimate("calibration_slope", slope, *rarer, is_share=False),
        ]

    def resampled(self, weights: Floats) -> Floats:
        hits, false_alarms, misses, rejections, squares, errors = self._sums @ weights
        ill = hits + misses
        well = false_alarms + rejections
        pairs, precisions = _areas(*self._ranked, weights)
        return np.array(
            [
                pairs / (ill * well),
                precisions / ill,
                hits / ill,
                rejections / well,
                hits / (hits + false_alarms),
                rejections / (rejections + misses),
                squares / (ill + well),
                errors / (ill + well),
                self._slope + self._influences @ weights,
            ]
        )

    def _calibration_slope(self, scores: Floats, truth: Booleans) -> tuple[float | None, Floats]:
        """The slope of a logistic regression of the truth on the scores' logits, and how much each patient moves it.

        It is 1 for calibrated scores, and less for those that are too sure. Unless the two classes overlap, it is None.
        """
        logits = special.logit(scores.clip(_SUREST, 1 - _SUREST))
        ill, well = logits[truth], logits[~truth]
        if not ill.size or not well.size or ill.min() >= well.max() or ill.max() <= well.min():
            return None, np.zeros(self._headcount)
        spread = logits.std()
        x = (logits - logits.mean()) / spread
        fit = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000).fit(x[:, None], truth)
        fitted = fit.predict_proba(x[:, None])[:, 1]
        # One step of Newton's method, from this fit to the one without each patient.
        of_slope, of_bias = self._by_patient((truth - fitted) * x, truth - fitted)
        curvatures = self._by_patient(*(fitted * (1 - fitted) * x**power for power in (2, 1, 0)))
        by_slope, mixed, by_bias = curvatures.sum(axis=1, keepdims=True) - curvatures
        steps = (by_bias * of_slope - mixed * of_bias) / np.maximum(by_slope * by_bias - mixed**2, 1e-12)
        steps = (steps - steps.mean()) / spread
        # Under a good model a few patients decide the slope. Satterthwaite's formula says how many those are worth.
        deciding = 1 + 2 * (steps**2).sum() ** 2 / max((steps**4).sum(), 1e-300)
        rarer = min(self._among(truth), self._among(~truth))  # by which every interval is widened anyway
        return float(fit.coef_[0, 0] / spread), steps * max(_widening(max(deciding, 2)) / _widening(max(rarer, 2)), 1)


@kernel(nogil=True, error_model="numpy")
def _areas(scores: Floats, truth: Booleans, patients: Int64s, weights: Floats) -> tuple[Floats, Floats]:
    """For each resample, the pairs in which the positive scores higher, and the sum of the precision at each positive.

    The cases come by falling score. Those with equal scores are one step of the curves, and such a pair counts half.
    """
    pairs, precisions, hits, false_alarms, positives, negatives = np.zeros((6, weights.shape[1]))
    for case in range(len(scores)):
        of_step = positives if truth[case] else negatives
        for resample in range(len(of_step)):
            of_step[resample] += weights[patients[case], resample]
        if case + 1 < len(scores) and scores[case + 1] == scores[case]:
            continue
        for resample in range(len(pairs)):
            pairs[resample] += negatives[resample] * (hits[resample] + positives[resample] / 2)
            hits[resample] += positives[resample]
            false_alarms[resample] += negatives[resample]
            precisions[resample] += (
                positives[resample] * hits[resample] / max(hits[resample] + false_alarms[resample], 1)
            )
            positives[resample] = 0
            negatives[resample] = 0
    return pairs, precisions


class MeanFigures(Figures):
    """Figures that are the mean of a value of each case, by their names. NaN is a case that has no such value.

    Those among `shares` lie between 0 and 1, and of those among `roots` the square root is taken.
    """

    def __init__(
        self,
        values: dict[str, Floats],
        patients: Int64s,
        headcount: int,
        shares: Sequence[str] = (),
        roots: Sequence[str] = (),
    ) -> None:
        super().__init__(patients, headcount)
        known = [~np.isnan(of_cases) for of_cases in values.values()]
        self._totals = self._by_patient(*map(np.nan_to_num, values.values()))
        self._cases = self._by_patient(*known)
        self._powers = np.array([[0.5 if metric in roots else 1] for metric in values])
        with np.errstate(invalid="ignore"):
            means = self.resampled(np.ones((headcount, 1)))[:, 0].tolist()
        self.estimates = [
            Estimate(metric, mean if cases.any() else None, self._among(cases), is_share=metric in shares)
            for metric, mean, cases in zip(values, means, known, strict=True)
        ]

    def resampled(self, weights: Floats) -> Floats:
        return (self._totals @ weights / (self._cases @ weights)) ** self._powers


def with_intervals(targets: Sequence[Figures], headcount: int, seed: int) -> list[list[Figure]]:
    """The figures of some targets with their intervals. All share the same resamples of `headcount` patients."""
    parts: list[list[Floats]] = [[] for _ in targets]
    with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack positives
        for weights in _resamples(headcount, np.random.default_rng(seed)):
            for found, target in zip(parts, targets, strict=True):
                found.append(target.resampled(weights))
    return [
        list(map(_figure, target.estimates, np.hstack(found))) for target, found in zip(targets, parts, strict=True)
    ]


def _resamples(patients: int, rng: np.random.Generator) -> Iterator[Floats]:
    """(patients, resamples), some at a time: how often each patient is drawn."""
    step = max(_WEIGHTS_AT_ONCE // patients, 1)
    for start in range(0, RESAMPLES, step):
        resamples = min(step, RESAMPLES - start)
        drawn = rng.integers(patients, size=(patients, resamples)) * resamples + np.arange(resamples)
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


def _figure(estimate: Estimate, resampled: Floats) -> Figure:
    metric, value, patients, patient_kind, is_share = estimate
    note = f"too few cases: {count(patients, patient_kind)}" if patients < FEW else None
    if value is None:
        return Figure(metric, None, None, None, note or "not defined, since positives and negatives don't overlap")
    value = float(value)
    if patients < _FEWEST:
        return Figure(metric, value, None, None, note)
    resampled = resampled[np.isfinite(resampled)]
    if is_share:
        low, high = _interval_of_share(value, resampled.var(), patients)
    else:
        low, high = value + special.ndtri(_ENDS) * resampled.std() * _widening(patients)
        low = max(low, 0) if resampled.min() >= 0 else low  # as a distance is
    return Figure(metric, value, min(float(low), value), max(float(high), value), note)


def _interval_of_share(share: float, variance: float, patients: int) -> tuple[float, float]:
    """The interval of a figure between 0 and 1, given its variance over the resamples.

    Percentiles are too narrow near 0 and 1, and have no width without an error. So this is the beta interval of a share
    among as many independent cases as would give that variance (Korn and Graubard, 1998). Resamples of few patients
    can't show the errors that those happen to lack, so Student's t and a term of 1 / patients² make it wider.
    """
    cases = share * (1 - share) / variance if variance > 1e-20 and 0 < share < 1 else patients
    cases = 1 / (1 / cases + 1 / patients**2) / _widening(patients) ** 2
    low, high = special.betaincinv(cases * share + 1, cases * (1 - share) + 1, _ENDS)
    return low, high


def _widening(patients: float) -> float:
    """By how much Student's t widens an interval that rests on some patients."""
    return special.stdtrit(patients - 1, _ENDS[1]) / special.ndtri(_ENDS[1])


def auc(scores: NDArray, is_positive: Booleans) -> float | None:
    """The area under the ROC curve, or None without both positives and negatives."""
    return float(metrics.roc_auc_score(is_positive, scores)) if 0 < is_positive.sum() < len(scores) else None


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None
