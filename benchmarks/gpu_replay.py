"""The part of the GPU benchmark that samples replay."""

import copy
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision

import dicomprep as dp
from benchmarks.harness import OURS, check_alike, compare, line, race, verdict
from benchmarks.normalise import with_v2
from benchmarks.synthetic import write_cache


def clock() -> float:
    """The time, once the GPU has done all its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _noise(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, side, side), dtype=np.uint8)


def _filled(buffer: dp.ReplayBuffer, frames: list) -> dp.ReplayBuffer:
    for step, (obs, next_obs) in enumerate(pairwise(frames)):
        buffer.add(obs, step, 0.0, next_obs, False)
    return buffer


def _peer(planes: torch.Tensor, batch: int) -> tuple[str, Callable[[], dict]]:
    """TorchRL's storage on the device. Where that is not installed, the indexing that it would do."""
    steps = len(planes) - 1
    fields = {"obs": planes[:-1], "next_obs": planes[1:], "action": torch.arange(steps, device=planes.device)}
    fields |= {"reward": torch.zeros_like(fields["action"], dtype=torch.float32), "done": fields["action"] < 0}
    if importlib.util.find_spec("torchrl"):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        buffer = ReplayBuffer(storage=LazyTensorStorage(steps, device=planes.device), batch_size=batch)
        buffer.extend(TensorDict(fields, [steps]))
        return "TorchRL", buffer.sample

    def index() -> dict:
        drawn = torch.randint(steps, (batch,), device=planes.device)
        return {name: values[drawn] for name, values in fields.items()}

    return "plain tensors, for want of TorchRL", index


def samples(device: str, folder: Path, side: int, steps: int, batch: int, rounds: int) -> None:
    """Model-ready `obs` and `next_obs`, from planes in the buffer and from views of whole planes in a cache."""
    planes = _noise(steps + 1, side)
    tensors = torch.from_numpy(planes).to(device)
    name, draw = _peer(tensors, batch)

    def theirs() -> tuple:
        drawn = draw()
        return with_v2(drawn["obs"]), with_v2(drawn["next_obs"])

    make = partial(dp.ReplayBuffer, steps, dp.BatchTransform(backend="triton"), seed=0, device=device)
    buffers = {
        "planes": _filled(make(), list(planes)),
        "views": _filled(make(cache=write_cache(folder, side, planes)), list(map(dp.View, range(steps + 1)))),
    }
    for kind, buffer in buffers.items():
        found = buffer.sample(batch)
        check_alike(name, with_v2(tensors[found.action[:2] + 1]).cpu(), found.next_obs[:2].cpu(), 1e-6)
        timings = race({OURS: partial(buffer.sample, batch), name: theirs}, rounds, 5 * rounds, clock)
        compare(f"replay sample of {batch} {kind} at {side}", timings, 3)


def dqn_step(device: str, folder: Path, side: int, size: int, steps: int, batch: int, rounds: int) -> None:
    """A step with its sample and its priorities, against the same on one batch that is there already."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, side / 2, (steps + 1, 2))
    boxes = np.hstack([corners, corners + rng.uniform(size, side / 2, (steps + 1, 1))])
    cache = write_cache(folder, side, _noise(steps + 1, side))
    transform = dp.BatchTransform(channels_last=True, backend="triton")
    buffer = dp.ReplayBuffer(steps, transform, seed=0, prioritized=True, cache=cache, size=size, device=device)
    _filled(buffer, [dp.View(row, box) for row, box in enumerate(boxes)])
    network = torchvision.models.resnet18(num_classes=6).to(device, memory_format=torch.channels_last).eval()
    target_network = copy.deepcopy(network)
    optimiser = torch.optim.SGD(network.parameters(), lr=1e-6)

    def learn(drawn: dp.ReplayBatch) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            with torch.no_grad():
                target = drawn.reward + drawn.discount * target_network(drawn.next_obs).amax(dim=1)
            value = network(drawn.obs).gather(1, drawn.action[:, None] % 6)[:, 0].float()
        optimiser.zero_grad()
        (drawn.weight * F.smooth_l1_loss(value, target, reduction="none")).mean().backward()
        optimiser.step()
        return (value - target).detach().abs()

    def step() -> None:
        drawn = buffer.sample(batch)
        buffer.update_priorities(drawn.index, learn(drawn))

    whole, alone = race({OURS: step, "": partial(learn, buffer.sample(batch))}, rounds, 5 * rounds, clock).values()
    share = 1 - alone.median / whole.median
    work = f"a DQN step with ResNet-18, views of {side} at {size}"
    line(work, whole, f"on a constant batch {alone}", f"data is {share:.1%}", verdict("under 5%", share < 0.05), "")
