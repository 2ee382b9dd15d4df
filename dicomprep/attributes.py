"""DICOM's data dictionary (PS3.6): the keywords, tags and value representations of attributes."""

from functools import cache

from pydicom import datadict

from dicomprep.checks import suggest
from dicomprep.errors import SettingError

_CODE_SEQUENCES = ("AnatomicRegionSequence", "PrimaryAnatomicStructureSequence", "ContrastBolusAgentSequence")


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


@cache
def standard_vr(tag: int) -> str:
    """The value representation of a tag, such as "DA" for a date."""
    return datadict.dictionary_VR(tag)[:2] if datadict.dictionary_has_tag(tag) else "UN"


def text_keyword(name: str) -> str:
    """The keyword of an attribute that can be shown as text. Raises for any other."""
    keyword = keyword_for(name)
    vr = standard_vr(tag_for(keyword))
    if vr.startswith("O") or (vr == "SQ" and not keyword.endswith("CodeSequence") and keyword not in _CODE_SEQUENCES):
        raise SettingError(f"{keyword} holds neither text, numbers nor codes, so it can't be a column or a filter.")
    return keyword
