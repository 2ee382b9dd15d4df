"""Proportional prioritised sampling (Schaul et al. 2016), with the float64 sum tree that draws the slots."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.checks import within
from dicomprep.errors import SettingError
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import prefetch
from dicomprep.replay.saving import Reader, Writer

_SMALLEST = 1e-6  # a priority of 0 would never be drawn again, and would zero all weights
LARGEST = 1e60
_NONE_GIVEN = np.empty(0)
_BITS = 3
_CHILDREN = 1 << _BITS  # children of a node: one cache line, and inner nodes cost a seventh of the leaves


class Priorities:
    """A priority for each slot. The tree holds them to the power of `alpha`."""

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self.alpha = within("alpha", alpha, 0, 4)
        self.beta = within("beta", beta, 0, 1)
        self.tree = SumTree(capacity)
        self._highest = 1.0  # of all leaves so far

    def admit(self, slots: NDArray[np.int64], priorities: NDArray[np.float64] | None) -> None:
        """Give new transitions their priorities; by default the highest so far, so that they are seen soon.

        Negative slots are passed over.
        """
        given = _NONE_GIVEN if priorities is None else priorities
        self._highest = _admit(*self.tree.arrays, slots, given, self.alpha, self._highest)

    def update(self, serials: NDArray, priorities: NDArray, added: int, cleared: int) -> None:
        """Set the priorities of those transitions that are still held.

        `added` counts the transitions in the ring so far, and `cleared` those that came before them.
        """
        if serials.dtype.kind not in "iu" or priorities.dtype.kind not in "iuf" or serials.shape != priorities.shape:
            raise SettingError(
                f"update_priorities needs a batch's index and a number for each, not {serials.size} of "
                f"{serials.dtype} and {priorities.size} of {priorities.dtype}."
            )
        serials = serials.astype(np.int64, copy=False)
        priorities = priorities.astype(np.float64, copy=False)
        ring = added, cleared, self.tree.leaves.size
        wrong, highest = _update(*self.tree.arrays, serials, priorities, self.alpha, *ring)
        if wrong >= 0:
            raise SettingError(
                f"Can't give index {serials[wrong]} the priority {priorities[wrong]}. A priority must be finite "
                f"and not negative, so take the absolute error; an index must come from a sampled batch."
            )
        if highest > self._highest:
            self._highest = highest

    def keep(self, slots: NDArray[np.int64]) -> None:
        """Move the priorities of some slots to the first ones, and drop the others."""
        leaves = self.tree.leaves
        self.tree = SumTree(len(leaves))
        self.tree.set_all(np.arange(len(slots)), leaves[slots])

    def save(self, writer: Writer, length: int) -> None:
        writer.settings.update(prioritized=True, alpha=self.alpha, beta=self.beta)
        writer.state["highest"] = self._highest
        writer.put("priorities", self.tree.leaves[:length])

    def restore(self, reader: Reader, length: int) -> None:
        leaves = reader.get("priorities").astype(np.float64)
        if leaves.shape != (length,) or not (leaves > 0).all():
            raise ValueError("its priorities are out of range")
        self.tree.set_all(np.arange(length), leaves)
        self._highest = float(reader.state["highest"])


@kernel()
def _admit(
    sums: NDArray,
    lows: NDArray,
    starts: NDArray,
    slots: NDArray[np.int64],
    priorities: NDArray[np.float64],
    alpha: float,
    highest: float,
) -> float:
    """Set the leaves of new transitions in the sum tree, and return the highest leaf so far."""
    kept = np.flatnonzero(slots >= 0)
    leaves = np.full(len(kept), highest)
    for i in range(len(kept) if len(priorities) else 0):
        leaves[i] = max(priorities[kept[i]], _SMALLEST) ** alpha
        highest = max(highest, leaves[i])
    _set_leaves(sums, lows, starts, slots[kept], leaves)
    return highest


@kernel()
def _update(
    sums: NDArray,
    lows: NDArray,
    starts: NDArray,
    serials: NDArray[np.int64],
    priorities: NDArray[np.float64],
    alpha: float,
    added: int,
    cleared: int,
    capacity: int,
) -> tuple[int, float]:
    """Set the leaves of the transitions that are still held.

    Returns the position of the first invalid pair of index and priority, or -1; and the highest new leaf. An invalid
    pair is found before anything is changed.
    """
    slots = np.empty(len(serials), np.int64)
    leaves = np.empty(len(serials))
    held = 0
    highest = 0.0
    for i in range(len(serials)):
        if not (0 <= serials[i] < cleared + added and 0 <= priorities[i] <= LARGEST):
            return i, highest
        if serials[i] - cleared >= max(added - capacity, 0):
            slots[held] = (serials[i] - cleared) % capacity
            leaves[held] = max(priorities[i], _SMALLEST) ** alpha
            highest = max(highest, leaves[held])
            held += 1
    _set_leaves(sums, lows, starts, slots[:held], leaves[:held])
    return -1, highest


class SumTree:
    """A sum tree for drawing slots in proportion to their priorities.

    The levels lie in one array, the leaves first. Nodes are summed afresh, so no rounding error builds up.
    """

    def __init__(self, capacity: int) -> None:
        widths = [-(-capacity // _CHILDREN) * _CHILDREN]
        while widths[-1] > _CHILDREN:
            widths.append(-(-widths[-1] // _CHILDREN**2) * _CHILDREN)
        starts = np.cumsum([0, *widths])  # of each level; the last is the root
        sums = _in_cache_lines(starts[-1] + 1, 0)
        lows = _in_cache_lines(len(sums) - widths[0], np.inf)  # the least positive leaf under each inner node
        self.arrays = sums, lows, starts
        self.leaves = sums[:capacity]

    def set_all(self, slots: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        _set_leaves(*self.arrays, slots, values)

    def draw(self, count: int, rng: np.random.Generator, beta: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw slots, and return them with their importance weights. The least likely slot of all has the weight 1."""
        slots = np.zeros(count, np.int64)
        weights = np.empty(count, np.float32)
        _draw(*self.arrays, rng.random(count), beta, slots, weights)
        return slots, weights


def _in_cache_lines(count: int, value: float) -> NDArray[np.float64]:
    """Allocate an array aligned to a CPU cache line, so that a node's children share one line."""
    room = np.full(count + _CHILDREN, value) if value else np.zeros(count + _CHILDREN)  # untouched zeros cost nothing
    skipped = -room.ctypes.data % (_CHILDREN * room.itemsize) // room.itemsize
    return room[skipped : skipped + count]


@njit(inline="always")
def _sum_children(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, level: int, node: int) -> None:
    """Recompute a node of `level + 1` from its children."""
    leaves = starts[1]
    first = np.uint64(starts[level] + node * _CHILDREN)
    total = 0.0
    low = np.inf
    for child in range(first, first + np.uint64(_CHILDREN)):
        total += sums[child]
        low = min(low, lows[child - np.uint64(leaves)] if level else sums[child] if sums[child] > 0 else np.inf)
    sums[starts[level + 1] + node] = total
    lows[starts[level + 1] + node - leaves] = low


@kernel()
def _set_leaves(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    """Set some leaves, and update their ancestors.

    It goes up one level at a time, so that cache misses overlap, and few nodes near the root are summed twice.
    """
    for i in range(len(slots)):
        sums[slots[i]] = values[i]
    for level in range(len(starts) - 1):
        nodes = (starts[level + 1] - starts[level]) // _CHILDREN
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
    """Descend the tree for all draws, one level at a time and without branches, so that their cache misses overlap."""
    left = chances * sums[-1]
    rests = np.empty(_CHILDREN)
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first = starts[level] + nodes[i] * _CHILDREN
            rest = left[i]
            passed = 0
            for child in range(_CHILDREN):
                rests[child] = rest
                rest -= sums[first + child]
                passed += rest >= 0
            while passed == _CHILDREN or (passed and sums[first + passed] == 0):
                passed -= 1  # rounding overshot, so the last with mass wins
            nodes[i] = nodes[i] * _CHILDREN + passed
            left[i] = rests[passed]
            prefetch(sums.ctypes.data + (starts[max(level - 1, 0)] + nodes[i] * _CHILDREN) * sums.itemsize)
    for i in range(len(nodes)):
        weights[i] = (lows[-1] / sums[nodes[i]]) ** beta
