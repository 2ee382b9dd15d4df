"""Finding the elements of any data set (PS3.5 chapter 7), however it bends the rules. `scan.py` is the fast twin."""

import io
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NamedTuple

from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.sniff import HEAD, LONG_VRS, find_start

UNDEFINED = 0xFFFFFFFF
PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
ITEM = 0xFFFEE000
ITEM_END = 0xFFFEE00D
SEQUENCE_END = 0xFFFEE0DD
_SYNTAX = 0x00020010
_UIDS = (0x0020000D, 0x0020000E, 0x00080018)  # of the study, the series and the instance
_DEFLATED = ("1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.4.95")
_BIG_ENDIAN = "1.2.840.10008.1.2.2"
_DEEPEST = 64  # sequences within sequences
_MOST_ZERO_TAGS = 8  # a run of zeros reads as endless empty elements


class Element(NamedTuple):
    vr: str | None  #: None if the file doesn't say
    value: "bytes | list[Item]"  #: a list for a sequence that had to be walked to find its end
    implicit: bool


Elements = dict[int, Element]
#: An item's elements, or its bytes if it could be passed over.
Item = Elements | bytes


class Head(NamedTuple):
    """The start of an element. That of the pixel data says where they lie."""

    tag: int
    vr: str | None
    offset: int  #: of the value
    length: int


class Walker:
    """Reads a stream element by element. What it mends goes into `repairs`."""

    def __init__(self, stream: IO[bytes], size: int | None, little: bool, repairs: set[str], limits: Limits) -> None:
        self._stream = stream
        self._size = size
        self._order = "<" if little else ">"
        self._repairs = repairs
        self._limits = limits
        self.cut_short = False  #: the stream ended within an element
        self._cut_in: int | None = None  # that element's tag, if it ended within its value
        self.stopped_at: Head | None = None

    @classmethod
    def of(cls, data: bytes, little: bool, repairs: set[str]) -> "Walker":
        return cls(io.BytesIO(data), len(data), little, repairs, Limits(header_bytes=len(data) + 16))

    def data_set(self, implicit: bool, stop: Callable[[int], bool] = lambda tag: False, depth: int = 0) -> Elements:
        """Read up to the end of the stream or of the item, or up to a tag for which `stop` is true."""
        if depth > _DEEPEST:
            raise Skip("damaged", f"the header has sequences nested more than {_DEEPEST} deep")
        implicit = implicit if depth and implicit else self._looks_implicit()
        elements: Elements = {}
        zeros = 0
        while zeros <= _MOST_ZERO_TAGS:
            start = self._stream.tell()
            if (head := self._head(implicit)) is None or head.tag == ITEM_END:
                break
            if stop(head.tag) or (depth and head.tag in (ITEM, SEQUENCE_END)):
                self.stopped_at = head if stop(head.tag) else None
                if depth:
                    self._repairs.add("an item lacks its delimiter")
                self._stream.seek(start)
                break
            zeros += head.tag == 0
            elements[head.tag] = Element(head.vr, self._value(head, implicit, depth), implicit)
            if self.cut_short and not depth:
                self._cut_in = head.tag
        return elements

    def whole_elements(self, implicit: bool, stop: Callable[[int], bool]) -> Elements:
        """The same without an element that the stream ends in, since half an ID or a UID could pass for another."""
        return {tag: element for tag, element in self.data_set(implicit, stop).items() if tag != self._cut_in}

    def items(self, implicit: bool, depth: int = 0) -> list[Item]:
        """Read up to the end of the stream or of the sequence."""
        items: list[Item] = []
        while (head := self._head(implicit=True)) and head.tag != SEQUENCE_END:
            if head.tag == ITEM:
                items.append(
                    self.data_set(implicit, depth=depth + 1) if head.length == UNDEFINED else self._read(head.length)
                )
            elif head.tag != ITEM_END:
                self._repairs.add("a sequence lacks its delimiter")
                self._stream.seek(head.offset - 8)
                break
        return items

    def _value(self, head: Head, implicit: bool, depth: int) -> bytes | list[Item]:
        if head.length != UNDEFINED:
            return self._read(head.length)
        if head.vr in ("SQ", "UN") or self._peek(2) == struct.pack(self._order + "H", 0xFFFE):
            return self.items(implicit or head.vr == "UN", depth)
        value = bytearray()  # plain bytes, which only a delimiter ends
        delimiter = struct.pack(self._order + "HHI", 0xFFFE, 0xE0DD, 0)
        while not value.endswith(delimiter) and (more := self._read(2)):
            value += more
        return bytes(value.removesuffix(delimiter))

    def _looks_implicit(self) -> bool:
        return not _is_vr(self._peek(6)[4:])

    def _head(self, implicit: bool) -> Head | None:
        if not self._peek(1) or len(data := self._read(8)) < 8:
            return None
        group, number, vr, length = struct.unpack(self._order + "HH2sH", data)
        if implicit or group == 0xFFFE or not _is_vr(vr):  # some writers change to implicit VRs midway
            (length,) = struct.unpack(self._order + "I", data[4:])
            return Head(group << 16 | number, None, self._stream.tell(), length)
        if vr in LONG_VRS:
            (length,) = struct.unpack(self._order + "I", self._read(4).ljust(4, b"\0"))
        return Head(group << 16 | number, vr.decode("latin-1"), self._stream.tell(), length)

    def _peek(self, length: int) -> bytes:
        data = self._stream.read(length)
        self._stream.seek(-len(data), io.SEEK_CUR)
        return data

    def _read(self, length: int) -> bytes:
        end = self._stream.tell() + length
        if self._size is None or end <= self._size:
            self._limits.check("header_bytes", end)
        data = self._stream.read(min(length, self._limits.header_bytes))
        self.cut_short |= len(data) < length
        return data


class DataSetStart(NamedTuple):
    """A file whose meta information has been read. Its stream stands at the data set."""

    meta: Elements
    blob: Blob  #: inflated, if the data set is deflated
    syntax: str  #: the Transfer Syntax UID, or "" for a file that states none
    implicit: bool
    little: bool


def start_of_data_set(blob: Blob, repairs: set[str], limits: Limits) -> DataSetStart:
    """Read a file up to its data set, whether or not it has a preamble and meta information."""
    head = blob.peek(0, HEAD)
    start = None if head[128:132] == b"DICM" else find_start(head)
    offset, implicit, little = start or (132, False, True)
    if offset % 4:
        repairs.add("stray bytes before the data set")
    blob.stream.seek(offset)
    meta = Walker(blob.stream, blob.size, True, repairs, limits).whole_elements(False, lambda tag: tag >> 16 != 2)
    offset = blob.stream.tell()
    syntax = _uid(meta, _SYNTAX)
    if syntax in _DEFLATED:
        blob = inflate(blob, offset)
        offset = 0
    if syntax or offset != (start.offset if start else None):
        # The first group's number is small, so its bytes show their order even where the syntax lies.
        first = blob.peek(offset, 2).ljust(2, b"\0")
        little = first[0] > first[1] if any(first) else syntax != _BIG_ENDIAN
    blob.stream.seek(offset)
    return DataSetStart(meta, blob, syntax, implicit, little)


def uids_in(data: bytes) -> tuple[str, ...]:
    """The UIDs of a file's study, series and instance; each "" if it can't be read. It needs no pydicom."""
    elements: Elements = {}
    limits = Limits()
    with suppress(Skip, zlib.error, struct.error):
        _, blob, _, implicit, little = start_of_data_set(Blob(io.BytesIO(data), len(data)), set(), limits)
        walker = Walker(blob.stream, blob.size, little, set(), limits)
        elements = walker.whole_elements(implicit, max(_UIDS).__lt__)
    return tuple(_uid(elements, tag) for tag in _UIDS)


def _uid(elements: Elements, tag: int) -> str:
    value = elements[tag].value if tag in elements else b""
    return value.decode("latin-1").replace("\0", " ").strip() if isinstance(value, bytes) else ""


def _is_vr(letters: bytes) -> bool:
    return letters.isalpha() and letters.isupper()
