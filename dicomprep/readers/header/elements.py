"""The values of a DICOM header.

They are converted only when asked for, and leniently: what can't be read counts as absent, and is noted in `repairs`.
"""

import math
import struct
from collections.abc import Callable

import numpy as np

from dicomprep.readers.header.dictionary import BINARY, decode_text, standard_vr, tag_for
from dicomprep.readers.header.walk import Item, Walker

#: A VR, the bytes or the items, and whether it is implicit.
Element = tuple[str | None, bytes | list[Item], bool]
#: Finds an element by its tag.
Finder = Callable[[int], Element | None]


class Header:
    """A data set or a sequence item. An empty element counts as absent."""

    def __init__(self, find: Finder, little: bool, repairs: set[str], character_set: str = "") -> None:
        self._find = find
        self.little = little
        self.repairs = repairs  #: shared by all headers of a file
        self._inherited_character_set = character_set
        self._items: dict[str, list[Header]] = {}
        #: Gives the elements of some rising tags as one string of bytes. It is None where that would be slow.
        self.gather: Callable[[np.ndarray], bytes] | None = None

    def watched(self) -> tuple["Header", set[int]]:
        """A twin with its own repairs, and the set in which it notes each tag that is looked for."""
        seen: set[int] = set()

        def find(tag: int) -> Element | None:
            seen.add(tag)
            return self._find(tag)

        def gather(tags: np.ndarray) -> bytes:
            assert self.gather
            seen.update(tags.tolist())
            return self.gather(tags)

        twin = Header(find, self.little, set(), self._inherited_character_set)
        twin.gather = self.gather and gather
        return twin, seen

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
        """The first value."""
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
