"""The shard store: where the planes of a cache's rows come from. Every read of a plane goes through it."""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache import shards
from dicomprep.cache.manifest import Manifest, shard_number
from dicomprep.pixels.planes import Planes

_MOST_AT_ONCE = 8192  # shards; Linux allows a process 65,530 maps


class ShardStore(Protocol):
    """The shards of one commit of a cache."""

    def locate(self, shard: NDArray[np.integer], slot: NDArray[np.integer]) -> Planes:
        """Have some planes in RAM, and say where. The answer keeps them there for as long as it lives.

        `shard` and `slot` are the index columns of rows that have pixels, in any shape. Any thread may call this.
        """


class MappedShards:
    """The .npy files in a cache's folder. They are mapped at once, since an erasure may remove them."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._recipe = recipe = manifest.recipe
        self._plane = recipe.shape, recipe.itemsize
        self._plane_bytes = np.int64(shards.plane_bytes(recipe))
        self._parts = {shard_number(part): part for part in manifest.shards}
        self._maps: dict[int, NDArray] = {}
        self._unused = set(self._parts)
        self._starts = np.zeros(max(self._parts, default=0) + 1, np.int64)  # the address of each map
        for place, (number, part) in enumerate(self._parts.items()):
            if place < _MOST_AT_ONCE:
                self._map(number)
            else:
                shards.check_size(folder, part, recipe)

    def _map(self, number: int) -> None:
        mapped = shards.map_planes(self._folder, self._parts[number], self._recipe)
        self._starts[number] = self._maps.setdefault(number, mapped).ctypes.data  # of two threads', the first

    def locate(self, shard: NDArray[np.integer], slot: NDArray[np.integer]) -> Planes:
        if self._unused:
            for number in self._unused & set(shard.ravel().tolist()):
                if number not in self._maps:
                    self._map(number)
                elif (self._folder / self._parts[number].file).exists():  # it may have been cut short since
                    shards.check_size(self._folder, self._parts[number], self._recipe)
                self._unused.discard(number)
        return Planes(self._starts[shard] + slot * self._plane_bytes, *self._plane, (self,))


def open_store(folder: Path, manifest: Manifest) -> ShardStore:
    """The store of a cache's shards. Raises if one is missing or cut short."""
    return MappedShards(folder, manifest)
