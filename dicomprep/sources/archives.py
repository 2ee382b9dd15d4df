"""Replacing archives by their members, which are read in place.

Workers read the members of a zip or a tar themselves. A tar.gz can only be read from the front, so it is read
here, once, and its members travel with their bytes; so do those of an archive within an archive.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from dicomprep.cache.records import ARCHIVE
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.readers.blob import IN_MEMORY
from dicomprep.readers.sniff import ARCHIVES, HEAD, sniff
from dicomprep.sources import members
from dicomprep.sources.access import Access, is_http
from dicomprep.sources.items import Item
from dicomprep.sources.listing import litter, shown
from dicomprep.sources.opener import Opener

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_DOCUMENTS = (".xlsx", ".docx", ".pptx", ".ods", ".odt", ".npz", ".jar", ".pt", ".pth", ".whl")


class Unpacker:
    """Replaces archives by their members.

    Args:
        wanted: Says which members to read.
        elsewhere: Expands a tar.gz on another machine, into files in `scratch`.
    """

    def __init__(
        self,
        limits: Limits,
        access: Access,
        scratch: Path,
        wanted: Callable[[Item], bool] = lambda item: True,
        elsewhere: Callable[[Item], list[Item]] | None = None,
    ) -> None:
        self._limits = limits
        self._access = access
        self._scratch = scratch
        self._wanted = wanted
        self._elsewhere = elsewhere
        self._aside: list[Item] = []

    def rounds(self, items: Iterable[Item]) -> Iterator[Iterator[Item]]:
        """The items, expanded; and then the members of what `sets_aside` took meanwhile, until there is none."""
        yield (member for item in items for member in self.expand(item))
        while archives := self._aside:
            self._aside = []
            yield (member for item in archives for member in self.expand(item, suspect=True))

    def sets_aside(self, item: Item, skip: Skip | None) -> bool:
        """Whether a worker found an archive under a name that didn't give it away. It then joins the next round."""
        if found := bool(skip and skip.reason == ARCHIVE and not item.skip):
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
        opener = Opener(self._access, self._scratch)
        try:
            with blaming_the_file(), opener.stream(item) as stream:
                kind = sniff(stream.read(HEAD))
                if kind in ARCHIVES:
                    if name.endswith(_DOCUMENTS):
                        raise Skip("not-dicom", "not a DICOM file")
                    self._limits.check("nesting", item.depth + 1)
                    if kind == "tar.gz" and self._elsewhere and item.data is None:
                        *unpacked, closing = self._elsewhere(item)
                        yield from filter(self._keep, unpacked)
                        raise closing.skip or Skip("unreadable", "the archive changed while it was read")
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

    def _keep(self, member: Item) -> bool:
        if not (wanted := self._wanted(member)):
            member.release()
        return wanted

    def _members(self, archive: Item, stream: IO[bytes], kind: str) -> Iterator[Item]:
        seen: Counter[str] = Counter()
        in_place = archive.is_whole_file and not archive.temporary and not is_http(archive.url)
        listed = (
            members.of_zip(archive, stream, in_place)
            if kind == "zip"
            else members.of_tar(archive, stream, kind, in_place)
        )
        for item, open_member in listed:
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
