"""Plans and batches for views that are given as numbers. The buffer, the environments and the adapters share them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches import volumes
from dicomprep.batches.planner import Planner
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine.plan import Plan
from dicomprep.errors import SettingError
from dicomprep.space.boxes import as_boxes, as_floats
from dicomprep.space.views import POSE, check_poses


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
    """Check and render (B, K, 5 or 16) views as `to_vector` gives them. Without a warp, nothing is augmented."""
    values = as_floats(vectors)
    rows = values[..., 0]
    numbers = values[..., 1:]
    if numbers.shape[-1] not in (4, POSE) or (rows % 1 != 0).any():
        raise SettingError(f"As numbers, a view is a whole row and 4 or {POSE} more. These have shape {values.shape}.")
    if numbers.shape[-1] == POSE:
        check_poses(numbers.reshape(-1, POSE))
    else:
        as_boxes(numbers.reshape(-1, 4), rows.size)
    planner = transform.planner
    planner.check_recipe(cache.recipe)
    plan = plan_views(planner, cache, cache.check_rows(rows.astype(np.int64)), numbers, size, warp)
    return transform.renderer.render(cache, plan, transform.output)
