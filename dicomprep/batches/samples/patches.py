"""Samples that are 3D patches of a stack: at random, or on a grid."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches import volumes
from dicomprep.batches.planner import Planner
from dicomprep.batches.samples.base import Drawn, Maker, Rows, Sample, Samples, Target, clipped
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.cache.resampling import covering_grid, parse_spacing
from dicomprep.engine.words import from_unit
from dicomprep.errors import SettingError, span, whole, within
from dicomprep.labels.boxes.store import Boxes
from dicomprep.labels.masks.store import Masks
from dicomprep.pixels.volumes import sample_mask
from dicomprep.recipe import parse_view_size
from dicomprep.space.stacks import Solid, view_affines
from dicomprep.space.views import random_rotations

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Patches(Sample):
    """Each sample is a 3D patch of one stack, along the patient's axes.

    Images are (B, C, D, H, W), and masks (B, K, D, H, W). `rows` names each patch's stack by its first row, and `warp`
    is a `PatchWarp`. In evaluation, patches are the same in every epoch, and are neither flipped, turned nor scaled.

    Args:
        size: In voxels: (D, H, W), or one side.
        spacing: Millimetres between voxels: one number, or (x, y, z).
        count: How many random patches each stack gives in an epoch.
        flip: The chance of a flip along each axis: one number, or (x, y, z).
        rotate: Up to this many degrees, about a random axis.
        scale: The lowest and highest factor by which the anatomy is enlarged.
        foreground: The chance that a patch is placed on a voxel of the loader's masks.
        grid: Tile each stack instead, for `Stitcher`.
        overlap: The least share by which the tiles of a grid overlap.

    Examples:
        >>> patches = dp.Patches((96, 96, 96), spacing=1.5, count=4, rotate=15, foreground=0.5)
        >>> loader = dp.Loader(cache, 2, shuffle=True, transform=transform, labels={"masks": masks}, sample=patches)
    """

    size: int | Sequence[int]
    spacing: float | Sequence[float] = 1.0
    _: KW_ONLY
    count: int = 1
    flip: float | Sequence[float] = 0.0
    rotate: float = 0.0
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
        within("rotate", self.rotate, 0, 180)
        within("foreground", self.foreground, 0, 1)
        within("overlap", self.overlap, 0, 0.9)
        scales = span("scale", self.scale, 100) != (1, 1)
        if self.grid and (self.count > 1 or np.any(self.flip) or self.rotate or scales or self.foreground):
            raise SettingError("A grid has fixed patches, so it takes no count, flip, rotate, scale or foreground.")

    @property
    def shape(self) -> tuple[int, ...]:
        """(D, H, W)."""
        return parse_view_size((self.size,) * 3 if isinstance(self.size, int | np.integer) else self.size)

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks]) -> Samples:
        if self.foreground and not masks:
            raise SettingError("foreground needs masks among the loader's labels.")
        return _PatchSamples(self, cache, cache.snapshot.without_holes(rows), masks[0] if self.foreground else None)


@dataclass(eq=False)
class PatchWarp:
    """Where the patches of a batch lie.

    Examples:
        >>> first_voxels = batch.warp.affines @ (0, 0, 0, 1)
    """

    size: tuple[int, ...]  #: (D, H, W)
    affines: Floats  #: (B, 4, 4): from the indices (x, y, z) of voxel centres to patient coordinates
    tones: Warp | None = None  #: what the transform drew. Its geometry is part of `affines`


class _PatchSamples(Samples[PatchWarp]):
    def __init__(self, settings: Patches, cache: Cache, rows: Rows, foreground: Masks | None) -> None:
        stacks, owners = np.unique(cache.snapshot.stacks.number[rows], return_inverse=True)
        self._settings = settings
        self.augments = bool(np.any(settings.flip) or settings.rotate or tuple(settings.scale) != (1, 1))
        self._spacing = parse_spacing(settings.spacing)
        self._solids = [cache.snapshot.solid_of(stack) for stack in stacks.tolist()]
        self._by_row = {int(solid.rows[0]): solid for solid in self._solids}
        self._bounds = [solid.bounds() for solid in self._solids]
        self._foreground = foreground
        if foreground is not None:
            ends = np.cumsum([len(solid.rows) for solid in self._solids])
            self._areas = np.split(foreground.areas(self._all_rows()), ends[:-1])
        tiles = [self._tile(solid) for solid in self._solids] if settings.grid else []
        self._tiles = np.concatenate(tiles) if tiles else None
        super().__init__(cache, rows, owners, np.arange(len(stacks)).repeat(list(map(len, tiles)) or settings.count))

    def _all_rows(self) -> Rows:
        return np.concatenate([solid.rows for solid in self._solids])

    def needed(self, planner: Planner) -> Rows:
        return self._all_rows()

    def _tile(self, solid: Solid) -> Floats:
        """The centres of patches that cover the grid of `Cache.resample`, each on its voxels."""
        shape, affine = covering_grid(solid, self._spacing)
        middles = []
        for length, side in zip(shape, self._settings.shape, strict=True):
            spare = length - side
            count = 1 + max(-(-spare // max(int(side * (1 - self._settings.overlap)), 1)), 0)
            middles.append(
                (np.linspace(0, spare, count).round() if spare > 0 else np.array([spare // 2])) + (side - 1) / 2
            )
        return np.array(list(itertools.product(*middles)))[:, ::-1] * self._spacing + affine[:3, 3]

    def draw(self, samples: Rows, maker: Maker, rng: np.random.Generator) -> Drawn[PatchWarp]:
        settings = self._settings
        count = len(samples)
        size = settings.shape
        warp = maker.draw(count, size[1:], rng)
        spacings = np.tile(self._spacing, (count, 1))
        rotations = np.tile(np.eye(3), (count, 1, 1))
        if maker.training:
            spacings /= rng.uniform(*settings.scale, (count, 1))
            spacings *= np.where(rng.random((count, 3)) < settings.flip, -1, 1)
            rotations = random_rotations(count, settings.rotate, rng)
        if self._tiles is not None:
            centres = self._tiles[samples]
        else:
            own_rngs = (rng if maker.training else np.random.default_rng(number) for number in samples.tolist())
            centres = np.array(list(map(self._centre, self.units[samples], own_rngs)))
        affines = view_affines(np.hstack([centres, spacings, rotations.reshape(-1, 9)]), size)
        if warp is not None:
            affines = volumes.warp_affines(affines[:, None], warp)[:, 0]
            size = (size[0], *warp.size)
        rows = np.array([self._solids[unit].rows[0] for unit in self.units[samples]])
        return Drawn(
            rows, PatchWarp(size, np.concatenate([affines, np.tile((0, 0, 0, 1), (count, 1, 1))], axis=1), warp)
        )

    def _centre(self, unit: int, rng: np.random.Generator) -> Floats:
        reach = self._spacing * self._settings.shape[::-1] / 2
        if self._foreground is not None and rng.random() < self._settings.foreground and self._areas[unit].any():
            areas = self._areas[unit]
            kind = rng.choice(np.flatnonzero(areas.any(axis=0)))  # so that small structures get their turn
            row = int(rng.choice(self._solids[unit].rows, p=areas[:, kind] / areas[:, kind].sum()))
            y, x = rng.choice(np.argwhere(self._foreground.take(row, [kind])[0]))
            return self.cache.to_patient(row, (x + 0.5, y + 0.5)) + rng.uniform(-0.5, 0.5, 3) * reach
        low, high = self._bounds[unit]
        return (low + high) / 2 + rng.uniform(-1, 1, 3) * np.maximum((high - low) / 2 - reach, 0)

    def images(self, drawn: Drawn[PatchWarp], maker: Maker) -> Tensor:
        rows, warp = drawn
        planner = maker.planner
        affines = warp.affines[:, None, :3]
        plan = volumes.plan_affines(
            planner, maker.cache, rows[:, None], affines, warp.size, warp.tones, len(planner.mean)
        )
        images = maker.renderer.render(maker.cache, plan, maker.output)
        return from_unit(images[:, 0], self.cache.recipe.itemsize) if maker.integers else images

    def masks(self, drawn: Drawn[PatchWarp], masks: Masks) -> NDArray[np.bool_]:
        rows, warp = drawn
        moved = np.zeros((len(rows), len(masks.names), *warp.size), bool)
        for row, affine, out in zip(rows.tolist(), warp.affines, moved, strict=True):
            solid = self._by_row[row]
            grids = solid.grids(affine[None, :3])
            reach = solid.reach(grids, warp.size)
            for kind in np.flatnonzero(masks.present(solid.rows[reach]).any(axis=0)).tolist():
                planes = masks.take(solid.rows[reach], [kind])[:, 0]
                out[kind] = sample_mask(planes, reach[0], solid.slices, grids[0], warp.size)
        return moved

    def boxes(self, drawn: Drawn[PatchWarp], boxes: Boxes) -> list[Target]:
        """Each box is one slice thick, and becomes (x0, y0, z0, x1, y1, z1) along the patch's voxel edges."""
        rows, warp = drawn
        targets = []
        for row, affine in zip(rows.tolist(), np.linalg.inv(warp.affines), strict=True):
            solid = self._by_row[row]
            depths = solid.steps[2] * np.array([-0.5, 0.5])[:, None, None]
            found = [np.empty((0, 6))]
            for own_row, own in zip(solid.rows.tolist(), boxes.take(solid.rows), strict=True):
                if len(own):
                    corners = self.cache.to_patient(own_row, own[:, [[0, 1], [2, 1], [0, 3], [2, 3]]])[:, None] + depths
                    corners = corners @ affine[:3, :3].T + affine[:3, 3] + 0.5
                    found.append(np.hstack([corners.min(axis=(1, 2)), corners.max(axis=(1, 2))]))
            targets.append(clipped(np.concatenate(found), np.concatenate(boxes.classes(solid.rows)), warp.size))
        return targets
