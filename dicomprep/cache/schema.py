"""The columns of a cache's two tables. docs/cache-format.md explains each."""

from collections.abc import Iterable

import pyarrow as pa

from dicomprep.cache.records import ARCHIVE as ARCHIVE
from dicomprep.cache.records import Record as Record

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
    }
)

#: Rises with each release that reads some files differently. A file's record holds it; an empty one stands for 1.
RULES = 3
NO_SHARD = -1  # the `shard` of a stale row


def index_schema(tags: Iterable[str]) -> pa.Schema:
    """The index with a text column for each DICOM keyword that the user asked for."""
    return pa.schema([*INDEX, *(pa.field(tag, _TEXT) for tag in tags)])
