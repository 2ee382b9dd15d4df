"""Antialiased filter weights along one axis, as Pillow and torchvision define them."""

from functools import lru_cache

import numpy as np


def _bilinear(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - x, 0)


def _bicubic(x: np.ndarray) -> np.ndarray:
    """Keys's cubic with a = -0.5."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0))


FILTERS = {"bilinear": (_bilinear, 1), "bicubic": (_bicubic, 2)}  # the curve and its radius


@lru_cache(maxsize=128)
def axis_weights(length: int, low: float, high: float, size: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Resample the span `low`..`high` of `length` pixels to `size` pixels.

    Returns each output pixel's first source pixel, and its weights: the same number for all, within bounds.
    """
    curve, radius = FILTERS[name]
    step = (high - low) / size
    stretch = max(step, 1.0)
    centres = low + (np.arange(size) + 0.5) * step
    taps = min(int(np.ceil(2 * radius * stretch)), length)
    starts = np.clip(np.floor(centres - radius * stretch + 0.5), 0, length - taps).astype(np.int64)
    weights = curve(np.abs(starts[:, None] + np.arange(taps) + 0.5 - centres[:, None]) / stretch)
    return starts, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
