"""From a model's scores to what it predicts: by thresholds where it has them, and otherwise by the highest score."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Booleans, Int64s
from dicomprep.checks import suggest
from dicomprep.errors import SettingError
from dicomprep.text import plain_name

#: The names of classes that mean that nothing was found. docs/validating.md lists them.
NEGATIVES = ("normal", "negative", "no finding", "healthy", "benign", "control", "absent", "none", "no", "false", "0")
REDUCTIONS: dict[str, Callable[..., NDArray]] = {"mean": np.mean, "max": np.max}
USUAL_THRESHOLD = 0.5  #: of a finding that has no other


class DecisionRule(NamedTuple):
    """How a model's scores become predictions."""

    names: Sequence[str]
    kind: str  #: "classes" or "multilabel"
    thresholds: Mapping[str, float] = {}  #: by name, the lowest score that counts as positive
    positive: str | None = None  #: the class that is looked for, if the user has named it

    @property
    def finding(self) -> str | None:
        """The one class that is looked for: as it was named, or the other of two where one is negative; or None."""
        others = [name for name in self.names if not _is_negative(name)]
        if self.positive is None and len(self.thresholds) == 1:
            return next(iter(self.thresholds))
        is_told = self.kind == "classes" and len(self.names) == 2 and len(others) == 1
        return others[0] if self.positive is None and is_told else self.positive

    @property
    def ranks(self) -> Int64s:
        """For each class: 1 if it is looked for, -1 if it is negative or the other of two, and else 0."""
        finding = self.finding
        is_other = finding is not None and len(self.names) == 2
        return np.array([1 if name == finding else -1 if is_other or _is_negative(name) else 0 for name in self.names])

    def threshold_of(self, name: str) -> float | None:
        """The lowest score at which a name is predicted, or None if that depends on the other scores."""
        return self.thresholds.get(name, USUAL_THRESHOLD if self.kind == "multilabel" else None)

    def calls(self, scores: NDArray) -> Booleans:
        """Which names are predicted, for (N, names) scores.

        A class with a threshold is predicted wherever it reaches that. Elsewhere the highest of the other classes is.
        """
        thresholds = np.array(list(map(self.threshold_of, self.names)), np.float64)
        calls = scores >= thresholds
        (others,) = np.nonzero(np.isnan(thresholds))
        if others.size:
            (undecided,) = np.nonzero(~calls.any(axis=1))
            calls[undecided, others[scores[undecided][:, others].argmax(axis=1)]] = True
        return calls

    def pooled(self, scores: NDArray, pools: Sequence[Int64s], reduce: str) -> tuple[NDArray, Booleans]:
        """The scores and the calls of some pools, each of which is some lines of `scores`."""
        pooled = np.array([REDUCTIONS[reduce](scores[lines], axis=0) for lines in pools])
        if reduce == "max":  # the highest score of "normal" says nothing about the worst image
            return pooled, np.array([self._call_of_any(scores[lines]) for lines in pools])
        return pooled, self.calls(pooled)

    def _call_of_any(self, scores: NDArray) -> Booleans:
        """What is predicted for several samples together, of which one with a finding is enough.

        Among the classes that they have, the one that is looked for comes first, and a negative one last. If that
        leaves several, none is predicted.
        """
        calls = np.asarray(self.calls(scores).any(axis=0))
        if self.kind != "classes" or calls.sum() == 1:
            return calls
        ranks = self.ranks
        best = calls & (ranks == ranks[calls].max())
        return best if best.sum() == 1 else np.zeros_like(calls)


def _is_negative(name: str) -> bool:
    return plain_name(name) in map(plain_name, NEGATIVES)


def check_name(name: object, names: Sequence[str]) -> str:
    """A class or a finding that the user has named, as it is among `names`."""
    if str(name) not in names:
        raise SettingError(f"There is no class or finding {name!r}. {suggest(name, names)}")
    return str(name)
