"""The transform and the loader on a CUDA device. It needs neither pydicom nor a network.

python -m benchmarks.gpu
TRITON_INTERPRET=1 python -m benchmarks.gpu     # tiny and on the CPU, only to check that this script runs
"""

import os
import tempfile
import time
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import torchvision
from torchvision.transforms import v2

import dicomprep as dp
from benchmarks.harness import OURS, check_alike, compare, heading, line, race, verdict
from benchmarks.synthetic import write_cache
from dicomprep.batches.transform import IMAGENET_MEAN, IMAGENET_STD


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def kernel(device: str, shape: tuple[int, int, int], rounds: int) -> None:
    planes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    fused, plain = (dp.BatchTransform(backend=backend).to(device) for backend in ("triton", "torch"))
    theirs = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    source = fused(planes)
    check_alike("torchvision", theirs(planes[:4, None]).cpu(), source[:4].cpu(), 1e-6)
    target = torch.empty_like(source)
    rivals = {
        OURS: lambda: fused(planes),
        "torchvision v2": lambda: theirs(planes[:, None]),
        'backend="torch"': lambda: plain(planes),
        "copy": lambda: target.copy_(source),
    }
    timings = race(rivals, rounds, rounds, clock)
    copying = 2 * source.nbytes / timings.pop("copy").median
    moved = (planes.nbytes + source.nbytes) / timings[OURS].median
    compare(f"Triton kernel, {shape}", timings, 3, peer="torchvision v2")
    share = moved / copying
    line(
        "the same",
        f"{moved / 1e9:,.0f} GB/s",
        f"a copy {copying / 1e9:,.0f} GB/s",
        f"{share:.0%}",
        verdict("70%", share >= 0.7),
        "",
    )


def training(device: str, folder: Path, side: int, batch: int, steps: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    cache = write_cache(
        folder, side, (rng.integers(256, size=(side, side), dtype=np.uint8) for _ in range(batch * steps))
    )
    model = torchvision.models.resnet50(num_classes=2).to(device, memory_format=torch.channels_last)
    optimiser, labels = torch.optim.SGD(model.parameters(), lr=1e-3), rng.integers(2, size=len(cache))

    def train(batches: Iterable) -> None:
        for images, targets, *_ in batches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    for backend in ("triton", "torch"):
        transform = dp.BatchTransform(
            crop=side * 7 // 8, augment=dp.Augment(random_crop=True, hflip=0.5), channels_last=True, backend=backend
        )
        loader = dp.Loader(cache, batch, True, transform, device, labels=labels)
        constant = next(iter(loader))
        rivals = {
            OURS: lambda loader=loader: train(loader),
            "a constant tensor": lambda c=constant: train(repeat(c, steps)),
        }
        compare(f"an epoch of ResNet-50 through Loader, {backend}", race(rivals, rounds, clock=clock), 0.97)


def main() -> None:
    rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    if not rehearsal and not torch.cuda.is_available():
        print("\nThe GPU suite was skipped: there is no CUDA device.")
        return
    with tempfile.TemporaryDirectory() as name:
        if rehearsal:
            heading("A rehearsal in Triton's interpreter: these figures mean nothing")
            kernel("cpu", (4, 16, 16), 1)
            training("cpu", Path(name), 16, 2, 1, 1)
        else:
            torch.backends.cudnn.benchmark = True
            heading(f"On {torch.cuda.get_device_name()}, torch {torch.__version__}")
            kernel("cuda", (128, 1024, 1024), 9)
            training("cuda", Path(name), 256, 128, 100, 3)


if __name__ == "__main__":
    main()
