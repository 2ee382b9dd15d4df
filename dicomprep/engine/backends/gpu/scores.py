"""The Triton kernel that brings a network's summed scores on to planes, and decides there, one class after another.

The table has a line for each plane: its matrix; the grid's width, height and depth; its ring; and the slab.
"""

from functools import lru_cache

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from dicomprep.engine.backends.gpu.geometry import along, divide, tap
from dicomprep.engine.backends.gpu.launch import Launch
from dicomprep.engine.plan import ScorePlan
from dicomprep.engine.transfer import upload
from dicomprep.pixels import scores, tiles

BLOCK_OF_SCORES = 256  # output pixels of each program

_LABEL = tl.constexpr(scores.LABEL)
_BITS = tl.constexpr(scores.BITS)
_LAYER = tl.constexpr(tiles.LAYER)


def run_scores(sums: Tensor, plan: ScorePlan, out: Tensor) -> None:
    _, ring, height, width = sums.shape
    grid = np.tile((width, height, plan.depth, ring, *plan.slab, plan.threshold), (len(out), 1))
    table = np.concatenate([plan.matrices.reshape(len(out), -1), grid], axis=1, dtype=np.float32)
    launch = prepare(len(sums) - 1, plan.decision, out.shape[1:])
    launch.queue(sums, upload([table.ravel()], out.device)[0], out, *table.shape)


@lru_cache(maxsize=64)
def prepare(classes: int, decision: int, plane: tuple[int, ...]) -> Launch:
    """Settle the kernel's arguments. `plane` is the shape of one plane's output."""
    channels, height, width = plane
    blocks = triton.cdiv(height * width, BLOCK_OF_SCORES)
    sizes = {"out_area": height * width, "out_width": width, "blocks": blocks, "BLOCK": BLOCK_OF_SCORES}
    return Launch(score_kernel, blocks, sizes | {"CLASSES": classes, "CHANNELS": channels, "DECISION": decision})


@triton.jit
def _sides(row: tl.tensor, x: tl.tensor, y: tl.tensor, length: tl.tensor) -> tuple:
    """Along one axis of the grid: the two voxels around some pixels, their shares, and whether those are in it."""
    first, share, inside = tap(along(row, x, y, 0.0), 0.0, length - 1.0, length)
    return (first, tl.minimum(first + 1, length - 1)), (1 - share, share), inside


@triton.jit
def _four_voxels(first: tl.tensor, rows: tl.tuple, columns: tl.tuple, width: tl.tensor) -> tuple:
    """The voxels around some pixels in the slices that begin at `first`."""
    upper = first + rows[0] * width
    lower = first + rows[1] * width
    return upper + columns[0], upper + columns[1], lower + columns[0], lower + columns[1]


@triton.jit
def _four_weights(
    totals: tl.tensor, voxels: tl.tuple, share: tl.tensor, down: tl.tuple, across: tl.tuple, live: tl.tensor
) -> tuple:
    """What the sums of four voxels are multiplied by."""
    return (
        divide(share * down[0] * across[0], tl.load(totals + voxels[0], mask=live, other=1.0)),
        divide(share * down[0] * across[1], tl.load(totals + voxels[1], mask=live, other=1.0)),
        divide(share * down[1] * across[0], tl.load(totals + voxels[2], mask=live, other=1.0)),
        divide(share * down[1] * across[1], tl.load(totals + voxels[3], mask=live, other=1.0)),
    )


@triton.jit
def _weighted(sums: tl.tensor, voxels: tl.tuple, weights: tl.tuple, live: tl.tensor) -> tl.tensor:
    total = tl.zeros_like(weights[0])
    for corner in tl.static_range(4):
        total += tl.load(sums + voxels[corner], mask=live, other=0.0) * weights[corner]
    return total


@triton.jit(do_not_specialize=["lines", "columns", "out_width", "blocks"])
def score_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    out_area: tl.tensor,
    out_width: tl.tensor,
    blocks: tl.tensor,
    CLASSES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Part of one plane. `pool` holds the sums."""
    plane = tl.program_id(0) // blocks
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    line = table + plane * columns
    width = tl.load(line + 12).to(tl.int32)
    height = tl.load(line + 13).to(tl.int32)
    ring = tl.load(line + 15).to(tl.int32)
    x = pixel % out_width
    y = pixel // out_width
    lefts, across, in_width = _sides(line, x, y, width)
    tops, down, in_height = _sides(line + 4, x, y, height)
    slices, deep, in_depth = _sides(line + 8, x, y, tl.load(line + 14).to(tl.int32))
    in_slab = (slices[0] >= tl.load(line + 16)) & (slices[0] < tl.load(line + 17))
    live = (pixel < out_area) & in_width & in_height & in_depth & in_slab
    area = height.to(tl.int64) * width
    below = _four_voxels(slices[0] % ring * area, tops, lefts, width)
    above = _four_voxels(slices[1] % ring * area, tops, lefts, width)
    totals = pool + CLASSES * ring * area
    of_below = _four_weights(totals, below, deep[0], down, across, live)
    of_above = _four_weights(totals, above, deep[1], down, across, live)
    target = out + plane.to(tl.int64) * CHANNELS * out_area + pixel
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    code = tl.zeros_like(pixel)
    threshold = tl.load(line + 18)
    for kind in range(CLASSES):
        sums = pool + area * ring * kind
        score = _weighted(sums, below, of_below, live) + _weighted(sums, above, of_above, live)
        if DECISION == _LABEL:
            code = tl.where(score > highest, kind, code)
            highest = tl.maximum(highest, score)
        elif DECISION == _BITS:
            layer = tl.cast(kind, tl.int32) // _LAYER
            bit = kind - layer * _LAYER
            code = tl.where(bit > 0, code, 0) | (score > threshold).to(tl.int32) << bit
            is_full = (bit == _LAYER - 1) | (kind == CLASSES - 1)
            tl.store(target + layer * out_area, code.to(tl.uint8), mask=live & is_full)
        else:
            tl.store(target + kind * out_area, score, mask=live)
    if DECISION == _LABEL:
        tl.store(target, code.to(out.dtype.element_ty), mask=live)
