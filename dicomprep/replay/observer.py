"""Observations for a policy that acts without a buffer, and the choice of store that it shares with a buffer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, whole
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, as_device, refuse_capture
from dicomprep.engine.resident import Resident
from dicomprep.errors import SettingError
from dicomprep.recipe import parse_view_size
from dicomprep.replay.plane_store import PlaneStore
from dicomprep.replay.steps import Column, Lanes, count_observed, to_numpy
from dicomprep.replay.stores import Store
from dicomprep.replay.view_store import ViewStore

#: How to observe for a captured policy.
OBSERVE_OUTSIDE = "Call observe_vector(obs, out=x) before each replay of the graph, and let the graph read x."


class Observer:
    """Makes a policy's input with history, bit for bit as `ReplayBuffer.observe` does, but stores no transitions.

    Each call is the next step of an episode, until `reset`. Nothing is augmented.

    Args:
        cache: The `Cache` or `Resident` that the views point into. None for observations that are planes.
        transform: The one that the agent was trained with. Without one, observations come back as integers.
        size: At which views are shown: (H, W), or (D, H, W) for volume views. By default, the planes' size.
            Without a cache, planes are resized to it, as in a buffer.
        history: How many frames an observation shows, as channels, the oldest first.
        agents: Each step has this many observations.
        device: Make the input on this device, with a copy of the cache there if it fits. The transform moves too.

    Examples:
        >>> observer = dp.Observer(cache, dp.BatchTransform(), size=224, history=3)
        >>> observer.reset()
        >>> observer(dp.View(3, (28, 28, 196, 196))).shape
        torch.Size([1, 3, 224, 224])
    """

    def __init__(
        self,
        cache: Cache | PathLike | None = None,
        transform: BatchTransform | None = None,
        size: int | Sequence[int] | None = None,
        history: int = 1,
        *,
        agents: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._history = whole("history", history)
        self._store = choose_store(self._history, transform, cache, size, device=device, agents=agents)
        self._lanes = Lanes()  # each has the store's frames from `lane * history` on
        self._vector: range | None = None  # the environments of the last `observe_vector`
        self._steps = np.zeros(0, np.int64)  # by lane: the observations of its episode so far

    def reset(self, env: int | ArrayLike | None = None) -> None:
        """Begin a new episode, whose first frame will fill the whole history.

        Args:
            env: One environment's number, or True or False for each environment of a vector; by default all of them.
        """
        if env is None:
            self._steps[:] = 0
            self._vector = None
        elif (begins := to_numpy(env)).ndim == 0:
            number = whole("env", begins.item(), 0)
            lanes = self._lanes_of(range(number, number + 1))
            self._steps[lanes] = 0
        elif begins.ndim == 1 and begins.dtype == bool and self._vector in (None, range(len(begins))):
            lanes = self._lanes_of(range(len(begins)))
            self._steps[lanes[begins]] = 0
        else:
            each = f"each of the {len(self._vector)} environments" if self._vector else "each environment"
            raise SettingError(f"env must be a number, or True or False for {each}, not {env!r:.100}.")

    def __call__(self, obs: object, env: int = 0) -> Tensor:
        """Make the policy's input for the next observation: a batch of one.

        Args:
            obs: Planes or a view.
            env: A number of its own for each environment.
        """
        env = whole("env", env, 0)
        return self._observe([obs], range(env, env + 1), None)

    def observe_vector(self, obs: Column, *, out: Tensor | None = None) -> Tensor:
        """Make the policy's input for the next observation of each environment of a vector, in one pass.

        Args:
            obs: One observation for each environment.
            out: An earlier result to fill instead of a new tensor, such as one that a CUDA graph reads.
        """
        envs = count_observed(obs)
        images = self._observe(obs, envs, out)
        self._vector = envs
        return images

    def _observe(self, column: Column, envs: range, out: Tensor | None) -> Tensor:
        refuse_capture("An observer", OBSERVE_OUTSIDE)
        store = self._store
        history = self._history
        obs = store.accept(column, "obs", envs)
        if history == 1:
            return store.observe(None, obs, out)
        lanes = self._lanes_of(envs)
        steps = self._steps[lanes]
        frames = lanes[:, None] * history + (steps[:, None] + np.arange(1 - history, 1)).clip(0) % history
        store.make_room(len(self._steps) * history, obs)
        store.write(frames[:, -1].copy(), obs)  # over one that is no longer shown, so a failure below loses nothing
        images = store.observe(frames, obs, out)
        self._steps[lanes] += 1
        return images

    def _lanes_of(self, envs: range) -> NDArray[np.int64]:
        lanes = self._lanes[envs]
        if lacking := len(self._lanes.by_env) - len(self._steps):
            self._steps = np.pad(self._steps, (0, lacking))
        return lanes


def choose_store(
    frames: int,
    transform: BatchTransform | None,
    cache: Cache | PathLike | None,
    size: int | Sequence[int] | None,
    shape: Sequence[int] | None = None,
    dtype: str = "uint8",
    device: torch.device | str | None = None,
    directory: PathLike | None = None,
    agents: int | None = None,
) -> Store:
    """A store for about `frames` frames, to whose device the transform moves. The rest is as for `ReplayBuffer`."""
    transform = check_transform(transform)
    cache = None if cache is None else as_cache(cache)
    agents = None if agents is None else whole("agents", agents)
    if device is None and isinstance(cache, Resident) and cache.device != CPU:
        device = cache.device
    device = None if device is None else as_device(device)
    shown = None if size is None else parse_view_size(size)
    store: Store
    if cache is not None:
        if shape is not None or directory is not None:
            raise SettingError("A buffer of views stores no planes, so it takes no shape or directory.")
        store = ViewStore(cache, shown or cache.recipe.shape, transform, device, agents)
    else:
        if device is not None and directory is not None:
            raise SettingError("Planes lie either on a device or in a directory. Leave one of the two out.")
        if shown and len(shown) == 3:
            raise SettingError(f"A size of {shown} is for volume views, which need a cache.")
        folder = None if directory is None else Path(directory).expanduser()
        store = PlaneStore(frames, (shown[0], shown[1]) if shown else None, transform, device, agents, folder)
        if shape is not None:
            name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
            store.expect(shape, one_of("dtype", name, ("uint8", "uint16")))
    if transform and device:
        transform.to(device)
    return store
