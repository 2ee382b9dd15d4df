"""An input file as it travels from the listing to a worker."""

import shutil
import uuid
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path
from typing import IO

from dicomprep.errors import Skip
from dicomprep.pixels.curves import Ramp
from dicomprep.readers.blob import Digest
from dicomprep.sources.access import is_remote

#: Names a file in a cache: the number of its source, and its path from there.
Key = tuple[int, str]


@dataclass(slots=True)
class Item:
    """A file, or a member of an archive."""

    source: int
    path: str  # as the index shows it
    size: int = 0
    stamp: int = 0  # changes whenever the content may have changed
    weight: int = 0  # its share of the bytes to be read, for the progress bar
    depth: int = 0  # the archives around it

    # The bytes are `data`, or else the file at `url`, its zip member number `member`, or its part from `start`.
    url: str = ""
    member: int | None = None
    start: int | None = None
    data: bytes | None = None
    temporary: bool = False  # `url` is a copy, to be removed when the item is done

    skip: Skip | None = None  # where the listing alone settles it
    missing: bool = False  # it is named by a list or a link, but is not there
    known_digest: Digest | None = None  # a file that still has this digest needs no work
    cached: bool = False  # it has rows, which no later filter takes away
    ranges: dict[int, Ramp] | None = None  # by frame, under scope="series"
    bins: int = 0  # about how many its histograms may have together
    focus: dict[int, list[Ramp]] | None = None  # by frame, the values that its histogram must be finest in

    def __reduce__(self) -> tuple[type, tuple]:
        """Pickled without its fields' names, which is three times as fast."""
        return Item, _values(self)

    @property
    def key(self) -> Key:
        return self.source, self.path

    @property
    def is_whole_file(self) -> bool:
        return self.data is None and self.member is None and self.start is None

    @property
    def is_local_file(self) -> bool:
        return self.is_whole_file and not is_remote(self.url)

    def spool(self, folder: Path, head: bytes, rest: IO[bytes] | None = None) -> None:
        """Copy the bytes to a file, for an item too large or too long-lived to hold in memory."""
        self.url = str(folder / uuid.uuid4().hex)
        self.data = None
        self.temporary = True
        with open(self.url, "wb") as copy:
            copy.write(head)
            if rest:
                shutil.copyfileobj(rest, copy, 1 << 20)

    def release(self) -> None:
        self.data = None
        if self.temporary:
            Path(self.url).unlink(missing_ok=True)


_values = attrgetter(*(field.name for field in fields(Item)))
