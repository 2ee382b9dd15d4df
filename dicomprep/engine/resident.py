"""A cache whose planes are kept on a device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, as_device, check_room
from dicomprep.engine.integers import storage_dtype
from dicomprep.engine.transfer import gather
from dicomprep.errors import RowError
from dicomprep.pixels.planes import Planes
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
        rows: The rows to keep; by default all. Using any other is an error.

    Examples:
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> planes = dp.Resident(cache, device)
        >>> dp.BatchTransform().to(device).gather(planes, [0, 5, 9]).shape
        torch.Size([3, 3, 224, 224])
    """

    _planes: torch.Tensor

    def __init__(self, cache: Cache | PathLike, device: torch.device | str, rows: ArrayLike | None = None) -> None:
        cache = as_cache(cache)
        self.share_commit(cache)
        self.device = as_device(device)
        self._chosen = None if rows is None else np.unique(super().check_rows(rows))
        self._copy_planes()

    def refresh(self) -> None:
        """See what has been committed since, and copy the planes again."""
        super().refresh()
        self._addresses = np.zeros(len(self), np.int64)  # freed first, so that old and new need not fit together
        self._planes = self._planes.new_empty(0)
        self._copy_planes()

    def _copy_planes(self) -> None:
        rows = super().rows if self._chosen is None else super().check_rows(self._chosen)
        size = plane_bytes(self.recipe)
        check_room(len(rows) * size, self.device, f"Keeping {count(len(rows), 'plane')}", _ALTERNATIVES)
        dtype = storage_dtype(self.recipe.itemsize)
        with torch.inference_mode(False):
            self._planes = torch.empty((len(rows), *self.recipe.shape), dtype=dtype, device=self.device)
        step = max(1, _CHUNK_BYTES // size)
        for start in range(0, len(rows), step):
            # A blocking copy, so that any stream may read the planes afterwards.
            self._planes[start : start + step] = gather(super().locate(rows[start : start + step]), CPU)
        self._addresses = np.zeros(len(self), np.int64)
        self._addresses[rows] = self._planes.data_ptr() + np.arange(len(rows)) * size

    def __reduce__(self) -> tuple[Callable, tuple]:
        return Resident, (self.reopened(), str(self.device), self._chosen)

    def __repr__(self) -> str:
        return f"Resident({str(self.path)!r}, {len(self._planes):,} of {count(len(self), 'row')} on {self.device})"

    @property
    def rows(self) -> NDArray[np.int64]:
        """The rows that are on the device."""
        return np.flatnonzero(self._addresses)

    def has_row(self, row: int) -> bool:
        return 0 <= row < len(self._addresses) and self._addresses.item(row) != 0

    def check_rows(self, rows: ArrayLike) -> NDArray[np.int64]:
        checked = super().check_rows(rows)
        self.locate(checked)
        return checked

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        addresses = self._addresses[numbers]
        if not addresses.all():
            raise RowError(
                f"Row {numbers[addresses == 0][0]} is not among the rows that are kept on {self.device}. "
                "Add it to rows=; `slices` and volumes need a row's neighbours too."
            )
        return Planes(addresses, self.recipe.shape, self.recipe.itemsize, (self._planes,), self.device == CPU)
