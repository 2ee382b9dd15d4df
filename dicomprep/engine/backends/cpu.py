"""The fused CPU back end: from planes wherever they lie to the finished batch, in one pass."""

from functools import partial
from typing import Any

import numpy as np
from numba import carray, njit

from dicomprep.engine.plan import Plan
from dicomprep.engine.threads import in_parallel
from dicomprep.pixels.intrinsics import fence, pointer, wide_vectors
from dicomprep.pixels.kernels import band_and_room, blend_columns
from dicomprep.pixels.lines import LINE, clip, load, multiply_add, repeat, stream

_FAST = {"nnan", "nsz", "contract"}
_PAST_THE_CACHE = 16 << 20  # bytes of output from which the CPU's cache is only in the way
_STRETCH = 2048  # pixels that are streamed to one channel before the next has its turn
_PLANAR, _STREAMED, _LAST = range(3)


def run(addresses: np.ndarray, shape: tuple[int, ...], itemsize: int, plan: Plan, out: np.ndarray, last: bool) -> None:
    """Fill `out`: contiguous float32 (B, C, H, W), or (B, H, W, C) if the channels come `last`."""
    word = np.uint8(0) if itemsize == 1 else np.uint16(0)
    height, width = shape
    aligned = plan.size[0] * plan.size[1] % LINE == 0 and out.ctypes.data % (4 * LINE) == 0
    layout = _LAST if last else _STREAMED if aligned and out.nbytes >= _PAST_THE_CACHE else _PLANAR
    if plan.place is None:  # a kernel of its own, which compiles in a fraction of the time
        loop = partial(_shade_planes, addresses.ravel(), word, height * width, plan.tone, out, layout)
    else:
        loop = partial(_warp_planes, addresses.ravel(), word, (height, width), plan.tone, plan.place, out, layout)
    in_parallel(loop, addresses.size, out.size + addresses.size * height * width)


def copy_planes(addresses: np.ndarray, out: np.ndarray) -> None:
    """Copy the planes at `addresses` into the contiguous array `out`."""
    in_parallel(partial(_copy, addresses, out), addresses.size, out.nbytes // 4)


@njit(nogil=True, cache=True)
def _copy(addresses: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    flat = addresses.ravel()
    target = out.ravel()
    size = out.shape[-2] * out.shape[-1]
    for i in range(start, stop):
        source = carray(pointer(flat[i], out.dtype.type(0)), size)
        row = target[i * size :]
        for x in range(size):
            row[x] = source[x]


@njit(nogil=True, cache=True)
def _shade_planes(
    addresses: np.ndarray, word: Any, pixels: int, tone: np.ndarray, out: np.ndarray, layout: int, start: int, stop: int
) -> None:
    for i in range(start, stop):
        _emit(carray(pointer(addresses[i], word), pixels), tone[i % len(tone)], out, i, layout)


@njit(nogil=True, cache=True)
def _warp_planes(
    addresses: np.ndarray,
    word: Any,
    shape: tuple[int, int],
    tone: np.ndarray,
    place: np.ndarray,
    out: np.ndarray,
    layout: int,
    start: int,
    stop: int,
) -> None:
    warped = np.empty((out.shape[1], out.shape[2]) if layout == _LAST else (out.shape[2], out.shape[3]), np.float32)
    for i in range(start, stop):
        _resample(carray(pointer(addresses[i], word), shape), place[i], warped)
        turned = warped if place[i, 6] == 1 and place[i, 7] == 0 else _rotate(warped, place[i, 6], place[i, 7])
        _emit(turned.ravel(), tone[i % len(tone)], out, i, layout)


@njit(inline="always")
def _shade(value: Any, gain: Any, offset: Any, scale: Any, shift: Any) -> Any:
    return min(max(np.float32(value) * gain + offset, np.float32(0)), np.float32(1)) * scale + shift


@njit(nogil=True, cache=True, fastmath=_FAST)
def _emit(values: np.ndarray, tone: np.ndarray, out: np.ndarray, number: int, layout: int) -> None:
    """Write the channels that plane `number` gives."""
    wide_vectors()
    if layout == _STREAMED:
        _stream(values, tone, out, number * len(tone) * values.size)
        return
    last = layout == _LAST
    channels = out.shape[3 if last else 1]
    sample = out[number * len(tone) // channels]
    channel = number * len(tone) % channels
    if last and channels == 3 and len(tone) == 3:  # a known stride lets the compiler vectorise
        flat = sample.ravel()
        g0, o0, s0, t0 = tone[0]
        g1, o1, s1, t1 = tone[1]
        g2, o2, s2, t2 = tone[2]
        for x in range(values.size):
            value = values[x]
            flat[3 * x] = _shade(value, g0, o0, s0, t0)
            flat[3 * x + 1] = _shade(value, g1, o1, s1, t1)
            flat[3 * x + 2] = _shade(value, g2, o2, s2, t2)
        return
    for f in range(len(tone)):
        gain, offset, scale, shift = tone[f]
        if last:
            pixels = sample.reshape(values.size, channels)
            for x in range(values.size):
                pixels[x, channel + f] = _shade(values[x], gain, offset, scale, shift)
        else:
            target = sample[channel + f].ravel()
            for x in range(values.size):
                target[x] = _shade(values[x], gain, offset, scale, shift)


@njit(nogil=True, cache=True)
def _stream(values: np.ndarray, tone: np.ndarray, out: np.ndarray, place: int) -> None:
    """`_shade` for large outputs. Ordinary stores would read each line before they overwrite it."""
    for first in range(0, values.size, _STRETCH):
        for f in range(len(tone)):
            # No views: counting their references is a locked instruction, which stalls streaming.
            gain = repeat(tone[f, 0])
            offset = repeat(tone[f, 1])
            scale = repeat(tone[f, 2])
            shift = repeat(tone[f, 3])
            for x in range(first, min(first + _STRETCH, values.size), LINE):
                unit = clip(multiply_add(load(values, x), gain, offset))
                stream(out, place + f * values.size + x, multiply_add(unit, scale, shift))
    fence()


@njit(nogil=True, cache=True)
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


@njit(nogil=True, cache=True, fastmath={"contract"})
def _resample(plane: np.ndarray, place: np.ndarray, out: np.ndarray) -> None:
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


@njit(nogil=True, cache=True)
def _rotate(image: np.ndarray, cos: float, sin: float) -> np.ndarray:
    height, width = image.shape
    framed = np.zeros((height + 3, width + 3), np.float32)  # so that the loop needs no test for the edge
    for y in range(height):
        for x in range(width):
            framed[y + 1, x + 1] = image[y, x]
    out = np.empty_like(image)
    for y in range(height):
        dy = y + 0.5 - height / 2
        for x in range(width):
            dx = x + 0.5 - width / 2
            u = min(max(cos * dx - sin * dy + width / 2 + 0.5, 0.0), width + 1.0)
            v = min(max(sin * dx + cos * dy + height / 2 + 0.5, 0.0), height + 1.0)
            left = np.uint32(u)
            top = np.uint32(v)
            across = np.float32(u - left)
            down = np.float32(v - top)
            right = np.uint32(left + 1)
            bottom = np.uint32(top + 1)
            upper = framed[top, left] + across * (framed[top, right] - framed[top, left])
            lower = framed[bottom, left] + across * (framed[bottom, right] - framed[bottom, left])
            out[y, x] = upper + down * (lower - upper)
    return out
