"""Whole ingests of distinct files, beside a script on a process pool.

There are 6,000 files, or as many as fill 6 GB or half of the free memory. So they stay in the page
cache, and the disk is not what is measured.
"""

import compileall
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom

import dicomprep as dp
from benchmarks import inputs
from benchmarks.commands import apart, ingest, median_of
from benchmarks.harness import check_alike, heading, line, verdict
from dicomprep.machine import free_memory, usable_cpus

ROUNDS = 5
FILES = 6000
ARCHIVE_BYTES = 6e9
WORKERS = usable_cpus()


def warm(paths: list[Path]) -> None:
    """Read the files, since some machines drop what has lain in the page cache for a minute."""
    subprocess.run(["xargs", "-0", "cat"], input=b"\0".join(map(bytes, paths)), stdout=subprocess.DEVNULL, check=True)


def script(source: Path, output: Path) -> float:
    shutil.rmtree(output, ignore_errors=True)
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "benchmarks.dicomsdl_script", source, output, str(WORKERS)], check=True)
    return time.perf_counter() - started


def cpu_seconds(source: Path, first: Path, cache: Path) -> np.ndarray:
    """What the driver and what its workers spend on an ingest, beyond what they spend on that of one file."""

    def run(folder: Path) -> np.ndarray:
        shutil.rmtree(cache, ignore_errors=True)
        before = spent()
        dp.ingest(folder, cache, dp.Recipe(fit="stretch"), progress=False)
        return spent() - before

    def spent() -> np.ndarray:
        return np.array([sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)])

    run(source)
    return np.median([run(source) - run(first) for _ in range(ROUNDS)], axis=0)


def measure(name: str, originals: list[pydicom.Dataset], folder: Path) -> None:
    count = min(int(min(0.5 * free_memory(), ARCHIVE_BYTES) / len(originals[0].PixelData)), FILES)
    paths = inputs.distinct_copies(originals, folder / "in", count)
    first = folder / "one"
    first.mkdir()
    shutil.copy(paths[0], first)
    rounds = []
    for _ in range(ROUNDS):
        starts = ingest(first, folder / "cache").seconds, script(first, folder / "planes")
        warm(paths)
        run = ingest(folder / "in", folder / "cache", "--fit", "stretch")
        warm(paths)
        rounds.append((*starts, run.seconds, script(folder / "in", folder / "planes"), run.worker_mb))
    check_alike("The script", np.load(folder / "planes/000000.npy"), dp.Cache(folder / "cache")[:64], 3)
    our_start, their_start, ours, theirs, memory = np.array(rounds).T
    medians = [f"{np.median(seconds):.2f} s" for seconds in (ours, our_start, theirs, their_start)]
    timing = "ingest {}, of which {} to start; the script {} and {}".format(*medians)
    line(f"{name}: {count:,} files on {WORKERS} cores", f"{timing}; a worker has {memory.max():.0f} MB", "")
    ratios = (theirs / ours).tolist()
    line(f"{name}: times as fast as the script", median_of(ratios, ".2f"), verdict("2x", np.median(ratios) >= 2))
    driver, worker = apart(cpu_seconds, folder / "in", first, folder / "cache") / count * 1e6
    costs = f"{worker:.0f} µs in a worker, {driver:.0f} µs in the driver: {worker / driver:.1f}x"
    line(f"{name}: CPU time for a file", costs, verdict("5x", worker >= 5 * driver))


if __name__ == "__main__":
    heading(f"Whole runs, on {inputs.ORIGIN}", "Work", "Measured", "Target")
    compileall.compile_dir(Path(dp.__file__).parent, quiet=1)  # as installing does
    archives = {
        "CT": lambda: inputs.ct_slices(repeats=10),
        "CT in short series": inputs.ct_slices,
        "radiographs": inputs.radiographs,
    }
    for title, make in archives.items():
        with tempfile.TemporaryDirectory() as scratch:
            measure(title, make(), Path(scratch))
