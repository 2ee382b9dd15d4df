"""A double DQN that finds a mass in chest phantoms by moving and zooming a box. Its buffer holds views only.

python examples/dqn.py
python examples/dqn.py --resnet --steps 2000     # a pretrained ResNet-18 in place of the small network
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from phantoms import chest, radiograph
from torch import nn

import dicomprep as dp
from dicomprep.replay.env import ACTIONS, FindTargetEnv


def make_cache(folder: Path, count: int) -> tuple[dp.Cache, dict[int, np.ndarray]]:
    """Phantoms as DICOM files, their cache, and the box of each row's mass in its plane."""
    rng = np.random.default_rng(1)
    boxes = {}
    for number in range(count):
        name = f"{number:04d}.dcm"
        density, boxes[name] = chest(rng, (160, 160), mass=True)
        radiograph(density, name, name).save_as(folder / name, enforce_file_format=True)
    dp.ingest(folder, folder / "cache", dp.Recipe(size=128), progress=False)
    cache = dp.Cache(folder / "cache")
    return cache, {row: cache.to_plane(row, boxes[path]) for row, path in enumerate(cache.index["path"].to_pylist())}


def small_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, len(ACTIONS))),
    )


def success_rate(env: FindTargetEnv, rows: range, policy: Callable[[dp.View], int]) -> float:
    found = 0
    for row in rows:
        _, info = env.reset(options={"row": row})
        terminated = truncated = False
        while not (terminated or truncated):
            _, _, terminated, truncated, info = env.step(policy(info["view"]))
        found += terminated
    return found / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=16_000)
    parser.add_argument("--phantoms", type=int, default=500, help="of which a fifth are held out")
    parser.add_argument("--resnet", nargs="?", const="timm/resnet18.a1_in1k", metavar="WEIGHTS")
    args = parser.parse_args()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    started = time.monotonic()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    with tempfile.TemporaryDirectory() as folder:
        cache, targets = make_cache(Path(folder), args.phantoms)
        unseen = range(len(cache) * 4 // 5, len(cache))
        env = FindTargetEnv(cache, {row: box for row, box in targets.items() if row not in unseen}, size=32)
        if args.resnet:  # it stays in evaluation mode, so that acting and learning see one function
            network = dp.load_resnet(args.resnet, len(ACTIONS))
            transform = dp.BatchTransform()
            size = 64
        else:
            network = small_network()
            transform = dp.BatchTransform(mean=0.4, std=0.25)
            size = 32
        target_network = copy.deepcopy(network.to(device))
        optimiser = torch.optim.Adam(network.parameters(), lr=1e-4 if args.resnet else 5e-4)
        buffer = dp.ReplayBuffer(
            100_000, transform.to(device), gamma=0.7, seed=0, prioritized=True, cache=cache, size=size
        )

        def greedy(view: dp.View) -> int:
            with torch.no_grad():
                return int(network(buffer.observe(view)).argmax())

        def explore(view: dp.View) -> int:
            return int(rng.integers(len(ACTIONS)))

        def learn(beta: float) -> None:
            batch = buffer.sample(32, beta=beta)
            with torch.no_grad():
                best = network(batch.next_obs).argmax(dim=1, keepdim=True)
                target = batch.reward + batch.discount * target_network(batch.next_obs).gather(1, best)[:, 0]
            value = network(batch.obs).gather(1, batch.action[:, None])[:, 0]
            optimiser.zero_grad()
            (batch.weight * F.smooth_l1_loss(value, target, reduction="none")).mean().backward()
            optimiser.step()
            buffer.update_priorities(batch.index, (value - target).abs())

        view = env.reset(seed=0)[1]["view"]
        for step in range(args.steps):
            done = step / args.steps
            action = explore(view) if rng.random() < max(0.1, 1 - 2 * done) else greedy(view)
            _, reward, terminated, truncated, info = env.step(action)
            buffer.add(view, action, reward, info["view"], terminated, truncated)
            view = env.reset()[1]["view"] if terminated or truncated else info["view"]
            if step % 2:
                learn(beta=0.4 + 0.6 * done)
            if step % 250 == 0:
                target_network.load_state_dict(network.state_dict())

        print(buffer)
        env = FindTargetEnv(cache, targets, size=32)
        print(f"Success on {len(unseen)} unseen phantoms, after {time.monotonic() - started:.0f} s:")
        print(f"  random policy {success_rate(env, unseen, explore):.0%}")
        print(f"  DQN           {success_rate(env, unseen, greedy):.0%}")


if __name__ == "__main__":
    main()
