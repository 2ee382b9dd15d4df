import shutil

import pytest

import dicomprep as dp
from tests.builders import cached, write_images
from tests.packed.web import serving


@pytest.fixture(autouse=True)
def small_chunks_and_no_pauses(monkeypatch):
    monkeypatch.setattr("dicomprep.cache.packed.pack.CHUNK_BYTES", 4 * 64 * 64)
    monkeypatch.setattr("dicomprep.retries.PAUSES", (0, 0))
    monkeypatch.setattr("dicomprep.cache.packed.pack.LOOK_AFTER", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return cached(write_images(folder / "in", 120), folder / "cache", dp.Recipe(64))


@pytest.fixture
def plain(original, tmp_path):
    """120 planes of 4 kB, each of its own patient. They make 30 chunks."""
    return dp.Cache(shutil.copytree(original.path, tmp_path / "plain"))


@pytest.fixture
def web(plain, tmp_path):
    dp.copy_cache(plain, tmp_path / "packed", pack=True)
    with serving(tmp_path / "packed") as server:
        yield server
