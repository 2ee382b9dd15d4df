"""One compressed frame to samples, with the fastest right decoder for each encoding."""

import struct
import zlib

import imagecodecs
import numpy as np

from dicomprep.errors import Skip, cause
from dicomprep.limits import Limits
from dicomprep.readers.blame import raised_by_a_parser
from dicomprep.readers.decode import entropy, lossless
from dicomprep.readers.decode.layout import Decoded, PixelLayout, arrange, arrange_pairs, lower_bits, unpack
from dicomprep.readers.decode.streams import END, Codestream
from dicomprep.readers.decode.syntaxes import DEFLATED_FRAMES, RLE, UNCOMPRESSED_FRAMES, is_jpeg
from dicomprep.readers.dicom.header import uid_name
from dicomprep.readers.image import SuspectPixels


def decode_plain(data: bytes, syntax: str, layout: PixelLayout, repairs: set[str]) -> Decoded:
    """A frame in one of the encodings that only pack the native samples."""
    count = layout.rows * layout.columns * layout.samples
    if syntax == RLE:
        return arrange(_rle(data, layout), layout, True, repairs)
    size = -(-count * layout.allocated // 8)
    has_end = True
    if syntax == DEFLATED_FRAMES:
        inflater = zlib.decompressobj(15 if data[:1] == b"\x78" else -15)
        data = inflater.decompress(data, size)
        has_end = inflater.eof
    elif syntax != UNCOMPRESSED_FRAMES:
        if is_jpeg(syntax):
            raise Skip("damaged", f"the pixel data is not the {uid_name(syntax)} stream that the header promises")
        raise Skip("unsupported", f"the transfer syntax {uid_name(syntax)!r} is not supported")
    if layout.may_be_paired and has_end and 3 * len(data) == 2 * size:
        return arrange_pairs(unpack(np.frombuffer(data, np.uint8), layout, count * 2 // 3), layout, repairs)
    if len(data) < size:
        raise Skip("truncated", f"a frame is truncated: it has {len(data):,} of {size:,} bytes")
    return arrange(unpack(np.frombuffer(data, np.uint8, size), layout, count), layout, layout.planar, repairs)


def _rle(data: bytes, layout: PixelLayout) -> np.ndarray:
    """PS3.5 annex G: a PackBits segment for each byte of each sample, the most significant first."""
    pixels = layout.rows * layout.columns
    width = -(-layout.allocated // 8)
    if len(data) < 64:
        raise Skip("truncated", "an RLE frame ends within its header")
    segments, *offsets = struct.unpack_from("<16I", data)
    if segments != layout.samples * width or segments > 15:
        raise Skip("damaged", f"the RLE frame has {segments} segments; it needs {layout.samples * width}")
    bounds = [*offsets[:segments], len(data)]
    words = np.zeros((layout.samples, pixels), f"u{4 if width == 3 else width}")
    room = np.empty(pixels + layout.rows + 256, np.uint8)  # some writers pad each segment, or each row
    for i in range(segments):
        segment = _packbits(data[bounds[i] : bounds[i + 1]], room.data)
        if layout.allocated == 1 and 0 <= len(segment) - -(-pixels // 8) <= 1 and len(segment) < pixels:
            segment = np.unpackbits(segment, bitorder="little")
        if len(segment) < pixels:
            raise Skip("truncated", f"an RLE segment is truncated: it has {len(segment):,} of {pixels:,} bytes")
        if i % width:
            words[i // width] <<= 8
        words[i // width] |= segment[:pixels]
    return words.ravel()


def _packbits(segment: bytes, room: memoryview) -> np.ndarray:
    try:
        return np.frombuffer(imagecodecs.packbits_decode(segment, out=room), np.uint8)
    except imagecodecs.PackbitsError:  # the byte that pads a segment to even length can look like a run
        return np.frombuffer(imagecodecs.packbits_decode(segment[:-1], out=room), np.uint8)


def check_stream(stream: Codestream, layout: PixelLayout, limits: Limits, repairs: set[str]) -> None:
    """Refuse a stream that is not the frame which the header describes, before memory is spent on it."""
    limits.check("pixels", stream.shape[0] * stream.shape[1])
    if stream.shape == (layout.columns, layout.rows) != (layout.rows, layout.columns):
        repairs.add("Rows and Columns are swapped")
    elif stream.shape != (layout.rows, layout.columns):
        raise Skip(
            "damaged",
            f"the header says {layout.rows} x {layout.columns} pixels, "
            f"but the compressed stream holds {stream.shape[0]} x {stream.shape[1]}",
        )
    if stream.samples not in (1, 3):
        raise Skip("unsupported", f"the compressed stream has {stream.samples} samples per pixel")
    if stream.samples != layout.samples:
        repairs.add(f"SamplesPerPixel is {layout.samples}, but the stream has {stream.samples}")
    if stream.end_missing:
        repairs.add("the stream lacks its end marker")
    if stream.most_zeros and stream.data.find(bytes(stream.most_zeros), stream.start) >= 0:
        repairs.add(SuspectPixels.because(f"the {stream.codec} stream has a long run of zeros"))


def decode_stream(stream: Codestream, layout: PixelLayout, repairs: set[str]) -> Decoded:
    """A frame in JPEG, JPEG-LS or JPEG 2000."""
    try:
        words = _jpeg(stream, repairs) if stream.codec == "jpeg" else DECODERS[stream.codec](stream)
    except (RuntimeError, ValueError, NotImplementedError) as error:
        if not raised_by_a_parser(error):
            raise
        raise Skip("damaged", f"the {stream.codec} stream can't be decoded: {cause(error)}") from error
    if words.ndim == 3 and words.shape[:2] != stream.shape:
        words = np.moveaxis(words, 0, -1)
    return interpret(words, stream, layout, repairs)


def interpret(words: np.ndarray, stream: Codestream, layout: PixelLayout, repairs: set[str]) -> Decoded:
    """Reconcile a decoder's output with the header (PS3.5 8.2)."""
    bits = min(layout.bits, 8 * words.itemsize)
    signed = layout.signed
    photometric = layout.photometric
    signed &= bits == layout.bits
    if stream.precision > max(layout.allocated, 8) and words.max() >> max(layout.allocated, 8):
        repairs.add(f"BitsAllocated is {layout.allocated}, but the stream has {stream.precision} bits")
        bits = stream.precision
    elif stream.precision > layout.high_bit and not stream.lossy:
        words = lower_bits(words, layout, repairs)
    if words.ndim == 2 and stream.signed and not signed and words.min() < 0:
        repairs.add("PixelRepresentation is unsigned, but the stream holds negative values")
        signed = True
    if stream.lossy and stream.precision > bits and stream.signed == signed:
        low = -(1 << bits - 1) if signed else 0  # masking would turn a slight overshoot into black
        words = np.clip(words, low, low + (1 << bits) - 1)
    if words.ndim == 3:
        if stream.codec in ("jpeg2000", "htj2k") and (stream.colour_space or photometric[-3:] in ("RCT", "ICT")):
            photometric = "RGB"  # the decoder undoes the transform
        elif stream.codec == "jpeg":
            photometric = stream.colour_space or photometric
        return Decoded(words, min(bits, stream.precision), False, photometric)
    return Decoded(words, bits, signed, photometric if layout.samples == 1 else "MONOCHROME2")


def _jpeg(stream: Codestream, repairs: set[str]) -> np.ndarray:
    if (words := lossless.decode(stream, repairs)) is not None:
        return words
    check_jpeg(stream, repairs)
    return _libjpeg(stream.data, stream.samples)


def _libjpeg(data: bytes, samples: int) -> np.ndarray:
    space = "RGB" if samples == 3 else None  # the same in and out, so that nothing is converted
    return imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space)


def check_jpeg(stream: Codestream, repairs: set[str]) -> None:
    """Raise `Skip` for a damaged stream. libjpeg doesn't complain when its data runs out: it paints the rest grey."""
    if entropy.check(stream, repairs):
        return
    # A whole stream ignores bytes before its end marker. One that ran dry decodes them.
    words = _libjpeg(stream.data, stream.samples)
    for filler in (b"\x5a\xa7\x3c\xd1", b"\xfe\x97\x61\xeb"):
        if not np.array_equal(words, _libjpeg(stream.data[:-2] + filler * 64 + END, stream.samples)):
            raise Skip("truncated", "the JPEG stream is truncated")


def _jpegls(stream: Codestream) -> np.ndarray:
    if stream.end_missing:
        raise Skip("truncated", "the JPEG-LS stream is truncated")
    return imagecodecs.jpegls_decode(stream.data)


def _jpeg2000(stream: Codestream) -> np.ndarray:
    return imagecodecs.jpeg2k_decode(stream.data, numthreads=1)


def _htj2k(stream: Codestream) -> np.ndarray:
    """OpenJPH is the faster decoder, and OpenJPEG stands in where its result can't be trusted."""
    if stream.lossy:  # OpenJPH wraps an overshoot, where OpenJPEG clips it
        return _jpeg2000(stream)
    words = imagecodecs.htj2k_decode(stream.data)
    last_line = words[-1] if words.ndim == 2 else words.flat[-1:]
    if not last_line.any():  # an error in mid-stream isn't raised: it leaves the rest 0
        return _jpeg2000(stream)
    return words


DECODERS = {"jpegls": _jpegls, "jpeg2000": _jpeg2000, "htj2k": _htj2k}
