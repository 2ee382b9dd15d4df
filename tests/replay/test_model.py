"""The buffer against a naive list of transitions, over random combinations of its options."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import dicomprep as dp


@dataclass
class Step:
    frames: list  # the episode so far, up to and including next_obs
    action: np.ndarray
    reward: float
    terminated: bool
    observed: torch.Tensor
    successor: "Step | None" = None
    serial: int = 0


class Scenario:
    def __init__(self, rng, cache, folder, device):
        self.rng, self.cache, self.folder = rng, cache, folder
        self.capacity, self.envs = int(rng.choice([1, 2, 7, 30])), int(rng.integers(1, 5))
        self.history, self.n_step = int(rng.choice([1, 2, 3, 4])), int(rng.integers(1, 5))
        self.ending, self.continuous = rng.choice([0.02, 0.2, 1]), rng.random() < 0.5
        self.views, self.channels = rng.random() < 0.4, int(rng.choice([0, 1, 3]))
        self.dtype = np.dtype("u2" if self.views else rng.choice(["u1", "u2"]))
        self.place = {"cache": cache} if self.views else rng.choice([{}, {"device": device}, {"directory": folder}])
        self.buffer = dp.ReplayBuffer(
            self.capacity,
            dp.BatchTransform([0.5] * self.channels, [0.25] * self.channels).to(device) if self.channels else None,
            self.n_step,
            0.9,
            int(rng.integers(99)),
            history=self.history,
            prioritized=rng.random() < 0.5,
            **self.place | ({"size": (4, 5)} if self.views else {}),
        )
        self.steps, self.last = [], [None] * self.envs

    def new_obs(self):
        if self.views:
            x, y = self.rng.integers(-3, 20, 2).tolist()
            return dp.View(int(self.rng.integers(len(self.cache))), (x, y, x + int(self.rng.integers(4, 20)), y + 9))
        return self.rng.integers(0, np.iinfo(self.dtype).max + 1, (4, 5)).astype(self.dtype)

    def act(self):
        rng, env = self.rng, int(self.rng.integers(self.envs))
        previous = self.last[env] if rng.random() > 0.05 else None  # now and then, a reset without a flag
        frames = [*(previous.frames if previous else [self.new_obs()]), self.new_obs()]
        action = rng.random(2).astype("f4") if self.continuous else rng.integers(5)
        terminated, truncated = rng.random(2) < self.ending / 2 if self.ending < 1 else rng.permutation([True, False])
        step = Step(
            frames, action, rng.normal(), terminated, self.buffer.observe(frames[-2], env), serial=len(self.steps)
        )
        obs, next_obs = (frame if self.views else frame.copy() for frame in frames[-2:])
        self.buffer.add(
            obs, action, step.reward, next_obs, terminated, truncated, env=env, extras={"serial": step.serial}
        )
        if not self.views:
            obs[:] = next_obs[:] = 0  # the buffer must have made copies
        if previous:
            previous.successor = step
        self.steps.append(step)
        self.last[env] = None if terminated or truncated else step

    def picture(self, frames):
        """The last `history` frames as the buffer should show them, in float64."""
        planes = []
        for frame in ([frames[0]] * self.history + frames)[-self.history :]:
            if self.views:
                (x0, y0, x1, y1), plane = frame.box, torch.from_numpy(self.cache[frame.row].astype(float))[None]
                frame = F.resized_crop(plane, y0, x0, y1 - y0, x1 - x0, (4, 5))[0].numpy()
            planes.append(frame.astype(float))
        if not self.channels:
            return np.stack(planes) if self.history > 1 else planes[0]
        x = (np.stack(planes) / np.iinfo(self.dtype).max - 0.5) / 0.25
        return x if self.history == self.channels else x.repeat(self.channels, axis=0)

    def check(self, batch, at, step):
        taken = [step]
        while len(taken) < self.n_step and taken[-1].successor:
            taken.append(taken[-1].successor)
        within = 1e-5 if self.channels else 0.51 * self.views
        assert batch.obs[at].cpu().numpy() == pytest.approx(self.picture(step.frames[:-1]), abs=within)
        assert batch.next_obs[at].cpu().numpy() == pytest.approx(self.picture(taken[-1].frames), abs=within)
        assert np.array_equal(batch.obs[at].cpu().numpy(), step.observed[0].cpu().numpy())
        assert batch.action[at].tolist() == step.action.tolist()
        assert batch.reward[at].item() == pytest.approx(sum(0.9**k * s.reward for k, s in enumerate(taken)), abs=1e-5)
        assert batch.discount[at].item() == pytest.approx(0 if taken[-1].terminated else 0.9 ** len(taken))
        assert batch.terminated[at] == taken[-1].terminated
        assert (batch.extras["serial"][at], batch.last_extras["serial"][at]) == (step.serial, taken[-1].serial)

    def sample(self):
        assert len(self.buffer) == min(len(self.steps), self.capacity)
        batch, runs = self.buffer.sample(3), self.buffer.sample_sequences(2, 3)
        assert min(*batch.index, *runs.index) >= len(self.steps) - self.capacity
        for i, serial in enumerate(batch.index):
            self.check(batch, i, self.steps[serial])
        for i, serial in enumerate(runs.index):
            step = self.steps[serial]
            for t in range(3):
                if step and not runs.mask[i, t]:  # only a run that has lost its first steps may stop short
                    assert len(self.steps) > self.capacity and not runs.mask[i, t:].any()
                    step = None
                assert runs.mask[i, t] == (step is not None)
                if step:
                    self.check(runs, (i, t), step)
                    step = step.successor
                else:
                    assert not any(part[i, t].cpu().numpy().any() for part in runs[:6])
        if "prioritized=True" in repr(self.buffer):
            self.buffer.update_priorities(batch.index, self.rng.random(3))

    def reload(self):
        self.buffer.save(self.folder / "buffer.npz")
        loaded = dp.ReplayBuffer.load(self.folder / "buffer.npz", **self.place)
        if loaded.transform:
            loaded.transform.to(self.buffer.transform.device)
        if self.steps:
            torch.testing.assert_close(loaded.sample(4), self.buffer.sample(4), atol=0, rtol=0)
        self.buffer = loaded


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_equals_a_naive_list(seed, hu, tmp_path, device):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        scenario = Scenario(rng, hu, tmp_path, device)
        scenario.reload()
        for _ in range(80):
            scenario.act()
            if rng.random() < 0.15:
                scenario.sample()
            if rng.random() < 0.02:
                scenario.reload()
