"""A stack on a regular grid in millimetres."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep import machine
from dicomprep.errors import SettingError
from dicomprep.pixels.planes import Planes
from dicomprep.space.stack_geometry import StackGeometry

_SLACK = 1e-3  # of a voxel, by which the grid may fall short of the stack: headers round their numbers


class Volume(NamedTuple):
    """A stack sampled on a regular grid.

    Examples:
        >>> voxels, affine = ct.resample(ct.stacks()[0], spacing=2.0)
        >>> first_voxel = affine @ (0, 0, 0, 1)
        >>> voxels.ndim, voxels.dtype
        (3, dtype('uint16'))
    """

    voxels: NDArray  #: (D, H, W) in the cache's dtype, along z, y and x of LPS, increasing
    affine: NDArray[np.float64]  #: 4 x 4: from the indices (x, y, z) of voxel centres to patient coordinates


def parse_spacing(spacing: ArrayLike) -> NDArray[np.float64]:
    """Millimetres along x, y and z, from one number or three."""
    try:
        steps = np.broadcast_to(np.asarray(spacing, np.float64), 3)
        if (np.isfinite(steps) & (steps > 0)).all():
            return steps
    except (TypeError, ValueError):
        pass
    raise SettingError(f"spacing must be a positive number of millimetres, or three as (x, y, z), not {spacing!r}.")


def covering_grid(geometry: StackGeometry, spacing: NDArray[np.float64]) -> tuple[tuple[int, ...], NDArray[np.float64]]:
    """The shape and the affine of the smallest grid that covers a stack, centred on it."""
    low, high = geometry.bounds()
    counts = np.maximum(np.ceil((high - low) / spacing - _SLACK), 1)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = (low + high) / 2 - spacing * (counts - 1) / 2
    return tuple(int(count) for count in counts[::-1]), affine


def resample(geometry: StackGeometry, planes: Planes, spacing: NDArray[np.float64], antialias: bool) -> Volume:
    """Sample one slice at a time on each CPU, so that the output is all the memory that is needed."""
    from dicomprep.pixels import volumes
    from dicomprep.pixels.bends import NO_BEND

    shape, affine = covering_grid(geometry, spacing)
    what = f"A volume of {' x '.join(f'{side:,}' for side in shape)} voxels"
    mend = "Choose a larger spacing, or render parts of it as dp.VolumeView."
    machine.check_memory(math.prod(shape) * planes.itemsize, what, mend)
    voxels = np.empty(shape, f"u{planes.itemsize}")
    word = voxels.dtype.type(0)
    grids = geometry.grids(_taps(geometry, affine, spacing) if antialias else affine[None, :3])

    def fill(slices: range) -> None:
        values, tap = np.empty((2, 1, *shape[1:]), np.float32)
        for z in slices:
            volumes.sample(planes.addresses, word, planes.shape, geometry.slices, grids[0], NO_BEND, values, z)
            if len(grids) > 1:
                for grid in grids[1:]:
                    volumes.sample(planes.addresses, word, planes.shape, geometry.slices, grid, NO_BEND, tap, z)
                    values += tap
                values /= len(grids)
            volumes.round_into(values, voxels[z])

    cpus = machine.usable_cpus()
    step = -(-shape[0] // (4 * cpus))
    with ThreadPoolExecutor(cpus) as threads:
        list(threads.map(fill, (range(shape[0])[start : start + step] for start in range(0, shape[0], step))))
    return Volume(voxels, affine)


def _taps(geometry: StackGeometry, affine: NDArray[np.float64], spacing: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shifted grids whose mean is that over each voxel: along an axis, one for each source voxel that it spans."""
    spanned = np.linalg.norm(np.linalg.inv(geometry.steps), axis=1) * spacing
    counts = np.maximum(np.ceil(spanned - _SLACK), 1).astype(int)
    offsets = (np.indices(counts).reshape(3, -1).T + 0.5) / counts - 0.5
    affines = np.tile(affine[:3], (len(offsets), 1, 1))
    affines[..., 3] += offsets * spacing
    return affines
