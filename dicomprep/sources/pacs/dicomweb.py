"""A PACS through DICOMweb (PS3.18): QIDO-RS finds, WADO-RS retrieves and STOW-RS stores.

requests sees to .netrc, proxies and certificates, and drops the credentials when a redirect leads to another host.
"""

import email.message
import io
import json
import math
import os
import shlex
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import requests
from urllib3.exceptions import HTTPError, InvalidHeader
from urllib3.util import Retry

from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.retries import retrying
from dicomprep.sources.base import Access
from dicomprep.sources.pacs.multipart import parts_of, whole
from dicomprep.sources.pacs.server import (
    CONNECT_SECONDS,
    INSTANCE,
    RETURN_KEYS,
    SERIES,
    SILENT_SECONDS,
    STUDY,
    Answer,
    BadQuery,
    Busy,
    Found,
    Interrupted,
    Query,
    Quirk,
    Refused,
    Retrieval,
    patiently,
    store_refusal,
    store_status,
)
from dicomprep.urls import split_host

if TYPE_CHECKING:
    from pydicom import Dataset

#: A data set in DICOM's JSON model (PS3.18 F.2), by tag.
JsonDataset = Mapping[str, Any]
_RESOURCES = {STUDY: "studies", SERIES: "series", INSTANCE: "instances"}
_NO_STUDY = "2.25.1"  # a UID that matches nothing
_FIRST_ANSWER = 10  # seconds
_LONGEST_PAUSE = 600  # seconds that a server may ask for
_BUSY = (429, 502, 503, 504)
_MOST_PASSES = 20  # over the pages of a server that changes their order
_BLOCK = 1 << 20
_JSON = "application/dicom+json"
#: How files are asked for, the best first. Without transfer-syntax=*, a server decompresses them (PS3.18 8.7.3.5.2).
_FORMS = (
    'multipart/related; type="application/dicom"; transfer-syntax=*',
    "application/dicom; transfer-syntax=*",
    'multipart/related; type="application/dicom"',
)
_UNKNOWN_FORM = (400, 406, 415)
_FAILED, _STORED, _OTHER_FAILURES = 0x00081198, 0x00081199, 0x0008119A
_WARNING, _FAILURE = 0x00081196, 0x00081197


class WebServer:
    """A DICOMweb server. When it asks one thread to wait, all do.

    Args:
        root: Such as dicomweb+https://pacs.example/dicom-web, without a password.
        access: Has any password that was in the URL, and the options `ca` and `token_command`.
    """

    def __init__(self, root: str, access: Access) -> None:
        scheme, _, rest = root.removeprefix("dicomweb+").partition("://")
        login, _, place = rest.rpartition("@") if "@" in rest.partition("/")[0] else ("", "", rest)
        if "?" in place or not urlsplit(f"//{place}").hostname:
            raise SettingError("A DICOMweb URL must look like dicomweb+https://pacs.example/dicom-web, with no query.")
        self.name = root
        self._base = f"{scheme}://{place.rstrip('/')}"
        self._authority = access.options.get("ca") or os.environ.get("DICOMWEB_CA")
        if self._authority and not os.path.exists(self._authority):
            raise SettingError(f"The authority's certificate {self._authority} does not exist.")
        self._token = _Token(access.options.get("token_command") or os.environ.get("DICOMWEB_TOKEN_COMMAND"))
        self._session = requests.Session()
        user = unquote(login) or os.environ.get("DICOMWEB_USER")
        password = access.passwords.get(split_host(root)[0], os.environ.get("DICOMWEB_PASSWORD"))
        if user and password is not None:
            self._session.auth = user.encode(), password.encode()  # type: ignore[assignment]
        # Reading the environment for each request would take as long as the request.
        self._settings = self._session.merge_environment_settings(self._base, {}, True, self._authority, None)
        self._not_before = 0.0
        self._forms = _FORMS
        self._says_404_for_nothing = False
        self._refuses_includefield = Quirk()

    def close(self) -> None:
        self._session.close()

    # Requests

    def _request(
        self, path: str, headers: Mapping[str, str], body: bytes | None = None, patience: float = SILENT_SECONDS
    ) -> requests.Response:
        """The start of an answer, after the pauses that a busy server asks for, and with a new token if need be."""
        settings: Any = {**self._settings, "timeout": (CONNECT_SECONDS, patience), "allow_redirects": not body}

        def send(token: str) -> requests.Response:
            time.sleep(max(self._not_before - time.monotonic(), 0))
            auth = _Bearer(token) if token else None
            with self._connected(f"Can't reach {self.name}"):
                request = requests.Request(
                    "POST" if body else "GET", f"{self._base}/{path}", headers, None, body, auth=auth
                )
                response = self._session.send(self._session.prepare_request(request), **settings)
            if response.status_code in _BUSY:
                response.close()
                self._not_before = max(self._not_before, time.monotonic() + self._asked_pause(response))
                raise Busy(f"{self.name} is busy, and answers with HTTP {response.status_code}.")
            return response

        def when_ready(token: str) -> requests.Response:
            return retrying(partial(send, token), lambda error: isinstance(error, Busy), rounds=2)

        token = self._token.current()
        response = when_ready(token)
        if response.status_code in (401, 403) and (renewed := self._token.instead_of(token)) != token:
            response.close()
            response = when_ready(renewed)
        if response.status_code in (401, 407):
            response.close()
            raise DicomprepError(str(self._refusal(response)))
        return response

    @contextmanager
    def _connected(self, failure: str) -> Iterator[None]:
        """A block in which the network's errors are explained."""
        try:
            yield
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise Interrupted(f"{failure}: {_root_cause(error)}.") from None
            raise DicomprepError(
                f"The certificate of {self.name} isn't trusted: {_root_cause(error)}. For a private authority, set "
                "DICOMWEB_CA to its certificate's file."
            ) from None
        except (OSError, HTTPError) as error:
            raise Interrupted(f"{failure}: {_root_cause(error)}.") from None

    def _asked_pause(self, response: requests.Response) -> float:
        try:
            seconds = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
        except InvalidHeader:
            return 0
        if seconds > _LONGEST_PAUSE:
            raise DicomprepError(f"{self.name} is busy, and asks for a pause of over {_LONGEST_PAUSE} s. Try later.")
        return seconds

    def _refusal(self, response: requests.Response) -> Refused | Interrupted:
        status = response.status_code
        if status in (401, 403, 407):
            return Refused(
                f"{self.name} refuses the credentials, or needs some (HTTP {status}). Set DICOMWEB_TOKEN, or "
                "DICOMWEB_TOKEN_COMMAND for a token that expires; or DICOMWEB_USER and DICOMWEB_PASSWORD.",
                status,
            )
        message = f"{self.name} answers with HTTP {status}."
        if status in (408, 500):
            return Interrupted(message)
        return (BadQuery if status in (400, 501) else Refused)(message, status)

    def _json(self, response: requests.Response) -> object:
        with self._connected(f"The answer of {self.name} broke off"):
            try:
                return json.loads(response.content) if response.content else []
            except ValueError:
                return None

    # Finding

    def check(self) -> None:
        """The search is a narrow one, since some servers refuse a broad one. Others refuse one that finds nothing."""
        try:
            self._page("studies", {STUDY: _NO_STUDY}, STUDY, _FIRST_ANSWER)
        except Refused as narrow:
            try:
                self._page("studies", {"limit": 1}, STUDY, _FIRST_ANSWER)
            except Refused as broad:
                if broad.status == HTTPStatus.FORBIDDEN:
                    raise
                if broad.status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                    raise Refused(f"{broad} Check that the URL's path is that of its DICOMweb service.") from None
            self._says_404_for_nothing = narrow.status == HTTPStatus.NOT_FOUND

    def shows_a_study(self) -> bool:
        try:
            return bool(patiently(partial(self._page, "studies", {"limit": 1}, STUDY))[0])
        except Refused as refusal:
            return refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE

    def find(self, level: str, query: Query, expected: int | None = None) -> Answer:
        levels = list(_RESOURCES)
        above = [key for key in levels[: levels.index(level)] if key in query]
        path = _resource(*(query[key] for key in above)) + "/" * bool(above) + _RESOURCES[level]
        keys: dict[str, object] = {key: value for key, value in query.items() if key not in above}
        fields = [f"{tag:08X}" for key, tag in RETURN_KEYS[level].items() if key not in _RESOURCES]
        try:
            if not self._refuses_includefield:
                with suppress(BadQuery):
                    return self._all_pages(path, keys | {"includefield": fields}, level, expected)
            answer = self._all_pages(path, keys, level, expected)
        except Refused as refusal:
            if refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                return Answer({}, is_cut=True)
            raise
        self._refuses_includefield.note()
        return answer

    def _all_pages(self, path: str, keys: dict[str, object], level: str, expected: int | None) -> Answer:
        """The results of all pages, whose size is the server's choice.

        Pages that overlap show that their order has changed meanwhile, and so something was passed over. Then they are
        read again, until there are as many results as the shortest pass had places, or the order proves steady.
        """
        found: dict[str, Found] = {}
        before = None
        places = math.inf
        for _ in range(_MOST_PASSES):
            pages, has_more = self._one_pass(path, keys, level, expected)
            found |= {result[level]: result for page in pages for result in page}
            places = min(places, sum(len({result[level] for result in page}) for page in pages))
            if len(found) >= places or pages == before:
                return Answer(found, has_more)
            before = pages
        return Answer(found, is_cut=True)

    def _one_pass(
        self, path: str, keys: dict[str, object], level: str, expected: int | None
    ) -> tuple[list[list[Found]], bool]:
        """The pages up to the end, and whether the server says that it has more than it gives."""
        pages: list[list[Found]] = []
        seen: set[str] = set()
        offset = 0
        stale = 0  # pages in a row without anything new
        had_more = False
        while stale < _MOST_PASSES:
            try:
                page, has_more = patiently(
                    partial(self._page, path, keys | ({"offset": offset} if offset else {}), level)
                )
            except Refused as refusal:
                if not offset or refusal.status not in (400, 404, 413, 416):
                    raise
                return pages, had_more or not self._means_the_end(refusal)
            uids = {result[level] for result in page}
            if not page or (len(pages) == 1 and uids == seen and page == pages[0]):  # or it ignores the offset
                return pages, has_more or had_more
            pages.append(page)
            stale = stale + 1 if uids <= seen else 0
            seen |= uids
            offset += len(page)
            had_more = has_more
            if len(seen) == expected and not has_more:
                return pages, False
        return [[result for page in pages for result in page]], had_more  # it ignores the offset, and shuffles

    def _means_the_end(self, refusal: Refused) -> bool:
        """Whether the server refuses a page in this way wherever the offset lies past the last result."""
        try:
            patiently(partial(self._page, "studies", {STUDY: _NO_STUDY, "offset": 1}, STUDY))
        except Refused as past_the_end:
            return past_the_end.status == refusal.status
        return False

    def _page(
        self, path: str, keys: Mapping[str, object], level: str, patience: float = SILENT_SECONDS
    ) -> tuple[list[Found], bool]:
        """One page of a search, and whether the server says that there is more (PS3.18 8.3.4.4.1)."""
        query = urlencode(keys, doseq=True, safe="*?/:@", quote_via=quote)
        with self._request(f"{path}?{query}", {"Accept": _JSON}, patience=patience) as response:
            status = response.status_code
            if status == HTTPStatus.NO_CONTENT or (status == HTTPStatus.NOT_FOUND and self._says_404_for_nothing):
                response.raw.drain_conn()  # so that its connection is used again
                results: object = []
            elif status in (200, 206):
                results = self._json(response)
            else:
                raise self._refusal(response)
        tags = RETURN_KEYS[level]
        if not isinstance(results, list) or not all(_text(result, tags[level]) for result in results):
            raise DicomprepError(f"{self.name} doesn't answer a search as DICOMweb does. Check the URL's path.")
        has_more = status == HTTPStatus.PARTIAL_CONTENT or "additional results" in response.headers.get("Warning", "")
        return [{key: _text(result, tag) for key, tag in tags.items()} for result in results], has_more

    # Retrieving

    def retrieve(self, retrieval: Retrieval) -> None:
        uids = filter(None, (retrieval.study, retrieval.series, retrieval.instance))
        owner = object()
        with self._ask_for_files(_resource(*uids), is_one=bool(retrieval.instance)) as response:
            kind = email.message.Message()
            kind["Content-Type"] = response.headers.get("Content-Type", "")
            boundary = kind.get_boundary()
            if not boundary and kind.get_content_maintype() != "application":
                raise Refused(f"{self.name} sends {kind.get_content_type()} in place of DICOM files.")
            blocks = response.iter_content(_BLOCK)
            make_room = partial(retrieval.inbox.make_room, owner)
            try:
                with self._connected(f"The answer of {self.name} broke off"):
                    for file in (
                        parts_of(blocks, boundary.encode(), make_room) if boundary else whole(blocks, make_room)
                    ):
                        retrieval.take(file)
                        del file  # or it is held while the next arrives
                        retrieval.inbox.free_room(owner)
            finally:
                retrieval.inbox.free_room(owner)
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                raise Interrupted(f"{self.name} says that it has sent only some of the files.")

    def _ask_for_files(self, path: str, is_one: bool) -> requests.Response:
        """The start of a download, in the first form that the server takes. Next time that one is tried first."""
        for form in (form for form in self._forms if is_one or form.startswith("multipart")):
            response = self._request(path, {"Accept": form, "Accept-Encoding": "identity"})
            if response.status_code in (200, 206):
                if form.endswith("*"):  # one file that can't be had as it is stored says nothing of the next
                    self._forms = tuple(dict.fromkeys((form, *_FORMS)))  # type: ignore[assignment]
                return response
            response.close()
            if response.status_code not in _UNKNOWN_FORM:
                break
        raise self._refusal(response)

    # Storing

    def store(self, file: "Dataset") -> list[str]:
        """It follows no redirect."""
        boundary = uuid.uuid4().hex
        with io.BytesIO() as data:
            file.save_as(data)
            body = b"--%b\r\nContent-Type: application/dicom\r\n\r\n" % boundary.encode()
            body += b"%b\r\n--%b--\r\n" % (data.getvalue(), boundary.encode())
        headers = {"Accept": _JSON, "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
        with self._request("studies", headers, body) as response:
            answer = self._json(response)
        kind = response.headers.get("Content-Type", "").partition(";")[0]
        if response.ok and answer is None and "dicom" not in kind:  # such as a gateway's page for logging in
            raise Refused(f"it answers with {kind or 'something'}, and not as DICOMweb does")
        answer = answer[0] if isinstance(answer, list) and answer else answer
        status = response.status_code
        for item in (*_items(answer, _FAILED), *_items(answer, _OTHER_FAILURES)):
            code = _text(item, _FAILURE)
            raise store_refusal(int(code)) if code.isdecimal() else Refused("it gives no reason")
        if status != HTTPStatus.OK and not (status == HTTPStatus.ACCEPTED and _items(answer, _STORED)):
            raise type(self._refusal(response))(f"HTTP {status}")
        codes = [_text(item, _WARNING) for item in _items(answer, _STORED)]
        return [store_status(int(code)) for code in codes if code.isdecimal()]


class _Token:
    """The bearer token: what the user's command prints, or else DICOMWEB_TOKEN as it is at the moment."""

    def __init__(self, command: str | None) -> None:
        self._command = command
        self._printed = ""
        self._lock = threading.Lock()

    def current(self) -> str:
        return self.instead_of("")

    def instead_of(self, refused: str) -> str:
        """The token to try after one was refused. The command runs again, unless another thread has just run it."""
        with self._lock:
            if self._command and self._printed == refused:
                self._printed = self._run(self._command)
        token = self._printed or os.environ.get("DICOMWEB_TOKEN", "").strip()
        if not token.isascii() or not token.isprintable():  # the library's own error would show it
            raise SettingError("The token for DICOMweb must be one line of plain characters.")
        return token

    @staticmethod
    def _run(command: str) -> str:
        try:
            result = subprocess.run(shlex.split(command), stdout=subprocess.PIPE, timeout=SILENT_SECONDS)
        except subprocess.TimeoutExpired:
            raise DicomprepError(f"The command for the token hasn't ended within {SILENT_SECONDS} s.") from None
        except (OSError, ValueError) as error:
            raise SettingError(f"The command for the token can't be run: {cause(error)}.") from None
        if result.returncode or not result.stdout.strip():
            raise DicomprepError(f"The command for the token gave none, and ended with status {result.returncode}.")
        return result.stdout.decode("latin-1").strip()


class _Bearer(requests.auth.AuthBase):
    """A bearer token. It is an `auth`, and not a plain header, so that .netrc doesn't overrule it."""

    def __init__(self, token: str) -> None:
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _resource(*uids: str) -> str:
    """The path of a study, a series or an instance, whatever a server has put into their UIDs."""
    if any(not uid.strip(".") for uid in uids):
        raise Refused("A UID of only dots can't be asked for.")
    return "/".join(f"{name}/{quote(uid, safe='')}" for name, uid in zip(_RESOURCES.values(), uids, strict=False))


def _root_cause(error: BaseException) -> str:
    """The first failure of a chain. The later ones repeat the URL, whose query may name a patient."""
    while (earlier := error.__cause__ or error.__context__) and not isinstance(earlier, DicomprepError):
        error = earlier
    return cause(error)


def _values(dataset: object, tag: int) -> list:
    element = dataset.get(f"{tag:08X}") or dataset.get(f"{tag:08x}") if isinstance(dataset, dict) else None
    values = element.get("Value") if isinstance(element, dict) else None
    return values if isinstance(values, list) else []


def _text(dataset: object, tag: int) -> str:
    """An attribute of a data set, with a backslash between several values, or "" if it has none."""
    return "\\".join(str(value).strip(" \0") for value in _values(dataset, tag) if value is not None)


def _items(dataset: object, tag: int) -> list[JsonDataset]:
    return [item for item in _values(dataset, tag) if isinstance(item, dict)]
