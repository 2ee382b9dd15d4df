"""The members of zip, tar and tar.gz archives, read in place.

Workers read the members of a zip or a tar themselves. A tar.gz can only be read from the front, so it is read
here, once, and its members travel with their bytes; so do those of an archive within an archive.
"""

import gzip
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from dicomprep.cache.schema import ARCHIVE
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.pools import Pool
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import IN_MEMORY
from dicomprep.readers.sniff import ARCHIVES, HEAD, sniff
from dicomprep.sources.items import Item, Opener, Options
from dicomprep.sources.listing import litter, shown

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_DOCUMENTS = (".xlsx", ".docx", ".pptx", ".ods", ".odt", ".npz", ".jar", ".pt", ".pth", ".whl")
_LONGEST_TAR_HEADER = 1 << 20

# A member, and how to open it where a worker can't.
Member = tuple[Item, Callable[[], IO[bytes] | None] | None]


class Unpacker:
    """Replaces archives by their members. Only members that are `wanted` are read."""

    def __init__(self, limits: Limits, options: Options, scratch: Path, wanted: Callable[[Item], bool]) -> None:
        self._limits = limits
        self._options = options
        self._scratch = scratch
        self._wanted = wanted
        self._aside: list[Item] = []

    def rounds(self, items: Iterable[Item]) -> Iterator[Iterator[Item]]:
        """The items, expanded; and then the members of what `sets_aside` took meanwhile, until there is none."""
        yield (member for item in items for member in self.expand(item))
        while archives := self._aside:
            self._aside = []
            yield (member for item in archives for member in self.expand(item, suspect=True))

    def sets_aside(self, item: Item, outcome: Outcome) -> bool:
        """Whether a worker found an archive under a name that didn't give it away. It then joins the next round."""
        if found := bool(outcome.skip and outcome.skip.reason == ARCHIVE and not item.skip):
            self._aside.append(item)
        return found

    def expand(self, item: Item, suspect: bool = False) -> Iterator[Item]:
        """The item itself; or if it is an archive, its members and then its own closing record.

        Only items whose name or bytes at hand suggest it are looked into, unless they are `suspect`.
        """
        name = item.path.lower()
        at_hand = item.data is not None or item.temporary
        if item.skip or not (suspect or at_hand or name.endswith(_SUFFIXES)):
            yield item
            return
        opener = Opener(self._options)
        try:
            with blaming_the_file(), opener.stream(item) as stream:
                kind = sniff(stream.read(HEAD))
                if kind in ARCHIVES:
                    if name.endswith(_DOCUMENTS):
                        raise Skip("not-dicom", "not a DICOM file")
                    self._limits.check("nesting", item.depth + 1)
                    stream.seek(0)
                    yield from self._members(item, stream, kind)
                    raise Skip(ARCHIVE, "read member by member")
        except Skip as skip:
            item.skip = Skip(skip.reason, skip.detail)
            item.weight = 0
            item.release()
        finally:
            opener.close()
        yield item

    def _members(self, archive: Item, stream: IO[bytes], kind: str) -> Iterator[Item]:
        seen: Counter[str] = Counter()
        in_place = archive.is_whole_file and not archive.temporary
        members = _zip(archive, stream, in_place) if kind == "zip" else _tar(archive, stream, kind, in_place)
        for item, open_member in members:
            parts = [part for part in re.split(r"[\\/]", item.path) if part not in ("", ".", "..")]
            name = shown("/".join(parts)) or "unnamed"
            seen[name] += 1
            item.path = f"{archive.path}/{name}" + (f" ({seen[name]})" if seen[name] > 1 else "")
            item.depth = archive.depth + 1
            item.skip = item.skip or litter(name)
            item.weight *= archive.depth == 0
            if kind == "tar.gz":  # skipping a member means inflating it, so the whole archive is given up
                self._limits.check("inflated_bytes", item.size)
            if not self._wanted(item):
                continue
            try:
                with blaming_the_file():
                    if kind == "zip" or open_member:
                        self._limits.check("inflated_bytes", item.size)
                    if open_member and not item.skip and (member := open_member()):
                        self._load(item, member)
            except Skip as skip:
                item.skip = skip
            yield from self.expand(item)

    def _load(self, item: Item, stream: IO[bytes]) -> None:
        head = stream.read(HEAD)
        if item.size <= IN_MEMORY:
            item.data = head + stream.read()
        elif sniff(head) is None:
            raise Skip("not-dicom", "not a DICOM file")
        else:
            item.spool(self._scratch, head, stream)


def survey_all(
    items: Iterable[Item], job: Job, pool: Pool, idle: Callable[[], None] = lambda: None
) -> Iterator[tuple[Item, Outcome]]:
    """Each file and each member of an archive, with what its header says. The archives themselves are left out."""
    unpacker = Unpacker(job.limits, job.storage_options, job.staging, lambda item: True)
    for members in unpacker.rounds(items):
        for item, outcome in pool.map(job, "survey", members, idle):
            if outcome.skip and outcome.skip.reason == ARCHIVE:
                unpacker.sets_aside(item, outcome)
            else:
                yield item, outcome


def _zip(archive: Item, stream: IO[bytes], in_place: bool) -> Iterator[Member]:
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


def _tar(archive: Item, stream: IO[bytes], kind: str, in_place: bool) -> Iterator[Member]:
    unpacked = gzip.GzipFile(fileobj=stream) if kind == "tar.gz" else stream
    position = 0
    with tarfile.open(fileobj=unpacked, mode="r:", tarinfo=_StrictTarInfo) as content:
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
    if kind == "tar.gz":
        unpacked.read(1 << 20)  # reaching the end makes gzip check its CRC
