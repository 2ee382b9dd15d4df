"""The pixel data of a DICOM file, behind one small interface: uncompressed, or a compressed stream for each frame."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode import codecs, reduced, streams, syntaxes
from dicomprep.readers.decode.layout import Decoded, PixelLayout, arrange, arrange_pairs, unpack
from dicomprep.readers.decode.stale_labels import ColourLabel
from dicomprep.readers.dicom.columns import says_lossy
from dicomprep.readers.dicom.display import may_wrap
from dicomprep.readers.dicom.header import uid_name
from dicomprep.readers.dicom.parse import Parsed
from dicomprep.readers.dicom.walk import UNDEFINED, Head
from dicomprep.recipe import Recipe

ITEM = b"\xfe\xff\x00\xe0"
_DELIMITER = b"\xfe\xff\xdd\xe0"
STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")


#: MPEG-2, H.264 and HEVC.
_VIDEO = tuple(f"1.2.840.10008.1.2.4.{number}" for number in range(100, 109))
#: Gives decoded samples their meaning, by the file's header.
ToFrame = Callable[[Decoded], Frame]


class PixelData(ABC):
    """The frames of one file, of which none is decoded until it is asked for. They are asked for in order."""

    #: Their number. Where only decoding tells it, it is an estimate that each call of `frame` corrects.
    frames: int
    #: Whether all frames are one stream, so that a repair which is found at its end concerns them all.
    is_one_stream = False
    #: Whether the last frame was compressed with loss.
    lossy = False
    #: The value of `decode` that would have cut the work on the last frame, if any.
    faster_decode: str | None = None

    @abstractmethod
    def frame(self, index: int, recipe: Recipe, to_frame: ToFrame) -> Frame:
        """Decode one frame's samples, and return what `to_frame` makes of them."""

    def describe(self, record: Record) -> None:  # noqa: B027
        """Correct the last frame's index record where the pixel data knows better than the header."""

    def span(self) -> slice | None:
        """Where the file holds the words of its only frame, if nothing need be done to them."""
        return None


def find_pixel_data(parsed: Parsed, layout: PixelLayout, declared_frames: int | None, limits: Limits) -> PixelData:
    """A file's pixel data, by how it really looks. Where its syntax says otherwise, that is noted or refused."""
    _, header, pixels, blob, syntax, _ = parsed
    assert pixels is not None
    is_native = syntax in syntaxes.NATIVE
    if not is_native and syntax.startswith(_VIDEO):
        return _video(parsed, layout, declared_frames, limits)
    limits.check("frames", declared_frames or 1)
    start = blob.peek(pixels.offset, 8)
    if pixels.length == UNDEFINED or (not is_native and start.startswith(ITEM)):
        fragments = _Fragments(blob, pixels.offset, declared_frames, limits, syntax not in syntaxes.PACKED)
        if fragments.frames > (declared_frames or 1):
            header.repairs.add(f"NumberOfFrames is too low, taken as {fragments.frames} from the data")
        return CompressedPixels(parsed, layout, limits, fragments.frames, fragments.stream)
    if _is_bare_stream(parsed, pixels, start, layout, limits):
        if (declared_frames or 1) > 1:
            raise Skip("unsupported", f"{declared_frames} compressed frames are not encapsulated")
        header.repairs.add("the compressed frame is not encapsulated")
        data = bytes(blob.read(pixels.offset, pixels.length))
        return CompressedPixels(parsed, layout, limits, 1, lambda index: data)
    if not is_native and not syntaxes.is_jpeg(syntax) and syntax not in syntaxes.PACKED:
        raise Skip("unsupported", f"the transfer syntax {uid_name(syntax)!r} is not supported")
    native = NativePixels(parsed, layout, declared_frames, syntax == syntaxes.GE_BIG_PIXELS)
    if not is_native:
        if pixels.offset + pixels.length > native.end + 1:
            raise Skip("damaged", f"the pixel data is neither {uid_name(syntax)} nor of an uncompressed size")
        header.repairs.add("the transfer syntax is a compressed one, but the pixels are not")
    blob.require(native.end)
    if blob.size is None:
        limits.check("inflated_bytes", native.end)
    return native


def _video(parsed: Parsed, layout: PixelLayout, declared_frames: int | None, limits: Limits) -> PixelData:
    """The pixel data of a video, whose fragments together are one stream (PS3.5 8.2.5)."""
    try:
        from dicomprep.readers.decode.video import VideoPixels
    except ImportError:
        raise Skip(
            "unsupported", f'it is a video ({uid_name(parsed.syntax)}); run pip install "dicomprep[video]"'
        ) from None
    assert parsed.pixels is not None
    spans = _fragment_spans(parsed.blob, parsed.pixels.offset, limits)[1:]
    limits.check("inflated_bytes", sum(length for _, length in spans))
    stream = b"".join(parsed.blob.read(*span) for span in spans)
    is_delimited = parsed.pixels.length != UNDEFINED or parsed.blob.peek(sum(spans[-1]), 4) in (_DELIMITER, ITEM)
    return VideoPixels(stream, is_delimited, parsed.header, layout, declared_frames, limits)


def _is_bare_stream(parsed: Parsed, pixels: Head, start: bytes, layout: PixelLayout, limits: Limits) -> bool:
    """Whether the pixel data is one compressed frame that its writer didn't encapsulate."""
    syntax = parsed.syntax
    if syntax == syntaxes.RLE:  # its header counts the segments, and the first begins after it
        return start == bytes([layout.samples * -(-layout.allocated // 8), 0, 0, 0, 64, 0, 0, 0])
    if not start.startswith(STREAM_STARTS):
        return False
    limits.check("inflated_bytes", pixels.length)
    try:
        stream = streams.inspect(bytes(parsed.blob.read(pixels.offset, pixels.length)))
    except Skip:
        if syntaxes.is_jpeg(syntax):
            raise
        return False  # samples that only begin like a stream
    return stream is not None and (syntaxes.is_jpeg(syntax) or stream.shape == (layout.rows, layout.columns))


class NativePixels(PixelData):
    """Uncompressed frames (PS3.5 8.1.1 and annex D)."""

    def __init__(self, parsed: Parsed, layout: PixelLayout, declared_frames: int | None, big_pixels: bool) -> None:
        assert parsed.pixels is not None
        self._blob: Blob = parsed.blob
        self._layout = layout
        self._offset = parsed.pixels.offset
        self._repairs = parsed.header.repairs
        self._label = ColourLabel(self._repairs)
        self._little = parsed.header.little and not big_pixels
        length = parsed.pixels.length
        # Big-endian OW swaps bytes in pairs even where samples are narrower than a word.
        self._swap_pairs = not self._little and layout.allocated < 16 and parsed.pixels.vr == "OW"
        full_bits = layout.rows * layout.columns * layout.samples * layout.allocated
        # A file that was decompressed carelessly keeps the label 422 on full-size data.
        self._subsampled = layout.may_be_paired and _fits_pairs(length, full_bits // 8, declared_frames or 1)
        self._frame_bits = full_bits * 2 // 3 if self._subsampled else full_bits
        present = 8 * length // self._frame_bits
        exact = 8 * length - present * self._frame_bits < 16 <= self._frame_bits
        self.frames = declared_frames or (present if exact and present else 1)
        needed = -(-self.frames * self._frame_bits // 8)
        self._stride = self._frame_bits
        padded = self.frames * -(-self._frame_bits // 8)
        if layout.allocated == 1 and length - padded in (0, 1) and length > needed + needed % 2:
            self._repairs.add("each frame of single bits starts on a new byte")
            self._stride = 8 * padded // self.frames
            needed = padded
        if needed > length:
            raise Skip("truncated", f"the pixel data is truncated: it has {length:,} of {needed:,} bytes")
        if declared_frames is None and self.frames > 1:
            self._repairs.add(f"NumberOfFrames is missing, taken as {self.frames} from the data")
        elif present > self.frames and length > needed + 1:
            self._repairs.add("the pixel data is longer than its frames")
        self.end = self._offset + needed

    def span(self) -> slice | None:
        layout = self._layout
        plain = layout.samples == 1 and layout.allocated in (8, 16) and layout.high_bit + 1 == layout.bits
        extended = not layout.signed or layout.bits == layout.allocated
        return slice(self._offset, self.end) if plain and extended and self._little and self.frames == 1 else None

    def frame(self, index: int, recipe: Recipe, to_frame: ToFrame) -> Frame:
        layout = self._layout
        first_bit = index * self._stride
        start = first_bit // 8
        stop = -(-(first_bit + self._frame_bits) // 8)
        if self._swap_pairs:
            pairs = self._blob.read(self._offset + start - start % 2, stop + stop % 2 - start + start % 2)
            data = np.frombuffer(pairs, np.uint16).byteswap().view(np.uint8)[start % 2 :][: stop - start]
        else:
            data = np.frombuffer(self._blob.read(self._offset + start, stop - start), np.uint8)
        words = unpack(data, layout, self._frame_bits // layout.allocated, self._little, first_bit % 8)
        if self._subsampled:
            return to_frame(arrange_pairs(words, layout, self._repairs))
        return to_frame(self._label.checked(arrange(words, layout, layout.planar, self._repairs)))


def _fits_pairs(length: int, whole_frame: int, frames: int) -> bool:
    """Whether so many bytes are frames of 4:2:2 pairs. Far more, but too few for whole samples, are those cut short."""
    paired_frame = whole_frame * 2 // 3
    if length >= whole_frame * frames:
        return False
    return length - paired_frame * frames <= max(paired_frame // 16, 1) or length % paired_frame == 0


class CompressedPixels(PixelData):
    """Frames that are each compressed by themselves. `read` gives the bytes of one, by its number."""

    def __init__(
        self, parsed: Parsed, layout: PixelLayout, limits: Limits, frames: int, read: Callable[[int], bytes]
    ) -> None:
        self.frames = frames
        self._header = parsed.header
        self._syntax = parsed.syntax
        self._layout = layout
        self._limits = limits
        self._read = read
        self._label = ColourLabel(parsed.header.repairs)

    def frame(self, index: int, recipe: Recipe, to_frame: ToFrame) -> Frame:
        header = self._header
        layout = self._layout
        data = self._read(index)
        stream = None if self._syntax in syntaxes.PACKED else streams.inspect(data)
        if stream is None:
            return to_frame(self._label.checked(codecs.decode_plain(data, self._syntax, layout, header.repairs)))
        codecs.check_stream(stream, layout, self._limits, header.repairs)
        self.lossy = stream.lossy
        if stream.codec in ("jpeg2000", "htj2k") and (self._syntax in syntaxes.MAYBE_LOSSY or says_lossy(header)):
            stream = stream._replace(lossy=True)  # the reversible wavelet loses too when its stream is cut to size
        may_reduce = recipe.decode != "exact" and not may_wrap(header, layout.bits, layout.signed)
        if may_reduce and (frame := reduced.frame(stream, layout, recipe, header.repairs, to_frame)):
            return frame
        decoded = codecs.decode_stream(stream, layout, header.repairs)
        is_label_due = stream.codec == "jpeg" and stream.lossy  # PS3.5 8.2.1
        frame = to_frame(decoded if is_label_due else self._label.checked(decoded))
        if recipe.decode == "exact":
            self.faster_decode = reduced.would_help(stream, frame, recipe)
        return frame


def _fragment_spans(blob: Blob, offset: int, limits: Limits) -> list[tuple[int, int]]:
    """The offset and the length of the Basic Offset Table, and then of each fragment that isn't empty."""
    spans: list[tuple[int, int]] = []
    while (head := blob.peek(offset, 8)).startswith(ITEM) and len(head) == 8:
        (length,) = struct.unpack_from("<I", head, 4)
        offset += 8 + length
        blob.require(offset)
        if blob.size is None:
            limits.check("inflated_bytes", offset)
        if length or not spans:
            spans.append((offset - length, length))
    if len(spans) < 2:
        raise Skip("truncated", "the pixel data is truncated: it holds no fragment")
    return spans


class _Fragments:
    """Encapsulated pixel data (PS3.5 A.4): which bytes belong to which frame, found without reading them."""

    def __init__(self, blob: Blob, offset: int, declared_frames: int | None, limits: Limits, streams: bool) -> None:
        """`streams` says that frames begin with the marker of a JPEG family."""
        self._blob = blob
        table, *self._spans = _fragment_spans(blob, offset, limits)
        by_marker = [
            i for i, (at, _) in enumerate(self._spans) if streams and blob.peek(at, 8).startswith(STREAM_STARTS)
        ]
        by_table = self._from_table(*table)
        self.frames = max(declared_frames or 1, len(by_marker) or len(by_table))
        for starts in (list(range(len(self._spans))), by_table, by_marker, [0]):
            if len(starts) == self.frames and starts[0] == 0:
                self._bounds = [*starts, len(self._spans)]
                return
        found = len(by_marker) or len(self._spans)
        raise Skip(
            "truncated" if found < self.frames else "damaged",
            f"NumberOfFrames is {self.frames}, but the pixel data holds {found}",
        )

    def _from_table(self, offset: int, length: int) -> list[int]:
        """The first fragment of each frame by the Basic Offset Table; none if it is empty or wrong."""
        if length > 4 * len(self._spans):
            return []
        places = {start - self._spans[0][0]: i for i, (start, _) in enumerate(self._spans)}
        starts = [places.get(at, -1) for at in struct.unpack_from(f"<{length // 4}I", self._blob.read(offset, length))]
        return starts if -1 not in starts and starts == sorted(set(starts)) else []

    def stream(self, index: int) -> bytes:
        """The compressed bytes of one frame."""
        spans = self._spans[self._bounds[index] : self._bounds[index + 1]]
        return b"".join(self._blob.read(*span) for span in spans)
