"""Gymnasium spaces for views. They are boxes of float32, so every vector environment and library can carry them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, whole
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, ErasedError, SettingError
from dicomprep.replay import marks
from dicomprep.replay.observer import Observer
from dicomprep.replay.views import View, split_vectors
from dicomprep.space import boxes, volume_views
from dicomprep.space.volume_views import VolumeView

#: What an environment says besides an observation, and the options of its reset.
StepInfo = dict[str, Any]


class _Space(Box):
    _kind: type

    def __init__(self, cache: Cache | PathLike, low: list[float], high: list[float], seed: int | None) -> None:
        self.cache = as_cache(cache)
        bounds = np.array([[0, *low], [len(self.cache), *high]], np.float32)
        super().__init__(bounds[0], bounds[1], dtype=np.float32, seed=seed)
        self._register()

    def _register(self, earlier_lengths: Iterable[int] = ()) -> None:
        self._marked = self.cache.version_tag, marks.register(self.cache, earlier_lengths)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_marked_lengths": marks.registered_lengths(self.cache)}
        del state["_marked"]
        return state

    def __setstate__(self, state: Any) -> None:
        state = dict(state)
        lengths = state.pop("_marked_lengths", [marks.FIRST_ROWS_ONLY])
        super().__setstate__(state)
        self._register(lengths)

    def __eq__(self, other: object) -> bool:
        """Compare spaces by their kind of view alone, since an agent takes the views of any cache."""
        return self._kind is other._kind if isinstance(other, _Space) else super().__eq__(other)

    def encode(self, view: View | VolumeView) -> NDArray[np.float32]:
        """Turn a view into an observation of this space.

        Args:
            view: A view of the space's cache.
        """
        if not isinstance(view, self._kind):
            raise SettingError(f"This space holds {self._kind.__name__}s, not {type(view).__name__}.")
        row = whole("A view's row", view.row, 0)
        if not self.cache.has_row(row):
            self.cache.check_rows_of_views(row)
        if isinstance(view, VolumeView):
            (numbers,) = volume_views.as_poses(view)[1]
        else:
            numbers = (0, 0, *self.cache.recipe.shape[::-1]) if view.box is None else view.box
        return np.array([self.mark(np.array([row]))[0], *numbers], np.float32)

    def mark(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The first numbers of the views of some rows: each row with a fraction that tells this cache from others.

        Args:
            rows: Rows of the space's cache that have pixels.
        """
        if self._marked[0] is not self.cache.version_tag:  # the cache has been refreshed
            self._register()
        try:
            return self._marked[1][rows]
        except IndexError:
            raise SettingError(
                f"As numbers, views can name rows up to {marks.EXACT_ROWS:,}, not {rows.max()}."
            ) from None

    def decode(self, obs: ArrayLike) -> View | VolumeView:
        """Turn an observation of this space back into a view.

        Args:
            obs: What `encode` or an environment gave.
        """
        firsts, rows, numbers = split_vectors(obs)
        if rows.ndim:
            raise SettingError(f"decode takes one observation, not an array of shape {np.shape(obs)}.")
        marks.check_are_of(self.cache, firsts[None])
        if len(numbers) == 4:
            return View(int(rows), tuple(numbers.tolist()))
        rotation = numbers[volume_views.ROTATION].reshape(3, 3)
        return VolumeView(int(rows), numbers[volume_views.CENTRE], numbers[volume_views.SPACING], rotation)

    def contains(self, x: object) -> bool:
        if not isinstance(x, np.ndarray) or not super().contains(x) or not self.cache.has_row(int(x[0])):
            return False
        try:
            self.decode(x)
        except DicomprepError:
            return False
        return True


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
        far = volume_views.FARTHEST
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


def random_places(
    cache: Cache, rows: NDArray[np.int64], rng: np.random.Generator, count: int, stacks: bool = False
) -> NDArray[np.int64]:
    """Some places among an environment's rows, other than those that were erased since it was made."""
    places = rng.integers(len(rows), size=count)
    if not cache.is_erased(rows[places], stacks, lately=True).any():
        return places
    left = np.flatnonzero(~cache.is_erased(rows, stacks, lately=True))
    if not left.size:
        raise DicomprepError(f"All rows of this environment were erased from {cache.path}.")
    return left[rng.integers(len(left), size=count)]


def check_not_erased(cache: Cache, rows: NDArray[np.int64], stacks: bool = False) -> None:
    """Raise if an episode is to begin on a row that was erased since its environment was made."""
    if (is_erased := cache.is_erased(rows, stacks, lately=True)).any():
        raise ErasedError(f"No episode can begin on row {rows[is_erased][0]}: it was erased from {cache.path}.")


def numbers_in_view(space: Space) -> int | None:
    """How many numbers each view of a space has, or None if it holds no views.

    Stacking frames makes a plain box of a view's space, so its kind is told by the bounds, which are kept.
    """
    if isinstance(space, Box) and space.dtype == np.float32:
        for numbers, bound, bounded in ((5, boxes.FARTHEST, 4), (1 + volume_views.POSE, volume_views.FARTHEST, 3)):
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

    def of_boxes(self, vectors: NDArray[np.float32]) -> NDArray:
        """The observations of (N, 5) views that a `ViewSpace` has encoded."""
        if self._views is not None:
            return vectors
        whole_rows = np.column_stack([np.floor(vectors[:, 0]), vectors[:, 1:]])
        return self._observer.observe_vector(whole_rows).cpu().numpy()[:, None]

    def pixels(self, view: View | VolumeView) -> NDArray[np.unsignedinteger]:
        return self._observer(view).cpu().numpy()
