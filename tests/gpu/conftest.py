"""These tests need no DICOM library, no RL library and no network, which a rented GPU machine may lack.

Those that take `device` also run on the CPU, and on a stand-in for CUDA.
"""

import pytest

from benchmarks.cuda_stand_in import standing_in
from benchmarks.synthetic import write_cache
from tests.common import noise


@pytest.fixture(scope="session")
def warm_worker():
    """Nothing here ingests."""


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "stand-in":
        with standing_in():
            yield "cpu"
    else:
        yield request.param


@pytest.fixture
def cache(tmp_path):
    """One stack of 20 planes of 8 x 8."""
    return write_cache(tmp_path / "cache", 8, noise(0, (20, 8, 8), 256, "u1"))
