"""Proportional prioritised sampling (Schaul et al. 2016), over a float64 sum tree."""

import numpy as np
from numba import njit

from dicomprep.errors import SettingError, within

_SMALLEST = 1e-6
_LARGEST = 1e60  # a priority of 0 would never be drawn again, and would zero all weights
_FAN = 8  # children of a node: one cache line, and inner nodes cost a seventh of the leaves


class Priorities:
    """The tree's levels lie in one array, the leaves first. Nodes are summed afresh, so no error builds up."""

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self._capacity = capacity
        self.alpha = within("alpha", alpha, 0, 4)
        self.beta = within("beta", beta, 0, 1)
        self.highest = 1.0  #: of all leaves so far. A new transition gets it, so that it is seen soon
        widths = [-(-capacity // _FAN) * _FAN]
        while widths[-1] > _FAN:
            widths.append(-(-widths[-1] // _FAN**2) * _FAN)
        starts = np.cumsum([0, *widths])  # of each level; the last is the root
        sums = np.zeros(starts[-1] + 1)
        lows = np.full(len(sums) - widths[0], np.inf)  # the least positive leaf under each inner node
        self._tree = (sums, lows, starts)
        self.leaves = sums[:capacity]

    def admit(self, slot: int) -> None:
        _set(*self._tree, slot, self.highest)

    def restore(self, leaves: np.ndarray) -> None:
        _set_all(*self._tree, np.arange(len(leaves)), leaves)

    def update(self, serials: np.ndarray, priorities: np.ndarray, added: int) -> None:
        """`added` is the number of transitions so far, which tells which serials are still held."""
        if serials.dtype.kind not in "iu" or priorities.dtype.kind not in "iuf" or serials.shape != priorities.shape:
            raise SettingError(
                f"update_priorities needs a batch's index and a number for each, not {serials.size} of "
                f"{serials.dtype} and {priorities.size} of {priorities.dtype}."
            )
        serials = serials.astype(np.int64, copy=False)
        priorities = priorities.astype(np.float64, copy=False)
        if (place := _first_wrong(serials, priorities, added)) >= 0:
            raise SettingError(
                f"Can't give index {serials[place]} the priority {priorities[place]}. A priority must be finite "
                f"and not negative, so take the absolute error; an index must come from a sampled batch."
            )
        highest = _update(*self._tree, serials, priorities, self.alpha, added, self._capacity)
        self.highest = max(self.highest, highest)

    def draw(self, count: int, rng: np.random.Generator, beta: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Slots, and their importance weights: 1 for the least likely slot of the whole buffer."""
        beta = self.beta if beta is None else within("beta", beta, 0, 1)
        return _draw(*self._tree, rng.random(count), beta)


@njit(cache=True)
def _first_wrong(serials: np.ndarray, priorities: np.ndarray, added: int) -> int:
    for i in range(len(serials)):
        if not (0 <= serials[i] < added and 0 <= priorities[i] <= _LARGEST):
            return i
    return -1


@njit(cache=True)
def _update(
    sums: np.ndarray,
    lows: np.ndarray,
    starts: np.ndarray,
    serials: np.ndarray,
    priorities: np.ndarray,
    alpha: float,
    added: int,
    capacity: int,
) -> float:
    highest = 0.0
    for i in range(len(serials)):
        if serials[i] >= added - capacity:
            value = max(priorities[i], _SMALLEST) ** alpha
            _set(sums, lows, starts, serials[i] % capacity, value)
            highest = max(highest, value)
    return highest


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
