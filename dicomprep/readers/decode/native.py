"""Uncompressed pixel data (PS3.5 8.1.1 and annex D), one frame at a time."""

import numpy as np

from dicomprep.errors import Skip
from dicomprep.readers.blob import Blob
from dicomprep.readers.header.layout import Decoded, Layout
from dicomprep.readers.header.parse import Parsed


class NativePixels:
    """The uncompressed frames of a file."""

    def __init__(self, parsed: Parsed, layout: Layout, declared_frames: int | None, big_pixels: bool) -> None:
        assert parsed.pixels is not None
        self._blob: Blob = parsed.blob
        self._layout = layout
        self._offset = parsed.pixels.offset
        self._repairs = parsed.header.repairs
        self._little = parsed.header.little and not big_pixels
        length = parsed.pixels.length
        # Big-endian OW swaps bytes in pairs even where samples are narrower than a word.
        self._swap_pairs = not self._little and layout.allocated < 16 and parsed.pixels.vr == "OW"
        full_bits = layout.rows * layout.columns * layout.samples * layout.allocated
        # A file that was decompressed carelessly keeps the label 422 on full-size data.
        self._subsampled = layout.photometric.endswith("422") and 8 * length < full_bits * (declared_frames or 1)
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

    @property
    def words_at(self) -> slice | None:
        """Where the file holds the words of its only frame, if nothing need be done to them."""
        layout = self._layout
        plain = layout.samples == 1 and layout.allocated in (8, 16) and layout.high_bit + 1 == layout.bits
        extended = not layout.signed or layout.bits == layout.allocated
        return slice(self._offset, self.end) if plain and extended and self._little and self.frames == 1 else None

    def decode(self, index: int) -> Decoded:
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
        if self._subsampled:  # Y Y Cb Cr for each two pixels
            words = words.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].ravel()
        return arrange(words, layout, layout.planar and not self._subsampled, self._repairs)


def unpack(data: np.ndarray, layout: Layout, count: int, little: bool = True, skip_bits: int = 0) -> np.ndarray:
    """`count` samples from their bytes, in the machine's byte order."""
    if layout.allocated == 1:
        return np.unpackbits(data, bitorder="little")[skip_bits : skip_bits + count]
    if layout.allocated == 12:  # ACR-NEMA packs two samples in three bytes
        nibbles = np.stack([data & 15, data >> 4], axis=1).ravel()[skip_bits // 4 :][: 3 * count]
        return nibbles.reshape(-1, 3) @ np.array([1, 16, 256], np.uint16)
    if layout.allocated == 24:
        return data.reshape(-1, 3) @ np.array([1, 1 << 8, 1 << 16][:: 1 if little else -1], np.uint32)
    words = data.view(f"{'f' if layout.floating else 'u'}{layout.allocated // 8}")
    return words if little else words.byteswap()


def arrange(words: np.ndarray, layout: Layout, planar: bool, repairs: set[str]) -> Decoded:
    """Flat samples as a frame whose stored bits are the lowest."""
    shape = (layout.rows, layout.columns)
    if layout.samples == 1:
        words = words.reshape(shape)
    else:
        words = np.moveaxis(words.reshape(3, *shape), 0, -1) if planar else words.reshape(*shape, 3)
    return Decoded(lower_bits(words, layout, repairs), layout.bits, layout.signed, layout.photometric)


def lower_bits(words: np.ndarray, layout: Layout, repairs: set[str]) -> np.ndarray:
    """Move the stored bits down from High Bit, unless the words show that it is wrong."""
    if spare := layout.high_bit + 1 - layout.bits:
        used = int(np.bitwise_or.reduce(words, axis=None))
        if used >> layout.bits or used % (1 << spare) == 0:
            return words >> spare
        repairs.add(f"HighBit is {layout.high_bit}, but the values lie in the low bits")
    return words
