"""Taking apart what a Gymnasium vector environment returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dicomprep.errors import SettingError, one_of
from dicomprep.replay.fields import Step, as_flag
from dicomprep.replay.misuse import address_of
from dicomprep.replay.views import View
from dicomprep.space.views import VolumeView

#: One value for each environment.
Column = Sequence[Any] | NDArray | Tensor
Info = Mapping[str, Any]


def parse_mode(autoreset: object, info: Info | None) -> str:
    mode = one_of("autoreset", getattr(autoreset, "name", autoreset), ("next_step", "same_step", "disabled"))
    if mode != "same_step" and info and "final_obs" in info:
        raise SettingError("info has a final_obs, so these environments need autoreset='same_step'.")
    return mode


def check_columns(columns: Sequence[Column | None], extras: Mapping[str, Column] | None) -> int:
    """The number of environments. The columns are obs, action, reward, next_obs, and then any others."""
    try:
        (count,) = {len(column) for column in [*columns, *(extras or {}).values()] if column is not None}
    except (TypeError, ValueError):
        raise SettingError("add_vector needs one value for each environment in every argument.") from None
    if address_of(columns[0]) is not None and address_of(columns[0]) == address_of(columns[3]):
        raise SettingError(
            "obs and next_obs are one array, so the step has overwritten obs. Make the vector environment with "
            "copy=True, or copy obs before each step."
        )
    return count


def final_values(info: Info | None) -> Info:
    """The part of a step's info that `split` needs."""
    return {key: info[key] for key in ("final_obs", "final_info") if key in info} if info else {}


def split(columns: Sequence[Any], extras: Mapping[str, Column] | None, info: Info, mode: str) -> list[Step]:
    """A step for each environment, from obs, action, reward, next_obs, terminated, truncated and priority."""
    obs, action, reward, next_obs, terminated, truncated, priority = columns
    steps = []
    for env in range(len(obs)):
        flags = terminated[env], truncated is not None and truncated[env]
        last = next_obs[env]
        if mode == "same_step" and (as_flag("terminated", flags[0]) or as_flag("truncated", flags[1])):
            last = _final_obs(info, env, last)
        own_extras = extras and {name: values[env] for name, values in extras.items()}
        own_priority = None if priority is None else priority[env]
        steps.append(Step(obs[env], action[env], reward[env], last, *flags, env, own_extras, own_priority))
    return steps


def _final_obs(info: Info, env: int, first_of_next: object) -> object:
    """An ended episode's last observation. Views that come from `info["view"]` have theirs in the final info."""
    if "final_obs" not in info:
        raise SettingError("autoreset 'same_step' needs the step's info, with its final_obs.")
    if isinstance(first_of_next, View | VolumeView) and "view" in info.get("final_info", {}):
        return info["final_info"]["view"][env]
    return info["final_obs"][env]
