"""Turning a transform's settings into warps and plans. The transform, the loader and replay all plan through here."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.batches.augment import Augment
from dicomprep.batches.tones import Numbers, Windows, channel_tones, jitter, tone_table
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine import plan as plans
from dicomprep.engine.plan import Crops, Plan
from dicomprep.errors import SettingError
from dicomprep.recipe import UNITS, Recipe
from dicomprep.space import warps
from dicomprep.space.boxes import as_boxes

Size = tuple[int, int]
USUAL_STD = 0.1  #: a transform with a smaller one is taken to allow for values that fill little of their range


class Planner(NamedTuple):
    """The settings of a `BatchTransform` that decide its plans. By default, one channel on the scale 0..1."""

    mean: Numbers = (0.0,)
    std: Numbers = (1.0,)
    windows: Windows | None = None
    slices: tuple[int, ...] | None = None
    size: Size | None = None
    crop: Size | None = None
    augment: Augment | None = None  #: None in evaluation mode

    @property
    def warps(self) -> bool:
        """Whether the images are cropped, resized or augmented."""
        return bool(self.size or self.crop or self.augment)

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise if the windows can't apply to a recipe's planes. Warn if those need windows to be seen."""
        if recipe.window in UNITS and not self.windows and USUAL_STD < min(self.std) < 1:
            example = "windows=['soft-tissue']" if recipe.window == "hu" else "windows=[(5, 10)], units='suv'"
            warnings.warn(
                f"A cache made with window={recipe.window!r} spans a far wider range than tissue does, so without a "
                f"window its images have little contrast. Give the transform one, as in {example}.",
                stacklevel=3,
            )
        if self.windows and recipe.window != self.windows.units:
            mend = f" Give the transform units={recipe.window!r}." if recipe.window in UNITS else ""
            raise SettingError(
                f"windows need a cache made with window={self.windows.units!r}, not window={recipe.window!r}.{mend}"
            )

    def rows_shown(self, cache: Cache, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """For checked rows, the rows that fill their channels, along a new last axis."""
        return cache.snapshot.aligned_neighbours(rows, np.array(self.slices)) if self.slices else rows[..., None]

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

    def plan(
        self, planes: NDArray[np.int64], shape: Size, itemsize: int, warp: Warp | None = None, fan: int | None = None
    ) -> Plan:
        """The plan for (B, S) planes of `shape`, each of which fills `fan` channels; by default, its share of them.

        Without a warp, the plan has the fixed crop and size, and its tables are made only once.
        """
        each = planes.shape[1]
        fan = fan or len(self.mean) // each
        if warp is None:
            tones = tone_table(self.mean, self.std, self.windows, itemsize, fan)
            if not self.size and not self.crop:
                return Plan(planes, shape, tones, constant=True)
            size, crops = _fixed_crops(self.size, self.crop, shape, planes.size)
            return Plan(planes, size, tones, crops, constant=True)
        bends = None if warp.bends is None else warp.bends.repeat(each, axis=0)
        crops = Crops(warp.places().repeat(each, axis=0), bends)
        tones, effects = self.shading(itemsize, warp, each, fan)
        return Plan(planes, warp.size, tones, crops, effects)

    def shading(
        self, itemsize: int, warp: Warp | None, each: int, fan: int
    ) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """The tones and the effects of a plan whose samples have `each` images."""
        if warp is None:
            return tone_table(self.mean, self.std, self.windows, itemsize, fan), None
        tones = channel_tones(self.mean, self.std, self.windows, itemsize)
        channels = jitter(tones, warp, self.windows).astype(np.float32)
        return np.tile(channels, (1, each * fan // len(self.mean), 1)).reshape(-1, fan, 4), _effects(warp, each)

    def plan_boxes(
        self,
        planes: NDArray[np.int64],
        boxes: NDArray[np.floating],
        shape: Size,
        itemsize: int,
        warp: Warp | None,
        fan: int,
    ) -> Plan:
        """The plan for (B, S) planes of which only (B, S, 4) boxes are seen, each as a plane of `shape`.

        Resizing a box to `shape` and warping that are carried out as one resampling.
        """
        plan = self.plan(planes, shape, itemsize, warp, fan)
        boxes = boxes.reshape(-1, 4).astype(np.float64, copy=False)
        crops = plan.geometry or _fixed_crops(None, None, shape, planes.size)[1]
        assert isinstance(crops, Crops)
        places = crops.places.copy()
        if plan.geometry:
            zoom = np.tile((boxes[:, 2:] - boxes[:, :2]) / shape[::-1], 2)
            # Each edge is measured from its own side, so that a warp of the whole view gives the very same box.
            boxes = boxes + (places[:, warps.BOX] - (0, 0, *shape[::-1])) * zoom
        places[:, warps.BOX] = boxes
        return Plan(planes, plan.size, plan.tones, Crops(places, crops.bends), plan.effects)


@lru_cache(maxsize=64)
def _fixed_crops(size: Size | None, crop: Size | None, shape: Size, images: int) -> tuple[Size, Crops]:
    warp = Planner(size=size, crop=crop).draw(images, shape)
    return warp.size, Crops(warp.places())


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
