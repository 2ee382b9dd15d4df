"""Which files a run wants: formats, modalities, localisers, and the tests of `--where`."""

import re
from typing import TYPE_CHECKING, NamedTuple

from dicomprep.cache.conditions import (
    PATH,
    Condition,
    Expectation,
    FromList,
    Texts,
    Where,
    parse_conditions,
    split_commas,
)
from dicomprep.checks import one_of
from dicomprep.errors import Skip
from dicomprep.readers.sniff import FORMATS

if TYPE_CHECKING:
    from dicomprep.readers.image import Image

#: The details of a file that was filtered. A keyword follows the first.
FAILS_THE_TEST = "it fails the test on "
LOCALIZER = "a localizer"
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "nii": "nifti", "mha": "metaimage", "mhd": "metaimage"}


class Selection(NamedTuple):
    """The filters of a run."""

    formats: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    localizers: bool = True

    @classmethod
    def parse(
        cls,
        formats: Texts = (),
        modality: Texts = (),
        where: Where = (),
        localizers: bool = True,
        encoding: str | None = None,
    ) -> "Selection":
        names = [_ALIASES.get(word.lower().lstrip("."), word) for word in split_commas(formats)]
        names = [one_of("A format", name, ("dicom", "all", *FORMATS)) for name in names]
        conditions = parse_conditions(where, encoding)
        if modalities := split_commas(modality):
            conditions.append(Condition("Modality", "=", tuple(modalities)))
        return cls(tuple(f for f in FORMATS if f in names or "all" in names), tuple(conditions), localizers)

    @property
    def queries(self) -> tuple[Condition, ...]:
        """The conditions that a server may apply. It would leave out the files that lack an expected attribute."""
        return tuple(condition for condition in self.conditions if not isinstance(condition, Expectation))

    @property
    def lists(self) -> list[FromList]:
        """The conditions whose values come from a file."""
        return [condition for condition in self.conditions if isinstance(condition, FromList)]

    def of_path(self, path: str) -> Skip | None:
        """The skip of a file that its path alone leaves out, so that it doesn't matter if it can't be read."""
        is_wanted = all(condition.holds(path) for condition in self.conditions if condition.keyword == PATH)
        return None if is_wanted else Skip("filtered", FAILS_THE_TEST + PATH)

    def check(self, image: "Image", path: str) -> None:
        """Raise `Skip` for an image that is not wanted. `path` is its file's, within the source."""
        for condition in self.conditions:
            if not condition.holds(path if condition.keyword == PATH else image.tag(condition.keyword)):
                raise Skip("filtered", f"{FAILS_THE_TEST}{condition.keyword}")  # a value could name a patient
        if not self.localizers and image.is_localizer():
            raise Skip("filtered", LOCALIZER)


def keywords(tags: Texts) -> list[str]:
    """DICOM keywords in their standard spelling, from keywords in any case or from numbers."""
    if not tags:
        return []
    from dicomprep.attributes import text_keyword

    texts = [tags] if isinstance(tags, str) else tags
    names = split_commas(re.sub(r"\b([0-9a-fA-F]{4}), ?([0-9a-fA-F]{4})\b", r"\1\2", text) for text in texts)
    return list(map(text_keyword, names))
