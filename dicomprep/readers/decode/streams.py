"""What a JPEG, JPEG-LS or JPEG 2000 stream says about itself, read before any decoder is trusted with it."""

import struct
from typing import NamedTuple

from dicomprep.errors import Skip

END = b"\xff\xd9"
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


class Stream(NamedTuple):
    codec: str  # "jpeg", "jpegls", "jpeg2000" or "htj2k"
    data: bytes  # without padding, ending in its end marker
    shape: tuple[int, int]
    samples: int
    precision: int
    lossy: bool
    colour_space: str | None = None  # "RGB" or "YBR" before any decoder's conversion, where the stream tells
    signed: bool = False
    levels: int = 0  # how often the resolution can be halved in decoding
    end_missing: bool = False


def inspect(data: bytes) -> Stream | None:
    """The stream's description, or None if it is of neither family."""
    try:
        if data.startswith(b"\xff\xd8"):
            return _jpeg(data)
        if data.startswith(b"\0\0\0\x0cjP  "):  # a JP2 file, which DICOM forbids but writers use
            data = data[data.index(b"jp2c") + 4 :]
        return _jpeg2000(data) if data.startswith(b"\xff\x4f\xff\x51") else None
    except (struct.error, IndexError, ValueError) as error:
        raise Skip("damaged", "the compressed stream's header is truncated or malformed") from error


def segments(data: bytes) -> list[tuple[int, bytes, int]]:
    """The marker, the body and the end of each segment of a JPEG or JPEG-LS stream, up to its first scan's header."""
    at = 2
    marker = 0
    found = []
    while marker != 0xDA:
        at = data.index(b"\xff", at)
        marker = data[at + 1]
        if marker in (0xFF, 0x00):
            at += 1
            continue
        (length,) = struct.unpack_from(">H", data, at + 2)
        body = data[at + 4 : at + 2 + length]
        at = at + 2 + max(length, 2)
        found.append((marker, body, at))
    return found


def _jpeg(data: bytes) -> Stream:
    """ITU-T T.81 annex B, and T.87 annex C."""
    frame = None
    jfif = False
    adobe = None
    *headers, (_, scan, at) = segments(data)
    for marker, body, _ in headers:
        if marker in _FRAME_MARKERS:
            if frame:
                raise ValueError("two frame headers")
            frame = marker, body
        jfif |= marker == 0xE0 and body.startswith(b"JFIF")
        if marker == 0xEE and body.startswith(b"Adobe"):
            adobe = body[11]
    if frame is None:
        raise ValueError("no frame header")
    precision, height, width, samples = struct.unpack_from(">BHHB", frame[1])
    lossless = frame[0] in (0xC3, 0xCB)
    space = None
    if frame[0] != 0xF7 and not lossless:
        subsampled = len(set(frame[1][7::3])) > 1
        if adobe == 0 or frame[1][6::3].upper() == b"RGB":
            space = "RGB"
        elif adobe == 1 or jfif or subsampled:
            space = "YBR"
    end = data.rfind(END, at)
    return Stream(
        "jpegls" if frame[0] == 0xF7 else "jpeg",
        data[: end + 2] if end >= 0 else data + END,
        (height, width),
        samples,
        precision,
        lossy=scan[-3] > 0 if frame[0] == 0xF7 else not lossless,
        colour_space=space,
        levels=3 if frame[0] == 0xC0 else 0,
        end_missing=end < 0,
    )


def _jpeg2000(data: bytes) -> Stream:
    """ITU-T T.800 annex A."""
    sizes = struct.unpack_from(">H8IHB", data, 6)
    profile, right, bottom, left, top, tile_width, tile_height, tile_x, tile_y, samples, depth = sizes
    at = 2
    coding = b""
    while data[at : at + 2] != b"\xff\x90":
        marker, length = struct.unpack_from(">HH", data, at)
        if marker == 0xFF52:
            coding = data[at + 4 : at + 2 + length]
        at += 2 + length
    tiles = set()
    while data[at : at + 2] == b"\xff\x90":
        tile, length = struct.unpack_from(">HI", data, at + 4)
        tiles.add(tile)
        at = at + length if length else max(data.rfind(END, at), at + 1)
    if not tile_width or not tile_height:
        raise ValueError("empty tiles")
    expected = -(-(right - tile_x) // tile_width) * -(-(bottom - tile_y) // tile_height)
    if data[at : at + 2] != END or len(tiles) < expected:
        raise Skip("truncated", "the JPEG 2000 stream is truncated")
    return Stream(
        "htj2k" if profile & 0x4000 else "jpeg2000",
        data[: at + 2],
        (bottom - top, right - left),
        samples,
        (depth & 0x7F) + 1,
        lossy=coding[9] == 0,
        colour_space="YBR" if coding[4] else None,
        signed=depth >= 0x80,
        levels=coding[5] if left == top == 0 else 0,
    )
