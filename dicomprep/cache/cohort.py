"""Some rows of a cache, in the form of a cache. This is how a command keeps to its `--where` and `--rows`."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dicomprep.cache import tables
from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack


class Cohort(Cache):
    """A cache that lists only some rows. They keep their numbers, and their neighbours can still be read."""

    def __init__(self, cache: Cache, rows: NDArray[np.int64]) -> None:
        self.share_commit(cache)
        self._rows = np.unique(cache.check_rows(rows))

    @property
    def rows(self) -> NDArray[np.int64]:
        return self._rows

    @property
    def skipped(self) -> pa.Table:
        """The files that were dropped as copies of these rows. Other files are of nobody in the cohort."""
        skipped = super().skipped
        return skipped.filter(np.isin(tables.integers(skipped["duplicate_of"], missing=-1), self._rows))

    def records(self, *names: str) -> pa.Table:
        return (self.columns(*names) if names else self.index).take(self._rows)

    def stacks(self) -> list[Stack]:
        return group_rows(self.records(*COLUMNS).to_pylist()).stacks
