"""Checking a cache against its checksums, and rebuilding damaged rows from their sources."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dicomprep.cache import shards
from dicomprep.cache.manifest import Part, shard_number
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.writer import CacheWriter, writing
from dicomprep.disk import PathLike, replacing
from dicomprep.limits import Limits
from dicomprep.pipeline import finder
from dicomprep.pipeline.ingest import cache_folder
from dicomprep.pipeline.ledger import Key, Ledger
from dicomprep.pipeline.recorder import StagedPlanes
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import LocalPool
from dicomprep.pixels.curves import Ramp
from dicomprep.sources.items import Item
from dicomprep.text import count, printable


@dataclass
class Verdict:
    """`print(verdict)` explains it."""

    rows: int
    problems: list[str] = field(default_factory=list)  #: one for each damaged shard
    damaged: list[int] = field(default_factory=list)  #: rows whose pixels are still wrong or missing
    repaired: list[int] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems and not self.damaged

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"ok": self.ok}

    def __str__(self) -> str:
        lines = [f"Repaired {count(len(self.repaired), 'row')}: {_spans(self.repaired)}."] if self.repaired else []
        lines += self.problems
        if self.damaged:
            lines.append(f"Damaged: {count(len(self.damaged), 'row')} of {self.rows:,}: {_spans(self.damaged)}.")
        if self.ok:
            lines.append(f"The cache is intact: {count(self.rows, 'row')}, and every checksum matches.")
        return "\n".join(map(printable, lines))


def _spans(rows: list[int], most: int = 50) -> str:
    """Such as "3, 7-12"."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0])]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    return ", ".join(words + ["..."] * (len(runs) > most))


def verify(
    cache: PathLike,
    *,
    repair: bool = False,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Read every plane and compare it with its checksum. With `repair`, rebuild the damaged ones.

    A row whose source is gone or has changed can't be rebuilt. It is marked stale, so that the rest of the
    cache opens again, and the next ingest that finds the file fills it.
    """
    folder = cache_folder(cache)
    if not repair:
        return _check(Snapshot(folder))[0]
    with writing(folder, None) as writer:
        verdict, broken = _check(writer.before)
        if not broken:
            return verdict
        job = Job(
            writer.recipe,
            limits or Limits(),
            storage_options=dict(storage_options or {}),
            staging=writer.staging,
        )
        lost = _repair(writer, job, verdict.damaged, broken)
    problems = ["These rows' sources are gone or changed, so they are stale until an ingest finds them."]
    return Verdict(verdict.rows, problems * bool(lost), sorted(lost), sorted(set(verdict.damaged) - lost))


def _check(snapshot: Snapshot) -> tuple[Verdict, list[Part]]:
    """The verdict, and the damaged shards. Reading the tables checks them too."""
    recipe = snapshot.manifest.recipe
    verdict = Verdict(snapshot.manifest.rows)
    broken = []
    expected = snapshot.columns("checksum")[0].to_numpy()
    shard, slot = snapshot.places
    _ = snapshot.files
    order = np.argsort(shard, kind="stable")
    ordered = shard[order]
    for part in snapshot.manifest.shards:
        whole = xxhash.xxh3_64()
        found = []
        for plane in _planes(snapshot.folder / part.file, part.length, shards.plane_bytes(recipe)):
            whole.update(plane)
            found.append(shards.checksum(plane))
        rows = order[slice(*np.searchsorted(ordered, [shard_number(part), shard_number(part) + 1]))]
        checksums = np.array(found + [0] * (part.length - len(found)), np.uint64)
        damaged = rows[(slot[rows] >= len(found)) | (checksums[slot[rows]] != expected[rows])].tolist()
        if not (snapshot.folder / part.file).exists():
            problem = "is missing"
        elif len(found) < part.length:
            problem = f"is truncated or unreadable after {len(found):,} of {part.length:,} planes"
        elif damaged or whole.hexdigest() != part.checksum:
            problem = "doesn't match its checksum"
        elif not _has_header(snapshot.folder / part.file, part, snapshot):
            problem = "has a damaged header"
        else:
            continue
        verdict.problems.append(f"The shard {part.file} {problem}.")
        verdict.damaged += damaged
        broken.append(part)
    verdict.damaged.sort()
    return verdict, broken


def _planes(path: Path, length: int, size: int) -> Iterator[bytes]:
    """As many whole planes as can be read."""
    try:
        with path.open("rb") as file:
            file.seek(shards.HEADER_BYTES)
            while length and len(plane := file.read(size)) == size:
                length -= 1
                yield plane
    except OSError:
        return


def _has_header(path: Path, part: Part, snapshot: Snapshot) -> bool:
    """A shard that is still growing may declare more planes than are committed."""
    recipe = snapshot.manifest.recipe
    with path.open("rb") as file:
        found = file.read(shards.HEADER_BYTES)
    declared = found.partition(b"(")[2].partition(b",")[0]
    most = (path.stat().st_size - shards.HEADER_BYTES) // shards.plane_bytes(recipe)
    return declared.isdigit() and part.length <= int(declared) <= most and found == shards.header(recipe, int(declared))


def _repair(writer: CacheWriter, job: Job, damaged: list[int], broken: list[Part]) -> set[int]:
    """Write the broken shards anew, and return the rows that could not be rebuilt."""
    records = writer.before.index.take(np.array(damaged, np.int64)).to_pylist()
    size = shards.plane_bytes(job.recipe)
    ledger = Ledger(writer.before.files, job)
    with open(writer.staging / "rebuilt", "w+b") as rebuilt:
        offsets = {}
        for record, plane in _render_again(writer, job, ledger, records):
            offsets[record["shard"], record["slot"]] = rebuilt.tell()
            rebuilt.write(plane)
        rebuilt.flush()
        lost = [record for record in records if (record["shard"], record["slot"]) not in offsets]
        for record in lost:
            writer.retire_row(record)
        for key in {(record["source"], record["path"]) for record in lost}:
            writer.put_file((ledger.record(key) or {}) | {"reason": "unreadable", "detail": "not found for a repair"})
        writer.commit()  # before the shards, whose holes are filled with zeros that no row may point to
        for part in broken:
            old = _planes(writer.folder / part.file, part.length, size)
            with (
                replacing(writer.folder / part.file) as path,
                closing(shards.ShardWriter(path, job.recipe)) as new,
            ):
                for slot in range(part.length):
                    plane = next(old, bytes(size))
                    offset = offsets.get((shard_number(part), slot))
                    new.append(plane if offset is None else os.pread(rebuilt.fileno(), size, offset))
                writer.manifest.shards[writer.manifest.shards.index(part)] = new.flush()._replace(file=part.file)
    writer.compact()
    return {record["row"] for record in lost}


def _render_again(
    writer: CacheWriter, job: Job, ledger: Ledger, records: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each record whose source still gives the very same plane, with that plane."""
    by_file: dict[Key, dict[int, dict[str, Any]]] = defaultdict(dict)
    for record in records:
        by_file[record["source"], record["path"]][record["frame"]] = record
    first_rows = {row: key for key in by_file for row in ((ledger.record(key) or {})["rows"])[:1]}
    for copy, _, row in ledger.duplicates():  # a copy will do where its original is gone
        if row in first_rows:
            by_file[copy] = by_file[first_rows[row]]

    def items() -> Iterator[Item]:
        for item in finder.find(by_file, writer.manifest.sources, job):
            item.cached = True
            if job.recipe.scope == "series":
                ranged = (r for r in by_file[item.key].values() if r["window_low"] is not None)
                item.ranges = {r["frame"]: Ramp(r["window_low"], r["window_high"]) for r in ranged}
            yield item

    staged = StagedPlanes(writer, adopt=False)
    with closing(LocalPool()) as pool:
        for item, outcome in pool.map(job, "convert", items()):
            staged.move_to(outcome.staged)
            for new in outcome.records:
                if (old := by_file[item.key].get(new["frame"])) and old["checksum"] == new["checksum"]:
                    yield old, staged.read(new["slot"])
            item.release()
    staged.move_to(None)
