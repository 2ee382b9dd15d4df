"""The fused loops from words to a plane. tests/pixels/plain.py is their twin.

None of the arithmetic is reordered or contracted, so every machine gives the same bytes. `_nrt=False` keeps numba from
counting references to a function's arrays, which on a short row costs as much as the arithmetic.
"""

from functools import lru_cache

import numpy as np
from numba import njit

from dicomprep.jit import kernel
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.intrinsics import LINE, load, prefetch, repeat, store, transpose, wide_vectors

_LINE_BYTES = 4 * LINE


def kernel_input(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned read-only words, and the mask, sign bit and padding range that go with them.

    The kernels work on `(word & mask) ^ sign`: the stored value less the lowest that the bits can hold.
    """
    words = frame.words
    flags = words.flags
    if flags.writeable or not flags.c_contiguous or not flags.aligned or words.dtype.kind != "u":
        words = np.require(words, requirements=["C", "A"]).view(f"u{words.itemsize}")
        words.flags.writeable = False  # so that one compiled version serves every decoder's output
    return words, _coding(frame.bits, frame.stored_range[0], frame.padding)


@lru_cache(maxsize=8)
def _coding(bits: int, lowest: int, padding: tuple[float, float] | None) -> np.ndarray:
    ends = [min(max(int(value) - lowest, -1), 65536) for value in padding or ()] or [-1, -1]
    return np.array([(1 << bits) - 1, -lowest, *ends], np.int32)


@kernel(nogil=True)
def extremes(words: np.ndarray, coding: np.ndarray) -> tuple[int, int]:
    """The lowest and highest value outside the padding; crossed if all is padding."""
    wide_vectors()
    word = words.dtype.type
    top = np.iinfo(words.dtype).max  # all in the words' own width, so that more fit a vector
    mask = word(coding[0])
    sign = word(coding[1])
    low = word(top)
    high = word(0)
    flat = words.ravel()
    if coding[3] < 0 or coding[2] > top:  # no padding, which is the usual case and twice as fast
        for y in range(len(words)):
            for x in range(words.shape[1]):
                value = word((words[y, x] & mask) ^ sign)
                low = min(low, value)
                high = max(high, value)
            if low == 0 and high == mask:  # as 8-bit images mostly are
                break
        return int(low), int(high)
    pad_low = word(max(coding[2], 0))
    pad_high = word(min(coding[3], top))
    for i in range(flat.size):
        value = word((flat[i] & mask) ^ sign)
        hidden = (value >= pad_low) & (value <= pad_high)
        low = min(low, word(top) if hidden else value)
        high = max(high, word(0) if hidden else value)
    return int(low), int(high)


@kernel(nogil=True)
def tally(words: np.ndarray, coding: np.ndarray) -> np.ndarray:
    """How often each value occurs."""
    mask = np.uint32(coding[0])
    sign = np.uint32(coding[1])
    counts = np.zeros(mask + 1, np.int64)
    for word in words.ravel():
        counts[np.uint32((word & mask) ^ sign)] += 1
    return counts


@kernel(nogil=True)
def aligned_rows(height: int, width: int) -> np.ndarray:
    """Zeros, with each row widened to begin on a cache line, so that no vector straddles two."""
    stride = -(-width // LINE) * LINE
    room = np.zeros(height * stride + LINE, np.float32)
    skip = -np.int64(room.ctypes.data // 4) % LINE
    return room[skip : skip + height * stride].reshape(height, stride)


@kernel(nogil=True, _nrt=False)
def _tone_row(words: np.ndarray, y: int, coding: np.ndarray, curve: np.ndarray, ring: np.ndarray, slot: int) -> None:
    """`curve` is a table with an entry per value, or else a ramp's whole pivot, gain and offset."""
    wide_vectors()
    if isinstance(words[0, 0], np.float32):
        for x in range(words.shape[1]):
            ring[slot, x] = min(max(words[y, x], np.float32(0)), np.float32(1))
        return
    mask = coding[0]
    sign = coding[1]
    pad_low = coding[2]
    pad_high = coding[3]
    if curve.size != 3:
        for x in range(words.shape[1]):
            ring[slot, x] = curve[np.uint32((np.int32(words[y, x]) & mask) ^ sign)]
        return
    pivot = curve[0]
    gain = curve[1]
    offset = curve[2]
    for x in range(words.shape[1]):
        value = np.int32((np.int32(words[y, x]) & mask) ^ sign)
        ring[slot, x] = min(max((np.float32(value) - pivot) * gain + offset, np.float32(0)), np.float32(1))
    if pad_high >= 0:
        for x in range(words.shape[1]):
            value = np.int32((np.int32(words[y, x]) & mask) ^ sign)
            ring[slot, x] = np.float32(0) if (value >= pad_low) & (value <= pad_high) else ring[slot, x]


@njit(inline="always")
def _blend_rows(ring: np.ndarray, first: int, weights: np.ndarray, band: np.ndarray, row: int, ahead: int) -> None:
    """The vertical pass, from the source rows that begin at `first` into one row of the band.

    It needs only the CPU's caches, so meanwhile the memory from the address `ahead` on is fetched.
    """
    taps, width = ring.shape
    for k in range(0, taps - 3, 4):
        a = (first + k) % taps * width
        b = (first + k + 1) % taps * width
        c = (first + k + 2) % taps * width
        d = (first + k + 3) % taps * width
        wa = repeat(weights[k])
        wb = repeat(weights[k + 1])
        wc = repeat(weights[k + 2])
        wd = repeat(weights[k + 3])
        for x in range(0, width, LINE):
            prefetch(ahead)
            ahead += _LINE_BYTES
            upper = load(ring, a + x) * wa + load(ring, b + x) * wb
            lower = load(ring, c + x) * wc + load(ring, d + x) * wd
            store(band, row * width + x, load(band, row * width + x) + (upper + lower) if k else upper + lower)
    for k in range(taps - taps % 4, taps):
        if k and weights[k] == 0:
            continue
        a = (first + k) % taps * width
        wa = repeat(weights[k])
        for x in range(0, width, LINE):
            prefetch(ahead)
            ahead += _LINE_BYTES
            part = load(ring, a + x) * wa
            store(band, row * width + x, load(band, row * width + x) + part if k else part)


@kernel(nogil=True)
def band_and_room(source_width: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `band`, `room` and `done` of `blend_columns`."""
    band = aligned_rows(LINE, source_width)
    return band, aligned_rows(band.shape[1] + LINE, LINE), aligned_rows(LINE, width)


@kernel(nogil=True, _nrt=False, fastmath=False)  # or it would take on the flags of its first caller
def blend_columns(
    band: np.ndarray, starts: np.ndarray, weights: np.ndarray, room: np.ndarray, done: np.ndarray
) -> None:
    """The horizontal pass, from a band of LINE rows into those of `done`. `band_and_room` makes the three arrays.

    The band is turned on its side in `room`, so that each of its columns is one vector.
    """
    wide_vectors()
    width = band.shape[1]
    for x in range(0, width, LINE):
        transpose(band, x, width, room, x * LINE, LINE)
    for first in range(0, starts.size, LINE):
        for i in range(min(LINE, starts.size - first)):
            column = np.uint64(first + i)
            total = repeat(0)
            for k in range(weights.shape[1]):
                total = total + load(room, (starts[column] + k) * LINE) * repeat(weights[column, k])
            store(room, (width + i) * LINE, total)
        transpose(room, width * LINE, LINE, done, first, done.shape[1])


@kernel(nogil=True)
def tone_and_resize(
    words: np.ndarray,
    coding: np.ndarray,
    curve: np.ndarray,
    row_starts: np.ndarray,
    row_weights: np.ndarray,
    column_starts: np.ndarray,
    column_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with integers over the whole range of its type.

    Each source row is toned once, into a ring as tall as the filter.
    """
    wide_vectors()
    height, taps = row_weights.shape
    ring = aligned_rows(taps, words.shape[1])
    band, room, done = band_and_room(words.shape[1], out.shape[1])
    scale = np.float32(np.iinfo(out.dtype).max)
    toned = 0
    for y0 in range(0, height, LINE):
        rows = min(LINE, height - y0)
        for y in range(y0, y0 + rows):
            first = row_starts[y]
            for source in range(max(toned, first), first + taps):
                _tone_row(words, source, coding, curve, ring, source % taps)
            toned = first + taps
            ahead = np.int64(words.ctypes.data) + toned * words.strides[0]
            _blend_rows(ring, first, row_weights[y], band, y - y0, ahead)
        blend_columns(band, column_starts, column_weights, room, done)
        for i in range(rows):
            for x in range(out.shape[1]):
                out[y0 + i, x] = np.int32(min(max(done[i, x] * scale, np.float32(0)), scale) + np.float32(0.5))


@kernel(nogil=True, _nrt=False)
def describe(plane: np.ndarray, top: int) -> tuple[int, int, int]:
    """The sum, the sum of squares, and the number of pixels at 0 or `top`."""
    wide_vectors()
    total = squares = clipped = 0
    for y in range(plane.shape[0]):
        line = plane[y]
        # Narrow sums are faster, and a line can't overflow them.
        line_total = line_clipped = line_squares = np.uint32(0)
        for x in range(line.size):
            value = np.uint32(line[x])
            line_total = np.uint32(line_total + value)
            line_clipped = np.uint32(line_clipped + ((value == 0) | (value == np.uint32(top))))
            if plane.itemsize == 1:
                line_squares = np.uint32(line_squares + value * value)
            else:
                squares += int(line[x]) * int(line[x])
        total += int(line_total)
        squares += int(line_squares)
        clipped += int(line_clipped)
    return total, squares, clipped


@kernel(nogil=True)
def _outer_taps(starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(2, N): the first and the last source pixel that counts for each output pixel."""
    taps = np.empty((2, len(starts)), np.uint32)
    for i in range(len(starts)):
        first = 0
        last = weights.shape[1] - 1
        while first < last and weights[i, first] == 0:
            first += 1
        while last > first and weights[i, last] == 0:
            last -= 1
        taps[0, i] = starts[i] + first
        taps[1, i] = starts[i] + last
    return taps


@kernel(nogil=True)
def describe_unmarked(
    picture: np.ndarray,
    marked: np.ndarray,
    row_starts: np.ndarray,
    row_weights: np.ndarray,
    column_starts: np.ndarray,
    column_weights: np.ndarray,
) -> tuple[int, int, int]:
    """The number, sum and sum of squares of a picture's pixels whose filter has no marked source pixel at a corner."""
    wide_vectors()
    rows = _outer_taps(row_starts, row_weights)
    columns = _outer_taps(column_starts, column_weights)
    either = np.empty(marked.shape[1], np.bool_)
    count = total = squares = 0
    for y in range(picture.shape[0]):
        upper = marked[rows[0, y]]
        lower = marked[rows[1, y]]
        for x in range(len(either)):
            either[x] = upper[x] | lower[x]
        for x in range(picture.shape[1]):
            counts = 1 - (either[columns[0, x]] | either[columns[1, x]])
            value = counts * np.int64(picture[y, x])
            count += counts
            total += value
            squares += value * value
    return count, total, squares
