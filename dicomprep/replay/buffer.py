"""The replay buffer: transitions, a store of their observations, and the episodes under way, behind two locks."""

import copy
import io
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.cache.reader import Cache
from dicomprep.checks import whole, within
from dicomprep.disk import PathLike, replacing
from dicomprep.engine.devices import CPU, check_room, refuse_capture
from dicomprep.engine.renderer import OutError
from dicomprep.errors import DicomprepError, RowError, SettingError
from dicomprep.replay import saving
from dicomprep.replay.batch import ReplayBatch, Runs, add_details, as_sequences, make_batch
from dicomprep.replay.deferred import Backlog, any_on_gpu
from dicomprep.replay.episodes import Episodes
from dicomprep.replay.misuse import HomeProcess, Overwrites
from dicomprep.replay.observer import OBSERVE_OUTSIDE, choose_store
from dicomprep.replay.plane_pool import ALTERNATIVES
from dicomprep.replay.priorities import Priorities
from dicomprep.replay.ring import NONE, Ring
from dicomprep.replay.steps import (
    Column,
    Info,
    Steps,
    count_environments,
    count_observed,
    named_extras,
    parse_autoreset,
)
from dicomprep.replay.transitions import Transitions

#: How many steps or sequences to draw, the weights' exponent, and the sequences' length and burn-in.
Request = tuple[int, float | None, int | None, int]

_FRAMES_AT_ONCE = 4096
_LARGEST_CAPACITY = 2**29  # frames are numbered in 32 bits
_BYTES_PER_STEP = 96  # without its pixels
_SAMPLE_OUTSIDE = "Call sample(..., out=batch) before each replay of the graph, and let the graph read batch."
_STORE_OUTSIDE = (
    "Call it after each replay of the graph, with the tensors that the graph wrote. To feed the graph, use "
    "sample(..., out=batch) and observe_vector(obs, out=x)."
)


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
            Without a cache, planes of any size are resized to this once, as they are added.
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
        n_step = whole("n_step", n_step)
        gamma = within("gamma", gamma, 0, 1)
        self._rng = np.random.default_rng(seeds or None)
        check_room(_BYTES_PER_STEP * capacity, CPU, f"A capacity of {capacity:,}", ALTERNATIVES)
        if capacity > _LARGEST_CAPACITY:
            raise SettingError(f"capacity can be at most {_LARGEST_CAPACITY:,}, not {capacity:,}.")
        priorities = Priorities(capacity, alpha, beta) if prioritized else None
        self._store = choose_store(capacity + history, transform, cache, size, shape, dtype, device, directory, agents)
        self._directory = None if directory is None else str(directory)
        self._ring = Ring(capacity, history)
        self._transitions = Transitions(self._ring, priorities, n_step, gamma, agents)
        self._backlog = Backlog()
        self._home = HomeProcess()
        self._lock = threading.RLock()  # guards all state
        self._rendering = threading.RLock()  # is held throughout a batch, and taken first. Actors never need it
        self._begin_episodes()

    def _begin_episodes(self) -> None:
        self._episodes = Episodes(self._store, self._transitions, self._backlog)
        self._overwrites = Overwrites()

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
        transitions = self._transitions
        agents = f"x {self._store.agents} " if self._store.agents else ""
        return (
            f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions, "
            f"{self._ring.frames_held:,} {agents}{self._store}, history={self._ring.history}, "
            f"n_step={transitions.n_step}, gamma={transitions.gamma}, prioritized={bool(transitions.priorities)})"
        )

    # Adding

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
            next_obs: What the action led to. A terminated step may give None, and then shows `obs` in its place.
            terminated: Whether the episode reached its end.
            truncated: Whether it was cut short, as by a time limit.
            env: A number of its own for each environment or actor.
            extras: More numbers or arrays by name, such as a recurrent state.
            priority: The step's priority; by default the highest so far.
        """
        refuse_capture("add", _STORE_OUTSIDE)
        self._home.check()
        env = whole("env", env, 0)
        waits = any_on_gpu((obs, action, reward, next_obs, terminated, truncated, extras, priority))
        steps = Steps(
            range(env, env + 1),
            [obs],
            [action],
            [reward],
            None if next_obs is None else [next_obs],
            [terminated],
            None if truncated is False else [truncated],
            None if extras is None else {name: [value] for name, value in named_extras(extras)},
            None if priority is None else [priority],
        )
        with self._lock:
            self._overwrites.check(env, obs, next_obs)
            self._episodes.add(steps.with_next_obs() if next_obs is None else steps, waits)

    def add_vector(
        self,
        obs: Column,
        action: Column,
        reward: Column,
        next_obs: Column | None,
        terminated: Column,
        truncated: Column | None = None,
        info: Info | None = None,
        *,
        autoreset: object = "next_step",
        extras: Mapping[str, Column] | None = None,
        priority: Column | None = None,
    ) -> None:
        """Copy in one step of a Gymnasium vector environment, just as its `step` returned it.

        Given arrays, it takes the same steps for any number of environments. If one is wrong, nothing is stored.

        Args:
            obs: As for `add`. It and all up to `truncated` have one value for each environment.
            action: The actions that were taken.
            reward: Their rewards.
            next_obs: What the step returned. Unless `autoreset` is "next_step", a list may have None where an episode
                was terminated.
            terminated: Where an episode reached its end.
            truncated: Where one was cut off.
            extras: As for `add`, with one value for each environment.
            priority: Likewise.
            info: The step's info, which "same_step" needs.
            autoreset: The environments' mode, by name or as `envs.metadata["autoreset_mode"]`. Under "next_step", the
                step after an episode's end is only a reset, and is dropped. Under "same_step", the true last
                observation is taken from `info`. Under "disabled", every step is taken as it is.
        """
        refuse_capture("add_vector", _STORE_OUTSIDE)
        self._home.check()
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "terminated": terminated}
        columns |= {"truncated": truncated, "priority": priority}
        columns |= {f"the extra {name!r}": column for name, column in named_extras(extras)}
        mode, finals = parse_autoreset(autoreset, info)
        optional = {"next_obs", "truncated", "priority", "final_obs"}
        envs = count_environments("add_vector", columns | {"final_obs": finals and finals["obs"]}, optional)
        if not envs:
            return
        steps = Steps(envs, obs, action, reward, next_obs, terminated, truncated, extras, priority, mode, finals)
        with self._lock:
            self._overwrites.check_vector(obs, next_obs)
            self._episodes.add(steps.with_next_obs(), any_on_gpu(columns.values()))

    # Observing

    def observe(self, obs: object, env: int = 0) -> Tensor:
        """Make the policy's input for one observation: a batch of one, as `sample` will later give it.

        That includes the environment's history, and leaves out augmentation. Call it before `add`. To act
        without adding, as in evaluation, use an `Observer`.

        Args:
            obs: Planes or a view.
            env: The environment's number.
        """
        refuse_capture("observe", OBSERVE_OUTSIDE)
        env = whole("env", env, 0)
        with self._lock:
            return self._episodes.observe([obs], range(env, env + 1), None)

    def observe_vector(self, obs: Column, *, out: Tensor | None = None) -> Tensor:
        """Make the policy's input for a vector environment, as `observe` does for each of them, but in one pass.

        Args:
            obs: One observation for each environment.
            out: An earlier result to fill instead of a new tensor, such as one that a CUDA graph reads.
        """
        refuse_capture("observe_vector", OBSERVE_OUTSIDE)
        envs = count_observed(obs)
        with self._lock:
            return self._episodes.observe(obs, envs, out)

    # Sampling

    def sample(
        self, batch_size: int, *, beta: float | None = None, details: bool = False, out: ReplayBatch | None = None
    ) -> ReplayBatch:
        """Draw transitions, with replacement.

        Args:
            batch_size: How many.
            beta: The weights' exponent, in place of the buffer's own, for annealing.
            details: Add to `extras` each step's "index", its "flips" (left to right, and top to bottom), and with a
                cache its "view" and "next_view" as numbers: the row, and then the box or the pose.
            out: A batch that the same call gave before. Its tensors are refilled where they lie, so that a CUDA graph
                can read them, and it is returned.
        """
        return self._sample((whole("batch_size", batch_size), beta, None, 0), details, out)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: float | None = None,
        details: bool = False,
        out: ReplayBatch | None = None,
    ) -> ReplayBatch:
        """Draw runs of steps from one episode each, so that every step is drawn equally often.

        Episodes are cut into runs of `length`. A run's priority is that of its first step, which `index` names.

        Args:
            batch_size: How many runs.
            length: The steps in a run. `mask` is False past the end of a shorter one.
            burn_in: Put this many of the steps before each run in front of it, to warm up a recurrent state.
            beta: As for `sample`.
            details: As for `sample`.
            out: As for `sample`.

        Examples:
            >>> buffer = dp.ReplayBuffer(1000, dp.BatchTransform(), cache=cache, size=64, gamma=0.5)
            >>> for step in range(10):
            ...     buffer.add(dp.View(step), 0, 1.0, dp.View(step + 1), terminated=False)
            >>> runs = buffer.sample_sequences(4, length=5, burn_in=2)
            >>> runs.obs.shape, runs.mask.shape
            (torch.Size([4, 7, 3, 64, 64]), torch.Size([4, 7]))
        """
        sizes = whole("length", length), whole("burn_in", burn_in, 0)
        return self._sample((whole("batch_size", batch_size), beta, *sizes), details, out)

    def _sample(self, request: Request, details: bool, out: ReplayBatch | None) -> ReplayBatch:
        refuse_capture("sample", _SAMPLE_OUTSIDE)
        with self._rendering:
            before: Any = None if out is None else self._rng.bit_generator.state
            try:
                while (batch := self._make_batch(request, None, details, out)) is None:
                    pass  # it would have shown an erased row, and all such steps are gone now
            except OutError as error:
                self._rng.bit_generator.state = before
                raise SettingError(
                    f"out must be a batch that this call gave before, with the same size and settings. {error}"
                ) from None
            if self._store.stages:
                with self._lock:  # the next sample will mostly show the rows that this request would draw now
                    slots = self._transitions.draw(*request, copy.deepcopy(self._rng))[0]
                    self._store.stage(self._transitions.copy(slots[slots != NONE]).frames)
        return batch

    def take(self, index: ArrayLike, *, details: bool = False) -> ReplayBatch:
        """Fetch transitions by their index, without augmentation.

        Args:
            index: A flat list, in which the first transition ever added is 0.
            details: As for `sample`.
        """
        refuse_capture("take", "Call it outside the graph, and copy its batch into the tensors that the graph reads.")
        with self._rendering:
            batch = self._make_batch(None, index, details, None)
        if batch is None:
            raise RowError("One of those steps shows a row that was erased. The buffer has dropped all such.")
        return batch

    def _make_batch(
        self, request: Request | None, index: ArrayLike | None, details: bool, out: ReplayBatch | None
    ) -> ReplayBatch | None:
        """Build the batch for a sampling request, or else for `index`.

        If the batch would show an erased row, the steps of that row are dropped and the result is None.

        Its numbers are copied under the lock. Its frames are only held, and are rendered while actors go on adding.
        """
        store = self._store
        transitions = self._transitions
        maker = store.maker()
        weights = warp = runs = None
        with self._lock:
            if request is None:
                self._backlog.run_all()
                slots = transitions.held_slots(index)
            else:
                count, _, length, burn_in = request
                if self._backlog.calls:
                    self._backlog.next_round(run_all=not self._ring.added)
                if self._episodes.breaks.are_many:
                    self._episodes.check_links(length is not None)
                slots, weights = transitions.draw(*request, self._rng)
                if maker.augment:  # one warp serves a sample's history, its next_obs and its whole sequence
                    warp = maker.draw(count, store.shape, None, self._rng)
                if length:
                    runs = Runs(slots != NONE, burn_in)
                    slots = np.where(runs.mask, slots, slots[:, burn_in, None]).ravel()
                    warp = warp and warp.take(np.arange(count).repeat(burn_in + length))
            drawn = transitions.copy(slots)
            if store.are_erased and store.are_erased(store.stored(drawn.frames.ravel())).any():
                self.drop_steps(store.are_erased)
                return None
            if details:
                add_details(drawn, store, warp)
            self._ring.being_read = drawn.frames
        try:
            if runs:
                drawn = as_sequences(drawn, runs, details)
            return make_batch(store, maker, drawn, weights, warp, runs, out)
        finally:
            with self._lock:
                self._ring.release()

    def step_rewards(self, index: ArrayLike) -> NDArray[np.float32]:
        """Fetch the rewards that transitions sum up, as (B, n_step) numbers that end in zeros where steps are lacking.

        Args:
            index: A batch's `index`.
        """
        with self._lock:
            return self._transitions.rewards(self._transitions.held_slots(index)).swapaxes(0, 1)

    # Updating

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike | Tensor) -> None:
        """Set the priorities of sampled steps or sequences. Those that have been overwritten are passed over.

        Args:
            index: A batch's `index`.
            priorities: One for each, such as absolute TD errors.
        """
        if self._transitions.priorities is None:
            raise SettingError("update_priorities needs ReplayBuffer(..., prioritized=True).")
        self._update("update_priorities", self._transitions.set_priorities, index, priorities)

    def update_extras(self, index: ArrayLike, extras: Mapping[str, Any]) -> None:
        """Write extras back, such as a recurrent state. Steps that have been overwritten, and -1, are passed over.

        Args:
            index: A batch's `index`, or the `extras["index"]` of all its steps.
            extras: New values by name, each beginning with the shape of `index`.
        """
        self._update("update_extras", self._transitions.set_extras, index, extras)

    def _update(self, call: str, function: Callable[[Any, Any], None], index: object, values: object) -> None:
        refuse_capture(call, _STORE_OUTSIDE)
        self._home.check()
        with self._lock:
            if any_on_gpu((index, values)):
                self._backlog.put(function, [index, values])
                return
            if self._backlog.calls:
                self._backlog.run_updates()  # which must not undo this one later
            function(index, values)

    def clear(self) -> None:
        """Drop all transitions, and end all episodes. The memory for planes is kept, and `index` goes on counting."""
        with self._rendering, self._lock:
            self._backlog.run_all()
            self._transitions.clear()
            self._begin_episodes()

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
            if unwanted.any():
                self._transitions.drop(unwanted)
                self._begin_episodes()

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
            writer.state["transform"] = self.transform and self.transform.to_dict()
            writer.state["training"] = self.transform and self.transform.training
            writer.state["rng"] = self._rng.bit_generator.state
            self._store.save(writer, ring.frames["users"][: ring.frames_used] > 0)
            self._transitions.save(writer)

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
        self._transitions.restore(reader)
        self._store.restore(reader, self._ring.frames_used)
        if self._store.are_erased:
            self.drop_steps(self._store.are_erased)

    def __reduce__(self) -> tuple[Callable, tuple, dict[str, HomeProcess]]:
        """Pickles as its saved form, for Stable-Baselines3."""
        with io.BytesIO() as file:
            self._write(file)
            return _unpickle, (file.getvalue(), self._directory), {"_home": self._home}


def _unpickle(data: bytes, directory: str | None) -> ReplayBuffer:
    """Open a pickled buffer. Saved agents call this function by its name."""
    return ReplayBuffer.load(io.BytesIO(data), directory=directory)
