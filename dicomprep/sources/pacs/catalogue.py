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
        told: By keyword, all values that the searches have shown, each with its study's UID.
    """

    def __init__(self, server: Server, is_trusted: bool) -> None:
        self.server = server
        self.told: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._is_trusted = is_trusted
        self._search = StudySearch(server, is_trusted)
        self._has_shown_a_study = False

    def studies(self, conditions: Sequence[Condition]) -> list[Study]:
        """The studies and series that may pass some conditions, in the order of their UIDs."""
        found = self._search.studies(conditions)
        self._has_shown_a_study |= bool(found)
        chosen = self._passing((study for _, study in sorted(found.items())), conditions, OF_STUDIES)
        answers = in_parallel(self._series_answer, chosen)
        return [self._study(study, answer, conditions) for study, answer in zip(chosen, answers, strict=True)]

    def _passing(self, results: Iterable[Found], conditions: Sequence[Condition], keys: Sequence[str]) -> list[Found]:
        """The results that a test of some keys doesn't rule out. A missing value rules out none."""
        tests = [condition for condition in conditions if condition.keyword in keys]
        passing = []
        for result in results:
            for test in tests:
                self.told[test.keyword].add((result[test.keyword], result[STUDY]))
            if all(not result[test.keyword] or test.holds(result[test.keyword]) for test in tests):
                passing.append(result)
        return passing

    def _series_answer(self, study: Found) -> Answer | RequestFailed:
        try:
            return self.server.find(SERIES, {STUDY: study[STUDY]}, count_in(study, "NumberOfStudyRelatedSeries"))
        except RequestFailed as failure:
            self.server.check()  # or each further study would wait for a server that is gone
            return failure

    def _study(self, study: Found, answer: Answer | RequestFailed, conditions: Sequence[Condition]) -> Study:
        if isinstance(answer, RequestFailed):
            return Study(study, [], answer)
        if not self._is_whole(answer, _stated_series(study, answer)):
            return Study(study, [], self.cut_error(f"{len(answer.found):,} series of the study"))
        listed = (series for _, series in sorted(answer.found.items()) if series[STUDY] in ("", study[STUDY]))
        chosen = self._passing(listed, conditions, OF_SERIES)
        return Study(study, [Series(study[STUDY], series[SERIES], series | study) for series in chosen])

    def _is_whole(self, answer: Answer, stated: int | None) -> bool:
        """Whether a list of series or instances has all of them. `stated` is the server's own count, if it has one."""
        if answer.is_cut or self._is_trusted:
            return not answer.is_cut
        return len(answer.found) >= stated if stated else len(answer.found) not in self._search.cuts_at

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
        is_whole = self._is_whole(answer, series.size)
        if is_whole and len(uids) == series.size:
            return Instances(uids, True)
        for uid in sorted(set(known) - uids):
            uids |= self.server.find(INSTANCE, within | {INSTANCE: uid}, 1).found.keys()
        if len(uids) > len(answer.found):  # so the list was cut
            is_whole = series.size is not None and len(uids) >= series.size
        return Instances(uids, is_whole)

    def look_up(self, series: Collection[tuple[str, str]]) -> dict[tuple[str, str], Series | None]:
        """Ask for some series by their studies' UIDs and their own.

        Each that was deleted gets None. Any of which the server doesn't say for certain is left out.
        """
        if series and not (self._has_shown_a_study or self.server.shows_a_study()):
            raise DicomprepError(
                f"{self.server.name} shows no study at all, though the cache has some from there. Check the "
                "credentials. Nothing was taken out of the cache; `dicomprep erase` does that."
            )
        uids = sorted({study for study, _ in series})
        studies = dict(zip(uids, in_parallel(lambda uid: self._one(STUDY, {STUDY: uid}), uids), strict=True))

        def look_up_one(pair: tuple[str, str]) -> Found | None:
            study = studies[pair[0]]
            found = study and self._one(SERIES, {STUDY: pair[0], SERIES: pair[1]})
            return found and study and found | study

        found = zip(series, in_parallel(look_up_one, series), strict=True)
        return {pair: Series(*pair, values) if values else None for pair, values in found if values is not None}

    def _one(self, level: str, query: Query) -> Found | None:
        """The values of a study or a series; empty if the server hasn't got it, and None if it doesn't say."""
        try:
            answer = self.server.find(level, query, 1)
        except Refused:
            return None
        is_certain = not answer.is_cut and len(answer.found) not in self._search.cuts_at
        return answer.found.get(query[level], {} if is_certain else None)


def _stated_series(study: Found, answer: Answer) -> int | None:
    """How many series a study has at least, by the server's count of its series or else of its instances."""
    if stated := count_in(study, "NumberOfStudyRelatedSeries"):
        return stated
    sizes = [count_in(series, _COUNT) or 0 for series in answer.found.values()]
    if all(sizes) and (instances := count_in(study, "NumberOfStudyRelatedInstances")):
        return len(sizes) + (instances > sum(sizes))
    return None
