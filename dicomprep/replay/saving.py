"""A buffer's file: an uncompressed zip of one JSON text and `.npy` arrays, which `np.load` can open too.

Each part of the buffer puts its own state into a `Writer`, and takes it from a `Reader`.
"""

import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import checksum
from dicomprep.checks import check_version
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, cause
from dicomprep.recipe import Recipe

FORMAT = "dicomprep-replay"
VERSION = 3
_STATE = "state.json"
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, RuntimeError, ValueError, LookupError, TypeError)


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.settings: dict[str, object] = {}  #: arguments of `ReplayBuffer`
        self.state: dict[str, object] = {"format": FORMAT, "version": VERSION, "settings": self.settings}

    def put(self, name: str, array: NDArray) -> None:
        self.put_chunks(name, array.dtype, array.shape, [array])

    def put_chunks(self, name: str, dtype: np.dtype, shape: tuple[int, ...], chunks: Iterable[NDArray]) -> None:
        """Write an array that may not fit in memory."""
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        with self._archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            for chunk in chunks:
                member.write(chunk.reshape(-1).view(np.uint8).data)


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.state: dict[str, Any] = json.loads(archive.read(_STATE))

    def get(self, name: str) -> NDArray:
        with self._archive.open(f"{name}.npy") as member:
            array = npy.read_array(member, allow_pickle=False)
            member.read()  # reaching the end checks the CRC
            return array

    def get_each(self, name: str) -> Iterator[NDArray]:
        """The items of an array one at a time, since together they may not fit in memory."""
        with self._archive.open(f"{name}.npy") as member:
            npy.read_magic(member)
            (count, *shape), _, dtype = npy.read_array_header_1_0(member)
            for _ in range(count):
                yield np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            member.read()


@contextmanager
def writing(file: IO[bytes]) -> Iterator[Writer]:
    with zipfile.ZipFile(file, "w") as archive:
        writer = Writer(archive)
        yield writer
        archive.writestr(zipfile.ZipInfo(_STATE), json.dumps(writer.state, indent=1))


@contextmanager
def reading(source: Path | IO[bytes]) -> Iterator[Reader]:
    """Open a buffer's file. Whatever goes wrong in the block is reported as damage to it."""
    try:
        with zipfile.ZipFile(source) as archive:
            reader = Reader(archive)
            if reader.state["format"] != FORMAT:
                raise ValueError("it is of another format")
            check_version(source, reader.state["version"], VERSION)
            yield reader
    except DicomprepError:
        raise
    except _DAMAGE as error:
        raise DicomprepError(f"Can't load {source} as a replay buffer: {cause(error)}.") from error


def save_cache(writer: Writer, cache: Cache, rows: NDArray[np.integer]) -> None:
    writer.state["cache"] = {"path": str(cache.path), "recipe": cache.recipe.to_dict()}
    writer.put("rows", rows)
    writer.put("identities", cache.identities(rows))


def find_cache(reader: Reader, given: Cache | PathLike | None) -> Cache:
    """Open the saved buffer's cache. Each row in use must show the same image."""
    saved = reader.state["cache"]
    try:
        cache = as_cache(saved["path"] if given is None else given)
    except DicomprepError as error:
        raise DicomprepError(f"The buffer's views need their cache; if it has moved, pass cache=. {error}") from error
    shown = _identities_of_version_1(reader, cache) if reader.state["version"] == 1 else reader.get("identities")
    if problem := RowIdentities(Recipe(**saved["recipe"]), reader.get("rows"), shown).mismatch(cache):
        raise DicomprepError(f"{cache.path} is not the cache that the buffer's views point into: {problem}.")
    return cache


def _identities_of_version_1(reader: Reader, cache: Cache) -> NDArray[np.uint64]:
    """Version 1 knew a row by its plane's checksum, and a revised one by a hash of its path, frame and Patient ID."""
    rows = reader.get("rows")
    checksums = reader.get("checksums")
    if rows.size and rows.max() >= len(cache):
        return checksums
    records = cache.columns("path", "frame", "patient_id").take(rows).to_pylist()
    names = np.array([checksum(ascii(list(record.values())).encode()) for record in records], np.uint64)
    now, revisions = (column.to_numpy()[rows] for column in cache.columns("checksum", "revision").columns)
    same = (now == checksums) | ((revisions > 0) & (names == reader.get("names")))
    return np.where(same, cache.identities(rows), checksums)
