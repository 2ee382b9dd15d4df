"""From integer planes to model input, for a whole batch at once."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from dicomprep.batches.augment import Augment
from dicomprep.batches.warp import Warp, as_boxes
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.engine import planes as plane_sources
from dicomprep.engine import renderer as backends
from dicomprep.engine.backends.plain import to_float
from dicomprep.engine.plan import fixed_plan, warped_plan
from dicomprep.engine.planes import Planes
from dicomprep.engine.recycling import Recycler
from dicomprep.engine.tones import channel_tones, tone_table
from dicomprep.errors import SettingError, one_of, whole
from dicomprep.recipe import Recipe, parse_size, parse_window

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_DTYPES = {str(d).removeprefix("torch."): d for d in (torch.float32, torch.float16, torch.bfloat16, torch.float64)}

Size = int | tuple[int, int]


class BatchTransform(torch.nn.Module):
    """Crop, resize, window, fill the channels and normalise, in one pass on the module's device.

    >>> dp.BatchTransform()(cache.take([0, 1])).shape
    torch.Size([2, 3, 224, 224])

    Args:
        mean, std: On the scale 0..1. The output has as many channels as they have values.
        size: The output's size; by default that of `crop`, or else of the planes.
        crop: The size of a centre crop, in plane pixels.
        windows: For a cache made with `window="hu"`: a name or a (centre, width) for each channel.
        slices: Offsets within the stack for each channel, such as (-1, 0, 1). They apply wherever rows are
            fetched: in `gather`, `Loader`, `CacheDataset` and a replay buffer of views.
        augment: What to vary in training mode.
        seed: For `augment` in direct calls; by default it comes from torch's generator.
        dtype: float32, float16 or bfloat16. It follows `.half()` and `.to(dtype)` as well.
        backend: "auto" is the fused kernel "cpu" or "triton" where one can run, and plain "torch" elsewhere.
    """

    _anchor: torch.Tensor

    def __init__(
        self,
        mean: float | Sequence[float] = IMAGENET_MEAN,
        std: float | Sequence[float] = IMAGENET_STD,
        *,
        size: Size | None = None,
        crop: Size | None = None,
        windows: Sequence[str | tuple[float, float]] | None = None,
        slices: Sequence[int] | None = None,
        augment: Augment | None = None,
        seed: int | None = None,
        dtype: torch.dtype | str = torch.float32,
        channels_last: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.mean, self.std = _statistics(mean, std)
        self.size = None if size is None else parse_size(size)
        self.crop = None if crop is None else parse_size(crop, "crop")
        windows = [windows] if isinstance(windows, str) else windows
        if not all(values is None or isinstance(values, Iterable) for values in (windows, slices)):
            raise SettingError("windows and slices must be lists, such as slices=(-1, 0, 1).")
        self.windows = None if windows is None else tuple(parse_window(w, ()) for w in windows)
        self.slices = None if slices is None else tuple(whole("A slice offset", s, -(2**31)) for s in slices)
        for name, values in {"windows": self.windows, "slices": self.slices}.items():
            if values is not None and len(values) not in (1, len(self.mean)):
                raise SettingError(f"{name} needs 1 value or {len(self.mean)}, as mean has, not {len(values)}.")
        if augment is not None and not isinstance(augment, Augment):
            raise SettingError(f"augment must be a dp.Augment, such as dp.Augment(hflip=0.5), not {augment!r}.")
        if augment and augment.random_crop and self.crop is None:
            raise SettingError("random_crop needs the transform's crop, such as crop=224.")
        self.augment = augment
        self.channels_last = bool(channels_last)
        self.backend = one_of("backend", backend, backends.BACKENDS)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if augment else 0
        self.seed = whole("seed", seed, 0)
        self._stream: tuple[int | None, np.random.Generator] = None, np.random.default_rng(self.seed)
        self._recycler = Recycler()
        # The statistics stay Python floats, so that casting the model can't round them.
        dtype = _DTYPES[one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES)]
        self.register_buffer("_anchor", torch.empty(0, dtype=dtype), persistent=False)

    @classmethod
    def from_stats(cls, source: Any, **settings: Any) -> "BatchTransform":
        """With the mean and std of a torchvision weights enum, a timm config or model, or a `Cache`."""
        if isinstance(source, Cache):
            if settings.get("windows"):  # the index knows only the unwindowed planes
                rows = np.random.default_rng(0).permutation(source.rows)[:256]
                unit = cls([0] * 3, [1] * 3, windows=settings["windows"]).gather(source, rows)
                return cls(unit.mean((0, 2, 3)).tolist(), unit.std((0, 2, 3)).tolist(), **settings)
            mean, std = source.mean_std()
            return cls([mean] * 3, [std] * 3, **settings)
        found = source.transforms() if hasattr(source, "transforms") else getattr(source, "pretrained_cfg", source)
        found = found.get("pretrained_cfg", found) if isinstance(found, Mapping) else getattr(found, "__dict__", {})
        if "mean" not in found or "std" not in found:
            raise SettingError(f"{type(source).__name__} has no mean and std. Give weights, a timm config or a Cache.")
        return cls(found["mean"], found["std"], **settings)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON can hold them."""
        names = ("mean", "std", "size", "crop", "windows", "slices", "seed", "channels_last")
        return {name: getattr(self, name) for name in names} | {
            "augment": self.augment and dataclasses.asdict(self.augment),
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "BatchTransform":
        augment = settings.get("augment")
        return cls(**{**settings, "augment": Augment(**augment) if augment else None})

    def extra_repr(self) -> str:
        shown = self.to_dict() | {"augment": self.augment, "seed": None, "backend": self.backend}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)

    def forward(
        self, batch: Any, boxes: Any = None, *, warp: Warp | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """(B, H, W) or (B, C, H, W) integers to (B, len(mean), h, w) floats.

        `boxes`, (B, 4) as x0, y0, x1, y1, take the place of the centre crop. `warp` is one from `draw`.
        """
        if torch.compiler.is_compiling():
            if boxes is None and warp is None and out is None and self._is_traceable(batch):
                return self._traced(batch)
            return torch.compiler.disable(self._forward)(batch, boxes, warp, out)
        return self._forward(batch, boxes, warp, out)

    def _forward(self, batch: Any, boxes: Any, warp: Warp | None, out: torch.Tensor | None) -> torch.Tensor:
        return self._finish(plane_sources.of_batch(batch), boxes, warp, out)

    def gather(
        self,
        cache: Cache,
        rows: Any,
        boxes: Any = None,
        *,
        warp: Warp | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The same for rows of a cache, read straight from its shards."""
        cache = as_cache(cache)
        self._check_recipe(cache.recipe)
        return self._finish(plane_sources.in_cache(cache, self._rows_of(cache, rows)), boxes, warp, out)

    def _finish(self, planes: Planes, boxes: Any, warp: Warp | None, out: torch.Tensor | None) -> torch.Tensor:
        samples, each = planes.counts
        if each not in (1, len(self.mean)):
            raise SettingError(
                f"The batch has {each} channels; this transform takes 1 or {len(self.mean)}, as (B, C, H, W)."
            )
        if self.slices and each != len(self.slices):
            raise SettingError(
                f"This transform shows {len(self.slices)} slices, but each sample has {each}. Use its `gather`, "
                "give it to the Loader or CacheDataset, or pass cache.take(cache.neighbours(rows, slices))."
            )
        if warp is not None and (boxes is not None or len(warp) != samples):
            raise SettingError(f"Pass either boxes, or a warp that was drawn for {samples} samples.")
        if warp is None and (boxes is not None or self._warps):
            warp = self.draw(samples, planes.shape, boxes)
        return self._run(planes, warp, out=out)

    def draw(self, count: int, shape: Sequence[int], boxes: Any = None, rng: np.random.Generator | None = None) -> Warp:
        """The warp of `count` planes of `shape`: random in training mode, and fixed otherwise."""
        return self._draw(count, shape, boxes, (rng or self._rng()) if self.augment and self.training else None)

    def _draw(self, count: int, shape: Sequence[int], boxes: Any, rng: np.random.Generator | None) -> Warp:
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
            return self.augment.draw(boxes, size, rng)
        return Warp(size, boxes, np.zeros((count, 2), bool), np.zeros(count), np.ones(count), np.zeros(count))

    def _rng(self) -> np.random.Generator:
        """Copies in DataLoader workers must not all draw alike, nor the same in every epoch."""
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._stream[0]:
            self._stream = worker.seed, np.random.default_rng([self.seed, worker.seed])
        return self._stream[1]

    @property
    def _warps(self) -> bool:
        return bool(self.size or self.crop or (self.augment and self.training))

    def _check_recipe(self, recipe: Recipe) -> None:
        if self.windows and recipe.window != "hu":
            raise SettingError(f"windows need a cache made with window='hu', not window={recipe.window!r}.")

    def _rows_of(self, cache: Cache, rows: Any) -> np.ndarray:
        """For each row, the rows that fill its channels."""
        rows = cache._check(rows)
        if rows.ndim != 1:
            raise SettingError(f"rows must be a flat list, not of shape {rows.shape}.")
        return cache.neighbours(rows, self.slices) if self.slices else rows[:, None]

    def _tones(self, itemsize: int) -> np.ndarray:
        return tone_table(self.mean, self.std, self.windows, itemsize)

    def _run(
        self,
        planes: Planes,
        warp: Warp | None,
        boxes: np.ndarray | None = None,
        out: torch.Tensor | None = None,
        fan: int | None = None,
    ) -> torch.Tensor:
        """Each plane gives `fan` channels. `boxes`, (B, S, 4), replace the warp's where planes have their own."""
        samples, each = planes.counts
        fan = fan or len(self.mean) // each
        tones = self._tones(planes.itemsize)
        plan = fixed_plan(tones, planes.shape, fan) if warp is None else warped_plan(tones, warp, each, fan, boxes)
        shape = (samples, each * fan, *plan.size)
        if out is None:
            out = backends.allocate(shape, self.dtype, self.device, self.channels_last, self._recycler)
        elif (
            not isinstance(out, torch.Tensor)
            or (out.shape, out.dtype, out.device, out.requires_grad) != (shape, self.dtype, self.device, False)
            or not (out.is_contiguous() or out.is_contiguous(memory_format=torch.channels_last))
        ):
            raise SettingError(f"out must be a contiguous {self.dtype} tensor of shape {shape} on {self.device}.")
        else:
            torch.autograd.graph.increment_version(out)  # the kernels write behind autograd's back
        backends.execute(self.backend, planes, plan, out, self._recycler)
        return out

    def _is_traceable(self, batch: Any) -> bool:
        return (
            isinstance(batch, torch.Tensor)
            and batch.dtype in (torch.uint8, torch.uint16)
            and (batch.ndim == 3 or (batch.ndim == 4 and batch.shape[1] in (1, len(self.mean))))
            and (self.slices is None or (batch.ndim == 4 and batch.shape[1] == len(self.slices)))
            and not (self.augment is not None and self.training)
            and (self.crop is None or (self.crop[0] <= batch.shape[-2] and self.crop[1] <= batch.shape[-1]))
        )

    def _traced(self, batch: torch.Tensor) -> torch.Tensor:
        """The fixed steps in a form that torch.compile can fuse with the model."""
        x = to_float(plane_sources.to_words(batch).to(self.device))
        x = x[:, None] if x.ndim == 3 else x
        if self.crop:
            top = round((x.shape[2] - self.crop[0]) / 2)
            left = round((x.shape[3] - self.crop[1]) / 2)
            x = x[..., top : top + self.crop[0], left : left + self.crop[1]]
        if self.size:
            x = F.interpolate(x, self.size, mode="bilinear", antialias=True)
        tones = torch.tensor(
            channel_tones(self.mean, self.std, self.windows, batch.element_size()), dtype=torch.float32, device=x.device
        )
        gain, offset, scale, shift = tones.T[..., None, None]
        x = ((x * gain + offset).clamp(0, 1) * scale + shift).to(self.dtype)
        return x.contiguous(memory_format=torch.channels_last if self.channels_last else torch.contiguous_format)


def _statistics(mean: Any, std: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    try:
        means, stds = (np.asarray(values, np.float64).ravel() for values in (mean, std))
        if (
            means.size
            and stds.size in (1, means.size)
            and (np.abs(means) <= 1).all()
            and (np.isfinite(stds) & (stds > 0)).all()
        ):
            return tuple(means.tolist()), tuple(np.broadcast_to(stds, means.shape).tolist())
    except (TypeError, ValueError):
        pass
    raise SettingError(
        f"mean and std must be equally many numbers on the scale 0..1, and std positive, not {mean!r} and {std!r}."
    )
