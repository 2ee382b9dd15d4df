"""Observations that are views or volume views of a cache."""

import struct
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches import volumes
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.engine.memory import free_bytes
from dicomprep.engine.plan import Plan
from dicomprep.engine.resident import Resident
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.staging import Staging
from dicomprep.engine.transfer import Parcel
from dicomprep.engine.words import from_unit
from dicomprep.errors import SettingError
from dicomprep.replay.marks import check_mark
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.stores.base import Store
from dicomprep.replay.stores.rendering import plan_views
from dicomprep.replay.stores.saved_cache import save_cache
from dicomprep.replay.views import View, from_vector
from dicomprep.space.boxes import as_boxes, as_floats, bad_box, is_box
from dicomprep.space.views import POSE, VolumeView, as_poses, check_poses

#: How the two kinds are stored, by how many numbers follow the row.
LAYOUTS = {4: np.dtype([("row", "i4"), ("box", "f4", 4)]), POSE: np.dtype([("row", "i4"), ("pose", "f4", POSE)])}
_BOX = struct.Struct("<4f")
_SHARE_OF_DEVICE = 0.5  # of its free memory, which a cache may take up; the rest is the model's

#: A row, and its box or pose, rounded as it will be stored.
Checked = tuple[int, tuple[float, ...]]


class ViewStore(Store[Checked]):
    """The transform sees each view as a plane or volume of `size`. The first that is added fixes their kind."""

    def __init__(
        self, cache: Cache, size: tuple[int, ...], transform: BatchTransform | None, device: torch.device | None = None
    ) -> None:
        super().__init__(transform, device)
        self.size = size
        self._views = np.zeros(0, LAYOUTS[4])
        self.planner.check_recipe(cache.recipe)
        self._use(cache)

    def _use(self, cache: Cache) -> None:
        """Render from a copy on the device where that fits, and else through staging."""
        self.cache = cache
        self._snapshot = cache.snapshot
        self._source: PlaneSource = cache  # frees an earlier copy first
        if self._device.type != "cpu" and not (isinstance(cache, Resident) and cache.device == self._device):
            free = free_bytes(self._device)
            if free is None or len(cache.rows) * plane_bytes(cache.recipe) <= _SHARE_OF_DEVICE * free:
                self._source = Resident(cache, self._device, cache.rows)
            else:
                self._source = Staging(cache, self._device)

    def __getstate__(self) -> dict[str, Any]:
        """Environments pickle their store, and the cache goes by its path."""
        return {name: value for name, value in vars(self).items() if name not in ("_snapshot", "_source")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.cache)

    def __str__(self) -> str:
        return f"views at {self.size}"

    def accept(self, obs: object, name: str, like: Checked | None = None) -> Checked:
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
        if self.cache.snapshot is not self._snapshot:
            self._use(self.cache)
        if not isinstance(row, int | np.integer) or row < len(self.cache):
            return
        now = Cache(self.cache.path)
        old, new = ({part.file for part in cache.snapshot.manifest.shards} for cache in (self.cache, now))
        if old < new and not isinstance(self.cache, Resident):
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
            self.planner.rows_shown(self.cache, np.array([row]))  # which must line up
        return box

    def _check_pose(self, view: VolumeView, row: int) -> tuple[float, ...]:
        poses = as_poses(view)[1]
        if len(poses) != 1:
            raise SettingError(f"An observation must be one VolumeView, not a batch of {len(poses)}.")
        volumes.check(self.planner, self.cache, row)
        return tuple(poses[0].astype(np.float32).tolist())

    def make_room(self, frames: int, example: Checked) -> None:
        if frames > len(self._views):
            grown = np.zeros(
                max(frames, 2 * len(self._views)), LAYOUTS[len(example[1])]
            )  # untouched pages cost nothing
            if len(self._views):
                grown[: len(self._views)] = self._views
            self._views = grown

    def write(self, frame: int, obs: Checked) -> None:
        self._views[frame] = obs

    def equals(self, frame: int, obs: Checked) -> bool:
        row, numbers = self._views[frame].item()
        return (row, tuple(numbers.tolist())) == obs

    def draw(self, count: int, rng: np.random.Generator) -> Warp | None:
        return self.planner.draw(count, self.size[-2:], None, rng) if self.augments else None

    def render(self, frames: NDArray[np.int64], warp: Warp | None, parcel: Parcel | None) -> Tensor:
        return self._render(self._views.take(frames), warp, parcel)

    def observe(self, earlier: NDArray[np.int64], obs: Checked, repeats: int) -> Tensor:
        views = np.array([obs] * repeats, LAYOUTS[len(obs[1])])
        return self._render(
            (np.concatenate([self._views[earlier], views]) if earlier.size else views)[None], None, None
        )

    def _render(self, views: NDArray, warp: Warp | None, parcel: Parcel | None) -> Tensor:
        out = self._renderer.render(self._source, self._plan(views, warp), self.output, None, parcel)
        if self.transform:
            return out
        integers = from_unit(out, self.cache.recipe.itemsize)
        return integers[:, 0] if views.shape[1] == 1 else integers

    def _plan(self, views: NDArray, warp: Warp | None) -> Plan:
        numbers = views["pose" if views.dtype == LAYOUTS[POSE] else "box"]
        return plan_views(self.planner, self.cache, views["row"].astype(np.int64), numbers, self.size, warp)

    def describe(self, frames: NDArray[np.int64]) -> NDArray[np.float32]:
        return structured_to_unstructured(self._views[frames], np.float32)

    @property
    def stages(self) -> bool:
        return isinstance(self._source, Staging)

    def stage(self, frames: NDArray[np.int64]) -> None:
        if isinstance(self._source, Staging):
            self._source.stage(self._plan(self._views[frames], None).planes)

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        views = self._views[: len(held)]
        writer.settings["size"] = self.size
        writer.put("views", views)
        rows = np.unique(views["row"][held])
        if rows.size and (views.dtype == LAYOUTS[POSE] or self.planner.slices):  # then the neighbours are shown too
            stacks = self.cache.snapshot.stacks
            rows = np.union1d(rows, stacks.order[np.isin(stacks.number[stacks.order], stacks.number[rows])])
        save_cache(writer, self.cache, rows)

    def restore(self, reader: Reader, frames: int) -> None:
        views = reader.get("views")
        if views.dtype not in LAYOUTS.values() or views.shape != (frames,):
            raise ValueError("its views are malformed")
        if views.dtype == LAYOUTS[POSE]:
            check_poses(views["pose"])
        else:
            as_boxes(views["box"], frames)
        self._views = views
