"""A segmenter's results as files: one for each stack, named after its series or its case."""

import copy
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from pydicom import Dataset

from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.export.dicom_seg import write_seg
from dicomprep.export.ledger import UID_COLUMNS, Ledger, Unit
from dicomprep.export.masks import as_seg, export_masks
from dicomprep.glossary import Record
from dicomprep.labels.patterns import case_of, without_suffix
from dicomprep.models.segmenter import Segmentation
from dicomprep.sources.base import Access
from dicomprep.text import count, printable

SUFFIXES = {"seg": ".dcm", "nifti": ".nii.gz"}
COLUMNS = ("patient_id", "study_uid", "series_uid", "path", "slices", "file", "problem")


def write_segmentations(
    results: Iterable[Segmentation],
    names: list[str],
    model: Record,
    folder: Path | None,
    form: str,
    ledger: Ledger | None,
    access: Access,
    note: Callable[[str], None],
) -> list[Record]:
    """Write into a new folder, send to a PACS, or both. Returns a record of `COLUMNS` for each stack.

    Args:
        results: A segmenter's.
        names: Those of its classes.
        model: What `name_model` gives for its checkpoint. Each SEG names it.
        folder: Gets a file for each stack.
        form: That of those files, one of `SUFFIXES`.
        ledger: That of the PACS that is sent the SEGs.
        access: For the source images.
        note: Is told of each stack whose file couldn't be made.
    """
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SettingError(f"{folder} is not an empty folder. Name a new one, so that nothing is overwritten.")
    records: list[Record] = []
    used: Counter[str] = Counter()
    outbox = _Outbox(ledger) if ledger else None
    for cache, rows, masks in results:
        (first,) = cache.columns("patient_id", *UID_COLUMNS, "path").take(rows[:1]).to_pylist()
        stem = _stem(cache, int(rows[0]))
        used[stem.casefold()] += 1
        number = used[stem.casefold()]
        path = folder and folder / f"{stem}{f'-{number}' * (number > 1)}{SUFFIXES[form]}"
        record = first | {"slices": len(rows), "file": None, "problem": None}
        records.append(record)
        seg = None
        try:
            if path and form != "seg":
                export_masks(cache, rows, masks, path, names=names)
            if outbox or form == "seg":
                seg = as_seg(cache, rows, masks, names, model, access)
            if path and seg and form == "seg":
                write_seg(seg, path)
        except DicomprepError as error:
            record["problem"] = str(error)
            note(printable(f"The masks of {first['path']} and its {count(len(rows), 'slice')} failed: {error}"))
        record["file"] = str(path) if path and path.exists() else None
        if outbox:
            outbox.add(cache, record, seg)
    if outbox:
        outbox.send()
    return [{column: record[column] for column in COLUMNS} for record in records]


class _Outbox:
    """The SEGs of one series or study, which are sent together so that the ledger knows how many there are."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unit: Unit = ()
        self._instances: set[str] = set()
        self._stacks: list[tuple[Record, Dataset | None]] = []

    def add(self, cache: Cache, record: Record, seg: Dataset | None) -> None:
        """Take a stack's SEG, or None if it couldn't be made."""
        if (unit := self._ledger.unit_of(record)) != self._unit:
            self.send()
            self._unit = unit
            self._instances = self._ledger.instances(cache, unit)
        self._stacks.append((record, seg))

    def send(self) -> None:
        """Send what has been added. A stack whose SEG doesn't arrive gets that as its problem."""
        stacks = [(record, seg) for record, seg in self._stacks if seg]
        # With a stamp of no instances, a unit that lacks a SEG doesn't count as done.
        instances = self._instances if len(stacks) == len(self._stacks) else set()
        self._stacks = []
        by_content = {str(seg.SOPInstanceUID): (record, seg) for record, seg in stacks}
        results = {content: partial(copy.copy, seg) for content, (_, seg) in by_content.items()}
        for content, problem in self._ledger.send(self._unit, instances, results).items():
            by_content[content][0]["problem"] = problem


def _stem(cache: Cache, row: int) -> str:
    """What a stack's file is called: its series' UID; or without one, its case in the folders that its source has."""
    (record,) = cache.columns("series_uid", "source", "path").take([row]).to_pylist()
    if record["series_uid"]:
        return re.sub(r"^\.|[^A-Za-z0-9.]", "_", record["series_uid"])[:64]
    path = posixpath.join(cache.sources[record["source"]], record["path"])
    *folders, name = path.removeprefix(cache.common_source).split("/")
    parts = [*folders, case_of(path) or without_suffix(name)]
    return "/".join(re.sub(r"^\.|[^\w .()-]", "_", part)[:128] for part in parts if part)
