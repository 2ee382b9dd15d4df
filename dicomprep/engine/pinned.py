"""Pinned buffers that are kept, through which several arrays cross to or from a GPU in one copy.

A buffer is not written again until its copy has finished. While all are in use another is made, so nobody waits.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from dicomprep.engine import devices
from dicomprep.engine.integers import as_int16

#: The shape and the dtype of an array.
Form = tuple[tuple[int, ...], np.dtype]

_ALIGNMENT = 16  # bytes, as Triton's kernels are compiled for
_MOST_BUFFERS = 64  # that one layout keeps
_MOST_BYTES = 8 << 20  # in those buffers. Larger copies take so long that a new buffer's cost doesn't show
_captured: list["PinnedBuffer"] = []  # a CUDA graph reads these again at each replay, so they stay as they are


class PinnedBuffer:
    """Pinned RAM with room for the arrays of a layout."""

    def __init__(self, layout: "PinnedLayout") -> None:
        with torch.inference_mode(False):  # it is used again later, in any mode
            self.bytes = devices.pinned_bytes(layout.size, layout.device)
        memory = self.bytes.numpy()
        self.arrays = [
            np.ndarray(*form, memory, start) for form, start in zip(layout.forms, layout.starts, strict=True)
        ]
        self.copied = devices.cuda.Event()  #: the end of its last copy
        self.is_captured = False
        self.first: Tensor | None = None  #: the first array as a tensor, once `Layout.first_tensor` has made it


class PinnedLayout:
    """The layout of several arrays in one block of bytes, with a pool of pinned buffers for such blocks.

    Threads may share it: a buffer is either taken or idle, and a deque's single operations are atomic.
    """

    def __init__(self, device: torch.device, forms: Sequence[Form]) -> None:
        self.device = device
        self.forms = forms
        self.starts = [0] * len(forms)  #: of each array, in bytes
        self.size = 0
        # The arrays of one dtype lie side by side, as a *section* of parts. Its last part may be padding.
        self._sections: list[tuple[torch.dtype, list[int]]] = []  # the dtype of each, and the lengths of its parts
        self._section_sizes: list[int] = []
        self._part_of = [0] * len(forms)  # for each array, its number among all parts
        self._not_flat = [(place, shape) for place, (shape, _) in enumerate(forms) if len(shape) != 1]
        for dtype in dict.fromkeys(dtype for _, dtype in forms):
            self._add_section(dtype)
        self._idle = deque[PinnedBuffer](maxlen=min(_MOST_BUFFERS, _MOST_BYTES // self.size))

    def _add_section(self, dtype: np.dtype) -> None:
        parts_before = sum(len(lengths) for _, lengths in self._sections)
        lengths: list[int] = []
        filled = 0
        for place, (shape, kind) in enumerate(self.forms):
            if kind == dtype:
                self.starts[place] = self.size + filled
                self._part_of[place] = parts_before + len(lengths)
                lengths.append(math.prod(shape))
                filled += lengths[-1] * dtype.itemsize
        size = max(math.ceil(filled / _ALIGNMENT), 1) * _ALIGNMENT
        padding = [(size - filled) // dtype.itemsize] if size > filled else []
        self._sections.append((getattr(torch, dtype.name), lengths + padding))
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

    def send(self, buffer: PinnedBuffer, target: Tensor, source: Tensor) -> None:
        """Start copying `source`, which is a filled buffer's bytes or its first tensor, to a tensor on the GPU."""
        target.copy_(source, non_blocking=True)
        if not buffer.is_captured:
            buffer.copied.record(devices.current_stream(self.device))
            self._idle.append(buffer)

    def send_as_new(self, buffer: PinnedBuffer) -> list[Tensor]:
        """Start copying a filled buffer to new tensors on the GPU."""
        block = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        self.send(buffer, block, buffer.bytes)
        return self.split(block)

    def first_tensor(self, buffer: PinnedBuffer) -> Tensor:
        """The first array of a buffer as a tensor, with uint16 as int16."""
        if buffer.first is None:
            with torch.inference_mode(False):
                buffer.first = as_int16(self.split(buffer.bytes)[0])
        return buffer.first

    def split(self, block: Tensor) -> list[Tensor]:
        """The arrays in a block, as tensors that behave as if each had been made by itself.

        "Unsafe" parts don't share a version counter, so changing one in place doesn't upset autograd about another.
        And `torch.save` refuses one storage under several dtypes, so later sections get their own, through DLPack.
        """
        sections = block.unsafe_split_with_sizes(self._section_sizes) if self._sections[1:] else [block]
        parts: list[Tensor] = []
        for section, (dtype, lengths) in zip(sections, self._sections, strict=True):
            values = (from_dlpack(to_dlpack(section)) if parts else section).view(dtype)
            parts += values.unsafe_split_with_sizes(lengths) if lengths[1:] else [values]
        tensors = [*map(parts.__getitem__, self._part_of)]
        for place, shape in self._not_flat:
            tensors[place] = tensors[place].view(shape)
        return tensors

    def block_of(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The block of which some tensors are the last arrays, just as `split` gave them; or None if there is none."""
        starts = self.starts[len(self.forms) - len(tensors) :]
        for tensor, start in zip(tensors, starts, strict=True):
            storage = tensor.untyped_storage()  # only those of the first section have the whole block as theirs
            first = storage.data_ptr()
            is_block = start < self._section_sizes[0] and storage.nbytes() == self.size
            if is_block and [other.data_ptr() - first for other in tensors] == starts:
                with torch.inference_mode(False):  # it is written to later, in any mode
                    return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        return None


@lru_cache(maxsize=32)
def layout_of(device: torch.device, forms: tuple[Form, ...]) -> PinnedLayout:
    """The layout of such arrays. Those that were used last are kept, with their buffers."""
    return PinnedLayout(device, forms)
