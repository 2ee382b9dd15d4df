"""What masks and boxes share: the rows that they annotate, and a way to know their cache again."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError


class Annotated(ABC):
    """Annotations on the planes of some rows. A row that was annotated as empty is among `rows`."""

    def __init__(self, names: list[str], images: RowIdentities) -> None:
        self.names = names  #: of the classes
        self.rows = images.rows.astype(np.int64)  #: the annotated rows, rising
        self._images = images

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
        if problem := self._images.mismatch(cache):
            kind = type(self).__name__.lower()
            raise SettingError(
                f"These {kind} were joined to another cache than {cache.path}: {problem}. Join them to it."
            )

    def _images_on(self, cache: Cache) -> RowIdentities:
        """The annotated rows that a cache still has, as it knows them. Raises if it is another cache."""
        self.check_cache(cache)
        return RowIdentities.of_frames(cache, self.rows[~cache.is_erased(self.rows)], drawn=True)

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
