"""Detecting a file's format from its first bytes. File names are ignored."""

import re
import struct
import zlib
from typing import NamedTuple

HEAD = 4096  # the bytes that `sniff` wants
PICTURES = ("png", "jpeg", "tiff")
VOLUMES = ("nifti", "nrrd", "metaimage")
#: What `--formats` takes.
FORMATS = (*PICTURES, *VOLUMES)
ARCHIVES = ("zip", "tar", "tar.gz")
#: The value representations whose length takes four bytes (PS3.5 7.1.2).
LONG_VRS = (b"OB", b"OD", b"OF", b"OL", b"OV", b"OW", b"SQ", b"SV", b"UC", b"UN", b"UR", b"UT", b"UV")

_MAGIC = {
    b"\x89PNG\r\n\x1a\n": "png",
    b"\xff\xd8\xff": "jpeg",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
    b"II+\0": "tiff",
    b"NRRD000": "nrrd",
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    **dict.fromkeys((b"\xfd7zXZ\0", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07", b"\x28\xb5\x2f\xfd"), "packed"),
    **{b"BZh%d1AY&SY" % level: "packed" for level in range(1, 10)},
    b"\0\x05\x16\x07": "litter",  # AppleDouble
    b"\0\0\0\x01Bud1": "litter",  # .DS_Store
}


class Start(NamedTuple):
    """Where the first DICOM element lies, and how it is encoded."""

    offset: int
    implicit: bool
    little: bool


def sniff(head: bytes) -> str | None:
    """One of "dicom", "gzip", "packed" (in another way), "litter", `FORMATS` and `ARCHIVES`, or None."""
    if head[128:132] == b"DICM":
        return "dicom"
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    if _is_tar(head):
        return "tar"
    if head.startswith(b"\x1f\x8b"):
        try:
            inner = zlib.decompressobj(31).decompress(head, 512)
        except zlib.error:
            return "gzip"
        return "tar.gz" if _is_tar(inner) else "gzip"
    if head[344:348] == b"n+1\0" or head[4:8] == b"n+2\0":
        return "nifti"
    if re.match(rb"\s*(ObjectType|NDims|Comment)\s*=", head) and b"DimSize" in head:
        return "metaimage"
    return "dicom" if find_start(head) else None


def _is_tar(head: bytes) -> bool:
    """Old v7 archives have no magic, but the header's checksum, in which its own field counts as spaces."""
    if head[257:262] == b"ustar":
        return True
    stated = re.fullmatch(rb" *([0-7]{4,7})[ \0]+", head[148:156])
    return stated is not None and int(stated[1], 8) == sum(head[:148]) + 8 * 32 + sum(head[156:512])


def find_start(head: bytes) -> Start | None:
    """The start of a data set that lacks the preamble, the "DICM" prefix or both."""
    for offset in (0, 128, 132, 4, 1, 2, 3):
        for implicit, little in ((False, True), (True, True), (False, False), (True, False)):
            if _reads_as_elements(head, Start(offset, implicit, little)):
                return Start(offset, implicit, little)
    return None


def _reads_as_elements(head: bytes, start: Start) -> bool:
    """Whether three elements follow in rising order, beginning in one of the first groups."""
    order = "<" if start.little else ">"
    at = start.offset
    previous = -1
    for seen in range(3):
        if at + 12 > len(head):
            return False
        group, element, vr, length = struct.unpack_from(order + "HH2sH", head, at)
        tag = group << 16 | element
        if tag <= previous or (seen == 0 and (group not in (0, 2, 8) or element > 0x60)):
            return False
        if previous == 0x00020010 and group != 2:  # after the transfer syntax, the encoding may change
            return True
        if start.implicit:
            (length,) = struct.unpack_from(order + "I", head, at + 4)
        elif not (vr.isalpha() and vr.isupper()):
            return False
        elif vr in LONG_VRS:
            at += 4
            (length,) = struct.unpack_from(order + "I", head, at + 4)
        if length == 0xFFFFFFFF:  # a sequence, which must go on with an item or its end
            return seen > 0 and head[at + 8 : at + 10] == struct.pack(order + "H", 0xFFFE)
        if length > 1024 or (tag == 0 and length != 4):
            return False
        at = at + 8 + length
        previous = tag
    return True
