"""Loading a saved agent with a cache other than the one at the path that it was saved with."""

import base64
import io
import json
import pickle
import zipfile
from typing import IO, Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv

from dicomprep.cache.reader import Cache, as_cache, reopen
from dicomprep.disk import PathLike
from dicomprep.engine.resident import Resident
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.replay.env.spaces import have_same_form

Agent = TypeVar("Agent", bound=BaseAlgorithm)


def load_agent(
    algorithm: type[Agent],
    path: PathLike,
    cache: Cache | PathLike,
    env: GymEnv | None = None,
    *,
    replay_buffer: PathLike | None = None,
    **options: Any,
) -> Agent:
    """Load an agent of views, and give it a cache: its own after that has moved, or one to evaluate it on.

    Like the algorithm's own `load`, this unpickles the files, so load only those that you trust.

    Args:
        algorithm: The agent's class, such as `DQN`.
        path: What `agent.save` wrote.
        cache: Takes the place of the cache that the agent was saved with.
        env: The environment to go on with, if any.
        replay_buffer: What `agent.save_replay_buffer` wrote. A `PlaneBuffer` refuses a cache of other images.
        **options: For the algorithm's `load`, such as `device`.

    Examples:
        >>> from dicomprep.replay.env import FindTargetEnv
        >>> from stable_baselines3 import DQN
        >>> boxes = dp.join_boxes(cache, "archive/labels.csv", ("x0", "y0", "x1", "y1"))
        >>> DQN("MlpPolicy", FindTargetEnv(cache, boxes, observe="views")).save("agent.zip")
        >>> moved = cache.path.rename("moved")
        >>> agent = load_agent(DQN, "agent.zip", moved)
        >>> agent.observation_space.cache.path.name
        'moved'
    """
    if replay_buffer is not None and not issubclass(algorithm, OffPolicyAlgorithm):
        raise SettingError(f"{algorithm.__name__} has no replay buffer. Leave replay_buffer out.")
    cache = as_cache(cache)
    custom = options.pop("custom_objects", None) or {}
    try:
        with open_path(str(path), "r", suffix="zip") as file, zipfile.ZipFile(file) as archive:
            saved = json.loads(archive.read("data"))
        parts = {
            name: _part(saved[name], cache) for name in ("observation_space", "policy_kwargs") if name not in custom
        }
    except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise DicomprepError(f"Can't load {path} as an agent: {cause(error)}.") from error
    settings = parts.get("policy_kwargs", {}).get("features_extractor_kwargs", {})
    if settings.get("cache") is not None:  # which may be a path
        settings["cache"] = cache
    if env is not None and have_same_form(parts.get("observation_space"), env.observation_space):
        parts["observation_space"] = env.observation_space  # stacked views are bounded by their cache's length
    agent = algorithm.load(str(path), env, custom_objects=parts | custom, **options)
    if replay_buffer is not None and isinstance(agent, OffPolicyAlgorithm):
        try:
            with open_path(str(replay_buffer), "r", suffix="pkl") as file:
                buffer = _Unpickler(file, cache).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise DicomprepError(f"Can't load {replay_buffer} as a replay buffer: {cause(error)}.") from error
        buffer.device = agent.device
        agent.replay_buffer = buffer
    return agent


def _part(entry: dict[str, Any], cache: Cache) -> Any:
    """One attribute of a saved agent. It is a pickle in base 64, unless JSON could hold it."""
    if ":serialized:" not in entry:
        return entry
    return _Unpickler(io.BytesIO(base64.b64decode(entry[":serialized:"])), cache).load()


class _Unpickler(pickle.Unpickler):
    """An unpickler that substitutes one given cache for every pickled one.

    Pickles of version 0.1 open their cache by calling its class.
    """

    def __init__(self, file: IO[bytes] | io.BufferedIOBase, cache: Cache) -> None:
        super().__init__(file)
        self._cache = cache

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda *arguments: self._cache) if found in (reopen, Cache, Resident) else found
