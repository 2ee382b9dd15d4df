"""Samples under a label of subsampled YBR: in pairs, as whole YBR, or as RGB."""

import zlib

import numpy as np
import pytest
from PIL import Image

import dicomprep as dp
from tests.builders import cached, column, dicom, unit
from tests.common import write

LABEL = {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_FULL_422"}
WEIGHTS = [0.299, 0.587, 0.114]


def scenes(rng):
    """RGB like an ultrasound image with its black border, like tissue through an endoscope, and like a pale slide."""
    light = rng.uniform(0.6, 1, (2, 16, 24, 1))
    for colour, border in (((255, 255, 255), 4), ((200, 110, 90), 0), ((170, 140, 165), 0)):
        rgb = (light * colour).astype(np.uint8)
        rgb[:, :border] = 0
        yield rgb


@pytest.mark.parametrize("syntax", ["explicit", "deflated-frames", "jpeg-ls"])
def test_whole_samples_are_rgb_or_ybr_as_they_look(syntax):
    for rgb in scenes(np.random.default_rng(0)):
        ybr = np.stack([np.asarray(Image.fromarray(frame).convert("YCbCr")) for frame in rgb])
        for samples in (rgb, ybr):
            assert np.abs(255 * unit(dicom(samples, syntax, **LABEL), (16, 24)) - rgb @ WEIGHTS).max() < 1.5


def test_blanked_text_and_a_blank_first_frame_are_no_evidence():
    for rgb in scenes(np.random.default_rng(0)):
        ybr = np.asarray(Image.fromarray(rgb[0]).convert("YCbCr"))
        for samples in (rgb[0], ybr):
            clip = np.stack([0 * samples, samples])
            clip[:, :4] = 0
            blank, picture = 255 * unit(dicom(clip, **LABEL), (16, 24))
            assert not blank.any() and np.abs(picture - rgb[0] @ WEIGHTS)[4:].max() < 1.5


def test_noisy_tissue_is_rgb_and_one_colour_is_flagged(tmp_path):
    rng = np.random.default_rng(0)
    shading = 15 * np.sin(np.add.outer(np.arange(48) / 9, np.arange(64) / 7))[..., None] * [1, 0.7, 0.6]
    rgb = ((170, 100, 85) + shading + rng.normal(0, 3, shading.shape)).astype(np.uint8)
    write(tmp_path / "in/a", dicom(np.stack([np.full_like(rgb, (150, 120, 110)), rgb]), **LABEL))
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe((48, 64)))
    assert np.abs(cache[1] - rgb @ WEIGHTS).max() < 1.5 and column(cache, "flags")[0].count("repaired") == 1


def test_whole_samples_that_are_cut_short_are_no_pairs():
    with pytest.raises(dp.DicomprepError, match="truncated"):
        dp.preprocess(dicom(np.zeros((8, 12, 3), np.uint8), PixelData=("OB", bytes(8 * 12 * 3 - 40)), **LABEL))


def test_pixels_that_still_share_their_chroma_are_ybr():
    ybr = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    ybr[:, 1::2, 1:] = ybr[:, ::2, 1:]
    whole = dicom(ybr, **LABEL | {"PhotometricInterpretation": "YBR_FULL"})
    assert np.array_equal(unit(dicom(ybr, **LABEL), (8, 12)), unit(whole, (8, 12)))


def test_pairs_in_packed_frames():
    pairs = np.random.default_rng(0).integers(100, 156, (2, 8, 6, 4), np.uint8)

    def planes(streams):
        return 255 * unit(
            dicom(np.zeros((2, 8, 12, 3), np.uint8), "deflated-frames", streams=streams, **LABEL), (8, 12)
        )

    streams = [zlib.compress(frame.tobytes(), wbits=-15) for frame in pairs]
    assert planes(streams) == pytest.approx(pairs[..., :2].reshape(2, 8, 12), abs=0.01)
    whole = zlib.compress(bytes(8 * 12 * 3), 0, -15)
    for cut in (streams[1][:-20], whole[: 5 + 8 * 12 * 2 - 1]):  # padding makes the second as long as pairs are
        with pytest.raises(dp.DicomprepError, match="truncated"):
            planes([streams[0], cut])
