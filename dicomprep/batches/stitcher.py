"""Putting the predictions for a grid of patches back together."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.channels import plane_affines
from dicomprep.batches.loader import Batch
from dicomprep.batches.patches import PatchWarp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.resampling import Volume, covering_grid
from dicomprep.cache.stacks import Stack
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, check_room
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.pixels import volumes
from dicomprep.space import stack_geometry

_ON_THE_GRID = 1e-3  # of a voxel


class Stitcher:
    """Averages predictions for the patches of `Patches(grid=True)` into one volume for each stack.

    A voxel counts for more the nearer it is to its patch's centre. The sums are kept in RAM until `forget`.

    Args:
        cache: The loader's cache.

    Examples:
        >>> transform = dp.BatchTransform(windows=["bone"])
        >>> stitcher = dp.Stitcher(ct)
        >>> for batch in dp.Loader(ct, 4, transform=transform, sample=dp.Patches(32, 4.0, grid=True)):
        ...     stitcher.add(batch, batch.images[:, :1].sigmoid())  # a model's output goes here
        >>> stitcher.planes(ct.stacks()[0]).shape
        (12, 1, 224, 224)
    """

    def __init__(self, cache: Cache | PathLike) -> None:
        self._cache = as_cache(cache)
        self._sums: dict[int, Volume] = {}  # by a stack's first row; the last channel holds the weights

    def add(self, batch: Batch, predictions: Tensor | NDArray) -> None:
        """Add the predictions for a batch.

        Args:
            batch: From a loader of a grid of patches.
            predictions: (B, K, D, H, W), as large as its patches.
        """
        warp = batch.warp
        if not isinstance(warp, PatchWarp):
            raise SettingError("The batch must come from a Loader with sample=dp.Patches(..., grid=True).")
        values = torch.as_tensor(predictions).detach().float().cpu().numpy()
        if values.ndim != 5 or (len(values), *values.shape[2:]) != (len(batch.rows), *warp.size):
            raise SettingError(f"predictions must be ({len(batch.rows)}, K, *{warp.size}), not {values.shape}.")
        z, y, x = (np.sin((np.arange(side) + 0.5) * np.pi / side).astype(np.float32) for side in warp.size)
        weights = z[:, None, None] * y[:, None] * x
        for row, affine, patch in zip(batch.rows.tolist(), warp.affines, values, strict=True):
            sums, whole_affine = self._sums.get(row) or self._begin(row, affine, len(patch))
            placed = np.linalg.solve(whole_affine, affine)
            corner = placed[2::-1, 3].round().astype(int)
            if np.abs(placed[:3] - np.column_stack([np.eye(3), corner[::-1]])).max() > _ON_THE_GRID:
                raise SettingError("The patches are not on the stack's grid. Use grid=True, and train=False.")
            low = np.maximum(corner, 0)
            high = np.minimum(corner + warp.size, sums.shape[1:])
            inside = slice(None), *map(slice, low - corner, high - corner)
            sums[:-1, *map(slice, low, high)] += (patch * weights)[inside]
            sums[-1:, *map(slice, low, high)] += weights[None][inside]

    def _begin(self, row: int, affine: NDArray[np.float64], channels: int) -> Volume:
        geometry = self._cache.stack_index.volume_of(row)
        shape, whole_affine = covering_grid(geometry, np.linalg.norm(affine[:3, :3], axis=0))
        check_room(
            4 * (channels + 1) * int(np.prod(shape)), CPU, "A stitched volume", "Call `forget` on finished stacks."
        )
        self._sums[row] = Volume(np.zeros((channels + 1, *shape), np.float32), whole_affine)
        return self._sums[row]

    def volume(self, stack: Stack) -> Volume:
        """The prediction for a stack, on the grid that `Cache.resample` gives. Its voxels are (K, D, H, W) floats.

        Args:
            stack: One of `cache.stacks()`.
        """
        if not isinstance(stack, Stack):
            raise SettingError(f"stack must be one of cache.stacks(), not {stack!r}.")
        sums, affine = self._sums.get(stack.rows[0]) or Volume(np.zeros((1, 1)), np.eye(4))
        if not sums[-1].all():
            raise DicomprepError(f"Some patches of the stack of row {stack.rows[0]} have not been added.")
        return Volume(sums[:-1] / sums[-1], affine)

    def planes(self, stack: Stack) -> NDArray[np.float32]:
        """The prediction on the stack's own planes, as (rows, K, H, W) floats.

        Args:
            stack: One of `cache.stacks()`.
        """
        voxels, affine = self.volume(stack)
        height, width = self._cache.recipe.shape
        centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
        planes = []
        for row in stack.rows:
            indices = (self._cache.to_patient(row, centres) - affine[:3, 3]) / affine.diagonal()[:3]
            grid = torch.from_numpy((2 * indices + 1) / voxels.shape[:0:-1] - 1).float()
            plane = F.grid_sample(torch.from_numpy(voxels)[None], grid[None, None], "bilinear", "border", False)
            planes.append(plane[0, :, 0].numpy())
        return np.stack(planes)

    def each_plane(self, stack: Stack) -> Iterator[NDArray[np.float32]]:
        """Probabilities on each of the stack's planes in turn, as (K, H, W). They are 0 outside the stack.

        This is for values from 0 to 1, which it rounds to 16 bits, and is then many times as fast as `planes`.

        Args:
            stack: One of `cache.stacks()`.
        """
        voxels, affine = self.volume(stack)
        words: NDArray[np.uint16] = np.empty(voxels.shape, np.uint16)
        volumes.round_into(np.multiply(voxels.clip(0, 1, out=voxels), 65535, out=voxels), words)
        if 1 in words.shape[1:]:  # the kernel needs two voxels along each axis
            words = np.pad(words, [(0, 0), *((0, int(side == 1)) for side in words.shape[1:])], "edge")
        depth, height, width = words.shape[1:]
        slices = np.zeros((depth, stack_geometry.SLICE))
        slices[:, stack_geometry.DEPTH] = np.arange(depth)
        slices[:, [stack_geometry.SCALE_X, stack_geometry.SCALE_Y, stack_geometry.RIGHT, stack_geometry.BOTTOM]] = (
            1,
            1,
            width - 1,
            height - 1,
        )
        addresses = words.ctypes.data + np.arange(len(words) * depth).reshape(-1, depth) * words[0, 0].nbytes
        grid = np.zeros(stack_geometry.GRID)
        grid[[stack_geometry.COUNT, stack_geometry.FORM]] = depth, stack_geometry.EVEN
        for to_patient in plane_affines(self._cache, np.array(stack.rows)):
            to_patient[:, 3] -= affine[:3, 3]
            grid[: stack_geometry.FIRST] = (to_patient / affine.diagonal()[:3, None]).ravel()
            plane = np.empty((len(words), 1, *self._cache.recipe.shape), np.float32)
            for class_addresses, out in zip(addresses, plane, strict=True):
                volumes.sample(class_addresses, np.uint16(0), (height, width), slices, grid, volumes.NO_BEND, out, 0)
            yield np.divide(plane[:, 0], 65535, out=plane[:, 0])

    def forget(self, stack: Stack) -> None:
        """Free the memory of a stack.

        Args:
            stack: One of `cache.stacks()`.
        """
        self._sums.pop(stack.rows[0], None)
