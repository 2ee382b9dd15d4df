"""Lookup tables as files really hold them (PS3.3 C.11.1.1, C.11.2.1.1, C.7.6.3.1.5 and C.7.9.2)."""

import numpy as np

from dicomprep.errors import Skip
from dicomprep.pixels.curves import Lut
from dicomprep.readers.header.elements import Header


def modality_lut(item: Header, signed: bool) -> Lut | None:
    """The table of a Modality LUT Sequence item."""
    table = _table(item, "LUTDescriptor", _words(item, "LUTData"), signed)
    return Lut(table[0], table[1].astype(np.float64)) if table else None


def voi_lut(item: Header, signed: bool) -> Lut | None:
    """The table of a VOI LUT Sequence item, scaled to 0..1. `signed` is whether its input can be negative."""
    table = _table(item, "LUTDescriptor", _words(item, "LUTData"), signed)
    if table is None:
        return None
    first, entries, bits = table
    used = int(entries.max()).bit_length()
    if used > bits or (bits == 16 and 10 <= used <= 14):
        item.repairs.add(f"a VOI LUT declares {bits} bits but uses {used}")
        bits = used
    return Lut(first, entries / (2**bits - 1))


def palette_luma(header: Header, signed: bool) -> Lut:
    """The BT.601 luma of each palette entry, from 0 to 1."""
    tables = []
    for colour in ("Red", "Green", "Blue"):
        words = _words(header, f"{colour}PaletteColorLookupTableData")
        descriptor = f"{colour}PaletteColorLookupTableDescriptor"
        if not words.size:
            words = _words(header, f"Segmented{colour}PaletteColorLookupTableData")
            words = _expand_segments(words.view(np.uint8) if 8 in _words(header, descriptor)[2:] else words)
        if (table := _table(header, descriptor, words, signed)) is None:
            raise Skip("damaged", f"{descriptor} or its data is missing")
        tables.append(table)
    first, _, bits = tables[0]
    used = max(int(entries.max()) for _, entries, _ in tables).bit_length()
    if used and (used > 8) != (bits > 8):
        header.repairs.add(f"the palette declares {bits} bits but uses {used}")
        bits = 16 if used > 8 else 8
    red, green, blue = (entries for _, entries, _ in tables)
    return Lut(first, (0.299 * red + 0.587 * green + 0.114 * blue) / (2**bits - 1))


def _words(header: Header, keyword: str) -> np.ndarray:
    data = (header.raw(keyword) or ("", b""))[1]
    return np.frombuffer(data, "<u2" if header.little else ">u2", len(data) // 2).astype("<u2")


def _table(header: Header, descriptor: str, words: np.ndarray, signed: bool) -> tuple[int, np.ndarray, int] | None:
    """The first input value, the entries and their declared depth."""
    described = _words(header, descriptor).tolist()
    if len(described) != 3 or not words.size:
        if described or words.size:
            header.repairs.add("an incomplete LUT was ignored")
        return None
    length = described[0] or 65536
    first = described[1]
    bits = described[2]
    if first >= 32768 and (signed or (header.raw(descriptor) or ("",))[0] == "SS"):
        first -= 65536
    if bits <= 8 and words.size == (length + 1) // 2 < length:
        words = words.view(np.uint8)  # two entries to a word
    if words.size < length:
        header.repairs.add(f"a LUT declares {length} entries but has {words.size}")
    return first, words[:length], min(max(bits, 1), 16)


def _expand_segments(words: np.ndarray) -> np.ndarray:
    codes: list[int] = words.tolist()
    entries: list[int] = []

    def expand(at: int, segments: int, indirect: bool) -> None:
        while at + 2 < len(codes) and segments and len(entries) < 65536:
            kind, length = codes[at : at + 2]
            if kind == 0:
                entries.extend(codes[at + 2 : at + 2 + length])
                at += 2 + length
            elif kind == 1 and entries:
                entries.extend(np.rint(np.linspace(entries[-1], codes[at + 2], length + 1)[1:]).astype(int))
                at += 3
            elif kind == 2 and not indirect:
                after = at + 2 + 4 // words.itemsize
                byte_offset = int.from_bytes(words[at + 2 : after].tobytes(), "little")
                expand(byte_offset // words.itemsize, length, True)
                at = after
            else:
                raise Skip("damaged", "the segmented palette is malformed")
            segments -= 1

    expand(0, -1, False)
    return np.array(entries, "<u2")
