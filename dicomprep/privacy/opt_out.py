"""An opt-out list: a file with a Patient ID on each line, or a table with a column of them.

Most of its IDs may be in no cache, so an ID that was misread would pass unnoticed, and its patient would stay. Whatever
looks like that is therefore an error.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NoReturn

from dicomprep.cache.erasures import ISSUED_BY, Erasures, Patient, plain_spelling
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.lists import COMMENT, check_not_rounded, read_lines, unquoted, visible
from dicomprep.privacy.patient_data import IdFinder
from dicomprep.tables import read_table
from dicomprep.text import plain_name, printable

_ID_COLUMNS = ("patientid", "mrn")  # as `plain_name` spells them
_ISSUER_COLUMNS = ("issuerofpatientid", "issuer")
_SOLE_HEADINGS = {*_ID_COLUMNS, "patientids", "patient", "patients", "id", "ids"}
_DATE = re.compile(r"(19|20)\d\d-?(0\d|1[0-2])(-?[0-3]\d)?")


class Listed(NamedTuple):
    """One entry of an opt-out list."""

    patient: Patient
    place: str  #: the file and the line, for messages
    is_exact: bool  #: it is written with "^^^", by which the user says that it is spelled right
    has_heading: bool  #: a heading says that it is an ID


class OptOutList(NamedTuple):
    """A parsed opt-out list: its entries, and the lines that they came from."""

    entries: list[Listed]
    lines: dict[str, list[str]]  #: the values on each line, without comments, by the place


def read_opt_out(path: PathLike, encoding: str | None = None) -> OptOutList:
    """Read an opt-out list from a text file or a table."""
    path = Path(path).expanduser()
    lines = {f"{path}, line {line.number}": line.values for line in read_lines(path, encoding)}
    if not lines:
        raise SettingError(f"{path} is empty, as after a failed export. A list of nobody needs the line PatientID.")
    entries = []
    for place, cells in lines.items():
        if len(cells) > 1 and set(map(plain_name, cells)) & set(_ID_COLUMNS):
            above = dict(islice(lines.items(), list(lines).index(place)))
            entries = [*_of_lines(above, has_heading=True), *_of_table(path, encoding)]
            break
    else:
        entries = list(_of_lines(lines, has_heading=any(map(_is_heading, lines.values()))))
    return OptOutList(entries, lines)


def _is_heading(cells: list[str]) -> bool:
    return len(cells) == 1 and plain_name(cells[0]) in _SOLE_HEADINGS


def _of_lines(lines: dict[str, list[str]], has_heading: bool) -> Iterator[Listed]:
    """Parse lines that hold one Patient ID each.

    Above a heading, a line with several words or without a digit is skipped as a title.
    """
    is_above_heading = has_heading
    for place, cells in lines.items():
        text = " ".join(cells)
        words = text.split()
        is_title = not re.search(r"\d", text) or (len(words) > 1 and not "".join(words).isdecimal())
        if _is_heading(cells):
            is_above_heading = False
        elif is_above_heading and is_title:
            continue
        elif len(cells) > 1:
            raise SettingError(
                f"{place}: there are {len(cells)} values. Put one ID on each line, or give the table a header in which "
                "the column of IDs is called PatientID."
            )
        else:
            yield _entry(cells[0], "", place, has_heading)


def _of_table(path: Path, encoding: str | None) -> Iterator[Listed]:
    table = read_table(path, [*_ID_COLUMNS, *_ISSUER_COLUMNS], encoding, alone=True)
    if all(map(table.has, _ID_COLUMNS)):
        raise SettingError(f"{path} has both a column PatientID and one MRN. Delete the one that isn't in the images.")
    ids = table.column(next(filter(table.has, _ID_COLUMNS), "PatientID"))
    issuer_column = next(filter(table.has, _ISSUER_COLUMNS), None)
    issuers = table.column(issuer_column) if issuer_column else [""] * len(ids)
    for record, (text, issuer) in enumerate(zip(ids, issuers, strict=True)):
        cells = table.records[record][1]
        if set(map(plain_name, cells)) & set(_ID_COLUMNS):
            raise SettingError(f"{table.at(record)}: another table begins, with other columns. Apply it by itself.")
        if not COMMENT.fullmatch(cells[0]):
            yield _entry(visible(text), visible(issuer), table.at(record), has_heading=True)


def _entry(text: str, issuer: str, place: str, has_heading: bool) -> Listed:
    text = unquoted(text)
    is_exact = ISSUED_BY in text
    patient = Patient.parse(text)
    if not patient.id:
        raise SettingError(f"{place}: the Patient ID is missing.")
    if not is_exact:
        check_not_rounded(patient.id, place)
    return Listed(Patient(patient.id, patient.issuer or issuer or None), place, is_exact, has_heading)


def check_against_cache(listed: OptOutList, cached: Mapping[str, set[str]], erased: Erasures) -> None:
    """Raise if an opt-out list may mean a cached patient whom it wouldn't erase, or has an entry that is no ID.

    Args:
        listed: The list.
        cached: The IDs that the cache has, each with the issuers that its files name.
        erased: The tokens of earlier erasures and opt-outs. An ID that matches one exactly counts as spelled right.
    """
    staying = cached.keys() - {entry.patient.id for entry in listed.entries}
    by_spelling = {plain_spelling(patient_id): patient_id for patient_id in staying}
    confirmed = set()
    for entry in listed.entries:
        patient_id, issuer = entry.patient
        if (
            issuer
            and cached.get(patient_id)
            and issuer not in cached[patient_id]
            and not erased.matching(entry.patient)
        ):
            _refuse(
                entry.place,
                f"the cache has the ID {patient_id!r} from {min(cached[patient_id])!r}, not from {issuer!r}. If that "
                "is meant, write it so. If it is somebody else, take the line out.",
            )
        if patient_id in cached or entry.is_exact or erased.matching(entry.patient):
            confirmed.add(patient_id)
            continue
        words = patient_id.split()
        if near := [by_spelling[text] for text in map(plain_spelling, [patient_id, *words]) if text in by_spelling]:
            _refuse(
                entry.place,
                f"the cache has no patient {patient_id!r}, but it has {near[0]!r}. If that is meant, write it so; a "
                f"spreadsheet drops leading zeros. If it is somebody else, write {patient_id}{ISSUED_BY} instead.",
            )
        if len(words) > 1 and not entry.has_heading and not "".join(words).isdecimal():
            _refuse(
                entry.place, f"{patient_id[:64]!r} has several words. Put one ID on each line, under a line PatientID."
            )
    finder = IdFinder(staying, cached)
    for place, cells in listed.lines.items():
        others = [cell for cell in cells if Patient.parse(cell).id not in confirmed]
        if found := finder.ids_in("\n".join(others)):
            _refuse(
                place,
                f"this line names the cached patient {min(found)!r}, but not as its ID. If they are meant, give them a "
                f"line of their own. If not, take that out, or end the line's ID with {ISSUED_BY}.",
            )


def check_paths(listed: OptOutList, by_path_alone: set[str]) -> None:
    """Raise if a listed ID looks like a date and occurs only in paths, which may just have a folder for each day."""
    for (patient_id, _), place, is_exact, _ in listed.entries:
        if patient_id in by_path_alone and _DATE.fullmatch(patient_id) and not is_exact:
            _refuse(
                place,
                f"no header has the ID {patient_id}, but the paths of images without an ID do, perhaps as a date. To "
                f"erase those images, write {patient_id}{ISSUED_BY}. To spare them, take the line out.",
            )


def _refuse(place: str, problem: str) -> NoReturn:
    raise SettingError(printable(f"{place}: {problem} Nothing was erased."))
