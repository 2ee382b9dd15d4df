"""An opt-out list: a file with a Patient ID on each line, or a table with a column of them.

Most of its IDs may be in no cache, so an ID that was misread would pass unnoticed, and its patient would stay. Whatever
looks like that is therefore an error.
"""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dicomprep.cache.erasures import ISSUED_BY, Erasures, Patient, plain_spelling
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.labels.tables import plain_name, read_table
from dicomprep.text import printable, read_text

_ID_COLUMNS = ("patientid", "mrn")  # as `plain_name` spells them, the likeliest first
_ISSUER_COLUMNS = ("issuerofpatientid", "issuer")
_SOLE_HEADINGS = {*_ID_COLUMNS, "patientids", "patient", "patients", "id", "ids"}
_COMMENT = re.compile(r"(^|\s)#(\s.*|#.*)?$")
_ROUNDED = re.compile(r"\d[.,]\d+E\+?\d+|\dE\+\d+", re.IGNORECASE)  # as a spreadsheet shows a long number


class Listed(NamedTuple):
    """One entry of a list."""

    patient: Patient
    place: str  #: the file and the line, for messages
    is_exact: bool  #: it is written with "^^^", by which the user says that it is spelled right
    has_heading: bool  #: a heading says that it is an ID


def read_opt_out(path: PathLike, encoding: str | None = None) -> list[Listed]:
    """The entries of a list."""
    path = Path(path).expanduser()
    texts = (_COMMENT.sub("", line) for line in read_text(path, encoding).split("\n"))
    lines = [(number, cells) for number, text in enumerate(texts, 1) if (cells := _cells(text))]
    if any(len(cells) > 1 and set(map(plain_name, cells)) & set(_ID_COLUMNS) for _, cells in lines):
        return list(_of_table(path, encoding))
    headings = [number for number, cells in lines if len(cells) == 1 and plain_name(cells[0]) in _SOLE_HEADINGS]
    listed = []
    for number, cells in lines:
        # Above the heading there may be a title, which has several words. A single one may be another list's ID.
        is_title = bool(headings) and number < headings[0] and len(" ".join(cells).split()) > 1
        if number in headings or is_title:
            continue
        if len(cells) > 1:
            raise SettingError(
                f"{path}, line {number}: there are {len(cells)} values. Put one ID on each line, or give the table a "
                "header in which the column of IDs is called PatientID."
            )
        listed.append(_entry(cells[0], "", f"{path}, line {number}", bool(headings)))
    return listed


def _cells(line: str) -> list[str]:
    """The values on a line that aren't empty, whichever of the usual characters parts them."""
    parsed = [next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True), []) for delimiter in ",;\t|"]
    cells: list[str] = max(parsed, key=len)
    return [cell for cell in map(_visible, cells) if cell]


def _visible(cell: str) -> str:
    """A cell without padding, and without the invisible marks that come along from web pages."""
    return cell.strip() if cell.isascii() else "".join(c for c in cell if unicodedata.category(c) != "Cf").strip()


def _of_table(path: Path, encoding: str | None) -> Iterator[Listed]:
    table = read_table(path, [*_ID_COLUMNS, *_ISSUER_COLUMNS], encoding, alone=True)
    ids = table.column(next(filter(table.has, _ID_COLUMNS), "PatientID"))
    issuer_column = next(filter(table.has, _ISSUER_COLUMNS), None)
    issuers = table.column(issuer_column) if issuer_column else [""] * len(ids)
    for record, (text, issuer) in enumerate(zip(ids, issuers, strict=True)):
        if not _COMMENT.fullmatch(table.records[record][1][0]):
            yield _entry(_visible(text), _visible(issuer), table.at(record), has_heading=True)


def _entry(text: str, issuer: str, place: str, has_heading: bool) -> Listed:
    text = re.sub(r"""^="(.*)"$|^'(.*?)'?$""", r"\1\2", text)  # how spreadsheets keep 007 as text
    is_exact = ISSUED_BY in text
    if not is_exact:
        text = re.sub(r"^(\d+)\.0$", r"\1", text)  # how pandas saves a column of numbers that has gaps
    patient = Patient.parse(text)
    if not patient.id:
        raise SettingError(f"{place}: the Patient ID is missing.")
    if _ROUNDED.fullmatch(patient.id) and not is_exact:
        raise SettingError(f"{place}: a spreadsheet has rounded the ID to {patient.id}. Save that column as text.")
    return Listed(Patient(patient.id, patient.issuer or issuer or None), place, is_exact, has_heading)


def check_spellings(listed: list[Listed], cached: Collection[str], erased: Erasures) -> None:
    """Raise if an entry is no cached patient's ID, but may be meant for one, or seems to be more than an ID.

    Args:
        listed: The entries.
        cached: The IDs that the cache has.
        erased: Those whom it has erased or kept out before, under just this spelling, raise no doubt.
    """
    unknown = [entry for entry in listed if entry.patient.id not in cached and not entry.is_exact]
    unknown = [entry for entry in unknown if not erased.matching(entry.patient)]
    staying = set(cached) - {entry.patient.id for entry in listed} if unknown else set()
    by_spelling = {plain_spelling(patient_id): patient_id for patient_id in staying}
    for (patient_id, _), place, _, has_heading in unknown:
        words = patient_id.split()
        near = [by_spelling[text] for text in map(plain_spelling, [patient_id, *words]) if text in by_spelling]
        if near:
            raise SettingError(
                printable(
                    f"{place}: the cache has no patient {patient_id!r}, but it has {near[0]!r}. If that is meant, "
                    "write it so; a spreadsheet drops leading zeros. If it is somebody else, write "
                    f"{patient_id}{ISSUED_BY} instead. Nothing was erased."
                )
            )
        if len(words) > 1 and not has_heading and not "".join(words).isdecimal():
            raise SettingError(
                printable(f"{place}: {patient_id[:64]!r} has several words. ")
                + "Put one ID on each line, under a line that says PatientID. Nothing was erased."
            )
