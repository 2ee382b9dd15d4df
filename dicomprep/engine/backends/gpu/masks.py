"""The Triton kernels for masks, which read tiled planes as they are. A program makes one tile of one layer's output.

For planes, the table has a line for each sample: the starts of its tiled planes in two columns each, its place and its
bend. For volumes it has a line for each grid, and then one for each slice, which ends in the starts of its layers.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dicomprep.engine import plan as plans
from dicomprep.engine.backends.gpu.geometry import address_in, divide, grid_lines, slice_lines, slices_around, turned
from dicomprep.engine.backends.gpu.launch import Launch
from dicomprep.engine.plan import Grids, MaskPlan
from dicomprep.engine.transfer import move_tiled, upload
from dicomprep.pixels import tiles
from dicomprep.pixels.tiles import TiledPlanes
from dicomprep.space import stack_geometry

BLOCK_OF_MASKS = 512  # output pixels of each program, so that a thread stores four bytes of a mask at once

_TILE = tl.constexpr(tiles.TILE)
_STEP = tl.constexpr(tiles.STEP)
_LAYER = tl.constexpr(tiles.LAYER)
_NUDGE = tl.constexpr(plans.NUDGE)
_SHARE_STEPS = tl.constexpr(stack_geometry.SHARE_STEPS)


def run_masks(planes: TiledPlanes, plan: MaskPlan, out: Tensor) -> None:
    planes = move_tiled(planes, out.device)
    geometry = plan.geometry
    if isinstance(geometry, Grids):
        lines = grid_lines(geometry).astype(np.float32)
        table = np.concatenate([lines.ravel(), slice_lines(geometry, planes.starts)])
        slab = 1
    else:
        starts = planes.starts.reshape(len(out), -1).view(np.float32)
        numbers = [] if geometry is None else [part for part in geometry[:2] if part is not None]
        lines = np.concatenate([starts, *(part.reshape(len(out), -1) for part in numbers)], axis=1, dtype=np.float32)
        table = lines.ravel()
        slab = planes.starts.shape[1]
    launch = prepare(planes.shape, planes.itemsize, geometry and geometry.kind, slab, plan.bits, plan.size)
    target = out.view(torch.uint8) if plan.bits else out
    launch.queue(planes.data, upload([table], out.device)[0], target, *lines.shape)


@lru_cache(maxsize=256)
def prepare(
    shape: tuple[int, int],
    itemsize: int,
    geometry: tuple[object, ...] | None,
    slab: int,
    bits: int,
    size: tuple[int, ...],
) -> Launch:
    """Choose the kernel and settle its arguments."""
    blocks = triton.cdiv(math.prod(size), BLOCK_OF_MASKS)
    layers = triton.cdiv(bits or 1, tiles.LAYER)
    shared = {"out_area": math.prod(size), "height": shape[0], "width": shape[1], "blocks": blocks}
    shared |= {"out_height": size[-2], "out_width": size[-1], "BITS": bits, "LAYERS": layers, "BLOCK": BLOCK_OF_MASKS}
    steps = {"WORD": tl.uint8 if itemsize == 1 else tl.int16, "BEND": bool(geometry and geometry[-1])}
    if geometry and geometry[0] == "grids":
        return Launch(
            mask_volume_kernel, blocks * layers, shared | steps | {"SLICE": stack_geometry.SLICE + 2 * layers}
        )
    return Launch(mask_kernel, blocks * layers, shared | steps | {"CROP": geometry is not None, "SLAB": slab})


@triton.jit
def _find(
    plane: tl.tensor, row: tl.tensor, column: tl.tensor, live: tl.tensor, width: tl.tensor, WORD: tl.constexpr
) -> tuple:
    """The entries of some pixels' tiles, and pointers to their codes."""
    entry = tl.load(plane + row // _STEP * tl.cdiv(width, _STEP) + column // _STEP, mask=live, other=-1)
    return entry, (plane + entry).to(tl.pointer_type(WORD)) + row % _STEP * _TILE + column % _STEP


@triton.jit
def _code(entry: tl.tensor, pixel: tl.tensor) -> tl.tensor:
    stored = tl.load(pixel, mask=entry >= 0, other=0).to(tl.int32) & 0xFFFF
    return tl.where(entry >= 0, stored, -1 - entry)


@triton.jit
def _nearest(place: tl.tensor, offset: tl.tensor, size: tl.tensor, length: tl.tensor) -> tuple:
    """Along one axis, the plane's pixels at offsets from the output's centre, and whether the image shows them."""
    low = tl.load(place)
    high = tl.load(place + 2)
    position = (low + high) * 0.5 + offset * divide(high - low, size) * (1 - 2 * tl.load(place + 4)) + _NUDGE
    inside = (position >= tl.maximum(low, 0.0)) & (position < tl.minimum(high, length))
    return tl.where(inside, position, 0.0).to(tl.int32), inside


@triton.jit
def _store_bit(
    out: tl.tensor,
    is_set: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    pixel: tl.tensor,
    out_area: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    target = out + (sample.to(tl.int64) * BITS + channel) * out_area + pixel
    tl.store(target, is_set.to(tl.uint8), mask=(pixel < out_area) & (channel < BITS))


@triton.jit(do_not_specialize=["lines", "columns", "height", "width", "out_height", "out_width", "blocks"])
def mask_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    out_area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    blocks: tl.tensor,
    BITS: tl.constexpr,
    LAYERS: tl.constexpr,
    SLAB: tl.constexpr,
    WORD: tl.constexpr,
    CROP: tl.constexpr,
    BEND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Masks of planes, by nearest neighbour."""
    sample = tl.program_id(0) // blocks // LAYERS
    layer = tl.program_id(0) // blocks % LAYERS
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    line = table + sample * columns
    live = pixel < out_area
    row = pixel // out_width
    column = pixel % out_width
    if CROP:
        place = line + 2 * SLAB * LAYERS
        dx, dy = turned(place, row, column, out_height, out_width, BEND)
        column, in_width = _nearest(place, dx, out_width, width)
        row, in_height = _nearest(place + 1, dy, out_height, height)
        live = live & in_width & in_height
    codes = tl.zeros_like(pixel)
    for number in range(SLAB):
        start = tl.load(line.to(tl.pointer_type(tl.int64)) + number * LAYERS + layer)
        entry, first = _find(pool + start, row, column, live, width, WORD)
        codes = codes | _code(entry, first) if BITS > 0 else tl.maximum(codes, _code(entry, first))
    if BITS > 0:
        for bit in tl.static_range(min(BITS, _LAYER)):
            _store_bit(out, codes >> bit & 1, sample, layer * _LAYER + bit, pixel, out_area, BITS)
    else:
        tl.store(out + sample.to(tl.int64) * out_area + pixel, codes.to(tl.int64), mask=pixel < out_area)


@triton.jit
def _corners(pool: tl.tensor, side: tl.tuple, layer: tl.tensor, width: tl.tensor, WORD: tl.constexpr) -> tuple:
    """The four codes around some voxels in one of their slices, and the weights of those."""
    line, left, top, across, down, share = side
    entry, first = _find(pool + address_in(line, layer), top, left, share > 0, width, WORD)
    codes = _code(entry, first), _code(entry, first + 1), _code(entry, first + _TILE), _code(entry, first + _TILE + 1)
    upper = share * (1 - down)
    lower = share * down
    return codes, (upper * (1 - across), upper * across, lower * (1 - across), lower * across)


@triton.jit
def _share(corners: tl.tuple, mask: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """The weight of those among four corners whose codes, under a mask, have a value."""
    codes, weights = corners
    share = tl.zeros_like(weights[0])
    for corner in tl.static_range(4):
        share += tl.where(codes[corner] & mask == value, weights[corner], 0.0)
    return share


@triton.jit
def _steps(share: tl.tensor) -> tl.tensor:
    return (share * _SHARE_STEPS + 0.5).to(tl.int32)


@triton.jit
def _best_vote(candidates: tl.tuple, below: tl.tuple, above: tl.tuple) -> tl.tensor:
    """Of four labels, the largest share in whole steps; and in the low half that label itself."""
    best = tl.zeros_like(candidates[0])
    for corner in tl.static_range(4):
        label = candidates[corner]
        steps = _steps(_share(below, 0xFFFF, label) + _share(above, 0xFFFF, label))
        best = tl.maximum(best, tl.where(label > 0, steps << 16 | label, 0))
    return best


@triton.jit
def _marked(corners: tl.tuple) -> tl.tensor:
    """The weight of those among four corners that have any label."""
    codes, weights = corners
    share = tl.zeros_like(weights[0])
    for corner in tl.static_range(4):
        share += tl.where(codes[corner] > 0, weights[corner], 0.0)
    return share


@triton.jit(do_not_specialize=["lines", "columns", "height", "width", "out_height", "out_width", "blocks"])
def mask_volume_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    out_area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    blocks: tl.tensor,
    BITS: tl.constexpr,
    LAYERS: tl.constexpr,
    SLICE: tl.constexpr,
    WORD: tl.constexpr,
    BEND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Masks of patches, by the shares of each voxel's eight pixels."""
    sample = tl.program_id(0) // blocks // LAYERS
    layer = tl.program_id(0) // blocks % LAYERS
    voxel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    grid = table + sample * columns
    sides = slices_around(
        grid, table + lines * columns, voxel, out_area, out_height, out_width, height, width, SLICE, BEND
    )
    below = _corners(pool, sides[0], layer, width, WORD)
    above = _corners(pool, sides[1], layer, width, WORD)
    if BITS > 0:
        for bit in tl.static_range(min(BITS, _LAYER)):
            steps = _steps(_share(below, 1 << bit, 1 << bit) + _share(above, 1 << bit, 1 << bit))
            _store_bit(out, steps >= _SHARE_STEPS // 2, sample, layer * _LAYER + bit, voxel, out_area, BITS)
    else:
        best = tl.maximum(_best_vote(below[0], below, above), _best_vote(above[0], below, above))
        labels = tl.where(_steps(_marked(below) + _marked(above)) >= _SHARE_STEPS // 2, best & 0xFFFF, 0)
        tl.store(out + sample.to(tl.int64) * out_area + voxel, labels.to(tl.int64), mask=voxel < out_area)
