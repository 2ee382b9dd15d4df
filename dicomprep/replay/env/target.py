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
from dicomprep.replay.env.camera import Camera, to_rgb
from dicomprep.replay.env.spaces import ViewSpace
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


class FindTargetEnv(gymnasium.Env[NDArray, Any]):
    """An environment that begins with the whole plane of a random row, and ends when the box fits a target.

    The reward is the progress towards the nearest target, plus 1 for finding one. `actions` names the actions, and
    `info["view"]` is the box as a `View`.

    Args:
        cache: The images.
        targets: From `join_boxes`; or for each row to be used, a box (x0, y0, x1, y1) in plane pixels, or several.
        size: Of the observations, which are (1, *size) integers.
        overlap: The intersection over union that counts as found.
        max_steps: After these the episode is truncated.
        aspect: Add the actions "narrower" and "flatter".
        stop: Add the action "stop", which alone ends an episode. It earns 1 on a target, and -1 elsewhere.
        observe: "pixels", or "views" for observations of a `ViewSpace`.
        render_mode: "rgb_array", for `render`.

    Examples:
        >>> env = FindTargetEnv(cache, {0: (40, 60, 72, 92), 1: (10, 10, 50, 50)}, size=64)
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(
        self,
        cache: Cache | PathLike,
        targets: Boxes | Mapping[int, ArrayLike],
        size: int | tuple[int, int] = 64,
        *,
        overlap: float = 0.5,
        max_steps: int = 30,
        aspect: bool = False,
        stop: bool = False,
        observe: str = "pixels",
        render_mode: str | None = None,
    ) -> None:
        self.cache = as_cache(cache)
        self.render_mode = render_mode
        if isinstance(targets, Boxes):
            targets.check_cache(self.cache)
            targets = dict(zip(targets.rows.tolist(), targets.take(targets.rows), strict=True))
        found = {row: boxes for row, boxes in targets.items() if np.size(boxes)} if isinstance(targets, Mapping) else {}
        if not found:
            raise SettingError("targets must come from dp.join_boxes, or be a dict, with a box for at least one row.")
        self._rows = self.cache.check_rows(list(found))
        self._targets = [as_boxes(boxes, len(np.atleast_2d(boxes))) for boxes in found.values()]
        self._overlap = within("overlap", overlap, 0, 1)
        self._max_steps = whole("max_steps", max_steps)
        self._camera = Camera(self.cache, parse_size(size), observe, ViewSpace(self.cache))
        self._extent = np.array(self.cache.recipe.shape[::-1], np.float64)
        self.actions = [*ACTIONS, *(_RESHAPES if aspect else ()), *([_STOP] if stop else ())]
        self.observation_space = self._camera.space
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))
        self._begin(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1 have a store for a camera, and one box for each row."""
        vars(self).update(state)
        if "actions" not in state:
            self.actions = list(ACTIONS)
            self._camera = Camera(self.cache, state["_camera"].size, "pixels", ViewSpace(self.cache))
            self._targets = list(state["_targets"][:, None])
            self._target = state["_target"][None]

    def _begin(self, episode: int) -> None:
        self._row = int(self._rows[episode])
        self._target = self._targets[episode]
        self._centre = self._extent / 2
        self._sides = self._extent
        self._steps = 0

    @property
    def view(self) -> View:
        """What the agent is looking at."""
        low = self._centre - self._sides / 2
        high = self._centre + self._sides / 2
        return View(self._row, (*low.tolist(), *high.tolist()))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[NDArray, Info]:
        """Begin an episode. `options={"row": row}` chooses the image."""
        super().reset(seed=seed)
        row = (options or {}).get("row")
        if row is not None and row not in self._rows:
            raise SettingError(f"Row {row} has no target.")
        self._begin(int(self.np_random.integers(len(self._rows)) if row is None else np.argmax(self._rows == row)))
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
        self._steps += 1
        obs, info = self._observe()
        found = info["is_success"]
        terminated = name == _STOP if _STOP in self.actions else found
        bonus = (1 if found else -1) if terminated else 0
        truncated = not terminated and self._steps >= self._max_steps
        return obs, before - self._distance() + bonus, terminated, truncated, info

    def _distance(self) -> float:
        """How far off the box is: in its own widths, plus half the logarithm of how much too large it is."""
        low = self._target[:, :2]
        high = self._target[:, 2:]
        off_centre = np.abs((low + high) / 2 - self._centre) / self._sides
        return float((off_centre.sum(axis=1) + np.abs(np.log(self._sides / (high - low))).mean(axis=1) / 2).min())

    def _observe(self) -> tuple[NDArray, Info]:
        view = self.view
        box = np.array(view.box)
        low = self._target[:, :2]
        high = self._target[:, 2:]
        shared = (np.minimum(box[2:], high) - np.maximum(box[:2], low)).clip(0).prod(axis=1)
        overlap = shared / (self._sides.prod() + (high - low).prod(axis=1) - shared)
        return self._camera(view), {"view": view, "is_success": bool(overlap.max() >= self._overlap)}

    def render(self) -> Any:
        """Draw the plane, with the targets in green and the box in yellow."""
        if self.render_mode is None:
            return None
        from PIL import Image, ImageDraw

        picture = Image.fromarray(to_rgb(self.cache[self._row]))
        for box, colour in (*((target, "lime") for target in self._target), (self.view.box, "yellow")):
            ImageDraw.Draw(picture).rectangle(np.asarray(box).tolist(), outline=colour)
        return np.array(picture)
