"""What the driver and its workers tell each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dicomprep.cache.manifest import Part
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pipeline.selection import Selection
from dicomprep.recipe import Recipe


@dataclass(frozen=True)
class Job:
    """All that stays the same throughout a run."""

    recipe: Recipe
    limits: Limits = Limits()
    selection: Selection = Selection()
    tags: tuple[str, ...] = ()
    storage_options: dict[str, Any] = field(default_factory=dict)
    staging: Path = Path()  # where workers leave their planes
    adopt: bool = False  # their files become shards as they are, instead of being copied into full-size ones
    mapped: bool = False  # local files may be mapped instead of read


@dataclass(slots=True)
class Outcome:
    """What came of one item."""

    skip: Skip | None = None
    unchanged: bool = False  # it still has its known digest
    records: list[dict[str, Any]] = field(default_factory=list)  # one for each frame
    digest: int = 0  # of the file's bytes
    identity: int = 0  # equal for copies of one image, however they are encoded
    staged: Part | None = None  # the file in which the records' slots lie
    could_be_faster: bool = False
