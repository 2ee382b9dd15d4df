"""An epoch on a packed cache: which chunks its samples need, how many it may mix, and when each is fetched."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dicomprep.arrays import Int64s
from dicomprep.batches.order import Chunks
from dicomprep.batches.samplers import Samples

if TYPE_CHECKING:
    from dicomprep.cache.packed.chunks import ChunkLayout

_FIRST_WINDOW = 256  # chunks, at most, in the first epoch; a wider window would be slow to start


class ChunkStream:
    """Plans and prefetches the chunks of a packed cache that a loader's samples need, for one of `world_size` ranks.

    Attributes:
        window: How many chunks the mirror lets a rank mix at a time; 0 if it has room for all that the rank needs.
    """

    def __init__(self, layout: "ChunkLayout", samples: Samples, world_size: int) -> None:
        self._layout = layout
        self._samples = samples
        self._world_size = world_size
        self._count = count = max(layout.count, 1)
        self._chunks = layout.chunk_of_row[samples.rows].clip(0)  # a row that has just been lost is never read
        self._homes = np.full(samples.owners.max() + 1, count)  # of each unit
        np.minimum.at(self._homes, samples.owners, self._chunks)
        pairs = np.unique(self._homes[samples.owners] * count + self._chunks)
        self._widths = np.bincount(pairs // count, minlength=count)
        self._needed = -(-len(np.unique(self._chunks)) // world_size)
        self.measure_room()

    def measure_room(self) -> None:
        """Set the window by the room that the mirror has now."""
        fits, self._room = self._layout.room(self._world_size)
        self.window = 0 if fits or self._needed + 2 <= self._room else max(self._room // 2, 1)

    def chunks(self, epoch: int, window: int) -> Chunks:
        """The `Chunks` that order an epoch.

        The first epoch has a window even if all chunks fit, so that its first batch needs only a few.
        """
        if not window and not epoch:
            window = min(-(-self._needed // 4), _FIRST_WINDOW)
        return Chunks(self._homes[self._samples.units], self._widths, window or None)

    def fetching(self, batches: list[Int64s], numbers: range, prefetch: int) -> Iterator[int]:
        """Yield the numbers of some batches while their chunks are fetched. `prefetch` batches are made ahead."""
        if not numbers:
            return iter(())
        steps = np.repeat(numbers, [len(batches[number]) for number in numbers])
        units = self._samples.units[np.concatenate(batches[numbers.start :])]
        spans = []
        for extreme, never in ((np.minimum, numbers.stop), (np.maximum, -1)):
            of_units, of_chunks = np.full(len(self._homes), never), np.full(self._count, never)
            extreme.at(of_units, units, steps)
            extreme.at(of_chunks, self._chunks, of_units[self._samples.owners])
            spans.append(of_chunks)
        return self._layout.fetching(numbers, spans[0], spans[1], max(self._room // 3, 1), prefetch)
