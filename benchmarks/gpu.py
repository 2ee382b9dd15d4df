"""The transform, replay and the loader on a CUDA device. It needs neither pydicom nor a network.

python -m benchmarks.gpu
TRITON_INTERPRET=1 python -m benchmarks.gpu     # tiny and on the CPU, only to check that this script runs
"""

import os
import tempfile
from collections.abc import Iterable
from functools import partial
from itertools import product, repeat
from pathlib import Path

import numpy as np
import torch
import torchvision
from torchvision.transforms.v2.functional import resized_crop

import dicomprep as dp
from benchmarks import gpu_replay
from benchmarks.gpu_replay import clock
from benchmarks.harness import OURS, check_alike, compare, heading, line, race, verdict
from benchmarks.normalise import V2, with_v2
from benchmarks.synthetic import write_cache


def kernel(device: str, shape: tuple[int, int, int], rounds: int) -> None:
    """Planes that lie on the GPU. Bandwidth counts the bytes read and written, for the copy too."""
    planes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    fused, plain = (dp.BatchTransform(backend=backend).to(device) for backend in ("triton", "torch"))
    source = fused(planes)
    check_alike("torchvision", with_v2(planes[:4]).cpu(), source[:4].cpu(), 1e-6)
    target = torch.empty_like(source)
    rivals = {OURS: lambda: fused(planes), V2: lambda: with_v2(planes), 'backend="torch"': lambda: plain(planes)}
    compare(f"transform, {' x '.join(map(str, shape))}", race(rivals, rounds, rounds, clock), 3, peer=V2)
    for dtype, last in product(("float32", "bfloat16"), (False, True)):
        fused = dp.BatchTransform(dtype=dtype, channels_last=last, backend="triton").to(device)
        timings = race({OURS: partial(fused, planes), "copy": lambda: target.copy_(source)}, rounds, 3 * rounds, clock)
        moved = (planes.nbytes + fused(planes).nbytes) / timings[OURS].median
        copied = 2 * source.nbytes / timings["copy"].median
        rates = f"{moved / 1e9:,.0f} GB/s", f"a copy {copied / 1e9:,.0f} GB/s", f"{moved / copied:.0%}"
        line(f"the same, to {dtype}{', channels last' * last}", *rates, verdict("70%", moved >= 0.7 * copied), "")


def small_batches(device: str, count: int, side: int, rounds: int) -> None:
    """What a replay step asks for. Here the host's time for each call counts more than the GPU's."""
    planes = torch.randint(256, (count, side, side), dtype=torch.uint8, device=device)
    fused = dp.BatchTransform(backend="triton").to(device)
    for place, batch, target in (("on the GPU", planes, 2.5), ("in RAM", planes.cpu(), 1.5)):
        rivals = {OURS: partial(fused, batch), V2: lambda batch=batch: with_v2(batch.to(device))}
        compare(f"transform, {count} x {side} x {side} {place}", race(rivals, rounds, 20 * rounds, clock), target)


def crops(device: str, count: int, side: int, size: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    planes = torch.randint(256, (count, side, side), dtype=torch.uint8, device=device)
    sides = rng.integers(size, side + 1, (count, 1))
    corners = rng.integers(side + 1 - sides, size=(count, 2))
    boxes = np.hstack([corners, corners + sides])
    fused, plain = (dp.BatchTransform(size=size, backend=backend).to(device) for backend in ("triton", "torch"))

    def one_by_one() -> torch.Tensor:
        pairs = zip(planes[:, None], boxes.tolist(), strict=True)
        return with_v2(
            torch.cat([resized_crop(p, y0, x0, y1 - y0, x1 - x0, [size, size]) for p, (x0, y0, x1, y1) in pairs])
        )

    check_alike("resized_crop", one_by_one().cpu(), fused(planes, boxes).cpu(), 0.01)  # it rounds to uint8 on the way
    rivals = {OURS: partial(fused, planes, boxes), "resized_crop": one_by_one}
    rivals['backend="torch"'] = partial(plain, planes, boxes)
    compare(f"{count} views, {side} to {size}", race(rivals, rounds, rounds, clock), peer="resized_crop")


def training(device: str, folder: Path, side: int, batch: int, steps: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    cache = write_cache(
        folder, side, (rng.integers(256, size=(side, side), dtype=np.uint8) for _ in range(batch * steps))
    )
    model = torchvision.models.resnet50(num_classes=2).to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    labels = rng.integers(2, size=len(cache))

    def train(batches: Iterable) -> None:
        for images, targets, *_ in batches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    augment = dp.Augment(scale=(0.5, 1), ratio=(3 / 4, 4 / 3), hflip=0.5)
    transform = dp.BatchTransform(size=side * 7 // 8, augment=augment, channels_last=True, backend="triton")
    loader = dp.Loader(cache, batch, True, transform, device, labels=labels)
    constant = next(iter(loader))
    rivals = {OURS: lambda: train(loader), "a constant tensor": lambda: train(repeat(constant, steps))}
    compare(f"ResNet-50 through Loader, {steps} steps of {batch}", race(rivals, rounds, clock=clock), 0.97)


def main() -> None:
    rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    if not rehearsal and not torch.cuda.is_available():
        print("\nThe GPU suite was skipped: there is no CUDA device.")
        return
    with tempfile.TemporaryDirectory() as name:
        if rehearsal:
            heading("A rehearsal in Triton's interpreter: these figures mean nothing")
            kernel("cpu", (4, 16, 16), 1)
            small_batches("cpu", 1, 8, 1)
            crops("cpu", 2, 16, 8, 1)
            gpu_replay.samples("cpu", Path(name, "small"), side=8, steps=4, batch=2, rounds=1)
            gpu_replay.dqn_turn("cpu", Path(name, "dqn"), side=16, size=8, steps=4, envs=2, batch=2, rounds=1)
            training("cpu", Path(name, "loader"), 16, 2, 1, 1)
        else:
            torch.backends.cudnn.benchmark = True
            heading(f"On {torch.cuda.get_device_name()}, torch {torch.__version__}")
            kernel("cuda", (128, 1024, 1024), 9)
            small_batches("cuda", 32, 224, 9)
            crops("cuda", 64, 1024, 224, 9)
            for side in (224, 1024):
                gpu_replay.samples("cuda", Path(name, str(side)), side, steps=1024, batch=32, rounds=9)
            gpu_replay.dqn_turn("cuda", Path(name, "dqn"), side=1024, size=224, steps=1024, envs=64, batch=32, rounds=9)
            training("cuda", Path(name, "loader"), 256, 128, 60, 5)


if __name__ == "__main__":
    main()
