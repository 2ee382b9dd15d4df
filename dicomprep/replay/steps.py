"""Steps as they are given to a buffer: a column for each argument, with one value for each environment.

`add` gives columns of one value, and `add_vector` those that a Gymnasium vector environment returns.
"""

from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.checks import one_of
from dicomprep.errors import SettingError
from dicomprep.jit import kernel

#: One value for each environment.
Column = Sequence[Any] | NDArray | Tensor
Info = Mapping[str, Any]
LARGEST_FLOAT = float(np.finfo(np.float32).max)
_PLAIN = {int, float, bool, np.ndarray}


class Steps(NamedTuple):
    """One step of each of some environments, not yet checked."""

    envs: range
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Mapping[str, Any] | None
    priority: Any
    autoreset: str = "disabled"
    finals: Info | None = None  #: under "same_step", the part of the info that has the episodes' last observations
    lacks_next: NDArray[np.bool_] | None = None  #: where `next_obs` was None, and `obs` stands in for it

    def with_next_obs(self) -> "Steps":
        """These steps, with `obs` wherever `next_obs` is None."""
        if is_array(self.next_obs):
            return self
        given = [None] * len(self.envs) if self.next_obs is None else self.next_obs
        lacking = [obs is None for obs in given]
        if not any(lacking):
            return self
        if self.autoreset == "next_step":
            raise SettingError(
                f"{named('next_obs', lacking.index(True), len(lacking))} is None, but under autoreset='next_step' the "
                "reset that follows is told by it. Pass what the step returned. Or if you reset the environments "
                "yourself, pass autoreset='disabled'."
            )
        next_obs = [obs if last is None else last for obs, last in zip(self.obs, given, strict=True)]
        return self._replace(next_obs=next_obs, lacks_next=np.array(lacking))


class Lanes(dict[range, NDArray[np.int64]]):
    """Maps environment numbers to *lanes*: consecutive lines of a table, counted from 0 in order of first use."""

    def __init__(self) -> None:
        self.by_env: dict[int, int] = {}

    def __missing__(self, envs: range) -> NDArray[np.int64]:
        self[envs] = np.array([self.by_env.setdefault(env, len(self.by_env)) for env in envs], np.int64)
        return self[envs]


def in_both(envs: range, others: range) -> range:
    """The environments that two ranges share."""
    return range(max(envs.start, others.start), min(envs.stop, others.stop))


def is_array(column: object) -> bool:
    """Whether a column is one array of numbers, and not a list of each environment's value."""
    return column.dtype.kind != "O" if isinstance(column, np.ndarray) else isinstance(column, Tensor)


def named(name: str, place: int, count: int) -> str:
    """The name that an error message gives one value of a column, such as "reward of environment 2"."""
    return f"{name} of environment {place}" if count > 1 else name


def named_extras(extras: object) -> Iterable[tuple[Any, Any]]:
    """The names and values of a step's extras."""
    if extras is not None and not isinstance(extras, Mapping):
        raise SettingError(f"extras must be a dict of numbers or arrays by name, not {extras!r:.100}.")
    return extras.items() if extras else ()


def count_environments(call: str, columns: Mapping[str, Any], optional: Container[str] = ()) -> range:
    """Count the environments of a vector, given its columns by name. The `optional` columns may be None."""
    counts = {}
    for name, column in columns.items():
        if column is None and name in optional:
            continue
        is_sequence = isinstance(column, Sized) and not isinstance(column, Mapping | str)
        if not is_sequence or getattr(column, "ndim", None) == 0:
            raise SettingError(f"{call} needs one value for each environment in {name}, not {column!r:.100}.")
        counts[name] = len(column)
    if len(set(counts.values())) != 1:
        raise SettingError(f"{call} needs one value for each environment in every argument, but has {counts}.")
    return range(max(counts.values()))


def autoreset_name(argument: str, mode: object) -> str:
    """The name of an autoreset mode, which may be one of Gymnasium's, or be spelt as they are."""
    name = str(getattr(mode, "name", mode)).replace("Step", "_step")
    return one_of(argument, name, ("next_step", "same_step", "disabled"))


def count_observed(obs: Column) -> range:
    """Count the environments of a vector, given their observations."""
    if not (envs := count_environments("observe_vector", {"obs": obs})):
        raise SettingError("observe_vector needs at least one observation.")
    return envs


def parse_autoreset(autoreset: object, info: Info | None) -> tuple[str, Info | None]:
    """The name of a vector environment's autoreset mode, and the part of a step's info that the mode needs."""
    mode = autoreset_name("autoreset", autoreset)
    if mode == "same_step" and not isinstance(info, Mapping | None):
        raise SettingError(f"info must be the dict of a vector environment's step, not a {type(info).__name__}.")
    if not info or "final_obs" not in info:
        return mode, None
    if mode != "same_step":
        raise SettingError("info has a final_obs, so these environments need autoreset='same_step'.")
    return mode, {"obs": info["final_obs"], "view": info.get("final_info", {}).get("view")}


def to_numpy(value: object) -> NDArray:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Tensor):
        if value.dtype is torch.int64 and value.is_cpu:  # a batch's index, which needs no forcing
            return value.numpy()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_array(name: str, column: Any) -> NDArray:
    """A column as one array of numbers."""
    try:
        if type(column) is list and len(column) == 1 and type(column[0]) in _PLAIN:
            array = np.array(column)
        else:
            array = to_numpy(column) if is_array(column) else np.array([to_numpy(value) for value in column])
        if array.dtype.kind in "biuf":
            return array
    except ValueError:
        pass
    raise _no_numbers(name, column)


def _no_numbers(name: str, column: Any) -> SettingError:
    """The error for the first value that is no number, or that has another shape than the first one."""
    shapes = []
    for place, value in enumerate(column):
        subject = named(name, place, len(column))
        try:
            array = to_numpy(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            return SettingError(f"{subject} must be a number or an array of numbers, not {value!r:.100}.")
        shapes.append(array.shape)
        if array.shape != shapes[0]:
            return SettingError(f"{subject} has shape {array.shape}, but that of environment 0 has {shapes[0]}.")
    return SettingError(f"{name} must be numbers, not {column!r:.100}.")


def as_numbers(name: str, column: Any, low: float, high: float, rule: str) -> NDArray[np.float64]:
    """A column of one number from `low` to `high` for each environment. An error says that it must be `rule`."""
    if type(column) is list and len(column) == 1 and type(column[0]) is float and low <= column[0] <= high:
        return np.array(column)
    array = as_array(name, column)
    if array.size != len(array):
        raise SettingError(f"{name} must be {rule}{' for each environment' * (len(array) > 1)}, not {column!r:.100}.")
    numbers = array.ravel().astype(np.float64)
    if (place := first_outside(numbers, low, high)) >= 0:
        raise SettingError(f"{named(name, place, len(numbers))} must be {rule}, not {numbers[place]:g}.")
    return numbers


def as_rewards(column: Any) -> NDArray[np.float64]:
    return as_numbers("reward", column, -LARGEST_FLOAT, LARGEST_FLOAT, "one finite number")


def as_flags(name: str, column: Any) -> NDArray[np.bool_]:
    """A column of True or False, or of 1 or 0."""
    array = as_array(name, column)
    if array.dtype.kind == "b" and array.ndim == 1:
        return array
    numbers = as_numbers(name, array, 0, 1, "True or False")
    if (fractions := np.flatnonzero(numbers % 1)).size:
        place = fractions[0]
        raise SettingError(f"{named(name, place, len(numbers))} must be True or False, not {numbers[place]:g}.")
    return numbers > 0


@kernel()
def first_outside(numbers: NDArray[np.float64], low: float, high: float) -> int:
    """The place of the first of some numbers that is NaN or out of range, or -1."""
    for place in range(len(numbers)):
        if not low <= numbers[place] <= high:
            return place
    return -1
