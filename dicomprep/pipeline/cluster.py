"""The same work on a Dask cluster."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dicomprep.errors import DicomprepError, cause
from dicomprep.pipeline.pool import BatchOutcome, LocalPool, Pending, Pool
from dicomprep.pipeline.tasks import Job, Task

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 15


class DaskPool(Pool):
    """Each thread of each Dask worker supervises one worker process. Each batch becomes a shard."""

    pace = 4.0
    largest_batch = 2048
    batches_per_worker = 2
    workers = 2

    def __init__(self, client: "Client | str") -> None:
        self._owned = isinstance(client, str)
        self._name = os.urandom(8).hex()
        if isinstance(client, str):
            try:
                from distributed import Client

                client = Client(client, timeout=CONNECT_SECONDS, set_as_default=False)
            except ImportError as error:
                raise DicomprepError("A scheduler needs Dask. Install dicomprep with its dask extra.") from error
            except (OSError, ValueError) as error:
                raise DicomprepError(f"Can't reach the Dask scheduler {client}: {cause(error)}.") from error
        self._client = client
        self._closed = False
        self._submitted = 0

    def submit(self, job: Job, tasks: Sequence[Task], seconds: float) -> Pending:
        if self._submitted % 16 == 0:  # clusters grow and shrink
            self.workers = max(sum(self._client.nthreads().values()), 2)
        self._submitted += 1
        batch = _Parcel(self._name, job, tasks, seconds)
        return self._client.submit(
            batch.run, key=f"dicomprep-{self._name}-{self._submitted}", priority=-self._submitted
        )

    def _wait(self, future: Pending, idle: Callable[[], None]) -> BatchOutcome:
        while not future.done():  # a timeout on `result` can cancel an answer that is on its way, and Dask then fails
            time.sleep(0.02)
            idle()
        try:
            return future.result()
        except (DicomprepError, OSError):
            raise
        except Exception as error:
            raise DicomprepError(
                f"The Dask cluster failed: {type(error).__name__}: {cause(error)}. "
                "What was committed is safe, and the same command goes on from there."
            ) from error

    def close(self) -> None:
        if self._closed:
            return
        with suppress(Exception):  # the cluster may be gone
            self._client.run(_dismiss, self._name, on_error="ignore")
        if self._owned:
            self._client.close()
        self._closed = True


_pools: dict[str, LocalPool] = {}  # on a Dask worker, by run


class _Parcel:
    """A batch in a wrapper that Dask doesn't look into."""

    def __init__(self, name: str, job: Job, tasks: Sequence[Task], seconds: float) -> None:
        self._name = name
        self._job = job
        self._tasks = tasks
        self._seconds = seconds

    def run(self) -> BatchOutcome:
        job = self._job
        if job.adopt and not job.scratch.is_dir():
            raise DicomprepError(f"A Dask worker can't see {job.scratch.parent}. The cache must lie on shared storage.")
        return _pools.setdefault(self._name, LocalPool(1)).run(job, self._tasks, self._seconds)


def _dismiss(name: str) -> None:
    if pool := _pools.pop(name, None):
        pool.close()
