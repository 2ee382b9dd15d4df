"""The headers of a cache's source files, from which a SEG or a report takes its patient and its study."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import pydicom

from dicomprep import temporary
from dicomprep.attributes import standard_vr
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.sources.base import Access, FileKey
from dicomprep.sources.listing import find_files

#: The standard wants these, even if empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName"),
)
_CLOCKS = {"DA": pydicom.valuerep.DA, "TM": pydicom.valuerep.TM, "DT": pydicom.valuerep.DT}
_CHECKED_VRS = ("AS", "DS", "IS", *_CLOCKS)


def read_headers(cache: Cache, records: Iterable[Record], access: Access, what: str) -> dict[FileKey, pydicom.Dataset]:
    """The header of each file, in the order of some index records. Errors say that `what` needs them."""
    if cache.is_pseudonymised:
        raise DicomprepError(f"{what} needs its source images. Use the cache that this copy was made from.")
    wanted = {(record["source"], record["path"]): record for record in records}
    found = {}
    with temporary.Folder() as scratch:
        for file in find_files(wanted, cache.sources, replace(access, scratch=scratch), Limits()):
            try:
                with blaming_the_file(), file.open() as stream:
                    found[file.key] = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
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
        _empty_invalid_values(header)
    return {key: found[key] for key in wanted}


def _empty_invalid_values(image: pydicom.Dataset) -> None:
    """Anonymisers write such as *** for dates and numbers, which a new file would inherit."""
    for tag in [tag for tag in image.keys() if standard_vr(tag) in _CHECKED_VRS]:  # noqa: SIM118
        vr = standard_vr(tag)
        try:
            with warnings.catch_warnings(action="ignore"):
                value = image[tag].value
            if value and vr in _CLOCKS:
                _CLOCKS[vr](str(value))
            elif isinstance(value, str) and value:
                pydicom.valuerep.validate_value(vr, value, pydicom.config.RAISE)
        except ValueError:
            image[tag] = pydicom.DataElement(tag, vr, None)
    if image.PatientSex not in ("M", "F", "O"):
        image.PatientSex = None
