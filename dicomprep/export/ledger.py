"""Which images a target already has a model's results for. The UIDs of the results tell, so nothing else is kept.

A unit is the image, the series or the study that has to be looked at as a whole. A result's UID has three parts:

- the *subject*, which follows from the model and the unit;
- the *stamp*, from the unit's instances, the filters that chose among them, and how many of its results were to
  be sent together;
- the *content*, from what was scored. A result with the same subject and content is there already.

A unit is done if the target has all the results of one stamp, and the unit still has the instances of that stamp.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import pydicom

from dicomprep.arrays import Rows
from dicomprep.cache.conditions import Condition
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError
from dicomprep.export.delivery import THERE_ALREADY, Delivery, steady_uid
from dicomprep.glossary import DELETED, FAILURES, Record
from dicomprep.sources.pacs.catalogue import Series, Study
from dicomprep.sources.pacs.server import STUDY, RequestFailed, in_parallel
from dicomprep.sources.pacs.source import Pacs, conditions_of, uids_of
from dicomprep.text import printable
from dicomprep.urls import is_pacs

#: The UIDs of a study; or of a study and a series; or of those and an instance.
Unit = tuple[str, ...]
#: Makes a result, which needs its source images.
MakeResult = Callable[[], pydicom.Dataset]
UID_COLUMNS = ("study_uid", "series_uid", "sop_uid")
#: The kinds of unit, each by the number of its UIDs.
BY_STUDY, BY_SERIES, BY_IMAGE = 1, 2, 3
#: Leaves out the series that never get a result, such as results. They would be new each night.
MAY_BE_SCORED = Condition(
    "Modality", "!=", ("SR", "SEG", "KO", "PR", "DOC", "REG", "RWV", "ECG", "RTSTRUCT", "RTPLAN", "RTRECORD"), "CS"
)
_DIGITS = 9  # of a stamp and of a content, so that a UID has no more than 64 characters


class Ledger:
    """The results of one model at one target.

    Args:
        delivery: The target.
        modality: That of the results: SR or SEG.
        facts: The model's hash, and whatever else makes its results others, such as pooling.
        depth: `BY_STUDY`, `BY_SERIES` or `BY_IMAGE`.
        filters: Those that choose among the images of a unit. Under others, the unit is looked at again.
    """

    def __init__(
        self, delivery: Delivery, modality: str, facts: Sequence[str], depth: int, filters: Sequence[str] = ()
    ) -> None:
        self.delivery = delivery
        self.depth = depth
        self._modality = modality
        self._facts = facts
        self._filters = sorted(filters) if depth != BY_IMAGE else []
        self._instances: tuple[Cache, dict[Unit, set[str]]] | None = None

    def unit_of(self, record: Record) -> Unit:
        """The unit of an index record."""
        return tuple(record[column] for column in UID_COLUMNS[: self.depth])

    def _subject(self, unit: Unit) -> str:
        return steady_uid(self._modality, *self._facts, *unit)

    def _stamp(self, instances: Collection[str], results: int) -> str:
        return _digits(results, *sorted(map(str, instances)), *self._filters)

    def instances(self, cache: Cache, unit: Unit) -> set[str]:
        """The instances of a unit that were looked at for a cache, whether or not they have rows."""
        if self._instances is None or self._instances[0] is not cache:
            by_unit = defaultdict(set)
            for uids in _looked_at(cache):
                by_unit[uids[: self.depth]].add(uids[-1])
            self._instances = cache, by_unit
        return self._instances[1][unit]

    # Sending

    def has(self, unit: Unit, content: str) -> bool:
        """Whether the target has a result. `content` is any text that tells it from the unit's other results."""
        held = _by_subject(self.delivery.held_if_known(unit[0], self._modality)).get(self._subject(unit), ())
        return any(held_content == _digits(content) for _, held_content in held)

    def send(self, unit: Unit, instances: Collection[str], results: Mapping[str, MakeResult]) -> dict[str, str]:
        """Deliver those of a unit's results that the target lacks. They go by content, as do the problems returned."""
        missing = {content: make for content, make in results.items() if not self.has(unit, content)}
        self.delivery.counts.update([THERE_ALREADY] * (len(results) - len(missing)))
        problems = {}
        for content, make in missing.items():
            try:
                file = make()
            except DicomprepError as error:
                problems[content] = self.delivery.note_failure(str(error))
                continue
            uid = f"{self._subject(unit)}.{self._stamp(instances, len(missing))}.{_digits(content)}"
            file.SOPInstanceUID = file.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.UID(uid)
            if problem := self.delivery.send(file):
                problems[content] = problem
        return problems

    # Finding what is new

    def _held(self, study: str) -> frozenset[str]:
        """The UIDs of the target's results in a study. If those can't be listed, the study counts as new."""
        try:
            return self.delivery.held(study, self._modality)
        except RequestFailed as failure:
            self.delivery.remarks.append(
                printable(f"The study {study} counts as new, since a search failed: {failure}")
            )
            return self.delivery.held_if_known(study, self._modality)

    def _stamps(self, unit: Unit) -> Counter[str]:
        """How many results of each stamp the target has for a unit."""
        held = _by_subject(self._held(unit[0]))
        return Counter(stamp for stamp, _ in held.get(self._subject(unit), ()))

    def _is_done(self, unit: Unit, instances: Collection[str]) -> bool:
        return any(stamp == self._stamp(instances, results) for stamp, results in self._stamps(unit).items())

    def new_rows(self, cache: Cache, rows: Rows) -> Rows:
        """Those of some rows whose units aren't done."""
        units = list(map(self.unit_of, cache.columns(*UID_COLUMNS).take(rows).to_pylist()))
        done = {unit for unit in set(units) if all(unit) and self._is_done(unit, self.instances(cache, unit))}
        return rows[np.array([unit not in done for unit in units], bool)]

    def new_on(self, pacs: Pacs, path: str, conditions: Sequence[Condition]) -> list[str]:
        """The URLs of what a PACS has under a path, that may pass some conditions and isn't done."""
        if len(uids_of(path)) == BY_IMAGE:
            return [pacs.url_of(*uids_of(path))]
        studies = pacs.catalogue.studies([*conditions_of(path), *conditions])
        units = in_parallel(lambda study: self._new_in(pacs, study), studies)
        # A path that names a series narrows the unit of a study.
        return [pacs.url_of(*max(unit, uids_of(path), key=len)) for of_study in units for unit in of_study]

    def _new_in(self, pacs: Pacs, study: Study) -> list[Unit]:
        """What to fetch of one study. Whatever can't be listed is fetched, and then fails with its reason."""
        uid = study.values[STUDY]
        if study.failure:
            return [(uid,)]
        if not study.series:
            return []
        has_results = bool(self._held(uid))
        listed = {series.uid: _listed(pacs, series) if has_results else None for series in study.series}
        if self.depth == BY_STUDY:
            instances = {instance for uids in listed.values() for instance in uids or ()}
            return [] if None not in listed.values() and self._is_done((uid,), instances) else [(uid,)]
        new: list[Unit] = []
        for series, uids in listed.items():
            if uids is None:
                new.append((uid, series))
            elif self.depth == BY_SERIES:
                new += [] if self._is_done((uid, series), uids) else [(uid, series)]
            else:
                images = [(uid, series, one) for one in sorted(uids) if not self._is_done((uid, series, one), [one])]
                new += [(uid, series)] if len(images) == len(uids) > 0 else images
        return new


def _listed(pacs: Pacs, series: Series) -> set[str] | None:
    """The instances of a series, or None if the server doesn't list them all."""
    try:
        uids, is_whole = pacs.catalogue.instances(series)
    except RequestFailed:
        return None
    return uids if is_whole else None


def _looked_at(cache: Cache) -> Iterable[Unit]:
    """The UIDs of each image of a cache, and of each file of a PACS that was read and left out, such as a localizer."""
    yield from zip(
        *(column.to_pylist() for column in cache.columns(*UID_COLUMNS).take(cache.rows).columns), strict=True
    )
    on_a_pacs = [is_pacs(root) for root in cache.sources]
    for file in cache.skipped.select(["source", "path", "reason"]).to_pylist() if any(on_a_pacs) else ():
        if on_a_pacs[file["source"]] and file["reason"] not in (*FAILURES, DELETED):
            yield uids_of(file["path"])


@lru_cache(maxsize=16)
def _by_subject(uids: frozenset[str]) -> dict[str, list[tuple[str, str]]]:
    """The stamp and the content of each of some results, by subject."""
    results = defaultdict(list)
    for subject, stamp, content in (uid.rsplit(".", 2) for uid in uids if uid.count(".") == 4):
        results[subject].append((stamp, content))
    return dict(results)


def _digits(*facts: object) -> str:
    """A component of a UID that follows from some facts."""
    return str(int(steady_uid(*facts)[-_DIGITS:]))
