"""Serving a device from a cache that is too large for it."""

from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.engine import streams
from dicomprep.engine.transfer import gather
from dicomprep.pixels.planes import Planes


class Staging:
    """A plane source that copies rows to a device, if possible before they are asked for.

    What was staged changes only how soon `locate` answers, and never what it answers.
    """

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self._cache = cache
        self._device = device
        self._thread = ThreadPoolExecutor(1, "dicomprep-staging")
        self._staged: tuple[NDArray[np.int64], Future[tuple[Tensor, streams.Event]]] | None = None

    def stage(self, rows: NDArray[np.int64]) -> None:
        """Start copying rows on a thread and a stream of their own. They replace those staged before."""
        if self._staged:
            self._staged[1].cancel()
        rows = np.unique(rows)
        self._staged = None
        with suppress(RuntimeError):  # no thread takes work once the main one has ended
            self._staged = rows, self._thread.submit(self._copy_ahead, rows)

    def _copy_ahead(self, rows: NDArray[np.int64]) -> tuple[Tensor, streams.Event]:
        with streams.on(self._device), streams.side_stream(self._device, "staging"):
            return self._copy(rows), streams.current(self._device).record_event()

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
                streams.take_over([block], copied, self._device)
                serve(staged[0], block)
        if not blocks or not addresses.all():
            missing = np.unique(numbers[addresses == 0])
            serve(missing, self._copy(missing))
        return Planes(addresses, recipe.shape, recipe.itemsize, blocks, self._device.type == "cpu")
