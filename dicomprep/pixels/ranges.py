"""Ranges of modality values taken from the pixels: of one frame, or of several together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dicomprep.pixels import kernels
from dicomprep.pixels.curves import Ramp, Rescale, is_padding
from dicomprep.pixels.frame import Frame
from dicomprep.recipe import Recipe


class Histogram(NamedTuple):
    """Modality values outside the padding, in any order, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray


def measure(frame: Frame, recipe: Recipe) -> Histogram:
    """As much of the frame's histogram as the recipe's window needs: for min and max, only its ends."""
    ends_only = recipe.window != "percentile" and isinstance(frame.modality, Rescale)
    lowest = frame.stored_range[0]
    stored: np.ndarray
    if frame.is_narrow and ends_only:
        low, high = kernels.extremes(*kernels.kernel_input(frame))
        stored = np.array([low + lowest, high + lowest] if low <= high else [], np.float64)
        return Histogram(frame.modality(stored), np.ones(len(stored), np.int64))
    if frame.is_narrow:
        counts = kernels.tally(*kernels.kernel_input(frame))
        present = np.flatnonzero(counts)
        stored = present + lowest
        counts = counts[present]
    else:
        stored, counts = np.unique(frame.stored(), return_counts=True)
    stored = stored.astype(np.float64)
    kept = np.flatnonzero(np.isfinite(stored) & ~is_padding(stored, frame.padding))
    if ends_only and kept.size:
        kept = kept[[0, -1]]
    return Histogram(frame.modality(stored[kept]), counts[kept])


def data_range(histograms: Sequence[Histogram], recipe: Recipe) -> Ramp:
    """The ramp between the recipe's percentiles, as `np.percentile` defines them, or else min and max."""
    values = np.concatenate([histogram.values for histogram in histograms])
    if not values.size:
        return Ramp(0.0, 0.0)
    if recipe.window == "percentile":
        order = np.argsort(values)
        ends = np.cumsum(np.concatenate([histogram.counts for histogram in histograms])[order])
        ranks = np.array(recipe.percentiles) / 100 * (ends[-1] - 1)
        below, above = (
            values[order[np.searchsorted(ends, rank, side="right")]] for rank in (np.floor(ranks), np.ceil(ranks))
        )
        low, high = below + (above - below) * (ranks % 1)
        if low < high:  # else the image is nearly all background, and only min and max show the rest
            return Ramp(float(low), float(high))
    return Ramp(float(values.min()), float(values.max()))
