import os

import pytest

from tests.pacs.holdings import series
from tests.pacs.web_server import serving


@pytest.fixture(autouse=True)
def no_pauses_and_no_settings(monkeypatch, tmp_path):
    monkeypatch.setattr("dicomprep.retries.PAUSES", (0.0, 0.0, 0.0))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("DICOMWEB_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def pacs():
    """Studies 1.1 to 1.3, each with one series of three slices."""
    with serving([data for study in (1, 2, 3) for data in series(study)]) as server:
        yield server
