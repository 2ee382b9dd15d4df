"""Replay on the CPU: samples of 32, adding, priorities and turns of a vector environment, in wall time."""

import cProfile
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchvision import transforms
from torchvision.transforms import v2

import dicomprep as dp
from benchmarks import cuda_stand_in
from benchmarks.floors import (
    BATCH,
    STEPS,
    compare_with_floors,
    effort,
    fills,
    in_each_malloc_state,
    make_planes,
    settle,
)
from benchmarks.harness import OURS, check_alike, compare, heading, line, race, verdict
from benchmarks.normalise import V2, with_v2
from benchmarks.synthetic import write_cache
from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD
from dicomprep.replay.env import FindTargetEnv, FindTargetVectorEnv


def host_time() -> None:
    """Planes so small that only the call counts. The peer indexes a tensor for each of a transition's five fields."""
    planes = torch.randint(256, (STEPS + 1, 8, 8), dtype=torch.uint8)
    ours = dp.ReplayBuffer(STEPS, dp.BatchTransform(), seed=0)
    for step in range(STEPS):
        ours.add(planes[step], step, 0.0, planes[step + 1], False)
    columns = planes[:-1], planes[1:], torch.arange(STEPS), torch.zeros(STEPS), torch.zeros(STEPS, dtype=torch.bool)

    def plain() -> tuple:
        index = torch.randint(STEPS, (BATCH,))
        obs, next_obs, *others = (column[index] for column in columns)
        return with_v2(obs), with_v2(next_obs), *others

    batch = ours.sample(BATCH)
    check_alike(V2, with_v2(planes[batch.action + 1]), batch.next_obs, 1e-6)
    compare("replay sample at 8", race({OURS: lambda: ours.sample(BATCH), "plain tensors": plain}, 31, 200), 2)


def replay(planes: np.ndarray, most_over_the_floor: float | None) -> None:
    shape = planes.shape[1:]
    rng = np.random.default_rng(0)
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
    settle(from_ours)
    floors = fills(2, shape[0])
    timings = race(rivals | floors, **effort(shape[0]))
    compare_with_floors(f"replay sample at {shape[0]}", timings, floors, most_over_the_floor)


def views(folder: Path, planes: np.ndarray) -> None:
    """Boxes of 224 to 1024 pixels. The action says which two views a step has."""
    cache = write_cache(folder / "views", 1024, planes)
    rng = np.random.default_rng(0)
    sides = rng.integers(224, 1025, len(planes))
    boxes = [
        (x, y, x + side, y + side) for side in sides.tolist() for x, y in [rng.integers(1025 - side, size=2).tolist()]
    ]
    ours = dp.ReplayBuffer(STEPS, dp.BatchTransform(), seed=0, cache=cache, size=224)
    tensors = torch.from_numpy(planes)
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
    frames = list(planes[:STEPS])
    fields = {"act": {"dtype": np.int64}, "rew": {}, "done": {}}
    ours = dp.ReplayBuffer(2000)
    theirs = cpprb.ReplayBuffer(2000, {"obs": {"shape": planes.shape[1:], "dtype": np.uint8}, **fields}, next_of="obs")
    our_steps = count()
    their_steps = count()

    def add_ours() -> None:
        step = next(our_steps)
        ours.add(frames[step % STEPS], 1, 0.5, frames[(step + 1) % STEPS], False)

    def add_theirs() -> None:
        step = next(their_steps)
        theirs.add(obs=frames[step % STEPS], act=1, rew=0.5, next_obs=frames[(step + 1) % STEPS], done=False)

    race({OURS: add_ours, "cpprb": add_theirs}, 1, 2000)
    check_alike("cpprb", theirs.get_all_transitions()["obs"][5], frames[5], 0)
    compare("`add` of a 224 plane", race({OURS: add_ours, "cpprb": add_theirs}, 15, 2000), 1)


def shrinking(planes: np.ndarray) -> None:
    """A loop on large frames: observe and add. The peer resizes each frame once, and keeps the small one by hand."""
    frames = list(planes[:64])
    ours = dp.ReplayBuffer(2000, dp.BatchTransform(), size=224)
    fields = {"obs": {"shape": (224, 224), "dtype": np.uint8}, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    theirs = cpprb.ReplayBuffer(2000, fields, next_of="obs")
    our_steps = count()
    their_steps = count()

    def shrunk(frame: np.ndarray) -> np.ndarray:
        return v2.functional.resize(torch.from_numpy(frame)[None], [224, 224])[0].numpy()

    small = [shrunk(frames[0])]

    def step_ours() -> None:
        step = next(our_steps)
        ours.observe(frames[step % 64])
        ours.add(frames[step % 64], 1, 0.5, frames[(step + 1) % 64], False)

    def step_theirs() -> None:
        obs = small.pop()
        with_v2(obs[None])
        small.append(shrunk(frames[(next(their_steps) + 1) % 64]))
        theirs.add(obs=obs, act=1, rew=0.5, next_obs=small[0], done=False)

    check_alike("torchvision", with_v2(small[0][None]), ours.observe(frames[0]), 0.01)
    timings = race({OURS: step_ours, "cpprb with torchvision": step_theirs}, 15, 100)
    compare("`observe` and `add` of a 1024 frame at 224", timings, 1)


def turns(folder: Path, count: int) -> None:
    """Observe, step and add, on planes too small to count. The peer is the same loop, one environment at a time."""
    rng = np.random.default_rng(0)
    cache = write_cache(folder / f"turns-{count}", 8, rng.integers(256, size=(500, 8, 8), dtype=np.uint8))
    targets = dict.fromkeys(range(500), (1, 1, 3, 3))
    vector, single = (dp.ReplayBuffer(100_000, dp.BatchTransform(), cache=cache) for _ in range(2))
    envs = FindTargetVectorEnv(cache, targets, num_envs=count, observe="views")
    each = [FindTargetEnv(cache, targets, observe="views") for _ in range(count)]
    last = [envs.reset(seed=0)[0]]
    last_of_each = [env.reset(seed=0)[0] for env in each]

    def turn() -> None:
        obs = last.pop()
        vector.observe_vector(obs)
        action = rng.integers(6, size=count)
        next_obs, reward, *flags = envs.step(action)
        vector.add_vector(obs, action, reward, next_obs, *flags)
        last.append(next_obs)

    def one_by_one() -> None:
        torch.cat([single.observe(obs, number) for number, obs in enumerate(last_of_each)])
        for number, action in enumerate(rng.integers(6, size=count).tolist()):
            next_obs, reward, terminated, truncated, _ = each[number].step(action)
            single.add(last_of_each[number], action, reward, next_obs, terminated, truncated, env=number)
            last_of_each[number] = each[number].reset()[0] if terminated or truncated else next_obs

    timings = race({OURS: turn, "one at a time": one_by_one}, 15, 30)
    compare(f"a turn of {count:,} environments", timings, 10)


def calls_on_a_gpu() -> None:
    """The function calls in a sample of 32 planes, by cProfile. Each call of CUDA's stand-in counts as one."""
    if not importlib.util.find_spec("triton"):
        return
    with cuda_stand_in.standing_in(), cuda_stand_in.triton_driver():
        buffer = dp.ReplayBuffer(STEPS, dp.BatchTransform(), device="cpu")
        buffer.add(np.zeros((224, 224), np.uint8), 0, 0.0, None, True)
        for _ in range(9):
            buffer.sample(BATCH)
        with cProfile.Profile() as profile:
            buffer.sample(BATCH)
    files = cuda_stand_in.__file__, cProfile.__file__
    callers = [entry for entry in profile.getstats() if getattr(entry.code, "co_filename", files[0]) not in files]
    calls = 1 + sum(callee.callcount for entry in callers for callee in entry.calls or ())
    line("function calls in a sample on the GPU's path", calls, "", "", verdict("100", calls <= 100), "")


def priorities(size: int = 1_000_000) -> None:
    """Planes of one pixel, so that the tree and the bookkeeping are all there is."""
    rng = np.random.default_rng(0)
    ours = dp.ReplayBuffer(size, prioritized=True, seed=0)
    fields = {"obs": {"shape": (1, 1), "dtype": np.uint8}, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    theirs = cpprb.PrioritizedReplayBuffer(size, fields, next_of="obs", alpha=0.6, eps=0)
    pixels = np.zeros((size, 1, 1), np.uint8)
    zeros = np.zeros(size)
    for steps in np.arange(size).reshape(-1, 1000):
        ours.add_vector(pixels[steps], steps, zeros[steps], pixels[steps], zeros[steps])
    first = rng.uniform(0.1, 2, size)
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
    compare("prioritised sample and update, a million entries", timings, 2, peer="cpprb")


def measure(malloc: str) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    heading(f"Replay of {BATCH}, wall time, {torch.get_num_threads()} threads; malloc {malloc}")
    with tempfile.TemporaryDirectory() as name:
        small = make_planes(Path(name), 224)
        large = make_planes(Path(name), 1024)
        host_time()
        replay(small, 1.15)
        replay(large, None)
        views(Path(name), large)
        adding(small)
        shrinking(large)
        priorities()
        turns(Path(name), 64)
        turns(Path(name), 1000)
        calls_on_a_gpu()


if __name__ == "__main__":
    in_each_malloc_state("benchmarks.replay", measure)
