"""What a JPEG, JPEG-LS or JPEG 2000 stream says about itself, read before any decoder is trusted with it."""

import struct
from collections import Counter
from typing import NamedTuple

from dicomprep.errors import Skip

END = b"\xff\xd9"
_RESTARTS = range(0xD0, 0xD8)
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


class Codestream(NamedTuple):
    """The compressed bytes of one JPEG, JPEG-LS or JPEG 2000 frame, with what their header says of the image."""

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
    start: int = 0  # of its coded data
    most_zeros: int | None = None  # the longest run of zero bytes that its coded data can hold, where that is known


def inspect(data: bytes) -> Codestream | None:
    """The stream's description, or None if it is of neither family."""
    try:
        if data.startswith((b"\xff\xd8", b"\xff\xff")) and (rest := data.lstrip(b"\xff")).startswith(b"\xd8"):
            return _jpeg(b"\xff" + rest)
        if data.startswith(b"\0\0\0\x0cjP  "):  # a JP2 file, which DICOM forbids but writers use
            data = data[data.index(b"jp2c") + 4 :]
        return _jpeg2000(data) if data.startswith(b"\xff\x4f\xff\x51") else None
    except (struct.error, IndexError, ValueError) as error:
        raise Skip("damaged", "the compressed stream's header is truncated or malformed") from error


def segments(data: bytes, at: int = 2) -> list[tuple[int, bytes, int]]:
    """The marker, the body and the end of each segment of a JPEG or JPEG-LS stream, up to a scan's header."""
    marker = 0
    found = []
    while marker != 0xDA:
        at = data.find(b"\xff", at)
        if not 0 <= at < len(data) - 3:
            raise Skip("damaged", "the compressed stream's header is truncated or malformed")
        marker = data[at + 1]
        if marker in (0xFF, 0x00, *_RESTARTS):
            at += 1
            continue
        (length,) = struct.unpack_from(">H", data, at + 2)
        body = data[at + 4 : at + 2 + length]
        at = at + 2 + max(length, 2)
        found.append((marker, body, at))
    return found


def _jpeg(data: bytes) -> Codestream:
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
    return Codestream(
        "jpegls" if frame[0] == 0xF7 else "jpeg",
        (data[:end] if end >= 0 else data).rstrip(b"\xff") + END,  # fill bytes may come before any marker, B.1.1.2
        (height, width),
        samples,
        precision,
        lossy=scan[-3] > 0 if frame[0] == 0xF7 else not lossless,
        colour_space=space,
        levels=3 if frame[0] == 0xC0 else 0,
        end_missing=end < 0,
        most_zeros=16 if frame[0] == 0xF7 else None,  # a code has at most 64 bits, of which one is set
        start=at,
    )


def _jpeg2000(data: bytes) -> Codestream:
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
    start = at
    length = 0
    tiles: Counter[int] = Counter()
    parts: dict[int, int] = {}  # of each tile, where the stream says
    while data[at : at + 2] == b"\xff\x90":
        tile, length, _, count = struct.unpack_from(">HIBB", data, at + 4)
        tiles[tile] += 1
        parts[tile] = max(parts.get(tile, 0), count)
        at = at + length if length else max(data.rfind(END, at), at + 1)
    if not tile_width or not tile_height:
        raise ValueError("empty tiles")
    expected = -(-(right - tile_x) // tile_width) * -(-(bottom - tile_y) // tile_height)
    end_missing = data[at : at + 2] != END
    complete = (
        at <= len(data) and data[at:].rstrip(b"\0") in (b"", b"\xff") and all(tiles[t] >= parts[t] for t in tiles)
    )
    if (end_missing and not (complete and length)) or len(tiles) < expected:
        raise Skip("truncated", "the JPEG 2000 stream is truncated")
    # Arithmetic coding gives no long runs of zeros. Empty packets do, but without precincts they are few.
    arithmetic = not profile & 0x4000 and not coding[0] & 1 and not coding[8] & 0x41
    packets = int.from_bytes(coding[2:4], "big") * (coding[5] + 1) * samples
    return Codestream(
        "htj2k" if profile & 0x4000 else "jpeg2000",
        data[:at] + END,
        (bottom - top, right - left),
        samples,
        (depth & 0x7F) + 1,
        lossy=coding[9] == 0,
        colour_space="YBR" if coding[4] else None,
        signed=depth >= 0x80,
        levels=coding[5] if left == top == 0 else 0,
        end_missing=end_missing,
        start=start,
        most_zeros=64 + 2 * packets if arithmetic else None,
    )
