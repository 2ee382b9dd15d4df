"""Shrinking large frames to a buffer's `size` as they are added."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import from_unit
from dicomprep.engine.renderer import Output, Renderer
from dicomprep.engine.sources import ArraySource, Integers
from dicomprep.replay.plane_pool import hashes_of


class _Shrunk(NamedTuple):
    form: tuple[tuple[int, ...], np.dtype]  #: of the large frames
    hashes: NDArray[np.uint64]  #: of each of those
    frames: NDArray


class Shrinker:
    """Resizes integer frames where they lie, with the transform's antialiased filter.

    A frame comes three times: as `next_obs`, to `observe` and as `obs`. So each environment's last one is known
    by its hash, and is resized once. On a GPU, resizing it again costs less than that.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        self._renderer = Renderer()
        self._last: dict[range, _Shrunk] = {}

    def __call__(self, frames: Integers, envs: range | None) -> Integers:
        """(N, ..., H, W) frames at `size`. `envs` are their environments, if each has one."""
        if frames.shape[-2:] == self.size:
            return frames
        if isinstance(frames, Tensor):
            return self._resize(frames, np.arange(len(frames)), frames.device)
        form = frames.shape, frames.dtype
        hashes = hashes_of(frames)
        last = None if envs is None else self._last.get(envs)
        if last and last.form == form:
            shrunk = last.frames.copy()
            changed = np.flatnonzero(hashes != last.hashes)
        else:
            shrunk = np.empty((*frames.shape[:-2], *self.size), frames.dtype)
            changed = np.arange(len(frames))
        if changed.size:
            shrunk[changed] = self._resize(frames, changed, CPU).numpy()
        if envs is not None:
            self._last[envs] = _Shrunk(form, hashes, shrunk)
        return shrunk

    def _resize(self, frames: Integers, chosen: NDArray[np.int64], device: torch.device) -> Tensor:
        each = math.prod(frames.shape[1:-2])
        planes = (chosen[:, None] * each + np.arange(each)).reshape(-1, 1)
        maker = BatchMaker(self._renderer, Output(device), integers=False, size=self.size)
        form = (frames.shape[-2], frames.shape[-1]), frames.itemsize
        unit = maker.planes(ArraySource(frames), planes, form)
        return from_unit(unit, frames.itemsize).view(len(chosen), *frames.shape[1:-2], *self.size)
