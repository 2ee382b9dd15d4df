"""What a header says about showing a frame: padding, rescale, windows, inversion and pixel shape."""

import struct

import numpy as np

from dicomprep.errors import Skip
from dicomprep.pixels.curves import Lut, Rescale, window
from dicomprep.pixels.frame import Frame, Preset, luma_frame
from dicomprep.readers.header import luts
from dicomprep.readers.header.columns import display_turn
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.header.layout import Decoded
from dicomprep.readers.header.place import positive_pair, spacing
from dicomprep.readers.header.reuse import reused
from dicomprep.readers.header.suv import suv_factor
from dicomprep.recipe import Recipe

_XA_AND_XRF = "1.2.840.10008.5.1.4.1.1.12."
_WRAPPING_BITS = 12
_AIR = 1024  # below 0 HU
_FUNCTIONS = ("LINEAR", "LINEAR_EXACT", "SIGMOID")


def make_frame(decoded: Decoded, groups: Groups, recipe: Recipe) -> Frame:
    """The decoded samples as a frame, by the rules of PS3.3 C.11."""
    words, bits, signed, photometric = decoded
    if words.ndim == 3:
        return _placed(_colour_frame(words, bits, photometric), groups, recipe)
    frame = Frame(**vars(_blank_frame(groups.top, groups.index, words.dtype, bits, signed, photometric, recipe)))
    frame.words = words
    if _has_no_room_for_air(frame) and groups.top.text("Modality") == "CT":
        _unwrap(frame, groups.top)
    return frame


@reused
def may_wrap(header: Header, bits: int, signed: bool) -> bool:
    """Whether a header is that of a CT whose twelve unsigned bits leave no room for air."""
    blank = Frame(np.zeros((0, 0), np.uint16), bits, signed, _modality(Groups(header, 0), signed))
    return header.text("Modality") == "CT" and _has_no_room_for_air(blank)


def _has_no_room_for_air(frame: Frame) -> bool:
    scale = frame.modality
    is_plain = isinstance(scale, Rescale) and scale.slope == 1 and abs(scale.intercept) < 100
    return frame.bits == _WRAPPING_BITS and not frame.signed and is_plain


def _unwrap(frame: Frame, header: Header) -> None:
    """Mend negative Hounsfield units that were stored without their sign, so that air lies above all tissue."""
    stored = frame.stored()
    top = 1 << _WRAPPING_BITS
    wrapped = np.count_nonzero((stored >= top - _AIR) & (stored < top - 1))
    between = np.count_nonzero((stored >= top // 2) & (stored < top - _AIR))
    if wrapped > 10 * between and 100 * wrapped > stored.size and isinstance(frame.modality, Rescale):
        frame.words = (stored + _AIR) % top
        frame.modality = Rescale(1.0, frame.modality.intercept - _AIR)
        if frame.padding:
            low, high = sorted((value + _AIR) % top for value in frame.padding)
            frame.padding = low, high
        header.repairs.add("negative Hounsfield units were stored in 12 unsigned bits")


@reused
def _blank_frame(
    header: Header, index: int, dtype: np.dtype, bits: int, signed: bool, photometric: str, recipe: Recipe
) -> Frame:
    """A frame of one sample per pixel, without its pixels."""
    groups = Groups(header, index)
    words = np.zeros((0, 0), dtype)
    if photometric == "PALETTE COLOR":
        return _placed(Frame(words, bits, signed, luts.palette_luma(header, signed), colour=True), groups, recipe)
    frame = Frame(words, bits, signed, _modality(groups, signed))
    frame.padding = _padding(header, frame)
    frame.presets = _presets(groups, frame)
    shape = (header.text("PresentationLUTShape") or "").upper()
    frame.invert = photometric == "MONOCHROME1" or shape == "INVERSE"
    return _placed(frame, groups, recipe)


def _placed(frame: Frame, groups: Groups, recipe: Recipe) -> Frame:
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


def _colour_frame(samples: np.ndarray, bits: int, photometric: str) -> Frame:
    if samples.dtype.kind == "f":
        raise Skip("unsupported", "colour images with float samples are not supported")
    samples = Frame(samples, bits).stored()
    return luma_frame(_to_rgb(samples, bits, photometric) if photometric.startswith("YBR") else samples, bits)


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


def _modality(groups: Groups, signed: bool) -> Rescale | Lut:
    if groups.top.text("PixelIntensityRelationship") in ("LOG", "DISP") and _is_angiogram(groups.top):
        return Rescale()  # C.8.7.1.1.2: its table leads back to the beam's intensity, and is not for display
    for header in groups.within("PixelValueTransformationSequence"):
        for item in header.items("ModalityLUTSequence"):
            if lut := luts.modality_lut(item, signed):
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


def _presets(groups: Groups, frame: Frame) -> tuple[Preset, ...]:
    for header in groups.within("FrameVOILUTSequence"):
        if presets := (*_lut_presets(header, frame), *_window_presets(header)):
            return presets
    return ()


def _lut_presets(header: Header, frame: Frame) -> list[Preset]:
    presets = []
    for item in header.items("VOILUTSequence"):
        signed = frame.modality(np.array(frame.stored_range, np.float64)).min() < 0
        if lut := luts.voi_lut(item, bool(signed)):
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
