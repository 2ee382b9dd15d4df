"""Grouping the rows of a series into stacks, in spatial order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The index columns that `find_stacks` reads.
COLUMNS = (
    *("row", "source", "path", "frame", "series_uid", "instance_number", "source_height", "source_width"),
    *("spacing_y", "spacing_x", "position", "orientation", "echo", "echo_time", "time_point", "component"),
    *("patient_id", "study_uid", "acquisition"),
)
_SAME_DIRECTION = 1e-3  # in direction cosines, which scanners round differently from slice to slice
_SAME_PLACE = 0.01  # mm
_EVEN = 0.01  # the share by which gaps may differ, on top of _SAME_PLACE

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Stack:
    """Rows of one series that share orientation, echo and time point, in spatial order.

    Lengths are in millimetres and describe the source, not the resized planes. What the headers don't
    tell is None.
    """

    series_uid: str | None
    rows: list[int]
    pixel_spacing: tuple[float, float] | None  #: between rows, and between columns
    gaps: tuple[float, ...] = ()  #: from each slice to the next, along the normal
    tilt: float | None = None  #: degrees between the normal and the line through the slices' origins
    echo: int | None = None
    time_point: int = 0  #: counted from 0 among the stacks that differ in nothing else

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def spacing(self) -> float | None:
        """The median gap."""
        return float(np.median(self.gaps)) if self.gaps else None

    @property
    def even(self) -> bool:
        """Whether all gaps are alike, so that no slice is missing."""
        return not self.gaps or max(self.gaps) - min(self.gaps) <= _SAME_PLACE + _EVEN * max(self.gaps)

    def __repr__(self) -> str:
        about = f", spacing={self.spacing:.4g}, even={self.even}, tilt={self.tilt:.1f}" if self.gaps else ""
        return f"Stack(series_uid={self.series_uid!r}, {len(self)} rows{about})"


class StackIndex:
    """All stacks of a cache, with each row's place among them."""

    def __init__(self, stacks: list[Stack], rows: int) -> None:
        self.stacks = stacks
        lengths = np.array([len(stack) for stack in stacks], np.int64)
        self.order = np.array([row for stack in stacks for row in stack.rows], np.int64)  #: the stacks end to end
        self.starts = np.concatenate([[0], np.cumsum(lengths)])  #: of each stack in `order`, and then its end
        self.place = np.zeros(rows, np.int64)  #: of each row in `order`
        self.place[self.order] = np.arange(len(self.order))
        self.number = np.zeros(rows, np.int64)  #: of each row's stack
        self.number[self.order] = np.repeat(np.arange(len(stacks)), lengths)

    def neighbours(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each row, the rows at `offsets` from it. The ends of its stack repeat."""
        number = self.number[rows][..., None]
        places = self.place[rows][..., None] + offsets
        return self.order[np.clip(places, self.starts[number], self.starts[number + 1] - 1)]


def find_stacks(records: Iterable[Record]) -> list[Stack]:
    """The stacks among some index records, series by series in order of their first row."""
    stacks = []
    for series in _group(records, _series):
        if len(series) == 1:
            stacks.append(_stack(series))
            continue
        series.sort(key=lambda r: (r["instance_number"] is None, r["instance_number"], r["row"]))
        for oriented in _by_orientation(series):
            for alike in sorted(_group(oriented, _kind), key=lambda group: group[0]["echo"] or 0):
                stacks.extend(_by_time(alike))
    return stacks


def _group(records: Iterable[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def _series(record: Record) -> Hashable:
    """Careless anonymisers give many patients one series UID."""
    return record["patient_id"], record["study_uid"], record["series_uid"] or (record["source"], record["path"])


def _kind(record: Record) -> Hashable:
    shape = record["source_height"], record["source_width"]
    return record["echo"], record["component"], shape, record["position"] is None


def _by_orientation(records: list[Record]) -> list[list[Record]]:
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


def _by_time(records: list[Record]) -> list[Stack]:
    """Echo times and time points split only where positions repeat, since some scanners vary them by slice."""
    places = _places(records) if records[0]["position"] else dict.fromkeys((r["row"] for r in records), 0)

    def split(group: list[Record], name: str) -> list[list[Record]]:
        if len({places[record["row"]] for record in group}) == len(group):
            return [group]
        return sorted(_group(group, lambda r: round(r[name] or 0, 2)), key=lambda part: part[0][name] or 0)

    stacks = []
    for echo in split(records, "echo_time"):
        volumes = split(echo, "time_point")
        if any(places.values()):  # else there is one place, and Instance Number is all the order there is
            volumes = [part for volume in volumes for part in _untangle(volume, places)]
        stacks += [_stack(sorted(v, key=lambda r: places[r["row"]]), time) for time, v in enumerate(volumes)]
    return stacks


def _untangle(records: list[Record], places: dict[int, int]) -> list[list[Record]]:
    """Split records, which come in order of Instance Number, into volumes that visit no position twice."""
    visits: Counter[int] = Counter()
    visit = {}
    runs = list[list[Record]]()
    current = set[int]()
    for record in records:
        place = places[record["row"]]
        visits[place] += 1
        visit[record["row"]] = visits[place]
        if not runs or place in current:
            runs.append([])
            current.clear()
        runs[-1].append(record)
        current.add(place)
    acquisitions = sorted(_group(records, lambda r: r["acquisition"]), key=lambda part: part[0]["acquisition"] or 0)
    for volumes in (acquisitions, runs):  # unlike counting visits, these stay right when a slice is missing
        if len(volumes) == max(visits.values()) and all(len({places[r["row"]] for r in v}) == len(v) for v in volumes):
            return volumes
    return _group(records, lambda record: visit[record["row"]])


def _normal(record: Record) -> np.ndarray:
    normal = np.cross(record["orientation"][:3], record["orientation"][3:])
    return normal / (np.linalg.norm(normal) or 1)


def _places(records: list[Record]) -> dict[int, int]:
    """For each row, the rank of its position along the normal."""
    depths = np.array([r["position"] for r in records]) @ _normal(records[0])
    order = np.argsort(depths, kind="stable")
    ranks = np.cumsum(np.diff(depths[order], prepend=depths.min()) > _SAME_PLACE)
    return {records[i]["row"]: rank for i, rank in zip(order.tolist(), ranks.tolist(), strict=True)}


def _stack(records: list[Record], time_point: int = 0) -> Stack:
    first = records[0]
    gaps = []
    tilt = None
    if len(records) > 1 and first["position"]:
        origins = np.array([r["position"] for r in records])
        normal = _normal(first)
        line = origins[-1] - origins[0]
        if line @ normal > _SAME_PLACE:
            gaps = np.diff(origins @ normal).tolist()
            tilt = float(np.degrees(np.arctan2(np.linalg.norm(np.cross(line, normal)), line @ normal)))
    spacing = (first["spacing_y"], first["spacing_x"]) if first["spacing_y"] else None
    rows = [record["row"] for record in records]
    return Stack(first["series_uid"], rows, spacing, tuple(gaps), tilt, first["echo"], time_point)
