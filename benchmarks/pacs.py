"""Ingest from a real Orthanc, beside dicomweb-client in two processes followed by an ingest of its files."""

import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests

from benchmarks import inputs
from benchmarks.commands import ingest, median_of
from benchmarks.harness import heading, line, verdict
from tests.pacs import orthanc
from tests.pacs.holdings import series

ROUNDS = 5
STUDIES, SLICES = 10, 80
SERVICE = f"{orthanc.ADDRESS}/dicom-web"
UIDS = [(f"1.{study}", f"1.{study}.1") for study in range(STUDIES)]


def ct_files() -> Iterator[bytes]:
    data = inputs.ct()
    for number in range(STUDIES * SLICES):
        data.StudyInstanceUID, data.SeriesInstanceUID = UIDS[number // SLICES]
        data.SOPInstanceUID = data.file_meta.MediaStorageSOPInstanceUID = f"2.25.{number}"
        with io.BytesIO() as file:
            data.save_as(file)
            yield file.getvalue()


def download(uids: tuple[str, str]) -> int:
    accept = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
    answer = requests.get("{}/studies/{}/series/{}".format(SERVICE, *uids), headers=accept, stream=True)
    return sum(map(len, answer.iter_content(1 << 20)))


def one_round(folder: Path) -> tuple[float, ...]:
    ours = ingest(orthanc.URL, folder / "cache")
    one = ingest(f"{orthanc.URL}/studies/1.0/series/1.0.1/instances/2.25.0", folder / "one")
    shutil.rmtree(folder / "staged", ignore_errors=True)
    (folder / "staged").mkdir()
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "benchmarks.dicomweb_script", SERVICE, folder / "staged"], check=True)
    staging = time.perf_counter() - started
    theirs = ingest(folder / "staged", folder / "theirs")
    assert ours.report["images"] == theirs.report["images"] == STUDIES * SLICES
    started = time.perf_counter()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(download, UIDS))
    return ours.seconds, one.seconds, staging + theirs.seconds, time.perf_counter() - started, ours.driver_mb


def measure(folder: Path) -> None:
    heading(f"From a PACS, on {inputs.ORIGIN}", "Work", "Measured", "Target")
    with orthanc.running(folder / "ct"):
        orthanc.upload(ct_files())
        ours, start, theirs, floor, memory = np.array([one_round(folder) for _ in range(ROUNDS)]).T
    timing = (
        f"{np.median(ours):.2f} s, of which {np.median(start):.2f} s to start; the driver has {memory.max():.0f} MB"
    )
    line(f"{STUDIES * SLICES} CT slices", timing, "")
    line("dicomweb-client and then ingest", f"{np.median(theirs):.2f} s", "")
    ratios = (theirs / ours).tolist()
    line("Times as fast", median_of(ratios, ".2f"), verdict("1.5x", np.median(ratios) >= 1.5))
    line("The download alone", f"{np.median(floor):.2f} s", "")
    seconds = []
    with orthanc.running(folder / "many"):
        for studies in (range(100), range(100, 1000)):
            orthanc.upload(data for study in studies for data in series(study, 1))
            seconds.append(ingest(orthanc.URL, folder / "cache").seconds)
    line(
        "100 and 1,000 studies", "{:.1f} s and {:.1f} s".format(*seconds), verdict("10x", seconds[1] < 12 * seconds[0])
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["isolated"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
    elif reason := orthanc.why_not():
        print(f"\nThe suite pacs is skipped: {reason}.")
    else:
        subprocess.run([*orthanc.ISOLATED, sys.executable, "-m", "benchmarks.pacs", "isolated"], check=True)
