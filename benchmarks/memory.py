"""The resident memory of replay, each case in a fresh process."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from stable_baselines3 import DQN
from torch import nn

import dicomprep as dp
from benchmarks.commands import apart
from benchmarks.harness import heading, line, verdict
from benchmarks.synthetic import write_cache
from dicomprep.replay.env import FindTargetEnv
from dicomprep.replay.sb3 import NetworkExtractor, PlaneBuffer
from dicomprep.space.volume_views import random_rotations

EPISODE = 50


def resident() -> int:
    """Bytes, without the mapped shards: those are the system's page cache, and not the buffer's."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def per_transition(frames: list, capacity: int, options: dict) -> float:
    """Bytes, once a prioritised buffer has wrapped round."""

    def filled(size: int) -> dp.ReplayBuffer:
        buffer = dp.ReplayBuffer(size, prioritized=True, **options)
        for step in range(size * 5 // 4):
            place = step % EPISODE
            buffer.add(frames[place], 1, 0.0, frames[place + 1], place == EPISODE - 1)
        return buffer

    filled(10)  # loads the compiled code
    before = resident()
    buffer = filled(capacity)
    return (resident() - before) / len(buffer)


def planes() -> None:
    frames = [np.full((224, 224), step, np.uint8) for step in range(EPISODE + 1)]
    for history in (1, 8):
        each = apart(per_transition, frames, 20_000, {"history": history}) / frames[0].nbytes
        line(f"planes, history {history}", f"{each:.3f} planes a transition", verdict("at most 1.05", each <= 1.05))


def views(cache: dp.Cache) -> None:
    steps = range(EPISODE + 1)
    rotations = random_rotations(len(steps), 30, np.random.default_rng(0))
    cases = [
        ("views", [dp.View(0, (0, 0, step + 1, 8)) for step in steps], 224, 128),
        ("axis-aligned volume views", [dp.VolumeView(0, (step, 0, 0), 1.5) for step in steps], (45,) * 3, 128),
        ("rotated volume views", [dp.VolumeView(0, (n, 0, 0), 1.5, rotations[n]) for n in steps], (45,) * 3, 192),
    ]
    for name, frames, size, most in cases:
        each = apart(per_transition, frames, 1_000_000, {"history": 4, "cache": cache, "size": size})
        line(f"a million {name}", f"{each:.0f} bytes a transition", verdict(f"at most {most}", each <= most))


def small_network(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, 8, 8, stride=8), nn.ReLU(), nn.Flatten())


def dqn(cache: dp.Cache, file: Path, steps: int) -> tuple[int, int, bool]:
    """The memory that Stable-Baselines3's DQN gains over its steps, its file's size, and whether that loads alike."""
    extractor = {"network": small_network, "cache": cache, "size": 32}

    def make(size: int) -> DQN:
        return DQN(
            "MlpPolicy",
            FindTargetEnv(cache, dict.fromkeys(cache.rows.tolist(), (300, 300, 400, 400)), observe="views"),
            buffer_size=size,
            replay_buffer_class=PlaneBuffer,
            policy_kwargs={"features_extractor_class": NetworkExtractor, "features_extractor_kwargs": extractor},
            train_freq=200,
            seed=0,
        )

    make(1000).learn(1000)  # loads the compiled code, and torch's
    before = resident()
    agent = make(steps).learn(steps)
    gained = resident() - before
    agent.save_replay_buffer(file)
    agent.save(file.with_suffix(".zip"))
    loaded = DQN.load(file.with_suffix(".zip"))
    loaded.load_replay_buffer(file)
    alike = torch.equal(*(one.replay_buffer.sample(256).observations for one in (agent, loaded)))
    return gained, file.stat().st_size, alike and loaded.replay_buffer.size() == steps


def main() -> None:
    heading("Memory of replay", "Work", "Measured", "Target")

    def place(row: int) -> dict:
        return {"position": [0, 0, row], "orientation": [1, 0, 0, 0, 1, 0], "spacing_x": 1.0, "spacing_y": 1.0}

    with tempfile.TemporaryDirectory() as name:
        noise = np.random.default_rng(0).integers(256, size=(16, 1024, 1024), dtype=np.uint8)
        cache = write_cache(Path(name, "cache"), 1024, noise, place)
        planes()
        views(cache)
        gained, saved, alike = apart(dqn, cache, Path(name, "replay.pkl"), 100_000)
        line(
            "Stable-Baselines3's DQN, 100,000 steps on 1024 x 1024",
            f"{gained / 1e6:.1f} MB; its file has {saved / 1e6:.1f} MB, and {'loads' if alike else 'differs'}",
            verdict("under 50 MB", gained < 50e6 and alike),
        )


if __name__ == "__main__":
    main()
