"""Putting a network's scores for overlapping tiles back together: 3D patches of a stack, or crops of its planes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Floats, Floats32, Int64s
from dicomprep.batches.channels import plane_affines
from dicomprep.batches.loader import Batch
from dicomprep.batches.patches import PatchWarp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.resampling import Volume, covering_grid
from dicomprep.cache.stacks import Stack
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, check_room
from dicomprep.engine.plan import ScorePlan
from dicomprep.engine.renderer import Renderer
from dicomprep.engine.transfer import upload
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.pixels.scores import SCORES

_ON_THE_GRID = 1e-3  # of a voxel
_THRESHOLD_MARGIN = 1.00002  # so that rounding doesn't decide about scores that are exactly on it
_CACHED_BYTES = 2 << 20  # of scores that are added at a time on the CPU, so that they stay in its cache


class ScoreGrid:
    """The regular grid on which the tiles of one stack lie.

    Attributes:
        shape: (D, H, W).
        matrices: For each plane of the stack, (3, 4): from its pixels' indices (x, y, 0, 1) to the grid's (x, y, z).
        plane: The planes' height and width.
        affine: From the grid's indices to patient coordinates, if it is one for patches.
    """

    def __init__(self, cache: Cache, stack: Stack, spacing: Floats | None) -> None:
        """With a spacing, the grid is that of `Cache.resample`. Without one, its slices are the planes themselves."""
        self.plane = cache.recipe.shape
        if spacing is None:
            self.shape: tuple[int, ...] = (len(stack), *self.plane)
            self.affine = np.eye(4)
            self.matrices = np.tile(np.eye(3, 4), (len(stack), 1, 1))
            self.matrices[:, 2, 3] = np.arange(len(stack))
            return
        self.shape, self.affine = covering_grid(cache.stack_index.volume_of(stack.rows[0]), spacing)
        to_patient = plane_affines(cache, np.array(stack.rows))
        to_patient[..., 3] -= self.affine[:3, 3]
        self.matrices = to_patient / spacing[:, None]

    def corners(self, affines: Floats) -> Int64s:
        """The first voxel (z, y, x) of each of some patches, from their (B, 4, 4) affines."""
        placed = np.linalg.solve(self.affine, affines)[:, :3]
        corners = placed[..., 3].round()
        if max(np.abs(placed[..., :3] - np.eye(3)).max(), np.abs(placed[..., 3] - corners).max()) > _ON_THE_GRID:
            raise SettingError("The patches are not on the stack's grid. Use grid=True, and train=False.")
        return corners[:, ::-1].astype(np.int64)

    def planes_in(self, slab: tuple[int, int]) -> slice:
        """The planes that may have pixels between a slab's first slice and its end."""
        spans = self.matrices[:, 2, :2] * (np.array(self.plane[::-1]) - 1)
        low = self.matrices[:, 2, 3] + spans.clip(max=0).sum(axis=1)
        high = self.matrices[:, 2, 3] + spans.clip(min=0).sum(axis=1)
        (places,) = np.nonzero((high >= slab[0] - 1) & (low <= slab[1] + 1))
        return slice(places[0], places[-1] + 1) if places.size else slice(0)


class ScoreSums:
    """The weighted sums of the scores on a grid, on the network's device.

    A voxel counts for more the nearer it is to its tile's centre. Only a *ring* of slices is kept. If that is less than
    the grid, tiles must come in order of depth, and `finish` makes room for the next ones.

    Args:
        grid: Where the tiles lie.
        classes: How many scores a voxel has.
        ring: How many slices are kept: all, or one more than a tile has.
        device: Of the scores.
        backend: As for a transform.
    """

    def __init__(self, grid: ScoreGrid, classes: int, ring: int, device: torch.device, backend: str = "auto") -> None:
        self.grid = grid
        self._backend = backend
        self._first = 0  # slice that is kept
        self._tile_weights: dict[tuple[int, ...], Tensor] = {}
        shape = classes + 1, min(ring, grid.shape[0]), *grid.shape[1:]
        with torch.inference_mode(False):
            if device == CPU:  # NumPy asks for huge pages, which torch doesn't
                self.sums = torch.from_numpy(np.zeros(shape, np.float32))
            else:
                self.sums = torch.zeros(shape, dtype=torch.float32, device=device)

    @staticmethod
    def size(grid: ScoreGrid, classes: int, ring: int) -> int:
        """The bytes that such sums take."""
        return 4 * (classes + 1) * min(ring, grid.shape[0]) * math.prod(grid.shape[1:])

    def add(self, corner: Sequence[int], tile: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> None:
        """Add the (K, D, H, W) outputs of a tile, whose first voxel is at (z, y, x). It may reach beyond the grid."""
        weights = self._weights(tile.shape[1:])
        ring = self.sums.shape[1]
        z0, y0, x0 = corner
        z, top, left = (max(start, 0) for start in corner)
        end, bottom, right = map(min, np.add(corner, tile.shape[1:]).tolist(), self.grid.shape)
        step = max(_CACHED_BYTES // (4 * tile[:, 0].numel()), 1) if tile.device == CPU else ring
        while z < end:
            depth = min(end - z, step, ring - z % ring)
            part = slice(z - z0, z - z0 + depth), slice(top - y0, bottom - y0), slice(left - x0, right - x0)
            scores = tile[:, *part].float()
            sums = self.sums[:, z % ring : z % ring + depth, top:bottom, left:right]
            sums[:-1].addcmul_(activation(scores) if activation else scores, weights[part])
            sums[-1].add_(weights[part])
            z += depth

    def _weights(self, size: tuple[int, ...]) -> Tensor:
        if size not in self._tile_weights:
            z, y, x = (np.sin((np.arange(side) + 0.5) * np.pi / side).astype(np.float32) for side in size)
            (self._tile_weights[size],) = upload([z[:, None, None] * y[:, None] * x], self.sums.device)
        return self._tile_weights[size]

    def finish(self, end: int, outputs: Mapping[int, Tensor], threshold: float) -> None:
        """Bring the slices before `end` on to the planes, and free their room. No later tile may reach them.

        Args:
            end: The first slice of the next tile, or the grid's depth.
            outputs: By what its pixels get, as in a `ScorePlan`, each (planes, C, H, W) tensor of the whole stack.
            threshold: The score above which a bit is set.
        """
        is_last = end >= self.grid.shape[0]
        slab = self._first, end if is_last else end - 1  # the last slice is needed again, with the one after it
        if slab[0] >= slab[1]:
            return
        planes = self.grid.planes_in(slab)
        for decision, out in outputs.items():
            self.render(planes, slab, decision, out[planes], threshold)
        if not is_last:
            ring = self.sums.shape[1]
            start = slab[0] % ring
            stop = start + slab[1] - slab[0]
            self.sums[:, start:stop] = 0
            self.sums[:, : max(stop - ring, 0)] = 0
        self._first = slab[1]

    def render(self, planes: slice, slab: tuple[int, int], decision: int, out: Tensor, threshold: float = 0.5) -> None:
        """Write those pixels of some planes that lie in a slab."""
        plan = ScorePlan(self.grid.matrices[planes], self.grid.shape[0], slab, decision, threshold * _THRESHOLD_MARGIN)
        Renderer().render_scores(self.sums, plan, out, self._backend)


class Stitcher:
    """Averages predictions for the patches of `Patches(grid=True)` into one volume for each stack.

    A voxel counts for more the nearer it is to its patch's centre. A stack's sums are kept on the device of its first
    predictions until `forget`. `dp.Segmenter` needs far less memory, since it keeps only a slab of them.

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
        self._stacks: dict[int, ScoreSums] = {}  # by a stack's first row

    def add(self, batch: Batch, predictions: Tensor | NDArray) -> None:
        """Add the predictions for a batch.

        Args:
            batch: From a loader of a grid of patches.
            predictions: (B, K, D, H, W), as large as its patches.
        """
        warp = batch.warp
        if not isinstance(warp, PatchWarp):
            raise SettingError("The batch must come from a Loader with sample=dp.Patches(..., grid=True).")
        tiles = torch.as_tensor(predictions).detach()
        if tiles.ndim != 5 or (len(tiles), *tiles.shape[2:]) != (len(batch.rows), *warp.size):
            raise SettingError(f"predictions must be ({len(batch.rows)}, K, *{warp.size}), not {tuple(tiles.shape)}.")
        for row, affine, tile in zip(batch.rows.tolist(), warp.affines, tiles, strict=True):
            stack = self._stacks.get(row) or self._begin(row, affine, tile)
            if len(tile) != len(stack.sums) - 1:
                raise SettingError(
                    f"These predictions have {len(tile)} channels, and earlier ones {len(stack.sums) - 1}."
                )
            stack.add(stack.grid.corners(affine[None])[0].tolist(), tile.to(stack.sums.device))

    def _begin(self, row: int, affine: Floats, tile: Tensor) -> ScoreSums:
        grid = ScoreGrid(self._cache, self._cache.stack_index.stack_of(row), np.linalg.norm(affine[:3, :3], axis=0))
        mend = "Call `forget` on finished stacks, add predictions on the CPU, or use dp.Segmenter."
        check_room(ScoreSums.size(grid, len(tile), grid.shape[0]), tile.device, "A stitched volume", mend)
        self._stacks[row] = ScoreSums(grid, len(tile), grid.shape[0], tile.device)
        return self._stacks[row]

    def _finished(self, stack: Stack) -> ScoreSums:
        if not isinstance(stack, Stack):
            raise SettingError(f"stack must be one of cache.stacks(), not {stack!r}.")
        found = self._stacks.get(stack.rows[0])
        if found is None or not found.sums[-1].all():
            raise DicomprepError(f"Some patches of the stack of row {stack.rows[0]} have not been added.")
        return found

    def volume(self, stack: Stack) -> Volume:
        """The prediction for a stack, on the grid that `Cache.resample` gives. Its voxels are (K, D, H, W) floats.

        Args:
            stack: One of `cache.stacks()`.
        """
        found = self._finished(stack)
        check_room(found.sums.nbytes, CPU, "This volume", "Take `each_plane` instead.")
        voxels = found.sums[:-1].to(CPU, copy=True).div_(found.sums[-1].to(CPU))
        return Volume(voxels.numpy(), found.grid.affine)

    def planes(self, stack: Stack) -> Floats32:
        """The prediction on the stack's own planes, as (rows, K, H, W) floats. It is 0 beyond the grid.

        Args:
            stack: One of `cache.stacks()`.
        """
        found = self._finished(stack)
        shape = len(stack), len(found.sums) - 1, *found.grid.plane
        check_room(4 * math.prod(shape), CPU, "These planes", "Take `each_plane` instead.")
        return np.fromiter(self.each_plane(stack), np.dtype((np.float32, shape[1:])), len(stack))

    def each_plane(self, stack: Stack) -> Iterator[Floats32]:
        """The same on each of the stack's planes in turn, as (K, H, W), so that they needn't fit in memory together.

        Args:
            stack: One of `cache.stacks()`.
        """
        found = self._finished(stack)
        for place in range(len(stack)):
            plane = found.sums.new_zeros(1, len(found.sums) - 1, *found.grid.plane)
            found.render(slice(place, place + 1), (0, found.grid.shape[0]), SCORES, plane)
            yield plane[0].numpy(force=True)

    def forget(self, stack: Stack) -> None:
        """Free the memory of a stack.

        Args:
            stack: One of `cache.stacks()`.
        """
        self._stacks.pop(stack.rows[0], None)
