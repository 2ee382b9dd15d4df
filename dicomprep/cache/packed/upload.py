"""Writing a packed cache. What is there already is not sent again, so an upload resumes, and an update is small."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep.cache import tables
from dicomprep.cache.commit import Opening, PackedCommit
from dicomprep.cache.manifest import NAME, Manifest, Part
from dicomprep.cache.packed import pack
from dicomprep.cache.packed.pack import DOWNLOADS, Contents, Pack, chunk_name, is_own_file
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.snapshot import Snapshot
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.recipe import Recipe
from dicomprep.urls import failure_behind, is_http


class Upload:
    """A packed cache that is being written, to a place that is empty or has an earlier state of the same cache."""

    def __init__(self, target: Opening, recipe: Recipe) -> None:
        self.pack = Pack(target.path, target.storage_options)
        if is_http(str(self.pack.path)):
            raise SettingError(f"Can't write to {self.pack.path}. Pack into a folder, and let the web server serve it.")
        with self._explaining():
            self._there = self.pack.names()
        if not all(map(is_own_file, self._there)):
            raise SettingError(f"{self.pack.path} is not empty. Name a new place, so that nothing is overwritten.")
        self._before = PackedCommit(target) if NAME in self._there else None
        usual = math.ceil(pack.CHUNK_BYTES / plane_bytes(recipe))
        self.chunk_planes = self._before.contents.chunk_planes if self._before else usual
        self._chunks: dict[str, list[str]] = {}  # by shard

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except DicomprepError:
            raise
        except Exception as error:  # each store has errors of its own, which may show a secret
            raise DicomprepError(
                f"Can't copy to {self.pack.path}: {cause(failure_behind(error))}. Once that is mended, the same "
                "command goes on from there."
            ) from None

    def check_follows(self, source: Snapshot, chosen: NDArray[np.bool_], is_pseudonymised: bool) -> None:
        """Raise unless a copy of some rows may replace what is there."""
        if (before := self._before) is None:
            return
        rows = before.manifest.rows
        if (
            before.manifest.recipe != source.manifest.recipe
            or rows > source.manifest.rows
            or (before.identities != source.identities[:rows]).any()
        ):
            problem = "holds another cache, or a later state of this one"
        elif is_pseudonymised != (before.manifest.withheld is not None):
            problem = "is not pseudonymised, unlike this copy" if is_pseudonymised else "is pseudonymised"
        elif (tables.has_flag(before.columns("flags")[0], "erased") & chosen[:rows]).any():
            problem = "has had rows erased that this copy would bring back"
        elif not chosen[np.intersect1d(before.live_rows, source.live_rows)].all():
            problem = "has rows that this copy leaves out"
        else:
            return
        raise SettingError(f"{self.pack.path} {problem}. Name a new place, so that nothing is overwritten.")

    def add_shard(self, name: str, chunks: Iterable[NDArray]) -> Part:
        """Send the planes of a shard, which come in arrays of `chunk_planes`."""
        checksum = xxhash.xxh3_64()
        length = 0
        names = self._chunks[name] = []
        under_way = deque[Future]()
        with ThreadPoolExecutor(DOWNLOADS // 2) as threads:
            for planes in chunks:
                checksum.update(planes.data)
                length += len(planes)
                names.append(chunk_name(planes))
                if names[-1] not in self._there:
                    self._there.add(names[-1])
                    under_way.append(threads.submit(self._send, names[-1], planes))
                if len(under_way) > DOWNLOADS // 2:
                    under_way.popleft().result()
            for sent in under_way:
                sent.result()
        return Part(name, length, checksum.hexdigest())

    def _send(self, name: str, planes: NDArray) -> None:
        from dicomprep.cache.packed import codec  # only now, since numba takes long to load

        with self._explaining():
            self.pack.put(name, codec.pack(planes))

    def commit(self, manifest: Manifest, folder: Path) -> None:
        """Send the tables, which lie in a folder, and then the manifest."""
        with self._explaining():
            for part in manifest.tables:
                if part.file not in self._there:
                    self.pack.put(part.file, (folder / part.file).read_bytes())
            chunks = [name for part in manifest.shards for name in self._chunks[part.file]]
            self.pack.commit(Contents(manifest, self.chunk_planes, chunks))
