"""A segmenter's masks as an array of bools, also where that array would not fit in memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from dicomprep import machine
from dicomprep.arrays import Booleans
from dicomprep.errors import DicomprepError

_BITS = np.iinfo(np.uint8).bits


class MaskArray(NDArrayOperatorsMixin):
    """Stands in for a read-only (rows, classes, H, W) array of bools.

    It unpacks only the rows and classes that are indexed. Anything else makes the whole array first.

    Args:
        codes: (rows, 1, H, W) labels, with 0 for none; or (rows, layers, H, W) bytes with a bit for each class.
        classes: How many there are.
        as_bits: Whether the codes are bits.
    """

    dtype = np.dtype(bool)
    ndim = 4

    def __init__(self, codes: NDArray, classes: int, as_bits: bool) -> None:
        self.codes = codes
        self.as_bits = as_bits
        self.shape = len(codes), classes, *codes.shape[2:]
        self.size = self.nbytes = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.codes)

    def __repr__(self) -> str:
        return f"MaskArray(shape={self.shape})"

    def __iter__(self) -> Iterator[Booleans]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        rows, kinds = (*parts, slice(None), slice(None))[:2]
        if not all(isinstance(part, int | np.integer | slice) for part in (rows, kinds)):
            return np.asarray(self)[key]
        places = np.arange(len(self))[rows]
        classes = np.arange(self.shape[1])[kinds]
        masks = self._unpacked(np.ravel(places).tolist(), np.ravel(classes).tolist())
        return masks[slice(None) if places.ndim else 0, slice(None) if classes.ndim else 0, *parts[2:]]

    def _unpacked(self, places: list[int], classes: list[int]) -> Booleans:
        shape = len(places), len(classes), *self.shape[2:]
        mend = "Take some rows or one class at a time, as in masks[:, 0]; or take the segmentation's label_map()."
        machine.check_memory(math.prod(shape), f"An array of masks of {shape}", mend)
        masks = np.empty(shape, bool)
        for of_row, place in zip(masks, places, strict=True):
            for mask, kind in zip(of_row, classes, strict=True):
                if self.as_bits:
                    layer, bit = divmod(kind, _BITS)
                    np.not_equal(self.codes[place, layer] & 1 << bit, 0, out=mask)
                else:
                    np.equal(self.codes[place, 0], kind + 1, out=mask)
        return masks

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, MaskArray) for out in options.get("out", ())):
            raise DicomprepError("These masks can't be changed in place. Make an array first: np.asarray(masks).")
        arrays = (np.asarray(given) if isinstance(given, MaskArray) else given for given in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        array = np.asarray(self)
        array.flags.writeable = False  # or `fill` would change nothing without a word
        return getattr(array, name)
