"""Views: observations that cost a few bytes. RL libraries pass them around as vectors of numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine import devices
from dicomprep.engine.integers import as_int16
from dicomprep.errors import DicomprepError, ErasedError, SettingError
from dicomprep.recipe import differences
from dicomprep.replay.marks import caches_of
from dicomprep.space.boxes import as_boxes, as_floats
from dicomprep.space.volume_views import POSE, check_poses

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


def split_vectors(vectors: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.float64]]:
    """Check views that are given as (..., 5 or 16) numbers.

    Returns:
        Their first numbers, their rows, and their boxes or poses.
    """
    values = as_floats(vectors)
    if values.shape[-1:] not in ((5,), (1 + POSE,)) or not (np.abs(values[..., 0]) < 2**31).all():
        shown = f"{values.tolist()!r:.200}" if values.size <= 1 + POSE else f"an array of shape {values.shape}"
        raise SettingError(f"As numbers, a view is a row and 4 or {POSE} more, not {shown}.")
    firsts = values[..., 0]
    numbers = values[..., 1:]
    if numbers.shape[-1] == POSE:
        check_poses(numbers.reshape(-1, POSE))
    else:
        as_boxes(numbers.reshape(-1, 4), firsts.size)
    return firsts, np.floor(firsts).astype(np.int64), numbers


def render_or_blank(
    cache: Cache, rows: NDArray[np.int64], stacks: bool, render: Callable[[NDArray[np.int64]], Tensor]
) -> Tensor:
    """Render the views of some samples. One that would show an erased row is all zeros.

    A policy has to be given something for the rest of its episode, and for steps that another library's buffer keeps.

    Args:
        cache: That the views point into.
        rows: (B, K): the rows of each sample's history.
        stacks: Whether a view shows other rows of its stack too.
        render: Makes the batch, given such rows.
    """
    is_erased = cache.is_erased(rows, stacks, lately=True)
    if not is_erased.any():
        return render(rows)
    is_blank = np.logical_or.reduce(is_erased, axis=1)
    stand_in = rows[~is_blank].flat[0] if not is_blank.all() else _any_row_left(cache, stacks)
    images = render(np.where(is_blank[:, None], stand_in, rows))
    as_int16(images)[np.flatnonzero(is_blank).tolist()] = 0
    return images


def _any_row_left(cache: Cache, stacks: bool) -> int:
    """A row that can be rendered in place of erased ones: with `stacks`, one of the longest stack without holes."""
    left = cache.rows[~cache.is_erased(cache.rows, stacks, lately=True)]
    if not left.size:
        raise ErasedError(f"All rows were erased from {cache.path}.")
    if not stacks:
        return int(left[0])
    index = cache.stack_index
    lengths = np.array([len(stack.gaps) * (not stack.holes) for stack in index.stacks])
    return int(left[lengths[index.number[left]].argmax()])


def are_erased(firsts: NDArray[np.floating], default_cache: Cache | None, stacks: bool = False) -> NDArray[np.bool_]:
    """Which views show an erased row, given their first numbers. An unmarked view belongs to `default_cache`."""
    caches, places = caches_of(firsts, default_cache)
    erased = np.zeros(firsts.shape, bool)
    for place, cache in enumerate(caches):
        is_its = (places == place) & (firsts >= 0) & (firsts < len(cache))
        erased[is_its] = cache.is_erased(firsts[is_its].astype(np.int64), stacks, lately=True)
    return erased


def render_vectors(
    maker: BatchMaker, cache: Cache, vectors: ArrayLike, size: tuple[int, ...], warp: Warp | None
) -> Tensor:
    """Check and render (B, K, 5 or 16) views as their spaces encode them. Without a warp, nothing is augmented.

    Each is rendered from the cache whose mark it has, and one without a mark from `cache`. An erased row is blank.
    """
    devices.refuse_capture("Rendering views", "Render them outside the graph, and copy them into the graph's input.")
    firsts, rows, numbers = split_vectors(vectors)
    caches, places = caches_of(firsts, cache)
    if (places != places[:, :1]).any():
        raise SettingError("The frames of one observation's history are views of different caches.")
    parts = []
    shows_stacks = numbers.shape[-1] == POSE or bool(maker.slices)
    for place in np.unique(places).tolist():
        source = caches[place]
        samples = np.flatnonzero(places[:, 0] == place)
        _check_alike(source, cache)
        maker.check_recipe(source.recipe)
        source_warp = warp and warp.take(samples)
        render = partial(maker.views, source, numbers=numbers[samples], size=size, warp=source_warp)
        parts.append(render_or_blank(source, source.check_rows_of_views(rows[samples]), shows_stacks, render))
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(places[:, 0], kind="stable")
    return torch.cat(parts)[np.argsort(order)]


def _check_alike(other: Cache, expected: Cache) -> None:
    """Raise if another cache's planes would look different to a network, whatever the size of its views."""
    if other.recipe != expected.recipe:
        settings = expected.recipe.to_dict()
        if any(value != settings[name] for name, value in other.recipe.to_dict().items() if name not in _UNSEEN):
            raise DicomprepError(
                f"The views are of {other.path}, which was made with another recipe than {expected.path}: "
                f"{differences(other.recipe, expected.recipe)}. Ingest it with the same one."
            )
