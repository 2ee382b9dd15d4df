"""The shard store of a packed cache: its chunks, mapped from the mirror, and fetched ahead of a loader."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.packed.mirror import Bytes, Mirror
from dicomprep.cache.packed.pack import DOWNLOADS, Contents, Pack, chunk_name
from dicomprep.cache.shards import plane_bytes
from dicomprep.pixels.planes import Planes

_MOST_MAPS = 32768  # Linux allows a process 65,530
_MOST_AHEAD = 16
_MOST_IN_MEMORY = 64

Numbers = NDArray[np.int64]


@dataclass(eq=False)
class _Chunk:
    """An open chunk. It is in use for as long as this lives."""

    data: Bytes
    is_mapped: bool


class ChunkStore:
    """The chunks of one commit of a packed cache.

    Attributes:
        capacity: How many of the largest chunks the mirror has room for.
        fits: Whether it has room for all of them.
    """

    def __init__(self, pack: Pack, contents: Contents, mirror: Mirror, room: int) -> None:
        self.contents = contents
        self._pack = pack
        self._mirror = mirror
        recipe = contents.manifest.recipe
        self._plane = recipe.shape, recipe.itemsize
        self._plane_bytes = np.int64(plane_bytes(recipe))
        self.capacity = min(max(room, 0) // (max(contents.lengths, default=1) * plane_bytes(recipe)), _MOST_MAPS)
        self.fits = sum(contents.lengths) * plane_bytes(recipe) <= room and len(contents.chunks) <= _MOST_MAPS
        self._open: WeakValueDictionary[int, _Chunk] = WeakValueDictionary()
        self._in_memory: WeakSet[_Chunk] = WeakSet()
        self._recent: deque[_Chunk] = deque(maxlen=1)  # for those who read row by row
        self._kept: list[_Chunk] = []  # if all fit, they stay mapped, and `_starts` has their addresses
        self._starts = np.zeros(len(contents.chunks), np.int64)

    def _chunk(self, number: int) -> _Chunk:
        if (chunk := self._open.get(number)) is None:
            name = self.contents.chunks[number]
            fetch = partial(self._pack.chunk, self.contents, number)
            fetched = _Chunk(*self._mirror.get(name.removesuffix(".zst"), fetch, lambda data: chunk_name(data) == name))
            chunk = self._open.setdefault(number, fetched)
            if not fetched.is_mapped:
                self._in_memory.add(fetched)
            elif self.fits:
                self._kept.append(fetched)
                self._starts[number] = fetched.data.ctypes.data
        self._recent.append(chunk)
        return chunk

    def _held(self, number: int) -> _Chunk | None:
        """A chunk to hold for later; or None if it is one too many of those that the mirror has no room for."""
        chunk = self._chunk(number)
        if chunk.is_mapped or len(self._in_memory) <= _MOST_IN_MEMORY:
            return chunk
        return None

    def _in_turn(self, numbers: list[int]) -> Iterator[_Chunk]:
        """Some chunks, of which a few are fetched at once."""
        if len(numbers) < 2 or all(number in self._open for number in numbers):
            yield from map(self._chunk, numbers)
            return
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            for start in range(0, len(numbers), 2 * DOWNLOADS):
                yield from threads.map(self._chunk, numbers[start : start + 2 * DOWNLOADS])

    def locate(self, shard: NDArray[np.integer], slot: NDArray[np.integer]) -> Planes:
        numbers = self.contents.chunks_of(shard, slot)
        places = (slot % self.contents.chunk_planes).astype(np.int64)
        addresses = np.asarray(self._starts[numbers], np.int64)
        memory: list[object] = [self]
        if not addresses.all():
            missing = np.unique(numbers[addresses == 0]).tolist()
            for number, chunk in zip(missing, self._in_turn(missing), strict=True):
                own = numbers == number
                if chunk.is_mapped:
                    memory.append(chunk)
                    addresses[own] = chunk.data.ctypes.data
                else:  # memory keeps the wanted planes, and not their whole chunks
                    memory.append(planes := chunk.data.reshape(-1, self._plane_bytes)[places[own]])
                    addresses[own] = planes.ctypes.data + (np.arange(len(planes)) - places[own]) * self._plane_bytes
        return Planes(addresses + places * self._plane_bytes, *self._plane, memory)

    def share(self, world_size: int) -> int:
        """How many chunks one of a machine's ranks may hold. torchrun says how many ranks a machine has."""
        return self.capacity // min(int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), world_size)

    def fetching(self, steps: Iterable[int], first: Numbers, last: Numbers, ahead: int) -> Iterator[int]:
        """Yield some rising steps. Meanwhile chunks are fetched, and held from their first step to their last.

        Args:
            steps: Such as the numbers of batches.
            first: For each chunk, the first step that needs it.
            last: The last such step, or -1.
            ahead: How many chunks are fetched before any step needs them.
        """
        wanted = np.flatnonzero((last >= 0) & (self._starts == 0))
        wanted = wanted[np.argsort(first[wanted], kind="stable")]
        due = first[wanted]
        held: dict[int, list[Future]] = {}  # by their last step
        begun = 0
        threads = ThreadPoolExecutor(DOWNLOADS, "dicomprep-chunks")
        try:
            for step in steps:
                end = int(np.searchsorted(due, step, "right")) + min(ahead, _MOST_AHEAD)
                for number in wanted[begun:end].tolist():
                    with suppress(RuntimeError):  # no thread takes work once the main one has ended
                        held.setdefault(last[number], []).append(threads.submit(self._held, number))
                begun = end
                yield step
                held.pop(step, None)  # a failure shows when the step itself asks for the chunk
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
