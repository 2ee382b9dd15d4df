"""Stable-Baselines3 on planes and views: a replay buffer, features extractors, and DQN with priorities."""

from dicomprep.replay.sb3.buffer import PlaneBuffer
from dicomprep.replay.sb3.dqn import PrioritizedDQN
from dicomprep.replay.sb3.extractors import NetworkExtractor, ResNetExtractor
from dicomprep.replay.sb3.loading import load_agent

__all__ = ["NetworkExtractor", "PlaneBuffer", "PrioritizedDQN", "ResNetExtractor", "load_agent"]
