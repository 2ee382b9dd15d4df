import subprocess
import sys

import pytest

from tests.common import ROOT
from tests.pacs import orthanc


def test_beside_a_real_orthanc():
    if reason := orthanc.why_not():
        pytest.skip(reason)
    command = [*orthanc.ISOLATED, sys.executable, "-m", "pytest", "-q", "tests/pacs/beside_orthanc.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
