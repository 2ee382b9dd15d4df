"""Devices, and whether something will fit on them."""

import torch

from dicomprep import machine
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
    """The memory that is free on a device, or None where that can't be known."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type != "cpu":
        return None
    return machine.free_memory()


def check_room(size: int, device: torch.device, what: str, mend: str) -> None:
    """Raise if `size` bytes don't fit. The message begins with `what` needs them, and ends with the `mend`."""
    if (free := free_bytes(device)) is not None and size > free:
        where = "memory" if device.type == "cpu" else f"memory on {device}"
        raise DicomprepError(f"{what} needs {byte_size(size)} of {where}, and {byte_size(free)} is free. {mend}")
