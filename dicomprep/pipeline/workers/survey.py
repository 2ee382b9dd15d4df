"""Reading only the headers of files, inside archives too."""

from collections.abc import Callable, Iterable, Iterator

from dicomprep.cache.records import ARCHIVE
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.pools import Pool
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item


def survey_all(
    items: Iterable[Item], job: Job, pool: Pool, idle: Callable[[], None] = lambda: None
) -> Iterator[tuple[Item, Outcome]]:
    """Each file and each member of an archive, with what its header says. The archives themselves are left out."""
    unpacker = Unpacker(job.limits, job.access, job.staging)
    for members in unpacker.rounds(items):
        for item, outcome in pool.map(job, "survey", members, idle):
            if outcome.skip and outcome.skip.reason == ARCHIVE:
                unpacker.sets_aside(item, outcome.skip)
            else:
                yield item, outcome
