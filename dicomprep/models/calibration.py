"""Fitting a classifier's probabilities to a validation set, and choosing its thresholds there."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Booleans, Floats, Floats32
from dicomprep.checks import within
from dicomprep.errors import SettingError
from dicomprep.quality.decisions import DecisionRule, check_name

#: A number from 0 to 1; or one for each of some findings, by name.
Aim = float | Mapping[str, float]

_LEAST_SLOPE = 0.01  # of logits with a deviation of 1, so that the order of the scores stays


class Calibration(NamedTuple):
    """What `Classifier.calibrate` found. Each logit becomes `slope * logit + bias`."""

    slopes: list[float]
    biases: list[float]
    thresholds: Mapping[str, float]  #: on the calibrated scores, by name
    aim: str  #: such as "sensitivity 0.9"; or "" without thresholds
    tta: bool  #: whether the scores were averaged over flips
    samples: int  #: that it was fitted to

    def apply(self, logits: Tensor) -> Tensor:
        """The calibrated logits."""
        return logits * logits.new_tensor(self.slopes) + logits.new_tensor(self.biases)


class Aims(NamedTuple):
    """What thresholds are chosen for."""

    metric: str  #: "sensitivity" or "specificity"
    least: dict[str, float]  #: its least value, for each name that gets a threshold


def as_scores(logits: Tensor, kind: str, calibration: Calibration | None) -> Floats32:
    """The scores of (N, names) logits on the CPU."""
    logits = calibration.apply(logits.double()) if calibration else logits
    scores = logits if kind == "numbers" else logits.softmax(1) if kind == "classes" else logits.sigmoid()
    return scores.float().numpy()


def parse_aims(rule: DecisionRule, sensitivity: Aim | None, specificity: Aim | None) -> Aims:
    """The aims that the arguments of `Classifier.calibrate` state."""
    if rule.kind == "numbers":
        raise SettingError("A model of numbers gives no probabilities, so there is nothing to calibrate.")
    if sensitivity is not None and specificity is not None:
        raise SettingError("Give either sensitivity or specificity, and not both. One threshold can't fix two figures.")
    metric, aim = ("specificity", specificity) if sensitivity is None else ("sensitivity", sensitivity)
    if aim is None:
        if rule.positive is not None:
            raise SettingError("positive names what gets a threshold, so give a sensitivity or a specificity too.")
        return Aims(metric, {})
    if not isinstance(aim, Mapping):
        finding = rule._replace(thresholds={}).finding
        aim = dict.fromkeys([finding] if finding else rule.names, aim)
    if rule.kind == "classes" and len(aim) != 1:
        raise SettingError(f"Say which one of {rule.names[:20]} gets the threshold, with positive=.")
    return Aims(metric, {check_name(name, rule.names): within(metric, least, 1e-6, 1) for name, least in aim.items()})


def calibrate(logits: Tensor, targets: Floats, names: list[str], kind: str, aims: Aims, tta: bool) -> Calibration:
    """Fit (N, names) logits to their targets, which have NaN for gaps, and choose the thresholds."""
    for name in names if kind == "classes" else aims.least:
        truth = targets[:, names.index(name)]
        if not (truth >= 0.5).any() or not (truth < 0.5).any():
            raise SettingError(f"These rows need both positives and negatives of {name!r} to calibrate it.")
    aim = ", ".join(dict.fromkeys(f"{aims.metric} {least:g}" for least in aims.least.values()))
    fitted = Calibration(*_fit(logits.numpy(), targets, kind), {}, aim, tta, len(targets))
    scores = as_scores(logits, kind, fitted)
    thresholds = {}
    for name, least in aims.least.items():
        column = names.index(name)
        known = ~np.isnan(targets[:, column])
        thresholds[name] = _threshold(scores[known, column], targets[known, column] >= 0.5, aims.metric, least, name)
    return fitted._replace(thresholds=thresholds)


def _fit(logits: Floats, targets: Floats, kind: str) -> tuple[list[float], list[float]]:
    """The slope and the bias of each output, by Platt's scaling. `targets` are (N, outputs), with NaN for gaps.

    Classes share one slope, and each finding has its own. One that has no positives or no negatives stays as it is.
    """
    if kind == "classes":
        slope, biases = _fit_softmax(logits, targets)
        return [slope] * len(biases), biases.tolist()
    slopes, biases_of_findings = [], []
    for column, truth in zip(logits.T, targets.T, strict=True):
        known = ~np.isnan(truth)
        pair = np.column_stack([np.zeros(known.sum()), column[known]])
        is_fitted = known.any() and truth[known].min() < truth[known].max()
        slope, (off, on) = (
            _fit_softmax(pair, np.column_stack([1 - truth, truth])[known]) if is_fitted else (1.0, (0, 0))
        )
        slopes.append(slope)
        biases_of_findings.append(float(on - off))
    return slopes, biases_of_findings


def _fit_softmax(logits: Floats, targets: Floats) -> tuple[float, Floats]:
    """The one slope, and the bias of each class, under which some targets are likeliest."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    # As Platt (1999) does, a label counts as a little uncertain. So classes that never overlap get a finite slope.
    classes = targets.shape[1]
    doubt = 1 / (targets @ targets.sum(axis=0) + classes)[:, None]
    targets = targets * (1 - classes * doubt) + doubt
    logits = logits - logits.mean(axis=1, keepdims=True)
    centre = logits.mean(axis=0)
    spread = float((logits - centre).std()) or 1.0
    standard = (logits - centre) / spread

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * standard + values[1:], axis=1)
        errors = (np.exp(logs) - targets) / len(targets)
        return -(targets * logs).sum() / len(targets), np.append((errors * standard).sum(), errors.sum(axis=0))

    bounds = [(_LEAST_SLOPE, None)] + [(None, None)] * classes
    start = np.append(1.0, np.zeros(classes))
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-14, "gtol": 1e-9}).x
    slope = float(found[0] / spread)
    return slope, found[1:] - slope * centre


def _threshold(scores: NDArray, is_positive: Booleans, metric: str, least: float, name: str) -> float:
    """The threshold with at least some "sensitivity" or "specificity", and the most of the other.

    It lies halfway between two scores, so that rounding can't move an image across it.
    """
    from sklearn.metrics import roc_curve

    false_rates, sensitivities, thresholds = roc_curve(is_positive, scores, drop_intermediate=False)
    asked, other = (sensitivities, 1 - false_rates) if metric == "sensitivity" else (1 - false_rates, sensitivities)
    (enough,) = np.nonzero(asked >= least - 1e-12)
    best = max(enough, key=lambda place: (other[place], asked[place]))
    if not sensitivities[best]:
        raise SettingError(
            f"No positive of {name!r} reaches a threshold that has a {metric} of {least:g} on these rows, so the model "
            "would never find it. Ask for less, or train a better model."
        )
    below = thresholds[best + 1] if best + 1 < len(thresholds) else 0
    return (float(thresholds[best]) + float(below)) / 2
