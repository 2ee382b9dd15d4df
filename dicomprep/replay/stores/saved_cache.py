"""What a replay file says of the cache that its views point into, and finding that cache again."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.identity import RowIdentities, identities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import checksum
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError
from dicomprep.recipe import Recipe
from dicomprep.replay.saving import Reader, Writer


def save_cache(writer: Writer, cache: Cache, rows: NDArray[np.integer]) -> None:
    writer.state["cache"] = {"path": str(cache.path), "recipe": cache.recipe.to_dict()}
    writer.put("rows", rows)
    writer.put("identities", identities(cache, rows))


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
    return np.where(same, identities(cache, rows), checksums)
