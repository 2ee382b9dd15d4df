"""A buffer's store of observations that are views of a cache, which cost a few bytes each."""

import struct
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.engine.devices import CPU, free_bytes
from dicomprep.engine.prefetch import RowPrefetcher
from dicomprep.engine.resident import Resident
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import DeviceUpload
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.jit import kernel
from dicomprep.replay import marks
from dicomprep.replay.ring import NONE
from dicomprep.replay.saving import Reader, Writer, save_cache
from dicomprep.replay.steps import Column, Info, is_array, named, to_numpy
from dicomprep.replay.stores import Frames, Store
from dicomprep.replay.views import View, render_or_blank, split_vectors
from dicomprep.space.boxes import as_boxes, bad_box, is_box
from dicomprep.space.volume_views import POSE, VolumeView, as_poses, check_poses

#: How the two kinds are stored, by how many numbers follow the row.
LAYOUTS = {4: np.dtype([("row", "i4"), ("box", "f4", 4)]), POSE: np.dtype([("row", "i4"), ("pose", "f4", POSE)])}
_BOXES = LAYOUTS[4]
_POSES = LAYOUTS[POSE]
_BOX = struct.Struct("=i4f")
_SHARE_OF_DEVICE = 0.5  # of its free memory, which a cache may take up; the rest is the model's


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
        self._views = np.zeros((0, agents) if agents else 0, _BOXES)
        self.maker().check_recipe(cache.recipe)
        self._use(cache)

    def _use(self, cache: Cache) -> None:
        """Switch to a cache. It is rendered from a copy on the device if that fits, and else through staging."""
        self.cache = cache
        self._version_tag = cache.version_tag
        self._unambiguous_numbers = marks.UnambiguousNumbers(cache)
        self.source: PlaneSource = cache  # frees an earlier copy first
        if self._device != CPU and not (isinstance(cache, Resident) and cache.device == self._device):
            free = free_bytes(self._device)
            if free is None or len(cache.rows) * plane_bytes(cache.recipe) <= _SHARE_OF_DEVICE * free:
                self.source = Resident(cache, self._device, cache.rows)
            else:
                self.source = RowPrefetcher(cache, self._device)

    def __getstate__(self) -> dict[str, Any]:
        """An observer pickles its store, and the cache goes by its path."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_version_tag", "_unambiguous_numbers", "source")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.cache)

    def __str__(self) -> str:
        return f"views at {self.size}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[-2:]

    def accept(self, column: Any, name: str, envs: range | None = None, like: NDArray | None = None) -> NDArray:
        if self.cache.version_tag is not self._version_tag:  # the user has refreshed it
            self._use(self.cache)
        try:
            views = self._accept_vectors(column, name) if is_array(column) else self._accept_list(column, name)
        except DicomprepError:
            self._blame(column, name)
            raise
        expected = self._views if len(self._views) else like
        if expected is not None and expected.itemsize != views.itemsize:
            kind = "View" if views.dtype == _BOXES else "VolumeView"
            raise SettingError(f"{name} is a {kind}, but the buffer holds the other kind of view.")
        if views.itemsize == _POSES.itemsize:
            maker = self.maker()
            for row in self._one_row_of_each_stack(self._with_pixels(views)):
                maker.check_volume(self.cache, row)
        elif len(self.size) == 3:
            raise SettingError(f"A size of {self.size} needs dp.VolumeView observations, not a dp.View.")
        elif self.transform and self.transform.slices:
            self.maker().rows_shown(self.cache, self._with_pixels(views))  # which must line up
        return views

    def _with_pixels(self, views: NDArray) -> NDArray[np.int64]:
        rows = views["row"].ravel().astype(np.int64)
        return rows[self.cache.has_pixels(rows)]

    def _one_row_of_each_stack(self, rows: NDArray[np.int64]) -> list[int]:
        return list(dict(zip(self.cache.stack_index.number[rows].tolist(), rows.tolist(), strict=True)).values())

    def _blame(self, column: Any, name: str) -> None:
        """With several environments, raise the error of the first invalid view, and name its environment."""
        for place in range(len(column)) if len(column) > 1 else ():
            try:
                self.accept([column[place]], name)
            except DicomprepError as error:
                raise type(error)(f"The {named(name, place, len(column))} is wrong. {error}") from None

    def _accept_list(self, column: Any, name: str) -> NDArray:
        """Views that are given one by one, each as a tuple or as numbers."""
        if len(column) == 1 and type(column[0]) is np.ndarray and is_array(column[0]):
            return self._accept_vectors(column[0][None], name)
        listed = column
        if self.agents:
            for obs in column:
                self._check_agents(obs, name)
            listed = [view for obs in column for view in obs]
        records = bytearray()
        layout = None
        for view in listed:
            record = self._accept_one(view, name)
            if layout is not None and len(record) != layout.itemsize:
                raise SettingError(f"{name} has both a View and a VolumeView, but a buffer holds one kind of view.")
            layout = _BOXES if len(record) == _BOX.size else _POSES
            records += record
        return np.ndarray((len(column), self.agents) if self.agents else len(column), layout, records)

    def _accept_one(self, view: Any, name: str) -> bytes:
        """Check one view, and return it in its stored form."""
        if isinstance(view, View):
            return self._pack_box(self._check_row(view.row, name), view.box)
        if isinstance(view, VolumeView):
            row = self._check_row(view.row, name)
            poses = as_poses(view)[1]
            if len(poses) != 1:
                raise SettingError(f"An observation must be one VolumeView, not a batch of {len(poses)}.")
            return np.array((row, poses[0]), _POSES).tobytes()
        if is_array(view) and view.ndim == 1:
            return self._pack(to_numpy(view)[None]).tobytes()
        raise _no_view(name, type(view).__name__)

    def _check_row(self, row: Any, name: str) -> int:
        if type(row) is int and self.cache.has_row(row):
            return row
        if isinstance(row, int | np.integer) and row >= len(self.cache):
            self._follow_cache()
        rows = self.cache.check_rows_of_views(row)
        if rows.ndim:
            raise SettingError(f"{name} must name one row, not {row!r}.")
        return int(rows)

    def _pack_box(self, row: int, box: Any) -> bytes:
        try:
            record = _BOX.pack(row, *((0, 0, *self.cache.recipe.shape[::-1]) if box is None else box))
        except (struct.error, TypeError, OverflowError):
            raise bad_box(box) from None
        if not is_box(*_BOX.unpack(record)[1:]):  # once it is rounded
            raise bad_box(box)
        return record

    def _accept_vectors(self, column: Any, name: str) -> NDArray:
        """Observations of a `ViewSpace` or a `VolumeViewSpace`."""
        vectors = to_numpy(column)
        if self.agents:
            self._check_agents(vectors[0] if vectors.ndim > 2 else None, name)
        if vectors.ndim != 2 + bool(self.agents) or vectors.dtype.kind not in "iuf":
            raise _no_view(name, f"an array of shape {vectors.shape[1:]}")
        if self.agents:
            return self._pack(vectors.reshape(-1, vectors.shape[-1])).reshape(-1, self.agents)
        return self._pack(vectors)

    def _pack(self, vectors: NDArray) -> NDArray:
        """Check (N, numbers) views, and return them as they are stored."""
        if vectors.shape[1] == 5 and vectors.dtype == np.float32:
            views = np.empty(len(vectors), _BOXES)
            if _pack_unambiguous_boxes(np.ascontiguousarray(vectors), self._unambiguous_numbers(), views):
                return views
        with np.errstate(over="ignore"):  # what is too large is refused next
            rounded = np.column_stack([vectors[:, :1], vectors[:, 1:].astype(np.float32)])
        firsts, rows, numbers = split_vectors(rounded)
        if rows.max() >= len(self.cache) or not marks.are_of(self.cache, firsts).all():
            self._follow_cache()
            marks.check_are_of(self.cache, firsts)
        views = np.empty(len(vectors), LAYOUTS[numbers.shape[1]])
        views["row"] = self.cache.check_rows_of_views(rows)
        views["box" if views.dtype == _BOXES else "pose"] = numbers
        return views

    def _follow_cache(self) -> None:
        """Switch to the cache's newer version if it has grown, unless it was replaced or is a user's own `Resident`."""
        try:
            now = self.cache.reopened()
        except DicomprepError:  # an open cache may have been moved
            return
        if now.extends(self.cache) and not isinstance(self.cache, Resident):
            self._use(now)

    def last_observations(self, finals: Info) -> Column:
        """An environment that shows pixels has its views in `info["view"]`, and the last ones in its final info."""
        given = next(obs for obs in finals["obs"] if obs is not None)
        are_pixels = is_array(given) and to_numpy(given).dtype.kind == "u"
        return finals["view"] if are_pixels and finals["view"] is not None else finals["obs"]

    def make_room(self, frames: int, example: NDArray) -> None:
        old = self._views
        if frames > len(old):
            grown = np.zeros((max(frames, 2 * len(old)), *old.shape[1:]), example.dtype)  # untouched pages cost nothing
            if len(old):
                grown[: len(old)] = old
            self._views = grown  # only now, since a batch may be rendered meanwhile

    def write(self, frames: Frames, obs: NDArray) -> None:
        _put(self._views, frames, obs)

    def equals(self, frames: Frames, obs: NDArray) -> NDArray[np.bool_]:
        same = np.zeros(len(frames), bool)
        if len(self._views):
            _compare(self._views, frames, obs, same)
        return same

    def render(
        self, maker: BatchMaker, frames: Frames, warp: Warp | None, along: DeviceUpload | None, out: Tensor | None
    ) -> Tensor:
        return self._render(maker, *self._split(self._views.take(frames, axis=0)), warp, along, out)

    def _render_with(self, maker: BatchMaker, frames: Frames | None, obs: NDArray, out: Tensor | None) -> Tensor:
        views = obs[:, None]
        if frames is not None:
            views = views.repeat(frames.shape[1], axis=1)
            goes_on = np.flatnonzero(frames[:, 0] != NONE)
            if goes_on.size:
                views[goes_on] = self._views.take(frames[goes_on], axis=0)
        rows, numbers = self._split(views)
        render = partial(self._render, maker, numbers=numbers, warp=None, along=None, out=out)
        return render_or_blank(self.cache, rows, views.dtype == _POSES or bool(maker.slices), render)

    def _render(
        self,
        maker: BatchMaker,
        rows: NDArray[np.int64],
        numbers: NDArray,
        warp: Warp | None,
        along: DeviceUpload | None,
        out: Tensor | None,
    ) -> Tensor:
        if warp is not None:
            warp = self._for_each_agent(warp)
        lacks_channel = maker.integers and rows.shape[1] == 1
        if lacks_channel and out is not None:
            out = out.unsqueeze(1)
        images = maker.views(self.cache, rows, numbers, self.size, warp, source=self.source, out=out, along=along)
        return images.squeeze(1) if lacks_channel else images

    def _split(self, views: NDArray) -> tuple[NDArray[np.int64], NDArray]:
        """The rows, and the boxes or poses, of (B, K) frames. Each agent makes a sample of its own."""
        if self.agents:
            views = views.swapaxes(1, 2).reshape(-1, views.shape[1])
        return views["row"].astype(np.int64), views["pose" if views.dtype == _POSES else "box"]

    def details(self, frames: Frames) -> dict[str, NDArray]:
        """The newest view of each `obs` and of each `next_obs`, as numbers."""
        view, next_view = np.split(structured_to_unstructured(self._views[frames[:, -1]], np.float32), 2)
        return {"view": view, "next_view": next_view}

    @property
    def stages(self) -> bool:  # type: ignore[override]
        return isinstance(self.source, RowPrefetcher)

    def stage(self, frames: Frames) -> None:
        assert isinstance(self.source, RowPrefetcher)
        self.source.stage(self.maker().rows_read(self.cache, *self._split(self._views[frames]), self.size))

    def stored(self, frames: Frames) -> NDArray:
        return self._views.take(frames, axis=0)

    def are_erased(self, views: NDArray) -> NDArray[np.bool_]:
        """Which of the views of (N,) frames show an erased row, for any agent."""
        erased = self.cache.is_erased(views["row"], self._shows_neighbours, lately=True)
        return np.logical_or.reduce(erased, axis=1) if self.agents else erased

    @property
    def _shows_neighbours(self) -> bool:
        return self._views.dtype == _POSES or bool(self.transform and self.transform.slices)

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
        if views.dtype == _POSES:
            check_poses(views["pose"])
        else:
            as_boxes(views["box"], len(views))
        self._views = views.reshape(frames, *self._views.shape[1:])


def _no_view(name: str, found: str) -> SettingError:
    return SettingError(
        f"{name} must be a dp.View(row, box), a dp.VolumeView or an observation of their spaces in a buffer with a "
        f"cache, not {found}."
    )


_is_box = njit(inline="always")(is_box)


@kernel()
def _pack_unambiguous_boxes(
    vectors: NDArray[np.float32], unambiguous_numbers: NDArray[np.float32], views: NDArray
) -> bool:
    """Fill `views` with 2D views that surely belong to this cache. Returns False once one needs the full check."""
    for i in range(len(vectors)):
        first, x0, y0, x1, y1 = vectors[i]
        marked = unambiguous_numbers[int(first)] if 0 <= first < len(unambiguous_numbers) else np.nan
        if first != marked and first != np.floor(marked):
            return False
        if not _is_box(x0, y0, x1, y1):
            return False
        views[i]["row"] = int(first)
        views[i]["box"][:] = vectors[i, 1:]
    return True


@kernel()
def _put(stored: NDArray, frames: Frames, given: NDArray) -> None:
    for i, frame in enumerate(frames):
        if frame != NONE:
            stored[frame] = given[i]


@kernel()
def _compare(stored: NDArray, frames: Frames, given: NDArray, same: NDArray[np.bool_]) -> None:
    """Set `same` where a frame holds the given view. Views are compared as 32-bit words, with 0.0 equal to -0.0."""
    lines = stored.view(np.int32).reshape(len(stored), -1)
    words = given.view(np.int32).reshape(len(given), -1)
    for i, frame in enumerate(frames):
        same[i] = frame != NONE
        for word in range(words.shape[1] if same[i] else 0):
            one = lines[frame, word]
            other = words[i, word]
            same[i] &= one == other or (one | other) & 0x7FFFFFFF == 0
