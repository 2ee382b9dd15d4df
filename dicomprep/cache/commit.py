"""What an open cache shows: one commit's tables, planes and stacks, from a folder or from a packed cache."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep.cache.manifest import NAME, Manifest, Part
from dicomprep.cache.packed.pack import Contents, Pack, is_packed
from dicomprep.cache.shards import HEADER_BYTES, plane_bytes
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.stack_index import StackIndex
from dicomprep.cache.store import open_store
from dicomprep.cache.tables import NO_SHARD
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError
from dicomprep.pixels.planes import Planes

LOOK_AFTER = 5.0  # seconds, at least, between two looks at a packed cache's manifest
_IDLE_PER_LOOK = 100  # times as long as the last look took


@dataclass(frozen=True)
class Opening:
    """The arguments that a `Cache` was opened with."""

    path: PathLike = field(repr=False)
    bridge: bool = False
    mirror: PathLike | None = None
    budget: int | None = None
    storage_options: Mapping[str, object] | None = field(default=None, repr=False)

    def commit(self) -> "Commit":
        """The newest commit."""
        return PackedCommit(self) if is_packed(self.path) else Commit(Path(self.path), self.bridge)


class Commit(Snapshot):
    """A snapshot with its shards and its stacks. A cache swaps all three at once, so that threads never mix them."""

    def __init__(self, folder: Path, bridge: bool) -> None:
        while True:
            super().__init__(folder)
            try:
                self.store = open_store(folder, self.manifest)
                break
            except DicomprepError:
                if self.manifest == Manifest.read(folder):  # else an erasure came in between
                    raise
        self.path: Path | str = folder
        self._bridge = bridge
        self._stamp: tuple[int, int] | None = None  # of the manifest, when erasures were last looked for
        self._erased: dict[bool, NDArray[np.bool_]] = {}

    def erased(self, stacks: bool) -> NDArray[np.bool_]:
        """For each row, whether it is absent or a later commit has erased it; with `stacks`, or any of its stack."""
        with suppress(OSError, DicomprepError):  # an open cache may have been moved or deleted
            self._look_for_erasures()
        known = self._erased or {False: self.is_absent}
        if stacks not in known:
            lost = np.flatnonzero(known[False] & (self.places[0] != NO_SHARD))
            mask = known[False].copy()
            if lost.size:
                mask[self.stacks.whole_stacks(lost)] = True
            known[True] = mask
        return known[stacks]

    def _look_for_erasures(self) -> None:
        status = os.stat(os.path.join(self.folder, NAME))
        if (stamp := (status.st_ino, status.st_ctime_ns)) != self._stamp:
            self._erased = {False: self._erased_by(Snapshot(self.folder))}
            self._stamp = stamp

    def _erased_by(self, later: Snapshot) -> NDArray[np.bool_]:
        erased = self._erased.get(False, self.is_absent).copy()
        if later.manifest.index != self.manifest.index:
            rows = np.flatnonzero(later.is_absent[: self.manifest.rows])
            erased[rows[later.identities[rows] == self.identities[rows]]] = True
        return erased

    def size(self) -> int:
        """The bytes that the cache takes in a folder, unpacked."""
        planes = sum(part.length for part in self.manifest.shards) * plane_bytes(self.manifest.recipe)
        return planes + HEADER_BYTES * len(self.manifest.shards) + sum(map(len, self._data.values()))

    @cached_property
    def stacks(self) -> StackIndex:
        return StackIndex(self, self._bridge)

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        shard, slot = self.places
        if self._has_stale_rows:  # a row that was checked before a refresh may be stale now
            self.check_rows(rows)
        return self.store.locate(shard[rows], slot[rows])

    @cached_property
    def _has_stale_rows(self) -> bool:
        return len(self.live_rows) < self.manifest.rows


class PackedCommit(Commit):
    """A commit of a packed cache. An upload deletes chunks, so once a later commit is seen, planes come from that."""

    def __init__(self, opening: Opening, contents: Contents | None = None) -> None:
        from dicomprep.cache.packed.chunks import ChunkStore  # only now, since they need POSIX
        from dicomprep.cache.packed.mirror import Mirror

        self._opening = opening
        self.pack = Pack(opening.path, opening.storage_options)
        self.path = self.pack.path
        self.name = str(self.path)
        self.contents = contents or self.pack.contents()
        self.manifest = self.contents.manifest
        self._mirror = Mirror(opening.mirror, opening.budget, self.name)
        self._mirror.keep_only({name.removesuffix(".zst") for name in self.contents.files})
        self.folder = self._mirror.folder
        self._data = {part.file: self._table(part) for part in self.manifest.tables}
        room = self._mirror.budget - sum(map(len, self._data.values()))
        self.store: ChunkStore = ChunkStore(self.pack, self.contents, self._mirror, room)
        self._bridge = opening.bridge
        self._erased = {}
        self._later: PackedCommit | None = None
        self._next_look = time.monotonic() + LOOK_AFTER

    def _table(self, part: Part) -> NDArray[np.uint8]:
        fetch = partial(self.pack.table, part)
        return self._mirror.get(part.file, fetch, lambda data: xxhash.xxh3_64_hexdigest(data.data) == part.checksum)[0]

    @property
    def newest(self) -> "PackedCommit":
        """The last commit that was seen."""
        return self._later or self

    def _look_for_erasures(self) -> None:
        started = time.monotonic()
        if started >= self._next_look:
            try:
                self._follow()
            finally:
                self._next_look = started + max(LOOK_AFTER, _IDLE_PER_LOOK * (time.monotonic() - started))

    def _follow(self) -> None:
        if (contents := self.pack.contents()) != self.newest.contents:
            later = PackedCommit(self._opening, contents)
            rows = self.described_rows
            if later.manifest.rows < self.manifest.rows or (later.identities[rows] != self.identities[rows]).any():
                raise DicomprepError(f"{self.name} now holds another cache. Open it again.")
            self._erased = {False: self._erased_by(later)}
            self._later = later
            self.store = later.store  # which lets go of the old chunks

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        tried = self.newest
        try:
            return Commit.locate(tried, rows)
        except DicomprepError:
            self._follow()
            if self.newest is tried:
                raise
        return Commit.locate(self.newest, rows)

    def chunks_of(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The number of the chunk that holds each of some rows."""
        shard, slot = self.newest.places
        return self.newest.contents.chunks_of(shard[rows], slot[rows])
