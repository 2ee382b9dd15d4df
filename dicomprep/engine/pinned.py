"""Pinned buffers that are kept, through which several arrays cross to or from a GPU in one copy.

A buffer is not written again until its copy has finished. While all are in use another is made, so nobody waits.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from dicomprep.engine import devices

#: The shape and the dtype of an array.
Form = tuple[tuple[int, ...], np.dtype]

_ALIGNMENT = 16  # bytes, as Triton's kernels are compiled for
_MOST_BUFFERS = 64  # that one layout keeps
_MOST_BYTES = 8 << 20  # in those buffers. Larger copies take so long that a new buffer's cost doesn't show
_captured: list["PinnedBuffer"] = []  # a CUDA graph reads these again at each replay, so they stay as they are


class _Section(NamedTuple):
    """The arrays of one dtype, which lie side by side."""

    dtype: torch.dtype
    lengths: list[int]  #: of the arrays, and then of the padding if there is any
    places: list[int]  #: of the arrays, among all of the layout


class PinnedBuffer:
    """Pinned RAM with room for the arrays of a layout."""

    def __init__(self, layout: "Layout") -> None:
        with torch.inference_mode(False):  # it is used again later, in any mode
            self.bytes = devices.pinned_bytes(layout.size, layout.device)
        memory = self.bytes.numpy()
        self.arrays = [
            np.ndarray(*form, memory, start) for form, start in zip(layout.forms, layout.starts, strict=True)
        ]
        self.copied = devices.cuda.Event()  #: the end of its last copy
        self.is_captured = False
        self.target: Tensor | None = None  #: for downloads, the first array as a tensor


class Layout:
    """Where arrays of some shapes and dtypes lie in one block of bytes, and the pinned buffers for such blocks.

    Threads may share it: a buffer is either taken or idle, and a deque's single operations are atomic.
    """

    def __init__(self, device: torch.device, forms: Sequence[Form]) -> None:
        self.device = device
        self.forms = forms
        self.starts = [0] * len(forms)  #: of each array, in bytes
        self.size = 0
        self._sections: list[_Section] = []
        self._section_sizes: list[int] = []
        for dtype in dict.fromkeys(dtype for _, dtype in forms):
            self._add_section(dtype)
        self._idle = deque[PinnedBuffer](maxlen=min(_MOST_BUFFERS, _MOST_BYTES // self.size))

    def _add_section(self, dtype: np.dtype) -> None:
        places = [place for place, form in enumerate(self.forms) if form[1] == dtype]
        lengths = [math.prod(self.forms[place][0]) for place in places]
        filled = 0
        for place, length in zip(places, lengths, strict=True):
            self.starts[place] = self.size + filled
            filled += length * dtype.itemsize
        size = max(math.ceil(filled / _ALIGNMENT), 1) * _ALIGNMENT
        padding = [(size - filled) // dtype.itemsize] if size > filled else []
        self._sections.append(_Section(getattr(torch, dtype.name), lengths + padding, places))
        self._section_sizes.append(size)
        self.size += size

    def take(self) -> PinnedBuffer:
        """A buffer that no copy is using. It is the caller's until `send` or `give_back`."""
        if devices.cuda.is_current_stream_capturing():
            if torch.__version__ < "2.11":  # it can't make pinned memory during a capture
                devices.refuse_capture("Before torch 2.11, an upload", "Upgrade torch, or call it outside with out=.")
            buffer = PinnedBuffer(self)
            buffer.is_captured = True
            _captured.append(buffer)
            return buffer
        try:
            oldest = self._idle.popleft()
        except IndexError:
            return PinnedBuffer(self)
        if oldest.copied.query():
            return oldest
        self._idle.appendleft(oldest)
        return PinnedBuffer(self)

    def give_back(self, buffer: PinnedBuffer) -> None:
        """Keep a buffer to use again, once its event `copied` has passed."""
        self._idle.append(buffer)

    def send(self, buffer: PinnedBuffer, block: Tensor | None = None) -> Tensor:
        """Start copying a filled buffer to a block of bytes on the GPU, by default a new one. Returns that block."""
        if block is None:
            block = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        block.copy_(buffer.bytes, non_blocking=True)
        if not buffer.is_captured:
            buffer.copied.record(devices.current_stream(self.device))
            self._idle.append(buffer)
        return block

    def split(self, block: Tensor) -> list[Tensor]:
        """The arrays in a block, as tensors that behave as if each had been made by itself.

        "Unsafe" parts don't share a version counter, so changing one in place doesn't upset autograd about another.
        And `torch.save` refuses one storage under several dtypes, so later sections get their own, through DLPack.
        """
        tensors: list[Any] = [None] * len(self.forms)
        sections = block.unsafe_split_with_sizes(self._section_sizes) if self._sections[1:] else [block]
        for section, (dtype, lengths, places) in zip(sections, self._sections, strict=True):
            memory = section if section is sections[0] else from_dlpack(to_dlpack(section))
            values = memory.view(dtype)
            parts = values.unsafe_split_with_sizes(lengths) if lengths[1:] else [values]
            for place, part in zip(places, parts, strict=False):
                shape = self.forms[place][0]
                tensors[place] = part if part.shape == shape else part.view(shape)
        return tensors

    def first_arrays(self, block: Tensor, count: int) -> list[Tensor]:
        """The first arrays in a block, such as a kernel's table, as flat tensors."""
        return [
            block[start : start + math.prod(shape) * dtype.itemsize].view(getattr(torch, dtype.name))
            for (shape, dtype), start in zip(self.forms[:count], self.starts, strict=False)
        ]

    def block_of(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The block of which some tensors are the last arrays, just as `split` gave them; or None if there is none."""
        skipped = len(self.forms) - len(tensors)
        if self._sections[0].places[-1] < skipped:  # only the first section's tensors know the whole block
            return None
        storage = tensors[self._sections[0].places[-1] - skipped].untyped_storage()
        first = storage.data_ptr()
        starts = [tensor.data_ptr() - first for tensor in tensors]
        if storage.nbytes() != self.size or starts != self.starts[skipped:]:
            return None
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)


@lru_cache(maxsize=32)
def layout_of(device: torch.device, forms: tuple[Form, ...]) -> Layout:
    """The layout of such arrays. Those that were used last are kept, with their buffers."""
    return Layout(device, forms)
