"""What the container of a video shows of a cut: MP4, an MPEG transport stream or an MPEG program stream.

FFmpeg reads as far as it can and then reports a plain end, so the lengths that a container states are checked here.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dicomprep.errors import Skip

#: The boxes of an MP4 that hold or list samples (ISO/IEC 14496-12 8.1.1, 8.2.1 and 8.8.4).
_SAMPLE_BOXES = (b"mdat", b"moov", b"moof")
#: The sizes of a transport packet: plain, after a time stamp, and before a correction code.
_PACKET_SIZES = (188, 192, 204)
_PACKET = 188
_HAS_PAYLOAD, _HAS_ADAPTATION = 0x10, 0x20  # in a packet's fourth byte
_BEGINS_A_UNIT = 0x40  # in its second
_DISCONTINUITY, _RANDOM_ACCESS = 0x80, 0x40  # among the flags of its adaptation field
_SYNC = b"\x47"
_START = b"\0\0\1"
_PROGRAM_END = 0xB9
_PACK = 0xBA


def cut_short(sign: str) -> Skip:
    """The skip for a video that lacks some of its bytes."""
    return Skip("truncated", f"the video is cut short: {sign}")


def _has_a_hole(sign: str) -> Skip:
    return Skip("damaged", f"a part of the video is missing: {sign}")


def check_bare_stream(data: bytes) -> None:
    """Raise `Skip` if a stream without a container ends in a start code."""
    if data[-16:].rstrip(b"\0").endswith(_START):
        raise cut_short("it ends within a frame")


def _boxes(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The kind, the offset and the size of each top-level box of an MP4. One without a size is the last."""
    offset = 0
    while offset + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, offset)
        if size == 1:  # the size follows in 64 bits
            size = int.from_bytes(data[offset + 8 : offset + 16].ljust(8, b"\xff"))
        yield kind, offset, size
        if size < 8:
            return
        offset += size


def check_boxes(data: bytes) -> None:
    """Raise `Skip` if the data is an MP4 that ends within a box of samples, or before the samples of a fragment."""
    last = b""
    for kind, offset, size in _boxes(data):
        if last and not kind.isalnum() and data.find(b"moof", offset - 4) >= 0:
            raise _has_a_hole("a movie fragment is not where the one before it ends")
        if kind in _SAMPLE_BOXES:
            last = kind
            if offset + size > len(data):
                raise cut_short(f"its box {kind.decode()!r} has {len(data) - offset:,} of {size:,} bytes")
    if last == b"moof":
        raise cut_short("its last movie fragment has no samples")


def has_an_open_end(data: bytes) -> bool:
    """Whether the data is an MP4 whose samples reach to its end, wherever that is, so that no size can show a cut."""
    return any(kind in _SAMPLE_BOXES and size < 8 for kind, _, size in _boxes(data))


def lacks_a_fragment(data: bytes) -> bool:
    """Whether the numbers of an MP4's movie fragments leap (8.8.5), or it ends within the head of the next box."""
    boxes = list(_boxes(data))
    numbers = [int.from_bytes(data[offset + 20 : offset + 24]) for kind, offset, _ in boxes if kind == b"moof"]
    if not numbers:
        return False
    _, offset, size = boxes[-1]
    return bool((np.diff(numbers) > 1).any() or (size >= 8 and data[offset + size :].strip(b"\0")))


def check_program_stream(data: bytes) -> None:
    """Raise `Skip` if a program stream ends within a packet (ISO/IEC 13818-1 2.5.3)."""
    offset = data.find(_START + bytes([_PACK]))
    while 0 <= offset < len(data) - 3:
        head = data[offset : offset + 14].ljust(14, b"\xff")
        if head[3] <= _PROGRAM_END:
            size = 4
        elif head[3] == _PACK:
            size = 14 + (head[13] & 7) if head[4] >> 6 == 1 else 12  # the second is MPEG-1's
        else:
            size = 6 + int.from_bytes(head[4:6])
        if offset + size > len(data):
            raise cut_short("its program stream ends within a packet")
        offset = data.find(_START, offset + size)


def check_transport_stream(data: bytes, identifier: int) -> bool:
    """Raise `Skip` if a transport stream ends within a packet, or lacks some of the video's (ISO/IEC 13818-1 2.4.3).

    Returns whether the last packet with the video's `identifier` is stuffed, as the one that ends a picture must be
    unless the picture happens to fill it.
    """
    starts = _packet_starts(data)
    if not starts:
        return False
    end = starts[-1] + _PACKET
    if end > len(data):
        raise cut_short("its transport stream ends within a packet")
    if len(data[end:].strip(b"\0\xff")) > _PACKET // 2:
        raise _has_a_hole("its transport packets fall out of step")
    heads = _heads(data, starts)
    has_payload = heads[:, 3] & _HAS_PAYLOAD > 0
    heads = heads[has_payload & (_identifiers(heads) == identifier)]
    may_leap = (heads[:, 3] & _HAS_ADAPTATION > 0) & (heads[:, 4] > 0) & (heads[:, 5] & _DISCONTINUITY > 0)
    if (np.diff(heads[:, 3]) % 16 > 1)[~may_leap[1:]].any():
        raise _has_a_hole("the counter of its transport packets leaps")
    return len(heads) > 0 and _is_stuffed(heads[-1].tolist())


def with_joints_marked(data: bytes) -> bytes:
    """A transport stream whose discontinuity indicator is set where two recordings were joined; other data as it is.

    There the counter leaps from the stuffed end of a picture to the start of a key frame.
    """
    starts = _packet_starts(data)
    if not starts or starts[-1] + _PACKET > len(data):
        return data
    heads = _heads(data, starts)
    identifiers = _identifiers(heads)
    order = np.argsort(identifiers, kind="stable")
    order = order[heads[order, 3] & _HAS_PAYLOAD > 0]
    leaps = np.flatnonzero((np.diff(heads[order, 3]) % 16 != 1) & (np.diff(identifiers[order]) == 0))
    joints = [
        starts[after]
        for before, after in zip(order[leaps], order[leaps + 1], strict=True)
        if _is_stuffed(heads[before].tolist()) and _begins_a_key_frame(heads[after].tolist())
    ]
    if not joints:
        return data
    marked = bytearray(data)
    for start in joints:
        marked[start + 5] |= _DISCONTINUITY
    return bytes(marked)


def _heads(data: bytes, starts: range) -> NDArray[np.int32]:
    """The first six bytes of each transport packet."""
    return np.ndarray((len(starts), 6), np.uint8, data, starts.start, (starts.step, 1)).astype(np.int32)


def _begins_a_key_frame(packet: list[int]) -> bool:
    return bool(packet[1] & _BEGINS_A_UNIT and packet[3] & _HAS_ADAPTATION and packet[4] and packet[5] & _RANDOM_ACCESS)


def _packet_starts(data: bytes) -> range:
    """Where the packets begin, from the first to the last that keeps step with it. Padding may follow them."""
    for size in _PACKET_SIZES:
        for first in range(size):
            marks = data[first : first + 8 * size : size]
            if len(marks) > 2 and not marks.strip(_SYNC):
                marks = data[first::size]
                count = len(marks) - len(marks.lstrip(_SYNC))
                return range(first, first + count * size, size)
    return range(0)


def _identifiers(heads: NDArray) -> NDArray:
    """The PID of each transport packet, which tells its stream."""
    return (heads[:, 1] & 0x1F) << 8 | heads[:, 2]


def _is_stuffed(packet: list[int]) -> bool:
    """Whether a transport packet has an adaptation field that is longer than a clock reference needs."""
    if not packet[3] & _HAS_ADAPTATION:
        return False
    length, flags = packet[4:6]
    return length == 0 or flags == 0 or length > (7 if flags & 0x10 else 1)
