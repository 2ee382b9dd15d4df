"""An input file as it travels from the listing to a worker, and how its bytes are reached."""

import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any, TypeVar

from dicomprep.errors import Skip, cause
from dicomprep.pixels.curves import Ramp
from dicomprep.readers.blob import IN_MEMORY, Blob, span

T = TypeVar("T")
Options = Mapping[str, Any]
_RETRY_AFTER = (0.5, 2.0, 5.0)  # seconds


@dataclass(slots=True)
class Item:
    source: int
    path: str  # as the index shows it
    size: int = 0
    stamp: int = 0  # changes whenever the content may have changed
    weight: int = 0  # its share of the bytes to be read, for the progress bar
    depth: int = 0  # the archives around it

    # The bytes are `data`, or else the file at `url`, its zip member number `member`, or its part from `start`.
    url: str = ""
    member: int | None = None
    start: int | None = None
    data: bytes | None = None
    temporary: bool = False  # `url` is a copy, to be removed when the item is done

    skip: Skip | None = None  # where the listing alone settles it
    known_digest: int | None = None  # a file that still has this digest needs no work
    cached: bool = False  # it has rows, which no later filter takes away
    ranges: dict[int, Ramp] | None = None  # by frame, under scope="series"

    @property
    def key(self) -> tuple[int, str]:
        return self.source, self.path

    @property
    def is_whole_file(self) -> bool:
        return self.data is None and self.member is None and self.start is None

    def spool(self, folder: Path, head: bytes, rest: IO[bytes] | None = None) -> None:
        """Copy the bytes to a file, for an item too large or too long-lived to hold in memory."""
        self.url = str(folder / uuid.uuid4().hex)
        self.data = None
        self.temporary = True
        with open(self.url, "wb") as copy:
            copy.write(head)
            if rest:
                shutil.copyfileobj(rest, copy, 1 << 20)

    def release(self) -> None:
        self.data = None
        if self.temporary:
            Path(self.url).unlink(missing_ok=True)


def is_remote(url: str) -> bool:
    scheme, separator, _ = url.partition("://")
    return bool(separator) and "/" not in scheme


def filesystem(url: str, options: Options) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    from fsspec.core import url_to_fs

    return url_to_fs(url, **{"use_listings_cache": False, **options})


def retrying(action: Callable[[], T]) -> T:
    """Run `action`, and again after a pause if it fails in a way that may pass."""
    for pause in _RETRY_AFTER:
        try:
            return action()
        except Exception as error:
            lasting = isinstance(error, FileNotFoundError | PermissionError | ValueError | TypeError)
            if lasting or "Credential" in type(error).__name__:
                raise
        time.sleep(pause)
    return action()


class Opener:
    """Opens items. It keeps the last zip open, since reading its directory for each member is quadratic."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._zip: tuple[str, IO[bytes], zipfile.ZipFile] | None = None

    def fetch(self, item: Item) -> bytes | None:
        """All bytes of a small remote item in one request; None for any other item."""
        if item.skip or item.member is not None or item.size > IN_MEMORY or not is_remote(item.url):
            return item.data
        fs, path = filesystem(item.url, self.options)
        part = {} if item.start is None else {"start": item.start, "end": item.start + item.size}
        try:
            return retrying(lambda: fs.cat_file(path, **part)) if item.size else b""
        except Exception as error:
            raise Skip("unreadable", f"the download failed: {cause(error)}") from error

    @contextmanager
    def stream(self, item: Item) -> Iterator[IO[bytes]]:
        """The item's bytes as a seekable stream."""
        if item.data is not None:
            yield BytesIO(item.data)
        elif item.member is not None:
            if self._zip is None or self._zip[0] != item.url:
                self.close()
                file = self._open(item.url)
                self._zip = item.url, file, zipfile.ZipFile(file)
            with self._zip[2].open(self._zip[2].filelist[item.member]) as stream:
                yield stream
        else:
            with self._open(item.url) as stream:
                yield stream if item.start is None else span(stream, item.start, item.size)

    @contextmanager
    def blob(self, item: Item, mapped: bool = False) -> Iterator[Blob]:
        if item.skip:
            raise item.skip
        with self.stream(item) as stream:
            if item.is_whole_file and not is_remote(item.url):
                yield Blob(stream, os.fstat(stream.fileno()).st_size, None if item.temporary else item.url, mapped)
            else:
                yield Blob(stream, item.size)

    def _open(self, url: str) -> IO[bytes]:
        if not is_remote(url):
            return open(url, "rb")
        fs, path = filesystem(url, self.options)
        return retrying(lambda: fs.open(path, "rb", block_size=1 << 20))

    def close(self) -> None:
        if self._zip:
            self._zip[1].close()
            self._zip = None
