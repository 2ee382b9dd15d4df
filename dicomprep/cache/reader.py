"""Reading a cache."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dicomprep.cache import shards
from dicomprep.cache.schema import ARCHIVE, NO_SHARD
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.stacks import COLUMNS, Stack, find_stacks
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, RowError, SettingError
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Geometry
from dicomprep.text import count


class Cache:
    """The planes and the index that `ingest` wrote, as they stood when opened or last refreshed.

    >>> cache = dp.Cache("cache/")
    >>> cache[7].shape, cache.take([0, 5, 9]).shape
    ((224, 224), (3, 224, 224))
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.refresh()

    def refresh(self) -> None:
        """See what has been committed since."""
        snapshot = Snapshot(self.path)
        for part in snapshot.manifest.shards:
            shards.check_size(self.path, part, snapshot.manifest.recipe)
        self.__dict__ = {"path": self.path, "_snapshot": snapshot}  # drops all that was cached

    _snapshot: Snapshot

    def __reduce__(self) -> tuple[type["Cache"], tuple[Path]]:
        return Cache, (self.path,)

    def __repr__(self) -> str:
        return f"Cache({str(self.path)!r}, {count(len(self), 'row')}, {self.recipe})"

    def __len__(self) -> int:
        return self._snapshot.manifest.rows

    def __getitem__(self, rows: Any) -> np.ndarray:
        """A copy of one plane, or of several. Negative rows count from the end."""
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if rows.dtype.kind == "i":
            rows = np.where((rows < 0) & (rows >= -len(self)), rows + len(self), rows)
        return self.take(rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.take, range(len(self)))

    @property
    def recipe(self) -> Recipe:
        return self._snapshot.manifest.recipe

    @property
    def sources(self) -> list[str]:
        """The folders and URLs that the index column `source` counts, and that `path` is relative to."""
        return list(self._snapshot.manifest.sources)

    @property
    def index(self) -> pa.Table:
        """One record for each row, in order."""
        return self._snapshot.index

    def columns(self, *names: str) -> pa.Table:
        """Some columns of the index, without reading the others."""
        try:
            return self._snapshot.columns(*names)
        except KeyError as error:
            raise SettingError(f"The index has only these columns: {', '.join(self.index.column_names)}.") from error

    @cached_property
    def skipped(self) -> pa.Table:
        """The input files without rows: `source`, `path`, `reason`, `detail` and `duplicate_of`, a row."""
        import pyarrow.compute as pc

        files = self._snapshot.files.select(["source", "path", "reason", "detail", "duplicate_of"])
        return files.filter(pc.not_equal(files["reason"], ARCHIVE))

    @property
    def rows(self) -> np.ndarray:
        """The rows that have pixels: all of them, unless a source file changed and left some stale."""
        return np.flatnonzero(self._snapshot.places[0] != NO_SHARD)

    def take(self, rows: Any, out: np.ndarray | None = None) -> np.ndarray:
        """A copy of the planes of `rows`, of shape `rows.shape + (H, W)`."""
        snapshot = self._snapshot
        rows = self._check(rows)
        shape = (*rows.shape, *self.recipe.shape)
        if out is None:
            out = np.empty(shape, self.recipe.dtype)
        elif out.shape != shape or out.dtype != self.recipe.dtype or not out.flags.c_contiguous:
            raise SettingError(f"out must be contiguous {self.recipe.dtype} {shape}, not {out.dtype} {out.shape}.")
        shard, slot = (column[rows.ravel()].tolist() for column in snapshot.places)
        for plane, number, place in zip(out.reshape(-1, *shape[-2:]), shard, slot, strict=True):
            plane[...] = snapshot.planes(number)[place]
        return out

    def _has(self, row: int) -> bool:
        return 0 <= row < len(self) and self._snapshot.places[0].item(row) != NO_SHARD

    def _check(self, rows: Any) -> np.ndarray:
        """`rows` as an int64 array of rows that have pixels."""
        rows = np.asarray(rows.cpu() if hasattr(rows, "cpu") else rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Rows must be whole numbers, not {rows.dtype}. For a mask, use np.flatnonzero.")
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self):
            wrong = rows.min() if rows.min() < 0 else rows.max()
            raise RowError(f"Row {wrong} is outside {self.path}, which has {count(len(self), 'row')}.")
        rows = rows.astype(np.int64)
        if (stale := self._snapshot.places[0][rows] == NO_SHARD).any():
            raise DicomprepError(
                f"Row {rows[stale][0]} of {self.path} is stale: its source no longer gives that frame. "
                "Mend the file and ingest again, or keep to `cache.rows`."
            )
        return rows

    def stacks(self) -> list[Stack]:
        """The rows grouped by series, orientation, echo and time point, each in spatial order."""
        batches = self.columns(*COLUMNS).take(self.rows).to_batches(4096)
        return find_stacks(record for batch in batches for record in batch.to_pylist())

    def volume(self, stack: Stack) -> np.ndarray:
        """A stack's planes as (D, H, W)."""
        return self.take(stack.rows)

    def neighbours(self, rows: Any, offsets: Sequence[int] = (-1, 0, 1)) -> np.ndarray:
        """For each row, the rows at `offsets` from it in its stack. The stack's ends repeat."""
        rows = self._check(rows)[..., None]
        order, place, first, last = self._stack_order
        return order[np.clip(place[rows] + np.asarray(offsets), first[rows], last[rows])]

    @cached_property
    def _stack_order(self) -> tuple[np.ndarray, ...]:
        """All stacks end to end; and for each row its place in that order, and its stack's first and last."""
        stacks = self.stacks()
        order = np.array([row for stack in stacks for row in stack.rows], np.int64)
        lengths = np.array([len(stack) for stack in stacks], np.int64)
        place, first, last = np.zeros((3, len(self)), np.int64)
        place[order] = np.arange(len(order))
        first[order] = np.repeat(np.cumsum(lengths) - lengths, lengths)
        last[order] = np.repeat(np.cumsum(lengths) - 1, lengths)
        return order, place, first, last

    def geometry(self, row: int) -> Geometry:
        """The crop, scale, pad and flip that made a row's plane."""
        return Geometry(**self._geometries.slice(int(self._check(row)), 1).to_pylist()[0])

    @cached_property
    def _geometries(self) -> pa.Table:
        return self.columns(*Geometry._fields)

    def to_plane(self, row: int, coordinates: Any) -> np.ndarray:
        """Points (x, y) or boxes (x0, y0, x1, y1) of a row's source frame, in its plane."""
        return self.geometry(row).to_plane(coordinates)

    def to_source(self, row: int, coordinates: Any) -> np.ndarray:
        """Points (x, y) or boxes (x0, y0, x1, y1) of a row's plane, in its source frame."""
        return self.geometry(row).to_source(coordinates)

    def mean_std(self, rows: Any = None) -> tuple[float, float]:
        """The mean and deviation of all pixels of `rows`, on the scale 0..1, from the index alone."""
        rows = self.rows if rows is None else self._check(rows)
        if not rows.size:
            raise DicomprepError(f"There are no planes to take a mean of in {self.path}.")
        mean, std = (column.to_numpy()[rows].astype(np.float64) for column in self.columns("mean", "std").columns)
        return float(mean.mean()), float(np.sqrt((std**2).mean() + mean.var()))


def as_cache(cache: Cache | PathLike) -> Cache:
    """An open cache from one, or from its path."""
    return cache if isinstance(cache, Cache) else Cache(cache)
