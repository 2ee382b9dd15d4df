"""A DICOM file as an `Image`."""

from functools import partial
from typing import NamedTuple

from dicomprep.attributes import tag_for
from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode.layout import Decoded, PixelLayout, read_layout
from dicomprep.readers.decode.pixel_data import find_pixel_data
from dicomprep.readers.dicom import columns, display
from dicomprep.readers.dicom.header import FrameHeader, Header, uid_name
from dicomprep.readers.dicom.parse import CUT_SHORT, Parsed, parse
from dicomprep.readers.dicom.template import Template
from dicomprep.readers.image import Image, note_repairs
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Turn

#: Raw data, and Philips' private spectra, series data and exam cards. Some state Rows and Columns.
_SIDE_FILES = ("1.2.840.10008.5.1.4.1.1.66", *(f"1.3.46.670589.11.0.0.12.{number}" for number in (1, 2, 4)))
_META_GROUP = 2


class DicomImage(Image):
    """A DICOM file. All that it has in common with the last one comes from its series template."""

    def __init__(self, blob: Blob, limits: Limits) -> None:
        self._parsed = parsed = parse(blob, limits)
        self._is_whole = parsed.blob is blob and blob.size is not None
        self.header = parsed.header
        self.repairs = parsed.header.repairs
        self._template = Template(parsed.header, parsed.elements)
        extent = parsed.pixels and self._template.part(_extent, parsed.pixels.tag)
        if extent is None:
            raise _no_image(parsed)
        self._layout, declared_frames, self._may_wrap = extent
        limits.check("pixels", self._layout.rows * self._layout.columns)
        self._pixels = find_pixel_data(parsed, self._layout, declared_frames, limits)
        self.frames = self._pixels.frames
        if self.frames > 1 and not self._pixels.is_one_stream:  # a video checks its own count
            limits.check("frames", self.frames)
        if self.frames > 1:
            self._template = Template(parsed.header, None)  # each frame has other values

    def frame(self, index: int, recipe: Recipe) -> Frame:
        frame = self._pixels.frame(index, recipe, partial(self._to_frame, index, recipe))
        self.faster_decode = self._pixels.faster_decode
        self.frames = self._pixels.frames
        if index + recipe.every >= self.frames:
            self._parsed.blob.finish()
        return frame

    def _to_frame(self, index: int, recipe: Recipe, decoded: Decoded) -> Frame:
        words, bits, signed, photometric = decoded
        if words.ndim == 3:
            return display.colour_frame(decoded, FrameHeader(self.header, index), recipe)
        blank = self._template.part(display.blank_frame, index, words.dtype, bits, signed, photometric, recipe)
        frame = blank.with_words(words)
        display.unwrap(frame, self.header)
        return frame

    def describe(self, index: int) -> Record:
        steady = self._template.part(columns.steady_columns, index)
        record = steady | self._slice_columns(index, steady["orientation"])
        record["source_height"] = self._layout.rows
        record["source_width"] = self._layout.columns
        record["encoding"] = self._parsed.syntax or None
        record["sop_class"] = steady["sop_class"] or self._parsed.meta.text("MediaStorageSOPClassUID")
        if self.frames > 1:
            record["frame_time"] = columns.frame_time(self.header, index)
        self._pixels.describe(record)
        record["flags"] = steady["flags"].copy()
        if self._pixels.lossy and "lossy" not in steady["flags"]:
            record["flags"].append("lossy")
        return note_repairs(record, self.header.repairs)

    def complete(self, records: list[Record]) -> None:
        if self._pixels.is_one_stream:
            for record in records:
                note_repairs(record, self.header.repairs)

    def _slice_columns(self, index: int, directions: list[float] | None) -> Record:
        elements = self._parsed.elements
        if elements and self.frames == 1:
            record = self._template.part(columns.SliceColumnReader).read(elements, directions)
            if record:
                return record
        return columns.slice_columns(FrameHeader(self.header, index), directions)

    def pixel_span(self) -> slice | None:
        if self._is_whole and not self._may_wrap and self.header.text("SOPInstanceUID"):
            return self._pixels.span()
        return None

    def is_localizer(self) -> bool:
        return "localizer" in self._template.part(columns.steady_columns, 0)["flags"]

    def display_turn(self, index: int) -> Turn:
        return self._template.part(columns.display_turn, index)

    def tag(self, keyword: str, index: int = 0) -> str | None:
        if tag_for(keyword) >> 16 == _META_GROUP:
            return self._parsed.meta.text(keyword)
        return self._template.part(_tag, keyword, index)


class _Extent(NamedTuple):
    layout: PixelLayout
    declared_frames: int | None
    may_wrap: bool  # air may lie above all tissue, which only the pixels can tell


def _extent(header: Header, pixel_tag: int) -> _Extent | None:
    """What the header says of the pixel data, or None for a file whose pixel data is no image."""
    if header.text("SOPClassUID") in _SIDE_FILES:
        return None
    layout = read_layout(header, pixel_tag)
    declared = header.integer("NumberOfFrames")
    if declared is not None and declared < 1:
        header.repairs.add(f"NumberOfFrames is {declared}")
        declared = None
    return _Extent(layout, declared, display.may_wrap(header, layout.bits, layout.signed))


def _tag(header: Header, keyword: str, index: int) -> str | None:
    groups = FrameHeader(header, index)
    if keyword == "PatientAge":
        return columns.age(header)
    if keyword.endswith("Sequence"):
        return columns.code_meanings(groups, keyword)
    return columns.attribute(groups, keyword) if groups.enhanced else header.text(keyword)


def _no_image(parsed: Parsed) -> Skip:
    """Say what a file without pixel data is."""
    header = parsed.header
    sop_class = header.text("SOPClassUID") or parsed.meta.text("MediaStorageSOPClassUID")
    name = uid_name(sop_class) if sop_class else ""
    if name == "Media Storage Directory Storage":
        return Skip("not-an-image", "a DICOMDIR (Media Storage Directory), which only lists other files")
    has_rows = header.integer("Rows") and "Spectroscopy" not in name and sop_class not in _SIDE_FILES
    if "Image Storage" in name or has_rows or not name:
        if CUT_SHORT in header.repairs:
            return Skip("truncated", "the file is truncated: it ends inside its header")
        return Skip("no-pixels", f"{name or 'a DICOM file'} with no pixel data")
    kind = name.removesuffix(" Storage") if name != sop_class else f"a private DICOM object ({name})"
    return Skip("not-an-image", f"{kind}{' (structured report)' * (' SR' in name)}, which holds no image")
