"""Working out the range of each stack from its frames' histograms, in bounded memory.

Where a series has too many distinct values, the histograms' bins are merged. Its files are then measured again with
finer bins around the percentiles, until those are known exactly.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.records import Record
from dicomprep.pipeline.workers.jobs import Outcome
from dicomprep.pixels.curves import Ramp
from dicomprep.pixels.ranges import data_range, doubts
from dicomprep.recipe import Recipe
from dicomprep.sources.items import Item

Measure = Callable[[Iterable[Item]], Iterator[tuple[Item, Outcome]]]
SERIES_BINS = 1 << 19  # in all histograms of a series
_FILE_BINS = 1 << 16
_MOST_ROUNDS = 12  # more are needed only if the files keep changing


def with_ranges(
    surveyed: Sequence[tuple[Item, str | None]], lost: list[Record], measure: Measure, recipe: Recipe
) -> Iterator[Item]:
    """The items series by series, each once it has the range of each of its frames' stacks.

    So only one series' histograms are held at a time, and a run that is stopped leaves only one unfinished.
    `lost` are cached rows whose files are gone. They can't be rendered again, so their stacks keep their range.
    """
    series: dict[Hashable, list[Item]] = defaultdict(list)
    for item, uid in surveyed:
        series[uid or item.key].append(item)
    for items in series.values():
        for item in items:
            item.bins = min(SERIES_BINS // len(items), _FILE_BINS)
    measured = measure(item for items in series.values() for item in items)
    settled: dict[Hashable, list[Record]] = defaultdict(list)
    for record in lost:
        settled[record["series_uid"]] += [record] * (record["window_low"] is not None)
    for name, items in series.items():
        _assign_ranges([next(measured) for _ in items], settled[name], measure, recipe)
        yield from items


def _assign_ranges(
    measured: list[tuple[Item, Outcome]], settled: list[Record], measure: Measure, recipe: Recipe
) -> None:
    records = _distinct_frames(measured)
    records += [record | {"row": len(records) + n, "users": [], "item": None} for n, record in enumerate(settled)]
    grouping = group_rows(records)
    for copy, original in grouping.copies.items():
        records[original]["users"] += records[copy]["users"]
    stacks = []
    for stack in ([records[row] for row in stack.rows] for stack in grouping.stacks):
        if kept := next((record for record in stack if record["item"] is None), None):
            _give(stack, Ramp(kept["window_low"], kept["window_high"]))
        else:
            stacks.append(stack)
    for _ in range(_MOST_ROUNDS):
        if not _refine(stacks, measure, recipe):
            break
    for stack in stacks:
        _give(stack, data_range([record["histogram"] for record in stack], recipe))


def _give(stack: list[Record], ramp: Ramp) -> None:
    for record in stack:
        for ranges, frame in record["users"]:
            ranges[frame] = ramp


def _distinct_frames(measured: list[tuple[Item, Outcome]]) -> list[Record]:
    """A record for each grey frame. A copy is only one of its original's `users`, or it would pass for a time point."""
    originals: dict[Hashable, Record] = {}
    for item, outcome in measured:
        item.ranges = {}
        for frame, record in enumerate(outcome.records):
            if record["histogram"] is None:
                continue
            traits = ascii([record.get(name) for name in ("position", "instance_number", "checksum")])
            key = record.get("sop_uid") or item.key, frame, traits
            place = {"row": len(originals), "source": item.source, "path": item.path, "frame": frame}
            original = originals.setdefault(key, dict.fromkeys(COLUMNS) | record | place | {"item": item, "users": []})
            original["users"].append((item.ranges, frame))
        outcome.records.clear()
    return list(originals.values())


def _refine(stacks: list[list[Record]], measure: Measure, recipe: Recipe) -> bool:
    """Measure the stacks again whose percentiles are in doubt. Returns whether there were any."""
    doubted: dict[tuple[int, str], list[Record]] = defaultdict(list)
    for stack in stacks:
        if focus := doubts([record["histogram"] for record in stack], recipe):
            for record in stack:
                item = record["item"]
                item.focus = item.focus or {}
                item.focus[record["frame"]] = focus
                doubted[item.key].append(record)
    for item, outcome in measure(records[0]["item"] for records in doubted.values()):
        item.focus = None
        for record in doubted[item.key]:
            if record["frame"] < len(outcome.records) and (finer := outcome.records[record["frame"]]["histogram"]):
                record["histogram"] = finer
    return bool(doubted)
