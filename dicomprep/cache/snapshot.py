"""One committed state of a cache, which later commits can't disturb."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import tables
from dicomprep.cache.erasures import Erasures
from dicomprep.cache.manifest import Manifest, Part, shard_number
from dicomprep.cache.records import ARCHIVE, ERASED, Record
from dicomprep.cache.tables import ERASURES, FILES, NO_SHARD, index_schema
from dicomprep.disk import map_file
from dicomprep.errors import DicomprepError, RowError, SettingError, cause
from dicomprep.space import patient
from dicomprep.text import count


class Snapshot:
    """The tables of a cache as they stood at one commit. They are mapped at once, since a writer may remove them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = str(folder)  #: for messages
        self.manifest = Manifest.read(folder)
        while True:
            try:
                self._data = {part.file: map_file(folder / part.file) for part in self.manifest.tables}
                break
            except OSError as error:
                failed = self.manifest
                self.manifest = Manifest.read(folder)
                if failed == self.manifest:  # else a commit came in between
                    raise DicomprepError(
                        f"Can't read the table {error.filename}: {cause(error)}. "
                        "Restore it, or ingest with --overwrite."
                    ) from error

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

    def file_columns(self, *names: str) -> pa.Table:
        """Some columns of the file table."""
        if len(self.manifest.files) > 1:
            return self.files.select(names)
        return self._read(self.manifest.files, pa.schema([FILES.field(name) for name in names]))

    @cached_property
    def erasures(self) -> pa.Table:
        return self._read(self.manifest.erasures, ERASURES)

    def tokens(self, patients_only: bool = False) -> Erasures:
        """The tokens that keep erased patients and images out."""
        table = self.erasures
        if patients_only and len(table):
            table = table.filter(table["identity"].is_null())
        return Erasures(self.manifest.salt or "", frozenset(table["token"].to_pylist()))

    def _read(self, parts: Sequence[Part], schema: pa.Schema) -> pa.Table:
        pieces = (tables.read_part(self.folder / p.file, p, self._data[p.file], schema.names) for p in parts)
        return tables.join(pieces, schema)

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's shard and slot."""
        table = self.columns("shard", "slot")
        shard, slot = (tables.integers(table[name]) for name in ("shard", "slot"))
        numbers = list(map(shard_number, self.manifest.shards))
        lengths = np.zeros(max(numbers, default=0) + 2, np.int64)  # the last stands for all unknown shards
        lengths[numbers] = [part.length for part in self.manifest.shards]
        outside = (shard != NO_SHARD) & ((slot < 0) | (slot >= lengths[shard.clip(-1, len(lengths) - 1)]))
        if outside.any():
            raise DicomprepError(
                f"The index of {self.name} puts row {outside.argmax()} outside the manifest's shards. "
                "Restore the cache, or ingest with --overwrite."
            )
        return shard, slot

    @cached_property
    def identities(self) -> NDArray[np.uint64]:
        """Each row's identity, as `Cache.identities` explains it."""
        first, present = self.columns("first_checksum", "checksum").columns
        return tables.integers(first.fill_null(present)).astype(np.uint64)

    @property
    def live_rows(self) -> NDArray[np.int64]:
        """The rows that have pixels."""
        return np.flatnonzero(self.places[0] != NO_SHARD)

    @cached_property
    def is_absent(self) -> NDArray[np.bool_]:
        """For each row, whether it was erased or left out of this copy, and so has neither pixels nor a record."""
        has_no_pixels = self.places[0] == NO_SHARD
        return tables.booleans(self.columns("source")[0].is_null()) if has_no_pixels.any() else has_no_pixels

    @property
    def described_rows(self) -> NDArray[np.int64]:
        """The rows that have a record: those with pixels, and stale ones."""
        return np.flatnonzero(~self.is_absent)

    def check_rows(self, given: ArrayLike) -> NDArray[np.int64]:
        """The given rows as an int64 array. Raises unless each is in the cache and has pixels."""
        rows = self.check_range(given)
        if (lacking := self.places[0][rows] == NO_SHARD).any():
            raise self._why_no_pixels(int(rows[lacking][0]))
        return rows

    def check_range(self, given: ArrayLike) -> NDArray[np.int64]:
        """The given rows as an int64 array. Raises unless each is in the cache."""
        rows = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Rows must be whole numbers, not {rows.dtype}. For a mask, use np.flatnonzero.")
        if rows.size and not 0 <= rows.min() <= rows.max() < self.manifest.rows:
            wrong = rows.min() if rows.min() < 0 else rows.max()
            raise RowError(f"Row {wrong} is outside {self.name}, which has {count(self.manifest.rows, 'row')}.")
        return rows.astype(np.int64)

    def _why_no_pixels(self, row: int) -> DicomprepError:
        if not self.is_absent[row]:
            return DicomprepError(
                f"Row {row} of {self.name} is stale: its source no longer gives that frame. "
                "Mend the file and ingest again, or keep to `cache.rows`."
            )
        fate = "erased" if ERASED in self.columns("flags")[0][row].as_py() else "left out of this copy"
        return DicomprepError(f"Row {row} of {self.name} was {fate}. Keep to `cache.rows`.")

    @cached_property
    def geometries(self) -> pa.Table:
        return self.columns(*patient.COLUMNS)

    def placing(self, row: ArrayLike) -> Record:
        """The index columns that place one row in its frame and in the patient."""
        rows = self.check_rows(row)
        if rows.size != 1:
            raise SettingError(f"row must be one row's number, not {row!r}.")
        return self.geometries.slice(rows.item(), 1).to_pylist()[0]
