"""The plane source that holds a buffer's own planes: in RAM, on a device or in a file."""

import math
import mmap
import os
import shutil
import tempfile
import weakref
from bisect import bisect_right
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Pixels
from dicomprep.cache.shards import checksum
from dicomprep.engine.devices import CPU, Turns, check_room, keep_for
from dicomprep.engine.integers import storage_dtype
from dicomprep.engine.transfer import overwrite, upload
from dicomprep.errors import DicomprepError, cause
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import pointer
from dicomprep.pixels.planes import Planes
from dicomprep.replay.ring import NONE
from dicomprep.text import byte_size

ALTERNATIVES = "Lower the capacity, keep the planes on disk with directory=, or store dp.View observations of a cache."


class PlanePool:
    """Frames of `shape`, which is (C, H, W). Plane number `frame * C + c` is channel c of a frame.

    A pool begins with room for a little more than the capacity. Short episodes need up to two frames for each
    transition, so it grows by blocks, and nothing ever moves. On a device, frames are compared by a hash.

    Actors and the learner may each have a CUDA stream of their own, so every reader and writer waits in `turns`.
    A frame may then be overwritten as soon as its reader is queued.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, device: torch.device) -> None:
        self.shape = shape
        self.itemsize = itemsize
        self.frame_bytes = math.prod(shape) * itemsize
        self.device = device
        self.turns = Turns(device)
        self.room = 0  #: the frames that fit now
        self._capacity = capacity
        self._in_ram = device == CPU
        self._blocks: list[Pixels | Tensor] = []
        self._firsts: list[int] = []  # each block's first frame
        self._table = np.empty((0, 2), np.int64)  # each block's first plane and its address
        self._hashes = np.empty(0, np.uint64)  # of the frames on a device

    def make_room(self, frames: int) -> None:
        while frames > self.room:
            count = self._capacity // 64 + 16 if self._blocks else self._capacity + self._capacity // 40 + 4
            count = max(count, self.room // 8) if len(self._blocks) > 2 else count
            count = max(count, frames - self.room)
            more = " more" if self._blocks else ""
            block = self._new_block(count, f"Room for {count:,}{more} planes of {self.shape[1]} x {self.shape[2]}")
            address = block.data_ptr() if isinstance(block, Tensor) else block.ctypes.data
            self._blocks.append(block)
            self._firsts.append(self.room)
            self._table = np.vstack([self._table, [self.room * self.shape[0], address]])
            if not self._in_ram:
                self._hashes = np.concatenate([self._hashes, np.zeros(count, np.uint64)])
            self.room += count

    def _new_block(self, count: int, what: str) -> Pixels | Tensor:
        check_room(count * self.frame_bytes, self.device, what, ALTERNATIVES)
        if self._in_ram:
            return np.empty((count, *self.shape), f"u{self.itemsize}")  # NumPy asks for huge pages, which torch doesn't
        with torch.inference_mode(False):  # an actor may add under it, and the learner later without
            return torch.empty((count, *self.shape), dtype=storage_dtype(self.itemsize), device=self.device)

    def write(self, frames: NDArray[np.int64], pixels: Pixels) -> None:
        """Copy each of some contiguous observations into its frame, unless that is NONE."""
        if self._in_ram:
            _put(self._table, self.shape[0], frames, pixels.reshape(-1, self.frame_bytes // self.itemsize))
            return
        words = pixels.reshape(-1, *self.shape).view(np.uint8 if self.itemsize == 1 else np.int16)
        stream = self.turns.wait(to_write=True)
        if len(frames) > 1:
            self._scatter(frames, words)
        elif (frame := frames.item()) != NONE:  # it goes straight to its place, without a launch
            number = bisect_right(self._firsts, frame) - 1
            overwrite(cast(Tensor, self._blocks[number][frame - self._firsts[number]]), words[0])
            self._hashes[frame] = checksum(words.data)
        keep_for(stream, self._blocks)
        self.turns.done(stream, wrote=True)

    def _scatter(self, frames: NDArray[np.int64], words: NDArray) -> None:
        """Upload some frames together, and put each in its place: one copy and one launch for each block."""
        numbers = (
            np.searchsorted(self._firsts, frames, "right") - 1
        )  # of each frame's block; NONE lies before the first
        for number in {*numbers.tolist()} - {NONE}:
            inside = numbers == number
            chosen = words if inside.all() else words[inside]
            sent, places = upload([chosen, frames[inside] - self._firsts[number]], self.device)
            cast(Tensor, self._blocks[number]).index_copy_(0, places, sent)
            self._hashes[frames[inside]] = hashes_of(chosen)

    def equals(self, frames: NDArray[np.int64], pixels: Pixels) -> NDArray[np.bool_]:
        """For each of some contiguous observations, whether its frame holds it."""
        if not self._in_ram:
            return (frames != NONE) & (self._hashes[frames] == hashes_of(pixels))
        same = np.zeros(len(frames), bool)
        _compare(self._table, self.shape[0], frames, pixels.reshape(len(frames), -1), same)
        return same

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        addresses = np.empty(numbers.shape, np.int64)
        _find(self._table, numbers, self.frame_bytes // self.shape[0], addresses)
        return Planes(addresses, self.shape[1:], self.itemsize, self._blocks, self._in_ram)


def hashes_of(frames: Pixels) -> NDArray[np.uint64]:
    """A checksum of each of some contiguous frames."""
    return np.fromiter(map(checksum, frames), np.uint64, len(frames))


@njit(inline="always")
def _address(table: NDArray[np.int64], plane: int, plane_bytes: int) -> int:
    block = 0
    while block + 1 < len(table) and plane >= table[block + 1, 0]:
        block += 1
    return table[block, 1] + (plane - table[block, 0]) * plane_bytes


@kernel()
def _find(table: NDArray[np.int64], numbers: NDArray[np.int64], plane_bytes: int, addresses: NDArray[np.int64]) -> None:
    for place, number in np.ndenumerate(numbers):
        addresses[place] = _address(table, int(number), plane_bytes)


@njit(inline="always")
def _frame(table: NDArray[np.int64], planes: int, frame: int, like: Pixels) -> Pixels:
    """The flat pixels of a frame of so many `planes`, given flat ones of its size and dtype."""
    return carray(pointer(_address(table, frame * planes, like.nbytes // planes), like[0]), like.size)


@kernel()
def _put(table: NDArray[np.int64], planes: int, frames: NDArray[np.int64], pixels: Pixels) -> None:
    for i, frame in enumerate(frames):
        if frame != NONE:
            given = pixels[i]
            stored = _frame(table, planes, frame, given)
            for x in range(given.size):
                stored[x] = given[x]


@kernel()
def _compare(
    table: NDArray[np.int64], planes: int, frames: NDArray[np.int64], pixels: Pixels, same: NDArray[np.bool_]
) -> None:
    for i, frame in enumerate(frames):
        if frame != NONE:
            given = pixels[i]
            stored = _frame(table, planes, frame, given)
            differing = False
            for x in range(given.size):
                differing |= stored[x] != given[x]
            same[i] = not differing


class FilePool(PlanePool):
    """A plane pool in an anonymous file, which ends with the process.

    The file is read through memory maps, and written with ordinary writes.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...], itemsize: int, directory: Path) -> None:
        super().__init__(capacity, shape, itemsize, CPU)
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

    def write(self, frames: NDArray[np.int64], pixels: Pixels) -> None:
        for frame, one in zip(frames.tolist(), pixels, strict=True):
            if frame != NONE:
                self._file.seek(frame * self.frame_bytes)
                self._file.write(one.data)
