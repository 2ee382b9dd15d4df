"""What DICOMweb and DIMSE have in common: a server finds, sends and stores instances, level by level."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from dicomprep.errors import DicomprepError
from dicomprep.retries import retrying
from dicomprep.sources.base import Inbox

if TYPE_CHECKING:
    from pydicom import Dataset

T = TypeVar("T")
U = TypeVar("U")
#: The keys of a search with their values, by keyword. Below the study level, it has the UIDs of the levels above.
Query = Mapping[str, str]
#: A study, a series or an instance as a search describes it, by keyword; with "" where the server doesn't say.
Found = dict[str, str]

CONNECTIONS = 3  #: that one run has to a PACS at a time
CONNECT_SECONDS = 5
SILENT_SECONDS = 120  #: after which an answer is given up
#: The three levels of a search, each by the keyword of its UID.
STUDY = "StudyInstanceUID"
SERIES = "SeriesInstanceUID"
INSTANCE = "SOPInstanceUID"
#: By level, what a search asks to be told, with the tags. A server needn't know the counts.
RETURN_KEYS = {
    STUDY: {
        STUDY: 0x0020000D,
        "PatientID": 0x00100020,
        "StudyDate": 0x00080020,
        "AccessionNumber": 0x00080050,
        "NumberOfStudyRelatedSeries": 0x00201206,
        "NumberOfStudyRelatedInstances": 0x00201208,
    },
    SERIES: {
        STUDY: 0x0020000D,
        SERIES: 0x0020000E,
        "Modality": 0x00080060,
        "NumberOfSeriesRelatedInstances": 0x00201209,
    },
    INSTANCE: {INSTANCE: 0x00080018, "SOPClassUID": 0x00080016},
}
#: The statuses of storing (PS3.4 B.2.3, PS3.18 I.2), each by the first of its hexadecimal digits.
_STORE_STATUSES = {
    "C122": "it doesn't take this transfer syntax",
    "0122": "it doesn't take this SOP class",
    "0110": "it failed to process the file",
    "0124": "you may not store files there",
    "A7": "it is out of resources",
    "A9": "the file doesn't match its SOP class",
    "C": "it can't understand the file",
    "B000": "it has changed some attributes",
    "B006": "it has dropped some attributes",
    "B007": "the file doesn't match its SOP class",
}
_SURE_AFTER = 3
_DUPLICATE = (0x0111, 0xB00E)  # by the standard, and by Azure


class RequestFailed(DicomprepError):
    """One request to a PACS has failed. Any other error means that no request can succeed."""


class Interrupted(RequestFailed):
    """An answer didn't come, or not whole. Asking again may help."""


class Busy(RequestFailed):
    """The server has kept asking for pauses."""


class Refused(RequestFailed):
    """The server won't do what was asked. `status` is that of HTTP, if there is one."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class BadQuery(Refused):
    """The server can't apply the keys of a search. One with fewer keys may succeed."""


class AlreadyStored(Refused):
    """The server has an instance of this UID."""


class NotOffered(DicomprepError):
    """The server doesn't offer a service at all."""


class Answer(NamedTuple):
    """The result of a search."""

    found: dict[str, Found]  #: by UID
    is_cut: bool = False  #: the server has shown that there is more than it gave


class Retrieval(NamedTuple):
    """A request for the files of a series, or for one of them."""

    study: str
    series: str
    instance: str | None
    inbox: Inbox  #: is asked for room while a file arrives
    take: Callable[[bytes], bool]  #: is given each file, and returns whether that is one of those asked for


class Server(Protocol):
    """A PACS in one protocol. Several threads may use it at once."""

    name: str

    def check(self) -> None:
        """Raise unless the server is there and lets us in."""

    def find(self, level: str, query: Query, expected: int | None = None) -> Answer:
        """Search at one level. With as many results as `expected`, there is no need to ask whether more follow."""

    def shows_a_study(self) -> bool:
        """Whether it is known to show us any study at all."""

    def retrieve(self, retrieval: Retrieval) -> None:
        """Fetch some files as they are stored. Raises `RequestFailed` if the server shows that any is missing."""

    def store(self, file: "Dataset") -> list[str]:
        """Send one file, and return the server's warnings. A `Refused` has only the reason as its message."""

    def close(self) -> None:
        """End all connections. A later request opens new ones."""


def patiently(action: Callable[[], T]) -> T:
    """Make a request, and again after a pause if it is interrupted."""
    return retrying(action, lambda error: isinstance(error, Interrupted))


def in_parallel(action: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """The results of many requests in their order, of which a few are under way at a time."""
    threads = ThreadPoolExecutor(CONNECTIONS)
    try:
        return list(threads.map(action, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class Quirk:
    """Something that a server refuses, such as an optional key. One refusal may be chance, so it takes a few."""

    def __init__(self) -> None:
        self._seen = 0

    def __bool__(self) -> bool:
        return self._seen >= _SURE_AFTER

    def note(self) -> None:
        """Count one sign of it."""
        self._seen += 1


def count_in(found: Found, keyword: str) -> int | None:
    """One of the counts in a result, or None if the server doesn't count. Some give 0 then."""
    text = found.get(keyword, "")
    return int(text) or None if text.isdecimal() else None


def store_status(status: int) -> str:
    """What the status of storing a file means, with its code."""
    code = f"{status:04X}"
    meanings = (meaning for start, meaning in _STORE_STATUSES.items() if code.startswith(start))
    return f"{next(meanings, 'it gives a code of its own')} ({code})"


def store_refusal(status: int) -> Refused:
    """The error for a file that was not stored."""
    return (AlreadyStored if status in _DUPLICATE else Refused)(store_status(status))
