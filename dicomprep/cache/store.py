"""The shard store: where the planes of one version of a cache come from, and which of them may still be shown.

`MappedShards` is for a folder, `PackedStore` for a packed cache, and `ShardInMemory` for a few files that are scored.
A `Resident` has one of its own.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Pixels
from dicomprep.cache import shards
from dicomprep.cache.manifest import NAME, shard_number
from dicomprep.cache.snapshot import Snapshot
from dicomprep.errors import DicomprepError
from dicomprep.pixels.planes import Planes

if TYPE_CHECKING:
    from dicomprep.cache.packed.chunks import ChunkLayout

_MOST_AT_ONCE = 8192  # shards; Linux allows a process 65,530 maps


class ShardStore(Protocol):
    """The planes of one version of a cache. Any thread may use it."""

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        """Have the planes of some rows in memory, and say where. The answer keeps them there for as long as it lives.

        The rows have pixels, and may come in any shape. A row that is lost may raise an `ErasedError`.
        """

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        """For each row, whether it may no longer be shown. It is the same array for as long as nothing changes.

        With `lately`, a store for which asking is slow may repeat a recent answer.
        """

    def layout(self) -> "ChunkLayout | None":
        """The chunks that an epoch should keep to, or None if any order is as good as another."""


class NoShards:
    """The store of a cache that was opened for its tables alone."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        raise DicomprepError(f"{self._snapshot.name} was opened without its planes.")

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        return self._snapshot.is_absent

    def layout(self) -> None:
        return None


class ShardInMemory:
    """The store of a cache that has no folder: one array, with a plane for each row."""

    def __init__(self, planes: Pixels) -> None:
        self._planes = planes
        self._lost = np.zeros(len(planes), bool)

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        planes = self._planes
        _, height, width = planes.shape
        addresses = planes.ctypes.data + rows * (height * width * planes.itemsize)
        return Planes(addresses, (height, width), planes.itemsize, (planes,))

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        return self._lost

    def layout(self) -> None:
        return None


class MappedShards:
    """The .npy files in a cache's folder. They are mapped at once, since an erasure may remove them.

    It raises if one is missing or cut short.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        self._snapshot = snapshot
        self._folder = folder = Path(snapshot.path)
        self._manifest_path = os.path.join(folder, NAME)
        self._stamp: tuple[int, int] | None = None  # of the manifest, when erasures were last looked for
        self._lost: NDArray[np.bool_] | None = None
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

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        all_shards, all_slots = self._snapshot.places
        shard = all_shards[rows]
        if self._unused:
            for number in self._unused & set(shard.ravel().tolist()):
                if number not in self._maps:
                    self._map(number)
                elif (self._folder / self._parts[number].file).exists():  # it may have been cut short since
                    shards.check_size(self._folder, self._parts[number], self._recipe)
                self._unused.discard(number)
        return Planes(self._starts[shard] + all_slots[rows] * self._plane_bytes, *self._plane, (self,))

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        if self._lost is None:
            self._lost = self._snapshot.is_absent
        try:
            status = os.stat(self._manifest_path)
            if (stamp := (status.st_ino, status.st_ctime_ns)) != self._stamp:
                self._lost = self._lost | self._erased_since()
                self._stamp = stamp
        except (OSError, DicomprepError):
            # A working cache may be moved or overwritten under its readers. A release that is withdrawn must end them.
            if self._snapshot.manifest.release:
                raise DicomprepError(f"The release {self._folder} is gone or was replaced. Open it again.") from None
        return self._lost

    def _erased_since(self) -> NDArray[np.bool_]:
        current = self._snapshot
        later = Snapshot.read(self._folder)
        if later.manifest == current.manifest:
            return current.is_absent
        if current.manifest.release and not current.is_continued_by(later):
            raise DicomprepError("It holds another cache.")
        return current.erased_in(later)

    def layout(self) -> None:
        return None
