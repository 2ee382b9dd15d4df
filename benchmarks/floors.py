"""What the benchmarks of CPU batches share: their planes, the floor under their time, and the states of malloc."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numba import njit

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, Timing, verdict
from dicomprep.engine.threads import in_parallel
from dicomprep.pixels import lines
from dicomprep.pixels.intrinsics import fence
from dicomprep.pixels.kernels import aligned_rows

BATCH = 32
STEPS = 256
#: A peer's time depends on whether glibc gives it memory that it has had before, or fresh pages.
MALLOC = {
    "reuses memory": {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)},
    "maps each batch afresh": {"MALLOC_MMAP_THRESHOLD_": str(1 << 17)},
}


def in_each_malloc_state(module: str, measure: Callable[[str], None]) -> None:
    """Start `module` again for each state, since glibc reads its settings only once."""
    if sys.argv[1:]:
        measure(sys.argv[1])
        return
    for state, settings in MALLOC.items():
        subprocess.run([sys.executable, "-m", module, state], env=os.environ | settings, check=True)


def make_planes(folder: Path, side: int) -> np.ndarray:
    """One radiograph, shifted a little further in each plane."""
    plane = dp.preprocess(inputs.save(inputs.radiograph(), folder / "a.dcm"), dp.Recipe(side))[0]
    return np.stack([np.roll(plane, step, axis=1) for step in range(STEPS + 1)])


@njit(nogil=True)
def _stream_ones(out: np.ndarray, start: int, stop: int) -> None:
    for place in range(start * out.shape[1], stop * out.shape[1], lines.LINE):
        lines.stream(out, place, lines.repeat(1))
    fence()


def fills(outputs: int, side: int) -> dict[str, Callable[[], object]]:
    """Two ways to merely write as many batches, into memory that is already there."""
    out = aligned_rows(outputs * BATCH, 3 * side * side)
    return {
        "streaming stores": lambda: in_parallel(partial(_stream_ones, out), len(out), out.size),
        "`fill_`": partial(torch.from_numpy(out).fill_, 1),
    }


def against_the_floor(timings: dict[str, Timing], floors: Mapping[str, object], most: float | None) -> list[object]:
    """Take the floors out of the timings, and give the cells of a line that holds ours against the lower one."""
    taken = {name: timings.pop(name) for name in floors}
    name = min(taken, key=lambda name: taken[name].median)
    ratio = timings[OURS].median / taken[name].median
    judged = verdict(f"at most {most}x", ratio <= most) if most else ""
    return ["the same", timings[OURS], f"{name} {taken[name]}", f"{ratio:.2f}x as long", judged, ""]


def effort(side: int) -> dict[str, int]:
    """The rounds and calls of a race."""
    return {"rounds": 31, "calls": 10} if side < 512 else {"rounds": 5, "calls": 1}
