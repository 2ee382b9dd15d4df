"""A transition's action and extra values. The first that is added fixes each one's shape and kind."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dicomprep.engine.memory import check_room
from dicomprep.errors import SettingError

ACTION = "action"
_KINDS = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
_LARGEST = float(np.finfo(np.float32).max)


def to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_reward(value: Any) -> float:
    try:
        reward = value if type(value) is float else float(to_numpy(value).item() + 0)
    except (TypeError, ValueError):
        reward = math.nan
    if not abs(reward) <= _LARGEST:
        raise SettingError(f"reward must be one finite number, not {value!r}.")
    return reward


def as_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    array = to_numpy(value)
    if array.size != 1 or array.item() not in (0, 1):
        raise SettingError(f"{name} must be True or False, not {value!r}.")
    return bool(array.item())


class Fields:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.arrays: dict[str, np.ndarray] = {}

    def accept(self, action: Any, extras: Mapping[str, Any] | None, like: Mapping[str, Any] | None) -> dict[str, Any]:
        """Checked values by name. `like` is what this returned for a step that is yet to be written."""
        if extras and (ACTION in extras or not all(isinstance(name, str) for name in extras)):
            raise SettingError(f"extras must be named by text other than {ACTION!r}, not {list(extras)}.")
        values = {ACTION: action, **extras} if extras else {ACTION: action}
        known = self.arrays or ({name: np.asarray(value)[None] for name, value in like.items()} if like else None)
        if known and values.keys() != known.keys():
            raise SettingError(
                f"extras has {sorted(values.keys() - {ACTION})}, but had {sorted(known.keys() - {ACTION})} before."
            )
        for name, value in values.items():
            values[name] = _checked(name, value, known[name] if known else None)
        return values

    def make_room(self, example: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The arrays for such values, to be made `arrays` once nothing else can fail."""
        size = self._capacity * sum(np.asarray(value).nbytes for value in example.values())
        check_room(
            size,
            torch.device("cpu"),
            f"Room for {self._capacity:,} actions and extras",
            "Lower the capacity.",
        )
        return {n: np.zeros((self._capacity, *np.shape(v)), np.asarray(v).dtype) for n, v in example.items()}

    def write(self, slot: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.arrays[name][slot] = value


def _checked(name: str, value: Any, known: np.ndarray | None) -> Any:
    if type(value) is int and known is not None and known.ndim == 1 and known.itemsize == 8 and abs(value) < 2**63:
        return value  # the usual discrete action
    try:
        array = to_numpy(value)
        dtype = np.dtype(_KINDS[array.dtype.kind])
    except (KeyError, ValueError):
        raise SettingError(f"{name} must be a number or an array of numbers, not {value!r}.") from None
    if known is not None:
        if array.shape != known.shape[1:] or not np.can_cast(dtype, known.dtype, "same_kind"):
            raise SettingError(
                f"{name} has shape {array.shape} and dtype {dtype}, but the buffer's first had shape "
                f"{known.shape[1:]} and dtype {known.dtype}."
            )
        dtype = known.dtype
    if array.dtype.kind == "f" and not (np.abs(array, dtype=np.float64) <= _LARGEST).all():
        raise SettingError(f"{name} must be finite, not {value!r}.")
    return array.astype(dtype)
