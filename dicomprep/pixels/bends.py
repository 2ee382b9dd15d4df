"""The CPU kernels that evaluate the bend of a grid, as `space/stack_geometry.py` defines it.

A bend's weights are (3, WAVES, WAVES, WAVES), for its steps along x, y and z.
"""

from typing import Any

import numpy as np
from numba import njit

from dicomprep.arrays import Floats32, Int64s, Integer
from dicomprep.jit import kernel
from dicomprep.space.stack_geometry import WAVES

#: What the kernels take for a grid that is not bent.
NO_BEND = np.empty((0, WAVES, WAVES, WAVES), np.float32)

_FAST = {"nnan", "nsz", "contract"}
_LATTICE = 24  # points along each axis among which the longest step is sought first
_f: Any = np.float32  # in a kernel this is a cast, and what it gives is a number like any other


@njit(inline="always")
def wave(mode: int, index: Integer, length: int) -> np.float32:
    """One wave of a bend at a voxel of an axis."""
    return _f(np.sin((mode + 1) * np.pi * (index + 0.5) / length))


@kernel(nogil=True)
def waves(indices: Int64s, length: int) -> Floats32:
    """The (WAVES, N) waves of a bend at some voxels of an axis."""
    found = np.empty((WAVES, len(indices)), np.float32)
    for mode in range(WAVES):
        for i, index in enumerate(indices):
            found[mode, i] = wave(mode, index, length)
    return found


@kernel(nogil=True, fastmath=_FAST)
def sum_waves(weights: Floats32, down: Floats32, across: Floats32, out: Floats32) -> None:
    """Fill flat `out` with the sum of `weights[j, k] * down[j, y] * across[k, x]`."""
    width = across.shape[1]
    for y in range(down.shape[1]):
        line = out[y * width : (y + 1) * width]
        line[:] = 0
        for k in range(WAVES):
            weight = _f(0)
            for j in range(WAVES):
                weight += weights[j, k] * down[j, y]
            for x in range(width):
                line[x] += weight * across[k, x]


@kernel(nogil=True, fastmath=_FAST)
def _squared_steps(bend: Floats32, size: tuple[int, ...], low: Int64s, high: Int64s, stride: Int64s) -> Floats32:
    """The squares of a bend's steps on a lattice of voxels, which is given along z, y and x."""
    deep = waves(np.arange(low[0], high[0], stride[0]), size[0])
    down = waves(np.arange(low[1], high[1], stride[1]), size[1])
    across = waves(np.arange(low[2], high[2], stride[2]), size[2])
    squares = np.zeros((deep.shape[1], down.shape[1] * across.shape[1]), np.float32)
    terms = np.empty((WAVES, squares.shape[1]), np.float32)
    for axis in range(3):
        for mode in range(WAVES):
            sum_waves(bend[axis, mode], down, across, terms[mode])
        for z in range(len(squares)):
            for i in range(squares.shape[1]):
                step = _f(0)
                for mode in range(WAVES):
                    step += deep[mode, z] * terms[mode, i]
                squares[z, i] += step * step
    return squares.reshape(deep.shape[1], down.shape[1], across.shape[1])


@kernel(nogil=True)
def longest_steps(bends: Floats32, size: tuple[int, ...]) -> Floats32:
    """How far each of some bends moves a voxel of a (D, H, W) grid at most.

    A bend is smooth, so a coarse lattice shows where that can be, and only there are all voxels tried.
    """
    end = np.array(size)
    stride = -(-end // _LATTICE)
    longest = np.empty(len(bends), np.float32)
    for number, bend in enumerate(bends):
        coarse = _squared_steps(bend, size, np.zeros_like(end), end, stride)
        near = np.argwhere(coarse >= 0.95 * coarse.max()).T
        low = np.array([max((near[axis].min() - 1) * stride[axis], 0) for axis in range(3)])
        high = np.array([min((near[axis].max() + 1) * stride[axis] + 1, end[axis]) for axis in range(3)])
        longest[number] = np.sqrt(_squared_steps(bend, size, low, high, np.ones_like(end)).max())
    return longest
