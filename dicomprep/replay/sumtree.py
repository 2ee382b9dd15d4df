"""A float64 sum tree, which draws slots in proportion to their values."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

_FAN = 8  # children of a node: one cache line, and inner nodes cost a seventh of the leaves


class SumTree:
    """The levels lie in one array, the leaves first. Nodes are summed afresh, so no error builds up."""

    def __init__(self, capacity: int) -> None:
        widths = [-(-capacity // _FAN) * _FAN]
        while widths[-1] > _FAN:
            widths.append(-(-widths[-1] // _FAN**2) * _FAN)
        starts = np.cumsum([0, *widths])  # of each level; the last is the root
        sums = np.zeros(starts[-1] + 1)
        lows = np.full(len(sums) - widths[0], np.inf)  # the least positive leaf under each inner node
        self._tree = sums, lows, starts
        self.leaves = sums[:capacity]

    def set(self, slot: int, value: float) -> None:
        _set(*self._tree, slot, value)

    def set_all(self, slots: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        _set_all(*self._tree, slots, values)

    def draw(self, count: int, rng: np.random.Generator, beta: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Slots, and their importance weights: 1 for the least likely slot of all."""
        return _draw(*self._tree, rng.random(count), beta)


@njit(cache=True)
def _set(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slot: int, value: float) -> None:
    sums[slot] = value
    node = slot
    leaves = starts[1]
    for level in range(len(starts) - 1):
        node //= _FAN
        total = 0.0
        low = np.inf
        first = starts[level] + node * _FAN
        for child in range(_FAN):
            mass = sums[np.uint64(first + child)]
            total += mass
            low = min(low, lows[np.uint64(first + child - leaves)] if level else mass if mass > 0 else np.inf)
        sums[starts[level + 1] + node] = total
        lows[starts[level + 1] + node - leaves] = low


@njit(cache=True)
def _set_all(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(slots)):
        _set(sums, lows, starts, slots[i], values[i])


@njit(cache=True)
def _draw(
    sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, chances: np.ndarray, beta: float
) -> tuple[np.ndarray, np.ndarray]:
    """All draws go down one level at a time and without branches, so that their cache misses overlap."""
    nodes = np.zeros(len(chances), np.int64)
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
    weights = np.empty(len(nodes), np.float32)
    for i in range(len(nodes)):
        weights[i] = (lows[-1] / sums[nodes[i]]) ** beta
    return nodes, weights
