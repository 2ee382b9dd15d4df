"""The fused CUDA back end: gather, crop, resize, rotate, window and normalise in one Triton kernel."""

from contextlib import nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from dicomprep.engine.plan import Plan
from dicomprep.engine.planes import TensorPlanes, upload

PLAIN_TILE = (1024, 4)
WARPED_TILE = (256, 4)  # the output pixels and the warps of each program


def run(planes: TensorPlanes, plan: Plan, out: torch.Tensor) -> None:
    """`out` is contiguous or channels-last."""
    device = out.device
    count = planes.counts[0] * planes.counts[1]
    warped = plan.place is not None
    table = np.tile(plan.tone, (count // len(plan.tone), 1, 1)).reshape(count, -1)  # a plane's tones, then its place
    if plan.place is not None:
        table = np.concatenate([table, plan.place], axis=1, dtype=np.float32)
    block, warps = WARPED_TILE if warped else PLAIN_TILE
    tiles = triton.cdiv(plan.size[0] * plan.size[1], block)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        transform_kernel[(count * tiles,)](
            planes.pool,
            planes.pool if planes.places is None else planes.places,
            upload(table, device),
            out,
            planes.shape[0] * planes.shape[1],
            plan.size[0] * plan.size[1],
            *planes.shape,
            *plan.size,
            tiles,
            FAN=plan.fan,
            LANES=0 if out.is_contiguous() else triton.next_power_of_2(plan.fan),
            CHANNELS=out.shape[1],
            GATHER=planes.places is not None,
            WARP=warped,
            ROTATE=plan.rotates,
            BLOCK=block,
            num_warps=warps,
        )


@triton.jit
def _read(plane: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(plane + at, mask=mask, other=0).to(tl.int32) & 0xFFFF).to(tl.float32)


@triton.jit
def _weight(j: tl.tensor, centre: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs(j + 0.5 - centre) * slope, 0.0)


@triton.jit
def _axis(place: tl.tensor, i: tl.tensor, size: tl.tensor, length: tl.tensor) -> tuple:
    """The filter of output pixels `i`: its centre, its slope, the sum of its weights, and what it reads.

    That is `taps` source pixels from `first`, as far as they lie before `end`. However large the box is, they
    are no more than the plane has.
    """
    low = tl.load(place)
    high = tl.load(place + 2)
    flip = tl.load(place + 4)
    step = (high - low) / size
    stretch = tl.maximum(step, 1.0)
    centre = low + (tl.where(flip > 0, size - 1 - i, i) + 0.5) * step
    slope = 1 / stretch
    first = tl.maximum(tl.floor(centre - stretch + 0.5), tl.floor(low)).to(tl.int32)
    end = tl.maximum(tl.ceil(high), tl.floor(low) + 1).to(tl.int32)
    taps = tl.ceil(2 * stretch).to(tl.int32)
    total = tl.zeros_like(centre)
    k = taps * 0
    while k < taps:  # Triton's interpreter can't take a `range` of a loaded value
        total += tl.where(first + k < end, _weight(first + k, centre, slope), 0.0)
        k += 1
    return centre, slope, total, tl.maximum(first, 0), tl.minimum(taps, length), tl.minimum(end, length)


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
    centre_x, slope_x, sum_x, first_x, taps_x, end_x = _axis(place, x, out_width, width)
    centre_y, slope_y, sum_y, first_y, taps_y, end_y = _axis(place + 1, y, out_height, height)
    total = tl.zeros_like(centre_x)
    down = taps_y * 0
    while down < taps_y:
        row = first_y + down
        line = tl.zeros_like(total)
        across = taps_x * 0
        while across < taps_x:
            column = first_x + across
            value = _read(plane, row * width + column, live & (row < end_y) & (column < end_x))
            line += value * _weight(column, centre_x, slope_x)
            across += 1
        total += line * _weight(row, centre_y, slope_y)
        down += 1
    return total / tl.maximum(sum_x * sum_y, 1e-12)


@triton.jit
def _shade(value: tl.tensor, tone: tl.tensor) -> tl.tensor:
    unit = tl.minimum(tl.maximum(value * tl.load(tone) + tl.load(tone + 1), 0.0), 1.0)
    return unit * tl.load(tone + 2) + tl.load(tone + 3)


# Triton compiles again for each argument that is 1 or a multiple of 16. Only the two areas gain from that.
@triton.jit(do_not_specialize=["height", "width", "out_height", "out_width", "tiles"])
def transform_kernel(
    pool: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    area: tl.tensor,
    out_area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    tiles: tl.tensor,
    FAN: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATHER: tl.constexpr,
    WARP: tl.constexpr,
    ROTATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of one plane. `LANES` is 0, or for channels-last output `FAN` rounded up to a power of two."""
    number = (tl.program_id(0) // tiles).to(tl.int64)  # pools and batches can pass 2**31 values
    pixel = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    live = pixel < out_area
    if GATHER:  # noqa: SIM108
        plane = pool + tl.load(places + number) * area
    else:
        plane = pool + number * area
    tone = table + number * (4 * FAN + 8 * WARP)
    y = pixel // out_width
    x = pixel % out_width
    place = tone + 4 * FAN
    if ROTATE:
        cos = tl.load(place + 6)
        sin = tl.load(place + 7)
        dy = y + 0.5 - out_height * 0.5
        dx = x + 0.5 - out_width * 0.5
        u = cos * dx - sin * dy + out_width * 0.5 - 0.5
        v = sin * dx + cos * dy + out_height * 0.5 - 0.5
        value = tl.zeros_like(u)
        for corner in tl.static_range(4):
            near_x = tl.floor(u) + corner % 2
            near_y = tl.floor(v) + corner // 2
            inside = live & (near_x >= 0) & (near_x < out_width) & (near_y >= 0) & (near_y < out_height)
            share = (1 - tl.abs(u - near_x)) * (1 - tl.abs(v - near_y))
            value += share * _resample(plane, place, near_y, near_x, inside, height, width, out_height, out_width)
    elif WARP:
        value = _resample(plane, place, y, x, live, height, width, out_height, out_width)
    else:
        value = _read(plane, pixel, live)
    if LANES:  # all channels in one store, so that neighbouring threads write neighbouring values
        lane = tl.arange(0, LANES)[None, :]
        channel = number * FAN % CHANNELS
        target = out + (number * FAN - channel) * out_area + channel + pixel[:, None].to(tl.int64) * CHANNELS + lane
        shaded = _shade(value[:, None], tone + 4 * tl.minimum(lane, FAN - 1))
        tl.store(target, shaded.to(out.dtype.element_ty), mask=live[:, None] & (lane < FAN))
    else:
        for f in tl.static_range(FAN):
            target = out + (number * FAN + f) * out_area + pixel
            tl.store(target, _shade(value, tone + 4 * f).to(out.dtype.element_ty), mask=live)
