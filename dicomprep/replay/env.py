"""A Gymnasium environment in which an agent moves and zooms a box to find a target."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from dicomprep.batches.warp import as_boxes
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError, whole, within
from dicomprep.recipe import parse_size
from dicomprep.replay.stores import ViewStore
from dicomprep.replay.views import View

#: How each action moves the box's centre, as a share of its size, and scales it.
ACTIONS = {
    "left": (-0.2, 0, 1),
    "right": (0.2, 0, 1),
    "up": (0, -0.2, 1),
    "down": (0, 0.2, 1),
    "zoom in": (0, 0, 0.75),
    "zoom out": (0, 0, 1 / 0.75),
}


class FindTargetEnv(gymnasium.Env[np.ndarray, Any]):
    """Each episode begins with the whole plane of a random row, and ends when the box fits the target.

    Observations are what the box shows, as (1, *size) integers. `info["view"]` is the same as a `View`,
    for a buffer that stores no pixels. The reward is the progress towards the target, plus 1 for finding it.

    >>> env = FindTargetEnv(cache, {0: (40, 60, 72, 92), 1: (10, 10, 50, 50)}, size=64)

    Args:
        targets: A box (x0, y0, x1, y1) in plane pixels for each row to be used.
        overlap: The intersection over union that counts as found.
        max_steps: After these the episode is truncated.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(
        self,
        cache: Cache | PathLike,
        targets: Mapping[int, Sequence[float]],
        size: int | tuple[int, int] = 64,
        *,
        overlap: float = 0.5,
        max_steps: int = 30,
        render_mode: str | None = None,
    ) -> None:
        self.cache = as_cache(cache)
        self.render_mode = render_mode
        if not isinstance(targets, Mapping) or not targets:
            raise SettingError("targets must be a dict that gives a box for at least one row.")
        self._rows = self.cache._check(list(targets))
        self._targets = as_boxes(list(targets.values()), len(targets))
        self._overlap = within("overlap", overlap, 0, 1)
        self._max_steps = whole("max_steps", max_steps)
        self._camera = ViewStore(self.cache, parse_size(size), None, 0)
        self._extent = np.array(self.cache.recipe.shape[::-1], np.float64)
        dtype = np.dtype(self.cache.recipe.dtype)
        self.observation_space = gymnasium.spaces.Box(0, np.iinfo(dtype).max, (1, *self._camera.size), dtype.type)
        self.action_space = gymnasium.spaces.Discrete(len(ACTIONS))
        self._begin(0)

    def _begin(self, episode: int) -> None:
        self._row = int(self._rows[episode])
        self._target = self._targets[episode]
        self._centre = self._extent / 2
        self._sides = self._extent
        self._steps = 0

    @property
    def view(self) -> View:
        """What the agent is looking at."""
        return View(
            self._row,
            (*(self._centre - self._sides / 2).tolist(), *(self._centre + self._sides / 2).tolist()),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options={"row": row}` chooses the image."""
        super().reset(seed=seed)
        row = (options or {}).get("row")
        if row is not None and row not in self._rows:
            raise SettingError(f"Row {row} has no target.")
        self._begin(int(self.np_random.integers(len(self._rows)) if row is None else np.argmax(self._rows == row)))
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= int(action) < len(ACTIONS):
            raise SettingError(f"action must be from 0 to {len(ACTIONS) - 1}, not {action}.")
        *shift, zoom = list(ACTIONS.values())[int(action)]
        before = self._distance()
        self._centre = np.clip(self._centre + self._sides * shift, 0, self._extent)
        self._sides = np.clip(self._sides * zoom, self._extent / 64, self._extent)
        self._steps += 1
        obs, info = self._observe()
        found = info["is_success"]
        return (
            obs,
            before - self._distance() + found,
            found,
            not found and self._steps >= self._max_steps,
            info,
        )

    def _distance(self) -> float:
        """How far off the box is: in its own widths, plus half the logarithm of how much too large it is."""
        low = self._target[:2]
        high = self._target[2:]
        off_centre = np.abs((low + high) / 2 - self._centre) / self._sides
        return float(off_centre.sum() + np.abs(np.log(self._sides / (high - low))).mean() / 2)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        view = self.view
        target = self._target
        box = np.array(view.box)
        shared = (np.minimum(box[2:], target[2:]) - np.maximum(box[:2], target[:2])).clip(0).prod()
        overlap = shared / (self._sides.prod() + (target[2:] - target[:2]).prod() - shared)
        pixels = self._camera.render_with(np.empty((1, 0), np.int64), self._camera.accept(view, "view"), 1)
        return pixels.numpy(), {"view": view, "is_success": bool(overlap >= self._overlap)}

    def render(self) -> Any:
        """The plane with the target in green and the box in yellow."""
        if self.render_mode is None:
            return None
        from PIL import Image, ImageDraw

        plane = self.cache[self._row]
        picture = Image.fromarray((plane >> 8 * (plane.itemsize - 1)).astype(np.uint8)).convert("RGB")
        for box, colour in ((self._target, "lime"), (self.view.box, "yellow")):
            ImageDraw.Draw(picture).rectangle(np.asarray(box).tolist(), outline=colour)
        return np.array(picture)
