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
from dicomprep.labels.patterns import case_folder, case_of, folded, without_suffix
from dicomprep.space.geometry import geometry_of
from dicomprep.space.patient import is_placed, source_placement

# In place of a partner's row, why there is none:
NONE = -1
STRANGER = -2
ELSEWHERE = -3
SEVERAL = -4
SHARED = -5
MUTUAL = -6
#: Those that the user must settle, each with how.
AMBIGUOUS = {
    SEVERAL: "Choose among them with the channel's rows= or on=.",
    SHARED: "Choose the first series with rows=, or give the channel an on= that tells the cases apart.",
    MUTUAL: "Choose the first series with rows=, and the other with the channel's rows=.",
}
#: What `on=` may name besides the index's columns.
OF_PATHS = ("case", "folder", "stem")

_NAMING = ("row", "source", "path", "patient_id", "issuer", "study_uid", "frame_of_reference_uid")


class Partner(NamedTuple):
    """A channel's cache, and the stack in it that is paired with each row of the loader's cache."""

    cache: Cache
    rows: Rows  #: for each row of that other cache, the first row of its partner's stack; or a negative reason


def check_on(on: Sequence[str], cache: Cache) -> None:
    """Raise unless stacks of a cache can be paired by these names."""
    known = [*OF_PATHS, *cache.index.column_names]
    for name in on:
        if name not in known:
            raise SettingError(
                f"on must be 'case', 'folder', 'stem' or a column of the index of {cache.path}, not {name!r}. "
                f"{suggest(str(name), known)}".strip()
            )
        if name in OF_PATHS and cache.is_pseudonymised:
            raise SettingError(
                f"{cache.path} is a copy with a key, which has no paths. So it has no {name} to pair by."
            )


def why_unpaired(reason: int, on: Sequence[str]) -> str:
    """What is the matter with a stack that has no partner, as in "1 stack without a partner of the same folder"."""
    same = f"the same {' and '.join(on) or 'patient, study and frame of reference'}"
    return {
        NONE: f"without a partner of {same}",
        STRANGER: f"whose only partner of {same} has another Patient ID",
        ELSEWHERE: f"whose only partner of {same} doesn't overlap it",
        SEVERAL: "with several possible partners",
        SHARED: "whose partner is that of another file too",
        MUTUAL: "that is the partner of its own partner",
    }[reason]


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
    index = cache.stack_index
    found = np.full(len(index.stacks) + 1, NONE)
    for key, records in stacks.items():
        volumes = [record for record in candidates.get(key, ()) if other.stack_index.stack_of(record["row"]).spacing]
        partners = [_choose(cache, record, other, volumes) for record in records]
        for record, partner in zip(records, partners, strict=True):
            found[index.number[record["row"]]] = (
                _conflict(record, partner, records, partners, cache.path == other.path) or partner
            )
    return Partner(other, found[index.number])


def _choose(cache: Cache, record: Record, other: Cache, volumes: list[Record]) -> int:
    """The row of a stack's partner among the volumes that share its key, or the reason why it has none."""
    others = [volume for volume in volumes if (other.path, volume["row"]) != (cache.path, record["row"])]
    own = [volume["row"] for volume in others if _may_be_one_patient(record, volume)]
    if not own:
        return STRANGER if others else NONE
    extent = _Extent.of(cache, record["row"])
    overlapping = [row for row in own if _overlap(extent, _Extent.of(other, row))]
    if not overlapping:
        return ELSEWHERE
    return overlapping[0] if len(overlapping) == 1 else SEVERAL


def _conflict(record: Record, partner: int, records: list[Record], partners: list[int], is_one_cache: bool) -> int:
    """The reason why a stack can't have the partner that it chose, given the choices of the others with its key; or 0.

    Series with a Patient ID may share a partner, as two reconstructions share a PET. Other files may be of other cases.
    """
    if partner < 0:
        return 0
    is_known = record["patient_id"] or record["study_uid"]
    for rival, its_partner in zip(records, partners, strict=True):
        if is_one_cache and (rival["row"], its_partner) == (partner, record["row"]):
            return MUTUAL
        is_same_file = (rival["source"], rival["path"]) == (record["source"], record["path"])
        if its_partner == partner and not is_known and not is_same_file:
            return SHARED
    return 0


def _by_key(cache: Cache, rows: Rows, on: Sequence[str], shares_sources: bool) -> dict[str, list[Record]]:
    """The first record of each stack that holds any of some rows, by what its partner must have in common with it."""
    index = cache.stack_index
    firsts = index.order[index.starts[np.unique(index.number[rows])]]
    columns = dict.fromkeys([*_NAMING, *(name for name in on if name not in OF_PATHS)])
    found = defaultdict(list)
    root = "" if shares_sources else cache.common_source
    for record, placing in zip(cache.columns(*columns).take(firsts).to_pylist(), cache.placings(firsts), strict=True):
        if not set(on).isdisjoint(OF_PATHS):
            record |= _of_path(posixpath.join(cache.sources[record["source"]], record["path"]), root)
        values = [record[name] for name in on] or _usual_key(record)
        if is_placed(placing) and not any(value in (None, "") for value in values):
            found[repr(values)].append(record)
    return found


def _of_path(path: str, root: str) -> dict[str, str]:
    """A file's case, stem and folder. Folders count from `root` on, so that those of different sources compare."""
    within = path.removeprefix(root)
    return {
        "case": folded(f"{case_folder(within)}/{case_of(path)}"),
        "stem": folded(without_suffix(posixpath.basename(path))),
        "folder": f"{posixpath.dirname(within)}/",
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
