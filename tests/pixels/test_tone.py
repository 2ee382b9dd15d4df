"""The pixel rules, against values worked out by hand from PS3.3 C.11."""

import struct

import numpy as np
import pytest

import dicomprep as dp
from tests.builders import dicom, item, unit
from tests.common import noise

STEP = 1 / 65535


def shown(stored, dtype=np.int16, settings=None, **elements):
    return unit(dicom(np.array([stored], dtype), **elements), (1, len(stored)), **settings or {})[0, 0]


def close(values):
    return pytest.approx(values, abs=STEP)


def lut(entries, first=0, bits=16, length=None, dtype="<u2", **elements):
    descriptor = [length or len(entries) % 65536, first, bits]
    return [item(LUTDescriptor=("US", descriptor), LUTData=("OW", np.array(entries, dtype).tobytes()), **elements)]


def test_linear_window():
    data = dicom(np.array([[-160, 40, 239]], np.int16), WindowCenter=40, WindowWidth=400)
    assert dp.preprocess(data, dp.Recipe((1, 3))).tolist() == [[[0, 128, 255]]]
    assert dp.preprocess(data, dp.Recipe((1, 3), dtype="uint16")).tolist() == [[[0, 32850, 65535]]]


@pytest.mark.parametrize(
    ("function", "width", "expected"),
    [
        ("", 4, [1 / 3, 2 / 3, 1]),
        ("LINEAR", 1, [0, 1, 1]),
        ("LINEAR", 0.5, [0, 0.5, 1]),
        ("LINEAR_EXACT", 4, [0.25, 0.5, 0.75]),
        ("SIGMOID", 4, [0.268941, 0.5, 0.731059]),
    ],
)
def test_window_functions(function, width, expected):
    assert shown([9, 10, 11], WindowCenter=10, WindowWidth=width, VOILUTFunction=function) == close(expected)


def test_the_window_sees_modality_values():
    assert shown([4], RescaleSlope=10, RescaleIntercept=0, WindowCenter=40, WindowWidth=80) == close([0.50633])
    assert shown([0, 1, 4], RescaleSlope=-2) == close([1, 0.75, 0])


@pytest.mark.parametrize(
    "polarity",
    [
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        {"PresentationLUTShape": "INVERSE"},
    ],
)
def test_inversion_happens_once(polarity):
    assert shown([750], np.uint16, BitsStored=12, WindowCenter=1000, WindowWidth=1000, **polarity) == close([0.74975])


def test_per_frame_groups_beat_shared_ones_which_beat_the_top_level():
    def rescale(slope, intercept):
        return item(PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=intercept)])

    data = dicom(
        np.ones((4, 1, 1), np.uint16),
        RescaleSlope=100,
        SharedFunctionalGroupsSequence=[rescale(5, 0)],
        PerFrameFunctionalGroupsSequence=[rescale(3, -1), rescale(7, -3), item(), rescale(None, None)],
    )
    assert dp.to_hu(dp.preprocess(data, dp.Recipe(1, window="hu"))).ravel().tolist() == [2, 4, 5, 5]


@pytest.mark.parametrize("syntax", ["explicit", "implicit"])
def test_a_lut_descriptor_on_signed_pixels(syntax):
    table = lut(np.arange(62720), first=0xF800, length=0xF500)
    assert shown([-3000, -2048, 0, 32767], syntax=syntax, VOILUTSequence=table) == close(
        np.array([0, 0, 2048, 34815]) / 65535
    )


def test_a_lut_that_overstates_its_depth_reaches_white():
    assert shown([0, 1, 2], VOILUTSequence=lut([0, 819, 4095])) == close([0, 0.2, 1])


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_eight_bit_lut_entries_packed_or_not(dtype):
    assert shown([0, 1, 2, 3], VOILUTSequence=lut([0, 51, 102, 255], bits=8, dtype=dtype)) == close([0, 0.2, 0.4, 1])


def test_a_modality_lut_comes_before_the_range():
    assert shown([5, 6, 7, 9], ModalityLUTSequence=lut([100, 500, 200], first=5)) == close([0, 1, 0.25, 0.25])


@pytest.mark.parametrize(
    ("voi", "expected"),
    [("first", 0.2), ("lut:2", 0.4), ("window", 0.25), ("window:2", 0.125), ("name:wide", 0.125), ("lut:9", 0.2)],
)
def test_choosing_among_a_files_windows(voi, expected):
    windows = {"WindowCenter": [0, 2, 4], "WindowWidth": [0, 4, 8], "WindowCenterWidthExplanation": ["", "", "WIDE"]}
    tables = lut([0, 51], bits=8) + lut([0, 102], bits=8)
    found = shown([1], settings={"voi": voi}, VOILUTFunction="LINEAR_EXACT", VOILUTSequence=tables, **windows)
    assert found == close([expected])


@pytest.mark.parametrize(
    "padding",
    [
        {"PixelPaddingValue": ("SS", -1000)},
        {"PixelPaddingValue": ("US", 65536 - 1000)},
        {"PixelPaddingValue": ("SS", -900), "PixelPaddingRangeLimit": ("SS", -1000)},
    ],
)
def test_padding_stays_out_of_the_range_and_is_black(padding):
    assert shown([-1000, 0, 500, 2000], **padding) == close([0, 0, 0.25, 1])
    assert shown([-1000, 0, 500, 2000], PhotometricInterpretation="MONOCHROME1", **padding) == close([0, 1, 0.75, 0])


def test_padding_does_not_bleed_in():
    pixels = np.array([[-1000, -1000, 0, 2000, 1000, 1000]] * 6, np.int16)
    padded = unit(dicom(pixels, PixelPaddingValue=("SS", -1000)), 3)
    assert np.array_equal(padded, unit(dicom(pixels.clip(0)), 3))


def test_flat_frames_give_zero():
    assert shown([7, 7]) == close([0, 0])
    assert shown([7, 7], PixelPaddingValue=("SS", 7)) == close([0, 0])


def test_full_scales_the_stored_range():
    ignored = {"RescaleSlope": 3, "WindowCenter": 0, "WindowWidth": 9, "settings": {"window": "full"}}
    assert shown([0, 819, 4095], np.uint16, BitsStored=12, **ignored) == close([0, 0.2, 1])
    assert shown([-128, -77, 127], BitsStored=8, **ignored) == close([0, 0.2, 1])


def test_named_and_explicit_windows():
    assert shown([0, 40, 79], settings={"window": "brain"}) == close([0, 0.50633, 1])
    assert shown([-600], settings={"window": (-600, 1500)}) == close([0.5 + 0.5 / 1499])


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_percentiles_are_numpys(dtype):
    pixels = noise(0, (20, 20), dtype=dtype)
    low, high = np.percentile(pixels.astype(float), [2, 90])
    expected = ((pixels - low) / (high - low)).clip(0, 1)
    assert unit(dicom(pixels), 20, window="percentile", percentiles=(2, 90))[0] == close(expected)


def test_every_whole_hounsfield_unit_comes_back():
    units = np.arange(-1024, 7168).reshape(64, 128)
    data = dicom((units + 1024).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024)
    assert np.array_equal(dp.to_hu(dp.preprocess(data, dp.Recipe((64, 128), window="hu")))[0], units)


def test_nan_and_infinity_do_not_spoil_a_float_frame():
    assert shown([np.nan, -1, 0, 3, np.inf], np.float32) == close([0, 0, 0.25, 1, 1])


def test_palettes_plain_and_segmented():
    def palette(kind, *tables):
        elements = {"PhotometricInterpretation": "PALETTE COLOR"}
        for colour, words in zip(("Red", "Green", "Blue"), tables, strict=True):
            elements[f"{colour}PaletteColorLookupTableDescriptor"] = ("US", [3, 0, 16])
            elements[f"{kind}{colour}PaletteColorLookupTableData"] = ("OW", struct.pack(f"<{len(words)}H", *words))
        return elements

    assert shown([0, 1, 2], np.uint8, **palette("", *np.eye(3, dtype=int) * 65535)) == close([0.299, 0.587, 0.114])
    ramp = [0, 1, 0, 1, 2, 52428]  # one entry of 0, then two more on a line up to 0.8
    assert shown([0, 1, 2], np.uint8, **palette("Segmented", ramp, ramp, ramp)) == close([0, 0.4, 0.8])
