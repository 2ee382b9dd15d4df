"""Output memory for CPU batches.

Fresh pages must be faulted in and zeroed, which costs more than the transform itself. So a batch's memory is
used again, but only once nothing refers to it any more: no tensor, no view and no saved gradient.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch

from dicomprep.engine.devices import CPU, check_room

_ALIGNMENT = 64
_WORTH_KEEPING = 1 << 20  # bytes
_WORTH_CHECKING = 1 << 30
_MOST_KEPT = 4


class _Block(weakref.ref):
    """Memory that goes back to the recycler when its owner dies, without Python code that could swallow a Ctrl-C."""

    memory: np.ndarray


class _Owner:
    """The one owner that every view of a batch leads back to."""

    def __init__(self, memory: np.ndarray, shape: tuple[int, ...], itemsize: int, spare: deque[_Block]) -> None:
        address = -(-memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self.block = _Block(self, spare.append)
        self.block.memory = memory
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": f"i{itemsize}", "data": (address, False)}


class Recycler:
    """Keeps a few spare blocks, for as long as it lives itself. A copy of it starts empty."""

    def __init__(self) -> None:
        self._spare: deque[_Block] = deque(maxlen=_MOST_KEPT)

    def __reduce__(self) -> tuple[type, tuple]:
        return Recycler, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_KEEPING:
            return torch.empty(*shape, dtype=dtype, device=CPU)
        owner = _Owner(self._memory(size + _ALIGNMENT), shape, dtype.itemsize, self._spare)
        return torch.from_numpy(np.asarray(owner)).view(dtype)

    def _memory(self, size: int) -> np.ndarray:
        """No lock: a block can come back at any point, and a deque's single operations are atomic."""
        for _ in range(len(self._spare)):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if block.memory.size == size:
                return block.memory
            self._spare.appendleft(block)
        if size > _WORTH_CHECKING:
            check_room(size, CPU, "This batch", "Make it smaller, or its images.")
        return np.empty(size, np.uint8)  # NumPy asks for huge pages, which torch doesn't
