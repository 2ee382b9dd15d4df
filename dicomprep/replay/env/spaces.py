"""Gymnasium spaces for views. They are boxes of float32, so every vector environment and library can carry them."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, one_of
from dicomprep.replay.marks import check_mark, remember
from dicomprep.replay.observer import Observer
from dicomprep.replay.views import View, from_vector, to_vector
from dicomprep.space import boxes, views
from dicomprep.space.views import VolumeView


class _Space(Box):
    _kind: type

    def __init__(self, cache: Cache | PathLike, low: list[float], high: list[float], seed: int | None) -> None:
        self.cache = as_cache(cache)
        bounds = np.array([[0, *low], [len(self.cache), *high]], np.float32)
        super().__init__(bounds[0], bounds[1], dtype=np.float32, seed=seed)
        remember(self.cache)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        remember(self.cache)

    def __eq__(self, other: object) -> bool:
        """An agent takes the views of any cache, so only their kind counts."""
        return self._kind is other._kind if isinstance(other, _Space) else super().__eq__(other)

    def encode(self, view: View | VolumeView) -> NDArray[np.float32]:
        """Turn a view into an observation of this space.

        Args:
            view: A view of the space's cache.
        """
        if not isinstance(view, self._kind):
            raise SettingError(f"This space holds {self._kind.__name__}s, not {type(view).__name__}.")
        return to_vector(view, self.cache)

    def decode(self, obs: ArrayLike) -> View | VolumeView:
        """Turn an observation of this space back into a view.

        Args:
            obs: What `encode` or an environment gave.
        """
        view = from_vector(obs)
        check_mark(self.cache, boxes.as_floats(obs)[0])
        return view

    def contains(self, x: object) -> bool:
        if not isinstance(x, np.ndarray) or not super().contains(x) or not self.cache.has_row(int(x[0])):
            return False
        try:
            check_mark(self.cache, float(x[0]))
            self._check(x[None, 1:])
        except DicomprepError:
            return False
        return True

    def _check(self, numbers: NDArray[np.float32]) -> None:
        raise NotImplementedError


class ViewSpace(_Space):
    """The views of a cache, as five numbers: the row, and the box. A buffer with that cache takes them as they are.

    `encode` adds a fraction below one half to the row, which tells this cache from others. `int(obs[0])` is the row.

    Args:
        cache: The cache that the views point into.
        seed: The seed of `sample`.

    Examples:
        >>> space = ViewSpace(cache)
        >>> space.decode(space.encode(dp.View(3, (0, 0, 128, 128))))
        View(row=3, box=(0.0, 0.0, 128.0, 128.0))
    """

    _kind = View

    def __init__(self, cache: Cache | PathLike, seed: int | None = None) -> None:
        super().__init__(cache, [-boxes.FARTHEST] * 4, [boxes.FARTHEST] * 4, seed)

    def sample(self, mask: None = None, probability: None = None) -> NDArray[np.float32]:
        """Draw a box in a random plane."""
        extent = np.array(self.cache.recipe.shape[::-1])
        corner = self.np_random.uniform(0, extent / 2)
        return self.encode(View(int(self.np_random.choice(self.cache.rows)), (*corner, *corner + extent / 2)))

    def _check(self, numbers: NDArray[np.float32]) -> None:
        boxes.as_boxes(numbers, 1)


class VolumeViewSpace(_Space):
    """The volume views of a cache, as 16 numbers: the row, the centre, the spacing, and the rotation row by row.

    As in a `ViewSpace`, the row has a fraction that tells this cache from others.

    Args:
        cache: The cache that the views point into.
        seed: The seed of `sample`.

    Examples:
        >>> VolumeViewSpace(ct).encode(dp.VolumeView(6, (0, -10, 35), spacing=2)).shape
        (16,)
    """

    _kind = VolumeView

    def __init__(self, cache: Cache | PathLike, seed: int | None = None) -> None:
        far = views.FARTHEST
        super().__init__(cache, [-far] * 3 + [0] * 3 + [-1.01] * 9, [far] * 6 + [1.01] * 9, seed)

    def sample(self, mask: None = None, probability: None = None) -> NDArray[np.float32]:
        """Draw a view at a random point of a random volume."""
        stacks = [
            stack for stack in self.cache.stack_index.stacks if stack.gaps and self.cache.is_placed(stack.rows[0])
        ]
        if not stacks:
            raise DicomprepError(f"{self.cache.path} holds no stack with patient coordinates.")
        row = int(self.np_random.choice(stacks[self.np_random.integers(len(stacks))].rows))
        return self.encode(
            VolumeView(row, self.cache.to_patient(row, self.np_random.uniform(0, self.cache.recipe.shape[::-1])))
        )

    def _check(self, numbers: NDArray[np.float32]) -> None:
        views.check_poses(numbers)


def random_place(cache: Cache, rows: NDArray[np.int64], rng: np.random.Generator) -> int:
    """A place among an environment's rows, other than those that were erased since it was made."""
    places = np.flatnonzero(~cache.is_erased(rows))
    if not places.size:
        raise DicomprepError(f"All rows of this environment were erased from {cache.path}.")
    return int(places[rng.integers(len(places))])


def numbers_in_view(space: Space) -> int | None:
    """How many numbers each view of a space has, or None if it holds no views.

    Stacking frames makes a plain box of a view's space, so its kind is told by the bounds, which are kept.
    """
    if isinstance(space, Box) and space.dtype == np.float32:
        for numbers, bound, bounded in ((5, boxes.FARTHEST, 4), (1 + views.POSE, views.FARTHEST, 3)):
            if space.low.size and (space.low == -bound).sum() * numbers == bounded * space.low.size:
                return numbers
    return None


def have_same_form(one: Space | None, other: Space) -> bool:
    """Whether two spaces are equal, but for the caches of their views."""
    if isinstance(one, Dict) and isinstance(other, Dict):
        return one.keys() == other.keys() and all(have_same_form(one[key], other[key]) for key in one.spaces)
    if one is not None and numbers_in_view(one):
        return one.shape == other.shape and numbers_in_view(one) == numbers_in_view(other)
    return one == other


class Camera:
    """Gives a view as (1, *size) integer "pixels", or as the numbers of its space of "views"."""

    def __init__(self, cache: Cache, size: tuple[int, ...], observe: str, views: ViewSpace | VolumeViewSpace) -> None:
        self._views = views if one_of("observe", observe, ("pixels", "views")) == "views" else None
        self._observer = Observer(cache, None, size)
        dtype = np.dtype(cache.recipe.dtype)
        self.space = views if self._views is not None else Box(0, np.iinfo(dtype).max, (1, *size), dtype.type)

    def __call__(self, view: View | VolumeView) -> NDArray:
        return self.pixels(view) if self._views is None else self._views.encode(view)

    def pixels(self, view: View | VolumeView) -> NDArray[np.unsignedinteger]:
        return self._observer(view).cpu().numpy()
