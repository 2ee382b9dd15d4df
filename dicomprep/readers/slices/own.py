"""The fast twin of `own_columns` in `header/columns.py`, for classic slices with well-formed values."""

import math
from datetime import datetime, timedelta

from dicomprep.cache.records import Record
from dicomprep.readers.header import clock
from dicomprep.readers.header.dictionary import tag_for
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.slices.pattern import split

_KEYWORDS = (
    "SOPInstanceUID",
    "InstanceNumber",
    "AcquisitionNumber",
    "ImagePositionPatient",
    "AcquisitionTime",
    "AcquisitionDateTime",
    "ContentTime",
)
#: The elements that change from slice to slice.
OWN_TAGS = [tag_for(keyword) for keyword in _KEYWORDS]


def are_classic(header: Header) -> bool:
    """Whether a slice's own columns come from those elements alone."""
    of_detectors = header.items("DetectorInformationSequence") or header.raw("DetectorVector")
    return not Groups(header, 0).enhanced and not of_detectors


class OwnColumns:
    """Reads the own columns of slices that have the dates of `header`. Only `oriented` ones have a position."""

    def __init__(self, header: Header, oriented: bool) -> None:
        self._oriented = oriented
        self._first_day = clock.first_day(header)
        self._acquisition_day = clock.day_of(header, "Acquisition")
        self._content_day = clock.day_of(header, "Content")

    def read(self, values: bytes) -> Record:
        """From what a `Pattern` picked for `OWN_TAGS`. Raises `ValueError` for whatever would need a repair."""
        uid, number, acquisition, place, time, date_time, content_time = split(values)
        if not uid:
            raise ValueError("Without a UID, the digest is made in another way.")
        position = None
        if place:
            x, y, z = position = list(map(float, place.split("\\")))
            if not math.isfinite(x + y + z):
                raise ValueError(place)
        when: datetime | None
        if (seconds := clock.seconds(time)) is not None:
            when = self._acquisition_day + timedelta(seconds=seconds)
        elif not (when := clock.from_date_time(date_time)) and (seconds := clock.seconds(content_time)) is not None:
            when = self._content_day + timedelta(seconds=seconds)
        return {
            "sop_uid": uid,
            "instance_number": _whole(number) if number else None,
            "acquisition": _whole(acquisition) if acquisition else None,
            "position": position if self._oriented else None,
            "acquired": clock.since_midnight(when, self._first_day) if when else None,
        }


def _whole(text: str) -> int:
    if len(text) > 12:  # PS3.5 6.2
        raise ValueError(text)
    return int(text)
