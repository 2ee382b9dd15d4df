"""Spreading items over workers, and getting the outcomes back in order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

from dicomprep.machine import usable_cpus
from dicomprep.pipeline.workers.jobs import DOWNLOADS, Job, Outcome
from dicomprep.pipeline.workers.supervisor import Answer, Crew, check_platform
from dicomprep.sources.items import Item
from dicomprep.sources.opener import is_fetched_whole

_CARRIED_BYTES = 64 << 20  # of tar.gz members in flight, in all


class Pending(Protocol):
    """The future of an answer, from a thread or from Dask."""

    def done(self) -> bool: ...

    def result(self, timeout: float | None = None) -> Answer: ...


class Pool(ABC):
    """A set of workers. Batches are sized to take about `pace` seconds each."""

    workers: int
    pace: float
    largest_batch: int
    batches_per_worker: int

    @abstractmethod
    def submit(self, job: Job, task: str, items: list[Item], seconds: float) -> Pending:
        """A future of the `Answer`."""

    @abstractmethod
    def close(self) -> None: ...

    def warm_up(self) -> None:  # noqa: B027
        """Get ready for many items."""

    def map(
        self, job: Job, task: str, items: Iterable[Item], idle: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Item, Outcome]]:
        """Each item with its outcome, in order. `idle` is called a few times a second while waiting."""
        items = iter(items)
        size = 1
        flying: deque[tuple[list[Item], Pending]] = deque()

        def launch(batch: list[Item]) -> tuple[list[Item], Pending]:
            return batch, self.submit(job, task, batch, 2 * self.pace)

        while True:
            while len(flying) < self.batches_per_worker * self.workers:
                if len(flying) > self.workers and sum(_carried(b) for b, _ in flying) > _CARRIED_BYTES:
                    break
                if not (batch := _take(items, size)):
                    break
                flying.append(launch(batch))
            if not flying:
                return
            batch, future = flying.popleft()
            outcomes, seconds = self._wait(future, idle)
            fitting = self.pace * len(outcomes) / max(seconds, 1e-6)
            size = max(1, min(int(fitting), 4 * len(outcomes), self.largest_batch))
            left = iter(batch[len(outcomes) :])  # the worker ran out of time
            flying.extendleft(reversed([launch(part) for part in iter(partial(_take, left, size), [])]))
            yield from zip(batch, outcomes, strict=False)

    def _wait(self, future: Pending, idle: Callable[[], None]) -> Answer:
        while True:
            try:
                return future.result(timeout=0.2)
            except TimeoutError:
                if future.done():
                    return future.result()
            idle()


def _carried(batch: list[Item]) -> int:
    return sum(item.size for item in batch if item.data is not None or item.temporary)


def _take(items: Iterator[Item], most: int) -> list[Item]:
    """The next batch. However slow a remote store is, a batch has enough of its files for downloads to overlap."""
    batch = []
    carried = 0
    for item in items:
        batch.append(item)
        if item.data is not None or item.temporary:
            carried += item.size
        if len(batch) >= max(most, DOWNLOADS * is_fetched_whole(item)) or carried > _CARRIED_BYTES // 8:
            break
    return batch


class LocalPool(Pool):
    pace = 0.1
    largest_batch = 256
    batches_per_worker = 10  # so that workers have enough to do while the driver waits for a commit

    def __init__(self, workers: int | None = None) -> None:
        check_platform()
        self.workers = workers or usable_cpus()
        self._threads = ThreadPoolExecutor(self.workers)
        self._crew = Crew()

    def submit(self, job: Job, task: str, items: list[Item], seconds: float) -> Pending:
        return self._threads.submit(self._crew.run, job, task, items, seconds)

    def warm_up(self) -> None:
        self._crew.server()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._crew.stop()
        self._threads.shutdown()
        self._crew.hang_up()
