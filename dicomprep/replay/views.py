"""Observations that cost a few bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError, whole
from dicomprep.replay.marks import marked_rows
from dicomprep.space.boxes import as_floats
from dicomprep.space.views import CENTRE, POSE, ROTATION, SPACING, VolumeView, as_poses

_EXACT_ROWS = 1 << 24  # in float32


class View(NamedTuple):
    """A box in one plane of a cache: an observation that costs a few bytes.

    Attributes:
        row: The plane's row.
        box: (x0, y0, x1, y1) in plane pixels; by default all of the plane. It may be fractional, and may reach
            past the edge, where pixels are 0.

    Examples:
        >>> dp.View(7, (100, 80, 356, 336)).step(cache, +1)
    """

    row: int
    box: Sequence[float] | None = None

    def step(self, cache: Cache, slices: int = 1) -> "View":
        """The same box in a neighbouring slice of the stack. It stops at the stack's ends.

        Args:
            cache: The cache that the view points into.
            slices: How many slices to go up, or down if negative.
        """
        if np.asarray(slices).dtype.kind not in "iu" or np.ndim(slices):
            raise SettingError(f"slices must be a whole number, not {slices!r}.")
        return View(int(cache.snapshot.aligned_neighbours(cache.check_rows(self.row), np.array([slices]))[0]), self.box)


def to_vector(view: View | VolumeView, cache: Cache) -> NDArray[np.float32]:
    """A view as numbers: its row with the cache's mark, and then its box, or else its centre, spacing and rotation."""
    numbers: Sequence[float]
    if isinstance(view, View):
        numbers = (0, 0, *cache.recipe.shape[::-1]) if view.box is None else view.box
    else:
        (numbers,) = as_poses(view)[1]
    row = whole("A view's row", view.row, 0)
    if row > _EXACT_ROWS:
        raise SettingError(f"As numbers, views can name rows up to {_EXACT_ROWS:,}, not {view.row}.")
    if not cache.has_row(row):
        cache.check_rows(row)
    return np.array([marked_rows(cache)[row], *numbers], np.float32)


def from_vector(vector: ArrayLike) -> View | VolumeView:
    """The view that `to_vector` gave these numbers for."""
    values = as_floats(vector)
    if values.shape not in ((5,), (1 + POSE,)) or not np.isfinite(values[0]):
        raise SettingError(f"As numbers, a view is a row and 4 or {POSE} more, not {values.tolist()!r:.200}.")
    row = math.floor(values[0])
    numbers = values[1:]
    if len(numbers) == 4:
        return View(row, tuple(numbers.tolist()))
    return VolumeView(row, numbers[CENTRE], numbers[SPACING], numbers[ROTATION].reshape(3, 3))
