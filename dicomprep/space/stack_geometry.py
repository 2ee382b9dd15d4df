"""The geometry of a stack, and the numbers by which any point in the patient finds its pixels.

A point's *stack coordinates* are `(a, b, depth)`: millimetres from the first slice's origin, along the planes' x, their
y and the normal. Between two slices, at the share `t` of their gap, the point lies at `(a, b) - origin(t)` in both,
where `origin(t)` runs along the line that joins their origins. Its value is bilinear in each, and linear in `t`.
The outer pixels and slices hold their value up to their edges. Beyond those it is 0.

A grid may have a *bend*, which is added to each voxel's indices before the grid's matrix is applied. It is 0 on the
grid's faces. Along x, y or z it is the sum of `weights[i, j, k] * wave(i, z) * wave(j, y) * wave(k, x)`, where
`wave(i, z)` is `sin((i + 1) pi (z + 0.5) / depth)`.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats, Floats32
from dicomprep.errors import DicomprepError
from dicomprep.space import geometry
from dicomprep.space.patient import plane_placement, source_placement
from dicomprep.space.volume_views import CENTRE, ROTATION, SPACING

#: A slice's line of numbers: its origin in stack coordinates; `x = a * SCALE_X + SHIFT_X`, from the offset to that
#: origin to the index of a pixel; the same for y; and the indices of the first and last pixels that aren't padding.
ORIGIN_A, ORIGIN_B, DEPTH, SCALE_X, SHIFT_X, SCALE_Y, SHIFT_Y, LEFT, RIGHT, TOP, BOTTOM = range(11)
SLICE = 12
#: A grid's line of numbers: a 3 x 4 matrix from its indices (x, y, z, 1) to stack coordinates, row by row; the number
#: of its stack's first slice; how many slices that has; and the stack's form.
FIRST = 12
COUNT = 13
FORM = 14
GRID = 16
#: The forms of a stack: any; slices of one geometry with their origins on a line; and those with even gaps.
IRREGULAR, STRAIGHT, EVEN = range(3)
#: Half a pixel or slice, and a little more, so that rounding doesn't decide about a point on the very edge.
REACH = 0.501
#: A mask's share of a voxel is rounded to so many steps, so that rounding doesn't decide about exactly a half.
SHARE_STEPS = 4096
WAVES = 3  #: of a bend, along each axis

_EXACT = 1e-4  # of a pixel or a gap


class StackGeometry:
    """Where the slices of one stack lie in the patient, from their index records in spatial order.

    Attributes:
        records: Those records.
        rows: Their rows.
        normal: The slices' unit normal.
        depths: Each slice's position along the normal.
        gaps: The distance from each slice to the next.
    """

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = records
        self.rows = np.array([record["row"] for record in records], np.int64)
        self.normal = source_placement(records[0]).normal
        self._positions = np.array([record["position"] for record in records])
        self._origin = self._positions[0]
        self.depths = self._positions @ self.normal
        self.gaps = np.diff(self.depths)

    def checked(self, shape: tuple[int, int]) -> "StackGeometry":
        """Itself, if its planes of `shape` can be sampled as a volume."""
        name = f"The stack of row {self.rows[0]} ({self.records[0]['path']!r})"
        if len(self.rows) == 1:
            raise DicomprepError(f"{name} has one slice, and a volume needs at least two.")
        if not (np.diff(self.slices[:, DEPTH]) > 0).all():
            raise DicomprepError(f"{name} has its slices at one position, so it is no volume.")
        if min(shape) < 2:
            raise DicomprepError(f"{name} has planes of {shape}, which are too small for a volume.")
        return self

    @cached_property
    def thinnest(self) -> float:
        """The smallest gap, or the thickness of a single slice."""
        return float(self.gaps.min()) if self.gaps.size else abs(self.records[0]["slice_thickness"] or 1.0)

    @cached_property
    def half_widths(self) -> Floats:
        """How far each slice reaches along the normal: half way to its nearer neighbour."""
        around = np.pad(self.gaps, 1, "edge") if self.gaps.size else np.full(2, self.thinnest)
        return np.minimum(around[:-1], around[1:]) / 2

    @cached_property
    def _axes(self) -> Floats:
        steps = plane_placement(self.records[0]).steps
        return np.array([*steps / np.linalg.norm(steps, axis=1)[:, None], self.normal])

    @cached_property
    def _to_stack(self) -> Floats:
        return np.linalg.inv(self._axes.T).astype(np.float64, copy=False)

    @cached_property
    def slices(self) -> Floats:
        """Each plane's line of SLICE numbers."""
        table = np.zeros((len(self.records), SLICE))
        table[:, :3] = (self._positions - self._origin) @ self._to_stack.T
        known: dict[tuple, list[float]] = {}  # most stacks have one geometry
        for line, record in zip(table, self.records, strict=True):
            key = tuple(record[name] for name in ("spacing_x", "spacing_y", *geometry.COLUMNS))
            line[SCALE_X : BOTTOM + 1] = known.get(key) or known.setdefault(key, self._within_slice(record))
        return table

    def _within_slice(self, record: Mapping[str, Any]) -> list[float]:
        """A slice's numbers from SCALE_X to BOTTOM."""
        corner, steps = plane_placement(record)
        scale_x, scale_y = scales = 1 / (steps * self._to_stack[:2]).sum(axis=1)
        shift_x, shift_y = -(self._to_stack[:2] @ (corner - record["position"])) * scales - 0.5
        placement = geometry.geometry_of(record)
        height, width = placement.inner
        return [
            scale_x,
            shift_x,
            scale_y,
            shift_y,
            placement.pad_x,
            placement.pad_x + width - 1,
            placement.pad_y,
            placement.pad_y + height - 1,
        ]

    @cached_property
    def form(self) -> int:
        """IRREGULAR, STRAIGHT or EVEN."""
        table = self.slices
        along = table[:, DEPTH] / table[-1, DEPTH]
        off_line = (table[:, :2] - along[:, None] * table[-1, :2]) * table[0, [SCALE_X, SCALE_Y]]
        alike = np.allclose(table[:, SCALE_X:], table[0, SCALE_X:], rtol=1e-7, atol=1e-7)
        if not alike or np.abs(off_line).max() > _EXACT:
            return IRREGULAR
        return EVEN if np.abs(along * (len(table) - 1) - np.arange(len(table))).max() < _EXACT else STRAIGHT

    @property
    def steps(self) -> Floats:
        """(3, 3): the way in the patient from a voxel to the next along x, y and the stack. The last is a mean."""
        across = self._axes[:2] / self.slices[0, [SCALE_X, SCALE_Y], None]
        return np.array([*across, self.slices[-1, :3] @ self._axes / len(self.gaps)])

    def bounds(self) -> tuple[Floats, Floats]:
        """The lowest and the highest patient coordinates that the stack reaches."""
        table = self.slices[[0, *range(len(self.rows)), -1]]
        table[0, :3] -= (table[2, :3] - table[1, :3]) / 2
        table[-1, :3] += (table[-2, :3] - table[-3, :3]) / 2
        a = (table[:, [LEFT, RIGHT]] + (-0.5, 0.5) - table[:, [SHIFT_X]]) / table[:, [SCALE_X]]
        b = (table[:, [TOP, BOTTOM]] + (-0.5, 0.5) - table[:, [SHIFT_Y]]) / table[:, [SCALE_Y]]
        corners = np.stack(np.broadcast_arrays(a[:, None], b[..., None], 0), axis=-1) + table[:, None, None, :3]
        points = corners.reshape(-1, 3) @ self._axes + self._origin
        return points.min(axis=0), points.max(axis=0)

    def grids(self, affines: Floats, first: int = 0) -> Floats:
        """The (B, GRID) lines of grids whose (B, 3, 4) matrices lead to patient coordinates."""
        local = affines.copy()
        local[..., 3] -= self._origin
        lines = np.zeros((len(affines), GRID))
        lines[:, :FIRST] = (self._to_stack @ local).reshape(-1, FIRST)
        lines[:, FIRST : FORM + 1] = first, len(self.rows), self.form
        return lines

    def reach(self, grids: Floats, size: Sequence[int], bends: Floats32 | None = None) -> range:
        """The slices that grids of (D, H, W) voxels may read. `bends` are (B, 3, WAVES, WAVES, WAVES)."""
        spans = grids[:, 8:11] * (np.array(size[::-1]) - 1)
        bent = 0 if bends is None else np.abs(np.einsum("ba,baijk->bijk", grids[:, 8:11], bends)).sum(axis=(1, 2, 3))
        low = (grids[:, 11] + spans.clip(max=0).sum(axis=1) - bent).min()
        high = (grids[:, 11] + spans.clip(min=0).sum(axis=1) + bent).max()
        below, above = np.searchsorted(self.slices[:, DEPTH], [low, high]).tolist()
        return range(max(below - 2, 0), min(above + 2, len(self.rows)))


def view_affines(poses: NDArray[np.floating], size: Sequence[int]) -> Floats:
    """The (B, 3, 4) matrices from the indices (x, y, z, 1) of views of (D, H, W) voxels to patient coordinates."""
    affines = np.empty((len(poses), 3, 4))
    affines[..., :3] = poses[:, ROTATION].reshape(-1, 3, 3).astype(np.float64) * poses[:, None, SPACING]
    affines[..., 3] = poses[:, CENTRE] - affines[..., :3] @ ((np.array(size[::-1]) - 1) / 2)
    return affines
