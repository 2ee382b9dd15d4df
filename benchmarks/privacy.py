"""Choosing a cohort, erasing a patient and copying, on caches of 4 GB. Each call has a fresh process."""

import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np

import dicomprep as dp
from benchmarks.commands import apart, median_of
from benchmarks.harness import heading, line, verdict
from benchmarks.synthetic import write_cache

ROUNDS = 3
COHORTS = [
    ["PatientAge>=18", "ViewPosition=PA,AP", "StudyDate>=2021-01-01"],
    ["PatientID=MRN0123456"],
    ["SeriesDescription=*7*", "Manufacturer!=SIEMENS"],
]


def radiograph(row: int) -> dict:
    """The columns of an archive in which a patient has two studies of two images, over fifteen years."""
    patient = row // 4
    uids = {"study_uid": f"1.2.840.99.1.{row // 2 * 7919}", "series_uid": f"1.2.840.99.2.{row * 7919}"}
    return uids | {
        "path": f"MRN{patient:07d}/{row}.dcm",
        "patient_id": f"MRN{patient:07d}",
        "modality": "DX",
        "age": float(patient * 31 % 100),
        "sex": "FM"[patient % 2],
        "study_date": date(2010, 1, 1) + timedelta(row // 2 * 37 % 5500),
        "view_position": ("PA", "LL", "AP")[row % 3],
        "manufacturer": ("SIEMENS", "Philips", "Agfa")[patient % 3],
        "series_description": f"Thorax {row % 500}",
        "sop_class": "1.2.840.10008.5.1.4.1.1.1.1",
    }


def planes(side: int, count: int) -> Iterator[np.ndarray]:
    plane = np.random.default_rng(0).integers(256, size=side * side, dtype=np.uint8)
    for row in range(count):
        plane[:8].view(np.int64)[0] = row
        yield plane


def build(folder: Path, side: int, count: int) -> None:
    write_cache(folder, side, planes(side, count), radiograph)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def select(folder: Path, tests: list[str]) -> float:
    return timed(partial(dp.Cache(folder).select, *tests))


def erase(folder: Path, patient: str) -> float:
    return timed(partial(dp.erase, folder, patient))


def opt_out(folder: Path, listed: Path) -> float:
    return timed(partial(dp.erase, folder, opt_out=listed))


def copy(folder: Path, output: Path, key: Path | None) -> tuple[float, float]:
    """Seconds, and the peak of memory in MB."""
    seconds = timed(partial(dp.copy_cache, folder, output, key=key))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def clear(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    subprocess.run(["sync"], check=True)


def copies(name: str, folder: Path, output: Path) -> None:
    """Our copy is on the disk when it returns, so `cp` is timed until that holds for its copy too."""
    rounds = []
    for _ in range(ROUNDS):
        clear(output)
        cp = timed(partial(subprocess.run, ["cp", "-r", "--reflink=never", folder, output], check=True))
        synced = cp + timed(partial(subprocess.run, ["sync"], check=True))
        ours = []
        for key in (None, output.with_name("secret.key")):
            clear(output)
            ours += apart(copy, folder, output, key)
        rounds.append((cp, synced, *ours))
    cp, synced, *ours = np.array(rounds).T
    line(f"{name}: `cp`, and with `sync`", f"{np.median(cp):.1f} s, {np.median(synced):.1f} s", "")
    for work, seconds, memory in [("a plain copy", *ours[:2]), ("a pseudonymised copy", *ours[2:])]:
        shares = (synced / seconds).tolist()
        measured = f"{np.median(seconds):.1f} s, {median_of(shares, '.0%')} of the rate; {memory.max():.0f} MB"
        line(f"{name}: {work}", measured, verdict("80%", statistics.median(shares) >= 0.8))
    clear(output)


def million(folder: Path) -> None:
    cache = folder / "million"
    apart(build, cache, 64, 1_000_000)
    for tests in COHORTS:
        seconds = statistics.median(apart(select, cache, tests) for _ in range(ROUNDS))
        line(f"`select` of {' '.join(tests)}", f"{seconds:.2f} s", verdict("under 0.5 s", seconds < 0.5))
    copies("a million rows of 64 x 64", cache, folder / "copy")
    before = {path.name for path in cache.glob("*.npy")}
    seconds = statistics.median(apart(erase, cache, f"MRN{123456 + number:07d}") for number in range(ROUNDS))
    written = len({path.name for path in cache.glob("*.npy")} - before)
    measured = f"{seconds:.1f} s; {written} of {len(before)} shards written anew"
    line("erasing one patient of a million rows", measured, verdict("under 10 s", seconds < 10))
    shutil.rmtree(cache)


def two_percent(folder: Path) -> None:
    """Every fiftieth patient opts out, beside as many who were never cached."""
    times = {}
    for rows in (20_000, 200_000):
        apart(build, folder / "original", 64, rows)
        listed = folder / "opt-out.txt"
        listed.write_text("".join(f"MRN{patient:07d}\nNEW{patient:07d}\n" for patient in range(0, rows // 4, 50)))
        rounds = []
        for _ in range(ROUNDS):
            clear(folder / "cache")
            shutil.copytree(folder / "original", folder / "cache")
            subprocess.run(["sync"], check=True)
            rounds.append(apart(opt_out, folder / "cache", listed))
        assert len(dp.Cache(folder / "cache").rows) == rows * 98 // 100
        times[rows] = statistics.median(rounds)
        clear(folder / "original")
    growth = times[200_000] / times[20_000]
    measured = f"{times[20_000]:.2f} s and {times[200_000]:.2f} s: {growth:.1f} times"
    line("erasing 2% of the patients of 20,000 and of 200,000 rows", measured, verdict("10 times", growth <= 10))


def larger_planes(folder: Path) -> None:
    for side in (56, 224):
        cache = folder / str(side)
        apart(build, cache, side, 80_000)
        copies(f"80,000 rows of {side} x {side}", cache, folder / "copy")


if __name__ == "__main__":
    heading("Cohorts, erasing and copies", "Work", "Measured", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        two_percent(Path(scratch))
        million(Path(scratch))
        larger_planes(Path(scratch))
