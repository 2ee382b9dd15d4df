"""Making items ahead of their use, on threads and, for CUDA, on a stream of their own."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from dicomprep.engine import streams
from dicomprep.engine.threads import side_by_side

T = TypeVar("T")


def prefetched(
    make: Callable[[int], tuple[T, Sequence[Tensor]]], numbers: range, ahead: int, device: torch.device
) -> Generator[T, None, None]:
    """The items in order. `make` returns one item, and its tensors that are made on the device."""

    def make_on_stream(number: int) -> tuple[T, Sequence[Tensor], streams.Event]:
        with streams.on(device), streams.side_stream(device, "loader"):
            return *make(number), streams.current(device).record_event()

    threads = side_by_side(1 if device.type == "cuda" else ahead, "dicomprep-loader")
    pending = deque[Future]()
    try:
        for number in numbers:
            with suppress(RuntimeError):  # no thread takes work once the main one has ended
                while ahead and len(pending) <= ahead and number + len(pending) in numbers:
                    pending.append(threads.submit(make_on_stream, number + len(pending)))
            item, tensors, made = pending.popleft().result() if pending else make_on_stream(number)
            streams.take_over(tensors, made, device)
            yield item
    finally:
        threads.shutdown(cancel_futures=True)
