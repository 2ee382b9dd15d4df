"""What an ingest needs of any source of files, and a file as it travels from the listing to a worker."""

import io
import os
import shutil
import tempfile
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from dicomprep import temporary
from dicomprep.cache.conditions import Condition
from dicomprep.disk import read_at
from dicomprep.errors import DicomprepError, Skip, cause
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.readers.blob import IN_MEMORY, Blob, DerivedStream
from dicomprep.urls import Logins

#: Names a file in a cache: the number of its source, and its path from there.
FileKey = tuple[int, str]
#: Says by its path whether to look at a file or folder.
Wanted = Callable[[str], bool]
_BLOCK = 1 << 20
_WAITING_BYTES = 48 << 20  # of the downloaded files that nobody has taken yet
_LARGE = 16 << 20  # only one file at a time may grow past this as it is downloaded
_LITTER = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "autorun.inf", "icon\r"}
_LITTER_FOLDERS = (
    "__MACOSX/",
    "$RECYCLE.BIN/",
    "System Volume Information/",
    ".Trashes/",
    ".Spotlight-V100/",
)


class Location(NamedTuple):
    """A file or folder to read. Paths in the index are relative to `root`; `path` is "" for all of it."""

    root: str
    path: str = ""


@dataclass
class Access(Logins):
    """What sources need from a run, besides its logins.

    Attributes:
        scratch: A folder for temporary copies; by default one that goes with the program.
        avoid: A folder that is never listed, since the cache is written there.
        conditions: The run's filters. A source may leave out what fails them, but need not.
        connected: By root, the catalogue of each PACS that the run has reached. It stays in this process.
    """

    scratch: Path | None = None
    avoid: Path | None = None
    conditions: tuple[Condition, ...] = ()
    connected: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"connected": {}}

    def close(self) -> None:
        """End the connections to any PACS."""
        for catalogue in list(self.connected.values()):
            catalogue.server.close()


class Source(ABC):
    """A place that holds files: a folder, a store behind a URL, or an archive.

    It is pickled to the workers along with its files, so it must keep no open connection among its attributes.

    Args:
        root: Its folder or URL, without any secret, as the cache stores it.
        number: Its place among the cache's sources.
        access: The run's options and secrets.
    """

    #: Whether reading costs a download. Large files are then copied to the scratch folder as they are read.
    is_remote = False
    #: How many small files a worker fetches at once, ahead of their use; 0 for none.
    downloads = 0
    #: Whether going back in an open file is cheap, so that workers can read an archive's members in place.
    can_seek = True
    #: How many of its bundles are read at once.
    connections = 1
    #: Whether its files may wait in the scratch folder. If not, the driver fetches them again when they are needed.
    may_spool = True
    #: Whether a file that it no longer has was deleted, and so leaves the cache. A folder's may only have been moved.
    tells_deletions = False
    #: The archives around its files.
    depth = 0

    def __init__(self, root: str, number: int, access: Access) -> None:
        self.root = root
        self.number = number
        self.access = access

    @abstractmethod
    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator["SourceFile"]:
        """Every file at or under a path, in an order that depends on nothing but their names.

        `wanted` only saves work: a source may pass over the files and folders that it refuses.
        """

    @abstractmethod
    def open(self, file: "SourceFile") -> IO[bytes]:
        """The bytes of one of its files, as a seekable stream that the caller closes."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether the root is still there. If it isn't, a new root with the same files is taken for its new place."""

    def resolve(self) -> Sequence[Location]:
        """What the user means by naming this root. Raises if it is not there."""
        if not self.exists():
            raise DicomprepError(f"The source {self.root} does not exist. Check its spelling.")
        return [Location(self.root)]

    def starts(self, paths: Sequence[str]) -> Sequence[str]:
        """What to list in order to find some paths."""
        return [""]

    def members(self, bundle: "SourceFile", cached: Mapping[str, bool], inbox: "Inbox") -> Collection[str]:
        """Download the files of a listed bundle, on a thread of its own. Raises `Skip` unless all have come.

        Args:
            bundle: As `list` gave it.
            cached: By path, the files that the cache has of it, and whether each is up to date.
            inbox: Is given each file that isn't, with its bytes and `in_bundle`. Its path is the bundle's and a name.

        Returns:
            The paths of all its files.
        """
        raise NotImplementedError

    def look_up(self, bundles: Collection[str]) -> Mapping[str, "SourceFile | None"]:
        """With `tells_deletions`, some bundles by their paths, as `list` would give them; None for the deleted ones."""
        raise NotImplementedError

    def values_of(self, keyword: str, studies: Collection[str] | None = None) -> Collection[str] | None:
        """The values of a filter's attribute that the listing has shown, in some studies or all; or None if none."""
        return None

    def fetch(self, file: "SourceFile", part: range | None = None) -> bytes:
        """All bytes of a small file, or a part of any file. Several threads may call it at once."""
        with self.open(file) as stream:
            return stream.read() if part is None else read_at(stream, part.start, len(part))


class SourceFile(NamedTuple):
    """A file of a source, or a member of an archive."""

    source: Source
    path: str  #: from the source's root, as the index shows it
    address: Any = None  #: whatever the source needs to open it, such as a URL
    size: int | None = None  #: None if the source doesn't say
    #: Changes whenever the content may, and is below 2**63. With 0, for unknown, each run hashes the file.
    stamp: int = 0
    packed_size: int | None = None  #: what is read for it, where that is not its size
    skip: Skip | None = None  #: where the listing alone settles it
    missing: bool = False  #: it is named by a list or a link, but is not there
    data: bytes | None = None  #: its bytes, if they travel with it
    copy: str | None = None  #: or else a temporary file that holds them, until `release`
    is_bundle: bool = False  #: it stands for several files that come together, such as a series on a PACS
    in_bundle: bool = False  #: it is one of those
    about: Record | None = None  #: of a bundle, the columns of the index that the listing tells

    @property
    def key(self) -> FileKey:
        return self.source.number, self.path

    @property
    def weight(self) -> int:
        """The file's share of the bytes to be read, for the progress bar."""
        return (self.size or 0) if self.packed_size is None else self.packed_size

    @property
    def is_carried(self) -> bool:
        """Whether it has been read out of its source already."""
        return self.data is not None or self.copy is not None

    @property
    def carried_bytes(self) -> int:
        """What it takes up, in memory or in the scratch folder, while it waits for a worker."""
        return len(self.data) if self.data is not None else (self.size or 0) * self.is_carried

    @property
    def is_fetched_ahead(self) -> bool:
        """Whether a worker should download it whole before it is needed."""
        return bool(self.source.downloads and 0 < (self.size or 0) <= IN_MEMORY and not (self.skip or self.is_carried))

    def open(self) -> IO[bytes]:
        """The file's bytes as a seekable stream."""
        if self.data is not None:
            return io.BytesIO(self.data)
        return self.source.open(self) if self.copy is None else io.FileIO(self.copy)

    def blob(self, mapped: bool = False) -> Blob:
        """The file's bytes for a reader, to be used in a `with` block. A large local file may be `mapped`."""
        if self.skip:
            raise self.skip
        try:
            stream = self.open()
        except OSError as error:
            raise Skip("unreadable", cause(error)) from error
        try:
            if isinstance(stream, io.FileIO):
                size = os.fstat(stream.fileno()).st_size
                path = None if self.copy else os.fspath(stream.name)
                return Blob(io.BufferedReader(stream) if size > IN_MEMORY else stream, size, path, mapped)
            source = self.source
            size = self.size or stream.seek(0, io.SEEK_END)
            stream.seek(0)
            if size > IN_MEMORY and source.is_remote and source.can_seek and not self.is_carried:
                stream = copied(stream, size, source.access.scratch)
            return Blob(stream, size)
        except BaseException:
            stream.close()
            raise

    def spooled(self, head: bytes, rest: IO[bytes] | None = None) -> "SourceFile":
        """The file with its bytes in the scratch folder, for one too large or too long-lived to hold in memory."""
        path = os.path.join(
            self.source.access.scratch or temporary.lasting_folder(f"spool-{os.getpid()}"), uuid.uuid4().hex
        )
        with open(path, "wb") as copy:
            copy.write(head)
            if rest:
                shutil.copyfileobj(rest, copy, _BLOCK)
        return self._replace(data=None, copy=path)

    def put_aside(self) -> "SourceFile":
        """The file without its bytes in memory, to be read again later."""
        if self.data is None:
            return self
        return self.spooled(self.data) if self.source.may_spool else self._replace(data=None)

    def release(self) -> None:
        """Remove its temporary copy."""
        if self.copy is not None:
            Path(self.copy).unlink(missing_ok=True)


class Inbox:
    """The files that threads have downloaded, until they are taken. It keeps a bound on their bytes.

    A thread waits while too much lies here, or while another is in the middle of a large file.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._files: deque[SourceFile] = deque()
        self._bytes = 0
        self._large: object = None  # the download that may grow
        self._is_closed = False
        self._changed = threading.Condition()

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._is_closed or is_ready())
        if self._is_closed:
            raise DicomprepError("The download was stopped.")

    def make_room(self, download: object, size: int) -> None:
        """Wait until a file may have `size` bytes so far. `download` is any object that stands for its connection."""
        if size > self._limits.inflated_bytes:
            self._limits.check("inflated_bytes", size)
        if self._is_closed or (size > _LARGE and self._large is not download):
            with self._changed:
                self._wait(lambda: self._large is None and self._bytes <= _WAITING_BYTES)
                self._large = download

    def free_room(self, download: object) -> None:
        """Say that a download's file was put here, or given up."""
        if self._large is download:
            with self._changed:
                self._large = None
                self._changed.notify_all()

    def put(self, file: SourceFile) -> None:
        """Add a file, once there is room."""
        with self._changed:
            self._wait(lambda: self._bytes <= _WAITING_BYTES)
            self._files.append(file)
            self._bytes += file.carried_bytes
            self._changed.notify_all()

    def take(self, seconds: float) -> list[SourceFile]:
        """The oldest file; or none, if none comes in time."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._files, seconds):
                return []
            self._bytes -= self._files[0].carried_bytes
            self._changed.notify_all()
            return [self._files.popleft()]

    def close(self) -> None:
        """Make every download raise at its next step."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


def copied(stream: IO[bytes], size: int | None, scratch: Path | None) -> IO[bytes]:
    """A stream that is copied to a temporary file as far as it is read, so that going back costs no download."""
    return io.BufferedReader(_Copied(stream, size, scratch))


class _Copied(DerivedStream):
    def __init__(self, stream: IO[bytes], size: int | None, scratch: Path | None) -> None:
        self._stream = stream
        self._copy = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        if size is None:  # only its end tells
            shutil.copyfileobj(stream, self._copy, _BLOCK)
        self.size = self._copy.tell() if size is None else size

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        missing = self.position + len(buffer) - self._copy.seek(0, io.SEEK_END)
        while missing > 0 and (block := self._stream.read(_BLOCK)):
            missing -= self._copy.write(block)
        self._copy.seek(self.position)
        data = self._copy.read(len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        self._stream.close()
        self._copy.close()
        super().close()


def listing_order(path: str) -> list[str]:
    """The order of every listing, local or not. It puts "x.dcm" before its copy "x(1).dcm"."""
    return path.replace(".", "\0").split("/")


def shown(path: str) -> str:
    """A path as the index can hold it: bytes that aren't UTF-8 are spelled as escapes."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def litter(path: str) -> Skip | None:
    """The skip for what macOS and Windows leave behind, deleted files included."""
    name = path.rpartition("/")[2]
    if name.lower() in _LITTER or name.startswith("._") or name.endswith(":Zone.Identifier"):
        return Skip("litter", "a macOS or Windows housekeeping file")
    for folder in _LITTER_FOLDERS:
        if folder in path:
            return Skip("litter", f"it lies in {folder}")
    return None
