"""The transitions in their ring, and the frames that they share.

A transition names its two frames and its successor. A frame names the frame before it in its episode, or
itself if it is the first, so history repeats that one. Following links, and never slot numbers, is what keeps
episodes and environments apart. A successor is always newer, so it is never overwritten first.

A frame counts the transitions whose `obs` or `next_obs` history shows it, and is free when none does. So the
oldest transitions keep their true history. An episode under way counts as one more user of its last frames, so
it can go on even after other environments have pushed all its steps out.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.replay.saving import Reader, Writer

NONE = -1
Tail = tuple[int, int]  # of an episode under way: the serial of its last step, and that step's next frame
NO_TAIL = (NONE, NONE)
STEP = np.dtype([("obs", "i4"), ("next", "i4"), ("successor", "i4"), ("reward", "f4"), ("terminated", "?")])
FRAME = np.dtype([("before", "i4"), ("users", "i4")])  # a free frame's `before` is the next free frame
_ADDED, _USED, _FREE, _HELD = range(4)  # transitions ever added; frames ever used; first free; frames held now


class Followed(NamedTuple):
    """Where up to n steps from each of B slots lead."""

    frames: NDArray[np.int64]  #: (2 B, history): those of each `obs`, then of each `next_obs`, the oldest first
    last: NDArray[np.int64]  #: the slot of the last step taken
    reward: NDArray[np.float32]
    discount: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    serial: NDArray[np.int64]


class Ring:
    """The last `capacity` transitions. A *slot* is a place in the ring, and a *serial* counts all ever added."""

    def __init__(self, capacity: int, history: int) -> None:
        self.capacity = capacity
        self.history = history
        self.steps = np.zeros(capacity, STEP)
        self.frames = np.zeros(2 * capacity + history + 2, FRAME)  # untouched pages cost nothing
        self.counters = np.array([0, 0, NONE, 0])
        self.added = 0  #: also the serial number of the next transition, whose slot is that modulo `capacity`
        self._to_hold: NDArray[np.int64] | None = None
        self._held: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def frames_used(self) -> int:
        """Frame numbers are below this. Freed frames are used first, so it is the most ever held at once."""
        return self.counters.item(_USED)

    @property
    def frames_held(self) -> int:
        return self.counters.item(_HELD)

    def make_room(self, frames: int) -> None:
        """Many environments with long histories can hold more frames than twice the capacity."""
        if frames > len(self.frames):
            self.frames = np.concatenate([self.frames, np.zeros(frames + len(self.frames) // 8, FRAME)])

    def append(self, tail: Tail, continues: bool, reward: float, terminated: bool, ended: bool) -> tuple[int, int]:
        """Add an environment's next transition, which `continues` its tail or not. Returns its two frames."""
        if self._to_hold is not None:
            _hold(self.frames, self.counters, self._to_hold, 1)
            self._held = self._to_hold
            self._to_hold = None
        frames = _append(
            self.steps, self.frames, self.counters, self.history, *tail, continues, reward, terminated, ended
        )
        self.added += 1
        return frames

    def hold(self, frames: NDArray[np.int64]) -> None:
        """Keep frames from being used again until `release`, so that they can be read while steps are added."""
        self._to_hold = frames  # they are counted only if a step does come

    def release(self) -> None:
        self._to_hold = None
        if self._held is not None:
            _hold(self.frames, self.counters, self._held, -1)
            self._held = None

    def keep(self, is_kept: NDArray[np.bool_], tails: Iterable[Tail]) -> None:
        """Drop all but some of the steps in `in_order`, and end the episodes under way. Serials begin again at 0."""
        slots = self.in_order()
        kept = slots[is_kept]
        ends = [*self.steps["next"][slots[~is_kept]].tolist(), *(frame for _, frame in tails if frame != NONE)]
        for frame in ends:
            _count_users(self.frames, self.counters, frame, self.history, -1)
        new_slots = np.full(self.capacity + 1, NONE)  # the last stands for NONE
        new_slots[kept] = np.arange(len(kept))
        steps = self.steps[kept]
        steps["successor"] = new_slots[steps["successor"]]
        self.steps[: len(kept)] = steps
        self.added = self.counters[_ADDED] = len(kept)

    def in_order(self) -> NDArray[np.int64]:
        """The slots that hold steps, the oldest first."""
        return np.arange(self.added - len(self), self.added) % self.capacity

    def slots_of(self, serials: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slot of each transition, or NONE if it is not held."""
        held = (serials >= self.added - len(self)) & (serials < self.added)
        return np.where(held, serials % self.capacity, NONE)

    def save(self, writer: Writer) -> None:
        writer.settings.update(capacity=self.capacity, history=self.history)
        writer.state["counters"] = self.counters.tolist()
        writer.put("steps", self.steps[: len(self)])
        writer.put("links", self.frames[: self.frames_used])

    def restore(self, reader: Reader, tails: Iterable[Tail]) -> None:
        """Take over saved state. The compiled loops check no bounds, so every link is checked here."""
        steps = reader.get("steps")
        frames = reader.get("links")
        added, used, free, _ = counters = reader.state["counters"]
        tail_frames = np.array([frame for serial, frame in tails if serial != NONE])
        bounds = [
            *((links, 0, used) for links in (steps["obs"], steps["next"], tail_frames)),
            (steps["successor"], NONE, len(steps)),
            (frames["before"], NONE, used),
            (np.array(free), NONE, used),
        ]
        in_range = all(((links >= low) & (links < end)).all() for links, low, end in bounds)
        if not in_range or (len(steps), len(frames)) != (min(added, self.capacity), used):
            raise ValueError("its links are out of range")
        self.make_room(used)
        self.steps[: len(steps)] = steps
        self.frames[:used] = frames
        self.counters[:] = counters
        self.added = added

    def history_of(self, frame: int) -> np.ndarray:
        """The frames that are shown with this one, the oldest first."""
        frames = np.empty(self.history, np.int64)
        _trace_back(self.frames, frame, frames)
        return frames

    def follow(self, slots: np.ndarray, n_step: int, gamma: float) -> Followed:
        """Up to `n_step` steps on from each slot: fewer where the episode ends, or has got no further yet."""
        count = len(slots)
        followed = Followed(  # NumPy makes arrays in a third of the time in which numba returns them
            np.empty((2 * count, self.history), np.int64),
            np.empty(count, np.int64),
            np.empty(count, np.float32),
            np.empty(count, np.float32),
            np.empty(count, np.bool_),
            np.empty(count, np.int64),
        )
        _follow(self.steps, self.frames, self.added, slots, n_step, gamma, *followed)
        return followed

    def discounted_sums(self, values: NDArray, slots: NDArray[np.int64], n_step: int, gamma: float) -> NDArray:
        """What `follow` does with rewards, for `values` that have a line for each slot."""
        totals = np.zeros((len(slots), *values.shape[1:]))
        for step in range(n_step):
            going = slots != NONE
            totals[going] += gamma**step * values[slots[going]]
            slots = np.where(going, self.steps["successor"][slots], NONE)
        return totals.astype(np.float32)


@kernel()
def _new_frame(frames: np.ndarray, counters: np.ndarray, before: int) -> int:
    frame = counters[_FREE]
    if frame == NONE:
        frame = counters[_USED]
        counters[_USED] += 1
    else:
        counters[_FREE] = frames[frame]["before"]
    frames[frame]["before"] = frame if before == NONE else before
    counters[_HELD] += 1
    return frame


@njit(inline="always")
def _count_user(frames: np.ndarray, counters: np.ndarray, frame: int, change: int) -> None:
    frames[frame]["users"] += change
    if frames[frame]["users"] == 0:
        frames[frame]["before"] = counters[_FREE]
        counters[_FREE] = frame
        counters[_HELD] -= 1


@kernel()
def _hold(frames: np.ndarray, counters: np.ndarray, held: np.ndarray, change: int) -> None:
    for frame in held.ravel():
        _count_user(frames, counters, frame, change)


@kernel()
def _count_users(frames: np.ndarray, counters: np.ndarray, frame: int, history: int, change: int) -> None:
    """Count a transition in or out of the frames that it shows: its next frame, and `history` before that."""
    for _ in range(history + 1):
        before = frames[frame]["before"]
        _count_user(frames, counters, frame, change)
        if before == frame:
            break
        frame = before


@kernel()
def _append(
    steps: np.ndarray,
    frames: np.ndarray,
    counters: np.ndarray,
    history: int,
    tail_serial: int,
    tail_frame: int,
    continues: bool,
    reward: float,
    terminated: bool,
    ended: bool,
) -> tuple[int, int]:
    slot = counters[_ADDED] % len(steps)
    obs = tail_frame if continues else _new_frame(frames, counters, NONE)
    if continues and tail_serial > counters[_ADDED] - len(steps):
        steps[tail_serial % len(steps)]["successor"] = slot
    following = _new_frame(frames, counters, obs)
    _count_users(frames, counters, following, history, 1 if ended else 2)
    if tail_frame != NONE:
        _count_users(frames, counters, tail_frame, history, -1)
    step = steps[slot]
    if counters[_ADDED] >= len(steps):
        _count_users(frames, counters, step["next"], history, -1)
    step["obs"] = obs
    step["next"] = following
    step["successor"] = NONE
    step["reward"] = reward
    step["terminated"] = terminated
    counters[_ADDED] += 1
    return obs, following


@kernel()
def _trace_back(frames: np.ndarray, newest: int, history: np.ndarray) -> None:
    history[-1] = newest
    for place in range(len(history) - 2, -1, -1):
        history[place] = frames[history[place + 1]]["before"]


@kernel()
def _follow(
    steps: NDArray,
    frames: NDArray,
    added: int,
    slots: NDArray[np.int64],
    n_step: int,
    gamma: float,
    shown: NDArray[np.int64],
    last: NDArray[np.int64],
    rewards: NDArray[np.float32],
    discounts: NDArray[np.float32],
    terminated: NDArray[np.bool_],
    serials: NDArray[np.int64],
) -> None:
    count = len(slots)
    for i in range(count):
        slot = slots[i]
        total = 0.0
        discount = 1.0
        serials[i] = slot + (added - 1 - slot) // len(steps) * len(steps)
        _trace_back(frames, steps[slot]["obs"], shown[i])
        for _ in range(n_step):
            last[i] = slot
            total += discount * steps[slot]["reward"]
            discount *= gamma
            slot = steps[slot]["successor"]
            if slot == NONE:
                break
        _trace_back(frames, steps[last[i]]["next"], shown[count + i])
        terminated[i] = steps[last[i]]["terminated"]
        rewards[i] = total
        discounts[i] = 0.0 if terminated[i] else discount
