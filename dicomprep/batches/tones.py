"""The four numbers that take a plane's values to each output channel."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.batches.warp import Warp
from dicomprep.errors import SettingError
from dicomprep.pixels.curves import Ramp, window
from dicomprep.pixels.units import SCALES
from dicomprep.recipe import CT_WINDOWS

Numbers = tuple[float, ...]


class Windows(NamedTuple):
    """A name or a centre and width for each channel, in the units that the planes store."""

    each: tuple[str | tuple[float, float], ...]
    units: str = "hu"


def channel_tones(mean: Numbers, std: Numbers, windows: Windows | None, itemsize: int) -> list[Numbers]:
    """Each channel's gain, offset, scale and shift."""
    ramps = [(1 / (256**itemsize - 1), 0.0)]
    if windows:
        if itemsize != 2:
            raise SettingError(f"windows need the uint16 planes of window={windows.units!r}, not uint8.")
        ramps = [_ramp(*(CT_WINDOWS[w] if isinstance(w, str) else w), windows.units) for w in windows.each]
    return [(*ramps[c % len(ramps)], 1 / std[c], -mean[c] / std[c]) for c in range(len(mean))]


@lru_cache(maxsize=64)
def tone_table(mean: Numbers, std: Numbers, windows: Windows | None, itemsize: int, fan: int) -> NDArray[np.float32]:
    """The same as a plan holds them, for images that fill `fan` channels. The array is shared: don't change it."""
    return np.array(channel_tones(mean, std, windows, itemsize), np.float32).reshape(-1, fan, 4)


def jitter(tones: list[Numbers], warp: Warp, windows: Windows | None) -> NDArray[np.float64]:
    """The tones of each sample of a warp, as (B, channels, 4)."""
    table = np.tile(tones, (len(warp), 1, 1))
    gain = table[..., 0]
    offset = table[..., 1]
    if windows and warp.windows is not None:
        width = 1 / (SCALES[windows.units].steps * gain)
        new_width = np.maximum(width + warp.windows[:, 1:], width / 4)
        offset[...] = ((offset - 0.5) * width - warp.windows[:, :1]) / new_width + 0.5
        gain *= width / new_width
    contrast = warp.contrast[:, None]
    gain *= contrast
    offset[...] = offset * contrast + (1 - contrast) / 2 + warp.brightness[:, None]
    return table


def _ramp(centre: float, width: float, units: str) -> tuple[float, float]:
    """The gain and offset that take stored values through a window.

    It is LINEAR for Hounsfield units. That function is made for whole numbers, so SUV gets LINEAR_EXACT.
    """
    scale = SCALES[units]
    ramp = window(centre, width) if units == "hu" else Ramp(centre - width / 2, centre + width / 2)
    assert isinstance(ramp, Ramp)
    span = max(ramp.high - ramp.low, 1 / scale.steps)
    return 1 / (scale.steps * span), (scale.low - ramp.low) / span
