"""Cutting episodes into sequences, so that each step lies in exactly one (Kapturowski et al. 2019).

A sequence of `length` begins at every step whose position in its episode is a multiple of that, and at the oldest
step that is left of an episode. Drawing these evenly trains on every step equally often, with the least padding.
"""

import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.replay.priorities import Priorities, SumTree
from dicomprep.replay.ring import NONE, Ring, StepSlots
from dicomprep.replay.saving import Reader, Writer

_MOST_LENGTHS = 4  # for which a tree is kept up to date


class Sequences:
    """The positions of a ring's steps in their episodes. A buffer makes this when it is first asked for sequences."""

    def __init__(self, ring: Ring, priorities: Priorities | None) -> None:
        self._ring = ring
        self._priorities = priorities
        self._positions = np.zeros(ring.capacity, np.int32)
        self._predecessors = np.full(ring.capacity, NONE, np.int32)
        self._trees: dict[int, SumTree] = {}  # by length: the priority of each step that begins a sequence, or 0
        _link_back(ring.steps, ring.added, self._positions, self._predecessors)

    def note_steps(self, placed: StepSlots) -> None:
        """Record the episode positions and predecessors of the steps that were just added to the ring."""
        _link_new(placed.slots, placed.predecessors, placed.orphans, self._positions, self._predecessors)
        changed = np.concatenate([placed.slots, placed.orphans])
        self.refresh(changed[changed != NONE])

    def refresh(self, slots: NDArray[np.int64]) -> None:
        """Follow a change in the priorities of some slots."""
        for length, tree in self._trees.items():
            tree.set_all(slots, self._leaves(slots, length))

    def _leaves(self, slots: NDArray[np.int64], length: int) -> NDArray[np.float64]:
        begins = (self._positions[slots] % length == 0) | (self._predecessors[slots] == NONE)
        return begins * (self._priorities.tree.leaves[slots] if self._priorities else 1.0)

    def starts(self, length: int) -> SumTree:
        """The tree to draw the first steps of sequences from."""
        if length not in self._trees:
            if len(self._trees) == _MOST_LENGTHS:
                del self._trees[next(iter(self._trees))]
            slots = np.arange(len(self._ring))
            self._trees[length] = tree = SumTree(self._ring.capacity)
            tree.set_all(slots, self._leaves(slots, length))
        return self._trees[length]

    def chains(self, starts: NDArray[np.int64], length: int, burn_in: int) -> NDArray[np.int64]:
        """The (B, burn_in + length) slots before and from each start, with NONE where there is no step."""
        chains = np.full((len(starts), burn_in + length), NONE)
        chains[:, burn_in] = starts
        for place in range(burn_in - 1, -1, -1):
            later = chains[:, place + 1]
            chains[:, place] = np.where(later != NONE, self._predecessors[later], NONE)
        for place in range(burn_in + 1, burn_in + length):
            earlier = chains[:, place - 1]
            goes_on = (earlier != NONE) & ((self._positions[earlier] + 1) % length != 0)
            chains[:, place] = np.where(goes_on, self._ring.steps["successor"][earlier], NONE)
        return chains

    def save(self, writer: Writer) -> None:
        writer.state["sequences"] = True
        writer.put("positions", self._positions[: len(self._ring)])

    def restore(self, reader: Reader) -> None:
        self._positions[: len(self._ring)] = reader.get("positions")


@kernel()
def _link_new(
    slots: NDArray[np.int64],
    before: NDArray[np.int64],
    orphans: NDArray[np.int64],
    positions: NDArray[np.int32],
    predecessors: NDArray[np.int32],
) -> None:
    for i, slot in enumerate(slots):
        if slot != NONE:
            predecessors[slot] = before[i]
            positions[slot] = 0 if before[i] == NONE else positions[before[i]] + 1
        if orphans[i] != NONE:
            predecessors[orphans[i]] = NONE


@kernel()
def _link_back(steps: NDArray, added: int, positions: NDArray[np.int32], predecessors: NDArray[np.int32]) -> None:
    for serial in range(max(added - len(steps), 0), added):
        slot = serial % len(steps)
        successor = steps[slot]["successor"]
        if successor != NONE:
            predecessors[successor] = slot
            positions[successor] = positions[slot] + 1
