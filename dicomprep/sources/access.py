"""Reaching remote stores through fsspec, with the secrets kept apart from the URLs that are shown and stored."""

import base64
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from dicomprep.errors import PASSWORD, SIGNATURE

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
_RETRY_AFTER = (0.5, 2.0, 5.0)  # seconds
_LONGEST_SILENCE = 120  # seconds


def is_remote(url: str) -> bool:
    scheme, separator, _ = url.partition("://")
    return bool(separator) and "/" not in scheme


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split_host(url: str) -> tuple[str, str]:
    """The host or bucket of a URL and the rest, such as ("s3://bucket", "folder/key")."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", path


@dataclass
class Access:
    """What it takes to open URLs: the user's options for fsspec, and the secrets that were in the URLs."""

    options: dict[str, Any] = field(default_factory=dict, repr=False)
    _passwords: dict[str, str] = field(default_factory=dict, repr=False)  # by scheme://user@host
    _signed: dict[str, str] = field(default_factory=dict, repr=False)  # whole URLs, by what `admit` left of them

    def admit(self, url: str) -> str:
        """Take the password and the signature out of a URL, and keep them for when it is opened."""
        if not is_remote(url):
            return url
        if login := PASSWORD.search(url):
            url = PASSWORD.sub(r"\1@", url)
            self._passwords[split_host(url)[0]] = unquote(login[2])
        if is_http(url) and SIGNATURE.search(url):
            signed = url
            url = SIGNATURE.sub("", signed)
            url = url if "?" in url else url.replace("&", "?", 1)
            self._signed[url] = signed
        return url

    def filesystem(self, url: str) -> tuple["AbstractFileSystem", str]:
        """The file system of a URL, and the path in it."""
        from fsspec.core import url_to_fs

        host, path = split_host(self._signed.get(url, url))
        options = dict(self.options)
        password = self._passwords.get(host)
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


def retrying(action: Callable[[], T]) -> T:
    """Run `action`, and again after a pause if it fails in a way that may pass."""
    for pause in _RETRY_AFTER:
        try:
            return action()
        except Exception as error:
            if _is_lasting(error):
                raise
        time.sleep(pause)
    return action()


def is_refusal(error: BaseException) -> bool:
    """Whether a store wants other credentials."""
    name = type(error).__name__
    refused = getattr(error, "status", None) in (401, 403) or "Credential" in name or "Authentication" in name
    return refused or isinstance(error, PermissionError)


def original(error: BaseException) -> BaseException:
    """Over HTTP, fsspec gives every failure as a missing file. This is the failure behind it."""
    behind = error.__cause__
    from_http = type(behind).__module__.startswith("aiohttp") and getattr(behind, "status", None) != 404
    return behind if behind and from_http else error


def _is_lasting(error: Exception) -> bool:
    found = original(error)
    return is_refusal(found) or isinstance(found, FileNotFoundError | ValueError | TypeError | KeyError | ImportError)
