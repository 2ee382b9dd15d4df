"""Knowing a cache's files again after their folder has moved, or when they are reached from another folder."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from dicomprep.errors import DicomprepError
from dicomprep.pipeline.file_table import FileTable
from dicomprep.pipeline.tasks import Job
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import Digest
from dicomprep.sources.base import Source, SourceFile
from dicomprep.sources.listing import find_in, holders_of, open_source, parents

_MOST_COMPARED = 16  # files, to tell a moved source from a new one


def number_sources(roots: Sequence[str], known: list[str], table: FileTable, job: Job) -> dict[str, int]:
    """Each root's place in `known`, which gains new roots and follows moved ones."""
    numbers = {root: number for number, root in enumerate(known)}
    unknown = [root for root in roots if root not in numbers]
    named = set(roots)
    others = [
        open_source(root, number, job.access) for root, number in numbers.items() if unknown and root not in named
    ]
    lost = _LostSources({source.number for source in others if not source.exists()}, table, job)
    for root in unknown:
        if (number := lost.claim(open_source(root, 0, job.access))) is None:
            number = len(known)
            known.append(root)
        known[number] = root
        numbers[root] = number
    return {root: numbers[root] for root in roots}


class _LostSources:
    """The sources that are gone, by the content of their files. Names alone won't do: every export has its IM0001."""

    def __init__(self, numbers: set[int], table: FileTable, job: Job) -> None:
        self._numbers = numbers
        self._table = table
        self._job = job
        self._owners: dict[tuple[str, int], list[int]] = defaultdict(list)  # by path and digest
        self._spans: dict[tuple[str, int], set[Digest]] = defaultdict(set)  # by path and size: how files were hashed
        for (source, path), size, digest in table.cached_digests(numbers) if numbers else ():
            self._owners[path, digest.value].append(source)
            self._spans[path, size].add(digest._replace(value=0))
        self._paths = {path for path, _ in self._spans}
        self._holders = holders_of(self._paths)

    def claim(self, new: Source) -> int | None:
        """The source that has become `new`, if any: at least half of the files compared are the same."""
        if not self._numbers:
            return None
        compared = []
        votes: Counter[int] = Counter()
        for file in islice(find_in(new, self._paths, self._holders, self._job.limits), _MOST_COMPARED):
            with suppress(DicomprepError), blaming_the_file(), file.blob() as blob:
                digests = {blob.digest(span.pixels).value for span in self._spans.get((file.path, file.size or 0), ())}
                votes.update(source for digest in digests for source in self._owners.get((file.path, digest), ()))
                compared.append(file.path)
        for source, same in votes.most_common():
            if source in self._numbers and 2 * same >= sum((source, path) in self._table for path in compared):
                self._numbers.remove(source)
                return source
        return None


def under_known_keys(
    files: Iterable[SourceFile], roots: Sequence[str], table: FileTable, job: Job
) -> Iterator[SourceFile]:
    """A file that the cache knows from a folder above or below this run's keeps that key, and so its rows."""
    sources = {root.rstrip("/"): open_source(root, number, job.access) for number, root in enumerate(roots)}
    for file in files:
        if len(roots) > 1 and file.key not in table:
            whole = f"{file.source.root.rstrip('/')}/{file.path}"
            holders = (root for root in (*parents(whole), "") if root in sources)
            renamed = (file._replace(source=sources[root], path=whole[len(root) + 1 :]) for root in holders)
            file = next((other for other in renamed if other.key in table), file)
        yield file
