"""A fast walk over plain little-endian headers, which on small slices cost more than the pixels.

It only finds where top-level elements lie, and gives up on anything unusual, which then goes to `walk.py`.
"""

from bisect import bisect_left
from mmap import mmap

import numpy as np

from dicomprep.jit import kernel
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.walk import ITEM, ITEM_END, PIXEL_TAGS, SEQUENCE_END, UNDEFINED, Head
from dicomprep.readers.sniff import LONG_VRS

_SHORT_VRS = b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split()
VR_NAMES: dict[int, str | None] = {int.from_bytes(vr, "little"): vr.decode() for vr in (*_SHORT_VRS, *LONG_VRS)}
HEAD_BYTES = np.zeros(1 << 16, np.uint8)  # the size of an element's tag, VR and length, by VR
HEAD_BYTES[list(VR_NAMES)] = [8] * len(_SHORT_VRS) + [12] * len(LONG_VRS)
VR_NAMES[0] = None
_SQ = int.from_bytes(b"SQ", "little")
_IMPLICIT = b"1.2.840.10008.1.2"
_DEFLATED = (b"1.2.840.10008.1.2.1.99", b"1.2.840.10008.1.2.4.95")


def scan(data: bytes | mmap) -> tuple[Header, Head] | None:
    """The header, with the file's meta information in it, and where the pixel data lies."""
    if data[128:132] != b"DICM":
        return None
    array = np.frombuffer(data, np.uint8)
    table = locate(array, HEAD_BYTES)
    if not len(table):
        return None
    elements = table[:-1]
    tags = elements[:, 0].tolist()

    def find(tag: int) -> tuple[str | None, bytes, bool] | None:
        place = bisect_left(tags, tag)
        if place == len(tags) or tags[place] != tag:
            return None
        _, vr, offset, length = elements[place].tolist()
        return VR_NAMES[vr], data[offset : offset + length], not vr

    tag, vr, offset, length = table[-1].tolist()
    syntax = (find(0x00020010) or (None, b""))[1].strip(b" \0")
    if not syntax or not syntax.isascii() or syntax in _DEFLATED or (syntax == _IMPLICIT) != (not vr):
        return None
    header = Header(find, True, set())
    header.gather = lambda wanted: gather(array, elements, wanted).tobytes()
    return header, Head(tag, VR_NAMES[vr], offset, length)


@kernel(nogil=True)
def gather(data: np.ndarray, table: np.ndarray, wanted: np.ndarray) -> np.ndarray:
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
def locate(data: np.ndarray, head_bytes: np.ndarray) -> np.ndarray:
    """Rows of tag, VR, offset and length that end with the pixel data's; no rows if in any doubt."""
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
