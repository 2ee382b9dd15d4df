"""Ordering work across CUDA streams.

The CPU has one stream, whose work is done as soon as it is queued. So callers take the same steps on every device.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

#: A point in a stream's queue.
Event = Any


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


def current(device: torch.device) -> Stream:
    """The stream on which this thread queues its work for a device."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else _HOST


def side_stream(device: torch.device, purpose: str) -> AbstractContextManager[object]:
    """A block whose work goes to a stream of its own."""
    return torch.cuda.stream(_side_stream(device, purpose)) if device.type == "cuda" else nullcontext()


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, since the allocator keeps memory by stream."""
    return torch.cuda.Stream(device)


def on(device: torch.device) -> AbstractContextManager[object]:
    """A block in which a device is the current one. A new thread's is GPU 0, where CUDA would open a context."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def keep_for_current(memory: Iterable[object]) -> None:
    """Keep the allocator from reusing some tensors' memory until this thread's stream has done with it."""
    for tensor in memory:
        if isinstance(tensor, Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def take_over(tensors: Iterable[Tensor], made: Event, device: torch.device) -> None:
    """Let this thread's stream use tensors that another stream has made by the time of an event."""
    current(device).wait_event(made)
    keep_for_current(tensors)


class LastUses:
    """For each stream, the end of its last read, or else of its last write, of some memory that streams share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: dict[Stream, Event] = {}

    def record(self) -> None:
        """Note that this thread has just queued such a use."""
        stream = current(self._device)
        self._events[stream] = stream.record_event()

    def wait(self) -> None:
        """Hold this thread's later work back until the other streams' uses are over."""
        own = current(self._device)
        for stream, event in self._events.copy().items():  # a copy, since other threads record meanwhile
            if stream != own:
                own.wait_event(event)
