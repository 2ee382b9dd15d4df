"""Finding all series that a query matches, by QIDO-RS, also on a server that cuts its answers without a word.

Paging can't show such a cut. So an answer that is as long as any that the server has given is asked for again in
narrower queries, until each answer is shorter than that.
"""

import re
import string
import time
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from itertools import product
from math import prod
from typing import NamedTuple

from dicomprep.cache.conditions import Condition
from dicomprep.errors import DicomprepError
from dicomprep.sources.dicomweb import client
from dicomprep.sources.dicomweb.client import Client, Interrupted, JsonDataset, Refused, text_of

Query = dict[str, str]
#: The attributes that all files of a series share, and that servers tell in a search (PS3.18 10.6.3.3).
TAGS = {
    "PatientID": "00100020",
    "StudyDate": "00080020",
    "AccessionNumber": "00080050",
    "StudyInstanceUID": "0020000D",
    "SeriesInstanceUID": "0020000E",
    "Modality": "00080060",
}
INSTANCE = "00080018"
_SERIES_IN_STUDY = "00201206"
_INSTANCES_IN_SERIES = "00201209"
_OF_SERIES = ("Modality", "SeriesInstanceUID")
_PAGE = 1000
_MOST_QUERIES = 2000  # for the values of one filter, beyond which it is applied here alone
_MOST_ALIKE = 25  # studies of one patient on one day, beyond which the answer was surely cut or can't be checked
_ALPHABET = string.digits + string.ascii_letters + "-_."
#: What a URL must escape. Orthanc takes an escape literally and finds nothing, so a filter has a wildcard in its place.
_ESCAPED = re.compile(r"[^\w.*?-]+", re.ASCII)


class Series(NamedTuple):
    """A series as a search has found it."""

    values: dict[str, str]  #: by the keywords of `TAGS`; "" where the server doesn't say
    instances: int | None  #: how many

    @property
    def uids(self) -> tuple[str, str]:
        return self.values["StudyInstanceUID"], self.values["SeriesInstanceUID"]


def all_pages(
    server: Client, path: str, query: Mapping[str, object], names: Sequence[str]
) -> tuple[list[JsonDataset], bool]:
    """The answers of all pages, each once by the tags in `names`; and whether the server is known to hold back more."""
    found: dict[tuple[str, ...], JsonDataset] = {}
    offset = 0
    while True:
        page, has_more = _patiently(server, path, {**query, "limit": _PAGE} | ({"offset": offset} if offset else {}))
        fresh = {key: answer for answer in page if (key := tuple(text_of(answer, tag) for tag in names)) not in found}
        if not all(key[-1] for key in fresh):
            raise DicomprepError(f"{server.name} doesn't answer a search as DICOMweb does: an answer has no UID.")
        if not fresh:  # the end, or a server that ignores the offset
            return list(found.values()), has_more or len(page) >= _PAGE
        found |= fresh
        offset += len(page)


def _patiently(server: Client, path: str, query: Mapping[str, object]) -> tuple[list[JsonDataset], bool]:
    for pause in client.PAUSES:
        try:
            return server.search(path, query)
        except Interrupted:
            time.sleep(pause)
    return server.search(path, query)


class Search:
    """One search for series.

    Args:
        server: The server.
        is_trusted: Take the user's word that it never cuts an answer in silence.
    """

    def __init__(self, server: Client, is_trusted: bool) -> None:
        self._server = server
        self._is_trusted = is_trusted
        self._longest = 2  # answer so far
        self._cuts = False  # the server was seen to
        self._unchecked: list[int] = []  # the lengths of the answers that couldn't be narrowed

    def series(self, conditions: Sequence[Condition]) -> list[Series]:
        """The series that may pass some conditions, in the order of their UIDs."""
        found: dict[tuple[str, str], Series] = {}
        for query in _queries(conditions):
            found |= self._complete(query)
        if self._cuts and self._longest in self._unchecked:
            raise self._cut_error()
        # A server ignores a key that it doesn't know.
        tests = [condition for condition in conditions if condition.keyword in TAGS]
        return [
            series
            for _, series in sorted(found.items())
            if all(not (value := series.values[test.keyword]) or test.holds(value) for test in tests)
        ]

    def _cut_error(self) -> DicomprepError:
        return DicomprepError(
            f"{self._server.name} seems to cut its answers at {self._longest:,} results, and the search can't be "
            "narrowed further. Have that limit raised, or name the series with --where SeriesInstanceUID=. If nothing "
            "is cut, say so with --storage trust_search=true."
        )

    def _complete(self, query: Query) -> dict[tuple[str, str], Series]:
        fields = {"includefield": [*TAGS.values(), _INSTANCES_IN_SERIES]}
        names = TAGS["StudyInstanceUID"], TAGS["SeriesInstanceUID"]
        answers, is_cut = all_pages(self._server, "series", query | fields, names)
        found = {series.uids: series for series in map(_series, answers)}
        self._longest = max(self._longest, len(found))
        if not is_cut and (len(found) < self._longest or self._is_trusted):
            return found
        self._cuts |= is_cut
        if self._narrow(_by_date(query, list(found.values())), found):
            if self._cuts and "StudyDate" not in query:  # what was cut off may have no date
                self._narrow(_by_patient(query, list(found.values())), found)
        elif not self._narrow(_by_patient(query, list(found.values())), found):
            length = len(found)
            if not self._narrow(self._by_study(query, length), found):
                self._unchecked.append(self._longest if is_cut else length)
        return found

    def _narrow(self, queries: list[Query], found: dict[tuple[str, str], Series]) -> bool:
        """Add what narrower queries find. Returns whether they work, which shows in their finding the rest again."""
        more: dict[tuple[str, str], Series] = {}
        for query in queries:
            more |= self._complete(query)
            self._cuts |= not more.keys() <= found.keys()
        found |= more
        return bool(queries) and len(more) == len(found)

    def _by_study(self, query: Query, length: int) -> list[Query]:
        """A query for each study. For one study alone, its own number of series says whether any are missing."""
        of_study = {key: value for key, value in query.items() if key not in _OF_SERIES}
        uid = TAGS["StudyInstanceUID"]
        try:
            studies, is_cut = all_pages(self._server, "studies", of_study | {"includefield": _SERIES_IN_STUDY}, [uid])
        except Refused:
            return []
        if "StudyInstanceUID" in query:
            counts = [
                text_of(study, _SERIES_IN_STUDY)
                for study in studies
                if text_of(study, uid) == query["StudyInstanceUID"]
            ]
            self._cuts |= of_study == query and any(count.isdecimal() and int(count) > length for count in counts)
            return []
        if is_cut or len(studies) == self._longest >= (0 if self._cuts else _MOST_ALIKE):
            raise self._cut_error()
        return [query | {"StudyInstanceUID": text_of(study, uid)} for study in studies]


def _series(answer: JsonDataset) -> Series:
    count = text_of(answer, _INSTANCES_IN_SERIES)
    return Series({name: text_of(answer, tag) for name, tag in TAGS.items()}, int(count) if count.isdecimal() else None)


def _queries(conditions: Sequence[Condition]) -> list[Query]:
    """Queries that together match all that passes some conditions. A query has one value for each key."""
    choices: dict[str, list[str]] = {}
    days = [span for condition in conditions if condition.keyword == "StudyDate" and (span := condition.days())]
    if days:
        first, last = max(span[0] for span in days), min(span[1] for span in days)
        choices["StudyDate"] = [_range(first, last)] if first <= last else []
    for keyword, sign, patterns, vr in conditions:
        is_plain = all(pattern and not set(pattern) & set("*?" if vr == "UI" else "\\") for pattern in patterns)
        is_few = len(patterns) * prod(map(len, choices.values())) <= _MOST_QUERIES
        if keyword in TAGS and vr != "DA" and sign == "=" and is_plain and is_few:
            loose = patterns if vr == "UI" else [_ESCAPED.sub("*", pattern) for pattern in patterns]
            choices.setdefault(keyword, [pattern.upper() if vr == "CS" else pattern for pattern in loose])
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _range(first: date, last: date) -> str:
    """A range of days (PS3.4 C.2.2.2.5), which is open where it reaches the first or the last that there is."""
    return "-".join("" if day in (date.min, date.max) else day.isoformat().replace("-", "") for day in (first, last))


def _day(text: str) -> date | None:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None


def _by_date(query: Query, series: list[Series]) -> list[Query]:
    """The days before, of and after the middle study. No range matches a study without a date."""
    low, _, high = query.get("StudyDate", "-").partition("-")
    first, last = _day(low) or date.min, _day(high) or date.max
    days = [_day(match.values["StudyDate"]) for match in series]
    known = sorted(day for day in days if day and first <= day <= last and date.min < day < date.max)
    if first == last or not known or len(known) < len(days):
        return []
    middle = known[len(known) // 2]
    spans = [(first, middle - timedelta(1)), (middle, middle), (middle + timedelta(1), last)]
    return [query | {"StudyDate": _range(*span)} for span in spans if span[0] <= span[1]]


def _by_patient(query: Query, series: list[Series]) -> list[Query]:
    """A query for each character at the place where the Patient IDs differ most, and for each shorter length."""
    ids = {match.values["PatientID"] for match in series}
    pattern = query.get("PatientID", "*")
    if not pattern.endswith("*") or "*" in pattern[:-1] or len(ids) < 2:
        return []
    pattern = pattern[:-1].ljust(max(map(len, ids)), "?")
    variety = {
        place: len({name[place : place + 1] for name in ids}) for place, symbol in enumerate(pattern) if symbol == "?"
    }
    place = max(variety, key=variety.__getitem__, default=None)
    if place is None or variety[place] < 2:
        return []
    fixed = len(query.get("PatientID", "*")) - 1
    characters = sorted({*_ALPHABET, *(name[place] for name in ids if len(name) > place)} - {"*", "?"})
    patterns = [f"{pattern[:place]}{character}{pattern[place + 1 : fixed]}*" for character in characters]
    patterns += [pattern[:length] for length in range(max(fixed, 1), place + 1)]
    return [query | {"PatientID": narrower} for narrower in patterns]
