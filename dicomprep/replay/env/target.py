"""A Gymnasium environment in which an agent moves and zooms a box to find a target."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError, whole, within
from dicomprep.labels.boxes.store import Boxes
from dicomprep.recipe import parse_size
from dicomprep.replay.env import drawing
from dicomprep.replay.env.spaces import Camera, ViewSpace, random_place
from dicomprep.replay.views import View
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

Info = dict[str, Any]
Targets = Boxes | Mapping[int, ArrayLike]


class FindTargetEnv(gymnasium.Env[NDArray, Any]):
    """An environment that begins with the whole plane of a random row, and ends when the box fits a target.

    The reward is the progress towards the nearest target, plus 1 for finding one. An image without a target gives no
    progress. `actions` names the actions. `info` has the box as a `view`, its best intersection over union with a
    target as `iou`, `is_success`, and `has_target`.

    Args:
        cache: The images.
        targets: From `join_boxes`; or by row, a box (x0, y0, x1, y1) in plane pixels, or several. None for images on
            which a trained agent is to search.
        size: The size of the observations, which are (1, *size) integers.
        rows: The images that episodes begin on, with or without a target, such as one part of `dp.split`. By default
            those that have a target; or without `targets`, all.
        overlap: The intersection over union that counts as found.
        max_steps: After these the episode is truncated.
        aspect: Add the actions "narrower" and "flatter".
        stop: Add the action "stop", which alone ends an episode. It earns 1 on a target, and -1 elsewhere. On an image
            that was never annotated it earns 0.
        observe: "pixels", or "views" for observations of a `ViewSpace`.
        render_mode: "rgb_array", for `render`.

    Examples:
        >>> env = FindTargetEnv(cache, {0: (40, 60, 72, 92), 1: (10, 10, 50, 50)}, size=64)
        >>> obs, info = env.reset(seed=0)
        >>> obs.shape
        (1, 64, 64)
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(
        self,
        cache: Cache | PathLike,
        targets: Targets | None = None,
        size: int | tuple[int, int] = 64,
        *,
        rows: ArrayLike | None = None,
        overlap: float = 0.5,
        max_steps: int = 30,
        aspect: bool = False,
        stop: bool = False,
        observe: str = "pixels",
        render_mode: str | None = None,
    ) -> None:
        self.cache = as_cache(cache)
        self.render_mode = render_mode
        boxes = _boxes_by_row(targets, self.cache)
        if rows is None:
            rows = self.cache.rows if targets is None else [row for row, own in boxes.items() if len(own)]
        self.rows = self.cache.check_rows(rows)
        if self.rows.ndim != 1 or not self.rows.size:
            raise SettingError("There is no image to search: targets needs a box, or rows must be a flat list of rows.")
        own_boxes = [boxes.get(row, np.empty((0, 4))) for row in self.rows.tolist()]
        self._boxes = np.concatenate(own_boxes)
        self._starts = np.cumsum([0, *map(len, own_boxes)])  # of each row's boxes
        self._annotated = np.isin(self.rows, list(boxes))
        self._overlap = within("overlap", overlap, 0, 1)
        self._max_steps = whole("max_steps", max_steps)
        self._camera = Camera(self.cache, parse_size(size), observe, ViewSpace(self.cache))
        self._extent = np.array(self.cache.recipe.shape[::-1], np.float64)
        self.actions = [*ACTIONS, *(_RESHAPES if aspect else ()), *([_STOP] if stop else ())]
        self.observation_space = self._camera.space
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))
        self._begin(0)

    def _begin(self, place: int) -> None:
        self._place = place
        self._target = self._boxes[self._starts[place] : self._starts[place + 1]]
        self._centre = self._extent / 2
        self._sides = self._extent
        self._trail = [drawing.Step("start", self.view, self._iou())]

    @property
    def view(self) -> View:
        """What the agent is looking at."""
        low = self._centre - self._sides / 2
        high = self._centre + self._sides / 2
        return View(int(self.rows[self._place]), (*low.tolist(), *high.tolist()))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[NDArray, Info]:
        """Begin an episode. `options={"row": row}` chooses the image."""
        super().reset(seed=seed)
        row = (options or {}).get("row")
        if row is not None and row not in self.rows:
            raise SettingError(f"Row {row} has no target, or is not among the environment's rows. Add it to rows=.")
        self._begin(
            random_place(self.cache, self.rows, self.np_random) if row is None else int(np.argmax(self.rows == row))
        )
        return self._observe()

    def step(self, action: int) -> tuple[NDArray, float, bool, bool, Info]:
        """Take one of `actions`, by its number."""
        if not 0 <= int(action) < len(self.actions):
            raise SettingError(f"action must be from 0 to {len(self.actions) - 1}, not {action}.")
        name = self.actions[int(action)]
        *shift, zoom = ACTIONS.get(name, (0, 0, 1))
        before = self._distance()
        self._centre = np.clip(self._centre + self._sides * shift, 0, self._extent)
        self._sides = np.clip(self._sides * zoom * _RESHAPES.get(name, 1), self._extent / 64, self._extent)
        self._trail.append(drawing.Step(name, self.view, self._iou()))
        obs, info = self._observe()
        found = info["is_success"]
        terminated = name == _STOP if _STOP in self.actions else found
        bonus = (1 if found else -1) if terminated and self._annotated[self._place] else 0
        truncated = not terminated and len(self._trail) > self._max_steps
        return obs, before - self._distance() + bonus, terminated, truncated, info

    def _distance(self) -> float:
        """How far off the box is: in its own widths, plus half the logarithm of how much too large it is."""
        if not len(self._target):
            return 0.0
        low = self._target[:, :2]
        high = self._target[:, 2:]
        off_centre = np.abs((low + high) / 2 - self._centre) / self._sides
        return float((off_centre.sum(axis=1) + np.abs(np.log(self._sides / (high - low))).mean(axis=1) / 2).min())

    def _iou(self) -> float:
        box = np.array(self.view.box)
        low = self._target[:, :2]
        high = self._target[:, 2:]
        shared = (np.minimum(box[2:], high) - np.maximum(box[:2], low)).clip(0).prod(axis=1)
        return float((shared / (self._sides.prod() + (high - low).prod(axis=1) - shared)).max(initial=0))

    def _observe(self) -> tuple[NDArray, Info]:
        _, view, iou = self._trail[-1]
        has_target = len(self._target) > 0
        info = {"view": view, "iou": iou, "is_success": has_target and iou >= self._overlap, "has_target": has_target}
        return self._camera(view), info

    def render(self) -> Any:
        """Draw the plane, with the targets in green and the box in yellow."""
        if self.render_mode is None:
            return None
        return drawing.draw_step(self.cache, self._target, self.view)

    def render_episode(self) -> NDArray[np.uint8]:
        """Draw the episode so far as one (H, W, 3) picture, in any `render_mode`.

        The plane shows the targets in green, and the box's way from blue to yellow. Beside it is what the agent saw
        after each action.

        Examples:
            >>> from PIL import Image
            >>> env = FindTargetEnv(cache, {0: (40, 60, 72, 92)})
            >>> _ = env.reset(seed=0), env.step(env.actions.index("zoom in"))
            >>> Image.fromarray(env.render_episode()).save("episode.png")
        """
        return drawing.draw_episode(self.cache, self._target, self._trail)


def _boxes_by_row(targets: Targets | None, cache: Cache) -> dict[int, NDArray[np.float64]]:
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
