"""A real Orthanc, set up as docs/pacs.md shows. It can't be bound to an address, so it runs where only loopback is."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import requests

from tests.common import ROOT

PROGRAM = shutil.which("Orthanc", path=os.environ.get("PATH", "") + ":/usr/sbin")
SETTINGS = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/pacs.md").read_text(), re.DOTALL)[1])
ADDRESS = "http://127.0.0.1:8042"
URL = f"dicomweb+{ADDRESS}/dicom-web"
#: Goes before a command, to run it in a network of its own.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && exec "$@"', "sh"]


def why_not():
    """Why Orthanc can't be run here, if it can't."""
    if not PROGRAM or not all(map(os.path.exists, SETTINGS["Plugins"])):
        return "Orthanc and its DICOMweb plug-in are not installed"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        return "no network namespace can be made"
    return None


@contextmanager
def running(folder, **settings):
    assert [name for name, own in psutil.net_if_stats().items() if own.isup] == ["lo"], "run this under ISOLATED"
    folder.mkdir()
    (folder / "orthanc.json").write_text(json.dumps(SETTINGS | {"SyncStorageArea": False} | settings))
    with subprocess.Popen([PROGRAM, "orthanc.json"], cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            while not answers():
                assert process.poll() is None, "Orthanc has stopped"
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def answers():
    with suppress(requests.ConnectionError):
        return requests.get(f"{ADDRESS}/system").status_code in (200, 401)


def upload(files):
    with requests.Session() as session:
        for data in files:
            session.post(f"{ADDRESS}/instances", data, auth=("ann", "secret")).raise_for_status()
