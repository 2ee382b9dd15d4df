"""Timing rivals in turn, and printing the outcome as Markdown."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

OURS = "dicomprep"
_PACKAGES = ("torch", "torchvision", "numba", "pydicom", "imagecodecs", "dicomsdl", "opencv-python-headless")
_PACKAGES += ("monai", "torchio", "cpprb", "stable-baselines3", "torchrl")


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # half the distance between the quartiles, as a share of the median

    def __str__(self) -> str:
        value, unit = (self.median * 1e6, "µs") if self.median < 2e-4 else (self.median * 1e3, "ms")
        return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit} ±{self.spread:.0%}"


def race(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Each round gives every rival `calls` timed calls after an untimed one, so drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            work()
            started = clock()
            for _ in range(calls):
                work()
            times[name].append((clock() - started) / calls)
    return {name: summarise(values) for name, values in times.items()}


def summarise(seconds: list[float]) -> Timing:
    low, median, high = np.percentile(seconds, [25, 50, 75])
    return Timing(median, (high - low) / 2 / median)


def heading(title: str, *columns: str) -> None:
    columns = columns or ("Work", OURS, "Peer", "Ratio", "Target", "Others")
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def compare(work: str, timings: Mapping[str, Timing], target: float | None = None, peer: str | None = None) -> None:
    """One line of the usual table. The peer is the fastest rival, unless it is named."""
    rivals = {name: timing for name, timing in timings.items() if name != OURS}
    peer = peer or min(rivals, key=lambda name: rivals[name].median)
    ratio = rivals[peer].median / timings[OURS].median
    others = "; ".join(f"{name} {timing}" for name, timing in rivals.items() if name != peer)
    judged = verdict(f"{target:g}x", ratio >= target) if target else ""
    line(work, timings[OURS], f"{peer} {rivals[peer]}", f"{ratio:.2f}x", judged, others)


def check_alike(name: str, found: object, expected: object, most: float) -> None:
    """A rival's time only counts if its result is ours, within a mean absolute difference."""
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    if found.shape != expected.shape or not np.abs(found - expected).mean() <= most:
        difference = np.abs(found - expected).mean() if found.shape == expected.shape else found.shape
        raise SystemExit(f"{name} gives another result: {difference}, where {most} is allowed.")


def status(name: str) -> float:
    """A figure of this process's memory, in MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(text.split()[1]) for text in lines if text.startswith(name)) / 1000


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, {versions}"
