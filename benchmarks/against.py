"""This checkout against an earlier commit, in turns: python -m benchmarks.against COMMIT

Each side runs in a process of its own, which times one piece of work whenever it is asked to.
"""

import compileall
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def workloads(folder: Path) -> dict[str, Callable[[], object]]:
    """Only the public interface, so that any release can run them."""
    import dicomprep as dp

    rng = np.random.default_rng(0)
    planes = rng.integers(256, size=(257, 224, 224), dtype=np.uint8)
    tiny = np.ascontiguousarray(planes[:, :8, :8])
    large = np.resize(planes, (32, 1024, 1024))
    cache = dp.Cache(folder / "cache")
    out = folder / f"out-{os.getpid()}"  # an earlier release can't overwrite a later one's cache
    transform = dp.BatchTransform()
    crops = dp.BatchTransform(size=224, augment=dp.Augment(scale=(0.5, 1), hflip=0.5, rotate=10), seed=0)

    def filled(frames: list, **options: object) -> "dp.ReplayBuffer":
        buffer = dp.ReplayBuffer(256, seed=0, **options)
        for obs, next_obs in itertools.pairwise(frames):
            buffer.add(obs, 0, 0.0, next_obs, False)
        return buffer

    of_planes = filled(list(planes), transform=transform)
    of_tiny = filled(list(tiny), transform=transform)
    of_views = filled(
        [dp.View(n, (n % 9, 0, 200, 200)) for n in range(257)], transform=transform, cache=cache, size=128
    )
    prioritised = dp.ReplayBuffer(1_000_000, prioritized=True, seed=0)
    for _ in range(1_000_000):
        prioritised.add(tiny[0, :1, :1].copy(), 0, 0.0, tiny[0, :1, :1].copy(), False)
    steps = itertools.cycle(itertools.pairwise([*planes, planes[0]]))
    errors = rng.random(32)

    def add() -> None:
        obs, next_obs = next(steps)
        of_planes.add(obs, 1, 0.5, next_obs, False)

    return {
        "a CT slice to a plane": lambda: dp.preprocess(folder / "ct.dcm"),
        "a radiograph to a plane": lambda: dp.preprocess(folder / "radiograph.dcm"),
        "ingest of 1,000 CT slices": lambda: dp.ingest(folder / "in", out, overwrite=True, progress=False),
        "transform at 8": lambda: transform(tiny[:32]),
        "transform at 224": lambda: transform(planes[:32]),
        "transform at 1024": lambda: transform(large),
        "replay sample at 8": lambda: of_tiny.sample(32),
        "replay sample at 224": lambda: of_planes.sample(32),
        "replay of views": lambda: of_views.sample(32),
        "add": add,
        "prioritised step, a million entries": lambda: prioritised.update_priorities(
            prioritised.sample(32).index, errors
        ),
        "an epoch": lambda: sum(len(batch.rows) for batch in dp.Loader(cache, 32, True, transform)),
        "an epoch with crops and rotation": lambda: sum(len(batch.rows) for batch in dp.Loader(cache, 32, True, crops)),
    }


def serve(folder: Path) -> None:
    works = workloads(folder)
    print("|".join(works), flush=True)
    for name in sys.stdin:
        work = works[name.strip()]
        work()
        started = time.perf_counter()
        calls = 0
        while time.perf_counter() < started + 0.15:
            work()
            calls += 1
        print((time.perf_counter() - started) / calls, flush=True)


def checked_out(commit: str, folder: Path) -> Path:
    """Fill a new folder with the files of a commit."""
    folder.mkdir()
    tree = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=tree, check=True)
    return folder


def main(commit: str) -> None:
    from benchmarks import inputs
    from benchmarks.harness import heading, line, summarise

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checked_out(commit, folder / "then")
        for root in (ROOT, folder / "then"):
            compileall.compile_dir(root / "dicomprep", quiet=1)  # as installing does
        inputs.save(inputs.ct(), folder / "ct.dcm")
        inputs.save(inputs.radiograph(), folder / "radiograph.dcm")
        inputs.distinct_copies([inputs.ct()], folder / "in", 1000)
        ingest = [sys.executable, "-m", "dicomprep", "ingest", folder / "in", "-o", folder / "cache", "--size", "256"]
        subprocess.run(ingest, cwd=folder / "then", capture_output=True, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        sides = [
            subprocess.Popen(
                [sys.executable, "-P", __file__, "--serve", name], env=os.environ | {"PYTHONPATH": str(root)}, **pipes
            )
            for root in (ROOT, folder / "then")
        ]
        names = [side.stdout.readline().strip().split("|") for side in sides][0]
        heading(f"Against {commit}", "Work", "Now", "Then", "Speed-up")
        for work in names:
            times = [[], []]
            for _, (side, own) in itertools.product(range(9), zip(sides, times, strict=True)):
                print(work, file=side.stdin)
                own.append(float(side.stdout.readline()))
                time.sleep(0.05)  # OpenMP's threads spin for a while
            now, then = map(summarise, times)
            line(work, now, then, f"{then.median / now.median:.2f}x")
        for side in sides:
            side.communicate()


if __name__ == "__main__":
    serve(Path(sys.argv[2])) if sys.argv[1] == "--serve" else main(sys.argv[1])
