"""What the driver and its workers tell each other."""

from dataclasses import dataclass, field
from pathlib import Path

from dicomprep.cache.manifest import Part
from dicomprep.cache.records import Record
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pipeline.selection import Selection
from dicomprep.readers.blob import Digest
from dicomprep.recipe import Recipe
from dicomprep.sources.access import Access
from dicomprep.sources.items import Item

DOWNLOADS = 8  # that a worker has in flight at once


@dataclass(frozen=True)
class Job:
    """All that stays the same throughout a run."""

    recipe: Recipe
    limits: Limits = Limits()
    selection: Selection = Selection()
    tags: tuple[str, ...] = ()
    access: Access = field(default_factory=Access)
    staging: Path = Path()  # where workers leave their planes, and copies of large remote files
    adopt: bool = False  # their files become shards as they are, instead of being copied into full-size ones
    mapped: bool = False  # local files may be mapped instead of read
    renew: bool = False  # files that were read under earlier rules are read again
    keep_suspect: bool = False  # files whose pixels may be damaged are cached, and flagged


@dataclass(slots=True)
class Outcome:
    """What came of one item."""

    skip: Skip | None = None
    unchanged: bool = False  # it still has its known digest
    records: list[Record] = field(default_factory=list)  # one for each frame
    digest: Digest = Digest(0)
    identity: int = 0  # equal for copies of one image, however they are encoded
    staged: Part | None = None  # the file in which the records' slots lie
    members: list[Item] = field(default_factory=list)  # of an archive, and then the archive itself
    faster_decode: str | None = None  # the setting that would have saved time
