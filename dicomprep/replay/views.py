"""Views: observations that cost a few bytes. RL libraries pass them around as vectors of numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError, whole
from dicomprep.recipe import differences
from dicomprep.replay.marks import caches_of, marked_rows
from dicomprep.space.boxes import as_boxes, as_floats
from dicomprep.space.views import CENTRE, POSE, ROTATION, SPACING, VolumeView, as_poses, check_poses

_EXACT_ROWS = 1 << 24  # in float32
#: The settings of a recipe that change only how exact a view is.
_UNSEEN = ("size", "dtype", "decode", "filter")


class View(NamedTuple):
    """A box in one plane of a cache: an observation that costs a few bytes.

    Attributes:
        row: The plane's row.
        box: (x0, y0, x1, y1) in plane pixels; by default all of the plane. It may be fractional, and may reach
            past the edge, where pixels are 0.

    Examples:
        >>> first, second = ct.stacks()[0].rows[:2]
        >>> dp.View(first, (40, 30, 140, 130)).step(ct, +1) == dp.View(second, (40, 30, 140, 130))
        True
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
        return View(
            int(cache.stack_index.aligned_neighbours(cache.check_rows(self.row), np.array([slices]))[0]), self.box
        )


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


def render_vectors(
    maker: BatchMaker, cache: Cache, vectors: ArrayLike, size: tuple[int, ...], warp: Warp | None
) -> Tensor:
    """Check and render (B, K, 5 or 16) views as `to_vector` gives them. Without a warp, nothing is augmented.

    Each is rendered from the cache whose mark it has, and one without a mark from `cache`.
    """
    values = as_floats(vectors)
    if values.shape[-1] not in (5, 1 + POSE) or not np.isfinite(values[..., 0]).all():
        raise SettingError(f"As numbers, a view is a row and 4 or {POSE} more. These have shape {values.shape}.")
    rows = np.floor(values[..., 0]).astype(np.int64)
    numbers = values[..., 1:]
    if numbers.shape[-1] == POSE:
        check_poses(numbers.reshape(-1, POSE))
    else:
        as_boxes(numbers.reshape(-1, 4), rows.size)
    caches, places = caches_of(values[..., 0], cache)
    if (places != places[:, :1]).any():
        raise SettingError("The frames of one observation's history are views of different caches.")
    parts = []
    for place in np.unique(places).tolist():
        source = caches[place]
        samples = np.flatnonzero(places[:, 0] == place)
        _check_alike(source, cache)
        maker.check_recipe(source.recipe)
        own_warp = warp and warp.take(samples)
        parts.append(maker.views(source, source.check_rows(rows[samples]), numbers[samples], size, own_warp))
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(places[:, 0], kind="stable")
    return torch.cat(parts)[np.argsort(order)]


def _check_alike(other: Cache, own: Cache) -> None:
    """Raise if another cache's planes would look different to a network, whatever the size of its views."""
    if other.recipe != own.recipe:
        settings = own.recipe.to_dict()
        if any(value != settings[name] for name, value in other.recipe.to_dict().items() if name not in _UNSEEN):
            raise DicomprepError(
                f"The views are of {other.path}, which was made with another recipe than {own.path}: "
                f"{differences(other.recipe, own.recipe)}. Ingest it with the same one."
            )
