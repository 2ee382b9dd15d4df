"""Output memory for CPU batches.

Fresh pages must be faulted in and zeroed, which costs more than the transform itself. So a batch's memory is
used again, but only once nothing refers to it any more: no tensor, no view and no saved gradient.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_WORTH_KEEPING = 1 << 20  # bytes
_MOST_KEPT = 4


class _Ticket(weakref.ref):
    """Goes back to the recycler when its lease dies. No Python code runs then, which could swallow a Ctrl-C."""

    block: np.ndarray


class _Lease:
    """The one owner that every view of a batch leads back to."""

    def __init__(self, block: np.ndarray, shape: tuple[int, ...], itemsize: int, spare: deque[_Ticket]) -> None:
        address = -(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self.ticket = _Ticket(self, spare.append)
        self.ticket.block = block
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": f"i{itemsize}", "data": (address, False)}


class Recycler:
    """Keeps a few spare blocks, for as long as it lives itself. A copy of it starts empty."""

    def __init__(self) -> None:
        self._spare: deque[_Ticket] = deque(maxlen=_MOST_KEPT)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_KEEPING:
            return torch.empty(shape, dtype=dtype, device="cpu")
        lease = _Lease(self._block(size + _ALIGNMENT), shape, dtype.itemsize, self._spare)
        return torch.from_numpy(np.asarray(lease)).view(dtype)

    def _block(self, size: int) -> np.ndarray:
        """No lock: a ticket can come back at any point, and a deque's single operations are atomic."""
        for _ in range(len(self._spare)):
            try:
                ticket = self._spare.pop()
            except IndexError:
                break
            if ticket.block.size == size:
                return ticket.block
            self._spare.appendleft(ticket)
        return np.empty(size, np.uint8)  # NumPy asks for huge pages, which torch doesn't
