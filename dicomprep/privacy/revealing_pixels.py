"""Finding the images whose pixels may identify the patient, as burned-in text does. A release leaves them out."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from dicomprep.arrays import Booleans
from dicomprep.cache import parquet
from dicomprep.cache.reader import Cache

#: The kinds of row that may have text in their pixels. A row is of the first kind that fits it.
TEXT_KINDS = {
    "burned-in": "the header says that text is burned into the pixels",
    "screen-save": "a picture of a screen, a dose report or a protocol",
    "ultrasound": "scanners draw the patient's name above the image",
    "secondary-capture": "scanned or converted, perhaps with all that the film or the screen showed",
    "unknown": "an earlier dicomprep read it; ingest with --renew to learn its kind",
}
#: Rows that show who the patient is, whatever else they are.
RECOGNIZABLE = "recognizable"
KINDS = TEXT_KINDS | {RECOGNIZABLE: "the header says that the patient can be recognised, as by their face"}
_SCREENS = r"screen.?(save|shot|cap)|dose.?(report|record|info)|patient.?protocol"
_STORAGE = r"^1\.2\.840\.10008\.5\.1\.4\.1\.1\."  # the SOP classes of PS3.4 B.5


def leave_out_revealing(source: Cache, chosen: Booleans, allowed: set[str]) -> Counter[str]:
    """Clear in `chosen` the rows whose pixels may identify the patient, and count them by kind."""
    index = source.columns("flags", "frame_type", "series_description", "modality", "sop_class")

    def has(column: str, pattern: str) -> Booleans:
        values = index[column].unique()
        fitting = values.filter(pc.match_substring_regex(values, pattern, ignore_case=True))
        return parquet.booleans(pc.is_in(index[column], fitting))

    is_photograph = has("modality", "^(XC|DMS|OP|ES)$") | has("sop_class", rf"{_STORAGE}77\.1\.")  # visible light
    text_kinds = {
        "burned-in": parquet.has_flag(index["flags"], "burned-in"),
        "screen-save": has("frame_type", _SCREENS) | has("series_description", _SCREENS),
        "ultrasound": has("modality", "^(US|IVUS|BDUS)$") | has("sop_class", rf"{_STORAGE}[36](\.|$)"),
        "secondary-capture": has("modality", "^SC$") | has("sop_class", rf"{_STORAGE}7(\.|$)"),
        "unknown": source.read_before(parquet.ADDED_BY_RULES["sop_class"])
        | (is_photograph & source.read_before(parquet.RECOGNIZABLE_SINCE)),
    }
    kinds = {RECOGNIZABLE: parquet.has_flag(index["flags"], RECOGNIZABLE)}
    unsorted = np.ones(len(chosen), bool)
    for kind, fits in text_kinds.items():
        kinds[kind] = unsorted & fits
        unsorted &= ~fits
    left_out: Counter[str] = Counter()
    for kind, fits in kinds.items():
        if kind not in allowed:
            left_out[kind] = int((chosen & fits).sum())
            chosen &= ~fits
    return +left_out
