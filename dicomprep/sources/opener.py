"""Reaching the bytes of an item, wherever they are."""

import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import IO

from dicomprep.errors import Skip, cause
from dicomprep.readers.blob import IN_MEMORY, Blob, of_file, span
from dicomprep.sources.access import Access, is_http, is_remote, original, retrying
from dicomprep.sources.downloads import Copied, Resuming
from dicomprep.sources.items import Item

_BLOCK = 1 << 20


def is_fetched_whole(item: Item) -> bool:
    """Whether an item is remote, and small enough to get in one request."""
    return item.member is None and is_remote(item.url) and not item.skip and 0 < item.size <= IN_MEMORY


class Opener:
    """Opens items. It keeps the last zip open, since reading its directory for each member is quadratic.

    Large remote files are copied to `scratch` while they are read; by default, to the system's temporary folder.
    """

    def __init__(self, access: Access, scratch: Path | None = None) -> None:
        self.access = access
        self._scratch = scratch
        self._zip: tuple[str, zipfile.ZipFile] | None = None
        self._zip_file = ExitStack()

    def fetch(self, item: Item) -> bytes | None:
        """All bytes of a small remote item in one request; for any other item, those that it has."""
        if not is_fetched_whole(item):
            return item.data
        part = {} if item.start is None else {"start": item.start, "end": item.start + item.size}
        try:
            fs, path = self.access.filesystem(item.url)
            return retrying(lambda: fs.cat_file(path, **part))
        except Exception as error:
            raise Skip("unreadable", f"the download failed: {cause(original(error))}") from error

    def read(self, item: Item) -> bytes:
        """The bytes of a small item. If it has grown since it was listed, there is one more than its size."""
        if item.is_local_file:
            with io.FileIO(item.url) as file:
                return file.read(item.size + 1)
        with self.stream(item) as stream:
            return stream.read(item.size + 1)

    @contextmanager
    def stream(self, item: Item) -> Iterator[IO[bytes]]:
        """The item's bytes as a seekable stream."""
        if item.data is not None:
            yield io.BytesIO(item.data)
        elif item.member is not None:
            if self._zip is None or self._zip[0] != item.url:
                self.close()
                self._zip = item.url, zipfile.ZipFile(self._zip_file.enter_context(self._open(item)))
            with self._zip[1].open(self._zip[1].filelist[item.member]) as stream:
                yield stream
        else:
            with self._open(item) as stream:
                yield stream if item.start is None else span(stream, item.start, item.size)

    def blob(self, item: Item, mapped: bool = False) -> Blob:
        """The item's bytes, for a reader, to be used in a `with` block."""
        if item.skip:
            raise item.skip
        if item.is_local_file:
            return of_file(item.url, mapped, named=not item.temporary)
        with ExitStack() as stack:
            stream = stack.enter_context(self.stream(item))
            if item.data is None and item.size > IN_MEMORY and is_remote(item.url) and not is_http(item.url):
                stream = stack.enter_context(self._copied(stream, item.size))
            size = item.size or stream.seek(0, io.SEEK_END)
            stream.seek(0)
            blob = Blob(stream, size)
            blob.close = stack.pop_all().close
        return blob

    @contextmanager
    def _open(self, item: Item) -> Iterator[IO[bytes]]:
        """The file at the item's URL."""
        if not is_remote(item.url):
            with open(item.url, "rb") as file:
                yield file
            return
        fs, path = self.access.filesystem(item.url)
        size = item.size if item.is_whole_file else retrying(lambda: fs.size(path))
        if not is_http(item.url):
            with io.BufferedReader(Resuming(lambda _: (fs.open(path, block_size=_BLOCK), 0), size, True)) as stream:
                yield stream
            return

        def connect(offset: int) -> tuple[IO[bytes], int]:
            """Many web servers can only send a file from its start."""
            headers = fs.kwargs.get("headers", {}) | ({"Range": f"bytes={offset}-"} if offset and size else {})
            file = fs.open(path, block_size=0, size=size or -1, headers=headers)  # with a size, it asks for none
            return file, offset if file.r.status == HTTPStatus.PARTIAL_CONTENT else 0

        with (
            io.BufferedReader(Resuming(connect, size or None, False)) as stream,
            self._copied(stream, size or None) as copy,
        ):
            yield copy

    @contextmanager
    def _copied(self, stream: IO[bytes], size: int | None) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=self._scratch) as copy:
            yield io.BufferedReader(Copied(stream, size, copy))

    def close(self) -> None:
        self._zip_file.close()
        self._zip = None
