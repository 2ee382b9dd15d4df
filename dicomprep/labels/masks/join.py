"""Joining the files that annotators make to the planes of a cache."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.classes import Choice, Classes, several
from dicomprep.labels.masks.arrays import as_masks
from dicomprep.labels.masks.canvas import Canvas
from dicomprep.labels.masks.catalogue import Catalogue, Misfit, OfOtherRows
from dicomprep.labels.masks.run_lengths import read_run_lengths
from dicomprep.labels.masks.store import Masks, Piece
from dicomprep.labels.matching import Columns
from dicomprep.labels.selection import select_rows
from dicomprep.labels.tables import TableSource
from dicomprep.text import count, printable

_TABLES = {".csv", ".tsv", ".txt", ".parquet"}
_NOTES_SHOWN = 20


def join_masks(
    cache: Cache | PathLike,
    source: PathLike | Iterable[PathLike] | TableSource | np.ndarray,
    classes: Choice = None,
    *,
    rows: ArrayLike | None = None,
    format: str | None = None,
    on: Columns = None,
    key: Columns = None,
    column: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> Masks:
    """Put masks on the planes of a cache.

    A file that can't be placed is an error. Among the files of a folder it is left out, with a warning that says why.

    Args:
        cache: A `Cache` or its folder.
        source: An RTSTRUCT, a DICOM SEG, a NIfTI, NRRD or MetaImage label map, or a picture named after its image;
            a folder or a list of such files; a table of run lengths; or an array on the planes of `rows`, as
            (rows, classes, H, W) or as a label map (rows, H, W).
        classes: The names to keep, in order; or a dict from each class to the names that it merges. Case doesn't
            count. For an array, the names of its classes.
        rows: The rows that the masks may belong to; by default all.
        format: Of run lengths: "siim" or "kaggle". It is needed where they read both ways.
        on: For run lengths, as for `join_labels`; by default "stem" or "sop_uid", whichever matches.
        key: For run lengths, the column that names the image; by default ImageId or the like, or else the first.
        column: The column of run lengths; by default EncodedPixels or the like, or else the last.
        label: The column of their classes; by default ClassId or class, if there is one.
        encoding: As for `join_labels`.

    Examples:
        >>> masks = dp.join_masks(cache, "structures/", classes={"tumour": ["GTV-1", "gtv_primary"]})
        >>> masks.take(masks.rows[:8]).shape
        (8, 1, 224, 224)
    """
    cache = as_cache(cache)
    rows = select_rows(cache, rows, [])
    if hasattr(source, "ndim") and not hasattr(source, "columns"):
        return _from_array(cache, rows, source, classes)  # type: ignore[arg-type]
    catalogue = Catalogue(cache, rows)
    chosen = Classes(classes)
    notes: list[str] = []
    is_path = isinstance(source, str | os.PathLike)
    origin = source if is_path else "The source"
    if isinstance(source, Mapping) or hasattr(source, "columns") or (is_path and _is_table(Path(str(source)))):
        options = {"format": format, "column": column, "label": label, "encoding": encoding}
        canvas = read_run_lengths(source, catalogue, chosen, notes, on=on, key=key, **options)  # type: ignore[arg-type]
        notes = [f"{origin}: {note}." for note in notes]
    else:
        canvas = _from_files(_paths(source), catalogue, chosen, notes)
    for note in notes[:_NOTES_SHOWN]:
        warnings.warn(printable(note), stacklevel=2)
    if rest := notes[_NOTES_SHOWN:]:
        warnings.warn(f"There are {len(rest):,} more such notes: " + printable(" ".join(rest)), stacklevel=2)
    return canvas.on_planes(cache, chosen.names(origin))


def _is_table(path: Path) -> bool:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in (".gz", ".bz2", ".zst")]
    return bool(suffixes) and suffixes[-1] in _TABLES and not path.is_dir()


def _paths(source: object) -> list[Path]:
    given = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise SettingError(
            f"source must be a file, a folder, a list of them, a table or an array, not {source!r:.100}."
        )
    return [Path(str(path)).expanduser() for path in given]


def _from_files(paths: list[Path], catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    from dicomprep.labels.masks.files import NoMask, files_in, read_file  # only now, since it loads the decoders

    canvas = Canvas()
    misfits = []
    for given in paths:
        in_folder = given.is_dir()
        base = given.resolve().parent if in_folder else given.absolute().parent.parent.parent
        drawn = []
        for path in files_in(given, catalogue) if in_folder else [given.absolute()]:
            own: list[str] = []
            try:
                drawn.append((path, read_file(path, path.relative_to(base), catalogue, classes, own), own))
            except Misfit as misfit:
                if not in_folder:
                    raise DicomprepError(printable(f"Can't place the mask {given}: {misfit}.")) from misfit
                if not isinstance(misfit, NoMask | OfOtherRows):
                    misfits.append(f"{path} is left out: {misfit}.")
        # Where a patient's files say whose they are, one that doesn't is most likely of a patient who isn't cached.
        named = {_patient(part): path for path, part, _ in drawn if part.names_its_patient}
        for path, part, own in drawn:
            if part.names_its_patient is False and (rival := named.get(_patient(part))):
                misfits.append(f"{path} is left out: it fits the images that {rival} is named after.")
            else:
                canvas.add(part)
                notes += [f"{path}: {note}." for note in own]
    if not canvas.records:
        found = f"Of its {count(len(misfits), 'mask file')}, {misfits[0]}" if misfits else "It holds no mask file."
        raise DicomprepError(printable(f"No mask of {paths[0]} could be placed. {found}"))
    notes[:0] = misfits
    return canvas


def _patient(canvas: Canvas) -> tuple[str | None, ...]:
    """What tells the patient of one file's canvas from others."""
    record = next(iter(canvas.records.values()))
    return (record["patient_id"],) if record["patient_id"] else (record["study_uid"], os.path.dirname(record["path"]))


def _from_array(cache: Cache, rows: np.ndarray, array: ArrayLike, names: Choice) -> Masks:
    if isinstance(names, Mapping):
        raise SettingError("For an array, classes must be a list: the name of each of its classes.")
    listed = None if names is None else [str(name) for name in several(names)]
    masks, titles = as_masks(array, len(rows), cache.recipe.shape, listed)
    pieces = {
        (row, kind): Piece.of(mask)
        for row, own in zip(rows.tolist(), masks, strict=True)
        for kind, mask in enumerate(own)
    }
    return Masks.of_pieces(cache, titles, rows, {place: piece for place, piece in pieces.items() if piece})
