"""Storage for the action and the extras of each step. The first step added fixes their names, shapes and kinds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dicomprep.engine.devices import CPU, check_room
from dicomprep.errors import SettingError
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.steps import LARGEST_FLOAT, as_array, first_outside, named

ACTION = "action"
_KINDS = {"b": np.dtype(np.bool_), "i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float32)}


class Fields:
    """An array for the action and for each extra, with a line for each slot.

    A spare last line takes what is written to the slot -1, that of a step which is not kept.
    """

    def __init__(self, capacity: int) -> None:
        self._lines = capacity + 1
        self.arrays: dict[str, NDArray] = {}

    def accept(self, action: Any, extras: Mapping[str, Any] | None) -> dict[str, NDArray]:
        """Check the columns of some steps, and return them as arrays by name."""
        if not extras and len(self.arrays) == 1:
            return {ACTION: _checked(ACTION, action, self.arrays[ACTION])}
        if extras and (ACTION in extras or not all(isinstance(name, str) for name in extras)):
            raise SettingError(f"extras must be named by text other than {ACTION!r}, not {list(extras)}.")
        columns = {ACTION: action, **(extras or {})}
        if self.arrays and columns.keys() != self.arrays.keys():
            now, before = (sorted(names.keys() - {ACTION}) for names in (columns, self.arrays))
            raise SettingError(f"extras has {now}, but had {before} before.")
        return {name: _checked(name, column, self.arrays.get(name)) for name, column in columns.items()}

    def make_room(self, examples: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Allocate arrays for values like `examples`. The caller stores them in `arrays` once nothing else can fail."""
        size = self._lines * sum(values[:1].nbytes for values in examples.values())
        check_room(size, CPU, f"Room for {self._lines - 1:,} actions and extras", "Lower the capacity.")
        return {name: np.zeros((self._lines, *values.shape[1:]), values.dtype) for name, values in examples.items()}

    def write(self, slots: NDArray[np.int64], columns: Mapping[str, NDArray]) -> None:
        for name, values in columns.items():
            self.arrays[name][slots] = values

    def overwrite(self, slots: NDArray[np.int64], extras: Mapping[str, Any]) -> None:
        """Replace some extras of some slots, of any shape."""
        if unknown := extras.keys() - (self.arrays.keys() - {ACTION}):
            raise SettingError(
                f"The buffer has no extra {unknown.pop()!r}, only {sorted(self.arrays.keys() - {ACTION})}."
            )
        checked = {}
        for name, values in extras.items():
            array = self.arrays[name]
            like = np.empty((0, *slots.shape, *array.shape[1:]), array.dtype)
            checked[name] = _checked(name, [values], like)[0]
        self.write(slots, checked)

    def save(self, writer: Writer, length: int) -> None:
        writer.state["fields"] = list(self.arrays)
        for number, array in enumerate(self.arrays.values()):
            writer.put(f"field-{number}", array[:length])

    def restore(self, reader: Reader, length: int) -> None:
        for number, name in enumerate(reader.state["fields"]):
            values = reader.get(f"field-{number}")
            self.arrays[name] = np.zeros((self._lines, *values.shape[1:]), values.dtype)
            self.arrays[name][:length] = values


def _checked(name: str, column: Any, known: NDArray | None) -> NDArray:
    """A column as an array whose lines fit those of `known`."""
    array = as_array(name, column)
    dtype = _KINDS[array.dtype.kind]
    if known is not None:
        fits = dtype == known.dtype or np.can_cast(dtype, known.dtype, "same_kind")
        if not fits or array.shape[1:] != known.shape[1:]:
            raise SettingError(
                f"{name} has shape {array.shape[1:]} and dtype {dtype}, but the buffer's first had shape "
                f"{known.shape[1:]} and dtype {known.dtype}."
            )
        dtype = known.dtype
    if array.dtype.kind == "f":
        wrong = first_outside(array.ravel().astype(np.float64), -LARGEST_FLOAT, LARGEST_FLOAT)
        if wrong >= 0:
            place = wrong * len(array) // array.size
            raise SettingError(f"{named(name, place, len(array))} must be finite, not {array[place].tolist()!r:.100}.")
    return array.astype(dtype, copy=False)
