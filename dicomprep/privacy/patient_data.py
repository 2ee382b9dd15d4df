"""Finding the data of some patients or rows in a cache: their index rows, and the records of their files.

A row is theirs only on evidence. The record of a file without rows goes unless it is shown to be somebody else's, since
it holds nothing that the next ingest can't find out again.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from dicomprep.arrays import Booleans
from dicomprep.cache.erasures import SHORTEST_NAME, Patient, name_in_paths, names_in, patient_hash
from dicomprep.cache.parquet import ADDED_BY_RULES, booleans, copies_of, files_with_rows, integers, with_columns
from dicomprep.cache.reader import Cache
from dicomprep.cache.snapshot import Snapshot
from dicomprep.errors import SettingError
from dicomprep.sources.listing import parents
from dicomprep.text import printable

_NO_HEADER = ["archive", "not-dicom", "other-format", "litter", "link", "empty"]  # reasons for skips


class PatientData(NamedTuple):
    """The patients, rows and file records that an erasure removes from a cache."""

    patients: list[Patient]  #: those to record as erased, each with the issuer that the cache knows
    strangers: list[Patient]  #: the named patients whom the cache has never had
    rows: Booleans  #: for each row, whether it is erased
    owners: dict[int, Patient]  #: the patient of each row that is erased with its patient
    files: Booleans  #: for each record of the file table, whether it is erased


def find_patient_data(snapshot: Snapshot, named: list[Patient], rows: ArrayLike | None) -> PatientData:
    """Find the rows and file records to erase for some patients and rows.

    It takes one pass over the tables, however many patients and rows are named.
    """
    owners: dict[int, Patient] = {}
    patients = []
    strangers = []
    if named:
        erased = snapshot.tokens()
        with_records = set(snapshot.file_columns("patient")[0].unique().to_pylist())
        for given, (patient, theirs) in zip(named, _rows_of(snapshot, named), strict=True):
            is_known = patient_hash(given.id) in with_records or erased.of_acquaintance(given.id) in erased.tokens
            was_erased = erased.has_patient(patient)
            if not theirs and not is_known and not was_erased:
                strangers.append(given)
            if theirs or not was_erased or erased.of_name(patient.id) not in erased.tokens:  # 0.2.0 kept no name
                patients.append(patient)
                owners |= dict.fromkeys(theirs, patient)
    chosen = np.zeros(snapshot.manifest.rows, bool)
    chosen[list(owners)] = True
    chosen[snapshot.check_range([] if rows is None else rows)] = True
    chosen &= ~snapshot.is_absent
    return PatientData(list(dict.fromkeys(patients)), strangers, chosen, owners, _files_of(snapshot, patients, chosen))


def _rows_of(snapshot: Snapshot, named: list[Patient]) -> Iterator[tuple[Patient, list[int]]]:
    """Yield each named patient, completed with the issuer that their files give, together with their rows."""
    index = snapshot.columns("row", "patient_id", "issuer", "study_uid")
    has_id = booleans(pc.is_in(index["patient_id"], pa.array([patient.id for patient in named], pa.string())))
    by_id = defaultdict(list)
    for record in index.filter(has_id).to_pylist():
        by_id[record["patient_id"]].append(record)
    is_nameless = booleans(index["patient_id"].is_null()) & ~snapshot.is_absent
    studies = _studies(index, has_id, is_nameless)
    by_path = defaultdict(list)
    for row, ids in _named_by_paths(snapshot, snapshot.columns, is_nameless, named):
        for patient_id in ids:
            by_path[patient_id].append(row)
    for given in named:
        records = by_id.get(given.id, [])
        issuers = {record["issuer"] for record in records} - {None}
        if len(issuers) > 1 and not given.issuer:
            choices = " or ".join(repr(str(Patient(given.id, issuer))) for issuer in sorted(issuers))
            raise SettingError(printable(f"Several issuers have given the Patient ID {given.id!r}. Name {choices}."))
        patient = Patient(given.id, given.issuer or next(iter(issuers), None))
        if issuers - {patient.issuer}:
            records = [record for record in records if record["issuer"] == patient.issuer]
        rows = [record["row"] for record in records] + by_path[given.id]
        for uid in {record["study_uid"] for record in records} & studies.keys():
            # Careless anonymisers give many patients one study UID.
            if all(not name.id or name in (patient, Patient(given.id)) for name in studies[uid]):
                rows += [row for theirs in studies[uid].values() for row in theirs]
        yield patient, rows


def _studies(index: pa.Table, has_id: Booleans, is_nameless: Booleans) -> dict[str, dict[Patient, list[int]]]:
    """Find those studies of some patients in which a row lacks the Patient ID or the issuer.

    Returns the rows of each such study, grouped by the patient that each row names.
    """
    is_vague = is_nameless | (has_id & booleans(index["issuer"].is_null()))
    theirs, vague = (index["study_uid"].filter(chosen).drop_null().unique() for chosen in (has_id, is_vague))
    studies: dict[str, dict[Patient, list[int]]] = defaultdict(lambda: defaultdict(list))
    for record in index.filter(pc.is_in(index["study_uid"], theirs.filter(pc.is_in(theirs, vague)))).to_pylist():
        studies[record["study_uid"]][Patient(record["patient_id"], record["issuer"])].append(record["row"])
    return studies


def _named_by_paths(
    snapshot: Snapshot, columns: Callable[..., pa.Table], among: Booleans, named: list[Patient]
) -> Iterator[tuple[int, set[str]]]:
    """Yield the position of each index or file record whose path contains a named patient's ID, with the IDs found."""
    if snapshot.manifest.withheld is not None or not among.any():
        return
    cached = set(snapshot.columns("patient_id")[0].unique().drop_null().to_pylist())
    finder = IdFinder({patient.id for patient in named}, cached)
    records = columns("source", "path").filter(among).to_pylist()
    for place, record in zip(np.flatnonzero(among).tolist(), records, strict=True):
        if found := finder.ids_in(f"{snapshot.manifest.sources[record['source']]}/{record['path']}"):
            yield place, found


class IdFinder:
    """Finds Patient IDs in paths and other texts, as whole words and in any case.

    Args:
        wanted: The IDs to look for.
        cached: All IDs of the cache. A text that spells one of these exactly doesn't name another.
    """

    def __init__(self, wanted: Iterable[str], cached: Collection[str]) -> None:
        self._cached = cached
        self._by_name = defaultdict(set)
        for patient_id in wanted:
            if len(name := name_in_paths(patient_id)) >= SHORTEST_NAME:
                self._by_name[name].add(patient_id)
        self._lengths = set(map(len, self._by_name))

    def ids_in(self, text: str) -> set[str]:
        """The wanted Patient IDs that occur in a text."""
        found = set()
        for name in names_in(text, self._lengths) if self._lengths else ():
            ids = self._by_name.get(name.lower(), set())
            found |= ids & {name} if name in self._cached else ids
        return found


def _files_of(snapshot: Snapshot, patients: list[Patient], rows: Booleans) -> Booleans:
    """Select the records of the file table to erase with some patients and rows.

    A file keeps its record if any of its frames remain.
    """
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
    goes[[place for place, _ in _named_by_paths(snapshot, snapshot.file_columns, ~stays & ~goes, patients)]] = True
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
    """Whether a file of unknown patient can be attributed to other patients than the erased ones.

    That is so if it contains other patients' files, or if the nearest folder with known files has only theirs.
    """
    if (source, path) in others:
        return True
    folders = ((source, folder) for folder in (path, *parents(path), ""))
    nearest = next((folder for folder in folders if folder in theirs or folder in others), None)
    return nearest is not None and nearest not in theirs


def with_named_patients(cache: Cache) -> pa.Table:
    """A cache's index, with missing Patient IDs filled in from the rows' paths, matched as `erase` matches them.

    A pseudonymised copy has no paths, so this is how an erasure in it finds those rows.
    """
    index = cache.index
    nameless = np.flatnonzero(booleans(index["patient_id"].is_null()) & ~cache.is_absent())
    known = set(index["patient_id"].unique().drop_null().to_pylist()) if nameless.size else set()
    if not known:
        return index
    finder = IdFinder(known, known)
    sources = cache.sources
    ids = index["patient_id"].to_pylist()
    for record in index.select(["row", "source", "path"]).take(nameless).to_pylist():
        if len(found := finder.ids_in(f"{sources[record['source']]}/{record['path']}")) == 1:
            ids[record["row"]] = found.pop()
    return with_columns(index, patient_id=ids)
