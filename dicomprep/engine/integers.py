"""Integer pixels in torch, which can't index or compute with uint16. Its bits travel as int16."""

import torch
from torch import Tensor


def as_int16(planes: Tensor) -> Tensor:
    return planes.view(torch.int16) if planes.dtype == torch.uint16 else planes


def as_uint16(words: Tensor) -> Tensor:
    return words.view(torch.uint16) if words.dtype == torch.int16 else words


def storage_dtype(itemsize: int) -> torch.dtype:
    return torch.uint8 if itemsize == 1 else torch.int16


def to_float(words: Tensor) -> Tensor:
    """The pixels' values as float32."""
    return (words.int() & 0xFFFF if words.dtype == torch.int16 else words).float()


def from_unit(values: Tensor, itemsize: int) -> Tensor:
    """Round floats on the scale 0..1 to uint8 or uint16 pixels."""
    levels = (values * (256**itemsize - 1)).round_().int()
    return as_uint16(levels.to(storage_dtype(itemsize)))
