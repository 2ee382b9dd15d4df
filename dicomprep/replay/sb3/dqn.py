"""Stable-Baselines3's DQN, extended with prioritised replay."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3 import DQN

from dicomprep.checks import within
from dicomprep.errors import SettingError
from dicomprep.replay.sb3.buffer import PlaneBuffer


class PrioritizedDQN(DQN):
    """A DQN that samples by absolute TD error, from a `PlaneBuffer`.

    Args:
        *args: As for `DQN`.
        beta: The exponent of the importance weights at the start. It rises to 1 over the run.
        **kwargs: As for `DQN`. `alpha` goes in `replay_buffer_kwargs`.

    Examples:
        >>> from dicomprep.replay.env import FindTargetEnv
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> env = FindTargetEnv(cache, boxes, size=64)
        >>> PrioritizedDQN("CnnPolicy", env, buffer_size=1000, learning_starts=8).learn(20).num_timesteps
        20
    """

    def __init__(self, *args: Any, beta: float = 0.4, **kwargs: Any) -> None:
        self.beta = within("beta", beta, 0, 1)
        if not issubclass(kwargs.setdefault("replay_buffer_class", PlaneBuffer), PlaneBuffer):
            raise SettingError("PrioritizedDQN needs a PlaneBuffer. Leave replay_buffer_class out.")
        kwargs["replay_buffer_kwargs"] = {**(kwargs.get("replay_buffer_kwargs") or {}), "prioritized": True}
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        with warnings.catch_warnings():  # which would say that a custom buffer ignores n_steps. This one doesn't
            warnings.filterwarnings("ignore", "`n_steps=.*` is ignored")
            super()._setup_model()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take some gradient steps, and give their errors back to the buffer."""
        replay = self.replay_buffer
        assert isinstance(replay, PlaneBuffer)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        beta = min(1 - (1 - self.beta) * self._current_progress_remaining, 1)
        losses = []
        for _ in range(gradient_steps):
            drawn = replay.draw(batch_size, beta)
            batch = replay.convert(drawn, self._vec_normalize_env)
            discount = self.gamma * (1 - batch.dones) if batch.discounts is None else batch.discounts
            with torch.no_grad():
                target = batch.rewards + discount * self.q_net_target(batch.next_observations).amax(1, keepdim=True)
            value = self.q_net(batch.observations).gather(1, batch.actions.long())
            loss = (F.smooth_l1_loss(value, target, reduction="none")[:, 0] * drawn.weight.to(self.device)).mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            replay.buffer.update_priorities(drawn.index, (value - target).abs())
            losses.append(loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
