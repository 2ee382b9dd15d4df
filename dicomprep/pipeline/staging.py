"""The files in which workers leave their planes.

Those that the driver is done with are used again, since writing over a file takes half the time of filling a new one.
"""

import os
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from dicomprep.cache.manifest import Part
from dicomprep.cache.shards import HEADER_BYTES, ShardWriter, plane_bytes
from dicomprep.disk import read_at
from dicomprep.pipeline.tasks import Job

if TYPE_CHECKING:
    from dicomprep.cache.writer import CacheWriter

_SPARE = ".spare"
_MOST_SPARES = 4
_LARGEST_SPARE = 32 << 20


class StagingWriter:
    """A worker's file of planes for one batch. Its name is new, so that a batch which runs twice harms nothing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._file: ShardWriter | None = None

    def store(self, plane: np.ndarray) -> int:
        """Write a plane, and return its slot."""
        if self._file is None:
            job = self._job
            path = job.scratch / f"{uuid.uuid4().hex}.npy"
            self._file = ShardWriter(path, job.recipe, hashed=job.adopt, over=not job.adopt and _claim_spare(path))
        return self._file.append(plane.data)

    def finish(self) -> Part | None:
        """Make the file whole for the driver. Returns None if it got no plane."""
        return self._file.flush(durable=self._job.adopt) if self._file else None

    def close(self) -> None:
        if self._file:
            self._file.close()


def _spares(staging: Path) -> list[Path]:
    return [staging / name for name in os.listdir(staging) if name.endswith(_SPARE)]


def _claim_spare(path: Path) -> bool:
    for spare in _spares(path.parent):
        with suppress(FileNotFoundError):  # another worker was first
            spare.rename(path)
            return True
    return False


class StagingReader:
    """Moves planes from the files that workers left, one for each batch, into the cache.

    A file lasts while its batch's results arrive, and for as long as any of them is held.
    """

    def __init__(self, writer: "CacheWriter", adopt: bool) -> None:
        self._writer = writer
        self._adopt = adopt
        self.plane_bytes = plane_bytes(writer.recipe)
        self._latest: Part | None = None
        self._holds: Counter[Part] = Counter()
        self._open: tuple[Part, IO[bytes]] | None = None
        self._shards: dict[Part, int] = {}  # that files have become

    def move_to(self, part: Part | None) -> None:
        """Note the file of the result that has just arrived, and be done with that of the one before."""
        if part != self._latest:
            self.hold(part)
            self.let_go(self._latest)
            self._latest = part

    def hold(self, part: Part | None) -> None:
        """Keep a file until `let_go`."""
        if part:
            self._holds[part] += 1

    def let_go(self, part: Part | None) -> None:
        if not part:
            return
        self._holds[part] -= 1
        if self._holds[part]:
            return
        del self._holds[part]
        self._close()
        path = self._writer.staging / part.file
        is_small = part.length * self.plane_bytes <= _LARGEST_SPARE
        if not self._adopt and is_small and len(_spares(path.parent)) < _MOST_SPARES:
            path.rename(path.with_suffix(_SPARE))
        else:
            path.unlink(missing_ok=True)
        self._shards.pop(part, None)

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def read(self, part: Part | None, slot: int) -> bytes:
        assert part is not None
        if not self._open or self._open[0] != part:
            self._close()
            self._open = part, open(self._writer.staging / part.file, "rb", buffering=0)  # noqa: SIM115
        return read_at(self._open[1], HEADER_BYTES + slot * self.plane_bytes, self.plane_bytes)

    def store(self, part: Part | None, slot: int) -> tuple[int, int]:
        """The shard and slot in the cache of a staged plane."""
        if not self._adopt:
            return self._writer.append_plane(self.read(part, slot))
        assert part is not None
        if part not in self._shards:
            self._shards[part] = self._writer.adopt_shard(part)
        return self._shards[part], slot
