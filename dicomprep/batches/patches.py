"""Samples that are 3D patches of a stack: at random, or on a grid."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dicomprep.arrays import Floats, Floats32, Rows
from dicomprep.batches.channels import warp_with_new_tones
from dicomprep.batches.maker import BatchMaker, stack_grids
from dicomprep.batches.mask_source import MaskSource
from dicomprep.batches.partners import Partner
from dicomprep.batches.samplers import DetectionTarget, Sample, Sampled, Samples, clipped, draw_warp
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.cache.resampling import covering_grid, parse_spacing
from dicomprep.checks import span, whole, within
from dicomprep.errors import SettingError
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.pixels.bends import longest_steps, waves
from dicomprep.recipe import parse_view_size
from dicomprep.space.stack_geometry import WAVES, StackGeometry, view_affines
from dicomprep.space.volume_views import random_rotations


@dataclass(frozen=True)
class Patches(Sample):
    """Each sample is a 3D patch of one stack, along the patient's axes.

    Images are (B, C, D, H, W), masks (B, K, D, H, W) and label maps (B, D, H, W). `rows` names each patch's stack by
    its first row, and `warp` is a `PatchWarp`. In evaluation, patches are the same in every epoch, and not augmented.

    Args:
        size: A patch's size in voxels: (D, H, W), or one side.
        spacing: Millimetres between voxels: one number, or (x, y, z).
        count: How many random patches each stack gives in an epoch.
        flip: The chance of a flip along each axis: one number, or (x, y, z).
        rotate: Up to this many degrees about a random axis; or three limits, about the patient's x, y and z.
        elastic: Bend the patch smoothly, by up to this many millimetres. That may be an eighth of its shortest side.
        scale: The lowest and highest factor by which the anatomy is enlarged.
        foreground: The chance that a patch is placed on a voxel of the loader's masks.
        grid: Tile each stack instead, for `Stitcher`.
        overlap: The least share by which the tiles of a grid overlap.

    Examples:
        >>> masks = dp.join_masks(ct, dp.to_hu(ct[:])[:, None] > 300, ["bone"])
        >>> transform = dp.BatchTransform(windows=["bone"])
        >>> patches = dp.Patches(32, spacing=2.0, count=4, rotate=15, foreground=0.5)
        >>> batch = next(iter(dp.Loader(ct, 2, shuffle=True, transform=transform, labels=masks, sample=patches)))
        >>> batch.images.shape, batch.labels.shape
        (torch.Size([2, 3, 32, 32, 32]), torch.Size([2, 1, 32, 32, 32]))
    """

    size: int | Sequence[int]
    spacing: float | Sequence[float] = 1.0
    _: KW_ONLY
    count: int = 1
    flip: float | Sequence[float] = 0.0
    rotate: float | Sequence[float] = 0.0
    elastic: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    foreground: float = 0.0
    grid: bool = False
    overlap: float = 0.25

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or np.shape(self.flip) not in ((), (3,)):
            raise SettingError(f"size and flip must each be one number or three, not {self.size!r} and {self.flip!r}.")
        parse_spacing(self.spacing)
        whole("count", self.count)
        for chance in np.ravel(self.flip).tolist():
            within("flip", chance, 0, 1)
        if np.shape(self.rotate) not in ((), (3,)):
            raise SettingError(f"rotate must be one number or three, not {self.rotate!r}.")
        for degrees in np.ravel(self.rotate).tolist():
            within("rotate", degrees, 0, 180)
        within(
            "elastic, in mm and up to an eighth of the shortest side,",
            self.elastic,
            0,
            float(min(parse_spacing(self.spacing) * self.shape[::-1])) / 8,
        )
        within("foreground", self.foreground, 0, 1)
        within("overlap", self.overlap, 0, 0.9)
        span("scale", self.scale, 100)
        if self.grid and (self.count > 1 or self.augments or self.foreground):
            raise SettingError("A grid has fixed patches: no count, flip, rotate, elastic, scale or foreground.")

    @property
    def augments(self) -> bool:
        """Whether patches are flipped, turned, bent or scaled."""
        return bool(np.any(self.flip) or np.any(self.rotate) or self.elastic or tuple(self.scale) != (1, 1))

    @property
    def shape(self) -> tuple[int, ...]:
        """(D, H, W)."""
        return parse_view_size((self.size,) * 3 if isinstance(self.size, int | np.integer) else self.size)

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks | LabelMap]) -> Samples:
        if self.foreground and not masks:
            raise SettingError("foreground needs masks among the loader's labels.")
        foreground = masks[0] if self.foreground else None
        if isinstance(foreground, LabelMap):
            foreground = foreground.masks
        return _PatchSamples(self, cache, cache.stack_index.without_holes(rows), foreground)


@dataclass(eq=False)
class PatchWarp:
    """Where the patches of a batch lie.

    Examples:
        >>> batch = next(iter(dp.Loader(ct, sample=dp.Patches(16, spacing=2.0))))
        >>> one_voxel_along_x = batch.warp.affines[0] @ (1, 0, 0, 0)
        >>> one_voxel_along_x[:3].tolist()
        [2.0, 0.0, 0.0]
    """

    size: tuple[int, ...]  #: (D, H, W)
    affines: Floats  #: (B, 4, 4): from the indices (x, y, z) of voxel centres to patient coordinates
    tones: Warp | None = None  #: what the transform drew. Its geometry is part of `affines`
    waves: Floats32 | None = None  #: (B, 3, 3, 3, 3): under `elastic`, the weights of the sine waves that bend them

    @property
    def bends(self) -> Tensor | None:
        """(B, D, H, W, 3): under `elastic`, what is added to each voxel's indices first."""
        if self.waves is None:
            return None
        along = (waves(np.arange(side), side) for side in self.size)
        return torch.einsum("bcijk,iz,jy,kx->bzyxc", *map(torch.from_numpy, (self.waves, *along)))


def _draw_bends(count: int, size: tuple[int, ...], most: Floats, rng: np.random.Generator) -> Floats32:
    """The weights of some bends. `most` is the longest step, in voxels of x, y and z."""
    modes = np.arange(1, WAVES + 1)
    frequencies = modes[:, None, None] * modes[:, None] * modes
    weights = (rng.normal(size=(count, 3, WAVES, WAVES, WAVES)) / frequencies**2).astype(np.float32)
    scales = most / longest_steps(weights, size)[:, None]
    return (weights * scales[..., None, None, None]).astype(np.float32)


def _draw_rotations(count: int, degrees: float | Sequence[float], rng: np.random.Generator) -> Floats:
    if not np.ndim(degrees):
        return random_rotations(count, np.asarray(degrees).item(), rng)
    angles = np.radians(rng.uniform(-1, 1, (count, 3)) * degrees)[..., None, None]
    cross = np.cross(np.eye(3), np.eye(3)[:, None])
    x, y, z = (np.eye(3) + np.sin(angles) * cross + (1 - np.cos(angles)) * (cross @ cross)).swapaxes(0, 1)
    return z @ y @ x


class _PatchSamples(Samples[PatchWarp]):
    def __init__(self, settings: Patches, cache: Cache, rows: Rows, foreground: Masks | None) -> None:
        stacks, firsts, owners = np.unique(cache.stack_index.number[rows], return_index=True, return_inverse=True)
        self._settings = settings
        self.augments = settings.augments
        self._spacing = parse_spacing(settings.spacing)
        self._stacks = [cache.stack_index.volume_of(row) for row in rows[firsts].tolist()]
        self._by_row = {int(stack.rows[0]): stack for stack in self._stacks}
        self._bounds = [stack.bounds() for stack in self._stacks]
        self._foreground = foreground
        if foreground is not None:
            ends = np.cumsum([len(stack.rows) for stack in self._stacks])
            self._areas = np.split(foreground.areas(self._all_rows()), ends[:-1])
        tiles = [self._tile(stack) for stack in self._stacks] if settings.grid else []
        self._tiles = np.concatenate(tiles) if tiles else None
        super().__init__(cache, rows, owners, np.arange(len(stacks)).repeat(list(map(len, tiles)) or settings.count))

    def _all_rows(self) -> Rows:
        return np.concatenate([stack.rows for stack in self._stacks])

    def needed(self, maker: BatchMaker) -> Rows:
        return self._all_rows()

    def shows_neighbours(self, maker: BatchMaker) -> bool:
        return True

    def _tile(self, stack: StackGeometry) -> Floats:
        """The centres of patches that cover the grid of `Cache.resample`, each on its voxels."""
        shape, affine = covering_grid(stack, self._spacing)
        middles = []
        for length, side in zip(shape, self._settings.shape, strict=True):
            spare = length - side
            count = 1 + max(-(-spare // max(int(side * (1 - self._settings.overlap)), 1)), 0)
            middles.append(
                (np.linspace(0, spare, count).round() if spare > 0 else np.array([spare // 2])) + (side - 1) / 2
            )
        return np.array(list(itertools.product(*middles)))[:, ::-1] * self._spacing + affine[:3, 3]

    def draw(self, samples: Rows, maker: BatchMaker, rng: np.random.Generator, training: bool) -> Sampled[PatchWarp]:
        settings = self._settings
        count = len(samples)
        size = settings.shape
        warp = draw_warp(maker, count, size[1:], rng)
        spacings = np.tile(self._spacing, (count, 1))
        rotations = np.tile(np.eye(3), (count, 1, 1))
        if training:
            spacings /= rng.uniform(*settings.scale, (count, 1))
            spacings *= np.where(rng.random((count, 3)) < settings.flip, -1, 1)
            rotations = _draw_rotations(count, settings.rotate, rng)
        if self._tiles is not None:
            centres = self._tiles[samples]
        else:
            sample_rngs = (rng if training else np.random.default_rng(number) for number in samples.tolist())
            centres = np.array(list(map(self._centre, self.units[samples], sample_rngs)))
        affines = view_affines(np.hstack([centres, spacings, rotations.reshape(-1, 9)]), size)
        if warp is not None:
            affines = warp.move_affines(affines[:, None])[:, 0]
            size = (size[0], *warp.size)
        rows = np.array([self._stacks[unit].rows[0] for unit in self.units[samples]])
        affines = np.concatenate([affines, np.tile((0, 0, 0, 1), (count, 1, 1))], axis=1)
        is_bent = training and settings.elastic
        weights = _draw_bends(count, size, settings.elastic / self._spacing, rng) if is_bent else None
        return Sampled(rows, PatchWarp(size, affines, warp, weights))

    def _centre(self, unit: int, rng: np.random.Generator) -> Floats:
        reach = self._spacing * self._settings.shape[::-1] / 2
        if self._foreground is not None and rng.random() < self._settings.foreground and self._areas[unit].any():
            areas = self._areas[unit]
            kind = rng.choice(np.flatnonzero(areas.any(axis=0)))  # so that small structures get their turn
            row = int(rng.choice(self._stacks[unit].rows, p=areas[:, kind] / areas[:, kind].sum()))
            ys, xs = self._foreground.pixels(row, kind)
            pixel = rng.choice(len(ys))
            return self.cache.to_patient(row, (xs[pixel] + 0.5, ys[pixel] + 0.5)) + rng.uniform(-0.5, 0.5, 3) * reach
        low, high = self._bounds[unit]
        return (low + high) / 2 + rng.uniform(-1, 1, 3) * np.maximum((high - low) / 2 - reach, 0)

    def images(self, drawn: Sampled[PatchWarp], maker: BatchMaker, cache: Cache) -> Tensor:
        rows, warp = drawn
        images = maker.volumes(cache, rows, warp.affines[:, :3], warp.size, warp.tones, warp.waves)
        return images[:, 0] if maker.integers else images

    def images_beside(
        self, drawn: Sampled, maker: BatchMaker, partner: Partner, rng: np.random.Generator | None
    ) -> Tensor:
        warp = drawn.warp
        if warp.tones or maker.augment:
            warp = replace(warp, tones=warp_with_new_tones(warp.tones, maker, len(drawn.rows), warp.size[1:], rng))
        augment = maker.augment and replace(maker.augment, elastic=0)
        return self.images(Sampled(partner.rows[drawn.rows], warp), maker._replace(augment=augment), partner.cache)

    def masks(self, drawn: Sampled[PatchWarp], maker: BatchMaker, source: MaskSource) -> Tensor:
        rows, warp = drawn
        slices, grids = stack_grids(self.cache, rows[:, None], warp.affines[:, None, :3], warp.size, warp.waves)
        return source.volumes(maker, slices, warp.size, grids)

    def boxes(self, drawn: Sampled[PatchWarp], boxes: Boxes) -> list[DetectionTarget]:
        """Each box is one slice thick, and becomes (x0, y0, z0, x1, y1, z1) along the patch's voxel edges."""
        rows, warp = drawn
        if warp.waves is not None:
            raise SettingError("Boxes don't follow the elastic bends of patches. Use masks, or leave elastic out.")
        targets = []
        for row, affine in zip(rows.tolist(), np.linalg.inv(warp.affines), strict=True):
            stack = self._by_row[row]
            depths = stack.steps[2] * np.array([-0.5, 0.5])[:, None, None]
            found = [np.empty((0, 6))]
            for slice_row, slice_boxes in zip(stack.rows.tolist(), boxes.take(stack.rows), strict=True):
                if len(slice_boxes):
                    corners = (
                        self.cache.to_patient(slice_row, slice_boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]])[:, None]
                        + depths
                    )
                    corners = corners @ affine[:3, :3].T + affine[:3, 3] + 0.5
                    found.append(np.hstack([corners.min(axis=(1, 2)), corners.max(axis=(1, 2))]))
            targets.append(clipped(np.concatenate(found), np.concatenate(boxes.classes(stack.rows)), warp.size))
        return targets
