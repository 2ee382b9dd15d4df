"""Listing sources behind URLs."""

import glob
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import unquote

import xxhash

from dicomprep.errors import DicomprepError, cause
from dicomprep.sources.access import Access, is_http, is_refusal, original, retrying

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
#: What a store says of a file.
Info = Mapping[str, Any]
_VERSIONS = ("ETag", "etag", "mtime", "Last-Modified", "created")
_EXTRAS = {"s3": "Install dicomprep with its s3 extra", "http": "Install dicomprep with its http extra"}


class RemoteFile(NamedTuple):
    path: str  #: from the root, as people read it
    url: str
    size: int  #: 0 if the store doesn't say
    stamp: int  #: likewise


def listing_order(path: str) -> list[str]:
    """The order of every listing, local or not. It puts "x.dcm" before its copy "x(1).dcm"."""
    return path.replace(".", "\0").split("/")


def resolve(url: str, access: Access) -> list[tuple[str, str]]:
    """The roots and paths that a URL names. It is a pattern only if nothing has that very name."""

    def look(fs: "AbstractFileSystem", path: str) -> list[tuple[str, str]]:
        try:
            info = fs.info(path)
        except FileNotFoundError:
            if glob.has_magic(url) and (found := _matches(url, access)):
                return found
            raise
        if _is_folder(info):
            return [(url.rstrip("/"), "")]
        root = url.partition("?")[0].rpartition("/")[0] if is_http(url) else url.rpartition("/")[0]
        return [(root, url[len(root) + 1 :])]

    return _ask(url, access, look)


def _matches(url: str, access: Access) -> list[tuple[str, str]]:
    parts = url.split("/")
    root = "/".join(parts[: next(i for i, part in enumerate(parts) if glob.has_magic(part))])
    fs, base = access.filesystem(root)
    prefix = base.rstrip("/") + "/"
    matches = fs.glob(prefix + url[len(root) + 1 :])
    return [(root, match[len(prefix) :].rstrip("/")) for match in sorted(matches, key=listing_order)]


def _is_folder(info: Info) -> bool:
    return info["type"] == "directory" or info.get("mimetype") == "text/html"


def list_files(root: str, path: str, access: Access) -> list[RemoteFile]:
    """Each file at or under `path`."""
    url = f"{root}/{path}" if path else root

    def look(fs: "AbstractFileSystem", start: str) -> list[RemoteFile]:
        files = []
        for name, info in _walk_pages(fs, start) if is_http(url) else fs.find(start, detail=True).items():
            if info["type"] == "file" and not name.endswith("/"):  # consoles make such keys for folders
                whole = url + name[len(start.rstrip("/")) :]
                shown = whole[len(root) + 1 :]
                version = next((info[key] for key in _VERSIONS if key in info), None)
                stamp = 0 if version is None else xxhash.xxh3_64_intdigest(str(version).encode()) >> 1
                files.append(RemoteFile(unquote(shown) if is_http(url) else shown, whole, info["size"] or 0, stamp))
        return sorted(files, key=lambda file: listing_order(file.path))

    return _ask(url, access, look)


def _walk_pages(fs: "AbstractFileSystem", url: str, depth: int = 32) -> Iterator[tuple[str, Info]]:
    """A web server's file; or if it is an index page, the files that it links to below itself."""
    try:
        info = fs.info(url)
    except FileNotFoundError as error:
        if original(error) is error:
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


def size_of(url: str, access: Access) -> int:
    return _ask(url, access, lambda fs, path: fs.size(path) or 0)


def _ask(url: str, access: Access, action: Callable[["AbstractFileSystem", str], T]) -> T:
    def attempt() -> T:
        fs, path = access.filesystem(url)
        fs.invalidate_cache()
        return action(fs, path)

    try:
        return retrying(attempt)
    except ImportError as error:
        mend = next((mend for scheme, mend in _EXTRAS.items() if url.startswith(scheme)), cause(error))
        raise DicomprepError(f"Reading {url} needs another package. {mend}.") from error
    except Exception as error:
        raise _explained(url, original(error)) from None  # a library's own message may hold a signed URL


def _explained(url: str, error: BaseException) -> DicomprepError:
    if isinstance(error, FileNotFoundError):
        return DicomprepError(f"The source {url} does not exist. Check the host or bucket, and the path.")
    if not is_refusal(error):
        return DicomprepError(f"Can't list {url}: {cause(error)}.")
    mend = "Check the user and the password, which go before the host as user:password@"
    if url.startswith("s3"):
        mend = (
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
            "for a public bucket, use --storage anon=true"
        )
    return DicomprepError(f"Can't read {url}: the credentials are missing or refused ({cause(error)}). {mend}.")
