"""The four numbers that take a plane's values to each output channel."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dicomprep.batches.warp import Warp
from dicomprep.errors import SettingError
from dicomprep.pixels.curves import Ramp, window
from dicomprep.pixels.hounsfield import HU_LOW, STEPS_PER_HU
from dicomprep.recipe import CT_WINDOWS

Numbers = tuple[float, ...]
Windows = tuple[str | tuple[float, float], ...]


def channel_tones(mean: Numbers, std: Numbers, windows: Windows | None, itemsize: int) -> list[Numbers]:
    """Each channel's gain, offset, scale and shift."""
    ramps = [(1 / (256**itemsize - 1), 0.0)]
    if windows:
        if itemsize != 2:
            raise SettingError("windows need the uint16 planes of window='hu', not uint8.")
        ramps = [_hu_ramp(*(CT_WINDOWS[w] if isinstance(w, str) else w)) for w in windows]
    return [(*ramps[c % len(ramps)], 1 / std[c], -mean[c] / std[c]) for c in range(len(mean))]


@lru_cache(maxsize=64)
def tone_table(mean: Numbers, std: Numbers, windows: Windows | None, itemsize: int, fan: int) -> NDArray[np.float32]:
    """The same as a plan holds them, for images that fill `fan` channels. The array is shared: don't change it."""
    return np.array(channel_tones(mean, std, windows, itemsize), np.float32).reshape(-1, fan, 4)


def jitter(tones: list[Numbers], warp: Warp) -> NDArray[np.float64]:
    """The tones of each sample of a warp, as (B, channels, 4)."""
    table = np.tile(tones, (len(warp), 1, 1))
    gain = table[..., 0]
    offset = table[..., 1]
    if warp.windows is not None:
        width = 1 / (STEPS_PER_HU * gain)
        new_width = np.maximum(width + warp.windows[:, 1:], width / 4)
        offset[...] = ((offset - 0.5) * width - warp.windows[:, :1]) / new_width + 0.5
        gain *= width / new_width
    contrast = warp.contrast[:, None]
    gain *= contrast
    offset[...] = offset * contrast + (1 - contrast) / 2 + warp.brightness[:, None]
    return table


def _hu_ramp(centre: float, width: float) -> tuple[float, float]:
    """The gain and offset that take stored `hu` values through a LINEAR window."""
    ramp = window(centre, width)
    assert isinstance(ramp, Ramp)
    span = max(ramp.high - ramp.low, 1 / STEPS_PER_HU)
    return 1 / (STEPS_PER_HU * span), (HU_LOW - ramp.low) / span
