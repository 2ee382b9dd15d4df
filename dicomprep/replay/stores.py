"""The two kinds of observation behind one interface: planes that are kept, and views of a cache."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp, bad_box, is_box
from dicomprep.cache.reader import Cache
from dicomprep.engine import planes as plane_sources
from dicomprep.engine.planes import Planes, TensorPlanes, as_integers, from_words
from dicomprep.errors import SettingError
from dicomprep.replay.pools import DevicePool, FilePool, Pool, RamPool
from dicomprep.replay.views import View

VIEW = np.dtype([("row", "i4"), ("box", "f4", 4)])
_FLOATS = struct.Struct("<4f")


class Store(ABC):
    """Keeps frames by number, and turns (B, K) of them into a batch of K frames' channels."""

    transform: BatchTransform | None

    @abstractmethod
    def accept(self, obs: Any, name: str, like: Any = None) -> Any:
        """A checked observation in the form that the other methods take. It changes nothing."""

    @abstractmethod
    def make_room(self, frames: int, example: Any) -> None: ...

    @abstractmethod
    def write(self, frame: int, obs: Any) -> None: ...

    @abstractmethod
    def equals(self, frame: int, obs: Any) -> bool: ...

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator | None) -> Warp | None:
        """The transform's warp for `count` samples; without `rng`, the fixed one."""

    @abstractmethod
    def render(self, frames: np.ndarray, warp: Warp | None) -> torch.Tensor: ...

    @abstractmethod
    def render_with(self, earlier: np.ndarray, obs: Any, repeats: int) -> torch.Tensor:
        """One unaugmented sample of the frames `earlier` and then `obs`, which is not stored, `repeats` times."""


class PlaneStore(Store):
    """The first observation that is added fixes the shape, (H, W) or (C, H, W), and the dtype."""

    def __init__(
        self,
        capacity: int,
        transform: BatchTransform | None,
        device: torch.device | None,
        directory: Path | None,
    ) -> None:
        self.transform = transform
        self._capacity = capacity
        self._device = device
        self._directory = directory
        self.form: tuple[tuple[int, ...], int] | None = None  #: the shape, and the bytes in a pixel
        self._pool: Pool
        if transform and transform.slices:
            raise SettingError("The transform's slices need a cache to look in. Store views, or (C, H, W) planes.")

    def __str__(self) -> str:
        return f"planes of {self.form[0]} uint{8 * self.form[1]}" if self.form else "planes"

    def accept(self, obs: Any, name: str, like: Any = None) -> Any:
        if isinstance(obs, View):
            raise SettingError(f"{name} is a View, which needs ReplayBuffer(..., cache=cache).")
        pixels = as_integers(obs, name)
        expected = self.form or (None if like is None else (like.shape, like.itemsize))
        if expected is None:
            if pixels.ndim not in (2, 3) or 0 in pixels.shape:
                raise SettingError(f"{name} must have shape (H, W) or (C, H, W), not {tuple(pixels.shape)}.")
            if self.transform:
                self.transform._tones(pixels.itemsize)
                if pixels.ndim == 3 and len(pixels) not in (1, len(self.transform.mean)):
                    raise SettingError(
                        f"{name} has shape {tuple(pixels.shape)}, but the transform takes (C, H, W) with "
                        f"1 or {len(self.transform.mean)} channels."
                    )
        elif (pixels.shape, pixels.itemsize) != expected:
            raise SettingError(
                f"{name} has shape {tuple(pixels.shape)} and dtype uint{8 * pixels.itemsize}, but the buffer's "
                f"observations have shape {tuple(expected[0])} and dtype uint{8 * expected[1]}."
            )
        return pixels

    def make_room(self, frames: int, example: Any) -> None:
        if self.form is None:
            shape = (1, *example.shape)[-3:]
            pool: Pool
            if self._device:
                pool = DevicePool(self._capacity, shape, example.itemsize, self._device)
            elif self._directory:
                pool = FilePool(self._capacity, shape, example.itemsize, self._directory)
            else:
                pool = RamPool(self._capacity, shape, example.itemsize)
            pool.make_room(frames)
            self._pool = pool
            self.form = (tuple(example.shape), example.itemsize)
        self._pool.make_room(frames)

    def write(self, frame: int, obs: Any) -> None:
        self._pool.write(frame, self._pool.accept(obs))

    def equals(self, frame: int, obs: Any) -> bool:
        return self._pool.equals(frame, self._pool.accept(obs))

    def draw(self, count: int, rng: np.random.Generator | None) -> Warp | None:
        return self._draw(count, self._pool.shape[1:], rng)

    def _draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator | None) -> Warp | None:
        transform = self.transform
        if transform is None or not (transform.size or transform.crop or rng):
            return None
        return transform._draw(count, shape, None, rng)

    def render(self, frames: np.ndarray, warp: Warp | None) -> torch.Tensor:
        assert self.form is not None
        return self._finish(self._pool.planes(frames), warp, self.form[0])

    def render_with(self, earlier: np.ndarray, obs: Any, repeats: int) -> torch.Tensor:
        words = plane_sources.of_batch(obs.reshape(1, -1, *obs.shape[-2:])).gather()
        words = words.to(self._device or "cpu").repeat(1, repeats, 1, 1)
        if earlier.size:
            words = torch.cat([self._pool.planes(earlier).gather(), words], dim=1)
        return self._finish(TensorPlanes.of(words), self._draw(1, obs.shape[-2:], None), obs.shape)

    def _finish(self, planes: Planes, warp: Warp | None, shape: tuple[int, ...]) -> torch.Tensor:
        if self.transform:
            return self.transform._run(planes, warp, fan=_fan(self.transform, planes, (1, *shape)[-3]))
        return planes.integers(flat=len(shape) == 2 and planes.counts[1] == 1)

    def chunks(self, frames: int) -> Iterator[np.ndarray]:
        """The first `frames` frames, a few at a time."""
        step = max(1, (16 << 20) // self._pool.frame_bytes) if frames else 1
        for start in range(0, frames, step):
            words = self._pool.planes(np.arange(start, min(start + step, frames))[:, None]).gather()
            yield from_words(words.cpu()).numpy()


class ViewStore(Store):
    """The transform sees each view as a plane of `size`; the two resamplings are carried out as one."""

    def __init__(self, cache: Cache, size: tuple[int, int], transform: BatchTransform | None, frames: int) -> None:
        self.cache = cache
        self.size = size
        self.transform = transform
        self.views = np.zeros(frames, VIEW)
        self._renderer = transform or BatchTransform([0], [1])
        self._renderer._check_recipe(cache.recipe)

    def __str__(self) -> str:
        return f"views at {self.size}"

    def accept(self, obs: Any, name: str, like: Any = None) -> tuple[int, tuple[float, ...]]:
        if not isinstance(obs, View):
            raise SettingError(
                f"{name} must be a dp.View(row, box) in a buffer with a cache, not {type(obs).__name__}."
            )
        row = obs.row
        if type(row) is not int or not self.cache._has(row):
            if isinstance(row, int | np.integer) and row >= len(self.cache):
                self._catch_up()
            if (rows := self.cache._check(row)).ndim:
                raise SettingError(f"{name} must name one row, not {row!r}.")
            row = int(rows)
        try:
            box = (0, 0, *self.cache.recipe.shape[::-1]) if obs.box is None else obs.box
            box = _FLOATS.unpack(_FLOATS.pack(*box))  # rounded as it will be stored
        except (struct.error, TypeError, OverflowError):
            raise bad_box(obs.box) from None
        if not is_box(*box):
            raise bad_box(obs.box)
        return row, box

    def _catch_up(self) -> None:
        """Follow the cache if it has grown, but not if it has been replaced."""
        now = Cache(self.cache.path)
        old, new = ({part.file for part in cache._snapshot.manifest.shards} for cache in (self.cache, now))
        if old <= new:
            self.cache = now

    def make_room(self, frames: int, example: Any) -> None:
        if frames > len(self.views):
            self.views = np.concatenate([self.views, np.zeros(frames + len(self.views) // 8, VIEW)])

    def write(self, frame: int, obs: Any) -> None:
        self.views[frame] = obs

    def equals(self, frame: int, obs: Any) -> bool:
        view = self.views[frame]
        return (int(view["row"]), tuple(view["box"].tolist())) == obs

    def draw(self, count: int, rng: np.random.Generator | None) -> Warp:
        return self._renderer._draw(count, self.size, None, rng)

    def render(self, frames: np.ndarray, warp: Warp | None) -> torch.Tensor:
        assert warp is not None
        return self._finish(self.views[frames], warp)

    def render_with(self, earlier: np.ndarray, obs: Any, repeats: int) -> torch.Tensor:
        views = np.concatenate([self.views[earlier], np.array([[obs] * repeats], VIEW)], axis=1)
        return self._finish(views, self.draw(1, None))

    def _finish(self, views: np.ndarray, warp: Warp) -> torch.Tensor:
        renderer = self._renderer
        boxes = views["box"].astype(np.float64)
        rows = renderer._rows_of(self.cache, views["row"].ravel())
        corner = boxes[..., :2]
        zoom = (boxes[..., 2:] - boxes[..., :2]) / self.size[::-1]
        within = warp.boxes[:, None]
        # Each edge is measured from its own side, so that a warp of the whole view gives the very same box.
        boxes = np.concatenate(
            [corner + within[..., :2] * zoom, boxes[..., 2:] + (within[..., 2:] - self.size[::-1]) * zoom],
            axis=-1,
        )
        planes = plane_sources.in_cache(self.cache, rows.reshape(len(views), -1))
        out = renderer._run(
            planes, warp, boxes.repeat(rows.shape[1], axis=1), fan=_fan(renderer, planes, rows.shape[1])
        )
        if self.transform:
            return out
        dtype = np.dtype(self.cache.recipe.dtype)
        integers = torch.from_numpy(np.rint(out.numpy() * np.iinfo(dtype).max).astype(dtype))
        return integers[:, 0] if views.shape[1] == 1 else integers


def _fan(transform: BatchTransform, planes: Planes, per_frame: int) -> int:
    """A plane becomes one channel where a frame, or the whole history, fills the channels; else all of them."""
    channels = len(transform.mean)
    one_window = len(transform.windows or [None]) == 1
    return 1 if per_frame == channels or (planes.counts[1] == channels and one_window) else channels
