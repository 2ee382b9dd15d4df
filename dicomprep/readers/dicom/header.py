"""The values of a DICOM header, by their keywords, for a whole file or for one frame.

Values are converted only when asked for, and leniently: what can't be read counts as absent, and is noted in `repairs`.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping
from functools import cached_property

from pydicom import charset, config, uid, valuerep

from dicomprep.attributes import standard_vr, tag_for
from dicomprep.readers.dicom.walk import Item, Walker

#: The `struct` codes of the VRs that hold binary numbers.
BINARY = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d", "UV": "Q", "SV": "q"}
#: A VR, the bytes or the items, and whether it is implicit.
RawElement = tuple[str | None, bytes | list[Item], bool]
#: Finds an element by its tag.
Finder = Callable[[int], RawElement | None]
_UNASSIGNED = ("UnassignedPerFrameConvertedAttributesSequence", "UnassignedSharedConvertedAttributesSequence")
#: What some classic attributes are called among a frame's content.
_IN_FRAME_CONTENT = {
    "AcquisitionDateTime": "FrameAcquisitionDateTime",
    "ActualFrameDuration": "FrameAcquisitionDuration",
}


def uid_name(value: str) -> str:
    """The standard's name for a UID, or the UID itself."""
    return uid.UID(value, config.IGNORE).name


def decode_text(data: bytes, character_set: str) -> str:
    """A text value, by its data set's Specific Character Set. An unknown set is taken as Latin-1."""
    names = [re.sub(r"^ISO.IR.", "ISO_IR ", name.strip()) for name in character_set.split("\\")]
    names = [re.sub(r"^ISO.2022.IR.", "ISO 2022 IR ", name) for name in names]
    encodings = [charset.python_encoding.get(name, "latin_1") for name in names]
    if b"\x1b" not in data:
        return data.decode(encodings[0], errors="replace")
    return charset.decode_bytes(data, encodings, valuerep.TEXT_VR_DELIMS)


class Header:
    """A data set or a sequence item. An empty element counts as absent."""

    def __init__(self, find: Finder, little: bool, repairs: set[str], character_set: str = "") -> None:
        self._find = find
        self.little = little
        self.repairs = repairs  #: shared by all headers of a file
        self._inherited_character_set = character_set
        self._items: dict[str, list[Header]] = {}

    def watched(self) -> tuple["Header", set[int]]:
        """A twin with its own repairs, and the set in which it notes each tag that is looked for."""
        seen: set[int] = set()

        def find(tag: int) -> RawElement | None:
            seen.add(tag)
            return self._find(tag)

        return Header(find, self.little, set(), self._inherited_character_set), seen

    def with_values_of(self, others: list["Header"], aliases: Mapping[str, str]) -> "Header":
        """A header that looks in `others` before this one. In those, a keyword may also go by its alias."""
        alias_tags = {tag_for(keyword): tag_for(alias) for keyword, alias in aliases.items()}
        finders = [other._find for other in others]  # noqa: SLF001

        def find(tag: int) -> RawElement | None:
            found = (look(wanted) for wanted in (tag, alias_tags.get(tag)) if wanted for look in finders)
            return next((element for element in found if element and element[1]), None) or self._find(tag)

        return Header(find, self.little, self.repairs, self._inherited_character_set)

    def raw(self, keyword: str) -> tuple[str, bytes] | None:
        """The VR and the bytes of an element that is no sequence."""
        tag = tag_for(keyword)
        element = self._find(tag)
        if element is None:
            return None
        vr, value, _ = element
        if not value or isinstance(value, list):
            return None
        return standard_vr(tag) if vr is None or vr == "UN" else vr, value

    def text(self, keyword: str) -> str | None:
        """The value as text, with a backslash between several values."""
        if (element := self.raw(keyword)) is None:
            return None
        vr, data = element
        if vr in BINARY:
            return "\\".join(map(str, self.numbers(keyword))) or None
        if data.isascii() and b"\x1b" not in data:
            return data.decode().strip(" \0") or None
        return decode_text(data, self._character_set).strip(" \0") or None

    def numbers(self, keyword: str) -> tuple[float, ...]:
        """The values as finite numbers; none if any of them isn't one."""
        if (element := self.raw(keyword)) is None:
            return ()
        vr, data = element
        try:
            if code := BINARY.get(vr):
                layout = f"{'<' if self.little else '>'}{len(data) // struct.calcsize(code)}{code}"
                found = struct.unpack_from(layout, data)
            else:
                if b"," in data:
                    self.repairs.add(f"{keyword} has a decimal comma")
                data = data.replace(b",", b".").strip(b" \0\\")
                found = tuple(map(float, data.split(b"\\"))) if data else ()
            if all(map(math.isfinite, found)):
                return found
        except ValueError:
            pass
        self.repairs.add(f"{keyword} is not a number")
        return ()

    def number(self, keyword: str) -> float | None:
        """The first value of an attribute, as a number."""
        found = self.numbers(keyword)
        return found[0] if found else None

    def integer(self, keyword: str) -> int | None:
        """The first value, if it fits in 64 bits."""
        found = self.numbers(keyword)
        return int(found[0]) if found and abs(found[0]) < 2**63 else None

    def items(self, keyword: str) -> list["Header"]:
        """The items of a sequence."""
        if keyword not in self._items:
            element = self._find(tag_for(keyword))
            self._items[keyword] = self._parse_items(*element) if element and element[1] else []
        return self._items[keyword]

    def _parse_items(self, vr: str | None, content: bytes | list[Item], implicit: bool) -> list["Header"]:
        little = self.little or (vr == "UN" and isinstance(content, bytes))  # PS3.5 6.2.2
        implicit = implicit or vr == "UN"
        items = Walker.of(content, little, self.repairs).items(implicit) if isinstance(content, bytes) else content
        headers = []
        character_set = self._character_set
        for item in items:
            elements = (
                Walker.of(item, little, self.repairs).data_set(implicit, depth=1) if isinstance(item, bytes) else item
            )
            headers.append(Header(elements.get, little, self.repairs, character_set))
        return headers

    @property
    def _character_set(self) -> str:
        declared = self.raw("SpecificCharacterSet")
        return declared[1].decode("latin-1").strip(" \0") if declared else self._inherited_character_set


class FrameHeader:
    """The header of one frame: its own functional groups, the shared ones, then the top level (PS3.3 C.7.6.16)."""

    def __init__(self, header: Header, frame: int) -> None:
        self.top = header
        self.index = frame

    @cached_property
    def _groups(self) -> list[Header]:
        per_frame = self.top.items("PerFrameFunctionalGroupsSequence")[self.index : self.index + 1]
        return per_frame + self.top.items("SharedFunctionalGroupsSequence")[:1]

    @property
    def enhanced(self) -> bool:
        return bool(self._groups)

    @cached_property
    def classic(self) -> Header:
        """The header of the classic image that a legacy converted frame was made of, or else the top level.

        The conversion moves what has no place in an enhanced image into two sequences (PS3.3 C.7.6.16.2.25).
        """
        unassigned = [item for macro in _UNASSIGNED for item in self.items(macro)]
        if not unassigned:
            return self.top
        return self.top.with_values_of(unassigned + self.items("FrameContentSequence"), _IN_FRAME_CONTENT)

    def items(self, macro: str) -> list[Header]:
        """The items of the sequence `macro`, the most specific first."""
        return [item for group in self._groups for item in group.items(macro)]

    def within(self, macro: str) -> list[Header]:
        """Where to look for a frame's attribute: in its items of a functional group, and then at the top level."""
        return [*self.items(macro), self.top] if self._groups else [self.top]

    def numbers(self, macro: str, keyword: str) -> tuple[float, ...]:
        for header in self.within(macro):
            if found := header.numbers(keyword):
                return found
        return ()

    def number(self, macro: str, keyword: str) -> float | None:
        found = self.numbers(macro, keyword)
        return found[0] if found else None

    def in_vector(self, keyword: str) -> float | None:
        """The frame's own value of an attribute that has one for each frame, as in nuclear medicine."""
        values = self.top.numbers(keyword)
        return values[self.index] if self.index < len(values) else None

    def text(self, macro: str, keyword: str) -> str | None:
        for header in self.within(macro):
            if found := header.text(keyword):
                return found
        return None
