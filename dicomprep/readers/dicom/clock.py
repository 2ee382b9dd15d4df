"""Dates and times (PS3.5 6.2), as people and old scanners write them too."""

import re
from datetime import date, datetime, timedelta
from functools import lru_cache

from dicomprep.readers.dicom.header import Header

_TIME = re.compile(r"(\d\d):?(\d\d)?:?(\d\d(?:\.\d*)?)?")
_OFFSET = re.compile(r"([+-])([01]\d):?(\d\d)$")
#: Stands in for a date that a file lacks.
UNDATED = datetime(2000, 1, 1)
# Anonymisers write the first or the last day that there is. These years leave room to add a time, or to take one away.
_ROOMIER_YEARS = {1: 2, 9999: 9998}
_TRUE_YEARS = range(1800, 3000)
_MONTH = 30  # days; of dates that are this far apart, an anonymiser has probably moved one


def seconds(time: str | None) -> float | None:
    """A time of day, in seconds since midnight."""
    match = _TIME.match(time or "")
    return match and 3600 * int(match[1]) + 60 * int(match[2] or 0) + float(match[3] or 0)


@lru_cache(maxsize=16)
def midnight(text: str | None) -> datetime | None:
    digits = (text or "").replace(".", "").replace("-", "")
    try:
        year = int(digits[:4])
        return datetime(_ROOMIER_YEARS.get(year, year), int(digits[4:6]), int(digits[6:8]))
    except ValueError:
        return None


def true_date(text: str | None) -> date | None:
    """A DA value, unless it is one of the impossible days that anonymisers write."""
    day = midnight(text)
    return day.date() if day and day.year in _TRUE_YEARS else None


def from_date_time(text: str | None) -> datetime | None:
    """A DT value that has a time of day. It is on its own clock: `utc_offset` says which."""
    if not text or (day := midnight(text[:8])) is None or (time := seconds(text[8:])) is None:
        return None
    return day + timedelta(seconds=time)


def utc_offset(text: str | None) -> timedelta | None:
    """The offset from UTC at the end of a DT value, or in Timezone Offset From UTC."""
    if not (match := _OFFSET.search(text or "")):
        return None
    return timedelta(hours=int(match[2]), minutes=int(match[3])) * (-1 if match[1] == "-" else 1)


def on_day(day: datetime, time: float) -> datetime:
    """A time of day, in seconds, on the date of `day`."""
    return datetime(day.year, day.month, day.day) + timedelta(seconds=time)


def first_day(header: Header) -> datetime:
    """The date of the series, or else of the study."""
    return midnight(header.text("SeriesDate")) or midnight(header.text("StudyDate")) or UNDATED


def series_day(header: Header) -> int | None:
    """Days from the study's date to `first_day`; or None without a study date, or if they are a month apart or more."""
    if (study := midnight(header.text("StudyDate"))) is None:
        return None
    days = (first_day(header) - study).days
    return days if abs(days) < _MONTH else None


def day_of(header: Header, name: str) -> datetime:
    """The date of the "Series", the "Acquisition" or the "Content", or without one `first_day`."""
    return midnight(header.text(f"{name}Date")) or first_day(header)


def moment(header: Header, name: str) -> datetime | None:
    """The date and time of one of those."""
    if (time := seconds(header.text(f"{name}Time"))) is None:
        return None
    return day_of(header, name) + timedelta(seconds=time)


def since_midnight(when: datetime, day: datetime) -> float:
    """Seconds from the start of `day`; or if that is a month away or more, of their own day."""
    if abs(when - day).days >= _MONTH:
        day = when.replace(hour=0, minute=0, second=0, microsecond=0)
    return (when - day).total_seconds()
