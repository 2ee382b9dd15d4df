"""The walk over Huffman codes, with its leaps and one code at a time."""

from functools import lru_cache

import imagecodecs
import numpy as np
import pytest

from dicomprep.errors import Skip
from dicomprep.readers.decode import entropy, streams


def verdict(data):
    repairs = set()
    try:
        return entropy.check(streams.inspect(data), repairs), repairs
    except Skip as skip:
        return skip.reason, skip.detail


@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize(("quality", "noise"), [(30, 4), (90, 10), (100, 2), (100, 80)])
def test_leaps_change_no_verdict(quality, noise, own_tables, monkeypatch):
    rng = np.random.default_rng(quality + noise)
    picture = (np.add.outer(np.arange(96), np.arange(120)) + rng.normal(0, noise, (96, 120))).clip(0, 255)
    whole = bytes(imagecodecs.jpeg8_encode(picture.astype(np.uint8), level=quality, optimize=own_tables))
    places = rng.integers(streams.inspect(whole).start, len(whole) - 12, 100)
    damaged = [whole[:at] + rng.integers(255, size=8, dtype=np.uint8).tobytes() + whole[at + 8 :] for at in places]
    assert verdict(whole) == (True, set())
    leaping = [verdict(data) for data in damaged]
    assert any(found != (True, set()) for found in leaping)

    monkeypatch.setattr(entropy, "_all_codes", lru_cache(entropy._all_codes.__wrapped__))
    monkeypatch.setattr(entropy, "_leaps", lambda *_: np.zeros(1 << entropy._LEAP_BITS, np.uint16))
    assert [verdict(data) for data in damaged] == leaping
