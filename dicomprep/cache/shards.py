"""Shards: `.npy` files of planes, whose header has a fixed size so that they can grow."""

import io
import math
import os
import shutil
import struct
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from dicomprep.cache.manifest import Part, shard_number
from dicomprep.disk import map_file, sync
from dicomprep.errors import DicomprepError, cause
from dicomprep.recipe import Recipe

HEADER_BYTES = 128
SHARD_BYTES = 256 << 20
_BUFFER_BYTES = 512 << 10  # a file grows much faster by a few large writes than by many small ones
_STRETCH_BYTES = 1 << 20
_MOST_OPEN = 32  # files, while planes are copied

checksum = xxhash.xxh3_64_intdigest


def plane_bytes(recipe: Recipe) -> int:
    return math.prod(recipe.shape) * recipe.itemsize


def header(recipe: Recipe, length: int) -> bytes:
    """The header of a shard, in version 1.0 of NumPy's format, padded to `HEADER_BYTES`."""
    fields = {"descr": np.dtype(recipe.dtype).str, "fortran_order": False, "shape": (length, *recipe.shape)}
    text = repr(fields).ljust(HEADER_BYTES - 11) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


class ShardWriter:
    """Appends planes with ordinary writes, so that a full disk is an error and not a signal.

    With `over`, it writes over an existing file, whose old bytes may remain after the last plane.
    """

    def __init__(self, path: Path, recipe: Recipe, hashed: bool = True, over: bool = False) -> None:
        self.path = path
        self.length = 0
        self._recipe = recipe
        self._hash = xxhash.xxh3_64() if hashed else None
        buffered = HEADER_BYTES if over else _BUFFER_BYTES  # where the file needn't grow, a buffer only adds a copy
        self._file = io.BufferedWriter(io.FileIO(path, "r+" if over else "w"), buffered)
        self._file.write(header(recipe, 0))

    def append(self, planes: bytes | memoryview, count: int = 1) -> int:
        """Write some planes, and return the slot of the first."""
        self._file.write(planes)
        if self._hash:
            self._hash.update(planes)
        self.length += count
        return self.length - count

    def flush(self, durable: bool = True) -> Part:
        """Make the file a valid array of the planes so far."""
        end = self._file.tell()
        self._file.seek(0)
        self._file.write(header(self._recipe, self.length))
        self._file.seek(end)
        if durable:
            os.fsync(self._file.fileno())
        return Part(self.path.name, self.length, self._hash.hexdigest() if self._hash else "")

    def close(self) -> None:
        """Close the file. Planes that weren't flushed don't count."""
        try:
            self._file.close()
        except OSError:
            self._file.raw.close()


def copy_planes(
    folder: Path, parts: Iterable[Part], shard: np.ndarray, slot: np.ndarray, target: Path, recipe: Recipe
) -> Part:
    """Write a new shard of planes from some others. Memory holds a few of them at a time.

    Args:
        folder: The cache's.
        parts: Its shards.
        shard: For each plane in turn, the number of its shard.
        slot: And its slot there.
        target: The file to write.
        recipe: The cache's.
    """
    numbers = set(np.unique(shard).tolist())
    sources = {shard_number(part): part for part in parts if shard_number(part) in numbers}
    for part in sources.values():
        check_size(folder, part, recipe)
    if len(sources) == 1 and np.array_equal(slot, np.arange(part.length)):
        copy = part._replace(file=target.name)
        shutil.copyfile(folder / part.file, target)
        trim(target.parent, copy, recipe)  # it may still be growing
        sync(target)
        return copy
    size = plane_bytes(recipe)
    step = max(_STRETCH_BYTES // size, 1)
    buffer = memoryview(bytearray(step * size))
    open_shard = lru_cache(_MOST_OPEN)(lambda number: _OpenShard(folder / sources[number].file))
    with closing(ShardWriter(target, recipe)) as writer:
        for first in range(0, len(slot), step):
            numbers_now, slots = shard[first : first + step], slot[first : first + step].astype(np.int64)
            starts = np.flatnonzero(np.diff(numbers_now, prepend=-1) | (np.diff(slots, prepend=-2) - 1))  # of each run
            spans = pairwise([*(starts * size).tolist(), len(slots) * size])
            for number, at, (start, end) in zip(
                numbers_now[starts].tolist(), slots[starts].tolist(), spans, strict=True
            ):
                open_shard(number).read_into(buffer[start:end], HEADER_BYTES + at * size)
            writer.append(buffer[: len(slots) * size], len(slots))
        return writer.flush()


class _OpenShard:
    """A shard's file, which is closed once this is dropped."""

    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path)
        weakref.finalize(self, self._file.close)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._file.seek(offset)
        if self._file.readinto(buffer) != len(buffer):
            raise DicomprepError(f"The shard {self._file.name} was cut short while it was being read.")


def rows_by_shard(shard: np.ndarray, slot: np.ndarray) -> dict[int, np.ndarray]:
    """For each shard that holds any rows, those rows in the order of their slots. The arguments are index columns."""
    order = np.lexsort((slot, shard))
    order = order[shard[order] >= 0]
    groups = np.split(order, np.flatnonzero(np.diff(shard[order])) + 1)
    return {int(shard[rows[0]]): rows for rows in groups if rows.size}


def trim(folder: Path, part: Part, recipe: Recipe) -> None:
    """Cut off the planes that an interrupted run wrote after its last commit."""
    path = folder / part.file
    size = HEADER_BYTES + part.length * plane_bytes(recipe)
    if path.exists() and path.stat().st_size > size:
        with open(path, "r+b") as file:
            file.write(header(recipe, part.length))
            file.truncate(size)


def check_size(folder: Path, part: Part, recipe: Recipe) -> None:
    """Raise unless the shard is there and long enough. Reading a map past its file's end is a SIGBUS."""
    needed = HEADER_BYTES + part.length * plane_bytes(recipe)
    try:
        size = os.stat(os.path.join(folder, part.file)).st_size
        problem = f"truncated: it has {size:,} of {needed:,} bytes" if size < needed else None
    except OSError as error:
        problem = f"missing ({cause(error)})"
    if problem:
        raise DicomprepError(
            f"The shard {folder / part.file} is {problem}. Run `dicomprep verify --repair` on the cache, "
            "or open it again if it was overwritten."
        )


def map_planes(folder: Path, part: Part, recipe: Recipe) -> np.ndarray:
    """A shard's committed planes, mapped read-only."""
    check_size(folder, part, recipe)
    try:
        data = map_file(folder / part.file)
    except OSError as error:
        raise DicomprepError(f"Can't map the shard {folder / part.file}: {cause(error)}.") from error
    return data[HEADER_BYTES:][: part.length * plane_bytes(recipe)].view(recipe.dtype).reshape(-1, *recipe.shape)


def read_planes(path: Path, length: int, size: int) -> Iterator[bytes]:
    """As many whole planes of a shard as can be read."""
    try:
        with path.open("rb") as file:
            file.seek(HEADER_BYTES)
            while length and len(plane := file.read(size)) == size:
                length -= 1
                yield plane
    except OSError:
        return
