"""A store behind a URL as a source, through fsspec: S3, a web server, SFTP and others."""

import base64
import glob
import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

import xxhash

from dicomprep.errors import DicomprepError, Skip, cause
from dicomprep.readers.blob import DerivedStream
from dicomprep.sources.base import (
    Access,
    Location,
    Source,
    SourceFile,
    Wanted,
    copied,
    is_http,
    listing_order,
    litter,
    split_host,
)

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
#: What a store says of a file.
Info = Mapping[str, Any]
_BLOCK = 1 << 20
_VERSIONS = ("ETag", "etag", "mtime", "Last-Modified", "created")
_EXTRAS = {"s3": "Install dicomprep with its s3 extra", "http": "Install dicomprep with its http extra"}
_RETRY_AFTER = (0.5, 2.0, 5.0)  # seconds
_LONGEST_SILENCE = 120  # seconds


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

        return _ask(url, self.access, look)

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        url = f"{self.root}/{path}" if path else self.root

        def look(fs: "AbstractFileSystem", start: str) -> Sequence[SourceFile]:
            found = _walk_pages(fs, start) if is_http(url) else fs.find(start, detail=True).items()
            return [
                self._file(url + name[len(start.rstrip("/")) :], info)
                for name, info in found
                if info["type"] == "file" and not name.endswith("/")  # consoles make such keys for folders
            ]

        files = sorted(_ask(url, self.access, look), key=lambda file: listing_order(file.path))
        if not files and path:
            yield SourceFile(self, path, skip=Skip("unreadable", "No such file or directory"), missing=True)
        yield from files

    def _file(self, url: str, info: Info) -> SourceFile:
        path = url[len(self.root) + 1 :]
        path = unquote(path) if is_http(url) else path
        version = next((info[key] for key in _VERSIONS if key in info), None)
        stamp = 0 if version is None else xxhash.xxh3_64_intdigest(str(version).encode()) >> 1
        return SourceFile(self, path, url, info["size"] or None, stamp, skip=litter(path))

    def fetch(self, file: SourceFile, part: range | None = None) -> bytes:
        ends = {} if part is None else {"start": part.start, "end": part.stop}
        try:
            fs, path = filesystem(file.address, self.access)
            return _retrying(lambda: fs.cat_file(path, **ends))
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


def filesystem(url: str, access: Access) -> tuple["AbstractFileSystem", str]:
    """The file system of a URL, and the path in it."""
    from fsspec.core import url_to_fs

    host, path = split_host(access.signed.get(url, url))
    options = dict(access.options)
    password = access.passwords.get(host)
    if is_http(url):
        options["client_kwargs"] = _http_session() | options.get("client_kwargs", {})
    elif url.startswith(("s3://", "s3a://")):
        options.setdefault("max_concurrency", 1)  # else each file costs a request for its size
    if is_http(url) and "@" in host:  # in a header, the login is in no URL that a library may print
        scheme, _, rest = host.partition("://")
        user, _, server = rest.rpartition("@")
        login = base64.b64encode(f"{unquote(user)}:{password or ''}".encode()).decode()
        options["headers"] = options.get("headers", {}) | {"Authorization": f"Basic {login}"}
        host = f"{scheme}://{server}"
    elif password is not None:
        options["password"] = password
    if "://" in path and not is_http(url):  # one of fsspec's chains, such as zip://a::s3://bucket/b.zip
        return url_to_fs(url, **options)
    fs, base = url_to_fs(host, **options)  # without the path, in which fsspec would take :: for a chain
    return fs, f"{base.rstrip('/')}/{path}" if path else base


def _http_session() -> dict[str, Any]:
    """Options for aiohttp. By its defaults it would ignore `http_proxy`, and cut every download after five minutes."""
    from aiohttp import ClientTimeout

    return {"trust_env": True, "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=_LONGEST_SILENCE)}


def _matches(url: str, access: Access) -> list[Location]:
    parts = url.split("/")
    root = "/".join(parts[: next(i for i, part in enumerate(parts) if glob.has_magic(part))])
    fs, base = filesystem(root, access)
    prefix = base.rstrip("/") + "/"
    matches = fs.glob(prefix + url[len(root) + 1 :])
    return [Location(root, match[len(prefix) :].rstrip("/")) for match in sorted(matches, key=listing_order)]


def _is_folder(info: Info) -> bool:
    return info["type"] == "directory" or info.get("mimetype") == "text/html"


def _walk_pages(fs: "AbstractFileSystem", url: str, depth: int = 32) -> Iterator[tuple[str, Info]]:
    """A web server's file; or if it is an index page, the files that it links to below itself."""
    try:
        info = fs.info(url)
    except FileNotFoundError as error:
        if _original(error) is error:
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
            data = _retrying(lambda: self._read(len(buffer))) if self.position < self.size else b""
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


def _ask(url: str, access: Access, action: Callable[["AbstractFileSystem", str], T]) -> T:
    def attempt() -> T:
        fs, path = filesystem(url, access)
        fs.invalidate_cache()
        return action(fs, path)

    try:
        return _retrying(attempt)
    except ImportError as error:
        mend = next((mend for scheme, mend in _EXTRAS.items() if url.startswith(scheme)), cause(error))
        raise DicomprepError(f"Reading {url} needs another package. {mend}.") from error
    except Exception as error:
        raise _explained(url, _original(error)) from None  # a library's own message may hold a signed URL


def _explained(url: str, error: BaseException) -> DicomprepError:
    if isinstance(error, FileNotFoundError):
        return DicomprepError(f"The source {url} does not exist. Check the host or bucket, and the path.")
    if not _is_refusal(error):
        return DicomprepError(f"Can't list {url}: {cause(error)}.")
    mend = "Check the user and the password, which go before the host as user:password@"
    if url.startswith("s3"):
        mend = (
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
            "for a public bucket, use --storage anon=true"
        )
    return DicomprepError(f"Can't read {url}: the credentials are missing or refused ({cause(error)}). {mend}.")


def _failed_download(error: Exception) -> Skip:
    return Skip("unreadable", f"the download failed: {cause(_original(error))}")


def _retrying(action: Callable[[], T]) -> T:
    """Run `action`, and again after a pause if it fails in a way that may pass."""
    for pause in _RETRY_AFTER:
        try:
            return action()
        except Exception as error:
            if _is_lasting(error):
                raise
        time.sleep(pause)
    return action()


def _is_refusal(error: BaseException) -> bool:
    """Whether a store wants other credentials."""
    name = type(error).__name__
    refused = getattr(error, "status", None) in (401, 403) or "Credential" in name or "Authentication" in name
    return refused or isinstance(error, PermissionError)


def _original(error: BaseException) -> BaseException:
    """Over HTTP, fsspec gives every failure as a missing file. This is the failure behind it."""
    behind = error.__cause__
    from_http = type(behind).__module__.startswith("aiohttp") and getattr(behind, "status", None) != 404
    return behind if behind and from_http else error


def _is_lasting(error: Exception) -> bool:
    found = _original(error)
    return _is_refusal(found) or isinstance(found, FileNotFoundError | ValueError | TypeError | KeyError | ImportError)
