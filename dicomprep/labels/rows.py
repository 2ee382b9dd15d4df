"""What masks and boxes share: the rows that they annotate, and a way to know their cache again."""

from abc import ABC, abstractmethod
from typing import Self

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
        self.images = images  # so that another cache is refused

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
        if problem := self.images.mismatch(cache):
            kind = type(self).__name__.lower()
            raise SettingError(
                f"These {kind} were joined to another cache than {cache.path}: {problem}. Join them to it."
            )

    @abstractmethod
    def moved_to(self, cache: Cache, rows: NDArray[np.int64]) -> Self:
        """The same annotations on other rows of a cache: one for each of `self.rows`, or -1 to drop it."""

    @abstractmethod
    def classes_in_use(self) -> NDArray[np.bool_]:
        """For each class, whether any row has it."""

    def _on(self, cache: Cache) -> Self:
        """Without the rows that a cache no longer has. Raises if it is another cache."""
        self.check_cache(cache)
        return self.moved_to(cache, np.where(cache.is_erased(self.rows), -1, self.rows))

    def _order_on(self, rows: NDArray[np.int64], owners: NDArray[np.int64]) -> tuple[NDArray, NDArray]:
        """The places of the boxes or pieces that `moved_to` keeps, in their new order, and their new rows."""
        moved = rows[np.searchsorted(self.rows, owners)]
        order = np.argsort(moved, kind="stable")
        order = order[moved[order] >= 0]
        return order, moved[order]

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
