"""The plain torch back end, for any device. It is the twin that the fused kernels are tested against."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dicomprep.engine import plan as plans
from dicomprep.engine.integers import to_float
from dicomprep.engine.plan import Crops, Grids, Plan
from dicomprep.engine.transfer import DeviceUpload, gather, upload
from dicomprep.pixels.planes import Planes
from dicomprep.space import stack_geometry
from dicomprep.space.warps import MODES


def run(planes: Planes, plan: Plan, out: Tensor, along: DeviceUpload | None) -> None:
    device = out.device
    if isinstance(plan.geometry, Grids):
        images = _sample_stacks(planes, plan.geometry, (1, *plan.size)[-3:], device)
    else:
        images = to_float(gather(planes, device).view(-1, *planes.shape))
    if isinstance(plan.geometry, Crops):
        images = _crop(images, plan.geometry, plan.size)
    (tones,) = upload([plan.tones], device)
    gain, offset, scale, shift = tones.permute(2, 0, 1)[..., None]
    values = images.reshape(-1, len(tones), 1, math.prod(plan.size))
    unit = torch.addcmul(offset, values, gain).clamp_(0, 1)
    if plan.effects is not None:
        (effects,) = upload([plan.effects], device)
        unit = _affect(unit.flatten(0, 1), effects, plan.size).view(unit.shape)
    with torch.inference_mode():  # the only mode in which tensors of either mode may be written
        out.copy_(unit.mul_(scale).add_(shift).view(out.shape))


def _crop(images: Tensor, crops: Crops, size: tuple[int, ...]) -> Tensor:
    height, width = size
    (places,) = upload([crops.places.astype(np.float32)], images.device)
    x0, y0, x1, y1, flip_x, flip_y, *matrix = places.T[..., None, None]
    widest, tallest = (crops.places[:, 2:4] - crops.places[:, :2]).max(axis=0)
    images = _resample_rows(images, y0, y1, flip_y, height, tallest)
    images = _resample_rows(images.mT, x0, x1, flip_x, width, widest).mT
    if not crops.turns:
        return images
    y = torch.arange(height, device=images.device)[:, None] + 0.5
    x = torch.arange(width, device=images.device) + 0.5
    dx = x - width / 2
    dy = y - height / 2
    if crops.bends is not None:
        (bends,) = upload([crops.bends], images.device)
        for i, j in np.ndindex(MODES, MODES):
            wave = torch.sin((i + 1) * math.pi * y / height) * torch.sin((j + 1) * math.pi * x / width)
            dx = dx + bends[:, 0, i, j, None, None] * wave
            dy = dy + bends[:, 1, i, j, None, None] * wave
    across = (matrix[0] * dx + matrix[1] * dy) * 2 / width
    down = (matrix[2] * dx + matrix[3] * dy) * 2 / height
    return F.grid_sample(images[:, None], torch.stack([across, down], dim=-1), align_corners=False)[:, 0]


def _resample_rows(images: Tensor, low: Tensor, high: Tensor, flip: Tensor, size: int, longest: float) -> Tensor:
    """Resize the span from `low` to `high` of each image's rows to `size` rows.

    It is a sum over taps and no matrix product, which autocast or TF32 would round to ten bits.
    """
    length = images.shape[1]
    taps = math.ceil(2 * max(longest / size, 1))
    step = (high - low) / size
    stretch = step.clamp(min=1)
    order = torch.arange(size, device=images.device)[:, None]
    centres = low + (torch.where(flip > 0, size - 1 - order, order) + 0.5) * step
    sources = (centres - stretch + 0.5).floor() + torch.arange(taps, device=images.device)
    weights = (1 - (sources + 0.5 - centres).abs() / stretch).clamp(min=0)
    weights = weights * ((sources >= low.floor()) & (sources < high.ceil().maximum(low.floor() + 1)))
    weights = weights / weights.sum(-1, keepdim=True) * ((sources >= 0) & (sources < length))
    sources = sources.clamp(0, length - 1).long()
    images = images.contiguous()
    numbers = torch.arange(len(images), device=images.device)[:, None]
    total = images.new_zeros(len(images), size, images.shape[2])
    for tap in range(taps):
        total.addcmul_(images[numbers, sources[..., tap]], weights[..., tap, None])
    return total


def _sample_stacks(planes: Planes, geometry: Grids, size: tuple[int, ...], device: torch.device) -> Tensor:
    """The rule in `space/stack_geometry.py`, for one grid at a time."""
    distinct, numbers = np.unique(planes.addresses, return_inverse=True)
    words = gather(planes._replace(addresses=distinct), device)
    grids = geometry.grids.reshape(-1, stack_geometry.GRID)
    matrices, all_slices, all_numbers = upload(
        [grids.astype(np.float32), geometry.slices.astype(np.float32), numbers], device
    )
    z, y, x = torch.meshgrid(*(torch.arange(side, device=device) for side in size), indexing="ij")
    images = []
    for grid, matrix in zip(grids, matrices[:, : stack_geometry.FIRST].view(-1, 3, 4), strict=True):
        of_stack = slice(int(grid[stack_geometry.FIRST]), int(grid[stack_geometry.FIRST] + grid[stack_geometry.COUNT]))
        slices = all_slices[of_stack].T.contiguous()
        a, b, depth = (line[0] * x + line[1] * y + line[2] * z + line[3] for line in matrix)
        gap = (torch.searchsorted(slices[stack_geometry.DEPTH], depth, right=True) - 1).clamp(0, slices.shape[1] - 2)
        below = slices[:3, gap]
        above = slices[:3, gap + 1]
        t = (depth - below[stack_geometry.DEPTH]) / (above[stack_geometry.DEPTH] - below[stack_geometry.DEPTH])
        origin = below + t * (above - below)
        offsets = a - origin[stack_geometry.ORIGIN_A], b - origin[stack_geometry.ORIGIN_B]
        values = [_bilinear(words, all_numbers[of_stack][k], slices[:, k], *offsets) for k in (gap, gap + 1)]
        share = t.clamp(0, 1)
        images.append(torch.lerp(values[0], values[1], share) * ((t - share).abs() <= stack_geometry.REACH))
    return torch.stack(images)


def _bilinear(words: Tensor, plane: Tensor, line: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The values of slices, each described by its `line`, at offsets from their origins."""
    x = a * line[stack_geometry.SCALE_X] + line[stack_geometry.SHIFT_X]
    y = b * line[stack_geometry.SCALE_Y] + line[stack_geometry.SHIFT_Y]
    held_x = x.clamp(line[stack_geometry.LEFT], line[stack_geometry.RIGHT])
    held_y = y.clamp(line[stack_geometry.TOP], line[stack_geometry.BOTTOM])
    left = held_x.long().clamp(max=words.shape[2] - 2)
    top = held_y.long().clamp(max=words.shape[1] - 2)
    upper, lower = (
        torch.lerp(to_float(words[plane, row, left]), to_float(words[plane, row, left + 1]), held_x - left)
        for row in (top, top + 1)
    )
    inside = ((x - held_x).abs() <= stack_geometry.REACH) & ((y - held_y).abs() <= stack_geometry.REACH)
    return torch.lerp(upper, lower, held_y - top) * inside


def _affect(unit: Tensor, effects: Tensor, size: tuple[int, ...]) -> Tensor:
    """Apply gamma, noise and cutout to (images, channels_each, pixels) values."""
    effects = effects.T[..., None, None]
    pixel = torch.arange(unit.shape[-1], device=unit.device)
    hashed = (pixel * plans.HASH[0] + effects[plans.SEED].long()) & 0xFFFFFFFF
    for factor in plans.HASH[1:]:
        hashed = ((hashed ^ hashed >> 15) * factor) & 0xFFFFFFFF
    hashed = hashed ^ hashed >> 15
    total = (hashed & 255) + (hashed >> 8 & 255) + (hashed >> 16 & 255) + (hashed >> 24)
    noise = (total - plans.HASH_MEAN) / plans.HASH_DEVIATION * effects[plans.NOISE]
    x0, y0, x1, y1 = effects[plans.CUTOUT]
    x = pixel % size[-1]
    y = pixel // size[-1] % size[-2]
    cut_out = (x >= x0) & (x < x1) & (y >= y0) & (y < y1)
    return (unit ** effects[plans.GAMMA] + noise).clamp(0, 1).masked_fill(cut_out, 0)
