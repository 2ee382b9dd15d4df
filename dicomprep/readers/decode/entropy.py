"""Checking that a JPEG's Huffman-coded data holds exactly its image (ITU-T T.81 annexes F and H).

JPEG has no checksum, and decoders make a picture of anything. But after damage the codes almost never come out even:
the data ends before the image does, or the image before the data.
"""

import math
import re
import struct
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dicomprep.errors import Skip
from dicomprep.jit import kernel
from dicomprep.readers.decode.streams import Codestream, segments
from dicomprep.readers.image import SuspectPixels

RAN_OUT = -1
MALFORMED = -2
_SEQUENTIAL = (0xC0, 0xC1)
_LOSSLESS = 0xC3
_NEXT_MARKER = re.compile(rb"\xff\xff*[^\x00\xff]")  # with a literal first byte, searching is ten times as fast
_MOST_LEFT_OVER = 32  # bytes. Some writers leave a few, so fewer are only suspect
_NO_PICTURE = bytes(64)  # as coefficients, these are three blocks of nothing but -1
_LEAP_BITS = 12  # so that a table of leaps stays in the CPU's first cache
_u = np.uint64  # numba makes a float of any sum of signed and unsigned


def check(stream: Codestream, repairs: set[str]) -> bool:
    """Raise `Skip` for a damaged stream. Returns False if it can't be checked, being progressive or odd."""
    data = stream.data
    tables: dict[int, bytes] = {}
    frame = None
    interval = 0
    at = 2
    unscanned = stream.samples
    while unscanned > 0:
        if at >= len(data) - 2:
            raise Skip("truncated", "the JPEG stream is truncated")
        *headers, (_, scan, at) = segments(data, at)
        for marker, body, _ in headers:
            if marker in (*_SEQUENTIAL, _LOSSLESS):
                frame = marker, body
            elif marker == 0xDD:
                (interval,) = struct.unpack_from(">H", body)
            while marker == 0xC4 and len(body) >= 17:
                size = 17 + sum(body[1:17])
                tables[body[0]] = body[1:size]
                body = body[size:]
        if frame is None or (unit := _describe_unit(frame, scan, tables, stream.shape)) is None:
            return False
        at = _check_scan(data, at, *unit, interval, frame[0] == _LOSSLESS, repairs)
        unscanned -= scan[0]
    return True


def _describe_unit(
    frame: tuple[int, bytes], scan: bytes, tables: dict[int, bytes], shape: tuple[int, int]
) -> tuple[int, NDArray[np.uint16], NDArray[np.int64]] | None:
    """A scan's number of coded units; its codes; and for each block of a unit, which are those of its DC and its AC."""
    marker, body = frame
    sampling = {body[at]: divmod(body[at + 1], 16) for at in range(6, len(body) - 2, 3)}
    chosen = list(zip(scan[1:-3:2], scan[2:-3:2], strict=False))
    known = chosen and len(chosen) == scan[0] and all(component in sampling for component, _ in chosen)
    if not known or not all(1 <= side <= 4 for sides in sampling.values() for side in sides):
        return None
    widest, tallest = map(max, zip(*sampling.values(), strict=True))
    side = 1 if marker == _LOSSLESS else 8
    across, down = sampling[chosen[0][0]] if len(chosen) == 1 else (1, 1)
    units = math.ceil(shape[1] * across / widest / side) * math.ceil(shape[0] * down / tallest / side)
    blocks = []
    for component, selectors in chosen:
        names = selectors >> 4, selectors >> 4 if marker == _LOSSLESS else 16 | selectors & 15
        blocks += [names] * (1 if len(chosen) == 1 else math.prod(sampling[component]))
    used = sorted({name for names in blocks for name in names})
    if not tables.keys() >= set(used) or (codes := _all_codes(*((name >= 16, tables[name]) for name in used))) is None:
        return None
    return units, codes, np.searchsorted(used, blocks)


@lru_cache(maxsize=8)
def _all_codes(*tables: tuple[bool, bytes]) -> NDArray[np.uint16] | None:
    """A row for each table: its `code_table`, followed by its `_leaps`."""
    rows = []
    for of_ac, data in tables:
        table = np.frombuffer(data, np.uint8)
        if not len(codes := code_table(table, of_ac)):
            return None
        rows.append(np.concatenate([codes, _leaps(table, codes, of_ac)]))
    return np.stack(rows)


def _check_scan(
    data: bytes, at: int, units: int, codes: NDArray, blocks: NDArray, interval: int, lossless: bool, repairs: set[str]
) -> int:
    """Returns where the scan ends."""
    zeros_are_flat = lossless or (codes[blocks[:, 1], 0] >> 8 == 64).any()  # the code of all zeros ends a block
    while units:
        marker = _NEXT_MARKER.search(data, at)
        assert marker is not None  # the stream ends in one
        part = data[at : marker.start()]
        plain, size = unstuffed(np.frombuffer(part, np.uint8), 256 * len(blocks) + 32)
        count = min(interval or units, units)
        used = _walk(plain, size, codes, blocks, count, lossless) if size >= 0 else MALFORMED
        units -= count
        if used == RAN_OUT or (units and marker[0][-1] == 0xD9):
            raise Skip("truncated", "the JPEG stream is truncated or damaged: its data ends before its image does")
        if used == MALFORMED or (not zeros_are_flat and _NO_PICTURE in plain[:used].tobytes()):
            raise Skip("damaged", "the JPEG stream is damaged: it holds codes that no image gives")
        judge_rest(plain[:size], used, repairs)
        at = marker.end() if units else marker.start()
    return at


def judge_rest(data: NDArray[np.uint8], used: int, repairs: set[str]) -> None:
    """Judge the bytes that are left when the image is complete."""
    left = len(data) - used
    padding = not data[used:].any() and data[max(used - 4, 0) : used].any()  # zeros that begin where the image ends
    if left <= 1 or padding:
        return
    if left > _MOST_LEFT_OVER:
        raise Skip("damaged", f"the JPEG stream is damaged: its image ends {left:,} bytes before its data does")
    repairs.add(SuspectPixels.because(f"the JPEG stream has {left} bytes left over"))


@kernel(nogil=True)
def code_table(table: NDArray[np.uint8], of_ac: bool) -> NDArray[np.uint16]:
    """By the next 16 bits of data: the bits that a value takes, plus 256 times its meaning. 0 is no code.

    That is a difference's category, or else by how many coefficients the block advances. A wrong table gives nothing.
    """
    codes = np.zeros(1 << 16, np.uint16)
    first = 0
    place = 16
    for length in range(1, 17):
        for _ in range(table[length - 1]):
            end = first + (1 << 16 - length)
            if place >= len(table) or (table[place] > 16 and not of_ac) or end >= codes.size:  # all ones is reserved
                return codes[:0]
            symbol = np.int64(table[place])
            meaning = ((symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else 64) if of_ac else symbol
            codes[first:end] = meaning << 8 | length + symbol % 16  # category 16 has no further bits
            first = end
            place += 1
    return codes


@kernel(nogil=True)
def _leaps(table: NDArray[np.uint8], codes: NDArray[np.uint16], of_ac: bool) -> NDArray[np.uint16]:
    """Like `codes`, but for all the AC values whose codes lie in the next few bits. 0 is none.

    The advance leaves out an end of block, which adds 128 instead.
    """
    leaps = np.zeros(1 << _LEAP_BITS, np.uint16)
    ends = np.cumsum(table[:16].astype(np.int64) << np.arange(15, -1, -1))  # of the codes of each length
    for start in range(leaps.size if of_ac else 0):
        used = advance = 0
        while used < _LEAP_BITS and advance < 48:
            ahead = start << 16 - _LEAP_BITS + used & 0xFFFF
            if ahead >= ends[_LEAP_BITS - used - 1]:  # this code goes on beyond the known bits
                break
            step = int(np.int64(codes[ahead] >> 8))
            used += int(np.int64(codes[ahead] & 63))
            advance += 128 if step == 64 else step
        leaps[start] = advance << 8 | used
    return leaps


@kernel(nogil=True)
def unstuffed(data: NDArray[np.uint8], spare: int) -> tuple[NDArray[np.uint8], int]:
    """The bytes without the 00 after each FF, followed by zeros, and their number: -1 if there is a marker."""
    out = np.zeros(data.size + spare, np.uint8)
    size = 0
    stuffed = False
    for byte in data:
        if not stuffed:
            out[_u(size)] = byte
            size += 1
        elif byte:
            return out, -1
        stuffed = byte == 0xFF
    return out, size


@kernel(nogil=True)
def eight_bytes(data: NDArray[np.uint8], at: np.uint64) -> np.uint64:
    value = _u(0)
    for i in range(8):
        value = value << _u(8) | _u(data[at + _u(i)])
    return value


@kernel(nogil=True)
def _walk(data: NDArray[np.uint8], size: int, codes: NDArray, blocks: NDArray, units: int, lossless: bool) -> int:
    """The bytes that so many units take up; or RAN_OUT, or MALFORMED."""
    bits = _u(0)  # the next `held` bits lie at its top
    held = _u(0)
    at = _u(0)
    for _ in range(units):
        for block in range(len(blocks)):
            table = _u(blocks[block, 0])
            coefficient = 0
            while coefficient < 64:
                bits |= eight_bytes(data, at) >> held
                at += (_u(63) - held) >> _u(3)
                held |= _u(56)
                leap = _u(codes[table, _u(1 << 16) + (bits >> _u(64 - _LEAP_BITS))])
                advance = int(np.int64(leap >> _u(8)))
                if leap and coefficient + (advance & 127) < 64:  # all of those values belong to this block
                    bits <<= leap & _u(63)
                    held -= leap & _u(63)
                    coefficient += advance
                    continue
                code = _u(codes[table, bits >> _u(48)])
                if code == 0:
                    return RAN_OUT if np.int64(at) > size else MALFORMED
                bits <<= code & _u(63)
                held -= code & _u(63)
                step = int(np.int64(code >> _u(8))) if coefficient else 64 if lossless else 1
                coefficient += step
                if coefficient > 64 and step != 64:
                    return RAN_OUT if np.int64(at) > size else MALFORMED
                table = _u(blocks[block, 1])
        if 8 * np.int64(at) - np.int64(held) > 8 * size:
            return RAN_OUT
    return int((8 * np.int64(at) - np.int64(held) + 7) // 8)
