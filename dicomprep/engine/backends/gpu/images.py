"""The Triton kernels for images.

The table has a line of float32 for each image: its plane's address in two words, its tones, its place, its bend and
its effects, as far as the plan has them. For volumes, a line is tones, grid, bend and effects, and after those lines
come the slices.

Planes that are turned or bent take two launches. The first resizes them, and the second samples that result.
"""

import math
from collections.abc import Hashable
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine import devices
from dicomprep.engine import plan as plans
from dicomprep.engine.backends.gpu.geometry import (
    address_in,
    clip,
    divide,
    grid_lines,
    slice_lines,
    slices_around,
    turned,
)
from dicomprep.engine.backends.gpu.launch import Launch
from dicomprep.engine.integers import as_int16
from dicomprep.engine.plan import Crops, Grids, Plan
from dicomprep.engine.transfer import DeviceUpload, move, upload
from dicomprep.jit import kernel
from dicomprep.pixels.planes import Planes
from dicomprep.space import stack_geometry, warps

PLAIN_TILE = 1024  # output pixels of each program
WARPED_TILE = 256
INTERLEAVED_TILE = 512, 8  # output values in each of a program's stores, and its stores
LARGEST_TILE = 4096  # output values of a program that writes all channels of its pixels
_MOST_KEPT = 256
_kept: dict[Hashable, tuple[tuple[Tensor, int, int], Plan]] = {}  # with the plan, so that its ids stay its own
_NO_ADDRESSES = np.empty((0, 0), np.int64)
_NO_PLACES = np.empty((1, 0))
_NO_BENDS = np.empty((1, 0, warps.MODES, warps.MODES), np.float32)
_NO_EFFECTS = np.empty((1, 0), np.float32)

_EFFECT = tl.constexpr(plans.EFFECT)
_SLICE = tl.constexpr(2 + stack_geometry.SLICE)
_HASH_0, _HASH_1, _HASH_2 = map(tl.constexpr, plans.HASH)
_HASH_MEAN = tl.constexpr(plans.HASH_MEAN)
_HASH_SCALE = tl.constexpr(1 / plans.HASH_DEVIATION)


def run(planes: Planes, plan: Plan, out: Tensor, along: DeviceUpload | None) -> None:
    device = out.device
    if planes.in_ram or planes.memory[0].device != device:
        planes = move(planes, device)
    samples, channels = out.shape[:2]
    channels_each = plan.tones.shape[1]
    if planes.packed and plan.constant:
        table, lines, columns = _kept_table(planes, plan, device)
        aligned = False
    else:
        lines = samples * channels // channels_each
        on_host, aligned = _table(planes, plan, lines)
        columns = on_host.size // lines
        if type(plan.geometry) is Grids:
            on_host = np.concatenate([on_host, slice_lines(plan.geometry, planes.addresses)])
        table = along.send_with(on_host, device) if along else upload([on_host], device)[0]
    pool = as_int16(planes.memory[0]) if planes.packed else table
    source = planes.shape, planes.itemsize, planes.packed, aligned
    steps = plan.geometry and plan.geometry.kind, plan.effects is not None, channels_each
    if type(plan.geometry) is Crops and plan.geometry.turns:
        resized = torch.empty((samples, channels // channels_each, *plan.size), dtype=torch.float32, device=device)
        prepare_resizing(*source, channels_each, resized.shape[1:]).queue(pool, table, resized, lines, columns)
        pool = resized
    stream = prepare(*source, *steps, out.shape[1:], out.is_contiguous()).queue(pool, table, out, lines, columns)
    devices.keep_for(stream, planes.memory)


@lru_cache(maxsize=256)
def prepare(
    shape: tuple[int, int],
    itemsize: int,
    packed: bool,
    aligned: bool,
    geometry: tuple[object, ...] | None,
    effects: bool,
    channels_each: int,
    sample: tuple[int, ...],
    planar: bool,
) -> Launch:
    """Choose the kernel and settle its arguments. `sample` is the shape of one sample of the output."""
    channels, *size = sample
    out_area = math.prod(size)
    shared = {"out_area": out_area, "CHANNELS_EACH": channels_each, "WORD": tl.uint8 if itemsize == 1 else tl.int16}
    source = {"GATHER": not packed, "ALIGNED": aligned}
    if geometry is None and not planar and channels_each == channels:
        block, stores = INTERLEAVED_TILE
        tiles = triton.cdiv(out_area, block * stores) * channels_each
        return Launch(interleave_kernel, tiles, shared | source | {"tiles": tiles, "BLOCK": block, "STORES": stores})
    # Channels-last output is stored in whole pixels, so one program makes all images of a sample.
    images = channels // channels_each
    lanes = 1 if planar else triton.next_power_of_2(channels)
    block = min(WARPED_TILE if geometry else PLAIN_TILE, max(LARGEST_TILE // lanes, 16))
    tiles = triton.cdiv(out_area, block)
    programs = tiles * images if planar else tiles
    shared |= {"height": shape[0], "width": shape[1], "out_height": size[-2], "out_width": size[-1], "tiles": tiles}
    shared |= {"IMAGES": 1 if planar else images, "LANES": lanes, "BLOCK": block, "EFFECTS": effects}
    if geometry and geometry[0] == "grids":
        return Launch(volume_kernel, programs, shared | {"BEND": geometry[1]})
    _, turns, bends = geometry or (None, False, False)
    steps = {"area": shape[0] * shape[1], "CROP": geometry is not None, "TURN": turns, "BEND": bends}
    return Launch(transform_kernel, programs, shared | source | steps)


@lru_cache(maxsize=64)
def prepare_resizing(
    shape: tuple[int, int], itemsize: int, packed: bool, aligned: bool, channels_each: int, sample: tuple[int, ...]
) -> Launch:
    """Settle the first launch of planes that are turned. `sample` is the shape of one sample's resized images."""
    images, out_height, out_width = sample
    tiles = triton.cdiv(out_height * out_width, WARPED_TILE)
    sizes = {"area": shape[0] * shape[1], "out_area": out_height * out_width, "height": shape[0], "width": shape[1]}
    sizes |= {"out_height": out_height, "out_width": out_width, "tiles": tiles, "BLOCK": WARPED_TILE}
    source = {"WORD": tl.uint8 if itemsize == 1 else tl.int16, "GATHER": not packed, "ALIGNED": aligned}
    return Launch(resize_kernel, tiles * images, sizes | source | {"CHANNELS_EACH": channels_each})


def _table(planes: Planes, plan: Plan, images: int) -> tuple[NDArray[np.float32], bool]:
    """The flat lines of all images, and whether those have addresses that are all multiples of 16."""
    addresses = _NO_ADDRESSES if planes.packed else planes.addresses
    places = _NO_PLACES
    bends = _NO_BENDS
    if type(plan.geometry) is Grids:
        addresses = _NO_ADDRESSES
        places = grid_lines(plan.geometry)
    elif type(plan.geometry) is Crops:
        places = plan.geometry.places
        bends = _NO_BENDS if plan.geometry.bends is None else plan.geometry.bends
    effects = _NO_EFFECTS if plan.effects is None else plan.effects
    return _join_columns(images, addresses, plan.tones, places, bends, effects)


@kernel()
def _join_columns(
    images: int,
    addresses: NDArray[np.int64],
    tones: NDArray[np.float32],
    places: NDArray[np.float64],
    bends: NDArray[np.float32],
    effects: NDArray[np.float32],
) -> tuple[NDArray[np.float32], bool]:
    """Put the parts of a table side by side. One with fewer lines repeats, and one without columns is left out."""
    first = 2 if addresses.size else 0
    table = np.empty((images, first + tones[0].size + places[0].size + bends[0].size + effects[0].size), np.float32)
    column = _put_columns(table, first, tones)
    column = _put_columns(table, column, places)
    column = _put_columns(table, column, bends)
    _put_columns(table, column, effects)
    pairs = table.view(np.int64)  # every part has an even number of columns
    aligned = addresses.size > 0
    for image, address in enumerate(addresses.ravel()):
        pairs[image, 0] = address
        aligned &= address % 16 == 0
    return table.ravel(), aligned


@kernel()
def _put_columns(table: NDArray[np.float32], first: int, part: NDArray) -> int:
    """Fill the columns from `first` on, and return the next one."""
    values = part.ravel()
    width = part[0].size
    for line in range(len(table)):
        start = line % len(part) * width
        for column in range(width):
            table[line, first + column] = values[start + column]
    return first + width


def _kept_table(planes: Planes, plan: Plan, device: torch.device) -> tuple[Tensor, int, int]:
    """A constant plan's table, with its lines and columns. All samples are alike, so it has the lines of one.

    It stays on the GPU. It is copied at once and never freed, so any stream may read it.
    """
    key = device, id(plan.tones), id(plan.geometry), plan.planes.shape[1]
    if key in _kept:
        return _kept[key][0]
    lines = plan.planes.shape[1]
    table = _table(planes, plan.take([0]), lines)[0]
    if len(_kept) >= _MOST_KEPT or devices.is_capturing():
        return upload([table], device)[0], lines, table.size // lines
    kept = torch.from_numpy(table).to(device), lines, table.size // lines
    return _kept.setdefault(key, (kept, plan))[0]


@triton.jit
def _plane(
    pool: tl.tensor,
    line: tl.tensor,
    number: tl.tensor,
    area: tl.tensor,
    WORD: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A pointer to the first pixel of plane `number`."""
    if GATHER:
        plane = tl.load(line.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(WORD))
        if ALIGNED:
            plane = tl.multiple_of(plane, 16)
    else:
        plane = pool + number * area
    return plane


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
    step = divide(high - low, size)
    stretch = tl.maximum(step, 1.0)
    centre = low + (tl.where(flip > 0, size - 1 - i, i) + 0.5) * step
    slope = divide(1.0, stretch)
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
    return divide(total, tl.maximum(sum_x * sum_y, 1e-12))


@triton.jit
def _turn(
    image: tl.tensor,
    place: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    BEND: tl.constexpr,
) -> tl.tensor:
    """A resized image, turned and bent."""
    dx, dy = turned(place, y, x, out_height, out_width, BEND)
    u = dx + out_width * 0.5 - 0.5
    v = dy + out_height * 0.5 - 0.5
    value = tl.zeros_like(u)
    for corner in tl.static_range(4):
        near_x = tl.floor(u) + corner % 2
        near_y = tl.floor(v) + corner // 2
        inside = live & (near_x >= 0) & (near_x < out_width) & (near_y >= 0) & (near_y < out_height)
        share = (1 - tl.abs(u - near_x)) * (1 - tl.abs(v - near_y))
        value += share * tl.load(image + near_y.to(tl.int32) * out_width + near_x.to(tl.int32), mask=inside, other=0.0)
    return value


@triton.jit
def _affect(unit: tl.tensor, effect: tl.tensor, pixel: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Gamma, noise and cutout."""
    unit = tl.where(unit > 0, tl.exp2(tl.log2(tl.maximum(unit, 1e-30)) * tl.load(effect)), 0.0)
    hashed = pixel.to(tl.uint32) * _HASH_0 + tl.load(effect + 2).to(tl.uint32)
    hashed = (hashed ^ hashed >> 15) * _HASH_1
    hashed = (hashed ^ hashed >> 15) * _HASH_2
    hashed = hashed ^ hashed >> 15
    total = (hashed & 255) + (hashed >> 8 & 255) + (hashed >> 16 & 255) + (hashed >> 24)
    unit = clip(unit + (total.to(tl.float32) - _HASH_MEAN) * _HASH_SCALE * tl.load(effect + 1))
    across = (x >= tl.load(effect + 3)) & (x < tl.load(effect + 5))
    down = (y >= tl.load(effect + 4)) & (y < tl.load(effect + 6))
    return tl.where(across & down, 0.0, unit)


@triton.jit
def _shade(
    value: tl.tensor,
    tone: tl.tensor,
    effect: tl.tensor,
    pixel: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    EFFECTS: tl.constexpr,
) -> tl.tensor:
    """Window, effects and normalisation."""
    unit = clip(value * tl.load(tone) + tl.load(tone + 1))
    if EFFECTS:
        unit = _affect(unit, effect, pixel, y, x)
    return unit * tl.load(tone + 2) + tl.load(tone + 3)


@triton.jit
def _emit(
    value: tl.tensor,
    tone: tl.tensor,
    effect: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    pixel: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    out_area: tl.tensor,
    tile: tl.tensor,
    CHANNELS_EACH: tl.constexpr,
    IMAGES: tl.constexpr,
    LANES: tl.constexpr,
    EFFECTS: tl.constexpr,
) -> tl.tensor:
    """Write the channels of image `number`; or for channels-last, return the (pixels, LANES) `tile` with them in it."""
    if LANES > 1:
        lane = tl.arange(0, LANES)[None, :]
        shaded = _shade(
            value[:, None], tone + 4 * (lane % CHANNELS_EACH), effect, pixel[:, None], y[:, None], x[:, None], EFFECTS
        )
        tile = tl.where(lane // CHANNELS_EACH == number % IMAGES, shaded, tile)
    else:
        for f in tl.static_range(CHANNELS_EACH):
            shaded = _shade(value, tone + 4 * f, effect, pixel, y, x, EFFECTS)
            target = out + (number * CHANNELS_EACH + f) * out_area + pixel
            tl.store(target, shaded.to(out.dtype.element_ty), mask=pixel < out_area)
    return tile


@triton.jit
def _store_pixels(
    tile: tl.tensor,
    out: tl.tensor,
    sample: tl.tensor,
    first: tl.tensor,
    out_area: tl.tensor,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a (BLOCK, LANES) tile from pixel `first` on. Its spare lanes are squeezed out, so that stores are wide."""
    at = tl.arange(0, BLOCK * LANES)
    values = tl.reshape(tile, (BLOCK * LANES,))
    if CHANNELS < LANES:
        values = tl.gather(values, tl.minimum(at // CHANNELS, BLOCK - 1) * LANES + at % CHANNELS, 0)
    live = at < tl.minimum(out_area - first, BLOCK) * CHANNELS
    tl.store(out + (sample * out_area + first) * CHANNELS + at, values.to(out.dtype.element_ty), mask=live)


# Triton compiles again for each argument that is 1 or a multiple of 16. Only the two areas gain from that.
@triton.jit(do_not_specialize=["lines", "columns", "height", "width", "out_height", "out_width", "tiles"])
def transform_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    area: tl.tensor,
    out_area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    tiles: tl.tensor,
    CHANNELS_EACH: tl.constexpr,
    WORD: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
    CROP: tl.constexpr,
    TURN: tl.constexpr,
    BEND: tl.constexpr,
    EFFECTS: tl.constexpr,
    IMAGES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of `IMAGES` images.

    `pool` holds the planes where the table has no addresses, or under `TURN` the resized images.
    `LANES` is 1, or for channels-last the number of channels, rounded up to a power of two.
    """
    group = tl.program_id(0) // tiles
    first = tl.program_id(0) % tiles * BLOCK
    pixel = first + tl.arange(0, BLOCK)
    live = pixel < out_area
    y = pixel // out_width
    x = pixel % out_width
    tile = tl.zeros((BLOCK, LANES), tl.float32)
    for image in range(IMAGES):
        number = (group * IMAGES + image).to(tl.int64)  # pools and batches can pass 2**31 values
        line = table + (group * IMAGES + image) % lines * columns
        tone = line + 2 * GATHER
        place = tone + 4 * CHANNELS_EACH
        if TURN:
            value = _turn(pool + number * out_area, place, y, x, live, out_height, out_width, BEND)
        elif CROP:
            plane = _plane(pool, line, number, area, WORD, GATHER, ALIGNED)
            value = _resample(plane, place, y, x, live, height, width, out_height, out_width)
        else:
            value = _read(_plane(pool, line, number, area, WORD, GATHER, ALIGNED), pixel, live)
        effect = line + columns - _EFFECT
        tile = _emit(
            value, tone, effect, out, number, pixel, y, x, out_area, tile, CHANNELS_EACH, IMAGES, LANES, EFFECTS
        )
    if LANES > 1:
        _store_pixels(tile, out, group.to(tl.int64), first, out_area, CHANNELS_EACH * IMAGES, LANES, BLOCK)


@triton.jit(do_not_specialize=["lines", "columns", "height", "width", "out_height", "out_width", "tiles"])
def resize_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    area: tl.tensor,
    out_area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    tiles: tl.tensor,
    CHANNELS_EACH: tl.constexpr,
    WORD: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of an image that is resized and flipped, but still has its stored values."""
    number = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    live = pixel < out_area
    line = table + tl.program_id(0) // tiles % lines * columns
    plane = _plane(pool, line, number, area, WORD, GATHER, ALIGNED)
    place = line + 2 * GATHER + 4 * CHANNELS_EACH
    value = _resample(plane, place, pixel // out_width, pixel % out_width, live, height, width, out_height, out_width)
    tl.store(out + number * out_area + pixel, value, mask=live)


@triton.jit(do_not_specialize=["lines", "columns", "tiles"])
def interleave_kernel(
    pool: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    out_area: tl.tensor,
    tiles: tl.tensor,
    CHANNELS_EACH: tl.constexpr,
    WORD: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    STORES: tl.constexpr,
) -> None:
    """Part of a whole plane to channels-last output, counted in output values so that the stores can be wide.

    A program's stores lie BLOCK pixels apart, so each of its threads keeps to the same channels throughout.
    """
    number = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    line = table + tl.program_id(0) // tiles % lines * columns
    first = tile // CHANNELS_EACH * BLOCK * STORES
    value = tile % CHANNELS_EACH * BLOCK + tl.arange(0, BLOCK)
    source = _plane(pool, line, number, out_area, WORD, GATHER, ALIGNED) + first
    target = out + (number * out_area + first) * CHANNELS_EACH
    tone = line + 2 * GATHER + value % CHANNELS_EACH * 4
    gain = tl.load(tone)
    offset = tl.load(tone + 1)
    scale = tl.load(tone + 2)
    shift = tl.load(tone + 3)
    for store in tl.static_range(STORES):
        live = value < tl.minimum(out_area - first - store * BLOCK, BLOCK) * CHANNELS_EACH
        unit = clip(_read(source, store * BLOCK + value // CHANNELS_EACH, live) * gain + offset)
        tl.store(
            target + store * BLOCK * CHANNELS_EACH + value, (unit * scale + shift).to(out.dtype.element_ty), mask=live
        )


@triton.jit
def _bilinear(side: tl.tuple, width: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """What one of their two slices gives some voxels."""
    line, left, top, across, down, share = side
    plane = address_in(line, 0).to(tl.pointer_type(WORD))
    at = top * width + left
    upper = _read(plane, at, share > 0) * (1 - across) + _read(plane, at + 1, share > 0) * across
    lower = _read(plane, at + width, share > 0) * (1 - across) + _read(plane, at + width + 1, share > 0) * across
    return (upper * (1 - down) + lower * down) * share


@triton.jit(do_not_specialize=["lines", "columns", "height", "width", "out_height", "out_width", "tiles"])
def volume_kernel(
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
    tiles: tl.tensor,
    CHANNELS_EACH: tl.constexpr,
    WORD: tl.constexpr,
    BEND: tl.constexpr,
    EFFECTS: tl.constexpr,
    IMAGES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of `IMAGES` grids, which is stored as in `transform_kernel`."""
    group = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * BLOCK
    voxel = first + tl.arange(0, BLOCK)
    x = voxel % out_width
    y = voxel // out_width % out_height
    slices = table + lines * columns
    tile = tl.zeros((BLOCK, LANES), tl.float32)
    for image in range(IMAGES):
        number = group * IMAGES + image
        line = table + number * columns
        grid = line + 4 * CHANNELS_EACH
        below, above = slices_around(grid, slices, voxel, out_area, out_height, out_width, height, width, _SLICE, BEND)
        value = _bilinear(below, width, WORD) + _bilinear(above, width, WORD)
        effect = line + columns - _EFFECT
        tile = _emit(
            value, line, effect, out, number, voxel, y, x, out_area, tile, CHANNELS_EACH, IMAGES, LANES, EFFECTS
        )
    if LANES > 1:
        _store_pixels(tile, out, group, first, out_area, CHANNELS_EACH * IMAGES, LANES, BLOCK)
