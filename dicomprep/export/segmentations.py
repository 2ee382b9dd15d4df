"""A segmenter's results as files: one for each stack, named after its series or its case."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.export.masks import export_masks
from dicomprep.glossary import Record
from dicomprep.labels.patterns import case_of, without_suffix
from dicomprep.models.segmenter import Segmentation
from dicomprep.text import count, printable

SUFFIXES = {"seg": ".dcm", "nifti": ".nii.gz"}


def write_segmentations(
    results: Iterable[Segmentation],
    names: list[str],
    folder: Path | None,
    form: str,
    pacs: str | None,
    note: Callable[[str], None],
    storage_options: dict,
    model: Record | None = None,
) -> list[dict[str, object]]:
    """Write into a new folder, send to a PACS, or both. Returns a record for each stack, with any problem.

    Each SEG names `model`, which is what `name_model` gives for the segmenter's checkpoint.
    """
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SettingError(f"{folder} is not an empty folder. Name a new one, so that nothing is overwritten.")
    records: list[dict[str, object]] = []
    used: Counter[str] = Counter()
    for cache, rows, masks in results:
        (first,) = cache.columns("patient_id", "study_uid", "series_uid", "path").take(rows[:1]).to_pylist()
        stem = _stem(cache, int(rows[0]))
        used[stem.casefold()] += 1
        number = used[stem.casefold()]
        path = folder and folder / f"{stem}{f'-{number}' * (number > 1)}{SUFFIXES[form]}"
        targets: list[Path | str | None] = [path, pacs]
        try:
            for target in filter(None, targets):
                export_masks(cache, rows, masks, target, names=names, model=model, storage_options=storage_options)
            problem = None
        except DicomprepError as error:
            problem = str(error)
            note(printable(f"The masks of {first['path']} and its {count(len(rows), 'slice')} failed: {error}"))
        written = str(path) if path and path.exists() else None
        records.append(first | {"slices": len(rows), "file": written, "problem": problem})
    return records


def _stem(cache: Cache, row: int) -> str:
    """What a stack's file is called: its series' UID; or without one, its case in the folders that its source has."""
    (record,) = cache.columns("series_uid", "source", "path").take([row]).to_pylist()
    if record["series_uid"]:
        return re.sub(r"^\.|[^A-Za-z0-9.]", "_", record["series_uid"])[:64]
    path = posixpath.join(cache.sources[record["source"]], record["path"])
    *folders, name = path.removeprefix(cache.common_source).split("/")
    parts = [*folders, case_of(path) or without_suffix(name)]
    return "/".join(re.sub(r"^\.|[^\w .()-]", "_", part)[:128] for part in parts if part)
