"""The numbers of a step: checking them, and storing its action and extras, whose first values fix shape and kind."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dicomprep.engine.devices import check_room
from dicomprep.engine.transfer import CPU
from dicomprep.errors import SettingError
from dicomprep.replay.saving import Reader, Writer

ACTION = "action"
_KINDS = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
_LARGEST = float(np.finfo(np.float32).max)

#: A step's checked action and extras, by name.
Values = dict[str, NDArray | int]


class Step(NamedTuple):
    """The arguments of one `add`."""

    obs: object
    action: object
    reward: object
    next_obs: object
    terminated: object
    truncated: object
    env: int
    extras: Mapping[str, object] | None
    priority: object


def to_numpy(value: object) -> NDArray:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.int64 and value.is_cpu:  # a batch's index, which needs no forcing
            return value.numpy()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_reward(value: object) -> float:
    try:
        reward = value if type(value) is float else float(to_numpy(value).item() + 0)
    except (TypeError, ValueError):
        reward = math.nan
    if not abs(reward) <= _LARGEST:
        raise SettingError(f"reward must be one finite number, not {value!r}.")
    return reward


def as_flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    array = to_numpy(value)
    if array.size != 1 or array.item() not in (0, 1):
        raise SettingError(f"{name} must be True or False, not {value!r}.")
    return bool(array.item())


class Fields:
    """An array for the action and for each extra, with a line for each slot."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.arrays: dict[str, NDArray] = {}

    def accept(self, action: object, extras: Mapping[str, object] | None, like: Values | None) -> Values:
        """Check a step's values. `like` is what this returned for a step that is yet to be written."""
        if not extras and len(self.arrays) == 1:
            return {ACTION: _checked(ACTION, action, self.arrays[ACTION])}
        if extras and (ACTION in extras or not all(isinstance(name, str) for name in extras)):
            raise SettingError(f"extras must be named by text other than {ACTION!r}, not {list(extras)}.")
        values = {ACTION: action, **extras} if extras else {ACTION: action}
        known = self.arrays or {name: np.asarray(value)[None] for name, value in (like or {}).items()}
        if known and values.keys() != known.keys():
            raise SettingError(
                f"extras has {sorted(values.keys() - {ACTION})}, but had {sorted(known.keys() - {ACTION})} before."
            )
        return {name: _checked(name, value, known.get(name)) for name, value in values.items()}

    def make_room(self, example: Values) -> dict[str, NDArray]:
        """The arrays for such values, to be made `arrays` once nothing else can fail."""
        examples = {name: np.asarray(value) for name, value in example.items()}
        size = self._capacity * sum(value.nbytes for value in examples.values())
        check_room(size, CPU, f"Room for {self._capacity:,} actions and extras", "Lower the capacity.")
        return {name: np.zeros((self._capacity, *value.shape), value.dtype) for name, value in examples.items()}

    def write(self, slot: int, values: Values) -> None:
        for name, value in values.items():
            self.arrays[name][slot] = value

    def overwrite(self, slots: NDArray[np.int64], extras: Mapping[str, object]) -> None:
        """Replace some extras of some slots, of any shape. Negative slots are passed over."""
        if unknown := extras.keys() - (self.arrays.keys() - {ACTION}):
            raise SettingError(
                f"The buffer has no extra {unknown.pop()!r}, only {sorted(self.arrays.keys() - {ACTION})}."
            )
        checked = {}
        for name, values in extras.items():
            array = self.arrays[name]
            checked[name] = np.asarray(
                _checked(name, values, np.empty((0, *slots.shape, *array.shape[1:]), array.dtype))
            )
        for name, values in checked.items():
            self.arrays[name][slots[slots >= 0]] = values[slots >= 0]

    def save(self, writer: Writer, length: int) -> None:
        writer.state["fields"] = list(self.arrays)
        for number, array in enumerate(self.arrays.values()):
            writer.put(f"field-{number}", array[:length])

    def restore(self, reader: Reader, length: int) -> None:
        for number, name in enumerate(reader.state["fields"]):
            values = reader.get(f"field-{number}")
            self.arrays[name] = np.zeros((self._capacity, *values.shape[1:]), values.dtype)
            self.arrays[name][:length] = values


def _checked(name: str, value: object, known: NDArray | None) -> NDArray | int:
    """A copy of `value` that fits a line of `known`."""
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
