"""Running kernels that are compiled on the user's machine: checked on first use, with plain torch to fall back on.

Triton needs a recent card and a C compiler, which slim containers lack, and it compiles each kind of batch anew.
So each kind is trusted, or given up, by itself.
"""

import warnings
from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from dicomprep.engine import backends
from dicomprep.engine.plan import Plan
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import Parcel
from dicomprep.errors import DicomprepError, cause
from dicomprep.pixels.planes import Planes

_TRIES = 3  # failures in a row after which a kind of batch stays with plain torch
_TOLERANCE = 4e-3  # on the scale 0..1: one level of uint8

_trusted: set[Hashable] = set()
_failures: Counter[Hashable] = Counter()


def run_checked(name: str, source: PlaneSource, plan: Plan, out: Tensor, parcel: Parcel | None, required: bool) -> None:
    """Fill `out` with the back end `name`. If that fails, raise if it is `required`, or else warn and use torch."""
    planes = source.locate(plan.planes)
    kind = (name, *_kind_of(planes, plan, out))
    if required or _failures[kind] < _TRIES:
        try:
            backends.load(name).run(planes, plan, out, parcel)
            if kind not in _trusted:
                _compare(name, source, plan, out)
                _trusted.add(kind)
            _failures.pop(kind, None)
            return
        except Exception as error:  # the import, the compilers and the driver each have their own
            if required or isinstance(error, torch.OutOfMemoryError):
                raise
            _failures[kind] += 1
            if _failures[kind] == 1:
                warnings.warn(
                    f"{name.title()} can't run on {out.device}: {cause(error)[:200]}. Such batches are made in plain "
                    "torch, which is slower. Pass backend='torch' to choose that without this warning.",
                    stacklevel=2,
                )
    backends.load("torch").run(planes, plan, out, parcel)


def _kind_of(planes: Planes, plan: Plan, out: Tensor) -> tuple[Hashable, ...]:
    """All that can make a back end compile another kernel."""
    geometry = plan.geometry and plan.geometry.kind
    source = planes.shape, planes.itemsize, planes.packed, planes.in_ram
    return out.device, out.dtype, out.shape[1:], out.is_contiguous(), plan.fan, plan.effects is None, geometry, source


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
