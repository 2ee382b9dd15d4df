"""The tables of a cache: their columns, which docs/cache-format.md explains, and their Parquet parts.

In a table of several parts, a later record replaces an earlier one.
"""

import io
import uuid
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from dicomprep.cache.erasures import Patient
from dicomprep.cache.manifest import Part
from dicomprep.disk import sync
from dicomprep.errors import DicomprepError
from dicomprep.glossary import OF_FAILED_FILES, Record

_TEXT = pa.string()
_INT = pa.int32()
_REAL = pa.float64()

#: One record for each row.
INDEX = pa.schema(
    {
        "row": pa.int64(),
        "source": _INT,
        "path": _TEXT,
        "frame": _INT,
        "patient_id": _TEXT,
        "study_uid": _TEXT,
        "series_uid": _TEXT,
        "sop_uid": _TEXT,
        "frame_of_reference_uid": _TEXT,
        "instance_number": pa.int64(),
        "modality": _TEXT,
        "body_part": _TEXT,
        "view_position": _TEXT,
        "laterality": _TEXT,
        "encoding": _TEXT,
        "source_height": _INT,
        "source_width": _INT,
        "spacing_y": _REAL,
        "spacing_x": _REAL,
        "slice_thickness": _REAL,
        "position": pa.list_(_REAL),
        "orientation": pa.list_(_REAL),
        "echo": pa.int64(),
        "echo_time": _REAL,
        "time_point": _REAL,
        "acquisition": pa.int64(),
        "component": _TEXT,
        "frame_type": _TEXT,
        "diffusion": _TEXT,
        "acquired": _REAL,
        "trigger_time": _REAL,
        "reference_time": _REAL,
        "window_rule": _TEXT,
        "window_low": _REAL,
        "window_high": _REAL,
        "inverted": pa.bool_(),
        "crop_x0": _REAL,
        "crop_y0": _REAL,
        "crop_x1": _REAL,
        "crop_y1": _REAL,
        "scale_x": _REAL,
        "scale_y": _REAL,
        "pad_x": _INT,
        "pad_y": _INT,
        "flipped": pa.bool_(),
        "flipped_y": pa.bool_(),
        "transposed": pa.bool_(),
        "mean": pa.float32(),
        "std": pa.float32(),
        "flags": pa.list_(_TEXT),
        "repairs": _TEXT,
        "shard": _INT,
        "slot": _INT,
        "checksum": pa.uint64(),
        "revision": _INT,
        "first_checksum": pa.uint64(),
        "issuer": _TEXT,
        "stack_id": _TEXT,
        "age": _REAL,
        "sex": _TEXT,
        "study_date": pa.date32(),
        "manufacturer": _TEXT,
        "model": _TEXT,
        "series_description": _TEXT,
        "sop_class": _TEXT,
        "frame_time": _REAL,
        "padding": pa.float32(),
        "inner_mean": pa.float32(),
        "inner_std": pa.float32(),
        "series_day": _INT,
    }
)

#: One record for each input file, cached or not.
FILES = pa.schema(
    {
        "source": _INT,
        "path": _TEXT,
        "reason": _TEXT,
        "detail": _TEXT,
        "duplicate_of": pa.int64(),
        "rows": pa.list_(pa.int64()),
        "size": pa.int64(),
        "stamp": pa.int64(),
        "digest": pa.uint64(),
        "identity": pa.uint64(),
        "settings": pa.uint64(),
        "rules": _INT,
        "pixels_start": pa.int64(),
        "pixels_end": pa.int64(),
        "corrupt_archive": pa.bool_(),
        "patient": pa.uint64(),
        "frames": pa.int64(),
        "localizer": pa.bool_(),
    }
    | dict.fromkeys(OF_FAILED_FILES, _TEXT)
)

#: One record for each token by which an erased patient or image is known again.
ERASURES = pa.schema({"token": pa.uint64(), "patient": pa.uint64(), "identity": pa.uint64()})

#: In a release, one record for each row: a hash of its original's number and identity, made with the key.
ORIGINS = pa.schema({"origin": pa.uint64()})

#: Rises with each release that reads some files differently. A file's record holds it; an empty one stands for 1.
RULES = 6
#: Files that were read under earlier rules than these never have the flag "recognizable".
RECOGNIZABLE_SINCE = 5
#: Files that were read under earlier rules than these have no `padding`, whatever their pixels.
PADDING_SINCE = 5
#: Files that were read under earlier rules than these have no `series_day`.
SERIES_DAY_SINCE = 5
#: The columns that are null for files which were read under earlier rules than these.
ADDED_BY_RULES = dict.fromkeys(
    ("issuer", "age", "sex", "study_date", "manufacturer", "model", "series_description", "sop_class", "patient"), 4
)
NO_SHARD = -1  # the `shard` of a row without pixels
_GROUP = 16384  # records in a row group
_UNIQUE = {"row", "rows", "slot", "checksum", "mean", "std", "path", "sop_uid", "stamp", "digest", "identity", "origin"}


def index_schema(tags: Iterable[str]) -> pa.Schema:
    """The index with a text column for each DICOM keyword that the user asked for."""
    return pa.schema([*INDEX, *(pa.field(tag, _TEXT) for tag in tags)])


def tags_hash(tags: Iterable[str]) -> int:
    """The hash that a file's record stores of the tags that the file was read with."""
    return xxhash.xxh3_64_intdigest(ascii(tuple(tags)).encode())


def encode_part(kind: str, table: pa.Table) -> tuple[Part, bytes]:
    """A table as Parquet, named after its checksum. Equal tables give equal bytes, however they are chunked."""
    file = io.BytesIO()
    leaves = [f.name + ".list.element" * pa.types.is_list(f.type) for f in table.schema]
    counters = [leaf for leaf in leaves if leaf in ("row", "slot", "rows.list.element")]
    with pq.ParquetWriter(
        file,
        table.schema,
        compression="zstd",
        use_dictionary=[leaf for leaf in leaves if leaf.split(".")[0] not in _UNIQUE],
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        write_statistics=False,
        store_schema=False,
    ) as writer:
        for start in range(0, len(table), _GROUP):
            writer.write_table(table.slice(start, _GROUP).combine_chunks())
    data = file.getvalue()
    checksum = xxhash.xxh3_64_hexdigest(data)
    return Part(f"{kind}-{checksum}.parquet", len(table), checksum), data


def write_part(folder: Path, kind: str, table: pa.Table) -> Part:
    """Write a table into a cache's folder, whole or not at all."""
    part, data = encode_part(kind, table)
    temporary = folder / f".tmp-{uuid.uuid4().hex[:12]}-{kind}.parquet"
    temporary.write_bytes(data)
    sync(temporary)
    temporary.replace(folder / part.file)
    return part


def read_part(path: Path | str, part: Part, data: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
    """A table from its file's bytes, which must match the checksum."""
    if xxhash.xxh3_64_hexdigest(data.data) != part.checksum:
        raise DicomprepError(
            f"The table {path} is damaged: its checksum is wrong. Restore it, or ingest with --overwrite."
        )
    return pq.ParquetFile(pa.BufferReader(pa.py_buffer(data))).read(columns, use_threads=False)


def from_records(records: Iterable[Record], schema: pa.Schema) -> pa.Table:
    """A table of some records, with nulls for what they lack.

    Neighbours mostly have the same keys, and then none is looked up.
    """
    columns: dict[str, list] = {name: [] for name in schema.names}
    for names, alike in groupby(records, tuple):
        lines = [record.values() for record in alike]
        present = dict(zip(names, zip(*lines, strict=True), strict=True))
        nulls = [None] * len(lines)
        for name, column in columns.items():
            column += present.get(name, nulls)
    return pa.Table.from_arrays(list(map(pa.array, columns.values(), schema.types)), schema=schema)


def join(parts: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """One table from several. Parts written before a tag was asked for lack its column."""
    filled = []
    for part in parts:
        present = set(part.schema.names)
        columns = [part[f.name] if f.name in present else pa.nulls(len(part), f.type) for f in schema]
        filled.append(pa.Table.from_arrays(columns, schema=schema))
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


def with_columns(table: pa.Table, **columns: object) -> pa.Table:
    """A table in which some columns have other values, of the same type."""
    for name, values in columns.items():
        field = table.field(name)
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, field.type)
        table = table.set_column(table.schema.get_field_index(name), field, array.cast(field.type))
    return table


def without_rows(index: pa.Table, chosen: np.ndarray, flag: str, lineage: np.ndarray) -> pa.Table:
    """An index in which the chosen rows have nothing left but their number, a flag, and their `Snapshot.lineage`."""
    import pyarrow.compute as pc

    if not chosen.any():
        return index
    mask = pa.array(chosen)
    left = dict.fromkeys(index.schema.names) | absent_record(0, 0, flag)
    columns = {f.name: pc.if_else(mask, pa.scalar(left[f.name], f.type), index[f.name]) for f in index.schema}
    columns |= {"row": index["row"], "checksum": pc.if_else(mask, pa.array(lineage), index["checksum"])}
    return pa.table(columns, index.schema)


def absent_record(row: int, identity: int, flag: str) -> Record:
    """The index record of a row that was erased, or left out of a copy."""
    return {"row": row, "shard": NO_SHARD, "slot": 0, "checksum": identity, "revision": 0, "flags": [flag]}


def has_flag(flags: pa.ChunkedArray, flag: str) -> np.ndarray:
    """Which rows have a flag, given the index column `flags`."""
    import pyarrow.compute as pc

    found = np.zeros(len(flags), bool)
    found[integers(pc.list_parent_indices(flags))[booleans(pc.equal(pc.list_flatten(flags), flag))]] = True
    return found


def rows_of_patients(index: pa.Table, is_wanted: Callable[[Patient], bool]) -> np.ndarray:
    """Which rows are of the patients that pass a test, which is put once to each."""
    patients = list(map(Patient, index["patient_id"].to_pylist(), index["issuer"].to_pylist()))
    wanted = {patient for patient in set(patients) if patient.id and is_wanted(patient)}
    return np.array([patient in wanted for patient in patients], bool)


def files_with_rows(files: pa.Table, chosen: np.ndarray) -> np.ndarray:
    """Which files gave any of the chosen rows. `chosen` has an entry for each row."""
    import pyarrow.compute as pc

    found = np.zeros(len(files), bool)
    found[integers(pc.list_parent_indices(files["rows"]))[chosen[integers(pc.list_flatten(files["rows"]))]]] = True
    return found


def file_of_each_row(files: pa.Table, rows: int) -> np.ndarray:
    """For each of `rows` rows, the position in the file table of the file that lists it; or 0 if none does."""
    import pyarrow.compute as pc

    places = np.zeros(rows, np.int64)
    places[integers(pc.list_flatten(files["rows"]))] = integers(pc.list_parent_indices(files["rows"]))
    return places


def copies_of(files: pa.Table, chosen: np.ndarray) -> np.ndarray:
    """Which files were dropped as copies of some chosen files."""
    import pyarrow.compute as pc

    rows = pc.list_flatten(files["rows"].filter(chosen)).combine_chunks()
    return booleans(pc.is_in(files["duplicate_of"], rows))


def integers(column: pa.ChunkedArray, missing: int | None = None) -> np.ndarray:
    """Convert a column to NumPy, with `missing` for nulls.

    Unlike `to_numpy`, this doesn't spend half a second importing pandas.
    """
    chunks = [
        np.from_dlpack(chunk.fill_null(missing) if chunk.null_count else chunk) for chunk in column.chunks if len(chunk)
    ]
    return np.concatenate(chunks) if chunks else np.empty(0, np.int64)


def booleans(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a boolean column to NumPy without importing pandas. Nulls count as false."""
    return integers(column.cast(pa.uint8()), missing=0).astype(bool)


def as_mask(chosen: np.ndarray) -> pa.BooleanArray:
    """Convert a NumPy boolean array to Arrow without importing pandas."""
    return pa.Array.from_buffers(pa.bool_(), len(chosen), [None, pa.py_buffer(np.packbits(chosen, bitorder="little"))])


def warm_up() -> None:
    """Trigger pyarrow's first conversion of Python values now, since it imports pandas if that is installed."""
    pa.array([])
