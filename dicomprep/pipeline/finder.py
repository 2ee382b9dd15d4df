"""Finding files that a cache knows again: by their paths, and after their folder has moved."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from dicomprep.errors import DicomprepError
from dicomprep.pipeline.ledger import Key, Ledger, parents
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.readers.blame import blaming_the_file
from dicomprep.sources import remote
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item, Opener, is_remote
from dicomprep.sources.listing import Lister
from dicomprep.sources.picks import Pick

_WITNESSES = 8  # files that are compared to tell a moved source from a new one


def find(keys: Collection[Key], roots: Sequence[str], job: Job) -> Iterator[Item]:
    """The items of those keys that are still there, inside archives too."""
    paths = defaultdict(set)
    for source, path in keys:
        paths[source].add(path)
    for source in sorted(paths):
        yield from _find_under(roots[source], source, paths[source], job)


def _find_under(root: str, source: int, paths: Collection[str], job: Job) -> Iterator[Item]:
    holders = {parent for path in paths for parent in parents(path)}

    def wanted(path: str) -> bool:
        return path in paths or path in holders

    def unpack(item: Item) -> Iterator[Item]:
        for found in unpacker.expand(item, suspect=item.path in holders):
            if found.path in paths and not found.skip:
                yield found
            elif found is not item and found.path in holders and not found.skip:
                yield from unpack(found)

    unpacker = Unpacker(job.limits, job.storage_options, job.staging, lambda item: wanted(item.path))
    try:
        for item in Lister(job.storage_options).list(source, Pick(root), wanted):
            yield from unpack(item)
    except DicomprepError:  # a remote source that can't be listed any more
        return


def number_sources(roots: Sequence[str], known: list[str], ledger: Ledger, job: Job) -> dict[str, int]:
    """Each root's place in `known`, which gains new roots and follows moved ones."""
    numbers = {root: number for number, root in enumerate(known)}
    unknown = [root for root in roots if root not in numbers]
    named = set(roots)
    gone = [n for n, root in enumerate(known) if unknown and root not in named and not _exists(root, job)]
    for root in unknown:
        if (number := next((n for n in gone if _holds_the_same(root, n, ledger, job)), None)) is None:
            number = len(known)
            known.append(root)
        else:
            gone.remove(number)
            known[number] = root
        numbers[root] = number
    return numbers


def _exists(root: str, job: Job) -> bool:
    if not is_remote(root):
        return os.path.isdir(root) and os.access(root, os.R_OK) and bool(os.listdir(root))
    try:
        return bool(remote.resolve(root, job.storage_options))
    except DicomprepError:
        return False


def _holds_the_same(root: str, source: int, ledger: Ledger, job: Job) -> bool:
    """Names alone won't do: every scanner's export has its IM0001."""
    digests = ledger.digests(source)
    votes = []
    opener = Opener(job.storage_options)
    for item in islice(_find_under(root, source, digests, job), _WITNESSES):
        try:
            with blaming_the_file(), opener.blob(item) as blob:
                votes.append(blob.digest() == digests[item.path])
        except DicomprepError:
            continue
    opener.close()
    return any(votes) and 2 * sum(votes) >= len(votes)


def under_known_keys(items: Iterable[Item], roots: Sequence[str], ledger: Ledger) -> Iterator[Item]:
    """A file that the cache knows from a folder above or below this run's keeps that key, and so its rows."""
    numbers = {root.rstrip("/"): number for number, root in enumerate(roots)}
    for item in items:
        if len(roots) > 1 and item.key not in ledger:
            place = f"{roots[item.source].rstrip('/')}/{item.path}"
            keys = ((numbers[root], place[len(root) + 1 :]) for root in (*parents(place), "") if root in numbers)
            item.source, item.path = next((key for key in keys if key in ledger), item.key)
        yield item
