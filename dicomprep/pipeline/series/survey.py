"""Finding the series of each file, and the cached files that share one with new files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dicomprep.cache.records import Record
from dicomprep.cache.snapshot import Snapshot
from dicomprep.pipeline.series.notes import SurveyNotes
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.sources.items import Item, Key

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


def records_of(files: set[Key], cached: Snapshot) -> list[Record]:
    """The index records of some cached files."""
    batches = cached.index.take(cached.live_rows).to_batches(4096) if files else []
    return [record for batch in batches for record in batch.to_pylist() if (record["source"], record["path"]) in files]
