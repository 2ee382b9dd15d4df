"""`dp.preprocess`: from files to planes, without a cache."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.conditions import Texts
from dicomprep.disk import File, PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.limits import Limits
from dicomprep.pipeline.convert import Converter
from dicomprep.pipeline.selection import Selection
from dicomprep.pipeline.stack_ranges import with_ranges
from dicomprep.pipeline.tasks import Convert, Job, Survey
from dicomprep.recipe import Recipe, as_recipe
from dicomprep.sources.base import Access, SourceFile, litter
from dicomprep.sources.listing import open_source
from dicomprep.sources.local import LocalFolder
from dicomprep.text import printable
from dicomprep.urls import is_url

_ONE_FILE = (str, os.PathLike, bytes, bytearray, memoryview, io.IOBase, np.ndarray)  # or a mistake for one


def preprocess(
    source: File | Iterable[File],
    recipe: Recipe | PathLike | None = None,
    *,
    formats: Texts = (),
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
        storage_options: Options for fsspec, such as {"anon": True}.

    Returns:
        Integers of shape (frames, H, W).

    Examples:
        >>> dp.preprocess("archive/chest/00.dcm", dp.Recipe(size=128)).shape
        (1, 128, 128)
    """
    selection = Selection.parse(formats) if formats else Job.selection
    job = Job(as_recipe(recipe), limits or Job.limits, selection, (), Access(dict(storage_options or {})))
    given = [source] if isinstance(source, _ONE_FILE) or not isinstance(source, Iterable) else list(source)
    if not given:
        raise SettingError("preprocess needs at least one file.")
    converter = Converter(job)
    tasks = [Convert(_source_file(number, file, job.access)) for number, file in enumerate(given)]
    if job.recipe.scope == "series":
        tasks = with_stack_ranges(tasks, converter, with_siblings=given[0] is source)
    planes = []
    for task, result in zip(tasks, converter.convert(tasks), strict=True):
        if result.skip:
            problem = result.skip.detail.splitlines()[0]
            raise DicomprepError(printable(f"Can't preprocess {task.file.path}: {problem}.")) from result.skip
        planes += result.planes
    return planes[0][None] if len(planes) == 1 else np.stack(planes)


def _source_file(number: int, file: object, access: Access) -> SourceFile:
    """Each file gets a source of its own, so that one which is given twice has two keys."""
    if isinstance(file, bytes | bytearray | memoryview):
        return SourceFile(LocalFolder("", number, access), "the given bytes", size=len(file), data=bytes(file))
    if not isinstance(file, str | os.PathLike):
        raise SettingError(f"preprocess takes a path, a URL, bytes or a list of them, not {type(file).__name__}.")
    name = access.admit(os.path.expanduser(file))
    if not is_url(name):
        return SourceFile(LocalFolder("", number, access), name, name)
    (root, path), *others = open_source(name, number, access).resolve()
    if others or not path:
        raise SettingError(f"preprocess takes files, and {name} is a folder or a pattern. Use dp.ingest for those.")
    return next(open_source(root, number, access).list(path))._replace(path=name)


def with_stack_ranges(tasks: list[Convert], converter: Converter, with_siblings: bool) -> list[Convert]:
    """The tasks with the ranges of their stacks. A file that can't be measured is refused when it is converted."""

    def series_of(file: SourceFile) -> str | None:
        records = converter.inspect(Survey(file)).records
        return records[0].get("series_uid") if records else None

    surveyed = [(task, series_of(task.file)) for task in tasks]
    if with_siblings and (uid := surveyed[0][1]):
        surveyed += [(Convert(file), uid) for file in _files_beside(tasks[0].file) if series_of(file) == uid]
    ranged = with_ranges(
        surveyed, [], lambda some: ((one, converter.inspect(one)) for one in some), converter.job.recipe
    )
    by_key = {task.file.key: task for task in ranged}
    return [by_key[task.file.key] for task in tasks]


def _files_beside(file: SourceFile) -> Iterator[SourceFile]:
    if not isinstance(file.source, LocalFolder) or file.is_carried:
        return
    folder, file_name = os.path.split(os.path.abspath(file.address))
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name != file_name and entry.is_file() and not litter(entry.name):
            yield SourceFile(file.source, entry.path, entry.path)
