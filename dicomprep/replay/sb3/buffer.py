"""A replay buffer for Stable-Baselines3."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from dicomprep.engine.words import to_float, to_words
from dicomprep.errors import SettingError, whole
from dicomprep.replay.batch import ReplayBatch
from dicomprep.replay.buffer import ReplayBuffer
from dicomprep.replay.sb3.packing import Observations, Packing, count_blanks, holds_planes


class PlaneBuffer(buffers.ReplayBuffer):
    """A Stable-Baselines3 buffer that stores each frame once: of planes, of views, or of a `Dict` with either.

    The transform belongs in the extractor, since the policy acts without the buffer. The algorithm gives the
    positional arguments; the others go in `replay_buffer_kwargs`.

    Args:
        buffer_size: How many transitions it holds.
        observation_space: The environment's.
        action_space: The environment's.
        device: Where batches arrive.
        n_envs: How many environments add to it.
        optimize_memory_usage: Has no effect, since each frame is stored once anyway.
        handle_timeout_termination: Tell truncation from termination.
        n_steps: How many steps a transition spans. The algorithm ignores its own `n_steps` for a custom buffer.
        gamma: Their discount; by default the algorithm's.
        history: The number of frames that a frame-stacking wrapper puts along the observations' first axis.
        prioritized: Sample by priority. `PrioritizedDQN` sets this.
        alpha: The exponent of the priorities.
        directory: Keep the frames in a temporary file there.

    Examples:
        >>> DQN("CnnPolicy", env, replay_buffer_class=PlaneBuffer, replay_buffer_kwargs={"n_steps": 3})
    """

    _packing: Packing | None = None  # None for plain planes, and so in pickles of version 0.1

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
        history: int = 1,
        prioritized: bool = False,
        alpha: float = 0.6,
        directory: str | None = None,
    ) -> None:
        gamma = _settle_gamma(whole("n_steps", n_steps), gamma)
        shape = observation_space.shape or ()
        if whole("history", history) > 1 or not holds_planes(observation_space) or len(shape) > 3:
            self._packing = Packing(observation_space, history)
        # The parent would allocate the very arrays that this class is there to avoid.
        length = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, length, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._discounts = gamma is not None
        self._settings: dict[str, Any] = {"n_step": n_steps, "gamma": 1.0 if gamma is None else gamma}
        self._settings |= {"history": history, "prioritized": prioritized, "alpha": alpha, "directory": directory}
        self.reset()

    def reset(self) -> None:
        """Empty the buffer."""
        super().reset()
        space = self.observation_space
        shape, dtype = (self._packing.shape, "uint8") if self._packing else (space.shape, str(space.dtype))
        seed = int(np.random.randint(2**31))  # the algorithm seeds NumPy
        capacity = self.buffer_size * self.n_envs
        self.buffer = ReplayBuffer(capacity, seed=seed, shape=shape, dtype=dtype, **self._settings)

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: NDArray,
        reward: NDArray,
        done: NDArray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of each environment."""
        cut_short = (
            np.array([info.get("TimeLimit.truncated", False) for info in infos]) & self.handle_timeout_termination
        )
        ended = np.asarray(done, bool)
        extras = None
        if self._packing:
            stacks = self._packing.pack(obs)
            next_stacks = self._packing.pack(next_obs)
            if not np.array_equal(stacks[:, 1:], next_stacks[:, :-1]):
                raise SettingError(
                    f"history is {stacks.shape[1]}, but the observations are no stack of that many frames along their "
                    "first axis. Wrap the environments in VecFrameStack(envs, history, channels_order='first')."
                )
            extras = {"blanks": count_blanks(stacks), "next_blanks": count_blanks(next_stacks)}
            obs = stacks[:, -1]
            next_obs = next_stacks[:, -1]
        action = action.reshape(self.n_envs, self.action_dim)
        flags = ended & ~cut_short, ended & cut_short
        self.buffer.add_vector(list(obs), action, reward, list(next_obs), *flags, autoreset="disabled", extras=extras)
        self.full |= self.pos + 1 == self.buffer_size
        self.pos = (self.pos + 1) % self.buffer_size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draw a batch, as the algorithms take it."""
        return self.convert(self.buffer.sample(batch_size), env)

    def convert(self, batch: ReplayBatch, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Turn a batch of `buffer`, the `dp.ReplayBuffer` inside, into one that the algorithms take."""
        if env is not None and env.norm_obs:
            raise SettingError("VecNormalize must leave planes and views alone: pass norm_obs=False.")
        obs = self._observations(batch.obs, batch.extras.get("blanks"))
        kind: Any = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(
            obs,
            batch.action.to(self.device),
            self._observations(batch.next_obs, batch.last_extras.get("next_blanks")),
            batch.terminated[:, None].float().to(self.device),
            self.to_torch(self._normalize_reward(batch.reward[:, None].numpy(), env)),
            batch.discount[:, None].to(self.device) if self._discounts else None,
        )

    def _observations(self, frames: Tensor, blanks: Tensor | None) -> Tensor | dict[str, Tensor]:
        if self._packing and blanks is not None:
            return self._packing.unpack(frames, blanks, self.device)
        words = to_words(frames).to(self.device)
        return words if words.dtype == torch.uint8 else to_float(words)


def _settle_gamma(n_steps: int, gamma: float | None) -> float | None:
    """The discount of n-step returns. An algorithm passes none to a custom buffer, so look for it among callers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), OffPolicyAlgorithm):
        frame = frame.f_back
    if frame:
        algorithm = frame.f_locals["self"]
        if gamma not in (None, algorithm.gamma):  # no error, since agents that were saved like this must load
            warnings.warn(
                f"The algorithm's gamma is {algorithm.gamma}, but replay_buffer_kwargs has {gamma}. The buffer's "
                "discounts the returns. Leave it out, and the algorithm's is used.",
                stacklevel=3,
            )
        if gamma is None and n_steps > 1:
            gamma = algorithm.gamma
    if n_steps > 1 and gamma is None:
        raise SettingError("n_steps needs gamma beside it, for a buffer that no algorithm makes.")
    return gamma
