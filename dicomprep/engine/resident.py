"""A cache whose planes are kept on a device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.store import ShardStore
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, as_device, check_room
from dicomprep.engine.integers import storage_dtype
from dicomprep.engine.transfer import gather
from dicomprep.errors import ErasedError, RowError
from dicomprep.pixels.planes import Planes
from dicomprep.recipe import Recipe
from dicomprep.text import count

_CHUNK_BYTES = 64 << 20
_ALTERNATIVES = (
    "Keep fewer with rows=, ingest at a smaller size, or pass the cache itself (to a Loader, with keep='disk'), "
    "whose planes then go to the device batch by batch."
)


class Resident(Cache):
    """A copy of a cache's planes on a device. It stands wherever a cache does, with the same row numbers.

    Args:
        cache: A cache, or its folder.
        device: Such as "cuda", or "cpu" for RAM.
        rows: The rows to keep; by default all. Using any other is an error. Erased ones are passed over.

    Examples:
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> planes = dp.Resident(cache, device)
        >>> dp.BatchTransform().to(device).gather(planes, [0, 5, 9]).shape
        torch.Size([3, 3, 224, 224])
    """

    def __init__(self, cache: Cache | PathLike, device: torch.device | str, rows: ArrayLike | None = None) -> None:
        super().__init__(cache)
        self.device = as_device(device)
        self._chosen = None if rows is None else np.unique(self.check_range(rows))
        self._copy_planes()

    def refresh(self) -> None:
        """See what has been committed since, and copy the planes again."""
        super().refresh()
        self._keep(np.empty(0, np.int64))  # freed first, so that old and new need not fit together
        self._copy_planes()

    def _copy_planes(self) -> None:
        rows = super().rows if self._chosen is None else self._chosen
        self._keep(super().check_rows(rows[~self.is_erased(rows)]))

    def _keep(self, rows: NDArray[np.int64]) -> None:
        self._kept = _KeptPlanes(super().store, self.recipe, len(self), rows, self.device)

    @property
    def store(self) -> ShardStore:
        """The planes on the device."""
        return self._kept

    def __reduce__(self) -> tuple[Callable, tuple]:
        return Resident, (self.reopened(), str(self.device), self._chosen)

    def __repr__(self) -> str:
        return f"Resident({str(self.path)!r}, {len(self.rows):,} of {count(len(self), 'row')} on {self.device})"

    @property
    def rows(self) -> NDArray[np.int64]:
        """The rows that are on the device."""
        return np.flatnonzero(self._kept.addresses)

    def has_row(self, row: int) -> bool:
        return 0 <= row < len(self._kept.addresses) and self._kept.addresses.item(row) != 0

    def check_rows(self, rows: ArrayLike) -> NDArray[np.int64]:
        checked = super().check_rows(rows)
        self._kept.locate(checked)
        return checked

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        return self._kept.locate(numbers)


class _KeptPlanes:
    """The shard store of a `Resident`: one tensor of planes. Which rows are lost, it asks the store that they are from.

    Attributes:
        addresses: Of each row's plane, or 0.
    """

    def __init__(
        self, source: ShardStore, recipe: Recipe, length: int, rows: NDArray[np.int64], device: torch.device
    ) -> None:
        self._source = source
        size = plane_bytes(recipe)
        check_room(len(rows) * size, device, f"Keeping {count(len(rows), 'plane')}", _ALTERNATIVES)
        with torch.inference_mode(False):
            planes = torch.empty((len(rows), *recipe.shape), dtype=storage_dtype(recipe.itemsize), device=device)
        step = max(1, _CHUNK_BYTES // size)
        for start in range(0, len(rows), step):
            # A blocking copy, so that any stream may read the planes afterwards.
            planes[start : start + step] = gather(source.locate(rows[start : start + step]), CPU)
        self.addresses = np.zeros(length, np.int64)
        self.addresses[rows] = planes.data_ptr() + np.arange(len(rows)) * size
        self._device = device
        self._about = recipe.shape, recipe.itemsize, (planes,), device == CPU

    def locate(self, rows: NDArray[np.int64]) -> Planes:
        addresses = self.addresses[rows]
        if not addresses.all():
            missing = rows[addresses == 0][0]
            if self.lost(lately=True)[missing]:
                raise ErasedError(f"Row {missing} was erased, so it is not kept on {self._device}.")
            raise RowError(
                f"Row {missing} is not among the rows that are kept on {self._device}. "
                "Add it to rows=; `slices` and volumes need a row's neighbours too."
            )
        return Planes(addresses, *self._about)

    def lost(self, lately: bool) -> NDArray[np.bool_]:
        return self._source.lost(lately)

    def layout(self) -> None:
        return None
