"""One interface to the back ends."""

import importlib.util
import os

import torch

from dicomprep.batches import cpu, plain
from dicomprep.batches.plan import Plan
from dicomprep.batches.planes import HostPlanes, Planes, TensorPlanes, from_words, of_batch
from dicomprep.batches.recycling import Recycler
from dicomprep.errors import SettingError

BACKENDS = ("auto", "cpu", "torch", "triton")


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
        from dicomprep.batches import gpu

        gpu.run(planes.to(out.device), plan, out)
    elif backend == "torch" or (backend == "auto" and not on_cpu):
        plain.run(planes.to(out.device), plan, out)
    elif on_cpu:
        if isinstance(planes, TensorPlanes):
            planes = of_batch(from_words(planes.gather().cpu()))
        _on_cpu(planes, plan, out, recycler)
    else:
        raise SettingError(f"backend 'cpu' can't write to {out.device}. Use backend 'auto'.")


def _on_cpu(planes: Planes, plan: Plan, out: torch.Tensor, recycler: Recycler) -> None:
    assert isinstance(planes, HostPlanes)
    last = not out.is_contiguous()
    # numba has no half floats, so other dtypes go through float32.
    target = out if out.dtype == torch.float32 else allocate(out.shape, torch.float32, out.device, last, recycler)
    array = (target.permute(0, 2, 3, 1) if last else target).numpy()
    cpu.run(planes.addresses, planes.shape, planes.itemsize, plan, array, last)
    if target is not out:
        out.copy_(target)
