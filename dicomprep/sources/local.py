"""A folder on a local or mounted disk as a source."""

import io
import os
import stat
from collections.abc import Iterator
from typing import IO

from dicomprep.errors import Skip, cause
from dicomprep.sources.base import Access, Source, SourceFile, Wanted, listing_order, litter, shown


class LocalFolder(Source):
    """A folder. The address of each file is its whole path. Links are followed, but never in circles."""

    def __init__(self, root: str, number: int, access: Access) -> None:
        super().__init__(root, number, access)
        self._entered: set[tuple[int, int]] = set()  # the folders that links have led to

    def __reduce__(self) -> tuple[type, tuple]:
        return LocalFolder, (self.root, self.number, self.access)

    def exists(self) -> bool:
        return os.path.isdir(self.root) and os.access(self.root, os.R_OK) and bool(os.listdir(self.root))

    def open(self, file: SourceFile) -> IO[bytes]:
        return io.FileIO(file.address)

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        prefix = self.root.rstrip("/") + "/"
        pending = [path]
        while pending:
            path = pending.pop()
            address = prefix + path
            name = shown(path) or "."
            if wanted and path and not wanted(name):
                continue
            try:
                status = os.stat(address)
                if stat.S_ISREG(status.st_mode):
                    # The change time can't be set back, so it shows edits that keep the size and mtime.
                    stamp = (status.st_mtime_ns * 31 + status.st_ctime_ns) % (1 << 63)
                    yield SourceFile(self, name, address, status.st_size, stamp, None, litter(path))
                elif not stat.S_ISDIR(status.st_mode):
                    yield SourceFile(self, name, skip=Skip("link", "a pipe, socket or device"))
                elif not wanted and self._is_repeat(address, status):
                    yield SourceFile(self, name, skip=Skip("link", "a link to a folder that is read anyway"))
                elif not self._is_avoided(status):
                    names = sorted(os.listdir(address), key=listing_order, reverse=True)
                    pending.extend([f"{path}/{name}" for name in names] if path else names)
            except OSError as error:
                skip = litter(path + "/") or Skip("unreadable", cause(error))
                missing = isinstance(error, FileNotFoundError | NotADirectoryError)
                yield SourceFile(self, name, skip=skip, missing=missing)

    def _is_avoided(self, status: os.stat_result) -> bool:
        avoid = self.access.avoid
        return avoid is not None and avoid.exists() and os.path.samestat(status, avoid.stat())

    def _is_repeat(self, folder: str, status: os.stat_result) -> bool:
        """Whether a folder is a link that leads back up, or to where another link has led."""
        if not os.path.islink(folder):
            return False
        target = os.path.realpath(folder).rstrip("/") + "/"
        identity = status.st_dev, status.st_ino
        if identity in self._entered or (os.path.realpath(os.path.dirname(folder)) + "/").startswith(target):
            return True
        self._entered.add(identity)
        return False
