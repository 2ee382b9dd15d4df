"""Grouping the rows of a series into stacks, in spatial order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

#: The index columns that `find_stacks` reads.
COLUMNS = (
    *("row", "source", "path", "frame", "series_uid", "instance_number", "source_height", "source_width"),
    *("spacing_y", "spacing_x", "position", "orientation", "echo", "echo_time", "time_point", "component"),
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


def find_stacks(records: Iterable[Record]) -> list[Stack]:
    """The stacks among some index records, series by series in order of their first row."""
    stacks = []
    for series in _group(records, lambda r: r["series_uid"] or (r["source"], r["path"])):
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


def _kind(record: Record) -> Hashable:
    echo_time = record["echo_time"] and round(record["echo_time"], 2)
    shape = record["source_height"], record["source_width"]
    return record["echo"], echo_time, record["component"], shape, record["position"] is None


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
    """`records` come in order of Instance Number. Where a position comes again, another time point begins."""
    places = _places(records) if records[0]["position"] else dict.fromkeys((r["row"] for r in records), 0)
    volumes = [records]
    if len(set(places.values())) < len(records):
        volumes = sorted(_group(records, lambda r: r["time_point"]), key=lambda v: v[0]["time_point"] or 0)
    visits: Counter[Hashable] = Counter()

    def visit(record: Record) -> int:
        visits[key := (record["time_point"], places[record["row"]])] += 1
        return visits[key]

    if any(places.values()):  # else there is one place, and Instance Number is all the order there is
        volumes = [part for volume in volumes for part in _group(volume, visit)]
    return [_stack(sorted(v, key=lambda r: places[r["row"]]), time) for time, v in enumerate(volumes)]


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
    gaps, tilt = [], None
    if len(records) > 1 and first["position"]:
        origins, normal = np.array([r["position"] for r in records]), _normal(first)
        line = origins[-1] - origins[0]
        if line @ normal > _SAME_PLACE:
            gaps = np.diff(origins @ normal).tolist()
            tilt = float(np.degrees(np.arctan2(np.linalg.norm(np.cross(line, normal)), line @ normal)))
    spacing = (first["spacing_y"], first["spacing_x"]) if first["spacing_y"] else None
    rows = [record["row"] for record in records]
    return Stack(first["series_uid"], rows, spacing, tuple(gaps), tilt, first["echo"], time_point)
