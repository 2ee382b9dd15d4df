"""The memory and the CPUs that this process may use, within the limits of its container or batch job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dicomprep.errors import DicomprepError
from dicomprep.text import byte_size

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
#: In versions 2 and 1: the files of the limit and of the usage, and the statistic of the files that can be dropped.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def free_memory() -> int:
    """The bytes of RAM that are still available."""
    import psutil

    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit, usage, droppable in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                most = int((group / limit).read_text())
                free = min(free, most)
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                used = int((group / usage).read_text()) - sum(int(statistics.get(name, 0)) for name in droppable)
                free = min(free, max(most - used, 0))
    return free


def check_memory(size: int, what: str, mend: str, free: int | None = None, where: str = "memory") -> None:
    """Raise if `size` bytes don't fit in RAM, or in what is `free` elsewhere.

    The message begins with `what` needs them, and ends with the `mend`.
    """
    free = free_memory() if free is None else free
    if size > free:
        raise DicomprepError(f"{what} needs {byte_size(size)} of {where}, and {byte_size(free)} is free. {mend}")


def usable_cpus() -> int:
    """The CPUs that this process may run on."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of all above it, in both versions."""
    try:
        lines = MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))
