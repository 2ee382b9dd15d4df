"""Devices: whether something fits on one, ordering work across its CUDA streams, and CUDA graphs.

The CPU has one stream, whose work is done as soon as it is queued. So callers take the same steps on every device.
The package reaches `torch.cuda` only through this module, so that `benchmarks/cuda_stand_in.py` can stand in for it.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, cuda

from dicomprep import machine
from dicomprep.errors import DicomprepError, SettingError, cause

CPU = torch.device("cpu")
#: A point in a stream's queue.
Event = Any


@cache
def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def as_device(device: torch.device | str) -> torch.device:
    """A device that exists, with its index filled in. "auto" is CUDA where there is one."""
    if device == "auto":
        device = "cuda" if cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(f"The device {str(device)!r} is not available: {cause(error)[:120]}. Use 'cpu'.") from error


def free_bytes(device: torch.device) -> int | None:
    """The memory that is free on a device, or None where that can't be known."""
    if device.type == "cuda":
        spare = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return cuda.mem_get_info(device)[0] + spare
    if device.type != "cpu":
        return None
    return machine.free_memory()


def check_room(size: int, device: torch.device, what: str, mend: str) -> None:
    """As `machine.check_memory`, for the memory of a device."""
    if (free := free_bytes(device)) is not None:
        machine.check_memory(size, what, mend, free, "memory" if device.type == "cpu" else f"memory on {device}")


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Empty RAM that a GPU can copy to and from while the host goes on.

    Once it is dropped, torch hands it out again only after the copies that use it have finished.
    """
    with using(device):
        return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)


# CUDA graphs


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph."""
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def refuse_capture(call: str, mend: str) -> None:
    """Raise if this thread is capturing a CUDA graph. A graph repeats only the GPU's part of a call."""
    if is_capturing():
        raise DicomprepError(
            f"{call} can't be captured in a CUDA graph: it works on the host, and replaying the graph would not repeat "
            f"that work. {mend}"
        )


# Streams


class Stream(Protocol):
    """A queue of work on a device."""

    cuda_stream: int  #: its handle

    def record_event(self) -> Event:
        """Mark the end of what has been queued so far."""

    def wait_event(self, event: Event) -> None:
        """Hold later work back until an event has passed. The host doesn't wait."""


class _HostStream:
    cuda_stream = 0

    def record_event(self) -> Event:
        return None

    def wait_event(self, event: Event) -> None:
        return None


_HOST = _HostStream()
_NO_BLOCK = nullcontext()
#: The handle of a GPU's current stream, as Triton asks for it. torch's builds for the CPU lack this function.
_stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # noqa: SLF001


def current_stream(device: torch.device) -> Any:
    """The `Stream` on which this thread queues its work for a device."""
    return _stream_of(device, _stream_handle(device.index)) if is_cuda(device) else _HOST


@cache
def _stream_of(device: torch.device, handle: int) -> Stream:
    """The current stream, which has this handle. torch would take ten times as long to make its object anew."""
    return cuda.current_stream(device)


def side_stream(device: torch.device, purpose: str) -> AbstractContextManager[object]:
    """A block whose work goes to a stream of its own."""
    return cuda.stream(_side_stream(device, purpose)) if is_cuda(device) else _NO_BLOCK


@cache
def _side_stream(device: torch.device, purpose: str) -> cuda.Stream:
    """One for each purpose, since the allocator keeps memory by stream."""
    return cuda.Stream(device)


@cache
def is_one_of_several(device: torch.device) -> bool:
    """Whether a device is a GPU that may not be the current one."""
    return is_cuda(device) and cuda.device_count() > 1


def using(device: torch.device) -> AbstractContextManager[object]:
    """A block in which a device is the current one. A new thread's is GPU 0, where CUDA would open a context."""
    return cuda.device(device) if is_one_of_several(device) else _NO_BLOCK


def keep_for(stream: Any, memory: Iterable[Any]) -> None:
    """Keep the allocator from reusing the memory of some tensors on a stream's device until it has done with them."""
    if stream is not _HOST:
        for tensor in memory:
            tensor.record_stream(stream)


def take_over(tensors: Iterable[Tensor], made: Event, device: torch.device) -> None:
    """Let this thread's stream use tensors that another stream has made by the time of an event."""
    stream = current_stream(device)
    stream.wait_event(made)
    keep_for(stream, tensors)


class Turns:
    """Orders the uses of some memory that streams share, so that no write overlaps another use of it.

    Each use begins with `wait`, and ends with `done` once it is queued. The host never waits.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._reads: dict[int, Event] = {}  # by a stream's handle, the end of its last read
        self._writes: dict[int, Event] = {}

    def wait(self, to_write: bool) -> Stream:
        """Hold this thread's stream back until the other streams' writes are over, and for a write their reads too."""
        stream = current_stream(self._device)
        for events in (self._writes, self._reads) if to_write else (self._writes,):
            for handle in [*events]:  # a copy, since other threads record meanwhile
                if handle != stream.cuda_stream:
                    stream.wait_event(events[handle])
        return stream

    def done(self, stream: Stream, wrote: bool) -> None:
        """Note that a stream has just queued a read or a write."""
        events = self._writes if wrote else self._reads
        if stream.cuda_stream in events:
            events[stream.cuda_stream].record(stream)
        elif stream is not _HOST:
            events[stream.cuda_stream] = stream.record_event()
