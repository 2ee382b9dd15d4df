"""Observations for a policy that acts without a buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike
from dicomprep.errors import whole
from dicomprep.replay.stores import choose_store


class Observer:
    """Makes a policy's input with history, bit for bit as `ReplayBuffer.observe` does, but stores no transitions.

    Each call is the next step of an episode, until `reset`. Nothing is augmented.

    Args:
        cache: The `Cache` or `Resident` that the views point into. None for observations that are planes.
        transform: The one that the agent was trained with. Without one, observations come back as integers.
        size: At which views are shown: (H, W), or (D, H, W) for volume views. By default, the planes' size.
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
        self._first_frames: dict[int, int] = {}  # by environment: where its `history` frames begin in the store
        self._steps: dict[int, int] = {}  # by environment: the observations of its episode so far

    def reset(self, env: int | None = None) -> None:
        """Begin a new episode, whose first frame will fill the whole history.

        Args:
            env: One environment's number; by default all of them.
        """
        if env is None:
            self._steps.clear()
        else:
            self._steps.pop(whole("env", env, 0), None)

    def __call__(self, obs: object, env: int = 0) -> Tensor:
        """Make the policy's input for the next observation: a batch of one.

        Args:
            obs: Planes or a view.
            env: A number of its own for each environment.
        """
        checked = self._store.accept(obs, "obs")
        history = self._history
        if history == 1:
            return self._store.observe(np.empty(0, np.int64), checked, 1)
        first = self._first_frames.setdefault(whole("env", env, 0), len(self._first_frames) * history)
        step = self._steps.get(env, 0)
        self._store.make_room(first + history, checked)
        self._store.write(first + step % history, checked)
        self._steps[env] = step + 1
        earlier = np.arange(step - history + 1, step).clip(0)
        return self._store.observe(first + earlier % history, checked, 1)
