"""The check that an output replaces neither a part of a cache nor a file that one was made of."""

import os
from collections.abc import Iterable
from pathlib import Path

from dicomprep.cache import manifest
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, output_path
from dicomprep.errors import SettingError

_NO_SOURCES = ("not-dicom", "other-format", "litter")


def safe_output(given: PathLike, cache: Cache | None = None, inputs: Iterable[PathLike] = ()) -> Path:
    """The path of a file to write. Raises if it is a part of any cache, a source of `cache` or one of `inputs`."""
    path = output_path(given)
    if manifest.is_cache(path.parent) and (path.name == manifest.NAME or manifest.PART_NAME.fullmatch(path.name)):
        raise SettingError(f"{path} is part of a cache. Choose another name.")
    if path.is_file():
        others = [*inputs, *(_sources_like(path, cache) if cache is not None else ())]
        if any(os.path.isfile(other) and path.samefile(other) for other in others):
            raise SettingError(f"{path} is one of the source files. Choose another name.")
    return path


def _sources_like(path: Path, cache: Cache) -> list[str]:
    """The source files that have the name or the size of a file."""
    roots = cache.sources
    size = path.stat().st_size
    return [
        os.path.join(roots[file["source"]], file["path"])
        for file in cache.files.select(["source", "path", "size", "reason"]).to_pylist()
        if file["reason"] not in _NO_SOURCES and (file["size"] == size or os.path.basename(file["path"]) == path.name)
    ]
