"""The fixed scale on which `window="hu"` stores Hounsfield units."""

from typing import Any

import numpy as np

from dicomprep.errors import SettingError

# Zero is air, so padding reads as air. Eight steps to a unit keep narrow windows smooth after resizing.
HU_LOW = -1024.0
STEPS_PER_HU = 8
HU_HIGH = HU_LOW + 65535 / STEPS_PER_HU


def to_hu(planes: Any) -> np.ndarray:
    """Hounsfield units, as float32, from uint16 planes made with `window="hu"`."""
    planes = np.asarray(planes)
    if planes.dtype != np.uint16:
        raise SettingError(f"to_hu needs the uint16 planes of window='hu', not {planes.dtype}.")
    return planes.astype(np.float32) / STEPS_PER_HU + np.float32(HU_LOW)
