"""The renderer: a plane source and a plan in, a batch out.

Kernels that are compiled on the user's machine are checked on first use, with plain torch to fall back on. Triton needs
a recent GPU and a C compiler, which slim containers lack, and it compiles each kind of batch anew. So each kind is
trusted, or given up, by itself.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dicomprep.engine import backends, devices
from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import as_int16
from dicomprep.engine.plan import Plan
from dicomprep.engine.recycling import Recycler
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import DeviceUpload
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.pixels.planes import Planes

_TRIES = 3  # failures in a row after which a kind of batch stays with plain torch
_TOLERANCE = 4e-3  # on the scale 0..1: one level of uint8
_trusted: set[Hashable] = set()
_failures: Counter[Hashable] = Counter()


class Output(NamedTuple):
    """Where a batch goes, in what form, and which back end makes it."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    backend: str = "auto"


class Renderer:
    """Carries plans out. It may be shared among threads, and it keeps the memory of dropped CPU batches to use again.

    Examples:
        >>> tones = np.array([[[1 / 255, 0, 1, 0]]], np.float32)  # one channel, on the scale 0..1
        >>> plan = Plan(np.array([[3], [5]]), cache.recipe.shape, tones)
        >>> Renderer().render(cache, plan, Output()).shape
        torch.Size([2, 1, 224, 224])
    """

    def __init__(self) -> None:
        self._recycler = Recycler()

    def render(
        self,
        source: PlaneSource,
        plan: Plan,
        output: Output,
        out: Tensor | None = None,
        along: DeviceUpload | None = None,
    ) -> Tensor:
        """Make a batch.

        Args:
            source: Where the plan's planes are.
            plan: What to make of them.
            output: The batch's device and form.
            out: A tensor to fill instead of a new one.
            along: Arrays to take along to the device.
        """
        shape = plan.shape
        if out is None:
            out = self._allocate(shape, output)
        else:
            check_out(out, shape, output.dtype, output.device)
            increment_version(out)  # the kernels write behind autograd's back
        if 0 in shape:
            return out
        name = backends.choose(output.backend, output.device)
        if name == "cpu" and output.dtype != torch.float32:  # numba has no half floats
            return fill(out, self.render(source, plan, output._replace(dtype=torch.float32)))
        planes = source.locate(plan.planes)
        if planes.in_ram and output.device != CPU:
            devices.refuse_capture("A batch of planes that lie in RAM", "Keep them on the GPU, as dp.Resident does.")
        if name in backends.CHECKED:
            run_checked(name, source, planes, plan, out, along, required=output.backend != "auto")
        else:
            backends.load(name).run(planes, plan, out, along)
        return out

    def _allocate(self, shape: tuple[int, ...], output: Output) -> Tensor:
        stored = (shape[0], *shape[2:], shape[1]) if output.channels_last else shape
        if output.device == CPU:
            out = self._recycler.empty(stored, output.dtype)
        else:
            out = torch.empty(stored, dtype=output.dtype, device=output.device)
        return out.movedim(-1, 1).detach() if output.channels_last else out


class OutError(SettingError):
    """What was given as `out` can't hold the result."""


def check_out(
    out: object,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    name: str = "out",
    channels_last: bool = True,
) -> None:
    """Raise unless `out` can be filled with a result of this form. It must be contiguous, or else `channels_last`."""
    fits = (
        isinstance(out, Tensor)
        and (out.shape, out.dtype, out.device) == (shape, dtype, device)
        and not out.requires_grad
        and (out.is_contiguous() or (channels_last and out.ndim > 3 and out.movedim(1, -1).is_contiguous()))
    )
    if not fits:
        raise OutError(
            f"{name} must be a contiguous {dtype} tensor of shape {tuple(shape)} on {device} that needs no gradient, "
            f"not {describe(out)}."
        )


def describe(out: object) -> str:
    """What was given as `out`, for an error."""
    if not isinstance(out, Tensor):
        return f"a {type(out).__name__}"
    return f"a {out.dtype} tensor of shape {tuple(out.shape)} on {out.device}"


def fill(out: Tensor, result: Tensor) -> Tensor:
    """Copy a result into a tensor that fits it."""
    with torch.inference_mode():  # the only mode in which tensors of either mode may be written
        as_int16(out).copy_(as_int16(result))
    return out


def run_checked(
    name: str, source: PlaneSource, planes: Planes, plan: Plan, out: Tensor, along: DeviceUpload | None, required: bool
) -> None:
    """Fill `out` with the back end `name`. If that fails, raise if it is `required`, or else warn and use torch."""
    # All that can make a back end compile another kernel:
    kind = (
        name,
        (planes.shape, planes.itemsize, planes.packed, planes.in_ram),
        (plan.tones.shape[1], plan.effects is None, plan.geometry and plan.geometry.kind),
        (out.device, out.dtype, out.shape[1:], out.is_contiguous()),
    )
    failures = _failures[kind] if _failures else 0
    if required or failures < _TRIES:
        is_new = kind not in _trusted
        if is_new:
            devices.refuse_capture("The first batch of a kind", "Make the same call once before you capture it.")
        try:
            backends.load(name).run(planes, plan, out, along)
            if is_new:
                _compare(name, source, plan, out)
                _trusted.add(kind)
            if failures:
                _failures.pop(kind, None)
            return
        except Exception as error:  # the import, the compilers and the driver each have their own
            if required or isinstance(error, torch.OutOfMemoryError) or devices.is_capturing():
                raise
            _failures[kind] += 1
            if _failures[kind] == 1:
                warnings.warn(
                    f"{name.title()} can't run on {out.device}: {cause(error)[:200]}. Such batches are made in plain "
                    "torch, which is slower. Pass backend='torch' to choose that without this warning.",
                    stacklevel=2,
                )
    backends.load("torch").run(planes, plan, out, along)


def _compare(name: str, source: PlaneSource, plan: Plan, out: Tensor) -> None:
    """Raise unless the first and the last sample are those of plain torch. This waits for the device."""
    samples = [0, len(out) - 1]
    part = plan.take(samples)
    expected = torch.empty(part.shape, dtype=torch.float32, device=out.device)
    backends.load("torch").run(source.locate(part.planes), part, expected, None)
    found = torch.stack([out[sample] for sample in samples]).float()
    tolerance = _TOLERANCE * float(abs(plan.tones[..., 2]).max())
    close = torch.isclose(found, expected, rtol=torch.finfo(out.dtype).eps, atol=tolerance)
    if close.float().mean() < 0.999:  # rounding can put a pixel on the other side of an edge
        raise DicomprepError(f"The {name} kernel's result differs from that of plain torch")
