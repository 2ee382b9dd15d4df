"""The tables of a pseudonymised copy, after DICOM PS3.15 Annex E.

A column is dropped unless it is listed here, so one that a later release adds stays out until it is listed.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dicomprep.cache import parquet
from dicomprep.cache.conditions import INDEXED, Texts, split_commas
from dicomprep.cache.reader import Cache
from dicomprep.checks import suggest
from dicomprep.errors import SettingError
from dicomprep.privacy import terms
from dicomprep.privacy.keys import Key
from dicomprep.space import geometry
from dicomprep.text import printable

#: Numbers that describe the image, and words of dicomprep's own.
_AS_THEY_ARE = (
    *("row", "frame", "instance_number", "source_height", "source_width", "spacing_y", "spacing_x"),
    *("slice_thickness", "position", "orientation", "echo", "echo_time", "time_point", "acquisition"),
    *("trigger_time", "reference_time", "window_rule", "window_low", "window_high", "inverted", *geometry.COLUMNS),
    *("frame_time", "mean", "std", "flags", "shard", "slot", "checksum", "revision", "first_checksum"),
    *("padding", "inner_mean", "inner_std", "series_day"),
)
_NAMES = ("patient_id", "issuer")
_UIDS = ("study_uid", "series_uid", "sop_uid", "frame_of_reference_uid")
_OLDEST = 90.0  # years; all who are older are given this age


def columns_to_keep(names: Texts, schema: pa.Schema) -> set[str]:
    """Resolve the names given as `keep`, which are column names or DICOM keywords, to index columns."""
    kept = set()
    for name in split_commas(names):
        spellings = {name.lower(), *(column for word, (column, _) in INDEXED.items() if word.lower() == name.lower())}
        if not (found := {column for column in schema.names if column.lower() in spellings}):
            raise SettingError(printable(f"The index has no column {name!r} to keep. {suggest(name, schema.names)}"))
        kept |= found
    return kept


def pseudonymise(
    index: pa.Table, files: pa.Table, key: Key, keep: Collection[str]
) -> tuple[pa.Table, pa.Table, list[str]]:
    """The index and the file table of a pseudonymised copy, and the columns that were dropped.

    `files` are those that gave the rows of `index`, and list no others.
    """
    tags = [name for name in index.schema.names if name not in parquet.INDEX.names]
    kept_tags = [tag for tag in tags if tag in keep]
    paths = files["path"] if "path" in keep else _numbered(files)
    # Sources may be a folder for each day. They are told apart only where paths are kept, which may then be equal.
    sources = (
        files["source"]
        if "path" in keep or "source" in keep
        else pc.multiply(files["source"], pa.scalar(0, pa.int32()))
    )
    makers: dict[str, Callable[[], pa.Array | pa.ChunkedArray]] = {
        "path": partial(_for_each_row, paths, files, index),
        "source": partial(_for_each_row, sources, files, index),
        "diffusion": partial(_mapped, index["diffusion"], partial(_diffusion, key)),
        "age": lambda: pc.min_element_wise(index["age"], _OLDEST, skip_nulls=False),
        "study_date": partial(_shifted_dates, index, key),
        "acquired": lambda: pc.add(index["acquired"], _by_patient(index, "acquired", key.seconds)),
        **{name: partial(_mapped, index[name], key.name) for name in _NAMES},
        **{name: partial(_mapped, index[name], key.uid) for name in _UIDS},
        **{name: partial(_mapped, index[name], partial(_term, key, name)) for name in terms.CODED},
        **{name: partial(index.column, name) for name in (*_AS_THEY_ARE, *keep)},
    }
    schema = parquet.index_schema(kept_tags)
    columns = [makers[f.name]() if f.name in makers else pa.nulls(len(index), f.type) for f in schema]
    # A file that lacked any tag counts as lacking all that are kept.
    has_tags = pc.equal(files["settings"], pa.scalar(parquet.tags_hash(tags), pa.uint64()))
    hashes = [pa.scalar(parquet.tags_hash(tag_names), pa.uint64()) for tag_names in (kept_tags, ())]
    file_table = files.select(["rows", "rules"]).append_column("source", sources).append_column("path", paths)
    file_table = file_table.append_column("settings", pc.if_else(has_tags, *hashes))
    dropped = [name for name in index.schema.names if name not in makers]
    return pa.table(columns, schema=schema), parquet.join([file_table], parquet.FILES), dropped


def _mapped(column: pa.ChunkedArray, function: Callable[[Any], Any], kind: pa.DataType | None = None) -> pa.Array:
    """Apply a function to a column, calling it once for each distinct value. Nulls stay null."""
    encoded = column.combine_chunks().dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), kind or column.type).take(encoded.indices)


def _term(key: Key, column: str, value: str) -> str:
    """Keep a coded value if it is a known term, and else replace it by a pseudonym, so that equal values stay equal."""
    parts = value.split("\\") if column == "frame_type" else [value]
    return "\\".join(part if terms.is_allowed(column, part) else key.name(part) for part in parts)


def _diffusion(key: Key, value: str) -> str:
    """Keep a diffusion b-value and direction, but pseudonymise the hash that the index has for private ones."""
    return value if value.startswith("b=") else key.name(value)


def _by_patient(index: pa.Table, column: str, shift: Callable[[str], int]) -> pa.Array:
    """The date or time shift of each row's patient, or null where the row has no value in `column`."""
    patients = pc.if_else(index[column].is_valid(), index["patient_id"].fill_null(""), pa.scalar(None, pa.string()))
    return _mapped(patients, shift, pa.int32())


def _shifted_dates(index: pa.Table, key: Key) -> pa.ChunkedArray:
    days = pc.subtract(index["study_date"].cast(pa.int32()), _by_patient(index, "study_date", key.days))
    return days.cast(pa.date32())


def _numbered(files: pa.Table) -> pa.ChunkedArray:
    """Replacement file names, made of each file's first row number. Stacks need to know which frames share a file."""
    return pc.binary_join_element_wise("file", pc.list_element(files["rows"], 0).cast(pa.string()), "-")


def _for_each_row(values: pa.ChunkedArray, files: pa.Table, index: pa.Table) -> pa.ChunkedArray:
    """Expand one value per file to one value per row. A row without a file record gets null."""
    places = parquet.file_of_each_row(files, len(index))
    return values.take(pa.array(places, mask=parquet.booleans(index["source"].is_null())))


def pseudonym_table(cache: Cache, key: Key) -> pa.Table:
    """Each ID and UID of a cache with its pseudonym, as `reveal` gives them."""
    parts = []
    for column in (*_NAMES, *_UIDS):
        originals = pa.chunked_array([cache.records(column)[0].unique().drop_null()])
        days = _mapped(originals, key.days, pa.int32()) if column == "patient_id" else None
        part = {
            "column": pa.repeat(column, len(originals)),
            "pseudonym": _mapped(originals, key.name if column in _NAMES else key.uid),
            "original": originals,
            "days": pa.nulls(len(originals), pa.int32()) if days is None else days,
        }
        parts.append(pa.table(part))
    return pa.concat_tables(parts)
