"""The four numbers that take a plane's values to each output channel."""

from functools import lru_cache

import numpy as np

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
def tone_table(mean: Numbers, std: Numbers, windows: Windows | None, itemsize: int) -> np.ndarray:
    """The same as an array, which is shared and so read-only."""
    table = np.array(channel_tones(mean, std, windows, itemsize))
    table.flags.writeable = False
    return table


def _hu_ramp(centre: float, width: float) -> tuple[float, float]:
    """The gain and offset that take stored `hu` values through a LINEAR window."""
    ramp = window(centre, width)
    assert isinstance(ramp, Ramp)
    span = max(ramp.high - ramp.low, 1 / STEPS_PER_HU)
    return 1 / (STEPS_PER_HU * span), (HU_LOW - ramp.low) / span
