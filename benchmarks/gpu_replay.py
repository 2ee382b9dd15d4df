"""The part of the GPU benchmark that samples replay."""

import copy
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from itertools import count, pairwise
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


def _noise(planes: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(planes, side, side), dtype=np.uint8)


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
        rivals = {
            OURS: partial(buffer.sample, batch),
            name: theirs,
            "with out=": partial(buffer.sample, batch, out=found),
        }
        compare(f"replay sample of {batch} {kind} at {side}", race(rivals, rounds, 5 * rounds, clock), 3, peer=name)


def _captured(work: Callable[[], torch.Tensor], device: str) -> Callable[[], torch.Tensor]:
    """`work` as a CUDA graph, or on the CPU as it is."""
    if device != "cuda":
        return work
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return lambda: graph.replay() or result


def dqn_turn(device: str, folder: Path, side: int, size: int, steps: int, envs: int, batch: int, rounds: int) -> None:
    """A turn with a captured learner, against that learner alone: observe, add, sample, learn and update.

    The steps are made up beforehand, since the machine may lack Gymnasium.
    """
    rng = np.random.default_rng(0)
    cache = write_cache(folder, side, _noise(steps, side))
    corners = rng.uniform(0, side / 2, (steps, envs, 2))
    sides = rng.uniform(size, side / 2, (steps, envs, 1))
    views = np.concatenate([rng.integers(steps, size=(steps, envs, 1)), corners, corners + sides], 2, dtype=np.float32)
    actions = rng.integers(6, size=envs)
    rewards = rng.random(envs)
    turns = count()
    transform = dp.BatchTransform(channels_last=True, backend="triton")
    buffer = dp.ReplayBuffer(steps * envs, transform, seed=0, prioritized=True, cache=cache, size=size, device=device)
    network = torchvision.models.resnet18(num_classes=6).to(device, memory_format=torch.channels_last).eval()
    target_network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), lr=1e-6, fused=True, capturable=device == "cuda")

    def add() -> np.ndarray:
        step = next(turns)
        next_obs = views[(step + 1) % steps]
        buffer.add_vector(views[step % steps], actions, rewards, next_obs, np.zeros(envs, bool))
        return next_obs

    seen = buffer.observe_vector(add())
    drawn = buffer.sample(batch)

    def learn() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            with torch.no_grad():
                target = drawn.reward + drawn.discount * target_network(drawn.next_obs).amax(dim=1)
            value = network(drawn.obs).gather(1, drawn.action[:, None])[:, 0].float()
        optimiser.zero_grad()
        (drawn.weight * F.smooth_l1_loss(value, target, reduction="none")).mean().backward()
        optimiser.step()
        return (value - target).detach().abs()

    learner = _captured(learn, device)

    def turn() -> None:
        buffer.observe_vector(add(), out=seen)
        buffer.sample(batch, out=drawn)
        buffer.update_priorities(drawn.index, learner())

    whole, alone = race({OURS: turn, "": learner}, rounds, 5 * rounds, clock).values()
    share = 1 - alone.median / whole.median
    work = f"a DQN turn of {envs} environments with a captured ResNet-18, views of {side} at {size}"
    line(work, whole, f"the learner alone {alone}", f"data is {share:.1%}", verdict("under 10%", share < 0.1), "")
