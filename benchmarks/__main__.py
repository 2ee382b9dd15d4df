"""python -m benchmarks [SUITE...]: each suite in turn, in a process of its own."""

import subprocess
import sys

from benchmarks.harness import machine

SUITES = (
    "files",
    "video",
    "runs",
    "pacs",
    "batches",
    "replay",
    "loader",
    "buckets",
    "augmentation",
    "volumes",
    "channels",
    "masks",
    "segmentation",
    "scale",
    "privacy",
    "audit",
    "validation",
    "sweep",
    "memory",
    "learning",
    "gpu",
)

if unknown := set(sys.argv[1:]) - set(SUITES):
    sys.exit(f"There is no suite {unknown.pop()!r}. Choose from: {', '.join(SUITES)}.")
print(machine(), flush=True)
for suite in sys.argv[1:] or SUITES:
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
