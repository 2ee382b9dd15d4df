"""Stores behind URLs, through fsspec: their logins, their file systems, and asking again after a failure."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, unquote

from dicomprep import retries
from dicomprep.errors import DicomprepError, cause
from dicomprep.redaction import PASSWORD, SIGNATURE

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
_EXTRAS = {"s3": "Install dicomprep with its s3 extra", "http": "Install dicomprep with its http extra"}
PACS_SCHEMES = ("dicomweb+http", "dicomweb+https", "dimse")
_LONGEST_SILENCE = 120  # seconds


#: The storage options that are for a PACS alone. It shares `tls` with FTP.
PACS_OPTIONS = ("aet", "move_port", "ca", "cert", "cert_key", "token_command", "trust_search")


@dataclass
class Logins:
    """What it takes to open a user's URLs. It is never stored.

    Attributes:
        options: The user's `storage_options`.
        passwords: Those that `admit` took out of URLs, by scheme://user@host.
        signed: Whole signed URLs, by what `admit` left of them.
        has_a_store: Whether any URL that was admitted is one for fsspec, whose options we don't know.
    """

    options: dict[str, Any] = field(default_factory=dict, repr=False)
    passwords: dict[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    signed: dict[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    has_a_store: bool = field(default=False, repr=False, kw_only=True)

    def admit(self, url: str) -> str:
        """Take the password and the signature out of a URL, and keep them for when it is opened."""
        if not is_url(url):
            return url
        self.has_a_store |= not is_pacs(url)
        if login := PASSWORD.search(url):
            url = PASSWORD.sub(r"\1@", url)
            self.passwords[split_host(url)[0]] = unquote(login[2])
        if is_http(url) and SIGNATURE.search(url):
            signed = url
            url = SIGNATURE.sub("", signed)
            url = url if "?" in url else url.replace("&", "?", 1)
            self.signed[url] = signed
        return url

    def with_password(self, url: str) -> str:
        """A URL with the password that `admit` has taken out of one of the same host."""
        host = split_host(url)[0]
        if host not in self.passwords:
            return url
        user, _, server = host.rpartition("@")
        return f"{user}:{quote(self.passwords[host], safe='')}@{server}{url.removeprefix(host)}"


def is_pacs(place: object) -> bool:
    """Whether a source or an output is the URL of a PACS."""
    return isinstance(place, str) and is_url(place) and place.partition("://")[0] in PACS_SCHEMES


def is_url(url: str) -> bool:
    """Whether a name begins with a scheme, as in s3://bucket."""
    scheme, separator, _ = url.partition("://")
    return bool(separator) and "/" not in scheme


def is_http(url: str) -> bool:
    """Whether a URL is that of a web server."""
    return url.startswith(("http://", "https://"))


def split_host(url: str) -> tuple[str, str]:
    """The host or bucket of a URL and the rest, such as ("s3://bucket", "folder/key")."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", path


def filesystem(url: str, logins: Logins) -> tuple["AbstractFileSystem", str]:
    """The file system of a URL, and the path in it."""
    from fsspec.core import url_to_fs

    host, path = split_host(logins.signed.get(url, url))
    options = {name: value for name, value in logins.options.items() if name not in PACS_OPTIONS}
    password = logins.passwords.get(host)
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


def ask(url: str, logins: Logins, action: Callable[["AbstractFileSystem", str], T]) -> T:
    """Do something with the file system of a URL and the path in it, patiently. Failures are explained."""

    def attempt() -> T:
        fs, path = filesystem(url, logins)
        fs.invalidate_cache()
        return action(fs, path)

    try:
        return retrying(attempt)
    except ImportError as error:
        mend = next((mend for scheme, mend in _EXTRAS.items() if url.startswith(scheme)), cause(error))
        raise DicomprepError(f"Reading {url} needs another package. {mend}.") from error
    except Exception as error:
        raise _explained(url, failure_behind(error)) from None  # a library's own message may hold a signed URL


def _explained(url: str, error: BaseException) -> DicomprepError:
    if isinstance(error, FileNotFoundError):
        pacs = " For a PACS, write dicomweb+ in front." * is_http(url)
        return DicomprepError(f"The source {url} does not exist. Check the host or bucket, and the path.{pacs}")
    if not _is_refusal(error):
        return DicomprepError(f"Can't reach {url}: {cause(error)}.")
    mend = "Check the user and the password, which go before the host as user:password@"
    if url.startswith("s3"):
        mend = (
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
            "for a public bucket, use --storage anon=true"
        )
    return DicomprepError(f"Can't read {url}: the credentials are missing or refused ({cause(error)}). {mend}.")


def retrying(action: Callable[[], T]) -> T:
    """Run `action`, and again after a pause if it fails in a way that may pass."""
    return retries.retrying(action, lambda error: not _is_lasting(error))


def _is_refusal(error: BaseException) -> bool:
    """Whether a store wants other credentials."""
    name = type(error).__name__
    refused = getattr(error, "status", None) in (401, 403) or "Credential" in name or "Authentication" in name
    return refused or isinstance(error, PermissionError)


def failure_behind(error: BaseException) -> BaseException:
    """Over HTTP, fsspec gives every failure as a missing file. This is the failure behind it."""
    behind = error.__cause__
    from_http = type(behind).__module__.startswith("aiohttp") and getattr(behind, "status", None) != 404
    return behind if behind and from_http else error


def _is_lasting(error: BaseException) -> bool:
    found = failure_behind(error)
    return _is_refusal(found) or isinstance(found, FileNotFoundError | ValueError | TypeError | KeyError | ImportError)
