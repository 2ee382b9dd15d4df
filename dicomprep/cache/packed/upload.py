"""Writing a packed cache. What is there already is not sent again, so an upload resumes, and an update is small."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep.cache.manifest import NAME, Manifest, Part
from dicomprep.cache.packed import pack
from dicomprep.cache.packed.pack import DOWNLOADS, FILE_NAME, Contents, Pack, chunk_name, is_pack_file
from dicomprep.cache.reader import Cache, CacheTables
from dicomprep.cache.shards import plane_bytes
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.recipe import Recipe
from dicomprep.urls import failure_behind, is_http


class PackUpload:
    """The `CopyTarget` that writes a packed copy, to a folder or URL that is empty or holds an earlier one."""

    def __init__(self, path: PathLike, recipe: Recipe, storage_options: Mapping[str, object] | None) -> None:
        self._pack = Pack(path, storage_options)
        self.path = self._pack.path
        if is_http(str(self.path)):
            raise SettingError(f"Can't write to {self.path}. Pack into a folder, and let the web server serve it.")
        with self._explaining():
            self._there = self._pack.names()
        self._earlier = self._pack.contents() if NAME in self._there and self._pack.has_manifest() else None
        included = self._earlier.manifest.included if self._earlier else []
        is_foreign = NAME in self._there and self._earlier is None
        if is_foreign or not all(is_pack_file(name, included) for name in self._there):
            raise SettingError(f"{self.path} is not empty. Name a new place, so that nothing is overwritten.")
        self.before: Cache | None = CacheTables(path, storage_options=storage_options) if self._earlier else None
        usual = math.ceil(pack.CHUNK_BYTES / plane_bytes(recipe))
        self._chunk_planes = self._earlier.chunk_planes if self._earlier else usual
        self._chunks: dict[str, list[str]] = {}  # by shard
        self._committed: Contents | None = None

    def has(self, name: str) -> bool:
        return name in self._there

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except DicomprepError:
            raise
        except Exception as error:  # each store has errors of its own, which may show a secret
            raise DicomprepError(
                f"Can't copy to {self.path}: {cause(failure_behind(error))}. Once that is mended, the same "
                "command goes on from there."
            ) from None

    @contextmanager
    def writing(self, has_erasures: bool) -> Iterator[None]:
        """A block for uploading, after which the pack's files that the new manifest doesn't name are deleted."""
        yield
        contents = self._committed
        assert contents is not None
        if self._earlier and not set(self._earlier.chunks) <= set(contents.chunks):
            time.sleep(pack.LOOK_AFTER)  # until no reader relies on the old manifest
        with self._explaining():
            for name in self._pack.names() - contents.files - {NAME, *contents.manifest.included}:
                if is_pack_file(name, contents.manifest.included):
                    self._pack.delete(name)
        if has_erasures:
            self._delete_old_versions(contents.manifest.included)

    def _delete_old_versions(self, included: list[str]) -> None:
        try:
            self._pack.delete_old_versions(included)
        except Exception as error:  # each store has errors of its own
            raise DicomprepError(
                f"The copy at {self.path} is up to date, but its bucket keeps old versions of the chunks, tables and "
                f"labels, which may still hold what was erased. They can't be deleted: {cause(error)}. Allow "
                "s3:ListBucketVersions and s3:DeleteObjectVersion, lift any Object Lock, and copy again."
            ) from None

    def add_shard(self, name: str, source: Cache, rows: NDArray[np.int64], existing: Part | None) -> Part:
        """Upload some rows' planes as chunks. An existing shard is read again too, since some chunks may be missing."""
        checksum = xxhash.xxh3_64()
        names = self._chunks[name] = []
        under_way = deque[Future]()
        with ThreadPoolExecutor(DOWNLOADS // 2) as threads:
            for start in range(0, len(rows), self._chunk_planes):
                planes = source.take(rows[start : start + self._chunk_planes])
                checksum.update(planes.data)
                names.append(chunk_name(planes))
                if names[-1] not in self._there:
                    self._there.add(names[-1])
                    under_way.append(threads.submit(self._send, names[-1], planes))
                if len(under_way) > DOWNLOADS // 2:
                    under_way.popleft().result()
            for sent in under_way:
                sent.result()
        return Part(name, len(rows), checksum.hexdigest())

    def _send(self, name: str, planes: NDArray) -> None:
        from dicomprep.cache.packed import codec  # only now, since numba takes long to load

        with self._explaining():
            self._pack.put(name, codec.pack(planes))

    def put(self, name: str, data: bytes) -> None:
        if name not in self._there or not FILE_NAME.fullmatch(name):  # a table's name stands for its bytes
            with self._explaining():
                self._pack.put(name, data)

    def commit(self, manifest: Manifest) -> None:
        chunks = [name for part in manifest.shards for name in self._chunks[part.file]]
        self._committed = Contents(manifest, self._chunk_planes, chunks)
        with self._explaining():
            self._pack.commit(self._committed)
