"""A model's figures on some cases, with 95% intervals that come from resampling patients.

The figures are scikit-learn's. That would take minutes for a thousand resamples of a large set. So a resample is a
weight for each patient, and each class here works out its figures for many sets of weights at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from dicomprep.arrays import Booleans, Floats, Int64s
from dicomprep.text import count

RESAMPLES = 1000
FEW = 10  #: patients. A figure that rests on fewer says so
_FEWEST = 5  # that give an interval at all
_LEVEL = 0.95
_WEIGHTS_AT_ONCE = 2_000_000
_SUREST = 1e-7  # the least distance of a probability from 0 and 1, where its logit is taken


class Estimate(NamedTuple):
    """One figure, before its interval is known."""

    metric: str
    value: float | None  #: None where it is not defined
    patients: int  #: that it rests on: the fewest of any kind that it needs
    whose: str = "patient"  #: that kind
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
        everyone: How many patients are resampled, also those who have no case here.
    """

    estimates: list[Estimate]

    def __init__(self, patients: Int64s, everyone: int) -> None:
        self._patients = patients
        self._everyone = everyone

    @abstractmethod
    def resampled(self, weights: Floats) -> Floats:
        """The figures as (estimates, resamples), given how often each patient is in each resample."""

    def _by_patient(self, *values: NDArray) -> Floats:
        """(values, patients): the sums of some values of the cases."""
        return np.array([np.bincount(self._patients, of_cases, self._everyone) for of_cases in values])

    def _among(self, cases: Booleans) -> int:
        return len(np.unique(self._patients[cases]))


class FindingFigures(Figures):
    """How well some probabilities find one class or finding. `calls` says where the model predicts it."""

    def __init__(self, scores: Floats, truth: Booleans, calls: Booleans, patients: Int64s, everyone: int) -> None:
        super().__init__(patients, everyone)
        slope, influences = _calibration_slope(scores, truth)
        outcomes = truth & calls, ~truth & calls, truth & ~calls, ~truth & ~calls
        self._sums = self._by_patient(*outcomes, (scores - truth) ** 2, scores - truth, influences)
        self._slope = np.nan if slope is None else slope
        # Only the positives' scores are steps of the curves. Odd bins are on those, and even ones between them.
        steps = np.unique(scores[truth])
        bins = steps.searchsorted(scores, "left") + steps.searchsorted(scores, "right")
        self._positives, self._negatives = (
            sparse.csr_array((np.ones(cases.sum()), (bins[cases], patients[cases])), (2 * len(steps) + 1, everyone))
            for cases in (truth, ~truth)
        )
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
        hits, false_alarms, misses, rejections, squares, errors, influences = self._sums @ weights
        ill = hits + misses
        well = false_alarms + rejections
        positives = (self._positives @ weights)[1::2]
        negatives = self._negatives @ weights
        below = negatives.cumsum(axis=0)[:-1:2]
        found = ill - positives.cumsum(axis=0) + positives  # at each step, with it as the threshold
        precisions = found / np.maximum(found + well - below, 1)
        return np.array(
            [
                np.einsum("sr,sr->r", positives, below + negatives[1::2] / 2) / (ill * well),
                np.einsum("sr,sr->r", positives, precisions) / ill,
                hits / ill,
                rejections / well,
                hits / (hits + false_alarms),
                rejections / (rejections + misses),
                squares / (ill + well),
                errors / (ill + well),
                self._slope + influences,
            ]
        )


class MeanFigures(Figures):
    """Figures that are the mean of a value of each case, by their names. NaN is a case that has no such value.

    Those among `shares` lie between 0 and 1, and of those among `roots` the square root is taken.
    """

    def __init__(
        self,
        values: dict[str, Floats],
        patients: Int64s,
        everyone: int,
        shares: Sequence[str] = (),
        roots: Sequence[str] = (),
    ) -> None:
        super().__init__(patients, everyone)
        known = [~np.isnan(of_cases) for of_cases in values.values()]
        self._totals = self._by_patient(*map(np.nan_to_num, values.values()))
        self._cases = self._by_patient(*known)
        self._powers = np.array([[0.5 if metric in roots else 1] for metric in values])
        with np.errstate(invalid="ignore"):
            means = self.resampled(np.ones((everyone, 1)))[:, 0].tolist()
        self.estimates = [
            Estimate(metric, mean if cases.any() else None, self._among(cases), is_share=metric in shares)
            for metric, mean, cases in zip(values, means, known, strict=True)
        ]

    def resampled(self, weights: Floats) -> Floats:
        return (self._totals @ weights / (self._cases @ weights)) ** self._powers


def with_intervals(targets: Sequence[Figures], everyone: int, seed: int) -> list[list[Figure]]:
    """The figures of some targets with their intervals. All share the resamples of `everyone`, a number of patients."""
    parts: list[list[Floats]] = [[] for _ in targets]
    with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack positives
        for weights in _resamples(everyone, np.random.default_rng(seed)):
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
    metric, value, patients, whose, is_share = estimate
    note = f"too few cases: {count(patients, whose)}" if patients < FEW else None
    if value is None:
        return Figure(metric, None, None, None, note or "not defined, since positives and negatives don't overlap")
    value = float(value)
    if patients < _FEWEST:
        return Figure(metric, value, None, None, note)
    resampled = resampled[np.isfinite(resampled)]
    if is_share:
        # Percentiles are too narrow near 0 and 1, and have no width without an error. So the resamples say how many
        # independent cases the figure is worth, and the interval is Jeffreys' for a share of so many.
        variance = resampled.var()
        worth = value * (1 - value) / variance if variance > 1e-20 else patients
        low, high = stats.beta.interval(_LEVEL, worth * value + 0.5, worth * (1 - value) + 0.5)
    else:
        low, high = np.quantile(resampled, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2])
    return Figure(metric, value, min(float(low), value), max(float(high), value), note)


def auc(scores: NDArray, is_positive: Booleans) -> float | None:
    """The area under the ROC curve, or None without both positives and negatives."""
    return float(metrics.roc_auc_score(is_positive, scores)) if 0 < is_positive.sum() < len(scores) else None


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None


def _calibration_slope(scores: Floats, truth: Booleans) -> tuple[float | None, Floats]:
    """The slope of a logistic regression of the truth on the scores' logits, and how much each case moves it.

    It is 1 for calibrated scores, and less for those that are too sure. Unless the two classes overlap, it is None.
    """
    logits = special.logit(scores.clip(_SUREST, 1 - _SUREST))
    ill, well = logits[truth], logits[~truth]
    if not ill.size or not well.size or ill.min() >= well.max() or ill.max() <= well.min():
        return None, np.zeros(len(scores))
    spread = logits.std()
    design = np.column_stack([(logits - logits.mean()) / spread, np.ones(len(logits))])
    fit = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000).fit(design[:, :1], truth)
    fitted = fit.predict_proba(design[:, :1])[:, 1]
    information = design.T @ (design * (fitted * (1 - fitted))[:, None])
    influences = (truth - fitted) * (design @ np.linalg.pinv(information)[0])  # one step of Newton's method
    return float(fit.coef_[0, 0] / spread), influences / spread
