"""One interface to the back ends."""

import importlib.util
import os
import warnings

import torch

from dicomprep.engine.backends import cpu, plain
from dicomprep.engine.plan import Plan
from dicomprep.engine.planes import HostPlanes, Planes, TensorPlanes, from_words, of_batch
from dicomprep.engine.recycling import Recycler
from dicomprep.errors import SettingError, cause

BACKENDS = ("auto", "cpu", "torch", "triton")
_refusing_triton: set[torch.device] = set()


def allocate(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool, recycler: Recycler
) -> torch.Tensor:
    """An empty (B, C, H, W) tensor."""
    stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
    out = recycler.empty(stored, dtype) if device.type == "cpu" else torch.empty(stored, dtype=dtype, device=device)
    return out.permute(0, 3, 1, 2).detach() if channels_last else out


def execute(backend: str, planes: Planes, plan: Plan, out: torch.Tensor, recycler: Recycler) -> None:
    """Carry a plan out into `out`, which is contiguous or channels-last."""
    on_cpu = out.device.type == "cpu"
    if not len(out):
        return
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            raise SettingError("backend 'triton' needs the triton package. Install it, or use backend 'auto'.")
        if out.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise SettingError(f"backend 'triton' needs a CUDA device, not {out.device}. Call .to('cuda').")
        _with_triton(planes.to(out.device), plan, out)
    elif backend == "auto" and out.is_cuda:
        _on_cuda(planes.to(out.device), plan, out)
    elif backend == "torch" or (backend == "auto" and not on_cpu):
        plain.run(planes.to(out.device), plan, out)
    elif on_cpu:
        if isinstance(planes, TensorPlanes):
            planes = of_batch(from_words(planes.gather().cpu()))
        _on_cpu(planes, plan, out, recycler)
    else:
        raise SettingError(f"backend 'cpu' can't write to {out.device}. Use backend 'auto'.")


def _with_triton(planes: TensorPlanes, plan: Plan, out: torch.Tensor) -> None:
    from dicomprep.engine.backends import gpu

    gpu.run(planes, plan, out)


def _on_cuda(planes: TensorPlanes, plan: Plan, out: torch.Tensor) -> None:
    """Triton needs a recent card and a C compiler, which slim containers lack. Plain torch gives the same result."""
    if out.device not in _refusing_triton:
        try:
            return _with_triton(planes, plan, out)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the import, the compilers and the driver each have their own
            _refusing_triton.add(out.device)
            warnings.warn(
                f"Triton can't run on {out.device}: {cause(error)[:200]}. The transform goes on in plain torch, "
                "which is slower. Pass backend='torch' to choose that without this warning.",
                stacklevel=2,
            )
    plain.run(planes, plan, out)


def _on_cpu(planes: Planes, plan: Plan, out: torch.Tensor, recycler: Recycler) -> None:
    assert isinstance(planes, HostPlanes)
    last = not out.is_contiguous()
    # numba has no half floats, so other dtypes go through float32.
    target = out if out.dtype == torch.float32 else allocate(out.shape, torch.float32, out.device, last, recycler)
    array = (target.permute(0, 2, 3, 1) if last else target).numpy()
    cpu.run(planes.addresses, planes.shape, planes.itemsize, plan, array, last)
    if target is not out:
        out.copy_(target)
