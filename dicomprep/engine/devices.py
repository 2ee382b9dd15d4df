"""Devices: whether something fits on one, and ordering work across its CUDA streams.

The CPU has one stream, whose work is done as soon as it is queued. So callers take the same steps on every device.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from dicomprep import machine
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.text import byte_size

#: A point in a stream's queue.
Event = Any


def as_device(device: torch.device | str) -> torch.device:
    """A device that exists, with its index filled in. "auto" is CUDA where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(f"The device {str(device)!r} is not available: {cause(error)[:120]}. Use 'cpu'.") from error


def free_bytes(device: torch.device) -> int | None:
    """The memory that is free on a device, or None where that can't be known."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type != "cpu":
        return None
    return machine.free_memory()


def check_room(size: int, device: torch.device, what: str, mend: str) -> None:
    """Raise if `size` bytes don't fit. The message begins with `what` needs them, and ends with the `mend`."""
    if (free := free_bytes(device)) is not None and size > free:
        where = "memory" if device.type == "cpu" else f"memory on {device}"
        raise DicomprepError(f"{what} needs {byte_size(size)} of {where}, and {byte_size(free)} is free. {mend}")


class Stream(Protocol):
    """A queue of work on a device."""

    def record_event(self) -> Event:
        """Mark the end of what has been queued so far."""

    def wait_event(self, event: Event) -> None:
        """Hold later work back until an event has passed. The host doesn't wait."""


class _HostStream:
    def record_event(self) -> Event:
        return None

    def wait_event(self, event: Event) -> None:
        return None


_HOST = _HostStream()


def current_stream(device: torch.device) -> Stream:
    """The stream on which this thread queues its work for a device."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else _HOST


def side_stream(device: torch.device, purpose: str) -> AbstractContextManager[object]:
    """A block whose work goes to a stream of its own."""
    return torch.cuda.stream(_side_stream(device, purpose)) if device.type == "cuda" else nullcontext()


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, since the allocator keeps memory by stream."""
    return torch.cuda.Stream(device)


def using(device: torch.device) -> AbstractContextManager[object]:
    """A block in which a device is the current one. A new thread's is GPU 0, where CUDA would open a context."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def keep_for_current(memory: Iterable[object]) -> None:
    """Keep the allocator from reusing some tensors' memory until this thread's stream has done with it."""
    for tensor in memory:
        if isinstance(tensor, Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def take_over(tensors: Iterable[Tensor], made: Event, device: torch.device) -> None:
    """Let this thread's stream use tensors that another stream has made by the time of an event."""
    current_stream(device).wait_event(made)
    keep_for_current(tensors)


class LastUses:
    """For each stream, the end of its last read, or else of its last write, of some memory that streams share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: dict[Stream, Event] = {}

    def record(self) -> None:
        """Note that this thread has just queued such a use."""
        stream = current_stream(self._device)
        self._events[stream] = stream.record_event()

    def wait(self) -> None:
        """Hold this thread's later work back until the other streams' uses are over."""
        own = current_stream(self._device)
        for stream, event in self._events.copy().items():  # a copy, since other threads record meanwhile
            if stream != own:
                own.wait_event(event)
