"""The fused CPU back end: from planes wherever they lie to the finished batch, in one pass.

The kernels for images take the output by its address. It is float32, and holds whole channels or, for `_LAST`, whole
pixels.
"""

import math
from functools import partial

import numpy as np
from numba import carray, njit
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Floats32
from dicomprep.engine.autotune import Autotuner
from dicomprep.engine.devices import CPU
from dicomprep.engine.plan import (
    EFFECT,
    GAMMA,
    HASH,
    HASH_DEVIATION,
    HASH_MEAN,
    NOISE,
    SEED,
    Grids,
    MaskPlan,
    Plan,
    ScorePlan,
)
from dicomprep.engine.threads import in_parallel
from dicomprep.engine.transfer import DeviceUpload, move, move_tiled
from dicomprep.jit import kernel
from dicomprep.pixels import crops, mask_volumes, scores, tiles, volumes
from dicomprep.pixels.bends import NO_BEND
from dicomprep.pixels.intrinsics import (
    LINE,
    clip,
    fence,
    load,
    multiply_add,
    pointer,
    repeat,
    store,
    stream,
    wide_vectors,
)
from dicomprep.pixels.planes import Planes
from dicomprep.pixels.tiles import LAYER, TiledPlanes
from dicomprep.space.warps import MODES, PLACE

#: The output's address, its layout, and its channels.
OutputPlace = tuple[int, int, int]

_FAST = {"nnan", "nsz", "contract"}
_SURELY_CACHED = 8 << 20  # bytes of output
_STRETCH = 2048  # pixels that are streamed to one channel before the next has its turn
_PLANAR, _STREAMED, _LAST = range(3)
_PIXEL_TYPES: dict[int, np.integer] = {
    1: np.uint8(0),
    2: np.uint16(0),
}  # their type tells a kernel what the planes hold
_NO_EFFECTS = np.empty((0, EFFECT), np.float32)
_NO_BENDS = np.empty((1, 0, MODES, MODES), np.float32)
_NO_GRID_BENDS = NO_BEND[None]
_NO_PLACES = np.empty((0, PLACE))
# Whether large outputs are faster written through the cache or past it differs from one CPU to the next.
_stores = Autotuner([_STREAMED, _PLANAR])
_f = np.float32
_u = np.uint32


def run(planes: Planes, plan: Plan, out: Tensor, along: DeviceUpload | None) -> None:
    planes = planes if planes.in_ram else move(planes, CPU)
    if not out.is_contiguous():
        _run(planes, plan, out, _LAST)
    elif out.nbytes < _SURELY_CACHED:
        _run(planes, plan, out, _PLANAR)
    else:
        _stores.run((out.nbytes.bit_length(), plan.geometry is None), partial(_run, planes, plan, out))


def _run(planes: Planes, plan: Plan, out: Tensor, layout: int) -> None:
    addresses = planes.addresses.ravel()
    word = _PIXEL_TYPES[planes.itemsize]
    pixels = math.prod(plan.size)
    samples, each = plan.counts
    images = samples * each
    channels_each = plan.channels_each
    target = out.data_ptr(), layout, each * channels_each
    effects = _NO_EFFECTS if plan.effects is None else plan.effects
    if plan.geometry is None:  # a kernel of its own, which compiles in a fraction of the time
        loop = partial(_shade_planes, addresses, word, pixels, plan.tones, target)
    elif isinstance(plan.geometry, Grids):
        grids = plan.geometry.grids.reshape(images, -1)
        stacks = planes.shape, (1, *plan.size)[-3:], plan.geometry.slices, grids, _bends_of(plan.geometry)
        loop = partial(_sample_stacks, addresses, word, *stacks, plan.tones, effects, target)
    else:
        places, bends, _ = plan.geometry
        geometry = planes.shape, plan.size, places, _NO_BENDS if bends is None else bends
        loop = partial(_crop_planes, addresses, word, *geometry, plan.tones, effects, target)
    in_parallel(loop, images, images * (pixels * channels_each + planes.shape[0] * planes.shape[1]))


def _bends_of(geometry: Grids) -> Floats32:
    return _NO_GRID_BENDS if geometry.bends is None else geometry.bends


def run_masks(planes: TiledPlanes, plan: MaskPlan, out: Tensor) -> None:
    planes = move_tiled(planes, CPU)
    data = planes.data.numpy()
    word = _PIXEL_TYPES[planes.itemsize]
    target = out.numpy().view(np.uint8) if plan.bits else out.numpy()
    if isinstance(plan.geometry, Grids):
        addresses = np.ascontiguousarray(data.ctypes.data + 4 * planes.starts.T)
        stacks = planes.shape, plan.geometry.slices, plan.geometry.grids[:, 0], _bends_of(plan.geometry)
        loop = partial(_sample_masks, addresses, word, *stacks, target)
    else:
        places, bends, _ = plan.geometry or (_NO_PLACES, None, False)
        geometry = planes.shape, places, _NO_BENDS if bends is None else bends
        loop = partial(_crop_masks, data, planes.starts, word, *geometry, target)
    in_parallel(loop, len(out) * planes.starts.shape[-1], 2 * out.numel())


def run_scores(sums: Tensor, plan: ScorePlan, out: Tensor) -> None:
    loop = partial(scores.to_planes, sums.numpy(), *plan, out.numpy())
    in_parallel(loop, len(out), out[:, 0].numel() * len(sums))


@kernel(nogil=True)
def _crop_masks(
    data: NDArray[np.int32],
    starts: NDArray[np.int64],
    word: np.integer,
    shape: tuple[int, ...],
    places: NDArray[np.float64],
    bends: Floats32,
    out: NDArray,
    start: int,
    stop: int,
) -> None:
    """Make some layers of a batch, counted through all its samples."""
    plane = np.full((1, *shape), word)
    moved = np.full((1, *out.shape[2:]), word) if len(places) else plane
    for i in range(start, stop):
        sample, layer = divmod(i, starts.shape[2])
        plane[:] = 0
        for first in starts[sample, :, layer]:
            tiles.unpack(data[first:], plane[0], out.itemsize == 1)
        if len(places):
            crops.pick_nearest(plane, places[sample], bends[sample % len(bends)], moved)
        for channel in range(layer * LAYER, min((layer + 1) * LAYER, out.shape[1])):
            mask_volumes.write(moved.reshape(-1), channel % LAYER, out[sample, channel].reshape(-1))


@kernel(nogil=True)
def _sample_masks(
    addresses: NDArray[np.int64],
    word: np.integer,
    shape: tuple[int, ...],
    slices: NDArray[np.float64],
    grids: NDArray[np.float64],
    bends: Floats32,
    out: NDArray,
    start: int,
    stop: int,
) -> None:
    """Make some layers of a batch, counted through all its samples."""
    for i in range(start, stop):
        sample, layer = divmod(i, len(addresses))
        channels = out[sample][layer * LAYER : (layer + 1) * LAYER]
        mask_volumes.sample(addresses[layer], word, shape, slices, grids[sample], bends[sample % len(bends)], channels)


@kernel(nogil=True)
def _shade_planes(
    addresses: NDArray[np.int64],
    word: np.integer,
    pixels: int,
    tones: Floats32,
    target: OutputPlace,
    start: int,
    stop: int,
) -> None:
    for i in range(start, stop):
        tone = tones[i % len(tones)]
        _emit(carray(pointer(addresses[i], word), pixels), tone, target, i * len(tone))


@kernel(nogil=True)
def _crop_planes(
    addresses: NDArray[np.int64],
    word: np.integer,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    places: NDArray[np.float64],
    bends: Floats32,
    tones: Floats32,
    effects: Floats32,
    target: OutputPlace,
    start: int,
    stop: int,
) -> None:
    image = np.empty(size, np.float32)
    for i in range(start, stop):
        place = places[i]
        bend = bends[i % len(bends)]
        crops.resample(carray(pointer(addresses[i], word), shape), place, image)
        if len(bend) or (place[6], place[7], place[8], place[9]) != (1, 0, 0, 1):
            crops.turn(image, place, bend)
        _finish(image.ravel(), size, tones[i % len(tones)], effects, target, i)


@kernel(nogil=True)
def _sample_stacks(
    addresses: NDArray[np.int64],
    word: np.integer,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    slices: NDArray[np.float64],
    grids: NDArray[np.float64],
    bends: Floats32,
    tones: Floats32,
    effects: Floats32,
    target: OutputPlace,
    start: int,
    stop: int,
) -> None:
    image = np.empty(size, np.float32)
    for i in range(start, stop):
        volumes.sample(addresses, word, shape, slices, grids[i], bends[i % len(bends)], image, 0)
        _finish(image.ravel(), size[1:], tones[i % len(tones)], effects, target, i)


@kernel(nogil=True)
def _finish(
    values: Floats32, size: tuple[int, ...], tone: Floats32, effects: Floats32, target: OutputPlace, image: int
) -> None:
    """Write the channels of image number `image`, with its effects if there are any."""
    first = image * len(tone)
    if not len(effects):
        _emit(values, tone, target, first)
        return
    unit = np.empty_like(values)
    normalise = np.zeros((1, 4), np.float32)
    normalise[0, 0] = 1
    for f in range(len(tone)):
        if f == 0 or (tone[f, 0], tone[f, 1]) != (tone[f - 1, 0], tone[f - 1, 1]):  # channels mostly share a window
            _affect(values, size, tone[f, 0], tone[f, 1], effects[image], unit)
        normalise[0, 2] = tone[f, 2]
        normalise[0, 3] = tone[f, 3]
        _emit(unit, normalise, target, first + f)


@kernel(nogil=True, fastmath=_FAST, error_model="numpy")
def _affect(
    values: Floats32, size: tuple[int, ...], gain: float, offset: float, effect: Floats32, unit: Floats32
) -> None:
    """Fill `unit` with the windowed values after gamma, noise and cutout."""
    wide_vectors()
    for x in range(values.size):
        unit[x] = min(max(values[x] * gain + offset, _f(0)), _f(1))
    gamma = effect[GAMMA]
    if gamma != 1:
        for x in range(unit.size):
            unit[x] = _power(unit[x], gamma)
    strength = effect[NOISE] / _f(HASH_DEVIATION)
    seed = _u(effect[SEED])
    if strength:
        for x in range(unit.size):
            unit[x] = min(max(unit[x] + _noise(x, seed) * strength, _f(0)), _f(1))
    height, width = size
    x0, y0, x1, y1 = effect[3:7]
    for row in range(unit.size // width):
        if y0 <= row % height < y1:
            for x in range(max(int(x0), 0), min(int(x1), width)):
                unit[row * width + x] = 0


@njit(inline="always")
def _noise(pixel: int, seed: np.uint32) -> np.float32:
    hashed = _u(_u(pixel) * _u(HASH[0]) + seed)
    hashed = _u(_u(hashed ^ hashed >> _u(15)) * _u(HASH[1]))
    hashed = _u(_u(hashed ^ hashed >> _u(15)) * _u(HASH[2]))
    hashed = _u(hashed ^ hashed >> _u(15))
    total = (hashed & _u(255)) + (hashed >> _u(8) & _u(255)) + (hashed >> _u(16) & _u(255)) + (hashed >> _u(24))
    return _f(np.int32(total)) - _f(HASH_MEAN)


@njit(inline="always")
def _power(base: np.float32, exponent: np.float32) -> np.float32:
    """`base ** exponent` for a base from 0 to 1, within 1e-6. Unlike the C library's, it vectorises."""
    bits = _f(max(base, _f(1e-30))).view(np.int32)
    twos = np.int32(bits - 0x3F3504F3) >> 23  # leaves a mantissa between the square roots of 1/2 and 2
    mantissa = np.int32(bits - (twos << 23)).view(np.float32)
    t = (mantissa - _f(1)) / (mantissa + _f(1))
    square = t * t
    atanh = t * (_f(1) + square * (_f(1 / 3) + square * (_f(1 / 5) + square * _f(1 / 7))))
    log2 = max((_f(np.int32(twos)) + atanh * _f(2 / math.log(2))) * exponent, _f(-120))
    whole = np.int32(log2 - _f(0.5))
    r = (log2 - _f(whole)) * _f(math.log(2))
    tail = _f(1 / 6) + r * (_f(1 / 24) + r * (_f(1 / 120) + r * _f(1 / 720)))
    exp = _f(1) + r * (_f(1) + r * (_f(1 / 2) + r * tail))
    return exp * np.int32(whole + 127 << 23).view(np.float32) if base > 0 else _f(0)


@njit(inline="always")
def _shade(value: np.number, gain: float, offset: float, scale: float, shift: float) -> np.float32:
    return min(max(_f(value) * gain + offset, _f(0)), _f(1)) * scale + shift


@kernel(nogil=True, fastmath=_FAST)
def _emit(values: NDArray, tone: Floats32, target: OutputPlace, first: int) -> None:
    """Write one channel for each line of `tone`, from channel `first` on, which is counted through the whole batch."""
    address, layout, channels = target
    pixels = values.size
    channel = first % channels
    sample = carray(pointer(address + 4 * (first - channel) * pixels, _f(0)), channels * pixels)
    if layout == _LAST:
        _interleave(values, tone, sample, channel)
    elif layout == _PLANAR and len(tone) == 3:
        _write_three(values, tone, sample, channel * pixels)
    else:
        _write_in_turn(values, tone, sample, channel * pixels, layout == _STREAMED)


@kernel(nogil=True, fastmath=_FAST)
def _interleave(values: NDArray, tone: Floats32, sample: Floats32, channel: int) -> None:
    wide_vectors()
    channels = sample.size // values.size
    if channels == 3 and len(tone) == 3:  # a known stride lets the compiler vectorise
        g0, o0, s0, t0 = tone[0]
        g1, o1, s1, t1 = tone[1]
        g2, o2, s2, t2 = tone[2]
        for x in range(values.size):
            value = values[x]
            sample[3 * x] = _shade(value, g0, o0, s0, t0)
            sample[3 * x + 1] = _shade(value, g1, o1, s1, t1)
            sample[3 * x + 2] = _shade(value, g2, o2, s2, t2)
        return
    for f in range(len(tone)):
        gain, offset, scale, shift = tone[f]
        for x in range(values.size):
            sample[np.uint64(x * channels + channel + f)] = _shade(values[x], gain, offset, scale, shift)


@njit(inline="always")
def _in_lines(tone: Floats32, f: int) -> tuple:
    return repeat(tone[f, 0]), repeat(tone[f, 1]), repeat(tone[f, 2]), repeat(tone[f, 3])


@kernel(nogil=True, fastmath=_FAST)
def _write_three(values: NDArray, tone: Floats32, out: Floats32, place: int) -> None:
    """Three channels in one pass over the values, which also keeps three streams of stores under way."""
    wide_vectors()
    pixels = values.size
    g0, o0, s0, t0 = _in_lines(tone, 0)
    g1, o1, s1, t1 = _in_lines(tone, 1)
    g2, o2, s2, t2 = _in_lines(tone, 2)
    one_window = tone[0, 0] == tone[1, 0] == tone[2, 0] and tone[0, 1] == tone[1, 1] == tone[2, 1]
    tail = pixels - pixels % LINE
    for x in range(0, tail, LINE):
        line = load(values, x)
        unit = clip(multiply_add(line, g0, o0))
        store(out, place + x, multiply_add(unit, s0, t0))
        store(out, place + pixels + x, multiply_add(unit if one_window else clip(multiply_add(line, g1, o1)), s1, t1))
        store(
            out, place + 2 * pixels + x, multiply_add(unit if one_window else clip(multiply_add(line, g2, o2)), s2, t2)
        )
    for f in range(3):
        for x in range(tail, pixels):
            out[place + f * pixels + x] = _shade(values[x], tone[f, 0], tone[f, 1], tone[f, 2], tone[f, 3])


@kernel(nogil=True, fastmath=_FAST)
def _write_in_turn(values: NDArray, tone: Floats32, out: Floats32, place: int, streamed: bool) -> None:
    """Any number of channels, a stretch of each in turn. Streamed stores don't read a line before they overwrite it."""
    wide_vectors()
    pixels = values.size
    start = int(np.int64(out.ctypes.data)) // 4
    for first in range(0, pixels, _STRETCH):
        for f in range(len(tone)):
            # No views: counting their references is a locked instruction, which stalls streaming.
            channel = place + f * pixels
            head = min(-(start + channel) % LINE, pixels)  # values before a cache line begins
            tail = head + (pixels - head) // LINE * LINE
            gain, offset, scale, shift = _in_lines(tone, f)
            for x in range(head + first, min(head + first + _STRETCH, tail), LINE):
                shaded = multiply_add(clip(multiply_add(load(values, x), gain, offset)), scale, shift)
                if streamed:
                    stream(out, channel + x, shaded)
                else:
                    store(out, channel + x, shaded)
            for i in range(0 if first else head + pixels - tail):
                x = i if i < head else tail + i - head
                out[channel + x] = _shade(values[x], tone[f, 0], tone[f, 1], tone[f, 2], tone[f, 3])
    if streamed:
        fence()
