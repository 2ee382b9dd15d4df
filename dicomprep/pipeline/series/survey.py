"""Finding the series of each file, and the cached files that share one with new files."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dicomprep.cache.snapshot import Snapshot
from dicomprep.pipeline.series.notes import SurveyNotes
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.sources.items import Item, Key
from dicomprep.text import count

#: An item that needs converting, with its series.
Surveyed = tuple[Item, str | None]


@dataclass
class Surveyor:
    """Reads headers, except those that its notes know."""

    job: Job
    notes: SurveyNotes
    read: Callable[[Iterable[Item]], Iterator[tuple[Item, Outcome]]]
    settled: Callable[[Item, Outcome], None]  #: is given each item that needs no converting
    advanced: Callable[[Item], None]  #: is given each of the others

    def survey(self, items: Iterable[Item]) -> list[Surveyed]:
        """The items that need converting, in their order."""
        surveyed: dict[Key, Surveyed] = {}

        def keep(item: Item, uid: str | None) -> None:
            if item.data is not None:
                item.spool(self.job.staging, item.data)
            item.known_digest = None
            surveyed[item.key] = (item, uid)
            self.advanced(item)

        def unknown() -> Iterator[Item]:
            for item in items:
                if item in self.notes:
                    keep(item, self.notes[item])
                else:
                    surveyed[item.key] = (item, None)  # holds its place
                    yield item

        for item, outcome in self.read(unknown()):
            if outcome.unchanged or (outcome.skip and not item.skip):
                del surveyed[item.key]
                self.settled(item, outcome)
            elif outcome.records:
                uid = outcome.records[0].get("series_uid")
                self.notes.add(item, uid)
                keep(item, uid)
            else:
                keep(item, None)
        return list(surveyed.values())


def cached_siblings(surveyed: list[Surveyed], cached: Snapshot) -> set[Key]:
    """The other cached files of the surveyed series."""
    uids = {uid for _, uid in surveyed if uid}
    index = cached.columns("source", "path", "series_uid")
    rows = zip(*(column.to_pylist() for column in index.columns), strict=True)
    return {(source, path) for source, path, uid in rows if uid in uids} - {item.key for item, _ in surveyed}


def warn_of_lost(siblings: set[Key], found: list[Surveyed]) -> None:
    if lost := siblings - {item.key for item, _ in found}:
        warnings.warn(
            f"Some series have changed, but {count(len(lost), 'cached file')} of theirs can't be found, such as "
            f"{min(lost)[1]}. Those rows keep their old range, so their stacks now have two scales.",
            stacklevel=2,
        )
