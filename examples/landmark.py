"""A double DQN that walks through a CT to a landmark. Its buffer holds volume views only.

Each episode turns and scales the volume at random and starts somewhere else in it, and each view gets fresh noise.
It is one subject all the same: the agent learns this anatomy from any side, and not that of other patients.

python examples/landmark.py                              # a pelvic CT if the corpus is there, or else a phantom
python examples/landmark.py --series FOLDER --at X Y Z   # a CT series of your own, and a point in millimetres
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
import phantoms
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dicomprep as dp
from dicomprep.replay.env import FindLandmarkEnv

PELVIS = Path(__file__).parents[2] / "shared/corpus/series/ct_sarcoma_STS_002"
HIP_BONE = (46.0, 114.0, -551.0)  # a point on its back edge, model-labelled
SIZE = (12, 12, 12)
LEVELS = ((12, 9), (6, 3), (3, 1.5))  # the view's spacing and the step, in millimetres
ACTORS = 16

Policy = Callable[[np.ndarray], np.ndarray]


def write_phantom(folder: Path) -> tuple[float, float, float]:
    """A head of 224 mm each way. Its landmark is the centre of the bleed."""
    rng = np.random.default_rng(0)
    for number, z in enumerate(np.linspace(-1, 1, 57)):
        data = phantoms.ct_slice(phantoms.head(rng, 112, z), str(number), "head", "1", number, gap=4)
        data.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    x, y, z = 112 * np.array(phantoms.BLEED[:3])
    return x - 1, y - 1, z + 112


def make_network(channels: int, actions: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(channels * np.prod(SIZE), 256), nn.LayerNorm(256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU()),
        nn.Linear(256, actions),
    )


def distances(env: FindLandmarkEnv, policy: Policy, episodes: int) -> np.ndarray:
    """How far from the landmark each episode ends. Training never uses these seeds."""
    ends = []
    for seed in range(1000, 1000 + episodes):
        obs, info = env.reset(seed=seed)
        truncated = False
        while not truncated:
            obs, _, _, truncated, info = env.step(policy(obs[None])[0])
        ends.append(info["distance"])
    return np.array(ends)


class Agent:
    def __init__(self, cache: dp.Cache, device: str) -> None:
        augment = dp.Augment(noise=0.05, window_jitter=10)
        self.transform = dp.BatchTransform([0.3] * 2, 0.3, windows=["lung", "soft-tissue"], augment=augment)
        self.cache = dp.Resident(cache, device)
        self.buffer = dp.ReplayBuffer(200_000, self.transform, gamma=0.5, seed=0, cache=self.cache, size=SIZE)
        self.network = make_network(channels=2, actions=6).to(device)
        self.target_network = copy.deepcopy(self.network)
        self.optimiser = torch.optim.Adam(self.network.parameters(), fused=True)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The greedy actions. `render` adds noise, which the buffer's `observe` would leave out."""
        views = dp.VolumeView(obs[:, 0].astype(int), obs[:, 1:4], obs[:, 4:7], obs[:, 7:].reshape(-1, 3, 3))
        return self.network(self.transform.render(self.cache, views, SIZE)).argmax(dim=1).cpu().numpy()

    def learn(self, rate: float) -> None:
        batch = self.buffer.sample(64)
        with torch.no_grad():
            best = self.network(batch.next_obs).argmax(dim=1)
            target = batch.reward + batch.discount * chosen(self.target_network(batch.next_obs), best)
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        F.smooth_l1_loss(chosen(self.network(batch.obs), batch.action), target).backward()
        self.optimiser.step()


def chosen(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(1, actions[:, None])[:, 0]


def train(agent: Agent, envs: gymnasium.vector.VectorEnv, steps: int) -> None:
    rng = np.random.default_rng(0)
    obs, _ = envs.reset(seed=0)
    for step in range(steps):
        left = 1 - step / steps
        explores = rng.random(ACTORS) < 0.2 + 0.5 * left
        action = np.where(explores, rng.integers(6, size=ACTORS), agent.act(obs))
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        agent.buffer.add_vector(obs, action, reward, next_obs, terminated, truncated)
        obs = next_obs
        agent.learn(rate=5e-4 * left)
        if step % 100 == 0:
            agent.target_network.load_state_dict(agent.network.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--series", type=Path, default=PELVIS)
    parser.add_argument("--at", type=float, nargs=3, default=HIP_BONE, metavar=("X", "Y", "Z"))
    parser.add_argument("--phantom", action="store_true", help="even if the corpus is there")
    parser.add_argument("--steps", type=int, default=3000, help=f"of {ACTORS} environments")
    parser.add_argument("--episodes", type=int, default=200, help="of the test")
    args = parser.parse_args()
    torch.manual_seed(0)
    started = time.monotonic()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        on_phantom = args.phantom or (args.series == PELVIS and not PELVIS.is_dir())
        landmark = write_phantom(folder) if on_phantom else args.at
        dp.ingest(folder if on_phantom else args.series, folder / "cache", dp.Recipe(128, window="hu"), progress=False)
        cache = dp.Cache(folder / "cache")
        row = max(cache.stacks(), key=len).rows[0]

        def make_env() -> FindLandmarkEnv:
            return FindLandmarkEnv(cache, {row: landmark}, SIZE, levels=LEVELS, rotate=20, scale=(0.85, 1.15))

        agent = Agent(cache, "cuda" if torch.cuda.is_available() else "cpu")
        train(agent, gymnasium.vector.SyncVectorEnv([make_env] * ACTORS), args.steps)
        print(agent.buffer)

        rng = np.random.default_rng(1)
        policies: dict[str, Policy] = {"random policy": lambda obs: rng.integers(6, size=len(obs)), "DQN": agent.act}
        print(f"{args.episodes} unseen episodes on one {'phantom' if on_phantom else 'subject'}:")
        for title, policy in policies.items():
            ends = distances(make_env(), policy, args.episodes)
            print(f"  {title:13} {(ends <= 5).mean():4.0%} end within 5 mm; the median is {np.median(ends):.1f} mm")
        print(f"It took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
