"""Moving planes and small arrays between the host and a device, without waiting for the device."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine import devices
from dicomprep.engine.integers import as_int16
from dicomprep.engine.sources import ArraySource, in_order
from dicomprep.engine.threads import in_parallel
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import pointer
from dicomprep.pixels.planes import Planes

CPU = torch.device("cpu")
_PIXEL_TYPES: dict[int, np.dtype] = {1: np.dtype(np.uint8), 2: np.dtype(np.int16)}


def host_buffer(shape: int | tuple[int, ...], dtype: np.dtype, device: torch.device) -> tuple[Tensor, NDArray]:
    """Empty RAM for values on their way to or from `device`, as a tensor and as an array. For CUDA it is pinned.

    torch hands pinned memory out again only once the copy that uses it has finished.
    """
    if device.type != "cuda":
        array = np.empty(shape, dtype)  # NumPy asks for huge pages, which torch doesn't
        return torch.from_numpy(array), array
    with devices.using(device):
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=CPU, pin_memory=True)
    return tensor, tensor.numpy()


def send(buffer: Tensor, device: torch.device) -> Tensor:
    """Start copying a `host_buffer` to the device. Every upload goes through here."""
    return buffer if device == CPU else buffer.to(device, non_blocking=device.type == "cuda")


def upload(arrays: Sequence[NDArray], device: torch.device) -> list[Tensor]:
    """Copy arrays to a device, in one transfer for each dtype. `torch.save` refuses one memory under several."""
    places_by_dtype: dict[np.dtype, list[int]] = {}
    for place, array in enumerate(arrays):
        places_by_dtype.setdefault(array.dtype, []).append(place)
    tensors = {}
    for dtype, places in places_by_dtype.items():
        alike = [arrays[place] for place in places]
        sizes = [array.size for array in alike]
        buffer, room = host_buffer(sum(sizes), dtype, device)
        np.concatenate(alike, axis=None, out=room)
        sent = send(buffer, device)
        # "Unsafe" parts don't share a version counter, so changing one in place doesn't upset autograd about another.
        parts = sent.unsafe_split_with_sizes(sizes) if len(sizes) > 1 else [sent]
        for place, array, part in zip(places, alike, parts, strict=True):
            tensors[place] = part if array.ndim == 1 else part.view(array.shape)
    return [tensors[place] for place in range(len(arrays))]


class Upload:
    """Arrays, such as rewards, that travel to the device along with the renderer's own table.

    They must be nobody else's, since on the CPU the tensors share their memory.
    """

    def __init__(self, arrays: Sequence[NDArray] = ()) -> None:
        self._arrays = arrays
        self._tensors: list[Tensor] | None = None

    def send_with(self, table: NDArray, device: torch.device) -> Tensor:
        """Upload the arrays together with a back end's table, and return that table."""
        sent, *self._tensors = upload([table, *self._arrays], device)
        return sent

    def receive(self, device: torch.device) -> list[Tensor]:
        """The arrays as tensors on the device. They are uploaded now if no back end has taken them along."""
        if self._tensors is not None:
            return self._tensors
        return list(map(torch.from_numpy, self._arrays)) if device == CPU else upload(self._arrays, device)


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has no bfloat16
        in_numpy = torch.empty(0, dtype=dtype, device=CPU).numpy().dtype
        buffer, self._values = host_buffer(tuple(tensor.shape), in_numpy, tensor.device)
        as_int16(buffer).copy_(as_int16(tensor.detach().to(dtype)), non_blocking=tensor.is_cuda)
        self._arrived = devices.current_stream(tensor.device).record_event()

    def wait(self) -> NDArray:
        """The values. This waits only for the work that was queued before the download began."""
        if self._arrived:
            self._arrived.synchronize()
        return self._values


def device_of(planes: Planes) -> torch.device:
    return CPU if planes.in_ram else cast(Tensor, planes.memory[0]).device


def move(planes: Planes, device: torch.device) -> Planes:
    """The same planes on `device`, copied only if they lie elsewhere."""
    if device_of(planes) == device:
        return planes
    if planes.addresses.ndim > 1:
        return ArraySource(gather(planes, device)).locate(in_order(*planes.addresses.shape))
    distinct, numbers = np.unique(planes.addresses, return_inverse=True)  # the slices of stacks, which often repeat
    return ArraySource(gather(planes._replace(addresses=distinct), device)).locate(numbers)


def gather(planes: Planes, device: torch.device) -> Tensor:
    """The planes as one tensor of words on `device`, of shape (*addresses.shape, H, W).

    It is a copy, unless the planes were packed on that device already.
    """
    shape = (*planes.addresses.shape, *planes.shape)
    if not planes.in_ram:
        return _gather_on_device(planes).view(shape).to(device)
    buffer, pixels = host_buffer(shape, _PIXEL_TYPES[planes.itemsize], device)
    addresses = planes.addresses.ravel()
    in_parallel(partial(_copy, addresses, pixels), len(addresses), pixels.nbytes // 4)
    return send(buffer, device)


def _gather_on_device(planes: Planes) -> Tensor:
    devices.keep_for_current(planes.memory)
    blocks = [as_int16(block).view(-1, *planes.shape) for block in cast(Sequence[Tensor], planes.memory)]
    if planes.packed:
        return blocks[0]
    addresses = planes.addresses.ravel()
    words = blocks[0].new_empty((len(addresses), *planes.shape))
    for block in blocks:
        places = (addresses - block.data_ptr()) // planes.plane_bytes
        inside = np.flatnonzero((places >= 0) & (places < len(block)))
        if inside.size:
            targets, sources = upload([inside, places[inside]], block.device)
            words.index_copy_(0, targets, block.index_select(0, sources))
    return words


@kernel(nogil=True)
def _copy(addresses: NDArray[np.int64], out: NDArray, start: int, stop: int) -> None:
    size = out.shape[-2] * out.shape[-1] * out.itemsize
    for i in range(start, stop):
        source = carray(pointer(addresses[i], np.uint8(0)), size)
        target = carray(pointer(np.int64(out.ctypes.data) + i * size, np.uint8(0)), size)
        for x in range(size):
            target[x] = source[x]
