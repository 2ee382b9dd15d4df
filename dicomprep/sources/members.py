"""Listing the members of zip, tar and tar.gz archives."""

import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from dicomprep.errors import Skip, cause
from dicomprep.sources.items import Item

#: Begins the detail of a tar.gz that is damaged at an unknown place, so that none of its members can be trusted.
UNSOUND = "the archive is corrupt, so none of its members is kept"
_LONGEST_TAR_HEADER = 1 << 20
_LONGEST_TAIL = 1 << 30  # of padding after a tar's end, before its CRC

#: A member, and how to open it where a worker can't.
Member = tuple[Item, Callable[[], IO[bytes] | None] | None]


def of_zip(archive: Item, stream: IO[bytes], in_place: bool) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as content:
        for number, info in enumerate(content.filelist):
            if info.is_dir() or info.filename.endswith("\\"):
                continue
            item = Item(archive.source, _zip_name(info), info.file_size, info.CRC, info.compress_size)
            if info.flag_bits & 1:
                item.skip = Skip("unsupported", "the zip member is encrypted; unpack the archive first")
            elif info.external_attr >> 28 == 0o12:
                item.skip = Skip("link", "a link inside an archive")
            if in_place:
                item.url = archive.url
                item.member = number
            yield item, None if in_place else partial(content.open, info)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and then they are read as code page 437."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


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
                self._fault = Skip("damaged", f"{UNSOUND} ({cause(error)})")
                raise self._fault from error

    def check_to_the_end(self) -> None:
        for _ in range(_LONGEST_TAIL >> 20):
            if not self.read(1 << 20):
                break


def of_tar(archive: Item, stream: IO[bytes], kind: str, in_place: bool) -> Iterator[Member]:
    unpacked = _CheckedGzip(fileobj=stream) if kind == "tar.gz" else None
    position = 0
    try:
        with tarfile.open(fileobj=unpacked or stream, mode="r:", tarinfo=_StrictTarInfo) as content:
            while info := content.next():
                content.members.clear()  # type: ignore[attr-defined]  # or it remembers millions
                if info.isdir():
                    continue
                item = Item(archive.source, info.name, info.size, archive.stamp, stream.tell() - position)
                position = stream.tell()
                direct = in_place and kind == "tar" and not info.issparse()
                if not info.isreg():
                    item.skip = Skip("link", "a link or special file inside an archive")
                elif direct:
                    item.url = archive.url
                    item.start = info.offset_data
                yield item, None if direct else partial(content.extractfile, info)
    except (Skip, tarfile.TarError):
        if unpacked:
            unpacked.check_to_the_end()
        raise
    if unpacked:
        unpacked.check_to_the_end()
