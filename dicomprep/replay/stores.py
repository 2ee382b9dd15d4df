"""Where a buffer keeps its observations: as copies of their planes, or as views of a cache."""

import math
import struct
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.maker import USUAL_STD, BatchMaker, channel_tones
from dicomprep.batches.transform import BatchTransform, check_transform, maker_of
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.disk import PathLike
from dicomprep.engine.devices import as_device, free_bytes
from dicomprep.engine.integers import as_int16, as_uint16
from dicomprep.engine.prefetch import RowPrefetcher
from dicomprep.engine.resident import Resident
from dicomprep.engine.sources import ArraySource, Integers, PlaneSource, as_integers, in_order
from dicomprep.engine.transfer import CPU, Upload, gather
from dicomprep.errors import SettingError, one_of, whole
from dicomprep.recipe import parse_view_size
from dicomprep.replay.marks import check_mark
from dicomprep.replay.plane_pool import FilePool, Pixels, PlanePool
from dicomprep.replay.saving import Reader, Writer, save_cache
from dicomprep.replay.views import View, from_vector
from dicomprep.space.boxes import as_boxes, as_floats, bad_box, is_box
from dicomprep.space.views import POSE, VolumeView, as_poses, check_poses

Frames = NDArray[np.int64]
_CHUNK_BYTES = 16 << 20
_RAW_BITS = 12  # uint16 planes that stay within these bits look like a scanner's raw values
#: How the two kinds are stored, by how many numbers follow the row.
LAYOUTS = {4: np.dtype([("row", "i4"), ("box", "f4", 4)]), POSE: np.dtype([("row", "i4"), ("pose", "f4", POSE)])}
_BOX = struct.Struct("<4f")
_SHARE_OF_DEVICE = 0.5  # of its free memory, which a cache may take up; the rest is the model's

#: A row, and its box or pose, rounded as it will be stored.
CheckedView = tuple[int, tuple[float, ...]]


class Store(ABC):
    """Keeps observations by the ring's frame numbers, and renders them. Without a transform, it gives integers.

    With several agents a frame has one more axis, first, and batches are (B, agents, ...).
    """

    def __init__(self, transform: BatchTransform | None, device: torch.device | None, agents: int | None) -> None:
        self.transform = transform
        self.agents = agents
        self._device = device or CPU
        self._plain = maker_of(None, self._device)

    @property
    def maker(self) -> BatchMaker:
        return self._plain if self.transform is None else self.transform.maker()

    @abstractmethod
    def accept(self, obs: object, name: str, like: Any = None) -> Any:
        """Check an observation, and return it as `write` takes it. `like` is such a one that is yet to be written."""

    @abstractmethod
    def make_room(self, frames: int, example: Any) -> None:
        """Have room for so many frames, or raise."""

    @abstractmethod
    def write(self, frame: int, obs: Any) -> None:
        """Store a checked observation."""

    @abstractmethod
    def equals(self, frame: int, obs: Any) -> bool:
        """Whether a frame holds a checked observation."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The height and width at which the transform sees an observation."""

    @abstractmethod
    def render(self, maker: BatchMaker, frames: Frames, warp: Warp | None, along: Upload | None) -> Tensor:
        """A batch in which each sample shows one line of the (B, K) frames, as channels."""

    @abstractmethod
    def observe(self, earlier: Frames, obs: Any, repeats: int) -> Tensor:
        """One unaugmented sample of the frames `earlier`, and then of `obs`, which is not stored, `repeats` times."""

    @abstractmethod
    def stored(self, frames: Frames) -> NDArray:
        """A copy of what (N,) frames hold."""

    @abstractmethod
    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        """Write the frames to a buffer's file. `held` says of each whether it is in use."""

    @abstractmethod
    def restore(self, reader: Reader, frames: int) -> None:
        """Read so many frames from a buffer's file."""

    def _each_agent(self, obs: object, name: str) -> Iterator[object]:
        if isinstance(obs, View | VolumeView) or not isinstance(obs, Sized) or len(obs) != self.agents:
            raise SettingError(f"{name} must be a list with one observation for each of the {self.agents} agents.")
        return iter(obs)  # type: ignore[call-overload]

    def _for_each_agent(self, warp: Warp | None) -> Warp | None:
        return warp.take(np.arange(len(warp)).repeat(self.agents)) if warp and self.agents else warp

    def _by_agent(self, images: Tensor) -> Tensor:
        """Split the agents from the samples."""
        return images.unflatten(0, (-1, self.agents)) if self.agents else images


class PlaneStore(Store):
    """Observations that are planes. The first that is added fixes the shape, (H, W) or (C, H, W), and the dtype."""

    def __init__(
        self,
        capacity: int,
        transform: BatchTransform | None,
        device: torch.device | None,
        agents: int | None,
        directory: Path | None,
    ) -> None:
        if transform and transform.slices:
            raise SettingError("The transform's slices need a cache to look in. Store views, or (C, H, W) planes.")
        super().__init__(transform, device, agents)
        self._capacity = capacity
        self._directory = directory
        self._form: tuple[tuple[int, ...], int] | None = None  # one agent's shape, and the bytes in a pixel
        self._usual: tuple[tuple[int, ...], np.dtype] | None = None  # of an array that needs no more checks
        self._may_be_raw = bool(transform and not transform.windows and min(transform.std) > USUAL_STD)
        self.pool: PlanePool

    def __str__(self) -> str:
        return f"planes of {self._form[0]} uint{8 * self._form[1]}" if self._form else "planes"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pool.shape[1:]

    def accept(self, obs: object, name: str, like: Integers | None = None) -> Integers:
        if type(obs) is np.ndarray and self._usual == (obs.shape, obs.dtype) and obs.flags.c_contiguous:
            return obs
        expected = self._form or (None if like is None else self._form_of(like))
        if not self.agents:
            return self._accept_one(obs, name, expected)
        checked: list[Any] = []
        for own in self._each_agent(obs, name):
            checked.append(self._accept_one(own, name, expected))
            expected = checked[0].shape, checked[0].itemsize
        if all(isinstance(own, Tensor) for own in checked):
            return as_uint16(torch.stack([as_int16(own) for own in checked]))
        return np.stack([_on_host(own) for own in checked])

    def _form_of(self, obs: Integers) -> tuple[tuple[int, ...], int]:
        return tuple(obs.shape[1:] if self.agents else obs.shape), obs.itemsize

    def _accept_one(self, obs: object, name: str, expected: tuple[tuple[int, ...], int] | None) -> Integers:
        if isinstance(obs, View | VolumeView):
            raise SettingError(f"{name} is a {type(obs).__name__}, which needs ReplayBuffer(..., cache=cache).")
        pixels = as_integers(obs, name)  # type: ignore[arg-type]
        if expected is None:
            self._check_first(tuple(pixels.shape), pixels.itemsize, name)
        elif (pixels.shape, pixels.itemsize) != expected:
            raise SettingError(
                f"{name} has shape {tuple(pixels.shape)} and dtype uint{8 * pixels.itemsize}, but the buffer's "
                f"observations have shape {tuple(expected[0])} and dtype uint{8 * expected[1]}."
            )
        return pixels

    def _check_first(self, shape: tuple[int, ...], itemsize: int, name: str) -> None:
        if len(shape) not in (2, 3) or 0 in shape:
            raise SettingError(f"{name} must have shape (H, W) or (C, H, W), not {shape}.")
        if transform := self.transform:
            channel_tones(transform.mean, transform.std, self.maker.windows, itemsize)
            if len(shape) == 3 and shape[0] not in (1, len(transform.mean)):
                raise SettingError(
                    f"{name} has shape {shape}, but the transform takes (C, H, W) with "
                    f"1 or {len(transform.mean)} channels."
                )

    def make_room(self, frames: int, example: Integers) -> None:
        if self._form is None:
            height, width = example.shape[-2:]
            layout = self._capacity, (math.prod(example.shape[:-2]), height, width), example.itemsize
            pool = FilePool(*layout, self._directory) if self._directory else PlanePool(*layout, self._device)
            pool.make_room(frames)
            self.pool = pool
            self._form = self._form_of(example)
            self._usual = tuple(example.shape), np.dtype(f"u{example.itemsize}")
        self.pool.make_room(frames)
        if self._may_be_raw:
            self._check_scale(_on_host(example))

    def _check_scale(self, pixels: Pixels) -> None:
        """Look at the first observation that isn't black."""
        brightest = int(pixels.max())
        self._may_be_raw = brightest == 0
        if pixels.itemsize == 2 and 0 < brightest < 1 << _RAW_BITS:
            warnings.warn(
                f"The first uint16 observation reaches only {brightest}, and the transform takes 65535 as white, so it "
                "will be nearly black. If these are raw 10- or 12-bit values, scale them up, or use dp.preprocess.",
                stacklevel=2,
            )

    def write(self, frame: int, obs: Integers) -> None:
        self.pool.write(frame, _on_host(obs))

    def equals(self, frame: int, obs: Integers) -> bool:
        return self.pool.equals(frame, _on_host(obs))

    def render(self, maker: BatchMaker, frames: Frames, warp: Warp | None, along: Upload | None) -> Tensor:
        assert self._form is not None
        return self.pool.read(partial(self._render, maker, self.pool, frames, *self._form, warp, along))

    def observe(self, earlier: Frames, obs: Integers, repeats: int) -> Tensor:
        if not earlier.size:
            return self._render(self.maker, ArraySource(obs), np.zeros((1, repeats), np.int64), *self._form_of(obs))
        planes = np.tile(np.arange(math.prod(obs.shape[:-2])), (1, repeats))
        newest = gather(ArraySource(obs).locate(planes), self._device).view(repeats, *obs.shape)
        return self.show(torch.cat([self.copy_frames(earlier, self._device), newest]))

    def copy_frames(self, frames: Frames, device: torch.device) -> Tensor:
        """A copy of (K,) frames on a device, each shaped as it was added, with uint16 as int16."""
        assert self._usual is not None
        count = self.pool.shape[0]
        planes = self.pool.locate(frames[:, None] * count + np.arange(count))
        return self.pool.read(partial(gather, planes, device)).view(-1, *self._usual[0])

    def stored(self, frames: Frames) -> NDArray:
        return self.copy_frames(frames, CPU).numpy()

    def show(self, frames: Tensor) -> Tensor:
        """One unaugmented sample of K frames that are given as a tensor."""
        return self._render(self.maker, ArraySource(frames), in_order(1, len(frames)), *self._form_of(frames[0]))

    def _render(
        self,
        maker: BatchMaker,
        source: PlaneSource,
        frames: Frames,
        shape: tuple[int, ...],
        itemsize: int,
        warp: Warp | None = None,
        along: Upload | None = None,
    ) -> Tensor:
        """`shape` is that of one agent's observation. A frame's planes lie agent by agent, channel by channel."""
        history = frames.shape[1]
        planes = frames
        if self.agents or len(shape) == 3:
            within = np.arange((self.agents or 1) * math.prod(shape[:-2])).reshape(self.agents or 1, 1, -1)
            planes = (frames[:, None, :, None] * within.size + within).reshape(len(frames) * len(within), -1)
        if maker.integers and len(shape) == 2 and history == 1:  # then they come as they were added, without a channel
            planes = planes.ravel()
        form = (shape[-2], shape[-1]), itemsize
        images = maker.planes(source, planes, form, self._for_each_agent(warp), history=history, along=along)
        return self._by_agent(images)

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        if self._form:
            shape, itemsize = self._form
            dtype = np.dtype(f"uint{8 * itemsize}")
            writer.settings.update(shape=shape, dtype=dtype.name)
            writer.put_chunks("planes", dtype, (len(held) * (self.agents or 1), *shape), self._chunks(len(held)))

    def _chunks(self, frames: int) -> Iterator[NDArray]:
        step = max(1, _CHUNK_BYTES // self.pool.frame_bytes)
        for start in range(0, frames, step):
            yield self.copy_frames(np.arange(start, min(start + step, frames)), CPU).numpy()

    def restore(self, reader: Reader, frames: int) -> None:
        if not frames:
            return
        self._may_be_raw = False
        saved = zip(*[reader.get_each("planes")] * (self.agents or 1), strict=True)
        for frame, planes in zip(range(frames), saved, strict=True):
            obs = self.accept(planes if self.agents else planes[0], "A saved plane")
            self.make_room(frame + 1, obs)
            self.write(frame, obs)


def _on_host(pixels: Integers) -> Pixels:
    return pixels if isinstance(pixels, np.ndarray) else as_uint16(as_int16(pixels).cpu()).numpy()


class ViewStore(Store):
    """Observations that are views or volume views of a cache. The first that is added fixes their kind."""

    def __init__(
        self,
        cache: Cache,
        size: tuple[int, ...],
        transform: BatchTransform | None,
        device: torch.device | None,
        agents: int | None,
    ) -> None:
        super().__init__(transform, device, agents)
        self.size = size
        self._views = np.zeros((0, agents) if agents else 0, LAYOUTS[4])
        self.maker.check_recipe(cache.recipe)
        self._use(cache)

    def _use(self, cache: Cache) -> None:
        """Render from a copy on the device where that fits, and else through staging."""
        self.cache = cache
        self._commit = cache.commit
        self.source: PlaneSource = cache  # frees an earlier copy first
        if self._device.type != "cpu" and not (isinstance(cache, Resident) and cache.device == self._device):
            free = free_bytes(self._device)
            if free is None or len(cache.rows) * plane_bytes(cache.recipe) <= _SHARE_OF_DEVICE * free:
                self.source = Resident(cache, self._device, cache.rows)
            else:
                self.source = RowPrefetcher(cache, self._device)

    def __getstate__(self) -> dict[str, Any]:
        """Environments pickle their store, and the cache goes by its path."""
        return {name: value for name, value in vars(self).items() if name not in ("_commit", "source")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.cache)

    def __str__(self) -> str:
        return f"views at {self.size}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[-2:]

    def accept(self, obs: object, name: str, like: Any = None) -> CheckedView | list[CheckedView]:
        if not self.agents:
            return self._accept_one(obs, name, like)
        checked: list[CheckedView] = []
        for own in self._each_agent(obs, name):
            checked.append(self._accept_one(own, name, next(iter(like or checked), None)))
        return checked

    def _accept_one(self, obs: object, name: str, like: CheckedView | None) -> CheckedView:
        if isinstance(obs, np.ndarray | Tensor) and obs.ndim == 1:  # an observation of a `ViewSpace`
            vector = as_floats(obs)
            obs = from_vector(vector)
            self._follow_cache(obs.row)
            check_mark(self.cache, vector[0])
        if not isinstance(obs, View | VolumeView):
            raise SettingError(
                f"{name} must be a dp.View(row, box) or a dp.VolumeView in a buffer with a cache, "
                f"not {type(obs).__name__}."
            )
        row = self._check_row(obs.row, name)
        numbers = self._check_box(obs, row) if isinstance(obs, View) else self._check_pose(obs, row)
        layout = self._views.dtype if len(self._views) else like and LAYOUTS[len(like[1])]
        if layout is not None and layout != LAYOUTS[len(numbers)]:
            raise SettingError(f"{name} is a {type(obs).__name__}, but the buffer holds the other kind of view.")
        return row, numbers

    def _check_row(self, row: object, name: str) -> int:
        self._follow_cache(row)
        if type(row) is int and self.cache.has_row(row):
            return row
        rows = self.cache.check_rows(row)  # type: ignore[arg-type]
        if rows.ndim:
            raise SettingError(f"{name} must name one row, not {row!r}.")
        return int(rows)

    def _follow_cache(self, row: object) -> None:
        """Follow the cache if the user has refreshed it, or if it has grown to hold a row.

        It is not followed if it has been replaced, nor past a user's own `Resident`.
        """
        if self.cache.commit is not self._commit:
            self._use(self.cache)
        if not isinstance(row, int | np.integer) or row < len(self.cache):
            return
        now = self.cache.reopened()
        if now.extends(self.cache) and not isinstance(self.cache, Resident):
            self._use(now)

    def _check_box(self, view: View, row: int) -> tuple[float, ...]:
        if len(self.size) == 3:
            raise SettingError(f"A size of {self.size} needs dp.VolumeView observations, not a dp.View.")
        try:
            box = (0, 0, *self.cache.recipe.shape[::-1]) if view.box is None else view.box
            box = _BOX.unpack(_BOX.pack(*box))
        except (struct.error, TypeError, OverflowError):
            raise bad_box(view.box) from None
        if not is_box(*box):
            raise bad_box(view.box)
        if self.transform and self.transform.slices:
            self.maker.rows_shown(self.cache, np.array([row]))  # which must line up
        return box

    def _check_pose(self, view: VolumeView, row: int) -> tuple[float, ...]:
        poses = as_poses(view)[1]
        if len(poses) != 1:
            raise SettingError(f"An observation must be one VolumeView, not a batch of {len(poses)}.")
        self.maker.check_volume(self.cache, row)
        return tuple(poses[0].astype(np.float32).tolist())

    def _layout(self, obs: Any) -> np.dtype:
        return LAYOUTS[len((obs[0] if self.agents else obs)[1])]

    def make_room(self, frames: int, example: Any) -> None:
        old = self._views
        if frames > len(old):  # untouched pages cost nothing
            self._views = np.zeros((max(frames, 2 * len(old)), *old.shape[1:]), self._layout(example))
            if len(old):
                self._views[: len(old)] = old

    def write(self, frame: int, obs: Any) -> None:
        self._views[frame] = obs

    def equals(self, frame: int, obs: Any) -> bool:
        if self.agents:
            return np.array_equal(self._views[frame], np.array(obs, self._views.dtype))
        row, numbers = self._views[frame].item()
        return (row, tuple(numbers.tolist())) == obs

    def render(self, maker: BatchMaker, frames: Frames, warp: Warp | None, along: Upload | None) -> Tensor:
        return self._render(maker, self._views.take(frames, axis=0), warp, along)

    def observe(self, earlier: Frames, obs: Any, repeats: int) -> Tensor:
        views = np.array([obs] * repeats, self._layout(obs))
        if earlier.size:
            views = np.concatenate([self._views[earlier], views])
        return self._render(self.maker, views[None], None, None)

    def _render(self, maker: BatchMaker, views: NDArray, warp: Warp | None, along: Upload | None) -> Tensor:
        warp = self._for_each_agent(warp)
        images = maker.views(self.cache, *self._split(views), self.size, warp, source=self.source, along=along)
        return self._by_agent(images.squeeze(1) if maker.integers and views.shape[1] == 1 else images)

    def _split(self, views: NDArray) -> tuple[NDArray[np.int64], NDArray]:
        """The rows, and the boxes or poses, of (B, K) frames. Each agent makes a sample of its own."""
        if self.agents:
            views = views.swapaxes(1, 2).reshape(-1, views.shape[1])
        return views["row"].astype(np.int64), views["pose" if views.dtype == LAYOUTS[POSE] else "box"]

    def describe(self, frames: Frames) -> NDArray[np.float32]:
        """The views of (B,) frames as numbers."""
        return structured_to_unstructured(self._views[frames], np.float32)

    def stored(self, frames: Frames) -> NDArray:
        return self._views[frames]

    def are_erased(self, views: NDArray) -> NDArray[np.bool_]:
        """Which of the views of (N,) frames show an erased row, for any agent."""
        erased = self.cache.is_erased(views["row"], self._shows_neighbours)
        return np.logical_or.reduce(erased, axis=1) if self.agents else erased

    @property
    def _shows_neighbours(self) -> bool:
        return self._views.dtype == LAYOUTS[POSE] or bool(self.transform and self.transform.slices)

    def rows_read(self, frames: Frames) -> NDArray[np.int64]:
        """The rows whose planes a batch of (B, K) frames would read."""
        return self.maker.rows_read(self.cache, *self._split(self._views[frames]), self.size)

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        views = self._views[: len(held)]
        writer.settings["size"] = self.size
        writer.put("views", views.ravel())
        rows = np.unique(views["row"][held])
        if rows.size and self._shows_neighbours:
            rows = np.union1d(rows, self.cache.stack_index.whole_stacks(rows))
        save_cache(writer, self.cache, rows)

    def restore(self, reader: Reader, frames: int) -> None:
        views = reader.get("views")
        if views.dtype not in LAYOUTS.values() or views.shape != (frames * (self.agents or 1),):
            raise ValueError("its views are malformed")
        if views.dtype == LAYOUTS[POSE]:
            check_poses(views["pose"])
        else:
            as_boxes(views["box"], len(views))
        self._views = views.reshape(frames, *self._views.shape[1:])


def choose_store(
    frames: int,
    transform: BatchTransform | None,
    cache: Cache | PathLike | None,
    size: int | Sequence[int] | None,
    shape: Sequence[int] | None = None,
    dtype: str = "uint8",
    device: torch.device | str | None = None,
    directory: PathLike | None = None,
    agents: int | None = None,
) -> Store:
    """A store for about `frames` frames, to whose device the transform moves. The rest is as for `ReplayBuffer`."""
    transform = check_transform(transform)
    cache = None if cache is None else as_cache(cache)
    agents = None if agents is None else whole("agents", agents)
    if device is None and isinstance(cache, Resident) and cache.device != CPU:
        device = cache.device
    device = None if device is None else as_device(device)
    store: Store
    if cache is not None:
        if shape is not None or directory is not None:
            raise SettingError("A buffer of views stores no planes, so it takes no shape or directory.")
        shown = cache.recipe.shape if size is None else parse_view_size(size)
        store = ViewStore(cache, shown, transform, device, agents)
    elif size is not None or (device is not None and directory is not None):
        raise SettingError("size needs a cache, and planes lie either on a device or in a directory.")
    else:
        folder = None if directory is None else Path(directory).expanduser()
        store = PlaneStore(frames, transform, device, agents, folder)
        if shape is not None:
            name = one_of("dtype", str(getattr(dtype, "__name__", dtype)).removeprefix("torch."), ("uint8", "uint16"))
            store.make_room(1, store.accept(np.zeros((agents, *shape) if agents else shape, name), "shape and dtype"))
    if transform and device:
        transform.to(device)
    return store
