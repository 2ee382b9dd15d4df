"""The kernels for luma, against NumPy."""

import numpy as np
import pytest

from dicomprep.pixels.luma import luma_frame, to_full_range


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 12), ("u4", 20)])
def test_luma_is_the_plain_sum_to_the_last_bit(dtype, bits):
    rng = np.random.default_rng(bits)
    red, green, blue = np.array([0.299, 0.587, 0.114], np.float32) / np.float32(2**bits - 1)
    for _ in range(10):
        planar = rng.integers(0, 2**bits, (3, *rng.integers(1, 70, 2))).astype(dtype)
        expected = planar[0] * red + planar[1] * green + planar[2] * blue
        assert np.array_equal(luma_frame(np.moveaxis(planar, 0, -1), bits).words, expected)


@pytest.mark.parametrize(("depth", "bits"), [(8, 8), (10, 10), (10, 8)])
def test_every_value_of_limited_range(depth, bits):
    values = np.arange(2**depth).astype(np.uint8 if depth == 8 else np.uint16)
    exact = ((values / 2 ** (depth - 8) - 16) / 219).clip(0, 1) * (2**bits - 1)  # BT.601 2.5.3
    found = to_full_range(np.pad(values, (0, 5))[None], len(values), 16 << depth - 8, 235 << depth - 8, bits)
    assert np.abs(found[0] - exact).max() <= 0.5 + 1e-9
