"""The ring buffer of transitions, and the frames that they share.

A transition names its two frames and its successor. A frame names the frame before it in its episode, or
itself if it is the first, so history repeats that one. Following links, and never slot numbers, is what keeps
episodes and environments apart. A successor is always newer, so it is never overwritten first.

A frame counts the transitions whose `obs` or `next_obs` history shows it, and is free when none does. So the
oldest transitions keep their true history. An episode under way counts as one more user of its last frames, so
it can go on even after other environments have pushed all its steps out.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import prefetch
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.steps import Lanes

NONE = -1
STEP = np.dtype([("obs", "i4"), ("next", "i4"), ("successor", "i4"), ("reward", "f4"), ("terminated", "?")])
FRAME = np.dtype([("before", "i4"), ("users", "i4")])  # a free frame's `before` is the next free frame
_ADDED, _USED, _FREE, _HELD = range(4)  # transitions ever added; frames ever used; first free; frames held now
#: An environment's *tail* is the serial of its last step, that step's next frame, and the state of its episode.
_SERIAL, _LAST_FRAME, _STATE = range(3)
#: After an episode that has ended, the next step of a vector environment may be only a reset.
_ENDED, _UNDER_WAY, _RESETTING = range(3)
_NO_TAIL = NONE, NONE, _ENDED


class StepSlots(NamedTuple):
    """The ring slots and frames given to one new step of each environment. All are NONE for a step that only reset."""

    slots: NDArray[np.int64]
    obs_frames: NDArray[np.int64]  #: NONE where the episode goes on, so that its frame is there already
    next_frames: NDArray[np.int64]
    predecessors: NDArray[np.int64]  #: the slot of the episode's step before, if that is still held
    orphans: NDArray[np.int64]  #: the slot of a step whose predecessor was overwritten by this one
    cut_off: NDArray[np.int64]  #: where an episode was under way and doesn't go on, the serial of its last step
    any_begins: bool  #: whether any of the steps begins an episode
    any_cut_off: bool


class Ring:
    """The last `capacity` transitions. A *slot* is a place in the ring, and a *serial* counts all ever added."""

    def __init__(self, capacity: int, history: int) -> None:
        self.capacity = capacity
        self.history = history
        self.steps = np.zeros(capacity, STEP)
        self.frames = np.zeros(2 * capacity + history + 2, FRAME)  # untouched pages cost nothing
        self.counters = np.array([0, 0, NONE, 0])
        self.added = 0  #: also the serial number of the next transition, whose slot is that modulo `capacity`
        #: Frames that are being read, and must not be used again until `release`. They are counted if a step comes.
        self.being_read: NDArray[np.int64] | None = None
        self._held: NDArray[np.int64] | None = None
        self._tails = np.empty((0, 3), np.int64)  # by lane
        self._lanes = Lanes()

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def frames_used(self) -> int:
        """An upper bound on frame numbers. Freed frames are reused first, so it is the most ever held at once."""
        return self.counters.item(_USED)

    @property
    def frames_held(self) -> int:
        return self.counters.item(_HELD)

    def make_room(self, frames: int) -> None:
        """Make room for more frames. Many environments with long histories can hold more than twice the capacity."""
        if frames > len(self.frames):
            self.frames = np.concatenate([self.frames, np.zeros(frames + len(self.frames) // 8, FRAME)])

    # Environments

    def lanes(self, envs: range) -> NDArray[np.int64]:
        """The lanes of some environments."""
        lanes = self._lanes[envs]
        if len(self._lanes.by_env) > len(self._tails):
            self._tails = np.vstack([self._tails, np.tile(_NO_TAIL, (len(self._lanes.by_env), 1))])
        return lanes

    def last_frames(self, lanes: NDArray[np.int64]) -> NDArray[np.int64]:
        """The frame that each environment's last step led to, or NONE. That of an ended episode may be used again."""
        return self._tails[:, _LAST_FRAME][lanes]

    def holds_last_steps(self, lanes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each environment's last step is still in the ring."""
        return self.slots_of(self._tails[lanes, _SERIAL]) != NONE

    def are_under_way(self, lanes: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self._tails[lanes, _STATE] == _UNDER_WAY

    def are_resetting(self, lanes: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self._tails[lanes, _STATE] == _RESETTING

    def histories(self, newest: NDArray[np.int64]) -> NDArray[np.int64]:
        """The frame history that is shown with each of some frames, the oldest first. That of NONE is all NONE."""
        histories = np.full((len(newest), self.history), NONE)
        _trace_each_back(self.frames, newest, histories)
        return histories

    # Steps

    def append(
        self,
        lanes: NDArray[np.int64],
        begins_on_last: NDArray[np.bool_],
        reward: NDArray[np.float64],
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        drop_resets: bool,
    ) -> StepSlots:
        """Add a step for each of some environments.

        Args:
            lanes: Those of the environments.
            begins_on_last: Whether each step's `obs` is what `last_frames` holds.
            reward: Each step's.
            terminated: Likewise.
            truncated: Likewise.
            drop_resets: Leave out the step after an episode's end. One that begins elsewhere, or that ends an episode
                itself, follows a reset by hand, and is kept.
        """
        if self.being_read is not None:
            _hold(self.frames, self.counters, self.being_read, 1)
            self._held = self.being_read
            self.being_read = None
        table = np.empty((6, lanes.size), np.int64)
        ring = self.steps, self.frames, self.counters, self._tails, self.history
        steps = begins_on_last, reward, terminated, truncated
        self.added, any_begins, any_cut_off = _append_each(*ring, lanes, *steps, drop_resets, table)
        return StepSlots(table[0], table[1], table[2], table[3], table[4], table[5], any_begins, any_cut_off)

    def release(self) -> None:
        """Allow the frames that were being read to be reused."""
        self.being_read = None
        if self._held is not None:
            _hold(self.frames, self.counters, self._held, -1)
            self._held = None

    def keep(self, is_kept: NDArray[np.bool_]) -> None:
        """Drop all but some of the steps in `in_order`, and end the episodes under way. Serials begin again at 0."""
        slots = self.in_order()
        kept = slots[is_kept]
        under_way = self._tails[:, _STATE] == _UNDER_WAY
        ends = np.concatenate([self.steps["next"][slots[~is_kept]], self._tails[under_way, _LAST_FRAME]])
        _count_out(self.frames, self.counters, ends, self.history)
        self._tails[under_way, _STATE] = _ENDED
        self._tails[:, (_SERIAL, _LAST_FRAME)] = NONE  # under next-step autoreset, any step may now be a pending reset
        new_slots = np.full(self.capacity + 1, NONE)  # the last stands for NONE
        new_slots[kept] = np.arange(len(kept))
        steps = self.steps[kept]
        steps["successor"] = new_slots[steps["successor"]]
        self.steps[: len(kept)] = steps
        self.added = self.counters[_ADDED] = len(kept)

    def clear(self) -> None:
        """Drop all steps, and end the episodes under way."""
        self.keep(np.zeros(len(self), bool))
        self.counters[:] = 0, 0, NONE, 0

    def in_order(self) -> NDArray[np.int64]:
        """The slots that hold steps, the oldest first."""
        return np.arange(self.added - len(self), self.added) % self.capacity

    def slots_of(self, serials: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slot of each transition, or NONE if it is not held."""
        held = (serials >= self.added - len(self)) & (serials < self.added)
        return np.where(held, serials % self.capacity, NONE)

    def follow(self, slots: NDArray[np.int64], n_step: int, gamma: float) -> tuple[NDArray, ...]:
        """Take up to `n_step` steps from each of B slots: fewer where the episode ends, or has got no further yet.

        Returns:
            The (2 B, history) frames of each `obs` and then of each `next_obs`, the oldest first. Then for each slot:
            the slot of the last step taken, its own serial, the reward, the discount, and whether it ends terminated.
        """
        count = slots.size
        frames = np.empty((2 * count, self.history), np.int64)  # NumPy makes arrays sooner than numba returns them
        places = np.empty((2, count), np.int64)
        returns = np.empty((2, count), np.float32)
        terminated = np.empty(count, np.bool_)
        _follow(self.steps, self.frames, self.added, slots, n_step, gamma, frames, places, returns, terminated)
        return frames, places[0], places[1], returns[0], returns[1], terminated

    def paths(self, slots: NDArray[np.int64], n_step: int) -> NDArray[np.int64]:
        """The (n_step, B) slots of the steps that `follow` takes from each slot, and then NONE."""
        paths = [slots]
        for _ in range(n_step - 1):
            paths.append(np.where(paths[-1] != NONE, self.steps["successor"][paths[-1]], NONE))
        return np.array(paths)

    # Saving

    def save(self, writer: Writer) -> None:
        writer.settings.update(capacity=self.capacity, history=self.history)
        writer.state["counters"] = self.counters.tolist()
        tails = [(env, *self._tails[lane].tolist()) for env, lane in self._lanes.by_env.items()]
        for name, wanted in (("open", _UNDER_WAY), ("resetting", _RESETTING)):
            writer.state[name] = [[env, serial, frame] for env, serial, frame, state in tails if state == wanted]
        writer.put("steps", self.steps[: len(self)])
        writer.put("links", self.frames[: self.frames_used])

    def restore(self, reader: Reader) -> None:
        """Take over saved state. The compiled loops check no bounds, so every link is checked here."""
        steps = reader.get("steps")
        frames = reader.get("links")
        added, used, free, _ = counters = reader.state["counters"]
        for name, state in (("resetting", _RESETTING), ("open", _UNDER_WAY)):
            for env, serial, frame in reader.state[name]:
                if serial != NONE or state == _RESETTING:
                    (lane,) = self.lanes(range(env, env + 1))
                    self._tails[lane] = serial, NONE if serial == NONE else frame, state
        tail_frames = self._tails[self._tails[:, _SERIAL] != NONE, _LAST_FRAME]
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
def _count_out(frames: NDArray, counters: NDArray, next_frames: NDArray, history: int) -> None:
    for frame in next_frames:
        _count_users(frames, counters, frame, history, -1)


@kernel()
def _append_each(
    steps: NDArray,
    frames: NDArray,
    counters: NDArray[np.int64],
    tails: NDArray[np.int64],
    history: int,
    lanes: NDArray[np.int64],
    begins_on_last: NDArray[np.bool_],
    rewards: NDArray[np.float64],
    terminated: NDArray[np.bool_],
    truncated: NDArray[np.bool_],
    drop_resets: bool,
    placed: NDArray[np.int64],
) -> tuple[int, bool, bool]:
    """`Ring.append`. Returns the transitions ever added, and the last two fields of `StepSlots`.

    New frames have one more user until the end, so that none is handed out twice.
    """
    placed[:] = NONE
    oldest = max(counters[_ADDED] - len(steps), 0)
    any_begins = False
    any_cut_off = False
    for i, lane in enumerate(lanes):
        tail = tails[lane]
        ended = terminated[i] or truncated[i]
        is_reset = tail[_STATE] == _RESETTING and not ended and (begins_on_last[i] or tail[_SERIAL] < oldest)
        if drop_resets and is_reset:
            tail[_STATE] = _ENDED
            continue
        goes_on = tail[_STATE] == _UNDER_WAY and begins_on_last[i]
        any_begins |= not goes_on
        if tail[_STATE] == _UNDER_WAY and not goes_on:
            placed[5, i] = tail[_SERIAL]
            any_cut_off = True
        _append(steps, frames, counters, history, tail, goes_on, rewards[i], terminated[i], ended, placed[:, i])
        tail[_STATE] = (_RESETTING if drop_resets else _ENDED) if ended else _UNDER_WAY
    for new_frames in placed[1:3]:
        for frame in new_frames:
            if frame != NONE:
                _count_user(frames, counters, frame, -1)
    return counters[_ADDED], any_begins, any_cut_off


@kernel()
def _append(
    steps: NDArray,
    frames: NDArray,
    counters: NDArray[np.int64],
    history: int,
    tail: NDArray[np.int64],
    goes_on: bool,
    reward: float,
    terminated: bool,
    ended: bool,
    placed: NDArray[np.int64],
) -> None:
    """Add one step, and make it the tail. `placed` gets its values of the arrays of `StepSlots`."""
    serial = counters[_ADDED]
    slot = serial % len(steps)
    step = steps[slot]
    obs = tail[_LAST_FRAME] if goes_on else _new_frame(frames, counters, NONE)
    following = _new_frame(frames, counters, obs)
    placed[0] = slot
    placed[1] = NONE if goes_on else obs
    placed[2] = following
    frames[obs]["users"] += not goes_on
    frames[following]["users"] += 1
    _count_users(frames, counters, following, history, 1 if ended else 2)
    if tail[_STATE] == _UNDER_WAY:
        _count_users(frames, counters, tail[_LAST_FRAME], history, -1)
    if goes_on and tail[_SERIAL] > serial - len(steps):
        placed[3] = tail[_SERIAL] % len(steps)
        steps[placed[3]]["successor"] = slot
    if serial >= len(steps):
        placed[4] = step["successor"]
        _count_users(frames, counters, step["next"], history, -1)
    step["obs"] = obs
    step["next"] = following
    step["successor"] = NONE
    step["reward"] = reward
    step["terminated"] = terminated
    tail[_SERIAL] = serial
    tail[_LAST_FRAME] = following
    counters[_ADDED] += 1


@njit(inline="always")
def _trace_back(frames: NDArray, newest: int, histories: NDArray[np.int64], line: int) -> None:
    histories[line, -1] = newest
    for place in range(histories.shape[1] - 2, -1, -1):
        histories[line, place] = frames[histories[line, place + 1]]["before"]


@kernel()
def _trace_each_back(frames: NDArray, newest: NDArray[np.int64], histories: NDArray[np.int64]) -> None:
    for line, frame in enumerate(newest):
        if frame != NONE:
            _trace_back(frames, frame, histories, line)


@kernel()
def _follow(
    steps: NDArray,
    frames: NDArray,
    added: int,
    slots: NDArray[np.int64],
    n_step: int,
    gamma: float,
    shown: NDArray[np.int64],
    places: NDArray[np.int64],
    returns: NDArray[np.float32],
    terminated: NDArray[np.bool_],
) -> None:
    last, serials = places
    rewards, discounts = returns
    count = len(slots)
    for slot in slots:  # so that the cache misses overlap
        prefetch(steps.ctypes.data + slot * steps.itemsize)
    for i in range(count):
        slot = slots[i]
        total = 0.0
        discount = 1.0
        serials[i] = slot + (added - 1 - slot) // len(steps) * len(steps)
        _trace_back(frames, steps[slot]["obs"], shown, i)
        for _ in range(n_step):
            last[i] = slot
            total += discount * steps[slot]["reward"]
            discount *= gamma
            slot = steps[slot]["successor"]
            if slot == NONE:
                break
        _trace_back(frames, steps[last[i]]["next"], shown, count + i)
        terminated[i] = steps[last[i]]["terminated"]
        rewards[i] = total
        discounts[i] = 0.0 if terminated[i] else discount
