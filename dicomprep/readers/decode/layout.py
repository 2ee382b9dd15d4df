"""The shape and depth of a file's samples (PS3.3 C.7.6.3), and unpacking them from bytes (PS3.5 8.1.1)."""

from typing import NamedTuple

import numpy as np

from dicomprep.errors import Skip
from dicomprep.readers.dicom.header import Header

_FLOAT_BITS = {0x7FE00008: 32, 0x7FE00009: 64}
_GREY = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")


class PixelLayout(NamedTuple):
    """How a frame's samples are stored: its size, bit depth, sign, planar configuration and colour model."""

    rows: int
    columns: int
    samples: int
    allocated: int
    bits: int
    high_bit: int
    signed: bool
    floating: bool
    planar: bool
    photometric: str

    @property
    def may_be_paired(self) -> bool:
        """Whether its label says that two pixels share their chroma, which is stored as Y Y Cb Cr (C.7.6.3.1.2)."""
        return self.photometric.endswith("422")


class Decoded(NamedTuple):
    """One frame's samples, (H, W) or (H, W, 3), and what they mean now that they are decoded."""

    words: np.ndarray
    bits: int
    signed: bool
    photometric: str


def read_layout(header: Header, pixel_tag: int) -> PixelLayout:
    """The layout, with harmless gaps filled in and noted as repairs."""
    rows = header.integer("Rows") or 0
    columns = header.integer("Columns") or 0
    allocated = _FLOAT_BITS.get(pixel_tag) or header.integer("BitsAllocated")
    if rows <= 0 or columns <= 0:
        raise Skip("damaged", f"Rows and Columns are {rows} and {columns}; both must be positive")
    if allocated not in (1, 8, 12, 16, 24, 32, 64):
        raise Skip("damaged", f"BitsAllocated is {allocated}; it must be 1, 8, 12, 16, 24, 32 or 64")
    floating = pixel_tag in _FLOAT_BITS
    bits = allocated if floating else header.integer("BitsStored") or 0
    if not 1 <= bits <= allocated:
        header.repairs.add(f"BitsStored is {bits or 'missing'}, taken as {allocated}")
        bits = allocated
    high_bit = header.integer("HighBit") or 0
    photometric = (header.text("PhotometricInterpretation") or "").upper().replace("PALETTE_", "PALETTE ")
    in_colour = photometric == "RGB" or photometric.startswith("YBR")
    samples = header.integer("SamplesPerPixel") or (3 if in_colour else 1)
    if samples not in (1, 3) or photometric in ("HSV", "CMYK", "ARGB"):
        raise Skip("unsupported", f"{samples} samples per pixel in {photometric!r} are not supported")
    if not (in_colour if samples == 3 else photometric in _GREY):
        if photometric and not in_colour and photometric not in _GREY:
            raise Skip("damaged", f"PhotometricInterpretation {photometric!r} is unknown")
        assumed = "RGB" if samples == 3 else "MONOCHROME2"
        header.repairs.add(f"PhotometricInterpretation is {photometric or 'missing'}, taken as {assumed}")
        photometric = assumed
    return PixelLayout(
        rows,
        columns,
        samples,
        allocated,
        bits,
        high_bit if bits <= high_bit < allocated else bits - 1,
        signed=header.integer("PixelRepresentation") == 1 and allocated > 1,
        floating=floating,
        planar=samples == 3 and header.integer("PlanarConfiguration") == 1,
        photometric=photometric,
    )


def unpack(data: np.ndarray, layout: PixelLayout, count: int, little: bool = True, skip_bits: int = 0) -> np.ndarray:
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


def arrange(words: np.ndarray, layout: PixelLayout, planar: bool, repairs: set[str]) -> Decoded:
    """Flat samples as a frame whose stored bits are the lowest."""
    shape = (layout.rows, layout.columns)
    if layout.samples == 1:
        words = words.reshape(shape)
    else:
        words = np.moveaxis(words.reshape(3, *shape), 0, -1) if planar else words.reshape(*shape, 3)
    return Decoded(lower_bits(words, layout, repairs), layout.bits, layout.signed, layout.photometric)


def arrange_pairs(words: np.ndarray, layout: PixelLayout, repairs: set[str]) -> Decoded:
    """Flat samples as a frame, where they are Y Y Cb Cr for each two pixels."""
    if words.size % 4:
        raise Skip("damaged", f"{layout.photometric} needs pairs of pixels, but a frame has an odd number")
    return arrange(words.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].ravel(), layout, False, repairs)


def lower_bits(words: np.ndarray, layout: PixelLayout, repairs: set[str]) -> np.ndarray:
    """Move the stored bits down from High Bit, unless the words show that it is wrong."""
    if spare := layout.high_bit + 1 - layout.bits:
        used = int(np.bitwise_or.reduce(words, axis=None))
        if used >> layout.bits or used % (1 << spare) == 0:
            return words >> spare
        repairs.add(f"HighBit is {layout.high_bit}, but the values lie in the low bits")
    return words
