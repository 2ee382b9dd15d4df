"""One committed state of a cache, which later commits can't disturb."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from dicomprep.cache import shards, tables
from dicomprep.cache.manifest import Manifest, Part, shard_number
from dicomprep.cache.schema import FILES, NO_SHARD, index_schema
from dicomprep.disk import map_file
from dicomprep.errors import DicomprepError, cause


class Snapshot:
    """The tables are mapped at once, since a writer may remove their files; shards when first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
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
        self._bases = np.zeros(max(self._shards, default=0) + 1, np.int64)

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
        lengths = np.zeros(len(self._bases) + 1, np.int64)
        lengths[list(self._shards)] = [part.length for part in self._shards.values()]
        outside = (shard != NO_SHARD) & ((slot < 0) | (slot >= lengths[shard.clip(-1, len(self._bases))]))
        if outside.any():
            raise DicomprepError(
                f"The index of {self.folder} puts row {outside.argmax()} outside the manifest's shards. "
                "Restore the cache, or ingest with --overwrite."
            )
        return shard, slot

    def planes(self, number: int) -> np.ndarray:
        """All planes of one shard."""
        if number not in self._planes:
            mapped = shards.map_planes(self.folder, self._shards[number], self.manifest.recipe)
            self._bases[number] = self._planes.setdefault(number, mapped).ctypes.data
        return self._planes[number]

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        """Where the planes of live rows lie in memory, for as long as this snapshot lives."""
        shard, slot = (column[rows] for column in self.places)
        for number in set(shard[self._bases[shard] == 0].tolist()):
            self._bases[number] = self.planes(number).ctypes.data
        return self._bases[shard] + slot.astype(np.int64) * shards.plane_bytes(self.manifest.recipe)
