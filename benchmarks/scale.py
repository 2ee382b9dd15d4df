"""Whole commands: rates with start-up included, scaling, and resident memory."""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import pairwise, repeat
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from pydicom import uid

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import check_alike, heading, line, race, verdict
from benchmarks.synthetic import write_cache
from dicomprep.cache import shards
from examples import phantoms

COMMAND = [sys.executable, "-m", "dicomprep"]
ROUNDS = 3


class Run(NamedTuple):
    seconds: float
    driver_mb: float
    worker_mb: float
    report: dict[str, Any]


def ingest(source: Path, cache: Path, *flags: str, fresh: bool = True) -> Run:
    """Memory is the peak of samples taken ten times a second."""
    if fresh:
        shutil.rmtree(cache, ignore_errors=True)
    started, peaks = time.perf_counter(), [0, 0]
    command = [*COMMAND, "ingest", source, "-o", cache, "--json", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        children = []
        while True:
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=0.1)[0]
                break
            with suppress(psutil.Error):
                children = children if len(children) > 1 else process.children()
                peaks[0] = max(peaks[0], process.memory_info().rss)
                peaks[1] = max([peaks[1], *(child.memory_info().rss for child in children)])
    return Run(time.perf_counter() - started, peaks[0] / 1e6, peaks[1] / 1e6, json.loads(output))


def apart(work: Callable, *arguments: object) -> Any:
    """In a fresh process, so that neither memory nor imports carry over."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def seconds_per_file(paths: list[Path], usual: bool) -> float:
    from benchmarks.files import cv2, usual_script

    cv2.setNumThreads(1)
    recipe = dp.Recipe(fit="stretch")
    work = usual_script if usual else lambda path: dp.preprocess(path, recipe)[0]
    check_alike("The usual script", work(paths[0]), dp.preprocess(paths[0], recipe)[0], 3)
    return race({"": lambda: [work(path).shape for path in paths]}, rounds=1, calls=8)[""].median / len(paths)


def median_of(ratios: list[float], form: str) -> str:
    return f"{statistics.median(ratios):{form}} (from {min(ratios):{form}} to {max(ratios):{form}})"


def radiographs(folder: Path, count: int = 20_000) -> None:
    """Hard links to 400 files, which is far more than the CPU's caches hold. Copies are decoded in full too.

    Each ingest is held against the mean of `preprocess` just before and just after it.
    """
    originals = inputs.distinct_copies(inputs.radiograph(), folder / "originals", 400)
    inputs.links(originals, folder / "links", count)
    inputs.links(originals, folder / "one", 1)
    first = statistics.median(ingest(folder / "one", folder / "cache").seconds for _ in range(5))
    line("a whole ingest of one file", f"{first:.2f} s", verdict("under 2 s", first < 2))
    usual, alone, runs = apart(seconds_per_file, originals[:20], True), [apart(seconds_per_file, originals, False)], []
    for _ in range(ROUNDS):
        runs.append(ingest(folder / "links", folder / "cache", "--fit", "stretch", "--workers", "2"))
        alone.append(apart(seconds_per_file, originals, False))
    shares = [
        statistics.mean(pair) * count / (2 * run.seconds) for run, pair in zip(runs, pairwise(alone), strict=True)
    ]
    seconds, memory = statistics.median(run.seconds for run in runs), max(run.worker_mb for run in runs)
    each = 2 * seconds / count
    line(
        f"{count:,} uncompressed radiographs on 2 cores",
        f"{seconds:.1f} s, or {each * 1e3:.2f} ms a file and core; alone, {statistics.median(alone) * 1e3:.2f} ms",
        "",
    )
    line(
        "the same, as a share of that rate", median_of(shares, ".0%"), verdict("85%", statistics.median(shares) >= 0.85)
    )
    data = originals[0].read_bytes()
    line("hashing such a file once, from the CPU's cache", race({"": lambda: shards.checksum(data)}, 9, 50)[""], "")
    line(
        "the same ingest, against the usual script on each core",
        f"{usual / each:.1f}x",
        verdict("8x", usual / each >= 8),
    )
    line("the same, memory of a worker", f"{memory:.0f} MB", verdict("under 300 MB", memory < 300))


def compressed(folder: Path, count: int = 1200) -> None:
    """Each run of one worker is held against the mean of the runs of two just before and just after it."""
    inputs.distinct_copies(inputs.radiograph(), folder / "in", count, uid.JPEGLSLossless)
    seconds = [ingest(folder / "in", folder / "cache", "--workers", workers).seconds for workers in "2" + "12" * ROUNDS]
    ones, twos = seconds[1::2], seconds[::2]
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
        inputs.distinct_copies(small, folder / str(count), count)
        runs.append(ingest(folder / str(count), folder / "cache"))
    few, many = runs
    again = ingest(folder / "100000", folder / "cache", fresh=False)
    if (many.report["images"], again.report["unchanged"]) != (100_000, 100_000):
        raise SystemExit(f"The runs did other work than they should: {many.report}, {again.report}")
    growth, more, share = many.seconds / few.seconds, many.driver_mb - few.driver_mb, again.seconds / many.seconds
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


def write_million(folder: Path) -> None:
    shards.SHARD_BYTES = 500 * 8 * 8
    write_cache(folder, 8, repeat(np.arange(64, dtype=np.uint8), 1_000_000))


def open_million(folder: Path) -> tuple[float, bool]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    opener, started = dp.Cache, time.perf_counter()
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


def resident_per_transition(capacity: int, cache: Path | None, history: int) -> float:
    """Bytes, once a prioritised buffer has wrapped round with episodes of 50 steps."""
    frames = [dp.View(0, (0, 0, n + 1, 8)) if cache else np.full((224, 224), n, np.uint8) for n in range(51)]

    def filled(size: int) -> dp.ReplayBuffer:
        buffer = dp.ReplayBuffer(size, history=history, prioritized=True, cache=cache)
        for step in range(size * 3 // 2):
            buffer.add(frames[step % 50], 1, 0.0, frames[step % 50 + 1], step % 50 == 49)
        return buffer

    filled(10)  # loads the compiled code
    before = psutil.Process().memory_info().rss
    buffer = filled(capacity)
    return (psutil.Process().memory_info().rss - before) / len(buffer)


def replay_memory(folder: Path) -> None:
    for history in (1, 8):
        planes = apart(resident_per_transition, 20_000, None, history) / 224**2
        line(
            f"replay of planes, history {history}",
            f"{planes:.3f} planes a transition",
            verdict("at most 1.05", planes <= 1.05),
        )
    write_cache(folder / "cache", 8, [np.zeros((8, 8), np.uint8)])
    size = apart(resident_per_transition, 1_000_000, folder / "cache", 4)
    line("replay of a million views", f"{size:.0f} bytes a transition", verdict("at most 128", size <= 128))


def help_text(folder: Path) -> None:
    timing = race({"": lambda: subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)})[""]
    line("`dicomprep --help`", timing, verdict("under 0.3 s", timing.median < 0.3))


PARTS = [help_text, radiographs, compressed, many_files, million_rows, replay_memory]

if __name__ == "__main__":
    heading("Whole commands, scale and memory", "Work", "Measured", "Target")
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as name:
                part(Path(name))
