"""Rebuilding the damaged rows of a cache from their sources."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from dicomprep.cache import shards
from dicomprep.cache.manifest import Part, shard_number
from dicomprep.cache.records import Record
from dicomprep.cache.writer import CacheWriter
from dicomprep.disk import read_at, replacing
from dicomprep.pipeline import finder
from dicomprep.pipeline.ledger import Ledger
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import LocalPool
from dicomprep.pipeline.workers.staged import StagedPlanes
from dicomprep.sources.items import Key


def repair_shards(writer: CacheWriter, job: Job, damaged: list[int], broken: list[Part]) -> set[int]:
    """Write the broken shards anew, and return the rows that could not be rebuilt."""
    records = writer.before.index.take(np.array(damaged, np.int64)).to_pylist()
    size = shards.plane_bytes(job.recipe)
    ledger = Ledger(writer.before.files, job)
    with open(writer.staging / "rebuilt", "w+b") as rebuilt:
        offsets = {}
        # What was cached is rebuilt, also if that took `keep_suspect`.
        for record, plane in _render_again(writer, replace(job, keep_suspect=True), ledger, records):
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
    writer.compact()
    return {record["row"] for record in lost}


def _render_again(
    writer: CacheWriter, job: Job, ledger: Ledger, records: list[Record]
) -> Iterator[tuple[Record, bytes]]:
    """Each record whose source still gives the very same plane, with that plane."""
    by_file: dict[Key, dict[int, Record]] = defaultdict(dict)
    for record in records:
        by_file[record["source"], record["path"]][record["frame"]] = record
    first_rows = {row: key for key in by_file for row in ((ledger.record(key) or {})["rows"])[:1]}
    for copy, _, row in ledger.duplicates():  # a copy will do where its original is gone
        if row in first_rows:
            by_file[copy] = by_file[first_rows[row]]

    staged = StagedPlanes(writer, adopt=False)
    with closing(LocalPool()) as pool:
        for item, outcome in pool.map(job, "convert", finder.find_as_cached(by_file, writer.manifest.sources, job)):
            staged.move_to(outcome.staged)
            for new in outcome.records:
                if (old := by_file[item.key].get(new["frame"])) and old["checksum"] == new["checksum"]:
                    yield old, staged.read(new["slot"])
            item.release()
    staged.move_to(None)
