"""The intended population of a model: which images it is for, going by those that it was trained on."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dicomprep.arrays import Rows
from dicomprep.cache.conditions import INDEXED, PATH, Condition, Expectation, Where, parse_conditions
from dicomprep.cache.parquet import has_flag
from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.glossary import Record

#: The index columns that tell series of one modality apart, in the order of trial.
SERIES_COLUMNS = ("echo", "series_description", "time_point")
SEGMENTATION = "SEG"
_NO_SEGMENTATION = Expectation("Modality", "!=", (SEGMENTATION,), "CS")
_ANATOMY = {"BodyPartExamined": "body part", "ViewPosition": "view"}
_IDENTIFYING = (PATH, "PatientID", "OtherPatientIDs", "PatientBirthDate", "AccessionNumber", "StudyID")


class Population(NamedTuple):
    """The images that a model is for. A DICOM SEG is never among them."""

    conditions: tuple[Condition, ...] = ()
    series: Mapping[str, list] = {}  #: by one of `SERIES_COLUMNS`, the very values that a row may have
    localizers: bool = True

    @property
    def tests(self) -> tuple[Condition, ...]:
        """All conditions that an image must meet."""
        return *self.conditions, _NO_SEGMENTATION

    @property
    def modalities(self) -> list[str] | None:
        """Those that the model is for, with "" for files that name none; or None for all."""
        tests = (test for test in self.conditions if (test.keyword, test.operator) == ("Modality", "="))
        return next((list(test.patterns) for test in tests), None)

    def _in_words(self) -> tuple[str, str]:
        """Its modalities, and all else that it asks for."""
        others = [str(test) for test in self.conditions if (test.keyword, test.operator) != ("Modality", "=")]
        others += [f"{column.replace('_', ' ')} {' or '.join(map(repr, seen))}" for column, seen in self.series.items()]
        return ", ".join(name or "files without a modality" for name in self.modalities or ()), " and ".join(others)

    def __str__(self) -> str:
        modalities, others = self._in_words()
        return f"{modalities} ({others})" if modalities and others else modalities or others

    @property
    def purpose(self) -> str:
        """What the model is for, as the end of a message."""
        modalities, others = self._in_words()
        sentences = [f"The model is for {modalities}."] if modalities else []
        sentences += [f"It expects {others}; allow= or --allow replaces such a test."] if others else []
        return " ".join(sentences)

    def with_anatomy_of(self, cache: Cache, rows: Rows) -> "Population":
        """The same, but only of the body parts and views that some rows state, unless it tests those already."""
        tested = {test.keyword for test in self.conditions}
        stated = {keyword: stated_values(cache, rows, INDEXED[keyword][0]) - {""} for keyword in _ANATOMY}
        learnt = [
            Expectation(keyword, "=", tuple(sorted(values)), "CS")
            for keyword, values in stated.items()
            if values and keyword not in tested
        ]
        return self._replace(conditions=(*self.conditions, *learnt))

    def with_series_of(self, cache: Cache, rows: Rows, taken: Rows) -> "Population":
        """The same, but only of the kind of series that some rows are, if their patients have others that weren't used.

        Args:
            cache: The training cache.
            rows: The training rows.
            taken: Those, and the rows that further channels were trained on.
        """
        is_localizer = has_flag(cache.columns("flags")[0], "localizer")
        population = self._replace(localizers=bool(is_localizer[rows].any()))
        candidates = population.rows_in(cache)
        if np.isin(candidates, taken).all():
            return population
        stacks = cache.stack_index.number
        people = np.array(cache.columns("patient_id")[0].fill_null("").to_pylist())
        others = candidates[~np.isin(stacks[candidates], stacks[taken]) & np.isin(people[candidates], people[rows])]
        series = dict(self.series)
        for column in SERIES_COLUMNS:
            values = cache.columns(column)[0]
            seen = values.take(rows).unique().to_pylist()
            is_alike = np.array([value in seen for value in values.take(others).to_pylist()], bool)
            if not is_alike.all():
                series[column] = seen
                others = others[is_alike]
        return population._replace(series=series)

    def replacing(self, where: Where) -> "Population":
        """The same with other tests of some attributes. An image that lacks such an attribute passes."""
        given = [Expectation(*test) for test in parse_conditions(where)]
        keywords = {test.keyword for test in given}
        columns = {INDEXED[keyword][0] for keyword in keywords & INDEXED.keys()}
        return Population(
            (*(test for test in self.conditions if test.keyword not in keywords), *given),
            {column: values for column, values in self.series.items() if column not in columns},
            self.localizers,
        )

    def check_anonymous(self, paths: bool = False) -> None:
        """Raise if a test could name a patient, since checkpoints are handed on. `paths` allows a test of those."""
        for test in (test for test in self.conditions if test.keyword != PATH or not paths):
            if test.keyword in _IDENTIFYING or test.vr == "PN" or (test.vr == "UI" and "Class" not in test.keyword):
                raise SettingError(
                    f"A checkpoint names no patient, so where= can't test {test.keyword}. Choose its cohort with rows=."
                )

    def why_not(self, cache: Cache, rows: Rows, tested: bool = False) -> list[str | None]:
        """For each of some rows, why it is not of the population, or None. If `tested`, all meet the conditions."""
        reasons = np.full(len(rows), None)
        for test in () if tested else self.tests:
            places = np.flatnonzero(~reasons.astype(bool))
            places = places[~cache.passes([test], rows[places])]
            column = INDEXED[test.keyword][0] if test.keyword in INDEXED else test.keyword
            reasons[places] = [
                reason_for(test, record) for record in cache.columns(column).take(rows[places]).to_pylist()
            ]
        for column, seen in self.series.items():
            for place, value in enumerate(cache.columns(column)[0].take(rows).to_pylist()):
                if value not in seen and not reasons[place]:
                    reasons[place] = f"{column.replace('_', ' ')} {value!r}"
        if not self.localizers:
            reasons[has_flag(cache.columns("flags")[0], "localizer")[rows] & ~reasons.astype(bool)] = "a localizer"
        return reasons.tolist()

    def rows_in(self, cache: Cache) -> Rows:
        """The rows of a cache that are of the population."""
        return cache.rows[~np.array(self.why_not(cache, cache.rows), bool)]

    def may_have(self, file: Record) -> bool:
        """Whether a file that has failed may be of the population, going by what could be read of it."""
        stated = [(test, file.get(INDEXED[test.keyword][0])) for test in self.tests if test.keyword in INDEXED]
        is_alike = all(file.get(column) in (None, *seen) for column, seen in self.series.items())
        return is_alike and all(value is None or test.holds(value) for test, value in stated)

    def to_dict(self) -> dict[str, Any]:
        tests = [test._asdict() | {"may_lack": isinstance(test, Expectation)} for test in self.conditions]
        return {"conditions": tests, "series": dict(self.series), "localizers": self.localizers}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Population":
        tests = [
            (Expectation if test["may_lack"] else Condition)(
                test["keyword"], test["operator"], tuple(test["patterns"]), test["vr"]
            )
            for test in saved["conditions"]
        ]
        return cls(tuple(tests), saved["series"], saved["localizers"])


def of_modalities(names: Iterable[str | None]) -> Condition:
    """The condition that an image has one of some modalities. None or "" stands for a file that names none."""
    return Condition("Modality", "=", tuple(sorted({(name or "").upper() for name in names})), "CS")


def stated_values(cache: Cache, rows: Rows, column: str) -> set[str]:
    """The values that some rows have in a column of text, in capitals, and "" if any has none."""
    return {(value or "").upper() for value in cache.columns(column)[0].take(rows).unique().to_pylist()}


def reason_for(test: Condition, record: Record) -> str:
    """What is the matter with an image that fails a test, as in "Left out 2 images: US (1), body part HAND (1)"."""
    if test.keyword == "Modality":
        return record["modality"] or "no modality"
    if test.keyword in _ANATOMY:
        return f"{_ANATOMY[test.keyword]} {record[INDEXED[test.keyword][0]]}"
    return f"not {test}"


def cohort_of(cache: Cache, rows: Rows) -> dict[str, int]:
    """How many images, studies and patients some rows are."""
    studies, people = (len(stated_values(cache, rows, column) - {""}) for column in ("study_uid", "patient_id"))
    return {"images": len(np.unique(rows)), "studies": studies, "patients": people}
