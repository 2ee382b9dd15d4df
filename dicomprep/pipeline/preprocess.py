"""`dp.preprocess`: from files to planes, without a cache."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, Skip
from dicomprep.limits import Limits
from dicomprep.pipeline.selection import Selection, Words
from dicomprep.pipeline.series.ranges import with_ranges
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.tasks import Tasks
from dicomprep.recipe import Recipe, as_recipe
from dicomprep.sources import remote
from dicomprep.sources.access import Access, is_remote
from dicomprep.sources.items import Item
from dicomprep.sources.listing import litter
from dicomprep.text import printable

File = PathLike | bytes
_ONE_FILE = (str, os.PathLike, bytes, bytearray, memoryview, io.IOBase, np.ndarray)  # or a mistake for one


def preprocess(
    source: File | Iterable[File],
    recipe: Recipe | PathLike | None = None,
    *,
    formats: Words = (),
    limits: Limits | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> NDArray[np.unsignedinteger]:
    """Turn files into planes, bit for bit as a cache of this recipe would hold them.

    Under `scope="series"` a single path's stack is completed from the files beside it, while a list stands alone.

    Args:
        source: A path, a URL or a file's bytes; or several, whose frames then follow one another.
        recipe: A `Recipe`, a preset's name or a TOML file.
        formats: Formats to read besides DICOM, such as "png,nifti", or "all".
        limits: Bounds on one file's size.
        storage_options: For fsspec, such as {"anon": True}.

    Returns:
        Integers of shape (frames, H, W).

    Examples:
        >>> dp.preprocess("scan.dcm", "chest-xray").shape
        (1, 224, 224)
    """
    selection = Selection.parse(formats) if formats else Job.selection
    job = Job(as_recipe(recipe), limits or Job.limits, selection, (), Access(dict(storage_options or {})))
    files = [source] if isinstance(source, _ONE_FILE) or not isinstance(source, Iterable) else list(source)
    if not files:
        raise SettingError("preprocess needs at least one file.")
    tasks = Tasks(job)
    planes = []
    with closing(tasks.opener):
        items = [_item(number, file, job.access) for number, file in enumerate(files)]
        if job.recipe.scope == "series":
            _range_stacks(items, tasks, with_siblings=files[0] is source)
        for item in items:
            try:
                planes += tasks.planes(item)
            except Skip as skip:
                raise DicomprepError(
                    printable(f"Can't preprocess {item.path}: {skip.detail.splitlines()[0]}.")
                ) from skip
    return planes[0][None] if len(planes) == 1 else np.stack(planes)


def _item(number: int, file: object, access: Access) -> Item:
    if isinstance(file, bytes | bytearray | memoryview):
        return Item(number, "the given bytes", len(file), data=bytes(file))
    if not isinstance(file, str | os.PathLike):
        raise SettingError(f"preprocess takes a path, a URL, bytes or a list of them, not {type(file).__name__}.")
    url = access.admit(os.path.expanduser(file))
    return Item(number, url, remote.size_of(url, access) if is_remote(url) else 0, url=url)


def _range_stacks(items: list[Item], tasks: Tasks, with_siblings: bool) -> None:
    def measure(some: Iterable[Item]) -> Iterator[tuple[Item, Outcome]]:
        for item in some:
            try:
                yield item, tasks.measure(item)
            except Skip as skip:  # one of `items` is refused later, when it is rendered
                yield item, Outcome(skip)

    surveyed = [(item, _series_of(item, tasks)) for item in items]
    if with_siblings and (uid := surveyed[0][1]):
        surveyed += [(sibling, uid) for sibling in _files_beside(items[0]) if _series_of(sibling, tasks) == uid]
    deque(with_ranges(surveyed, [], measure, tasks.job.recipe), maxlen=0)


def _series_of(item: Item, tasks: Tasks) -> str | None:
    with suppress(Skip):
        return tasks.survey(item).records[0].get("series_uid")
    return None


def _files_beside(item: Item) -> Iterator[Item]:
    if not item.url or is_remote(item.url):
        return
    folder, own_name = os.path.split(os.path.abspath(item.url))
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name != own_name and entry.is_file() and not litter(entry.name):
            yield Item(0, entry.path, url=entry.path)
