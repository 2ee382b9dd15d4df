"""A replay buffer and a features extractor for Stable-Baselines3.

>>> DQN("CnnPolicy", env, replay_buffer_class=PlaneBuffer,
...     policy_kwargs={"features_extractor_class": ResNetExtractor})
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from dicomprep.batches.transform import IMAGENET_MEAN, IMAGENET_STD, BatchTransform
from dicomprep.engine.backends.plain import to_float
from dicomprep.engine.planes import from_words, to_words
from dicomprep.errors import SettingError
from dicomprep.models.resnet import DEFAULT_WEIGHTS, load_resnet
from dicomprep.replay.buffer import ReplayBuffer


def _check_space(space: spaces.Space) -> None:
    if not isinstance(space, spaces.Box) or space.dtype not in (np.uint8, np.uint16) or len(space.shape) not in (2, 3):
        raise SettingError(f"Observations must be a Box of uint8 or uint16 planes, not {space}.")


class PlaneBuffer(buffers.ReplayBuffer):
    """Stores each frame once. The transform belongs in the extractor, since the policy acts without the buffer.

    The algorithm keeps its own `n_steps` and `gamma` to itself, so for n-step returns give both in
    `replay_buffer_kwargs`. `directory` keeps the planes on disk.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        directory: str | None = None,
    ) -> None:
        _check_space(observation_space)
        if n_steps > 1 and gamma is None:
            raise SettingError("n_steps needs gamma beside it in replay_buffer_kwargs.")
        # The parent would allocate the very arrays that this class is there to avoid.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._discounts = gamma is not None
        self._settings: dict[str, Any] = {
            "n_step": n_steps,
            "gamma": 1.0 if gamma is None else gamma,
            "directory": directory,
        }
        self.reset()

    def reset(self) -> None:
        super().reset()
        space = self.observation_space
        seed = int(np.random.randint(2**31))  # the algorithm seeds NumPy
        self.buffer = ReplayBuffer(
            self.buffer_size * self.n_envs,
            seed=seed,
            shape=space.shape,
            dtype=str(space.dtype),
            **self._settings,
        )

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        timeouts = (
            np.array([info.get("TimeLimit.truncated", False) for info in infos]) & self.handle_timeout_termination
        )
        ended = np.asarray(done, bool)
        action = action.reshape(self.n_envs, self.action_dim)
        self.buffer.add_vector(obs, action, reward, next_obs, ended & ~timeouts, ended & timeouts, autoreset="disabled")
        self.full |= self.pos + 1 == self.buffer_size
        self.pos = (self.pos + 1) % self.buffer_size

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        if env is not None and env.norm_obs:
            raise SettingError("VecNormalize must leave planes alone: pass norm_obs=False.")
        batch = self.buffer.sample(batch_size)
        obs, next_obs = (to_words(planes).to(self.device) for planes in (batch.obs, batch.next_obs))
        if obs.dtype != torch.uint8:
            obs = to_float(obs)
            next_obs = to_float(next_obs)
        return ReplayBufferSamples(
            obs,
            batch.action.to(self.device),
            next_obs,
            batch.terminated[:, None].float().to(self.device),
            self.to_torch(self._normalize_reward(batch.reward[:, None].numpy(), env)),
            batch.discount[:, None].to(self.device) if self._discounts else None,
        )


class ResNetExtractor(BaseFeaturesExtractor):
    """A `BatchTransform` and a pretrained ResNet without its last layer.

    Batch statistics stay as pretrained, so that acting and learning see one function. With PPO or A2C, set
    `ortho_init=False` in `policy_kwargs`, or they wipe the weights.

    Args:
        weights: As for `load_resnet`.
        transform: A `BatchTransform`, or its settings, such as {"size": 224}.
        freeze: Train only the layers that follow.
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        weights: str = DEFAULT_WEIGHTS,
        transform: BatchTransform | dict[str, Any] | None = None,
        freeze: bool = False,
    ) -> None:
        _check_space(observation_space)
        if not isinstance(transform, BatchTransform):
            frames = (1, *observation_space.shape)[-3]  # stacked frames each take a channel
            usual: dict[str, Any] = (
                {} if frames in (1, 3) else {"mean": [np.mean(IMAGENET_MEAN)] * frames, "std": np.mean(IMAGENET_STD)}
            )
            transform = BatchTransform(**usual | (transform or {}))
        resnet = load_resnet(weights, channels=len(transform.mean)).requires_grad_(not freeze)
        super().__init__(observation_space, resnet.fc.in_features)
        resnet.fc = torch.nn.Identity()
        self.transform = transform
        self.resnet = resnet
        self._words = torch.uint8 if observation_space.dtype == np.uint8 else torch.int16
        self._divided = is_image_space(observation_space)  # then the policy has divided by 255

    def train(self, mode: bool = True) -> "ResNetExtractor":
        super().train(mode)
        self.resnet.eval()
        return self

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        if self._divided and observations.max() > 1:
            raise SettingError("ResNetExtractor needs the policy's normalize_images left at True.")
        integers = (observations * 255 if self._divided else observations).round().int()
        return self.resnet(self.transform(from_words(integers.to(self._words))))
