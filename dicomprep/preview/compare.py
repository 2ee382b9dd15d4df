"""Several recipes tried on a few files, before a long ingest."""

import random
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from dicomprep.cache.shards import map_planes
from dicomprep.errors import DicomprepError
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import LocalPool, Pool
from dicomprep.pipeline.workers.survey import survey_all
from dicomprep.preview.pictures import Display, Tile
from dicomprep.recipe import Recipe
from dicomprep.sources.items import Item
from dicomprep.sources.listing import Lister
from dicomprep.sources.picks import resolve

_CANDIDATES = 5000  # files listed at most, so that a huge archive is not walked to its end


def compare(sources: Sequence[str], recipes: Mapping[str, Recipe], most: int, job: Job) -> dict[str, list[Tile]]:
    """For some files picked at random, the middle frame under each recipe."""
    tiles: dict[str, list[Tile]] = {}
    with tempfile.TemporaryDirectory() as scratch, closing(LocalPool(1)) as pool:
        job = replace(job, staging=Path(scratch))
        lister = Lister(job.access)
        picks = resolve(sources, job.access)
        listed = list(islice((item for pick in picks for item in lister.list(0, pick)), _CANDIDATES))
        random.Random(0).shuffle(listed)
        for item in (item for item, outcome in survey_all(listed, job, pool) if not outcome.skip):
            row = [_tile(item, name, replace(job, recipe=recipe), pool) for name, recipe in recipes.items()]
            if all(row):
                tiles[item.path] = list(filter(None, row))
            if len(tiles) == most:
                break
    if not tiles:
        raise DicomprepError("No image was found in the sources. `dicomprep ingest --dry-run` says what they hold.")
    return dict(sorted(tiles.items()))


def _tile(item: Item, name: str, job: Job, pool: Pool) -> Tile | None:
    ((_, outcome),) = pool.map(job, "convert", [item])
    if outcome.skip or outcome.staged is None:
        return None
    record = outcome.records[len(outcome.records) // 2]
    plane = np.array(map_planes(job.staging, outcome.staged, job.recipe)[record["slot"]])
    return Tile(Display(job.recipe).picture(plane, 288), name, ", ".join([record["window_rule"], *record["flags"]]))
