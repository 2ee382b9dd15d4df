"""The plane source that holds a buffer's own planes: in RAM, on a device or in a file."""

import math
import mmap
import os
import shutil
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.cache.shards import checksum
from dicomprep.engine.devices import LastUses, check_room, keep_for_current
from dicomprep.engine.integers import as_int16, storage_dtype
from dicomprep.engine.transfer import CPU, host_buffer
from dicomprep.errors import DicomprepError, cause
from dicomprep.jit import kernel
from dicomprep.pixels.planes import Planes
from dicomprep.text import byte_size

ALTERNATIVES = "Lower the capacity, keep the planes on disk with directory=, or store dp.View observations of a cache."

Pixels = NDArray[np.unsignedinteger]


class PlanePool:
    """Frames of `shape`, which is (C, H, W). Plane number `frame * C + c` is channel c of a frame.

    A pool begins with room for a little more than the capacity. Short episodes need up to two frames for each
    transition, so it grows by blocks, and nothing ever moves. On a device, frames are compared by a hash.

    Actors and the learner may each have a CUDA stream of their own. A read waits for the writes that were queued before
    it, and a write for the reads and the writes. So a frame may be overwritten as soon as its reader is queued.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, device: torch.device = CPU) -> None:
        self.shape = shape
        self.itemsize = itemsize
        self.frame_bytes = math.prod(shape) * itemsize
        self._capacity = capacity
        self._device = device
        self._in_ram = device == CPU
        self._blocks: list[Pixels | Tensor] = []
        self._starts = [0]  # each block's first frame, and then the room in all
        self._table = np.empty((0, 2), np.int64)  # each block's first plane and its address
        self._hashes: dict[int, int] = {}  # of the frames on a device
        self._reads = LastUses(device)
        self._writes = LastUses(device)

    @property
    def room(self) -> int:
        """The frames that fit now."""
        return self._starts[-1]

    def make_room(self, frames: int) -> None:
        while frames > self._starts[-1]:
            count = self._capacity // 64 + 16 if self._blocks else self._capacity + self._capacity // 40 + 4
            count = max(count, self.room // 8) if len(self._blocks) > 2 else count
            more = " more" if self._blocks else ""
            block = self._new_block(count, f"Room for {count:,}{more} planes of {self.shape[1]} x {self.shape[2]}")
            address = block.data_ptr() if isinstance(block, Tensor) else block.ctypes.data
            self._blocks.append(block)
            self._table = np.vstack([self._table, [self.room * self.shape[0], address]])
            self._starts.append(self.room + count)

    def _new_block(self, count: int, what: str) -> Pixels | Tensor:
        check_room(count * self.frame_bytes, self._device, what, ALTERNATIVES)
        if self._in_ram:
            return np.empty((count, *self.shape), f"u{self.itemsize}")  # NumPy asks for huge pages, which torch doesn't
        with torch.inference_mode(False):  # an actor may add under it, and the learner later without
            return torch.empty((count, *self.shape), dtype=storage_dtype(self.itemsize), device=self._device)

    def _frame(self, frame: int) -> Pixels | Tensor:
        number = bisect_right(self._starts, frame) - 1
        return self._blocks[number][frame - self._starts[number]]

    def write(self, frame: int, pixels: Pixels) -> None:
        target = self._frame(frame)
        if isinstance(target, np.ndarray):
            target[...] = pixels if pixels.ndim < 4 else pixels.reshape(self.shape)
            return
        staged, room = host_buffer(self.shape, pixels.dtype, self._device)
        room[...] = pixels.reshape(self.shape)
        self._reads.wait()
        self._writes.wait()
        target.copy_(as_int16(staged), non_blocking=target.is_cuda)
        keep_for_current([target])
        self._writes.record()
        self._hashes[frame] = checksum(pixels.data)

    def read(self, queue: Callable[[], Tensor]) -> Tensor:
        """Call `queue`, which queues work that reads the pool, in its turn among the writes."""
        self._writes.wait()
        try:
            return queue()
        finally:
            self._reads.record()

    def equals(self, frame: int, pixels: Pixels) -> bool:
        if self._in_ram:
            return _same(cast(Pixels, self._frame(frame)), pixels)
        return self._hashes[frame] == checksum(pixels.data)

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        addresses = np.empty(numbers.shape, np.int64)
        _find(self._table, numbers, self.frame_bytes // self.shape[0], addresses)
        return Planes(addresses, self.shape[1:], self.itemsize, self._blocks, self._in_ram)


@kernel()
def _find(table: NDArray[np.int64], numbers: NDArray[np.int64], plane_bytes: int, addresses: NDArray[np.int64]) -> None:
    for place, number in np.ndenumerate(numbers):
        block = 0
        while block + 1 < len(table) and number >= table[block + 1, 0]:
            block += 1
        addresses[place] = table[block, 1] + (number - table[block, 0]) * plane_bytes


@kernel()
def _same(one: Pixels, other: Pixels) -> bool:
    one = one.ravel()
    other = other.ravel()
    differing = False
    for i in range(one.size):
        differing |= one[i] != other[i]
    return not differing


class FilePool(PlanePool):
    """A pool in a file without a name, which ends with the process. It is read through maps, and written plainly."""

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, directory: Path) -> None:
        super().__init__(capacity, shape, itemsize)
        self._directory = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise DicomprepError(f"Can't keep planes in {directory}: {cause(error)}.") from error
        weakref.finalize(self, self._file.close)

    def _new_block(self, count: int, what: str) -> Pixels:
        start = self.room * self.frame_bytes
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

    def write(self, frame: int, pixels: Pixels) -> None:
        self._file.seek(frame * self.frame_bytes)
        self._file.write(pixels.data)
