"""The curves of DICOM PS3.3 C.11, in plain float64. Everything faster is tested against these."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rescale:
    """C.11.1: stored values to modality values."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.slope + self.intercept


@dataclass(frozen=True, eq=False)
class Lut:
    """C.11.1.1 and C.11.2.1.1: a table whose end entries also serve all values beyond it."""

    first: int
    entries: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        places = np.clip(np.floor(np.nan_to_num(x) + 0.5) - self.first, 0, len(self.entries) - 1)
        return self.entries[places.astype(np.intp)]


@dataclass(frozen=True)
class Ramp:
    """0 up to `low`, 1 from `high`, and straight between. With no room between them, a threshold."""

    low: float
    high: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.high <= self.low:
            return (x > self.low).astype(np.float64)
        return np.clip((x - self.low) / (self.high - self.low), 0, 1)


@dataclass(frozen=True)
class Sigmoid:
    """C.11.2.1.3.1."""

    centre: float
    width: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(2 * (x - self.centre) / self.width)  # the logistic, without overflow


Voi = Ramp | Sigmoid | Lut


def window(centre: float, width: float, function: str = "LINEAR") -> Ramp | Sigmoid:
    """C.11.2.1.2 and C.11.2.1.3: the curve of a centre and a positive width."""
    if function == "SIGMOID":
        return Sigmoid(centre, width)
    if function == "LINEAR_EXACT" or width < 1:
        return Ramp(centre - width / 2, centre + width / 2)
    return Ramp(centre - 0.5 - (width - 1) / 2, centre - 0.5 + (width - 1) / 2)


@dataclass(frozen=True)
class Tone:
    """The whole way from stored values to 0..1."""

    modality: Rescale | Lut
    voi: Voi
    invert: bool = False
    padding: tuple[float, float] | None = None

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        x = stored.astype(np.float64)
        with np.errstate(all="ignore"):
            y = self.voi(self.modality(x))
        if self.invert:
            y = 1 - y
        return np.where(is_padding(x, self.padding) | np.isnan(y), 0.0, y)


def is_padding(stored: np.ndarray, padding: tuple[float, float] | None) -> np.ndarray:
    """C.7.5.1.1.2. NaN counts as padding too."""
    if padding is None:
        return np.isnan(stored)
    low, high = padding
    marked = stored == low if low == high else (stored >= low) & (stored <= high)
    return marked | np.isnan(stored) if stored.dtype.kind == "f" else marked
