"""Requests to a DICOMweb server: its credentials, its patience, and the forms of its answers.

requests sees to .netrc, proxies and certificates, and drops the credentials when a redirect leads to another host.
"""

import email.message
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

import requests
from urllib3.exceptions import HTTPError, InvalidHeader
from urllib3.util import Retry

from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.sources.base import Access
from dicomprep.urls import split_host

#: A data set in DICOM's JSON model (PS3.18 F.2), by tag.
JsonDataset = Mapping[str, Any]
PAUSES = (0.5, 2.0, 5.0)  # seconds before each new try
_LONGEST_PAUSE = 600  # that a server may ask for
_BUSY = (429, 502, 503, 504)
_CONNECT_SECONDS = 5
_SILENT_SECONDS = 120
_BLOCK = 1 << 20
_LONGEST_HEAD = 1 << 16  # of a part
_JSON = "application/dicom+json, application/json"
#: Without transfer-syntax=*, a server decompresses each file first (PS3.18 8.7.3.5.2).
_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'


class Interrupted(DicomprepError):
    """An answer didn't come, or not whole. Asking again may help."""


class Refused(DicomprepError):
    """The server answered one request with an error of its own."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """One server. Any thread may use it, and when the server asks one to wait, all do.

    Args:
        root: Such as dicomweb+https://pacs.example/dicom-web, without a password.
        access: Has any password that was in the URL, and the option `ca`.
    """

    def __init__(self, root: str, access: Access) -> None:
        scheme, _, rest = root.removeprefix("dicomweb+").partition("://")
        login, _, place = rest.rpartition("@") if "@" in rest.partition("/")[0] else ("", "", rest)
        if "?" in place or not urlsplit(f"//{place}").hostname:
            raise SettingError("A DICOMweb URL must look like dicomweb+https://pacs.example/dicom-web, with no query.")
        self.name = root
        self._base = f"{scheme}://{place.rstrip('/')}"
        self._user = unquote(login) or os.environ.get("DICOMWEB_USER")
        self._password = access.passwords.get(split_host(root)[0], os.environ.get("DICOMWEB_PASSWORD"))
        self._authority = access.options.get("ca") or os.environ.get("DICOMWEB_CA")
        self._threads = threading.local()
        self._not_before = 0.0

    def _session(self) -> requests.Session:
        if not hasattr(self._threads, "session"):
            session = requests.Session()
            if token := os.environ.get("DICOMWEB_TOKEN", "").strip():
                if not token.isascii() or not token.isprintable():  # the library's own error would show it
                    raise SettingError("DICOMWEB_TOKEN must be one line of plain characters.")
                session.auth = _Bearer(token)
            elif self._user and self._password is not None:
                session.auth = self._user.encode(), self._password.encode()  # type: ignore[assignment]
            self._threads.session = session
        return self._threads.session

    def _request(
        self, method: str, path: str, accept: str, patience: int = _SILENT_SECONDS, **more: Any
    ) -> requests.Response:
        """The start of an answer, after as many pauses as a busy server asks for."""
        headers = {"Accept": accept} | more.pop("headers", {})
        more |= {"timeout": (_CONNECT_SECONDS, patience), "verify": self._authority, "stream": True}
        for pause in (*PAUSES, *PAUSES[-1:] * 2, None):
            time.sleep(max(self._not_before - time.monotonic(), 0))
            try:
                response = self._session().request(method, f"{self._base}/{path}", headers=headers, **more)
            except requests.exceptions.SSLError as error:
                raise DicomprepError(
                    f"The certificate of {self.name} isn't trusted: {_root_cause(error)}. For a private authority, set "
                    "DICOMWEB_CA to its certificate's file."
                ) from None
            except (OSError, HTTPError) as error:
                raise Interrupted(f"Can't reach {self.name}: {_root_cause(error)}.") from None
            if response.status_code not in _BUSY or pause is None:
                break
            response.close()
            self._not_before = time.monotonic() + max(pause, self._asked_pause(response))
        if response.status_code in (401, 403, 407):
            response.close()
            raise DicomprepError(
                f"{self.name} refuses the credentials, or needs some (HTTP {response.status_code}). Set "
                "DICOMWEB_TOKEN, or DICOMWEB_USER and DICOMWEB_PASSWORD, or put them in .netrc."
            )
        return response

    def _asked_pause(self, response: requests.Response) -> float:
        try:
            seconds = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
        except InvalidHeader:
            return 0
        if seconds > _LONGEST_PAUSE:
            raise DicomprepError(f"{self.name} is busy, and asks for a pause of over {_LONGEST_PAUSE} s. Try later.")
        return seconds

    def _refusal(self, response: requests.Response) -> Refused:
        return Refused(f"{self.name} answers with HTTP {response.status_code}.", response.status_code)

    def search(
        self, path: str, query: Mapping[str, object], patience: int = _SILENT_SECONDS
    ) -> tuple[list[JsonDataset], bool]:
        """One page of a QIDO-RS search, and whether the server says that there is more (PS3.18 8.3.4.4.1)."""
        with self._request("GET", f"{path}?{urlencode(query, doseq=True, safe='*?')}", _JSON, patience) as response:
            if response.status_code not in (200, 204, 206):
                raise self._refusal(response)
            answers = self._json(response) if response.status_code != 204 else []
        if not isinstance(answers, list) or not all(isinstance(answer, dict) for answer in answers):
            raise DicomprepError(f"{self.name} doesn't answer a search as DICOMweb does. Check the URL's path.")
        return answers, response.status_code == 206 or "additional results" in response.headers.get("Warning", "")

    def _json(self, response: requests.Response) -> object:
        try:
            return response.json() if response.content else []
        except requests.JSONDecodeError:
            return None
        except (OSError, HTTPError) as error:
            raise Interrupted(f"The answer of {self.name} broke off: {_root_cause(error)}.") from None

    def retrieve(self, path: str, largest: int) -> Iterator[bytes]:
        """The files of a series or an instance by WADO-RS, each once it is whole. None may pass `largest` bytes."""
        with self._request("GET", path, _AS_STORED) as response:
            if response.status_code not in (200, 206):
                raise self._refusal(response)
            kind = email.message.Message()
            kind["Content-Type"] = response.headers.get("Content-Type", "")
            if kind.get_content_maintype() != "multipart" or not (boundary := kind.get_boundary()):
                raise Refused(f"{self.name} sends {kind.get_content_type()} in place of DICOM files.")
            try:
                yield from parts_of(response.iter_content(_BLOCK), boundary.encode(), largest)
            except (OSError, HTTPError) as error:
                raise Interrupted(f"The answer of {self.name} broke off: {_root_cause(error)}.") from None
            if response.status_code == 206:
                raise Interrupted(f"{self.name} says that it has sent only some of the files.")

    def store(self, file: bytes) -> tuple[int, JsonDataset]:
        """Send one file by STOW-RS. Returns the status and the answer. It follows no redirect."""
        boundary = uuid.uuid4().hex
        body = b"--%b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n--%b--\r\n" % (
            boundary.encode(),
            file,
            boundary.encode(),
        )
        headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
        with self._request(
            "POST", "studies", "application/dicom+json", headers=headers, data=body, allow_redirects=False
        ) as response:
            answer = self._json(response)
        answer = answer[0] if isinstance(answer, list) and answer else answer
        return response.status_code, answer if isinstance(answer, dict) else {}


class _Bearer(requests.auth.AuthBase):
    """A bearer token. It is an `auth`, and not a plain header, so that .netrc doesn't overrule it."""

    def __init__(self, token: str) -> None:
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _root_cause(error: BaseException) -> str:
    """The first failure of a chain. The later ones repeat the URL, whose query may name a patient."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return cause(error)


def parts_of(blocks: Iterable[bytes], boundary: bytes, largest: int) -> Iterator[bytes]:
    """The bodies of a multipart message (RFC 2046 5.1.1), which must end with its closing delimiter."""
    delimiter = b"\r\n--" + boundary
    held = bytearray(b"\r\n")
    searched = 0
    is_preamble = True
    for block in blocks:
        held += block
        while 0 <= (end := held.find(delimiter, searched)) <= len(held) - len(delimiter) - 2:
            if not is_preamble:
                if (start := held.find(b"\r\n\r\n", 0, min(end, _LONGEST_HEAD))) < 0:
                    raise Interrupted("A part of the server's answer has no headers.")
                with memoryview(held) as view:
                    body = bytes(view[start + 4 : end])
                yield body
            is_preamble = False
            del held[: end + len(delimiter)]
            searched = 0
            if held.startswith(b"--"):
                return
        searched = max(len(held) - len(delimiter) - 2, 0)
        if len(held) > largest:
            raise Refused(f"A file has over {largest:,} bytes. If that is right, raise the limit inflated_bytes.")
    raise Interrupted("The server's answer ends early.")


def text_of(answer: JsonDataset, tag: str) -> str:
    """An attribute of an answer, with a backslash between several values, or "" if it has none."""
    element = answer.get(tag)
    values = element.get("Value") if isinstance(element, dict) else None
    return "\\".join(str(value).strip() for value in values if value is not None) if isinstance(values, list) else ""
