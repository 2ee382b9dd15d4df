"""Entering a bundle, such as a series of a PACS, whole or not at all."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dicomprep.errors import Skip
from dicomprep.glossary import ARCHIVE
from dicomprep.pipeline.file_table import FileTable
from dicomprep.pipeline.tasks import Result
from dicomprep.sources.base import FileKey, SourceFile, listing_order
from dicomprep.sources.bundles import Bundle

#: The failures of a file that has not come, or not all of it.
_NOT_COME = ("truncated", "no-pixels", "unreadable")
_OVERTAKE_AFTER = 3.0  # seconds that a whole bundle waits for those that were listed before it


@dataclass
class _Arriving:
    """What has come of one bundle."""

    results: list[tuple[SourceFile, Result]] = field(default_factory=list)
    in_work: int = 0  # files that have no result yet
    end: SourceFile | None = None  # the bundle itself, once its download is over

    @property
    def failure(self) -> Skip | None:
        """Why the bundle isn't whole, if it isn't."""
        assert self.end is not None and self.end.skip is not None
        if self.end.skip.reason != ARCHIVE:
            return self.end.skip
        for file, result in self.results:
            if (skip := result.skip) and skip.reason in _NOT_COME:
                name = file.path.rpartition("/")[2]
                mend = f"if it is stored so, leave it out with --where 'Path!=*/{name}'"
                return Skip(skip.reason, f"the series didn't come whole, because of {name}: {skip.detail}; {mend}")
        return None


class WholeBundles:
    """Holds back the results of each bundle's files until all have come, so that no commit has a part of one.

    Bundles are entered in the order of the listing, and their files in that of their names. So rows don't depend on
    the network, unless one bundle is so slow that the later ones go ahead.
    """

    def __init__(self, table: FileTable) -> None:
        self._table = table
        self._arriving: dict[FileKey, _Arriving] = {}
        self._order: deque[FileKey] = deque()
        self._ready: dict[FileKey, float] = {}  # since when

    def begin(self, file: SourceFile) -> Bundle:
        """Note a bundle that is about to be downloaded, and say what the cache has of it."""
        self._arriving[file.key] = _Arriving()
        self._order.append(file.key)
        return Bundle(file, self._table.members_of(file))

    def files_among(self, files: Iterable[SourceFile]) -> Iterator[SourceFile]:
        """The files that need a worker, without the bundles that follow them."""
        return filter(self._is_file, files)

    def _is_file(self, file: SourceFile) -> bool:
        if file.is_bundle:
            self._arriving[file.key].end = file
            self._note_if_ready(file.key)
        elif file.in_bundle:
            self._arriving[_bundle_of(file)].in_work += 1
        return not file.is_bundle

    def hold(self, file: SourceFile, result: Result) -> None:
        """Keep the result of a bundle's file."""
        arriving = self._arriving[_bundle_of(file)]
        arriving.results.append((file._replace(data=None), result))
        arriving.in_work -= 1
        self._table.staging.hold([result])
        self._note_if_ready(_bundle_of(file))

    def has_failed(self, file: SourceFile) -> bool:
        """Whether a file is of a bundle whose download is over, and that isn't whole."""
        arriving = self._arriving[_bundle_of(file)] if file.in_bundle else None
        return bool(arriving and arriving.end and arriving.failure)

    def _note_if_ready(self, key: FileKey) -> None:
        if self._arriving[key].end and not self._arriving[key].in_work:
            self._ready[key] = time.monotonic()

    def enter_ready(self, is_last: bool = False) -> None:
        """Enter the bundles whose turn has come, and those that have waited long. With `is_last`, none waits."""
        while self._ready:
            while self._order[0] not in self._arriving:
                self._order.popleft()
            longest, since = next(iter(self._ready.items()))
            if self._order[0] in self._ready:
                self._enter(self._order[0])
            elif is_last or time.monotonic() - since >= _OVERTAKE_AFTER:
                self._enter(longest)
            else:
                return

    def _enter(self, key: FileKey) -> None:
        del self._ready[key]
        arriving = self._arriving.pop(key)
        assert arriving.end is not None
        if failure := arriving.failure:
            self._table.enter_failed_bundle(arriving.end, failure)
        else:
            self._table.enter(sorted(arriving.results, key=lambda pair: listing_order(pair[0].path)))
            self._table.enter_whole_bundle(arriving.end, arriving.end.address)
        self._table.staging.let_go(result for _, result in arriving.results)


def _bundle_of(file: SourceFile) -> FileKey:
    return file.source.number, file.path.rpartition("/")[0]
