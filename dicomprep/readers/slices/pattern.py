"""Recognising, in one compiled call, a header that is like an earlier one."""

from collections.abc import Sequence, Set
from mmap import mmap

import numpy as np

from dicomprep.jit import kernel
from dicomprep.readers.header.scan import HEAD_BYTES, gather, locate

_TEXT_VRS = tuple(int.from_bytes(vr, "little") for vr in (b"", b"UI", b"IS", b"DS", b"TM", b"DT"))  # first, implicit
_ROOM = 512  # for the values of the own elements together
_BETWEEN = 0xFF  # two of those values. No ASCII has it.


class Pattern:
    """Matches files that are like `data` in the `shared` tags, and in the kind and length of their pixel data.

    An element that is absent there must be absent too. The `own` elements may hold any ASCII text.
    """

    def __init__(self, data: bytes | mmap, shared: Set[int], own: Sequence[int]) -> None:
        array = np.frombuffer(data, np.uint8)
        table = locate(array, HEAD_BYTES)
        tags = np.array(sorted(shared), np.int64)
        self._picked = bytearray(_ROOM)
        values = gather(array, table[:-1], tags)
        own_tags = np.array(own, np.int64)
        self._arguments = HEAD_BYTES, tags, values, table[-1].copy(), own_tags, np.frombuffer(self._picked, np.uint8)

    def match(self, data: bytes | mmap) -> tuple[int, bytes] | None:
        """Where the pixel data begins, and the own elements' values for `split`."""
        if data[128:132] != b"DICM":
            return None
        start, length = _match(np.frombuffer(data, np.uint8), *self._arguments)
        return (start, bytes(self._picked[:length])) if start else None


def split(values: bytes) -> list[str]:
    """Each own element's value, without its padding. That of an absent one is empty."""
    return [value.strip(" \0") for value in values.decode("latin-1").split(chr(_BETWEEN))]


@kernel(nogil=True)
def _match(
    data: np.ndarray,
    head_bytes: np.ndarray,
    tags: np.ndarray,
    values: np.ndarray,
    pixels: np.ndarray,
    own: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """The offset of the pixel data, or else 0; and the length of the `own` elements' values in `out`."""
    table = locate(data, head_bytes)
    if not len(table):
        return 0, 0
    tag, vr, start, length = table[-1]
    if tag != pixels[0] or vr != pixels[1] or length != pixels[3]:
        return 0, 0
    found = gather(data, table[:-1], tags)
    if len(found) != len(values):
        return 0, 0
    for i in range(len(values)):
        if found[i] != values[i]:
            return 0, 0
    at = 0
    for wanted in own:
        place = 0
        while place + 1 < len(table) and table[place, 0] < wanted:
            place += 1
        tag, vr, offset, length = table[place]
        if tag != wanted:
            length = 0
        if (length and vr not in _TEXT_VRS) or at + length >= len(out):
            return 0, 0
        for i in range(length):
            if data[offset + i] > 0x7E or data[offset + i] == 0x1B:  # these need the character set
                return 0, 0
            out[at + i] = data[offset + i]
        out[at + length] = _BETWEEN
        at += length + 1
    return start, at - 1
