"""Writing a cache: one writer at a time, never among other people's files, and no other output over its own.

Nothing counts until a commit replaces the manifest.
"""

import os
import re
import shutil
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from dicomprep.cache import parquet, shards
from dicomprep.cache.manifest import NAME, PART_NAME, Manifest, Part, is_cache, shard_name, shard_number
from dicomprep.cache.parquet import FILES, NO_SHARD, index_schema
from dicomprep.cache.reader import Cache
from dicomprep.cache.snapshot import Snapshot
from dicomprep.disk import PathLike, map_file, output_path, sync
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.glossary import Record
from dicomprep.recipe import Recipe, differences

_SMALL_PART = 4096  # a commit absorbs a last part of fewer records, so that slow runs leave few parts
_PENDING = 2048  # records held as Python objects before they become an Arrow table
LOCK = ".lock"
STAGING = ".staging"
_TEMPORARY = re.compile(
    r"\.tmp-[0-9a-f]{12}-(manifest\.json|(index|files|erasures|origins)[-\w]*\.parquet|planes-\d+\.npy)(\.lock)?"
)
_HARMLESS = {LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_NO_SOURCES = ("not-dicom", "other-format", "litter")  # reasons for skips


@contextmanager
def writing(folder: Path, recipe: Recipe | None, overwrite: bool = False) -> Iterator["CacheWriter"]:
    """Yield the folder's only writer. Without a recipe, the cache must exist."""
    try:
        inspect(folder, recipe, overwrite)  # before the lock file, so that a refusal leaves no trace
        folder.mkdir(parents=True, exist_ok=True)
        held = lock(folder)
        try:
            manifest = inspect(folder, recipe, overwrite)
            if manifest is None or overwrite:
                assert recipe is not None
                old = manifest or Manifest(recipe)  # whoever was erased stays out
                manifest = Manifest(recipe, next_shard=old.next_shard, erasures=old.erasures, salt=old.salt)
                manifest.write(folder)
            writer = CacheWriter(folder, manifest)
            try:
                yield writer
            finally:
                writer.close()
        finally:
            held.release()
    except OSError as error:
        raise DicomprepError(
            f"Can't write to {folder}: {cause(error)}. What was committed is safe; "
            "once that is mended, the same command goes on from there."
        ) from error


class Log:
    """A cache table that is being written: the committed records followed by the added ones, addressed by position.

    Args:
        schema: The table's columns.
        length: How many records were committed before.
        read: Gives those records. It is called only if one is needed.
    """

    def __init__(self, schema: pa.Schema, length: int, read: Callable[[], pa.Table]) -> None:
        self.schema = schema
        self._read = cache(read)
        self._chunks: list[pa.Table] = []
        self._starts = [length]  # the place of each chunk, and then that of `_records`
        self._records: list[Record] = []
        self._saved = 0  # chunks

    @property
    def has_changes(self) -> bool:
        """Whether any record is not yet committed."""
        return bool(self._records) or self._saved < len(self._chunks)

    def __len__(self) -> int:
        return self._starts[-1] + len(self._records)

    def extend(self, records: Iterable[Record]) -> None:
        """Append some records."""
        if len(self._records) >= _PENDING:
            self._pack()
        self._records += records

    def __getitem__(self, place: int) -> Record:
        if place >= self._starts[-1]:
            return dict.fromkeys(self.schema.names) | self._records[place - self._starts[-1]]
        chunk = bisect_right(self._starts, place) - 1
        table, start = (self._read(), 0) if chunk < 0 else (self._chunks[chunk], self._starts[chunk])
        return table.slice(place - start, 1).to_pylist()[0]

    def table(self) -> pa.Table:
        """All records, also those that a later one has replaced."""
        self._pack()
        return parquet.join([self._read(), *self._chunks], self.schema)

    def take_changes(self) -> list[pa.Table]:
        """The records that were added since the last call."""
        self._pack()
        changes = self._chunks[self._saved :]
        self._saved = len(self._chunks)
        return changes

    def _pack(self) -> None:
        if self._records:
            self._chunks.append(parquet.from_records(self._records, self.schema))
            self._starts.append(self._starts[-1] + len(self._records))
            self._records = []


class CacheWriter:
    """Adds planes and records to a locked cache. Its tables show each change at once, and readers after a commit."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.recipe = manifest.recipe
        self._shard: shards.ShardWriter | None = None
        self._shard_number = 0
        self._tidy(manifest)
        self.staging = folder / STAGING
        self.staging.mkdir(exist_ok=True)
        self.before = before = Snapshot.read(folder)  #: the cache as the writer found it
        self.files = Log(FILES, len(before.files), lambda: before.files)  #: a file's last record counts
        self._index = Log(index_schema(manifest.tags), manifest.rows, lambda: before.index)
        self._places = array("q", range(manifest.rows))  # of each row's last record

    @property
    def has_changes(self) -> bool:
        """Whether any record is not yet committed."""
        return self.files.has_changes or self._index.has_changes

    def add_tags(self, tags: Collection[str]) -> None:
        """Give the index a text column for each of some DICOM keywords."""
        self.manifest.tags = list(dict.fromkeys([*self.manifest.tags, *tags]))
        self._index.schema = index_schema(self.manifest.tags)

    def row(self, row: int) -> Record:
        """A row's present index record."""
        return self._index[self._places[row]]

    def index(self) -> pa.Table:
        """The present index."""
        return parquet.latest_rows(self._index.table(), self.manifest.rows)

    def new_row(self) -> int:
        """Take the next row's number. Its record must follow."""
        self._places.append(-1)
        self.manifest.rows += 1
        return self.manifest.rows - 1

    def put_rows(self, records: Sequence[Record]) -> None:
        """Add the records of new rows, in their order, or replace those of old ones."""
        for place, record in enumerate(records, len(self._index)):
            self._places[record["row"]] = place
        self._index.extend(records)

    def retire_row(self, row: int) -> None:
        """Mark a row as stale: it keeps its number, but has no pixels any more."""
        record = self.row(row)
        if record["shard"] != NO_SHARD:
            self.put_rows([record | {"shard": NO_SHARD, "slot": 0, "flags": [*record["flags"], "stale"]}])

    def append_planes(self, planes: memoryview) -> list[tuple[int, int]]:
        """Write some planes, and return the shard and slot of each. A run never adds to an earlier run's shard."""
        size = shards.plane_bytes(self.recipe)
        most = max(shards.SHARD_BYTES // size, 1)
        places: list[tuple[int, int]] = []
        while planes:
            if self._shard and self._shard.length >= most:
                self._flush_shard()
                self._shard.close()
                self._shard = None
            if self._shard is None:
                self._shard_number = self._next_shard()
                self._shard = shards.ShardWriter(self.folder / shard_name(self._shard_number), self.recipe)
            count = min(len(planes) // size, most - self._shard.length)
            first = self._shard.append(planes[: count * size], count)
            places += zip(repeat(self._shard_number), range(first, first + count))
            planes = planes[count * size :]
        return places

    def adopt_shard(self, staged: Part) -> int:
        """Make a shard of a file that a worker wrote and synced, and return its number."""
        number = self._next_shard()
        (self.staging / staged.file).replace(self.folder / shard_name(number))
        self.manifest.shards.append(staged._replace(file=shard_name(number)))
        return number

    def repack_shard(self, part: Part, slots: np.ndarray) -> int:
        """Replace a shard by a new one that has only some of its planes, if any. Returns the new one's number."""
        number = self._next_shard()
        self.manifest.shards.remove(part)
        if slots.size:
            target = self.folder / shard_name(number)
            same = np.full(len(slots), shard_number(part))
            self.manifest.shards.append(shards.copy_planes(self.folder, [part], same, slots, target, self.recipe))
        return number

    def _next_shard(self) -> int:
        self.manifest.next_shard += 1
        return self.manifest.next_shard - 1

    def _flush_shard(self) -> None:
        if self._shard:
            part = self._shard.flush()
            self.manifest.shards = [*(p for p in self.manifest.shards if p.file != part.file), part]

    def commit(self) -> None:
        """Make all that was put so far durable and visible."""
        self._flush_shard()
        absorbed = []
        for kind, log in {"index": self._index, "files": self.files}.items():
            if not (changes := log.take_changes()):
                continue
            parts: list[Part] = getattr(self.manifest, kind)
            if parts and parts[-1].length < _SMALL_PART:
                absorbed.append(last := parts.pop())
                changes.insert(0, parquet.read_part(self.folder / last.file, last, map_file(self.folder / last.file)))
            table = parquet.join(changes, log.schema)
            parts.append(
                parquet.write_part(self.folder, kind, parquet.latest_files(table) if kind == "files" else table)
            )
            self.manifest.compact = False
        self._publish(absorbed)

    def finish(self, forget: Collection[tuple[int, str]] = ()) -> int:
        """The last commit, which leaves each table in one part, without the files in `forget`.

        Returns how many rows it has flagged "uid-conflict", which only a look at the whole index can tell.
        """
        if self.manifest.compact and not self.has_changes and not forget:
            if self.manifest != self.before.manifest:
                self._publish([])
            return 0
        files = parquet.latest_files(self.files.table())
        if forget:
            keys = zip(files["source"].to_pylist(), files["path"].to_pylist(), strict=True)
            files = files.filter([key not in forget for key in keys])
        return self.finish_with(self.index(), files)

    def finish_with(self, index: pa.Table, files: pa.Table, erasures: pa.Table | None = None) -> int:
        """The last commit, with whole tables in place of the present ones. It returns what `finish` does."""
        self._flush_shard()
        old = self.manifest.index + self.manifest.files + self.manifest.erasures
        index, conflicts = _flag_uid_conflicts(index)
        self.manifest.index = [parquet.write_part(self.folder, "index", index)]
        self.manifest.files = [parquet.write_part(self.folder, "files", files)]
        if erasures is not None:
            self.manifest.erasures = [parquet.write_part(self.folder, "erasures", erasures)]
        self.manifest.compact = True
        self._publish(old, files)
        return conflicts

    def _publish(self, replaced: list[Part], files: pa.Table | None = None) -> None:
        manifest = self.manifest
        if manifest.salt:
            sources = (self.files.table() if files is None else files)["source"]
            manifest = manifest.naming_only(set(sources.unique().to_pylist()))
        sync(self.folder)
        manifest.write(self.folder)
        for part in set(replaced) - set(self.manifest.parts):
            (self.folder / part.file).unlink(missing_ok=True)

    def close(self) -> None:
        """Drop whatever was not committed."""
        if self._shard:
            self._shard.close()
        self._tidy(Manifest.read(self.folder))

    def _tidy(self, committed: Manifest) -> None:
        sweep(self.folder, committed)
        for part in committed.shards[-1:]:
            shards.trim(self.folder, part, self.recipe)


def _flag_uid_conflicts(index: pa.Table) -> tuple[pa.Table, int]:
    """Flag the rows whose SOP Instance UID belongs to more than one cached file, and no others."""
    import pyarrow.compute as pc

    live = pc.not_equal(index["shard"], NO_SHARD)
    counts = index["sop_uid"].filter(pc.and_(live, pc.equal(index["frame"], 0))).drop_null().value_counts()
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(shared) and not pc.any(pc.equal(pc.list_flatten(index["flags"]), "uid-conflict")).as_py():
        return index, 0
    conflicts = pc.and_(live, pc.is_in(index["sop_uid"], shared)).to_pylist()
    flags = [
        [flag for flag in old if flag != "uid-conflict"] + ["uid-conflict"] * conflict
        for old, conflict in zip(index["flags"].to_pylist(), conflicts, strict=True)
    ]
    return parquet.with_columns(index, flags=flags), sum(conflicts)


def inspect(folder: Path, recipe: Recipe | None, overwrite: bool = False) -> Manifest | None:
    """The manifest of the cache in `folder`, or None if a new cache can be made there. Raises in any other case."""
    if recipe is None or (folder / NAME).exists():
        manifest = Manifest.read(folder)
        if recipe is not None and manifest.withheld is not None and not overwrite:
            raise DicomprepError(
                f"{folder} is a pseudonymised copy, into which an ingest would put identifiers. Ingest into the cache "
                "that it was copied from, and copy that again."
            )
        if recipe not in (None, manifest.recipe) and not overwrite:
            assert recipe is not None
            raise DicomprepError(
                f"{folder} holds a cache of another recipe: {differences(manifest.recipe, recipe)}. "
                "Choose another folder, use the cache's recipe, or replace it with --overwrite."
            )
        return manifest
    if folder.exists() and not folder.is_dir():
        raise DicomprepError(f"{folder} is a file. Name a new or empty folder for the cache.")
    names = sorted(os.listdir(folder)) if folder.exists() else []
    if foreign := [name for name in names if name not in _HARMLESS and not _TEMPORARY.fullmatch(name)]:
        raise DicomprepError(
            f"{folder} is not a cache and is not empty: it holds {foreign[0]!r}. Name a new or empty folder."
        )
    return None


def lock(folder: Path) -> FileLock:
    """Take the folder's lock. The system drops it when its holder dies."""
    held = FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise DicomprepError(
            f"{folder} is locked: another ingest, repair or erasure is writing to it. Wait for that to end."
        ) from None
    return held


def leftovers(folder: Path, manifest: Manifest) -> list[str]:
    """The cache's own files that the manifest doesn't name."""
    names = set(os.listdir(folder)) - {part.file for part in manifest.parts}
    return [name for name in names if PART_NAME.fullmatch(name) or _TEMPORARY.fullmatch(name)]


def sweep(folder: Path, manifest: Manifest) -> None:
    """Remove the leftovers and the scratch space. Nothing else is touched."""
    for name in leftovers(folder, manifest):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def safe_output(given: PathLike, cache: Cache | None = None, inputs: Iterable[PathLike] = ()) -> Path:
    """The path of a file to write. Raises if it is a part of any cache, a source of `cache` or one of `inputs`."""
    path = output_path(given)
    if is_cache(path.parent) and (path.name == NAME or PART_NAME.fullmatch(path.name)):
        raise SettingError(f"{path} is part of a cache. Choose another name.")
    if path.is_file():
        others = [*inputs, *(_sources_like(path, cache) if cache is not None else ())]
        if any(os.path.isfile(other) and path.samefile(other) for other in others):
            raise SettingError(f"{path} is one of the source files. Choose another name.")
    return path


def _sources_like(path: Path, cache: Cache) -> list[str]:
    """The source files that have the name or the size of a file."""
    roots = cache.sources
    size = path.stat().st_size
    return [
        os.path.join(roots[file["source"]], file["path"])
        for file in cache.files.select(["source", "path", "size", "reason"]).to_pylist()
        if file["reason"] not in _NO_SOURCES and (file["size"] == size or os.path.basename(file["path"]) == path.name)
    ]
