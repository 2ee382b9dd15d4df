"""Writing a cache. Nothing counts until `commit` replaces the manifest."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from dicomprep.cache import folder as folders
from dicomprep.cache import shards, tables
from dicomprep.cache.manifest import Manifest, Part, shard_name
from dicomprep.cache.records import Record
from dicomprep.cache.schema import FILES, NO_SHARD, index_schema
from dicomprep.cache.snapshot import Snapshot
from dicomprep.disk import map_file, sync
from dicomprep.errors import DicomprepError, cause
from dicomprep.recipe import Recipe

_SMALL_PART = 4096  # a commit absorbs a last part of fewer records, so that slow runs leave few parts
_PENDING = 2048  # records held as Python objects before they become an Arrow table


@contextmanager
def writing(folder: Path, recipe: Recipe | None, overwrite: bool = False) -> Iterator["CacheWriter"]:
    """The folder's one writer. Without a recipe, the cache must exist."""
    try:
        folders.inspect(folder, recipe, overwrite)  # before the lock file, so that a refusal leaves no trace
        folder.mkdir(parents=True, exist_ok=True)
        held = folders.lock(folder)
        try:
            manifest = folders.inspect(folder, recipe, overwrite)
            if manifest is None or overwrite:
                assert recipe is not None
                manifest = Manifest(recipe, next_shard=manifest.next_shard if manifest else 0)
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


class _Log:
    """Records on their way into a table."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.tables: list[pa.Table] = []

    def add(self, record: Record, schema: pa.Schema) -> None:
        self.records.append(record)
        if len(self.records) >= _PENDING:
            self.pack(schema)

    def pack(self, schema: pa.Schema) -> None:
        if self.records:
            self.tables.append(pa.Table.from_struct_array(pa.array(self.records, pa.struct(schema))))
            self.records = []


class CacheWriter:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.recipe = manifest.recipe
        self._logs = {"index": _Log(), "files": _Log()}
        self._schemas = {"index": index_schema(manifest.tags), "files": FILES}
        self._shard: shards.ShardWriter | None = None
        self._shard_number = 0
        self._tidy(manifest)
        self.staging = folder / folders.STAGING
        self.staging.mkdir(exist_ok=True)
        self.before = Snapshot(folder)  #: the cache as it was at the last `checkpoint`

    def add_tags(self, tags: Collection[str]) -> None:
        self.manifest.tags = list(dict.fromkeys([*self.manifest.tags, *tags]))
        self._schemas["index"] = index_schema(self.manifest.tags)

    def new_row(self) -> int:
        self.manifest.rows += 1
        return self.manifest.rows - 1

    def put_row(self, record: Record) -> None:
        """Add the record of a new row, or replace that of an old one."""
        self._logs["index"].add(record, self._schemas["index"])

    def retire_row(self, record: Record) -> None:
        """Keep a row's number, but serve its pixels no more."""
        if record["shard"] != NO_SHARD:
            self.put_row(record | {"shard": NO_SHARD, "slot": 0, "flags": [*record["flags"], "stale"]})

    def put_file(self, record: Record) -> None:
        self._logs["files"].add(record, FILES)

    def append_plane(self, plane: bytes) -> tuple[int, int]:
        """Write a plane, and return its shard and slot. A run never adds to an earlier run's shard."""
        if self._shard and (self._shard.length + 1) * len(plane) > shards.SHARD_BYTES:
            self._flush_shard()
            self._shard.close()
            self._shard = None
        if self._shard is None:
            self._shard_number = self._next_shard()
            self._shard = shards.ShardWriter(self.folder / shard_name(self._shard_number), self.recipe)
        return self._shard_number, self._shard.append(plane)

    def adopt_shard(self, staged: Part) -> int:
        """Make a shard of a file that a worker wrote and synced, and return its number."""
        number = self._next_shard()
        (self.staging / staged.file).replace(self.folder / shard_name(number))
        self.manifest.shards.append(staged._replace(file=shard_name(number)))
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
        for kind, log in self._logs.items():
            log.pack(self._schemas[kind])
            if not log.tables:
                continue
            parts: list[Part] = getattr(self.manifest, kind)
            if parts and parts[-1].length < _SMALL_PART:
                absorbed.append(last := parts.pop())
                log.tables.insert(0, tables.read_part(self.folder / last.file, last, map_file(self.folder / last.file)))
            table = tables.join(log.tables, self._schemas[kind])
            parts.append(tables.write_part(self.folder, kind, tables.latest_files(table) if kind == "files" else table))
            log.tables = []
            self.manifest.compact = False
        self._publish(absorbed)

    def checkpoint(self) -> None:
        """Commit, and let `before` show the result."""
        self.commit()
        self.before = Snapshot(self.folder)

    def compact(self, forget: Collection[tuple[int, str]] = ()) -> int:
        """Commit, leaving each table in one part, without the files in `forget`.

        Returns how many rows are flagged "uid-conflict", which only a look at the whole index can tell.
        """
        self.checkpoint()
        old = self.manifest.index + self.manifest.files
        index, conflicts = _flag_uid_conflicts(self.before.columns())
        self.manifest.index = [tables.write_part(self.folder, "index", index)]
        del index
        files = self.before.files
        if forget:
            keys = zip(files["source"].to_pylist(), files["path"].to_pylist(), strict=True)
            files = files.filter([key not in forget for key in keys])
        self.manifest.files = [tables.write_part(self.folder, "files", files)]
        self.manifest.compact = True
        self._publish(old)
        self.before = Snapshot(self.folder)
        return conflicts

    def _publish(self, replaced: list[Part]) -> None:
        sync(self.folder)
        self.manifest.write(self.folder)
        for part in set(replaced) - set(self.manifest.parts):
            (self.folder / part.file).unlink(missing_ok=True)

    def close(self) -> None:
        """Drop whatever was not committed."""
        if self._shard:
            self._shard.close()
        self._tidy(Manifest.read(self.folder))

    def _tidy(self, committed: Manifest) -> None:
        folders.sweep(self.folder, committed)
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
    place = index.schema.get_field_index("flags")
    return index.set_column(place, index.field(place), pa.array(flags, index.field(place).type)), sum(conflicts)
