"""Zip, tar and tar.gz archives as sources, and replacing each archive in a listing by its members.

Workers read the members of a zip or a tar in place. A tar.gz can only be read from the front, so it is read while it is
listed, once, and its members travel with their bytes; so do those of an archive within an archive.
"""

import gzip
import io
import re
import tarfile
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from dicomprep.errors import Skip, cause
from dicomprep.glossary import ARCHIVE
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import IN_MEMORY, span
from dicomprep.readers.sniff import ARCHIVES, HEAD, sniff
from dicomprep.sources.base import Source, SourceFile, Wanted, litter, shown
from dicomprep.sources.bundles import Bundle, download

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_DOCUMENTS = (".xlsx", ".docx", ".pptx", ".ods", ".odt", ".npz", ".jar", ".pt", ".pth", ".whl")
_LONGEST_TAR_HEADER = 1 << 20
_LONGEST_TAIL = 1 << 30  # of padding after a tar's end, before its CRC


class CorruptArchive(Skip):
    """A tar.gz is damaged at an unknown place, so that none of its members can be trusted."""


class Archive(Source):
    """An archive, whose members have paths that go on from its own.

    Args:
        file: The archive itself.
        stream: Its open bytes, which `list` reads. A copy in a worker has none, and opens the file again.
    """

    def __init__(self, file: SourceFile, stream: IO[bytes] | None = None) -> None:
        outer = file.source
        super().__init__(file.path, outer.number, outer.access)
        self.depth = outer.depth + 1
        self.is_remote = outer.is_remote
        self._is_in_place = outer.depth == 0 and outer.can_seek and not file.is_carried
        self._file = file._replace(data=None)
        self._stream = stream
        self._names: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Callable, tuple]:
        return type(self), (self._file,)

    def exists(self) -> bool:
        return self._file.source.exists()

    def is_in_place(self, member: SourceFile) -> bool:
        """Whether a member can be opened at any time. The others can be only while the listing stands at them."""
        return self._is_in_place and member.address is not None

    def _member(
        self, name: str, address: int | None, size: int, stamp: int, packed: int, skip: Skip | None
    ) -> SourceFile:
        parts = [part for part in re.split(r"[\\/]", name) if part not in ("", ".", "..")]
        name = shown("/".join(parts)) or "unnamed"
        self._names[name] += 1
        path = f"{self.root}/{name}" + (f" ({self._names[name]})" if self._names[name] > 1 else "")
        return SourceFile(self, path, address, size, stamp, packed if self.depth == 1 else 0, skip or litter(name))


class ZipArchive(Archive):
    """A zip file. The address of a member is its place in the directory."""

    _content: zipfile.ZipFile | None = None

    def __reduce__(self) -> tuple[Callable, tuple]:
        return _reopen_zip, (self._file,)

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        assert self._stream is not None
        self._content = zipfile.ZipFile(self._stream)
        try:
            for number, info in enumerate(self._content.filelist):
                if info.is_dir() or info.filename.endswith("\\"):
                    continue
                skip = None
                if info.flag_bits & 1:
                    skip = Skip("unsupported", "the zip member is encrypted; unpack the archive first")
                elif info.external_attr >> 28 == 0o12:
                    skip = Skip("link", "a link inside an archive")
                yield self._member(_zip_name(info), number, info.file_size, info.CRC, info.compress_size, skip)
        finally:
            self._content = None

    def open(self, file: SourceFile) -> IO[bytes]:
        if self._content is None:
            stream = _buffered(self._file.open())
            weakref.finalize(self, stream.close)
            self._content = zipfile.ZipFile(stream)
        return self._content.open(self._content.filelist[file.address])


_last_zip: dict[tuple, ZipArchive] = {}


def _reopen_zip(file: SourceFile) -> ZipArchive:
    """A worker keeps the last zip open from batch to batch, since reading its directory each time is quadratic."""
    key = file.key, file.address, file.size, file.stamp
    archive = _last_zip.get(key) or ZipArchive(file)
    _last_zip.clear()
    _last_zip[key] = archive
    return archive


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and then they are read as code page 437."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


class TarArchive(Archive):
    """A tar file. The address of a member is the offset of its bytes, or None if they don't lie there as they are."""

    def __init__(self, file: SourceFile, stream: IO[bytes] | None = None, gzipped: bool = False) -> None:
        super().__init__(file, stream)
        self.downloads = file.source.downloads
        self._gzipped = gzipped

    def list(self, path: str = "", wanted: Wanted | None = None) -> Iterator[SourceFile]:
        assert self._stream is not None
        unpacked = _CheckedGzip(fileobj=self._stream) if self._gzipped else None
        try:
            with tarfile.open(fileobj=unpacked or self._stream, mode="r:", tarinfo=_StrictTarInfo) as self._content:
                yield from self._members(self._stream)
        except (Skip, tarfile.TarError):
            if unpacked:
                unpacked.check_to_the_end()
            raise
        if unpacked:
            unpacked.check_to_the_end()

    def _members(self, stream: IO[bytes]) -> Iterator[SourceFile]:
        position = 0
        while info := self._content.next():
            self._content.members.clear()  # type: ignore[attr-defined]  # or it remembers millions
            if info.isdir():
                continue
            self._info = info
            packed = stream.tell() - position
            position += packed
            offset = None if self._gzipped or info.issparse() else info.offset_data
            skip = None if info.isreg() else Skip("link", "a link or special file inside an archive")
            yield self._member(info.name, offset, info.size, self._file.stamp, packed, skip)

    def open(self, file: SourceFile) -> IO[bytes]:
        if self.is_in_place(file):
            return span(self._file.open(), file.address, file.size or 0)
        stream = self._content.extractfile(self._info)
        assert stream is not None
        return stream

    def fetch(self, file: SourceFile, part: range | None = None) -> bytes:
        whole = range(file.address, file.address + (file.size or 0))
        return self._file.source.fetch(self._file, whole if part is None else whole[part.start : part.stop])


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a cut or broken header for the archive's end, and would read a name of any length."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "_StrictTarInfo":
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            reason = "damaged" if type(error).__name__ == "InvalidHeaderError" else "truncated"
            raise Skip(reason, f"the tar archive is {reason} ({error}); members before that were read") from error

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in b"LKxgX" and self.size > _LONGEST_TAR_HEADER:
            raise Skip("damaged", f"the tar archive has a header of {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


class _CheckedGzip(gzip.GzipFile):
    """Once its data has proved corrupt, every read says so."""

    _fault: Skip | None = None

    def read(self, size: int | None = -1) -> bytes:
        with self._checking():
            return super().read(size)
        return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._checking():
            super().seek(offset, whence)
        return super().seek(0, io.SEEK_CUR)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        if self._fault:
            raise self._fault
        try:
            yield
        except (gzip.BadGzipFile, zlib.error) as error:
            if not str(error).startswith("Not a gzipped file"):  # that is other data after a sound end
                self._fault = CorruptArchive(
                    "damaged", f"the archive is corrupt, so none of its members is kept ({cause(error)})"
                )
                raise self._fault from error

    def check_to_the_end(self) -> None:
        for _ in range(_LONGEST_TAIL >> 20):
            if not self.read(1 << 20):
                break


def _buffered(stream: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(stream) if isinstance(stream, io.FileIO) else stream


class Unpacker:
    """Replaces the archives and the bundles in a listing by their members.

    Args:
        limits: Bounds on the members' sizes, and on archives within archives.
        wanted: Says which members to read.
        elsewhere: Unpacks a tar.gz on another machine, into the scratch folder.
        begin: Is told of each bundle before any is downloaded, and says what the cache has of it.
    """

    def __init__(
        self,
        limits: Limits,
        wanted: Callable[[SourceFile], bool] = lambda file: True,
        elsewhere: Callable[[SourceFile], list[SourceFile]] | None = None,
        begin: Callable[[SourceFile], Bundle] = Bundle,
    ) -> None:
        self._begin = begin
        self._limits = limits
        self._wanted = wanted
        self._elsewhere = elsewhere
        self._aside: list[SourceFile] = []

    def rounds(self, files: Iterable[SourceFile]) -> Generator[Iterator[SourceFile], None, None]:
        """The files, expanded; then the rounds of `download`; and then the members of what `sets_aside` has taken."""
        bundles: list[Bundle] = []
        yield self._expand_all(files, bundles)
        yield from download(bundles, self._limits)
        while archives := self._aside:
            self._aside = []
            yield (member for file in archives for member in self.expand(file, any_name=True))

    def _expand_all(self, files: Iterable[SourceFile], bundles: list[Bundle]) -> Iterator[SourceFile]:
        """The files, expanded. Bundles are put into `bundles` instead."""
        for file in files:
            if file.is_bundle:
                bundles.append(self._begin(file))
            else:
                yield from self.expand(file)

    def sets_aside(self, file: SourceFile, skip: Skip | None) -> bool:
        """Whether a worker found an archive under a name that didn't give it away. It then joins the next round."""
        found = skip is not None and skip.reason == ARCHIVE and not file.skip
        if found:
            self._aside.append(file)
        return found

    def expand(self, file: SourceFile, any_name: bool = False) -> Iterator[SourceFile]:
        """The file itself; or if it is an archive, its members, and then the archive with a skip that says how it went.

        Without `any_name`, a file is looked into only if its name suggests an archive, or its bytes are at hand.
        """
        if file.skip or not (any_name or file.is_carried or file.path.lower().endswith(_SUFFIXES)):
            yield file
            return
        try:
            with blaming_the_file(), _buffered(file.open()) as stream:
                kind = sniff(stream.read(HEAD))
                if kind in ARCHIVES:
                    stream.seek(0)
                    yield from self._members(file, stream, kind)
                    raise Skip(ARCHIVE, "read member by member")
        except Skip as skip:
            file.release()
            file = file._replace(skip=type(skip)(skip.reason, skip.detail), packed_size=0, data=None, copy=None)
        yield file

    def _members(self, file: SourceFile, stream: IO[bytes], kind: str) -> Iterator[SourceFile]:
        if file.path.lower().endswith(_DOCUMENTS):
            raise Skip("not-dicom", "not a DICOM file")
        self._limits.check("nesting", file.source.depth + 1)
        if kind == "tar.gz" and self._elsewhere and file.data is None:
            yield from self._unpacked_elsewhere(self._elsewhere(file))
            return
        archive = ZipArchive(file, stream) if kind == "zip" else TarArchive(file, stream, kind == "tar.gz")
        for member in archive.list():
            if kind == "tar.gz":  # skipping a member means inflating it, so the whole archive is given up
                self._limits.check("inflated_bytes", member.size or 0)
            if self._wanted(member):
                yield from self.expand(self._ready(archive, member))

    def _unpacked_elsewhere(self, unpacked: list[SourceFile]) -> Iterator[SourceFile]:
        *members, archive = unpacked
        for member in members:
            if self._wanted(member):
                yield member
            else:
                member.release()
        raise archive.skip or Skip("unreadable", "the archive changed while it was read")

    def _ready(self, archive: Archive, member: SourceFile) -> SourceFile:
        """A member as a worker can read it: in place, with its bytes, or with the reason why not."""
        size = member.size or 0
        in_place = archive.is_in_place(member)
        try:
            with blaming_the_file():
                if isinstance(archive, ZipArchive) or not in_place:
                    self._limits.check("inflated_bytes", size)
                if in_place or member.skip:
                    return member
                with member.open() as stream:
                    head = stream.read(HEAD)
                    if size <= IN_MEMORY:
                        return member._replace(data=head + stream.read())
                    if sniff(head) is None:
                        raise Skip("not-dicom", "not a DICOM file")
                    return member.spooled(head, stream)
        except Skip as skip:
            return member._replace(skip=skip)
