"""The tests of `--where`, which choose the files of an ingest and the rows of a cache alike.

Numbers, ages, dates and times compare as what they are, and all else as text.
"""

import calendar
import fnmatch
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import cached_property, lru_cache
from typing import NamedTuple

from dicomprep.errors import SettingError
from dicomprep.lists import read_values
from dicomprep.text import count, printable

Texts = str | Iterable[str]
Where = Texts | Iterable["str | Condition"] | Mapping[str, object]
#: No attribute, but tested like one: a file's path within its source.
PATH = "Path"
#: The attributes that every index has a column for: that column, and their VR.
INDEXED = {
    "PatientID": ("patient_id", "LO"),
    "IssuerOfPatientID": ("issuer", "LO"),
    "PatientAge": ("age", "AS"),
    "PatientSex": ("sex", "CS"),
    "StudyDate": ("study_date", "DA"),
    "StudyInstanceUID": ("study_uid", "UI"),
    "SeriesInstanceUID": ("series_uid", "UI"),
    "SOPInstanceUID": ("sop_uid", "UI"),
    "SOPClassUID": ("sop_class", "UI"),
    "FrameOfReferenceUID": ("frame_of_reference_uid", "UI"),
    "InstanceNumber": ("instance_number", "IS"),
    "Modality": ("modality", "CS"),
    "BodyPartExamined": ("body_part", "CS"),
    "ViewPosition": ("view_position", "CS"),
    "Manufacturer": ("manufacturer", "LO"),
    "ManufacturerModelName": ("model", "LO"),
    "SeriesDescription": ("series_description", "LO"),
    "SliceThickness": ("slice_thickness", "DS"),
    PATH: ("path", "LO"),
}
#: The attributes that all series of a study share.
OF_A_STUDY = {"PatientID", "PatientAge", "PatientSex", "StudyDate", "StudyInstanceUID", "AccessionNumber"}
#: What else the column of a list may be headed, besides an attribute's keyword and its name in the index.
_HEADINGS = {
    "AccessionNumber": ("accession", "accessions", "accession no", "accession numbers"),
    "PatientID": ("patient", "patients", "patient ids", "mrn"),
}
_MOST_NAMED = 100  # values that matched nothing
_KEYWORDS = {name.lower(): keyword for keyword, (column, _) in INDEXED.items() for name in (keyword, column)}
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


class Condition(NamedTuple):
    """One test of an attribute, such as ViewPosition=PA,AP."""

    keyword: str
    operator: str
    patterns: tuple[str, ...]
    vr: str = "LO"

    @property
    def column(self) -> str:
        """The index's column for the attribute, which is that of a tag if it has none of its own."""
        return INDEXED[self.keyword][0] if self.keyword in INDEXED else self.keyword

    def __str__(self) -> str:
        return f"{self.keyword}{self.operator}{','.join(self.patterns)}"

    @property
    def is_textual(self) -> bool:
        """Whether values are matched as text, and not compared as numbers, ages, dates or times."""
        return self.vr not in _ORDERED and self.vr not in _NUMERIC and self.operator not in COMPARISONS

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
        return bool(self.matching(value)) != (self.operator == "!=")

    def matching(self, value: str | None) -> set[str]:
        """The patterns, in capitals, that match a value or one of several."""
        values = {(value or "").upper(), *(part.strip() for part in (value or "").upper().split("\\"))}
        plain, others = self._sorted_patterns()
        return (values & plain) | {pattern for pattern in others for one in values if self._matches(one, pattern)}

    def _sorted_patterns(self) -> tuple[set[str], set[str]]:
        """The patterns in capitals: those that match only themselves, and the others."""
        patterns = set(map(str.upper, self.patterns))
        plain = {pattern for pattern in patterns if self.is_textual and "*" not in pattern and "?" not in pattern}
        return plain, patterns - plain

    def days(self) -> tuple[date, date] | None:
        """For a test of a date, the first and the last day that can pass; or None if it doesn't bound them."""
        if self.operator == "!=" or not all(spans := [self._bounds(pattern.upper()) for pattern in self.patterns]):
            return None
        firsts, lasts = [], []
        for bounds in spans:
            firsts.append(max([date.min, *(_day(text, 1) for test, text in bounds if test(1, 0) or not test(0, 1))]))
            lasts.append(min([date.max, *(_day(text, 31) for test, text in bounds if test(0, 1) or not test(1, 0))]))
        return min(firsts), max(lasts)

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

    @lru_cache(maxsize=256)  # noqa: B019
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


class Expectation(Condition):
    """A condition that only an image which says otherwise fails. One that lacks the attribute passes."""

    def holds(self, value: str | None) -> bool:
        return not value or super().holds(value)


class FromList(Condition):
    """A condition whose values come from a file, as in PatientID=@ids.txt. There may be very many."""

    origin = ""  #: the file, as the user has named it

    def __str__(self) -> str:
        return f"{self.keyword}{self.operator}@{self.origin}"

    def __reduce__(self) -> tuple:
        return FromList, tuple(self), {"origin": self.origin}

    def _sorted_patterns(self) -> tuple[set[str], set[str]]:
        return self._sorted_once

    @cached_property
    def _sorted_once(self) -> tuple[set[str], set[str]]:
        return super()._sorted_patterns()

    def unmatched(self, values: Iterable[str | None]) -> list[str]:
        """The entries of the list that match none of some values."""
        matched = {pattern for value in values for pattern in self.matching(value)}
        return [pattern for pattern in self.patterns if pattern.upper() not in matched]


def say_unmatched(test: str, values: list[str]) -> str:
    """The sentence that names the values of a list that matched nothing."""
    rest = f", and {len(values) - _MOST_NAMED:,} more" if len(values) > _MOST_NAMED else ""
    return printable(
        f"{count(len(values), 'value')} of {test} matched nothing: {', '.join(values[:_MOST_NAMED])}{rest}."
    )


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _digits(vr: str, text: str) -> str:
    """A date or a time without its punctuation, and without fractions of a second."""
    text = "0" + text if vr == "TM" and text[1:2] == ":" else text
    return re.sub(r"\D", "", text if vr == "DA" else text.partition(".")[0])


def _day(text: str, day: int) -> date:
    """A date; or of a year or a month, the first day if `day` is 1 and the last if it is 31."""
    digits = _digits("DA", text)
    year, month = max(int(digits[:4]), 1), int(digits[4:6] or min(day, 12))
    return date(year, month, min(max(int(digits[6:8] or day), 1), calendar.monthrange(year, month)[1]))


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


def parse_conditions(where: Where, encoding: str | None = None) -> list[Condition]:
    """The conditions in one test, in several, or in a dict of the values that attributes must have.

    `encoding` is that of the files which tests such as "PatientID=@ids.txt" name.
    """
    if isinstance(where, Mapping):
        # The comma before several values keeps the first from being taken for a file.
        where = [
            f"{k}={',' + ','.join(map(str, v)) if isinstance(v, list | tuple | set) else v}" for k, v in where.items()
        ]
    tests = [where] if isinstance(where, str) else where
    return [test if isinstance(test, Condition) else _parse_condition(test, encoding) for test in tests]


def _parse_condition(text: str, encoding: str | None) -> Condition:
    if not (match := re.fullmatch(r"\s*([^=!<>]*[^=!<>\s,])\s*(!=|<=|>=|==?|<|>)(.*)", str(text))):
        raise SettingError(
            f"The filter {text!r} must look like ViewPosition=PA,AP or ImageType!=DERIVED or SliceThickness<=2.5."
        )
    keyword, vr = _look_up(match[1])
    sign = match[2].replace("==", "=")
    value = match[3].strip()
    if value.startswith("@"):
        headings = [keyword, *INDEXED.get(keyword, ())[:1], *_HEADINGS.get(keyword, ())]
        listed = FromList(keyword, sign, tuple(read_values(value[1:], headings, encoding)), vr)
        listed.origin = value[1:]
        condition: Condition = listed
    else:
        condition = Condition(
            keyword, sign, (value,) if sign in COMPARISONS else tuple(split_commas(value)) or ("",), vr
        )
    condition.check()
    return condition


def _look_up(name: str) -> tuple[str, str]:
    """An attribute's keyword and VR. Those of the index need no pydicom, which training does without."""
    if keyword := _KEYWORDS.get(name.lower()):
        return keyword, INDEXED[keyword][1]
    from dicomprep.attributes import standard_vr, tag_for, text_keyword

    keyword = text_keyword(name)
    return keyword, standard_vr(tag_for(keyword))


def split_commas(given: Texts | None) -> list[str]:
    """The words of "a,b", or of ["a", "b,c"]."""
    texts = [given] if isinstance(given, str) else given or ()
    return [word.strip() for text in texts for word in str(text).split(",") if word.strip()]


def age_in_years(text: str | None) -> float | None:
    """An age such as 045Y, 006M or 45, or None if it can't be read."""
    age = re.fullmatch(_AGE, (text or "").upper())
    return age and float(age[1]) * _DAYS[age[2] or "Y"] / _DAYS["Y"]


def age_as_text(years: float) -> str:
    """An age as DICOM writes it, in the largest unit in which it is whole."""
    for unit in "YMWD":
        amount = years * _DAYS["Y"] / _DAYS[unit]
        if abs(amount - round(amount)) < 1e-6:
            return f"{round(amount):03d}{unit}"
    return f"{years:f}Y"
