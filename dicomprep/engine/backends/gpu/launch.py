"""Launching a Triton kernel without the time that Triton's own launch takes."""

from collections.abc import Callable, Hashable

import torch
import triton
from torch import Tensor

from dicomprep.engine import devices


class Launch:
    """A kernel, with those of its arguments that are the same for every batch of one kind.

    Triton's own launch inspects every argument to find the compiled kernel, which takes longer than a small batch does.
    So the compiled kernels are kept here, by all else that Triton compiles them for: the GPU, the output's dtype, and
    whether the pointers are multiples of 16. A table's pointer always is, and Triton ignores `lines` and `columns`.
    """

    def __init__(self, kernel: triton.JITFunction, programs: int, arguments: dict[str, object]) -> None:
        self.kernel = kernel
        self.programs = programs  #: for each sample
        self.arguments = arguments
        self._in_order = [arguments[name] for name in kernel.arg_names[-len(arguments) :]]
        self._runners: dict[Hashable, Callable[..., object]] = {}

    def start(self, pool: Tensor, table: Tensor, out: Tensor, lines: int, columns: int, stream: int) -> None:
        """Queue the kernel on a stream of the current GPU, which is given by its handle."""
        arguments = pool, table, out, lines, columns, *self._in_order
        key = out.device, out.dtype, out.shape[0], out.data_ptr() % 16, pool is table or not pool.data_ptr() % 16
        if key not in self._runners:
            grid = out.shape[0] * self.programs, 1, 1
            compiled = self.kernel.warmup(*arguments, grid=grid)
            if compiled is None or torch.version.hip:  # the interpreter; and ROCm, which compiles for more
                self.kernel[grid](*arguments)
                return
            self._runners[key] = compiled[grid]
        self._runners[key](*arguments, stream=stream)

    def queue(self, pool: Tensor, table: Tensor, out: Tensor, lines: int, columns: int) -> devices.Stream:
        """Queue the kernel on the current stream of the output's GPU, and return that stream."""
        stream = devices.current_stream(out.device)
        if devices.is_one_of_several(out.device):
            with devices.using(out.device):
                self.start(pool, table, out, lines, columns, stream.cuda_stream)
        else:
            self.start(pool, table, out, lines, columns, stream.cuda_stream)
        return stream
