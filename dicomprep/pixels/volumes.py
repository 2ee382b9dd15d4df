"""The CPU kernels that sample a stack on a grid, by the rule in `space/stack_geometry.py`.

`_sample_anywhere` follows that rule point by point. The other two are for straight stacks, in which a pixel's
indices are linear in the grid's. A `bend` is as `bends.py` has it.
"""

from typing import Any

import numpy as np
from numba import carray, njit
from numpy.typing import NDArray

from dicomprep.arrays import Floats32, Integer
from dicomprep.jit import kernel
from dicomprep.pixels.bends import sum_waves, wave, waves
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
    WAVES,
)

Shape = tuple[int, ...]
Addresses = NDArray[np.int64]
SliceTable = NDArray[np.float64]

ALIGNED = 1e-7  #: pixels or millimetres for each step of the grid, below which it runs along an axis
RUN = 512  #: voxels that pass through the stages of `_sample_turned` together

_FAST = {"nnan", "nsz", "contract"}
_f: Any = np.float32  # in a kernel these are casts, and what they give is a number like any other
_i: Any = np.int32
_u = np.uint64


@kernel(nogil=True)
def sample(
    addresses: Addresses,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    grid: SliceTable,
    bend: Floats32,
    out: Floats32,
    z0: int,
) -> None:
    """Fill (D, H, W) `out` with the slices of a grid from `z0` on. `addresses` and `slices` are of all stacks."""
    first = int(grid[FIRST])
    end = first + int(grid[COUNT])
    addresses = addresses[first:end]
    slices = slices[first:end]
    matrix = grid[:FIRST].reshape(3, 4).copy()
    matrix[:, 3] += matrix[:, 2] * z0
    if grid[FORM] == IRREGULAR:
        _sample_anywhere(addresses, word, shape, slices, matrix, bend, out)
        return
    to_pixels(matrix, slices)
    if not len(bend) and max(abs(matrix[0, 1]), abs(matrix[1, 0]), abs(matrix[2, 0]), abs(matrix[2, 1])) < ALIGNED:
        _sample_aligned(addresses, word, shape, slices, matrix, out)
    else:
        _sample_turned(addresses, word, shape, slices, matrix, bend, grid[FORM] == EVEN, out)


@kernel(nogil=True)
def to_pixels(matrix: SliceTable, slices: SliceTable) -> None:
    """Change a grid's matrix, so that in a straight stack it gives a pixel's column and row in place of a and b."""
    for axis, scale, shift in ((0, SCALE_X, SHIFT_X), (1, SCALE_Y, SHIFT_Y)):
        shear = slices[-1, axis] / slices[-1, DEPTH]
        for column in range(4):
            matrix[axis, column] = (matrix[axis, column] - shear * matrix[2, column]) * slices[0, scale]
        matrix[axis, 3] += slices[0, shift]


@kernel(nogil=True)
def offsets(matrix: SliceTable, bend: Floats32, height: int, width: int) -> Floats32:
    """For each voxel of a grid's slice, its offset from the first, and then what each wave along z adds to that."""
    within = np.empty((1 + WAVES if len(bend) else 1, 3, height * width), np.float32)
    for axis, y in np.ndindex(3, height):
        for x in range(width):
            within[0, axis, y * width + x] = matrix[axis, 0] * x + matrix[axis, 1] * y
    if len(bend):
        down = waves(np.arange(height), height)
        across = waves(np.arange(width), width)
        for mode, axis in np.ndindex(WAVES, 3):
            weights = np.zeros((WAVES, WAVES), np.float32)
            for along, j, k in np.ndindex(3, WAVES, WAVES):
                weights[j, k] += matrix[axis, along] * bend[along, mode, j, k]
            sum_waves(weights, down, across, within[1 + mode, axis])
    return within


@kernel(nogil=True)
def trace(within: Floats32, matrix: SliceTable, start: int, count: int, z: int, depth: int, points: Floats32) -> None:
    """Fill (3, RUN) `points` with where a run of voxels of slice `z` lies. `within` is from `offsets`."""
    wide_vectors()
    for axis in range(3):
        corner = _f(matrix[axis, 2] * z + matrix[axis, 3])
        straight = within[0, axis, start:]
        for i in range(count):
            points[axis, i] = straight[i] + corner
    for mode in range(len(within) - 1):
        height = wave(mode, z, depth)
        for axis in range(3):
            added = within[1 + mode, axis, start:]
            for i in range(count):
                points[axis, i] += height * added[i]


@njit(inline="always")
def find_gap(slices: SliceTable, depth: float, gap: int) -> tuple[int, float]:
    """The slice below a depth, searched from `gap` on, and the share of the way to the next. The ends extrapolate."""
    while gap > 0 and depth < slices[gap, DEPTH]:
        gap -= 1
    while gap < len(slices) - 2 and depth >= slices[gap + 1, DEPTH]:
        gap += 1
    return gap, (depth - slices[gap, DEPTH]) / (slices[gap + 1, DEPTH] - slices[gap, DEPTH])


@njit(inline="always")
def tap(position: float, first: float, last: float, length: int) -> tuple[int, float, bool]:
    """The first of the two pixels around a position, the second's share, and whether it is in the picture at all."""
    held = min(max(position, first), last)
    pixel = min(_i(held), _i(length - 2))
    return pixel, held - _f(pixel), abs(position - held) <= _f(REACH)


@njit(inline="always")
def between_slices(slices: SliceTable, a: float, b: float, depth: float, gap: int) -> tuple:
    """A point's slice below, its offsets from the origins, the share of the slice above, and whether it is in reach."""
    gap, t = find_gap(slices, depth, gap)
    from_a = a - (slices[gap, ORIGIN_A] + t * (slices[gap + 1, ORIGIN_A] - slices[gap, ORIGIN_A]))
    from_b = b - (slices[gap, ORIGIN_B] + t * (slices[gap + 1, ORIGIN_B] - slices[gap, ORIGIN_B]))
    share = min(max(t, 0.0), 1.0)
    return gap, from_a, from_b, share, abs(t - share) <= REACH


@njit(inline="always")
def within_slice(slices: SliceTable, k: int, a: float, b: float, shape: Shape) -> tuple:
    """For offsets from the origin of slice `k`: the `tap` of their column, that of their row, and if both are in."""
    column = a * slices[k, SCALE_X] + slices[k, SHIFT_X]
    row = b * slices[k, SCALE_Y] + slices[k, SHIFT_Y]
    left, across, in_width = tap(column, slices[k, LEFT], slices[k, RIGHT], shape[1])
    top, down, in_height = tap(row, slices[k, TOP], slices[k, BOTTOM], shape[0])
    return left, across, top, down, in_width and in_height


@kernel(nogil=True, error_model="numpy")
def _sample_anywhere(
    addresses: Addresses,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    matrix: SliceTable,
    bend: Floats32,
    out: Floats32,
) -> None:
    depth, height, width = out.shape
    added = offsets(matrix, bend, height, width)[1:]
    deep = waves(np.arange(depth), depth)
    gap = 0
    for z, y, x in np.ndindex(out.shape):
        a = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]
        b = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]
        c = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
        for mode in range(len(added)):
            a += deep[mode, z] * added[mode, 0, y * width + x]
            b += deep[mode, z] * added[mode, 1, y * width + x]
            c += deep[mode, z] * added[mode, 2, y * width + x]
        gap, a, b, share, in_depth = between_slices(slices, a, b, c, gap)
        total = 0.0
        for k in range(gap, gap + 2):
            left, across, top, down, inside = within_slice(slices, k, a, b, shape)
            if inside and in_depth:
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
                lefts[x], across, inside = tap(column, slices[0, LEFT], slices[0, RIGHT], shape[1])
                shares[0, x] = (1 - across) * inside
                shares[1, x] = across * inside
            start = int(min(lefts[0], lefts[-1]))
            span = min(-(-(int(max(lefts[0], lefts[-1])) + 2 - start) // 32) * 32, shape[1])  # whole vectors
            start = min(start, shape[1] - span)
            for x in range(width):
                lefts[x] -= start
        gap, t = find_gap(slices, matrix[2, 2] * z + matrix[2, 3], gap)
        share = min(max(t, 0.0), 1.0)
        below = carray(pointer(addresses[gap], word), shape[0] * shape[1])
        above = carray(pointer(addresses[gap + 1], word), shape[0] * shape[1])
        ahead = find_gap(slices, matrix[2, 2] * (z + 1) + matrix[2, 3], gap)[0]
        for y in range(height):
            row = matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]
            top, down, inside = tap(row, slices[0, TOP], slices[0, BOTTOM], shape[0])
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
    bend: Floats32,
    even: bool,
    out: Floats32,
) -> None:
    """Four stages for each run of voxels, so that only the loads are left to scalar code, with no work between."""
    wide_vectors()
    depth, height, width = out.shape
    area = height * width
    within = offsets(matrix, bend, height, width)
    points = np.empty((3, RUN), np.float32)
    places = np.empty((3, RUN), np.uint32)
    shares = np.empty((4, RUN), np.float32)
    pairs = np.empty((4, RUN), np.uint32)  # two neighbouring pixels each
    flat = out.reshape(depth, area)
    for start in range(0, area, RUN):
        count = min(RUN, area - start)
        for z in range(depth):  # innermost, since a run's next slice needs nearly the same lines of the cache
            trace(within, matrix, start, count, z, depth, points)
            place(points, count, shape, slices, even, places, shares)
            _fetch(addresses, word, shape[1], places, count, pairs)
            _blend(pairs, shares, word, flat[z, start : start + count])


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def place(
    points: Floats32,
    count: int,
    shape: Shape,
    slices: SliceTable,
    even: bool,
    places: NDArray[np.uint32],
    shares: Floats32,
) -> None:
    """Find the eight pixels around each of a run's points, which are a column, a row and a depth in a straight stack.

    `places` gets the slice, the row and the column of the first of them. `shares` gets those of the next pixels across,
    down and deep; and then 1 inside the stack.
    """
    wide_vectors()
    last = len(slices) - 1
    per_millimetre = _f(last / slices[last, DEPTH])
    columns, rows, depths = points[0], points[1], points[2]
    deep = shares[2]
    for i in range(count):
        deep[i] = depths[i] * per_millimetre
    for i in range(0 if even else count):
        gap, t = find_gap(slices, depths[i], int(min(max(deep[i], 0), last - 1)))
        deep[i] = gap + t
    inside = shares[3]
    for i in range(count):
        gap, deep[i], in_depth = tap(deep[i], _f(0), _f(last), last + 1)
        places[0, i] = gap
        inside[i] = _f(1) if in_depth else _f(0)
    across = shares[0]
    down = shares[1]
    x0, x1, y0, y1 = _f(slices[0, LEFT]), _f(slices[0, RIGHT]), _f(slices[0, TOP]), _f(slices[0, BOTTOM])
    for i in range(count):
        places[1, i], down[i], in_height = tap(rows[i], y0, y1, shape[0])
        inside[i] *= _f(in_height)  # a choice would keep the loop from being vectorised
    for i in range(count):
        places[2, i], across[i], in_width = tap(columns[i], x0, x1, shape[1])
        inside[i] *= _f(in_width)


@njit(inline="always")
def pair_at(address: Integer, word: np.integer) -> np.uint32:
    """Two neighbouring pixels as one number, with the first in its low bits."""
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
    wide_vectors()
    size = np.iinfo(word).bits // 8
    for i in range(count):
        places[1, i] = _i(places[1, i]) * _i(width) + _i(places[2, i])
    for i in range(count):
        offset = places[1, i] * size
        below = addresses[places[0, i]] + offset
        above = addresses[_u(places[0, i]) + _u(1)] + offset
        pairs[0, i] = pair_at(below, word)
        pairs[1, i] = pair_at(below + width * size, word)
        pairs[2, i] = pair_at(above, word)
        pairs[3, i] = pair_at(above + width * size, word)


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
