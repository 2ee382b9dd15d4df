"""The protocol of plane sources, and the simplest one: an array of planes."""

from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import as_int16
from dicomprep.errors import SettingError
from dicomprep.pixels.planes import Planes

Integers = NDArray[np.unsignedinteger] | Tensor


class PlaneSource(Protocol):
    """Anything that holds numbered planes of one shape and dtype: a cache, a resident copy, a replay pool."""

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        """Say where these planes lie. The caller has checked that the numbers are in range."""


class ArraySource:
    """A contiguous array or tensor of shape (..., H, W) as a plane source. Planes are numbered in memory order."""

    def __init__(self, planes: Integers) -> None:
        self._planes = planes

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        planes = self._planes
        height, width = planes.shape[-2:]
        itemsize = planes.itemsize
        offsets = numbers * (height * width * itemsize)
        if isinstance(planes, np.ndarray):
            return Planes(offsets + planes.ctypes.data, (height, width), itemsize, (planes,))
        packed = numbers.size * height * width == planes.numel() and numbers is in_order(*numbers.shape)
        return Planes(offsets + planes.data_ptr(), (height, width), itemsize, (planes,), planes.device == CPU, packed)


@lru_cache(maxsize=64)
def in_order(*shape: int) -> NDArray[np.int64]:
    """The numbers from 0 on, as a shared array. Asking an `ArraySource` for these spares a GPU their addresses."""
    numbers = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
    numbers.flags.writeable = False
    return numbers


def as_integers(values: ArrayLike | Tensor, name: str) -> Integers:
    """Check that `values` are uint8 or uint16, and return them contiguous and in the machine's byte order."""
    if isinstance(values, Tensor):
        if values.dtype not in (torch.uint8, torch.uint16):
            raise _wrong_dtype(name, values.dtype)
        return values if values.is_contiguous() else as_int16(values).contiguous().view(values.dtype)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise SettingError(f"{name} must be one array of uint8 or uint16; its parts differ in shape.") from error
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise _wrong_dtype(name, array.dtype)
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))


def _wrong_dtype(name: str, dtype: object) -> SettingError:
    return SettingError(
        f"{name} must be uint8 or uint16, not {dtype}: only then is its scale known. "
        "Pass planes as the cache or dp.preprocess gives them."
    )
