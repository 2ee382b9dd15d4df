"""Grey values from colour samples, and from the luma samples of a video."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.intrinsics import wide_vectors


def luma_frame(rgb: NDArray, bits: int) -> Frame:
    """A frame of the BT.601 luma of (H, W, 3) samples, over the full range of their depth."""
    weights = np.array([0.299, 0.587, 0.114], np.float32) / np.float32(2**bits - 1)
    if rgb.dtype in (np.uint8, np.uint16) and rgb.shape[2] >= 3:
        luma = np.empty(rgb.shape[:2], np.float32)
        _weigh(_read_only(rgb[..., :3]).ravel(), weights, luma.ravel())
    else:
        luma = rgb[..., 0] * weights[0] + rgb[..., 1] * weights[1] + rgb[..., 2] * weights[2]
    return Frame(luma, bits=8 * luma.itemsize, colour=True)


def to_full_range(lines: NDArray, width: int, black: int, white: int, bits: int) -> NDArray:
    """The first `width` samples of each line, scaled so that `black` is 0 and `white` the most that `bits` hold."""
    top = (1 << bits) - 1
    out = np.empty((len(lines), width), np.uint8 if bits <= 8 else np.uint16)
    _stretch(_read_only(lines), np.array([black, top / (white - black), top], np.float32), out)
    return out


def _read_only(samples: NDArray) -> NDArray:
    """The samples in one form, so that one compiled kernel serves every decoder."""
    samples = np.require(samples, requirements=["C", "A"]).view()
    samples.flags.writeable = False
    return samples


@kernel(nogil=True)
def _weigh(samples: NDArray, weights: NDArray, luma: NDArray) -> None:
    wide_vectors()
    red, green, blue = weights
    for i in range(luma.size):
        total = np.float32(samples[3 * i]) * red + np.float32(samples[3 * i + 1]) * green
        luma[i] = total + np.float32(samples[3 * i + 2]) * blue


@kernel(nogil=True)
def _stretch(lines: NDArray, ramp: NDArray, out: NDArray) -> None:
    wide_vectors()
    black, gain, top = ramp
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            value = min(max((np.float32(lines[y, x]) - black) * gain, np.float32(0)), top)
            out[y, x] = np.int32(value + np.float32(0.5))
