"""Plans and batches for views that are given as numbers. The buffer, the environments and the adapters share them."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches import volumes
from dicomprep.batches.planner import Planner
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine.plan import Plan
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.recipe import differences
from dicomprep.replay.marks import caches_of
from dicomprep.space.boxes import as_boxes, as_floats
from dicomprep.space.views import POSE, check_poses

#: The settings of a recipe that change only how exact a view is.
_UNSEEN = ("size", "dtype", "decode", "filter")


def fan(planner: Planner, per_frame: int, history: int) -> int:
    """The channels that each plane fills: one, where a frame or the whole history has as many planes; or else all."""
    channels = len(planner.mean)
    one_window = not planner.windows or len(planner.windows.each) == 1
    return 1 if per_frame == channels or (per_frame * history == channels and one_window) else channels


def plan_views(
    planner: Planner, cache: Cache, rows: NDArray[np.int64], numbers: NDArray, size: tuple[int, ...], warp: Warp | None
) -> Plan:
    """The plan for samples of K views each, from their (B, K) checked rows and their checked boxes or poses."""
    samples, history = rows.shape
    if numbers.shape[-1] == POSE:
        return volumes.plan(planner, cache, rows, numbers, size, warp, fan(planner, 1, history))
    if len(size) == 3:
        raise SettingError(f"A size of {size} needs dp.VolumeView observations, not a dp.View.")
    planes = planner.rows_shown(cache, rows)
    per_frame = planes.shape[2]
    boxes = numbers.repeat(per_frame, axis=1)
    channels = fan(planner, per_frame, history)
    return planner.plan_boxes(
        planes.reshape(samples, -1), boxes, (size[0], size[1]), cache.recipe.itemsize, warp, channels
    )


def render_vectors(
    transform: BatchTransform, cache: Cache, vectors: ArrayLike, size: tuple[int, ...], warp: Warp | None
) -> Tensor:
    """Check and render (B, K, 5 or 16) views as `to_vector` gives them. Without a warp, nothing is augmented.

    Each is rendered from the cache whose mark it has, and one without a mark from `cache`.
    """
    values = as_floats(vectors)
    if values.shape[-1] not in (5, 1 + POSE) or not np.isfinite(values[..., 0]).all():
        raise SettingError(f"As numbers, a view is a row and 4 or {POSE} more. These have shape {values.shape}.")
    rows = np.floor(values[..., 0]).astype(np.int64)
    numbers = values[..., 1:]
    if numbers.shape[-1] == POSE:
        check_poses(numbers.reshape(-1, POSE))
    else:
        as_boxes(numbers.reshape(-1, 4), rows.size)
    caches, places = caches_of(values[..., 0], cache)
    if (places != places[:, :1]).any():
        raise SettingError("The frames of one observation's history are views of different caches.")
    planner = transform.planner
    parts = []
    for place in np.unique(places).tolist():
        source = caches[place]
        samples = np.flatnonzero(places[:, 0] == place)
        _check_alike(source, cache)
        planner.check_recipe(source.recipe)
        own_warp = warp and warp.take(samples)
        plan = plan_views(planner, source, source.check_rows(rows[samples]), numbers[samples], size, own_warp)
        parts.append(transform.renderer.render(source, plan, transform.output))
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(places[:, 0], kind="stable")
    return torch.cat(parts)[np.argsort(order)]


def _check_alike(other: Cache, own: Cache) -> None:
    """Raise if another cache's planes would look different to a network, whatever the size of its views."""
    if other.recipe != own.recipe:
        settings = own.recipe.to_dict()
        if any(value != settings[name] for name, value in other.recipe.to_dict().items() if name not in _UNSEEN):
            raise DicomprepError(
                f"The views are of {other.path}, which was made with another recipe than {own.path}: "
                f"{differences(other.recipe, own.recipe)}. Ingest it with the same one."
            )
