"""Working ahead of need, on threads and on CUDA streams of their own: a loader's batches, and a buffer's rows."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.engine import devices
from dicomprep.engine.threads import side_by_side
from dicomprep.engine.transfer import gather
from dicomprep.pixels.planes import Planes

T = TypeVar("T")


def prefetched(
    make: Callable[[int], tuple[T, Sequence[Tensor]]], numbers: range, ahead: int, device: torch.device
) -> Generator[T, None, None]:
    """The items in order. `make` returns one item, and its tensors that are made on the device."""

    def make_on_stream(number: int) -> tuple[T, Sequence[Tensor], devices.Event]:
        with devices.using(device), devices.side_stream(device, "loader"):
            return *make(number), devices.current_stream(device).record_event()

    threads = side_by_side(1 if device.type == "cuda" else ahead, "dicomprep-loader")
    pending = deque[Future]()
    try:
        for number in numbers:
            devices.refuse_capture(
                "A loader's batch", "Fetch it outside the graph, and copy it into the graph's input."
            )
            with suppress(RuntimeError):  # no thread takes work once the main one has ended
                while ahead and len(pending) <= ahead and number + len(pending) in numbers:
                    pending.append(threads.submit(make_on_stream, number + len(pending)))
            item, tensors, made = pending.popleft().result() if pending else make_on_stream(number)
            devices.take_over(tensors, made, device)
            yield item
    finally:
        threads.shutdown(cancel_futures=True)


class RowPrefetcher:
    """A plane source that copies rows to a device, if possible before they are asked for.

    What was staged changes only how soon `locate` answers, and never what it answers.
    """

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self._cache = cache
        self._device = device
        self._thread = ThreadPoolExecutor(1, "dicomprep-staging")
        self._staged: tuple[NDArray[np.int64], Future[tuple[Tensor, devices.Event]]] | None = None

    def stage(self, rows: NDArray[np.int64]) -> None:
        """Start copying rows on a thread and a stream of their own. They replace those staged before."""
        if self._staged:
            self._staged[1].cancel()
        rows = np.unique(rows)
        self._staged = None
        with suppress(RuntimeError):  # no thread takes work once the main one has ended
            self._staged = rows, self._thread.submit(self._copy_ahead, rows)

    def _copy_ahead(self, rows: NDArray[np.int64]) -> tuple[Tensor, devices.Event]:
        with devices.using(self._device), devices.side_stream(self._device, "staging"):
            return self._copy(rows), devices.current_stream(self._device).record_event()

    def _copy(self, rows: NDArray[np.int64]) -> Tensor:
        return gather(self._cache.locate(rows), self._device)

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        recipe = self._cache.recipe
        addresses = np.zeros(numbers.shape, np.int64)
        blocks = []

        def serve(rows: NDArray[np.int64], block: Tensor) -> None:
            served = np.isin(numbers, rows)
            addresses[served] = block.data_ptr() + np.searchsorted(rows, numbers[served]) * plane_bytes(recipe)
            blocks.append(block)

        staged = self._staged
        if staged and np.isin(numbers, staged[0]).any():
            with suppress(CancelledError):
                block, copied = staged[1].result()
                devices.take_over([block], copied, self._device)
                serve(staged[0], block)
        if not blocks or not addresses.all():
            missing = np.unique(numbers[addresses == 0])
            serve(missing, self._copy(missing))
        return Planes(addresses, recipe.shape, recipe.itemsize, blocks, self._device == devices.CPU)
