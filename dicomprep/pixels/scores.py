"""The CPU kernel that brings a network's summed scores on to planes, by the rule of `ScorePlan` in `engine/plan.py`."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.arrays import Floats, Floats32
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import wide_vectors
from dicomprep.pixels.tiles import LAYER
from dicomprep.space.stack_geometry import REACH

#: What a pixel gets: its scores; the number of the highest; or a bit for each that is above a threshold.
SCORES, LABEL, BITS = range(3)

Columns = NDArray[np.uint32]

_ALIGNED = 1e-7  # voxels for each pixel
_FAST = {"nsz", "contract"}
_f: Any = np.float32  # in a kernel this is a cast, and what it gives is a number like any other


@njit(inline="always")
def _taps(position: float, length: int) -> tuple[int, int, np.float32, bool]:
    """The two voxels around a position, the second's share, and whether it is in the grid at all."""
    held = min(max(position, 0.0), length - 1.0)
    first = max(min(int(held), length - 2), 0)
    return first, min(first + 1, length - 1), _f(held - first), abs(position - held) <= REACH


@njit(inline="always")
def _with_bit(code: Any, kind: int, is_set: bool) -> np.uint8:
    """A code with the bits of the classes before one, and then with that one's."""
    bit = np.uint8(1 << kind % LAYER)
    return np.uint8(np.uint8(code) & np.uint8(bit - 1) | (bit if is_set else np.uint8(0)))


@kernel(nogil=True, _nrt=False)
def _write(scores: Floats32, kind: int, decision: int, threshold: float, out: NDArray) -> None:
    """Write a class's scores for some pixels, or its bit."""
    wide_vectors()
    for x in range(len(out)):
        if decision == SCORES:
            out[x] = scores[x]
        else:
            out[x] = _with_bit(out[x], kind, scores[x] > _f(threshold))


@kernel(nogil=True)
def to_planes(
    sums: Floats32,
    matrices: Floats,
    depth: int,
    slab: tuple[int, int],
    decision: int,
    threshold: float,
    out: NDArray,
    start: int,
    stop: int,
) -> None:
    """Write the pixels that lie in a slab, on the planes from `start` to `stop`."""
    for plane in range(start, stop):
        matrix = matrices[plane]
        if max(abs(matrix[1, 0]), abs(matrix[2, 0])) < _ALIGNED and abs(matrix[0, 1]) < _ALIGNED:
            _along_rows(sums, matrix, depth, slab, decision, threshold, out[plane])
        else:
            _anywhere(sums, matrix, depth, slab, decision, threshold, out[plane])


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _anywhere(
    sums: Floats32, matrix: Floats, depth: int, slab: tuple[int, int], decision: int, threshold: float, out: NDArray
) -> None:
    classes = len(sums) - 1
    _, ring, height, width = sums.shape
    flat = sums.reshape(len(sums), -1)
    voxels = np.empty(8, np.uint64)
    weights = np.empty(8, np.float32)
    for y, x in np.ndindex(out.shape[1:]):
        below, above, deep, in_depth = _taps(matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 3], depth)
        if not in_depth or not slab[0] <= below < slab[1]:
            continue
        left, right, across, in_width = _taps(matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 3], width)
        top, bottom, down, in_height = _taps(matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 3], height)
        if not in_width or not in_height:
            continue
        corner = 0
        for z, of_slice in ((below % ring, _f(1) - deep), (above % ring, deep)):
            for row, of_row in ((top, _f(1) - down), (bottom, down)):
                for column, of_column in ((left, _f(1) - across), (right, across)):
                    voxels[corner] = (z * height + row) * width + column
                    weights[corner] = of_slice * of_row * of_column / flat[classes, voxels[corner]]
                    corner += 1
        highest = _f(-np.inf)
        for kind in range(classes):
            score = _f(0)
            for corner in range(8):
                score += weights[corner] * flat[kind, voxels[corner]]
            if decision == SCORES:
                out[kind, y, x] = score
            elif decision == BITS:
                out[kind // LAYER, y, x] = _with_bit(out[kind // LAYER, y, x], kind, score > _f(threshold))
            elif score > highest:
                out[0, y, x] = kind
                highest = score


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _along_rows(
    sums: Floats32, matrix: Floats, depth: int, slab: tuple[int, int], decision: int, threshold: float, out: NDArray
) -> None:
    """For a plane whose rows run along the grid's: blend four rows of voxels in vectors, and pick along that line."""
    classes = len(sums) - 1
    _, ring, height, width = sums.shape
    lefts, rights = np.empty((2, out.shape[2]), np.uint32)
    shares = np.empty(out.shape[2], np.float32)
    first = end = 0  # of the pixels that are in the grid
    for x in range(out.shape[2]):
        lefts[x], rights[x], shares[x], in_width = _taps(matrix[0, 0] * x + matrix[0, 3], width)
        if in_width:
            first = first if end else x
            end = x + 1
    line = np.empty((classes, width), np.float32)
    weights = np.empty((4, width), np.float32)
    highest = np.empty(width, np.float32)
    labels = np.empty(width, np.int32)
    scores = np.empty(out.shape[2], np.float32)
    for y in range(out.shape[1]):
        below, above, deep, in_depth = _taps(matrix[2, 1] * y + matrix[2, 3], depth)
        top, bottom, down, in_height = _taps(matrix[1, 1] * y + matrix[1, 3], height)
        if not in_depth or not in_height or not slab[0] <= below < slab[1]:
            continue
        _blend(sums, below % ring, above % ring, deep, top, bottom, down, weights, line)
        if decision == LABEL:
            _find_highest(line, highest, labels)
            _pick_labels(line, labels, lefts[first:end], rights[first:end], shares[first:end], out[0, y, first:end])
            continue
        for kind in range(classes):
            _pick(line[kind], lefts, rights, shares, scores)
            channel = kind if decision == SCORES else kind // LAYER
            _write(scores[first:end], kind, decision, threshold, out[channel, y, first:end])


@kernel(nogil=True, fastmath=_FAST, _nrt=False)
def _pick(line: Floats32, lefts: Columns, rights: Columns, shares: Floats32, scores: Floats32) -> None:
    for x in range(len(scores)):
        scores[x] = line[lefts[x]] + (line[rights[x]] - line[lefts[x]]) * shares[x]


@kernel(nogil=True, fastmath=_FAST, _nrt=False)
def _pick_labels(
    line: Floats32, labels: NDArray[np.int32], lefts: Columns, rights: Columns, shares: Floats32, out: NDArray
) -> None:
    """A label that is the highest in two neighbouring voxels is so between them too. So few pixels try all classes."""
    for x in range(len(out)):
        left = lefts[x]
        right = rights[x]
        best = labels[left]
        if best != labels[right]:
            highest = _f(-np.inf)
            for kind in range(len(line)):
                score = line[kind, left] + (line[kind, right] - line[kind, left]) * shares[x]
                best = kind if score > highest else best
                highest = max(highest, score)
        out[x] = best


@kernel(nogil=True, fastmath=_FAST, error_model="numpy", _nrt=False)
def _blend(
    sums: Floats32,
    below: int,
    above: int,
    deep: np.float32,
    top: int,
    bottom: int,
    down: np.float32,
    weights: Floats32,
    line: Floats32,
) -> None:
    """Fill (K, W) `line` with the mean scores between two rows of two slices."""
    wide_vectors()
    classes, width = line.shape
    corner = 0
    for z, of_slice in ((below, _f(1) - deep), (above, deep)):
        for row, of_row in ((top, _f(1) - down), (bottom, down)):
            for x in range(width):
                weights[corner, x] = of_slice * of_row / sums[classes, z, row, x]
            corner += 1
    for kind in range(classes):
        for x in range(width):
            near = sums[kind, below, top, x] * weights[0, x] + sums[kind, below, bottom, x] * weights[1, x]
            line[kind, x] = (
                near + sums[kind, above, top, x] * weights[2, x] + sums[kind, above, bottom, x] * weights[3, x]
            )


@kernel(nogil=True, _nrt=False)
def _find_highest(line: Floats32, highest: Floats32, labels: NDArray[np.int32]) -> None:
    wide_vectors()
    for x in range(line.shape[1]):
        highest[x] = line[0, x]
        labels[x] = 0
    for kind in range(1, len(line)):
        for x in range(line.shape[1]):
            is_higher = line[kind, x] > highest[x]
            labels[x] = np.int32(kind) if is_higher else labels[x]
            highest[x] = line[kind, x] if is_higher else highest[x]
