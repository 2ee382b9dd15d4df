"""Copies whose original is no longer what it was. They hold the only pixels of that image now."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from dicomprep.pipeline import finder
from dicomprep.pipeline.recorder import Recorder
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.sources.items import Item, Key


def orphans(recorder: Recorder) -> set[Key]:
    """The files that were dropped as copies of a row which now holds something else."""
    return {key for key, identity, row in recorder.ledger.duplicates() if recorder.kept.get(identity) != row}


def revive(keys: set[Key], roots: Sequence[str], job: Job, convert: Callable[[Iterable[Item]], None]) -> set[Key]:
    """Read some copies again. Returns those that are no longer there."""
    missing = set(keys)

    def found() -> Iterator[Item]:
        for item in finder.find(keys, roots, job):
            missing.discard(item.key)
            yield item

    convert(found())
    return missing
