"""A worker process: it takes batches of items from the driver, and answers with their outcomes."""

import ctypes
import pickle
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile

import numpy as np

from dicomprep.cache.shards import ShardWriter
from dicomprep.errors import Skip
from dicomprep.pipeline.workers.imports import quickly
from dicomprep.pipeline.workers.jobs import DOWNLOADS, Outcome
from dicomprep.pipeline.workers.staged import start_staging
from dicomprep.readers.blame import internal_error
from dicomprep.sources.items import Item
from dicomprep.sources.opener import is_fetched_whole

# pydicom and numba look for these, and where they are installed that adds half a second to the start.
_UNWANTED = ("scipy", "cffi", "requests", "tqdm", "PIL", "gdcm", "pylibjpeg", "openjpeg", "libjpeg", "jpeg_ls")
with quickly(without=_UNWANTED):
    from dicomprep.pipeline.workers.shortcut import Shortcut
    from dicomprep.pipeline.workers.tasks import Tasks
    from dicomprep.readers.header.scan import scan

    scan(bytes(128) + b"DICM")  # compiled now, on a first run, and not while the alarm is set

_PR_SET_PDEATHSIG = 1
_downloaders = ThreadPoolExecutor(DOWNLOADS)  # they last, since some stores keep a connection for each thread


def run_batch(shortcut: Shortcut, task: str, items: list[Item], seconds: float) -> list[Outcome]:
    """The outcomes of as many of the items as fit in `seconds`, and of one at least."""
    tasks = shortcut.tasks
    job = tasks.job
    in_time = _downloaded(tasks, items, time.monotonic() + seconds)
    if task != "convert":
        return [_outcome(getattr(tasks, task), item) for item in in_time]
    staged: ShardWriter | None = None

    def store(plane: np.ndarray) -> int:
        nonlocal staged
        staged = staged or start_staging(job)
        return staged.append(plane.data)

    try:
        outcomes = list(shortcut.convert(in_time, store, partial(_outcome, partial(tasks.convert, store=store))))
        part = staged.flush(durable=job.adopt) if staged else None
    finally:
        if staged:
            staged.close()
    for outcome in outcomes:
        outcome.staged = part
    return outcomes


def _outcome(action: Callable[[Item], Outcome], item: Item) -> Outcome:
    try:
        return action(item)
    except Skip as skip:
        return Outcome(Skip(skip.reason, skip.detail))
    except OSError:  # reading errors are skips by now, so this is the cache's disk
        raise
    except Exception as error:
        return Outcome(internal_error(error))
    finally:
        item.data = None


def _downloaded(tasks: Tasks, items: list[Item], deadline: float) -> Iterator[Item]:
    """The items in order until the deadline, with remote ones fetched ahead on threads. None is fetched in vain."""

    def download(item: Item) -> Item:
        try:
            item.data = tasks.opener.fetch(item)
        except Skip as skip:
            item.skip = skip
        return item

    in_time = takewhile(lambda item: item is items[0] or time.monotonic() < deadline, items)
    if not any(map(is_fetched_whole, items)):
        yield from in_time
        return
    ahead: deque[Future[Item]] = deque()
    for item in in_time:
        ahead.append(_downloaders.submit(download, item))
        if len(ahead) >= DOWNLOADS:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


def serve(channel: socket.socket) -> None:
    """Answer batches until the driver hangs up."""
    if sys.platform == "linux":  # elsewhere, a worker that outlives its fork server ends after its batch
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process, even where a decoder holds the GIL
    driver = channel.makefile("rwb")
    shortcut: Shortcut | None = None
    answer: object = "ready"
    while True:
        pickle.dump(answer, driver)
        driver.flush()
        try:
            job, task, items, seconds = pickle.load(driver)
        except EOFError:
            return
        if shortcut is None or shortcut.tasks.job != job:
            shortcut = Shortcut(Tasks(job, signal.alarm))
        try:
            answer = run_batch(shortcut, task, items, seconds)
        except OSError as error:
            answer = error
