"""A DICOM file as an `Image`."""

from dicomprep.cache.records import Record
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode import codecs, reduced, streams, syntaxes
from dicomprep.readers.decode.fragments import ITEM, STREAM_STARTS, BareStream, Fragments
from dicomprep.readers.decode.native import NativePixels
from dicomprep.readers.header import columns
from dicomprep.readers.header.dictionary import tag_for, uid_name
from dicomprep.readers.header.display import make_frame, may_wrap
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.header.layout import Decoded, Layout, read_layout
from dicomprep.readers.header.parse import CUT_SHORT, Parsed, parse
from dicomprep.readers.header.reuse import reused
from dicomprep.readers.header.walk import UNDEFINED, Head
from dicomprep.readers.image import Image, note_repairs
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Turn

#: Raw data, and Philips' private spectra, series data and exam cards. Some state Rows and Columns.
_SIDE_FILES = ("1.2.840.10008.5.1.4.1.1.66", *(f"1.3.46.670589.11.0.0.12.{number}" for number in (1, 2, 4)))
#: MPEG-2, H.264 and HEVC.
_VIDEO = tuple(f"1.2.840.10008.1.2.4.{number}" for number in range(100, 109))


class DicomImage(Image):
    def __init__(self, blob: Blob, limits: Limits, parsed: Parsed | None = None) -> None:
        parsed = parsed or parse(blob, limits)
        if parsed.pixels is None or (extent := _extent(parsed.header, parsed.pixels.tag)) is None:
            raise _no_image(parsed)
        self._meta = parsed.meta
        self.header = parsed.header
        self.repairs = parsed.header.repairs
        self._blob = parsed.blob
        self._limits = limits
        self._syntax = parsed.meta.text("TransferSyntaxUID") or ""
        self._layout, declared = extent
        self._lossy = False
        self._groups = Groups(self.header, 0)
        limits.check("pixels", self._layout.rows * self._layout.columns)
        limits.check("frames", declared or 1)
        self._pixels = self._find_pixels(parsed, parsed.pixels, declared)
        self.frames = self._pixels.frames
        limits.check("frames", self.frames)
        if self.frames > 1:  # each frame has other values
            self.header.gather = None
        self._may_wrap = may_wrap(self.header, self._layout.bits, self._layout.signed)  # only the pixels can tell
        is_whole = parsed.blob is blob and blob.size is not None
        if isinstance(self._pixels, NativePixels) and is_whole and not self._may_wrap:
            self.words_at = self._pixels.words_at

    def _find_pixels(self, parsed: Parsed, pixels: Head, declared: int | None) -> NativePixels | Fragments | BareStream:
        """Go by how the pixel data really looks. Where the syntax says otherwise, that is noted, or refused."""
        syntax = self._syntax
        repairs = self.header.repairs
        start = parsed.blob.peek(pixels.offset, 8)
        if syntax.startswith(_VIDEO):
            raise Skip("unsupported", f"it is a video ({uid_name(syntax)}), which is not supported")
        if pixels.length == UNDEFINED or (syntax not in syntaxes.NATIVE and start.startswith(ITEM)):
            fragments = Fragments(parsed.blob, pixels.offset, declared, self._limits, syntax not in syntaxes.PACKED)
            if fragments.frames > (declared or 1):
                repairs.add(f"NumberOfFrames is too low, taken as {fragments.frames} from the data")
            return fragments
        if self._is_bare_stream(parsed.blob, pixels, start):
            if (declared or 1) > 1:
                raise Skip("unsupported", f"{declared} compressed frames are not encapsulated")
            repairs.add("the compressed frame is not encapsulated")
            return BareStream(parsed.blob, pixels.offset, pixels.length)
        if syntax not in syntaxes.NATIVE and not syntaxes.is_jpeg(syntax) and syntax not in syntaxes.PACKED:
            raise Skip("unsupported", f"the transfer syntax {uid_name(syntax)!r} is not supported")
        native = NativePixels(parsed, self._layout, declared, syntax == syntaxes.GE_BIG_PIXELS)
        if syntax not in syntaxes.NATIVE:
            if pixels.offset + pixels.length > native.end + 1:
                raise Skip("damaged", f"the pixel data is neither {uid_name(syntax)} nor of an uncompressed size")
            repairs.add("the transfer syntax is a compressed one, but the pixels are not")
        parsed.blob.require(native.end)
        if parsed.blob.size is None:
            self._limits.check("inflated_bytes", native.end)
        return native

    def _is_bare_stream(self, blob: Blob, pixels: Head, start: bytes) -> bool:
        layout = self._layout
        if self._syntax == syntaxes.RLE:  # its header counts the segments, and the first begins after it
            return start == bytes([layout.samples * -(-layout.allocated // 8), 0, 0, 0, 64, 0, 0, 0])
        if not start.startswith(STREAM_STARTS):
            return False
        self._limits.check("inflated_bytes", pixels.length)
        try:
            stream = streams.inspect(bytes(blob.read(pixels.offset, pixels.length)))
        except Skip:
            if syntaxes.is_jpeg(self._syntax):
                raise
            return False  # samples that only begin like a stream
        return stream is not None and (syntaxes.is_jpeg(self._syntax) or stream.shape == (layout.rows, layout.columns))

    def groups(self, index: int) -> Groups:
        """The headers that speak for a frame."""
        if self._groups.index != index:
            self._groups = Groups(self.header, index)
        return self._groups

    def frame(self, index: int, recipe: Recipe) -> Frame:
        frame = self._decode(index, recipe)
        if index == self.frames - 1:
            self._blob.finish()
        return frame

    def _decode(self, index: int, recipe: Recipe) -> Frame:
        groups = self.groups(index)
        repairs = self.header.repairs
        if isinstance(self._pixels, NativePixels):
            return make_frame(self._pixels.decode(index), groups, recipe)
        data = self._pixels.stream(index)
        stream = None if self._syntax in syntaxes.PACKED else streams.inspect(data)
        if stream is None:
            return make_frame(codecs.decode_plain(data, self._syntax, self._layout, repairs), groups, recipe)
        codecs.check_stream(stream, self._layout, self._limits, repairs)
        self._lossy = stream.lossy
        if stream.codec in ("jpeg2000", "htj2k") and (self._syntax in syntaxes.MAYBE_LOSSY or self._says_lossy):
            stream = stream._replace(lossy=True)  # the reversible wavelet loses too when its stream is cut to size

        def to_frame(decoded: Decoded) -> Frame:
            return make_frame(decoded, groups, recipe)

        may_reduce = recipe.decode != "exact" and not self._may_wrap
        if may_reduce and (frame := reduced.frame(stream, self._layout, recipe, repairs, to_frame)):
            return frame
        frame = to_frame(codecs.decode_stream(stream, self._layout, repairs))
        if recipe.decode == "exact":
            self.faster_decode = reduced.would_help(stream, frame, recipe)
        return frame

    @property
    def _says_lossy(self) -> bool:
        return self.header.text("LossyImageCompression") == "01"

    def describe(self, index: int) -> Record:
        record = self.steady_columns(index)
        record |= columns.own_columns(self.groups(index), record["orientation"])
        return note_repairs(record, self.header.repairs)

    def steady_columns(self, index: int) -> Record:
        """The part of `describe` that the slices of a series mostly share."""
        record = columns.steady_columns(self.header, index).copy()
        record["source_height"] = self._layout.rows
        record["source_width"] = self._layout.columns
        record["encoding"] = self._syntax or None
        record["flags"] = record["flags"] + ["lossy"] * (self._lossy or self._says_lossy)
        return record

    def is_localizer(self) -> bool:
        return "localizer" in columns.steady_columns(self.header, 0)["flags"]

    def display_turn(self, index: int) -> Turn:
        return columns.display_turn(self.header, index)

    def tag(self, keyword: str, index: int = 0) -> str | None:
        if tag_for(keyword) >> 16 == 2:
            return self._meta.text(keyword)
        groups = self.groups(index)
        if keyword.endswith("Sequence"):
            return columns.code_meanings(groups, keyword)
        return columns.attribute(groups, keyword) if groups.enhanced else self.header.text(keyword)


@reused
def _extent(header: Header, pixel_tag: int) -> tuple[Layout, int | None] | None:
    """The layout and the declared number of frames, or None for a file whose pixel data is no image."""
    if header.text("SOPClassUID") in _SIDE_FILES:
        return None
    layout = read_layout(header, pixel_tag)
    declared = header.integer("NumberOfFrames")
    if declared is not None and declared < 1:
        header.repairs.add(f"NumberOfFrames is {declared}")
        declared = None
    return layout, declared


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
