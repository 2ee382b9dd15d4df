"""Stacks, and where each row stands among them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SAME_PLACE = 0.01  # mm
_EVEN = 0.01  # the share by which gaps may differ, on top of SAME_PLACE


@dataclass(frozen=True)
class Stack:
    """One anatomical volume: the rows of a series that share orientation, echo and time point, in spatial order.

    Lengths are in millimetres and describe the source, not the resized planes. What the headers don't tell is None.

    Attributes:
        series_uid: Its series.
        rows: From the lowest position along the normal to the highest.
        pixel_spacing: Between rows, and between columns; None too where the slices differ.
        gaps: From each slice to the next, along the normal.
        tilt: Degrees between the normal and the line through the slices' origins.
        echo: Its Echo Number.
        time_point: Counted from 0 among the stacks that differ only in time or in diffusion weighting.
        holes: The places in `gaps` where more than one slice is missing.

    Examples:
        >>> stack = max(cache.stacks(), key=len)
        >>> cache.volume(stack).shape, stack.spacing
    """

    series_uid: str | None
    rows: list[int]
    pixel_spacing: tuple[float, float] | None
    gaps: tuple[float, ...] = ()
    tilt: float | None = None
    echo: int | None = None
    time_point: int = 0
    holes: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def spacing(self) -> float | None:
        """The median gap."""
        return float(np.median(self.gaps)) if self.gaps else None

    @property
    def even(self) -> bool:
        """Whether all gaps are alike, so that no slice is missing."""
        return not self.gaps or max(self.gaps) - min(self.gaps) <= SAME_PLACE + _EVEN * max(self.gaps)

    def __repr__(self) -> str:
        about = f", spacing={self.spacing:.4g}, even={self.even}, tilt={self.tilt:.1f}" if self.gaps else ""
        about += f", holes={self.holes}" if self.holes else ""
        return f"Stack(series_uid={self.series_uid!r}, {len(self)} rows{about})"


class StackIndex:
    """All stacks of a cache, with each row's place among them. A copy has the place of its original.

    Args:
        bridge: Take the slices on either side of a hole for neighbours.
    """

    def __init__(self, stacks: list[Stack], copies: Mapping[int, int], rows: int, bridge: bool = False) -> None:
        self.stacks = stacks
        lengths = np.array([len(stack) for stack in stacks], np.int64)
        self.order = np.array([row for stack in stacks for row in stack.rows], np.int64)  #: the stacks end to end
        self.starts = np.concatenate([[0], np.cumsum(lengths)])  #: of each stack in `order`, and then its end
        self.place = np.zeros(rows, np.int64)  #: of each row in `order`
        self.place[self.order] = np.arange(len(self.order))
        self.number = np.zeros(rows, np.int64)  #: of each row's stack
        self.number[self.order] = np.repeat(np.arange(len(stacks)), lengths)
        for column in (self.place, self.number):
            column[list(copies)] = column[list(copies.values())]
        #: For each stack, whether it has a hole that may not be bridged.
        self.is_broken = np.array([bool(stack.holes) and not bridge for stack in stacks], bool)
        cuts = [self.starts[n] + hole + 1 for n in np.flatnonzero(self.is_broken) for hole in stacks[n].holes]
        self._ends = np.union1d(self.starts, cuts).astype(np.int64)

    def neighbours(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each row, the rows at `offsets` from it. The slices at its stack's ends, and at a hole, repeat."""
        places = self.place[rows][..., None]
        run = np.searchsorted(self._ends, places, "right")
        return self.order[np.clip(places + offsets, self._ends[run - 1], self._ends[run] - 1)]
