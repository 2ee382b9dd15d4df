"""Telling whether a cache is the one that a saved buffer's views point into."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import checksum
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError
from dicomprep.recipe import Recipe, differences
from dicomprep.replay.saving import Reader, Writer


def save_fingerprint(writer: Writer, cache: Cache, rows: NDArray[np.integer]) -> None:
    writer.state["cache"] = {"path": str(cache.path), "recipe": cache.recipe.to_dict()}
    writer.put("rows", rows)
    writer.put("checksums", cache.columns("checksum")[0].to_numpy()[rows])
    writer.put("names", _names(cache, rows))


def find_cache(reader: Reader, given: Cache | PathLike | None) -> Cache:
    """Open the saved buffer's cache. Each row in use must have the same pixels, or be the same image, revised."""
    saved = reader.state["cache"]
    try:
        cache = as_cache(saved["path"] if given is None else given)
    except DicomprepError as error:
        raise DicomprepError(f"The buffer's views need their cache; if it has moved, pass cache=. {error}") from error
    if problem := _mismatch(reader, cache, Recipe(**saved["recipe"])):
        raise DicomprepError(f"{cache.path} is not the cache that the buffer's views point into: {problem}.")
    return cache


def _mismatch(reader: Reader, cache: Cache, recipe: Recipe) -> str | None:
    rows = reader.get("rows")
    if cache.recipe != recipe:
        return f"its recipe differs ({differences(cache.recipe, recipe)})"
    if rows.size and rows.max() >= len(cache):
        return f"it has no row {rows.max()}"
    checksums, revisions = (column.to_numpy()[rows] for column in cache.columns("checksum", "revision").columns)
    revised = (revisions > 0) & (_names(cache, rows) == reader.get("names"))
    wrong = (checksums != reader.get("checksums")) & ~revised
    return f"its row {rows[wrong][0]} holds another image" if wrong.any() else None


def _names(cache: Cache, rows: NDArray[np.integer]) -> NDArray[np.uint64]:
    """A hash of what each row is an image of, which stays when its file changes."""
    table = cache.columns("path", "frame", "patient_id").take(rows)
    return np.array([checksum(ascii(list(record.values())).encode()) for record in table.to_pylist()], np.uint64)
