"""A double DQN that finds a lesion by moving and zooming a box, from DICOM files to a score on other patients.

python examples/dqn.py                    # on phantoms, with a small network
python examples/dqn.py images.zip boxes.csv --key patientId --on stem --resnet --steps 4000
"""

import argparse
import copy
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from phantoms import chest, radiograph
from PIL import Image
from torch import nn

import dicomprep as dp
from dicomprep.replay.env import ACTIONS, FindTargetEnv

Policy = Callable[[np.ndarray], int]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="?", help="DICOM files: a folder or an archive")
    parser.add_argument("boxes", nargs="?", help="a table with a line for each box, in source pixels")
    parser.add_argument("--columns", nargs=4, default=("x", "y", "width", "height"), help="as for dp.join_boxes")
    parser.add_argument("--key", help="as for dp.join_boxes")
    parser.add_argument("--on", help="as for dp.join_boxes")
    parser.add_argument("--prefix", default="", help="as for dp.join_boxes")
    parser.add_argument("--phantoms", type=int, default=500, help="how many to make if there are no images")
    parser.add_argument("--resnet", nargs="?", const="timm/resnet18.a1_in1k", metavar="WEIGHTS")
    parser.add_argument("--size", type=int, default=224, help="of the cached planes")
    parser.add_argument("--view", type=int, help="the size at which the network sees a box: 32, or 64 for a ResNet")
    parser.add_argument("--steps", type=int, default=16_000, help="in the environment; every second one learns")
    parser.add_argument("--episode", type=int, default=30, help="the most steps in one")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--backend", default="auto", help="of the transform")
    parser.add_argument("--picture", default="episode.png", help="gets one held-out episode")
    args = parser.parse_args()
    if args.images and not args.boxes:
        parser.error("images need a table of boxes")
    return args


def write_phantoms(folder: Path, count: int) -> dict[str, list]:
    """Write chests with a mass as DICOM files, and return the table of their boxes."""
    rng = np.random.default_rng(1)
    folder.mkdir()
    lines = []
    for number in range(count):
        name = f"{number:04d}.dcm"
        density, (x0, y0, x1, y1) = chest(rng, (160, 160), mass=True)
        radiograph(density, name, name).save_as(folder / name, enforce_file_format=True)
        lines.append((name, x0, y0, x1 - x0, y1 - y0))
    return dict(zip(("path", "x", "y", "width", "height"), map(list, zip(*lines, strict=True)), strict=True))


def make_envs(args: argparse.Namespace, folder: Path) -> tuple[FindTargetEnv, FindTargetEnv]:
    """One on the images with a box of four fifths of the patients, and one on a cache of the others alone."""
    images = args.images or folder / "phantoms"
    table = args.boxes or write_phantoms(images, args.phantoms)

    def cached(name: str, **filters: object) -> tuple[dp.Cache, dp.Boxes]:
        dp.ingest(images, folder / name, dp.Recipe(args.size), progress=False, **filters)
        cache = dp.Cache(folder / name)
        return cache, dp.join_boxes(cache, table, args.columns, key=args.key, on=args.on, prefix=args.prefix)

    cache, boxes = cached("all")
    with_a_box = boxes.rows[boxes.present(boxes.rows).any(axis=1)]
    train, test = dp.split(cache, (0.8, 0.2), rows=with_a_box)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not everything matched")  # the table has the other patients too
        held_out = cached("held-out", where={"PatientID": set(cache.index["patient_id"].take(test).to_pylist())})
    settings = {"observe": "views", "max_steps": args.episode}
    return FindTargetEnv(cache, boxes, rows=train, **settings), FindTargetEnv(*held_out, **settings)


def small_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, len(ACTIONS))),
    )


class Agent:
    def __init__(self, args: argparse.Namespace, cache: dp.Cache, device: str) -> None:
        form = {"backend": args.backend, "channels_last": True}
        if args.resnet:  # it stays in evaluation mode, so that acting and learning see one function
            self.network = dp.load_resnet(args.resnet, len(ACTIONS))
            self.transform = dp.BatchTransform(**form)
        else:
            self.network = small_network()
            self.transform = dp.BatchTransform(mean=0.4, std=0.25, **form)
        self.size = args.view or (64 if args.resnet else 32)
        self.batch_size = args.batch
        self.network.to(device, memory_format=torch.channels_last)
        self.target_network = copy.deepcopy(self.network)
        self.optimiser = torch.optim.Adam(self.network.parameters(), lr=1e-4 if args.resnet else 5e-4, fused=True)
        self.buffer = dp.ReplayBuffer(
            100_000, self.transform, gamma=0.7, seed=0, prioritized=True, cache=cache, size=self.size, device=device
        )

    @torch.no_grad()
    def act(self, images: torch.Tensor) -> int:
        return int(self.network(images).argmax())

    def learn(self, beta: float) -> None:
        batch = self.buffer.sample(self.batch_size, beta=beta)
        with torch.no_grad():
            best = self.network(batch.next_obs).argmax(dim=1, keepdim=True)
            target = batch.reward + batch.discount * self.target_network(batch.next_obs).gather(1, best)[:, 0]
        value = self.network(batch.obs).gather(1, batch.action[:, None])[:, 0]
        self.optimiser.zero_grad()
        (batch.weight * F.smooth_l1_loss(value, target, reduction="none")).mean().backward()
        self.optimiser.step()
        self.buffer.update_priorities(batch.index, (value - target).abs())


def train(agent: Agent, env: FindTargetEnv, steps: int, rng: np.random.Generator) -> None:
    obs, _ = env.reset(seed=0)
    for step in range(steps):
        done = step / steps
        explores = rng.random() < max(0.1, 1 - 2 * done)
        action = int(rng.integers(len(ACTIONS))) if explores else agent.act(agent.buffer.observe(obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        agent.buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step % 2:
            agent.learn(beta=0.4 + 0.6 * done)
        if step % 250 == 0:
            agent.target_network.load_state_dict(agent.network.state_dict())


def evaluate(env: FindTargetEnv, policy: Policy, repeats: int = 1) -> str:
    """Search each image, and say how the episodes ended."""
    ends = []
    for row in env.rows.repeat(repeats):
        obs, info = env.reset(options={"row": row})
        terminated = truncated = False
        while not (terminated or truncated):
            obs, _, terminated, truncated, info = env.step(policy(obs))
        ends.append((info["is_success"], info["iou"]))
    found, iou = np.mean(ends, axis=0)
    return f"{found:4.0%} found; mean final IoU {iou:.3f}"


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        training, held_out = make_envs(args, Path(folder))
        print(f"{len(training.rows)} images for training, and {len(held_out.rows)} of other patients for the test.")
        agent = Agent(args, training.cache, "cuda" if torch.cuda.is_available() else "cpu")
        train(agent, training, args.steps, rng)
        print(agent.buffer)

        observer = dp.Observer(held_out.cache, agent.transform, agent.size)
        print(f"On the held-out cache, after {time.monotonic() - started:.0f} s:")
        print("  random policy", evaluate(held_out, lambda obs: int(rng.integers(len(ACTIONS))), repeats=20))
        print("  DQN          ", evaluate(held_out, lambda obs: agent.act(observer(obs))))
        Image.fromarray(held_out.render_episode()).save(args.picture)
        print(f"The last episode is drawn in {args.picture}.")


if __name__ == "__main__":
    try:
        main()
    except dp.DicomprepError as error:
        raise SystemExit(f"Error: {error}") from None
