"""The rules by which a mask gets from one grid to another, or from contours to pixels."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats, Int64s, Pixels
from dicomprep.space.geometry import Geometry
from dicomprep.space.patient import Placement

Mask = NDArray[np.bool_]
_TIE = 1e-6  # so that rounding doesn't decide what is exactly on an edge, or exactly half
_ROUNDED = 0.03  # of a pixel: how far the digits of a contour through pixel centres may miss them


def fill_contours(contours: Iterable[Floats], shape: tuple[int, int]) -> Mask:
    """The pixels whose centres lie on a contour, or inside an odd number (PS3.3 C.8.8.6.3).

    Each is (n, 2) along pixel edges. One that is given twice counts once.
    """
    height, width = shape
    crossings = np.zeros((height, width + 1), np.uint8)
    on_path = np.zeros(shape, bool)
    distinct = {frozenset(map(tuple, contour.round(2).tolist())): contour for contour in contours}
    for contour in distinct.values():
        start = contour - 0.5  # so that centres are whole numbers
        if np.abs(start - start.round()).max() < _ROUNDED:
            start = start.round()
        end = np.roll(start, -1, axis=0)
        x, y = _crossings(start, end, height)
        np.bitwise_xor.at(crossings, (y, np.ceil(x - _TIE).clip(0, width).astype(np.int64)), 1)
        across = np.column_stack(_crossings(start[:, ::-1], end[:, ::-1], width))[:, ::-1]
        points = np.concatenate([start, np.column_stack([x, y]), across])
        centres = points.round()
        hits = ((np.abs(points - centres) < _TIE) & (centres >= 0) & (centres < (width, height))).all(axis=1)
        on_path[tuple(centres[hits].astype(np.int64).T[::-1])] = True
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :width].astype(bool) | on_path


def _crossings(start: Floats, end: Floats, height: int) -> tuple[Floats, NDArray[np.int64]]:
    """The x and y at which some edges cross the rows of centres. An edge has its upper end, but not its lower."""
    low, high = (np.ceil(y - _TIE).clip(0, height).astype(np.int64) for y in np.sort([start[:, 1], end[:, 1]], axis=0))
    edge = np.repeat(np.arange(len(start)), high - low)
    y = np.arange(len(edge)) - np.repeat(np.cumsum(high - low) - high, high - low)
    return start[edge, 0] + (y - start[edge, 1]) * (end[edge, 0] - start[edge, 0]) / (end[edge, 1] - start[edge, 1]), y


def sample_voxels(voxels: Mask, affine: Floats, placement: Placement, shape: tuple[int, int]) -> Mask:
    """The pixels whose centres lie in a set voxel. `affine` takes the voxels' indices (x, y, z) to the patient."""
    mask = np.zeros(shape, bool)
    seen = placement.from_patient(corners(affine, voxels.shape))
    x0, y0 = np.floor(seen.min(axis=0)).clip(0, shape[::-1]).astype(int)
    x1, y1 = np.ceil(seen.max(axis=0)).clip(0, shape[::-1]).astype(int)
    to_voxels = np.linalg.inv(affine[:3, :3])
    origin = to_voxels @ (placement.corner - affine[:3, 3]) + 0.5 + 1e-3
    centres = np.arange(x0, x1)[None] + 0.5, np.arange(y0, y1)[:, None] + 0.5
    indices = []
    inside = np.ones((y1 - y0, x1 - x0), bool)
    for start, steps, length in zip(origin, to_voxels @ placement.steps.T, voxels.shape[::-1], strict=True):
        # Where the grids are parallel, each index follows one axis at most, and stays a line of numbers.
        place = start + sum(step * along for step, along in zip(steps, centres, strict=True) if abs(step) > 1e-7)
        inside &= (place >= 0) & (place < length)
        indices.append(np.clip(place, 0, length - 1).astype(np.int64))
    mask[y0:y1, x0:x1] = voxels[tuple(indices[::-1])] & inside
    return mask


def corners(affine: Floats, shape: tuple[int, ...]) -> Floats:
    """The eight outer corners of a grid of (D, H, W) voxels, in the patient."""
    indices = np.indices((2, 2, 2)).reshape(3, -1).T * shape[::-1] - 0.5
    return indices @ affine[:3, :3].T + affine[:3, 3]


def to_plane(mask: Mask, geometry: Geometry, shape: tuple[int, int]) -> Mask:
    """A mask of a source frame on its plane.

    A pixel is set when at least half of its area is. A mask that would vanish keeps its best pixel.
    """
    return _on_plane(_half_covered(mask, *_plane_edges(geometry)), geometry, shape)


def junctions_on_plane(labels: Pixels, covered: Mask, geometry: Geometry) -> Pixels:
    """The labels of a plane's *junctions*: pixels of which no class has half, but the classes together do.

    Each takes the class with the largest share, or of equal ones the higher. All other pixels are 0.

    Args:
        labels: A label map of the source frame.
        covered: The pixels of the plane that some class has.
        geometry: Of the plane.
    """
    found = _junctions(labels, _picture(covered, geometry), *_plane_edges(geometry))
    return _on_plane(found, geometry, covered.shape)


def is_cut(mask: Mask, geometry: Geometry) -> bool:
    """Whether a mask of a source frame has pixels that its plane doesn't show."""
    x0, y0 = np.floor(geometry[:2]).clip(min=0).astype(int)
    x1, y1 = np.ceil(geometry[2:4]).clip(min=0).astype(int)
    return bool(mask[:y0].any() or mask[y1:].any() or mask[:, :x0].any() or mask[:, x1:].any())


def to_source(mask: Mask, geometry: Geometry, shape: tuple[int, int]) -> Mask:
    """A mask of a plane on its source frame, by the same rule."""
    return _half_covered(_picture(mask, geometry), *_source_edges(geometry, shape))


def labels_to_source(labels: Pixels, geometry: Geometry, shape: tuple[int, int]) -> Pixels:
    """A label map of a plane on its source frame: each class as by `to_source`, and then the junctions."""
    picture = _picture(labels, geometry)
    edges = _source_edges(geometry, shape)
    if all(np.array_equal(along, np.arange(side + 1)) for along, side in zip(edges, picture.shape, strict=True)):
        return picture.copy()
    found = np.zeros(shape, labels.dtype)
    for label in np.flatnonzero(np.bincount(picture.ravel())[1:]).tolist():
        found[_half_covered(picture == label + 1, *edges)] = label + 1
    return found + _junctions(picture, found > 0, *edges)


def _picture(plane: NDArray, geometry: Geometry) -> NDArray:
    """The part of a plane that shows its source frame, turned as that is."""
    return geometry.turn.undo(geometry.picture_in(plane))


def _on_plane(picture: NDArray, geometry: Geometry, shape: tuple[int, ...]) -> NDArray:
    plane = np.zeros(shape, picture.dtype)
    geometry.picture_in(plane)[...] = geometry.turn.apply(picture)
    return plane


def _plane_edges(geometry: Geometry) -> tuple[Floats, Floats]:
    """Where the rows and the columns of a picture's pixels begin and end, on its source frame."""
    height, width = geometry.scaled
    ys = np.linspace(geometry.crop_y0, geometry.crop_y1, height + 1)
    xs = np.linspace(geometry.crop_x0, geometry.crop_x1, width + 1)
    return ys, xs


def _source_edges(geometry: Geometry, shape: tuple[int, int]) -> tuple[Floats, Floats]:
    """The same for a source frame's pixels, on its picture."""
    ys = (np.arange(shape[0] + 1) - geometry.crop_y0) * geometry.scale_y
    xs = (np.arange(shape[1] + 1) - geometry.crop_x0) * geometry.scale_x
    return ys, xs


def _junctions(labels: Pixels, covered: Mask, ys: Floats, xs: Floats) -> Pixels:
    """For the cells between some edges, the label of each junction."""
    found = np.zeros(covered.shape, labels.dtype)
    y, x = np.nonzero(_half_covered(labels > 0, ys, xs) & ~covered)
    if not y.size:
        return found
    rows, heights = _pixels_under(ys[y], ys[y + 1], labels.shape[0])
    columns, widths = _pixels_under(xs[x], xs[x + 1], labels.shape[1])
    areas = np.zeros((len(y), int(labels.max()) + 1))
    cells = np.arange(len(y))[:, None, None]
    np.add.at(areas, (cells, labels[rows[:, :, None], columns[:, None]]), heights[:, :, None] * widths[:, None])
    highest_first = areas[:, :0:-1]
    is_largest = highest_first >= highest_first.max(axis=1, keepdims=True) - _TIE
    found[y, x] = highest_first.shape[1] - is_largest.argmax(axis=1)
    return found


def _pixels_under(starts: Floats, ends: Floats, length: int) -> tuple[Int64s, Floats]:
    """Along one axis, the pixels that each of some cells may touch, and how much of each it has."""
    pixels = np.floor(starts).astype(np.int64)[:, None] + np.arange(int((ends - starts).max()) + 2)
    parts = np.minimum(pixels + 1, ends.clip(max=length)[:, None]) - np.maximum(pixels, starts.clip(min=0)[:, None])
    return pixels.clip(0, length - 1), parts.clip(min=0)


def _half_covered(mask: Mask, ys: Floats, xs: Floats) -> Mask:
    """For the cells between some edges, whether the mask covers at least half."""
    rows = np.flatnonzero(mask.any(axis=1))
    covered = np.zeros((len(ys) - 1, len(xs) - 1), bool)
    if not rows.size:
        return covered
    columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(axis=0))
    part = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    top, bottom = _cells_over(ys, rows[0], rows[-1] + 1)
    left, right = _cells_over(xs, columns[0], columns[-1] + 1)
    shares = _means(_means(part.T, xs[left : right + 1] - columns[0]).T, ys[top : bottom + 1] - rows[0])
    near = covered[top:bottom, left:right]
    near[:] = shares >= 0.5 - _TIE
    near.flat[shares.argmax()] = shares.max() > _TIE**2
    return covered


def _cells_over(edges: Floats, start: int, end: int) -> tuple[int, int]:
    """The first and the end of the cells that a span touches. There is at least one."""
    first = min(max(int(np.searchsorted(edges, start, "right")) - 1, 0), len(edges) - 2)
    return first, min(max(int(np.searchsorted(edges, end)), first + 1), len(edges) - 1)


def _means(values: NDArray, edges: Floats) -> Floats:
    """The mean between each two edges along the first axis. Beyond its ends the values are 0."""
    if np.array_equal(edges, np.arange(len(edges)) + round(edges[0])):  # the cells are the values' own
        places = edges[:-1].astype(np.int64)
        return values[places.clip(0, len(values) - 1)] * ((places >= 0) & (places < len(values)))[:, None]
    within = edges.clip(0, len(values))
    whole = np.minimum(within.astype(np.int64), len(values) - 1)
    sums = np.cumsum(values, axis=0, dtype=np.int32 if values.dtype == bool else np.float64)
    before = sums[whole] - values[whole] * (whole + 1 - within)[:, None]
    return np.diff(before, axis=0) / np.diff(edges)[:, None]
