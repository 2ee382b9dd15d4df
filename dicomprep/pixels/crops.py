"""The CPU kernels that carry out a place and a bend, as `space/warps.py` defines them."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import LINE, wide_vectors
from dicomprep.pixels.kernels import band_and_room, blend_columns
from dicomprep.space.warps import MODES


@kernel(nogil=True)
def _weights(low: float, high: float, size: int, length: int, flip: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each output pixel's first source pixel and its weights, all within the plane."""
    step = (high - low) / size
    stretch = max(step, 1.0)
    first = int(np.floor(low))
    end = int(np.ceil(high))
    reach = int(np.ceil(2 * stretch))
    taps = min(reach, length)
    slope = 1 / stretch
    starts = np.empty(size, np.int64)
    weights = np.zeros((size, taps), np.float32)
    for i in range(size):
        centre = low + ((size - 1 - i if flip else i) + 0.5) * step
        begin = int(np.floor(centre - stretch + 0.5))
        starts[i] = start = min(max(begin, 0), length - taps)
        total = 0.0
        for j in range(max(begin, first), min(begin + reach, end)):
            weight = max(1 - abs(j + 0.5 - centre) * slope, 0.0)
            total += weight
            if 0 <= j < length:
                weights[i, j - start] = weight
        share = np.float32(1 / total)
        for k in range(taps):
            weights[i, k] *= share
    return starts, weights


@kernel(nogil=True, fastmath={"contract"})
def resample(plane: NDArray, place: NDArray[np.float64], out: NDArray[np.float32]) -> None:
    """Resize and flip a box of the plane into `out`."""
    wide_vectors()
    x0, y0, x1, y1 = place[:4]
    height, width = out.shape
    flip_x = place[4] != 0
    flip_y = place[5] != 0
    inside = x0 >= 0 and y0 >= 0 and x1 <= plane.shape[1] and y1 <= plane.shape[0]
    if inside and x0 == int(x0) and y0 == int(y0) and x1 - x0 == width and y1 - y0 == height:  # a plain crop
        for y in range(height):
            line = plane[int(y0) + (height - 1 - y if flip_y else y), int(x0) :]
            target = out[y]
            if flip_x:
                for x in range(width):
                    target[x] = line[np.uint64(width - 1 - x)]
            else:
                for x in range(width):
                    target[x] = line[x]
        return
    row_starts, row_weights = _weights(y0, y1, height, plane.shape[0], flip_y)
    column_starts, column_weights = _weights(x0, x1, width, plane.shape[1], flip_x)
    left = min(column_starts[0], column_starts[-1])
    right = max(column_starts[0], column_starts[-1]) + column_weights.shape[1]
    span = min(-(-(right - left) // LINE) * LINE, plane.shape[1])  # whole vectors, as far as the plane has them
    left = min(left, plane.shape[1] - span)
    for x in range(width):
        column_starts[x] -= left
    band, room, done = band_and_room(span, width)
    taps = row_weights.shape[1]
    for top in range(0, height, LINE):
        rows = min(LINE, height - top)
        for i in range(rows):
            y = top + i
            for k in range(0, taps, 2):
                pair = min(k + 1, taps - 1)
                a = plane[row_starts[y] + k, left:]
                b = plane[row_starts[y] + pair, left:]
                wa = row_weights[y, k]
                wb = row_weights[y, pair] if pair > k else np.float32(0)
                for x in range(span):
                    earlier = band[i, x] if k else np.float32(0)
                    band[i, x] = earlier + np.float32(a[x]) * wa + np.float32(b[x]) * wb
        blend_columns(band, column_starts, column_weights, room, done)
        for i in range(rows):
            for x in range(width):
                out[top + i, x] = done[i, x]


@kernel(nogil=True)
def _waves(length: int) -> NDArray[np.float32]:
    """Each mode of a bend, at the centres of `length` pixels."""
    waves = np.empty((MODES, length), np.float32)
    for mode in range(MODES):
        for i in range(length):
            waves[mode, i] = np.sin((mode + 1) * np.pi * (i + 0.5) / length)
    return waves


@kernel(nogil=True, fastmath={"contract"})
def _trace_row(
    y: int, place: NDArray[np.float64], bend: NDArray[np.float32], down: NDArray, across: NDArray, points: NDArray
) -> None:
    """Fill (2, width) `points` with where the pixels of output row `y` lie before they are turned and bent."""
    wide_vectors()
    height = down.shape[1]
    width = across.shape[1]
    dx = points[0]
    dy = points[1]
    for x in range(width):
        dx[x] = x + 0.5 - width / 2
        dy[x] = y + 0.5 - height / 2
    for axis in range(len(bend)):
        for j in range(MODES):
            weight = 0.0
            for i in range(MODES):
                weight += bend[axis, i, j] * down[i, y]
            for x in range(width):
                points[axis, x] += weight * across[j, x]
    xx, xy, yx, yy = place[6:]
    for x in range(width):
        turned = xx * dx[x] + xy * dy[x] + width / 2
        dy[x] = yx * dx[x] + yy * dy[x] + height / 2
        dx[x] = turned


@kernel(nogil=True)
def turn(image: NDArray[np.float32], place: NDArray[np.float64], bend: NDArray[np.float32]) -> None:
    """Rotate, shear and bend an image in place. `bend` is (2, MODES, MODES), or empty."""
    height, width = image.shape
    framed = np.zeros((height + 3, width + 3), np.float32)  # so that the loop needs no test for the edge
    for y in range(height):
        for x in range(width):
            framed[y + 1, x + 1] = image[y, x]
    down_waves = _waves(height)
    across_waves = _waves(width)
    points = np.empty((2, width))
    for y in range(height):
        _trace_row(y, place, bend, down_waves, across_waves, points)
        for x in range(width):
            u = min(max(points[0, x] + 0.5, 0.0), width + 1.0)
            v = min(max(points[1, x] + 0.5, 0.0), height + 1.0)
            left = np.uint32(u)
            top = np.uint32(v)
            right = np.uint32(left + 1)
            bottom = np.uint32(top + 1)
            across = np.float32(u - left)
            upper = framed[top, left] + across * (framed[top, right] - framed[top, left])
            lower = framed[bottom, left] + across * (framed[bottom, right] - framed[bottom, left])
            image[y, x] = upper + np.float32(v - top) * (lower - upper)


@kernel(nogil=True)
def pick_nearest(masks: NDArray, place: NDArray[np.float64], bend: NDArray[np.float32], out: NDArray) -> None:
    """Warp (K, H, W) masks into (K, h, w) by nearest neighbour, with 0 where the image shows nothing."""
    wide_vectors()
    count, height, width = out.shape
    x0, y0, x1, y1 = place[:4]
    step_x = (x1 - x0) / width * (-1 if place[4] else 1)
    step_y = (y1 - y0) / height * (-1 if place[5] else 1)
    start_x = (x1 if place[4] else x0) + 1e-9  # a centre on the edge between two pixels takes the second
    start_y = (y1 if place[5] else y0) + 1e-9
    left = max(x0, 0.0)
    top = max(y0, 0.0)
    right = min(x1, masks.shape[2])
    bottom = min(y1, masks.shape[1])
    down_waves = _waves(height)
    across_waves = _waves(width)
    points = np.empty((2, width))
    pixels = np.empty(width, np.int32)  # -1 where the image shows nothing
    flat = masks.reshape(count, -1)
    for y in range(height):
        _trace_row(y, place, bend, down_waves, across_waves, points)
        for x in range(width):
            u = start_x + points[0, x] * step_x
            v = start_y + points[1, x] * step_y
            inside = (u >= left) & (u < right) & (v >= top) & (v < bottom)
            pixels[x] = np.int32(v) * np.int32(masks.shape[2]) + np.int32(u) if inside else -1
        for k in range(count):
            for x in range(width):
                out[k, y, x] = flat[k, np.uint32(pixels[x])] if pixels[x] >= 0 else 0
