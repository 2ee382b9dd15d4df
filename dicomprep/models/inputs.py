"""From the sources that a user names to the rows that a model is shown. Every model and command goes this way.

Files are cached just as the training files were, so that their stacks and ranges come out the same. A few are cached in
memory, and more in a temporary folder.
"""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dicomprep import temporary
from dicomprep.arrays import Rows
from dicomprep.cache.conditions import INDEXED, OF_A_STUDY, Condition, FromList, say_unmatched, split_commas
from dicomprep.cache.manifest import WITHHELD
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache
from dicomprep.disk import File
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import ARCHIVE, ERASED, FAILURES, OF_FILTERED_FILES, Record
from dicomprep.limits import Limits
from dicomprep.models.checkpoints import is_checkpoint
from dicomprep.models.left_out import LeftOut, Omission
from dicomprep.models.population import Population, reason_for
from dicomprep.pipeline.selection import FAILS_THE_TEST, Selection, keywords
from dicomprep.recipe import Recipe, differences
from dicomprep.urls import is_url

#: A cache or its folder; or one or several of what `ingest` takes, and of files' bytes.
Images = Cache | File | Iterable[File]

_BYTES = "bytes-{}"  # the name of a file that was given as bytes, by its place in the list
_OF_BYTES = "(the given bytes)"
_WITHOUT_WORKERS = {"formats", "where", "localizers", "tags", "limits", "progress", "storage_options"}
_STRANGER = "the model is not for this: "
#: The attributes that all slices of a stack share.
_OF_A_STACK = OF_A_STUDY | {"SeriesInstanceUID", "SeriesDescription", "Modality", "BodyPartExamined", "ViewPosition"}
_NO_IMAGES = (None, ARCHIVE, "duplicate", "litter")  # reasons that nobody needs to be told


class Inputs(NamedTuple):
    """The images that were asked for, as rows of a cache."""

    cache: Cache
    asked: Rows  #: in the order of the results, with -1 for each image of a file that has no row
    rows: Rows  #: those that pass the filters and are of the population, rising and each once
    is_temporary: bool
    wanted: Population  #: with the filters, to tell whether a file that has failed would have been used


@contextmanager
def opened(
    images: Images,
    recipe: Recipe,
    population: Population | None,
    left_out: LeftOut,
    rows: ArrayLike | None = None,
    filters: Sequence[Condition] = (),
    whole_stacks: bool = False,
    **options: Any,
) -> Iterator[Inputs]:
    """Yield some images as the rows of a cache, and note the others in `left_out`.

    Args:
        images: A cache or files.
        recipe: The model's.
        population: What the model is for, or None to take all.
        left_out: Is told of each file and image that gets no row here.
        rows: For a cache, those to choose from.
        filters: The user's own. Like the population, they apply before a file is decoded.
        whole_stacks: A row's input depends on the rest of its stack. So a filter that could cut one applies afterwards.
        **options: For `ingest`.
    """
    caches = caches_among(images := images if isinstance(images, Cache) else as_list(images), options)
    if len(caches) > 1:
        raise SettingError("Give one cache at a time.")
    if caches:
        yield _of_cache(caches[0], recipe, population, left_out, rows, filters)
        return
    if rows is not None:
        raise SettingError("rows are those of a cache. For files, give only the ones to be scored.")
    assert population is not None and isinstance(images, list)
    late = [test for test in filters if whole_stacks and test.keyword not in _OF_A_STACK]
    early = [test for test in filters if test not in late]
    tags = [*split_commas(options.get("tags")), *(test.keyword for test in late if test.keyword not in INDEXED)]
    options |= {"where": [*early, *population.tests], "localizers": population.takes_localizers, "tags": tags}
    with _cached(images, recipe, options) as (cache, names):
        files = cache.files.to_pylist()
        _note_skips(cache, files, recipe, population, filters, left_out)
        asked = _asked(files, _named_files(cache, files, names), recipe)
        chosen = _of_population(cache, _passing(cache, cache.rows, late, left_out), population, left_out, tested=True)
        yield Inputs(cache, asked, chosen, True, population.narrowed(filters))


def as_list(images: object) -> list[Any]:
    """One source or several as a list of caches, of paths as text, and of bytes."""
    is_one = isinstance(images, Cache | str | os.PathLike | bytes | bytearray | memoryview | np.ndarray)
    given: list[Cache | str | bytes] = []
    for one in images if isinstance(images, Iterable) and not is_one else [images]:
        if isinstance(one, str | os.PathLike):
            given.append(os.fspath(one))
        elif isinstance(one, Cache | bytes | bytearray | memoryview):
            given.append(one if isinstance(one, Cache) else bytes(one))
        else:
            raise SettingError(
                f"predict takes a cache, paths or files' bytes, not {type(one).__name__}. Planes go to `forward`."
            )
    return given


def caches_among(images: Images, options: dict[str, Any]) -> list[Cache]:
    """The sources as open caches, if they are caches; or none, if they are files. Raises for a mix."""
    given = as_list(images)
    storage = options.get("storage_options")
    for name in (one for one in given if isinstance(one, str) and one.lower().endswith(".safetensors")):
        if is_checkpoint(name):
            raise SettingError(
                f"{name} is a checkpoint, and no source. To use several networks together, save them as one, as in "
                "dp.Classifier([first.model, second.model], ...)."
            )
    are_caches = [isinstance(one, Cache) or (isinstance(one, str) and names_a_cache(one, storage)) for one in given]
    if not any(are_caches):
        return []
    if not all(are_caches):
        raise SettingError("Give either one cache, or DICOM sources.")
    return [one if isinstance(one, Cache) else Cache(one, storage_options=storage) for one in given]


def check_recipe(cache: Cache, recipe: Recipe) -> None:
    """Raise unless a cache has a model's recipe."""
    if cache.recipe != recipe:
        raise DicomprepError(
            f"{cache.path} was made with another recipe than the model's: "
            f"{differences(cache.recipe, recipe)}. Predict from the DICOM files instead."
        )


# A cache


def _of_cache(
    cache: Cache,
    recipe: Recipe,
    population: Population | None,
    left_out: LeftOut,
    given: ArrayLike | None,
    filters: Sequence[Condition],
) -> Inputs:
    check_recipe(cache, recipe)
    asked = cache.check_rows(cache.rows if given is None else given)
    if asked.ndim != 1:
        raise SettingError(f"rows must be a flat list, not of shape {asked.shape}.")
    rows = _passing(cache, np.unique(asked), filters, left_out)
    is_erased = cache.is_erased(rows)
    left_out.omissions += [Omission(f"row {row}", ERASED) for row in rows[is_erased].tolist()]
    rows = rows[~is_erased]
    if population is not None:
        rows = _of_population(cache, rows, population, left_out)
    return Inputs(cache, asked, rows, False, (population or Population()).narrowed(filters))


def _passing(cache: Cache, rows: Rows, filters: Sequence[Condition], left_out: LeftOut) -> Rows:
    passes = cache.passes(filters, rows)
    left_out.filtered += int((~passes).sum())
    return rows[passes]


def _of_population(cache: Cache, rows: Rows, population: Population, left_out: LeftOut, tested: bool = False) -> Rows:
    reasons = population.why_not(cache, rows, tested)
    if any(reasons):
        left_out.purpose = population.purpose
    return without_images(cache, rows, reasons, left_out, _STRANGER)


def without_images(
    cache: Cache, rows: Rows, reasons: Sequence[str | None], left_out: LeftOut, detail: str = ""
) -> Rows:
    """The rows that have no reason to be left out. The others are noted, with the frames of a file together.

    `detail` is said before each reason.
    """
    is_out = np.array(reasons, bool)
    if is_out.any():
        files = Counter(zip(paths_of(cache, rows[is_out]), filter(None, reasons), strict=True))
        left_out.omissions += [
            Omission(path, reason, detail + reason, number=frames) for (path, reason), frames in files.items()
        ]
    return rows[~is_out]


def paths_of(cache: Cache, rows: Rows) -> list[str]:
    """What messages call the files of some rows."""
    return [path_of(cache, record) for record in cache.columns("source", "path").take(rows).to_pylist()]


def path_of(cache: Cache, record: Record) -> str:
    """What messages call a file: its path, after as much of its source as tells that from the others."""
    roots = cache.sources
    if len(roots) == 1 or record["source"] is None or roots[record["source"]] in (_OF_BYTES, WITHHELD):
        return record["path"]
    is_temporary = record["path"].startswith(_BYTES.format(""))
    return (
        record["path"]
        if is_temporary
        else os.path.join(roots[record["source"]], record["path"]).removeprefix(cache.common_source)
    )


# Files


@contextmanager
def _cached(given: list[str | bytes], recipe: Recipe, options: dict[str, Any]) -> Iterator[tuple[Cache, list[str]]]:
    """Yield a cache of some files, and the name under which it knows each."""
    from dicomprep.pipeline.ingest import ingest  # only now, since scoring a cache needs no decoder

    def names_in(folder: str) -> list[str]:
        return [one if isinstance(one, str) else f"{folder}/{_BYTES.format(n)}" for n, one in enumerate(given)]

    options = {"progress": False} | {name: value for name, value in options.items() if value is not None}
    is_simple = options.keys() <= _WITHOUT_WORKERS and not any(isinstance(test, FromList) for test in options["where"])
    if is_simple and (cache := _in_memory(given, recipe, options)) is not None:
        yield cache, names_in(_OF_BYTES)
        return
    with temporary.Folder() as folder:
        for number, one in enumerate(given):
            if isinstance(one, bytes):
                (folder / _BYTES.format(number)).write_bytes(one)
        report = ingest(names_in(str(folder)), folder / "cache", recipe, **options)
        for test, values in report.unmatched.items():
            warnings.warn(say_unmatched(test, values), stacklevel=2)
        yield Cache(folder / "cache"), names_in(str(folder))


def _in_memory(given: list[str | bytes], recipe: Recipe, options: dict[str, Any]) -> Cache | None:
    """A cache in memory, if the files are few and local."""
    from dicomprep.pipeline.in_memory import FEW, cache_in_memory
    from dicomprep.pipeline.tasks import Job
    from dicomprep.sources.base import Access, SourceFile
    from dicomprep.sources.listing import list_files, number_roots, resolve
    from dicomprep.sources.local import LocalFolder

    paths = [one for one in given if isinstance(one, str)]
    if not 0 < len(given) <= FEW or any(map(is_url, paths)):
        return None
    access = Access(dict(options.get("storage_options", {})))
    locations = resolve(paths, access) if paths else []
    roots = number_roots(locations)
    if any(map(is_url, roots)):
        return None
    of_bytes = LocalFolder(_OF_BYTES, len(roots), access)
    carried = [
        SourceFile(of_bytes, _BYTES.format(number), size=len(one), data=one)
        for number, one in enumerate(given)
        if isinstance(one, bytes)
    ]
    selection = Selection.parse(options.get("formats", ()), (), options["where"], options["localizers"])
    job = Job(recipe, options.get("limits", Limits()), selection, tuple(keywords(options.get("tags", ()))), access)
    sources = [*roots, _OF_BYTES] if carried else list(roots)
    return cache_in_memory(chain(list_files(locations, access, roots), carried), sources, job)


def _named_files(cache: Cache, files: list[Record], names: list[str]) -> list[Record] | None:
    """The record of each source, if each is one file; or None if any is a folder, an archive or the like."""
    roots = cache.sources
    by_path = {os.path.join(roots[file["source"]], file["path"]): file for file in files}
    named = []
    for source in names:
        folder, name = os.path.split(os.path.expanduser(source))
        file = by_path.get(source) or by_path.get(os.path.join(os.path.realpath(folder), name))
        if file is None or file["reason"] == ARCHIVE:
            return None
        named.append(file)
    return named


def _asked(files: list[Record], named: list[Record] | None, recipe: Recipe) -> Rows:
    """The rows in the order of the results, with -1 for an image that has none.

    Each file that was named has its place, and a duplicate repeats its original's rows. Otherwise the places are those
    that the rows would have in a cache without any filter.
    """
    by_first_row = {file["rows"][0]: file["rows"] for file in files if file["rows"]}
    rows = []
    for file in named or files:
        if file["reason"] is None:
            rows += file["rows"]
        elif named and file["reason"] == "duplicate":
            rows += by_first_row[file["duplicate_of"]]
        elif named or file["reason"] == "filtered":
            rows += [-1] * _images_in(file, recipe)
    return np.array(rows, np.int64)


def _images_in(file: Record, recipe: Recipe) -> int:
    """How many rows a file would have had, as far as its header says."""
    frames = min(max(file["frames"] or 1, 1), Limits().frames)
    return len(range(0, frames, recipe.every))


def _note_skips(
    cache: Cache,
    files: list[Record],
    recipe: Recipe,
    population: Population,
    filters: Sequence[Condition],
    left_out: LeftOut,
) -> None:
    for file in (file for file in files if file["reason"] not in _NO_IMAGES):
        path = path_of(cache, file)
        reason = file["reason"]
        detail = file["detail"]
        if reason != "filtered":
            is_failure = reason in FAILURES and population.narrowed(filters).may_include(file)
            left_out.omissions.append(Omission(path, reason, detail, "file", is_failure=is_failure))
        elif _failed_test(file, filters):
            left_out.filtered += _images_in(file, recipe)
        else:
            test = _failed_test(file, population.tests)
            reason = reason_for(test, file) if test else detail
            left_out.omissions.append(Omission(path, reason, _STRANGER + reason, number=_images_in(file, recipe)))
            left_out.purpose = population.purpose


def _failed_test(file: Record, tests: Sequence[Condition]) -> Condition | None:
    """The one among some tests that has kept a file from being read."""
    for test in tests:
        column = INDEXED[test.keyword][0] if test.keyword in INDEXED else None
        if file["detail"] == FAILS_THE_TEST + test.keyword and not (
            column in OF_FILTERED_FILES and test.holds(file[column])
        ):
            return test
    return None
