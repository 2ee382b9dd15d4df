"""Plans for volume views. A transform's crop, size and warp act on each view's own x and y, as on a plane."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.batches.planner import Planner
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine.plan import Grids, Plan
from dicomprep.errors import SettingError
from dicomprep.space.stacks import GRID, view_affines


def check(planner: Planner, cache: Cache, row: int) -> None:
    """Raise unless the stack of a checked row is a volume, which this planner can show."""
    _check_planner(planner)
    cache.snapshot.solid_of(int(cache.snapshot.stacks.number[row]))


def _check_planner(planner: Planner) -> None:
    if planner.slices:
        raise SettingError("A transform with slices can't show volume views. Give the views a depth instead.")
    if planner.augment and planner.augment.elastic:
        raise SettingError("elastic bends planes, and can't be applied to volume views. Leave it out.")


def warp_affines(affines: NDArray[np.float64], warp: Warp) -> NDArray[np.float64]:
    """The (B, S, 3, 4) matrices of views' voxels, after a warp of each of the B samples."""
    linear, shift = warp.affine()
    to_view = np.tile(np.eye(4), (len(warp), 1, 1))
    to_view[:, :2, :2] = linear
    to_view[:, :2, 3] = shift + linear.sum(axis=2) / 2 - 0.5  # from pixel edges to indices
    return affines @ to_view[:, None]


def plan(
    planner: Planner,
    cache: Cache,
    rows: NDArray[np.int64],
    poses: NDArray[np.floating],
    size: tuple[int, ...],
    warp: Warp | None,
    fan: int,
) -> Plan:
    """The plan for views with (B, S) checked rows and poses, of `size`: (D, H, W), or (H, W) for oblique planes."""
    affines = view_affines(poses.reshape(rows.size, -1), (1, *size)[-3:]).reshape(*rows.shape, 3, 4)
    if warp is None and (planner.size or planner.crop):
        warp = planner.draw(len(rows), size[-2:])
    if warp is not None:
        affines = warp_affines(affines, warp)
        size = (*size[:-2], *warp.size)
    return plan_affines(planner, cache, rows, affines, size, warp, fan)


def plan_affines(
    planner: Planner,
    cache: Cache,
    rows: NDArray[np.int64],
    affines: NDArray[np.float64],
    size: tuple[int, ...],
    warp: Warp | None,
    fan: int,
) -> Plan:
    """The same from the (B, S, 3, 4) matrices of the output's voxels. Only the warp's tones are applied."""
    _check_planner(planner)
    snapshot = cache.snapshot
    stacks = snapshot.stacks.number[rows]
    grids = np.empty((*rows.shape, GRID))
    planes = []
    slices = []
    first = 0
    for stack in sorted(set(stacks.ravel().tolist())):
        solid = snapshot.solid_of(stack)
        own = stacks == stack
        grids[own] = lines = solid.grids(affines[own], first)
        reach = solid.reach(lines, (1, *size)[-3:])
        # Slices out of reach are named by one within it, so that they never travel to a device.
        planes.append(solid.rows[np.arange(len(solid.rows)).clip(reach[0], reach[-1])])
        slices.append(solid.slices)
        first += len(solid.rows)
    tones, effects = planner.shading(cache.recipe.itemsize, warp, rows.shape[1], fan)
    return Plan(np.concatenate(planes), size, tones, Grids(grids, np.concatenate(slices)), effects)
