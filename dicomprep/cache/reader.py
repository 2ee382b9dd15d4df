"""Reading a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import resampling, shards
from dicomprep.cache.manifest import is_cache
from dicomprep.cache.resampling import Volume
from dicomprep.cache.schema import NO_SHARD
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.stacks import Stack
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.pixels.planes import Planes
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Geometry, geometry_of
from dicomprep.space.patient import plane_placement
from dicomprep.text import count

Pixels = NDArray[np.unsignedinteger]


class Cache:
    """The planes and the index that `ingest` wrote, as they stood when opened or last refreshed.

    Args:
        path: The cache's folder.
        bridge: Fill the holes of stacks, where several slices are missing, from the slices beside them. Otherwise such
            stacks are left out of 3D samples, and can't be resampled.

    Examples:
        >>> cache = dp.Cache("cache/")
        >>> cache[7].shape, cache.take([0, 5, 9]).shape
        ((224, 224), (3, 224, 224))
    """

    def __init__(self, path: PathLike, bridge: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.bridge = bridge
        self.refresh()

    def refresh(self) -> None:
        """See what has been committed since the cache was opened."""
        snapshot = Snapshot(self.path, self.bridge)
        for part in snapshot.manifest.shards:
            shards.check_size(self.path, part, snapshot.manifest.recipe)
        self.snapshot = snapshot

    def __reduce__(self) -> tuple[Callable, tuple]:
        return reopen, (Cache, self.path, self.bridge)

    def __repr__(self) -> str:
        return f"Cache({str(self.path)!r}, {count(len(self), 'row')}, {self.recipe})"

    def __len__(self) -> int:
        return self.snapshot.manifest.rows

    def __getitem__(self, rows: ArrayLike | slice) -> Pixels:
        """A copy of one plane, or of several. Negative rows count from the end."""
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if numbers.dtype.kind == "i":
            numbers = np.where((numbers < 0) & (numbers >= -len(self)), numbers + len(self), numbers)
        return self.take(numbers)

    def __iter__(self) -> Iterator[Pixels]:
        return map(self.take, range(len(self)))

    @property
    def recipe(self) -> Recipe:
        """The settings that made the planes."""
        return self.snapshot.manifest.recipe

    @property
    def sources(self) -> list[str]:
        """The folders and URLs that the index column `source` counts, and that `path` is relative to."""
        return list(self.snapshot.manifest.sources)

    @property
    def index(self) -> pa.Table:
        """A table with one record for each row, in order."""
        return self.snapshot.index

    @property
    def skipped(self) -> pa.Table:
        """A table of the input files without rows: `source`, `path`, `reason`, `detail` and `duplicate_of`, a row."""
        return self.snapshot.skipped

    @property
    def rows(self) -> NDArray[np.int64]:
        """The rows that have pixels: all of them, unless a source file changed and left some stale."""
        return self.snapshot.live_rows

    def columns(self, *names: str) -> pa.Table:
        """Read some columns of the index, without the others.

        Args:
            *names: Such as "path" and "modality".
        """
        try:
            return self.snapshot.columns(*names)
        except KeyError as error:
            raise SettingError(f"The index has only these columns: {', '.join(self.index.column_names)}.") from error

    def take(self, rows: ArrayLike, out: Pixels | None = None) -> Pixels:
        """Copy planes into an array of shape `rows.shape + (H, W)`.

        Args:
            rows: Row numbers, in any shape.
            out: An array to fill instead of a new one.
        """
        snapshot = self.snapshot
        rows = self.check_rows(rows)
        shape = (*rows.shape, *self.recipe.shape)
        if out is None:
            out = np.empty(shape, self.recipe.dtype)
        elif out.shape != shape or out.dtype != self.recipe.dtype or not out.flags.c_contiguous:
            raise SettingError(f"out must be contiguous {self.recipe.dtype} {shape}, not {out.dtype} {out.shape}.")
        shard, slot = (column[rows.ravel()].tolist() for column in snapshot.places)
        for plane, number, place in zip(out.reshape(-1, *shape[-2:]), shard, slot, strict=True):
            plane[...] = snapshot.planes(number)[place]
        return out

    def has_row(self, row: int) -> bool:
        """Whether a row is in the cache and has pixels."""
        return 0 <= row < len(self) and self.snapshot.places[0].item(row) != NO_SHARD

    def check_rows(self, rows: ArrayLike) -> NDArray[np.int64]:
        """Return rows as an int64 array, or raise an error that names one without pixels."""
        return self.snapshot.check_rows(rows)

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        """Say where the planes of checked rows lie in the mapped shards. This makes a cache a plane source."""
        snapshot = self.snapshot
        recipe = snapshot.manifest.recipe
        return Planes(snapshot.addresses(numbers), recipe.shape, recipe.itemsize, (snapshot,))

    def stacks(self) -> list[Stack]:
        """Group the rows by series, orientation, echo and time point, each group in spatial order."""
        return [replace(stack, rows=list(stack.rows)) for stack in self.snapshot.stacks.stacks]

    def volume(self, stack: Stack) -> Pixels:
        """Copy a stack's planes into a (D, H, W) array, as they are.

        Args:
            stack: One of `stacks()`.
        """
        return self.take(stack.rows)

    def neighbours(self, rows: ArrayLike, offsets: Sequence[int] = (-1, 0, 1)) -> NDArray[np.int64]:
        """Find the rows that lie beside some rows in their stacks. The slices at a stack's ends and holes repeat.

        Args:
            rows: Row numbers, in any shape.
            offsets: Steps through the stack. They make the result's last axis.
        """
        steps = np.asarray(offsets)
        if steps.dtype.kind not in "iu":
            raise SettingError(f"Steps through a stack must be whole numbers, not {steps.tolist()}.")
        return self.snapshot.stacks.neighbours(self.check_rows(rows), steps.astype(np.int64))

    def geometry(self, row: int) -> Geometry:
        """The crop, scale, pad and flip that made a row's plane."""
        return geometry_of(self.snapshot.placing(row))

    def to_plane(self, row: int, coordinates: ArrayLike) -> NDArray[np.float64]:
        """Convert source pixels to plane pixels.

        Args:
            row: The row whose frame they lie in.
            coordinates: Points (..., 2) as (x, y), or boxes (..., 4) as (x0, y0, x1, y1).
        """
        return self.geometry(row).to_plane(coordinates)

    def to_source(self, row: int, coordinates: ArrayLike) -> NDArray[np.float64]:
        """Convert plane pixels to source pixels.

        Args:
            row: The row whose plane they lie in.
            coordinates: Points (..., 2) as (x, y), or boxes (..., 4) as (x0, y0, x1, y1).
        """
        return self.geometry(row).to_source(coordinates)

    def to_patient(self, row: int, xy: ArrayLike) -> NDArray[np.float64]:
        """Convert points of a plane to patient coordinates: LPS, in millimetres.

        Args:
            row: The row whose plane they lie in.
            xy: (..., 2), along pixel edges, so that the first pixel's centre is (0.5, 0.5).
        """
        return plane_placement(self.snapshot.placing(row)).to_patient(xy)

    def from_patient(self, row: int, xyz: ArrayLike) -> NDArray[np.float64]:
        """Project points in the patient on to a plane.

        Args:
            row: The plane's row.
            xyz: (..., 3): LPS, in millimetres.
        """
        return plane_placement(self.snapshot.placing(row)).from_patient(xyz)

    def plane_spacing(self, row: int) -> tuple[float, float] | None:
        """The millimetres between the rows and between the columns of a plane, or None if its file doesn't say.

        The source's own are in the index, and in `Stack.pixel_spacing`.
        """
        record = self.snapshot.placing(row)
        if record["spacing_y"] is None:
            return None
        spacing = record["spacing_y"] / record["scale_y"], record["spacing_x"] / record["scale_x"]
        return spacing[::-1] if record["transposed"] else spacing

    def resample(self, stack: Stack, spacing: float | Sequence[float] = 1.0, *, antialias: bool = False) -> Volume:
        """Sample a stack on the smallest grid along the patient's axes that covers it.

        Args:
            stack: One of `stacks()`. It may be tilted, oblique or unevenly spaced.
            spacing: Millimetres between voxels: one number, or (x, y, z).
            antialias: Average over each voxel where that is larger than the source's.

        Examples:
            >>> volume = cache.resample(cache.stacks()[0], spacing=2.0)
        """
        if not isinstance(stack, Stack):
            raise SettingError(f"stack must be one of cache.stacks(), not {stack!r:.100}.")
        self.snapshot.check_whole(stack)
        solid = self.snapshot.solid(stack.rows)
        on_disk = Cache.locate(self, solid.rows)
        return resampling.resample(solid, on_disk, resampling.parse_spacing(spacing), antialias)

    def mean_std(self, rows: ArrayLike | None = None) -> tuple[float, float]:
        """The mean and standard deviation of the pixels, on the scale 0..1, from the index alone.

        Args:
            rows: The rows to count; by default all.
        """
        rows = self.rows if rows is None else self.check_rows(rows)
        if not rows.size:
            raise DicomprepError(f"There are no planes to take a mean of in {self.path}.")
        mean, std = (column.to_numpy()[rows].astype(np.float64) for column in self.columns("mean", "std").columns)
        return float(mean.mean()), float(np.sqrt((std**2).mean() + mean.var()))


def as_cache(cache: Cache | PathLike) -> Cache:
    """An open cache from one, or from its path."""
    return cache if isinstance(cache, Cache) else Cache(cache)


def reopen(kind: Callable[..., Cache], path: Path, *settings: object) -> Cache:
    """Open the cache that a pickle names. Saved agents call this function by its name."""
    if not is_cache(path):
        raise DicomprepError(
            f"The cache of this pickle is no longer at {path}. For a saved agent, say where it is with "
            "dicomprep.replay.sb3.load_agent(..., cache=)."
        )
    return kind(path, *settings)
