"""What masks and boxes share: the rows that they annotate, and a way to know their cache again."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import checksum
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.space import geometry


def fingerprints(cache: Cache, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """For each row, a hash of which frame it is and of where that lies in its plane. The window doesn't count."""
    records = cache.columns("path", "frame", "sop_uid", *geometry.COLUMNS).take(rows).to_pylist()
    traits = (
        (r["path"], r["frame"], r["sop_uid"], geometry.geometry_of(r).columns(), cache.recipe.shape) for r in records
    )
    return np.array([checksum(ascii(own).encode()) for own in traits], np.uint64)


class Annotated(ABC):
    """Annotations on the planes of some rows. A row that was annotated as empty is among `rows`."""

    def __init__(self, names: list[str], rows: NDArray[np.int64], hashes: NDArray[np.uint64]) -> None:
        self.names = names  #: of the classes
        self.rows = rows  #: the annotated rows, rising
        self._fingerprints = hashes

    def __len__(self) -> int:
        return len(self.rows)

    @abstractmethod
    def present(self, rows: ArrayLike) -> NDArray[np.bool_]:
        """Say which classes some rows have, as (rows, classes).

        Args:
            rows: A flat list of annotated rows.
        """

    def check_cache(self, cache: Cache) -> None:
        """Raise unless the annotated rows of a cache show the same frames, at the same places in their planes."""
        wrong = self.rows[self.rows >= len(cache)]
        if not wrong.size:
            wrong = self.rows[fingerprints(cache, self.rows) != self._fingerprints]
        if wrong.size:
            raise SettingError(
                f"These {type(self).__name__.lower()} were joined to another cache: row {wrong[0]} of {cache.path} is "
                "missing, or is another image, or has another size or crop. Join them to it."
            )

    def _places(self, given: ArrayLike) -> NDArray[np.int64]:
        """Where some rows are among `rows`."""
        rows = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"Rows must be whole numbers, not {rows.dtype}.")
        places = np.searchsorted(self.rows, rows).clip(max=len(self) - 1)
        if (lacking := self.rows[places] != rows).any():
            kind = type(self).__name__.lower()
            raise DicomprepError(f"Row {rows[lacking].flat[0]} was never annotated. Keep to `{kind}.rows`.")
        return places
