"""Which files a run wants: formats, modalities, tag values and localisers."""

import fnmatch
import operator
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.errors import SettingError, Skip, one_of
from dicomprep.readers.sniff import FORMATS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from dicomprep.cache.reader import Cache
    from dicomprep.readers.image import Image

Words = str | Iterable[str]
Where = Words | Mapping[str, object]
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "nii": "nifti", "mha": "metaimage", "mhd": "metaimage"}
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
    numeric: bool = False  # else 007 is not 7

    def holds(self, value: str | None) -> bool:
        """Whether the value, or one of several, is as asked. Case doesn't count, and * and ? are wild."""
        values = {(value or "").upper(), *(part.strip() for part in (value or "").upper().split("\\"))}
        found = any(self._matches(one, pattern) for one in values for pattern in self.patterns)
        return found != (self.operator == "!=")

    def _matches(self, value: str, pattern: str) -> bool:
        if self.numeric:
            with suppress(ValueError):
                return _COMPARISONS.get(self.operator, operator.eq)(float(value), float(pattern))
        return self.operator not in _COMPARISONS and fnmatch.fnmatchcase(value, pattern.upper().replace("[", "[[]"))


class Selection(NamedTuple):
    formats: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    localizers: bool = True

    @classmethod
    def parse(
        cls, formats: Words = (), modality: Words = (), where: Where = (), localizers: bool = True
    ) -> "Selection":
        names = [_ALIASES.get(word.lower().lstrip("."), word) for word in words(formats)]
        names = [one_of("A format", name, ("dicom", "all", *FORMATS)) for name in names]
        if isinstance(where, Mapping):
            where = [
                f"{k}={','.join(map(str, v)) if isinstance(v, list | tuple | set) else v}" for k, v in where.items()
            ]
        conditions = [_parse_condition(text) for text in ([where] if isinstance(where, str) else where)]
        if modalities := words(modality):
            conditions.append(Condition("Modality", "=", tuple(modalities)))
        return cls(tuple(f for f in FORMATS if f in names or "all" in names), tuple(conditions), localizers)

    def check(self, image: "Image") -> None:
        """Raise `Skip` for an image that is not wanted."""
        for condition in self.conditions:
            if not condition.holds(value := image.tag(condition.keyword)):
                raise Skip("filtered", f"{condition.keyword} is {repr(value[:80]) if value else 'missing'}")
        if not self.localizers and image.is_localizer():
            raise Skip("filtered", "a localizer")

    def holds_for(self, cache: "Cache", rows: "NDArray[np.int64]") -> "NDArray[np.bool_]":
        """Which of some rows of a cache meet the conditions. Raises if its index lacks an attribute."""
        import numpy as np

        columns = _COLUMNS | {tag: tag for tag in cache.snapshot.manifest.tags}
        holds = np.ones(len(rows), bool)
        for condition in self.conditions:
            if condition.keyword not in columns:
                raise SettingError(
                    f"The index of {cache.path} has no {condition.keyword}. Add it by running its ingest again with "
                    f"--tag {condition.keyword}."
                )
            values = cache.columns(columns[condition.keyword])[0].take(rows).to_pylist()
            verdicts = {value: condition.holds(None if value is None else str(value)) for value in set(values)}
            holds &= np.array([verdicts[value] for value in values], bool)
        return holds


def words(given: Words | None) -> list[str]:
    """The words of "a,b", or of ["a", "b,c"]."""
    texts = [given] if isinstance(given, str) else given or ()
    return [word.strip() for text in texts for word in str(text).split(",") if word.strip()]


def keywords(tags: Words) -> list[str]:
    """DICOM keywords in their standard spelling, from keywords in any case or from numbers."""
    if not tags:
        return []
    from dicomprep.readers.header.dictionary import keyword_for

    texts = [tags] if isinstance(tags, str) else tags
    return [
        keyword_for(w) for w in words(re.sub(r"\b([0-9a-fA-F]{4}), ?([0-9a-fA-F]{4})\b", r"\1\2", t) for t in texts)
    ]


def _parse_condition(text: str) -> Condition:
    match = re.fullmatch(r"\s*([^=!<>]*[^=!<>\s,])\s*(!=|<=|>=|==?|<|>)(.*)", text)
    if match and (match[2][0] in "=!" or re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", match[3])):
        from dicomprep.readers.header.dictionary import is_numeric

        keyword = keywords(match[1])[0]
        sign = match[2].replace("==", "=")
        return Condition(keyword, sign, tuple(words(match[3])) or ("",), sign in _COMPARISONS or is_numeric(keyword))
    raise SettingError(
        f"The filter {text!r} must look like ViewPosition=PA,AP or ImageType!=DERIVED or SliceThickness<=2.5."
    )
