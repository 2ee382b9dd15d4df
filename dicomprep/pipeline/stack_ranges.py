"""`scope="series"`: one range for each stack, worked out from its frames' histograms before any is rendered.

Memory is bounded. Where a series has too many distinct values, the histograms' bins are merged. Its files are then
measured again with finer bins around the percentiles, until those are known exactly.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.manifest import SURVEY
from dicomprep.cache.shards import checksum
from dicomprep.glossary import Record
from dicomprep.pipeline.tasks import Convert, Measure, Result
from dicomprep.pixels.curves import Ramp
from dicomprep.recipe import Recipe
from dicomprep.sources.base import FileKey, SourceFile

#: A file that needs converting, with its Series Instance UID.
Surveyed = tuple[Convert, str | None]
#: Carries out tasks, and gives each with its result.
Measurer = Callable[[Iterable[Measure]], Iterator[tuple[Measure, Result]]]
SERIES_BINS = 1 << 19  # in all histograms of a series
_FILE_BINS = 1 << 16
_MOST_ROUNDS = 12  # more are needed only if the files keep changing


def with_ranges(
    surveyed: Sequence[Surveyed], lost: list[Record], measure: Measurer, recipe: Recipe
) -> Iterator[Convert]:
    """The tasks series by series, each with the range of each of its frames' stacks.

    So only one series' histograms are held at a time, and a run that is stopped leaves only one unfinished.
    `lost` are cached rows whose files are gone. They can't be rendered again, so their stacks keep their range.
    """
    series: dict[Hashable, list[Convert]] = defaultdict(list)
    for task, uid in surveyed:
        series[uid or task.file.key].append(task)
    measured = measure(
        Measure(task.file, task.history, min(SERIES_BINS // len(tasks), _FILE_BINS))
        for tasks in series.values()
        for task in tasks
    )
    settled: dict[Hashable, list[Record]] = defaultdict(list)
    for record in lost:
        if record["window_low"] is not None:
            settled[record["series_uid"]].append(record)
    for name, tasks in series.items():
        ranges = _find_ranges([next(measured) for _ in tasks], settled[name], measure, recipe)
        yield from (task._replace(ranges=ranges[task.file.key]) for task in tasks)


def _find_ranges(
    measured: list[tuple[Measure, Result]], settled: list[Record], measure: Measurer, recipe: Recipe
) -> dict[FileKey, dict[int, Ramp]]:
    """The range of each frame of one series, by its file."""
    from dicomprep.pixels.ranges import data_range  # only now, since it loads numba

    records = _distinct_frames(measured)
    records += [record | {"row": len(records) + n, "users": [], "task": None} for n, record in enumerate(settled)]
    grouping = group_rows(records)
    for copy, original in grouping.copies.items():
        records[original]["users"] += records[copy]["users"]
    stacks = [[records[row] for row in stack.rows] for stack in grouping.stacks]
    free = [stack for stack in stacks if all(record["task"] for record in stack)]
    for _ in range(_MOST_ROUNDS):
        if not _refine(free, measure, recipe):
            break
    ranges: dict[FileKey, dict[int, Ramp]] = defaultdict(dict)
    for stack in stacks:
        if kept := next((record for record in stack if record["task"] is None), None):
            ramp = Ramp(kept["window_low"], kept["window_high"])
        else:
            ramp = data_range([record["histogram"] for record in stack], recipe)
        for key, frame in (user for record in stack for user in record["users"]):
            ranges[key][frame] = ramp
    return ranges


def _distinct_frames(measured: list[tuple[Measure, Result]]) -> list[Record]:
    """A record for each grey frame. A copy is only one of its original's `users`, or it would pass for a time point."""
    originals: dict[Hashable, Record] = {}
    for task, result in measured:
        source, path = key = task.file.key
        for record in result.records:
            frame = record["frame"]
            if record["histogram"] is None:
                continue
            traits = ascii([record.get(name) for name in ("position", "instance_number", "checksum")])
            bookkeeping = {"row": len(originals), "source": source, "path": path, "task": task, "users": []}
            original = originals.setdefault(
                (record.get("sop_uid") or key, frame, traits), dict.fromkeys(COLUMNS) | record | bookkeeping
            )
            original["users"].append((key, frame))
        result.records.clear()
    return list(originals.values())


def _refine(stacks: list[list[Record]], measure: Measurer, recipe: Recipe) -> bool:
    """Measure again, in finer bins, the stacks whose percentiles are not yet exact. Returns whether there were any."""
    from dicomprep.pixels.ranges import unresolved_ranges

    to_remeasure: dict[FileKey, list[Record]] = defaultdict(list)
    focus: dict[FileKey, dict[int, list[Ramp]]] = defaultdict(dict)
    for stack in stacks:
        if values := unresolved_ranges([record["histogram"] for record in stack], recipe):
            for record in stack:
                key = record["task"].file.key
                focus[key][record["frame"]] = values
                to_remeasure[key].append(record)
    for task, result in measure(records[0]["task"]._replace(focus=focus[key]) for key, records in to_remeasure.items()):
        histograms = {record["frame"]: record["histogram"] for record in result.records}
        for record in to_remeasure[task.file.key]:
            if finer := histograms.get(record["frame"]):
                record["histogram"] = finer
    return bool(to_remeasure)


class SurveyNotes:
    """Notes on which series each file belongs to, so that a stopped run needn't look again.

    Each is one line of JSON. They only save time, so a partly written or missing line is no error.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / SURVEY
        self._series: dict[int, str | None] = {}
        self._unsaved: list[str] = []
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    file_hash, uid = json.loads(line)
                    self._series[file_hash] = uid

    def __contains__(self, file: SourceFile) -> bool:
        return _file_hash(file) in self._series

    def __getitem__(self, file: SourceFile) -> str | None:
        return self._series[_file_hash(file)]

    def add(self, file: SourceFile, uid: str | None) -> None:
        self._unsaved.append(json.dumps([_file_hash(file), uid]))

    def save(self) -> None:
        if self._unsaved:
            with self._path.open("a") as notes:
                notes.write("\n" + "\n".join(self._unsaved))
            self._unsaved = []

    def discard(self) -> None:
        self._unsaved = []
        self._path.unlink(missing_ok=True)


def _file_hash(file: SourceFile) -> int:
    """Hash of a file's path, size and timestamp."""
    return checksum(ascii((file.key, file.size, file.stamp)).encode())
