"""A stand-in for CUDA, so that the Python of the GPU's path runs, and can be counted, on any machine.

Inside `standing_in`, the device "cpu" plays the GPU and every tensor counts as lying there. Arrays are the host's.
Kernels run at once, but copies to and from pinned memory stay under way for a while, as they do on a busy GPU.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import dicomprep.replay.buffer  # noqa: F401, so that all modules that name the CPU are loaded
from dicomprep.engine import devices, pinned

_HOST = torch.device("cpu", 1)


class Stream:
    """`past` holds the work that is sure to be over before the next on this stream begins."""

    def __init__(self, gpu: "Gpu") -> None:
        self.gpu = gpu
        self.cuda_stream = id(self)
        self.past: set[object] = set()

    def record_event(self) -> "Event":
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        self.past |= event.past


class Event:
    def record(self, stream: Stream) -> None:
        self._gpu = stream.gpu
        self.past = frozenset(stream.past)

    def query(self) -> bool:
        assert not self._gpu.is_capturing, "CUDA refuses a query during a capture"
        with self._gpu.lock:
            return self.past.isdisjoint(self._gpu.copies)

    def synchronize(self) -> None:
        with self._gpu.lock:
            while not self.query():
                self._gpu.waits += 1
                self._gpu.finish_a_copy()


class Gpu:
    """The state of the stand-in.

    Args:
        lag: A copy finishes once this many later ones are queued, or when the host waits for it.
    """

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self.lock = threading.RLock()  #: over `copies`, so that no thread takes a copy for finished while it ends
        self._default_stream = Stream(self)
        self._thread = threading.local()
        self.is_capturing = False
        self.copies: deque[Callable[[], None]] = deque()  #: for each that is under way, what happens at its end
        self.captured: list[Callable[[], None]] = []  #: the same for those in a graph, which never end for good
        self.pinned: dict[int, Tensor] = {}  #: all pinned memory that was ever made, by its address
        self.uploads = 0
        self.waits = 0

    @property
    def current(self) -> Stream:
        """The current stream. As in CUDA, each thread has its own."""
        return getattr(self._thread, "stream", self._default_stream)

    @current.setter
    def current(self, stream: Stream) -> None:
        self._thread.stream = stream

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        before = self.current
        self.current = stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    def finish_a_copy(self) -> None:
        self.copies.popleft()()

    def pinned_bytes(self, size: int, device: torch.device) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8)
        self.pinned[memory.data_ptr()] = memory
        return memory

    def copy_(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if not non_blocking:
            return torch._C.TensorBase.copy_(target, source)
        values = source.clone()
        if source.untyped_storage().data_ptr() in self.pinned:
            self.uploads += 1
            torch._C.TensorBase.copy_(target, values)

            def finish() -> None:
                assert torch.equal(source, values), "A pinned buffer was written before its copy had finished."
        else:
            assert target.untyped_storage().data_ptr() in self.pinned

            def finish() -> None:
                torch._C.TensorBase.copy_(target, values)

        with self.lock:
            (self.captured if self.is_capturing else self.copies).append(finish)
            self.current.past.add(finish)
            while len(self.copies) > self.lag:
                self.finish_a_copy()
        return target


@contextmanager
def standing_in(lag: int = 5) -> Iterator[Gpu]:
    """A block in which dicomprep takes the device "cpu" for a GPU. At its end, all copies must finish well."""
    gpu = Gpu(lag)
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: gpu.is_capturing,
        device_count=lambda: 1,
        current_stream=lambda device: gpu.current,
        Event=Event,
        Stream=lambda device: Stream(gpu),
        stream=gpu.on,
    )
    in_devices = {
        "cuda": cuda,
        "is_cuda": cache(lambda device: device != _HOST),
        "pinned_bytes": gpu.pinned_bytes,
        "_stream_handle": lambda index: gpu.current.cuda_stream,
    }
    in_tensors = {"is_cpu": False, "record_stream": lambda *_: None, "copy_": lambda *a, **k: gpu.copy_(*a, **k)}
    modules = [module for name, module in sys.modules.items() if name.startswith("dicomprep.")]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(devices, **in_devices))
        patches.enter_context(mock.patch.multiple(Tensor, **in_tensors))
        for module in modules:
            if "CPU" in vars(module):
                patches.enter_context(mock.patch.object(module, "CPU", _HOST))
        for remembering in (pinned.layout_of, devices._stream_of, devices._side_stream, devices.is_one_of_several):
            remembering.cache_clear()
            patches.callback(remembering.cache_clear)
        yield gpu
        for finish in (*gpu.copies, *gpu.captured):
            finish()


@contextmanager
def triton_driver() -> Iterator[list[tuple]]:
    """A block in which Triton compiles for an H100, and runs nothing. It yields the list of what is launched."""
    import triton
    from triton.backends.compiler import GPUTarget

    from dicomprep.engine import backends, renderer
    from dicomprep.engine.backends.gpu import images, masks, scores

    launches: list[tuple] = []
    utils = SimpleNamespace(
        load_binary=lambda name, cubin, *_: (None, cubin, 0, 0, 1024),  # the function is named by its machine code
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: devices._stream_handle(device),
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: lambda *arguments: launches.append(arguments),
        utils=utils,
    )
    checks = "_compare", "_compare_masks", "_compare_scores"
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", _loaded_once()),
        mock.patch.object(backends, "choose", cache(lambda name, device: "triton")),
        mock.patch.multiple(renderer, _trusted=set(), **dict.fromkeys(checks, _unchecked)),
        mock.patch.object(images, "_kept", {}),
    ):
        try:
            yield launches
        finally:
            for value in (value for module in (images, masks, scores) for value in vars(module).values()):
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
                elif isinstance(value, triton.JITFunction):
                    value.device_caches.clear()


def _unchecked(*given: Any) -> bool:
    """In place of a first-use check, which no kernel that is only recorded would pass."""
    given[-1]()
    return True


def _loaded_once() -> Callable:
    """Triton loads a kernel until it has a module, and unloads a module with the driver, which is gone by then."""
    import triton

    load = triton.compiler.CompiledKernel._init_handles
    return lambda kernel: kernel.function or load(kernel)
