"""Lossless packing of planes: differences down and across, the sign in the lowest bit, bytes apart, and zstd."""

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel


def pack(planes: NDArray[np.unsignedinteger]) -> bytes:
    """The bytes of (N, H, W) planes. All arithmetic wraps round, so nothing is lost."""
    zero = planes.dtype.type(0)
    steps = np.diff(np.diff(planes, axis=1, prepend=zero), axis=2, prepend=zero).view(f"i{planes.itemsize}")
    folded = (steps << 1) ^ (steps >> (8 * planes.itemsize - 1))
    apart = folded.view(np.uint8).reshape(-1, planes.itemsize).T
    return bytes(imagecodecs.zstd_encode(apart.tobytes(), level=1))


def unpack(data: bytes, shape: tuple[int, ...], dtype: str) -> NDArray[np.unsignedinteger]:
    """The planes that `pack` was given. Raises a ValueError if the bytes can't be those."""
    planes = np.empty(shape, dtype)
    apart = np.empty((planes.itemsize, *shape), np.uint8)
    try:
        length = len(imagecodecs.zstd_decode(data, out=apart.reshape(-1).data))
    except imagecodecs.ZstdError:
        length = 0
    if length != planes.nbytes:
        raise ValueError("it is damaged or cut short")
    _add_up(apart[0], apart[-1], planes)
    return planes


@kernel(nogil=True)
def _add_up(low: NDArray, high: NDArray, planes: NDArray) -> None:
    count, height, width = planes.shape
    weight = 256 * (planes.itemsize - 1)
    for n in range(count):
        for y in range(height):
            total = np.int64(0)
            for x in range(width):
                folded = np.int64(low[n, y, x]) + weight * np.int64(high[n, y, x])
                total += (folded >> 1) ^ -(folded & 1)
                planes[n, y, x] = total
            if y:
                line, above = planes[n, y], planes[n, y - 1]
                for x in range(width):
                    line[x] += above[x]
