"""Proportional prioritised sampling (Schaul et al. 2016)."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.errors import SettingError, within
from dicomprep.jit import kernel
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.sumtree import SumTree, set_leaves

_SMALLEST = 1e-6  # a priority of 0 would never be drawn again, and would zero all weights
LARGEST = 1e60


class Priorities:
    """A priority for each slot. The tree holds them to the power of `alpha`."""

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self.alpha = within("alpha", alpha, 0, 4)
        self.beta = within("beta", beta, 0, 1)
        self.tree = SumTree(capacity)
        self._highest = 1.0  # of all leaves so far

    def admit(self, slot: int, priority: float | None) -> None:
        """Give a new transition its priority; by default the highest so far, so that it is seen soon."""
        leaf = self._highest if priority is None else max(priority, _SMALLEST) ** self.alpha
        self._highest = max(self._highest, leaf)
        self.tree.set(slot, leaf)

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
        ring = added, cleared, len(self.tree.leaves)
        wrong, highest = _update(*self.tree.arrays, serials, priorities, self.alpha, *ring)
        if wrong >= 0:
            raise SettingError(
                f"Can't give index {serials[wrong]} the priority {priorities[wrong]}. A priority must be finite "
                f"and not negative, so take the absolute error; an index must come from a sampled batch."
            )
        self._highest = max(self._highest, highest)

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
    """Returns the place of the first wrong pair, before anything is changed, or else -1; and the highest new leaf."""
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
    set_leaves(sums, lows, starts, slots[:held], leaves[:held])
    return -1, highest
