"""The account of what a PACS holds: its studies, their series, and their instances by UID.

It asks level by level, which is all that the standard requires of a server. The counts that a server gives of the
level below show whether a list is whole. Nothing counts as deleted just because a list lacks it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dicomprep.cache.conditions import Condition
from dicomprep.errors import DicomprepError
from dicomprep.sources.pacs.search import StudySearch
from dicomprep.sources.pacs.server import (
    INSTANCE,
    SERIES,
    STUDY,
    Answer,
    Found,
    Query,
    Refused,
    RequestFailed,
    Server,
    count_in,
    in_parallel,
)

#: The attributes that a search tells, so that a filter on them applies before anything is downloaded.
OF_STUDIES = (STUDY, "PatientID", "StudyDate", "AccessionNumber")
OF_SERIES = (SERIES, "Modality")
_COUNT = "NumberOfSeriesRelatedInstances"


class Series(NamedTuple):
    """A series as a search has found it."""

    study: str
    uid: str
    values: Found  #: its own and its study's

    @property
    def size(self) -> int | None:
        """How many instances it has, if the server says."""
        return count_in(self.values, _COUNT)


class Study(NamedTuple):
    """A study with those of its series that were asked for."""

    values: Found
    series: list[Series]  #: in the order of their UIDs
    failure: RequestFailed | None = None  #: why its series are unknown


class Instances(NamedTuple):
    """The instances of a series."""

    uids: set[str]
    is_whole: bool  #: nothing shows that there are more


class Catalogue:
    """What one server holds.

    Args:
        server: The server.
        is_trusted: Take the user's word that it never cuts an answer in silence.

    Attributes:
        told: By keyword, all values that the searches have shown.
    """

    def __init__(self, server: Server, is_trusted: bool) -> None:
        self.server = server
        self.told: dict[str, set[str]] = defaultdict(set)
        self._is_trusted = is_trusted
        self._search = StudySearch(server, is_trusted)
        self._most_series = 0  # in one answer
        self._is_empty = False

    def studies(self, conditions: Sequence[Condition]) -> list[Study]:
        """The studies and series that may pass some conditions, in the order of their UIDs."""
        found = self._search.studies(conditions)
        self._is_empty = not found and not any(condition.keyword in OF_STUDIES + OF_SERIES for condition in conditions)
        chosen = self._passing((study for _, study in sorted(found.items())), conditions, OF_STUDIES)
        chosen = [study for study in chosen if _may_have_modality(study, conditions)]
        answers = in_parallel(self._series_answer, chosen)
        return [self._study(study, answer, conditions) for study, answer in zip(chosen, answers, strict=True)]

    def _passing(self, results: Iterable[Found], conditions: Sequence[Condition], keys: Sequence[str]) -> list[Found]:
        """The results that a test of some keys doesn't rule out. A missing value rules out none."""
        tests = [condition for condition in conditions if condition.keyword in keys]
        passing = []
        for result in results:
            for test in tests:
                self.told[test.keyword].add(result[test.keyword])
            if all(not result[test.keyword] or test.holds(result[test.keyword]) for test in tests):
                passing.append(result)
        return passing

    def _series_answer(self, study: Found) -> Answer | RequestFailed:
        try:
            answer = self.server.find(SERIES, {STUDY: study[STUDY]}, count_in(study, "NumberOfStudyRelatedSeries"))
        except RequestFailed as failure:
            self.server.check()  # or each further study would wait for a server that is gone
            return failure
        self._most_series = max(self._most_series, len(answer.found))
        return answer

    def _study(self, study: Found, answer: Answer | RequestFailed, conditions: Sequence[Condition]) -> Study:
        if isinstance(answer, RequestFailed):
            return Study(study, [], answer)
        if self._lacks_series(study, answer):
            return Study(study, [], self.cut_error(f"{len(answer.found):,} series of the study"))
        listed = (series for _, series in sorted(answer.found.items()) if series[STUDY] in ("", study[STUDY]))
        chosen = self._passing(listed, conditions, OF_SERIES)
        return Study(study, [Series(study[STUDY], series[SERIES], series | study) for series in chosen])

    def _lacks_series(self, study: Found, answer: Answer) -> bool:
        """Whether a study's list of series is cut. Counts may be out of date, and a longer list shows that."""
        length = len(answer.found)
        if answer.is_cut or self._is_trusted or 0 < length < self._most_series:
            return answer.is_cut
        if stated := count_in(study, "NumberOfStudyRelatedSeries"):
            return stated > length
        sizes = [count_in(series, _COUNT) or 0 for series in answer.found.values()]
        if all(sizes) and (stated := count_in(study, "NumberOfStudyRelatedInstances")):
            return stated > sum(sizes)
        return length in self._search.cuts_at

    def cut_error(self, what: str) -> Refused:
        """The error for a list that the server's own count shows to be cut."""
        return Refused(
            f"{self.server.name} lists only {what}, which has more. Have its limit on answers raised. If it only "
            "counts wrongly, say so with --storage trust_search=true."
        )

    def series_of(self, study: str) -> list[Series]:
        """All series of a study, as far as the server lists them."""
        found = self.server.find(SERIES, {STUDY: study}).found
        return [Series(study, uid, values) for uid, values in sorted(found.items())]

    def instances(self, series: Series, known: Collection[str] = ()) -> Instances:
        """The instances of a series. Those that are `known` but not listed are asked for by their UIDs."""
        within = {STUDY: series.study, SERIES: series.uid}
        answer = self.server.find(INSTANCE, within, series.size)
        uids = set(answer.found)
        if len(uids) == series.size and not answer.is_cut:
            return Instances(uids, True)
        is_cut = answer.is_cut or (len(uids) in self._search.cuts_at and not self._is_trusted)
        for uid in sorted(set(known) - uids):
            others = self.server.find(INSTANCE, within | {INSTANCE: uid}, 1).found
            is_cut |= bool(others)  # either the list lacked it, or the server can't be asked for one
            uids |= others.keys()
        if series.size is None or (self._is_trusted and not is_cut):
            return Instances(uids, not is_cut)
        return Instances(uids, len(uids) >= series.size)

    def may_be_cut_at(self, length: int) -> bool:
        """Whether the server was seen to cut an answer at this length."""
        return length in self._search.cuts_at

    def deleted(self, series: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        """Those among some series, each with its study, that the server doesn't find when asked for their UIDs."""
        if series and self._is_empty:
            raise DicomprepError(
                f"{self.server.name} shows no study at all, though the cache has some from there. Check the "
                "credentials. Nothing was taken out of the cache; `dicomprep erase` does that."
            )
        studies = sorted({study for study, _ in series})
        is_gone = dict(zip(studies, in_parallel(lambda uid: self._lacks(STUDY, {STUDY: uid}), studies), strict=True))
        return {
            (study, uid) for study, uid in series if is_gone[study] or self._lacks(SERIES, {STUDY: study, SERIES: uid})
        }

    def _lacks(self, level: str, query: Query) -> bool:
        try:
            answer = self.server.find(level, query, 1)
        except Refused:
            return False
        return query[level] not in answer.found and not answer.is_cut and not self.may_be_cut_at(len(answer.found))


def _may_have_modality(study: Found, conditions: Sequence[Condition]) -> bool:
    """Whether a study may have a series that passes the tests of the modality, going by the server's list of those."""
    tests = [condition for condition in conditions if condition.keyword == "Modality"]
    modalities = [name for name in study["ModalitiesInStudy"].replace(",", "\\").split("\\") if name.strip()]
    return not modalities or any(all(test.holds(name) for test in tests) for name in [*modalities, ""])
