"""Percentiles of a series equal NumPy's, however coarse the first histograms are."""

import numpy as np
import pytest

import dicomprep as dp
from dicomprep.pipeline import stack_ranges
from dicomprep.pipeline.convert import Converter
from tests.builders import cached, column, ct_slice
from tests.common import write

PIXELS = {
    "floats": lambda rng: rng.normal(size=(6, 96, 96)).astype(np.float32),
    "16 bits": lambda rng: rng.integers(0, 65536, (6, 96, 96)).astype(np.uint16),
    "half background": lambda rng: (rng.random((6, 96, 96)) ** 9 * (rng.random((6, 96, 96)) < 0.5)).astype(np.float32),
    "slices far apart": lambda rng: (rng.random((6, 96, 96)) + np.arange(6)[:, None, None] * 50).astype(np.float32),
}


@pytest.mark.parametrize("kind", PIXELS)
@pytest.mark.parametrize("percentiles", [(0.5, 99.5), (50, 100)])
def test_in_few_bins(monkeypatch, kind, percentiles):
    monkeypatch.setattr(stack_ranges, "SERIES_BINS", 1)
    sizes = []
    measure = Converter._measure

    def watched(*arguments):
        outcome = measure(*arguments)
        sizes.append(outcome.records[0]["histogram"].counts.size)
        return outcome

    monkeypatch.setattr(Converter, "_measure", watched)
    pixels = PIXELS[kind](np.random.default_rng(0))
    recipe = dp.Recipe(96, dtype="uint16", window="percentile", percentiles=percentiles, scope="series")
    planes = dp.preprocess([ct_slice(frame, z) for z, frame in enumerate(pixels)], recipe)
    low, high = np.percentile(pixels.astype(np.float64), percentiles)
    assert np.abs(planes - 65535 * ((pixels - low) / (high - low)).clip(0, 1)).max() <= 0.51
    assert max(sizes) < 300 and 6 < len(sizes) <= 30


def test_through_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(stack_ranges, "SERIES_BINS", 1)
    pixels = PIXELS["floats"](np.random.default_rng(1))
    for z, frame in enumerate(pixels):
        write(tmp_path / "in" / str(z), ct_slice(frame, z % 3, EchoNumbers=z // 3))
    cache = cached(tmp_path / "in", tmp_path / "out", dp.Recipe(8, window="percentile", scope="series"))
    expected = np.percentile(pixels.reshape(2, -1).astype(np.float64), 99.5, axis=1).repeat(3)
    assert column(cache, "window_high") == pytest.approx(expected, rel=1e-12)
