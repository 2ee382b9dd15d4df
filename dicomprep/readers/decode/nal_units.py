"""What the units of a stream with start codes show of a cut: those of MPEG-2, and the NAL units of H.264 and HEVC."""

import re
from contextlib import suppress

_START = b"\0\0\1"
_IDR_SLICE = re.compile(b"\0\0\1[\x25\x45\x65]")
_HEAD_OF_UNIT = re.compile(b"\0\0\1(?=(.{1,24}))", re.DOTALL)
_MPEG2_B = 3
_MPEG2_GROUP = _START + b"\xb8"
_MPEG2_PICTURE = re.compile(b"\0\0\1\0(..)", re.DOTALL)
#: Types of unit in H.264 (table 7-1).
_SLICE = 1
_IDR = 5
_SEQUENCE_PARAMETERS = 7
#: Baseline, Main and Extended. The other profiles state their chroma format and their depth (7.3.2.1.1).
_PLAIN_PROFILES = (66, 77, 88)


def ends_with_a_slice(data: bytes, codec: str) -> bool:
    """Whether the last unit is a slice of "h264" or of "hevc"."""
    _, start_code, unit = data.rpartition(_START)
    if not start_code or not unit:
        return False
    if codec == "h264":
        return _SLICE <= unit[0] & 0x1F <= _IDR
    return codec == "hevc" and unit[0] >> 1 < 32


def has_idr_slice(data: bytes) -> bool:
    """Whether H.264 has a picture that closes a GOP, so that none after it refers to one before."""
    return _IDR_SLICE.search(data) is not None


def frame_numbers_leap(data: bytes) -> bool:
    """Whether `frame_num` in H.264 ever rises by more than 1, which mostly means that pictures are lost (7.4.3)."""
    width = 0
    previous = None
    for match in _HEAD_OF_UNIT.finditer(data):
        kind = match[1][0] & 0x1F
        bits = _Bits(match[1][1:])
        with suppress(ValueError):  # a unit that ends within its header is the decoder's to find
            if kind == _SEQUENCE_PARAMETERS:
                width = _width_of_frame_numbers(bits)
            elif kind in (_SLICE, _IDR) and width:
                for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
                    bits.golomb()
                number = bits.fixed(width)
                if kind == _SLICE and previous is not None and (number - previous) % (1 << width) > 1:
                    return True
                previous = number
    return False


def temporal_references_leap(data: bytes) -> bool:
    """Whether a group of MPEG-2 pictures lacks one: its numbers leap, or the last that it shows is a B-picture.

    See ISO/IEC 13818-2 6.3.9.
    """
    for group in data.split(_MPEG2_GROUP):
        heads = map(int.from_bytes, _MPEG2_PICTURE.findall(group))
        types = {head >> 6: head >> 3 & 7 for head in heads}  # by temporal_reference
        if types and (max(types) - min(types) >= len(types) or types[max(types)] == _MPEG2_B):
            return True
    return False


class _Bits:
    """Reads the numbers at the start of a unit (7.2 and 9.1). Raises `ValueError` past its end."""

    def __init__(self, data: bytes) -> None:
        data = data.replace(b"\0\0\3", b"\0\0")
        self._rest = f"{int.from_bytes(data):0{8 * len(data)}b}"

    def fixed(self, width: int) -> int:
        value = int(self._rest[:width], 2)
        self._rest = self._rest[width:]
        return value

    def golomb(self) -> int:
        return self.fixed(2 * self._rest.index("1") + 1) - 1


def _width_of_frame_numbers(bits: _Bits) -> int:
    """The bits of `frame_num`, from a sequence parameter set; or 0 for the rare ones with more to skip."""
    profile = bits.fixed(24) >> 16
    bits.golomb()  # seq_parameter_set_id
    if profile not in _PLAIN_PROFILES:
        has_separate_planes = bits.golomb() == 3 and bits.fixed(1)
        bits.golomb()  # the depth of luma
        bits.golomb()  # and of chroma
        has_scaling_lists = bits.fixed(2) & 1
        if has_separate_planes or has_scaling_lists:
            return 0
    return min(bits.golomb(), 12) + 4
