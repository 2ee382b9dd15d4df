"""The tables of one version of a cache, which later commits can't disturb."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache import parquet
from dicomprep.cache.erasures import Erasures
from dicomprep.cache.manifest import Manifest, Part, shard_number
from dicomprep.cache.parquet import ERASURES, FILES, NO_SHARD, ORIGINS, index_schema, rows_of_patients
from dicomprep.cache.shards import HEADER_BYTES, plane_bytes
from dicomprep.disk import map_file
from dicomprep.errors import DicomprepError, ErasedError, RowError, SettingError, cause
from dicomprep.glossary import ARCHIVE, ERASED, Record
from dicomprep.space.patient import COLUMNS as PLACING
from dicomprep.text import count


class Snapshot:
    """The tables of a cache as they stood at one commit.

    Args:
        path: The cache's folder or URL.
        manifest: That of the commit.
        data: The bytes of each of its tables, by the file's name.
    """

    def __init__(self, path: Path | str, manifest: Manifest, data: Mapping[str, NDArray[np.uint8]]) -> None:
        self.path = path
        self.name = str(path)  #: for messages
        self.manifest = manifest
        self._data = data

    @classmethod
    def read(cls, folder: Path) -> "Snapshot":
        """The newest tables in a folder. They are mapped at once, since a writer may remove them."""
        manifest = Manifest.read(folder)
        while True:
            try:
                return cls(folder, manifest, {part.file: map_file(folder / part.file) for part in manifest.tables})
            except OSError as error:
                failed = manifest
                manifest = Manifest.read(folder)
                if failed == manifest:  # else a commit came in between
                    raise DicomprepError(
                        f"Can't read the table {error.filename}: {cause(error)}. "
                        "Restore it, or ingest with --overwrite."
                    ) from error

    def size(self) -> int:
        """The bytes that the cache takes in a folder, unpacked."""
        planes = sum(part.length for part in self.manifest.shards) * plane_bytes(self.manifest.recipe)
        return planes + HEADER_BYTES * len(self.manifest.shards) + self.table_bytes

    @property
    def table_bytes(self) -> int:
        return sum(map(len, self._data.values()))

    def columns(self, *names: str) -> pa.Table:
        """Some columns of the index, or else all of them."""
        schema = index_schema(self.manifest.tags)
        if names:
            schema = pa.schema([schema.field(name) for name in dict.fromkeys(("row", *names))])
        table = parquet.latest_rows(self._read(self.manifest.index, schema), self.manifest.rows)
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
        return parquet.latest_files(table) if len(self.manifest.files) > 1 else table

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
        pieces = (parquet.read_part(f"{self.name}/{p.file}", p, self._data[p.file], schema.names) for p in parts)
        return parquet.join(pieces, schema)

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's shard and slot."""
        table = self.columns("shard", "slot")
        shard, slot = (parquet.integers(table[name]) for name in ("shard", "slot"))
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
        return parquet.integers(first.fill_null(present)).astype(np.uint64)

    @cached_property
    def lineage(self) -> NDArray[np.uint64]:
        """For each row, a number that it has in every version of the cache, also once it is erased.

        That is its identity. A release keeps nothing of an erased row's pixels, so there it is the row's origin.
        """
        if self.manifest.release is None:
            return self.identities
        return parquet.integers(self._read(self.manifest.origins, ORIGINS)[0]).astype(np.uint64)

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        """The checksum of each row's present plane."""
        return parquet.integers(self.columns("checksum")[0]).astype(np.uint64)

    @cached_property
    def has_pixels(self) -> NDArray[np.bool_]:
        """For each row, whether it has a plane."""
        return self.places[0] != NO_SHARD

    @cached_property
    def lacks_pixels(self) -> bool:
        """Whether any row has no plane."""
        return not self.has_pixels.all()

    @property
    def live_rows(self) -> NDArray[np.int64]:
        """The rows that have pixels."""
        return np.flatnonzero(self.has_pixels)

    @cached_property
    def is_absent(self) -> NDArray[np.bool_]:
        """For each row, whether it was erased or left out of this copy, and so has neither pixels nor a record."""
        return parquet.booleans(self.columns("source")[0].is_null()) if self.lacks_pixels else ~self.has_pixels

    @cached_property
    def flagged_erased(self) -> NDArray[np.bool_]:
        """For each row, whether it is absent since it was erased, and not just left out."""
        return parquet.has_flag(self.columns("flags")[0], ERASED) if self.is_absent.any() else self.is_absent

    def is_continued_by(self, later: "Snapshot") -> bool:
        """Whether other tables are of a later version of this cache, and not of another one in its place."""
        rows = self.manifest.rows
        is_alike = later.manifest.recipe == self.manifest.recipe and later.manifest.rows >= rows
        return is_alike and bool(((later.lineage[:rows] == self.lineage) | self.is_absent).all())

    def erased_in(self, later: "Snapshot") -> NDArray[np.bool_]:
        """For each row, whether later tables show that it was erased.

        A cache that was overwritten has other rows, but still remembers who and what was erased.
        """
        shared = slice(min(self.manifest.rows, later.manifest.rows))
        erased = np.zeros(self.manifest.rows, bool)
        erased[shared] = later.is_absent[shared] & (later.lineage[shared] == self.lineage[shared])
        if later.manifest.erasures != self.manifest.erasures and not self.is_continued_by(later):
            erased |= rows_of_patients(
                self.columns("patient_id", "issuer"), later.tokens(patients_only=True).has_patient
            )
            erased |= np.isin(self.identities, parquet.integers(later.erasures["identity"].drop_null()))
        return erased

    def check_rows(self, given: ArrayLike) -> NDArray[np.int64]:
        """The given rows as an int64 array. Raises unless each is in the cache and has pixels."""
        rows = self.check_range(given)
        if not (has_pixels := self.has_pixels[rows]).all():
            raise self._why_no_pixels(int(rows[~has_pixels][0]))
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
        fate = "erased" if self.flagged_erased[row] else "left out of this copy"
        return ErasedError(f"Row {row} of {self.name} was {fate}. Keep to `cache.rows`.")

    @cached_property
    def geometries(self) -> pa.Table:
        return self.columns(*PLACING)

    def placing(self, row: ArrayLike) -> Record:
        """The index columns that place one row in its frame and in the patient."""
        rows = self.check_rows(row)
        if rows.size != 1:
            raise SettingError(f"row must be one row's number, not {row!r}.")
        return self.geometries.slice(rows.item(), 1).to_pylist()[0]


class SnapshotInMemory(Snapshot):
    """The tables of a cache that has no folder."""

    def __init__(self, name: str, manifest: Manifest, index: pa.Table, files: pa.Table) -> None:
        super().__init__(name, manifest, {})
        self.index = index
        self.files = files

    def columns(self, *names: str) -> pa.Table:
        return self.index.select(names) if names else self.index

    def file_columns(self, *names: str) -> pa.Table:
        return self.files.select(names)
