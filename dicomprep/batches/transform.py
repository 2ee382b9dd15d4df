"""From integer planes to model input, for a whole batch at once."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches import tracing
from dicomprep.batches.augment import Augment
from dicomprep.batches.maker import SETTINGS, BatchMaker
from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD, Statistic, find_statistics, parse_statistics
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, whole
from dicomprep.engine import backends, devices
from dicomprep.engine.recycling import Recycler
from dicomprep.engine.renderer import Output, Renderer
from dicomprep.engine.sources import ArraySource, PlaneSource, as_integers, in_order
from dicomprep.errors import SettingError
from dicomprep.recipe import UNITS, parse_size, parse_view_size, parse_window
from dicomprep.space.volume_views import VolumeView, as_poses

_DTYPES = {str(d).removeprefix("torch."): d for d in (torch.float32, torch.float16, torch.bfloat16, torch.float64)}
_PICTURE_SIDE = 16  # (H, W, 3) with both sides at least this is a colour picture, and not H planes of width 3
#: The methods that make a batch. Nothing but a direct call would run a subclass's own.
_CALLING_METHODS = ("__call__", "forward")
_FIXED_METHODS = (*_CALLING_METHODS, "gather", "render", "draw")
_read_state = attrgetter(*SETTINGS, "training", "channels_last", "backend")

SizeSetting = int | tuple[int, int]


class BatchTransform(torch.nn.Module):
    """Integer planes to model input: crop, resize, window, fill the channels and normalise, in one pass.

    It is an `nn.Module`, and works on its own device.

    Args:
        mean: The mean of each channel, on the scale 0..1. The output has as many channels as this has values.
        std: The standard deviation of each channel, or one for all.
        size: The output's size; by default that of `crop`, or else of the planes.
        crop: The size of a centre crop, in plane pixels.
        windows: For a cache made with `window="hu"` or `"suv"`: a name or a (centre, width) for each channel.
        units: The units of `windows`: "hu" or "suv", as the cache was made.
        slices: Offsets within the stack for each channel, such as (-1, 0, 1). They apply wherever rows are
            fetched: in `gather`, `Loader`, `CacheDataset` and a replay buffer of views.
        zscore: Give one channel, normalised by the mean and the deviation of the plane's whole stack without its
            padding. It takes the place of `mean`, `std` and `windows`. Planes that come as an array use their own.
        count_padding: Take `zscore` as version 0.2 did, for a model that was trained so: Pixel Padding Value counts,
            and slices that were windowed differently are not refused. A model that is given a cache of 0.2 sets this.
        augment: What to vary in training mode.
        seed: Fixes `augment`. A loader or a buffer combines it with its own. By default, direct calls take one from
            torch's generator.
        dtype: float32, float16 or bfloat16. It follows `.half()` and `.to(dtype)` as well.
        channels_last: Lay the output out in that memory format.
        backend: "auto" is the fused kernel "cpu" or "triton" where one can run, and plain "torch" elsewhere.

    Examples:
        >>> dp.BatchTransform()(cache.take([0, 1])).shape
        torch.Size([2, 3, 224, 224])
    """

    _anchor: Tensor
    _last_maker: tuple[object, BatchMaker | None] = None, None  # with the state that it was made for

    def __init__(
        self,
        mean: Statistic = IMAGENET_MEAN,
        std: Statistic = IMAGENET_STD,
        *,
        size: SizeSetting | None = None,
        crop: SizeSetting | None = None,
        windows: Sequence[str | tuple[float, float]] | None = None,
        units: str = "hu",
        slices: Sequence[int] | None = None,
        zscore: bool = False,
        count_padding: bool = False,
        augment: Augment | None = None,
        seed: int | None = None,
        dtype: torch.dtype | str = torch.float32,
        channels_last: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.mean, self.std = parse_statistics(mean, std)
        self.zscore = bool(zscore)
        self.count_padding = self.zscore and bool(count_padding)
        if self.zscore:
            if windows or (self.mean, self.std) not in ((IMAGENET_MEAN, IMAGENET_STD), ((0,), (1,))):
                raise SettingError("zscore finds its own mean and deviation, so it takes no mean, std or windows.")
            self.mean, self.std = (0.0,), (1.0,)
        self.size = None if size is None else parse_size(size)
        self.crop = None if crop is None else parse_size(crop, "crop")
        windows = [windows] if isinstance(windows, str) else windows
        if not all(values is None or isinstance(values, Iterable) for values in (windows, slices)):
            raise SettingError("windows and slices must be lists, such as slices=(-1, 0, 1).")
        self.windows = None if windows is None else tuple(parse_window(w, ()) for w in windows)
        self.units = one_of("units", units, UNITS)
        if self.units != "hu" and any(isinstance(window, str) for window in self.windows or ()):
            raise SettingError(
                "Named windows are for CT. For SUV give a centre and a width, such as windows=[(5, 10)]."
            )
        self.slices = None if slices is None else tuple(whole("A slice offset", s, -(2**31)) for s in slices)
        for name, values in {"windows": self.windows, "slices": self.slices}.items():
            if values is not None and len(values) not in (1, len(self.mean)):
                raise SettingError(f"{name} needs 1 value or {len(self.mean)}, as mean has, not {len(values)}.")
        if augment is not None and not isinstance(augment, Augment):
            raise SettingError(f"augment must be a dp.Augment, such as dp.Augment(hflip=0.5), not {augment!r}.")
        if augment and augment.random_crop and self.crop is None:
            raise SettingError("random_crop needs the transform's crop, such as crop=224.")
        if augment and augment.window_jitter and self.windows is None:
            raise SettingError("window_jitter needs the transform's windows, such as windows=['brain'].")
        self.augment = augment
        self.channels_last = bool(channels_last)
        self.backend = one_of("backend", backend, backends.NAMES)
        self.seeded = seed is not None and augment is not None  #: whether the user chose how it augments
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if augment else 0
        self.seed = whole("seed", seed, 0)
        self._stream: tuple[int | None, np.random.Generator] = None, np.random.default_rng(self.seed)
        self._renderer = Renderer()
        # The statistics stay Python floats, so that casting the model can't round them.
        dtype = _DTYPES[one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES)]
        self.register_buffer("_anchor", torch.empty(0, dtype=dtype), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        """A transform pickles as its settings, so that saved agents name no other class of this package."""
        state = super().__getstate__()
        del state["_renderer"]
        state.pop("_last_maker", None)
        return state | {"augment": self.augment and dataclasses.asdict(self.augment)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Agents of version 0.1 hold an `Augment` and a renderer or a recycler. Earlier ones lack newer settings."""
        settings = {name: value for name, value in state.items() if not isinstance(value, Renderer | Recycler)}
        if isinstance(state["augment"], dict):
            settings["augment"] = Augment(**state["augment"])
        earlier = {"units": "hu", "zscore": False, "count_padding": state.get("zscore", False), "seeded": False}
        super().__setstate__(earlier | settings | {"_renderer": Renderer()})

    @classmethod
    def from_stats(cls, source: object, **settings: Any) -> "BatchTransform":
        """Make a transform with the mean and std of a network's weights, or of a cache.

        Args:
            source: A torchvision weights enum, a timm model or config, a Hugging Face image processor or its config,
                a network from `load_network` or `load_resnet`, or a `Cache`. A network that takes only one
                size gives the transform that size.
            **settings: The transform's other settings.

        Examples:
            >>> from torchvision.models import ResNet50_Weights
            >>> dp.BatchTransform.from_stats(ResNet50_Weights.DEFAULT, size=224).mean
            (0.485, 0.456, 0.406)
        """
        if not isinstance(source, Cache):
            about = getattr(source, "pretrained_cfg", {})
            if about.get("fixed_input_size") and not settings.get("crop"):
                settings.setdefault("size", tuple(about["input_size"][1:]))
            return cls(*find_statistics(source), **settings)
        if settings.get("windows"):  # the index knows only the unwindowed planes
            rows = np.random.default_rng(0).permutation(source.rows)[:256]
            plain = cls([0] * 3, [1] * 3, windows=settings["windows"], units=settings.get("units", "hu"))
            unit = plain.gather(source, rows)
            return cls(unit.mean((0, 2, 3)).tolist(), unit.std((0, 2, 3)).tolist(), **settings)
        mean, std = source.mean_std()
        return cls([mean] * 3, [std] * 3, **settings)

    @property
    def device(self) -> torch.device:
        """Where batches are made."""
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of batches."""
        return self._anchor.dtype

    def maker(self, training: bool | None = None) -> BatchMaker:
        """The present settings, frozen, as they make a batch. Loaders, buffers and models go by these alone.

        Args:
            training: Whether to augment; by default the transform's own mode decides.
        """
        kind: type = type(self)
        if self._forward_hooks or self._forward_pre_hooks or "forward" in self.__dict__ or _overridden(kind):
            self._refuse_own_steps(_FIXED_METHODS)
        return self._present_maker() if training is None else self._new_maker(training)

    def _refuse_own_steps(self, skipped: Sequence[str]) -> None:
        """Raise if the user has added a step, by a hook or in one of the methods that are about to be `skipped`."""
        kind: type = type(self)
        steps = [f"its own {name}" for name in skipped if name in _overridden(kind) or name in self.__dict__]
        steps += ["a hook"] if self._forward_hooks or self._forward_pre_hooks else []
        if steps:
            raise SettingError(
                f"This {kind.__name__} has {steps[0]}. Batches are made from a transform's settings alone, so that "
                "would be skipped. Apply your step to the batches that come out, or make it the network's first layer, "
                "as in torch.nn.Sequential(step, network)."
            )

    def _present_maker(self) -> BatchMaker:
        """The `BatchMaker` for the present training mode. It is rebuilt only when something has changed."""
        anchor: Any = self._buffers["_anchor"]  # as an attribute, torch takes ten times as long to find it
        state = anchor.device, anchor.dtype, _read_state(self)
        made_for, maker = self._last_maker
        if state != made_for or maker is None:
            maker = self._new_maker(self.training)
            self._last_maker = state, maker
        return maker

    def _new_maker(self, training: bool) -> BatchMaker:
        settings: list[Any] = [getattr(self, name) if training or name != "augment" else None for name in SETTINGS]
        output = Output(self.device, self.dtype, self.channels_last, self.backend)
        return BatchMaker(self._renderer, output, False, *settings)

    def to_dict(self) -> dict[str, Any]:
        """The settings, as JSON can hold them."""
        settings = {name: getattr(self, name) for name in (*SETTINGS, "seed", "seeded", "channels_last")}
        settings["augment"] = self.augment and dataclasses.asdict(self.augment)
        settings["dtype"] = str(self.dtype).removeprefix("torch.")
        return settings

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "BatchTransform":
        """Make the transform that `to_dict` described.

        Args:
            settings: What `to_dict` returned.
        """
        arguments = {"count_padding": True, **settings}  # version 0.2 always did, and didn't say so
        seeded = arguments.pop("seeded", False)
        augment = arguments.pop("augment", None)
        transform = cls(**arguments, augment=Augment(**augment) if augment else None)
        transform.seeded = seeded
        return transform

    def as_trained_on(self, cache: Cache) -> "BatchTransform":
        """The transform that treats new files as this one treats a cache: itself, unless version 0.2 read that.

        Args:
            cache: One that a model was trained on.
        """
        if not self.zscore or cache.stack_index.knows_padding:
            return self
        transform = copy.deepcopy(self)
        transform.count_padding = True
        return transform

    def check_predicting_on(self, cache: Cache) -> None:
        """Raise if a model that was trained with this transform would get other z-scores from a cache.

        Args:
            cache: One that the model is to see.
        """
        if self.zscore and not self.count_padding and not cache.stack_index.knows_padding:
            raise SettingError(
                f"The model's z-scores leave pixel padding out, which {cache.path} doesn't know, since version 0.2 "
                "read some of its files. Ingest them again with --renew, or give the model the files."
            )

    def extra_repr(self) -> str:
        shown = self.to_dict() | {"augment": self.augment, "seed": None, "seeded": None, "backend": self.backend}
        shown["units"] = self.windows and self.units
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)

    def forward(
        self,
        batch: ArrayLike | Tensor,
        boxes: ArrayLike | None = None,
        *,
        warp: Warp | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Transform a batch of planes.

        Args:
            batch: (B, H, W) or (B, C, H, W), uint8 or uint16.
            boxes: (B, 4) as x0, y0, x1, y1, in place of the centre crop.
            warp: One from `draw`, in place of a new one.
            out: A tensor to fill instead of a new one.

        Returns:
            Floats of shape (B, len(mean), h, w).
        """
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            return self._forward(batch, boxes, warp, out)
        maker = self._new_maker(self.training)
        plain = boxes is None and warp is None and out is None
        obstacle = tracing.obstacle(maker, batch) if plain else "boxes, warp and out can't be recorded"
        if obstacle is None:
            assert isinstance(batch, Tensor)
            return tracing.traced(maker, batch)
        if tracing.is_exporting():
            raise SettingError(f"The transform can't be traced or exported: {obstacle}.")
        return torch.compiler.disable(self._forward)(batch, boxes, warp, out)

    def _forward(
        self, batch: ArrayLike | Tensor, boxes: ArrayLike | None, warp: Warp | None, out: Tensor | None
    ) -> Tensor:
        planes = as_integers(batch, "The batch")
        shape = tuple(planes.shape)
        if len(shape) not in (3, 4) or 0 in shape[1:]:
            raise SettingError(
                f"The batch must have shape (B, H, W) or (B, C, H, W), not {shape}. For one plane, pass plane[None]."
            )
        refuse_colour_picture(shape, "a batch of planes (B, H, W)", "picture.transpose(2, 0, 1)[None]")
        numbers = in_order(shape[0], 1 if len(shape) == 3 else shape[1])
        form = (shape[-2], shape[-1]), planes.itemsize
        return self._render(self._present_maker(), ArraySource(planes), numbers, form, boxes, warp, out)

    def gather(
        self,
        cache: Cache,
        rows: ArrayLike,
        boxes: ArrayLike | None = None,
        *,
        warp: Warp | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Transform rows of a cache, read straight from where they lie.

        Args:
            cache: A `Cache` or a `Resident`.
            rows: A flat list of row numbers.
            boxes: As for `forward`.
            warp: As for `forward`.
            out: As for `forward`.

        Examples:
            >>> boxes = [(0, 0, 128, 128), (50, 20, 200, 170)]
            >>> dp.BatchTransform(size=64).gather(cache, [0, 5], boxes).shape
            torch.Size([2, 3, 64, 64])
        """
        cache = as_cache(cache)
        recipe = cache.recipe
        self._refuse_own_steps(_CALLING_METHODS)
        maker = self._present_maker()
        maker.check_recipe(recipe)
        rows = cache.check_rows(rows)
        if rows.ndim != 1:
            raise SettingError(f"rows must be a flat list, not of shape {rows.shape}.")
        return self._render(
            maker, cache, maker.rows_shown(cache, rows), (recipe.shape, recipe.itemsize), boxes, warp, out
        )

    def render(
        self,
        cache: Cache,
        views: VolumeView | list[VolumeView],
        size: int | Sequence[int],
        *,
        warp: Warp | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Sample 3D patches or oblique planes straight from the planes of a cache, and transform them.

        Args:
            cache: A `Cache` or a `Resident`.
            views: A list of volume views, or one whose fields have a leading batch axis.
            size: (D, H, W) for patches, or (H, W) for oblique planes.
            warp: As for `forward`. It acts on the views' own x and y, as do `crop`, `size` and `augment`.
            out: As for `forward`.

        Returns:
            Floats of shape (B, len(mean), *size).

        Examples:
            >>> view = dp.VolumeView(6, ct.to_patient(6, (112, 112)), spacing=1.5)
            >>> dp.BatchTransform(windows=["brain"]).render(ct, [view], size=(128, 128)).shape
            torch.Size([1, 3, 128, 128])
        """
        cache = as_cache(cache)
        self._refuse_own_steps(_CALLING_METHODS)
        maker = self._present_maker()
        maker.check_recipe(cache.recipe)
        size = parse_view_size(size)
        rows, poses = as_poses(views)
        if warp is not None and len(warp) != len(rows):
            raise SettingError(f"The warp must be one that was drawn for {len(rows)} samples.")
        if warp is None and maker.augment:
            warp = self.draw(len(rows), size[-2:])
        return maker.views(cache, cache.check_rows(rows)[:, None], poses[:, None], size, warp, out=out)

    def _render(
        self,
        maker: BatchMaker,
        source: PlaneSource,
        numbers: NDArray[np.int64],
        form: tuple[tuple[int, int], int],
        boxes: ArrayLike | None,
        warp: Warp | None,
        out: Tensor | None,
    ) -> Tensor:
        samples, each = numbers.shape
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
        if warp is None and (boxes is not None or maker.augment):
            warp = self.draw(samples, form[0], boxes)
        return maker.planes(source, numbers, form, warp, out=out)

    def draw(
        self, count: int, shape: Sequence[int], boxes: ArrayLike | None = None, rng: np.random.Generator | None = None
    ) -> Warp:
        """Draw the warp of a batch: random in training mode, and fixed otherwise.

        Args:
            count: The batch's size.
            shape: The planes' height and width.
            boxes: (count, 4), in place of the centre crop.
            rng: A generator to use instead of the transform's own.
        """
        maker = self._present_maker()
        if maker.augment:
            devices.refuse_capture(
                "A transform that augments",
                "Call it outside the graph as transform(planes, out=images), and let the graph read images.",
            )
        return maker.draw(count, shape, boxes, rng or self._rng())

    def _rng(self) -> np.random.Generator:
        """The random generator for augmentation. It differs between DataLoader workers, and between their epochs."""
        worker = torch.utils.data.get_worker_info()
        if worker and worker.seed != self._stream[0]:
            self._stream = worker.seed, np.random.default_rng([self.seed, worker.seed])
        return self._stream[1]


def refuse_colour_picture(shape: tuple[int, ...], wanted: str, mended: str) -> None:
    """Raise for an array of shape (H, W, 3) or (H, W, 4). `mended` is the code that makes the `wanted` of a picture."""
    if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= _PICTURE_SIDE:
        raise SettingError(
            f"An array of shape {shape} is a colour picture, and not {wanted}. Move its channels first, as in {mended}."
        )


@lru_cache
def _overridden(kind: type) -> list[str]:
    return [name for name in _FIXED_METHODS if getattr(kind, name) is not getattr(BatchTransform, name)]


def check_transform(transform: object) -> BatchTransform | None:
    """Raise unless `transform` is None, or a `BatchTransform` whose settings say all that it does."""
    if transform is None:
        return None
    if not isinstance(transform, BatchTransform):
        raise SettingError(
            f"transform must be a dp.BatchTransform or None, not {type(transform).__name__}. "
            "Apply anything else to the batches that come out."
        )
    transform.maker()
    return transform


def maker_of(transform: BatchTransform | None, device: torch.device, training: bool | None = None) -> BatchMaker:
    """The `BatchMaker` of a transform on a device. Without a transform, it makes batches of plain integers."""
    if transform is None:
        return BatchMaker(Renderer(), Output(device))
    maker = transform.maker(training)
    return maker._replace(output=maker.output._replace(device=device))
