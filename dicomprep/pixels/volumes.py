"""The CPU kernels that sample a stack on a grid, by the rule in `space/stack_geometry.py`.

`_sample_anywhere` follows that rule point by point. The other two are for straight stacks, in which a pixel's
indices are linear in the grid's.
"""

from typing import Any

import numpy as np
from numba import carray, njit
from numpy.typing import NDArray

from dicomprep.arrays import Floats32
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import pointer, prefetch, wide_vectors
from dicomprep.space.stack_geometry import (
    BOTTOM,
    COUNT,
    DEPTH,
    EVEN,
    FIRST,
    FORM,
    IRREGULAR,
    LEFT,
    ORIGIN_A,
    ORIGIN_B,
    REACH,
    RIGHT,
    SCALE_X,
    SCALE_Y,
    SHIFT_X,
    SHIFT_Y,
    TOP,
)

Shape = tuple[int, ...]
Addresses = NDArray[np.int64]
SliceTable = NDArray[np.float64]

_FAST = {"nnan", "nsz", "contract"}
_ALIGNED = 1e-7  # pixels or millimetres for each step of the grid
_RUN = 512  # voxels that pass through the three stages of `_sample_turned` together
_f: Any = np.float32  # in a kernel these are casts, and what they give is a number like any other
_i: Any = np.int32
_u = np.uint64


@kernel(nogil=True)
def sample(
    addresses: Addresses, word: np.integer, shape: Shape, slices: SliceTable, grid: SliceTable, out: Floats32, z0: int
) -> None:
    """Fill (D, H, W) `out` with the slices of a grid from `z0` on. `addresses` and `slices` are of all stacks."""
    first = int(grid[FIRST])
    end = first + int(grid[COUNT])
    addresses = addresses[first:end]
    slices = slices[first:end]
    matrix = grid[:FIRST].reshape(3, 4).copy()
    matrix[:, 3] += matrix[:, 2] * z0
    if grid[FORM] == IRREGULAR:
        _sample_anywhere(addresses, word, shape, slices, matrix, out)
        return
    for axis, scale, shift in ((0, SCALE_X, SHIFT_X), (1, SCALE_Y, SHIFT_Y)):  # from millimetres to pixels
        shear = slices[-1, axis] / slices[-1, DEPTH]
        for column in range(4):
            matrix[axis, column] = (matrix[axis, column] - shear * matrix[2, column]) * slices[0, scale]
        matrix[axis, 3] += slices[0, shift]
    if max(abs(matrix[0, 1]), abs(matrix[1, 0]), abs(matrix[2, 0]), abs(matrix[2, 1])) < _ALIGNED:
        _sample_aligned(addresses, word, shape, slices, matrix, out)
    else:
        _sample_turned(addresses, word, shape, slices, matrix, grid[FORM] == EVEN, out)


@njit(inline="always")
def _find_gap(slices: SliceTable, depth: float, gap: int) -> tuple[int, float]:
    """The slice below a depth, searched from `gap` on, and the share of the way to the next. The ends extrapolate."""
    while gap > 0 and depth < slices[gap, DEPTH]:
        gap -= 1
    while gap < len(slices) - 2 and depth >= slices[gap + 1, DEPTH]:
        gap += 1
    return gap, (depth - slices[gap, DEPTH]) / (slices[gap + 1, DEPTH] - slices[gap, DEPTH])


@njit(inline="always")
def _tap(position: float, first: float, last: float, length: int) -> tuple[int, float, bool]:
    """The first of the two pixels around a position, the second's share, and whether it is in the picture at all."""
    held = min(max(position, first), last)
    pixel = min(_i(held), _i(length - 2))
    return pixel, held - _f(pixel), abs(position - held) <= _f(REACH)


@kernel(nogil=True, error_model="numpy")
def _sample_anywhere(
    addresses: Addresses, word: np.integer, shape: Shape, slices: SliceTable, matrix: SliceTable, out: Floats32
) -> None:
    gap = 0
    for z, y, x in np.ndindex(out.shape):
        a = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]
        b = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]
        gap, t = _find_gap(slices, matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3], gap)
        a -= slices[gap, ORIGIN_A] + t * (slices[gap + 1, ORIGIN_A] - slices[gap, ORIGIN_A])
        b -= slices[gap, ORIGIN_B] + t * (slices[gap + 1, ORIGIN_B] - slices[gap, ORIGIN_B])
        share = min(max(t, 0.0), 1.0)
        total = 0.0
        for k in range(gap, gap + 2):
            column = a * slices[k, SCALE_X] + slices[k, SHIFT_X]
            row = b * slices[k, SCALE_Y] + slices[k, SHIFT_Y]
            left, across, in_width = _tap(column, slices[k, LEFT], slices[k, RIGHT], shape[1])
            top, down, in_height = _tap(row, slices[k, TOP], slices[k, BOTTOM], shape[0])
            if in_width and in_height and abs(t - share) <= REACH:
                plane = carray(pointer(addresses[k], word), shape)
                upper = plane[top, left] * (1 - across) + plane[top, left + 1] * across
                lower = plane[top + 1, left] * (1 - across) + plane[top + 1, left + 1] * across
                total += (upper * (1 - down) + lower * down) * (share if k > gap else 1 - share)
        out[z, y, x] = total


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _sample_aligned(
    addresses: Addresses, word: np.integer, shape: Shape, slices: SliceTable, matrix: SliceTable, out: Floats32
) -> None:
    """For each row of the grid, blend four rows of pixels in vectors, and then pick along that line."""
    wide_vectors()
    depth, height, width = out.shape
    lefts = np.empty(width, np.uint32)
    shares = np.empty((2, width), np.float32)
    line = np.empty(shape[1], np.float32)
    size = np.iinfo(word).bits // 8
    gap = start = span = 0
    for z in range(depth):
        if z == 0 or matrix[0, 2] != 0:
            for x in range(width):
                column = matrix[0, 0] * x + matrix[0, 2] * z + matrix[0, 3]
                lefts[x], across, inside = _tap(column, slices[0, LEFT], slices[0, RIGHT], shape[1])
                shares[0, x] = (1 - across) * inside
                shares[1, x] = across * inside
            start = int(min(lefts[0], lefts[-1]))
            span = min(-(-(int(max(lefts[0], lefts[-1])) + 2 - start) // 32) * 32, shape[1])  # whole vectors
            start = min(start, shape[1] - span)
            for x in range(width):
                lefts[x] -= start
        gap, t = _find_gap(slices, matrix[2, 2] * z + matrix[2, 3], gap)
        share = min(max(t, 0.0), 1.0)
        below = carray(pointer(addresses[gap], word), shape[0] * shape[1])
        above = carray(pointer(addresses[gap + 1], word), shape[0] * shape[1])
        ahead = _find_gap(slices, matrix[2, 2] * (z + 1) + matrix[2, 3], gap)[0]
        for y in range(height):
            row = matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]
            top, down, inside = _tap(row, slices[0, TOP], slices[0, BOTTOM], shape[0])
            if not inside or abs(t - share) > REACH:
                out[z, y] = 0
                continue
            w0 = _f((1 - share) * (1 - down))
            w1 = _f((1 - share) * down)
            w2 = _f(share * (1 - down))
            w3 = _f(share * down)
            upper = _u(top * shape[1] + start)
            lower = upper + _u(shape[1])
            for k in range(ahead, ahead + 2):  # these rows of the next slice, which no hardware would foresee
                if not gap <= k <= gap + 1:
                    for i in range(0, span * size + 63, 64):
                        prefetch(addresses[k] + np.int64(upper) * size + i)
                        prefetch(addresses[k] + np.int64(lower) * size + i)
            for i in range(_u(span)):
                near = _f(below[upper + i]) * w0 + _f(below[lower + i]) * w1
                line[i] = near + _f(above[upper + i]) * w2 + _f(above[lower + i]) * w3
            for x in range(width):
                left = _u(lefts[x])
                out[z, y, x] = line[left] * shares[0, x] + line[left + _u(1)] * shares[1, x]


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _sample_turned(
    addresses: Addresses,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    matrix: SliceTable,
    even: bool,
    out: Floats32,
) -> None:
    """Three stages for each run of voxels, so that only the loads are left to scalar code, with no work between."""
    wide_vectors()
    depth, height, width = out.shape
    area = height * width
    within = np.empty((3, area), np.float32)  # a voxel's offset from the first of its slice
    for y, x in np.ndindex(height, width):
        for axis in range(3):
            within[axis, y * width + x] = matrix[axis, 0] * x + matrix[axis, 1] * y
    places = np.empty((2, _RUN), np.uint32)  # a voxel's slice, and its pixel in that
    shares = np.empty((4, _RUN), np.float32)  # across, down and deep; and 1 inside the stack
    pairs = np.empty((4, _RUN), np.uint32)  # two neighbouring pixels each
    flat = out.reshape(depth, area)
    for start in range(0, area, _RUN):
        count = min(_RUN, area - start)
        for z in range(depth):  # innermost, since a run's next slice needs nearly the same lines of the cache
            corner = (
                _f(matrix[0, 2] * z + matrix[0, 3]),
                _f(matrix[1, 2] * z + matrix[1, 3]),
                _f(matrix[2, 2] * z + matrix[2, 3]),
            )
            _place(within, start, count, corner, shape, slices, even, places, shares)
            _fetch(addresses, word, shape[1], places, count, pairs)
            _blend(pairs, shares, word, flat[z, start : start + count])


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _place(
    within: Floats32,
    start: int,
    count: int,
    corner: tuple[float, float, float],
    shape: Shape,
    slices: SliceTable,
    even: bool,
    places: NDArray[np.uint32],
    shares: Floats32,
) -> None:
    wide_vectors()
    last = len(slices) - 1
    per_millimetre = _f(last / slices[last, DEPTH])
    columns = within[0, start:]
    rows = within[1, start:]
    depths = within[2, start:]
    deep = shares[2]
    for i in range(count):
        deep[i] = (depths[i] + corner[2]) * per_millimetre
    for i in range(0 if even else count):
        gap, t = _find_gap(slices, depths[i] + corner[2], int(min(max(deep[i], 0), last - 1)))
        deep[i] = gap + t
    inside = shares[3]
    for i in range(count):
        gap, deep[i], in_depth = _tap(deep[i], _f(0), _f(last), last + 1)
        places[0, i] = gap
        inside[i] = _f(1) if in_depth else _f(0)
    across = shares[0]
    down = shares[1]
    x0, x1, y0, y1 = _f(slices[0, LEFT]), _f(slices[0, RIGHT]), _f(slices[0, TOP]), _f(slices[0, BOTTOM])
    for i in range(count):
        left, across[i], in_width = _tap(columns[i] + corner[0], x0, x1, shape[1])
        top, down[i], in_height = _tap(rows[i] + corner[1], y0, y1, shape[0])
        places[1, i] = top * _i(shape[1]) + left
        inside[i] = inside[i] if in_width & in_height else _f(0)


@njit(inline="always")
def _pair_at(address: int, word: np.integer) -> np.uint32:
    if isinstance(word, np.uint8):
        return np.uint32(pointer(address, np.uint16(0))[0])
    return pointer(address, np.uint32(0))[0]


@kernel(nogil=True)
def _fetch(
    addresses: Addresses,
    word: np.integer,
    width: int,
    places: NDArray[np.uint32],
    count: int,
    pairs: NDArray[np.uint32],
) -> None:
    size = np.iinfo(word).bits // 8
    for i in range(count):
        offset = places[1, i] * size
        below = addresses[places[0, i]] + offset
        above = addresses[_u(places[0, i]) + _u(1)] + offset
        pairs[0, i] = _pair_at(below, word)
        pairs[1, i] = _pair_at(below + width * size, word)
        pairs[2, i] = _pair_at(above, word)
        pairs[3, i] = _pair_at(above + width * size, word)


@njit(inline="always")
def _between(pair: np.uint32, share: float, word: np.integer) -> np.float32:
    first = _f(_i(pair & np.iinfo(word).max))
    return first + (_f(_i(pair >> np.iinfo(word).bits)) - first) * share


@kernel(nogil=True, fastmath=_FAST)
def _blend(pairs: NDArray[np.uint32], shares: Floats32, word: np.integer, out: Floats32) -> None:
    wide_vectors()
    for i in range(len(out)):
        across = shares[0, i]
        below = _between(pairs[0, i], across, word)
        below += (_between(pairs[1, i], across, word) - below) * shares[1, i]
        above = _between(pairs[2, i], across, word)
        above += (_between(pairs[3, i], across, word) - above) * shares[1, i]
        out[i] = (below + (above - below) * shares[2, i]) * shares[3, i]


@kernel(nogil=True)
def round_into(values: Floats32, out: NDArray[np.unsignedinteger]) -> None:
    """Round contiguous values that lie within the range of `out`."""
    source = values.ravel()
    target = out.ravel()
    for i in range(source.size):
        target[i] = _i(source[i] + _f(0.5))


def sample_mask(
    planes: np.ndarray, first: int, slices: np.ndarray, grid: np.ndarray, size: tuple[int, ...]
) -> np.ndarray:
    """A mask sampled as its image is, and set where that gives a half or more.

    `planes` are the masks of a stack's slices from the `first` on, as far as the grid reaches.
    """
    planes = np.ascontiguousarray(planes)
    places = (np.arange(len(slices)) - first).clip(0, len(planes) - 1)
    shares = np.empty(size, np.float32)
    sample(planes.ctypes.data + places * planes[0].nbytes, np.uint8(0), planes.shape[1:], slices, grid, shares, 0)
    return shares >= 0.5
