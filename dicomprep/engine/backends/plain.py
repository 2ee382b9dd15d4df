"""The plain torch back end, for any device. It is the twin that the fused kernels are tested against."""

import numpy as np
import torch
import torch.nn.functional as F

from dicomprep.engine.plan import Plan
from dicomprep.engine.planes import TensorPlanes, upload


def run(planes: TensorPlanes, plan: Plan, out: torch.Tensor) -> None:
    x = to_float(planes.gather().flatten(0, 1))
    if plan.place is not None:
        place = upload(plan.place.astype(np.float32), x.device)
        x0, y0, x1, y1, flip_x, flip_y, cos, sin = place.T[..., None, None]
        height, width = plan.size
        down, across = plan.taps
        x = _resample_rows(x, y0, y1, flip_y, height, down)
        x = _resample_rows(x.mT, x0, x1, flip_x, width, across).mT
        if plan.rotates:
            x = _rotate(x, cos, sin)
    gain, offset, scale, shift = upload(plan.tone, x.device).permute(2, 0, 1)[..., None, None]
    shaded = torch.addcmul(offset, x.unflatten(0, (-1, len(plan.tone), 1)), gain).clamp_(0, 1).mul_(scale).add_(shift)
    out.copy_(shaded.reshape(out.shape))


def to_float(words: torch.Tensor) -> torch.Tensor:
    return (words.int() & 0xFFFF if words.dtype == torch.int16 else words).float()


def _resample_rows(
    x: torch.Tensor, low: torch.Tensor, high: torch.Tensor, flip: torch.Tensor, size: int, taps: int
) -> torch.Tensor:
    """A sum over taps and no matrix product, which autocast or TF32 would round to ten bits."""
    length = x.shape[1]
    step = (high - low) / size
    stretch = step.clamp(min=1)
    order = torch.arange(size, device=x.device)[:, None]
    centres = low + (torch.where(flip > 0, size - 1 - order, order) + 0.5) * step
    sources = (centres - stretch + 0.5).floor() + torch.arange(taps, device=x.device)
    weights = (1 - (sources + 0.5 - centres).abs() / stretch).clamp(min=0)
    weights = weights * ((sources >= low.floor()) & (sources < high.ceil().maximum(low.floor() + 1)))
    weights = weights / weights.sum(-1, keepdim=True) * ((sources >= 0) & (sources < length))
    sources = sources.clamp(0, length - 1).long()
    x, samples = x.contiguous(), torch.arange(len(x), device=x.device)[:, None]
    total = x.new_zeros(len(x), size, x.shape[2])
    for tap in range(taps):
        total.addcmul_(x[samples, sources[..., tap]], weights[..., tap, None])
    return total


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    height, width = x.shape[1:]
    dy = torch.arange(height, device=x.device)[:, None] + 0.5 - height / 2
    dx = torch.arange(width, device=x.device) + 0.5 - width / 2
    grid = torch.stack([(cos * dx - sin * dy) * 2 / width, (sin * dx + cos * dy) * 2 / height], dim=-1)
    return F.grid_sample(x[:, None], grid, align_corners=False)[:, 0]
