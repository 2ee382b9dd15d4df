"""The transform of 32 planes on the CPU, in wall time and without `out=`."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import dicomprep as dp
from benchmarks.floors import BATCH, compare_with_floors, effort, fills, in_each_malloc_state, make_planes, settle
from benchmarks.harness import OURS, check_alike, compare, heading, race
from benchmarks.normalise import V2, with_v2
from dicomprep.engine import threads


def host_time() -> None:
    """Planes so small that only the call counts."""
    batch = torch.randint(256, (BATCH, 8, 8), dtype=torch.uint8)
    ours = dp.BatchTransform()
    check_alike(V2, with_v2(batch), ours(batch), 1e-6)
    compare("transform at 8", race({OURS: lambda: ours(batch), V2: lambda: with_v2(batch)}, 31, 300), 2)


def transform(planes: np.ndarray, most_over_the_floor: float | None) -> None:
    batch = torch.from_numpy(planes[:BATCH])
    ours = dp.BatchTransform()
    side = planes.shape[-1]
    check_alike(V2, with_v2(batch), ours(batch), 1e-6)
    settle(lambda: ours(batch))
    floors = fills(1, side)
    timings = race({OURS: lambda: ours(batch), V2: lambda: with_v2(batch), **floors}, **effort(side))
    compare_with_floors(f"transform at {side}", timings, floors, most_over_the_floor)


def borrowed_threads(planes: np.ndarray) -> None:
    """What engine/threads.py gains from torch's OpenMP threads, where torch has just worked, as in training."""
    ours = dp.BatchTransform()
    batch = planes[:BATCH]
    weights = torch.ones(1 << 17)

    def step() -> None:
        weights.mul_(1)
        ours(batch)

    def with_own_threads() -> None:
        borrowed = threads.openmp_runtime
        threads.openmp_runtime = lambda process: None
        step()
        threads.openmp_runtime = borrowed

    compare("transform at 224 after a torch operation", race({OURS: step, "without OpenMP": with_own_threads}, 31, 20))


def measure(malloc: str) -> None:
    heading(f"The transform of {BATCH}, wall time, {torch.get_num_threads()} threads; malloc {malloc}")
    with tempfile.TemporaryDirectory() as name:
        small = make_planes(Path(name), 224)
        host_time()
        transform(small, 1.15)
        borrowed_threads(small)
        transform(make_planes(Path(name), 1024), None)


if __name__ == "__main__":
    in_each_malloc_state("benchmarks.batches", measure)
