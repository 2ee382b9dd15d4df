"""Planes named by where they lie, so that nothing is copied before it is rendered."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Planes(NamedTuple):
    """The answer of a plane source: the addresses of some planes, in RAM or on a device."""

    addresses: NDArray[np.int64]  #: of each plane's first pixel, shaped like the numbers that were asked for
    shape: tuple[int, ...]  #: the height and width of a plane
    itemsize: int  #: bytes in a pixel: 1 or 2
    memory: Sequence[Any]  #: keeps the planes alive. On a device, the (N, H, W) tensors that they lie in
    in_ram: bool = True
    packed: bool = False  #: the planes fill `memory[0]`, in order

    @property
    def plane_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.itemsize
