"""Batches of 32 on the CPU: the transform and the replay buffer, in wall time and without `out=`."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from numba import njit
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchvision import transforms
from torchvision.transforms import v2

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, check_alike, compare, heading, line, race, verdict
from benchmarks.normalise import V2, normalise, with_v2
from benchmarks.synthetic import write_cache
from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD
from dicomprep.engine.threads import in_parallel
from dicomprep.pixels import lines
from dicomprep.pixels.intrinsics import fence
from dicomprep.pixels.kernels import aligned_rows

BATCH, STEPS, FLOOR = 32, 256, "bare stores"


def make_planes(folder: Path, side: int) -> np.ndarray:
    """One radiograph, shifted a little further in each plane."""
    plane = dp.preprocess(inputs.save(inputs.radiograph(), folder / "a.dcm"), dp.Recipe(side))[0]
    return np.stack([np.roll(plane, step, axis=1) for step in range(STEPS + 1)])


@njit(nogil=True)
def _stream_ones(out: np.ndarray, start: int, stop: int) -> None:
    for place in range(start * out.shape[1], stop * out.shape[1], lines.LINE):
        lines.stream(out, place, lines.repeat(1))
    fence()


def bare_stores(outputs: int, side: int) -> Callable[[], None]:
    """The floor: writing as many batches in the fastest way known, into memory that is already there."""
    out = aligned_rows(outputs * BATCH, 3 * side * side)
    return lambda: in_parallel(partial(_stream_ones, out), len(out), out.size)


def transform(planes: np.ndarray, target: float) -> None:
    batch, ours, side = torch.from_numpy(planes[:BATCH]), dp.BatchTransform(), planes.shape[-1]
    check_alike("torchvision", with_v2(batch), ours(batch), 1e-6)

    def fill() -> torch.Tensor:
        return torch.from_numpy(np.empty((BATCH, 3, side, side), np.float32)).fill_(1)

    rivals = {
        OURS: lambda: ours(batch),
        V2: lambda: with_v2(batch),
        "v2, repeating the channel first": lambda: normalise(batch[:, None].repeat(1, 3, 1, 1)),
        "fill": fill,
        FLOOR: bare_stores(1, side),
    }
    timings = race(rivals, **_effort(side))
    floor = timings.pop("fill")
    compare(f"transform at {side}", timings, target, peer=V2)
    ratio = timings[OURS].median / floor.median
    line(
        "the same", timings[OURS], f"filling the output {floor}", f"{ratio:.2f}x as long", verdict("2x", ratio <= 2), ""
    )


def _effort(side: int) -> dict[str, int]:
    return {"rounds": 15, "calls": 10} if side < 512 else {"rounds": 5, "calls": 1}


def replay(planes: np.ndarray, target: float) -> None:
    shape, rng = planes.shape[1:], np.random.default_rng(0)
    ours = dp.ReplayBuffer(STEPS, transform=dp.BatchTransform(), seed=0)
    in_cpprb = cpprb.ReplayBuffer(
        STEPS, {"obs": {"shape": shape, "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}, next_of="obs"
    )
    in_sb3 = buffers.ReplayBuffer(STEPS, spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(STEPS), "cpu")
    in_torchrl = ReplayBuffer(storage=LazyTensorStorage(STEPS))
    for step in range(STEPS):
        ours.add(planes[step], step, 0.0, planes[step + 1], False)
        in_cpprb.add(obs=planes[step], act=step, rew=0, next_obs=planes[step + 1], done=0)
        in_sb3.add(planes[step], planes[step + 1], np.array(step), np.zeros(1), np.zeros(1), [{}])
    in_torchrl.extend(TensorDict({"obs": planes[:-1], "next_obs": planes[1:], "act": np.arange(STEPS)}, [STEPS]))
    per_image = transforms.Compose(
        [transforms.ToTensor(), lambda x: x.repeat(3, 1, 1), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    )

    def finished(batch: dict) -> tuple:
        return with_v2(batch["obs"]), batch["act"], with_v2(batch["next_obs"])

    def from_ours() -> tuple:
        batch = ours.sample(BATCH)
        return batch.obs, batch.action, batch.next_obs

    def from_sb3() -> tuple:
        batch = in_sb3.sample(BATCH)
        return with_v2(batch.observations), batch.actions, with_v2(batch.next_observations)

    def loop() -> tuple:
        steps = rng.integers(STEPS, size=BATCH)
        obs, next_obs = (torch.stack([per_image(planes[step + ahead]) for step in steps]) for ahead in (0, 1))
        return obs, steps, next_obs

    rivals: dict[str, Callable[[], tuple]] = {
        OURS: from_ours,
        "cpprb": lambda: finished(in_cpprb.sample(BATCH)),
        "Stable-Baselines3": from_sb3,
        "TorchRL": lambda: finished(in_torchrl.sample(BATCH)),
        "a loop per image": loop,
    }
    for name, work in rivals.items():
        obs, steps, next_obs = work()
        for found, ahead in ((obs, 0), (next_obs, 1)):
            check_alike(name, found[:4], with_v2(planes[np.asarray(steps).astype(int).ravel()[:4] + ahead]), 1e-6)
    timings = race(rivals | {FLOOR: bare_stores(2, shape[0])}, **_effort(shape[0]))
    looped = {OURS: timings[OURS], "a loop per image": timings.pop("a loop per image")}
    best = min(("cpprb", "Stable-Baselines3", "TorchRL"), key=lambda name: timings[name].median)
    compare(f"replay sample at {shape[0]}", timings, target, peer=best)
    compare("the same", looped, 5)


def views(folder: Path, planes: np.ndarray) -> None:
    """Boxes of 224 to 1024 pixels. The action says which two views a step has."""
    cache, rng = write_cache(folder / "views", 1024, planes), np.random.default_rng(0)
    sides = rng.integers(224, 1025, len(planes))
    boxes = [
        (x, y, x + side, y + side) for side in sides.tolist() for x, y in [rng.integers(1025 - side, size=2).tolist()]
    ]
    ours, tensors = dp.ReplayBuffer(STEPS, dp.BatchTransform(), seed=0, cache=cache, size=224), torch.from_numpy(planes)
    for step in range(STEPS):
        ours.add(dp.View(step, boxes[step]), step, 0.0, dp.View(step + 1, boxes[step + 1]), False)

    def crop(rows: np.ndarray) -> torch.Tensor:
        crops = [
            v2.functional.resized_crop(
                tensors[row, None], boxes[row][1], boxes[row][0], sides[row], sides[row], [224, 224]
            )
            for row in rows.tolist()
        ]
        return with_v2(torch.stack(crops))

    def theirs() -> tuple:
        rows = rng.integers(STEPS, size=BATCH)
        return crop(rows), crop(rows + 1)

    batch = ours.sample(BATCH)
    check_alike("resized_crop", crop(batch.action.numpy()), batch.obs, 0.01)  # it rounds to uint8 on the way
    compare("replay of views, 1024 to 224", race({OURS: lambda: ours.sample(BATCH), "resized_crop": theirs}, 15, 4), 4)


def adding(planes: np.ndarray) -> None:
    """Into buffers that have wrapped round, so that neither pays for fresh pages."""
    frames, fields = list(planes[:STEPS]), {"act": {"dtype": np.int64}, "rew": {}, "done": {}}
    ours = dp.ReplayBuffer(2000)
    theirs = cpprb.ReplayBuffer(2000, {"obs": {"shape": planes.shape[1:], "dtype": np.uint8}, **fields}, next_of="obs")
    our_steps, their_steps = count(), count()

    def add_ours() -> None:
        step = next(our_steps)
        ours.add(frames[step % STEPS], 1, 0.5, frames[(step + 1) % STEPS], False)

    def add_theirs() -> None:
        step = next(their_steps)
        theirs.add(obs=frames[step % STEPS], act=1, rew=0.5, next_obs=frames[(step + 1) % STEPS], done=False)

    race({OURS: add_ours, "cpprb": add_theirs}, 1, 2000)
    check_alike("cpprb", theirs.get_all_transitions()["obs"][5], frames[5], 0)
    compare("`add` of a 224 plane", race({OURS: add_ours, "cpprb": add_theirs}, 15, 2000), 1)


def priorities(size: int = 1_000_000) -> None:
    """Planes of one pixel, so that the tree and the bookkeeping are all there is."""
    pixel, rng = np.zeros((1, 1), np.uint8), np.random.default_rng(0)
    ours = dp.ReplayBuffer(size, prioritized=True, seed=0)
    fields = {"obs": {"shape": (1, 1), "dtype": np.uint8}, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    theirs = cpprb.PrioritizedReplayBuffer(size, fields, next_of="obs", alpha=0.6, eps=0)
    for step in range(size):
        ours.add(pixel, step, 0.0, pixel, False)
    pixels, zeros, first = np.zeros((size, 1, 1), np.uint8), np.zeros(size), rng.uniform(0.1, 2, size)
    theirs.add(obs=pixels, act=np.arange(size), rew=zeros, next_obs=pixels, done=zeros, priorities=first)
    ours.update_priorities(np.arange(size), first)
    check_alike("cpprb", theirs.sample(50_000, beta=0.4)["weights"].mean(), ours.sample(50_000).weight.mean(), 0.01)
    errors = rng.uniform(0.1, 2, BATCH)

    def step_ours() -> None:
        ours.update_priorities(ours.sample(BATCH).index, errors)

    def step_theirs() -> None:
        theirs.update_priorities(theirs.sample(BATCH, beta=0.4)["indexes"], errors)

    def step_theirs_to_tensors() -> dict[str, torch.Tensor]:
        batch = theirs.sample(BATCH, beta=0.4)
        theirs.update_priorities(batch.pop("indexes"), errors)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    timings = race({OURS: step_ours, "cpprb": step_theirs, "cpprb, then to tensors": step_theirs_to_tensors}, 15, 500)
    compare("prioritised sample and update, a million entries", timings, 1, peer="cpprb")


def main() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    heading(f"Batches of {BATCH}, wall time, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as name:
        small, large = (make_planes(Path(name), side) for side in (224, 1024))
        for work in (transform, replay):
            work(small, 6)
            work(large, 10)
        views(Path(name), large)
        adding(small)
        priorities()


if __name__ == "__main__":
    main()
