"""What a header says about showing a frame: padding, rescale, windows, lookup tables, inversion and pixel shape."""

import struct

import numpy as np

from dicomprep.errors import Skip
from dicomprep.pixels.curves import Lut, Rescale, window
from dicomprep.pixels.frame import Frame, Preset
from dicomprep.pixels.luma import luma_frame
from dicomprep.readers.decode.layout import Decoded
from dicomprep.readers.dicom.columns import display_turn
from dicomprep.readers.dicom.header import FrameHeader, Header
from dicomprep.readers.dicom.place import positive_pair, spacing
from dicomprep.readers.dicom.suv import suv_factor
from dicomprep.recipe import Recipe

_XA_AND_XRF = "1.2.840.10008.5.1.4.1.1.12."
_WRAPPING_BITS = 12
_AIR = 1024  # below 0 HU
_FUNCTIONS = ("LINEAR", "LINEAR_EXACT", "SIGMOID")


def colour_frame(decoded: Decoded, groups: FrameHeader, recipe: Recipe) -> Frame:
    """Decoded samples of three channels as a frame of their luma."""
    samples, bits, _, photometric = decoded
    if samples.dtype.kind == "f":
        raise Skip("unsupported", "colour images with float samples are not supported")
    samples = Frame(samples, bits).stored()
    rgb = _to_rgb(samples, bits, photometric) if photometric.startswith("YBR") else samples
    return _placed(luma_frame(rgb, bits), groups, recipe)


def may_wrap(header: Header, bits: int, signed: bool) -> bool:
    """Whether a header is that of a CT whose twelve unsigned bits leave no room for air."""
    blank = Frame(np.zeros((0, 0), np.uint16), bits, signed, _modality(FrameHeader(header, 0), signed))
    return header.text("Modality") == "CT" and _has_no_room_for_air(blank)


def _has_no_room_for_air(frame: Frame) -> bool:
    scale = frame.modality
    is_plain = isinstance(scale, Rescale) and scale.slope == 1 and abs(scale.intercept) < 100
    return frame.bits == _WRAPPING_BITS and not frame.signed and is_plain


def unwrap(frame: Frame, header: Header) -> None:
    """Mend negative Hounsfield units that were stored without their sign, so that air lies above all tissue."""
    if not _has_no_room_for_air(frame) or header.text("Modality") != "CT":
        return
    stored = frame.stored()
    top = 1 << _WRAPPING_BITS
    wrapped = np.count_nonzero((stored >= top - _AIR) & (stored < top - 1))
    between = np.count_nonzero((stored >= top // 2) & (stored < top - _AIR))
    if wrapped > 10 * between and 100 * wrapped > stored.size and isinstance(frame.modality, Rescale):
        frame.words = (stored + _AIR) % top
        frame.shared_steps = None
        frame.modality = Rescale(1.0, frame.modality.intercept - _AIR)
        if frame.padding:
            low, high = sorted((value + _AIR) % top for value in frame.padding)
            frame.padding = low, high
        header.repairs.add("negative Hounsfield units were stored in 12 unsigned bits")


def blank_frame(
    header: Header, index: int, dtype: np.dtype, bits: int, signed: bool, photometric: str, recipe: Recipe
) -> Frame:
    """A frame of one sample per pixel without its pixels, by the rules of PS3.3 C.11."""
    groups = FrameHeader(header, index)
    words = np.zeros((0, 0), dtype)
    if photometric == "PALETTE COLOR":
        return _placed(Frame(words, bits, signed, palette_luma(header, signed), colour=True), groups, recipe)
    frame = Frame(words, bits, signed, _modality(groups, signed))
    frame.padding = _padding(header, frame)
    frame.presets = _presets(groups, frame)
    shape = (header.text("PresentationLUTShape") or "").upper()
    frame.invert = photometric == "MONOCHROME1" or shape == "INVERSE"
    return _placed(frame, groups, recipe)


def _placed(frame: Frame, groups: FrameHeader, recipe: Recipe) -> Frame:
    """Give a frame its units, its turn and the size of its pixels."""
    if recipe.window == "suv":
        frame.suv_factor = suv_factor(groups, frame.modality)
    if recipe.orient:
        frame.turn = display_turn(groups.top, groups.index)
    frame.spacing = spacing(groups)
    height, width = frame.spacing or positive_pair(groups.top.numbers("PixelAspectRatio")) or (1, 1)
    if 1e-3 <= height / width <= 1e3:
        frame.aspect = height / width
    return frame


def _to_rgb(samples: np.ndarray, bits: int, photometric: str) -> np.ndarray:
    """C.7.6.3.1.2. Y alone would do for luma, but for colours that the RGB range clips."""
    y = samples[..., 0].astype(np.float32)
    blue, red = (samples[..., i].astype(np.float32) - 2 ** (bits - 1) for i in (1, 2))
    if "PARTIAL" in photometric:
        y = (y - 2 ** (bits - 4)) * (255 / 219)
        blue = blue * (255 / 224)
        red = red * (255 / 224)
    rgb = np.stack([y + 1.402 * red, y - 0.344136 * blue - 0.714136 * red, y + 1.772 * blue])
    return np.moveaxis(rgb.clip(0, 2**bits - 1, out=rgb), 0, -1)


def _modality(groups: FrameHeader, signed: bool) -> Rescale | Lut:
    if groups.top.text("PixelIntensityRelationship") in ("LOG", "DISP") and _is_angiogram(groups.top):
        return Rescale()  # C.8.7.1.1.2: its table leads back to the beam's intensity, and is not for display
    for header in groups.within("PixelValueTransformationSequence"):
        for item in header.items("ModalityLUTSequence"):
            if lut := modality_lut(item, signed):
                return lut
        slope = header.number("RescaleSlope")
        intercept = header.number("RescaleIntercept")
        if slope == 0:
            header.repairs.add("RescaleSlope is 0, taken as 1")
        if slope is not None or intercept is not None:
            return Rescale(slope or 1.0, intercept or 0.0)
    return Rescale()


def _is_angiogram(header: Header) -> bool:
    return (header.text("SOPClassUID") or "").startswith(_XA_AND_XRF)


def _padding(header: Header, frame: Frame) -> tuple[float, float] | None:
    if frame.words.dtype.kind == "f":
        prefix = "Float" if frame.words.itemsize == 4 else "DoubleFloat"
        value, limit = (header.number(f"{prefix}PixelPadding{part}") for part in ("Value", "RangeLimit"))
    else:
        value, limit = (_stored_value(header, f"PixelPadding{part}", frame) for part in ("Value", "RangeLimit"))
    if value is None:
        return None
    limit = value if limit is None else limit
    return min(value, limit), max(value, limit)


def _stored_value(header: Header, keyword: str, frame: Frame) -> float | None:
    """A "US or SS" element. Its sign follows the pixels, whichever VR the writer chose."""
    element = header.raw(keyword)
    if element is None or len(element[1]) != 2 or element[0] not in ("US", "SS", "OW"):
        return header.number(keyword)
    (value,) = struct.unpack(("<" if header.little else ">") + ("h" if frame.signed else "H"), element[1])
    lowest, highest = frame.stored_range
    if frame.signed and highest < value <= highest - lowest:  # written without its sign extension
        value -= 1 << frame.bits
    return value


def _presets(groups: FrameHeader, frame: Frame) -> tuple[Preset, ...]:
    for header in groups.within("FrameVOILUTSequence"):
        if presets := (*_lut_presets(header, frame), *_window_presets(header)):
            return presets
    return ()


def _lut_presets(header: Header, frame: Frame) -> list[Preset]:
    presets = []
    for item in header.items("VOILUTSequence"):
        signed = frame.modality(np.array(frame.stored_range, np.float64)).min() < 0
        if lut := voi_lut(item, bool(signed)):
            presets.append(Preset("lut", item.text("LUTExplanation") or "", lut))
    return presets


def _window_presets(header: Header) -> list[Preset]:
    pairs = list(zip(header.numbers("WindowCenter"), header.numbers("WindowWidth"), strict=False))
    if not pairs:
        return []
    function = (header.text("VOILUTFunction") or "LINEAR").upper()
    if function not in _FUNCTIONS:
        header.repairs.add("VOILUTFunction is unknown, taken as LINEAR")
    names = (header.text("WindowCenterWidthExplanation") or "").split("\\") + [""] * len(pairs)
    return [
        Preset("window", name.strip(), window(centre, width, function))
        for (centre, width), name in zip(pairs, names, strict=False)
        if width > 0
    ]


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
