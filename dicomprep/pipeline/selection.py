"""Which files a run wants: formats, modalities, localisers, and the tests of `--where`.

In those tests numbers, ages, dates and times compare as what they are, and all else as text.
"""

import fnmatch
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.errors import DicomprepError, SettingError, Skip, one_of
from dicomprep.readers.sniff import FORMATS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from dicomprep.cache.reader import Cache
    from dicomprep.readers.image import Image

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_DAYS = {"D": 1, "W": 7, "M": 365.25 / 12, "Y": 365.25}
_AGE = r"(\d+(?:\.\d+)?) ?([DWMY]?)"
_DATE = r"\d{4}(?:[-./]\d\d(?![\d])){1,2}|\d{4}(?:\d\d){0,2}"
_TIME = r"\d\d(?::?\d\d){0,2}(?:\.\d+)?|\d(?::\d\d){1,2}"
#: By VR, how one value is written, and an example of a test.
_ORDERED = {
    "AS": (_AGE, "PatientAge>=18, PatientAge<6M or PatientAge=18-65"),
    "DA": (_DATE, "StudyDate>=2021-01-01 or StudyDate=20210101-20231231"),
    "TM": (_TIME, "StudyTime<12:00 or StudyTime=0800-1700"),
    "DT": (rf"(?:{_DATE})(?:[T ]?(?:{_TIME}))?", "AcquisitionDateTime>=2021-01-01T08:00"),
}
_NUMBER_RANGE = re.compile(r"(-?\d+(?:\.\d+)?) ?(?:-|\.\.) ?(-?\d+(?:\.\d+)?)")
_NUMERIC = ("DS", "IS", "US", "SS", "UL", "SL", "FL", "FD", "UV", "SV")
Texts = str | Iterable[str]
Where = Texts | Mapping[str, object]
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "nii": "nifti", "mha": "metaimage", "mhd": "metaimage"}
_CODE_SEQUENCES = ("AnatomicRegionSequence", "PrimaryAnatomicStructureSequence", "ContrastBolusAgentSequence")
#: The attributes that every index has a column for.
_COLUMNS = {
    "PatientID": "patient_id",
    "StudyInstanceUID": "study_uid",
    "SeriesInstanceUID": "series_uid",
    "SOPInstanceUID": "sop_uid",
    "FrameOfReferenceUID": "frame_of_reference_uid",
    "InstanceNumber": "instance_number",
    "Modality": "modality",
    "BodyPartExamined": "body_part",
    "ViewPosition": "view_position",
    "SliceThickness": "slice_thickness",
}


class Condition(NamedTuple):
    keyword: str
    operator: str
    patterns: tuple[str, ...]
    vr: str = "LO"

    def __str__(self) -> str:
        return f"{self.keyword}{self.operator}{','.join(self.patterns)}"

    def check(self) -> None:
        """Raise unless each pattern is of the attribute's kind."""
        for pattern in map(str.upper, self.patterns):
            is_wild = self.operator not in COMPARISONS and (not pattern or bool({"*", "?"} & set(pattern)))
            if self.vr in _ORDERED and not is_wild and not self._bounds(pattern):
                raise SettingError(f"Can't read {pattern!r} in the filter {self}. Write {_ORDERED[self.vr][1]}.")
            if self.vr not in _ORDERED and self.operator in COMPARISONS and _number(pattern) is None:
                raise SettingError(f"The filter {self} must compare with a number, as in SliceThickness<=2.5.")

    def holds(self, value: str | None) -> bool:
        """Whether the value, or one of several, is as asked. Case doesn't count, and * and ? are wild."""
        values = {(value or "").upper(), *(part.strip() for part in (value or "").upper().split("\\"))}
        found = any(self._matches(one, pattern.upper()) for one in values for pattern in self.patterns)
        return found != (self.operator == "!=")

    def _matches(self, value: str, pattern: str) -> bool:
        if self.vr in _ORDERED and (bounds := self._bounds(pattern)):
            passed = [(pair := _comparable(self.vr, value, bound)) and test(*pair) for test, bound in bounds]
            ends = [_digits(self.vr, bound) for _, bound in bounds]
            return any(passed) if self.vr == "TM" and ends != sorted(ends) else all(passed)  # a range past midnight
        if (
            self.vr in _NUMERIC
            and (span := _NUMBER_RANGE.fullmatch(pattern))
            and (number := _number(value)) is not None
        ):
            return float(span[1]) <= number <= float(span[2])
        if self.vr in _NUMERIC or self.operator in COMPARISONS:  # else 007 is not 7
            mine, theirs = _number(value), _number(pattern)
            if mine is not None and theirs is not None:
                return COMPARISONS.get(self.operator, operator.eq)(mine, theirs)
        return self.operator not in COMPARISONS and fnmatch.fnmatchcase(value, pattern.replace("[", "[[]"))

    def _bounds(self, pattern: str) -> list[tuple[Callable[[float, float], bool], str]]:
        """The comparisons that an age, a date or a time stands for, or a range of them (PS3.4 C.2.2.2.5)."""
        one = _ORDERED[self.vr][0]
        if re.fullmatch(one, pattern) and _is_valid(self.vr, pattern):
            return [(COMPARISONS.get(self.operator, operator.eq), pattern)]
        ends = re.fullmatch(rf"(?P<low>{one})? ?(?:-|\.\.|/) ?(?P<high>{one})?", pattern)
        if self.operator in COMPARISONS or not ends:
            return []
        bounds = [(COMPARISONS[sign], ends[end]) for sign, end in ((">=", "low"), ("<=", "high")) if ends[end]]
        return bounds if all(_is_valid(self.vr, bound) for _, bound in bounds) else []


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _digits(vr: str, text: str) -> str:
    """A date or a time without its punctuation, and without fractions of a second."""
    text = "0" + text if vr == "TM" and text[1:2] == ":" else text
    return re.sub(r"\D", "", text if vr == "DA" else text.partition(".")[0])


def _is_valid(vr: str, text: str) -> bool:
    """Whether a date is not one with its day first."""
    return vr not in ("DA", "DT") or bool(re.match(r"\d{4}((0[1-9]|1[0-2])($|[0-3]\d)|$)", _digits(vr, text)))


def _comparable(vr: str, value: str, bound: str) -> tuple[float, float] | None:
    """A file's value and a bound as numbers, both as precise as the bound. None if the value can't be read."""
    if vr == "AS":
        mine, theirs = re.fullmatch(_AGE, value), re.fullmatch(_AGE, bound)
        if not mine or not theirs:
            return None
        age = float(mine[1]) * _DAYS[mine[2] or "Y"] / _DAYS[theirs[2] or "Y"]
        return age if "." in bound else int(age + 1e-9), float(theirs[1])
    if not (start := re.match(_ORDERED[vr][0], value)):
        return None
    digits = _digits(vr, bound)
    return int(_digits(vr, start[0]).ljust(len(digits), "0")[: len(digits)]), int(digits)


class Selection(NamedTuple):
    formats: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    localizers: bool = True

    @classmethod
    def parse(
        cls, formats: Texts = (), modality: Texts = (), where: Where = (), localizers: bool = True
    ) -> "Selection":
        names = [_ALIASES.get(word.lower().lstrip("."), word) for word in split_commas(formats)]
        names = [one_of("A format", name, ("dicom", "all", *FORMATS)) for name in names]
        if isinstance(where, Mapping):
            where = [
                f"{k}={','.join(map(str, v)) if isinstance(v, list | tuple | set) else v}" for k, v in where.items()
            ]
        conditions = [_parse_condition(text) for text in ([where] if isinstance(where, str) else where)]
        if modalities := split_commas(modality):
            conditions.append(Condition("Modality", "=", tuple(modalities)))
        return cls(tuple(f for f in FORMATS if f in names or "all" in names), tuple(conditions), localizers)

    def check(self, image: "Image") -> None:
        """Raise `Skip` for an image that is not wanted."""
        for condition in self.conditions:
            if not condition.holds(image.tag(condition.keyword)):
                raise Skip("filtered", f"it fails the test on {condition.keyword}")  # a value could name a patient
        if not self.localizers and image.is_localizer():
            raise Skip("filtered", "a localizer")

    def holds_for(self, cache: "Cache", rows: "NDArray[np.int64]") -> "NDArray[np.bool_]":
        """Which of some rows of a cache meet the conditions. Raises if its index lacks an attribute."""
        import numpy as np

        columns = _COLUMNS | {tag: tag for tag in cache.tags}
        holds = np.ones(len(rows), bool)
        for condition in self.conditions:
            if condition.keyword not in columns:
                raise SettingError(
                    f"The index of {cache.path} has no {condition.keyword}. Add it by running its ingest again with "
                    f"--tag {condition.keyword}."
                )
            if (
                condition.keyword not in _COLUMNS
                and (unread := np.intersect1d(rows, unread_rows(cache, condition.keyword))).size
            ):
                raise DicomprepError(
                    f"The {condition.keyword} of row {unread[0]} of {cache.path} is unknown: its file was gone when "
                    "that tag was added. Restore the file and ingest again."
                )
            values = cache.columns(columns[condition.keyword])[0].take(rows).to_pylist()
            verdicts = {value: condition.holds(None if value is None else str(value)) for value in set(values)}
            holds &= np.array([verdicts[value] for value in values], bool)
        return holds


def tags_hash(tags: Iterable[str]) -> int:
    """What a file's record keeps of the tags that it was read with."""
    from dicomprep.cache.shards import checksum

    return checksum(ascii(tuple(tags)).encode())


def unread_rows(cache: "Cache", keyword: str) -> list[int]:
    """The rows whose files haven't been read since a tag was added, so that a null doesn't say that they lack it."""
    tags = cache.tags
    earlier = {tags_hash(tags[:length]) for length in range(tags.index(keyword) + 1)}
    files = cache.files.select(["reason", "settings", "rows"]).to_pylist()
    return [row for file in files if file["reason"] is None and file["settings"] in earlier for row in file["rows"]]


def split_commas(given: Texts | None) -> list[str]:
    """The words of "a,b", or of ["a", "b,c"]."""
    texts = [given] if isinstance(given, str) else given or ()
    return [word.strip() for text in texts for word in str(text).split(",") if word.strip()]


def keywords(tags: Texts) -> list[str]:
    """DICOM keywords in their standard spelling, from keywords in any case or from numbers."""
    if not tags:
        return []
    from dicomprep.readers.dicom.header import keyword_for, standard_vr, tag_for

    texts = [tags] if isinstance(tags, str) else tags
    names = split_commas(re.sub(r"\b([0-9a-fA-F]{4}), ?([0-9a-fA-F]{4})\b", r"\1\2", text) for text in texts)
    for name in map(keyword_for, names):
        vr = standard_vr(tag_for(name))
        if vr.startswith("O") or (vr == "SQ" and not name.endswith("CodeSequence") and name not in _CODE_SEQUENCES):
            raise SettingError(f"{name} holds neither text, numbers nor codes, so it can't be a column or a filter.")
    return list(map(keyword_for, names))


def _parse_condition(text: str) -> Condition:
    from dicomprep.readers.dicom.header import standard_vr, tag_for

    if not (match := re.fullmatch(r"\s*([^=!<>]*[^=!<>\s,])\s*(!=|<=|>=|==?|<|>)(.*)", text)):
        raise SettingError(
            f"The filter {text!r} must look like ViewPosition=PA,AP or ImageType!=DERIVED or SliceThickness<=2.5."
        )
    keyword = keywords(match[1])[0]
    sign = match[2].replace("==", "=")
    patterns = (match[3].strip(),) if sign in COMPARISONS else tuple(split_commas(match[3])) or ("",)
    condition = Condition(keyword, sign, patterns, standard_vr(tag_for(keyword)))
    condition.check()
    return condition
