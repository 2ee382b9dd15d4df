"""One committed state of a cache, which later commits can't disturb."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import shards, tables
from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.manifest import Manifest, Part, shard_number
from dicomprep.cache.records import ARCHIVE, Record
from dicomprep.cache.schema import FILES, NO_SHARD, index_schema
from dicomprep.cache.stacks import Stack, StackIndex
from dicomprep.disk import map_file
from dicomprep.errors import DicomprepError, RowError, SettingError, cause
from dicomprep.space import geometry, patient
from dicomprep.space.stacks import Solid
from dicomprep.text import count


class Snapshot:
    """A cache as it stood at one commit, with all that has been worked out from it.

    The tables are mapped at once, since a writer may remove their files; shards when first needed.
    """

    def __init__(self, folder: Path, bridge: bool = False) -> None:
        self.folder = folder
        self.bridge = bridge
        self.manifest = Manifest.read(folder)
        while True:
            try:
                parts = self.manifest.index + self.manifest.files
                self._data = {part.file: map_file(folder / part.file) for part in parts}
                break
            except OSError as error:
                failed = self.manifest
                self.manifest = Manifest.read(folder)
                if failed == self.manifest:  # else a commit came in between
                    raise DicomprepError(
                        f"Can't read the table {error.filename}: {cause(error)}. "
                        "Restore it, or ingest with --overwrite."
                    ) from error
        self._shards = {shard_number(part): part for part in self.manifest.shards}
        self._planes: dict[int, np.ndarray] = {}
        self._solids: dict[int, Solid] = {}
        self._addresses = np.zeros(self.manifest.rows, np.int64)  # 0 until a row is first asked for

    def columns(self, *names: str) -> pa.Table:
        """Some columns of the index, or else all of them."""
        schema = index_schema(self.manifest.tags)
        if names:
            schema = pa.schema([schema.field(name) for name in dict.fromkeys(("row", *names))])
        table = tables.latest_rows(self._read(self.manifest.index, schema), self.manifest.rows)
        return table.select(names) if names else table

    @cached_property
    def index(self) -> pa.Table:
        return self.columns()

    @cached_property
    def skipped(self) -> pa.Table:
        import pyarrow.compute as pc

        files = self.files.select(["source", "path", "reason", "detail", "duplicate_of"])
        return files.filter(pc.not_equal(files["reason"], ARCHIVE))

    @cached_property
    def files(self) -> pa.Table:
        table = self._read(self.manifest.files, FILES)
        return tables.latest_files(table) if len(self.manifest.files) > 1 else table

    def _read(self, parts: Sequence[Part], schema: pa.Schema) -> pa.Table:
        pieces = (tables.read_part(self.folder / p.file, p, self._data[p.file], schema.names) for p in parts)
        return tables.join(pieces, schema)

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's shard and slot."""
        table = self.columns("shard", "slot")
        shard, slot = (tables.integers(table[name]) for name in ("shard", "slot"))
        lengths = np.zeros(max(self._shards, default=0) + 2, np.int64)  # the last stands for all unknown shards
        lengths[list(self._shards)] = [part.length for part in self._shards.values()]
        outside = (shard != NO_SHARD) & ((slot < 0) | (slot >= lengths[shard.clip(-1, len(lengths) - 1)]))
        if outside.any():
            raise DicomprepError(
                f"The index of {self.folder} puts row {outside.argmax()} outside the manifest's shards. "
                "Restore the cache, or ingest with --overwrite."
            )
        return shard, slot

    @cached_property
    def identities(self) -> NDArray[np.uint64]:
        """Each row's identity, as `cache/identity.py` explains it."""
        first, present = self.columns("first_checksum", "checksum").columns
        return tables.integers(first.fill_null(present)).astype(np.uint64)

    @property
    def live_rows(self) -> NDArray[np.int64]:
        """The rows that have pixels."""
        return np.flatnonzero(self.places[0] != NO_SHARD)

    def check_rows(self, given: ArrayLike) -> NDArray[np.int64]:
        """The given rows as an int64 array. Raises unless each is in the cache and has pixels."""
        rows = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Rows must be whole numbers, not {rows.dtype}. For a mask, use np.flatnonzero.")
        if rows.size and not 0 <= rows.min() <= rows.max() < self.manifest.rows:
            wrong = rows.min() if rows.min() < 0 else rows.max()
            raise RowError(f"Row {wrong} is outside {self.folder}, which has {count(self.manifest.rows, 'row')}.")
        rows = rows.astype(np.int64)
        if (stale := self.places[0][rows] == NO_SHARD).any():
            raise DicomprepError(
                f"Row {rows[stale][0]} of {self.folder} is stale: its source no longer gives that frame. "
                "Mend the file and ingest again, or keep to `cache.rows`."
            )
        return rows

    def planes(self, number: int) -> NDArray[np.unsignedinteger]:
        """All planes of one shard."""
        if number not in self._planes:
            mapped = shards.map_planes(self.folder, self._shards[number], self.manifest.recipe)
            self._planes.setdefault(number, mapped)  # of two threads' maps, the first stays
        return self._planes[number]

    def addresses(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the planes of some rows lie in memory, for as long as this snapshot lives."""
        addresses = self._addresses[rows]
        if addresses.all():
            return addresses
        new = self.check_rows(rows[addresses == 0])
        shard, slot = (column[new] for column in self.places)
        numbers, which = np.unique(shard, return_inverse=True)
        starts = np.array([self.planes(number).ctypes.data for number in numbers.tolist()])
        self._addresses[new] = starts[which] + slot.astype(np.int64) * shards.plane_bytes(self.manifest.recipe)
        return self._addresses[rows]

    @cached_property
    def stacks(self) -> StackIndex:
        batches = self.columns(*COLUMNS).take(self.live_rows).to_batches(4096)
        grouping = group_rows(record for batch in batches for record in batch.to_pylist())
        return StackIndex(*grouping, self.manifest.rows, self.bridge)

    def aligned_neighbours(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows at `offsets` from some rows in their stacks, to be laid on them. Raises unless they line up."""
        if offsets.any():
            self.check_aligned(rows)
        return self.stacks.neighbours(rows, offsets)

    def check_aligned(self, rows: NDArray[np.int64]) -> None:
        """Raise if the slices of any of these rows' stacks were trimmed or flipped differently."""
        recipe = self.manifest.recipe
        if (recipe.trim or recipe.flip != "none") and (wrong := self._unaligned[self.stacks.number[rows]]).any():
            raise DicomprepError(
                f"The slices of the stack of row {rows[wrong][0]} of {self.folder} were each trimmed or flipped by "
                "themselves, so they don't line up. Ingest without trim and flip, or use dp.Patches, which places each "
                "slice in the patient. If they are the frames of one file, ingest with --renew."
            )

    @cached_property
    def _unaligned(self) -> NDArray[np.bool_]:
        """For each stack, whether its slices differ in their crop or flip."""
        stacks = self.stacks
        rows = self.live_rows
        firsts = stacks.order[stacks.starts[stacks.number[rows]]]
        unaligned = np.zeros(len(stacks.stacks), bool)
        for column in self.columns(*geometry.COLUMNS).columns:
            values = column.to_numpy()
            unaligned[stacks.number[rows[values[rows] != values[firsts]]]] = True
        return unaligned

    @cached_property
    def geometries(self) -> pa.Table:
        return self.columns(*patient.COLUMNS)

    def placing(self, row: ArrayLike) -> Record:
        """The index columns that place one row in its frame and in the patient."""
        rows = self.check_rows(row)
        if rows.size != 1:
            raise SettingError(f"row must be one row's number, not {row!r}.")
        return self.geometries.slice(rows.item(), 1).to_pylist()[0]

    def check_whole(self, stack: Stack) -> None:
        """Raise if a stack has a hole, which would be filled with made-up tissue."""
        if stack.holes and not self.bridge:
            hole = stack.holes[0]
            raise DicomprepError(
                f"The stack of row {stack.rows[0]} of {self.folder} has a gap of {stack.gaps[hole]:.4g} mm after row "
                f"{stack.rows[hole]}, where slices are missing. Ingest those, or to fill the gap "
                "from the slices beside it, open the cache with dp.Cache(path, bridge=True)."
            )

    def without_holes(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Some rows without those whose stacks have holes. It warns of those, and raises if none is left."""
        stacks = self.stacks
        broken = stacks.is_broken[stacks.number[rows]]
        if broken.all():
            self.check_whole(stacks.stacks[stacks.number[rows[0]]])
        if broken.any():
            left_out = count(len(np.unique(stacks.number[rows[broken]])), "stack")
            warnings.warn(
                f"{left_out} with a gap of several slices, such as that of row {rows[broken][0]}, can't be sampled. "
                "To fill such gaps, open the cache with dp.Cache(path, bridge=True).",
                stacklevel=4,
            )
        return rows[~broken]

    def solid(self, rows: Sequence[int]) -> Solid:
        """The geometry of a stack."""
        return Solid(self.geometries.take(self.check_rows(rows)).to_pylist(), self.manifest.recipe.shape)

    def solid_of(self, stack: int) -> Solid:
        """The geometry of one of `stacks`, by its number."""
        if stack not in self._solids:
            self.check_whole(self.stacks.stacks[stack])
            self._solids[stack] = self.solid(self.stacks.stacks[stack].rows)
        return self._solids[stack]
