"""The batch maker: a transform's settings at one moment, and the three ways in which they make a batch.

The transform, the loader, replay and the adapters all make their batches here. The maker turns the settings and a warp
into a plan, and has the renderer carry that out.
"""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.arrays import Floats, Floats32, Rows
from dicomprep.batches.augment import Augment
from dicomprep.batches.statistics import PerChannel
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine import plan as plans
from dicomprep.engine.devices import CPU, refuse_capture
from dicomprep.engine.integers import as_uint16, from_unit, to_float
from dicomprep.engine.plan import Crops, Grids, Plan
from dicomprep.engine.renderer import Output, Renderer, check_out, fill
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import DeviceUpload, gather
from dicomprep.errors import SettingError
from dicomprep.pixels.curves import Ramp, window
from dicomprep.pixels.units import SCALES
from dicomprep.recipe import CT_WINDOWS, UNITS, Recipe
from dicomprep.space import warps
from dicomprep.space.boxes import as_boxes
from dicomprep.space.stack_geometry import GRID, view_affines
from dicomprep.space.volume_views import POSE

Size = tuple[int, int]
#: A name, or a centre and a width, for each channel.
Windows = tuple[str | tuple[float, float], ...] | None
USUAL_STD = 0.1  #: a transform with a smaller one is taken to allow for values that fill little of their range
_FLAT = 5e-4  # of the mean: a deviation that the index's rounding could leave of an image with one value


class BatchMaker(NamedTuple):
    """Makes batches by fixed settings, which are those of a `BatchTransform`. Threads may share it.

    A *sample* shows one or more planes as its channels: the slices around a row, or the frames of a history. With only
    a renderer and an output, the maker has no transform, and gives the planes as integers.
    """

    renderer: Renderer
    output: Output
    integers: bool = True
    # From here on, the settings that a transform has under the same names:
    mean: PerChannel = (0.0,)
    std: PerChannel = (1.0,)
    size: Size | None = None
    crop: Size | None = None
    windows: Windows = None
    units: str = "hu"
    slices: tuple[int, ...] | None = None
    zscore: bool = False
    count_padding: bool = False
    augment: Augment | None = None  #: None in evaluation mode

    def planes(
        self,
        source: PlaneSource,
        numbers: Rows,
        form: tuple[Size, int],
        warp: Warp | None = None,
        *,
        history: int = 1,
        statistics: Floats | None = None,
        out: Tensor | None = None,
        along: DeviceUpload | None = None,
    ) -> Tensor:
        """A batch of whole planes, as (B, C, H, W).

        Args:
            source: Holds the planes.
            numbers: (B, S): the planes of each sample.
            form: The planes' height and width, and the bytes in a pixel.
            warp: Without one, the batch has the fixed crop and size.
            history: How many frames a sample's planes make up.
            statistics: For `zscore`, each plane's mean and deviation; by default as the source or its pixels say.
            out: A tensor to fill instead of a new one.
            along: Small arrays to send to the device along with the plan.
        """
        if self.integers:
            return _integers_in(out, as_uint16(gather(source.locate(numbers), self.output.device)))
        channels_each = _channels_each(self.mean, self.windows, numbers.shape[1] // history, history)
        plan = self._plan_planes(numbers, *form, warp, channels_each)
        if self.zscore:
            statistics = _statistics(source, numbers, self.count_padding) if statistics is None else statistics
            plan = _standardised(plan, statistics, warp)
        return self.renderer.render(source, plan, self.output, out, along)

    def views(
        self,
        cache: Cache,
        rows: Rows,
        numbers: NDArray,
        size: tuple[int, ...],
        warp: Warp | None = None,
        *,
        source: PlaneSource | None = None,
        out: Tensor | None = None,
        along: DeviceUpload | None = None,
    ) -> Tensor:
        """A batch of views or volume views, as (B, C, *size). The crop, size and warp act on each view as on a plane.

        Args:
            cache: That the views point into.
            rows: (B, K): the checked rows of each sample's history.
            numbers: (B, K, 4) checked boxes, or (B, K, POSE) checked poses.
            size: At which a view is shown: (H, W), or (D, H, W) for volume views.
            warp: As for `planes`.
            source: Holds the cache's planes in its place, such as a copy on a GPU.
            out: As for `planes`.
            along: As for `planes`.
        """
        plan = self._plan_views(cache, rows, numbers, size, warp)
        if self.zscore:
            plan = _standardised(plan, cache.statistics(rows, self.count_padding), warp)
        return self._render(cache if source is None else source, plan, cache, out, along)

    def volumes(
        self,
        cache: Cache,
        rows: Rows,
        affines: Floats,
        size: tuple[int, ...],
        tones: Warp | None,
        bends: Floats32 | None = None,
    ) -> Tensor:
        """A batch of 3D patches, as (B, C, D, H, W).

        Args:
            cache: That holds the stacks.
            rows: (B,): a checked row of each patch's stack.
            affines: (B, 3, 4): from the indices (x, y, z, 1) of each patch's voxels to patient coordinates.
            size: (D, H, W).
            tones: A warp, of which only the changes in tone are applied.
            bends: Of the patches, as `Grids` has them.
        """
        plan = self._plan_grids(cache, rows[:, None], affines[:, None], size, tones, bends)
        if self.zscore:
            plan = _standardised(plan, cache.statistics(rows, self.count_padding), tones)
        return self._render(cache, plan, cache)

    def _render(
        self,
        source: PlaneSource,
        plan: Plan,
        cache: Cache,
        out: Tensor | None = None,
        along: DeviceUpload | None = None,
    ) -> Tensor:
        if not self.integers:
            return self.renderer.render(source, plan, self.output, out, along)
        return _integers_in(out, from_unit(self.renderer.render(source, plan, self.output), cache.recipe.itemsize))

    # What a batch will show

    @property
    def warps(self) -> bool:
        """Whether the images are cropped, resized or augmented."""
        return bool(self.size or self.crop or self.augment)

    def moves(self, plane: Size) -> bool:
        """Whether a pixel of a plane of some size may lie elsewhere in its image."""
        return not {self.size, self.crop} <= {None, plane} or bool(self.augment and self.augment.moves)

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise if the windows can't apply to a recipe's planes. Warn if those need windows to be seen."""
        if recipe.window in UNITS and not self.windows and USUAL_STD < min(self.std) < 1:
            example = "windows=['soft-tissue']" if recipe.window == "hu" else "windows=[(5, 10)], units='suv'"
            warnings.warn(
                f"A cache made with window={recipe.window!r} spans a far wider range than tissue does, so without a "
                f"window its images have little contrast. Give the transform one, as in {example}.",
                stacklevel=3,
            )
        if self.windows and recipe.window != self.units:
            mend = f" Give the transform units={recipe.window!r}." if recipe.window in UNITS else ""
            raise SettingError(
                f"windows need a cache made with window={self.units!r}, not window={recipe.window!r}.{mend}"
            )

    def check_volume(self, cache: Cache, row: int) -> None:
        """Raise unless the stack of a checked row is a volume that these settings can show."""
        if self.slices:
            raise SettingError("A transform with slices can't show volume views. Give the views a depth instead.")
        if self.augment and self.augment.elastic:
            raise SettingError("elastic bends planes, and can't be applied to volume views. Use dp.Patches(elastic=).")
        cache.stack_index.volume_of(row)

    def channels_each(self, per_frame: int, history: int) -> int:
        """How many channels each plane fills: one if a frame or its history has enough planes, and else all."""
        return _channels_each(self.mean, self.windows, per_frame, history)

    def rows_read(self, cache: Cache, rows: Rows, numbers: NDArray, size: tuple[int, ...]) -> Rows:
        """The rows whose planes `views` would read without a warp."""
        return self._plan_views(cache, rows, numbers, size, None).planes

    def rows_shown(self, cache: Cache, rows: Rows) -> Rows:
        """For checked rows, the rows that fill their channels, along a new last axis."""
        return cache.stack_index.aligned_neighbours(rows, np.array(self.slices)) if self.slices else rows[..., None]

    def draw(
        self, count: int, shape: Sequence[int], boxes: ArrayLike | None = None, rng: np.random.Generator | None = None
    ) -> Warp:
        """The warp of `count` planes of `shape`. It is random only with both `augment` and `rng`."""
        extent = np.array(shape[::-1])
        crop = np.array((self.crop or shape)[::-1])
        size = self.size or self.crop or (shape[0], shape[1])
        if boxes is not None:
            boxes = as_boxes(boxes, count)
        else:
            corner = np.tile(np.round((extent - crop) / 2), (count, 1))
            if rng and self.augment and self.augment.random_crop:
                corner = rng.integers(np.minimum(extent - crop, 0), np.maximum(extent - crop, 0) + 1, (count, 2))
            boxes = np.concatenate([corner, corner + crop], axis=1, dtype=np.float64)
        if rng and self.augment:
            warp = self.augment.draw(boxes, size, rng)
        else:
            warp = Warp(size, boxes, np.zeros((count, 2), bool), np.zeros(count), np.ones(count), np.zeros(count))
        warp.shape = tuple(map(int, shape))
        return warp

    # Plans

    def _plan_planes(self, planes: Rows, shape: Size, itemsize: int, warp: Warp | None, channels_each: int) -> Plan:
        """The plan for (B, S) planes. Without a warp, its tables are made only once."""
        each = planes.shape[1]
        if warp is not None:
            tones, effects = self._shading(itemsize, warp, each, channels_each)
            bends = None if warp.bends is None else warp.bends.repeat(each, axis=0)
            return Plan(planes, warp.size, tones, Crops.of(warp.places().repeat(each, axis=0), bends), effects)
        tones = _tone_table(self.mean, self.std, self.windows, self.units, itemsize, channels_each)
        if not self.size and not self.crop:
            return Plan(planes, shape, tones, constant=True)
        size, crops = _fixed_crops(self.size, self.crop, shape, planes.size)
        return Plan(planes, size, tones, crops, constant=True)

    def _plan_views(self, cache: Cache, rows: Rows, numbers: NDArray, size: tuple[int, ...], warp: Warp | None) -> Plan:
        if numbers.shape[-1] != POSE:
            if len(size) == 3:
                raise SettingError(f"A size of {size} needs dp.VolumeView observations, not a dp.View.")
            return self._plan_boxes(cache, rows, numbers, (size[0], size[1]), warp)
        affines = view_affines(numbers.reshape(rows.size, -1), (1, *size)[-3:]).reshape(*rows.shape, 3, 4)
        if warp is None and (self.size or self.crop):
            warp = self.draw(len(rows), size[-2:])
        if warp is not None:
            affines = warp.move_affines(affines)
            size = (*size[:-2], *warp.size)
        return self._plan_grids(cache, rows, affines, size, warp)

    def _plan_boxes(self, cache: Cache, rows: Rows, boxes: NDArray, shape: Size, warp: Warp | None) -> Plan:
        """Resizing each box to `shape` and warping that are carried out as one resampling."""
        shown = self.rows_shown(cache, rows)
        samples, history, per_frame = shown.shape
        planes = shown.reshape(samples, -1)
        boxes = boxes.repeat(per_frame, axis=1).reshape(-1, 4).astype(np.float64, copy=False)
        plan = self._plan_planes(planes, shape, cache.recipe.itemsize, warp, self.channels_each(per_frame, history))
        crops = plan.geometry or _fixed_crops(None, None, shape, planes.size)[1]
        assert isinstance(crops, Crops)
        places = crops.places.copy()
        if plan.geometry:
            zoom = np.tile((boxes[:, 2:] - boxes[:, :2]) / shape[::-1], 2)
            # Each edge is measured from its own side, so that a warp of the whole view gives the very same box.
            boxes = boxes + (places[:, warps.BOX] - (0, 0, *shape[::-1])) * zoom
        places[:, warps.BOX] = boxes
        return Plan(planes, plan.size, plan.tones, Crops(places, crops.bends, crops.turns), plan.effects)

    def _plan_grids(
        self,
        cache: Cache,
        rows: Rows,
        affines: Floats,
        size: tuple[int, ...],
        warp: Warp | None,
        bends: Floats32 | None = None,
    ) -> Plan:
        """The plan for (B, S) grids of voxels. Only the warp's tones are applied."""
        self.check_volume(cache, rows.item(0))
        planes, grids = stack_grids(cache, rows, affines, size, bends)
        history = rows.shape[1]
        tones, effects = self._shading(cache.recipe.itemsize, warp, history, self.channels_each(1, history))
        return Plan(planes, size, tones, grids, effects)

    def _shading(
        self, itemsize: int, warp: Warp | None, each: int, channels_each: int
    ) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """The tones and the effects of a plan whose samples have `each` images."""
        if warp is None:
            return _tone_table(self.mean, self.std, self.windows, self.units, itemsize, channels_each), None
        tones = channel_tones(self.mean, self.std, self.windows, self.units, itemsize)
        channels = np.tile(tones, (len(warp), 1, 1)) if self.zscore else _jitter(tones, warp, self.windows, self.units)
        channels = channels.astype(np.float32)
        return np.tile(channels, (1, each * channels_each // len(self.mean), 1)).reshape(
            -1, channels_each, 4
        ), _effects(warp, each)


def stack_grids(
    cache: Cache, rows: Rows, affines: Floats, size: tuple[int, ...], bends: Floats32 | None = None
) -> tuple[Rows, Grids]:
    """The geometry of (B, S) grids, each in the stack of its row; and before it, the rows of that geometry's slices."""
    index = cache.stack_index
    stacks = index.number[rows]
    grids = np.empty((*rows.shape, GRID))
    planes = []
    slices = []
    first = 0
    for number, row in sorted(dict(zip(stacks.ravel().tolist(), rows.ravel().tolist(), strict=True)).items()):
        stack = index.volume_of(row)
        in_stack = stacks == number
        grids[in_stack] = lines = stack.grids(affines[in_stack], first)
        reach = stack.reach(lines, (1, *size)[-3:], None if bends is None else bends[in_stack[:, 0]])
        # Slices out of reach are named by one within it, so that they never travel to a device.
        planes.append(stack.rows[np.arange(len(stack.rows)).clip(reach[0], reach[-1])])
        slices.append(stack.slices)
        first += len(stack.rows)
    return np.concatenate(planes), Grids(grids, np.concatenate(slices), bends)


#: The names of a transform's settings that shape its images.
SETTINGS = BatchMaker._fields[BatchMaker._fields.index("mean") :]


@lru_cache(maxsize=64)
def _channels_each(mean: PerChannel, windows: Windows, per_frame: int, history: int) -> int:
    channels = len(mean)
    has_one_window = not windows or len(windows) == 1
    return 1 if per_frame == channels or (per_frame * history == channels and has_one_window) else channels


def _integers_in(out: Tensor | None, integers: Tensor) -> Tensor:
    """A batch of integers, in `out` if that is given."""
    if out is None:
        return integers
    check_out(out, integers.shape, integers.dtype, integers.device)
    return fill(out, integers)


@lru_cache(maxsize=64)
def _fixed_crops(size: Size | None, crop: Size | None, shape: Size, images: int) -> tuple[Size, Crops]:
    warp = BatchMaker(Renderer(), Output(), size=size, crop=crop).draw(images, shape)
    return warp.size, Crops.of(warp.places())


def _statistics(source: PlaneSource, numbers: Rows, count_padding: bool) -> Floats:
    """The mean and the deviation of each plane's stack, where the source knows them; or else of its own pixels."""
    if hasattr(source, "statistics"):
        return source.statistics(numbers, count_padding)
    refuse_capture("A z-score of a tensor's own pixels", "Call the transform outside the graph, with out=images.")
    planes = source.locate(numbers)
    pixels = to_float(gather(planes, CPU)).reshape(numbers.size, math.prod(planes.shape)).numpy()
    return np.column_stack([pixels.mean(1, np.float64), pixels.std(1, np.float64)]) / (256**planes.itemsize - 1)


def _standardised(plan: Plan, statistics: Floats, warp: Warp | None) -> Plan:
    """Change a one-channel plan to give z-scores. Contrast, brightness and noise then count in standard deviations."""
    if not statistics.size:
        return plan
    mean, std = statistics.reshape(-1, 2).T
    std = np.where(std > _FLAT * mean, std, 1)
    each = plan.counts[1]
    contrast, brightness = (1.0, 0.0) if warp is None else (warp.contrast.repeat(each), warp.brightness.repeat(each))
    tones = np.zeros((len(mean), 1, 4), np.float32)
    tones[:, 0, 0] = plan.tones[0, 0, 0]
    tones[:, 0, 2] = contrast / std
    tones[:, 0, 3] = brightness - mean * contrast / std
    if plan.effects is not None:
        plan.effects[:, plans.NOISE] *= std
    return plan._replace(tones=tones, constant=False)


def _effects(warp: Warp, each: int) -> NDArray[np.float32] | None:
    if warp.gamma is None and warp.noise is None and warp.cutouts is None:
        return None
    effects = np.zeros((len(warp), plans.EFFECT), np.float32)
    effects[:, plans.GAMMA] = 1 if warp.gamma is None else warp.gamma
    if warp.noise is not None:
        effects[:, [plans.NOISE, plans.SEED]] = warp.noise
    if warp.cutouts is not None:
        effects[:, plans.CUTOUT] = warp.cutouts
    return effects.repeat(each, axis=0)


def channel_tones(mean: PerChannel, std: PerChannel, windows: Windows, units: str, itemsize: int) -> list[PerChannel]:
    """Each channel's gain, offset, scale and shift."""
    ramps = [(1 / (256**itemsize - 1), 0.0)]
    if windows:
        if itemsize != 2:
            raise SettingError(f"windows need the uint16 planes of window={units!r}, not uint8.")
        ramps = [_ramp(*(CT_WINDOWS[w] if isinstance(w, str) else w), units) for w in windows]
    return [(*ramps[c % len(ramps)], 1 / std[c], -mean[c] / std[c]) for c in range(len(mean))]


@lru_cache(maxsize=64)
def _tone_table(
    mean: PerChannel, std: PerChannel, windows: Windows, units: str, itemsize: int, channels_each: int
) -> NDArray[np.float32]:
    """The channels' tones as a plan holds them. The array is shared: don't change it."""
    return np.array(channel_tones(mean, std, windows, units, itemsize), np.float32).reshape(-1, channels_each, 4)


def _jitter(tones: list[PerChannel], warp: Warp, windows: Windows, units: str) -> NDArray[np.float64]:
    """The tones of each sample of a warp, as (B, channels, 4)."""
    table = np.tile(tones, (len(warp), 1, 1))
    gain = table[..., 0]
    offset = table[..., 1]
    if windows and warp.windows is not None:
        width = 1 / (SCALES[units].steps * gain)
        new_width = np.maximum(width + warp.windows[:, 1:], width / 4)
        offset[...] = ((offset - 0.5) * width - warp.windows[:, :1]) / new_width + 0.5
        gain *= width / new_width
    contrast = warp.contrast[:, None]
    gain *= contrast
    offset[...] = offset * contrast + (1 - contrast) / 2 + warp.brightness[:, None]
    return table


def _ramp(centre: float, width: float, units: str) -> tuple[float, float]:
    """The gain and offset that take stored values through a window.

    It is LINEAR for Hounsfield units. That function is made for whole numbers, so SUV gets LINEAR_EXACT.
    """
    scale = SCALES[units]
    ramp = window(centre, width) if units == "hu" else Ramp(centre - width / 2, centre + width / 2)
    assert isinstance(ramp, Ramp)
    span = max(ramp.high - ramp.low, 1 / scale.steps)
    return 1 / (scale.steps * span), (scale.low - ramp.low) / span
