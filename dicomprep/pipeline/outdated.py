"""Finding the rows that an earlier release read differently than this one would."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from dicomprep.cache.grouping import group_rows
from dicomprep.cache.records import Record
from dicomprep.cache.schema import INDEX
from dicomprep.cache.snapshot import Snapshot
from dicomprep.glossary import PASSING
from dicomprep.pipeline import finder
from dicomprep.pipeline.ledger import Ledger
from dicomprep.pipeline.series.survey import records_of
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import LocalPool
from dicomprep.sources.items import Key

_PLACING = ("spacing_x", "spacing_y", "position", "orientation")
_TELLING_FLAGS = {"suspect", "mosaic", "segmentation"}


def compare_with_sources(snapshot: Snapshot, job: Job) -> tuple[list[int], list[int]]:
    """The rows that would now come out differently, and those that may but whose sources can't be read."""
    earlier = set(Ledger(snapshot.files, job).outdated())
    if not earlier:
        return [], []
    by_file: dict[Key, dict[int, Record]] = defaultdict(dict)
    for record in records_of(earlier, snapshot):
        by_file[record["source"], record["path"]][record["frame"]] = record
    old = {record["row"]: record for frames in by_file.values() for record in frames.values()}
    new = dict(_read_again(by_file, snapshot, job))
    unchecked = old.keys() - new.keys()
    different = {row for row, record in new.items() if record is None or _differs(old[row], record)}
    before = _neighbourhoods(old.values())
    after = _neighbourhoods(filter(None, (old | new).values()))
    return sorted(different | {row for row in new if before.get(row) != after.get(row)}), sorted(unchecked)


def _read_again(
    by_file: dict[Key, dict[int, Record]], snapshot: Snapshot, job: Job
) -> Iterator[tuple[int, Record | None]]:
    """Each row with the record that it would get now, or None if it would get none."""
    with tempfile.TemporaryDirectory() as scratch, closing(LocalPool()) as pool:
        job = replace(job, staging=Path(scratch))
        for item, outcome in pool.map(job, "convert", finder.find_as_cached(by_file, snapshot.manifest.sources, job)):
            item.release()
            if outcome.staged:
                (job.staging / outcome.staged.file).unlink(missing_ok=True)
            if outcome.skip and outcome.skip.reason in PASSING:
                continue
            for frame, old in by_file[item.key].items():
                place = {name: old[name] for name in ("row", "source", "path")}
                found = frame < len(outcome.records)
                yield old["row"], dict.fromkeys(INDEX.names) | outcome.records[frame] | place if found else None


def _differs(old: Record, new: Record) -> bool:
    flags_differ = _TELLING_FLAGS & (set(old["flags"]) ^ set(new["flags"]))
    return (
        bool(flags_differ)
        or old["checksum"] != new["checksum"]
        or not all(_is_same(old[name], new[name]) for name in _PLACING)
    )


def _is_same(old: float | list[float] | None, new: float | list[float] | None) -> bool:
    """Whether two lengths, positions or directions differ by no more than a header's digits."""
    return old is new if old is None or new is None else np.allclose(old, new, rtol=1e-6, atol=1e-4)


def _neighbourhoods(records: Iterable[Record]) -> dict[int, int]:
    """For each row, a hash of its stack's rows and time point."""
    stacks = ((stack.rows, hash((stack.time_point, *stack.rows))) for stack in group_rows(records).stacks)
    return {row: signature for rows, signature in stacks for row in rows}
