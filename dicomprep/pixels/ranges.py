"""Ranges of modality values taken from the pixels: of one frame, or of several together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dicomprep.pixels import kernels
from dicomprep.pixels.curves import Ramp, Rescale, is_padding
from dicomprep.pixels.frame import Frame
from dicomprep.recipe import Recipe


class Histogram(NamedTuple):
    """Modality values outside the padding, in rising order, in bins that reach from a lowest to a highest value."""

    lows: np.ndarray
    highs: np.ndarray  #: equal to `lows` unless bins were merged
    counts: np.ndarray

    def merged(self, bins: int, focus: Sequence[Ramp] | None = None) -> "Histogram":
        """The histogram in about `bins` bins; or in that many for each range of `focus`, and one between those."""
        spans = [(0, len(self.lows))]
        if focus is not None:
            spans = [(int(self.lows.searchsorted(r.low)), int(self.lows.searchsorted(r.high, "right"))) for r in focus]
        if not self.lows.size or (focus is None and self.lows.size <= bins):
            return self
        cuts = [np.linspace(start, stop, bins + 1).astype(np.int64) for start, stop in spans]
        edges = np.unique(np.concatenate([[0, len(self.lows)], *cuts]))
        return Histogram(self.lows[edges[:-1]], self.highs[edges[1:] - 1], np.add.reduceat(self.counts, edges[:-1]))


def measure(frame: Frame, recipe: Recipe) -> Histogram:
    """As much of the frame's histogram as the recipe's window needs: for min and max, only its ends."""
    ends_only = recipe.window != "percentile" and isinstance(frame.modality, Rescale)
    lowest = frame.stored_range[0]
    stored: np.ndarray
    if frame.is_narrow and ends_only:
        low, high = kernels.extremes(*kernels.kernel_input(frame))
        stored = np.array([low + lowest, high + lowest] if low <= high else [], np.float64)
        return _in_order(frame.modality(stored), np.ones(len(stored), np.int64))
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
    return _in_order(frame.modality(stored[kept]), counts[kept])


def frame_range(frame: Frame, recipe: Recipe) -> Ramp:
    """The `data_range` of one frame. For the usual min and max, that needs no histogram."""
    if recipe.window == "percentile" or not isinstance(frame.modality, Rescale) or not frame.is_narrow:
        return data_range([measure(frame, recipe)], recipe)
    low, high = kernels.extremes(*kernels.kernel_input(frame))
    if low > high:
        return Ramp(0.0, 0.0)
    rescale = frame.modality
    ends = (float(end + frame.stored_range[0]) * rescale.slope + rescale.intercept for end in (low, high))
    return Ramp(*sorted(ends))


def _in_order(values: np.ndarray, counts: np.ndarray) -> Histogram:
    order = np.argsort(values, kind="stable")
    values = values[order]
    return Histogram(values, values, counts[order])


def unresolved_ranges(histograms: Sequence[Histogram], recipe: Recipe) -> list[Ramp]:
    """The value ranges in which merged bins are too coarse to fix the recipe's percentiles.

    If there are none, `data_range` is exact.
    """
    if recipe.window != "percentile" or all(np.array_equal(h.lows, h.highs) for h in histograms):
        return []
    lowest = _at_ranks([h.lows for h in histograms], histograms, recipe)[0].ravel().tolist()
    highest = _at_ranks([h.highs for h in histograms], histograms, recipe)[0].ravel().tolist()
    return [] if lowest == highest else [Ramp(low, high) for low, high in zip(lowest, highest, strict=True)]


def data_range(histograms: Sequence[Histogram], recipe: Recipe) -> Ramp:
    """The ramp between the recipe's percentiles, as `np.percentile` defines them, or else min and max."""
    histograms = [histogram for histogram in histograms if histogram.counts.size]
    if not histograms:
        return Ramp(0.0, 0.0)
    if recipe.window == "percentile":
        (below, above), fractions = _at_ranks([histogram.lows for histogram in histograms], histograms, recipe)
        low, high = below + (above - below) * fractions
        if low < high:  # else the image is nearly all background, and only min and max show the rest
            return Ramp(float(low), float(high))
    return Ramp(float(min(h.lows[0] for h in histograms)), float(max(h.highs[-1] for h in histograms)))


def _at_ranks(
    edges: list[np.ndarray], histograms: Sequence[Histogram], recipe: Recipe
) -> tuple[np.ndarray, np.ndarray]:
    """The values below and above each percentile, and how far between, if each bin's pixels lay at one of its edges."""
    values = np.concatenate(edges)
    order = np.argsort(values, kind="stable")
    ends = np.cumsum(np.concatenate([histogram.counts for histogram in histograms])[order])
    ranks = np.array(recipe.percentiles) / 100 * (ends[-1] - 1)
    return values[order[np.searchsorted(ends, [np.floor(ranks), np.ceil(ranks)], side="right")]], ranks % 1
