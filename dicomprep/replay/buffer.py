"""Experience replay: a sampler picks slots, the ring links them to frames, and a store renders those."""

import io
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dicomprep.batches.loader import check_transform
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike, replacing
from dicomprep.engine.memory import as_device, check_room
from dicomprep.engine.planes import from_words, to_words, upload
from dicomprep.errors import DicomprepError, SettingError, one_of, whole, within
from dicomprep.recipe import parse_size
from dicomprep.replay import saving
from dicomprep.replay.batch import ReplayBatch, as_sequences
from dicomprep.replay.fields import ACTION, Fields, as_flag, as_reward, to_numpy
from dicomprep.replay.pools import ALTERNATIVES
from dicomprep.replay.priorities import Priorities
from dicomprep.replay.ring import NO_TAIL, Ring, Tail
from dicomprep.replay.stores import PlaneStore, Store, ViewStore

_LARGEST_CAPACITY = 2**29  # frames are numbered in 32 bits


class _Step(NamedTuple):
    env: int
    obs: Any
    next_obs: Any
    values: dict[str, Any]
    reward: float
    terminated: bool
    ended: bool


class ReplayBuffer:
    """The last `capacity` transitions, of planes or of views. All methods are safe to call from any thread.

    >>> buffer = dp.ReplayBuffer(100_000, transform=dp.BatchTransform(), n_step=3, seed=0)
    >>> buffer.add(obs, action, reward, next_obs, terminated, truncated)
    >>> batch = buffer.sample(32)

    Args:
        transform: Batches arrive on its device, and its `augment` applies to samples in training mode.
            Without one, observations come back as integers.
        history: How many frames an observation shows, as channels, the oldest first.
        prioritized, alpha, beta: Draw in proportion to priority ** alpha; weights correct that to the power beta.
        cache, size: Observations are `View`s of this cache, shown at `size`; by default at its planes' size.
        shape, dtype: Of plane observations. If given, the room for them is checked now, not at the first `add`.
        device: Keep planes on this device instead of in RAM. Batches arrive there, so the transform is moved too.
        directory: Keep planes in a temporary file there instead.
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
        size: int | tuple[int, int] | None = None,
        shape: Sequence[int] | None = None,
        dtype: str = "uint8",
        device: torch.device | str | None = None,
        directory: PathLike | None = None,
    ) -> None:
        self._capacity = whole("capacity", capacity)
        self._history = whole("history", history)
        self._n_step = whole("n_step", n_step)
        self._gamma = within("gamma", gamma, 0, 1)
        self._rng = np.random.default_rng(None if seed is None else whole("seed", seed, 0))
        check_room(96 * self._capacity, torch.device("cpu"), f"A capacity of {capacity:,}", ALTERNATIVES)
        if capacity > _LARGEST_CAPACITY:
            raise SettingError(f"capacity can be at most {_LARGEST_CAPACITY:,}, not {capacity:,}.")
        self._ring = Ring(self._capacity, self._history)
        self._fields = Fields(self._capacity)
        self._priorities = Priorities(self._capacity, alpha, beta) if prioritized else None
        self._device = None if device is None else as_device(device)
        self._store: Store
        if cache is None:
            if size is not None or (device is not None and directory is not None):
                raise SettingError("size needs a cache, and planes lie either on a device or in a directory.")
            folder = None if directory is None else Path(directory).expanduser()
            self._store = PlaneStore(self._capacity + self._history, check_transform(transform), self._device, folder)
            if shape is not None:
                word = one_of(
                    "dtype", str(getattr(dtype, "__name__", dtype)).removeprefix("torch."), ("uint8", "uint16")
                )
                self._store.make_room(1, self._store.accept(np.zeros(shape, word), "shape and dtype"))
        elif shape is not None or device is not None or directory is not None:
            raise SettingError("A buffer of views stores no planes, so it takes no shape, device or directory.")
        else:
            cache = as_cache(cache)
            size = cache.recipe.shape if size is None else parse_size(size)
            self._store = ViewStore(cache, size, check_transform(transform), len(self._ring.frames))
        if transform and self._device:
            transform.to(self._device)
        self._directory = None if directory is None else str(directory)
        self._open: dict[int, Tail] = {}  # by environment
        self._resetting: dict[int, Tail] = {}  # the ends of episodes whose next vector step is only a reset
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def transform(self) -> BatchTransform | None:
        return self._store.transform

    def __len__(self) -> int:
        return len(self._ring)

    def __repr__(self) -> str:
        return (
            f"ReplayBuffer({len(self):,} of {self._capacity:,} transitions, {self._ring.frames_held:,} {self._store}, "
            f"history={self._history}, n_step={self._n_step}, gamma={self._gamma}, "
            f"prioritized={bool(self._priorities)})"
        )

    def add(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool = False,
        *,
        env: int = 0,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy one step in. Give each environment or actor its own `env` number.

        An `obs` that is not the environment's last `next_obs` begins a new episode, as after a truncation.
        """
        with self._lock:
            step = self._accept(env, obs, action, reward, next_obs, terminated, truncated, extras, None)
            self._make_room(step, 1)
            self._write(step)

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        info: Mapping[str, Any] | None = None,
        *,
        autoreset: Any = "next_step",
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """One step of each environment of a Gymnasium vector environment, just as its `step` returned them.

        `autoreset` is its mode, by name or as `envs.metadata["autoreset_mode"]`. Under "next_step", the step
        after an episode's end is only a reset, and is dropped. Under "same_step", the true last observation
        is taken from `info["final_obs"]`. Under "disabled", every step is taken as it is.
        """
        mode = one_of("autoreset", getattr(autoreset, "name", autoreset), ("next_step", "same_step", "disabled"))
        if mode != "same_step" and info and "final_obs" in info:
            raise SettingError("info has a final_obs, so these environments need autoreset='same_step'.")
        columns = [obs, action, reward, next_obs, terminated, *([] if truncated is None else [truncated])]
        try:
            (count,) = {len(column) for column in [*columns, *(extras or {}).values()]}
        except (TypeError, ValueError):
            raise SettingError("add_vector needs one value for each environment in every argument.") from None
        with self._lock:
            steps: list[_Step] = []
            for env in range(count):
                if mode == "next_step" and self._is_reset(env, obs[env]):
                    continue
                flags = (terminated[env], truncated is not None and truncated[env])
                last = next_obs[env]
                if mode == "same_step" and (as_flag("terminated", flags[0]) or as_flag("truncated", flags[1])):
                    if not info or "final_obs" not in info:
                        raise SettingError("autoreset 'same_step' needs the step's info, with its final_obs.")
                    last = info["final_obs"][env]
                own = extras and {name: values[env] for name, values in extras.items()}
                like = steps[0] if steps else None
                steps.append(self._accept(env, obs[env], action[env], reward[env], last, *flags, own, like))
            if steps:
                self._make_room(steps[0], len(steps))
            tails = [(step, self._write(step)) for step in steps]
            self._resetting = {step.env: tail for step, tail in tails if step.ended and mode == "next_step"}

    def _is_reset(self, env: int, obs: Any) -> bool:
        """Whether a step begins on the last frame of an ended episode. After a reset by hand, it doesn't."""
        if (tail := self._resetting.get(env)) is None:
            return False
        return tail[0] < self._ring.added - self._capacity or self._continues(tail, self._store.accept(obs, "obs"))

    def _accept(
        self,
        env: int,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[str, Any] | None,
        like: _Step | None,
    ) -> _Step:
        obs = self._store.accept(obs, "obs", like.obs if like else None)
        next_obs = self._store.accept(next_obs, "next_obs", obs)
        values = self._fields.accept(action, extras, like.values if like else None)
        terminated = as_flag("terminated", terminated)
        truncated = as_flag("truncated", truncated)
        env = env if type(env) is int else whole("env", env, 0)
        return _Step(env, obs, next_obs, values, as_reward(reward), terminated, terminated or truncated)

    def _make_room(self, example: _Step, steps: int) -> None:
        """All that can fail for want of memory, before anything is changed."""
        arrays = self._fields.arrays or self._fields.make_room(example.values)
        frames = self._ring.frames_held + 2 * steps
        self._ring.make_room(frames)
        self._store.make_room(frames, example.obs)
        self._fields.arrays = arrays

    def _continues(self, tail: Tail, obs: Any) -> bool:
        return tail != NO_TAIL and self._store.equals(tail[1], obs)

    def _write(self, step: _Step) -> Tail:
        ring = self._ring
        tail = self._open.get(step.env, NO_TAIL)
        serial = ring.added
        continues = self._continues(tail, step.obs)
        obs_frame, next_frame = ring.append(tail, continues, step.reward, step.terminated, step.ended)
        if not continues:
            self._store.write(obs_frame, step.obs)
        self._store.write(next_frame, step.next_obs)
        self._fields.write(serial % self._capacity, step.values)
        if self._priorities:
            self._priorities.admit(serial % self._capacity)
        self._open[step.env] = NO_TAIL if step.ended else (serial, next_frame)
        return serial, next_frame

    def observe(self, obs: Any, env: int = 0) -> torch.Tensor:
        """What the policy should see of `obs` before it acts: a batch of one, as `sample` will later give it.

        That includes the environment's history, and leaves out augmentation.
        """
        with self._lock:
            obs = self._store.accept(obs, "obs")
            earlier = np.empty((1, 0), np.int64)
            if self._history > 1 and self._continues(tail := self._open.get(env, NO_TAIL), obs):
                earlier = self._ring.history_of(tail[1])[None, :-1]
            return self._store.render_with(earlier, obs, self._history - earlier.size)

    def observe_vector(self, obs: Any) -> torch.Tensor:
        """`observe` for one observation of each environment."""
        return from_words(torch.cat([to_words(self.observe(one, env)) for env, one in enumerate(obs)]))

    def sample(self, batch_size: int, *, beta: float | None = None) -> ReplayBatch:
        """Transitions, drawn with replacement. `beta` stands in for the buffer's own, for annealing."""
        return self._sample(batch_size, None, beta)

    def sample_sequences(self, batch_size: int, length: int, *, beta: float | None = None) -> ReplayBatch:
        """Runs of up to `length` steps of one episode, from starts drawn as by `sample`. See `mask`."""
        return self._sample(batch_size, whole("length", length), beta)

    def _sample(self, count: int, length: int | None, beta: float | None) -> ReplayBatch:
        count = whole("batch_size", count)
        ring = self._ring
        store = self._store
        transform = self.transform
        with self._lock:
            if not len(ring):
                raise DicomprepError("Can't sample from an empty buffer. Add a transition first.")
            if self._priorities:
                starts, weights = self._priorities.draw(count, self._rng, beta)
            else:
                starts = self._rng.integers(len(ring), size=count)
                weights = np.ones(count, np.float32)
            # One warp serves a sample's history, its next_obs and its whole sequence, so they stay in register.
            warp = store.draw(count, self._rng if transform and transform.augment and transform.training else None)
            if not length:
                return self._batch(starts, weights, np.ones(count, bool), warp)
            slots, mask = ring.sequences(starts, length)
            steps = self._batch(
                slots.ravel(), weights, mask.ravel(), warp and warp.take(np.arange(count).repeat(length))
            )
        return as_sequences(steps, mask)

    def _batch(self, slots: np.ndarray, weights: np.ndarray, mask: np.ndarray, warp: Warp | None) -> ReplayBatch:
        followed = self._ring.follow(slots, self._n_step, self._gamma)
        arrays = self._fields.arrays
        obs = self._store.render(followed.obs, warp)
        next_obs = self._store.render(followed.next_obs, warp)
        tensor = torch.from_numpy if obs.is_cpu else partial(upload, device=obs.device)
        extras = {}
        last_extras = {}
        for name, array in arrays.items():
            if name != ACTION:
                extras[name] = tensor(array[slots])
                last_extras[name] = tensor(array[followed.last])
        return ReplayBatch(
            obs,
            tensor(arrays[ACTION][slots]),
            tensor(followed.reward),
            next_obs,
            tensor(followed.discount),
            tensor(followed.terminated),
            tensor(weights),
            torch.from_numpy(followed.serial),
            tensor(mask),
            extras,
            last_extras,
        )

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Set the priorities, such as absolute TD errors, of a batch's `index`. Overwritten steps are ignored."""
        if self._priorities is None:
            raise SettingError("update_priorities needs ReplayBuffer(..., prioritized=True).")
        with self._lock:
            self._priorities.update(to_numpy(index).ravel(), to_numpy(priorities).ravel(), self._ring.added)

    def save(self, path: PathLike) -> None:
        """Write all state to one file, which appears whole or not at all."""
        with self._lock, replacing(Path(path).expanduser()) as temporary, temporary.open("wb") as file:
            saving.write(self, file)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        cache: Cache | PathLike | None = None,
        transform: BatchTransform | None = None,
        device: torch.device | str | None = None,
        directory: PathLike | None = None,
    ) -> "ReplayBuffer":
        """The buffer as it was saved: its next sample is the one that would have come.

        A buffer of views finds its cache where it was, unless `cache` is given. The saved transform comes
        back on the CPU, unless `transform` is given. Planes go to RAM, unless `device` or `directory` is.
        """
        return saving.read(cls, Path(path).expanduser(), cache, transform, device, directory)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as its saved form, for Stable-Baselines3."""
        with self._lock, io.BytesIO() as file:
            saving.write(self, file)
            return _unpickle, (file.getvalue(), self._directory)


def _unpickle(data: bytes, directory: str | None) -> ReplayBuffer:
    """Stored pickles name this function, so it stays."""
    return saving.read(ReplayBuffer, io.BytesIO(data), None, None, None, directory)
