"""What the tests' servers hold, and how they match a query (PS3.4 C.2.2.2), in either protocol."""

import fnmatch
import io
from dataclasses import dataclass

import numpy as np
import pydicom

from tests.builders import column, ct_slice
from tests.common import noise

UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
TOLD = ("PatientID", "StudyDate", "AccessionNumber", UIDS[0]), ("Modality", UIDS[1]), ("SOPClassUID", UIDS[2])


def series(study, slices=3, number=1, first=0, **elements):
    """The files of a CT series. Each study has a patient and a day of its own."""
    usual = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "PatientID": f"P{study:03d}",
        "StudyDate": f"{2000 + study}0131",
        "AccessionNumber": f"A{study}",
        "StudyInstanceUID": f"1.{study}",
        "SeriesInstanceUID": f"1.{study}.{number}",
        "FrameOfReferenceUID": f"3.{study}",
    }
    uids = {z: f"1.{study}.{number}.{z}" for z in range(first, first + slices)}
    return [
        ct_slice(noise([study, number, z], (12, 16)), z, **{"SOPInstanceUID": uid} | usual | elements)
        for z, uid in uids.items()
    ]


def cached_uids(cache):
    return sorted(np.array(column(cache, "sop_uid"))[cache.rows].tolist()) if len(cache) else []


@dataclass
class Profile:
    """How a server answers. The defaults are those of one that does all that the standard allows."""

    page: int | None = None  #: results in an answer, unless the client sets a limit
    highest_limit: int | None = None  #: above which it answers 400
    cut: int | None = None  #: no offset gets past this, and nothing says so
    too_many: int | None = None  #: a search with more results is refused
    warns: bool = False  #: of further pages
    has_offset: bool = True
    newest_first: bool = False
    shuffles: bool = False  #: the results of each request
    wildcards: bool = True
    relational: bool = True  #: it finds series and instances without their study
    ignored: tuple = ()  #: keys
    refused: tuple = ()  #: keys
    untold: tuple = ()  #: attributes that it doesn't return
    miscounts: int = 0  #: is added to each series' number of instances
    nothing: int = 204  #: the status of a search without results
    whole_series: bool = True
    multipart: bool = True  #: of single instances


_COUNTS = ("NumberOfStudyRelatedSeries", "NumberOfStudyRelatedInstances", "NumberOfSeriesRelatedInstances")
#: After the conformance statements, with smaller pages and limits so that a few files reach them.
PROFILES = {
    "plain": Profile(),
    "dcm4chee": Profile(too_many=7, page=4, warns=True),
    "azure": Profile(page=4, highest_limit=200, newest_first=True, wildcards=False, untold=_COUNTS[:1]),
    "google": Profile(page=4, wildcards=False, untold=_COUNTS),
    "aws": Profile(page=4, cut=10_000, newest_first=True, relational=False, whole_series=False, multipart=False),
    "the least": Profile(wildcards=False, relational=False, untold=(*_COUNTS, "SOPClassUID")),
}


class Holdings:
    """Some files, each with the values that a search tells. `files` goes by SOP Instance UID."""

    def __init__(self, files=()):
        self.files = {}
        self.sent = []  # the UIDs of the files
        self.stored = []
        self.profile = Profile()
        self.add(files)

    def add(self, files):
        for data in files:
            header = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
            values = {name: str(header.get(name) or "") for names in TOLD for name in names}
            is_shared = values[UIDS[0]] != self.files.get(header.SOPInstanceUID, [values])[0][UIDS[0]]
            self.files[header.SOPInstanceUID + "'" * is_shared] = values, data

    def store(self, data):
        self.stored.append(pydicom.dcmread(io.BytesIO(data)))
        self.add([data])

    def delete(self, start):
        """Delete the instance with a UID, or those whose UIDs go on from it."""
        self.files = {uid: file for uid, file in self.files.items() if not f"{uid}.".startswith(f"{start}.")}

    def within(self, uids):
        return [file for file in list(self.files.values()) if uids.items() <= file[0].items()]

    def find(self, level, query):
        """The results at a level, which counts from 0 for studies."""
        profile = self.profile
        told = [name for names in TOLD[: level + 1] for name in names]
        keys = [key for key in query if key in told and query[key] and key not in profile.ignored]
        groups = {}
        for values, _ in list(self.files.values()):
            if all(self._matches(values[key], key, query[key]) for key in keys):
                groups.setdefault(values[UIDS[level]], []).append(values)
        results = []
        for group in groups.values():
            result = {name: group[0][name] for name in told}
            if level == 0:
                result |= {_COUNTS[0]: len({values[UIDS[1]] for values in group}), _COUNTS[1]: len(group)}
            if level == 1:
                result[_COUNTS[2]] = len(group) + profile.miscounts
            results.append({name: value for name, value in result.items() if value and name not in profile.untold})
        return results[::-1] if profile.newest_first else results

    def _matches(self, value, key, pattern):
        if key == "StudyDate":
            low, high = (pattern.split("-") * 2)[:2]
            return bool(value) and low <= value <= (high or "9")
        return fnmatch.fnmatchcase(value, pattern.replace("[", "[[]")) if self.profile.wildcards else value == pattern
