"""Any observation as a plane of bytes, so that the buffer stores views, dicts and stacks as it stores planes."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_obs_shape
from torch import Tensor

from dicomprep.errors import SettingError

Observations = NDArray | Mapping[str, NDArray]


def holds_planes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.uint16) and len(space.shape) >= 2


def parts_of(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """The spaces in a `Dict` by their keys, or any other space under None."""
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


class Packing:
    """An observation is `history` frames along its first axis, and a frame is the bytes of all its parts."""

    def __init__(self, space: spaces.Space, history: int) -> None:
        self._history = history
        self._parts: dict[str | None, tuple[tuple[int, ...], np.dtype]] = {}
        for key, part in parts_of(space).items():
            shape = get_obs_shape(part)
            if not isinstance(shape, tuple) or shape[0] % history:
                raise SettingError(f"With history={history}, the first axis of {part} must hold that many frames.")
            self._parts[key] = shape, np.dtype(part.dtype)
        self._sizes = [math.prod(shape) * dtype.itemsize // history for shape, dtype in self._parts.values()]
        self.shape = 1, sum(self._sizes)  #: of a frame

    def pack(self, obs: Observations) -> NDArray[np.uint8]:
        """(N, history, 1, bytes) frames from N observations."""
        packed = []
        for (key, (_, dtype)), size in zip(self._parts.items(), self._sizes, strict=True):
            part = np.ascontiguousarray(obs if key is None else obs[key], dtype)
            packed.append(part.reshape(-1).view(np.uint8).reshape(-1, self._history, 1, size))
        return np.concatenate(packed, axis=-1)

    def part(self, frames: NDArray[np.uint8], key: str | None) -> NDArray:
        """The values of one part in each of some frames, as (frames, values)."""
        place = list(self._parts).index(key)
        part_bytes = frames.reshape(-1, self.shape[1])[:, sum(self._sizes[:place]) :][:, : self._sizes[place]]
        return np.ascontiguousarray(part_bytes).view(self._parts[key][1])

    def unpack(self, frames: Tensor, blanks: Tensor, device: torch.device) -> Tensor | dict[str, Tensor]:
        """Observations from sampled frames, of which each sample's first `blanks` were zeros."""
        stacks = frames.numpy().reshape(len(frames), self._history, -1)
        stacks[np.arange(self._history) < blanks.numpy()[:, None]] = 0
        parts = {}
        pieces = np.split(stacks, np.cumsum(self._sizes)[:-1], axis=-1)
        for (key, (shape, dtype)), piece in zip(self._parts.items(), pieces, strict=True):
            values = np.ascontiguousarray(piece).reshape(len(frames), -1).view(dtype).reshape(-1, *shape)
            parts[key] = torch.as_tensor(values.astype(np.float32) if dtype == np.uint16 else values, device=device)
        return parts.get(None, parts)  # type: ignore[arg-type]


def count_blanks(frames: NDArray[np.uint8]) -> NDArray[np.int64]:
    """How many frames of zeros each stack begins with, as `VecFrameStack` pads the start of an episode."""
    return (~frames.any(axis=(2, 3))).cumprod(axis=1).sum(axis=1)
