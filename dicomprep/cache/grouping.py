"""Grouping the rows of a series into stacks. A stack is one anatomical volume."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dicomprep.cache.stacks import SAME_PLACE, Stack
from dicomprep.glossary import Record

#: The index columns that `group_rows` reads.
COLUMNS = (
    *("row", "source", "path", "frame", "series_uid", "instance_number", "source_height", "source_width"),
    *("spacing_y", "spacing_x", "position", "orientation", "echo", "echo_time", "time_point", "component"),
    *("patient_id", "study_uid", "acquisition", "frame_type", "diffusion", "checksum"),
    *("reference_time", "acquired", "trigger_time", "stack_id", "slice_thickness"),
)
_CLOCKS = ("reference_time", "acquired", "trigger_time")  # the most trusted first
#: A copy that was sent again has all of these in common with its original.
_SAME_IN_A_COPY = ("checksum", "echo_time", "time_point", "acquisition", "frame_type", "diffusion", *_CLOCKS)
_SAME_DIRECTION = 1e-3  # in direction cosines, which scanners round differently from slice to slice
_HOLE = 2.5  # a gap of so many slices lacks more than one
_SURE_HOLE = 15  # times the smallest gap and the thickness, however often it comes
_SAME_SPACING = 1e-3  # as a share

Records = list[Record]
#: For each row, the rank of its position along the normal.
Places = dict[int, int]


class Grouping(NamedTuple):
    stacks: list[Stack]  #: series by series, in order of their first row
    copies: dict[int, int]  #: rows that are in no stack because they repeat another, with that row


def group_rows(records: Iterable[Record]) -> Grouping:
    """Find the stacks among some index records."""
    grouping = Grouping([], {})
    for series in _group(records, _series):
        if len(series) == 1:
            grouping.stacks.append(_stack(series))
            continue
        series.sort(key=_numbering)
        for oriented in _by_orientation(series):
            kinds = sorted(_group(oriented, _kind), key=lambda group: group[0]["echo"] or 0)
            for alike in (slab for kind in kinds for slab in _slabs(kind)):
                places = _places(alike)
                copies = _copies(alike, places) if alike[0]["position"] else {}
                grouping.copies.update(copies)
                grouping.stacks.extend(_stacks([record for record in alike if record["row"] not in copies], places))
    return grouping


def _numbering(record: Record) -> tuple[bool, int, int]:
    return record["instance_number"] is None, record["instance_number"], record["row"]


def _group(records: Iterable[Record], key: Callable[[Record], Hashable]) -> list[Records]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def _series(record: Record) -> Hashable:
    """The key that identifies a series.

    It includes the patient and the study, since careless anonymisers give many patients one series UID.
    """
    series = record["series_uid"] or (record["source"], record["path"])
    return record["patient_id"], record["study_uid"], series


def _kind(record: Record) -> Hashable:
    shape = record["source_height"], record["source_width"]
    return record["echo"], record["component"], shape, record["position"] is None


def _by_orientation(records: Records) -> list[Records]:
    seen: list[list[float]] = []

    def direction(record: Record) -> int | None:
        if (cosines := record["orientation"]) is None:
            return None
        for i, other in enumerate(seen):
            if cosines == other or max(abs(a - b) for a, b in zip(cosines, other, strict=True)) < _SAME_DIRECTION:
                return i
        seen.append(cosines)
        return len(seen) - 1

    return _group(records, direction)


def _copies(records: Records, places: Places) -> dict[int, int]:
    """The slices that were sent again under a new UID.

    Empty slices of two time points look alike too. So a copy has its original's Instance Number, or else is one too
    many at its position.
    """
    visits = Counter(places.values())
    usual = max(statistics.multimode(visits.values()))
    copies = {}
    for first, *others in _group(records, lambda r: (places[r["row"]], *map(r.get, _SAME_IN_A_COPY))):
        for record in others:
            place = places[record["row"]]
            same_number = record["instance_number"] == first["instance_number"] is not None
            other_file = (record["source"], record["path"]) != (first["source"], first["path"])
            if other_file and (same_number or visits[place] > usual):
                copies[record["row"]] = first["row"]
                visits[place] -= 1
    return copies


def _stacks(records: Records, places: Places) -> Iterator[Stack]:
    """Split records into stacks by echo, frame type, time point and pass.

    Scanners vary most attributes from slice to slice, so no attribute splits a volume unless positions repeat.
    """
    for echo in _by_number(records, places, "echo_time"):
        for kind in _by_label(echo, places, "frame_type"):
            volumes = [volume for part in _by_number(kind, places, "time_point") for volume in _volumes(part, places)]
            for time_point, volume in enumerate(volumes):
                for pass_records in _passes(volume, places):
                    yield _stack(sorted(pass_records, key=lambda record: places[record["row"]]), time_point)


def _slabs(records: Records) -> list[Records]:
    """Split by Stack ID, unless that only cuts one even volume into parts, or tells its time points apart."""
    parts = _group(records, lambda record: record["stack_id"])
    if len(parts) == 1 or not records[0]["position"]:
        return [records]
    is_volume = all(len(_distinct_depths(part)) > 1 for part in parts)
    return parts if is_volume and not _is_even(_distinct_depths(records)) else [records]


def _passes(records: Records, places: Places) -> list[Records]:
    """Split a volume that visits no position twice into passes that overlap. Evenly interleaved ones are one volume."""
    if len(records) < 4 or not records[0]["position"] or _most_visits(records, places) > 1:
        return [records]
    if _is_even(_distinct_depths(records)):
        return [records]
    records = sorted(records, key=_numbering)
    splits = (
        _group(records, lambda record: record["acquisition"]),
        _runs(records),
        _group(records, lambda record: record["acquired"]),
        _runs(sorted(records, key=lambda record: record["row"])),  # where each pass is numbered from 1
    )
    parts = max(splits, key=_are_passes)
    if not _are_passes(parts) or _are_interleaved(records, parts):
        return [records]
    passes: list[Records] = []
    for part in parts:  # those that don't overlap, as the rotations of an axial scan, go together
        current, last = ([places[record["row"]] for record in some] for some in (part, passes[-1] if passes else []))
        if last and (min(current) > max(last) or max(current) < min(last)):
            passes[-1] += part
        else:
            passes.append(part)
    return passes


def _runs(records: Records) -> list[Records]:
    """Numbered slices, cut where their step changes; unless that leaves short runs, as numbering at random does."""
    depths = np.array([record["position"] for record in records]) @ _normal(records[0])
    starts = [0]
    for place in range(2, len(records)):
        if place - starts[-1] >= 2:
            steps = (depths[place] - depths[place - 1]) / (depths[starts[-1] + 1] - depths[starts[-1]])
            if min(abs(steps - 1), abs(steps - 2)) > 0.02:  # one slice may be missing
                starts.append(place)
    runs = [records[start:end] for start, end in pairwise([*starts, len(records)])]
    return runs if all(len(run) > 2 for run in runs) else [records]


def _are_passes(parts: list[Records]) -> bool:
    return len(parts) > 1 and all(len(part) > 1 for part in parts)


def _are_interleaved(records: Records, parts: list[Records]) -> bool:
    """Whether parts fill each other's gaps evenly, but for a missing slice or two."""
    gaps = np.diff(_distinct_depths(records))
    gap_within_parts = min(np.median(np.diff(_distinct_depths(part))) for part in parts)
    usual = np.median(gaps)
    return bool(np.isclose(gaps, usual, rtol=0.02).mean() > 0.7 and gap_within_parts > 1.9 * usual)


def _distinct_depths(records: Records) -> np.ndarray:
    depths = np.sort(np.array([record["position"] for record in records]) @ _normal(records[0]))
    return depths[np.diff(depths, prepend=-np.inf) > SAME_PLACE]


def _is_even(depths: np.ndarray) -> bool:
    return Stack(None, [], None, tuple(np.diff(depths))).even


def _most_visits(records: Records, places: Places) -> int:
    """The largest number of records at one position, which is the fewest volumes that they could make."""
    return max(Counter(places[record["row"]] for record in records).values())


def _by_number(records: Records, places: Places, name: str) -> list[Records]:
    if _most_visits(records, places) == 1:
        return [records]
    return sorted(_group(records, lambda record: round(record[name] or 0, 2)), key=lambda part: part[0][name] or 0)


def _by_label(records: Records, places: Places, name: str) -> list[Records]:
    """Split by a column, unless that cuts through volumes."""
    parts = _group(records, lambda record: record[name])
    if len(parts) == 1 or not records[0]["position"]:
        return [records]
    return parts if sum(_most_visits(part, places) for part in parts) == _most_visits(records, places) else [records]


def _volumes(records: Records, places: Places) -> list[Records]:
    parts = _by_label(records, places, "diffusion")
    volumes = [volume for part in parts for volume in _in_time(part, places)]
    return volumes if len(parts) == 1 else sorted(volumes, key=lambda volume: min(map(_numbering, volume)))


def _in_time(records: Records, places: Places) -> list[Records]:
    """The volumes in order of time: by a clock that tells all visits to a position apart, or else by numbering."""
    if not records[0]["position"] or _most_visits(records, places) == 1:
        return [records]
    clock = next((name for name in _CLOCKS if _tells_apart(records, places, name)), None)
    if clock:
        records = sorted(records, key=lambda record: record[clock])
    if not any(places.values()):
        return [records]  # a cine loop
    volumes = _untangle(records, places, clock)
    return sorted(volumes, key=lambda volume: np.mean([record[clock] for record in volume])) if clock else volumes


def _tells_apart(records: Records, places: Places, clock: str) -> bool:
    visits = {(places[record["row"]], record[clock]) for record in records if record[clock] is not None}
    return len(visits) == len(records)


def _untangle(records: Records, places: Places, clock: str | None) -> list[Records]:
    """Split records, which come in order of time, into volumes that visit no position twice."""
    visits: Counter[int] = Counter()
    visit = {}
    runs: list[Records] = []
    current: set[int] = set()
    for record in records:
        place = places[record["row"]]
        visits[place] += 1
        visit[record["row"]] = visits[place]
        if not runs or place in current:
            runs.append([])
            current.clear()
        runs[-1].append(record)
        current.add(place)
    moments = _group(records, lambda record: record[clock]) if clock else []
    acquisitions = sorted(_group(records, lambda r: r["acquisition"]), key=lambda part: part[0]["acquisition"] or 0)
    for volumes in (moments, acquisitions, runs):  # unlike counting visits, these stay right when a slice is missing
        if len(volumes) == max(visits.values()) and all(_most_visits(volume, places) == 1 for volume in volumes):
            return volumes
    return _group(records, lambda record: visit[record["row"]])


def _normal(record: Record) -> np.ndarray:
    normal = np.cross(record["orientation"][:3], record["orientation"][3:])
    return normal / (np.linalg.norm(normal) or 1)


def _places(records: Records) -> Places:
    if not records[0]["position"]:
        return {record["row"]: 0 for record in records}
    depths = np.array([r["position"] for r in records]) @ _normal(records[0])
    order = np.argsort(depths, kind="stable")
    ranks = np.cumsum(np.diff(depths[order], prepend=depths.min()) > SAME_PLACE)
    return {records[i]["row"]: rank for i, rank in zip(order.tolist(), ranks.tolist(), strict=True)}


def _stack(records: Records, time_point: int = 0) -> Stack:
    first = records[0]
    gaps = []
    tilt = None
    if len(records) > 1 and first["position"]:
        origins = np.array([r["position"] for r in records])
        normal = _normal(first)
        line = origins[-1] - origins[0]
        if line @ normal > SAME_PLACE:
            gaps = np.diff(origins @ normal).tolist()
            tilt = float(np.degrees(np.arctan2(np.linalg.norm(np.cross(line, normal)), line @ normal)))
    rows = [record["row"] for record in records]
    spacing = _common_spacing(records)
    return Stack(
        first["series_uid"], rows, spacing, tuple(gaps), tilt, first["echo"], time_point, _holes(records, gaps)
    )


def _holes(records: Records, gaps: list[float]) -> tuple[int, ...]:
    """The gaps that lack more than one slice, going by the gaps on either side and by a change of thickness."""
    if not gaps or max(gaps) <= _HOLE * min(gaps):
        return ()
    thicknesses = [abs(record["slice_thickness"] or 0) for record in records]
    is_regular = len(gaps) < 4 or np.isclose(gaps[1:], gaps[:-1], rtol=0.02).mean() > 0.3
    widest = _HOLE if is_regular else 2 * _HOLE  # without a usual gap, it takes more to tell a hole
    holes = []
    for place, gap in enumerate(gaps):
        sides = [side for side in (gaps[max(place - 3, 0) : place], gaps[place + 1 : place + 4]) if side]
        usual = max(map(statistics.median_low, sides))
        if len(set(thicknesses)) > 1:
            usual = max(usual, *thicknesses[place : place + 2])
        if gap > widest * usual or gap > _SURE_HOLE * max(min(gaps), *thicknesses[place : place + 2]):
            holes.append(place)
    return tuple(holes)


def _common_spacing(records: Records) -> tuple[float, float] | None:
    first = records[0]
    for name in ("spacing_y", "spacing_x"):
        if not all(r[name] and math.isclose(r[name], first[name], rel_tol=_SAME_SPACING) for r in records):
            return None
    return first["spacing_y"], first["spacing_x"]
