"""The fixed scales on which uint16 planes store physical units: Hounsfield units and SUV."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.errors import SettingError


class Scale(NamedTuple):
    low: float  #: the value that 0 stands for
    steps: int  #: in one unit

    @property
    def high(self) -> float:
        return self.low + 65535 / self.steps


#: By `Recipe.window`. Zero is air, so padding reads as air. Eight steps to a unit keep narrow windows smooth.
SCALES = {"hu": Scale(-1024.0, 8), "suv": Scale(0.0, 256)}


def to_units(planes: ArrayLike, window: str) -> NDArray[np.float32]:
    planes = np.asarray(planes)
    if planes.dtype != np.uint16:
        raise SettingError(f"to_{window} needs the uint16 planes of window={window!r}, not {planes.dtype}.")
    return planes.astype(np.float32) / np.float32(SCALES[window].steps) + np.float32(SCALES[window].low)


def to_hu(planes: ArrayLike) -> NDArray[np.float32]:
    """Convert planes to Hounsfield units.

    Args:
        planes: uint16, made with `window="hu"`.

    Examples:
        >>> dp.to_hu(np.array([0, 8192, 8512], np.uint16)).tolist()
        [-1024.0, 0.0, 40.0]
    """
    return to_units(planes, "hu")


def to_suv(planes: ArrayLike) -> NDArray[np.float32]:
    """Convert planes to body-weight SUV, in g/ml.

    Args:
        planes: uint16, made with `window="suv"`.

    Examples:
        >>> dp.to_suv(np.array([0, 256, 640], np.uint16)).tolist()
        [0.0, 1.0, 2.5]
    """
    return to_units(planes, "suv")
