"""Finding files that a cache knows again: by their paths, and after their folder has moved."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice

from dicomprep.cache.records import Record
from dicomprep.errors import DicomprepError
from dicomprep.pipeline.ledger import Ledger, parents
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pixels.curves import Ramp
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Digest
from dicomprep.sources import remote
from dicomprep.sources.access import is_remote
from dicomprep.sources.archives import Unpacker
from dicomprep.sources.items import Item, Key
from dicomprep.sources.listing import Lister
from dicomprep.sources.opener import Opener
from dicomprep.sources.picks import Pick

_WITNESSES = 16  # files that are compared to tell a moved source from a new one


def find(keys: Collection[Key], roots: Sequence[str], job: Job) -> Iterator[Item]:
    """The items of those keys that are still there, inside archives too. No filter applies to them."""
    paths = defaultdict(set)
    for source, path in keys:
        paths[source].add(path)
    for source in sorted(paths):
        for item in _find_under(roots[source], source, paths[source], _holders(paths[source]), job):
            item.cached = True
            yield item


def find_as_cached(records: Mapping[Key, Mapping[int, Record]], roots: Sequence[str], job: Job) -> Iterator[Item]:
    """The same for files with their index records by frame, set to be rendered in the ranges that those have."""
    for item in find(records, [job.access.admit(root) for root in roots], job):
        if job.recipe.scope == "series":
            ranged = (record for record in records[item.key].values() if record["window_low"] is not None)
            item.ranges = {record["frame"]: Ramp(record["window_low"], record["window_high"]) for record in ranged}
        yield item


def _holders(paths: Iterable[str]) -> set[str]:
    """The folders and archives that some paths lie in."""
    return {parent for path in paths for parent in parents(path)}


def _find_under(root: str, source: int, paths: Collection[str], holders: Collection[str], job: Job) -> Iterator[Item]:
    def wanted(path: str) -> bool:
        return path in paths or path in holders

    def unpack(item: Item) -> Iterator[Item]:
        for found in unpacker.expand(item, suspect=item.path in holders):
            if found.path in paths and not found.skip:
                yield found
            elif found is not item and found.path in holders and not found.skip:
                yield from unpack(found)

    unpacker = Unpacker(job.limits, job.access, job.staging, lambda item: wanted(item.path))
    try:
        for item in Lister(job.access).list(source, Pick(root), wanted):
            yield from unpack(item)
    except DicomprepError:  # a remote source that can't be listed any more
        return


def number_sources(roots: Sequence[str], known: list[str], ledger: Ledger, job: Job) -> dict[str, int]:
    """Each root's place in `known`, which gains new roots and follows moved ones."""
    numbers = {root: number for number, root in enumerate(known)}
    unknown = [root for root in roots if root not in numbers]
    named = set(roots)
    gone = {number for root, number in numbers.items() if unknown and root not in named and not _exists(root, job)}
    lost = _LostSources(gone, ledger, job)
    for root in unknown:
        if (number := lost.claim(root)) is None:
            number = len(known)
            known.append(root)
        known[number] = root
        numbers[root] = number
    return numbers


def _exists(root: str, job: Job) -> bool:
    if not is_remote(root):
        return os.path.isdir(root) and os.access(root, os.R_OK) and bool(os.listdir(root))
    try:
        return bool(remote.resolve(root, job.access))
    except DicomprepError:
        return False


class _LostSources:
    """The sources that are gone, by the content of their files. Names alone won't do: every export has its IM0001."""

    def __init__(self, numbers: set[int], ledger: Ledger, job: Job) -> None:
        self._numbers = numbers
        self._ledger = ledger
        self._job = job
        self._owners: dict[tuple[str, int], list[int]] = defaultdict(list)  # by path and digest
        self._spans: dict[tuple[str, int], set[Digest]] = defaultdict(set)  # by path and size: how files were hashed
        for (source, path), size, digest in ledger.digests(numbers) if numbers else ():
            self._owners[path, digest.value].append(source)
            self._spans[path, size].add(digest._replace(value=0))
        self._paths = {path for path, _ in self._spans}
        self._holders = _holders(self._paths)

    def claim(self, root: str) -> int | None:
        """The source that has moved to `root`, if any: at least half of the files compared are the same."""
        if not self._numbers:
            return None
        compared = []
        votes: Counter[int] = Counter()
        with closing(Opener(self._job.access)) as opener:
            for item in islice(_find_under(root, 0, self._paths, self._holders, self._job), _WITNESSES):
                with suppress(DicomprepError), blaming_the_file(), opener.blob(item) as blob:
                    digests = {blob.digest(span.pixels).value for span in self._spans.get((item.path, item.size), ())}
                    votes.update(source for digest in digests for source in self._owners.get((item.path, digest), ()))
                    compared.append(item.path)
        for source, same in votes.most_common():
            if source in self._numbers and 2 * same >= sum((source, path) in self._ledger for path in compared):
                self._numbers.remove(source)
                return source
        return None


def under_known_keys(items: Iterable[Item], roots: Sequence[str], ledger: Ledger) -> Iterator[Item]:
    """A file that the cache knows from a folder above or below this run's keeps that key, and so its rows."""
    numbers = {root.rstrip("/"): number for number, root in enumerate(roots)}
    for item in items:
        if len(roots) > 1 and item.key not in ledger:
            place = f"{roots[item.source].rstrip('/')}/{item.path}"
            keys = ((numbers[root], place[len(root) + 1 :]) for root in (*parents(place), "") if root in numbers)
            item.source, item.path = next((key for key in keys if key in ledger), item.key)
        yield item
