"""Listing sources behind URLs, through fsspec."""

import glob
from collections.abc import Callable
from typing import Any, TypeVar

import xxhash

from dicomprep.errors import DicomprepError, cause
from dicomprep.sources.items import Options, filesystem, retrying

T = TypeVar("T")


def listing_order(path: str) -> list[str]:
    """The order of every listing, local or not. It puts "x.dcm" before its copy "x(1).dcm"."""
    return path.replace(".", "\0").split("/")


def split_bucket(url: str) -> tuple[str, str]:
    """Such as ("s3://bucket", "folder/key")."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", path.strip("/")


def resolve(url: str, options: Options) -> list[tuple[str, str]]:
    """The roots and paths that a URL names."""

    def look(fs: Any, path: str) -> list[tuple[str, str]]:
        if glob.has_magic(url):
            parts = url.split("/")
            root = "/".join(parts[: next(i for i, part in enumerate(parts) if glob.has_magic(part))])
            prefix = len(filesystem(root, options)[1].rstrip("/")) + 1
            found = [(root, match[prefix:]) for match in sorted(fs.glob(path), key=listing_order)]
            if not found:
                raise FileNotFoundError
            return found
        if fs.info(path)["type"] == "directory":
            return [(url.rstrip("/"), "")]
        return [(url.rpartition("/")[0], url.rpartition("/")[2])]

    return _ask(url, options, look)


def list_files(root: str, path: str, options: Options) -> list[tuple[str, int, int]]:
    """The path from `root`, the size and the stamp of each file at or under `path`."""

    def look(fs: Any, base: str) -> list[tuple[str, int, int]]:
        base = base.rstrip("/")
        files = []
        for name, info in fs.find(f"{base}/{path}".rstrip("/"), detail=True).items():
            if info["type"] == "file" and not name.endswith("/"):  # consoles make such keys for folders
                version = next((info[key] for key in ("ETag", "etag", "mtime", "created") if key in info), None)
                stamp = xxhash.xxh3_64_intdigest(str(version).encode()) >> 1
                files.append((name[len(base) + 1 :], info["size"], stamp))
        return sorted(files, key=lambda file: listing_order(file[0]))

    return _ask(root, options, look)


def _ask(url: str, options: Options, action: Callable[[Any, str], T]) -> T:
    try:
        fs, path = filesystem(url, options)
        return retrying(lambda: action(fs, path))
    except ImportError as error:
        mend = "Install dicomprep with its s3 extra" if url.startswith("s3") else cause(error)
        raise DicomprepError(f"Reading {url} needs another package. {mend}.") from error
    except FileNotFoundError as error:
        raise DicomprepError(f"The source {url} does not exist. Check the bucket and the path.") from error
    except Exception as error:
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise DicomprepError(
                f"Can't read {url}: the credentials are missing or refused ({cause(error)}). Set AWS_PROFILE, "
                "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; for a public bucket, use --storage anon=true."
            ) from error
        raise DicomprepError(f"Can't list {url}: {cause(error)}.") from error
