"""`dp.verify`: checking a cache against its checksums."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import shards
from dicomprep.cache.manifest import PART_NAME, Manifest, Part, packed_error, shard_number
from dicomprep.cache.packed.checking import check_chunks
from dicomprep.cache.packed.pack import Pack, is_packed
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.writer import leftovers, writing
from dicomprep.disk import PathLike
from dicomprep.limits import Limits
from dicomprep.pipeline.ingest import cache_folder
from dicomprep.pipeline.reread import compare_with_sources, repair_shards
from dicomprep.pipeline.tasks import Job
from dicomprep.sources.base import Access
from dicomprep.text import count, printable, spans


@dataclass
class Verdict:
    """What `verify` found. `print(verdict)` explains it.

    Attributes:
        rows: How many rows were checked.
        problems: A sentence for each file that is damaged, missing, or left from an earlier copy.
        damaged: Rows whose pixels are still wrong or missing.
        repaired: Rows that were rebuilt.
        outdated: Rows that an earlier release read, and whose pixels, geometry, flags or stack would now differ.
        unchecked: Rows that may be outdated, but whose sources can't be read.

    Examples:
        >>> verdict = dp.verify("cache/")
        >>> verdict.ok, verdict.damaged, verdict.outdated
        (True, [], [])
    """

    rows: int
    problems: list[str] = field(default_factory=list)
    damaged: list[int] = field(default_factory=list)
    repaired: list[int] = field(default_factory=list)
    outdated: list[int] = field(default_factory=list)
    unchecked: list[int] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the cache is intact. Outdated rows don't count against that."""
        return not self.problems and not self.damaged

    def to_dict(self) -> dict[str, object]:
        """The verdict as JSON can hold it."""
        return vars(self) | {"ok": self.ok}

    def __str__(self) -> str:
        lines = [f"Repaired {count(len(self.repaired), 'row')}: {spans(self.repaired)}."] if self.repaired else []
        lines += self.problems
        if self.damaged:
            lines.append(f"Damaged: {count(len(self.damaged), 'row')} of {self.rows:,}: {spans(self.damaged)}.")
        if self.ok:
            lines.append(f"The cache is intact: {count(self.rows, 'row')}, and every checksum matches.")
        if self.outdated:
            lines.append(
                f"This release would read {count(len(self.outdated), 'row')} differently: {spans(self.outdated)}."
            )
        if self.unchecked:
            lines.append(
                f"An earlier release read {count(len(self.unchecked), 'row')} whose sources can't be compared now: "
                f"{spans(self.unchecked)}."
            )
        if self.outdated or self.unchecked:
            lines.append("To renew them, run the ingest again with --renew. Rows keep their numbers.")
        return "\n".join(map(printable, lines))


def verify(
    cache: PathLike,
    *,
    repair: bool = False,
    rows: ArrayLike | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Verdict:
    """Compare every plane of a cache with its checksum.

    If an earlier release made the cache, the files that this one may read differently are compared with it too.

    Args:
        cache: Its folder or URL. The chunks of a packed cache are all fetched, whatever a mirror has.
        repair: Rebuild damaged rows from their sources. A row whose source is gone or has changed is marked stale,
            so that the rest of the cache opens again, and the next ingest that finds the file fills it.
        rows: Check only these, and the other rows in their shards.
        limits: Bounds on one file's size and time.
        storage_options: Options for fsspec, such as {"anon": True}.

    Examples:
        >>> print(dp.verify("cache/"))
        The cache is intact: 16 rows, and every checksum matches.
    """
    if is_packed(cache):
        if repair:
            raise packed_error(cache)
        pack = Pack(cache, storage_options)
        contents = pack.contents()
        verdict = Verdict(*check_chunks(pack, contents, rows))
        verdict.problems += _missing_included_files(pack, contents.manifest)
        return verdict
    folder = cache_folder(cache)
    snapshot = Snapshot.read(folder)
    job = Job(snapshot.manifest.recipe, limits or Limits(), access=Access(dict(storage_options or {})))
    chosen = None if rows is None else snapshot.check_rows(rows).ravel()
    verdict = _check_and_repair(folder, job, chosen) if repair else _check(snapshot, chosen)[0]
    verdict.problems += _missing_included_files(Pack(folder), snapshot.manifest)
    verdict.outdated, verdict.unchecked = compare_with_sources(
        Snapshot.read(folder) if repair else snapshot, job, chosen
    )
    return verdict


def _check_and_repair(folder: Path, job: Job, chosen: NDArray[np.int64] | None) -> Verdict:
    with writing(folder, None) as writer:
        verdict, broken = _check(writer.before, chosen)
        if not broken:
            return verdict
        lost = repair_shards(writer, job.with_scratch(writer.staging), verdict.damaged, broken)
    problems = ["These rows' sources are gone or changed, so they are stale until an ingest finds them."]
    if writer.manifest.withheld is not None:
        problems = ["A pseudonymised copy has no sources, so these rows are stale now. Make the copy again."]
    return Verdict(verdict.rows, problems * bool(lost), sorted(lost), sorted(set(verdict.damaged) - lost))


def _check(snapshot: Snapshot, chosen: NDArray[np.int64] | None) -> tuple[Verdict, list[Part]]:
    """The verdict, and the damaged shards. Reading the tables checks them too."""
    recipe = snapshot.manifest.recipe
    broken = []
    expected = snapshot.checksums
    shard, slot = snapshot.places
    _ = snapshot.files
    _ = snapshot.erasures
    _ = snapshot.lineage
    by_shard = shards.rows_by_shard(shard, slot)
    parts = snapshot.manifest.shards
    verdict = Verdict(int((~snapshot.is_absent).sum()))
    if chosen is not None:
        numbers = set(shard[chosen].tolist())
        parts = [part for part in parts if shard_number(part) in numbers]
        verdict.rows = sum(len(by_shard.get(number, ())) for number in numbers)
    for part in parts:
        path = Path(snapshot.path, part.file)
        whole = xxhash.xxh3_64()
        found = []
        for plane in shards.read_planes(path, part.length, shards.plane_bytes(recipe)):
            whole.update(plane)
            found.append(shards.checksum(plane))
        rows = by_shard.get(shard_number(part), np.empty(0, np.int64))
        checksums = np.array(found + [0] * (part.length - len(found)), np.uint64)
        damaged = rows[(slot[rows] >= len(found)) | (checksums[slot[rows]] != expected[rows])].tolist()
        if not path.exists():
            problem = "is missing"
        elif len(found) < part.length:
            problem = f"is truncated or unreadable after {len(found):,} of {part.length:,} planes"
        elif damaged or whole.hexdigest() != part.checksum:
            problem = "doesn't match its checksum"
        elif not _has_header(path, part, snapshot):
            problem = "has a damaged header"
        else:
            continue
        verdict.problems.append(f"The shard {part.file} {problem}.")
        verdict.damaged += damaged
        broken.append(part)
    verdict.damaged.sort()
    verdict.problems += _files_of_earlier_copies(Path(snapshot.path), snapshot.manifest)
    return verdict, broken


def _missing_included_files(place: Pack, manifest: Manifest) -> list[str]:
    """A sentence for each file of labels, masks, boxes or a split that a copy should have, and lacks."""
    missing = [name for name in manifest.included if place.read(name) is None]
    return [f"The included file {name} is missing. Make the same copy again." for name in missing]


def _files_of_earlier_copies(folder: Path, manifest: Manifest) -> list[str]:
    """A sentence for each file that is left where a release was copied over an earlier one by hand."""
    left = sorted(filter(PART_NAME.fullmatch, leftovers(folder, manifest))) if manifest.release else []
    return [
        f"{name} is of an earlier copy, and may hold patients who were erased. --repair removes it." for name in left
    ]


def _has_header(path: Path, part: Part, snapshot: Snapshot) -> bool:
    """A shard that is still growing may declare more planes than are committed."""
    recipe = snapshot.manifest.recipe
    with path.open("rb") as file:
        found = file.read(shards.HEADER_BYTES)
    declared = found.partition(b"(")[2].partition(b",")[0]
    most = (path.stat().st_size - shards.HEADER_BYTES) // shards.plane_bytes(recipe)
    return declared.isdigit() and part.length <= int(declared) <= most and found == shards.header(recipe, int(declared))
