"""`join_masks`: from the files that annotators make to masks on the planes of a cache.

A join takes four steps, and none changes what an earlier one gave. It finds the files. It matches and places each by
itself, which gives a `Placed` or a `_LeftOut`. It names their structures. Then it combines them row by row.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache as memoised
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from dicomprep.arrays import Rows
from dicomprep.cache.conditions import Condition
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.stacks import Stack
from dicomprep.cache.writer import safe_output
from dicomprep.checks import one_of
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, Skip
from dicomprep.glossary import Record
from dicomprep.labels.base import ClassChoice, Classes, absent_is_empty, select_rows, several
from dicomprep.labels.masks.contacts import Contacts
from dicomprep.labels.masks.mask_file import MaskFile, NotItsMask, Structure, Truncated
from dicomprep.labels.masks.placing import CachedImages, Placed, Placer, confirm_by_grid
from dicomprep.labels.masks.run_lengths import read_run_lengths
from dicomprep.labels.masks.storage import Masks, Piece, as_masks
from dicomprep.labels.match import FitsNoPattern, MaskMatcher, Match, Names, NotAMask, PlacementError
from dicomprep.labels.patterns import has_mask_suffix, is_called_a_mask
from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.sniff import FORMATS, HEAD, PICTURES, VOLUMES, sniff
from dicomprep.sources.base import Access, SourceFile, litter
from dicomprep.space import geometry, raster
from dicomprep.space.patient import source_shape
from dicomprep.space.raster import Mask
from dicomprep.tables import TableSource
from dicomprep.text import count, printable, write_table
from dicomprep.urls import is_pacs

#: For some files or folders, their images: a stack, several stacks, or rows.
Ties = Mapping[PathLike, Stack | Sequence[Stack] | ArrayLike]
#: For each class of a file, its structures by the name under which they belong to that class.
_Members = dict[str, dict[str, list[Structure]]]

_TABLES = {".csv", ".tsv", ".txt", ".parquet"}
_MERGES = ("any", "all", "majority")
_ONES = ("1", "255")  # the values that a mask of one structure is saved with
_NOTES_SHOWN = 20
_REPORT = pa.schema(
    {
        "file": pa.string(),
        "placed": pa.bool_(),
        "evidence": pa.string(),
        "image": pa.string(),
        "series_uid": pa.string(),
        "rows": pa.list_(pa.int64()),
        "structures": pa.list_(pa.string()),
        "rows_cut": pa.int64(),
        "note": pa.string(),
    }
)


def join_masks(
    cache: Cache | PathLike,
    source: PathLike | Iterable[PathLike] | TableSource | np.ndarray,
    classes: ClassChoice = None,
    *,
    rows: ArrayLike | None = None,
    pattern: Names = None,
    ties: Ties | None = None,
    absent: str = "unknown",
    merge: str | None = None,
    predictions: bool = False,
    report: PathLike | None = None,
    format: str | None = None,
    on: Names = None,
    key: Names = None,
    column: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Masks:
    """Put masks on the planes of a cache.

    A file that can't be placed is an error. Among the files of a folder it is left out, and counted in `Masks.report`.

    Args:
        cache: A `Cache` or its folder.
        source: An RTSTRUCT, a DICOM SEG, a NIfTI, NRRD or MetaImage label map, or a picture named after its image;
            a folder or a list of such files; the URL of a PACS; a table of run lengths; or an array on the planes
            of `rows`, as (rows, classes, H, W) or as a label map (rows, H, W).
        classes: The names to keep, in order; or a dict from each class to the names that it merges. Case doesn't
            count. For an array, the names of its classes.
        rows: The rows that the masks may belong to; by default all. If they are of one series, files whose paths name
            no image are taken to be of it.
        pattern: How the path of a label map or a picture names its images, such as "{patient_id}/*/{class}.nii.gz"; or
            several patterns, of which the first that fits counts. It is matched to the end of the path. A placeholder
            is {class}, {name}, {stem}, {folder} or an index column, and * is any text within one part of the path. By
            default the usual layouts are tried, which the guide lists. For run lengths, it is matched to their keys.
        ties: Maps files or folders of masks to what they annotate: a `Stack`, several stacks, or rows.
        absent: What a structure is that a file doesn't have: "unknown", which leaves its rows out, or "empty".
        merge: How to combine files that draw one structure on one image: "any", "all" or "majority" (over half).
            By default they must agree.
        predictions: Also join the SEG files of a folder or a PACS that dicomprep wrote for a model. By default they
            are left out, so that no prediction passes for ground truth. A file that `source` names is always joined,
            and so is a folder that holds nothing else, such as `dicomprep predict` makes.
        report: A CSV file that gets `Masks.report`, even if no mask could be placed.
        format: The format of run lengths: "siim" or "kaggle". It is needed where they read both ways.
        on: For run lengths, as for `join_labels`; by default "stem" or "sop_uid", whichever matches.
        key: For run lengths, the column that names the image; by default ImageId or the like, or else the first.
        column: The column of run lengths; by default EncodedPixels or the like, or else the last.
        label: The column of their classes; by default ClassId or class, if there is one.
        encoding: As for `join_labels`.
        storage_options: For a PACS, such as {"aet": "RESEARCH"}.

    Examples:
        >>> dp.export_masks(ct, ct.rows, dp.to_hu(ct[:])[:, None] > 300, "skull.dcm", names=["Skull"])
        >>> masks = dp.join_masks(ct, "skull.dcm", classes={"bone": ["skull"]})
        >>> masks.names, masks.take(masks.rows[:8]).shape
        (['bone'], (8, 1, 224, 224))
        >>> patient = ct.index["patient_id"][0].as_py()
        >>> dp.export_masks(ct, ct.rows, masks, f"drawn/{patient}/2024-05-01/skull.nii.gz")
        >>> dp.join_masks(ct, "drawn/", pattern="{patient_id}/*/{class}.nii.gz").names
        ['skull']
    """
    cache = as_cache(cache)
    rows = select_rows(cache, rows, [])
    if hasattr(source, "ndim") and not hasattr(source, "columns"):
        return _from_array(cache, rows, source, classes)  # type: ignore[arg-type]

    chosen = Classes(classes)
    is_empty = absent_is_empty(absent)
    merge = merge and one_of("merge", merge, _MERGES)
    wanted = set(rows.tolist())
    left_out: list[_LeftOut] = []
    if _is_table(source):
        if ties:
            raise SettingError("ties is for files of masks. A table names its images by its keys.")
        images = CachedImages(cache, ())
        keys = {"on": on, "key": key, "pattern": pattern}
        cells = {"format": format, "column": column, "label": label, "encoding": encoding}
        placed = [read_run_lengths(source, images, wanted, chosen, **keys, **cells)]  # type: ignore[arg-type]
    else:
        files = _find_files(_paths(source), cache, Access(dict(storage_options or {})))
        images = CachedImages(cache, {file.real_path for file in files})
        wanted &= images.records.keys()
        depths = {file.path: file.depth for file in files}
        matcher = MaskMatcher(images.index, wanted, depths, _tied_files(ties or {}, files, images), pattern)
        outcomes = [_place(file, matcher, images, wanted, chosen, predictions) for file in files]
        if _is_a_models_output(_paths(source), outcomes, cache):
            outcomes = [_place(file, matcher, images, wanted, chosen, predictions=True) for file in files]
        placed = [outcome for outcome in outcomes if isinstance(outcome, Placed)]
        left_out = [outcome for outcome in outcomes if isinstance(outcome, _LeftOut)]

    origin = source if isinstance(source, str | os.PathLike) else "the source"
    placed = _with_class_names(placed, chosen, has_pattern=bool(pattern), are_raters=bool(merge))
    combined = _Combiner(images, placed, left_out, chosen, is_empty, merge).combine(origin)
    entries = [*map(_entry_of_left_out, left_out), *(_entry_of_placed(file, combined, images) for file in placed)]
    table = pa.Table.from_pylist(
        sorted((entry.record for entry in entries), key=lambda record: record["file"]), _REPORT
    )
    if report is not None:
        output = safe_output(report, cache, [file.file for file in placed] + [file.file for file in left_out])
        write_table(output, _REPORT.names, (record.values() for record in table.to_pylist()))
    if not len(combined.masks):
        raise _nothing_placed(origin, entries)
    _warn(entries)
    combined.masks.report = table
    return combined.masks


def _from_array(cache: Cache, rows: Rows, array: ArrayLike, names: ClassChoice) -> Masks:
    if isinstance(names, Mapping):
        raise SettingError("For an array, classes must be a list: the name of each of its classes.")
    return as_masks(cache, rows, array, None if names is None else several(names))


def _is_table(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Mapping) or hasattr(source, "columns")
    path = Path(source)
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in (".gz", ".bz2", ".zst")]
    return bool(suffixes) and suffixes[-1] in _TABLES and not path.is_dir()


class _Found(NamedTuple):
    """A file of a join's source."""

    path: Path  #: absolute; for a file on a PACS, only a name
    real_path: str = ""  #: with the links among its folders resolved, as the cache's sources are
    depth: int = 1  #: how many parts of its path lie below the folder that all of the source is in
    is_named: bool = False  #: the user named the file itself, and not a folder that holds it
    remote: SourceFile | None = None


def _paths(source: object) -> list[Path | str]:
    """The absolute paths of a source, and as text the URLs of any PACS."""
    given = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise SettingError(
            f"source must be a file, a folder, a list of them, a table or an array, not {source!r:.100}."
        )
    return [str(path) if is_pacs(path) else Path(os.path.abspath(os.path.expanduser(str(path)))) for path in given]


def _find_files(paths: list[Path | str], cache: Cache, access: Access) -> list[_Found]:
    """The files that the user named, and those in the folders that they named but for the cache's images."""
    folders = [path if path.is_dir() else path.parent for path in paths if isinstance(path, Path)]
    shared = len(Path(os.path.commonpath(folders)).parts) if folders else 0
    images = _paths_of_images(cache)
    files: list[_Found] = []
    for given in paths:
        if isinstance(given, str):
            files += _files_on_a_pacs(given, cache, access)
        elif given.is_dir():
            files += [_Found(path, real, len(path.parts) - shared) for path, real in _files_in(given, images)]
        else:
            real = os.path.join(os.path.realpath(given.parent), given.name)
            files.append(_Found(given, real, len(given.parts) - shared, is_named=True))
    return list({file.path: file for file in files}.values())


def _paths_of_images(cache: Cache) -> set[str]:
    """The paths of a cache's images. A SEG is none, and nor is a volume or a picture that is called a mask."""
    roots = cache.sources
    paths = set()
    for record in cache.records("source", "path", "modality", "encoding").to_pylist():
        path = os.path.join(roots[record["source"]], record["path"])
        if record["modality"] != "SEG" and not (
            record["encoding"] in FORMATS and is_called_a_mask(Path(record["path"]))
        ):
            paths.add(path)
    return paths


def _files_in(folder: Path, images: Set[str]) -> list[tuple[Path, str]]:
    """The files under a folder, but for some images, each with its real path. Links are followed, but not twice."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in seen:
            folders.clear()
            continue
        seen.add(real_parent)
        folders.sort(key=lambda name: (os.path.islink(os.path.join(parent, name)), name))
        for name in names:
            path = Path(parent, name)
            real = os.path.join(real_parent, name)
            is_file = path.is_file() or not path.exists()  # a link that leads nowhere is a file that can't be read
            if is_file and real not in images and str(path) not in images and not litter(path.as_posix()):
                found.append((path, real))
    return sorted(found, key=lambda pair: pair[0].parts)


def _files_on_a_pacs(url: str, cache: Cache, access: Access) -> list[_Found]:
    """The SEG and RTSTRUCT files of the cache's patients."""
    from dicomprep.sources.pacs.source import Pacs

    patients = cache.records("patient_id")[0].unique().to_pylist()
    conditions = [] if None in patients else [Condition("PatientID", "=", tuple(patients))]
    pacs, start = Pacs.at(url, access)
    return [_Found(Path("PACS", file.path), remote=file) for file in pacs.files(start, conditions, ("SEG", "RTSTRUCT"))]


def _tied_files(ties: Ties, files: list[_Found], images: CachedImages) -> dict[Path, Set[int]]:
    """The rows of each file that `ties=` names, itself or by the nearest folder that holds it."""
    if not isinstance(ties, Mapping):
        raise SettingError(f"ties must be a dict, such as {{'mask.nii.gz': stack}}, not {ties!r:.100}.")
    resolved = memoised(os.path.realpath)
    rows = {resolved(os.path.expanduser(path)): _rows_of_tie(given, images) for path, given in ties.items()}
    tied: dict[Path, Set[int]] = {}
    unused = set(rows)
    for file in files if ties else ():
        place = next((place for place in map(resolved, (file.path, *file.path.parents)) if place in rows), None)
        if place and rows[place]:
            tied[file.path] = rows[place]
            unused.discard(place)
    if unused:
        raise SettingError(
            printable(f"ties names {min(unused)}, which is not among the masks, or is tied to no image. ")
            + "Write its path as you would for the source."
        )
    return tied


def _rows_of_tie(given: Stack | Sequence[Stack] | ArrayLike, images: CachedImages) -> set[int]:
    parts: Iterable = given if isinstance(given, list | tuple) else [given]
    checked = [images.cache.check_rows(part.rows if isinstance(part, Stack) else part) for part in parts]
    return {row for rows in checked for row in rows.ravel().tolist() if row in images.records}


class _OfOtherRows(PlacementError):
    """A file is of images that `rows=` leaves out. In a folder it is passed over without a warning."""


class _Predicted(PlacementError):
    """A file holds a model's predictions, which the user hasn't asked for. It says nothing about any row."""


class _LeftOut(NamedTuple):
    """A file that could not be placed, and what follows for the rows that it was meant for."""

    file: str
    reason: str
    is_expected: bool = False  #: it is no mask, or one of other rows, so it needs no warning
    rows_to_drop: Set[int] = frozenset()  #: rows that lack one of their masks, and so are left out too
    unsure_rows: Set[int] = frozenset()  #: rows that keep what other files have, but on which nothing else is empty
    is_prediction: bool = False


def _place(
    file: _Found, matcher: MaskMatcher, images: CachedImages, wanted: Set[int], classes: Classes, predictions: bool
) -> Placed | _LeftOut:
    """Match one file, and draw it on its images. If the user named the file, it must fit."""
    match = None
    is_open = False
    try:
        with _opened(file) as masks:
            is_open = True
            if not (predictions or file.is_named):
                _check_author(file, masks)
            match = matcher.match(file.path, masks.uids, masks.is_flat)
            if masks.grid and match.evidence != "ties":
                match = confirm_by_grid(images, match, masks.grid, wanted, matcher.is_one_to_one)
            if wanted.isdisjoint(match.rows):
                raise _OfOtherRows(f"it is of {images.index.path_of(match.rows)}, which is not among rows=")
            return _draw(file, masks, match, images, wanted, classes)
    except PlacementError as problem:
        if file.is_named:
            raise DicomprepError(printable(f"Can't place the mask {file.path}: {problem}.")) from problem
        left_out = _LeftOut(str(file.path), str(problem))
        if isinstance(problem, _Predicted):
            return left_out._replace(is_expected=True, is_prediction=True)
        if isinstance(problem, NotAMask | _OfOtherRows):
            return left_out._replace(is_expected=True)
        if isinstance(problem, FitsNoPattern):
            return left_out._replace(unsure_rows=problem.rows)
        if not is_open:
            match = matcher.match_unreadable(file.path, problem.uids if isinstance(problem, Truncated) else None)
        if match is None:
            return left_out
        if isinstance(problem, NotItsMask) or _is_unwanted(match, classes):
            return left_out._replace(unsure_rows=match.rows)
        return left_out._replace(rows_to_drop=match.rows)


def _is_a_models_output(paths: list[Path | str], outcomes: list[Placed | _LeftOut], cache: Cache) -> bool:
    """Whether the user has named folders that hold nothing but predictions, and so has asked for those."""
    if not all(isinstance(outcome, _LeftOut) and outcome.is_prediction for outcome in outcomes):
        return False
    folders = tuple(os.path.join(os.path.realpath(path), "") for path in paths if isinstance(path, Path))
    return len(folders) == len(paths) and not any(path.startswith(folders) for path in _paths_of_images(cache))


def _check_author(file: _Found, masks: MaskFile) -> None:
    """Raise for a model's prediction. Note other automatic masks on a PACS, where the user didn't choose the files."""
    if masks.model:
        raise _Predicted(f"it is a prediction of the model {masks.model}; to join predictions, give predictions=True")
    if masks.algorithms and file.remote:
        algorithms = ", ".join(sorted(masks.algorithms))
        masks.notes.append(f"it is joined, but it is marked AUTOMATIC ({algorithms}), so it may be a prediction")


def _is_unwanted(match: Match, classes: Classes) -> bool:
    """Whether a file's path says that it holds a class which `classes=` doesn't ask for."""
    return bool(match.class_name) and not classes.wants(*_path_names(match)) and not classes.wants_values


def _path_names(match: Match) -> list[str]:
    """The names in a file's path by which `classes=` may ask for all of its values. A number means a value."""
    others = [name for name in (match.file_name, match.folder_name) if not Classes.is_value(name)]
    return [name for name in (match.class_name, *others) if name]


def _draw(
    file: _Found, masks: MaskFile, match: Match, images: CachedImages, wanted: Set[int], classes: Classes
) -> Placed:
    """Draw those structures of a file that `classes=` may ask for."""
    path_names = _path_names(match) if masks.by_value else []
    structures: dict[Structure, None] = {}

    def choose(structure: Structure) -> bool:
        structures[structure] = None
        other_ones = _ONES if masks.by_value and structure.name in _ONES else ()
        return classes.wants(structure.name, *structure.aliases, *path_names, *other_ones)

    placer = Placer(images, masks, match)
    placer.place(choose)
    rows = placer.rows & wanted
    return Placed(str(file.path), match, rows, list(structures), placer.pieces, masks.notes, masks.by_value)


@contextmanager
def _opened(file: _Found) -> Iterator[MaskFile]:
    """A file of masks in any format. Whatever is wrong with it, now or when it is read, raises `PlacementError`."""
    from dicomprep.readers.blame import blaming_the_file

    problem = None
    try:
        with blaming_the_file(), file.remote.blob() if file.remote else _local_blob(file.path) as blob:
            try:
                yield _reader(blob, file.path)
            except PlacementError as error:
                problem = error
    except Skip as skip:
        raise PlacementError(skip.detail.splitlines()[0]) from skip
    if problem:
        raise problem


def _local_blob(path: Path) -> Blob:
    size = path.stat().st_size
    return Blob(path.open("rb"), size, str(path))


def _reader(blob: Blob, path: Path) -> MaskFile:
    """The reader for a file's format, which its content tells."""
    # These load the decoders, which masks from an array or a saved file don't need.
    from dicomprep.labels.masks.label_maps import LabelMapFile
    from dicomprep.labels.masks.picture_masks import PictureMask
    from dicomprep.labels.masks.rtstruct import StructureSet
    from dicomprep.labels.masks.seg import SegFile
    from dicomprep.readers.dicom.dicom_image import DicomImage
    from dicomprep.readers.dicom.parse import parse
    from dicomprep.readers.volume_files import open_volume

    blob = inflate(blob, gzip=True) if sniff(blob.peek(0, HEAD)) == "gzip" else blob
    kind = sniff(blob.peek(0, HEAD))
    if kind in VOLUMES:
        return LabelMapFile(open_volume(blob, kind, Limits()))
    if kind in PICTURES:
        return PictureMask(path)
    if kind != "dicom" and has_mask_suffix(path):
        raise PlacementError("it is empty or damaged: it doesn't begin as a file with its suffix does")
    if kind != "dicom":
        raise NotAMask("it is no RTSTRUCT, SEG, NIfTI, NRRD, MetaImage or picture")
    header = parse(blob, Limits()).header
    modality = header.text("Modality")
    if modality == "SEG":
        return SegFile(DicomImage(blob, Limits()))
    if modality == "RTSTRUCT":
        return StructureSet(header)
    raise NotAMask(f"it is a DICOM file of modality {modality}, not RTSTRUCT or SEG")


def _with_class_names(files: list[Placed], classes: Classes, has_pattern: bool, are_raters: bool) -> list[Placed]:
    """Copies of the files, in which the value of a label map or a picture is renamed where its path gives a class.

    A name in a path is a class only if the files of that name hold a single value. Under `merge=` such names are
    raters, but for the `{class}` of the user's own pattern.
    """
    files = _with_one_value_for_ones(files, classes)
    if classes.is_chosen:
        return files
    by_value = [file for file in files if file.by_value]
    titles = {file: file.match.class_name for file in by_value if file.match.class_name}
    if are_raters:
        titles = titles if has_pattern else {}
    else:
        titles |= _names_that_tell_apart([file for file in by_value if file not in titles])
    values: dict[str, set[str]] = defaultdict(set)
    for file, title in titles.items():
        values[title.casefold()].update("1" if part.name in _ONES else part.name for part in file.structures)
    named = {file for file, title in titles.items() if len(values[title.casefold()]) <= 1}
    files = [_as_one_structure(file, titles[file], by_value=False) if file in named else file for file in files]
    _check_titles(files)
    return files


def _names_that_tell_apart(files: list[Placed]) -> dict[Placed, str]:
    """Where an image has several files, as `liver/A.nii` and `spleen/A.nii`: the file or folder names that differ."""
    for part in ("file_name", "folder_name"):
        titles = {file: title for file in files if (title := getattr(file.match, part))}
        of_rows = defaultdict(set)
        for file, title in titles.items():
            for row in file.rows:
                of_rows[row].add(title.casefold())
        if any(len(names) > 1 for names in of_rows.values()):
            return titles
    return {}


def _with_one_value_for_ones(files: list[Placed], classes: Classes) -> list[Placed]:
    """Give masks of 0 and 1 and masks of 0 and 255 the same value, if no file has any other."""
    drawn = {file for file in files if file.by_value and file.structures}
    values = {structure.name for file in drawn for structure in file.structures}
    wanted = [name for name in _ONES if classes.wants(name)]
    is_needed = len(wanted) == 1 if classes.is_chosen else len(values) > 1
    if not is_needed or not values <= set(_ONES) or any(len(file.structures) > 1 for file in drawn):
        return files
    return [_as_one_structure(file, wanted[-1], by_value=True) if file in drawn else file for file in files]


def _as_one_structure(file: Placed, name: str, by_value: bool) -> Placed:
    """A file with all that it draws, or its lack of any drawing, under one name."""
    renamed = {structure: Structure(name, number=number) for number, structure in enumerate(file.structures)}
    pieces = {(row, renamed[structure]): piece for (row, structure), piece in file.pieces.items()}
    return replace(file, structures=list(renamed.values()) or [Structure(name)], pieces=pieces, by_value=by_value)


def _check_titles(files: list[Placed]) -> None:
    """Raise if one value has two titles or colours. 3D Slicer and adaptive palettes number them anew in each file."""
    titles: dict[str, tuple[tuple[str, ...], str]] = {}
    for file in (file for file in files if file.by_value):
        for name, aliases, _ in (structure for structure in file.structures if structure.aliases):
            other, where = titles.setdefault(name, (aliases, file.file))
            if other != aliases:
                raise DicomprepError(
                    printable(f"The value {name} is {other[0]!r} in {where}, but {aliases[0]!r} in {file.file}. ")
                    + "Choose the structures by name or colour, with classes=."
                )


class _Combined(NamedTuple):
    """The masks of a join, and what the report needs to know about their rows."""

    masks: Masks
    dropped: dict[int, str | list[str]]  #: for each row that is left out, the file or the classes that it lacks
    cut: dict[Placed, set[int]]  #: the rows whose planes lack a part of a file's masks


class _Combiner:
    """Makes one mask for each row and class from the files of a join.

    Args:
        images: The images of the join.
        files: The files that were placed.
        left_out: The others.
        classes: What `classes=` says.
        absent_is_empty: Whether a structure that a file doesn't have is empty. Otherwise its rows are left out.
        merge: One of `_MERGES`, for files that draw one structure on one row. Without it they must agree.
    """

    def __init__(
        self,
        images: CachedImages,
        files: list[Placed],
        left_out: list[_LeftOut],
        classes: Classes,
        absent_is_empty: bool,
        merge: str | None,
    ) -> None:
        self._images = images
        self._files = files
        self._classes = classes
        self._absent_is_empty = absent_is_empty
        self._merge = merge
        self._rows_to_drop = {row: file.file for file in left_out for row in file.rows_to_drop}
        self._unsure_rows = {row for file in left_out for row in file.unsure_rows}
        self._members = {file: self._members_of(file) for file in files}

    def combine(self, origin: object) -> _Combined:
        """The masks of the rows on which every class is known. `origin` is what messages call the source."""
        names = self._classes.names(origin, may_lack=self._may_lack)
        files_of_rows = defaultdict(list)
        for file in self._files:
            for row in file.rows:
                files_of_rows[row].append(file)
        dropped: dict[int, str | list[str]] = {}
        cut = defaultdict(set)
        pieces = {}
        contacts = []
        cache = self._images.cache
        for row, files in sorted(files_of_rows.items()):
            if lacking := self._rows_to_drop.get(row) or [
                name for name in names if not self._is_known(name, row, files)
            ]:
                dropped[row] = lacking
                continue
            record = self._images.records[row]
            placing = geometry.geometry_of(record)
            on_frame = {}
            covered = np.zeros(cache.recipe.shape, bool)
            for kind, name in enumerate(names):
                if drawing := [file for file in files if self._draws(file, name, row)]:
                    mask = on_frame[kind] = self._on_frame(record, name, files)
                    for file in drawing if raster.is_cut(mask, placing) else ():
                        cut[file].add(row)
                    on_plane = raster.to_plane(mask, placing, cache.recipe.shape)
                    covered |= on_plane
                    if piece := Piece.of(on_plane):
                        pieces[row, kind] = piece
            if len(on_frame) > 1:
                contacts.append(Contacts.of_row(row, on_frame, covered, placing))
        kept = [row for row in files_of_rows if row not in dropped]
        return _Combined(Masks.of_pieces(cache, names, kept, pieces, Contacts.joined(contacts)), dropped, cut)

    def _members_of(self, file: Placed) -> _Members:
        path_names = _path_names(file.match) if file.by_value else []
        members: _Members = {}
        for structure in file.structures:
            for name, member in self._classes.members(structure.name, *structure.aliases, *path_names):
                members.setdefault(name, {}).setdefault(member, []).append(structure)
        if self._classes.is_chosen and not file.structures and path_names:
            for name, member in self._classes.members(*path_names):  # an empty liver.nii.gz
                members.setdefault(name, {}).setdefault(member, [])
        return members

    def _may_lack(self, name: str) -> bool:
        """Whether a chosen class may be in no file at all. Label maps may lack some values, but not all chosen ones."""
        files = self._files
        is_value = self._classes.has_a_value(name) and any(file.by_value for file in files)
        is_misnamed = any(file.structures for file in files) and not any(file.pieces for file in files)
        return self._absent_is_empty or (is_value and not is_misnamed)

    def _is_known(self, name: str, row: int, files: list[Placed]) -> bool:
        """Whether the files of a row say where a class is on it, or that it is nowhere."""
        if any(name in self._members[file] or file.is_complete for file in files):
            return True
        if row in self._unsure_rows:
            return False
        return self._absent_is_empty or (self._classes.has_a_value(name) and any(file.by_value for file in files))

    def _draws(self, file: Placed, name: str, row: int) -> bool:
        parts = self._members[file].get(name, {}).values()
        return any((row, structure) in file.pieces for structures in parts for structure in structures)

    def _on_frame(self, record: Record, name: str, files: list[Placed]) -> Mask:
        """One class on one source frame. Different structures unite, and one structure of several files is merged."""
        of_files = [(file, self._members[file].get(name, {})) for file in files]
        mask = np.zeros(source_shape(record), bool)
        for member in {member for _, members in of_files for member in members}:
            lack_is_a_vote = self._merge and self._classes.is_value(member)
            raters = [
                (file, members.get(member, []))
                for file, members in of_files
                if member in members or (lack_is_a_vote and file.by_value)
            ]
            mask |= self._merged(record, name, raters)
        return mask

    def _merged(self, record: Record, name: str, raters: list[tuple[Placed, list[Structure]]]) -> Mask:
        """One structure on one source frame, from all files that have it. Without `merge=`, they must agree."""
        masks = np.zeros((len(raters), *source_shape(record)), bool)
        for mask, (file, structures) in zip(masks, raters, strict=True):
            for piece in filter(None, (file.pieces.get((record["row"], structure)) for structure in structures)):
                piece.paint(mask)
        if len(masks) == 1:
            return masks[0]
        if self._merge is None and (differs := (masks != masks[0]).any(axis=(1, 2))).any():
            files = raters[0][0].file, raters[differs.argmax()][0].file
            raise DicomprepError(
                printable("{} and {} both draw ".format(*files) + f"{name!r}, and differ on {record['path']}. ")
                + "Keep one, choose them by name with classes=, or say how raters are merged, with "
                "merge='any', 'all' or 'majority'."
            )
        least = {"all": len(masks), "majority": len(masks) // 2 + 1}.get(self._merge or "", 1)
        return masks.sum(axis=0) >= least


class _Entry(NamedTuple):
    """What a join has to say about one file."""

    record: Record  #: for the report
    sentences: list[str]  #: for warnings and errors
    is_expected: bool = False  #: it is left out, as it should be
    is_prediction: bool = False  #: it is left out for that reason


def _entry_of_left_out(file: _LeftOut) -> _Entry:
    record = {"file": printable(file.file), "placed": False, "rows": [], "rows_cut": 0, "note": printable(file.reason)}
    return _Entry(record, [f"{file.file} is left out: {file.reason}."], file.is_expected, file.is_prediction)


def _entry_of_placed(file: Placed, combined: _Combined, images: CachedImages) -> _Entry:
    names = list(dict.fromkeys(structure.name for structure in file.structures))
    rows = sorted(row for row in file.rows if row not in combined.dropped)
    lacking = next((combined.dropped[row] for row in file.rows if row in combined.dropped), None)
    rows_cut = len(combined.cut.get(file, ()))
    notes = list(file.notes)
    if isinstance(lacking, str):
        notes.append(f"its images also need {lacking}, which can't be used; mend that file, or take it away")
    elif lacking:
        notes.append(
            f"it has nothing for {lacking[:20]}, only {names[:40]}; choose or merge names with classes=, or say "
            "that an absent structure is empty, with absent='empty'"
        )
    if rows_cut:
        notes.append(f"the recipe's crop or spacing cuts its masks on {count(rows_cut, 'row')}")
    note = "; ".join(notes)
    record = {"file": printable(file.file), "placed": bool(rows), "evidence": file.match.evidence, "rows": rows}
    record |= {"structures": names, "rows_cut": rows_cut, "note": printable(note) or None}
    if not rows:
        return _Entry(record, [f"{file.file} is left out: {note}."])
    first = images.records[rows[0]]
    record |= {"image": first["path"], "series_uid": first["series_uid"]}
    return _Entry(record, [f"{file.file}: {note}." for note in notes])


def _nothing_placed(origin: object, entries: list[_Entry]) -> DicomprepError:
    """The error for a join without any mask. It gives the reason of one file that the user may have wanted."""
    wanted = [entry for entry in entries if entry.is_prediction or not entry.is_expected]
    reasons = [entry.sentences[0] for entry in wanted or entries]
    found = f"Of its {count(len(reasons), 'file')}, {reasons[0]}" if reasons else "It holds no file but images."
    return DicomprepError(printable(f"No mask of {origin} could be placed. {found}"))


def _warn(entries: list[_Entry]) -> None:
    """Warn of the first files that were left out, and then of the first notes on others."""
    unexpected = sorted((entry for entry in entries if not entry.is_expected), key=lambda entry: entry.record["placed"])
    sentences = [sentence for entry in unexpected for sentence in entry.sentences]
    for sentence in sentences[:_NOTES_SHOWN]:
        warnings.warn(printable(sentence), stacklevel=3)
    if len(sentences) > _NOTES_SHOWN:
        rest = count(len(sentences) - _NOTES_SHOWN, "more note")
        left_out = count(sum(not entry.record["placed"] for entry in unexpected), "file")
        warnings.warn(f"`masks.report` has {rest}. In all, the join left out {left_out}.", stacklevel=3)
