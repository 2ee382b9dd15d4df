import numpy as np
import pytest

import dicomprep as dp
from examples.phantoms import chest
from tests.builders import CORPUS, dicom, expected_planes, needs_corpus


def psnr(source, size):
    exact, fast = (dp.preprocess(source, dp.Recipe(size, dtype="uint16", decode=how)) for how in ("exact", "fast"))
    error = np.mean((exact / 65535 - fast / 65535) ** 2)
    return -10 * np.log10(error) if error else np.inf


@pytest.fixture(scope="module")
def density():
    return chest(np.random.default_rng(0), (1001, 877), mass=True)[0]


@pytest.mark.parametrize(
    ("syntax", "dtype", "bits"),
    [("jpeg-2000", "u2", 12), ("jpeg-2000", "i2", 12), ("htj2k", "u2", 16), ("jpeg", "u1", 8)],
)
def test_fast_is_close_to_exact_and_aligned(density, syntax, dtype, bits):
    low = -(2 ** (bits - 1)) if dtype == "i2" else 0
    pixels = (density * (2**bits - 1) + low).astype(dtype)
    data = dicom(pixels, syntax, BitsStored=bits, WindowCenter=low + 2 ** (bits - 1), WindowWidth=2**bits)
    assert 55 < psnr(data, 224) < np.inf


@pytest.mark.parametrize(
    ("size", "elements"),
    [
        (600, {"WindowCenter": 2048, "WindowWidth": 4096}),
        (224, {}),
        (224, {"WindowCenter": 1000, "WindowWidth": 100}),
        (224, {"WindowCenter": 2048, "WindowWidth": 4096, "PixelPaddingValue": ("US", 0)}),
    ],
)
def test_it_falls_back_where_the_order_of_steps_matters(density, size, elements):
    assert psnr(dicom((density * 4095).astype("u2"), "jpeg-2000", BitsStored=12, **elements), size) == np.inf


def test_the_summary_suggests_it(tmp_path, density):
    data = dicom((density * 4095).astype("u2"), "jpeg-2000", BitsStored=12, WindowCenter=2048, WindowWidth=4096)
    (tmp_path / "a.dcm").write_bytes(data)
    assert "--decode fast" in str(dp.ingest(tmp_path / "a.dcm", tmp_path / "exact", workers=1))
    assert "--decode fast" not in str(dp.ingest(tmp_path / "a.dcm", tmp_path / "big", dp.Recipe(800), workers=1))


@needs_corpus
@pytest.mark.parametrize("size", [64, 224])
def test_the_corpus_stays_above_fifty_decibels(size):
    ratios = [psnr(CORPUS / row["path"], size) for row in expected_planes() if row["rule"] != "colour"]
    assert min(ratios) > 50
    assert np.isfinite(ratios).sum() >= 4
