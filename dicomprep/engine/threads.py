"""Splitting a loop over threads. The kernels release the GIL.

After each of torch's operations its OpenMP threads spin for some milliseconds, and a thread of ours would have
to fight one of them for a core. So the main thread hands its loops to those very threads, where it can.
numba's own parallel loops are unsafe after a fork, and when two threads call at once.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch

_WORTH_A_THREAD = 1 << 19  # values read or written
_FORKED = 0x40  # Linux's PF_FORKNOEXEC
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft
_FIRST_PROCESS = os.getpid()
_this_thread = threading.local()
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def in_parallel(loop: Callable[[int, int], None], count: int, work: int) -> None:
    """Call `loop(start, stop)` over `count` items that are `work` in all, on up to torch's number of threads."""
    if work < 2 * _WORTH_A_THREAD:
        return loop(0, count)
    threads = torch.get_num_threads() // getattr(_this_thread, "one_of", 1)
    if (shares := min(threads, count, work // _WORTH_A_THREAD)) < 2:
        return loop(0, count)
    spans = list(pairwise(count * share // shares for share in range(shares + 1)))
    errors: list[BaseException] = []

    def take_spans(_: object = None) -> None:
        try:
            while span := _pop(spans):  # so the span of a thread that comes late goes to another
                loop(*span)
        except BaseException as error:  # nothing can be raised through OpenMP
            errors.append(error)

    # The team must be whole, or OpenMP ends its spare threads. Each takes the GIL, so most should have work.
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and 2 * shares >= threads and (runtime := openmp_runtime(os.getpid())):
        callback = _Callback(take_spans)
        try:  # this thread stays out of the callback, where a Ctrl-C would be lost
            runtime.GOMP_parallel_start(callback, None, threads)
            take_spans()
        finally:
            runtime.GOMP_parallel_end()
    else:
        helpers = []
        try:
            with suppress(RuntimeError):  # no thread takes work once the main one has ended
                helpers += [_helpers(os.getpid()).submit(take_spans) for _ in range(shares - 1)]
            take_spans()
        finally:
            wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[0]


def side_by_side(most: int, name: str) -> ThreadPoolExecutor:
    """Threads that share torch's number among them. Whole tasks side by side wait less than the parts of one."""
    count = max(1, min(most, torch.get_num_threads()))
    return ThreadPoolExecutor(count, name, setattr, (_this_thread, "one_of", count))


def _pop(spans: list[tuple[int, int]]) -> tuple[int, int] | None:
    try:
        return spans.pop()
    except IndexError:
        return None


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """By process, since threads don't survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "dicomprep")


@cache
def openmp_runtime(process: int) -> ctypes.CDLL | None:
    """The OpenMP runtime that torch links to. None after a fork, when it would wait for ever for its lost threads."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        runtime = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD)  # noqa: SLF001
        runtime.GOMP_parallel_start.argtypes = [_Callback, ctypes.c_void_p, ctypes.c_uint]
        end_threads = partial(runtime.omp_pause_resource_all, _SOFT_PAUSE)
    except (OSError, AttributeError):
        return None
    if flags & _FORKED or process != _FIRST_PROCESS:
        return None
    os.register_at_fork(before=end_threads)  # or torch itself would wait for them in the child
    return runtime
