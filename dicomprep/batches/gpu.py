"""The fused CUDA back end: gather, crop, resize, rotate, window and normalise in one Triton kernel."""

from contextlib import nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from dicomprep.batches.plan import Plan
from dicomprep.batches.planes import TensorPlanes, upload

BLOCK, WARPED_BLOCK = 1024, 256  # output pixels for each program


def run(planes: TensorPlanes, plan: Plan, out: torch.Tensor) -> None:
    """`out` is contiguous or channels-last."""
    device, warped = out.device, plan.place is not None
    tone = upload(plan.tone, device)
    place = tone if plan.place is None else upload(plan.place.astype(np.float32), device)
    block = WARPED_BLOCK if warped else BLOCK
    tiles = triton.cdiv(plan.size[0] * plan.size[1], block)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        transform_kernel[(len(plan.tone) * tiles,)](
            planes.pool,
            tone if planes.places is None else planes.places,
            tone,
            place,
            out,
            *planes.shape,
            *plan.size,
            planes.counts[1],
            tiles,
            FAN=plan.fan,
            CHANNELS=out.shape[1],
            CHANNELS_LAST=not out.is_contiguous(),
            GATHER=planes.places is not None,
            WARP=warped,
            ROTATE=plan.rotates,
            BLOCK=block,
        )


@triton.jit
def _read(plane: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(plane + at, mask=mask, other=0).to(tl.int32) & 0xFFFF).to(tl.float32)


@triton.jit
def _axis(low: tl.tensor, high: tl.tensor, flip: tl.tensor, i: tl.tensor, size: tl.tensor) -> tuple:
    step = (high - low) / size
    stretch = tl.maximum(step, 1.0)
    centre = low + (tl.where(flip > 0, size - 1 - i, i) + 0.5) * step
    return centre, stretch, tl.floor(centre - stretch + 0.5), tl.ceil(2 * stretch).to(tl.int32)


@triton.jit
def _weight(j: tl.tensor, centre: tl.tensor, stretch: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    touched = (j >= tl.floor(low)) & (j < tl.maximum(tl.ceil(high), tl.floor(low) + 1))
    return tl.where(touched, tl.maximum(1 - tl.abs(j + 0.5 - centre) / stretch, 0.0), 0.0)


@triton.jit
def _resample(
    plane: tl.tensor,
    place: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
) -> tl.tensor:
    """The resized and flipped box at the whole pixels (y, x)."""
    x0, y0, x1, y1 = tl.load(place), tl.load(place + 1), tl.load(place + 2), tl.load(place + 3)
    centre_x, stretch_x, first_x, taps_x = _axis(x0, x1, tl.load(place + 4), x, out_width)
    centre_y, stretch_y, first_y, taps_y = _axis(y0, y1, tl.load(place + 5), y, out_height)
    total, norm = tl.zeros_like(centre_x), tl.zeros_like(centre_x)
    down = taps_y * 0
    while down < taps_y:
        row = first_y + down
        row_weight = _weight(row, centre_y, stretch_y, y0, y1)
        row_live = live & (row >= 0) & (row < height)
        across = taps_x * 0
        while across < taps_x:
            column = first_x + across
            weight = row_weight * _weight(column, centre_x, stretch_x, x0, x1)
            at = row.to(tl.int32) * width + column.to(tl.int32)
            total += weight * _read(plane, at, row_live & (column >= 0) & (column < width))
            norm += weight
            across += 1
        down += 1
    return tl.where(live, total / tl.maximum(norm, 1e-12), 0.0)


@triton.jit
def transform_kernel(
    pool: tl.tensor,
    places: tl.tensor,
    tone: tl.tensor,
    place: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    each: tl.tensor,
    tiles: tl.tensor,
    FAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    GATHER: tl.constexpr,
    WARP: tl.constexpr,
    ROTATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = (tl.program_id(0) // tiles).to(tl.int64)  # pools and batches can pass 2**31 values
    pixels = out_height * out_width
    pixel = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    live = pixel < pixels
    if GATHER:  # noqa: SIM108
        plane = pool + tl.load(places + number) * height * width
    else:
        plane = pool + number * height * width
    y, x, box = pixel // out_width, pixel % out_width, place + number * 8
    if ROTATE:
        cos, sin = tl.load(box + 6), tl.load(box + 7)
        dy, dx = y + 0.5 - out_height * 0.5, x + 0.5 - out_width * 0.5
        u = cos * dx - sin * dy + out_width * 0.5 - 0.5
        v = sin * dx + cos * dy + out_height * 0.5 - 0.5
        value = tl.zeros_like(u)
        for corner in tl.static_range(4):
            near_x, near_y = tl.floor(u) + corner % 2, tl.floor(v) + corner // 2
            inside = live & (near_x >= 0) & (near_x < out_width) & (near_y >= 0) & (near_y < out_height)
            share = (1 - tl.abs(u - near_x)) * (1 - tl.abs(v - near_y))
            value += share * _resample(plane, box, near_y, near_x, inside, height, width, out_height, out_width)
    elif WARP:
        value = _resample(plane, box, y, x, live, height, width, out_height, out_width)
    else:
        value = _read(plane, pixel, live)
    sample = out + number // each * CHANNELS * pixels
    for f in tl.static_range(FAN):
        shade, channel = tone + (number * FAN + f) * 4, number % each * FAN + f
        unit = tl.minimum(tl.maximum(value * tl.load(shade) + tl.load(shade + 1), 0.0), 1.0)
        result = (unit * tl.load(shade + 2) + tl.load(shade + 3)).to(out.dtype.element_ty)
        if CHANNELS_LAST:
            tl.store(sample + pixel.to(tl.int64) * CHANNELS + channel, result, mask=live)
        else:
            tl.store(sample + channel * pixels + pixel, result, mask=live)
