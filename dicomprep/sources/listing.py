"""The files under a source, in an order that depends on nothing but their names."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from dicomprep.errors import Skip, cause
from dicomprep.sources import remote
from dicomprep.sources.access import Access, is_remote
from dicomprep.sources.items import Item
from dicomprep.sources.picks import Pick

_LITTER = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "autorun.inf", "icon\r"}
_LITTER_FOLDERS = (
    "__MACOSX/",
    "$RECYCLE.BIN/",
    "System Volume Information/",
    ".Trashes/",
    ".Spotlight-V100/",
)


def shown(path: str) -> str:
    """A path as the index can hold it: bytes that aren't UTF-8 are spelled as escapes."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def litter(path: str) -> Skip | None:
    """The skip for what macOS and Windows leave behind, deleted files included."""
    name = path.rpartition("/")[2]
    if name.lower() in _LITTER or name.startswith("._") or name.endswith(":Zone.Identifier"):
        return Skip("litter", "a macOS or Windows housekeeping file")
    for folder in _LITTER_FOLDERS:
        if folder in path:
            return Skip("litter", f"it lies in {folder}")
    return None


class Lister:
    """Lists picks. The folder `avoid`, which is the cache's, is left out."""

    def __init__(self, access: Access, avoid: Path | None = None) -> None:
        self._access = access
        self._avoid = _identity(avoid.stat()) if avoid and avoid.exists() else None
        self._entered: set[tuple[int, int]] = set()

    def list(self, source: int, pick: Pick, wanted: Callable[[str], bool] | None = None) -> Iterator[Item]:
        """Every file of the pick. `wanted`, if given, says by its path whether to look at a file or folder."""
        if not is_remote(pick.root):
            yield from self._local(source, pick.root, pick.path, wanted)
            return
        files = remote.list_files(*pick, self._access)
        if not files and pick.path:
            yield Item(source, pick.path, skip=Skip("unreadable", "No such file or directory"), missing=True)
        for path, url, size, stamp in files:
            if wanted is None or wanted(path):
                yield Item(source, path, size, stamp, size, url=url, skip=litter(path))

    def _local(self, source: int, root: str, path: str, wanted: Callable[[str], bool] | None) -> Iterator[Item]:
        prefix = root.rstrip("/") + "/"
        pending = [path]
        while pending:
            path = pending.pop()
            url = prefix + path
            name = shown(path) or "."
            if wanted and path and not wanted(name):
                continue
            try:
                status = os.stat(url)
                if stat.S_ISREG(status.st_mode):
                    # The change time can't be set back, so it shows edits that keep the size and mtime.
                    stamp = (status.st_mtime_ns * 31 + status.st_ctime_ns) % (1 << 63)
                    yield Item(source, name, status.st_size, stamp, status.st_size, url=url, skip=litter(path))
                elif not stat.S_ISDIR(status.st_mode):
                    yield Item(source, name, skip=Skip("link", "a pipe, socket or device"))
                elif not wanted and self._is_repeat(url, status):
                    yield Item(source, name, skip=Skip("link", "a link to a folder that is read anyway"))
                elif _identity(status) != self._avoid:
                    names = sorted(os.listdir(url), key=remote.listing_order, reverse=True)
                    pending.extend([f"{path}/{name}" for name in names] if path else names)
            except OSError as error:
                skip = litter(path + "/") or Skip("unreadable", cause(error))
                yield Item(source, name, skip=skip, missing=isinstance(error, FileNotFoundError | NotADirectoryError))

    def _is_repeat(self, url: str, status: os.stat_result) -> bool:
        """Whether a folder is a link that leads back up, or to where another link has led."""
        if not os.path.islink(url):
            return False
        target = os.path.realpath(url).rstrip("/") + "/"
        if _identity(status) in self._entered or (os.path.realpath(os.path.dirname(url)) + "/").startswith(target):
            return True
        self._entered.add(_identity(status))
        return False


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
