"""What a classifier scores: the rows of a cache or of files, and their pooling by series, study or patient."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep import temporary
from dicomprep.cache.identity import patients
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of
from dicomprep.disk import File
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import ERASED, FAILURES
from dicomprep.pipeline.selection import Selection
from dicomprep.recipe import Recipe
from dicomprep.text import commonest, count, printable

#: A cache or its folder; or one or several of what `ingest` takes, and of files' bytes.
Images = Cache | File | Iterable[File]

UNKNOWN = ""  #: the modality of a file that names none, such as a PNG
SEGMENTATION = "SEG"
FILTERED = "by the filters"
#: The index columns that the rows of each level share. The last names them.
LEVELS = {
    "patient": ("patient_id",),
    "study": ("patient_id", "study_uid"),
    "series": ("patient_id", "study_uid", "series_uid"),
}
_REDUCTIONS: dict[str, Callable[..., NDArray]] = {"mean": np.mean, "max": np.max}
_ALIKE = {"DX": "CR"}  # both are plain radiographs


class Opened(NamedTuple):
    cache: Cache
    sources: list[str] | None  #: what was ingested into it, if it is a temporary one


@contextmanager
def opened(images: Images, recipe: Recipe, **options: Any) -> Iterator[Opened]:
    """Yield the images to score as a cache.

    Files are ingested just as a training cache is, so that their stacks and ranges come out the same.
    """
    if isinstance(images, Cache):
        yield Opened(images, None)
        return
    given = _as_list(images)
    storage_options = options.get("storage_options")
    if any(isinstance(one, str) and names_a_cache(one, storage_options) for one in given):
        if len(given) > 1:
            raise SettingError("Give either one cache, or DICOM sources.")
        yield Opened(Cache(str(given[0]), storage_options=storage_options), None)
        return
    from dicomprep.pipeline.ingest import ingest  # only now, since scoring a cache needs no decoder

    with temporary.Folder() as folder:
        sources = []
        for number, one in enumerate(given):
            if isinstance(one, bytes):
                (folder / f"bytes-{number}").write_bytes(one)
            sources.append(one if isinstance(one, str) else os.path.join(folder, f"bytes-{number}"))
        ingest(sources, folder / "cache", recipe, **options)
        yield Opened(Cache(folder / "cache"), sources)


def _as_list(images: object) -> list[str | bytes]:
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | np.ndarray)
    given: list[str | bytes] = []
    for one in images if isinstance(images, Iterable) and not is_one else [images]:
        if not isinstance(one, str | os.PathLike | bytes | bytearray | memoryview):
            raise SettingError(
                f"predict takes a cache, paths or files' bytes, not {type(one).__name__}. Planes go to `forward`."
            )
        given.append(os.fspath(one) if isinstance(one, str | os.PathLike) else bytes(one))
    return given


def rows_in_order(cache: Cache, sources: list[str]) -> NDArray[np.int64]:
    """The rows of a temporary cache.

    If each source is one file, the rows follow the order of the sources, and a duplicate repeats its original's rows.
    """
    roots = cache.sources
    files = cache.files.select(["source", "path", "reason", "detail", "rows", "duplicate_of"]).to_pylist()
    by_path = {os.path.join(roots[file["source"]], file["path"]): file for file in files}
    by_first_row = {file["rows"][0]: file["rows"] for file in files if file["rows"]}
    rows = []
    for source in sources:
        folder, name = os.path.split(os.path.expanduser(source))
        file = by_path.get(source) or by_path.get(os.path.join(os.path.realpath(folder), name))
        if file is None or file["reason"] == "archive":
            return _all_rows(cache)
        if file["reason"] not in (None, "duplicate"):
            raise DicomprepError(printable(f"Can't predict on {file['path']}: {file['detail'].splitlines()[0]}."))
        rows += file["rows"] or by_first_row[file["duplicate_of"]]
    return np.array(rows, np.int64)


def _all_rows(cache: Cache) -> NDArray[np.int64]:
    """All rows of a temporary cache. Raises if a file failed, since an array of scores can't show which is missing."""
    for skip in cache.skipped.to_pylist():
        if skip["reason"] in FAILURES:
            raise DicomprepError(
                printable(f"Can't predict on {skip['path']}: {skip['detail'].splitlines()[0]}. ")
                + "To score the others, ingest them, or use `dicomprep predict`."
            )
    return cache.rows


def modalities_of(cache: Cache, rows: NDArray[np.int64]) -> list[str]:
    """The modality of each of some rows."""
    return [(name or UNKNOWN).upper() for name in cache.columns("modality")[0].take(rows).to_pylist()]


def choose(
    cache: Cache, rows: NDArray[np.int64], modalities: Collection[str] | None, selection: Selection
) -> tuple[NDArray[np.bool_], Counter[str]]:
    """Which of some rows are to be scored; and how many are left out, by modality, as erased or as `FILTERED`.

    `modalities` are those that the model is for, or None if that isn't known.
    """
    chosen = cache.passes(selection.conditions, rows)
    left_out = Counter({FILTERED: int((~chosen).sum())})
    is_erased = chosen & cache.is_erased(rows)
    left_out[ERASED] = int(is_erased.sum())
    chosen &= ~is_erased
    for place, modality in enumerate(modalities_of(cache, rows)):
        if chosen[place] and (modality == SEGMENTATION or (modalities is not None and modality not in modalities)):
            chosen[place] = False
            left_out[modality or "no modality"] += 1
    return chosen, +left_out


def describe_left_out(left_out: Counter[str], modalities: Collection[str] | None) -> str:
    meant = f" The model is for {', '.join(name or 'no modality' for name in modalities)}." if modalities else ""
    return printable(f"Left out {count(left_out.total(), 'image')}: {commonest(left_out)}.{meant}")


def columns_of(level: str) -> tuple[str, ...]:
    return LEVELS[one_of("pool", level.removesuffix("_uid").removesuffix("_id"), LEVELS)]


def reduction(name: str) -> Callable[..., NDArray]:
    return _REDUCTIONS[one_of("reduce", name, _REDUCTIONS)]


def groups_of(cache: Cache, rows: NDArray[np.int64], level: str) -> dict[tuple[str, str | None], list[int]]:
    """Group rows for pooling: their positions in `rows`, by the UID or ID of `level` and by modality."""
    column = columns_of(level)[-1]
    groups = defaultdict(list)
    owners: dict[str, str | None] = {}
    people = patients(cache)
    for place, record in enumerate(cache.columns(*{column, "row", "path", "modality"}).take(rows).to_pylist()):
        patient = people[record["row"]]
        record["patient_id"] = patient and str(patient)
        if (name := record[column]) is None:
            raise DicomprepError(f"Can't pool by {level}: {record['path']!r} has no {column}.")
        if owners.setdefault(name, record["patient_id"]) != record["patient_id"]:
            raise DicomprepError(f"Can't pool by {level}: several patients have the {column} {name!r}.")
        groups[name, _ALIKE.get(record["modality"], record["modality"])].append(place)
    return dict(groups)


def pool_by_name(cache: Cache, rows: NDArray[np.int64], scores: NDArray, level: str, reduce: str) -> dict[str, NDArray]:
    """The pooled scores of some rows, by UID or ID. Raises if one of those has unlike modalities."""
    pooled = {}
    for (name, modality), places in groups_of(cache, rows, level).items():
        if name in pooled:
            raise DicomprepError(
                f"Can't pool by {level}: {name!r} has images of {modality or 'no modality'} and of another modality. "
                "Choose one with modality=."
            )
        pooled[name] = reduction(reduce)(scores[places], axis=0)
    return pooled
