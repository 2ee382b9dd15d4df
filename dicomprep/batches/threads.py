"""Splitting a loop over threads. The kernels release the GIL.

numba's own parallel loops are unsafe after a fork, and when two threads call at once.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

_WORTH_A_THREAD = 1 << 19  # values read or written


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """By process, since threads don't survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "dicomprep")


def in_parallel(loop: Callable[[int, int], None], count: int, work: int) -> None:
    """Call `loop(start, stop)` over `count` items that are `work` in all, on up to torch's number of threads."""
    if work < 2 * _WORTH_A_THREAD or (shares := min(torch.get_num_threads(), count, work // _WORTH_A_THREAD)) < 2:
        return loop(0, count)
    bounds = [count * share // shares for share in range(shares + 1)]
    futures = [_helpers(os.getpid()).submit(loop, *bounds[i : i + 2]) for i in range(1, shares)]
    try:
        loop(0, bounds[1])
    finally:
        wait(futures)
    for future in futures:
        future.result()
