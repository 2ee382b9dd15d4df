"""Where a buffer's planes lie: in RAM, in a file, or on a device.

A pool begins with room for a little more than the capacity. Short episodes need up to two frames for each
transition, so it grows by blocks, and nothing ever moves.
"""

import math
import mmap
import os
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit

from dicomprep.engine.memory import check_room
from dicomprep.engine.planes import (
    HostPlanes,
    Planes,
    TensorPlanes,
    from_words,
    to_words,
    upload,
    word_dtype,
)
from dicomprep.errors import DicomprepError, cause
from dicomprep.text import byte_size

ALTERNATIVES = "Lower the capacity, keep the planes on disk with directory=, or store dp.View observations of a cache."

Pixels = np.ndarray | torch.Tensor


class Pool(ABC):
    """Frames of `shape`, which is (C, H, W), by number."""

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int) -> None:
        self._capacity = capacity
        self.shape = shape
        self.itemsize = itemsize
        self.frame_bytes = math.prod(shape) * itemsize
        self._blocks: list[Any] = []
        self._starts = [0]  # each block's first frame, and then the room in all

    def make_room(self, frames: int) -> None:
        while frames > self._starts[-1]:
            count = self._capacity // 64 + 16 if self._blocks else self._capacity + self._capacity // 40 + 4
            count = max(count, self._starts[-1] // 8) if len(self._blocks) > 2 else count
            what = f"Room for {count:,}{' more' * bool(self._blocks)} planes of {self.shape[1]} x {self.shape[2]}"
            self._blocks.append(self._new_block(count, what))
            self._starts.append(self._starts[-1] + count)
            self._note_blocks()

    def _note_blocks(self) -> None:  # noqa: B027
        """Called whenever a block was added."""

    def frame(self, number: int) -> Any:
        block = bisect_right(self._starts, number) - 1
        return self._blocks[block][number - self._starts[block]]

    @abstractmethod
    def _new_block(self, count: int, what: str) -> Any: ...

    @abstractmethod
    def accept(self, pixels: Pixels) -> Any:
        """Contiguous integers in the form that `write` and `equals` take."""

    @abstractmethod
    def write(self, number: int, pixels: Any) -> None: ...

    @abstractmethod
    def equals(self, number: int, pixels: Any) -> bool: ...

    @abstractmethod
    def planes(self, frames: np.ndarray) -> Planes:
        """The planes of (B, K) frames, as (B, K * C)."""


class RamPool(Pool):
    def _new_block(self, count: int, what: str) -> np.ndarray:
        check_room(count * self.frame_bytes, torch.device("cpu"), what, ALTERNATIVES)
        return np.empty((count, *self.shape), f"u{self.itemsize}")

    def accept(self, pixels: Pixels) -> np.ndarray:
        return pixels if isinstance(pixels, np.ndarray) else from_words(to_words(pixels).cpu()).numpy()

    def write(self, number: int, pixels: np.ndarray) -> None:
        self.frame(number)[...] = pixels

    def equals(self, number: int, pixels: np.ndarray) -> bool:
        return _same(self.frame(number).reshape(-1), pixels.reshape(-1))

    def planes(self, frames: np.ndarray) -> Planes:
        addresses = _addresses(self._table, frames, self.shape[0], self.frame_bytes // self.shape[0])
        return HostPlanes(addresses, self.shape[1:], self.itemsize, self)

    def _note_blocks(self) -> None:
        self._table = np.array(
            [[start, block.ctypes.data] for start, block in zip(self._starts, self._blocks, strict=False)]
        )


@njit(cache=True)
def _addresses(blocks: np.ndarray, frames: np.ndarray, channels: int, plane_bytes: int) -> np.ndarray:
    """`blocks` has each block's first frame and its address."""
    addresses = np.empty((len(frames), frames.shape[1] * channels), np.int64)
    for i in range(len(frames)):
        for j in range(addresses.shape[1]):
            frame = frames[i, j // channels]
            block = 0
            while block + 1 < len(blocks) and frame >= blocks[block + 1, 0]:
                block += 1
            addresses[i, j] = blocks[block, 1] + ((frame - blocks[block, 0]) * channels + j % channels) * plane_bytes
    return addresses


@njit(cache=True)
def _same(one: np.ndarray, other: np.ndarray) -> bool:
    differing = False
    for i in range(one.size):
        differing |= one[i] != other[i]
    return not differing


class FilePool(RamPool):
    """The file has no name, so it can't outlive the process. It is read through maps, and written plainly."""

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, directory: Path) -> None:
        super().__init__(capacity, shape, itemsize)
        self._directory = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise DicomprepError(f"Can't keep planes in {directory}: {cause(error)}.") from error
        weakref.finalize(self, self._file.close)

    def _new_block(self, count: int, what: str) -> np.ndarray:
        start = self._starts[-1] * self.frame_bytes
        size = count * self.frame_bytes
        try:
            if size > (free := shutil.disk_usage(self._directory).free):
                raise OSError(f"only {byte_size(free)} is free")
            if hasattr(os, "posix_fallocate"):  # so that the disk can't fill up in the middle of an `add`
                os.posix_fallocate(self._file.fileno(), start, size)
            self._file.truncate(start + size)
            skipped = start % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(self._file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start - skipped)
        except OSError as error:
            raise DicomprepError(
                f"{what} needs {byte_size(size)} in {self._directory}: {cause(error)}. "
                "Lower the capacity, choose another disk, or store dp.View observations of a cache."
            ) from error
        return np.frombuffer(mapped, f"u{self.itemsize}", offset=skipped).reshape(count, *self.shape)

    def write(self, number: int, pixels: np.ndarray) -> None:
        os.pwrite(self._file.fileno(), pixels.data, number * self.frame_bytes)


class DevicePool(Pool):
    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, device: torch.device) -> None:
        super().__init__(capacity, shape, itemsize)
        self._device = device

    def _new_block(self, count: int, what: str) -> torch.Tensor:
        check_room(count * self.frame_bytes, self._device, what, ALTERNATIVES)
        with torch.inference_mode(False):  # an actor may add under it, and the learner later without
            return torch.empty((count, *self.shape), dtype=word_dtype(self.itemsize), device=self._device)

    def accept(self, pixels: Pixels) -> torch.Tensor:
        tensor = torch.from_numpy(np.require(pixels, requirements="W")) if isinstance(pixels, np.ndarray) else pixels
        return to_words(tensor).to(self._device).reshape(self.shape)

    def write(self, number: int, pixels: torch.Tensor) -> None:
        self.frame(number).copy_(pixels)

    def equals(self, number: int, pixels: torch.Tensor) -> bool:
        return torch.equal(self.frame(number), pixels)

    def planes(self, frames: np.ndarray) -> Planes:
        starts = np.array(self._starts) * self.shape[0]
        channels = np.arange(self.shape[0])
        numbers = (frames[..., None] * self.shape[0] + channels).reshape(len(frames), -1)
        blocks = np.searchsorted(starts, numbers, side="right") - 1
        places = numbers - starts[blocks]
        if not blocks.any():
            return TensorPlanes.at(self._blocks[0].flatten(0, 1), places)
        words = self._blocks[0].new_empty((places.size, *self.shape[1:]))
        for block in np.unique(blocks).tolist():
            chosen = np.flatnonzero(blocks == block)
            part = TensorPlanes.at(self._blocks[block].flatten(0, 1), places.ravel()[chosen]).gather()
            words[upload(chosen, self._device)] = part
        return TensorPlanes(words, places.shape)
