"""Which files a run wants: formats, modalities, tag values and localisers."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.errors import DicomprepError, SettingError, Skip, one_of
from dicomprep.pipeline.conditions import COMPARISONS, Condition
from dicomprep.readers.sniff import FORMATS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from dicomprep.cache.reader import Cache
    from dicomprep.readers.image import Image

Words = str | Iterable[str]
Where = Words | Mapping[str, object]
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
            if not condition.holds(image.tag(condition.keyword)):
                raise Skip("filtered", f"it fails the test on {condition.keyword}")  # a value could name a patient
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
    tags = cache.snapshot.manifest.tags
    earlier = {tags_hash(tags[:length]) for length in range(tags.index(keyword) + 1)}
    files = cache.snapshot.files.select(["reason", "settings", "rows"]).to_pylist()
    return [row for file in files if file["reason"] is None and file["settings"] in earlier for row in file["rows"]]


def words(given: Words | None) -> list[str]:
    """The words of "a,b", or of ["a", "b,c"]."""
    texts = [given] if isinstance(given, str) else given or ()
    return [word.strip() for text in texts for word in str(text).split(",") if word.strip()]


def keywords(tags: Words) -> list[str]:
    """DICOM keywords in their standard spelling, from keywords in any case or from numbers."""
    if not tags:
        return []
    from dicomprep.readers.header.dictionary import keyword_for, standard_vr, tag_for

    texts = [tags] if isinstance(tags, str) else tags
    names = words(re.sub(r"\b([0-9a-fA-F]{4}), ?([0-9a-fA-F]{4})\b", r"\1\2", text) for text in texts)
    for name in map(keyword_for, names):
        vr = standard_vr(tag_for(name))
        if vr.startswith("O") or (vr == "SQ" and not name.endswith("CodeSequence") and name not in _CODE_SEQUENCES):
            raise SettingError(f"{name} holds neither text, numbers nor codes, so it can't be a column or a filter.")
    return list(map(keyword_for, names))


def _parse_condition(text: str) -> Condition:
    from dicomprep.readers.header.dictionary import standard_vr, tag_for

    if not (match := re.fullmatch(r"\s*([^=!<>]*[^=!<>\s,])\s*(!=|<=|>=|==?|<|>)(.*)", text)):
        raise SettingError(
            f"The filter {text!r} must look like ViewPosition=PA,AP or ImageType!=DERIVED or SliceThickness<=2.5."
        )
    keyword = keywords(match[1])[0]
    sign = match[2].replace("==", "=")
    patterns = (match[3].strip(),) if sign in COMPARISONS else tuple(words(match[3])) or ("",)
    condition = Condition(keyword, sign, patterns, standard_vr(tag_for(keyword)))
    condition.check()
    return condition
