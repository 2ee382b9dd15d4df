"""The replay buffer: its settings, its locks and its file. `transitions.py` and `sampling.py` do the work."""

import io
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.engine.memory import check_room
from dicomprep.engine.transfer import CPU
from dicomprep.engine.words import from_words, to_words
from dicomprep.errors import DicomprepError, RowError, SettingError, whole
from dicomprep.replay import saving, vector
from dicomprep.replay.batch import ReplayBatch
from dicomprep.replay.intake import Intake
from dicomprep.replay.misuse import HomeProcess
from dicomprep.replay.priorities import Priorities
from dicomprep.replay.ring import NONE, Ring
from dicomprep.replay.sampling import Draw, Picked, Request, Sampler, make_batch
from dicomprep.replay.stores.choose import choose_store
from dicomprep.replay.stores.pools import ALTERNATIVES
from dicomprep.replay.stores.saved_cache import find_cache
from dicomprep.replay.transitions import Step, Transitions
from dicomprep.replay.vector import Column, Info

_LARGEST_CAPACITY = 2**29  # frames are numbered in 32 bits
_BYTES_PER_STEP = 96  # without its pixels


class ReplayBuffer:
    """Experience replay over planes, views or volume views. All methods are safe to call from any thread.

    Args:
        capacity: How many transitions it holds. The oldest are overwritten.
        transform: Makes model input of the observations, on its own device. Its `augment` applies to samples in
            training mode. Without one, observations come back as integers.
        n_step: How many steps a sampled transition spans, as far as its episode goes.
        gamma: The discount for each of those steps.
        seed: For sampling and augmentation, together with the transform's own. Without either, they are random.
        history: How many frames an observation shows, as channels, the oldest first.
        prioritized: Draw steps in proportion to `priority ** alpha`.
        alpha: That exponent.
        beta: The exponent of the importance weights, which correct for it.
        cache: Observations are views of this `Cache` or `Resident`.
        size: At which views are shown: (H, W), or (D, H, W) for volume views. By default, the planes' size.
        shape: Of plane observations. If given, the room for them is checked now, and not at the first `add`.
        dtype: Of those planes: "uint8" or "uint16".
        device: Keep the planes, or a copy of the cache, on this device. Batches arrive there, so the transform is
            moved too. A cache that needs over half of the free memory there is staged batch by batch instead.
        directory: Keep planes in a temporary file there.
        agents: Each step has this many observations, actions and rewards, and batches are (B, agents, ...).

    Examples:
        >>> buffer = dp.ReplayBuffer(100_000, transform=dp.BatchTransform(), n_step=3, seed=0)
        >>> buffer.add(obs, action, reward, next_obs, terminated, truncated)
        >>> batch = buffer.sample(32)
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
        self._sampler = Sampler(n_step, gamma, seeds)
        check_room(_BYTES_PER_STEP * capacity, CPU, f"A capacity of {capacity:,}", ALTERNATIVES)
        if capacity > _LARGEST_CAPACITY:
            raise SettingError(f"capacity can be at most {_LARGEST_CAPACITY:,}, not {capacity:,}.")
        priorities = Priorities(capacity, alpha, beta) if prioritized else None
        store = choose_store(capacity + history, transform, cache, size, shape, dtype, device, directory, agents)
        self._intake = Intake(Transitions(Ring(capacity, history), store, priorities, agents, self._sampler.n_step))
        self._directory = None if directory is None else str(directory)
        self._home = HomeProcess()
        self._lock = threading.RLock()  # guards all state
        self._rendering = threading.RLock()  # is held throughout a batch, and taken first. Actors never need it

    @property
    def _held(self) -> Transitions:
        return self._intake.held

    @property
    def capacity(self) -> int:
        """How many transitions the buffer can hold."""
        return self._held.ring.capacity

    @property
    def transform(self) -> BatchTransform | None:
        """The transform that makes its batches."""
        return self._held.store.transform

    def __len__(self) -> int:
        return len(self._intake)

    def __repr__(self) -> str:
        held = self._held
        return (
            f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions, {held.ring.frames_held:,} {held.store}, "
            f"history={held.ring.history}, n_step={self._sampler.n_step}, gamma={self._sampler.gamma}, "
            f"prioritized={bool(held.priorities)})"
        )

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
            priority: By default, the highest so far.
        """
        self._home.check()
        with self._lock:
            self._intake.add(Step(obs, action, reward, next_obs, terminated, truncated, env, extras, priority))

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

        All other arguments are those of `add`, with one value for each environment.

        Args:
            info: The step's info, which "same_step" needs.
            autoreset: The environments' mode, by name or as `envs.metadata["autoreset_mode"]`. Under "next_step", the
                step after an episode's end is only a reset, and is dropped. Under "same_step", the true last
                observation is taken from `info`. Under "disabled", every step is taken as it is.
        """
        mode = vector.parse_mode(autoreset, info)
        columns = [obs, action, reward, next_obs, terminated, truncated, priority]
        vector.check_columns(columns, extras)
        self._home.check()
        with self._lock:
            self._intake.add_vector(columns, extras, vector.final_values(info), mode)

    def observe(self, obs: object, env: int = 0) -> Tensor:
        """Make the policy's input for one observation: a batch of one, as `sample` will later give it.

        That includes the environment's history, and leaves out augmentation. Call it before `add`. To act
        without adding, as in evaluation, use an `Observer`.

        Args:
            obs: Planes or a view.
            env: The environment's number.
        """
        with self._lock:
            return self._intake.observe(obs, env)

    def observe_vector(self, obs: Column) -> Tensor:
        """Make the policy's input for a vector environment.

        Args:
            obs: One observation for each environment.
        """
        return from_words(torch.cat([to_words(self.observe(one, env)) for env, one in enumerate(obs)]))

    def sample(self, batch_size: int, *, beta: float | None = None, details: bool = False) -> ReplayBatch:
        """Draw transitions, with replacement.

        Args:
            batch_size: How many.
            beta: In place of the buffer's own, for annealing.
            details: Add to `extras` each step's "index", its "flips" (left to right, and top to bottom), and with a
                cache its "view" and "next_view" as numbers: the row, and then the box or the pose.
        """
        return self._sample(Request(whole("batch_size", batch_size), beta), details)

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
            >>> runs = buffer.sample_sequences(16, 40, burn_in=20)
            >>> loss = (errors[:, 20:] ** 2 * runs.mask[:, 20:]).mean()
        """
        sizes = whole("length", length), whole("burn_in", burn_in, 0)
        return self._sample(Request(whole("batch_size", batch_size), beta, *sizes), details)

    def _sample(self, request: Request, details: bool) -> ReplayBatch:
        with self._rendering:
            with self._lock:
                self._intake.next_round()
                held = self._intake.held
                picked = self._sampler.pick(held, self._sampler.draw(held, request), details)
            batch = self._render(held, picked)
            if held.store.stages:
                with self._lock:
                    self._sampler.stage_next(held, request)
        return batch

    def _render(self, held: Transitions, picked: Picked) -> ReplayBatch:
        try:
            return make_batch(held.store, picked)
        finally:
            with self._lock:
                held.ring.release()

    def take(self, index: ArrayLike, *, details: bool = False) -> ReplayBatch:
        """Fetch transitions by their index, without augmentation.

        Args:
            index: A flat list, in which the first transition ever added is 0.
            details: As for `sample`.
        """
        with self._rendering:
            with self._lock:
                self._intake.catch_up()
                held = self._intake.held
                slots = held.slots_of(index)
                if slots.ndim != 1 or not slots.size or (slots == NONE).any():
                    end = held.cleared + held.ring.added
                    raise RowError(
                        f"index must be a flat list from {end - len(self)} to {end - 1}, the steps now held."
                    )
                picked = self._sampler.pick(held, Draw(slots, np.ones(len(slots), np.float32)), details)
            return self._render(held, picked)

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike | Tensor) -> None:
        """Set the priorities of sampled steps or sequences. Those that have been overwritten are passed over.

        Args:
            index: A batch's `index`.
            priorities: One for each, such as absolute TD errors.
        """
        if self._intake.held.priorities is None:
            raise SettingError("update_priorities needs ReplayBuffer(..., prioritized=True).")
        self._home.check()
        with self._lock:
            self._intake.update(self._intake.held.update_priorities, index, priorities)

    def update_extras(self, index: ArrayLike, extras: Mapping[str, Any]) -> None:
        """Write extras back, such as a recurrent state. Steps that have been overwritten, and -1, are passed over.

        Args:
            index: A batch's `index`, or the `extras["index"]` of all its steps.
            extras: New values by name, each beginning with the shape of `index`.
        """
        self._home.check()
        with self._lock:
            self._intake.update(self._held.update_extras, index, extras)

    def clear(self) -> None:
        """Drop all transitions, and end all episodes. The memory for planes is kept, and `index` goes on counting."""
        with self._rendering, self._lock:
            self._intake.catch_up()
            self._intake = Intake(self._held.emptied(self._sampler.n_step))

    def save(self, path: PathLike) -> None:
        """Write all state to one file, which appears whole or not at all.

        Args:
            path: Such as "replay.npz".
        """
        with replacing(Path(path).expanduser()) as temporary, temporary.open("wb") as file:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        with self._rendering, self._lock, saving.writing(file) as writer:
            self._intake.catch_up()
            writer.state["transform"] = self.transform and self.transform.to_dict()
            writer.state["training"] = self.transform and self.transform.training
            self._sampler.save(writer)
            self._held.save(writer)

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
                cache = find_cache(reader, cache)
            elif cache is not None:
                raise DicomprepError(f"{source} is a buffer of planes, which takes no cache.")
            buffer = cls(**state["settings"], transform=transform, cache=cache, device=device, directory=directory)
            cls._restore(buffer, reader)
            return buffer

    def _restore(self, reader: saving.Reader) -> None:
        self._sampler.restore(reader)
        self._held.restore(reader)

    def __reduce__(self) -> tuple[Callable, tuple, dict[str, HomeProcess]]:
        """Pickles as its saved form, for Stable-Baselines3."""
        with io.BytesIO() as file:
            self._write(file)
            return _unpickle, (file.getvalue(), self._directory), {"_home": self._home}


def _unpickle(data: bytes, directory: str | None) -> ReplayBuffer:
    """Stored pickles name this function, so it stays."""
    return ReplayBuffer.load(io.BytesIO(data), directory=directory)
