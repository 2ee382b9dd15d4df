"""The rules of the search for a target, for any number of episodes side by side."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.checks import whole, within
from dicomprep.errors import SettingError
from dicomprep.jit import kernel
from dicomprep.labels.boxes import Boxes
from dicomprep.replay.env.spaces import check_not_erased, random_places
from dicomprep.space.boxes import as_boxes

#: How each action moves the box's centre, as a share of its size, and scales it.
ACTIONS = {
    "left": (-0.2, 0, 1),
    "right": (0.2, 0, 1),
    "up": (0, -0.2, 1),
    "down": (0, 0.2, 1),
    "zoom in": (0, 0, 0.75),
    "zoom out": (0, 0, 1 / 0.75),
}
#: How the actions of `aspect=True` scale its width and height.
_RESHAPES = {"narrower": (0.75, 1), "flatter": (1, 0.75)}
_STOP = "stop"
_SMALLEST = 1 / 64  # of the plane's sides

TargetBoxes = Boxes | Mapping[int, ArrayLike]


class Searches:
    """Episodes in each of which a box begins as a whole plane, and is moved until it fits a target.

    The arguments are those of `FindTargetEnv`, and `count` is the number of episodes.
    """

    def __init__(
        self,
        cache: Cache,
        targets: TargetBoxes | None,
        rows: ArrayLike | None,
        overlap: float,
        max_steps: int,
        aspect: bool,
        stop: bool,
        count: int,
    ) -> None:
        cache.check_not_empty()
        self._cache = cache
        boxes = _boxes_by_row(targets, cache)
        if rows is None:
            rows = cache.rows if targets is None else [row for row, found in boxes.items() if len(found)]
        self.rows = cache.check_rows(rows)
        if self.rows.ndim != 1 or not self.rows.size:
            raise SettingError("There is no image to search: targets needs a box, or rows must be a flat list of rows.")
        each_rows_boxes = [boxes.get(row, np.empty((0, 4))) for row in self.rows.tolist()]
        self._targets = np.concatenate(each_rows_boxes)
        self._starts = np.cumsum([0, *map(len, each_rows_boxes)])  # of each row's targets
        self._is_annotated = np.isin(self.rows, list(boxes))
        self._overlap = within("overlap", overlap, 0, 1)
        self._max_steps = whole("max_steps", max_steps)
        self._extent = np.array(cache.recipe.shape[::-1], np.float64)

        moves = {name: (x, y, zoom, zoom) for name, (x, y, zoom) in ACTIONS.items()}
        moves |= {name: (0, 0, *scales) for name, scales in _RESHAPES.items() if aspect}
        moves |= {_STOP: (0, 0, 1, 1)} if stop else {}
        self.actions = list(moves)
        self._moves = np.array(list(moves.values()), np.float64).reshape(-1, 2, 2)  # each one's shift and scales
        self._stop = self.actions.index(_STOP) if stop else None

        # For each episode:
        self._places = np.zeros(count, np.int64)  # of its image, among `rows`
        self._placings = np.empty((count, 2, 2))  # its box's centre and sides
        self._steps = np.zeros(count, np.int64)
        self._distances = np.empty(count)
        self.boxes = np.empty((count, 4))
        self.ious = np.empty(count)  #: the box's best intersection over union with a target
        self._begin(np.arange(count), self._places)

    @property
    def shown_rows(self) -> NDArray[np.int64]:
        return self.rows[self._places]

    @property
    def have_targets(self) -> NDArray[np.bool_]:
        return self._starts[self._places + 1] > self._starts[self._places]

    @property
    def are_found(self) -> NDArray[np.bool_]:
        return self.have_targets & (self.ious >= self._overlap)

    def targets_of(self, episode: int) -> NDArray[np.float64]:
        place = self._places[episode]
        return self._targets[self._starts[place] : self._starts[place + 1]]

    def begin(self, episodes: NDArray[np.int64], rng: np.random.Generator, rows: Any = None) -> None:
        """Begin some episodes anew: on `rows`, which is one row or one for each of all episodes, or else at random."""
        if rows is None:
            self._begin(episodes, random_places(self._cache, self.rows, rng, len(episodes)))
            return
        if np.shape(rows) not in ((), self._places.shape) or np.asarray(rows).dtype.kind not in "iuf":
            raise SettingError(f"The option row must be a row, or one for each environment, not {rows!r:.100}.")
        chosen = np.broadcast_to(rows, self._places.shape)[episodes]
        order = np.argsort(self.rows, kind="stable")
        places = order.take(np.searchsorted(self.rows, chosen, sorter=order), mode="clip")
        if (lacking := chosen[self.rows[places] != chosen]).size:
            raise SettingError(
                f"Row {lacking[0]} has no target, or is not among the environment's rows. Add it to rows=."
            )
        check_not_erased(self._cache, self.rows[places])
        self._begin(episodes, places)

    def _begin(self, episodes: NDArray[np.int64], places: NDArray[np.int64]) -> None:
        self._places[episodes] = places
        self._placings[episodes] = self._extent / 2, self._extent
        self._steps[episodes] = 0
        self._measure()

    def _measure(self) -> None:
        _measure(self._placings, self._places, self._starts, self._targets, self.boxes, self.ious, self._distances)

    def step(self, actions: NDArray) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
        """Take an action in each episode. Returns their rewards, and whether they are terminated or truncated."""
        is_known = (actions >= 0) & (actions < len(self.actions)) & (actions % 1 == 0)
        if not is_known.all():
            place = int(is_known.argmin())
            whose = f" of environment {place}" * (len(actions) > 1)
            raise SettingError(f"The action{whose} must be from 0 to {len(self.actions) - 1}, not {actions[place]}.")
        before = self._distances.copy()
        _move(self._placings, self._moves[actions.astype(np.int64)], self._extent)
        self._steps += 1
        self._measure()
        found = self.are_found
        terminated = found if self._stop is None else actions == self._stop
        bonus = np.where(found, 1, -1) * (terminated & self._is_annotated[self._places])
        return before - self._distances + bonus, terminated, ~terminated & (self._steps >= self._max_steps)


@kernel()
def _move(placings: NDArray[np.float64], moves: NDArray[np.float64], extent: NDArray[np.float64]) -> None:
    """Shift and scale each box. Its centre stays in the plane, and its sides between the smallest and the plane's."""
    for i in range(len(placings)):
        for axis in range(2):
            centre, side = placings[i, :, axis]
            shift, scale = moves[i, :, axis]
            placings[i, 0, axis] = min(max(centre + side * shift, 0), extent[axis])
            placings[i, 1, axis] = min(max(side * scale, extent[axis] * _SMALLEST), extent[axis])


@kernel(error_model="numpy")
def _measure(
    placings: NDArray[np.float64],
    places: NDArray[np.int64],
    starts: NDArray[np.int64],
    targets: NDArray[np.float64],
    boxes: NDArray[np.float64],
    ious: NDArray[np.float64],
    distances: NDArray[np.float64],
) -> None:
    """Work out each box, its best overlap and its least distance. Both are 0 on an image without a target."""
    for i, place in enumerate(places):
        x, y = placings[i, 0]
        width, height = placings[i, 1]
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        boxes[i] = left, top, right, bottom
        ious[i] = 0
        distances[i] = np.inf if starts[place] < starts[place + 1] else 0
        for x0, y0, x1, y1 in targets[starts[place] : starts[place + 1]]:
            shared = max(min(right, x1) - max(left, x0), 0) * max(min(bottom, y1) - max(top, y0), 0)
            ious[i] = max(ious[i], shared / (width * height + (x1 - x0) * (y1 - y0) - shared))
            distances[i] = min(distances[i], _distance(x, y, width, height, x0, y0, x1, y1))


@njit(inline="always")
def _distance(x: float, y: float, width: float, height: float, x0: float, y0: float, x1: float, y1: float) -> float:
    """How far a box is off a target: in its own sides, plus half the logarithm of how much too large or small it is."""
    off_centre = abs((x0 + x1) / 2 - x) / width + abs((y0 + y1) / 2 - y) / height
    off_size = (abs(math.log(width / (x1 - x0))) + abs(math.log(height / (y1 - y0)))) / 2
    return off_centre + off_size / 2


def _boxes_by_row(targets: TargetBoxes | None, cache: Cache) -> dict[int, NDArray[np.float64]]:
    """The checked (n, 4) boxes of each annotated row."""
    if isinstance(targets, Boxes):
        targets.check_cache(cache)
        rows = targets.rows[~cache.is_erased(targets.rows)]
        targets = dict(zip(rows.tolist(), targets.take(rows), strict=True))
    if not isinstance(targets, Mapping | None):
        raise SettingError(f"targets must come from dp.join_boxes, or be a dict by row, not {type(targets).__name__}.")
    return {
        row: as_boxes(boxes, len(np.atleast_2d(boxes))) if np.size(boxes) else np.empty((0, 4))
        for row, boxes in (targets or {}).items()
    }
