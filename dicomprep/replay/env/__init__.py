"""Gymnasium spaces and environments whose observations are views of a cache."""

from dicomprep.replay.env.landmark import FindLandmarkEnv
from dicomprep.replay.env.search import ACTIONS
from dicomprep.replay.env.spaces import ViewSpace, VolumeViewSpace
from dicomprep.replay.env.target import FindTargetEnv, FindTargetVectorEnv

__all__ = ["ACTIONS", "FindLandmarkEnv", "FindTargetEnv", "FindTargetVectorEnv", "ViewSpace", "VolumeViewSpace"]
