"""Which files a run wants: formats, modalities, tag values and localisers."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.errors import SettingError, Skip, one_of
from dicomprep.readers.sniff import PICTURES, VOLUMES

if TYPE_CHECKING:
    from dicomprep.readers.image import Image

Words = str | Iterable[str]
Where = Words | Mapping[str, object]
ALL_FORMATS = (*PICTURES, *VOLUMES)
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "nii": "nifti", "mha": "metaimage", "mhd": "metaimage"}


class Condition(NamedTuple):
    keyword: str
    operator: str
    patterns: tuple[str, ...]

    def holds(self, value: str | None) -> bool:
        """Whether the value, or one of several, is as asked. Case doesn't count, and * and ? are wild."""
        values = {(value or "").upper(), *(part.strip() for part in (value or "").upper().split("\\"))}
        found = any(_compare(one, self.operator, pattern) for one in values for pattern in self.patterns)
        return found != (self.operator == "!=")


def _compare(value: str, operator: str, pattern: str) -> bool:
    try:
        difference = float(value) - float(pattern)
    except ValueError:
        return operator in ("=", "!=") and fnmatch.fnmatchcase(value, pattern.upper().replace("[", "[[]"))
    return {"<": difference < 0, "<=": difference <= 0, ">": difference > 0, ">=": difference >= 0}.get(
        operator, difference == 0
    )


class Selection(NamedTuple):
    formats: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    localizers: bool = True

    @classmethod
    def parse(
        cls, formats: Words = (), modality: Words = (), where: Where = (), localizers: bool = True
    ) -> "Selection":
        names = [_ALIASES.get(word.lower().lstrip("."), word) for word in words(formats)]
        names = [one_of("A format", name, ("dicom", "all", *ALL_FORMATS)) for name in names]
        if isinstance(where, Mapping):
            where = [
                f"{k}={','.join(map(str, v)) if isinstance(v, list | tuple | set) else v}" for k, v in where.items()
            ]
        conditions = [_parse_condition(text) for text in ([where] if isinstance(where, str) else where)]
        if modalities := words(modality):
            conditions.append(Condition("Modality", "=", tuple(modalities)))
        return cls(tuple(f for f in ALL_FORMATS if f in names or "all" in names), tuple(conditions), localizers)

    def check(self, image: "Image") -> None:
        """Raise `Skip` for an image that is not wanted."""
        for condition in self.conditions:
            if not condition.holds(value := image.tag(condition.keyword)):
                raise Skip("filtered", f"{condition.keyword} is {repr(value[:80]) if value else 'missing'}")
        if not self.localizers and "localizer" in image.describe(0)["flags"]:
            raise Skip("filtered", "a localizer")


def words(given: Words | None) -> list[str]:
    """The words of "a,b", or of ["a", "b,c"]."""
    texts = [given] if isinstance(given, str) else given or ()
    return [word.strip() for text in texts for word in str(text).split(",") if word.strip()]


def keywords(tags: Words) -> list[str]:
    """DICOM keywords in their standard spelling, from keywords in any case or from numbers."""
    if not tags:
        return []
    from dicomprep.readers.header import keyword_for

    texts = [tags] if isinstance(tags, str) else tags
    return [
        keyword_for(w) for w in words(re.sub(r"\b([0-9a-fA-F]{4}), ?([0-9a-fA-F]{4})\b", r"\1\2", t) for t in texts)
    ]


def _parse_condition(text: str) -> Condition:
    match = re.fullmatch(r"\s*([^=!<>]*[^=!<>\s,])\s*(!=|<=|>=|==?|<|>)(.*)", text)
    if match and (match[2][0] in "=!" or re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", match[3])):
        return Condition(keywords(match[1])[0], match[2].replace("==", "="), tuple(words(match[3])) or ("",))
    raise SettingError(
        f"The filter {text!r} must look like ViewPosition=PA,AP or ImageType!=DERIVED or SliceThickness<=2.5."
    )
