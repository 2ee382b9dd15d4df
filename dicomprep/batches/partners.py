"""Finding each stack's partner: the stack of a further series that is shown beside it."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dicomprep.arrays import Floats, Rows
from dicomprep.cache.reader import Cache
from dicomprep.checks import suggest
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.patterns import case_of, folded, without_suffix
from dicomprep.space.geometry import geometry_of
from dicomprep.space.patient import is_placed, source_placement

NONE, SEVERAL = -1, -2  #: in place of a partner's row
#: What `on=` may name besides the index's columns.
OF_PATHS = ("case", "folder", "stem")

_NAMING = ("row", "source", "path", "patient_id", "issuer", "study_uid", "frame_of_reference_uid")


class Partner(NamedTuple):
    """A channel's cache, and the stack in it that is paired with each row of the loader's cache."""

    cache: Cache
    rows: Rows  #: for each row of that other cache, the first row of its partner's stack; or NONE, or SEVERAL


def check_on(on: Sequence[str], cache: Cache) -> None:
    """Raise unless stacks of a cache can be paired by these names."""
    known = [*OF_PATHS, *cache.index.column_names]
    for name in on:
        if name not in known:
            raise SettingError(
                f"on must be 'case', 'folder', 'stem' or a column of the index of {cache.path}, not {name!r}. "
                f"{suggest(str(name), known)}".strip()
            )


def describe_on(on: Sequence[str]) -> str:
    """What partners have in common, for a message."""
    return f"the same {' and '.join(on) or 'patient, study and frame of reference'}"


def find_partners(cache: Cache, rows: Rows, other: Cache, among: Rows | None, on: Sequence[str] = ()) -> Partner:
    """Pair the stack of each of `rows` with a volume that overlaps it, and is not of another patient.

    Args:
        cache: Of the first series.
        rows: Some of its rows.
        other: Of the further series. It may be the same cache.
        among: The rows of the candidates; by default all.
        on: What partners have in common; by default their patient, study and frame of reference.
    """
    check_on(on, cache)
    check_on(on, other)
    among = other.rows if among is None else among
    shares_sources = not set(cache.sources).isdisjoint(other.sources)
    stacks = _by_key(cache, rows, on, shares_sources)
    candidates = _by_key(other, among[~other.is_erased(among, stacks=True)], on, shares_sources)
    is_by_file_name = not {"case", "stem"}.isdisjoint(on)
    index = cache.stack_index
    found = np.full(len(index.stacks) + 1, NONE)
    for key, records in stacks.items():
        volumes = [record for record in candidates.get(key, ()) if other.stack_index.stack_of(record["row"]).spacing]
        # A name such as scan_t1.nii, which recurs in each patient's folder, says nothing without that folder.
        recurs = is_by_file_name and any(len({record["folder"] for record in side}) > 1 for side in (records, volumes))
        for record in records:
            fitting = [
                volume["row"]
                for volume in volumes
                if (other.path, volume["row"]) != (cache.path, record["row"])
                and (not recurs or volume["folder"] == record["folder"])
                and _may_be_one_patient(record, volume)
                and _overlap(_Extent.of(cache, record["row"]), _Extent.of(other, volume["row"]))
            ]
            if fitting:
                found[index.number[record["row"]]] = fitting[0] if len(fitting) == 1 else SEVERAL
    return Partner(other, found[index.number])


def _by_key(cache: Cache, rows: Rows, on: Sequence[str], shares_sources: bool) -> dict[str, list[Record]]:
    """The first record of each stack that holds any of some rows, by what its partner must have in common with it."""
    index = cache.stack_index
    firsts = index.order[index.starts[np.unique(index.number[rows])]]
    columns = dict.fromkeys([*_NAMING, *(name for name in on if name not in OF_PATHS)])
    found = defaultdict(list)
    for record, placing in zip(cache.columns(*columns).take(firsts).to_pylist(), cache.placings(firsts), strict=True):
        record |= _of_path(cache.sources[record["source"]], record["path"], shares_sources)
        values = [record[name] for name in on] or _usual_key(record)
        if is_placed(placing) and not any(value in (None, "") for value in values):
            found[repr(values)].append(record)
    return found


def _of_path(source: str, path: str, shares_sources: bool) -> dict[str, str]:
    """A file's case, stem and folder. Between caches of different sources, a folder is its path within the source."""
    whole = posixpath.join(source, path)
    within = posixpath.dirname(path) or posixpath.basename(source.rstrip("/"))
    return {
        "case": folded(case_of(whole)),
        "stem": folded(without_suffix(posixpath.basename(path))),
        "folder": posixpath.dirname(whole) if shares_sources else within,
    }


def _usual_key(record: Record) -> list[str | None]:
    """A stack's patient, study and frame of reference. One of the first two may be missing."""
    patient, study = record["patient_id"], record["study_uid"]
    return [repr((patient, study)) if patient or study else None, record["frame_of_reference_uid"]]


def _may_be_one_patient(one: Record, other: Record) -> bool:
    """False if two stacks have different Patient IDs, or outside one study different issuers of those."""
    if not one["patient_id"] or not other["patient_id"]:
        return True
    of_one_study = bool(one["study_uid"]) and one["study_uid"] == other["study_uid"]
    return one["patient_id"] == other["patient_id"] and (one["issuer"] == other["issuer"] or of_one_study)


class _Extent(NamedTuple):
    """Where a stack lies in the patient."""

    corners: Floats  #: (8, 3): of what its first and its last plane show, each moved out by half a slice
    axes: Floats  #: (3, 3): along its rows, its columns and its normal

    @classmethod
    def of(cls, cache: Cache, row: int) -> "_Extent":
        stack = cache.stack_index.stack_of(row)
        corners = []
        for side, record in zip((-0.5, 0.5), cache.placings(np.array(stack.rows)[[0, -1]]), strict=True):
            placement = source_placement(record)
            x0, y0, x1, y1 = geometry_of(record)[:4]
            frame = placement.to_patient([(x0, y0), (x1, y0), (x0, y1), (x1, y1)])
            corners.append(frame + side * (stack.spacing or 0) * placement.normal)
        return cls(np.concatenate(corners), np.array([*placement.steps, placement.normal]))


def _overlap(one: _Extent, other: _Extent) -> bool:
    """Whether no axis of either of two stacks separates them."""
    axes = np.concatenate([one.axes, other.axes]).T
    first = one.corners @ axes
    second = other.corners @ axes
    return bool(((first.min(axis=0) < second.max(axis=0)) & (second.min(axis=0) < first.max(axis=0))).all())
