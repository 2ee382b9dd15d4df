"""The planes of a batch, named without being copied: by their addresses in RAM, or their places in a tensor.

Both kinds have `counts`, which is (samples, planes in each).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dicomprep.cache.reader import Cache
from dicomprep.engine.backends import cpu
from dicomprep.errors import SettingError


def as_integers(batch: Any, name: str = "The batch") -> np.ndarray | torch.Tensor:
    """A contiguous uint8 or uint16 array, or such a tensor if it is on a device."""
    if isinstance(batch, torch.Tensor):
        if batch.dtype not in (torch.uint8, torch.uint16):
            raise wrong_dtype(name, batch.dtype)
        if batch.device.type != "cpu":
            return batch if batch.is_contiguous() else to_words(batch).contiguous().view(batch.dtype)
        batch = batch.numpy()
    try:
        batch = np.asarray(batch)
    except ValueError as error:
        raise SettingError(f"{name} must be one array of uint8 or uint16; its parts differ in shape.") from error
    if batch.dtype.kind != "u" or batch.itemsize > 2:
        raise wrong_dtype(name, batch.dtype)
    if batch.flags.c_contiguous and batch.dtype.isnative:
        return batch
    return np.ascontiguousarray(batch, batch.dtype.newbyteorder("="))


def wrong_dtype(name: str, dtype: object) -> SettingError:
    return SettingError(
        f"{name} must be uint8 or uint16, not {dtype}: only then is its scale known. "
        "Pass planes as the cache or dp.preprocess gives them."
    )


def to_words(planes: torch.Tensor) -> torch.Tensor:
    """torch can't index or compute with uint16, so its bits travel as int16."""
    return planes.view(torch.int16) if planes.dtype == torch.uint16 else planes


def from_words(words: torch.Tensor) -> torch.Tensor:
    return words.view(torch.uint16) if words.dtype == torch.int16 else words


def word_dtype(itemsize: int) -> torch.dtype:
    return torch.uint8 if itemsize == 1 else torch.int16


@dataclass
class HostPlanes:
    addresses: np.ndarray
    shape: tuple[int, ...]
    itemsize: int
    owner: object  # keeps the memory alive

    @property
    def counts(self) -> tuple[int, ...]:
        return self.addresses.shape

    def gather(self, pinned: bool = False) -> torch.Tensor:
        """A copy, as words of shape (*counts, H, W)."""
        if not pinned:
            return to_words(self.integers(flat=False))
        words = torch.empty((*self.counts, *self.shape), dtype=word_dtype(self.itemsize), pin_memory=True)
        cpu.copy_planes(self.addresses, words.numpy())
        return words

    def integers(self, flat: bool) -> torch.Tensor:
        """A copy as uint8 or uint16; if `flat`, without the axis of the one plane in each sample."""
        planes = np.empty(self.addresses.shape[: 2 - flat] + self.shape, np.uint8 if self.itemsize == 1 else np.uint16)
        cpu.copy_planes(self.addresses, planes)
        return torch.from_numpy(planes)

    def to(self, device: torch.device) -> "TensorPlanes":
        # torch's allocator hands pinned memory out again only once the copy that reads it has finished.
        cuda = device.type == "cuda"
        return TensorPlanes.of(self.gather(pinned=cuda).to(device, non_blocking=cuda))


@dataclass
class TensorPlanes:
    pool: torch.Tensor  # (N, H, W) words
    counts: tuple[int, ...]
    places: torch.Tensor | None = None  # in the pool, flat; None if the pool is the batch

    @classmethod
    def of(cls, words: torch.Tensor) -> "TensorPlanes":
        """From (B, S, H, W)."""
        return cls(words.flatten(0, 1), tuple(words.shape[:2]))

    @classmethod
    def at(cls, pool: torch.Tensor, places: np.ndarray) -> "TensorPlanes":
        return cls(pool, places.shape, upload(places.astype(np.int64).ravel(), pool.device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pool.shape[1:])

    @property
    def itemsize(self) -> int:
        return self.pool.element_size()

    def gather(self) -> torch.Tensor:
        words = self.pool if self.places is None else self.pool.index_select(0, self.places)
        return words.unflatten(0, self.counts)

    def integers(self, flat: bool) -> torch.Tensor:
        return from_words(self.gather()[:, 0] if flat else self.gather())

    def to(self, device: torch.device) -> "TensorPlanes":
        return self if self.pool.device == device else TensorPlanes.of(self.gather().to(device))


Planes = HostPlanes | TensorPlanes


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A small array on the device, without making the caller wait for the device."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def of_batch(batch: Any) -> Planes:
    """From a (B, H, W) or (B, C, H, W) array or tensor."""
    batch = as_integers(batch)
    if batch.ndim not in (3, 4) or 0 in batch.shape[1:]:
        raise SettingError(
            f"The batch must have shape (B, H, W) or (B, C, H, W), not {tuple(batch.shape)}. "
            "For one plane, pass plane[None]."
        )
    counts = len(batch), 1 if batch.ndim == 3 else batch.shape[1]
    if isinstance(batch, torch.Tensor):
        return TensorPlanes(to_words(batch if batch.ndim == 3 else batch.flatten(0, 1)), counts)
    return in_array(batch, np.arange(counts[0] * counts[1]).reshape(counts), batch.shape[-2:])


def in_array(array: np.ndarray, places: np.ndarray, shape: tuple[int, ...]) -> HostPlanes:
    """Planes by their places in a contiguous array."""
    return HostPlanes(array.ctypes.data + places * (shape[0] * shape[1] * array.itemsize), shape, array.itemsize, array)


def in_cache(cache: Cache, rows: np.ndarray) -> HostPlanes:
    """The planes of (B, S) rows, where they lie in the mapped shards."""
    snapshot = cache._snapshot
    recipe = cache.recipe
    return HostPlanes(snapshot.addresses(cache._check(rows)), recipe.shape, np.dtype(recipe.dtype).itemsize, snapshot)
