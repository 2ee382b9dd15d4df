"""Which series and studies of a cache are incomplete, since one of their files has failed.

A failed file belongs to the rows that agree with all that could be read of its header. If that doesn't even name a
patient or a study, it may belong to any DICOM series in its folder; or if it is an archive, to any that was inside it.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dicomprep.arrays import Rows
from dicomprep.cache import parquet
from dicomprep.cache.erasures import patient_hash
from dicomprep.cache.levels import LEVELS
from dicomprep.cache.reader import Cache
from dicomprep.glossary import FAILURES, INCOMPLETE, OF_FAILED_FILES, Record

_OWNERS = {"patient", "study_uid", "series_uid"}
SILENT = ("empty", "unreadable")  #: the failures of files that needn't be DICOM at all


class Loss(NamedTuple):
    """A failed file that a row's series or study may lack."""

    file: Record | None  #: from the file table; None in a copy, which has only a flag
    is_certain: bool  #: the file's header says so


def losses_of(cache: Cache, rows: Rows, columns: Sequence[str], counts: Callable[[Record], bool]) -> dict[int, Loss]:
    """By row, a failed file that shares the row's values in some index columns, as far as those are known.

    Args:
        cache: Any cache.
        rows: The rows to ask about.
        columns: Such as those of one of `LEVELS`.
        counts: Says of a failed file's record whether it would have been used.
    """
    flag = INCOMPLETE["series" if "series_uid" in columns else "study"]
    flagged = rows[parquet.has_flag(cache.columns("flags")[0], flag)[rows]]
    losses = dict.fromkeys(flagged.tolist(), Loss(None, True))
    files = [file for file in _failed_files(cache) if counts(file | {"path": None})]
    if not files:
        return losses
    by_evidence: dict[tuple[str, ...], dict[tuple, Record]] = defaultdict(dict)
    by_place: dict[tuple, Record] = {}  # of the files that don't say whose they are
    for file in files:
        known = tuple(name for name in ("patient", *columns) if name in ("patient", *OF_FAILED_FILES) and file[name])
        by_place[file["source"], file["path"], None] = file  # an archive counts by its members' paths, and not its own
        if counts(file) and _OWNERS.intersection(known):
            by_evidence[known][tuple(map(file.get, known))] = file
        elif counts(file):
            suffix = _suffix(file["path"]) if file["reason"] in SILENT else None
            by_place[file["source"], posixpath.dirname(file["path"]) + "/", suffix] = file
    for record in cache.columns("row", "source", "path", "patient_id", *OF_FAILED_FILES).take(rows).to_pylist():
        record["patient"] = record["patient_id"] and patient_hash(record["patient_id"])
        for place in _places_of(record) if by_place and record["series_uid"] else ():
            if place in by_place:
                losses[record["row"]] = Loss(by_place[place], False)
        for known, failures in by_evidence.items():
            if failure := failures.get(tuple(map(record.get, known))):
                losses[record["row"]] = Loss(failure, True)
    return losses


def _failed_files(cache: Cache) -> list[Record]:
    """The records of the files that have failed, but for those of which the cache has a sound copy."""
    failed = cache.files.filter(pc.is_in(cache.files["reason"], pa.array(list(FAILURES))))
    if not len(failed):
        return []
    cached = cache.columns("sop_uid")[0].filter(cache.has_pixels())
    return failed.filter(pc.invert(pc.is_in(failed["sop_uid"], cached, skip_nulls=True))).to_pylist()


def _suffix(path: str) -> str:
    """What tells a slice's name from a marker's, such as `done.txt` or `.done`. The end of a UID is no suffix."""
    _, dot, suffix = posixpath.basename(path).lower().rpartition(".")
    return suffix if dot and not suffix.isdecimal() else ""


def _places_of(record: Record) -> list[tuple[int, str, str | None]]:
    """Where a failed file lies that may be of a row's series: beside it, or as an archive around it."""
    source = record["source"]
    parts = record["path"].split("/")
    folder = "/".join(parts[:-1]) + "/"
    around = [(source, "/".join(parts[:depth]), None) for depth in range(1, len(parts))]
    return [*around, (source, folder, None), (source, folder, _suffix(record["path"]))]


def with_losses_flagged(index: pa.Table, cache: Cache) -> pa.Table:
    """A cache's index with flags on incomplete series and studies, for a copy that lacks its failed files."""
    if not _failed_files(cache):
        return index
    flags = index["flags"].to_pylist()
    rows = np.flatnonzero(cache.has_pixels())
    for level, flag in INCOMPLETE.items():
        for row in losses_of(cache, rows, (*LEVELS[level], "modality"), lambda file: not file["localizer"]):
            flags[row] += [flag] * (flag not in flags[row])
    return parquet.with_columns(index, flags=flags)
