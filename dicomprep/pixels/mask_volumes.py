"""The CPU kernels that sample a stack's masks on a grid, by the rule of `MaskPlan` in `engine/plan.py`.

They find each voxel's eight pixels just as `volumes.py` does for the image. Mostly all eight have one code. The other
voxels are put aside as *cells*, and decided together in vectors.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.arrays import Floats32, Int64s, Integer
from dicomprep.jit import kernel
from dicomprep.pixels import volumes
from dicomprep.pixels.intrinsics import LINE, pointer, wide_vectors
from dicomprep.pixels.tiles import STEP, TILE
from dicomprep.pixels.volumes import ALIGNED, RUN, Shape, SliceTable
from dicomprep.space.stack_geometry import (
    BOTTOM,
    COUNT,
    DEPTH,
    EVEN,
    FIRST,
    FORM,
    IRREGULAR,
    LEFT,
    REACH,
    RIGHT,
    SHARE_STEPS,
    TOP,
)

Codes = NDArray[np.uint32]

# The cells of a run are two flat arrays, in each of which a field takes RUN places. The integers are two pairs of
# neighbouring pixels from the slice below, two from the slice above, the voxel's place in the run, and its code.
_VOXEL = 4 * RUN
_DECIDED = 5 * RUN
_INTEGERS = 6 * RUN
# The floats are, for the slice below and then for that above: the shares across and down, and that of the slice.
_ABOVE = 3 * RUN
_FLOATS = 6 * RUN

_FAST = {"nnan", "nsz", "contract"}
_f: Any = np.float32  # in a kernel these are casts, and what they give is a number like any other
_i: Any = np.int32
_u: Any = np.uint32


@kernel(nogil=True)
def sample(
    addresses: Int64s,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    grid: SliceTable,
    bend: Floats32,
    out: NDArray,
) -> None:
    """Fill (K, D, H, W) `out` with bytes for up to eight classes' bits, or (1, D, H, W) with wider labels.

    `addresses` are those of tiled planes. They and `slices` are of all stacks.
    """
    first = int(grid[FIRST])
    end = first + int(grid[COUNT])
    addresses = addresses[first:end]
    slices = slices[first:end]
    matrix = grid[:FIRST].reshape(3, 4).copy()
    if grid[FORM] != IRREGULAR:
        volumes.to_pixels(matrix, slices)
    channels, depth, height, width = out.shape
    bits = channels if out.itemsize == 1 else 0
    flat = out.reshape(channels, depth, height * width)
    within = volumes.offsets(matrix, bend, height, width)
    off_axis = np.abs(matrix[:, :3] * (1 - np.eye(3))).max()
    is_aligned = grid[FORM] != IRREGULAR and not len(bend) and off_axis < ALIGNED
    columns, across = _columns(matrix, slices, shape[1], width)
    points = np.empty((3, RUN), np.float32)
    places = np.empty((3, RUN), np.uint32)
    shares = np.empty((4, RUN), np.float32)
    integers = np.empty(_INTEGERS, np.uint32)
    floats = np.zeros(_FLOATS, np.float32)
    codes = np.empty(RUN, np.uint32)
    for start in range(0, height * width, RUN):
        count = min(RUN, height * width - start)
        for z in range(depth):
            if is_aligned:
                mixed = _fetch_aligned(
                    addresses, word, shape, slices, matrix, columns, across, start, count, z, codes, integers, floats
                )
            elif grid[FORM] == IRREGULAR:
                volumes.trace(within, matrix, start, count, z, depth, points)
                mixed = _fetch_anywhere(addresses, word, shape, slices, points, count, codes, integers, floats)
            else:
                volumes.trace(within, matrix, start, count, z, depth, points)
                volumes.place(points, count, shape, slices, grid[FORM] == EVEN, places, shares)
                mixed = _fetch(addresses, word, shape[1], places, shares, count, codes, integers, floats)
            if mixed:
                _decide(integers, floats, mixed, word, bits, codes)
            for channel in range(channels):
                write(codes[:count], channel, flat[channel, z, start:])


@kernel(nogil=True)
def write(codes: NDArray, bit: int, out: NDArray) -> None:
    """Write one bit of each code to bytes, or the whole codes to wider integers."""
    wide_vectors()
    for i in range(len(codes)):
        out[i] = _u(codes[i]) >> _u(bit) & _u(1) if out.itemsize == 1 else codes[i]


@njit(inline="always")
def _entry(address: Integer, tile: Integer) -> np.int32:
    return pointer(address, _i(0))[tile]


@njit(inline="always")
def _pairs(address: Integer, entry: Integer, pixel: Integer, word: np.integer) -> tuple[np.uint32, np.uint32]:
    """The pair of codes that begins at a pixel of a tile, and the pair beneath it."""
    size = np.iinfo(word).bits // 8
    if entry < 0:
        pair = _u(_u(~entry) * _u(np.iinfo(word).max + 2))
        return pair, pair
    first = address + 4 * np.int64(entry) + np.int64(pixel) * size
    return volumes.pair_at(first, word), volumes.pair_at(first + TILE * size, word)


@njit(inline="always")
def _tile_and_pixel(left: int, top: int, across: int) -> tuple[np.uint32, np.uint32]:
    """The number of a pixel's tile, and its own number in that."""
    column = _u(_u(left) // _u(STEP))
    row = _u(_u(top) // _u(STEP))
    return _u(row * _u(across) + column), _u(_u(top - row * STEP) * TILE + _u(left - column * STEP))


@njit(inline="always")
def _note(pairs: tuple, word: np.integer, voxel: Integer, cell: Integer, codes: Codes, integers: Codes) -> np.uint64:
    """Give a voxel its first pixel's code, and write its pairs to the next cell. Returns 1 if it needs that cell."""
    p0, p1, p2, p3 = pairs
    codes[voxel] = code = p0 & np.iinfo(word).max
    integers[cell] = p0
    integers[cell + np.uint64(RUN)] = p1
    integers[cell + np.uint64(2 * RUN)] = p2
    integers[cell + np.uint64(3 * RUN)] = p3
    integers[cell + np.uint64(_VOXEL)] = voxel
    return np.uint64((p0 ^ p1 | p0 ^ p2 | p0 ^ p3 | p0 >> np.iinfo(word).bits ^ code) != 0)


@njit(inline="always")
def _weigh(floats: Floats32, cell: int, across: float, down: float, deep: float, inside: float) -> None:
    """Write the shares of a cell whose two slices have one geometry."""
    floats[cell] = floats[_ABOVE + cell] = across
    floats[RUN + cell] = floats[_ABOVE + RUN + cell] = down
    floats[2 * RUN + cell] = (_f(1) - deep) * inside
    floats[_ABOVE + 2 * RUN + cell] = deep * inside


@kernel(nogil=True, error_model="numpy")
def _fetch(
    addresses: Int64s,
    word: np.integer,
    width: int,
    places: NDArray[np.uint32],
    shares: Floats32,
    count: int,
    codes: Codes,
    integers: Codes,
    floats: Floats32,
) -> int:
    """In a straight stack, find the codes of a run's voxels. Returns how many were put aside as cells."""
    wide_vectors()
    gaps = places[0]
    tiles = places[1]
    pixels = places[2]
    inside = shares[3]
    across = -(-width // STEP)
    for i in range(count):
        tiles[i], pixels[i] = _tile_and_pixel(places[2, i], places[1, i], across)
    mixed = np.uint64(0)
    for i in range(count):
        below = addresses[gaps[i]]
        above = addresses[np.uint64(gaps[i]) + np.uint64(1)]
        entry_below = _entry(below, tiles[i])
        entry_above = _entry(above, tiles[i])
        codes[i] = ~entry_below
        if entry_below < 0 and entry_below == entry_above:
            continue
        pairs = _pairs(below, entry_below, pixels[i], word) + _pairs(above, entry_above, pixels[i], word)
        mixed += _note(pairs, word, i, mixed, codes, integers)
    for i in range(count):
        codes[i] = codes[i] if inside[i] else 0
    for cell in range(np.int64(mixed)):
        voxel = integers[_VOXEL + cell]
        _weigh(floats, cell, shares[0, voxel], shares[1, voxel], shares[2, voxel], inside[voxel])
    return int(np.int64(mixed))


@kernel(nogil=True)
def _columns(matrix: SliceTable, slices: SliceTable, length: int, width: int) -> tuple[Int64s, Floats32]:
    """Where each column of an aligned grid lies in planes of a `length`.

    Returns:
        (3, width): its tile, or -1 outside; its pixel in that; and the next column that is in another tile. And then
        the share of the next pixel.
    """
    columns = np.empty((3, width), np.int64)
    shares = np.empty(width, np.float32)
    for x in range(width - 1, -1, -1):
        left, shares[x], inside = volumes.tap(
            matrix[0, 0] * x + matrix[0, 3], slices[0, LEFT], slices[0, RIGHT], length
        )
        columns[0, x] = left // STEP if inside else -1
        columns[1, x] = left % STEP
        columns[2, x] = columns[2, x + 1] if x + 1 < width and columns[0, x + 1] == columns[0, x] else x + 1
    return columns, shares


@kernel(nogil=True, error_model="numpy", _nrt=False)
def _fetch_aligned(
    addresses: Int64s,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    matrix: SliceTable,
    columns: Int64s,
    across: Floats32,
    start: int,
    count: int,
    z: int,
    codes: Codes,
    integers: Codes,
    floats: Floats32,
) -> int:
    """As `_fetch`, for a grid along the stack's axes. The voxels of a row that lie in one tile go together."""
    width = len(across)
    depth = matrix[2, 2] * z + matrix[2, 3]
    guess = int(min(max(depth / slices[-1, DEPTH], 0), 1) * (len(slices) - 2))
    gap, t = volumes.find_gap(slices, depth, guess)
    deep = min(max(t, 0.0), 1.0)
    below = addresses[gap]
    above = addresses[gap + 1]
    mixed = np.uint64(0)
    for y in range(start // width, (start + count - 1) // width + 1):
        top, down, inside = volumes.tap(matrix[1, 1] * y + matrix[1, 3], slices[0, TOP], slices[0, BOTTOM], shape[0])
        first_tile, first_pixel = _tile_and_pixel(0, top, -(-shape[1] // STEP))
        first_cell = mixed
        offset = y * width - start  # from a column to its place in the run
        x = max(-offset, 0)
        while x < min(width, count - offset):
            end = min(columns[2, x], count - offset)
            entry_below = entry_above = _i(~0)
            if inside and abs(t - deep) <= REACH and columns[0, x] >= 0:
                entry_below = _entry(below, first_tile + columns[0, x])
                entry_above = _entry(above, first_tile + columns[0, x])
            if entry_below < 0 and entry_below == entry_above:
                for voxel in range(np.uint64(x + offset), np.uint64(end + offset)):
                    codes[voxel] = ~entry_below
            else:
                for column in range(np.uint64(x), np.uint64(end)):
                    pixel = first_pixel + columns[1, column]
                    pairs = _pairs(below, entry_below, pixel, word) + _pairs(above, entry_above, pixel, word)
                    mixed += _note(pairs, word, np.uint64(np.int64(column) + offset), mixed, codes, integers)
            x = end
        for cell in range(np.int64(first_cell), np.int64(mixed)):
            _weigh(floats, cell, across[integers[_VOXEL + cell] - offset], _f(down), _f(deep), _f(1))
    return int(np.int64(mixed))


@kernel(nogil=True, error_model="numpy")
def _fetch_anywhere(
    addresses: Int64s,
    word: np.integer,
    shape: Shape,
    slices: SliceTable,
    points: Floats32,
    count: int,
    codes: Codes,
    integers: Codes,
    floats: Floats32,
) -> int:
    """As `_fetch`, for points in the coordinates of a stack whose slices each have their own geometry."""
    tiles_across = -(-shape[1] // STEP)
    gap = 0
    for i in range(count):
        gap, a, b, share, in_depth = volumes.between_slices(slices, points[0, i], points[1, i], points[2, i], gap)
        integers[_VOXEL + i] = i
        for side in range(2):
            left, across, top, down, inside = volumes.within_slice(slices, gap + side, a, b, shape)
            tile, pixel = _tile_and_pixel(left, top, tiles_across)
            address = addresses[gap + side]
            upper, lower = _pairs(address, _entry(address, tile), pixel, word)
            integers[2 * side * RUN + i] = upper
            integers[(2 * side + 1) * RUN + i] = lower
            floats[side * _ABOVE + i] = across
            floats[side * _ABOVE + RUN + i] = down
            floats[side * _ABOVE + 2 * RUN + i] = (share if side else 1 - share) if inside and in_depth else 0
    return count


@njit(inline="always")
def _four_codes(integers: Codes, at: int, word: np.integer) -> tuple:
    upper = _u(integers[at])
    lower = _u(integers[at + RUN])
    most = _u(np.iinfo(word).max)
    bits = _u(np.iinfo(word).bits)
    return _i(upper & most), _i(upper >> bits), _i(lower & most), _i(lower >> bits)


@njit(inline="always")
def _four_weights(floats: Floats32, at: int) -> tuple:
    across = floats[at]
    lower = floats[at + RUN] * floats[at + 2 * RUN]
    upper = floats[at + 2 * RUN] - lower
    return upper - upper * across, upper * across, lower - lower * across, lower * across


@njit(inline="always")
def _steps_with(codes: tuple, weights: tuple, mask: int, value: int) -> np.int32:
    """The share of a cell whose codes, under a mask, have a value; in whole steps."""
    share = _f(0)
    for corner in range(8):
        share += weights[corner] if _i(codes[corner] & mask) == _i(value) else _f(0)
    return _i(share * _f(SHARE_STEPS) + _f(0.5))


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _decide(integers: Codes, floats: Floats32, count: int, word: np.integer, bits: int, codes: Codes) -> None:
    """Give the voxels of some cells their codes: so many bits, or with none, a label."""
    wide_vectors()
    padded = -(-count // LINE) * LINE  # whole vectors cost less than the last few cells one by one
    for bit in range(bits):
        for i in range(padded):
            corners = _four_codes(integers, i, word) + _four_codes(integers, 2 * RUN + i, word)
            weights = _four_weights(floats, i) + _four_weights(floats, _ABOVE + i)
            is_inside = _steps_with(corners, weights, 1 << bit, 1 << bit) >= SHARE_STEPS // 2
            earlier = integers[_DECIDED + i] if bit else _u(0)
            integers[_DECIDED + i] = earlier | _u(1 << bit) if is_inside else earlier
    for i in range(0 if bits else padded):
        corners = _four_codes(integers, i, word) + _four_codes(integers, 2 * RUN + i, word)
        weights = _four_weights(floats, i) + _four_weights(floats, _ABOVE + i)
        best = _i(0)  # a label's steps, and in the low half the label itself
        marked = _f(0)
        for corner in range(8):
            label = corners[corner]
            vote = _i(_i(_steps_with(corners, weights, -1, label) << 16) | label)
            best = max(best, vote if label else _i(0))
            marked += weights[corner] if label else _f(0)
        is_inside = _i(marked * _f(SHARE_STEPS) + _f(0.5)) >= SHARE_STEPS // 2
        integers[_DECIDED + i] = best & 0xFFFF if is_inside else 0
    for i in range(count):
        codes[integers[_VOXEL + i]] = integers[_DECIDED + i]
