"""The rules by which a mask gets from one grid to another, or from contours to pixels."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dicomprep.space.geometry import Geometry
from dicomprep.space.patient import Floats, Placement

Mask = NDArray[np.bool_]
_TIE = 1e-6  # so that rounding doesn't decide what is exactly on an edge, or exactly half


def fill_contours(contours: Iterable[Floats], shape: tuple[int, int]) -> Mask:
    """The pixels whose centres lie inside an odd number of closed contours, each (n, 2) along pixel edges."""
    height, width = shape
    crossings = np.zeros((height, width + 1), np.uint8)
    for contour in contours:
        start = contour - 0.5  # so that centres are whole numbers
        end = np.roll(start, -1, axis=0)
        low, high = (
            np.ceil(y - _TIE).clip(0, height).astype(np.int64) for y in np.sort([start[:, 1], end[:, 1]], axis=0)
        )
        edge = np.repeat(np.arange(len(start)), high - low)
        y = np.arange(len(edge)) - np.repeat(np.cumsum(high - low) - high, high - low)
        x = start[edge, 0] + (y - start[edge, 1]) * (end[edge, 0] - start[edge, 0]) / (end[edge, 1] - start[edge, 1])
        np.bitwise_xor.at(crossings, (y, np.ceil(x - _TIE).clip(0, width).astype(np.int64)), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :width].astype(bool)


def sample_voxels(voxels: Mask, affine: Floats, placement: Placement, shape: tuple[int, int]) -> Mask:
    """The pixels whose centres lie in a set voxel. `affine` takes the voxels' indices (x, y, z) to the patient."""
    mask = np.zeros(shape, bool)
    counts = np.array(voxels.shape[::-1])
    seen = placement.from_patient(corners(affine, voxels.shape))
    x0, y0 = np.floor(seen.min(axis=0)).clip(0, shape[::-1]).astype(int)
    x1, y1 = np.ceil(seen.max(axis=0)).clip(0, shape[::-1]).astype(int)
    to_voxels = np.linalg.inv(affine[:3, :3])
    origin = to_voxels @ (placement.corner - affine[:3, 3]) + 0.5 + 1e-3
    across, down = placement.steps @ to_voxels.T
    xs = np.arange(x0, x1) + 0.5
    ys = np.arange(y0, y1)[:, None] + 0.5
    indices = [np.floor(origin[axis] + across[axis] * xs + down[axis] * ys).astype(np.int64) for axis in range(3)]
    inside = np.logical_and.reduce(
        [(index >= 0) & (index < count) for index, count in zip(indices, counts, strict=True)]
    )
    mask[y0:y1, x0:x1][inside] = voxels[tuple(index[inside] for index in indices[::-1])]
    return mask


def corners(affine: Floats, shape: tuple[int, ...]) -> Floats:
    """The eight outer corners of a grid of (D, H, W) voxels, in the patient."""
    indices = np.indices((2, 2, 2)).reshape(3, -1).T * shape[::-1] - 0.5
    return indices @ affine[:3, :3].T + affine[:3, 3]


def to_plane(mask: Mask, geometry: Geometry, shape: tuple[int, int]) -> Mask:
    """A mask of a source frame on its plane. A pixel is set when at least half of its area is."""
    height, width = geometry.scaled
    ys = np.linspace(geometry.crop_y0, geometry.crop_y1, height + 1)
    xs = np.linspace(geometry.crop_x0, geometry.crop_x1, width + 1)
    plane = np.zeros(shape, bool)
    geometry.picture_in(plane)[...] = geometry.turn.apply(_half_covered(mask, ys, xs))
    return plane


def to_source(mask: Mask, geometry: Geometry, shape: tuple[int, int]) -> Mask:
    """A mask of a plane on its source frame, by the same rule."""
    turn = geometry.turn
    picture = geometry.picture_in(mask)
    picture = turn._replace(transposed=False).apply(picture.T if turn.transposed else picture)
    ys = (np.arange(shape[0] + 1) - geometry.crop_y0) * geometry.scale_y
    xs = (np.arange(shape[1] + 1) - geometry.crop_x0) * geometry.scale_x
    return _half_covered(picture, ys, xs)


def _half_covered(mask: Mask, ys: Floats, xs: Floats) -> Mask:
    """For the cells between some edges, whether the mask covers at least half."""
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    if not rows.size:
        return np.zeros((len(ys) - 1, len(xs) - 1), bool)
    part = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return _means(_means(part.T, xs - columns[0]).T, ys - rows[0]) >= 0.5 - _TIE


def _means(values: NDArray, edges: Floats) -> Floats:
    """The mean between each two edges along the first axis. Beyond its ends the values are 0."""
    within = edges.clip(0, len(values))
    whole = np.minimum(within.astype(np.int64), len(values) - 1)
    before = np.cumsum(values, axis=0, dtype=np.float64)[whole] - values[whole] * (whole + 1 - within)[:, None]
    return np.diff(before, axis=0) / np.diff(edges)[:, None]
