"""The files in which workers leave their planes."""

from typing import IO

from dicomprep.cache.manifest import Part
from dicomprep.cache.shards import HEADER_BYTES, plane_bytes
from dicomprep.cache.writer import CacheWriter
from dicomprep.disk import read_at


class StagedPlanes:
    """Moves planes from the file that a worker left for one batch into the cache."""

    def __init__(self, writer: CacheWriter, adopt: bool) -> None:
        self._writer = writer
        self._adopt = adopt
        self.plane_bytes = plane_bytes(writer.recipe)
        self._part: Part | None = None
        self._file: IO[bytes] | None = None
        self._shard: int | None = None

    def move_to(self, part: Part | None) -> None:
        """Be done with the last batch's file, if this is another."""
        if part == self._part:
            return
        if self._file:
            self._file.close()
        if self._part:
            (self._writer.staging / self._part.file).unlink(missing_ok=True)
        self._part = part
        self._file = None
        self._shard = None

    def read(self, slot: int) -> bytes:
        assert self._part is not None
        self._file = self._file or open(self._writer.staging / self._part.file, "rb", buffering=0)  # noqa: SIM115
        return read_at(self._file, HEADER_BYTES + slot * self.plane_bytes, self.plane_bytes)

    def store(self, slot: int) -> tuple[int, int]:
        """The shard and slot in the cache of a staged plane."""
        if not self._adopt:
            return self._writer.append_plane(self.read(slot))
        assert self._part is not None
        if self._shard is None:
            self._shard = self._writer.adopt_shard(self._part)
        return self._shard, slot
