"""The index and the file table on disk: Parquet parts, in which a later record replaces an earlier."""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from dicomprep.cache.manifest import Part
from dicomprep.disk import sync
from dicomprep.errors import DicomprepError

_GROUP = 16384  # records in a row group
_UNIQUE = {"row", "rows", "slot", "checksum", "mean", "std", "path", "sop_uid", "stamp", "digest", "identity"}


def write_part(folder: Path, kind: str, table: pa.Table) -> Part:
    """Write a table under the name of its checksum. Equal tables give equal bytes, however they are chunked."""
    temporary = folder / f".tmp-{uuid.uuid4().hex[:12]}-{kind}.parquet"
    leaves = [f.name + ".list.element" * pa.types.is_list(f.type) for f in table.schema]
    counters = [leaf for leaf in leaves if leaf in ("row", "slot", "rows.list.element")]
    with pq.ParquetWriter(
        temporary,
        table.schema,
        compression="zstd",
        use_dictionary=[leaf for leaf in leaves if leaf.split(".")[0] not in _UNIQUE],
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        write_statistics=False,
        store_schema=False,
    ) as writer:
        for start in range(0, len(table), _GROUP):
            writer.write_table(table.slice(start, _GROUP).combine_chunks())
    state = xxhash.xxh3_64()
    with temporary.open("rb") as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
    sync(temporary)
    part = Part(f"{kind}-{state.hexdigest()}.parquet", len(table), state.hexdigest())
    temporary.replace(folder / part.file)
    return part


def read_part(path: Path, part: Part, data: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
    """A table from its file's bytes, which must match the checksum."""
    if xxhash.xxh3_64_hexdigest(data.data) != part.checksum:
        raise DicomprepError(
            f"The table {path} is damaged: its checksum is wrong. Restore it, or ingest with --overwrite."
        )
    return pq.ParquetFile(pa.BufferReader(pa.py_buffer(data))).read(columns, use_threads=False)


def join(parts: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """One table from several. Parts written before a tag was asked for lack its column."""
    filled = [
        pa.Table.from_arrays(
            [part[f.name] if f.name in part.schema.names else pa.nulls(len(part), f.type) for f in schema],
            schema=schema,
        )
        for part in parts
    ]
    return pa.concat_tables(filled) if filled else pa.Table.from_batches([], schema)


def latest_rows(index: pa.Table, rows: int) -> pa.Table:
    """The last record of each row, in order of row."""
    if len(index) == rows:  # new rows are appended in order, so nothing was replaced
        return index
    last = np.zeros(rows, np.int64)
    np.maximum.at(last, integers(index["row"]), np.arange(len(index)))
    return index.take(last)


def latest_files(files: pa.Table) -> pa.Table:
    """The last record of each file, in the order in which the files first came."""
    keys = zip(files["source"].to_pylist(), files["path"].to_pylist(), strict=True)
    last = dict(zip(keys, range(len(files)), strict=True))
    return files if len(last) == len(files) else files.take(list(last.values()))


def integers(column: pa.ChunkedArray) -> np.ndarray:
    """A column without nulls. Unlike `to_numpy`, this doesn't spend half a second importing pandas."""
    chunks = [np.from_dlpack(chunk) for chunk in column.chunks if len(chunk)]
    return np.concatenate(chunks) if chunks else np.empty(0, np.int64)


def warm_up() -> None:
    """pyarrow's first conversion of Python values imports pandas, if that is installed. Get it over with."""
    pa.array([])
