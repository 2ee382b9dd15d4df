"""A stack: the rows of one anatomical volume, as users see it."""

from dataclasses import dataclass

import numpy as np

SAME_PLACE = 0.01  # mm
_EVEN = 0.01  # the share by which gaps may differ, on top of SAME_PLACE


@dataclass(frozen=True)
class Stack:
    """One anatomical volume: the rows of a series that share orientation, echo and time point, in spatial order.

    Lengths are in millimetres and describe the source, not the resized planes. What the headers don't tell is None.

    Attributes:
        series_uid: Its series.
        rows: Its rows, from the lowest position along the normal to the highest.
        pixel_spacing: Between rows, and between columns; None too where the slices differ.
        gaps: The distance from each slice to the next, along the normal.
        tilt: Degrees between the normal and the line through the slices' origins.
        echo: Its Echo Number.
        time_point: Counted from 0 among the stacks that differ only in time or in diffusion weighting.
        holes: The places in `gaps` where more than one slice is missing.

    Examples:
        >>> stack = max(ct.stacks(), key=len)
        >>> ct.volume(stack).shape, stack.even
        ((12, 224, 224), True)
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
