"""A replay buffer for Stable-Baselines3."""

import inspect
import traceback
import warnings
from itertools import repeat
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import whole
from dicomprep.engine.integers import as_int16, to_float
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.replay import marks
from dicomprep.replay.batch import ReplayBatch
from dicomprep.replay.buffer import ReplayBuffer
from dicomprep.replay.env.spaces import numbers_in_view
from dicomprep.replay.sb3.packing import Observations, Packing, count_blanks, holds_planes, parts_of
from dicomprep.replay.views import are_erased
from dicomprep.space.volume_views import POSE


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
        n_steps: How many steps a transition spans; by default the algorithm's `n_steps`, or else 1.
        gamma: Their discount, for a buffer that no algorithm makes. Otherwise it is the algorithm's.
        history: The number of frames that a frame-stacking wrapper puts along the observations' first axis.
        prioritized: Sample by priority. `PrioritizedDQN` sets this.
        alpha: The exponent of the priorities.
        directory: Keep the frames in a temporary file there.

    Examples:
        >>> from dicomprep.replay.env import FindTargetEnv
        >>> from stable_baselines3 import DQN
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> env = FindTargetEnv(cache, boxes, size=64)
        >>> settings = {"replay_buffer_class": PlaneBuffer, "replay_buffer_kwargs": {"n_steps": 3}}
        >>> DQN("CnnPolicy", env, buffer_size=1000, **settings).learn(20).replay_buffer.size()
        20
    """

    # Buffers that were saved by version 0.1 may lack these.
    _packing: Packing | None = None  # None for plain planes
    _cache: Cache | None = None  # that of the algorithm's extractor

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
        n_steps: int | None = None,
        gamma: float | None = None,
        history: int = 1,
        prioritized: bool = False,
        alpha: float = 0.6,
        directory: str | None = None,
    ) -> None:
        if algorithm := _calling_algorithm(self):
            n_steps = _settle("n_steps", n_steps, algorithm.n_steps if algorithm.n_steps > 1 else None)
            if gamma is not None or n_steps not in (None, 1):  # otherwise the algorithm applies its gamma itself
                gamma = _settle("gamma", gamma, algorithm.gamma)
            if cache := algorithm.policy_kwargs.get("features_extractor_kwargs", {}).get("cache"):
                self._cache = as_cache(cache)
        n_steps = 1 if n_steps is None else whole("n_steps", n_steps)
        if n_steps > 1 and gamma is None:
            raise SettingError("n_steps needs gamma beside it, for a buffer that no algorithm makes.")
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
        self._rows_seen: dict[Cache, set[int]] = {}
        space = self.observation_space
        shape, dtype = (self._packing.shape, "uint8") if self._packing else (space.shape, str(space.dtype))
        seed = int(np.random.randint(2**31))  # the algorithm seeds NumPy
        capacity = self.buffer_size * self.n_envs
        self.buffer = ReplayBuffer(capacity, seed=seed, shape=shape, dtype=dtype, **self._settings)

    def add(
        self,
        obs: Any,
        next_obs: Any,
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
        self._note_rows(obs, next_obs)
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
        self.buffer.add_vector(obs, action, reward, next_obs, *flags, autoreset="disabled", extras=extras)
        self.full |= self.pos + 1 == self.buffer_size
        self.pos = (self.pos + 1) % self.buffer_size

    def _note_rows(self, *observations: Observations) -> None:
        """Keep count of the rows that views point into, by their cache."""
        for key, part in parts_of(self.observation_space).items():
            if numbers := numbers_in_view(part):
                firsts = np.array([obs if key is None else obs[key] for obs in observations]).ravel()[::numbers]
                caches, places = marks.caches_of(firsts, getattr(part, "cache", self._cache))
                for place, cache in enumerate(caches):
                    if rows := firsts[(places == place) & (firsts < len(cache))].astype(np.int64).tolist():
                        self._rows_seen.setdefault(cache, set()).update(rows)

    def __getstate__(self) -> dict[str, Any]:
        seen = [
            (cache, RowIdentities.of_planes(cache, np.array(sorted(rows)))) for cache, rows in self._rows_seen.items()
        ]
        lengths = [marks.registered_lengths(cache) for cache in self._rows_seen]
        return vars(self) | {"_rows_seen": seen, "_marked_lengths": lengths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Refuse a cache that no longer shows the same images. Pickles of version 0.1 don't say which those were."""
        vars(self).update(state)
        self._rows_seen = {}
        marked_lengths = vars(self).pop("_marked_lengths", repeat([marks.FIRST_ROWS_ONLY]))
        for (cache, shown), lengths in zip(state.get("_rows_seen", ()), marked_lengths, strict=False):
            if problem := shown.mismatch(cache):
                raise DicomprepError(f"{cache.path} is not the cache that the buffer's views point into: {problem}.")
            marks.register(cache, lengths)
            self._rows_seen.setdefault(cache, set()).update(shown.rows.tolist())

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draw a batch, as the algorithms take it."""
        return self.convert(self.draw(batch_size), env)

    def draw(self, batch_size: int, beta: float | None = None) -> ReplayBatch:
        """Draw a batch of `buffer`, the `dp.ReplayBuffer` inside. Steps that show an erased row are dropped.

        Args:
            batch_size: How many steps.
            beta: As for `dp.ReplayBuffer.sample`.
        """
        batch = self.buffer.sample(batch_size, beta=beta)
        if self._rows_seen and self._are_erased(np.concatenate([batch.obs, batch.next_obs])).any():
            self.buffer.drop_steps(self._are_erased)
            return self.draw(batch_size, beta)
        return batch

    def _are_erased(self, frames: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Which of some packed frames hold a view of an erased row."""
        erased = np.zeros(frames.size // frames.shape[-1], bool)
        for key, part in parts_of(self.observation_space).items():
            if self._packing and (numbers := numbers_in_view(part)):
                firsts = self._packing.part(frames, key)[:, ::numbers]
                erased |= are_erased(firsts, getattr(part, "cache", self._cache), stacks=numbers > POSE).any(axis=1)
        return erased

    def convert(self, batch: ReplayBatch, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Turn a batch that `draw` gave into one that the algorithms take."""
        if env is not None and env.norm_obs:
            raise SettingError("VecNormalize must leave planes and views alone: pass norm_obs=False.")
        obs = self._observations(batch.obs, batch.extras.get("blanks"))
        kind: Any = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(
            obs,
            batch.action.to(self.device),
            self._observations(batch.next_obs, batch.last_extras.get("next_blanks")),
            batch.terminated[:, None].float().to(self.device),
            self.to_torch(self._rewards(batch, env)),
            batch.discount[:, None].to(self.device) if self._discounts else None,
        )

    def _rewards(self, batch: ReplayBatch, env: VecNormalize | None) -> NDArray[np.float32]:
        """The returns, as a column. `VecNormalize` scales and clips each step's reward, and not their sum."""
        if env is None:
            return batch.reward[:, None].numpy()
        rewards = self._normalize_reward(self.buffer.step_rewards(batch.index), env)
        discounts = self._settings["gamma"] ** np.arange(rewards.shape[1])
        return (rewards @ discounts[:, None]).astype(np.float32)

    def _observations(self, frames: Tensor, blanks: Tensor | None) -> Tensor | dict[str, Tensor]:
        if self._packing and blanks is not None:
            return self._packing.unpack(frames, blanks, self.device)
        words = as_int16(frames).to(self.device)
        return words if words.dtype == torch.uint8 else to_float(words)


def _calling_algorithm(buffer: PlaneBuffer) -> OffPolicyAlgorithm | None:
    """The algorithm that is itself calling a buffer's constructor, if any. It doesn't pass its settings on."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame and frame.f_locals.get("self") is buffer:  # the constructors of its class and of subclasses
        frame = frame.f_back
    is_setting_up = frame is not None and frame.f_code.co_name == "_setup_model"
    caller = frame.f_locals.get("self") if frame and is_setting_up else None
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def _settle(name: str, given: Any, of_algorithm: Any) -> Any:
    """Reconcile a setting that both `replay_buffer_kwargs` and the algorithm may give. None means not given."""
    if given is None or of_algorithm is None or given == of_algorithm:
        return of_algorithm if given is None else given
    conflict = f"The algorithm's {name} is {of_algorithm}, but replay_buffer_kwargs has {given}."
    callers = traceback.walk_stack(inspect.currentframe())
    if not any(frame.f_code is BaseAlgorithm.load.__code__ for frame, _ in callers):
        raise SettingError(f"{conflict} Leave it out there, and the algorithm's is used.")
    warnings.warn(f"{conflict} The agent was trained with the latter, and goes on with it.", stacklevel=3)
    return given
