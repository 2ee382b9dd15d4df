"""DICOM headers. This is the only file that touches pydicom.

pydicom finds the elements, unless `scan.py` can. Values are converted here, only when asked for, and
leniently: what can't be read counts as absent and is noted in `repairs`.
"""

import math
import struct
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from pydicom import charset, datadict, filereader, uid, valuerep, values
from pydicom.dataelem import RawDataElement

from dicomprep.errors import SettingError, suggest
from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.header.scan import PIXEL_TAGS, scan
from dicomprep.readers.sniff import HEAD, find_start

_BINARY = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d", "UV": "Q", "SV": "q"}
_DEFLATED = ("1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.4.95")
_BIG_ENDIAN = "1.2.840.10008.1.2.2"

# An element's VR (None if the file doesn't say), its bytes or its parsed items, and whether it is implicit.
Element = tuple[str | None, Any, bool]


@cache
def tag_for(name: str) -> int:
    """The tag of a keyword such as "PatientSex", in any case, or of a number such as "0010,0040"."""
    if (tag := datadict.tag_for_keyword(name)) is not None and name:
        return tag
    digits = name.strip("() ").replace(",", "").replace(" ", "")
    if len(digits) == 8 and all(c in "0123456789abcdefABCDEF" for c in digits):
        return int(digits, 16)
    for keyword, tag in datadict.keyword_dict.items():
        if keyword and keyword.lower() == digits.lower():
            return tag
    raise SettingError(f"{name!r} is no DICOM keyword. {suggest(name, datadict.keyword_dict)}".strip())


def keyword_for(name: str) -> str:
    """The standard spelling of what `tag_for` accepts."""
    tag = tag_for(name)
    return datadict.keyword_for_tag(tag) or f"{tag >> 16:04X},{tag & 0xFFFF:04X}"


def is_numeric(keyword: str) -> bool:
    return _standard_vr(tag_for(keyword)) in ("DS", "IS", *_BINARY)


def uid_name(value: str) -> str:
    """The standard's name for a UID, or the UID itself."""
    with warnings.catch_warnings(action="ignore"):
        return uid.UID(value).name


@cache
def _standard_vr(tag: int) -> str:
    return datadict.dictionary_VR(tag)[:2] if datadict.dictionary_has_tag(tag) else "UN"


class Header:
    """A data set or a sequence item. An empty element counts as absent."""

    def __init__(self, find: Callable[[int], Element | None], little: bool, parent: "Header | None" = None) -> None:
        self._find = find
        self.little = little
        self._parent = parent
        self._items: dict[str, list[Header]] = {}
        self.repairs: set[str] = parent.repairs if parent else set()

    def raw(self, keyword: str) -> tuple[str, bytes] | None:
        """The VR and the bytes of an element that is no sequence."""
        tag = tag_for(keyword)
        element = self._find(tag)
        if element is None or not element[1] or not isinstance(element[1], bytes):
            return None
        vr = element[0]
        return _standard_vr(tag) if vr is None or vr == "UN" else vr, element[1]

    def text(self, keyword: str) -> str | None:
        """The value as text, with a backslash between several values."""
        if (element := self.raw(keyword)) is None:
            return None
        vr, data = element
        if vr in _BINARY:
            return "\\".join(map(str, self.numbers(keyword))) or None
        if data.isascii() and b"\x1b" not in data:
            return data.decode().strip(" \0") or None
        return self._decode(data).strip(" \0") or None

    def numbers(self, keyword: str) -> tuple[float, ...]:
        """The values as finite numbers; none if any of them isn't one."""
        if (element := self.raw(keyword)) is None:
            return ()
        vr, data = element
        try:
            if code := _BINARY.get(vr):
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

    def _parse_items(self, vr: str | None, content: Any, implicit: bool) -> list["Header"]:
        little = self.little or vr == "UN"  # PS3.5 6.2.2
        if isinstance(content, bytes):
            with warnings.catch_warnings(action="ignore"):
                content = values.convert_SQ(content, implicit or vr == "UN", little)
        return [Header(_finder(item), little, self) for item in content]

    def _decode(self, data: bytes) -> str:
        declared = self.raw("SpecificCharacterSet")
        if declared is None and self._parent:
            return Header._decode(self._parent, data)
        names = declared[1].decode("latin-1").strip(" \0").split("\\") if declared else ["ISO_IR 100"]
        with warnings.catch_warnings(action="ignore"):
            try:
                return charset.decode_bytes(data, charset.convert_encodings(names), valuerep.TEXT_VR_DELIMS)
            except (LookupError, ValueError):
                return data.decode("latin-1")


def _finder(dataset: Any) -> Callable[[int], Element | None]:
    def find(tag: int) -> Element | None:
        element = dataset.get_item(tag, keep_deferred=True)
        if element is None:
            return None
        if isinstance(element, RawDataElement):
            return element.VR, element.value, element.is_implicit_VR
        return element.VR, element.value, False

    return find


class PixelElement(NamedTuple):
    """Where the pixel data lies in its blob."""

    tag: int
    vr: str | None
    offset: int
    length: int


class Parsed(NamedTuple):
    meta: Header
    header: Header
    pixels: PixelElement | None
    blob: Blob  # inflated, if the data set was deflated


def parse(blob: Blob, limits: Limits) -> Parsed:
    """Read a file's header, up to its pixel data."""
    if blob.data is not None and (found := scan(blob.data)):
        find, pixels = found
        limits.check("header_bytes", pixels[2])
        header = Header(find, little=True)
        return Parsed(header, header, PixelElement(*pixels), blob)
    return parse_with_pydicom(blob, limits)


def parse_with_pydicom(blob: Blob, limits: Limits) -> Parsed:
    """The same as `parse`, for any header however unusual."""
    head = blob.peek(0, HEAD)
    start = None if head[128:132] == b"DICM" else find_start(head)
    offset, implicit, little = start or (132, False, True)
    pixels = None
    zeros = 0

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        nonlocal pixels, zeros
        zeros += tag == 0
        if tag in PIXEL_TAGS:
            pixels = PixelElement(int(tag), vr, stream.tell(), length)
        return tag in PIXEL_TAGS or zeros > 8  # a run of zeros reads as endless empty elements

    with warnings.catch_warnings(action="ignore"):
        stream = _guarded(blob, offset, limits)
        meta_set = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
        meta = Header(_finder(meta_set), little=True)
        offset = stream.tell()
        syntax = meta.text("TransferSyntaxUID")
        if syntax in _DEFLATED:
            blob = inflate(blob, offset)
            offset = 0
        if syntax or offset != (start.offset if start else None):
            # The first group's number is small, so its bytes show their order even where the syntax lies.
            first = blob.peek(offset, 2).ljust(2, b"\0")
            little = first[0] > first[1] if any(first) else syntax != _BIG_ENDIAN
        stream = _guarded(blob, offset, limits)  # pydicom sees for itself whether VRs are implicit
        dataset = filereader.read_dataset(stream, implicit, little, stop_when=at_pixels)
    header = Header(_finder(dataset), little)
    if start and start.offset % 4:
        header.repairs.add("stray bytes before the data set")
    if pixels is None and stream.cut_short:
        header.repairs.add(CUT_SHORT)
    return Parsed(meta, header, pixels, blob)


CUT_SHORT = "the header is cut short"


class _Guard:
    """A stream that refuses to be read past the header limit, and notices a value that ends early."""

    def __init__(self, blob: Blob, limits: Limits) -> None:
        self._blob = blob
        self._limits = limits
        self.cut_short = False
        self.seek = blob.stream.seek
        self.tell = blob.stream.tell

    def read(self, length: int) -> bytes:
        end = self.tell() + length
        if end > self._limits.header_bytes and (self._blob.size is None or end <= self._blob.size):
            self._limits.check("header_bytes", end)
        data = self._blob.stream.read(min(length, self._limits.header_bytes))
        self.cut_short |= len(data) < length and (length != 8 or len(data) > 0)
        return data


def _guarded(blob: Blob, offset: int, limits: Limits) -> Any:
    blob.stream.seek(offset)
    return _Guard(blob, limits)
