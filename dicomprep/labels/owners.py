"""Who owns each row of a split, and which owners identical planes tie together."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from dicomprep.arrays import Rows
from dicomprep.cache.parquet import has_flag, integers
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError

NOBODY = -1
_MOST_SHARERS = 10  # a plane that more have, and that is not among the rows to split, is a logo or a form


class Owners:
    """The patients of a whole cache, or its other groups. Those of the rows to split are numbered first.

    Args:
        cache: The cache.
        rows: The rows to split.
        ids: For each row of the cache, its owner's ID or None.
        by: What those IDs are.
        pairs: Rows that count as one plane, such as near-copies.

    Attributes:
        ids: The ID of each owner.
        of_row: The owner of each row, or `NOBODY`.
        is_telling: For each row, whether its plane says who it is of. A blank one doesn't.
        shared: For each plane that several owners have, its rows.
    """

    def __init__(self, cache: Cache, rows: Rows, ids: Sequence[object], by: str, pairs: Iterable[Rows] = ()) -> None:
        self.by = by
        live = np.flatnonzero(cache.has_pixels())
        self.ids = [
            name for name in dict.fromkeys(ids[row] for row in [*rows.tolist(), *live.tolist()]) if name is not None
        ]
        numbers = {name: number for number, name in enumerate(self.ids)}
        self.of_row = np.full(len(cache), NOBODY)
        self.of_row[live] = [numbers.get(ids[row], NOBODY) for row in live.tolist()]
        self.is_telling = (self.of_row != NOBODY) & ~has_flag(cache.columns("flags")[0], "blank")
        self.shared: list[Rows] = []
        is_chosen = np.isin(np.arange(len(cache)), rows)
        for alike in self._shared_planes(cache):
            if len(set(self.of_row[alike].tolist())) > _MOST_SHARERS and not is_chosen[alike].any():
                self.is_telling[alike] = False
            else:
                self.shared.append(alike)
        self.shared += [pair for pair in pairs if (self.of_row[pair] != NOBODY).all()]

    def _shared_planes(self, cache: Cache) -> Iterator[Rows]:
        """The rows of each plane that several owners have, or had before a file was revised."""
        rows = np.flatnonzero(self.is_telling)
        first = cache.identities(rows)
        present = integers(cache.columns("checksum")[0])[rows]
        planes = np.concatenate([first, present[present != first]])
        order = np.argsort(planes, kind="stable")
        planes = planes[order]
        rows = np.concatenate([rows, rows[present != first]])[order]
        owners = self.of_row[rows]
        for plane in np.unique(planes[1:][(planes[1:] == planes[:-1]) & (owners[1:] != owners[:-1])]):
            yield rows[planes.searchsorted(plane) : planes.searchsorted(plane, "right")]

    @cached_property
    def leaders(self) -> Rows:
        """For each owner, the first of all that it is tied to, also through others."""
        leaders = np.arange(len(self.ids))

        def find(owner: int) -> int:
            while leaders[owner] != owner:
                leaders[owner] = leaders[leaders[owner]]
                owner = leaders[owner]
            return owner

        for rows in self.shared:
            found = [find(owner) for owner in self.of_row[rows].tolist()]
            leaders[found] = min(found)
        for owner in np.flatnonzero(leaders != np.arange(len(leaders))).tolist():
            leaders[owner] = find(owner)
        return leaders

    def check_enough(self, rows: Rows, parts: int) -> None:
        """Raise unless some rows fall into as many groups as there are parts."""
        owners = np.unique(self.of_row[rows])
        if len(owners) < parts:
            problem = (
                f"is {str(self.ids[0])!r} for all rows alike" if len(owners) == 1 else f"has only {len(owners)} values"
            )
            raise DicomprepError(
                f"Can't split into {parts} parts: {self.by} {problem}. If an anonymiser did that, group by another "
                "column, such as by='study_uid'."
            )
        if len(np.unique(self.leaders[owners])) < parts:
            first, *_, last = max(self.shared, key=len)
            raise DicomprepError(
                f"Can't split into {parts} parts: identical planes or near-copies, such as rows {first} and {last}, "
                "tie too many patients together. Give together= fewer pairs, or if they show no patient, erase them."
            )
