"""A DICOM file as an `Image`."""

from typing import Any

import numpy as np

from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode import codecs, reduced, streams
from dicomprep.readers.decode.fragments import ITEM, Fragments
from dicomprep.readers.decode.native import NativePixels
from dicomprep.readers.header import columns
from dicomprep.readers.header.display import make_frame
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.header.layout import Decoded, read_layout
from dicomprep.readers.header.parse import CUT_SHORT, Parsed, parse, tag_for, uid_name
from dicomprep.readers.header.scan import UNDEFINED
from dicomprep.readers.image import Image
from dicomprep.recipe import Recipe

_NATIVE = ("", "1.2.840.10008.1.2", "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.2")


class DicomImage(Image):
    def __init__(self, blob: Blob, limits: Limits) -> None:
        parsed = parse(blob, limits)
        if parsed.pixels is None:
            raise _no_image(parsed)
        self._meta = parsed.meta
        self._header = parsed.header
        self._limits = limits
        self._syntax = parsed.meta.text("TransferSyntaxUID") or ""
        self._layout = read_layout(self._header, parsed.pixels.tag)
        self._lossy = False
        declared = self._header.integer("NumberOfFrames")
        if declared is not None and declared < 1:
            self._header.repairs.add(f"NumberOfFrames is {declared}")
            declared = None
        limits.check("pixels", self._layout.rows * self._layout.columns)
        limits.check("frames", declared or 1)
        self._pixels: Fragments | NativePixels
        start = b"" if self._syntax in _NATIVE else parsed.blob.peek(parsed.pixels.offset, 4)
        if parsed.pixels.length == UNDEFINED or start == ITEM:
            self._pixels = Fragments(parsed.blob, parsed.pixels.offset, declared, limits)
            if self._pixels.frames > (declared or 1):
                self._header.repairs.add(f"NumberOfFrames is too low, taken as {self._pixels.frames} from the data")
        else:
            self._pixels = NativePixels(parsed, self._layout, declared)
            parsed.blob.require(self._pixels.end)
            if parsed.blob.size is None:
                limits.check("inflated_bytes", self._pixels.end)
        self.frames = self._pixels.frames
        limits.check("frames", self.frames)

    def frame(self, index: int, recipe: Recipe) -> Frame:
        groups = Groups(self._header, index)
        repairs = self._header.repairs
        if isinstance(self._pixels, NativePixels):
            return make_frame(self._pixels.decode(index), groups)
        data = self._pixels.stream(index)
        stream = None if self._syntax == codecs.RLE else streams.inspect(data)
        if stream is None:
            return make_frame(codecs.decode_plain(data, self._syntax, self._layout, repairs), groups)
        codecs.check_stream(stream, self._layout, self._limits, repairs)
        self._lossy = stream.lossy
        if recipe.decode == "fast" and (frame := self._reduced_frame(stream, groups, recipe)):
            return frame
        frame = make_frame(codecs.decode_stream(stream, self._layout, self._limits, repairs), groups)
        if recipe.decode == "exact" and stream.codec != "jpeg" and reduced.halvings(stream, frame, recipe):
            self.could_be_faster |= reduced.stays_in_window(frame, recipe)
        return frame

    def _reduced_frame(self, stream: streams.Stream, groups: Groups, recipe: Recipe) -> Frame | None:
        layout = self._layout
        blank = Decoded(np.zeros((1, 1), np.uint16), min(layout.bits, 16), layout.signed, layout.photometric)
        levels = reduced.halvings(stream, make_frame(blank, groups), recipe)
        if not levels or stream.precision > layout.bits or not (result := reduced.decode(stream, levels)):
            return None
        frame = make_frame(codecs.interpret(result[0], stream, layout, self._header.repairs), groups)
        frame.reduction = 1 << levels
        frame.shift = result[1]
        frame.full_shape = stream.shape
        return frame if reduced.stays_in_window(frame, recipe) else None

    def describe(self, index: int) -> dict[str, Any]:
        record = columns.describe(Groups(self._header, index), index)
        record["source_height"] = self._layout.rows
        record["source_width"] = self._layout.columns
        record["encoding"] = self._syntax or None
        if self._lossy or self._header.text("LossyImageCompression") == "01":
            record["flags"].append("lossy")
        if self._header.repairs:
            record["flags"].append("repaired")
            record["repairs"] = "; ".join(sorted(self._header.repairs))
        return record

    def tag(self, keyword: str, index: int = 0) -> str | None:
        if tag_for(keyword) >> 16 == 2:
            return self._meta.text(keyword)
        return columns.attribute(Groups(self._header, index), keyword)


def _no_image(parsed: Parsed) -> Skip:
    """Say what a file without pixel data is."""
    header = parsed.header
    sop_class = header.text("SOPClassUID") or parsed.meta.text("MediaStorageSOPClassUID")
    name = uid_name(sop_class) if sop_class else ""
    if name == "Media Storage Directory Storage":
        return Skip("not-an-image", "a DICOMDIR (Media Storage Directory), which only lists other files")
    if "Image Storage" in name or (header.integer("Rows") and "Spectroscopy" not in name) or not name:
        if CUT_SHORT in header.repairs:
            return Skip("truncated", "the file is truncated: it ends inside its header")
        return Skip("no-pixels", f"{name or 'a DICOM file'} with no pixel data")
    kind = name.removesuffix(" Storage") if name != sop_class else f"a private DICOM object ({name})"
    return Skip("not-an-image", f"{kind}{' (structured report)' * (' SR' in name)}, which holds no image")
