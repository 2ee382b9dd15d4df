"""Reading the sources of cached rows again: to rebuild damaged rows, and to find those that would now differ."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np

from dicomprep import temporary
from dicomprep.cache import shards
from dicomprep.cache.grouping import group_rows
from dicomprep.cache.manifest import Part, shard_number
from dicomprep.cache.parquet import INDEX, RULES
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.writer import CacheWriter
from dicomprep.disk import read_at, replacing
from dicomprep.glossary import PASSING, Record
from dicomprep.pipeline.pool import LocalPool
from dicomprep.pipeline.staging import StagingReader
from dicomprep.pipeline.tasks import Convert, History, Job, Result
from dicomprep.pixels.curves import Ramp
from dicomprep.sources.base import FileKey
from dicomprep.sources.listing import find_files

#: Index records by their file, and then by their frame.
ByFile = dict[FileKey, dict[int, Record]]
_PLACING = ("spacing_x", "spacing_y", "position", "orientation")
_COMPARED_FLAGS = {"suspect", "mosaic", "segmentation", "recognizable"}


def _by_file(records: Iterable[Record]) -> ByFile:
    by_file: ByFile = defaultdict(dict)
    for record in records:
        by_file[record["source"], record["path"]][record["frame"]] = record
    return by_file


def _convert_again(by_file: ByFile, roots: Sequence[str], job: Job) -> Iterator[list[tuple[FileKey, Result]]]:
    """What each file that is still there gives now. Under scope="series" it is rendered in the ranges that it had."""

    def ranges(frames: Mapping[int, Record]) -> dict[int, Ramp] | None:
        ranged = {frame: record for frame, record in frames.items() if record["window_low"] is not None}
        ramps = {frame: Ramp(record["window_low"], record["window_high"]) for frame, record in ranged.items()}
        return ramps if job.recipe.scope == "series" else None

    files = find_files(by_file, roots, job.access, job.limits)
    tasks = (Convert(file, History(has_rows=True), ranges(by_file[file.key])) for file in files)
    with closing(LocalPool()) as pool:
        for group in pool.groups(job, tasks):
            for task, _ in group:
                task.file.release()
            yield [(task.file.key, result) for task, result in group]


def repair_shards(writer: CacheWriter, job: Job, damaged: list[int], broken: list[Part]) -> set[int]:
    """Write the broken shards anew, and return the rows that could not be rebuilt."""
    records = writer.before.index.take(np.array(damaged, np.int64)).to_pylist()
    size = shards.plane_bytes(job.recipe)
    files = {(file["source"], file["path"]): file for file in writer.before.files.to_pylist()}
    with open(writer.staging / "rebuilt", "w+b") as rebuilt:
        offsets = {}
        # What was cached is rebuilt, also if that took `keep_suspect`.
        for record, plane in _same_planes(writer, replace(job, keep_suspect=True), files, records):
            offsets[record["shard"], record["slot"]] = rebuilt.tell()
            rebuilt.write(plane)
        rebuilt.flush()
        lost = [record for record in records if (record["shard"], record["slot"]) not in offsets]
        for record in lost:
            writer.retire_row(record["row"])
        failure = {"reason": "unreadable", "detail": "not found for a repair"}
        writer.files.extend(files[key] | failure for key in _by_file(lost))
        writer.commit()  # before the shards, whose holes are filled with zeros that no row may point to
        for part in broken:
            old = shards.read_planes(writer.folder / part.file, part.length, size)
            with (
                replacing(writer.folder / part.file) as path,
                closing(shards.ShardWriter(path, job.recipe)) as new,
            ):
                for slot in range(part.length):
                    plane = next(old, bytes(size))
                    offset = offsets.get((shard_number(part), slot))
                    new.append(plane if offset is None else read_at(rebuilt, offset, size))
                writer.manifest.shards[writer.manifest.shards.index(part)] = new.flush()._replace(file=part.file)
    writer.manifest.compact = False
    writer.finish()
    return {record["row"] for record in lost}


def _same_planes(
    writer: CacheWriter, job: Job, files: Mapping[FileKey, Record], records: list[Record]
) -> Iterator[tuple[Record, bytes]]:
    """Each record whose source still gives the very same plane, with that plane."""
    by_file = _by_file(records)
    first_rows = {row: key for key in by_file for row in files[key]["rows"][:1]}
    for key, file in files.items():  # a copy will do where its original is gone
        if file["reason"] == "duplicate" and file["duplicate_of"] in first_rows:
            by_file[key] = by_file[first_rows[file["duplicate_of"]]]
    staging = StagingReader(writer, adopt=False)
    for group in _convert_again(by_file, writer.manifest.sources, job):
        with staging.holding(result for _, result in group):
            for key, result in group:
                for new in result.records:
                    if (old := by_file[key].get(new["frame"])) and old["checksum"] == new["checksum"]:
                        yield old, staging.read(result.staged, new["slot"])


def compare_with_sources(snapshot: Snapshot, job: Job, rows: np.ndarray | None) -> tuple[list[int], list[int]]:
    """Read an earlier release's rows again. Returns those that would now differ, and those with unreadable sources."""
    files = snapshot.files.select(["reason", "rules", "rows"]).to_pylist()
    earlier = [row for file in files if file["reason"] is None and file["rules"] != RULES for row in file["rows"]]
    if not earlier or snapshot.manifest.withheld is not None:  # a pseudonymised copy has no sources
        return [], []
    live = snapshot.live_rows if rows is None else np.intersect1d(rows, snapshot.live_rows)
    records = snapshot.index.take(np.intersect1d(earlier, live)).to_pylist()
    old = {record["row"]: record for record in records}
    new = dict(_present_records(_by_file(records), snapshot.manifest.sources, job))
    unchecked = old.keys() - new.keys()
    different = {row for row, record in new.items() if record is None or _differs(old[row], record)}
    before = _neighbourhoods(old.values())
    after = _neighbourhoods(filter(None, (old | new).values()))
    return sorted(different | {row for row in new if before.get(row) != after.get(row)}), sorted(unchecked)


def _present_records(by_file: ByFile, roots: Sequence[str], job: Job) -> Iterator[tuple[int, Record | None]]:
    """Each row with the record that it would get now, or None if it would get none."""
    with temporary.Folder() as scratch:
        job = job.with_scratch(scratch)
        for key, result in chain.from_iterable(_convert_again(by_file, roots, job)):
            if result.staged:
                (job.scratch / result.staged.file).unlink(missing_ok=True)
            if result.skip and result.skip.reason in PASSING:
                continue
            now = {record["frame"]: record for record in result.records}
            for frame, old in by_file[key].items():
                place = {name: old[name] for name in ("row", "source", "path")}
                new = now.get(frame)
                yield old["row"], new and dict.fromkeys(INDEX.names) | new | place


def _differs(old: Record, new: Record) -> bool:
    flags_differ = _COMPARED_FLAGS & (set(old["flags"]) ^ set(new["flags"]))
    return (
        bool(flags_differ)
        or old["checksum"] != new["checksum"]
        or (old["padding"] is None) != (new["padding"] is None)  # z-scores go by it
        or not all(_is_same(old[name], new[name]) for name in _PLACING)
    )


def _is_same(old: float | list[float] | None, new: float | list[float] | None) -> bool:
    """Whether two lengths, positions or directions differ by no more than a header's digits."""
    return old is new if old is None or new is None else np.allclose(old, new, rtol=1e-6, atol=1e-4)


def _neighbourhoods(records: Iterable[Record]) -> dict[int, int]:
    """For each row, a hash of its stack's rows and time point."""
    stacks = ((stack.rows, hash((stack.time_point, *stack.rows))) for stack in group_rows(records).stacks)
    return {row: signature for rows, signature in stacks for row in rows}
