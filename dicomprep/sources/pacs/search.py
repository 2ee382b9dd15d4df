"""Finding all studies that may pass some filters, also on a server that cuts its answers without a word.

Paging can't show such a cut. So an answer that is as long as any that the server has given is asked for again in
narrower queries, by date and by Patient ID. If those find more, the server cuts at that length. A search fails where it
has an answer that is known to be cut, and can't be narrowed so that the narrower queries cover all of it.
"""

import re
import string
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import date, timedelta

from dicomprep.cache.conditions import Condition
from dicomprep.errors import DicomprepError
from dicomprep.sources.pacs.server import SERIES, STUDY, Answer, BadQuery, Found, Query, Refused, Server, in_parallel

#: Divides a query into narrower ones, given what it has found and whether it is known to be cut.
Narrowing = Callable[[Query, Collection[Found], bool], list[Query]]
#: The keys that every server must match (PS3.4 C.6.2.1.2), the most selective first.
_IDENTIFIERS = (STUDY, "AccessionNumber", "PatientID")
_DATE = "StudyDate"
_FIRST_DAY = date(1980, 1, 1)  # where to begin halving the dates of a server that shows nothing
_ALPHABET = string.digits + string.ascii_letters + string.punctuation + " "
_ESCAPED = re.compile(r"[^\w.*?-]+", re.ASCII)


class StudySearch:
    """The searches for studies on one server, and what they have shown of its limit.

    Args:
        server: The server.
        is_trusted: Take the user's word that it never cuts an answer in silence.

    Attributes:
        cuts_at: The lengths at which it was seen to cut an answer in silence.
    """

    def __init__(self, server: Server, is_trusted: bool) -> None:
        self._server = server
        self._is_trusted = is_trusted
        self._longest = 2  # answer so far
        self.cuts_at: set[int] = set()
        self._unproven: set[int] = set()  # the lengths of the answers that couldn't be narrowed
        self._broad: dict[tuple, Answer] = {}  # the answers that stand in for a filter that the server can't apply

    def studies(self, conditions: Sequence[Condition]) -> dict[str, Found]:
        """By UID, the studies that may pass some conditions, and perhaps others."""
        self._unproven.clear()
        self._broad.clear()
        asked = in_parallel(self._first_answer, _queries(self._with_studies_of_series(conditions)))
        found: dict[str, Found] = {}
        for query, answer in {tuple(query.items()): (query, answer) for query, answer in asked}.values():
            found |= self._complete(query, answer, (_by_date, _by_patient))
        if cut := self._unproven & self.cuts_at:
            raise self._cut_error(min(cut))
        return found

    def _with_studies_of_series(self, conditions: Sequence[Condition]) -> Sequence[Condition]:
        """Add a test of the study to one that names series, if the server finds a series without its study.

        It needn't (PS3.18 table 10.6.1-1, PS3.4 C.4.1.2.1). Then each study is looked into.
        """
        uids = _values_to_send(conditions, SERIES)
        if not uids or _values_to_send(conditions, STUDY):
            return conditions
        try:
            answers = in_parallel(lambda uid: self._server.find(SERIES, {SERIES: uid}, 1), uids)
        except Refused:
            return conditions
        found = [(uid, answer.found) for uid, answer in zip(uids, answers, strict=True) if answer.found]
        if not found or any(series.keys() != {uid} or not series[uid][STUDY] for uid, series in found):
            return conditions
        return [*conditions, Condition(STUDY, "=", tuple(series[uid][STUDY] for uid, series in found), "UI")]

    def _ask(self, query: Query) -> Answer:
        answer = self._server.find(STUDY, query, 1 if STUDY in query else None)
        self._longest = max(self._longest, len(answer.found))
        return answer

    def _first_answer(self, query: Query) -> tuple[Query, Answer]:
        """Ask with the user's values as they are. If the server can't apply them, ask with fewer, and filter here.

        Returns the query that was answered, and its answer.
        """
        key = next((key for key in _IDENTIFIERS if key in query), None)
        try:
            answer = self._ask(query)
        except BadQuery:
            for dropped in [*([name] for name in reversed(list(query))), list(query)]:
                with suppress(BadQuery):
                    return self._without(query, dropped)
            raise
        if answer.found or answer.is_cut or key in (None, STUDY):
            return query, answer
        assert key is not None
        if {"*", "?"} & set(query[key]):  # nothing has shown that the server has wildcards
            return self._without(query, {key})
        # Our filters ignore case. And Orthanc takes a URL's escapes literally, but does know wildcards.
        for spelling in dict.fromkeys((query[key].upper(), _ESCAPED.sub("*", query[key]))):
            with suppress(BadQuery):
                if spelling != query[key] and (other := self._ask({**query, key: spelling})).found:
                    return {**query, key: spelling}, other
        return query, answer

    def _without(self, query: Query, keys: Collection[str]) -> tuple[Query, Answer]:
        broader = {key: value for key, value in query.items() if key not in keys}
        if (name := tuple(broader.items())) not in self._broad:
            self._broad[name] = self._ask(broader)
        return broader, self._broad[name]

    def _complete(self, query: Query, answer: Answer, ways: Sequence[Narrowing]) -> dict[str, Found]:
        """All studies that a query matches, given the server's answer to it, which may be cut.

        The query is narrowed in one way after the other, until the narrower queries have *covered* it: they have found
        every study again, and can't have passed over any. Ranges of dates pass over the studies without a date, unless
        the query does so itself. Patterns of Patient IDs find nothing on a server without wildcards.
        """
        found = dict(answer.found)
        length = len(found)
        if not answer.is_cut and (self._is_trusted or length < self._longest):
            return found
        found_again: set[str] = set()
        is_covered = False
        for way in ways:
            more = self._narrowed(way(query, found.values(), answer.is_cut or len(found) > length), way)
            if more is None:
                continue
            found |= more
            found_again |= more.keys()
            leaves_none_out = _DATE in query if way is _by_date else bool(more)  # no range matches a missing date
            if is_covered := leaves_none_out and found_again == found.keys():
                break
        if answer.is_cut and not is_covered:
            raise self._cut_error(length)
        # Studies may also have arrived meanwhile, and then the first query now finds more.
        if not answer.is_cut and len(found) > length and len(self._ask(query).found) == length:
            self.cuts_at.add(length)
        if not is_covered:
            self._unproven.add(length)
        return found

    def _narrowed(self, queries: list[Query], way: Narrowing) -> dict[str, Found] | None:
        """All that some narrower queries match; or None if there are none, or the server doesn't apply them."""
        try:
            answers = in_parallel(self._ask, queries)
        except BadQuery:
            return None
        pairs = list(zip(queries, answers, strict=True))
        is_hopeless = way is _by_patient and all(answer.is_cut and not answer.found for answer in answers)
        if not pairs or is_hopeless or not all(_is_applied(query, answer) for query, answer in pairs):
            return None
        ways = (_by_date, _by_patient) if way is _by_date else (_by_patient, _by_date)
        found: dict[str, Found] = {}
        for query, answer in pairs:
            found |= self._complete(query, answer, ways)
        return found

    def _cut_error(self, length: int) -> DicomprepError:
        problem = f"cuts its answers at {length:,} results" if length else "refuses the search as too broad"
        return DicomprepError(
            f"{self._server.name} {problem}, and no narrower searches cover all of it. Have that limit raised, or say "
            "which studies you want: --where StudyDate=20200101- leaves out those without a date, and "
            "--where AccessionNumber=@FILE takes a list."
        )


def _is_applied(query: Query, answer: Answer) -> bool:
    """Whether a server has applied the keys that narrow a query. Some let a missing value match anything."""
    tests = [Condition(key, "=", (query[key],), vr) for key, vr in ((_DATE, "DA"), ("PatientID", "LO")) if key in query]
    return all(
        test.holds(study[test.keyword])
        for study in answer.found.values()
        for test in tests
        if (_day(study[_DATE]) if test.keyword == _DATE else study[test.keyword])
    )


def _values_to_send(conditions: Sequence[Condition], keyword: str) -> list[str]:
    """The values of the first condition on an attribute that a query can express; or none."""
    unfit = set("*?\\" if keyword in (STUDY, SERIES) else "\\")
    for condition in conditions:
        is_fit = all(value.strip("*") and not unfit & set(value) for value in condition.patterns)
        if (condition.keyword, condition.operator) == (keyword, "=") and is_fit:
            return list(dict.fromkeys(condition.patterns))
    return []


def _queries(conditions: Sequence[Condition]) -> list[Query]:
    """Queries that together match all that passes some conditions: one for each value of the best identifier."""
    common = {}
    if spans := [span for condition in conditions if condition.keyword == _DATE and (span := condition.days())]:
        first = max(span[0] for span in spans)
        last = min(span[1] for span in spans)
        if first > last:
            return []
        common[_DATE] = _range(first, last)
    for keyword in _IDENTIFIERS:
        if values := _values_to_send(conditions, keyword):
            return [{keyword: value} | common for value in values]
    return [common]


def _range(first: date, last: date) -> str:
    """A day, or a range of days (PS3.4 C.2.2.2.5), which is open where it reaches the first or the last there is."""
    ends = ["" if day in (date.min, date.max) else day.isoformat().replace("-", "") for day in (first, last)]
    return ends[0] if first == last else "-".join(ends)


def _day(text: str) -> date | None:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None


def _by_date(query: Query, studies: Collection[Found], is_cut: bool) -> list[Query]:
    """The days before, of and after the middle study; or without any, the middle of the range."""
    span = query.get(_DATE, "-").split("-")
    first = _day(span[0]) or date.min
    last = _day(span[-1]) or date.max
    days = (_day(study[_DATE]) for study in studies)
    known = sorted(day for day in days if day and first <= day <= last and date.min < day < date.max)
    low = max(first, _FIRST_DAY)
    high = min(last, date.today())
    if first == last or not (known or (is_cut and not studies and low <= high)):
        return []
    middle = known[len(known) // 2] if known else low + (high - low) // 2
    spans = [(first, middle - timedelta(1)), (middle, middle), (middle + timedelta(1), last)]
    return [{**query, _DATE: _range(*span)} for span in spans if span[0] <= span[1]]


def _by_patient(query: Query, studies: Collection[Found], is_cut: bool) -> list[Query]:
    """A query for each character at the place where the Patient IDs differ most, and for each shorter length.

    For the IDs P17 and P28, these are "??0*", "??1*" and so on through the alphabet, and "?" and "??".
    """
    ids = {study["PatientID"] for study in studies} - {""}
    given = query.get("PatientID", "*")
    if not given.endswith("*") or "*" in given[:-1] or (studies and not ids):
        return []
    pattern = given[:-1].ljust(max(map(len, ids), default=len(given)), "?")
    variety = {
        place: len({name[place : place + 1] for name in ids}) for place, symbol in enumerate(pattern) if symbol == "?"
    }
    place = max(reversed(variety), key=variety.__getitem__, default=None)
    if place is None or (variety[place] < 2 and "PatientID" in query and not is_cut):
        return []
    fixed = len(given) - 1
    characters = sorted({*_ALPHABET, *(name[place] for name in ids if len(name) > place)} - {"*", "?", "\\"})
    patterns = [f"{pattern[:place]}{character}{pattern[place + 1 : fixed]}*" for character in characters]
    patterns += [pattern[:length] for length in range(max(fixed, 1), place + 1)]
    return [{**query, "PatientID": narrower} for narrower in patterns if not narrower.startswith(" ")]
