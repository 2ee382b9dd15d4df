"""Where a pixel or a voxel of the output comes from. The kernels for images and for masks share these functions.

In a table, a *place* is followed by its bend, and so is a grid. A slice's numbers are followed by where its planes lie.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from dicomprep.engine.plan import Grids
from dicomprep.space import stack_geometry, warps

_PLACE = tl.constexpr(warps.PLACE)
_MODES = tl.constexpr(warps.MODES)
_GRID = tl.constexpr(stack_geometry.GRID)
_WAVES = tl.constexpr(stack_geometry.WAVES)
_EVEN = tl.constexpr(stack_geometry.EVEN)
_REACH = tl.constexpr(stack_geometry.REACH)
_NUMBERS = tl.constexpr(stack_geometry.SLICE)


def grid_lines(geometry: Grids) -> NDArray[np.float64]:
    """Each grid with its bend, in an even number of columns."""
    grids = geometry.grids.reshape(-1, stack_geometry.GRID)
    if geometry.bends is None:
        return grids
    return np.concatenate([grids, geometry.bends.reshape(len(grids), -1), np.zeros((len(grids), 1))], axis=1)


def slice_lines(geometry: Grids, addresses: NDArray[np.int64]) -> NDArray[np.float32]:
    """The flat lines of all slices. Each has one address or more, which take two columns each."""
    halves = np.ascontiguousarray(addresses).reshape(len(geometry.slices), -1).view(np.float32)
    return np.concatenate([geometry.slices, halves], axis=1, dtype=np.float32).ravel()


@triton.jit
def address_in(line: tl.tensor, number: tl.tensor) -> tl.tensor:
    """One of the addresses of a slice's line."""
    return tl.load((line + _NUMBERS).to(tl.pointer_type(tl.int64)) + number)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.cast(a, tl.float32), tl.cast(b, tl.float32))


@triton.jit
def clip(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def turned(
    place: tl.tensor, y: tl.tensor, x: tl.tensor, out_height: tl.tensor, out_width: tl.tensor, BEND: tl.constexpr
) -> tuple:
    """Where output pixels lie before they are turned and bent, as x and y from the output's centre."""
    dx = x + 0.5 - out_width * 0.5
    dy = y + 0.5 - out_height * 0.5
    if BEND:
        for i in tl.static_range(_MODES):
            down = tl.sin((i + 1) * 3.14159265 * divide(y + 0.5, out_height))
            for j in tl.static_range(_MODES):
                wave = down * tl.sin((j + 1) * 3.14159265 * divide(x + 0.5, out_width))
                dx += tl.load(place + _PLACE + i * _MODES + j) * wave
                dy += tl.load(place + _PLACE + (_MODES + i) * _MODES + j) * wave
    return tl.load(place + 6) * dx + tl.load(place + 7) * dy, tl.load(place + 8) * dx + tl.load(place + 9) * dy


@triton.jit
def _waves(index: tl.tensor, length: tl.tensor) -> tuple:
    """The three waves of a grid's bend along one axis."""
    angle = (index + 0.5) * divide(3.14159265, length)
    first = tl.sin(angle)
    return first, 2 * first * tl.cos(angle), first * (3 - 4 * first * first)


@triton.jit
def _step(weights: tl.tensor, deep: tl.tuple, down: tl.tuple, across: tl.tuple) -> tl.tensor:
    """What a bend adds to the voxels' indices along one axis."""
    step = tl.zeros_like(deep[0])
    for i in tl.static_range(_WAVES):
        for j in tl.static_range(_WAVES):
            line = weights + (i * _WAVES + j) * _WAVES
            along = tl.load(line) * across[0] + tl.load(line + 1) * across[1] + tl.load(line + 2) * across[2]
            step += deep[i] * down[j] * along
    return step


@triton.jit
def along(row: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """One row of a 3 x 4 matrix, applied to some points."""
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2) * z + tl.load(row + 3)


@triton.jit
def tap(position: tl.tensor, first: tl.tensor, last: tl.tensor, length: tl.tensor) -> tuple:
    """The first of the two pixels around a position, the second's share, and whether it is in the picture at all."""
    held = tl.minimum(tl.maximum(position, first), last)
    pixel = tl.maximum(tl.minimum(held.to(tl.int32), length - 2), 0)
    return pixel, held - pixel, tl.abs(position - held) <= _REACH


@triton.jit
def _within_slice(line: tl.tensor, a: tl.tensor, b: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple:
    """For offsets from the origin of slices: the first pixel's column and row, the next ones' shares, and 1 inside."""
    column = a * tl.load(line + 3) + tl.load(line + 4)
    row = b * tl.load(line + 5) + tl.load(line + 6)
    left, across, in_width = tap(column, tl.load(line + 7), tl.load(line + 8), width)
    top, down, in_height = tap(row, tl.load(line + 9), tl.load(line + 10), height)
    return left, top, across, down, (in_width & in_height).to(tl.float32)


@triton.jit
def slices_around(
    grid: tl.tensor,
    all_slices: tl.tensor,
    voxel: tl.tensor,
    out_area: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SLICE: tl.constexpr,
    BEND: tl.constexpr,
) -> tuple:
    """The rule in `space/stack_geometry.py`, for some voxels of a grid. `SLICE` is the length of a slice's line.

    Returns:
        For the slice below and for that above: its line, the first pixel's column and row, the shares across and
        down, and the slice's own share. That is 0 outside.
    """
    x = (voxel % out_width).to(tl.float32)
    y = (voxel // out_width % out_height).to(tl.float32)
    z = (voxel // (out_width * out_height)).to(tl.float32)
    if BEND:
        deep = _waves(z, out_area // (out_width * out_height))
        down = _waves(y, out_height)
        across = _waves(x, out_width)
        x += _step(grid + _GRID, deep, down, across)
        y += _step(grid + _GRID + _WAVES * _WAVES * _WAVES, deep, down, across)
        z += _step(grid + _GRID + 2 * _WAVES * _WAVES * _WAVES, deep, down, across)
    a = along(grid, x, y, z)
    b = along(grid + 4, x, y, z)
    depth = along(grid + 8, x, y, z)
    slices = all_slices + tl.load(grid + 12).to(tl.int32) * SLICE
    gaps = tl.load(grid + 13).to(tl.int32) - 1
    if tl.load(grid + 14) == _EVEN:  # as most stacks are. Then no voxel has to look its slices' numbers up
        last = slices + gaps * SLICE
        position = depth * divide(gaps, tl.load(last + 2))
        gap = tl.minimum(tl.maximum(position, 0.0), gaps - 1).to(tl.int32)
        t = position - gap
        a -= position * divide(tl.load(last), gaps)
        b -= position * divide(tl.load(last + 1), gaps)
        left0, top0, across0, down0, inside0 = _within_slice(slices, a, b, height, width)
        left1, top1, across1, down1, inside1 = left0, top0, across0, down0, inside0
    else:
        gap = tl.zeros_like(voxel)
        step = gaps
        while step > 1:  # a binary search for the slice below
            step = (step + 1) // 2
            further = tl.minimum(gap + step, gaps - 1)
            gap = tl.where(tl.load(slices + further * SLICE + 2) <= depth, further, gap)
        lower = slices + gap * SLICE
        upper = lower + SLICE
        t = divide(depth - tl.load(lower + 2), tl.load(upper + 2) - tl.load(lower + 2))
        a -= tl.load(lower) * (1 - t) + tl.load(upper) * t
        b -= tl.load(lower + 1) * (1 - t) + tl.load(upper + 1) * t
        left0, top0, across0, down0, inside0 = _within_slice(lower, a, b, height, width)
        left1, top1, across1, down1, inside1 = _within_slice(upper, a, b, height, width)
    share = clip(t)
    inside = ((voxel < out_area) & (tl.abs(t - share) <= _REACH)).to(tl.float32)
    below = slices + gap * SLICE, left0, top0, across0, down0, (1 - share) * inside * inside0
    above = slices + (gap + 1) * SLICE, left1, top1, across1, down1, share * inside * inside1
    return below, above
