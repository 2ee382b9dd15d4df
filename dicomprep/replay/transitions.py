"""A buffer's transitions without their observations: the ring, the actions and extras, and the priorities."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.checks import whole, within
from dicomprep.errors import DicomprepError, RowError, SettingError
from dicomprep.replay.fields import ACTION, Fields
from dicomprep.replay.priorities import LARGEST, Priorities
from dicomprep.replay.ring import NONE, Ring, StepSlots
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.sequences import Sequences
from dicomprep.replay.steps import Steps, as_array, as_flags, as_numbers, as_rewards, named, to_numpy

Slots = NDArray[np.int64]
_REWARD = "reward"  # with several agents, the field that holds their rewards


class Outcomes(NamedTuple):
    """The checked numbers of one step of each of some environments."""

    fields: dict[str, NDArray]
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    priority: NDArray[np.float64] | None


class Drawn(NamedTuple):
    """A copy of the sampled transitions, without their pixels. It needs no lock while the ring holds its frames."""

    frames: NDArray[np.int64]  #: (2 steps, history): those of each `obs`, and then those of each `next_obs`
    serials: NDArray[np.int64]  #: each step's index
    steps: list[NDArray]  #: action, reward, discount and terminated
    extras: dict[str, NDArray]
    last_extras: dict[str, NDArray]


class Transitions:
    """The last `capacity` transitions, whose observations are numbers of frames. The caller holds the buffer's lock."""

    def __init__(
        self, ring: Ring, priorities: Priorities | None, n_step: int, gamma: float, agents: int | None
    ) -> None:
        self.ring = ring
        self.priorities = priorities
        self.n_step = n_step
        self.gamma = gamma
        self.sequences: Sequences | None = None  #: made when they are first asked for
        self._agents = agents
        self._fields = Fields(ring.capacity)
        self._cleared = 0  # transitions that were added before the last `clear`. An index is that plus a serial

    # Adding

    def accept(self, steps: Steps) -> Outcomes:
        """Check the numbers of some steps."""
        count = len(steps.envs)
        reward = np.zeros(count) if self._agents else as_rewards(steps.reward)
        fields = self._fields.accept(steps.action, self._with_rewards(steps) if self._agents else steps.extras)
        terminated = as_flags("terminated", steps.terminated)
        truncated = np.zeros(count, bool) if steps.truncated is None else as_flags("truncated", steps.truncated)
        if steps.lacks_next is not None and (lacking := steps.lacks_next & ~terminated).any():
            raise SettingError(
                f"{named('next_obs', int(lacking.argmax()), count)} is None, but only a step that is terminated can do "
                "without it. After truncation, the value of the last observation still counts."
            )
        priority = None
        if steps.priority is not None:
            if self.priorities is None:
                raise SettingError("A priority needs ReplayBuffer(..., prioritized=True).")
            priority = as_numbers("priority", steps.priority, 0, LARGEST, f"a number from 0 to {LARGEST:g}")
        return Outcomes(fields, reward, terminated, truncated, priority)

    def _with_rewards(self, steps: Steps) -> dict[str, object]:
        rewards = as_array("reward", steps.reward)
        if rewards.shape[1:] != (self._agents,) or as_array(ACTION, steps.action).shape[1:2] != (self._agents,):
            raise SettingError(f"action and reward must each have one value for each of the {self._agents} agents.")
        if steps.extras and _REWARD in steps.extras:
            raise SettingError(f"With several agents, no extra can be named {_REWARD!r}.")
        return {**(steps.extras or {}), _REWARD: rewards.astype(np.float64)}

    def room_for(self, outcomes: Outcomes) -> dict[str, NDArray]:
        """The arrays that `append` will write some steps to. This raises if they don't fit, and changes nothing."""
        return self._fields.arrays or self._fields.make_room(outcomes.fields)

    def append(
        self,
        room: dict[str, NDArray],
        lanes: NDArray[np.int64],
        begins_on_last: NDArray[np.bool_],
        outcomes: Outcomes,
        drop_resets: bool,
    ) -> StepSlots:
        """Add checked steps, as `Ring.append` does."""
        fields, reward, terminated, truncated, priority = outcomes
        placed = self.ring.append(lanes, begins_on_last, reward, terminated, truncated, drop_resets)
        self._fields.arrays = room
        self._fields.write(placed.slots, fields)
        if self.priorities:
            self.priorities.admit(placed.slots, priority)
        if self.sequences:
            self.sequences.note_steps(placed)
        return placed

    # Drawing

    def draw(
        self, count: int, beta: float | None, length: int | None, burn_in: int, rng: np.random.Generator
    ) -> tuple[Slots, NDArray[np.float32] | None]:
        """Sample slots, and return them with their importance weights, unless those are all 1.

        The slots are (B,), or for sequences (B, steps) with NONE where there is no step.
        """
        ring = self.ring
        if not ring.added:
            raise DicomprepError("Can't sample from an empty buffer. Add a transition first.")
        priorities = self.priorities
        if priorities:
            beta = priorities.beta if beta is None else within("beta", beta, 0, 1)
        if length:
            sequences = self.track_sequences()
            starts, weights = sequences.starts(length).draw(count, rng, beta or 0.0)
            return sequences.chains(starts, length, burn_in), weights
        if priorities:
            return priorities.tree.draw(count, rng, beta or 0.0)
        return rng.integers(ring.added if ring.added < ring.capacity else ring.capacity, size=count), None

    def track_sequences(self) -> Sequences:
        if self.sequences is None:
            self.sequences = Sequences(self.ring, self.priorities)
        return self.sequences

    def copy(self, slots: Slots) -> Drawn:
        """The transitions that begin in some slots."""
        frames, last, serials, reward, discount, terminated = self.ring.follow(slots, self.n_step, self.gamma)
        if self._cleared:
            serials += self._cleared
        arrays = self._fields.arrays
        extras = {}
        last_extras = {}
        for name in arrays:
            if name != ACTION and not (name == _REWARD and self._agents):
                extras[name] = arrays[name][slots]
                last_extras[name] = arrays[name][last]
        if self._agents:  # all three are shaped alike, so that one formula gives the targets
            discounts = (self.gamma ** np.arange(self.n_step)).astype(np.float32)
            reward = (discounts[:, None, None] * self.rewards(slots)).sum(axis=0, dtype=np.float64).astype(np.float32)
            discount = discount[:, None].repeat(self._agents, axis=1)
            terminated = terminated[:, None].repeat(self._agents, axis=1)
        return Drawn(frames, serials, [arrays[ACTION][slots], reward, discount, terminated], extras, last_extras)

    def rewards(self, slots: Slots) -> NDArray[np.float32]:
        """The (n_step, B, ...) rewards of the steps that the transitions in some slots span, and then zeros."""
        paths = self.ring.paths(slots, self.n_step)
        rewards = (self._fields.arrays[_REWARD] if self._agents else self.ring.steps["reward"])[paths]
        rewards[paths == NONE] = 0
        return rewards

    def slots_of(self, index: object) -> Slots:
        """The slot of each index, or NONE where that step is not held."""
        serials = to_numpy(index)
        if serials.dtype.kind not in "iu":
            raise SettingError(f"index must be whole numbers from a sampled batch, not {serials.dtype}.")
        return self.ring.slots_of(serials.astype(np.int64) - self._cleared)

    def held_slots(self, index: object) -> Slots:
        """The slots of a flat list of steps, which must all be held."""
        slots = self.slots_of(index)
        if slots.ndim != 1 or not slots.size or (slots == NONE).any():
            end = self._cleared + self.ring.added
            raise RowError(f"index must be a flat list from {end - len(self.ring)} to {end - 1}, the steps now held.")
        return slots

    # Updating

    def set_priorities(self, index: object, priorities: object) -> None:
        assert self.priorities is not None
        self.priorities.update(to_numpy(index).ravel(), to_numpy(priorities).ravel(), self.ring.added, self._cleared)
        if self.sequences:
            slots = self.slots_of(index)
            self.sequences.refresh(slots[slots != NONE])

    def set_extras(self, index: object, extras: Mapping[str, Any]) -> None:
        if self.ring.added or not self._cleared:  # after `clear`, not even the names are known
            self._fields.overwrite(self.slots_of(index), extras)

    def clear(self) -> None:
        """Drop all transitions, and end all episodes. Indices go on counting."""
        self._cleared += self.ring.added
        self.ring.clear()
        self._fields = Fields(self.ring.capacity)
        self.sequences = None
        if old := self.priorities:
            self.priorities = Priorities(self.ring.capacity, old.alpha, old.beta)

    def drop(self, is_unwanted: NDArray[np.bool_]) -> None:
        """Drop the transitions that show certain frames, and end all episodes. The others get new indices."""
        ring = self.ring
        slots = ring.in_order()
        shown = np.hstack(np.split(ring.follow(slots, 1, 1.0)[0], 2))  # those of `obs`, and of `next_obs`
        is_kept = ~is_unwanted[shown].any(axis=1)
        self._cleared += ring.added
        ring.keep(is_kept)
        self.sequences = None
        if self.priorities:
            self.priorities.keep(slots[is_kept])
        for array in self._fields.arrays.values():
            array[: ring.added] = array[slots[is_kept]]

    # Saving

    def save(self, writer: Writer) -> None:
        writer.settings.update(n_step=self.n_step, gamma=self.gamma)
        if self._agents:
            writer.settings["agents"] = self._agents
        writer.state["cleared"] = self._cleared
        self.ring.save(writer)
        self._fields.save(writer, len(self.ring))
        if self.priorities:
            self.priorities.save(writer, len(self.ring))
        if self.sequences:
            self.sequences.save(writer)

    def restore(self, reader: Reader) -> None:
        self._cleared = whole("cleared", reader.state.get("cleared", 0), 0)
        self.ring.restore(reader)
        self._fields.restore(reader, len(self.ring))
        if self.priorities:
            self.priorities.restore(reader, len(self.ring))
        if reader.state.get("sequences"):
            self.track_sequences().restore(reader)
