"""`scope="series"`: one range for each stack, which takes a look at all its files before any is rendered."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from dicomprep.cache.shards import checksum
from dicomprep.cache.stacks import COLUMNS, find_stacks
from dicomprep.pipeline.workers.jobs import Outcome
from dicomprep.pixels.ranges import data_range
from dicomprep.recipe import Recipe
from dicomprep.sources.items import Item

Measured = tuple[Item, Outcome]


def with_ranges(
    surveyed: Sequence[tuple[Item, str | None]],
    measure: Callable[[Iterable[Item]], Iterator[Measured]],
    recipe: Recipe,
) -> Iterator[Item]:
    """The items series by series, each once its series is measured.

    So only one series' histograms are held at a time, and a run that is stopped leaves only one unfinished.
    """
    series: dict[Hashable, list[Item]] = defaultdict(list)
    for item, uid in surveyed:
        series[uid or item.key].append(item)
    measured = measure(item for items in series.values() for item in items)
    for items in series.values():
        assign_ranges([next(measured) for _ in items], recipe)
        yield from items


def assign_ranges(measured: Iterable[Measured], recipe: Recipe) -> None:
    """Give each item the range of each of its frames' stacks."""
    records: list[dict[str, Any]] = []
    originals: dict[Hashable, dict[str, Any]] = {}
    for item, outcome in measured:
        item.ranges = {}
        for frame, record in enumerate(outcome.records):
            if (histogram := record["histogram"]) is None:
                continue
            # A copy gets its original's range, and must not pass for a second time point.
            traits = [record.get(name) for name in ("sop_uid", "position", "instance_number")]
            key = (
                ascii(traits),
                record.get("sop_uid") or item.key,
                frame,
                *(checksum(a.tobytes()) for a in histogram),
            )
            if key not in originals:
                place = {
                    "row": len(records),
                    "source": item.source,
                    "path": item.path,
                    "frame": frame,
                    "users": [],
                }
                records.append(originals.setdefault(key, dict.fromkeys(COLUMNS) | record | place))
            originals[key]["users"].append(item.ranges)
    for stack in find_stacks(records):
        ramp = data_range([records[row]["histogram"] for row in stack.rows], recipe)
        for row in stack.rows:
            for ranges in records[row]["users"]:
                ranges[records[row]["frame"]] = ramp
