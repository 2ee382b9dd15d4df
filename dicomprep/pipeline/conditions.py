"""The tests of `--where`. Numbers, ages, dates and times compare as what they are, and all else as text."""

import fnmatch
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from dicomprep.errors import SettingError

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
