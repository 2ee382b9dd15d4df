"""A Gymnasium environment in which an agent walks through a volume to a landmark (Alansary et al. 2019)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import span, whole, within
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.recipe import parse_view_size
from dicomprep.replay.env.drawing import to_rgb
from dicomprep.replay.env.spaces import Camera, StepInfo, VolumeViewSpace, check_not_erased, random_places
from dicomprep.space.volume_views import VolumeView, as_poses, random_rotations

#: Each action's direction, along the view's own axes.
MOVES = {"+x": (1, 0, 0), "-x": (-1, 0, 0), "+y": (0, 1, 0), "-y": (0, -1, 0), "+z": (0, 0, 1), "-z": (0, 0, -1)}
_VISITS = 3  # to one place, after which the agent counts as oscillating
_START_MARGIN = 0.1  # of each side of the volume


class FindLandmarkEnv(gymnasium.Env[NDArray, Any]):
    """An environment that begins at a random point of a volume, with a coarse view and long steps.

    When the agent oscillates it goes on at the next finer level, and at the last that truncates the episode. The
    landmark never ends an episode, so one without a known landmark would run alike. The reward is the distance gained,
    in steps. `info` has the `view`, the `distance` in millimetres, and `is_success`.

    Args:
        cache: The volumes.
        landmarks: For any one row of each stack to be used, the landmark's (x, y, z) in patient coordinates.
        size: The size of the view, in voxels.
        levels: For each level, the view's spacing and the length of a step, in millimetres.
        rotate: Turn each episode's volume by up to this many degrees, about a random axis.
        scale: The lowest and highest factor by which each episode's volume is enlarged.
        tolerance: The distance in millimetres that counts as success.
        max_steps: After these the episode is truncated.
        observe: "views" for observations of a `VolumeViewSpace`, or "pixels" for (1, *size) integers.
        render_mode: "rgb_array", for `render`.

    Examples:
        >>> env = FindLandmarkEnv(ct, {6: ct.to_patient(6, (112, 112))}, rotate=15)
        >>> obs, info = env.reset(seed=0)
        >>> obs in env.observation_space
        True
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(
        self,
        cache: Cache | PathLike,
        landmarks: Mapping[int, ArrayLike],
        size: int | tuple[int, int, int] = 45,
        *,
        levels: Sequence[tuple[float, float]] = ((3, 9), (2, 3), (1, 1)),
        rotate: float = 0.0,
        scale: tuple[float, float] = (1.0, 1.0),
        tolerance: float = 5.0,
        max_steps: int = 200,
        observe: str = "views",
        render_mode: str | None = None,
    ) -> None:
        self.cache = as_cache(cache)
        self.render_mode = render_mode
        if not isinstance(landmarks, Mapping) or not landmarks:
            raise SettingError("landmarks must be a dict that gives a point for at least one row.")
        rows, poses = as_poses([VolumeView(row, point) for row, point in landmarks.items()])
        self._rows = self.cache.check_rows(rows)
        self._landmarks = poses[:, :3]
        self._bounds = [self.cache.stack_index.volume_of(row).bounds() for row in self._rows.tolist()]
        for row, point, (low, high) in zip(self._rows, self._landmarks, self._bounds, strict=True):
            if (point < low).any() or (point > high).any():
                raise SettingError(f"The landmark of row {row} lies outside its volume, which spans {low} to {high}.")
        if not len(levels) or np.shape(levels)[1:] != (2,):
            raise SettingError(f"levels must be pairs of a spacing and a step, not {levels!r}.")
        self._levels = [(within("A spacing", a, 1e-3), within("A step", b, 1e-3)) for a, b in levels]
        self._rotate = within("rotate", rotate, 0, 180)
        self._scale = span("scale", scale, 100)
        self._tolerance = within("tolerance", tolerance, 0)
        self._max_steps = whole("max_steps", max_steps)
        self.size = parse_view_size((size,) * 3 if isinstance(size, int) else size)
        self._camera = Camera(self.cache, self.size, observe, VolumeViewSpace(self.cache))
        self.actions = list(MOVES)
        self.observation_space = self._camera.space
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        self._begin(0)

    def _begin(self, episode: int) -> None:
        rng = self.np_random
        self._episode = episode
        low, high = self._bounds[episode]
        self._centre = low + (high - low) * rng.uniform(_START_MARGIN, 1 - _START_MARGIN, 3)
        self._rotation = random_rotations(1, self._rotate, rng)[0]
        self._zoom = rng.uniform(*self._scale)
        self._steps = 0
        self._enter_level(0)

    def _enter_level(self, level: int) -> None:
        self._level = level
        self._place = np.zeros(3, int)  # in steps from where the level began
        self._visits = Counter([tuple(self._place)])

    @property
    def view(self) -> VolumeView:
        """What the agent is looking at."""
        spacing = self._levels[self._level][0] / self._zoom
        return VolumeView(int(self._rows[self._episode]), tuple(self._centre.tolist()), spacing, self._rotation.copy())

    def reset(self, *, seed: int | None = None, options: StepInfo | None = None) -> tuple[NDArray, StepInfo]:
        """Begin an episode. `options={"row": row}` chooses the volume."""
        super().reset(seed=seed)
        row = (options or {}).get("row")
        if row is not None and row not in self._rows:
            raise SettingError(f"Row {row} has no landmark.")
        if row is None:
            places = random_places(self.cache, self._rows, self.np_random, 1, stacks=True)
        else:
            places = np.flatnonzero(self._rows == row)
            check_not_erased(self.cache, self._rows[places], stacks=True)
        self._begin(int(places[0]))
        return self._observe()

    def step(self, action: int) -> tuple[NDArray, float, bool, bool, StepInfo]:
        """Take one of `actions`, by its number. A step that would leave the volume costs 1, and is not taken."""
        if not 0 <= int(action) < len(MOVES):
            raise SettingError(f"action must be from 0 to {len(MOVES) - 1}, not {action}.")
        move = np.array(MOVES[self.actions[int(action)]])
        length = self._levels[self._level][1] / self._zoom
        centre = self._centre + self._rotation @ move * length
        low, high = self._bounds[self._episode]
        reward = -1.0
        if (centre >= low).all() and (centre <= high).all():
            before = self._distance()
            self._centre = centre
            self._place += move
            reward = (before - self._distance()) / length
        self._steps += 1
        self._visits[tuple(self._place)] += 1
        settled = self._visits[tuple(self._place)] >= _VISITS
        if settled and self._level + 1 < len(self._levels):
            self._enter_level(self._level + 1)
            settled = False
        obs, info = self._observe()
        return obs, reward, False, settled or self._steps >= self._max_steps, info

    def _distance(self) -> float:
        return float(np.linalg.norm(self._centre - self._landmarks[self._episode]))

    def _observe(self) -> tuple[NDArray, StepInfo]:
        view = self.view
        distance = self._distance()
        return self._camera(view), {"view": view, "distance": distance, "is_success": distance <= self._tolerance}

    def render(self) -> Any:
        """Draw the view's middle slice."""
        if self.render_mode is None:
            return None
        voxels = self._camera.pixels(self.view).reshape(-1, *self.size[-2:])
        return to_rgb(voxels[len(voxels) // 2])
