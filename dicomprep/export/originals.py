"""The headers from which a SEG or a report takes its patient and its study, and texts that fit into a new one."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace

import pydicom
from pydicom import charset, valuerep
from pydicom.errors import BytesLengthException
from pydicom.tag import BaseTag, Tag

from dicomprep import temporary
from dicomprep.attributes import standard_vr
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.sources.base import Access, FileKey
from dicomprep.sources.listing import find_files
from dicomprep.text import printable

#: The standard wants these, even if empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName"),
)
#: A new file has a character set of its own. The groups of each frame are many, and the index has their geometry.
_NOT_COPIED = {Tag("SpecificCharacterSet"), Tag("PerFrameFunctionalGroupsSequence")}
#: A PACS files a new instance by these, so they are copied even if they are too long.
_FILED_BY = ("PatientID", "IssuerOfPatientID", "AccessionNumber")
_LONGEST = {"SH": 16, "LO": 64, "ST": 1024, "LT": 10240}  # characters, by PS3.5 table 6.2-1
_CLOCKS = {"DA": valuerep.DA, "TM": valuerep.TM, "DT": valuerep.DT}
_OLD_SEPARATORS = {"DA": ".", "TM": ":"}  # ACR-NEMA wrote 1997.04.24 and 14:04:38
_NUMBERS = ("AS", "DS", "IS")
#: What pydicom raises for a value that it can't convert.
_INVALID = (ValueError, TypeError, OverflowError, OSError, NotImplementedError, AttributeError, BytesLengthException)
_LATIN_9 = "iso8859_15"
_TO_LATIN_9 = b"\x1b-b"  # PS3.3 table C.12-3
_TO_GB_2312 = "\x1b$)A"  # PS3.3 table C.12-4


def read_headers(cache: Cache, records: Iterable[Record], access: Access, what: str) -> dict[FileKey, pydicom.Dataset]:
    """The header of each file, in the order of some index records. Errors say that `what` needs them.

    The headers are for copying from. All their text is decoded, so they state no character set. Invalid dates and
    numbers are empty, and so are texts that are too long, but for those by which a PACS files a study. Private elements
    and the groups of single frames are left out.
    """
    if cache.is_pseudonymised:
        raise DicomprepError(f"{what} needs its source images. Use the cache that this copy was made from.")
    wanted = {(record["source"], record["path"]): record for record in records}
    found = {}
    with temporary.Folder() as scratch:
        for file in find_files(wanted, cache.sources, replace(access, scratch=scratch), Limits()):
            try:
                with blaming_the_file(), file.open() as stream, warnings.catch_warnings(action="ignore"):
                    original = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
                    found[file.key] = _for_copying(original, [charset.default_encoding])
            except Skip as skip:
                raise DicomprepError(
                    f"{what} needs its source images, but {file.path!r} can't be read: {skip}."
                ) from skip
    for key, record in wanted.items():
        header = found.get(key)
        if header is None or header.get("SOPInstanceUID") != record["sop_uid"]:
            raise DicomprepError(f"{what} needs its source images, but {record['path']!r} is gone or has changed.")
        for keyword in _MAY_BE_EMPTY:
            header.setdefault(keyword, None)
        if header.PatientSex not in ("M", "F", "O"):
            header.PatientSex = None
        _empty_long_texts(header)
    return {key: found[key] for key in wanted}


def long_string(text: str) -> str:
    """A text cut to what the VR LO holds. Some programs count its bytes, and not its characters."""
    data = printable(text).replace("\\", "/").encode()
    return data[: _LONGEST["LO"]].decode(errors="ignore").strip() or "unnamed"


def _empty_long_texts(header: pydicom.Dataset) -> None:
    """Empty the values that are too long for their VR, as a Study ID often is. A part of one could be another's ID."""
    for element in header:
        is_limited = element.VR in _LONGEST and element.keyword not in _FILED_BY
        if is_limited and isinstance(element.value, str) and len(element.value) > _LONGEST[element.VR]:
            element.clear()


def _for_copying(original: pydicom.Dataset, encodings: list[str]) -> pydicom.Dataset:
    """A header or a sequence item whose elements can go into a new file, whatever that file's character set.

    pydicom decodes an element only when it is looked at, and writes all others as the bytes that it has read.

    Args:
        original: As it was read.
        encodings: Those of the data set around it. An item may state its own (PS3.5 7.5.3).
    """
    if stated := original.get("SpecificCharacterSet"):
        names = [stated] if isinstance(stated, str) else list(stated)
        encodings = charset.convert_encodings([_LATIN_9 if name.endswith("IR 203") else name for name in names])
    copy = pydicom.Dataset()
    for tag in list(original.keys()):
        if tag.is_private or tag in _NOT_COPIED:
            continue
        try:
            copy.add(_decoded(original, tag, encodings))
        except _INVALID:  # anonymisers write such as *** for dates and numbers
            copy.add_new(tag, standard_vr(tag), None)
    return copy


def _decoded(original: pydicom.Dataset, tag: BaseTag, encodings: list[str]) -> pydicom.DataElement:
    """One element with its text decoded, at any depth. Raises one of `_INVALID` for an invalid date or number."""
    raw = original.get_item(tag)
    vr = standard_vr(tag) if raw.VR in (None, "UN") else str(raw.VR)
    if vr in valuerep.CUSTOMIZABLE_CHARSET_VR and isinstance(raw.value, bytes):
        text = _text(raw.value, encodings, valuerep.PN_DELIMS if vr == "PN" else valuerep.TEXT_VR_DELIMS)
        return pydicom.DataElement(tag, vr, text, validation_mode=pydicom.config.IGNORE)
    element = original[tag]
    if element.VR == "SQ":
        return pydicom.DataElement(tag, "SQ", [_for_copying(item, encodings) for item in element.value])
    if vr in _OLD_SEPARATORS and isinstance(element.value, str):
        element = pydicom.DataElement(tag, vr, element.value.replace(_OLD_SEPARATORS[vr], ""))
    for value in filter(None, element.value if element.VM > 1 else [element.value]):
        if vr in _CLOCKS:
            _CLOCKS[vr](str(value))
        elif vr in _NUMBERS and isinstance(value, str):
            valuerep.validate_value(vr, value, pydicom.config.RAISE)
    return element


def _text(data: bytes, encodings: list[str], delimiters: set[int]) -> str:
    """A text value (PS3.5 6.1). pydicom lacks Latin-9, and leaves the escape sequence of GB 2312 in the text."""
    text = ""
    for part in re.split(b"(?=\x1b)", data.rstrip(b" \0")):
        if part.startswith(_TO_LATIN_9):
            text += part.removeprefix(_TO_LATIN_9).decode(_LATIN_9)
        else:
            text += charset.decode_bytes(part, encodings, delimiters).removeprefix(_TO_GB_2312)
    return text
