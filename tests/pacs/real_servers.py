"""A real Orthanc, set up as docs/pacs.md shows, and DCMTK's dcmqrscp.

Neither can be bound to an address, so they run where only loopback is.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import requests

from tests.common import ROOT

ORTHANC = shutil.which("Orthanc", path=os.environ.get("PATH", "") + ":/usr/sbin")
SETTINGS = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/pacs.md").read_text(), re.DOTALL)[1])
ADDRESS = "http://127.0.0.1:8042"
WEB_URL = f"dicomweb+{ADDRESS}/dicom-web"
#: Of either server. Both know us as RESEARCH at port 11112.
DIMSE_URL = "dimse://127.0.0.1:4242/ARCHIVE"
BY_GET = {"aet": "RESEARCH"}
BY_MOVE = {"aet": "RESEARCH", "move_port": 11112}
#: Goes before a command, to run it in a network of its own.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && exec "$@"', "sh"]
DCMQRSCP_SETTINGS = """\
NetworkTCPPort = 4242
MaxPDUSize = 131072
MaxAssociations = 16
HostTable BEGIN
research = (RESEARCH, 127.0.0.1, 11112)
HostTable END
AETable BEGIN
ARCHIVE . RW (500, 1024mb) ANY
AETable END
"""


def why_not():
    """Why the servers can't be run here, if they can't."""
    if not ORTHANC or not all(map(os.path.exists, SETTINGS["Plugins"])):
        return "Orthanc and its DICOMweb plug-in are not installed"
    if not shutil.which("dcmqrscp"):
        return "DCMTK is not installed"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        return "no network namespace can be made"
    return None


@contextmanager
def orthanc(folder, files=(), **settings):
    folder.mkdir(exist_ok=True)
    (folder / "orthanc.json").write_text(json.dumps(SETTINGS | {"SyncStorageArea": False} | settings))
    with running([ORTHANC, "orthanc.json"], folder, ports=(4242, 8042)):
        upload(files)
        yield


def upload(files):
    """To Orthanc."""
    with requests.Session() as session:
        for data in files:
            session.post(f"{ADDRESS}/instances", data, auth=("ann", "secret")).raise_for_status()


@contextmanager
def dcmqrscp(folder, files, *flags):
    folder.mkdir()
    (folder / "dcmqrscp.cfg").write_text(DCMQRSCP_SETTINGS)
    for number, data in enumerate(files):
        (folder / f"{number}.dcm").write_bytes(data)
    subprocess.run(["dcmqridx", folder, *folder.glob("*.dcm")], check=True)
    with running(["dcmqrscp", "--config", "dcmqrscp.cfg", *flags], folder, ports=(4242,)):
        yield


@contextmanager
def running(command, folder, ports):
    assert [name for name, own in psutil.net_if_stats().items() if own.isup] == ["lo"], "run this under ISOLATED"
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while not all(map(listens, ports)):
                assert process.poll() is None, f"{command[0]} has stopped"
                time.sleep(0.02)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # dcmqrscp has a process for each association
    while any(map(listens, ports)):
        time.sleep(0.02)


def listens(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
