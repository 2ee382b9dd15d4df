"""What in a cache belongs to some patients or rows: their rows, and the records of their files.

A row is theirs only on evidence. The record of a file without rows goes unless it is shown to be somebody else's, since
it holds nothing that the next ingest can't find out again.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.erasures import SHORTEST_NAME, Patient, names_in, patient_hash
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.tables import ADDED_BY_RULES, booleans, copies_of, files_with_rows, integers, with_columns
from dicomprep.errors import SettingError
from dicomprep.sources.listing import parents
from dicomprep.text import printable

Booleans = NDArray[np.bool_]
_NO_HEADER = ["archive", "not-dicom", "other-format", "litter", "link", "empty"]  # reasons for skips


class UnknownPatient(LookupError):
    """A cache has never had a patient. The argument is their place among those that were named."""


class Belongings(NamedTuple):
    """What an erasure removes."""

    patients: list[Patient]  #: who are yet to be remembered, each with the issuer that the cache knows
    rows: Booleans  #: for each row
    owners: dict[int, Patient]  #: of those rows that go with their patient
    files: Booleans  #: for each record of the file table


def parse_patients(given: Iterable[object]) -> list[Patient]:
    """Patients from their IDs, which may be written as in HL7: "ID^^^issuer"."""
    pairs = [str(name).strip().partition("^^^")[::2] for name in given]
    if not all(patient_id for patient_id, _ in pairs):
        raise SettingError("A Patient ID can't be empty. Erase images without one by their rows.")
    return [Patient(patient_id, issuer or None) for patient_id, issuer in dict.fromkeys(pairs)]


def find_belongings(snapshot: Snapshot, named: list[Patient], rows: ArrayLike | None) -> Belongings:
    """The belongings of some patients and rows. Raises for a patient whom the cache has never had."""
    owners: dict[int, Patient] = {}
    patients = []
    if named:
        index = snapshot.columns("patient_id", "issuer", "study_uid", "source", "path")
        erased = snapshot.tokens()
        hashes = snapshot.file_columns("patient")[0]
        for given in named:
            patient, own = _rows_of(snapshot, index, given)
            has_records = pc.any(pc.equal(hashes, pa.scalar(patient_hash(given.id), pa.uint64()))).as_py()
            is_known = has_records or erased.of_acquaintance(given.id) in erased.tokens
            if own.size or (is_known and not erased.has_patient(patient)):
                patients.append(patient)
                owners |= dict.fromkeys(own.tolist(), patient)
            elif not erased.has_patient(patient):
                raise UnknownPatient(named.index(given))
    chosen = np.zeros(snapshot.manifest.rows, bool)
    chosen[list(owners)] = True
    chosen[snapshot.check_range([] if rows is None else rows)] = True
    chosen &= ~snapshot.is_absent
    return Belongings(patients, chosen, owners, _files_of(snapshot, patients, chosen))


def _rows_of(snapshot: Snapshot, index: pa.Table, patient: Patient) -> tuple[Patient, NDArray[np.int64]]:
    """A patient with the issuer that their files name, and their rows."""
    has_id = pc.equal(index["patient_id"], patient.id)
    issuers = set(index["issuer"].filter(has_id).drop_null().unique().to_pylist())
    if len(issuers) > 1 and not patient.issuer:
        choices = " or ".join(repr(f"{patient.id}^^^{issuer}") for issuer in sorted(issuers))
        raise SettingError(printable(f"Several issuers have given the Patient ID {patient.id!r}. Name {choices}."))
    issuer = patient.issuer or next(iter(issuers), None)
    is_theirs = booleans(has_id)
    if issuers - {issuer}:
        is_theirs &= booleans(pc.equal(index["issuer"], issuer))
    is_nameless = booleans(index["patient_id"].is_null()) | (booleans(has_id) & booleans(index["issuer"].is_null()))
    if is_nameless.any():
        studies = index["study_uid"].filter(is_theirs).drop_null().unique()
        shared = index["study_uid"].filter(~is_theirs & ~is_nameless).unique()  # as careless anonymisers leave them
        in_study = booleans(pc.is_in(index["study_uid"], studies)) & ~booleans(pc.is_in(index["study_uid"], shared))
        is_theirs |= is_nameless & in_study
        is_theirs |= _are_named(snapshot, index, booleans(index["patient_id"].is_null()), patient)
    return Patient(patient.id, issuer), np.flatnonzero(is_theirs)


def _are_named(snapshot: Snapshot, table: pa.Table, among: Booleans, patient: Patient) -> Booleans:
    """Which of some records have a patient's ID in their paths, as whole words."""
    found = np.zeros(len(table), bool)
    if len(patient.id) >= SHORTEST_NAME and snapshot.manifest.withheld is None:
        roots = pa.array(snapshot.manifest.sources, pa.string())
        own = table.select(["source", "path"]).filter(among)
        paths = pc.binary_join_element_wise(pc.take(roots, own["source"]), own["path"], "/")
        found[among] = booleans(pc.match_substring_regex(paths, rf"(^|[^\pL\pN]){re.escape(patient.id)}($|[^\pL\pN])"))
    return found


def _files_of(snapshot: Snapshot, patients: list[Patient], rows: Booleans) -> Booleans:
    """Which records of the file table go with some patients and rows. A file with frames left keeps its record."""
    files = snapshot.file_columns("source", "path", "rows", "duplicate_of", "patient", "reason", "rules")
    stays = files_with_rows(files, ~rows & ~snapshot.is_absent)
    goes = files_with_rows(files, rows) & ~stays
    goes |= copies_of(files, goes)
    if not patients:
        return goes
    hashes = pa.array([patient_hash(patient.id) for patient in patients], pa.uint64())
    goes |= ~stays & booleans(pc.is_in(files["patient"], hashes))
    is_known = stays | booleans(files["patient"].is_valid()) | booleans(files["duplicate_of"].is_valid())
    # An earlier release didn't note whose a skipped DICOM file is, though its folder may be another patient's.
    is_dicom = ~booleans(pc.is_in(files["reason"], pa.array(_NO_HEADER)))
    goes |= ~is_known & is_dicom & (integers(files["rules"], missing=1) < ADDED_BY_RULES["patient"])
    for patient in patients:
        goes |= _are_named(snapshot, files, ~stays, patient)
    if (unknown := np.flatnonzero(~is_known & ~goes)).size:
        theirs = _folders(files.filter(goes))
        others = _folders(files.filter(is_known & ~goes))
        for place, file in zip(unknown.tolist(), files.take(unknown).to_pylist(), strict=True):
            goes[place] = not _lies_among_others(file["source"], file["path"], theirs, others)
    return goes


def _folders(files: pa.Table) -> set[tuple[int, str]]:
    """All folders and archives that some files lie in, each with its source. A source's own folder is ""."""
    nearest = pa.table({"source": files["source"], "path": pc.replace_substring_regex(files["path"], "[^/]*$", "")})
    distinct = nearest.group_by(["source", "path"], use_threads=False).aggregate([]).to_pydict()
    pairs = zip(distinct["source"], distinct["path"], strict=True)
    return {(source, folder) for source, path in pairs for folder in (*parents(path), "")}


def _lies_among_others(source: int, path: str, theirs: set[tuple[int, str]], others: set[tuple[int, str]]) -> bool:
    """Whether a file holds other patients' files, or the nearest folder with known files has only such."""
    if (source, path) in others:
        return True
    folders = ((source, folder) for folder in (path, *parents(path), ""))
    nearest = next((folder for folder in folders if folder in theirs or folder in others), None)
    return nearest is not None and nearest not in theirs


def with_named_patients(snapshot: Snapshot, index: pa.Table) -> pa.Table:
    """An index in which each row without a Patient ID has the one that its path names, as `erase` would take it.

    A pseudonymised copy has no paths, so this is how an erasure in it finds those rows.
    """
    nameless = np.flatnonzero(booleans(index["patient_id"].is_null()) & booleans(index["source"].is_valid()))
    if not nameless.size:
        return index
    known = set(snapshot.columns("patient_id")[0].unique().to_pylist())
    ids = index["patient_id"].to_pylist()
    for record in index.select(["row", "source", "path"]).take(nameless).to_pylist() if known - {None} else ():
        if len(found := names_in(f"{snapshot.manifest.sources[record['source']]}/{record['path']}") & known) == 1:
            ids[record["row"]] = found.pop()
    return with_columns(index, patient_id=ids)
