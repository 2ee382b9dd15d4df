"""Masks in the form that the engine samples: planes of codes, cut into tiles.

A pixel's *code* is its class in a label map, or else a bit for each of eight classes. Masks are mostly flat, so a tile
in which all pixels have one code takes no room. Each tile repeats the first row and column of the next ones, so that
any four neighbouring pixels lie in one tile.

A tiled plane is a run of int32. It begins with an *entry* for each tile, row by row: `~code` for a flat tile, and for
another the offset from the plane's start to its TILE x TILE codes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomprep.arrays import Int64s, Pixels
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import wide_vectors

TILE = 16  #: a tile's side
STEP = TILE - 1  #: from one tile's first pixel to the next one's
LAYER = 8  #: the classes whose bits share a plane

Words = NDArray[np.int32]
#: For each byte, its bits from the highest on, as the eight bytes of one number.
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8)).view(np.uint64)


class TiledPlanes(NamedTuple):
    """Some tiled planes of one shape, which is what masks have in place of `Planes`."""

    data: Any  #: the int32 that they lie in: an array, or on a device a tensor
    starts: Int64s  #: of each plane in `data`
    lengths: Int64s
    shape: tuple[int, int]  #: the height and width of a plane
    itemsize: int  #: bytes in a code: 1 or 2

    @property
    def tiles(self) -> tuple[int, int]:
        """How many tiles a plane has, down and across."""
        return tile_count(self.shape[0]), tile_count(self.shape[1])

    def locate(self, numbers: Int64s) -> "TiledPlanes":
        """Some of the planes, by their numbers along the first axis."""
        return self._replace(starts=self.starts[numbers], lengths=self.lengths[numbers])

    def compacted(self, multiple: int = 1) -> "TiledPlanes":
        """The same planes in an array that holds only them. Its length is rounded up to a `multiple`."""
        distinct, firsts, numbers = np.unique(self.starts, return_index=True, return_inverse=True)
        lengths = self.lengths.ravel()[firsts]
        starts = np.cumsum(lengths) - lengths
        data = np.empty(-(-lengths.sum() // multiple) * multiple, np.int32)
        _copy(self.data, distinct, lengths, data, starts)
        return self._replace(data=data, starts=starts[numbers].reshape(self.starts.shape))


def tile_count(length: int) -> int:
    """How many tiles cover so many pixels."""
    return -(-length // STEP)


def canvas(layers: int, shape: tuple[int, int], itemsize: int) -> Pixels:
    """Empty planes to paint on, with the margin that `pack` needs for their last tiles."""
    height, width = (tile_count(length) * STEP + 1 for length in shape)
    return np.zeros((layers, height, width), f"u{itemsize}")


@kernel(nogil=True)
def _copy(source: Words, source_starts: Int64s, lengths: Int64s, target: Words, target_starts: Int64s) -> None:
    for number, length in enumerate(lengths):
        old = source[source_starts[number] :]
        new = target[target_starts[number] :]
        for i in range(length):
            new[i] = old[i]


@njit(inline="always")
def _unpacked(bits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    spread = np.empty(len(bits), np.uint64)
    for i in range(len(bits)):
        spread[i] = _SPREAD[bits[i]]
    return spread.view(np.uint8)


@kernel(nogil=True)
def paint_bits(layers: Pixels, classes: Int64s, boxes: Int64s, offsets: Int64s, bits: NDArray[np.uint8]) -> None:
    """Set the bit of each of some masks' classes. Mask `i` has the packed `bits` of its box from `offsets[i]` on."""
    wide_vectors()
    for i, kind in enumerate(classes):
        x0, y0, x1, y1 = boxes[i]
        is_set = _unpacked(bits[offsets[i] : offsets[i + 1]])
        bit = np.uint8(1 << kind % LAYER)
        for y in range(y0, y1):
            line = layers[kind // LAYER, y, x0:x1]
            flags = is_set[(y - y0) * (x1 - x0) :]
            for x in range(x1 - x0):
                line[x] |= bit * flags[x]


@kernel(nogil=True)
def paint_codes(plane: Pixels, codes: Pixels, boxes: Int64s, offsets: Int64s, bits: NDArray[np.uint8]) -> None:
    """Give each pixel the highest code among its masks, which are given as for `paint_bits`."""
    wide_vectors()
    word = plane.dtype.type
    for i in range(len(codes)):
        x0, y0, x1, y1 = boxes[i]
        is_set = _unpacked(bits[offsets[i] : offsets[i + 1]])
        code = word(codes[i])
        for y in range(y0, y1):
            line = plane[y, x0:x1]
            flags = is_set[(y - y0) * (x1 - x0) :]
            for x in range(x1 - x0):
                line[x] = max(line[x], code if flags[x] else word(0))


@kernel(nogil=True)
def pack(plane: Pixels) -> Words:
    """A plane of a `canvas` as a tiled plane."""
    wide_vectors()
    down = plane.shape[0] // STEP
    across = plane.shape[1] // STEP
    words_each = TILE * TILE * plane.itemsize // 4
    packed = np.empty(down * across * (1 + words_each), np.int32)
    codes = packed.view(plane.dtype)
    varies = np.empty(plane.shape[1], plane.dtype)  # for each column of a row of tiles
    length = down * across
    for row in range(down):
        first_line = plane[row * STEP]
        varies[:] = 0
        for y in range(1, TILE):
            line = plane[row * STEP + y]
            for x in range(len(line)):
                varies[x] |= line[x] ^ first_line[x]
        for column in range(across):
            left = column * STEP
            code = first_line[left]
            differences = 0
            for x in range(left, left + TILE):
                differences |= varies[x] | first_line[x] ^ code
            packed[row * across + column] = length if differences else ~np.int32(code)
            if differences:
                tile = codes[length * 4 // plane.itemsize :]
                for y in range(TILE):
                    line = plane[row * STEP + y, left:]
                    for x in range(TILE):
                        tile[y * TILE + x] = line[x]
                length += words_each
    return packed[:length]


@kernel(nogil=True)
def unpack(tiled: Words, plane: Pixels, as_bits: bool) -> None:
    """Lay a tiled plane over the codes that a plane has: their bits unite, or else the higher code stays."""
    wide_vectors()
    height, width = plane.shape
    across = -(-width // STEP)
    codes = tiled.view(plane.dtype)
    for top in range(0, height, STEP):
        for column in range(across):
            entry = tiled[top // STEP * across + column]
            if entry == ~0:
                continue
            left = column * STEP
            tile = codes[max(entry, 0) * 4 // plane.itemsize :]
            for y in range(min(STEP, height - top)):
                line = plane[top + y, left:]
                for x in range(min(STEP, width - left)):
                    code = tile[y * TILE + x] if entry >= 0 else plane.dtype.type(~entry)
                    line[x] = line[x] | code if as_bits else max(line[x], code)
