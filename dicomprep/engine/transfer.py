"""Moving planes and small arrays between the host and a device, without waiting for the device."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine.sources import ArraySource, in_order
from dicomprep.engine.threads import in_parallel
from dicomprep.engine.words import to_words, word_dtype
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import pointer
from dicomprep.pixels.planes import Planes

CPU = torch.device("cpu")
_ALIGNMENT = 16  # bytes; enough for any dtype, and for Triton's wide loads
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Empty RAM for values on their way to or from `device`: pinned, if that is a CUDA device.

    torch hands pinned memory out again only once the copy that uses it has finished.
    """
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=CPU)
    with torch.cuda.device(device):  # or pinning opens a context on the thread's default GPU
        return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)


def send(buffer: Tensor, device: torch.device) -> Tensor:
    """Start copying a `host_buffer` to the device. Every upload goes through here."""
    return buffer.to(device, non_blocking=device.type == "cuda")


def upload(arrays: Sequence[NDArray], device: torch.device) -> list[Tensor]:
    """Copy arrays to a device, packed into one transfer."""
    sizes = []  # of each array, and of the gap after it
    for array in arrays:
        sizes += [array.nbytes, -array.nbytes % _ALIGNMENT]
    buffer = host_buffer([sum(sizes)], torch.uint8, device)
    room = buffer.numpy()
    start = 0
    for array, gap in zip(arrays, sizes[1::2], strict=True):
        np.ndarray(array.shape, array.dtype, room, start)[...] = array
        start += array.nbytes + gap
    # "Unsafe" parts don't share a version counter, so changing one in place doesn't upset autograd about another.
    parts = send(buffer, device).unsafe_split_with_sizes(sizes)[::2]
    tensors = []
    for part, array in zip(parts, arrays, strict=True):
        tensor = part.view(_DTYPES[array.dtype])
        tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
    return tensors


class Parcel:
    """Arrays, such as rewards, that travel to the device in the same upload as the renderer's own table."""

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
        if device == CPU or not self._arrays:
            return list(map(torch.from_numpy, self._arrays))
        return upload(self._arrays, device)


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has no bfloat16
        self._buffer = host_buffer(tensor.shape, dtype, tensor.device)
        to_words(self._buffer).copy_(to_words(tensor.detach().to(dtype)), non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> NDArray:
        """The values. This waits only for the work that was queued before the download began."""
        if self._arrived:
            self._arrived.synchronize()
        return self._buffer.numpy()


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
    if device == CPU:
        return torch.from_numpy(_copy_into(np.empty(shape, np.uint8 if planes.itemsize == 1 else np.int16), planes))
    buffer = host_buffer(shape, word_dtype(planes.itemsize), device)
    _copy_into(buffer.numpy(), planes)
    return send(buffer, device)


def _gather_on_device(planes: Planes) -> Tensor:
    blocks = [to_words(block).view(-1, *planes.shape) for block in cast(Sequence[Tensor], planes.memory)]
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


def _copy_into(out: NDArray, planes: Planes) -> NDArray:
    addresses = planes.addresses.ravel()
    in_parallel(partial(_copy, addresses, out), len(addresses), out.nbytes // 4)
    return out


@kernel(nogil=True)
def _copy(addresses: NDArray[np.int64], out: NDArray, start: int, stop: int) -> None:
    size = out.shape[-2] * out.shape[-1] * out.itemsize
    for i in range(start, stop):
        source = carray(pointer(addresses[i], np.uint8(0)), size)
        target = carray(pointer(np.int64(out.ctypes.data) + i * size, np.uint8(0)), size)
        for x in range(size):
            target[x] = source[x]
