"""A store behind a URL as a source, through fsspec: S3, a web server, SFTP and others."""

import glob
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote

import xxhash

from dicomprep.errors import DicomprepError, Skip, cause
from dicomprep.readers.blob import DerivedStream
from dicomprep.sources.base import Access, Location, Source, SourceFile, Wanted, copied, listing_order, litter
from dicomprep.urls import ask, failure_behind, filesystem, is_http, retrying

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

#: What a store says of a file.
FileInfo = Mapping[str, Any]
_BLOCK = 1 << 20
_VERSIONS = ("ETag", "etag", "mtime", "Last-Modified", "created")


class RemoteStore(Source):
    """A bucket, a folder on a server, or an index page. The address of each file is its URL, without any secret."""

    is_remote = True
    downloads = 8

    def __init__(self, root: str, number: int, access: Access) -> None:
        super().__init__(root, number, access)
        self.can_seek = not is_http(root)  # many web servers can only send a file from its start

    def exists(self) -> bool:
        try:
            return bool(self.resolve())
        except DicomprepError:
            return False

    def resolve(self) -> Sequence[Location]:
        """The root is a pattern only if nothing has that very name."""
        url = self.root

        def look(fs: "AbstractFileSystem", path: str) -> Sequence[Location]:
            try:
                info = fs.info(path)
            except FileNotFoundError:
                if glob.has_magic(url) and (found := _matches(url, self.access)):
                    return found
                raise
            if _is_folder(info):
                return [Location(url.rstrip("/"))]
            root = url.partition("?")[0].rpartition("/")[0] if is_http(url) else url.rpartition("/")[0]
            return [Location(root, url[len(root) + 1 :])]

        return ask(url, self.access, look)

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        url = f"{self.root}/{path}" if path else self.root

        def look(fs: "AbstractFileSystem", start: str) -> Sequence[SourceFile]:
            found = _walk_pages(fs, start) if is_http(url) else fs.find(start, detail=True).items()
            return [
                self._file(url + name[len(start.rstrip("/")) :], info)
                for name, info in found
                if info["type"] == "file" and not name.endswith("/")  # consoles make such keys for folders
            ]

        files = sorted(ask(url, self.access, look), key=lambda file: listing_order(file.path))
        if not files and path:
            yield SourceFile(self, path, skip=Skip("unreadable", "No such file or directory"), missing=True)
        yield from files

    def _file(self, url: str, info: FileInfo) -> SourceFile:
        path = url[len(self.root) + 1 :]
        path = unquote(path) if is_http(url) else path
        version = next((info[key] for key in _VERSIONS if key in info), None)
        stamp = 0 if version is None else xxhash.xxh3_64_intdigest(str(version).encode()) >> 1
        return SourceFile(self, path, url, info["size"] or None, stamp, skip=litter(path))

    def fetch(self, file: SourceFile, part: range | None = None) -> bytes:
        ends = {} if part is None else {"start": part.start, "end": part.stop}
        try:
            fs, path = filesystem(file.address, self.access)
            return retrying(lambda: fs.cat_file(path, **ends))
        except Exception as error:
            raise _failed_download(error) from error

    def open(self, file: SourceFile) -> IO[bytes]:
        fs, path = filesystem(file.address, self.access)
        size = file.size
        if self.can_seek:
            return io.BufferedReader(Resuming(lambda _: (fs.open(path, block_size=_BLOCK), 0), size or 0, True))

        def connect(offset: int) -> tuple[IO[bytes], int]:
            headers = fs.kwargs.get("headers", {}) | ({"Range": f"bytes={offset}-"} if offset and size else {})
            stream = fs.open(path, block_size=0, size=size or -1, headers=headers)  # with a size, it asks for none
            return stream, offset if stream.r.status == HTTPStatus.PARTIAL_CONTENT else 0

        return copied(io.BufferedReader(Resuming(connect, size, False)), size, self.access.scratch)


def _matches(url: str, access: Access) -> list[Location]:
    parts = url.split("/")
    root = "/".join(parts[: next(i for i, part in enumerate(parts) if glob.has_magic(part))])
    fs, base = filesystem(root, access)
    prefix = base.rstrip("/") + "/"
    matches = fs.glob(prefix + url[len(root) + 1 :])
    return [Location(root, match[len(prefix) :].rstrip("/")) for match in sorted(matches, key=listing_order)]


def _is_folder(info: FileInfo) -> bool:
    return info["type"] == "directory" or info.get("mimetype") == "text/html"


def _walk_pages(fs: "AbstractFileSystem", url: str, depth: int = 32) -> Iterator[tuple[str, FileInfo]]:
    """A web server's file; or if it is an index page, the files that it links to below itself."""
    try:
        info = fs.info(url)
    except FileNotFoundError as error:
        if failure_behind(error) is error:
            return
        raise
    if not _is_folder(info):
        yield url, info
    elif depth:
        folder = url.rstrip("/") + "/"
        for link in sorted({link.rstrip("/") for link in fs.ls(folder, detail=False)}):
            name = link.removeprefix(folder)
            if link.startswith(folder) and not {"?", "#"} & set(name) and not {"", ".", ".."} & set(name.split("/")):
                yield from _walk_pages(fs, link, depth - 1)


class Resuming(DerivedStream):
    """A remote file that is opened again, at the same place, when a read fails.

    Args:
        connect: Opens the file, at a given offset if it can, and says at which it stands.
        size: None if the store doesn't say. The file is then read until it ends.
    """

    def __init__(self, connect: Callable[[int], tuple[IO[bytes], int]], size: int | None, can_seek: bool) -> None:
        self.size = sys.maxsize if size is None else size
        self._is_sized = size is not None
        self._can_seek = can_seek
        self._connect = connect
        self._file: IO[bytes] | None = None
        self._at = 0  # where `_file` stands

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = retrying(lambda: self._read(len(buffer))) if self.position < self.size else b""
        except Exception as error:
            raise _failed_download(error) from error
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _read(self, length: int) -> bytes:
        try:
            if self._file is None:
                self._file, self._at = self._connect(self.position)
            if self._can_seek:
                self._file.seek(self.position)
                self._at = self.position
            while self._at < self.position and (passed := self._file.read(min(self.position - self._at, _BLOCK))):
                self._at += len(passed)
            data = self._file.read(length)
            if not data and (self._is_sized or self._at < self.position):
                raise ConnectionError(f"it ended after {self._at:,} of {self.size:,} bytes")
        except Exception:
            self._disconnect()
            raise
        self._at += len(data)
        return data

    def _disconnect(self) -> None:
        if self._file is not None:
            with suppress(Exception):
                self._file.close()
            self._file = None

    def close(self) -> None:
        self._disconnect()
        super().close()


def _failed_download(error: Exception) -> Skip:
    return Skip("unreadable", f"the download failed: {cause(failure_behind(error))}")
