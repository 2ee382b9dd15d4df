"""Making items ahead of their use, on threads and, for CUDA, on a stream of their own."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from dicomprep.engine.threads import side_by_side

T = TypeVar("T")


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since the allocator keeps memory by stream."""
    return torch.cuda.Stream(device)


def prefetched(
    make: Callable[[int], tuple[T, Sequence[Tensor]]], numbers: range, ahead: int, device: torch.device
) -> Generator[T, None, None]:
    """The items in order. `make` returns one item, and its tensors that are made on the device."""
    stream = _stream(device) if device.type == "cuda" else None

    def make_on_stream(number: int) -> tuple[T, Sequence[Tensor], torch.cuda.Event | None]:
        if stream is None:
            return *make(number), None
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):  # a new thread's device is GPU 0
            return *make(number), stream.record_event()

    threads = side_by_side(ahead if stream is None else 1, "dicomprep-loader")
    pending = deque[Future]()
    try:
        for number in numbers:
            with suppress(RuntimeError):  # no thread takes work once the main one has ended
                while ahead and len(pending) <= ahead and number + len(pending) in numbers:
                    pending.append(threads.submit(make_on_stream, number + len(pending)))
            item, tensors, ready = pending.popleft().result() if pending else make_on_stream(number)
            if stream and ready:
                # The caller's stream waits for the item, and the allocator learns that this stream uses it.
                current = torch.cuda.current_stream(stream.device)
                current.wait_event(ready)
                for tensor in tensors:
                    tensor.record_stream(current)
            yield item
    finally:
        threads.shutdown(cancel_futures=True)
