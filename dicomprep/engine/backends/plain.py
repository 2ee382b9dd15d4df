"""The plain torch back end, for any device. It is the twin that the fused kernels are tested against."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dicomprep.engine import plan as plans
from dicomprep.engine.integers import to_float
from dicomprep.engine.plan import Crops, Grids, MaskPlan, Plan, ScorePlan
from dicomprep.engine.transfer import DeviceUpload, gather, move_tiled, upload
from dicomprep.pixels.planes import Planes
from dicomprep.pixels.scores import BITS, LABEL
from dicomprep.pixels.tiles import LAYER, STEP, TILE, TiledPlanes
from dicomprep.space import stack_geometry
from dicomprep.space.stack_geometry import REACH, SHARE_STEPS, WAVES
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
    x0, y0, x1, y1, flip_x, flip_y, *_ = places.T[..., None, None]
    widest, tallest = (crops.places[:, 2:4] - crops.places[:, :2]).max(axis=0)
    images = _resample_rows(images, y0, y1, flip_y, height, tallest)
    images = _resample_rows(images.mT, x0, x1, flip_x, width, widest).mT
    if not crops.turns:
        return images
    dx, dy = _turned(crops, places, size)
    grid = torch.stack([dx * 2 / width, dy * 2 / height], dim=-1)
    return F.grid_sample(images[:, None], grid, align_corners=False)[:, 0]


def _turned(crops: Crops, places: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Where each output pixel lies before it is turned and bent, as x and y from the output's centre."""
    height, width = size
    y = torch.arange(height, device=places.device)[:, None] + 0.5
    x = torch.arange(width, device=places.device) + 0.5
    dx = x - width / 2
    dy = y - height / 2
    if crops.bends is not None:
        (bends,) = upload([crops.bends], places.device)
        for i, j in np.ndindex(MODES, MODES):
            wave = torch.sin((i + 1) * math.pi * y / height) * torch.sin((j + 1) * math.pi * x / width)
            dx = dx + bends[:, 0, i, j, None, None] * wave
            dy = dy + bends[:, 1, i, j, None, None] * wave
    xx, xy, yx, yy = places.T[6:, :, None, None]
    return xx * dx + xy * dy, yx * dx + yy * dy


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


class _Tap(NamedTuple):
    """One of the eight pixels around each voxel of a grid."""

    plane: Tensor  #: its slice, among those of all stacks
    row: Tensor
    column: Tensor
    weight: Tensor


def _taps(geometry: Grids, size: tuple[int, ...], shape: tuple[int, ...], device: torch.device) -> Iterator[list[_Tap]]:
    """The rule in `space/stack_geometry.py`, for one grid at a time. `shape` is that of the planes."""
    grids = geometry.grids.reshape(-1, stack_geometry.GRID)
    matrices, all_slices = upload([grids.astype(np.float32), geometry.slices.astype(np.float32)], device)
    for number, matrix in enumerate(matrices[:, : stack_geometry.FIRST].view(-1, 3, 4)):
        first, count = grids[number, [stack_geometry.FIRST, stack_geometry.COUNT]].astype(int).tolist()
        slices = all_slices[first : first + count].T.contiguous()
        x, y, z = _indices(size, None if geometry.bends is None else geometry.bends[number], device)
        a, b, depth = (line[0] * x + line[1] * y + line[2] * z + line[3] for line in matrix)
        gap = (torch.searchsorted(slices[stack_geometry.DEPTH], depth, right=True) - 1).clamp(0, count - 2)
        below = slices[:3, gap]
        above = slices[:3, gap + 1]
        t = (depth - below[stack_geometry.DEPTH]) / (above[stack_geometry.DEPTH] - below[stack_geometry.DEPTH])
        origin = below + t * (above - below)
        taps = []
        for side, of_slice in _sides(t, 0, 1, 2):
            line = slices[:, gap + side]
            x = (a - origin[stack_geometry.ORIGIN_A]) * line[stack_geometry.SCALE_X] + line[stack_geometry.SHIFT_X]
            y = (b - origin[stack_geometry.ORIGIN_B]) * line[stack_geometry.SCALE_Y] + line[stack_geometry.SHIFT_Y]
            rows = _sides(y, line[stack_geometry.TOP], line[stack_geometry.BOTTOM], shape[0])
            columns = _sides(x, line[stack_geometry.LEFT], line[stack_geometry.RIGHT], shape[1])
            for (row, of_row), (column, of_column) in itertools.product(rows, columns):
                taps.append(_Tap(first + gap + side, row, column, of_slice * of_row * of_column))
        yield taps


def _indices(size: tuple[int, ...], bend: np.ndarray | None, device: torch.device) -> list[Tensor]:
    """The x, y and z of a grid's voxels, after its bend."""
    axes = [torch.arange(side, device=device) for side in size]
    indices = torch.meshgrid(*axes, indexing="ij")[::-1]
    if bend is None:
        return list(indices)
    modes = torch.arange(1, WAVES + 1, device=device)[:, None]
    deep, down, across = (torch.sin(modes * math.pi * (axis + 0.5) / len(axis)) for axis in axes)
    steps = upload([bend], device)[0]
    for waves in (deep, down, across):  # no matrix product, which autocast or TF32 would round to ten bits
        steps = (steps.movedim(1, -1)[..., None] * waves).sum(dim=-2)
    return [index + step for index, step in zip(indices, steps, strict=True)]


def _sides(position: Tensor, first: Tensor | int, last: Tensor | int, length: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around each position, with their weights. Those are 0 beyond the `first` and the `last` pixel."""
    held = position.clamp(min=first).clamp(max=last)
    pixel = held.long().clamp(max=max(length - 2, 0))
    share = held - pixel
    inside = (position - held).abs() <= REACH
    return [(pixel, (1 - share) * inside), ((pixel + 1).clamp(max=length - 1), share * inside)]


def _sample_stacks(planes: Planes, geometry: Grids, size: tuple[int, ...], device: torch.device) -> Tensor:
    distinct, numbers = np.unique(planes.addresses, return_inverse=True)
    words = gather(planes._replace(addresses=distinct), device)
    (places,) = upload([numbers], device)
    images = []
    for taps in _taps(geometry, size, planes.shape, device):
        parts = [to_float(words[places[plane], row, column]) * weight for plane, row, column, weight in taps]
        images.append(torch.stack(parts).sum(dim=0))
    return torch.stack(images)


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


def run_masks(planes: TiledPlanes, plan: MaskPlan, out: Tensor) -> None:
    planes = move_tiled(planes, out.device)
    (starts,) = upload([planes.starts], out.device)
    with torch.inference_mode():
        if isinstance(plan.geometry, Grids):
            for sample, taps in zip(out, _taps(plan.geometry, plan.size, planes.shape, out.device), strict=True):
                weights = torch.stack([tap.weight for tap in taps])
                for layer, channels in enumerate(sample.split(LAYER)):
                    codes = torch.stack([_codes(planes, starts[tap.plane, layer], tap.row, tap.column) for tap in taps])
                    for bit, channel in enumerate(channels):
                        channel[:] = _has_half(weights, codes >> bit & 1) if plan.bits else _vote(weights, codes)
            return
        row, column, inside = _nearest(plan.geometry, planes.shape, plan.size, out.device)
        for layer, channels in enumerate(out.split(LAYER, dim=1)):
            codes = _codes(planes, starts[..., layer].T[..., None, None], row, column) * inside
            for bit in range(channels.shape[1]):
                channels[:, bit] = (codes >> bit & 1 if plan.bits else codes).amax(dim=0)


def _codes(planes: TiledPlanes, starts: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """The codes of some pixels of the tiled planes that begin at `starts`."""
    entry = planes.data[starts + row // STEP * planes.tiles[1] + column // STEP]
    byte = (row % STEP * TILE + column % STEP) * planes.itemsize
    word = planes.data[torch.where(entry < 0, 0, starts + entry + byte // 4)]
    return torch.where(entry < 0, ~entry, word >> byte % 4 * 8 & 256**planes.itemsize - 1)


def _nearest(
    crops: Crops | None, shape: tuple[int, ...], size: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """For each output pixel, the row and the column of its plane's pixel, and whether the image shows that."""
    if crops is None:
        rows = torch.arange(size[0], device=device)[:, None]
        return rows, torch.arange(size[1], device=device), rows >= 0
    (places,) = upload([crops.places.astype(np.float32)], device)
    found = []
    for axis, offset in enumerate(_turned(crops, places, size)):
        low, high, flip = places.T[axis:6:2, :, None, None]
        length = shape[1 - axis]
        position = (low + high) / 2 + offset * (high - low) / size[1 - axis] * (1 - 2 * flip) + plans.NUDGE
        inside = (position >= low.clamp(min=0)) & (position < high.clamp(max=length))
        found.append((position.clamp(0, length - 1).long(), inside))
    (column, in_width), (row, in_height) = found
    return row, column, in_width & in_height


def _steps(weights: Tensor, chosen: Tensor) -> Tensor:
    """The share that some of a voxel's eight pixels have of it, in whole steps."""
    return ((weights * chosen).sum(dim=0) * SHARE_STEPS + 0.5).long()


def _has_half(weights: Tensor, chosen: Tensor) -> Tensor:
    return _steps(weights, chosen) >= SHARE_STEPS // 2


def _vote(weights: Tensor, labels: Tensor) -> Tensor:
    """The label with the largest share, where all together have a half."""
    votes = torch.stack([(_steps(weights, labels == label) << 16 | label) * (label > 0) for label in labels])
    return (votes.amax(dim=0) & 0xFFFF) * _has_half(weights, labels > 0)


def run_scores(sums: Tensor, plan: ScorePlan, out: Tensor) -> None:
    device = out.device
    y = torch.arange(out.shape[2], device=device)[:, None]
    x = torch.arange(out.shape[3], device=device)
    lengths = sums.shape[3], sums.shape[2], plan.depth
    with torch.inference_mode():
        for matrix, plane in zip(upload([plan.matrices.astype(np.float32)], device)[0], out, strict=True):
            columns, rows, slices = (
                _sides(line[0] * x + line[1] * y + line[3], 0, length - 1, length)
                for line, length in zip(matrix, lengths, strict=True)
            )
            scores = sums.new_zeros(len(sums) - 1, *plane.shape[1:])
            total = torch.zeros_like(scores[0])
            for (z, of_slice), (row, of_row), (column, of_column) in itertools.product(slices, rows, columns):
                voxel = sums[:, z % sums.shape[1], row, column]
                scores += voxel[:-1] * (of_slice * of_row * of_column / voxel[-1])
                total += of_slice * of_row * of_column
            below = slices[0][0]
            is_written = (total > 0) & (below >= plan.slab[0]) & (below < plan.slab[1])
            plane.copy_(torch.where(is_written, _decided(scores, plan), plane))


def _decided(scores: Tensor, plan: ScorePlan) -> Tensor:
    if plan.decision == LABEL:
        return scores.argmax(dim=0, keepdim=True)
    if plan.decision == BITS:
        bits = (scores > plan.threshold) << torch.arange(len(scores), device=scores.device)[:, None, None] % LAYER
        return torch.stack([layer.sum(dim=0) for layer in bits.split(LAYER)])
    return scores
