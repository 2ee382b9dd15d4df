"""Writing a copy of a cache, to a folder or as a pack. The manifest comes last, so an interrupted copy is no cache."""

import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dicomprep.arrays import Booleans, Rows
from dicomprep.cache import parquet, shards
from dicomprep.cache.incomplete import with_losses_flagged
from dicomprep.cache.manifest import NAME, PACKED, WITHHELD, Manifest, Part, Release, is_cache, shard_name, shard_number
from dicomprep.cache.packed.pack import Pack, is_packed
from dicomprep.cache.packed.upload import PackUpload
from dicomprep.cache.reader import Cache, CacheTables, snapshot_of
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.writer import LOCK, lock, sweep
from dicomprep.disk import PathLike, output_path, replacing, sync
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.glossary import LEFT_OUT
from dicomprep.recipe import Recipe
from dicomprep.urls import is_url

_UNFINISHED = ".unfinished-copy"  # marks a folder whose first copy may start over
_UNPACKED_AT_ONCE = 32 << 20
_THREADS = 2  # so that one shard is copied while the last goes to the disk


class CopyTarget(Protocol):
    """The destination that a copy is written to: a folder or a pack. Opening it changes nothing.

    Attributes:
        path: Its folder or URL.
        before: The cache that is there already, if any.
    """

    @property
    def path(self) -> Path | str: ...

    before: Cache | None

    def has(self, name: str) -> bool:
        """Whether the destination has a file of this name."""

    def writing(self, has_erasures: bool) -> AbstractContextManager[None]:
        """The block in which the calls below are made. `has_erasures` says that old files may hold what was erased."""

    def add_shard(self, name: str, source: Cache, rows: Rows, existing: Part | None) -> Part:
        """Write the planes of some rows as a shard. `existing` is the one of `before` that has the very same."""

    def put(self, name: str, data: bytes) -> None:
        """Write a table or an included file, whole or not at all."""

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest."""


class Draft(NamedTuple):
    """The planned contents of a copy: its manifest, tables and shards."""

    manifest: Manifest  #: which doesn't name its files yet
    tables: dict[str, pa.Table]  #: by their kind
    shards: dict[int, Rows]  #: by each shard's number, the source's rows in the order of their slots
    existing: dict[int, Part]  #: those shards that the target has already


def open_target(
    output: PathLike, pack: bool, recipe: Recipe, storage_options: Mapping[str, object] | None
) -> CopyTarget:
    """Open the destination of a copy. Raises if it holds anything but a cache."""
    if is_url(os.fspath(output)):
        return PackUpload(output, recipe, storage_options)
    folder = output_path(output).absolute()
    return PackUpload(folder, recipe, storage_options) if pack else _Folder(folder, recipe)


def draft_subset(source: Cache, chosen: Booleans, is_whole: bool, target: CopyTarget) -> Draft:
    """Plan a copy whose rows keep their numbers. With `is_whole`, it keeps the records of all files too."""
    snapshot = snapshot_of(source)
    if target.before is not None:
        _check_follows(snapshot, chosen, target)
    manifest = replace(snapshot.manifest, compact=True)
    shard, slot = (column.copy() for column in snapshot.places)
    by_shard = shards.rows_by_shard(np.where(chosen, shard, parquet.NO_SHARD), slot)
    for rows in by_shard.values():
        slot[rows] = np.arange(len(rows))
    index = parquet.with_columns(snapshot.index, slot=slot)
    files = snapshot.files
    if not is_whole:
        index = with_losses_flagged(index, source)
        index = parquet.without_rows(index, ~chosen & ~snapshot.is_absent, LEFT_OUT, snapshot.lineage)
        gave_rows = parquet.files_with_rows(files, chosen)
        files = files.filter(gave_rows | parquet.copies_of(files, gave_rows))
        manifest = manifest.naming_only(set(files["source"].unique().to_pylist()))
    found = {"index": index, "files": files}
    if manifest.salt:
        found["erasures"] = snapshot.erasures
    if manifest.release:
        found["origins"] = pa.table([snapshot.lineage], schema=parquet.ORIGINS)
    in_order = {number: by_shard[number] for number in map(shard_number, manifest.shards) if number in by_shard}
    return Draft(manifest, found, in_order, {})


def _check_follows(source: Snapshot, chosen: Booleans, target: CopyTarget) -> None:
    """Raise unless a copy whose rows keep their numbers may replace the cache at the destination."""
    assert target.before is not None
    before = snapshot_of(target.before)
    rows = slice(before.manifest.rows)
    if not is_packed(target.path):
        problem = "exists and is not empty"
    elif (before.manifest.withheld is None) != (source.manifest.withheld is None):
        problem = "is not pseudonymised, unlike this copy" if before.manifest.withheld is None else "is pseudonymised"
    elif not before.is_continued_by(source):
        problem = "holds another cache, or a later state of this one"
    elif (before.flagged_erased & chosen[rows]).any():
        problem = "has had rows erased that this copy would bring back"
    elif (before.has_pixels & source.has_pixels[rows] & ~chosen[rows]).any():
        problem = "has rows that this copy leaves out"
    else:
        return
    raise SettingError(f"{target.path} {problem}. Name a new place, so that nothing is overwritten.")


def draft_release(
    source: Cache,
    originals: Rows,
    index: pa.Table,
    files: pa.Table,
    origins: NDArray[np.uint64],
    release: Release,
    withheld: list[str],
    target: CopyTarget,
) -> Draft:
    """Plan the shards and tables of a release, whose rows are renumbered.

    Each shard has a fixed range of those numbers, so that a later copy writes only the shards that change.

    Args:
        source: The cache that has the planes.
        originals: For each row of the copy, its row in the source.
        index: The copy's, in which only the rows without pixels have their final shard.
        files: The copy's file table.
        origins: Of each row.
        release: What the copy says about itself.
        withheld: The columns that it lacks.
        target: Its place.
    """
    before = None if target.before is None else snapshot_of(target.before)
    sources = [WITHHELD] * (parquet.integers(files["source"]).max(initial=0) + 1)
    tags = [name for name in index.column_names if name not in parquet.INDEX.names]
    manifest = Manifest(source.recipe, len(index), compact=True, tags=tags, sources=sources, withheld=withheld)
    manifest.release = release
    found = {"index": index, "files": files, "origins": pa.table([origins], schema=parquet.ORIGINS)}
    if before is not None:
        manifest.next_shard = before.manifest.next_shard
        manifest.salt = before.manifest.salt  # whoever was erased from the copy itself stays out
        found |= {"erasures": before.erasures} if manifest.salt else {}
    shard, slot = (parquet.integers(index[name]).copy() for name in ("shard", "slot"))
    ranges = np.arange(len(index)) // max(shards.SHARD_BYTES // shards.plane_bytes(source.recipe), 1)
    checksums = parquet.integers(index["checksum"])
    by_shard = {}
    existing = {}
    for rows in shards.rows_by_shard(np.where(shard == parquet.NO_SHARD, shard, ranges), ranges).values():
        if part := before and _same_shard(before, rows, checksums[rows]):
            number = shard_number(part)
            existing[number] = part
        else:
            number = manifest.next_shard
            manifest.next_shard += 1
        by_shard[number] = originals[rows]
        shard[rows] = number
        slot[rows] = np.arange(len(rows))
    found["index"] = parquet.with_columns(index, shard=shard, slot=slot)
    return Draft(manifest, found, by_shard, existing)


def _same_shard(before: Snapshot, rows: Rows, checksums: NDArray[np.uint64]) -> Part | None:
    """The shard of an earlier copy that holds just these planes of these rows, if there is one."""
    if rows[-1] >= before.manifest.rows or not np.array_equal(before.checksums[rows], checksums):
        return None
    shard, slot = (column[rows] for column in before.places)
    if (shard != shard[0]).any() or (slot != np.arange(len(rows))).any():
        return None
    return next((p for p in before.manifest.shards if (shard_number(p), p.length) == (shard[0], len(rows))), None)


def write_copy(draft: Draft, source: Cache, target: CopyTarget, included: Collection[str]) -> None:
    """Write the shards, meanwhile the tables, and then the manifest. The files that it includes are still to follow."""
    manifest = replace(draft.manifest, index=[], files=[], erasures=[], origins=[], included=list(included))
    threads = ThreadPoolExecutor(_THREADS)
    try:
        written = [
            threads.submit(target.add_shard, shard_name(number), source, rows, draft.existing.get(number))
            for number, rows in draft.shards.items()
        ]
        encoded = {kind: parquet.encode_part(kind, table) for kind, table in draft.tables.items()}
        manifest.shards = [part.result() for part in written]
    finally:
        threads.shutdown(cancel_futures=True)
    for kind, (part, data) in encoded.items():
        target.put(part.file, data)
        setattr(manifest, kind, [part])
    target.commit(manifest)


def read_included(cache: Cache, name: str) -> bytes | None:
    """The bytes of a file that a copy includes, or None if it is missing."""
    return Pack(cache.address.path, cache.address.storage_options).read(name)


class _Folder:
    """A folder that takes a plain copy. It is new, empty, or holds an earlier one."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.path = folder
        self._recipe = recipe
        if is_cache(folder, PACKED):
            raise SettingError(f"{folder} holds a packed cache. To bring that up to date, copy with --pack.")
        self.before: Cache | None = CacheTables(folder) if is_cache(folder) else None
        if self.before is None and folder.exists():
            names = {path.name for path in folder.iterdir()} - {LOCK} if folder.is_dir() else {folder.name}
            if NAME in names or (names and _UNFINISHED not in names):
                raise SettingError(
                    f"{folder} exists and is not empty. Name a new folder, so that nothing is overwritten."
                )

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _committed(self) -> Manifest | None:
        return Manifest.read(self.path) if self.has(NAME) else None

    @contextmanager
    def writing(self, has_erasures: bool) -> Iterator[None]:
        """A block for writing the copy. If it fails, the files that it has not committed are removed."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with lock(self.path):
                if self._committed() != (None if self.before is None else snapshot_of(self.before).manifest):
                    raise DicomprepError(f"Another program has just written to {self.path}. Copy again.")
                (self.path / _UNFINISHED).touch()
                sync(self.path)
                try:
                    sweep(self.path, self._committed() or Manifest(self._recipe))
                    yield
                finally:
                    sweep(self.path, self._committed() or Manifest(self._recipe))
                    (self.path / _UNFINISHED).unlink()
        except OSError as error:
            raise DicomprepError(f"Can't copy to {self.path}: {cause(error)}.") from error

    def add_shard(self, name: str, source: Cache, rows: Rows, existing: Part | None) -> Part:
        if existing and self.has(name):
            return existing
        snapshot = snapshot_of(source)
        if not is_packed(source.path):
            shard, slot = (column[rows] for column in snapshot.places)
            parts = snapshot.manifest.shards
            return shards.copy_planes(Path(source.path), parts, shard, slot, self.path / name, self._recipe)
        step = -(-_UNPACKED_AT_ONCE // shards.plane_bytes(self._recipe))
        planes = np.empty((step, *self._recipe.shape), self._recipe.dtype)
        with closing(shards.ShardWriter(self.path / name, self._recipe)) as writer:
            for start in range(0, len(rows), step):
                some = rows[start : start + step]
                writer.append(source.take(some, planes[: len(some)]).data, len(some))
            return writer.flush()

    def put(self, name: str, data: bytes) -> None:
        with replacing(self.path / name) as temporary:
            temporary.write_bytes(data)

    def commit(self, manifest: Manifest) -> None:
        sync(self.path)
        manifest.write(self.path)
