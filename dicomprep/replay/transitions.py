"""All that a buffer holds, and how steps get into it. The buffer adds the locks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.errors import SettingError, whole, within
from dicomprep.replay.fields import Fields, Values, as_flag, as_reward, to_numpy
from dicomprep.replay.misuse import Breaks
from dicomprep.replay.priorities import LARGEST, Priorities
from dicomprep.replay.ring import NO_TAIL, NONE, Ring, Tail
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.sequences import Sequences
from dicomprep.replay.stores.base import Store

REWARD = "reward"  # with several agents, the field that holds their rewards


class Step(NamedTuple):
    """The arguments of one `add`."""

    obs: object
    action: object
    reward: object
    next_obs: object
    terminated: object
    truncated: object
    env: int
    extras: Mapping[str, object] | None
    priority: object


class _Checked(NamedTuple):
    env: int
    obs: object
    next_obs: object
    values: Values
    reward: float
    terminated: bool
    ended: bool
    priority: float | None


class Transitions:
    """A ring of steps with their observations, fields and priorities, and the episodes under way."""

    def __init__(
        self, ring: Ring, store: Store, priorities: Priorities | None, agents: int | None, n_step: int
    ) -> None:
        self.ring = ring
        self.store = store
        self.priorities = priorities
        self.agents = agents
        self.fields = Fields(ring.capacity)
        self.cleared = 0  #: transitions that were added before the last `clear`. An index is that plus a serial
        self._sequences: Sequences | None = None
        self._open: dict[int, Tail] = {}  # by environment
        self._resetting: dict[int, Tail] = {}  # the ends of episodes whose next vector step is only a reset
        self._links_matter = n_step > 1 or ring.history > 1
        self._newest: dict[int, Tail] = {}  # by environment, whether or not its episode has ended
        self._breaks = Breaks()

    @property
    def sequences(self) -> Sequences:
        if self._sequences is None:
            self._breaks.check()
            self._sequences = Sequences(self.ring, self.priorities)
            self._links_matter = True
        return self._sequences

    def add(self, step: Step) -> None:
        checked = self._check(step, None)
        self._prepare(checked, 1)
        self._write(checked)

    def add_each(self, steps: Sequence[Step], drop_resets: bool) -> None:
        """Add a step for each environment, or none if one is wrong. `drop_resets` leaves out those after an end."""
        checked: list[_Checked] = []
        for step in steps:
            if not (drop_resets and self._is_reset(step)):
                checked.append(self._check(step, checked[0] if checked else None))
        if checked:
            self._prepare(checked[0], len(checked))
        tails = [(step, self._write(step)) for step in checked]
        self._resetting = {step.env: tail for step, tail in tails if step.ended and drop_resets}

    def _is_reset(self, step: Step) -> bool:
        """Whether a step begins on the last frame of an ended episode. After a reset by hand, it doesn't."""
        if (tail := self._resetting.get(step.env)) is None:
            return False
        serial, frame = tail
        is_gone = serial == NONE or serial < self.ring.added - self.ring.capacity
        return is_gone or self.store.equals(frame, self.store.accept(step.obs, "obs"))

    def _check(self, step: Step, like: _Checked | None) -> _Checked:
        obs = self.store.accept(step.obs, "obs", like.obs if like else None)
        next_obs = self.store.accept(step.next_obs, "next_obs", obs)
        reward = 0.0 if self.agents else as_reward(step.reward)
        extras = self._with_rewards(step) if self.agents else step.extras
        values = self.fields.accept(step.action, extras, like.values if like else None)
        terminated = as_flag("terminated", step.terminated)
        truncated = as_flag("truncated", step.truncated)
        env = step.env if type(step.env) is int else whole("env", step.env, 0)
        priority = None if step.priority is None else self._check_priority(step.priority)
        return _Checked(env, obs, next_obs, values, reward, terminated, terminated or truncated, priority)

    def _with_rewards(self, step: Step) -> dict[str, object]:
        rewards = to_numpy(step.reward)
        if rewards.shape != (self.agents,) or to_numpy(step.action).shape[:1] != (self.agents,):
            raise SettingError(f"action and reward must each have one value for each of the {self.agents} agents.")
        if step.extras and REWARD in step.extras:
            raise SettingError(f"With several agents, no extra can be named {REWARD!r}.")
        return {**(step.extras or {}), REWARD: np.array([as_reward(reward) for reward in rewards])}

    def _check_priority(self, priority: object) -> float:
        if self.priorities is None:
            raise SettingError("A priority needs ReplayBuffer(..., prioritized=True).")
        array = to_numpy(priority)
        return within("priority", array.item() if array.size == 1 else priority, 0, LARGEST)

    def _prepare(self, example: _Checked, steps: int) -> None:
        """All that can fail or warn, before anything is changed."""
        self.check_links()
        arrays = self.fields.arrays or self.fields.make_room(example.values)
        frames = self.ring.frames_held + 2 * steps
        self.ring.make_room(frames)
        self.store.make_room(frames, example.obs)
        self.fields.arrays = arrays

    def _write(self, step: _Checked) -> Tail:
        ring = self.ring
        serial = ring.added
        slot = serial % ring.capacity
        tail = self._open.get(step.env, NO_TAIL)
        continues = tail != NO_TAIL and self.store.equals(tail[1], step.obs)
        orphan = int(ring.steps["successor"][slot]) if self._sequences and serial >= ring.capacity else NONE
        obs_frame, next_frame = ring.append(tail, continues, step.reward, step.terminated, step.ended)
        if not continues:
            self.store.write(obs_frame, step.obs)
        self.store.write(next_frame, step.next_obs)
        self.fields.write(slot, step.values)
        if self.priorities:
            self.priorities.admit(slot, step.priority)
        if self._sequences:
            linked = continues and tail[0] > serial - ring.capacity
            self._sequences.note_step(slot, tail[0] % ring.capacity if linked else NONE, orphan)
        broke = tail != NO_TAIL and not continues
        if broke or self._breaks.recent:
            self._breaks.note_step(step.env, broke)
        if broke and self._links_matter:
            self._breaks.note_break(tail, lambda earlier: self._shows(earlier, step.obs))
        self._newest[step.env] = serial, next_frame
        self._open[step.env] = NO_TAIL if step.ended else (serial, next_frame)
        return serial, next_frame

    def check_links(self) -> None:
        """Raise if episodes are cut into pieces, where that changes what is sampled."""
        if self._links_matter and self._breaks.recent:
            self._breaks.check()

    def _shows(self, tail: Tail, obs: object) -> bool:
        """Whether a step is still held, and led to a checked observation."""
        serial, frame = tail
        return serial >= max(self.ring.added - self.ring.capacity, 0) and self.store.equals(frame, obs)

    def goes_on(self, env: int, obs: object) -> bool:
        """Whether a checked observation is the last `next_obs` of an environment's episode under way."""
        serial, frame = self._open.get(env, NO_TAIL)
        return serial != NONE and self.store.equals(frame, obs)

    def has_ended_on(self, env: int, obs: object) -> bool:
        """Whether a checked observation is the last frame of an episode, and no step has followed."""
        return self._open.get(env) == NO_TAIL and self._shows(self._newest.get(env, NO_TAIL), obs)

    def earlier_frames(self, env: int) -> NDArray[np.int64]:
        """The history of an environment's episode under way, the oldest frame first; none between episodes."""
        serial, frame = self._open.get(env, NO_TAIL)
        return np.empty(0, np.int64) if serial == NONE else self.ring.history_of(frame)

    def observe(self, obs: object, env: int) -> Tensor:
        checked = self.store.accept(obs, "obs")
        history = self.ring.history
        earlier = self.earlier_frames(env)[:-1] if history > 1 and self.goes_on(env, checked) else np.empty(0, np.int64)
        return self.store.observe(earlier, checked, history - earlier.size)

    def slots_of(self, index: object) -> NDArray[np.int64]:
        """The slot of each index, or NONE where that step is not held."""
        serials = to_numpy(index)
        if serials.dtype.kind not in "iu":
            raise SettingError(f"index must be whole numbers from a sampled batch, not {serials.dtype}.")
        return self.ring.slots_of(serials.astype(np.int64) - self.cleared)

    def update_priorities(self, index: object, priorities: object) -> None:
        assert self.priorities is not None
        self.priorities.update(to_numpy(index).ravel(), to_numpy(priorities).ravel(), self.ring.added, self.cleared)
        if self._sequences:
            slots = self.slots_of(index)
            self._sequences.refresh(slots[slots != NONE])

    def update_extras(self, index: object, extras: Mapping[str, object]) -> None:
        if self.ring.added or not self.cleared:  # after `clear`, not even the names are known
            self.fields.overwrite(self.slots_of(index), extras)

    def emptied(self, n_step: int) -> "Transitions":
        """An empty successor, which takes over the store's memory and goes on counting."""
        ring = Ring(self.ring.capacity, self.ring.history)
        priorities = self.priorities and Priorities(ring.capacity, self.priorities.alpha, self.priorities.beta)
        empty = Transitions(ring, self.store, priorities, self.agents, n_step)
        empty.cleared = self.cleared + self.ring.added
        empty.expect_resets(self._resetting)
        return empty

    def expect_resets(self, envs: Iterable[int]) -> None:
        """Take the next vector step of these environments for a reset, whatever it shows."""
        self._resetting = dict.fromkeys(envs, NO_TAIL)

    def save(self, writer: Writer) -> None:
        ring = self.ring
        writer.state["open"] = [[env, *tail] for env, tail in self._open.items()]
        writer.state["resetting"] = [[env, *tail] for env, tail in self._resetting.items()]
        writer.state["cleared"] = self.cleared
        self.store.save(writer, ring.frames["users"][: ring.frames_used] > 0)
        ring.save(writer)
        self.fields.save(writer, len(ring))
        if self.priorities:
            self.priorities.save(writer, len(ring))
        if self._sequences:
            self._sequences.save(writer)

    def restore(self, reader: Reader) -> None:
        ring = self.ring
        self._open = {env: (serial, frame) for env, serial, frame in reader.state["open"]}
        self._resetting = {env: (serial, frame) for env, serial, frame in reader.state["resetting"]}
        self.cleared = whole("cleared", reader.state.get("cleared", 0), 0)
        ring.restore(reader, [*self._open.values(), *self._resetting.values()])
        self.store.restore(reader, ring.frames_used)
        self.fields.restore(reader, len(ring))
        if self.priorities:
            self.priorities.restore(reader, len(ring))
        if reader.state.get("sequences"):
            self.sequences.restore(reader)
