"""A float64 sum tree, which draws slots in proportion to their values."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.jit import kernel

_BITS = 3
_FAN = 1 << _BITS  # children of a node: one cache line, and inner nodes cost a seventh of the leaves


class SumTree:
    """The levels lie in one array, the leaves first. Nodes are summed afresh, so no error builds up."""

    def __init__(self, capacity: int) -> None:
        widths = [-(-capacity // _FAN) * _FAN]
        while widths[-1] > _FAN:
            widths.append(-(-widths[-1] // _FAN**2) * _FAN)
        starts = np.cumsum([0, *widths])  # of each level; the last is the root
        sums = np.zeros(starts[-1] + 1)
        lows = np.full(len(sums) - widths[0], np.inf)  # the least positive leaf under each inner node
        self.arrays = sums, lows, starts
        self.leaves = sums[:capacity]

    def set(self, slot: int, value: float) -> None:
        _set(*self.arrays, slot, value)

    def set_all(self, slots: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        set_leaves(*self.arrays, slots, values)

    def draw(self, count: int, rng: np.random.Generator, beta: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Slots, and their importance weights: 1 for the least likely slot of all."""
        slots = np.zeros(count, np.int64)
        weights = np.empty(count, np.float32)
        _draw(*self.arrays, rng.random(count), beta, slots, weights)
        return slots, weights


@njit(inline="always")
def _sum_children(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, level: int, node: int) -> None:
    """Renew a node of `level + 1`."""
    leaves = starts[1]
    first = np.uint64(starts[level] + node * _FAN)
    total = 0.0
    low = np.inf
    for child in range(first, first + np.uint64(_FAN)):
        total += sums[child]
        low = min(low, lows[child - np.uint64(leaves)] if level else sums[child] if sums[child] > 0 else np.inf)
    sums[starts[level + 1] + node] = total
    lows[starts[level + 1] + node - leaves] = low


@kernel()
def _set(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slot: int, value: float) -> None:
    sums[slot] = value
    for level in range(len(starts) - 1):
        _sum_children(sums, lows, starts, level, slot >> _BITS * (level + 1))


@kernel()
def set_leaves(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    """Go up one level at a time, so that cache misses overlap, and few nodes near the root are summed twice."""
    for i in range(len(slots)):
        sums[slots[i]] = values[i]
    for level in range(len(starts) - 1):
        nodes = (starts[level + 1] - starts[level]) // _FAN
        for i in range(min(len(slots), nodes)):
            _sum_children(sums, lows, starts, level, i if nodes <= len(slots) else slots[i] >> _BITS * (level + 1))


@kernel()
def _draw(
    sums: np.ndarray,
    lows: np.ndarray,
    starts: np.ndarray,
    chances: np.ndarray,
    beta: float,
    nodes: np.ndarray,
    weights: np.ndarray,
) -> None:
    """All draws go down one level at a time and without branches, so that their cache misses overlap."""
    left = chances * sums[-1]
    rests = np.empty(_FAN)
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first = starts[level] + nodes[i] * _FAN
            rest = left[i]
            passed = 0
            for child in range(_FAN):
                rests[child] = rest
                rest -= sums[first + child]
                passed += rest >= 0
            while passed == _FAN or (passed and sums[first + passed] == 0):
                passed -= 1  # rounding overshot, so the last with mass wins
            nodes[i] = nodes[i] * _FAN + passed
            left[i] = rests[passed]
    for i in range(len(nodes)):
        weights[i] = (lows[-1] / sums[nodes[i]]) ** beta
