"""Running whole commands, with their time and memory."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import psutil

COMMAND = [sys.executable, "-m", "dicomprep"]


class Run(NamedTuple):
    seconds: float
    driver_mb: float
    worker_mb: float
    report: dict[str, Any]


def ingest(source: Path | str, cache: Path, *flags: str, fresh: bool = True) -> Run:
    """Memory is the peak of samples taken ten times a second."""
    if fresh:
        shutil.rmtree(cache, ignore_errors=True)
    started = time.perf_counter()
    peaks = [0, 0]
    command = [*COMMAND, "ingest", source, "-o", cache, "--json", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        children = []
        while True:
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=0.1)[0]
                break
            with suppress(psutil.Error):
                children = children if len(children) > 2 else process.children(recursive=True)
                peaks[0] = max(peaks[0], process.memory_info().rss)
                peaks[1] = max([peaks[1], *(child.memory_info().rss for child in children)])
    return Run(time.perf_counter() - started, peaks[0] / 1e6, peaks[1] / 1e6, json.loads(output))


def apart(work: Callable, *arguments: object) -> Any:
    """In a fresh process, so that neither memory nor imports carry over."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def median_of(ratios: list[float], form: str) -> str:
    return f"{statistics.median(ratios):{form}} (from {min(ratios):{form}} to {max(ratios):{form}})"
