"""The intended population of a model: which images it is for, going by those that it was trained on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dicomprep.arrays import Rows
from dicomprep.cache.conditions import INDEXED, PATH, Condition, Expectation, Where, parse_conditions
from dicomprep.cache.parquet import has_flag
from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.privacy import terms

#: The index columns that tell series of one modality apart, in the order of trial.
SERIES_COLUMNS = ("echo", "series_description", "time_point")
SEGMENTATION = "SEG"
_NO_SEGMENTATION = Expectation("Modality", "!=", (SEGMENTATION,), "CS")
_ANATOMY = {"BodyPartExamined": "body part", "ViewPosition": "view"}
#: The attributes of a patient that many share. No other may be tested, nor any ID or name.
_OF_MANY_PATIENTS = {f"Patient{name}" for name in ("Age", "Sex", "Size", "Weight", "Position", "Orientation")}
_IDENTIFYING = re.compile(rf"Patient|Accession|Admission|Medical|Telephone|Address|Comments|(?<!ClassU)IDs?$|^{PATH}$")
_USUAL = "an ordinary image"
_LOCALIZER = "a localizer"
_RAW = "a raw image, FOR PROCESSING"
#: The SOP classes of projections that are not meant to be looked at, by PS3.4 B.5.
_FOR_PROCESSING = [f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("1.1.1", "1.2.1", "1.3.1", "13.1.5")]
_PLANES = ("a sagittal series", "a coronal series", "an axial series")  # by the axis of their normal
_KINDS = "ImageType"  # the keyword by which the test of kinds is replaced


class Population(NamedTuple):
    """The images that a model is for. A DICOM SEG is never among them."""

    conditions: tuple[Condition, ...] = ()
    series: Mapping[str, list] = {}  #: by one of `SERIES_COLUMNS`, what `series_values` a row may have
    kinds: Sequence[str] | None = None  #: of image, such as "a localizer"; or None for all
    by_plane: bool = False  #: whether the orientation of a stack is a part of its kind

    @property
    def takes_localizers(self) -> bool:
        return self.kinds is None or _LOCALIZER in self.kinds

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
        others += [f"one of the {column.replace('_', ' ')}s of its training" for column in self.series]
        others += [f"{' or '.join(self.kinds)} ({_KINDS})"] if self.kinds not in (None, [_USUAL]) and self.kinds else []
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
        for keyword, values in stated.items() if cache.is_pseudonymised else ():
            stated[keyword] = {
                value for value in values if terms.is_allowed(INDEXED[keyword][0], value)
            }  # no pseudonym
        learnt = [
            Expectation(keyword, "=", tuple(sorted(values)), "CS")
            for keyword, values in stated.items()
            if values and keyword not in tested
        ]
        return self._replace(conditions=(*self.conditions, *learnt))

    def with_kinds_of(self, cache: Cache, rows: Rows, by_plane: bool) -> "Population":
        """The same, but only of the kinds of image that some rows are. With `by_plane`, orientation counts too."""
        return self._replace(kinds=sorted(set(_kinds_of(cache, rows, by_plane))), by_plane=by_plane)

    def with_series_of(self, cache: Cache, rows: Rows, taken: Rows) -> "Population":
        """The same, but only of the series that some rows are, if their patients have others that weren't used.

        Args:
            cache: The training cache.
            rows: The training rows.
            taken: Those, and the rows that further channels were trained on.
        """
        candidates = self.rows_in(cache)
        if np.isin(candidates, taken).all():
            return self
        stacks = cache.stack_index.number
        people = np.array(cache.columns("patient_id")[0].fill_null("").to_pylist())
        others = candidates[~np.isin(stacks[candidates], stacks[taken]) & np.isin(people[candidates], people[rows])]
        is_volume = np.array([bool(stack.gaps) for stack in cache.stack_index.stacks])
        if is_volume[stacks[rows]].all():  # then a dose report or a tracker is no series that it could have been given
            others = others[is_volume[stacks[others]]]
        series = dict(self.series)
        for column in SERIES_COLUMNS:
            values = cache.columns(column)[0]
            seen = values.take(rows).unique().to_pylist()
            is_alike = np.array([value in seen for value in values.take(others).to_pylist()], bool)
            if not is_alike.all():
                series[column] = series_values(column, seen)
                others = others[is_alike]
        return self._replace(series=series)

    def narrowed(self, conditions: Iterable[Condition]) -> "Population":
        """The same with further conditions."""
        return self._replace(conditions=(*self.conditions, *conditions))

    def replacing(self, where: Where) -> "Population":
        """The same with other tests of some attributes. An image that lacks such an attribute passes.

        A test that takes anything, such as "BodyPartExamined=*", only removes the one that was there.
        """
        given = [Expectation(*test) for test in parse_conditions(where)]
        keywords = {test.keyword for test in given}
        columns = {INDEXED[keyword][0] for keyword in keywords & INDEXED.keys()}
        kept = [test for test in self.conditions if test.keyword not in keywords]
        return self._replace(
            conditions=(*kept, *(test for test in given if (test.operator, test.patterns) != ("=", ("*",)))),
            series={column: values for column, values in self.series.items() if column not in columns},
            kinds=None if _KINDS in keywords else self.kinds,
        )

    def check_anonymous(self, paths: bool = False) -> None:
        """Raise if a test could name a patient, since checkpoints are handed on. `paths` allows a test of those."""
        for test in (test for test in self.conditions if test.keyword != PATH or not paths):
            if test.vr == "PN" or (_IDENTIFYING.search(test.keyword) and test.keyword not in _OF_MANY_PATIENTS):
                raise SettingError(
                    f"A checkpoint names no patient, so where= can't test {test.keyword}. Choose its cohort with rows=."
                )

    def why_not(self, cache: Cache, rows: Rows, tested: bool = False) -> list[str | None]:
        """For each of some rows, why it is not of the population, or None. If `tested`, all meet the conditions."""
        reasons = np.full(len(rows), None)
        for test in () if tested else self.tests:
            places = np.flatnonzero(~reasons.astype(bool))
            places = places[~cache.passes([test], rows[places])]
            reasons[places] = [
                reason_for(test, record) for record in cache.columns(test.column).take(rows[places]).to_pylist()
            ]
        for column, seen in self.series.items():
            if column in cache.withheld:
                raise SettingError(
                    f"The model knows its series by their {column}, which the copy {cache.path} lacks. Copy again with "
                    f"--keep {column}, or choose the rows yourself and pass allow='SeriesDescription=*'."
                )
            values = cache.columns(column)[0].take(rows).to_pylist()
            for place, (value, stored) in enumerate(zip(values, series_values(column, values), strict=True)):
                if stored not in seen and not reasons[place]:
                    reasons[place] = f"{column.replace('_', ' ')} {value!r}"
        if self.kinds is not None:
            kinds = np.array(_kinds_of(cache, rows, self.by_plane), object)
            reasons = np.where(reasons.astype(bool) | np.isin(kinds, self.kinds), reasons, kinds)
        return reasons.tolist()

    def rows_in(self, cache: Cache) -> Rows:
        """The rows of a cache that are of the population."""
        return cache.rows[~np.array(self.why_not(cache, cache.rows), bool)]

    def may_include(self, file: Record) -> bool:
        """Whether a file that has failed may be of the population, going by what could be read of it."""
        stated = [(test, file.get(INDEXED[test.keyword][0])) for test in self.tests if test.keyword in INDEXED]
        is_alike = all(
            series_values(column, [file.get(column)])[0] in (None, *seen) for column, seen in self.series.items()
        )
        kind = _LOCALIZER if file["localizer"] else _RAW if file["sop_class"] in _FOR_PROCESSING else None
        is_alike &= self.kinds is None or kind in (None, *self.kinds)
        return is_alike and all(value is None or test.holds(value) for test, value in stated)

    def to_dict(self) -> dict[str, Any]:
        tests = [test._asdict() | {"may_lack": isinstance(test, Expectation)} for test in self.conditions]
        return self._asdict() | {"conditions": tests}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Population":
        tests = [
            (Expectation if test["may_lack"] else Condition)(
                test["keyword"], test["operator"], tuple(test["patterns"]), test["vr"]
            )
            for test in saved["conditions"]
        ]
        return cls(**{**saved, "conditions": tuple(tests)})


def of_modalities(names: Iterable[str | None]) -> Condition:
    """The condition that an image has one of some modalities. None or "" stands for a file that names none."""
    return Condition("Modality", "=", tuple(sorted({(name or "").upper() for name in names})), "CS")


def series_values(column: str, values: list) -> list:
    """Values of one of `SERIES_COLUMNS` as a checkpoint holds them. Descriptions may name patients, and are hashed."""
    if column != "series_description":
        return values
    return [value and xxhash.xxh3_64_hexdigest(ascii(value).encode()) for value in values]


def _kinds_of(cache: Cache, rows: Rows, by_plane: bool) -> list[str]:
    """What kind of image each of some rows is, in words for a message."""
    kinds = np.full(len(rows), _USUAL, object)
    if by_plane:
        index = cache.stack_index
        _, firsts, stacks = np.unique(index.number[rows], return_index=True, return_inverse=True)
        cosines = cache.columns("orientation")[0].take(rows[firsts]).to_pylist()
        of_stacks = [
            _PLANES[np.abs(np.cross(its[:3], its[3:])).argmax()] if index.stack_of(row).gaps else "no volume"
            for row, its in zip(rows[firsts], cosines, strict=True)
        ]
        kinds = np.array(of_stacks, object)[stacks]
    classes = cache.columns("sop_class")[0].take(rows).to_pylist()
    kinds[np.array([uid in _FOR_PROCESSING for uid in classes], bool)] = _RAW
    types = cache.columns("frame_type")[0].take(rows).to_pylist()
    kinds[np.array(["SCREEN SAVE" in (text or "") for text in types], bool)] = "a screen save"
    kinds[has_flag(cache.columns("flags")[0], "localizer")[rows]] = _LOCALIZER
    return kinds.tolist()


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
