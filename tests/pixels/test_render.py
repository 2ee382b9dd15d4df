import numpy as np
import pytest
from PIL import Image

import dicomprep as dp
from dicomprep.pixels.curves import Lut, Rescale, window
from dicomprep.pixels.frame import Frame, Preset
from dicomprep.pixels.render import render
from tests.builders import cached, dicom, unit
from tests.common import noise, write
from tests.pixels.plain import render_plainly


def random_frame(rng):
    dtype = np.dtype(rng.choice(["u1", "u2", "u2", "u2", "u4"]))
    bits = int(rng.integers(1, 8 * dtype.itemsize + 1))
    words = rng.integers(0, 256**dtype.itemsize, rng.integers(1, 70, 2)).astype(dtype)
    frame = Frame(words, bits, bool(rng.integers(2)), invert=bool(rng.integers(2)), aspect=rng.choice([1, 0.5, 1.7]))
    stored = frame.stored()
    frame.modality = Rescale(rng.choice([1, -2, 0.013, 7]), rng.choice([0, -1024, 3e4]))
    if rng.random() < 0.2:
        frame.modality = Lut(int(stored.min()), rng.random(50) * 100)
    if rng.random() < 0.4:
        frame.padding = tuple(sorted(rng.choice(stored.ravel(), 2).tolist()))
    values = frame.modality(stored.astype(float))
    width = rng.choice([0.4, 1, 3, np.ptp(values) / 2 + 2])
    curve = window(rng.choice(values.ravel()), width, rng.choice(["LINEAR", "LINEAR_EXACT", "SIGMOID"]))
    frame.presets = (Preset("window", "", curve),)
    return frame


@pytest.mark.parametrize("seed", range(10))
def test_the_kernel_equals_its_plain_twin(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        frame = random_frame(rng)
        recipe = dp.Recipe(
            tuple(rng.integers(1, 50, 2)),
            rng.choice(["pad", "stretch", "crop"]),
            rng.choice(["uint8", "uint16"]),
            rng.choice(["auto", "auto", "minmax", "percentile", "full", "bone"]),
            filter=rng.choice(["bilinear", "bicubic"]),
            trim=bool(rng.integers(2)),
            flip=rng.choice(["none", "left"]),
        )
        plane, geometry, choice = render(frame, recipe)
        # Half a step for rounding, and a little for float32's 24 bits.
        assert np.abs(plane - render_plainly(frame, choice.tone, geometry, recipe)).max() <= 0.55


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(7, 9), (50, 61), (120, 30), (1, 1)])
def test_resizing_equals_pillows(name, size):
    pixels = noise(0, (50, 61), 65536)
    picture = Image.fromarray((pixels / 65535).astype(np.float32))
    expected = np.asarray(picture.resize(size[::-1], Image.Resampling[name.upper()])).clip(0, 1)
    assert np.abs(unit(dicom(pixels), size, window="full", filter=name)[0] - expected).max() <= 0.55 / 65535


def test_pad_and_crop_respect_the_shape_of_pixels():
    white = dicom(np.full((10, 10), 255, np.uint8), PixelSpacing=[2, 1])  # twice as tall as wide
    assert dp.preprocess(white, dp.Recipe(8, window="full"))[0].tolist() == [[0, 0, 255, 255, 255, 255, 0, 0]] * 8
    rows = dicom(np.arange(8, dtype=np.uint8).repeat(4).reshape(8, 4), PixelAspectRatio=[2, 1])
    assert dp.preprocess(rows, dp.Recipe((8, 4), "crop", window="full"))[0, [0, -1], 0].tolist() == [2, 5]


def test_trimming_and_flipping_put_the_anatomy_on_one_side():
    pixels = np.zeros((40, 60), np.uint8)
    pixels[10:30, 50:] = np.arange(100, 200, 10)
    recipe = dp.Recipe((20, 10), window="full", trim=True, flip="left")
    for stored in (pixels, pixels[:, ::-1].copy()):
        assert np.array_equal(dp.preprocess(dicom(stored), recipe)[0], pixels[10:30, :49:-1])
    blank = dicom(np.zeros((4, 4), np.uint8))
    assert not dp.preprocess(blank, recipe).any()


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_annotations_follow_the_pixels(tmp_path, fit):
    pixels = np.zeros((90, 160), np.uint8)
    pixels[5:85, 40:150] = 20
    pixels[40:50, 100:116] = 255
    write(tmp_path / "in/a.dcm", dicom(pixels, PixelSpacing=[1.5, 1]))
    cache = cached(tmp_path / "in", tmp_path / "out", dp.Recipe((64, 80), fit, window="full", trim=True, flip="left"))
    assert cache.geometry(0).flipped
    box = cache.to_plane(0, [100, 40, 116, 50])
    ys, xs = np.nonzero(cache[0] > 137)
    assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=0.51)
    assert cache.to_source(0, box) == pytest.approx([100, 40, 116, 50])
    assert cache.to_source(0, cache.to_plane(0, [[1, 2], [3, 4]])) == pytest.approx(np.array([[1, 2], [3, 4]]))
