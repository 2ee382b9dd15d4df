"""A double DQN that moves a box until it fits a lesion, and then stops: from DICOM files to a score on other patients.

python examples/dqn.py                    # on phantoms
python examples/dqn.py images.zip boxes.csv --key patientId --on stem
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import dicomprep as dp
from dicomprep.replay.env import FindTargetEnv, FindTargetVectorEnv

#: From each environment's view to its action.
Policy = Callable[[np.ndarray], np.ndarray]
GAMMA = 0.3  # each move is rewarded at once, and with a longer horizon the agent puts off stopping
MOVE_COST = 0.2  # so that it doesn't dither where no move helps
FEATURES = 128


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="?", help="DICOM files: a folder or an archive")
    parser.add_argument("boxes", nargs="?", help="a table with a line for each box, in source pixels")
    parser.add_argument("--columns", nargs=4, default=("x", "y", "width", "height"), help="as for dp.join_boxes")
    parser.add_argument("--key", help="as for dp.join_boxes")
    parser.add_argument("--on", help="as for dp.join_boxes")
    parser.add_argument("--prefix", default="", help="as for dp.join_boxes")
    parser.add_argument("--phantoms", type=int, default=500, help="how many to make if there are no images")
    parser.add_argument("--resnet", nargs="?", const="timm/resnet18.a1_in1k", metavar="WEIGHTS", help="for a GPU")
    parser.add_argument("--size", type=int, default=224, help="of the cached planes")
    parser.add_argument("--view", type=int, help="the size at which the network sees a box: 32, or 64 for a ResNet")
    parser.add_argument("--steps", type=int, default=256_000, help="in all environments together")
    parser.add_argument("--envs", type=int, default=64, help="each turn takes a step in each, and learns from a batch")
    parser.add_argument("--episode", type=int, default=20, help="the most steps in one")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0, help="of the training; the patients' split stays the same")
    parser.add_argument("--backend", default="auto", help="of the transform")
    parser.add_argument("--picture", default="episode.png", help="gets one held-out episode")
    args = parser.parse_args()
    if args.images and not args.boxes:
        parser.error("images need a table of boxes")
    if min(args.phantoms, args.envs) < 1 or args.seed < 0:
        parser.error("--phantoms and --envs must be at least 1, and --seed at least 0")
    if not args.picture.endswith(".png") or not Path(args.picture).parent.is_dir():
        parser.error("--picture must name a .png file in a folder that exists")
    return args


def write_phantoms(folder: Path, count: int) -> dict[str, list]:
    """Write chests with a mass as DICOM files, and return the table of their boxes."""
    from phantoms import chest, radiograph  # beside this file, and not needed for your own images

    rng = np.random.default_rng(1)
    folder.mkdir()
    lines = []
    for number in range(count):
        name = f"{number:04d}.dcm"
        density, (x0, y0, x1, y1) = chest(rng, (160, 160), mass=True)
        radiograph(density, name, name).save_as(folder / name, enforce_file_format=True)
        lines.append((name, x0, y0, x1 - x0, y1 - y0))
    return dict(zip(("path", "x", "y", "width", "height"), map(list, zip(*lines, strict=True)), strict=True))


def load(args: argparse.Namespace, folder: Path) -> tuple[dp.Cache, dp.Boxes]:
    """Cache the images in a folder, and join their boxes."""
    images = args.images or folder / "phantoms"
    table = args.boxes or write_phantoms(images, args.phantoms)
    report = dp.ingest(images, folder / "cache", dp.Recipe(args.size), progress=False)
    if report.failed:
        print(report)
    cache = dp.Cache(folder / "cache")
    return cache, dp.join_boxes(cache, table, args.columns, key=args.key, on=args.on, prefix=args.prefix)


def small_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32 * 4 * 4, FEATURES)),
    )


class QNetwork(nn.Module):
    """The value of each action, from what is in the box and from where the box is. Its head is a duelling one."""

    def __init__(self, backbone: nn.Module, actions: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.what = backbone
        self.where = nn.Sequential(nn.Linear(4, FEATURES), nn.ReLU(), nn.Linear(FEATURES, FEATURES))
        self.head = nn.Sequential(
            *(nn.LayerNorm(FEATURES), nn.ReLU(), nn.Linear(FEATURES, FEATURES), nn.ReLU()),
            nn.Linear(FEATURES, 1 + actions),
        )

    def forward(self, images: Tensor, views: Tensor) -> Tensor:
        boxes = 4 * views[:, 1:] / self.side - 2  # a view's first number is its row
        outputs = self.head(self.what(images) + self.where(boxes))
        advantages = outputs[:, 1:]
        return outputs[:, :1] + advantages - advantages.mean(dim=1, keepdim=True)


def captured(work: Callable[[], Tensor], device: str) -> Callable[[], Tensor]:
    """`work` as a CUDA graph, which reads and writes the same tensors each time. On the CPU, `work` itself."""
    if device == "cpu":
        return work
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # torch wants a few calls before a capture, on another stream
        for _ in range(3):
            work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Agent:
    """The networks, their optimiser and the replay buffer."""

    def __init__(self, args: argparse.Namespace, cache: dp.Cache, actions: int, device: str) -> None:
        statistics = {} if args.resnet else {"mean": 0.5, "std": 0.25}
        augment = dp.Augment(contrast=0.2, brightness=0.1, gamma=0.3)  # of samples; what the policy sees stays as it is
        transform = dp.BatchTransform(**statistics, augment=augment, channels_last=True, backend=args.backend)
        shown = {"cache": cache, "size": args.view or (64 if args.resnet else 32), "device": device}
        self.buffer = dp.ReplayBuffer(100_000, transform, gamma=GAMMA, seed=args.seed, **shown)
        self.device = device
        backbone = dp.load_resnet(args.resnet, FEATURES) if args.resnet else small_network()
        self.network = QNetwork(backbone, actions, args.size).to(device, memory_format=torch.channels_last)
        self.target_network = copy.deepcopy(self.network).eval()
        self.top_rate = 1e-4 if args.resnet else 1e-3
        self.rate = torch.tensor(self.top_rate, device=device)  # a tensor, so that a graph sees it change
        self.optimiser = torch.optim.Adam(self.network.parameters(), self.rate, fused=True, capturable=device == "cuda")

    @torch.no_grad()
    def best_actions(self, images: Tensor, views: Tensor) -> Tensor:
        return self.network.eval()(images, views).argmax(dim=1)

    def policy(self, obs: np.ndarray) -> np.ndarray:
        """The best action for each view. Without history, the buffer may observe what is never added."""
        views = torch.from_numpy(obs).to(self.device)
        return self.best_actions(self.buffer.observe_vector(obs), views).cpu().numpy()

    def learn(self, batch: dp.ReplayBatch) -> Tensor:
        """Take one gradient step, and return its loss."""
        after = batch.next_obs, batch.extras["next_view"]
        with torch.no_grad():
            next_value = self.target_network(*after).gather(1, self.best_actions(*after)[:, None])[:, 0]
        value = self.network.train()(batch.obs, batch.extras["view"]).gather(1, batch.action[:, None])[:, 0]
        loss = F.smooth_l1_loss(value, batch.reward + batch.discount * next_value)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()


def train(agent: Agent, envs: FindTargetVectorEnv, args: argparse.Namespace, rng: np.random.Generator) -> None:
    buffer = agent.buffer

    def step(obs: np.ndarray, greedy: np.ndarray, exploring: float) -> np.ndarray:
        at_random = rng.integers(len(envs.actions), size=envs.num_envs)
        action = np.where(rng.random(envs.num_envs) < exploring, at_random, greedy)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        buffer.add_vector(obs, action, reward - MOVE_COST * ~terminated, next_obs, terminated, truncated)
        return next_obs

    obs = step(envs.reset(seed=args.seed)[0], np.zeros(envs.num_envs, int), exploring=1)
    # The graphs read these three, which each turn refills.
    images = buffer.observe_vector(obs)
    views = torch.tensor(obs, device=agent.device)
    batch = buffer.sample(args.batch, details=True)
    act = captured(partial(agent.best_actions, images, views), agent.device)
    learn = captured(partial(agent.learn, batch), agent.device)
    turns = args.steps // envs.num_envs
    for turn in range(1, turns):
        progress = turn / turns
        buffer.observe_vector(obs, out=images)
        views.copy_(torch.from_numpy(obs))
        greedy = act().cpu().numpy()
        buffer.sample(args.batch, details=True, out=batch)
        agent.rate.fill_(agent.top_rate * min(1, 2 * (1 - progress)))
        learn()  # a GPU does this while the environments take their step
        obs = step(obs, greedy, exploring=max(0.1, 1 - 2 * progress))
        if turn % 25 == 0:
            agent.target_network.load_state_dict(agent.network.state_dict())


def best_blind_moves(envs: FindTargetVectorEnv, most: int, width: int = 20) -> list[int]:
    """The one list of actions that ends best on all images, by a beam search. Each image has an environment."""
    stop = envs.actions.index("stop")
    moves = [action for action in range(len(envs.actions)) if action != stop]
    best = 0.0, []
    beam = [best]
    for _ in range(most):
        by_box = {}  # many lists lead to the same box
        for actions in ([*earlier, move] for _, earlier in beam for move in moves):
            envs.reset(options={"row": envs.rows})
            for action in actions:
                obs, *_, info = envs.step(np.full(envs.num_envs, action))
            by_box[tuple(obs[0, 1:].round(1))] = info["iou"].mean(), actions
        beam = sorted(by_box.values(), reverse=True)[:width]
        best = max(best, beam[0])
    return [*best[1], stop]


def evaluate(envs: FindTargetVectorEnv, policy: Policy) -> str:
    """Search each environment's image once, and say how the episodes ended."""
    obs, _ = envs.reset(options={"row": envs.rows})
    is_running = np.ones(envs.num_envs, bool)
    ends = np.zeros((3, envs.num_envs))
    while is_running.any():
        obs, _, terminated, truncated, info = envs.step(policy(obs))
        ends[:, is_running] = np.array([info["is_success"], terminated, info["iou"]])[:, is_running]
        is_running &= ~(terminated | truncated)
    found, stopped, iou = ends.mean(axis=1)
    return f"{found:4.0%} found; {stopped:4.0%} stopped by itself; mean final IoU {iou:.3f}"


def draw_episode(env: FindTargetEnv, policy: Policy, path: str) -> None:
    obs, _ = env.reset(seed=0)
    has_ended = False
    while not has_ended:
        obs, _, terminated, truncated, _ = env.step(policy(obs[None])[0])
        has_ended = terminated or truncated
    Image.fromarray(env.render_episode()).save(path)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        cache, boxes = load(args, Path(folder))
        with_a_box = boxes.rows[boxes.present(boxes.rows).any(axis=1)]
        if len(with_a_box) < 2:
            raise SystemExit("Error: training and testing need at least two images with a box.")
        training, held_out = dp.split(cache, (0.8, 0.2), rows=with_a_box)
        print(f"{len(training)} images for training, and {len(held_out)} of other patients for the test.")
        rules = {"observe": "views", "aspect": True, "stop": True, "max_steps": args.episode}

        def envs_on(rows: np.ndarray, count: int | None = None) -> FindTargetVectorEnv:
            return FindTargetVectorEnv(cache, boxes, rows=rows, num_envs=count or len(rows), **rules)

        envs = envs_on(training, args.envs)
        agent = Agent(args, cache, len(envs.actions), "cuda" if torch.cuda.is_available() else "cpu")
        train(agent, envs, args, rng)
        print(agent.buffer)

        print(f"On the other patients, after {time.monotonic() - started:.0f} s:")
        blind = iter(best_blind_moves(envs_on(training), min(10, args.episode - 1)))
        many_times = envs_on(held_out.repeat(20))
        print("  random policy    ", evaluate(many_times, lambda obs: rng.integers(len(envs.actions), size=len(obs))))
        print("  best blind policy", evaluate(envs_on(held_out), lambda obs: np.full(len(obs), next(blind))))
        print("  DQN              ", evaluate(envs_on(held_out), agent.policy))
        draw_episode(FindTargetEnv(cache, boxes, rows=held_out, **rules), agent.policy, args.picture)
        print(f"One of its episodes is drawn in {args.picture}.")


if __name__ == "__main__":
    try:
        main()
    except dp.DicomprepError as error:
        raise SystemExit(f"Error: {error}") from None
