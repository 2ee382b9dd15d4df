"""What a worker says of a plane and of its file, besides what the header says."""

from collections.abc import Sequence

import numpy as np

from dicomprep.cache.records import Record
from dicomprep.cache.shards import checksum
from dicomprep.pixels.curves import Ramp
from dicomprep.pixels.render import Steps, statistics
from dicomprep.recipe import CT_WINDOWS

_IDENTIFYING = ("sop_uid", "series_uid", "patient_id", "instance_number", "position", "checksum")


def with_steps(from_header: Record, steps: Steps, oddly_turned: bool) -> Record:
    """The columns from a header, and those that say how the plane was made."""
    tone, rule, flags = steps.choice
    record: Record = from_header | steps.geometry.columns()
    record["window_rule"] = rule
    record["inverted"] = tone.invert
    if isinstance(tone.voi, Ramp) and rule != "colour":
        record["window_low"] = tone.voi.low
        record["window_high"] = tone.voi.high
    record["flags"] = [*record["flags"], *flags]
    if (rule == "hu" or rule in CT_WINDOWS) and record.get("modality") not in ("CT", None):
        record["flags"].append("not-ct")
    if oddly_turned:
        record["flags"].append("odd-orientation")
    return record


def add_measures(record: Record, plane: np.ndarray, picture: np.ndarray) -> None:
    """Add a plane's mean, deviation and checksum to its record, and the flags that its picture earns."""
    record["mean"], record["std"], earned = statistics(plane, picture)
    record["checksum"] = checksum(plane.data)
    if earned:
        record["flags"] = record["flags"] + earned  # a new list, since slices share the old one


def identity(records: Sequence[Record], fingerprints: Sequence[int | None]) -> int:
    """A hash that is equal for copies of one DICOM image, from each frame's record and the hash of its pixels."""
    pairs = zip(records, fingerprints, strict=True)
    traits = [[fingerprint, *map(record.get, _IDENTIFYING)] for record, fingerprint in pairs]
    return checksum(ascii(traits).encode())
