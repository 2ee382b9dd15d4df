"""The files in which workers leave their planes.

Those that the driver is done with are used again, since writing over a file takes half the time of filling a new one.
"""

import errno
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dicomprep.cache.manifest import Part
from dicomprep.cache.shards import HEADER_BYTES, ShardWriter, plane_bytes
from dicomprep.pipeline.tasks import Job, Result

if TYPE_CHECKING:
    from dicomprep.cache.writer import CacheWriter

_SPARE = ".spare"
_MOST_SPARES = 4
_LARGEST_SPARE = 32 << 20
_STRETCH_BYTES = 640 << 10  # which stay in the CPU's cache between reading, hashing and writing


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

    A file lasts for as long as any result of its batch is held.
    """

    def __init__(self, writer: "CacheWriter", adopt: bool) -> None:
        self._writer = writer
        self._adopt = adopt
        self.plane_bytes = plane_bytes(writer.recipe)
        self._holds: Counter[Part] = Counter()
        self._shards: dict[Part, int] = {}  # that files have become
        self._buffer = memoryview(bytearray(max(_STRETCH_BYTES // self.plane_bytes, 1) * self.plane_bytes))

    def hold(self, results: Iterable[Result]) -> None:
        """Keep the planes of some results until `let_go`."""
        self._holds.update(result.staged for result in results if result.staged)

    def let_go(self, results: Iterable[Result]) -> None:
        """Be done with the planes of some results that were held."""
        for part, count in Counter(result.staged for result in results if result.staged).items():
            self._holds[part] -= count
            if not self._holds[part]:
                self._discard(part)

    @contextmanager
    def holding(self, results: Iterable[Result]) -> Iterator[None]:
        """A block in which the planes of some results can be read."""
        self.hold(results := list(results))
        yield
        self.let_go(results)

    def _discard(self, part: Part) -> None:
        del self._holds[part]
        self._shards.pop(part, None)
        path = self._writer.staging / part.file
        is_small = part.length * self.plane_bytes <= _LARGEST_SPARE
        if not self._adopt and is_small and len(_spares(path.parent)) < _MOST_SPARES:
            path.rename(path.with_suffix(_SPARE))
        else:
            path.unlink(missing_ok=True)

    def read(self, part: Part | None, slot: int) -> bytes:
        """One staged plane."""
        assert part is not None
        return bytes(next(self._stretches(part, slot, 1)))

    def store(self, part: Part, first: int, count: int) -> list[tuple[int, int]]:
        """Put some staged planes that follow each other into the cache, and return the shard and slot of each."""
        if not self._adopt:
            return [
                place for planes in self._stretches(part, first, count) for place in self._writer.append_planes(planes)
            ]
        if part not in self._shards:
            self._shards[part] = self._writer.adopt_shard(part)
        return [(self._shards[part], slot) for slot in range(first, first + count)]

    def _stretches(self, part: Part, first: int, count: int) -> Iterator[memoryview]:
        """The bytes of some planes, a few at a time in one buffer."""
        with open(self._writer.staging / part.file, "rb") as file:
            file.seek(HEADER_BYTES + first * self.plane_bytes)
            for left in range(count * self.plane_bytes, 0, -len(self._buffer)):
                if file.readinto(stretch := self._buffer[:left]) < len(stretch):
                    raise OSError(errno.EIO, "a worker's file of planes was cut short")
                yield stretch
