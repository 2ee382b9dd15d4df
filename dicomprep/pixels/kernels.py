"""The fused loops from words to a plane. `plain.py` is their twin.

None of the arithmetic is reordered or contracted, so every machine gives the same bytes.
"""

import numpy as np
from numba import njit

from dicomprep.pixels.frame import Frame
from dicomprep.pixels.intrinsics import LINE, wide_vectors

_BAND = 4  # output rows that share one horizontal pass


def kernel_input(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned read-only words, and the mask, sign bit and padding range that go with them.

    The kernels work on `(word & mask) ^ sign`: the stored value less the lowest that the bits can hold.
    """
    words = np.require(frame.words, requirements=["C", "A"]).view(f"u{frame.words.itemsize}")
    words.flags.writeable = False  # so that one compiled version serves every decoder's output
    lowest = frame.stored_range[0]
    padding = [min(max(int(value) - lowest, -1), 65536) for value in frame.padding or ()] or [-1, -1]
    return words, np.array([(1 << frame.bits) - 1, -lowest, *padding], np.int32)


@njit(nogil=True, cache=True)
def extremes(words: np.ndarray, coding: np.ndarray) -> tuple[int, int]:
    """The lowest and highest value outside the padding; crossed if all is padding."""
    wide_vectors()
    mask, sign = np.uint16(coding[0]), np.uint16(coding[1])
    padded = coding[3] >= 0 and coding[2] <= 65535
    pad_low, pad_high = np.uint16(max(coding[2], 0)), np.uint16(min(coding[3], 65535))
    low, high = np.uint16(65535), np.uint16(0)
    flat = words.ravel()
    for i in range(flat.size):
        value = np.uint16((flat[i] & mask) ^ sign)
        hidden = padded & (value >= pad_low) & (value <= pad_high)
        low = min(low, np.uint16(65535) if hidden else value)
        high = max(high, np.uint16(0) if hidden else value)
    return int(low), int(high)


@njit(nogil=True, cache=True)
def tally(words: np.ndarray, coding: np.ndarray) -> np.ndarray:
    """How often each value occurs."""
    mask, sign = np.uint32(coding[0]), np.uint32(coding[1])
    counts = np.zeros(mask + 1, np.int64)
    for word in words.ravel():
        counts[np.uint32((word & mask) ^ sign)] += 1
    return counts


@njit(nogil=True, cache=True)
def aligned_rows(height: int, width: int) -> np.ndarray:
    """Zeros, with each row widened to begin on a cache line, so that no vector straddles two."""
    stride = -(-width // LINE) * LINE
    room = np.zeros(height * stride + LINE, np.float32)
    skip = -np.int64(room.ctypes.data // 4) % LINE
    return room[skip : skip + height * stride].reshape(height, stride)


@njit(nogil=True, cache=True)
def _tone_row(words: np.ndarray, coding: np.ndarray, curve: np.ndarray, line: np.ndarray) -> None:
    """`curve` is a table with an entry per value, or else a ramp's whole pivot, gain and offset."""
    wide_vectors()
    if isinstance(words[0], np.float32):
        for x in range(words.size):
            line[x] = words[x]
        return
    mask, sign, pad_low, pad_high = coding[0], coding[1], coding[2], coding[3]
    if curve.size != 3:
        for x in range(words.size):
            line[x] = curve[np.uint32((np.int32(words[x]) & mask) ^ sign)]
        return
    pivot, gain, offset = curve[0], curve[1], curve[2]
    for x in range(words.size):
        value = np.int32((np.int32(words[x]) & mask) ^ sign)
        y = min(max((np.float32(value) - pivot) * gain + offset, np.float32(0)), np.float32(1))
        line[x] = np.float32(0) if (value >= pad_low) & (value <= pad_high) else y


@njit(nogil=True, cache=True)
def _blend_rows(ring: np.ndarray, first: int, weights: np.ndarray, total: np.ndarray) -> None:
    wide_vectors()
    taps = weights.size
    total[:] = 0
    for k in range(0, taps - 3, 4):
        a, b = ring[(first + k) % taps], ring[(first + k + 1) % taps]
        c, d = ring[(first + k + 2) % taps], ring[(first + k + 3) % taps]
        wa, wb, wc, wd = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for x in range(total.size):
            total[x] += (a[x] * wa + b[x] * wb) + (c[x] * wc + d[x] * wd)
    for k in range(taps - taps % 4, taps):
        a, wa = ring[(first + k) % taps], weights[k]
        for x in range(total.size):
            total[x] += a[x] * wa


@njit(nogil=True, cache=True)
def blend_columns(band: np.ndarray, starts: np.ndarray, weights: np.ndarray, done: np.ndarray) -> None:
    """The horizontal pass over four rows at once, which keeps four sums in flight."""
    r0, r1, r2, r3 = band[0], band[1], band[2], band[3]
    for x in range(starts.size):
        s0 = s1 = s2 = s3 = np.float32(0)
        start = np.uint64(starts[x])
        for k in range(weights.shape[1]):
            at, weight = start + np.uint64(k), weights[x, k]
            s0 += r0[at] * weight
            s1 += r1[at] * weight
            s2 += r2[at] * weight
            s3 += r3[at] * weight
        done[0, x], done[1, x], done[2, x], done[3, x] = s0, s1, s2, s3


@njit(nogil=True, cache=True)
def tone_and_resize(
    words: np.ndarray,
    coding: np.ndarray,
    curve: np.ndarray,
    row_starts: np.ndarray,
    row_weights: np.ndarray,
    column_starts: np.ndarray,
    column_weights: np.ndarray,
    top: float,
) -> np.ndarray:
    """Integers from 0 to `top`. Each source row is toned once, into a ring as tall as the filter."""
    wide_vectors()
    height, taps = row_weights.shape
    out = np.empty((height, column_starts.size), np.uint16)
    ring, band = aligned_rows(taps, words.shape[1]), aligned_rows(_BAND, words.shape[1])
    done = np.empty((_BAND, column_starts.size), np.float32)
    scale, toned = np.float32(top), 0
    for y0 in range(0, height, _BAND):
        rows = min(_BAND, height - y0)
        for i in range(rows):
            first = row_starts[y0 + i]
            for source in range(max(toned, first), first + taps):
                _tone_row(words[source], coding, curve, ring[source % taps])
            toned = first + taps
            _blend_rows(ring, first, row_weights[y0 + i], band[i])
        blend_columns(band, column_starts, column_weights, done)
        for i in range(rows):
            line, target = done[i], out[y0 + i]
            for x in range(line.size):
                target[x] = np.int32(min(max(line[x] * scale, np.float32(0)), scale) + np.float32(0.5))
    return out


@njit(nogil=True, cache=True)
def describe(plane: np.ndarray, top: int) -> tuple[int, int, int]:
    """The sum, the sum of squares, and the number of pixels at 0 or `top`."""
    total = squares = clipped = 0
    for y in range(plane.shape[0]):
        line = plane[y]
        for x in range(line.size):
            value = int(line[x])
            total += value
            squares += value * value
            clipped += (value == 0) | (value == top)
    return total, squares, clipped
