"""Reading the header of a DICOM file."""

from typing import NamedTuple

from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob
from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.scan import ScannedElements, scan
from dicomprep.readers.dicom.walk import PIXEL_TAGS, Head, Walker, start_of_data_set

CUT_SHORT = "the header is cut short"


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
    repairs: set[str] = set()
    meta, blob, syntax, implicit, little = start_of_data_set(blob, repairs, limits)
    walker = Walker(blob.stream, blob.size, little, repairs, limits)
    header = Header(walker.whole_elements(implicit, PIXEL_TAGS.__contains__).get, little, repairs)
    if walker.stopped_at is None and walker.cut_short:
        repairs.add(CUT_SHORT)
    return Parsed(Header(meta.get, True, repairs), header, walker.stopped_at, blob, syntax)
