"""The replay buffer: a ring of steps, a store of their observations, and their fields, behind two locks."""

import copy
import io
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.engine.devices import check_room
from dicomprep.engine.integers import as_int16, as_uint16
from dicomprep.engine.prefetch import RowPrefetcher
from dicomprep.engine.transfer import CPU
from dicomprep.errors import DicomprepError, RowError, SettingError, whole, within
from dicomprep.replay import saving, vector
from dicomprep.replay.batch import BatchParts, ReplayBatch
from dicomprep.replay.deferred import Backlog, GpuHistory, any_on_gpu, on_gpu
from dicomprep.replay.fields import ACTION, Fields, Step, Values, as_flag, as_reward, to_numpy
from dicomprep.replay.misuse import Breaks, HomeProcess, Overwrites, are_equal, copy_of
from dicomprep.replay.plane_pool import ALTERNATIVES
from dicomprep.replay.priorities import LARGEST, Priorities
from dicomprep.replay.ring import NO_TAIL, NONE, Ring, Tail
from dicomprep.replay.sequences import Sequences
from dicomprep.replay.stores import PlaneStore, ViewStore, choose_store
from dicomprep.replay.vector import Column, Info

Slots = NDArray[np.int64]
_FRAMES_AT_ONCE = 4096
_LARGEST_CAPACITY = 2**29  # frames are numbered in 32 bits
_BYTES_PER_STEP = 96  # without its pixels
_REWARD = "reward"  # with several agents, the field that holds their rewards


class _Checked(NamedTuple):
    env: int
    obs: object
    next_obs: object
    values: Values
    reward: float
    terminated: bool
    ended: bool
    priority: float | None


class ReplayBuffer:
    """Experience replay over planes, views or volume views. All methods are safe to call from any thread.

    Args:
        capacity: How many transitions it holds. The oldest are overwritten.
        transform: Makes model input of the observations, on its own device. Its `augment` applies to samples in
            training mode. Without one, observations come back as integers.
        n_step: How many steps a sampled transition spans, as far as its episode goes.
        gamma: The discount for each of those steps.
        seed: Fixes sampling and augmentation, together with the transform's own. Without either, they are random.
        history: How many frames an observation shows, as channels, the oldest first.
        prioritized: Draw steps in proportion to `priority ** alpha`.
        alpha: That exponent.
        beta: The exponent of the importance weights, which correct for it.
        cache: Observations are views of this `Cache` or `Resident`.
        size: At which views are shown: (H, W), or (D, H, W) for volume views. By default, the planes' size.
        shape: The shape of plane observations. If given, their room is checked now, and not at the first `add`.
        dtype: The dtype of those planes: "uint8" or "uint16".
        device: Keep the planes, or a copy of the cache, on this device. Batches arrive there, so the transform is
            moved too. A cache that needs over half of the free memory there is staged batch by batch instead.
        directory: Keep planes in a temporary file there.
        agents: Each step has this many observations, actions and rewards, and batches are (B, agents, ...).

    Examples:
        >>> buffer = dp.ReplayBuffer(1000, transform=dp.BatchTransform(), n_step=3, seed=0)
        >>> buffer.add(cache[0], action=2, reward=1.0, next_obs=cache[1], terminated=False)
        >>> buffer.sample(32).obs.shape
        torch.Size([32, 3, 224, 224])
    """

    def __init__(
        self,
        capacity: int,
        transform: BatchTransform | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
        *,
        history: int = 1,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        cache: Cache | PathLike | None = None,
        size: int | Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        dtype: str = "uint8",
        device: torch.device | str | None = None,
        directory: PathLike | None = None,
        agents: int | None = None,
    ) -> None:
        capacity = whole("capacity", capacity)
        history = whole("history", history)
        agents = None if agents is None else whole("agents", agents)
        transform = check_transform(transform)
        seeds = [] if seed is None else [whole("seed", seed, 0)]
        if transform and transform.seeded:
            seeds.append(transform.seed)
        self._n_step = whole("n_step", n_step)
        self._gamma = within("gamma", gamma, 0, 1)
        self._rng = np.random.default_rng(seeds or None)
        check_room(_BYTES_PER_STEP * capacity, CPU, f"A capacity of {capacity:,}", ALTERNATIVES)
        if capacity > _LARGEST_CAPACITY:
            raise SettingError(f"capacity can be at most {_LARGEST_CAPACITY:,}, not {capacity:,}.")
        priorities = Priorities(capacity, alpha, beta) if prioritized else None
        self._store = choose_store(capacity + history, transform, cache, size, shape, dtype, device, directory, agents)
        self._directory = None if directory is None else str(directory)
        self._home = HomeProcess()
        self._lock = threading.RLock()  # guards all state
        self._rendering = threading.RLock()  # is held throughout a batch, and taken first. Actors never need it
        self._cleared = 0  # transitions that were added before the last `clear`. An index is that plus a serial
        self._begin(Ring(capacity, history), priorities, ())

    def _begin(self, ring: Ring, priorities: Priorities | None, resetting: Iterable[int]) -> None:
        """Start without any transition. The next vector step of the `resetting` environments is only a reset."""
        self._ring = ring
        self._priorities = priorities
        self._fields = Fields(ring.capacity)
        self._sequences: Sequences | None = None
        self._backlog = Backlog()
        self._breaks = Breaks()
        self._overwrites = Overwrites()
        self._links_matter = self._n_step > 1 or ring.history > 1
        # By environment:
        self._open: dict[int, Tail] = {}  # its episode under way
        self._newest: dict[int, Tail] = {}  # its last step, whether or not the episode has ended
        self._resetting = dict.fromkeys(resetting, NO_TAIL)  # the end of an episode whose next vector step is a reset
        self._observed: dict[int, object] = {}  # its last observation, until a step is added
        self._histories: dict[int, GpuHistory] = {}  # its last frames, if its planes come on a GPU

    @property
    def capacity(self) -> int:
        """How many transitions the buffer can hold."""
        return self._ring.capacity

    @property
    def transform(self) -> BatchTransform | None:
        """The transform that makes its batches."""
        return self._store.transform

    def __len__(self) -> int:
        return min(self._ring.added + self._backlog.steps, self._ring.capacity)

    def __repr__(self) -> str:
        agents = f"x {self._store.agents} " if self._store.agents else ""
        return (
            f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions, "
            f"{self._ring.frames_held:,} {agents}{self._store}, history={self._ring.history}, "
            f"n_step={self._n_step}, gamma={self._gamma}, prioritized={bool(self._priorities)})"
        )

    # Adding. Steps keep their order: once one waits in the backlog for a GPU, those after it wait too.

    def add(
        self,
        obs: object,
        action: object,
        reward: float | ArrayLike,
        next_obs: object,
        terminated: bool,
        truncated: bool = False,
        *,
        env: int = 0,
        extras: Mapping[str, object] | None = None,
        priority: float | None = None,
    ) -> None:
        """Copy one step in.

        Args:
            obs: Planes or a view. One that is not the environment's last `next_obs` begins a new episode.
            action: A number or an array.
            reward: A number.
            next_obs: What the action led to.
            terminated: Whether the episode reached its end.
            truncated: Whether it was cut short, as by a time limit.
            env: A number of its own for each environment or actor.
            extras: More numbers or arrays by name, such as a recurrent state.
            priority: The step's priority; by default the highest so far.
        """
        self._home.check()
        env = whole("env", env, 0)
        step = Step(obs, action, reward, next_obs, terminated, truncated, env, extras, priority)
        with self._lock:
            self._note_step(env, obs, next_obs)
            waits = self._backlog.steps or any_on_gpu(step)
            if waits or self._histories:
                self._follow_on_gpu(env, obs, next_obs, (terminated, truncated), False)
            if waits:
                self._backlog.put(lambda *fields: self._add(Step(*fields)), step, steps=1)
            else:
                self._add(step)

    def add_vector(
        self,
        obs: Column,
        action: Column,
        reward: Column,
        next_obs: Column,
        terminated: Column,
        truncated: Column | None = None,
        info: Info | None = None,
        *,
        autoreset: object = "next_step",
        extras: Mapping[str, Column] | None = None,
        priority: Column | None = None,
    ) -> None:
        """Copy in one step of a Gymnasium vector environment, just as its `step` returned it.

        Args:
            obs: As for `add`. It and all up to `truncated` have one value for each environment.
            action: The actions that were taken.
            reward: Their rewards.
            next_obs: What the step returned.
            terminated: Where an episode reached its end.
            truncated: Where one was cut off.
            extras: As for `add`, with one value for each environment.
            priority: Likewise.
            info: The step's info, which "same_step" needs.
            autoreset: The environments' mode, by name or as `envs.metadata["autoreset_mode"]`. Under "next_step", the
                step after an episode's end is only a reset, and is dropped. Under "same_step", the true last
                observation is taken from `info`. Under "disabled", every step is taken as it is.
        """
        mode = vector.parse_mode(autoreset, info)
        columns = [obs, action, reward, next_obs, terminated, truncated, priority]
        envs = range(vector.check_columns(columns, extras))
        arguments = [columns, extras, vector.final_values(info), mode]
        self._home.check()
        with self._lock:
            for env in envs:
                self._note_step(env, obs[env], next_obs[env])
            for env in envs if self._histories or self._has_history_on_gpu(obs) else ():
                flags = terminated[env], truncated is not None and truncated[env]
                self._follow_on_gpu(env, obs[env], next_obs[env], flags, mode == "next_step")
            if self._backlog.steps or any_on_gpu([*columns, extras]):
                self._backlog.put(self._add_vector, arguments, steps=len(envs))
            else:
                self._add_vector(*arguments)

    def _note_step(self, env: int, obs: object, next_obs: object) -> None:
        self._overwrites.check(env, obs, next_obs)
        self._observed.pop(env, None)

    def _add(self, step: Step) -> None:
        checked = self._check(step, None)
        self._prepare(checked, 1)
        self._write_step(checked)

    def _add_vector(self, *arguments: Any) -> None:
        """Add a step for each environment, or none if one is wrong. The arguments are those of `vector.split`."""
        drop_resets = arguments[-1] == "next_step"
        checked: list[_Checked] = []
        for step in vector.split(*arguments):
            if not (drop_resets and self._is_reset(step)):
                checked.append(self._check(step, checked[0] if checked else None))
        if checked:
            self._prepare(checked[0], len(checked))
        tails = [(step, self._write_step(step)) for step in checked]
        self._resetting = {step.env: tail for step, tail in tails if step.ended and drop_resets}

    def _is_reset(self, step: Step) -> bool:
        """Whether a step begins on the last frame of an ended episode. After a reset by hand, it doesn't."""
        if (tail := self._resetting.get(step.env)) is None:
            return False
        serial, frame = tail
        is_gone = serial == NONE or serial < self._ring.added - self._ring.capacity
        return is_gone or self._store.equals(frame, self._store.accept(step.obs, "obs"))

    def _check(self, step: Step, like: _Checked | None) -> _Checked:
        obs = self._store.accept(step.obs, "obs", like.obs if like else None)
        next_obs = self._store.accept(step.next_obs, "next_obs", obs)
        reward = 0.0 if self._store.agents else as_reward(step.reward)
        extras = self._with_rewards(step) if self._store.agents else step.extras
        values = self._fields.accept(step.action, extras, like.values if like else None)
        terminated = as_flag("terminated", step.terminated)
        truncated = as_flag("truncated", step.truncated)
        priority = None if step.priority is None else self._check_priority(step.priority)
        return _Checked(step.env, obs, next_obs, values, reward, terminated, terminated or truncated, priority)

    def _with_rewards(self, step: Step) -> dict[str, object]:
        rewards = to_numpy(step.reward)
        if rewards.shape != (self._store.agents,) or to_numpy(step.action).shape[:1] != (self._store.agents,):
            raise SettingError(
                f"action and reward must each have one value for each of the {self._store.agents} agents."
            )
        if step.extras and _REWARD in step.extras:
            raise SettingError(f"With several agents, no extra can be named {_REWARD!r}.")
        return {**(step.extras or {}), _REWARD: np.array([as_reward(reward) for reward in rewards])}

    def _check_priority(self, priority: object) -> float:
        if self._priorities is None:
            raise SettingError("A priority needs ReplayBuffer(..., prioritized=True).")
        array = to_numpy(priority)
        return within("priority", array.item() if array.size == 1 else priority, 0, LARGEST)

    def _prepare(self, example: _Checked, steps: int) -> None:
        """All that can fail or warn, before anything is changed."""
        self._check_links()
        arrays = self._fields.arrays or self._fields.make_room(example.values)
        frames = self._ring.frames_held + 2 * steps
        self._ring.make_room(frames)
        self._store.make_room(frames, example.obs)
        self._fields.arrays = arrays

    def _write_step(self, step: _Checked) -> Tail:
        ring = self._ring
        serial = ring.added
        slot = serial % ring.capacity
        tail = self._open.get(step.env, NO_TAIL)
        continues = tail != NO_TAIL and self._store.equals(tail[1], step.obs)
        orphan = int(ring.steps["successor"][slot]) if self._sequences and serial >= ring.capacity else NONE
        obs_frame, next_frame = ring.append(tail, continues, step.reward, step.terminated, step.ended)
        if not continues:
            self._store.write(obs_frame, step.obs)
        self._store.write(next_frame, step.next_obs)
        self._fields.write(slot, step.values)
        if self._priorities:
            self._priorities.admit(slot, step.priority)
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

    def _check_links(self) -> None:
        """Raise if episodes are cut into pieces, where that changes what is sampled."""
        if self._links_matter and self._breaks.recent:
            self._breaks.check()

    def _shows(self, tail: Tail, obs: object) -> bool:
        """Whether a step is still held, and led to a checked observation."""
        serial, frame = tail
        return serial >= max(self._ring.added - self._ring.capacity, 0) and self._store.equals(frame, obs)

    # Observing

    def observe(self, obs: object, env: int = 0) -> Tensor:
        """Make the policy's input for one observation: a batch of one, as `sample` will later give it.

        That includes the environment's history, and leaves out augmentation. Call it before `add`. To act
        without adding, as in evaluation, use an `Observer`.

        Args:
            obs: Planes or a view.
            env: The environment's number.
        """
        with self._lock:
            store = self._store
            history = self._ring.history
            checked = store.accept(obs, "obs")
            earlier = np.empty(0, np.int64)
            if history > 1:
                self._check_observation(env, checked)
                if isinstance(store, PlaneStore) and on_gpu(obs):
                    return store.show(self._history_on_gpu(store, env, checked).ending_in(checked))
                self._backlog.run_all()
                if self._goes_on(env, checked):
                    earlier = self._ring.history_of(self._open[env][1])[:-1]
            return store.observe(earlier, checked, history - earlier.size)

    def observe_vector(self, obs: Column) -> Tensor:
        """Make the policy's input for a vector environment.

        Args:
            obs: One observation for each environment.
        """
        return as_uint16(torch.cat([as_int16(self.observe(one, env)) for env, one in enumerate(obs)]))

    def _check_observation(self, env: int, obs: object) -> None:
        """Raise if an environment has moved on without an `add`, so that its history is not known."""
        previous = self._observed.get(env)
        if previous is not None and not are_equal(previous, obs):
            self._backlog.run_all()
            has_ended = self._open.get(env) == NO_TAIL and self._shows(self._newest.get(env, NO_TAIL), previous)
            if not has_ended and not self._goes_on(env, obs):
                raise SettingError(
                    "observe was given two observations in a row without an add, and the buffer's history holds only "
                    "what was added. To act without adding, as in evaluation, use dp.Observer."
                )
        self._observed[env] = copy_of(obs)

    def _goes_on(self, env: int, obs: object) -> bool:
        """Whether a checked observation is the last `next_obs` of an environment's episode under way."""
        serial, frame = self._open.get(env, NO_TAIL)
        return serial != NONE and self._store.equals(frame, obs)

    def _has_history_on_gpu(self, obs: object) -> bool:
        return self._ring.history > 1 and on_gpu(obs) and isinstance(self._store, PlaneStore)

    def _follow_on_gpu(
        self, env: int, obs: object, next_obs: object, flags: Sequence[object], drop_resets: bool
    ) -> None:
        """Keep an environment's history on the GPU up to date with a step that is yet to be added."""
        store = self._store
        if isinstance(store, PlaneStore) and self._has_history_on_gpu(obs) and on_gpu(next_obs):
            planes: Any = store.accept(obs, "obs")
            following: Any = store.accept(next_obs, "next_obs", planes)
            self._history_on_gpu(store, env, planes).step(planes, following, flags, drop_resets)
        else:
            self._histories.pop(env, None)

    def _history_on_gpu(self, store: PlaneStore, env: int, obs: Tensor) -> GpuHistory:
        if env not in self._histories:
            self._backlog.run_all()
            serial, frame = self._open.get(env, NO_TAIL)
            if serial == NONE:
                self._histories[env] = GpuHistory(as_int16(obs).expand(self._ring.history, *obs.shape), False)
            else:
                self._histories[env] = GpuHistory(store.copy_frames(self._ring.history_of(frame), obs.device), True)
        return self._histories[env]

    # Sampling

    def sample(self, batch_size: int, *, beta: float | None = None, details: bool = False) -> ReplayBatch:
        """Draw transitions, with replacement.

        Args:
            batch_size: How many.
            beta: The weights' exponent, in place of the buffer's own, for annealing.
            details: Add to `extras` each step's "index", its "flips" (left to right, and top to bottom), and with a
                cache its "view" and "next_view" as numbers: the row, and then the box or the pose.
        """
        return self._sample(whole("batch_size", batch_size), beta, None, 0, details)

    def sample_sequences(
        self, batch_size: int, length: int, *, burn_in: int = 0, beta: float | None = None, details: bool = False
    ) -> ReplayBatch:
        """Draw runs of steps from one episode each, so that every step is drawn equally often.

        Episodes are cut into runs of `length`. A run's priority is that of its first step, which `index` names.

        Args:
            batch_size: How many runs.
            length: The steps in a run. `mask` is False past the end of a shorter one.
            burn_in: Put this many of the steps before each run in front of it, to warm up a recurrent state.
            beta: As for `sample`.
            details: As for `sample`.

        Examples:
            >>> buffer = dp.ReplayBuffer(1000, dp.BatchTransform(), cache=cache, size=64, gamma=0.5)
            >>> for step in range(10):
            ...     buffer.add(dp.View(step), 0, 1.0, dp.View(step + 1), terminated=False)
            >>> runs = buffer.sample_sequences(4, length=5, burn_in=2)
            >>> runs.obs.shape, runs.mask.shape
            (torch.Size([4, 7, 3, 64, 64]), torch.Size([4, 7]))
        """
        sizes = whole("length", length), whole("burn_in", burn_in, 0)
        return self._sample(whole("batch_size", batch_size), beta, *sizes, details)

    def _sample(self, count: int, beta: float | None, length: int | None, burn_in: int, details: bool) -> ReplayBatch:
        store = self._store
        with self._rendering:
            maker = store.maker
            with self._lock:
                self._backlog.next_round()
                if not self._ring.added:
                    self._backlog.run_all()
                self._check_links()
                slots, weights = self._draw(count, beta, length, burn_in, self._rng)
                # One warp serves a sample's history, its next_obs and its whole sequence, so they stay in register.
                warp = maker.draw(count, store.shape, None, self._rng) if maker.augment else None
                parts = self._copy_parts(slots, weights, warp, burn_in, details)
                if self._drop_erased(parts):
                    return self._sample(count, beta, length, burn_in, details)
            batch = self._render(maker, parts)
            if isinstance(store, ViewStore) and isinstance(store.source, RowPrefetcher):
                with self._lock:  # the next sample will mostly show the rows that this request would draw now
                    slots = self._draw(count, beta, length, burn_in, copy.deepcopy(self._rng))[0]
                    frames = self._ring.follow(slots[slots != NONE], self._n_step, self._gamma).frames
                    store.source.stage(store.rows_read(frames))
        return batch

    def take(self, index: ArrayLike, *, details: bool = False) -> ReplayBatch:
        """Fetch transitions by their index, without augmentation.

        Args:
            index: A flat list, in which the first transition ever added is 0.
            details: As for `sample`.
        """
        with self._rendering:
            with self._lock:
                self._backlog.run_all()
                slots = self._slots_of(index)
                if slots.ndim != 1 or not slots.size or (slots == NONE).any():
                    end = self._cleared + self._ring.added
                    raise RowError(
                        f"index must be a flat list from {end - len(self)} to {end - 1}, the steps now held."
                    )
                parts = self._copy_parts(slots, np.ones(len(slots), np.float32), None, 0, details)
                if self._drop_erased(parts):
                    raise RowError("One of those steps shows a row that was erased. The buffer has dropped all such.")
            return self._render(self._store.maker, parts)

    def _drop_erased(self, parts: BatchParts) -> bool:
        """If a batch would show an erased row, give it up, and drop all steps that show one. Returns whether it did."""
        store = self._store
        if type(store) is not ViewStore or not store.are_erased(store.stored(parts.frames.ravel())).any():
            return False
        self._ring.release()
        self.drop_steps(store.are_erased)
        return True

    def _draw(
        self, count: int, beta: float | None, length: int | None, burn_in: int, rng: np.random.Generator
    ) -> tuple[Slots, NDArray[np.float32]]:
        """Slots and their weights: (B,), or for sequences (B, steps) with NONE where there is no step."""
        if not self._ring.added:
            raise DicomprepError("Can't sample from an empty buffer. Add a transition first.")
        priorities = self._priorities
        if priorities:
            beta = priorities.beta if beta is None else within("beta", beta, 0, 1)
        if length:
            sequences = self._track_sequences()
            starts, weights = sequences.starts(length).draw(count, rng, beta or 0.0)
            return sequences.chains(starts, length, burn_in), weights
        if priorities:
            return priorities.tree.draw(count, rng, beta or 0.0)
        return rng.integers(len(self._ring), size=count), np.ones(count, np.float32)

    def _track_sequences(self) -> Sequences:
        if self._sequences is None:
            self._breaks.check()
            self._sequences = Sequences(self._ring, self._priorities)
            self._links_matter = True
        return self._sequences

    def _copy_parts(
        self, slots: Slots, weights: NDArray[np.float32], warp: Warp | None, burn_in: int, details: bool
    ) -> BatchParts:
        """Copy all that a batch needs but its pixels, and hold their frames in the ring until `_render`."""
        agents = self._store.agents
        mask = slots != NONE
        if slots.ndim == 2:
            slots = np.where(mask, slots, slots[:, burn_in, None]).ravel()
            warp = warp and warp.take(np.arange(len(mask)).repeat(mask.shape[1]))
        frames, last, reward, discount, terminated, index = self._ring.follow(slots, self._n_step, self._gamma)
        if self._cleared:
            index += self._cleared
        extras = {}
        last_extras = {}
        for name, array in self._fields.arrays.items():
            if name == _REWARD and agents:
                reward = self._ring.discounted_sums(array, slots, self._n_step, self._gamma)
            elif name != ACTION:
                extras[name] = array[slots]
                last_extras[name] = array[last]
        if details:
            extras |= self._details(frames, warp, index, extras)
        if agents:  # shaped like the rewards, so that one formula gives the targets
            discount = discount[:, None].repeat(agents, axis=1)
            terminated = terminated[:, None].repeat(agents, axis=1)
        steps = [self._fields.arrays[ACTION][slots], reward, discount, terminated]
        parts = BatchParts(frames, warp, index, steps, weights, mask, extras, last_extras)
        self._ring.hold(frames)
        return parts.as_sequences(burn_in, details) if mask.ndim == 2 else parts

    def _details(
        self, frames: Slots, warp: Warp | None, index: Slots, extras: Mapping[str, NDArray]
    ) -> dict[str, NDArray]:
        found: dict[str, NDArray] = {"index": index.copy()}
        found["flips"] = warp.flips if warp else np.zeros((len(index), 2), bool)
        if isinstance(self._store, ViewStore):
            found["view"], found["next_view"] = np.split(self._store.describe(frames[:, -1]), 2)
        if taken := found.keys() & extras.keys():
            raise SettingError(f"details=True adds the extra {taken.pop()!r}, but the buffer has one of that name.")
        return found

    def _render(self, maker: BatchMaker, parts: BatchParts) -> ReplayBatch:
        try:
            return parts.render(self._store, maker)
        finally:
            with self._lock:
                self._ring.release()

    # Updating

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike | Tensor) -> None:
        """Set the priorities of sampled steps or sequences. Those that have been overwritten are passed over.

        Args:
            index: A batch's `index`.
            priorities: One for each, such as absolute TD errors.
        """
        if self._priorities is None:
            raise SettingError("update_priorities needs ReplayBuffer(..., prioritized=True).")
        self._update(self._set_priorities, index, priorities)

    def update_extras(self, index: ArrayLike, extras: Mapping[str, Any]) -> None:
        """Write extras back, such as a recurrent state. Steps that have been overwritten, and -1, are passed over.

        Args:
            index: A batch's `index`, or the `extras["index"]` of all its steps.
            extras: New values by name, each beginning with the shape of `index`.
        """
        self._update(self._set_extras, index, extras)

    def _update(self, function: Callable[[Any, Any], None], index: object, values: object) -> None:
        self._home.check()
        with self._lock:
            if any_on_gpu((index, values)):
                self._backlog.put(function, [index, values])
                return
            if self._backlog.has_updates:  # which must not undo this one later
                self._backlog.run_all()
            function(index, values)

    def _set_priorities(self, index: object, priorities: object) -> None:
        assert self._priorities is not None
        self._priorities.update(to_numpy(index).ravel(), to_numpy(priorities).ravel(), self._ring.added, self._cleared)
        if self._sequences:
            slots = self._slots_of(index)
            self._sequences.refresh(slots[slots != NONE])

    def _set_extras(self, index: object, extras: Mapping[str, object]) -> None:
        if self._ring.added or not self._cleared:  # after `clear`, not even the names are known
            self._fields.overwrite(self._slots_of(index), extras)

    def _slots_of(self, index: object) -> NDArray[np.int64]:
        """The slot of each index, or NONE where that step is not held."""
        serials = to_numpy(index)
        if serials.dtype.kind not in "iu":
            raise SettingError(f"index must be whole numbers from a sampled batch, not {serials.dtype}.")
        return self._ring.slots_of(serials.astype(np.int64) - self._cleared)

    def clear(self) -> None:
        """Drop all transitions, and end all episodes. The memory for planes is kept, and `index` goes on counting."""
        with self._rendering, self._lock:
            self._backlog.run_all()
            old = self._priorities
            priorities = old and Priorities(self.capacity, old.alpha, old.beta)
            self._cleared += self._ring.added
            self._begin(Ring(self.capacity, self._ring.history), priorities, self._resetting)

    def drop_steps(self, is_unwanted: Callable[[NDArray], NDArray[np.bool_]]) -> None:
        """Drop the transitions that show certain frames. If there are any, all episodes end, and all get a new `index`.

        Args:
            is_unwanted: Is given some observations as they are stored, and says which must go.
        """
        with self._rendering, self._lock:
            self._backlog.run_all()
            ring = self._ring
            held = np.flatnonzero(ring.frames["users"][: ring.frames_used])
            unwanted = np.zeros(ring.frames_used, bool)
            for start in range(0, len(held), _FRAMES_AT_ONCE):
                frames = held[start : start + _FRAMES_AT_ONCE]
                unwanted[frames] = is_unwanted(self._store.stored(frames))
            if not unwanted.any():
                return
            slots = ring.in_order()
            shown = np.hstack(np.split(ring.follow(slots, 1, 1.0).frames, 2))  # those of `obs`, and of `next_obs`
            is_kept = unwanted[shown].sum(axis=1) == 0
            self._cleared += ring.added
            ring.keep(is_kept, self._open.values())
            if self._priorities:
                self._priorities.keep(slots[is_kept])
            arrays = self._fields.arrays
            for array in arrays.values():
                array[: ring.added] = array[slots[is_kept]]
            self._begin(ring, self._priorities, self._resetting)
            self._fields.arrays = arrays

    # Saving

    def save(self, path: PathLike) -> None:
        """Write all state to one file, which appears whole or not at all.

        Args:
            path: Such as "replay.npz".
        """
        with replacing(Path(path).expanduser()) as temporary, temporary.open("wb") as file:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        with self._rendering, self._lock, saving.writing(file) as writer:
            self._backlog.run_all()
            ring = self._ring
            writer.settings.update(n_step=self._n_step, gamma=self._gamma)
            if self._store.agents:
                writer.settings["agents"] = self._store.agents
            writer.state["transform"] = self.transform and self.transform.to_dict()
            writer.state["training"] = self.transform and self.transform.training
            writer.state["rng"] = self._rng.bit_generator.state
            writer.state["open"] = [[env, *tail] for env, tail in self._open.items()]
            writer.state["resetting"] = [[env, *tail] for env, tail in self._resetting.items()]
            writer.state["cleared"] = self._cleared
            self._store.save(writer, ring.frames["users"][: ring.frames_used] > 0)
            ring.save(writer)
            self._fields.save(writer, len(ring))
            if self._priorities:
                self._priorities.save(writer, len(ring))
            if self._sequences:
                self._sequences.save(writer)

    @classmethod
    def load(
        cls,
        path: PathLike | IO[bytes],
        *,
        cache: Cache | PathLike | None = None,
        transform: BatchTransform | None = None,
        device: torch.device | str | None = None,
        directory: PathLike | None = None,
    ) -> "ReplayBuffer":
        """Open a saved buffer. Its next sample is the one that would have come.

        Args:
            path: What `save` wrote.
            cache: For views, if their cache is no longer where it was.
            transform: In place of the saved one, which comes back on the CPU.
            device: As for a new buffer. By default, planes go to RAM.
            directory: As for a new buffer.
        """
        source = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
        with saving.reading(source) as reader:
            state = reader.state
            if transform is None and state["transform"]:
                transform = BatchTransform.from_dict(state["transform"]).train(state["training"])
            if "cache" in state:
                cache = saving.find_cache(reader, cache)
            elif cache is not None:
                raise DicomprepError(f"{source} is a buffer of planes, which takes no cache.")
            buffer = cls(**state["settings"], transform=transform, cache=cache, device=device, directory=directory)
            cls._restore(buffer, reader)
            return buffer

    def _restore(self, reader: saving.Reader) -> None:
        self._rng.bit_generator.state = reader.state["rng"]
        ring = self._ring
        self._open = {env: (serial, frame) for env, serial, frame in reader.state["open"]}
        self._resetting = {env: (serial, frame) for env, serial, frame in reader.state["resetting"]}
        self._cleared = whole("cleared", reader.state.get("cleared", 0), 0)
        ring.restore(reader, [*self._open.values(), *self._resetting.values()])
        self._store.restore(reader, ring.frames_used)
        self._fields.restore(reader, len(ring))
        if self._priorities:
            self._priorities.restore(reader, len(ring))
        if reader.state.get("sequences"):
            self._track_sequences().restore(reader)
        if isinstance(self._store, ViewStore):
            self.drop_steps(self._store.are_erased)

    def __reduce__(self) -> tuple[Callable, tuple, dict[str, HomeProcess]]:
        """Pickles as its saved form, for Stable-Baselines3."""
        with io.BytesIO() as file:
            self._write(file)
            return _unpickle, (file.getvalue(), self._directory), {"_home": self._home}


def _unpickle(data: bytes, directory: str | None) -> ReplayBuffer:
    """Open a pickled buffer. Saved agents call this function by its name."""
    return ReplayBuffer.load(io.BytesIO(data), directory=directory)
