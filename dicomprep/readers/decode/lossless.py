"""Lossless JPEG as scanners write it (ITU-T T.81 annex H), in about two thirds of libjpeg-turbo's time.

That is one grey scan, predicted from the left, with no restarts and no point transform. Anything else, and
anything malformed, is left to libjpeg-turbo.
"""

from functools import cache

import numpy as np

from dicomprep.errors import Skip
from dicomprep.jit import kernel
from dicomprep.readers.decode.entropy import MALFORMED, RAN_OUT, code_table, eight_bytes, judge_rest, unstuffed
from dicomprep.readers.decode.streams import Codestream, segments

_QUICK = 11  # codes of up to this many bits are found in one look-up
_HARMLESS = {0xFE, *range(0xE0, 0xF0)}  # comments and application data
_u = np.uint64  # numba makes a float of any sum of signed and unsigned


def decode(stream: Codestream, repairs: set[str]) -> np.ndarray | None:
    """The samples, or None for a stream that is not of the usual kind."""
    if not (found := _usual_scan(stream)):
        return None
    table, start = found
    codes = code_table(np.frombuffer(table, np.uint8), False)
    # A sample takes at most four bytes, and the end is looked for only after each row.
    data, size = unstuffed(np.frombuffer(stream.data, np.uint8)[start:-2], 4 * stream.shape[1] + 32)
    if size < 0 or not codes.size:
        return None
    words = np.empty(stream.shape, np.uint16)
    used = _decode(data, size, codes, _differences(), 1 << stream.precision - 1, words)
    if used == RAN_OUT:
        raise Skip("truncated", "the JPEG stream is truncated")
    if used == MALFORMED:
        return None
    judge_rest(data[:size], used, repairs)
    return words if stream.precision > 8 else words.astype(np.uint8)


def _usual_scan(stream: Codestream) -> tuple[bytes, int] | None:
    """The scan's Huffman table, and where its data begins."""
    if stream.lossy or stream.samples != 1 or not 2 <= stream.precision <= 16 or 0 in stream.shape:
        return None
    *headers, (_, scan, start) = segments(stream.data)
    tables = {}
    component = None
    for marker, body, _ in headers:
        if marker == 0xC3 and len(body) == 9 and body[7] == 0x11:
            component = body[6]
        elif marker == 0xC4 and len(body) == 17 + sum(body[1:17]) and body[0] < 4:
            tables[body[0]] = body[1:]
        elif marker not in _HARMLESS:
            return None
    if len(scan) != 6 or (scan[0], scan[1], *scan[3:]) != (1, component, 1, 0, 0) or scan[2] >> 4 not in tables:
        return None
    return tables[scan[2] >> 4], start


@cache
def _differences() -> np.ndarray:
    """Table H.2, by a category's further bits with a 1 put before them. A branch would be wrong half the time."""
    table = [np.zeros(2)]
    for category in range(1, 16):
        table += [np.arange(1 - 2**category, 1 - 2 ** (category - 1)), np.arange(2 ** (category - 1), 2**category)]
    return np.concatenate([*table, np.full(1 << 16, -32768)]).astype(np.int16)


@kernel(nogil=True)
def _decode(
    data: np.ndarray, size: int, codes: np.ndarray, differences: np.ndarray, middle: int, words: np.ndarray
) -> int:
    """Returns the bytes that the image took up; or RAN_OUT, or MALFORMED."""
    quick = codes[:: 1 << 16 - _QUICK].copy()  # small enough for the first-level cache
    for i, code in enumerate(quick):
        if (code & 0xFF) - (code >> 8) % 16 > _QUICK:
            quick[i] = 0
    bits = _u(0)
    held = _u(0)
    at = _u(0)  # the next `held` bits lie at the top of `bits`
    for y in range(words.shape[0]):
        value = np.int64(words[y - 1, 0]) if y else middle
        for x in range(words.shape[1]):
            bits |= eight_bytes(data, at) >> held  # topping up each time is cheaper than asking whether to
            at = at + ((_u(63) - held) >> _u(3))
            held = held | _u(56)
            code = _u(quick[bits >> _u(64 - _QUICK)])
            if code == 0:
                code = _u(codes[bits >> _u(48)])
                if code == 0:
                    return RAN_OUT if np.int64(at) > size else MALFORMED
            taken = code & _u(63)
            lead = _u(1) << (code >> _u(8))
            value += differences[lead | ((bits >> (_u(64) - taken)) & (lead - _u(1)))]
            words[y, x] = value  # modulo 2**16
            bits = bits << taken
            held = held - taken
        if 8 * np.int64(at) - np.int64(held) > 8 * size:
            return RAN_OUT
    return int((8 * np.int64(at) - np.int64(held) + 7) // 8)
