"""A fast walk over plain little-endian headers, which on small slices cost more than the pixels.

It only finds where top-level elements lie, and gives up on anything unusual, which then goes to `walk.py`.
"""

from bisect import bisect_left
from mmap import mmap
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel
from dicomprep.readers.dicom.header import RawElement
from dicomprep.readers.dicom.walk import ITEM, ITEM_END, PIXEL_TAGS, SEQUENCE_END, UNDEFINED, Head
from dicomprep.readers.sniff import LONG_VRS

_SHORT_VRS = b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split()
VR_NAMES: dict[int, str | None] = {int.from_bytes(vr, "little"): vr.decode() for vr in (*_SHORT_VRS, *LONG_VRS)}
HEAD_BYTES = np.zeros(1 << 16, np.uint8)  # the size of an element's tag, VR and length, by VR
HEAD_BYTES[list(VR_NAMES)] = [8] * len(_SHORT_VRS) + [12] * len(LONG_VRS)
VR_NAMES[0] = None
_SQ = int.from_bytes(b"SQ", "little")
_TEXT_VRS = tuple(int.from_bytes(vr, "little") for vr in (b"", b"UI", b"IS", b"DS", b"TM", b"DT"))  # "" is implicit
_TEXT_BYTES = 512  # for all values of one call of `texts`
_PADDING = (0, 32)
_SEPARATOR = 0xFF  # between those values. No ASCII has it
_TRANSFER_SYNTAX = 0x00020010
_IMPLICIT = b"1.2.840.10008.1.2"
_DEFLATED = (b"1.2.840.10008.1.2.1.99", b"1.2.840.10008.1.2.4.95")


class ScannedElements:
    """The top-level elements of a header that the scanner has walked, with the file's meta information."""

    def __init__(self, data: bytes | mmap, array: NDArray[np.uint8], table: NDArray[np.int64]) -> None:
        self._data = data
        self._array = array
        self._table = table
        self._tags = table[:, 0].tolist()

    def find(self, tag: int) -> RawElement | None:
        """One element, as a `Header` takes it."""
        place = bisect_left(self._tags, tag)
        if place == len(self._tags) or self._tags[place] != tag:
            return None
        _, vr, offset, length = self._table[place].tolist()
        return VR_NAMES[vr], self._data[offset : offset + length], not vr

    def packed(self, tags: NDArray[np.int64]) -> bytes:
        """The elements of some rising tags as one string of bytes, which is equal for headers that agree in them."""
        return _pack(self._array, self._table, tags).tobytes()

    def texts(self, tags: NDArray[np.int64]) -> list[str] | None:
        """The values of a few elements without their padding, "" for an absent one. None unless all are short ASCII."""
        room = bytearray(_TEXT_BYTES)
        length = _copy_texts(self._array, self._table, tags, room)
        return None if length < 0 else room[:length].decode("latin-1").split(chr(_SEPARATOR))


def scan(data: bytes | mmap) -> tuple[ScannedElements, Head, str] | None:
    """A file's elements, where its pixel data lies, and its transfer syntax. None if anything is unusual."""
    if data[128:132] != b"DICM":
        return None
    array = np.frombuffer(data, np.uint8)
    table = _locate(array, HEAD_BYTES)
    if not len(table):
        return None
    elements = ScannedElements(data, array, table[:-1])
    tag, vr, offset, length = table[-1].tolist()
    stated = elements.find(_TRANSFER_SYNTAX)
    syntax = cast(bytes, stated[1]).strip(b" \0") if stated else b""
    if not syntax or not syntax.isascii() or syntax in _DEFLATED or (syntax == _IMPLICIT) != (not vr):
        return None
    return elements, Head(tag, VR_NAMES[vr], offset, length), syntax.decode()


@kernel(nogil=True)
def _copy_texts(data: np.ndarray, table: np.ndarray, wanted: np.ndarray, out: bytearray) -> int:
    """Fill `out` with the trimmed values of the `wanted` tags, and return their length; or -1 if that can't be done."""
    at = 0
    for tag in wanted:
        place = min(int(np.searchsorted(table[:, 0], tag)), len(table) - 1)
        found, vr, start, length = table[place]
        stop = start + length if found == tag else start
        if (stop > start and vr not in _TEXT_VRS) or at + stop - start >= len(out):
            return -1
        while start < stop and data[start] in _PADDING:
            start += 1
        while start < stop and data[stop - 1] in _PADDING:
            stop -= 1
        for byte in data[start:stop]:
            if byte > 0x7E or byte == 0x1B:  # these need the character set
                return -1
            out[at] = byte
            at += 1
        out[at] = _SEPARATOR
        at += 1
    return at - 1


@kernel(nogil=True)
def _pack(data: np.ndarray, table: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The elements of the `wanted` tags that are present, each as its tag, VR, length and value."""
    places = np.minimum(np.searchsorted(table[:, 0], wanted), len(table) - 1)
    places = places[table[places, 0] == wanted]
    out = np.empty(table[places, 3].sum() + 12 * len(places), np.uint8)
    at = 0
    for place in places:
        tag, vr, offset, length = table[place]
        for i in range(4):
            out[at + i] = tag >> 8 * i
            out[at + 4 + i] = vr >> 8 * i
            out[at + 8 + i] = length >> 8 * i
        for i in range(length):
            out[at + 12 + i] = data[offset + i]
        at += 12 + length
    return out


@kernel(nogil=True)
def _word(data: np.ndarray, at: int) -> int:
    return int(data[at]) | int(data[at + 1]) << 8


@kernel(nogil=True)
def _locate(data: np.ndarray, head_bytes: np.ndarray) -> np.ndarray:
    """Rows of tag, VR, offset and length that end with the pixel data's; no rows if anything is unusual."""
    table = np.empty((2048, 4), np.int64)
    at = 132
    found = 0
    previous = 0
    depth = 0  # odd inside a sequence of undefined length, even inside one of its items
    ends = np.full(32, UNDEFINED, np.int64)  # by depth, where an item of defined length ends
    in_meta = True
    implicit = False
    while at + 12 <= data.size and found < len(table) and depth + 1 < len(ends) and at <= ends[depth]:
        if at == ends[depth]:
            depth -= 1
        tag = _word(data, at) << 16 | _word(data, at + 2)
        vr = _word(data, at + 4)
        length = _word(data, at + 4) | _word(data, at + 6) << 16
        if depth % 2 or tag >> 16 == 0xFFFE:
            at += 8
            if depth % 2 and tag == ITEM:
                depth += 1
                ends[depth] = UNDEFINED if length == UNDEFINED else at + length
            elif (
                depth and length == 0 and ends[depth] == UNDEFINED and tag == (SEQUENCE_END if depth % 2 else ITEM_END)
            ):
                depth -= 1
                if depth == 0:
                    table[found - 1, 3] = at - 8 - table[found - 1, 2]
            else:
                break
            continue
        if in_meta and tag >> 16 != 2:
            in_meta = False
            implicit = not (65 <= data[at + 4] <= 90 and 65 <= data[at + 5] <= 90)
            if tag >> 16 != 8:
                break
        if implicit:
            vr = 0
            at = at + 8
        elif head_bytes[vr] == 8:
            length = _word(data, at + 6)
            at = at + 8
        elif head_bytes[vr] == 12:
            length = _word(data, at + 8) | _word(data, at + 10) << 16
            at = at + 12
        else:
            break
        if depth == 0:
            if tag <= previous:
                break
            table[found, 0] = tag
            table[found, 1] = vr
            table[found, 2] = at
            table[found, 3] = length
            found = found + 1
            previous = tag
            if tag in PIXEL_TAGS:
                return table[:found]
        if length != UNDEFINED:
            at += length
        elif (implicit or vr == _SQ) and at + 8 <= data.size and _word(data, at) == 0xFFFE:
            depth += 1
        else:
            break
    return table[:0]
