"""The chunks of one upload of a packed cache: mapped from the mirror, and fetched ahead of a loader."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep.arrays import Int64s
from dicomprep.cache.packed.mirror import Bytes, Mirror
from dicomprep.cache.packed.pack import DOWNLOADS, Contents, Pack, chunk_name
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.snapshot import Snapshot
from dicomprep.pixels.planes import Planes

NO_CHUNK = -1  #: the chunk of a row whose plane an upload doesn't have
_MOST_MAPS = 32768  # Linux allows a process 65,530
_MOST_AHEAD = 16
_MOST_IN_MEMORY = 64


@dataclass(eq=False)
class _Chunk:
    """An open chunk, which counts as in use for as long as this object lives."""

    data: Bytes
    is_mapped: bool


@dataclass(eq=False)
class _Hold:
    """Keeps a chunk open for an epoch that will need it, from the moment that any thread has fetched it."""

    chunk: _Chunk | None = None


class ChunkLayout:
    """Maps the rows of an open cache to the chunks of one upload, and fetches those chunks.

    Args:
        pack: The place.
        contents: The upload's manifest.
        mirror: Keeps what was fetched.
        snapshot: The upload's tables.
        lost: For each row of an open cache that is older than the upload, whether that lacks its plane.

    Attributes:
        name: Tells this upload from others.
        count: The number of its chunks.
    """

    def __init__(
        self, pack: Pack, contents: Contents, mirror: Mirror, snapshot: Snapshot, lost: NDArray[np.bool_] | None = None
    ) -> None:
        self.contents = contents
        self.name = xxhash.xxh3_64_hexdigest("".join(contents.chunks).encode())
        self.count = len(contents.chunks)
        self._pack = pack
        self._mirror = mirror
        self._snapshot = snapshot
        self._lost = lost
        recipe = contents.manifest.recipe
        self._plane = recipe.shape, recipe.itemsize
        self._plane_bytes = np.int64(plane_bytes(recipe))
        self._bytes = sum(contents.lengths) * plane_bytes(recipe)
        self._fits = self._all_fit(mirror.room())
        self._open: WeakValueDictionary[int, _Chunk] = WeakValueDictionary()
        self._in_memory: WeakSet[_Chunk] = WeakSet()
        self._holds: WeakValueDictionary[int, _Hold] = WeakValueDictionary()
        self._recent: deque[_Chunk] = deque(maxlen=1)  # for those who read row by row
        self._kept: list[_Chunk] = []  # if all fit, they stay mapped, and `_starts` has their addresses
        self._starts = np.zeros(len(contents.chunks), np.int64)

    @cached_property
    def chunk_of_row(self) -> Int64s:
        """The number of the chunk that holds each row's plane, or `NO_CHUNK`."""
        rows = self._snapshot.live_rows
        shard, slot = self._snapshot.places
        chunks = np.full(len(shard), NO_CHUNK)
        chunks[rows] = self.contents.chunks_of(shard[rows], slot[rows])
        return chunks if self._lost is None else np.where(self._lost, NO_CHUNK, chunks[: len(self._lost)])

    def _all_fit(self, room: int) -> bool:
        return self._bytes + self._snapshot.table_bytes <= room and self.count <= _MOST_MAPS

    def room(self, world_size: int) -> tuple[bool, int]:
        """Whether the mirror now has room for all chunks, and how many of the largest one rank may hold.

        A machine's ranks share the room. torchrun says how many those are.
        """
        room = self._mirror.budget if self._starts.all() else self._mirror.room()
        self._fits = self._all_fit(room)
        largest = max(self.contents.lengths, default=1) * int(self._plane_bytes)
        capacity = min(max(room - self._snapshot.table_bytes, 0) // largest, _MOST_MAPS)
        return self._fits, capacity // min(int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), world_size)

    def _chunk(self, number: int) -> _Chunk:
        if (chunk := self._open.get(number)) is None:
            name = self.contents.chunks[number]
            fetch = partial(self._pack.chunk, self.contents, number)
            fetched = _Chunk(*self._mirror.get(name.removesuffix(".zst"), fetch, lambda data: chunk_name(data) == name))
            chunk = self._open.setdefault(number, fetched)
            if not fetched.is_mapped:
                self._in_memory.add(fetched)
            elif self._fits:
                self._kept.append(fetched)
                self._starts[number] = fetched.data.ctypes.data
        if (hold := self._holds.get(number)) and (chunk.is_mapped or len(self._in_memory) <= _MOST_IN_MEMORY):
            hold.chunk = chunk
        self._recent.append(chunk)
        return chunk

    def _fetch_ahead(self, number: int, hold: _Hold) -> None:
        """Fetch a chunk. Taking its hold keeps a chunk that a step has fetched meanwhile from being fetched again."""
        if hold.chunk is None:
            self._chunk(number)

    def _in_turn(self, numbers: list[int]) -> Iterator[_Chunk]:
        """Some chunks, of which a few are fetched at once."""
        if len(numbers) < 2 or all(number in self._open for number in numbers):
            yield from map(self._chunk, numbers)
            return
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            for start in range(0, len(numbers), 2 * DOWNLOADS):
                yield from threads.map(self._chunk, numbers[start : start + 2 * DOWNLOADS])

    def locate(self, rows: Int64s) -> Planes:
        """Say where the planes of some rows lie, fetching the chunks that the mirror lacks."""
        numbers = self.chunk_of_row[rows]
        places = (self._snapshot.places[1][rows] % self.contents.chunk_planes).astype(np.int64)
        addresses = np.asarray(self._starts[numbers], np.int64)
        memory: list[object] = [self]
        if not addresses.all():
            missing = np.unique(numbers[addresses == 0]).tolist()
            for number, chunk in zip(missing, self._in_turn(missing), strict=True):
                in_chunk = numbers == number
                if chunk.is_mapped:
                    memory.append(chunk)
                    addresses[in_chunk] = chunk.data.ctypes.data
                else:  # memory keeps the wanted planes, and not their whole chunks
                    memory.append(planes := chunk.data.reshape(-1, self._plane_bytes)[places[in_chunk]])
                    addresses[in_chunk] = (
                        planes.ctypes.data + (np.arange(len(planes)) - places[in_chunk]) * self._plane_bytes
                    )
        return Planes(addresses + places * self._plane_bytes, *self._plane, memory)

    def fetching(self, steps: Iterable[int], first: Int64s, last: Int64s, ahead: int, lead: int) -> Iterator[int]:
        """Yield some rising steps. Meanwhile chunks are fetched, and held from their first step to their last.

        Args:
            steps: Such as the numbers of batches.
            first: For each chunk, the first step that needs it.
            last: The last such step, or -1.
            ahead: How many chunks are fetched before any step needs them.
            lead: How many further steps may be under way once one is yielded.
        """
        wanted = np.flatnonzero((last >= 0) & (self._starts == 0))
        wanted = wanted[np.argsort(first[wanted], kind="stable")]
        due = first[wanted]
        held: dict[int, list[_Hold]] = {}  # by their last step
        begun = 0
        threads = ThreadPoolExecutor(DOWNLOADS, "dicomprep-chunks")
        try:
            for step in steps:
                needed, under_way = np.searchsorted(due, [step, step + lead], "right").tolist()
                end = max(needed + min(ahead, _MOST_AHEAD), under_way)
                for number in wanted[begun:end].tolist():
                    hold = self._holds.setdefault(number, _Hold())
                    held.setdefault(last[number], []).append(hold)
                    with suppress(RuntimeError):  # no thread takes work once the main one has ended
                        threads.submit(self._fetch_ahead, number, hold)
                begun = end
                yield step
                held.pop(step, None)  # a failure shows when the step itself asks for the chunk
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
