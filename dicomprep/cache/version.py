"""What an open cache shows: one version of its tables, with their planes and their stacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.manifest import Manifest
from dicomprep.cache.packed.pack import Pack, is_packed
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.stack_index import StackIndex
from dicomprep.cache.store import MappedShards, NoShards, ShardStore
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError
from dicomprep.pixels.planes import Planes


class VersionTag:
    """A key that identifies one version of a cache, for memoising results that hold for that version alone."""


class Version:
    """Tables, planes and stacks that belong together. A cache swaps them at once, so that threads never mix them."""

    def __init__(self, snapshot: Snapshot, store: ShardStore, bridge: bool) -> None:
        self.snapshot = snapshot
        self.store = store
        self.tag = VersionTag()
        self.stacks = cache(partial(StackIndex, snapshot, bridge))  #: gives them, and finds them the first time
        self._lost_stacks: tuple[NDArray[np.bool_], NDArray[np.bool_]] | None = None  # and the rows that they are for

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        """Say where the planes of some rows lie. A row that was checked before a refresh may have none now."""
        if self.snapshot.lacks_pixels:
            self.snapshot.check_rows(rows)
        return self.store.locate(rows)

    def lost(self, stacks: bool, lately: bool) -> NDArray[np.bool_]:
        """For each row, whether it may no longer be shown; with `stacks`, or any other row of its stack."""
        lost = self.store.lost(lately)
        if not stacks:
            return lost
        if self._lost_stacks is None or self._lost_stacks[0] is not lost:
            with_stacks = lost.copy()
            if (since := np.flatnonzero(lost & self.snapshot.has_pixels)).size:
                number = self.stacks().number
                with_stacks |= np.isin(number, number[since]) & self.snapshot.has_pixels
            self._lost_stacks = lost, with_stacks
        return self._lost_stacks[1]


@dataclass(frozen=True)
class Address:
    """The arguments that a `Cache` is opened with."""

    path: PathLike = field(repr=False)
    bridge: bool = False
    mirror: PathLike | None = None
    budget: int | None = None
    storage_options: Mapping[str, object] | None = field(default=None, repr=False)

    def newest(self) -> Version:
        """Open the newest version of the cache at this address."""
        if is_packed(self.path):
            from dicomprep.cache.packed.packed_store import PackedStore  # only now, since it needs POSIX

            store = PackedStore(Pack(self.path, self.storage_options), self.mirror, self.budget)
            return Version(store.snapshot, store, self.bridge)
        folder = Path(self.path)
        while True:
            snapshot = Snapshot.read(folder)
            try:
                return Version(snapshot, MappedShards(snapshot), self.bridge)
            except DicomprepError:
                if snapshot.manifest == Manifest.read(folder):  # else an erasure came in between
                    raise

    def newest_tables(self) -> Version:
        """Open only the tables of the newest version, since its planes may be damaged. Nothing is mirrored."""
        if is_packed(self.path):
            pack = Pack(self.path, self.storage_options)
            snapshot = pack.snapshot(pack.contents(), pack.table)
        else:
            snapshot = Snapshot.read(Path(self.path))
        return Version(snapshot, NoShards(snapshot), self.bridge)
