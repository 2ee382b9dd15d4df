"""Joining the files that annotators make to the planes of a cache."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.stacks import Stack
from dicomprep.cache.writer import safe_output
from dicomprep.checks import one_of
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.classes import Choice, Classes, is_empty, several
from dicomprep.labels.masks.store import Masks, as_masks
from dicomprep.labels.matching import Columns
from dicomprep.labels.selection import select_rows
from dicomprep.labels.tables import TableSource
from dicomprep.text import count, printable
from dicomprep.urls import is_pacs

_TABLES = {".csv", ".tsv", ".txt", ".parquet"}
#: For some files or folders, their images: a stack, several stacks, or rows.
Ties = Mapping[PathLike, Stack | Sequence[Stack] | ArrayLike]


def join_masks(
    cache: Cache | PathLike,
    source: PathLike | Iterable[PathLike] | TableSource | np.ndarray,
    classes: Choice = None,
    *,
    rows: ArrayLike | None = None,
    ties: Ties | None = None,
    absent: str = "unknown",
    merge: str | None = None,
    report: PathLike | None = None,
    format: str | None = None,
    on: Columns = None,
    key: Columns = None,
    column: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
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
        rows: The rows that the masks may belong to; by default all.
        ties: Your word on whose some files are: a dict from a file or a folder to its `Stack`, stacks or rows.
        absent: What a structure is that a file doesn't have: "unknown", which leaves its rows out, or "empty".
        merge: How to combine files that draw one structure on one image: "any", "all" or "majority" (over half).
            By default they must agree.
        report: A CSV file that gets `Masks.report`, even if no mask could be placed.
        format: The format of run lengths: "siim" or "kaggle". It is needed where they read both ways.
        on: For run lengths, as for `join_labels`; by default "stem" or "sop_uid", whichever matches.
        key: For run lengths, the column that names the image; by default ImageId or the like, or else the first.
        column: The column of run lengths; by default EncodedPixels or the like, or else the last.
        label: The column of their classes; by default ClassId or class, if there is one.
        encoding: As for `join_labels`.

    Examples:
        >>> dp.export_masks(ct, ct.rows, dp.to_hu(ct[:])[:, None] > 300, "skull.dcm", names=["Skull"])
        >>> masks = dp.join_masks(ct, "skull.dcm", classes={"bone": ["skull"]})
        >>> masks.names, masks.take(masks.rows[:8]).shape
        (['bone'], (8, 1, 224, 224))
    """
    cache = as_cache(cache)
    rows = select_rows(cache, rows, [])
    if hasattr(source, "ndim") and not hasattr(source, "columns"):
        return _from_array(cache, rows, source, classes)  # type: ignore[arg-type]

    # Only now, since these load the decoders.
    from dicomprep.labels.masks.canvas import MERGES, Canvas, JoinReport
    from dicomprep.labels.masks.catalogue import Catalogue
    from dicomprep.labels.masks.files import find_files, place_files
    from dicomprep.labels.masks.run_lengths import read_run_lengths

    is_path = isinstance(source, str | os.PathLike)
    is_table = isinstance(source, Mapping) or hasattr(source, "columns") or (is_path and _is_table(Path(str(source))))
    files = {} if is_table else find_files(_paths(source), cache)
    catalogue = Catalogue(cache, set(map(str, files)))
    chosen = Classes(classes)
    canvas = Canvas(catalogue, chosen, is_empty(absent), merge and one_of("merge", merge, MERGES))
    account = JoinReport(catalogue)
    wanted = set(rows.tolist())
    if is_table and ties:
        raise SettingError("ties is for files of masks. A table names its images by its keys.")
    if is_table:
        options = {"format": format, "column": column, "label": label, "encoding": encoding}
        canvas.files = [read_run_lengths(source, catalogue, wanted, chosen, on=on, key=key, **options)]  # type: ignore[arg-type]
    else:
        canvas.files = place_files(files, _tied_rows(cache, ties or {}), catalogue, wanted, chosen, account)
    masks = canvas.on_planes(source if is_path else "The source")
    for file in canvas.files:
        account.add(file)
    if report is not None:
        account.write(safe_output(report, cache, [*files, *(file.file for file in canvas.files)]))
    if not len(masks):
        reasons = account.left_out or account.passed_over
        found = f"Of its {count(len(reasons), 'file')}, {reasons[0]}" if reasons else "It holds no file but images."
        raise DicomprepError(printable(f"No mask of {source if is_path else 'the source'} could be placed. {found}"))
    account.warn()
    masks.report = account.table()
    return masks


def _is_table(path: Path) -> bool:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in (".gz", ".bz2", ".zst")]
    return bool(suffixes) and suffixes[-1] in _TABLES and not path.is_dir()


def _paths(source: object) -> list[Path | str]:
    given = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise SettingError(
            f"source must be a file, a folder, a list of them, a table or an array, not {source!r:.100}."
        )
    return [str(path) if is_pacs(path) else Path(str(path)).expanduser() for path in given]


def _tied_rows(cache: Cache, ties: Ties) -> dict[Path, set[int]]:
    if not isinstance(ties, Mapping):
        raise SettingError(f"ties must be a dict, such as {{'mask.nii.gz': stack}}, not {ties!r:.100}.")
    tied = {}
    for path, images in ties.items():
        parts: Iterable = images if isinstance(images, list | tuple) else [images]
        rows = [cache.check_rows(part.rows if isinstance(part, Stack) else part).ravel() for part in parts]
        tied[Path(path).expanduser().resolve()] = {row for own in rows for row in own.tolist()}
    return tied


def _from_array(cache: Cache, rows: np.ndarray, array: ArrayLike, names: Choice) -> Masks:
    if isinstance(names, Mapping):
        raise SettingError("For an array, classes must be a list: the name of each of its classes.")
    return as_masks(cache, rows, array, None if names is None else several(names))
