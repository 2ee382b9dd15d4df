"""`dp.preprocess`."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, Skip
from dicomprep.limits import Limits
from dicomprep.pipeline.selection import Selection, Words
from dicomprep.pipeline.series import Measured, assign_ranges
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.tasks import Tasks
from dicomprep.readers.blame import blaming_the_file
from dicomprep.recipe import Recipe, as_recipe
from dicomprep.sources.items import Item, Opener, filesystem, is_remote
from dicomprep.sources.listing import litter
from dicomprep.text import printable

File = PathLike | bytes


def preprocess(
    source: File | Iterable[File],
    recipe: Recipe | PathLike | None = None,
    *,
    formats: Words = (),
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """The planes of a file, as (frames, H, W): bit for bit what a cache of this recipe holds.

    `source` is a path, a URL or a file's bytes; or a list of them, whose frames then follow one another.
    Under `scope="series"` a path's stack is completed from the files beside it, while a list stands alone.

    >>> dp.preprocess("scan.dcm", "chest-xray").shape
    (1, 224, 224)
    """
    selection = Selection.parse(formats) if formats else Job.selection
    job = Job(as_recipe(recipe), limits or Job.limits, selection, (), dict(storage_options or {}))
    alone = not isinstance(source, list | tuple)
    files: list[Any] = [source] if alone else list(source)  # type: ignore[arg-type]
    if not files:
        raise SettingError("preprocess needs at least one file.")
    tasks = Tasks(job)
    planes = []
    with closing(tasks.opener):
        items = [_item(number, file, tasks.opener) for number, file in enumerate(files)]
        if job.recipe.scope == "series":
            _range_stacks(items, tasks, with_siblings=alone)
        for item in items:
            with _naming(item.path), tasks.open(item) as image:
                assert image is not None
                planes += [rendered.plane for _, rendered in tasks.planes(item, image)]
    return planes[0][None] if len(planes) == 1 else np.stack(planes)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except Skip as skip:
        raise DicomprepError(printable(f"Can't preprocess {path}: {skip.detail}.")) from skip


def _item(number: int, file: Any, opener: Opener) -> Item:
    if isinstance(file, bytes | bytearray | memoryview):
        return Item(number, "the given bytes", len(file), data=bytes(file))
    if not isinstance(file, str | os.PathLike):
        raise SettingError(f"preprocess takes a path, a URL, bytes or a list of them, not {type(file).__name__}.")
    url = os.path.expanduser(file)
    item = Item(number, url, url=url)
    if is_remote(url):
        with _naming(url), blaming_the_file():
            fs, path = filesystem(url, opener.options)
            item.size = fs.size(path)
    return item


def _range_stacks(items: list[Item], tasks: Tasks, with_siblings: bool) -> None:
    series: dict[object, list[Measured]] = defaultdict(list)
    for item in items:
        with _naming(item.path):
            outcome = tasks.measure(item)
        series[outcome.records[0].get("series_uid") or item.key].append((item, outcome))
    if with_siblings and isinstance(uid := next(iter(series)), str):
        series[uid] += _siblings(items[0], uid, tasks)
    for measured in series.values():
        assign_ranges(measured, tasks.job.recipe)


def _siblings(item: Item, uid: str, tasks: Tasks) -> Iterator[Measured]:
    if not item.url or is_remote(item.url):
        return
    folder, own_name = os.path.split(os.path.abspath(item.url))
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name != own_name and entry.is_file() and not litter(entry.name):
            sibling = Item(0, entry.path, url=entry.path)
            with suppress(Skip):
                if tasks.survey(sibling).records[0].get("series_uid") == uid:
                    yield sibling, tasks.measure(sibling)
