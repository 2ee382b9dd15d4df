"""The standard's names for tags, UIDs and character sets."""

import re
from functools import cache

from pydicom import charset, config, datadict, uid, valuerep

from dicomprep.errors import SettingError, suggest

#: The `struct` codes of the VRs that hold binary numbers.
BINARY = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d", "UV": "Q", "SV": "q"}


@cache
def tag_for(name: str) -> int:
    """The tag of a keyword such as "PatientSex", in any case, or of a number such as "0010,0040"."""
    if (tag := datadict.tag_for_keyword(name)) is not None and name:
        return tag
    digits = name.strip("() ").replace(",", "").replace(" ", "")
    if len(digits) == 8 and all(c in "0123456789abcdefABCDEF" for c in digits):
        return int(digits, 16)
    for keyword, tag in datadict.keyword_dict.items():
        if keyword and keyword.lower() == digits.lower():
            return tag
    raise SettingError(f"{name!r} is no DICOM keyword. {suggest(name, datadict.keyword_dict)}".strip())


def keyword_for(name: str) -> str:
    """The standard spelling of what `tag_for` accepts."""
    tag = tag_for(name)
    return datadict.keyword_for_tag(tag) or f"{tag >> 16:04X},{tag & 0xFFFF:04X}"


def uid_name(value: str) -> str:
    """The standard's name for a UID, or the UID itself."""
    return uid.UID(value, config.IGNORE).name


@cache
def standard_vr(tag: int) -> str:
    return datadict.dictionary_VR(tag)[:2] if datadict.dictionary_has_tag(tag) else "UN"


def decode_text(data: bytes, character_set: str) -> str:
    """A text value, by its data set's Specific Character Set. An unknown set is taken as Latin-1."""
    names = [re.sub(r"^ISO.IR.", "ISO_IR ", name.strip()) for name in character_set.split("\\")]
    names = [re.sub(r"^ISO.2022.IR.", "ISO 2022 IR ", name) for name in names]
    encodings = [charset.python_encoding.get(name, "latin_1") for name in names]
    if b"\x1b" not in data:
        return data.decode(encodings[0], errors="replace")
    return charset.decode_bytes(data, encodings, valuerep.TEXT_VR_DELIMS)
