"""An observation that costs a few bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from dicomprep.cache.reader import Cache


class View(NamedTuple):
    """A row of a cache, and a box (x0, y0, x1, y1) in its plane; by default all of it.

    The box may be fractional, and may reach past the edge, where pixels are 0.

    >>> dp.View(7, (100, 80, 356, 336)).step(cache, +1)
    """

    row: int
    box: Sequence[float] | None = None

    def step(self, cache: Cache, slices: int = 1) -> "View":
        """The same box in a neighbouring slice of the stack. It stops at the stack's ends."""
        return View(int(cache.neighbours(self.row, [slices])[0]), self.box)
