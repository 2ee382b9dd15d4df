"""Reading small local files in two steps: first the heads of several, and then each whole, into the same memory.

That memory stays in the CPU's caches, and meanwhile the disk has several files to work on.
"""

import os
from typing import NamedTuple

import numpy as np

from dicomprep.readers.blob import WORTH_MAPPING
from dicomprep.sources.items import Item

_CACHE_LINE = 64


class Peeked(NamedTuple):
    """An open file, and its first bytes."""

    descriptor: int
    head: bytes


def can_peek(item: Item) -> bool:
    return item.size < WORTH_MAPPING and item.is_local_file


class Peeker:
    """Opens files, which stay open until `close`."""

    def __init__(self) -> None:
        room = np.empty(WORTH_MAPPING + 2 * _CACHE_LINE, np.uint8)
        self._room = room.data[-room.ctypes.data % _CACHE_LINE :]
        self._descriptors: list[int] = []

    def peek(self, item: Item, length: int) -> Peeked:
        descriptor = os.open(item.url, os.O_RDONLY)
        self._descriptors.append(descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
        return Peeked(descriptor, os.read(descriptor, length))

    def read(self, peeked: Peeked, most: int, aligned: int) -> memoryview:
        """Up to `most` bytes of the file, good until the next call. The byte at `aligned` begins a cache line."""
        room = self._room[-aligned % _CACHE_LINE :][:most]
        return room[: os.preadv(peeked.descriptor, [room], 0)].toreadonly()

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
