"""The hard cases of ../shared/cases, with the results that its README states. Other tests build their like."""

import pytest

import dicomprep as dp
from tests.builders import CASES, cached, column, needs_cases, reasons

pytestmark = needs_cases
NAMING = dp.Recipe(size=8, dtype="uint16", window="full")


def volumes(count, length):
    return [list(range(100 * number, 100 * number + length)) for number in range(1, count + 1)]


def names(cache):
    return [cache.volume(stack)[:, 0, 0].tolist() for stack in cache.stacks()]


@pytest.mark.parametrize(
    ("case", "shape", "first", "last", "mean", "flag"),
    [
        ("jpeg_fill_byte_colour", (32, 48), 41, 208, 127.0, "lossy"),
        ("jpeg_fill_byte_grey", (32, 48), 22, 242, 127.6, "lossy"),
        ("xa_modality_lut", (16, 32), 22, 232, 127.7, None),
        ("ge_private_syntax", (16, 24), 17, 236, 127.5, None),
        ("item_delimiter_missing", (16, 24), 16, 238, 127.3, "repaired"),
        ("j2k_end_marker_missing", (24, 32), 24, 232, 127.6, "repaired"),
    ],
)
def test_pixels(tmp_path, case, shape, first, last, mean, flag):
    cache = cached(CASES / case / "image.dcm", tmp_path, dp.Recipe(shape, "stretch"))
    assert (cache[0][0, 0], cache[0][-1, -1], column(cache, "flags")) == (first, last, [[flag] if flag else []])
    assert cache[0].mean() == pytest.approx(mean, abs=0.06)


def test_a_cut_stream_still_fails(tmp_path):
    assert reasons(cached(CASES / "j2k_end_marker_missing", tmp_path)) == {"cut.dcm": "truncated"}


def test_overshoot():
    plane = dp.preprocess(CASES / "j2k_reversible_overshoot/image.dcm", dp.Recipe(48))[0]
    assert (plane[29, 33], round(plane.mean(), 1)) == (255, 48.6)


def test_ultrasound_spacing(tmp_path):
    cache = cached(CASES / "ultrasound_region_spacing", tmp_path)
    assert (column(cache, "spacing_x"), column(cache, "spacing_y")) == ([0.3], [0.2])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("duplicate_slice_new_uid", volumes(1, 6)),
        ("diffusion_jumbled", volumes(3, 4)),
        ("dixon_frame_type", volumes(2, 5)),
        ("trigger_time_per_slice", volumes(1, 6)),
        ("philips_sidecars", volumes(1, 4)),
        ("seg_frames", [[0] * 3, [0] * 3, *volumes(1, 6)]),
    ],
)
def test_stacks(tmp_path, case, expected):
    assert sorted(names(cached(CASES / case, tmp_path, NAMING, strict=True))) == expected


@pytest.mark.parametrize("case", ["dynamic_pet_reversed", "trigger_time_phases"])
def test_time_points(tmp_path, case):
    cache = cached(CASES / case, tmp_path, NAMING)
    assert (names(cache), [stack.time_point for stack in cache.stacks()]) == (volumes(3, 4), [0, 1, 2])


def test_varying_spacing(tmp_path):
    assert [stack.pixel_spacing for stack in cached(CASES / "pixel_spacing_varies", tmp_path).stacks()] == [None]


def test_a_stale_mosaic_label(tmp_path):
    cache = cached(CASES / "stale_mosaic_label", tmp_path, NAMING)
    assert names(cache)[0] == volumes(1, 4)[0]
    assert [record["path"] for record in cache.index.to_pylist() if "mosaic" in record["flags"]] == ["mosaic.dcm"]
