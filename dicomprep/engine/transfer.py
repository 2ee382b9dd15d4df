"""Moving planes and small arrays between the host and a device, without waiting for the device."""

from collections.abc import Sequence
from functools import cache, partial
from operator import attrgetter

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine import devices
from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import as_int16
from dicomprep.engine.pinned import PinnedLayout, layout_of
from dicomprep.engine.sources import ArraySource, in_order
from dicomprep.engine.threads import in_parallel
from dicomprep.jit import kernel
from dicomprep.pixels.intrinsics import pointer
from dicomprep.pixels.planes import Planes
from dicomprep.pixels.tiles import TiledPlanes

_PIXEL_TYPES: dict[int, np.dtype] = {1: np.dtype(np.uint8), 2: np.dtype(np.int16)}
_TILED_MULTIPLE = 1 << 16  # of the length of tiled planes that are uploaded, so that pinned buffers serve again
#: The shape and the dtype of an array.
form_of = attrgetter("shape", "dtype")


class Destination:
    """Contiguous tensors that uploads fill again and again. If one upload has made them, one copy refills them all."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._layout: PinnedLayout | None = None
        self._found: tuple[Tensor, list[Tensor]] | None = None

    def block_in(self, layout: PinnedLayout) -> tuple[Tensor, list[Tensor]] | None:
        """Their block and all its tensors, if they are the last arrays of one of this layout."""
        if layout is not self._layout:
            block = layout.block_of(self.tensors)
            self._found = None if block is None else (block, layout.split(block)[: -len(self.tensors)] + self.tensors)
            self._layout = layout
        return self._found


def upload(arrays: Sequence[NDArray], device: torch.device, into: Destination | None = None) -> list[Tensor]:
    """Copy arrays to a device: to a GPU in one transfer. On the CPU, the tensors share the arrays' memory.

    Args:
        arrays: Of any shapes and dtypes.
        device: Where they go.
        into: Tensors for the last arrays to fill, in place of new ones. Their shapes and dtypes must fit.
    """
    if arrays and devices.is_cuda(device):
        layout = layout_of(device, tuple(map(form_of, arrays)))
        buffer = layout.take()
        for room, array in zip(buffer.arrays, arrays, strict=True):
            room[...] = array
        if into and (found := into.block_in(layout)):
            layout.send(buffer, found[0], buffer.bytes)
            return found[1]
        tensors = layout.send_as_new(buffer)
    elif device == CPU:
        tensors = [*map(torch.from_numpy, arrays)]
    else:
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
    if into:
        with torch.inference_mode():  # the only mode in which tensors of either mode may be written
            for place, tensor in enumerate(into.tensors, len(arrays) - len(into.tensors)):
                tensors[place] = tensor.copy_(tensors[place])
    return tensors


def overwrite(target: Tensor, array: NDArray) -> None:
    """Copy an array straight into a tensor of its shape and dtype, which may be part of a larger one."""
    if not devices.is_cuda(target.device):
        target.copy_(torch.from_numpy(array))
        return
    layout = layout_of(target.device, (form_of(array),))
    buffer = layout.take()
    buffer.arrays[0][...] = array
    layout.send(buffer, target, layout.first_tensor(buffer))


def upload_by_dtype(arrays: Sequence[NDArray], device: torch.device) -> list[Tensor]:
    """Move arrays to a device, in one transfer for each dtype, so that `record_stream` works on each tensor."""
    tensors: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        places = [place for place, array in enumerate(arrays) if array.dtype == dtype]
        tensors.update(zip(places, upload([arrays[place] for place in places], device), strict=True))
    return [tensors[place] for place in range(len(arrays))]


class DeviceUpload:
    """Arrays, such as rewards, that travel to the device along with the renderer's own table.

    Args:
        arrays: They must be nobody else's, since on the CPU the tensors share their memory.
        into: A tensor for each of them to fill.
    """

    def __init__(self, arrays: Sequence[NDArray], into: Destination | None = None) -> None:
        self._arrays = arrays
        self._into = into
        self.tensors: list[Tensor] | None = None  #: the arrays on the device, once they are sent

    def send_with(self, table: NDArray, device: torch.device) -> Tensor:
        """Upload the arrays together with a back end's table, and return that table."""
        sent, *self.tensors = upload([table, *self._arrays], device, self._into)
        return sent

    def send(self, device: torch.device) -> list[Tensor]:
        """Upload the arrays by themselves, since no back end has taken them along."""
        return upload(self._arrays, device, self._into)


class Download:
    """A tensor on its way to the host, with the values that it has at this point of its stream."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        if tensor.dtype == torch.bfloat16:  # which NumPy lacks
            tensor = tensor.float()
        self._layout: PinnedLayout | None = None
        if not devices.is_cuda(tensor.device):
            self._values = as_int16(tensor).cpu().view(tensor.dtype).numpy().copy()
            return
        self._layout = layout = layout_of(tensor.device, ((tuple(tensor.shape), _in_numpy(tensor.dtype)),))
        self._buffer = buffer = layout.take()
        layout.first_tensor(buffer).copy_(as_int16(tensor), non_blocking=True)
        buffer.copied.record(devices.current_stream(tensor.device))

    def wait(self) -> NDArray:
        """The values. This waits only for the work that was queued before the download began."""
        if self._layout:
            self._buffer.copied.synchronize()
            self._values = self._buffer.arrays[0].copy()
            self._layout.give_back(self._buffer)
            self._layout = None
        return self._values


@cache
def _in_numpy(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device=CPU).numpy().dtype


def device_of(planes: Planes) -> torch.device:
    return CPU if planes.in_ram else planes.memory[0].device


def move(planes: Planes, device: torch.device) -> Planes:
    """The same planes on `device`, copied only if they lie elsewhere."""
    if device_of(planes) == device:
        return planes
    if planes.addresses.ndim > 1:
        return ArraySource(gather(planes, device)).locate(in_order(*planes.addresses.shape))
    distinct, numbers = np.unique(planes.addresses, return_inverse=True)  # the slices of stacks, which often repeat
    return ArraySource(gather(planes._replace(addresses=distinct), device)).locate(numbers)


def move_tiled(planes: TiledPlanes, device: torch.device) -> TiledPlanes:
    """The same tiled planes in a tensor on `device`, copied only if they lie elsewhere."""
    if isinstance(planes.data, Tensor):
        devices.keep_for(devices.current_stream(planes.data.device), [planes.data])
        return planes._replace(data=planes.data.to(device))
    if device != CPU:
        planes = planes.compacted(_TILED_MULTIPLE)
    return planes._replace(data=upload([planes.data], device)[0])


def gather(planes: Planes, device: torch.device) -> Tensor:
    """The planes as one tensor of words on `device`, of shape (*addresses.shape, H, W).

    It is a copy, unless the planes were packed on that device already.
    """
    shape = (*planes.addresses.shape, *planes.shape)
    if not planes.in_ram:
        return _gather_on_device(planes).view(shape).to(device)
    dtype = _PIXEL_TYPES[planes.itemsize]
    if not devices.is_cuda(device):
        pixels = np.empty(shape, dtype)  # NumPy asks for huge pages, which torch doesn't
        _collect(planes, pixels)
        return torch.from_numpy(pixels) if device == CPU else torch.from_numpy(pixels).to(device)
    layout = layout_of(device, ((shape, dtype),))
    buffer = layout.take()
    _collect(planes, buffer.arrays[0])
    return layout.send_as_new(buffer)[0]


def _collect(planes: Planes, pixels: NDArray) -> None:
    """Copy planes that lie in RAM into one array."""
    addresses = planes.addresses.ravel()
    in_parallel(partial(_copy, addresses, pixels), addresses.size, pixels.nbytes // 4)


def _gather_on_device(planes: Planes) -> Tensor:
    devices.keep_for(devices.current_stream(device_of(planes)), planes.memory)
    blocks = [as_int16(block).view(-1, *planes.shape) for block in planes.memory]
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
