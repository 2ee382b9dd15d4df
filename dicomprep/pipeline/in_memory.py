"""Caching a few files in the caller's own process and memory, which spares starting workers and writing a folder."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from dicomprep.cache.manifest import Manifest
from dicomprep.cache.parquet import FILES, RULES, from_records, index_schema, tags_hash
from dicomprep.cache.reader import Cache, CacheInMemory
from dicomprep.errors import Skip
from dicomprep.glossary import ARCHIVE, Record
from dicomprep.pipeline.convert import Converter
from dicomprep.pipeline.preprocess import with_stack_ranges
from dicomprep.pipeline.tasks import Convert, Job
from dicomprep.sources.base import SourceFile

FEW = 32  #: files
_MOST_BYTES = 256 << 20  # of them all


def cache_in_memory(files: Iterable[SourceFile], roots: Sequence[str], job: Job) -> Cache | None:
    """The cache that an ingest would make of some local files; or None if they are many, large, or hold an archive."""
    listed = list(islice(files, FEW + 1))
    if len(listed) > FEW or sum(file.size or 0 for file in listed) > _MOST_BYTES:
        return None
    converter = Converter(job)
    tasks = [Convert(file) for file in {file.key: file for file in listed}.values()]
    if job.recipe.scope == "series":
        tasks = with_stack_ranges(tasks, converter, with_siblings=False)
    stored: list[np.ndarray] = []

    def store(plane: np.ndarray) -> int:
        stored.append(plane.copy())
        return len(stored) - 1

    index: list[Record] = []
    table: list[Record] = []
    planes = []
    originals: dict[int, int] = {}  # the first row of each image, by the hash of its content
    for (file, *_), result in zip(tasks, converter.convert(tasks, store), strict=True):
        place = {"source": file.source.number, "path": file.path}
        entry: Record = place | {"rows": [], "rules": RULES, "settings": tags_hash(job.tags)} | (result.about or {})
        table.append(entry)
        skip = result.skip
        if not skip and result.content in originals:
            entry["duplicate_of"] = originals[result.content]
            skip = Skip("duplicate", f"a copy of row {entry['duplicate_of']}")
        if skip and skip.reason == ARCHIVE:
            return None
        if skip:
            entry |= {"reason": skip.reason, "detail": skip.detail.encode(errors="backslashreplace").decode()}
            continue
        originals[result.content] = len(index)
        for record in result.records:
            row = len(index)
            entry["rows"].append(row)
            planes.append(stored[record["slot"]])
            index.append(record | place | {"row": row, "shard": 0, "slot": row, "revision": 0})
    manifest = Manifest(job.recipe, tags=list(job.tags), sources=list(roots))
    pixels = np.array(planes, job.recipe.dtype).reshape(-1, *job.recipe.shape)
    return CacheInMemory(manifest, from_records(index, index_schema(job.tags)), from_records(table, FILES), pixels)
