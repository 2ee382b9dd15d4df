"""Devices, and whether something will fit on them."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.text import byte_size


def as_device(device: torch.device | str) -> torch.device:
    """A device that exists, with its index filled in. "auto" is CUDA where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(f"The device {str(device)!r} is not available: {cause(error)[:120]}. Use 'cpu'.") from error


def free_bytes(device: torch.device) -> int | None:
    """None where it can't be known."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type != "cpu":
        return None
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def check_room(size: int, device: torch.device, what: str, mend: str) -> None:
    if (free := free_bytes(device)) is not None and size > free:
        where = "memory" if device.type == "cpu" else f"memory on {device}"
        raise DicomprepError(f"{what} needs {byte_size(size)} of {where}, and {byte_size(free)} is free. {mend}")
