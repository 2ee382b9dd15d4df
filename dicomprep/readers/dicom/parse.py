"""Reading the header of a DICOM file."""

from typing import NamedTuple

from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob, inflate
from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.scan import ScannedElements, scan
from dicomprep.readers.dicom.walk import PIXEL_TAGS, Head, Walker
from dicomprep.readers.sniff import HEAD, find_start

CUT_SHORT = "the header is cut short"
_DEFLATED = ("1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.4.95")
_BIG_ENDIAN = "1.2.840.10008.1.2.2"


class Parsed(NamedTuple):
    """A file's header, and where its pixel data lies."""

    meta: Header
    header: Header
    pixels: Head | None
    blob: Blob  #: inflated, if the data set was deflated
    syntax: str  #: the Transfer Syntax UID, or "" for a file that states none
    elements: ScannedElements | None = None  #: where the scanner could walk the header


def parse(blob: Blob, limits: Limits) -> Parsed:
    """Read a file's header, up to its pixel data."""
    if blob.data is not None and (found := scan(blob.data)):
        elements, pixels, syntax = found
        limits.check("header_bytes", pixels.offset)
        header = Header(elements.find, True, set())
        return Parsed(header, header, pixels, blob, syntax, elements)
    return parse_plainly(blob, limits)


def parse_plainly(blob: Blob, limits: Limits) -> Parsed:
    """The same as `parse`, for any header however unusual."""
    head = blob.peek(0, HEAD)
    start = None if head[128:132] == b"DICM" else find_start(head)
    offset, implicit, little = start or (132, False, True)
    repairs: set[str] = set()
    blob.stream.seek(offset)
    meta_set = Walker(blob.stream, blob.size, True, repairs, limits).whole_elements(False, lambda tag: tag >> 16 != 2)
    meta = Header(meta_set.get, True, repairs)
    offset = blob.stream.tell()
    syntax = meta.text("TransferSyntaxUID")
    if syntax in _DEFLATED:
        blob = inflate(blob, offset)
        offset = 0
    if syntax or offset != (start.offset if start else None):
        # The first group's number is small, so its bytes show their order even where the syntax lies.
        first = blob.peek(offset, 2).ljust(2, b"\0")
        little = first[0] > first[1] if any(first) else syntax != _BIG_ENDIAN
    blob.stream.seek(offset)
    walker = Walker(blob.stream, blob.size, little, repairs, limits)
    header = Header(walker.whole_elements(implicit, PIXEL_TAGS.__contains__).get, little, repairs)
    if start and start.offset % 4:
        repairs.add("stray bytes before the data set")
    if walker.stopped_at is None and walker.cut_short:
        repairs.add(CUT_SHORT)
    return Parsed(meta, header, walker.stopped_at, blob, syntax or "")
