"""What the benchmarks of CPU batches share: their planes, the floor under their time, and the states of malloc."""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numba import njit

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, Timing, compare, line, verdict
from dicomprep.engine.threads import in_parallel
from dicomprep.pixels import intrinsics
from dicomprep.pixels.intrinsics import fence
from dicomprep.pixels.kernels import aligned_rows

BATCH = 32
STEPS = 256
NEW_OUTPUT = "filling a new output"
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
    for place in range(start * out.shape[1], stop * out.shape[1], intrinsics.LINE):
        intrinsics.stream(out, place, intrinsics.repeat(1))
    fence()


def fills(outputs: int, side: int) -> dict[str, Callable[[], object]]:
    """Ways to merely write as many batches: into new tensors, and twice into memory that is already there."""
    out = aligned_rows(outputs * BATCH, 3 * side * side)
    shape = (BATCH, 3, side, side)
    return {
        NEW_OUTPUT: lambda: [torch.from_numpy(np.empty(shape, np.float32)).fill_(1) for _ in range(outputs)],
        "streaming stores": lambda: in_parallel(partial(_stream_ones, out), len(out), out.size),
        "`fill_` in place": partial(torch.from_numpy(out).fill_, 1),
    }


def compare_with_floors(work: str, timings: Mapping[str, Timing], floors: Collection[str], most: float | None) -> None:
    """Lines that hold ours against the peers, against filling a new output, and against the fastest fill of all."""
    compare(work, {name: timing for name, timing in timings.items() if name not in floors})
    fastest = min(floors, key=lambda name: timings[name].median)
    for name in dict.fromkeys([NEW_OUTPUT, fastest]):
        ratio = timings[OURS].median / timings[name].median
        judged = verdict(f"at most {most}x", ratio <= most) if most else ""
        line("the same", timings[OURS], f"{name} {timings[name]}", f"{ratio:.2f}x as long", judged, "")


def settle(work: Callable[[], object]) -> None:
    """Get past the first calls, in which the CPU back end tries both its ways of writing."""
    for _ in range(30):
        work()


def effort(side: int) -> dict[str, int]:
    """The rounds and calls of a race."""
    return {"rounds": 31, "calls": 10} if side < 512 else {"rounds": 5, "calls": 1}
