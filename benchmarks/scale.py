"""Whole commands: rates with start-up included, scaling, and resident memory."""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np
from pydicom import uid

import dicomprep as dp
from benchmarks import inputs
from benchmarks.commands import COMMAND, apart, ingest, median_of
from benchmarks.harness import heading, line, race, verdict
from benchmarks.synthetic import write_cache
from dicomprep.cache import shards
from examples import phantoms
from tests.builders import ct_slice, dicom
from tests.common import noise, write

ROUNDS = 3


def compressed(folder: Path, count: int = 1200) -> None:
    """Each run of one worker is held against the mean of the runs of two just before and just after it."""
    inputs.distinct_copies([inputs.radiograph()], folder / "in", count, uid.JPEGLSLossless)
    seconds = [ingest(folder / "in", folder / "cache", "--workers", workers).seconds for workers in "2" + "12" * ROUNDS]
    ones = seconds[1::2]
    twos = seconds[::2]
    gains = [one / statistics.mean(pair) for one, pair in zip(ones, pairwise(twos), strict=True)]
    line(
        f"two workers against one, {count:,} JPEG-LS files",
        f"{statistics.median(ones):.1f} s to {statistics.median(twos):.1f} s: {median_of(gains, '.2f')}",
        verdict("1.8x", statistics.median(gains) >= 1.8),
    )


def many_files(folder: Path) -> None:
    runs = []
    for count in (10_000, 100_000):
        small = phantoms.dataset(phantoms.head(np.random.default_rng(0), 64, 0) + 1024, "a", "a", "a", "CT")
        inputs.distinct_copies([small], folder / str(count), count)
        runs.append(ingest(folder / str(count), folder / "cache"))
    few, many = runs
    again = ingest(folder / "100000", folder / "cache", fresh=False)
    if (many.report["images"], again.report["unchanged"]) != (100_000, 100_000):
        raise SystemExit(f"The runs did other work than they should: {many.report}, {again.report}")
    growth = many.seconds / few.seconds
    more = many.driver_mb - few.driver_mb
    share = again.seconds / many.seconds
    line(
        "10,000 to 100,000 files of 64 x 64",
        f"{few.seconds:.1f} s to {many.seconds:.1f} s: {growth:.1f}x",
        verdict("at most 11x", growth <= 11),
    )
    line(
        "the same, the driver's memory",
        f"{few.driver_mb:.0f} to {many.driver_mb:.0f} MB: {more:+.0f}",
        verdict("under +150 MB", more < 150),
    )
    line("the same again, with nothing new", f"{again.seconds:.2f} s: {share:.1%}", verdict("under 5%", share < 0.05))


def series_percentiles(folder: Path) -> None:
    """Slices of 512 x 512 noise, in one series of a usual length and in one of ten times that."""
    rng = np.random.default_rng(0)
    kinds = {
        "floats": lambda: rng.random((512, 512), np.float32),
        "16 bits": lambda: rng.integers(0, 65536, (512, 512), np.uint16),
    }
    for name, draw in kinds.items():
        runs = []
        shutil.rmtree(folder / "in", ignore_errors=True)
        for count in (380, 3800):
            for z in range(count):
                write(folder / "in" / f"{z}.dcm", ct_slice(draw(), z))
            runs.append(ingest(folder / "in", folder / "cache", "--window", "percentile", "--scope", "series"))
        usual, tenfold = runs
        line(
            f"percentiles of a series of {name}, 380 and 3,800 slices",
            f"driver {usual.driver_mb:.0f} and {tenfold.driver_mb:.0f} MB, "
            f"worker {tenfold.worker_mb:.0f} MB; {usual.seconds:.0f} and {tenfold.seconds:.0f} s",
            verdict("under 500 MB", max(tenfold.driver_mb, tenfold.worker_mb) < 500),
        )


def deleted_sources(folder: Path) -> None:
    """Folders of one file each are ingested and deleted, and as many others are ingested into the same cache."""
    seconds = []
    for count in (400, 4000):
        for first in (0, count):
            shutil.rmtree(folder / "in", ignore_errors=True)
            sources = [
                write(folder / "in" / str(n) / "IM0001", dicom(noise(n))).parent for n in range(first, first + count)
            ]
            seconds.append(dp.ingest(sources, folder / str(count), progress=False).seconds)
    line(
        "400 and 4,000 new folders, after as many were deleted",
        f"{seconds[1]:.1f} and {seconds[3]:.1f} s, where the first runs took {seconds[0]:.1f} and {seconds[2]:.1f} s",
        verdict("at most 11x", seconds[3] / seconds[1] <= 11),
    )


def write_million(folder: Path) -> None:
    shards.SHARD_BYTES = 500 * 8 * 8
    write_cache(folder, 8, repeat(np.arange(64, dtype=np.uint8), 1_000_000))


def open_million(folder: Path) -> tuple[float, bool]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    opener = dp.Cache
    started = time.perf_counter()
    cache = opener(folder)
    cache[len(cache) - 1]
    seconds = time.perf_counter() - started
    return seconds, bool((cache[::250] == np.arange(64).reshape(8, 8)).all())


def million_rows(folder: Path) -> None:
    apart(write_million, folder / "cache")
    seconds, right = apart(open_million, folder / "cache")
    line("opening a million rows, and reading one", f"{seconds:.2f} s", verdict("under 1 s", seconds < 1))
    files = len(list(folder.glob("cache/*.npy")))
    line(
        f"reading all {files:,} shards under a limit of 256 open files",
        "right" if right else "wrong",
        verdict("works", right),
    )
    started = time.perf_counter()
    subprocess.run([*COMMAND, "preview", folder / "cache", "-o", folder / "a.html"], check=True, capture_output=True)
    size = (folder / "a.html").stat().st_size / 1e6
    line(
        "their preview, at 8 x 8 pixels",
        f"{size:.1f} MB in {time.perf_counter() - started:.1f} s",
        verdict("under 15 MB", size < 15),
    )


def help_text(folder: Path) -> None:
    timing = race({"": lambda: subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)})[""]
    line("`dicomprep --help`", timing, verdict("under 0.3 s", timing.median < 0.3))


PARTS = [help_text, compressed, many_files, series_percentiles, deleted_sources, million_rows]

if __name__ == "__main__":
    heading("Whole commands and scale", "Work", "Measured", "Target")
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as name:
                part(Path(name))
