"""Gymnasium environments in which an agent moves and zooms a box to find a target: a single one, and a vector."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import whole
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.recipe import parse_size
from dicomprep.replay.env import drawing
from dicomprep.replay.env.search import Searches, TargetBoxes
from dicomprep.replay.env.spaces import Camera, StepInfo, ViewSpace
from dicomprep.replay.steps import Column, as_array, autoreset_name
from dicomprep.replay.views import View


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
        targets: TargetBoxes | None = None,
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
        self._search = Searches(self.cache, targets, rows, overlap, max_steps, aspect, stop, 1)
        self._camera = Camera(self.cache, parse_size(size), observe, ViewSpace(self.cache))
        self.rows = self._search.rows
        self.actions = self._search.actions
        self.observation_space = self._camera.space
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))
        self._trail = [drawing.Move("start", self.view, self._search.ious.item())]

    @property
    def view(self) -> View:
        """What the agent is looking at."""
        return _view_of(self._search, 0)

    def reset(self, *, seed: int | None = None, options: StepInfo | None = None) -> tuple[NDArray, StepInfo]:
        """Begin an episode. `options={"row": row}` chooses the image."""
        super().reset(seed=seed)
        self._search.begin(np.arange(1), self.np_random, (options or {}).get("row"))
        self._trail = []
        return self._observe("start")

    def step(self, action: int) -> tuple[NDArray, float, bool, bool, StepInfo]:
        """Take one of `actions`, by its number."""
        reward, terminated, truncated = self._search.step(np.array([int(action)]))
        obs, info = self._observe(self.actions[int(action)])
        return obs, reward.item(), terminated.item(), truncated.item(), info

    def _observe(self, action: str) -> tuple[NDArray, StepInfo]:
        view = self.view
        info = {"view": view} | {name: values.item() for name, values in _scores(self._search).items()}
        self._trail.append(drawing.Move(action, view, self._search.ious.item()))
        return self._camera(view), info

    def render(self) -> Any:
        """Draw the plane, with the targets in green and the box in yellow."""
        if self.render_mode is None:
            return None
        return drawing.draw_step(self.cache, self._search.targets_of(0), self.view)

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
        return drawing.draw_episode(self.cache, self._search.targets_of(0), self._trail)


class FindTargetVectorEnv(VectorEnv):
    """Many of `FindTargetEnv` as one Gymnasium vector environment, which takes a step in all of them at once.

    `info` has arrays under the same names. Its `view` is (num_envs, 5), as a `ViewSpace` encodes views. One generator
    chooses the images of all environments.

    Args:
        cache: The images.
        targets: As for `FindTargetEnv`, and so are all that follow but `num_envs` and `autoreset_mode`.
        size: The size of observations that are pixels.
        num_envs: How many environments.
        rows: The images that episodes begin on.
        overlap: The intersection over union that counts as found.
        max_steps: After these an episode is truncated.
        aspect: Add the actions "narrower" and "flatter".
        stop: Add the action "stop", which alone ends an episode.
        observe: "pixels", or "views" for observations of a `ViewSpace`.
        render_mode: "rgb_array", for `render`.
        autoreset_mode: When an episode that has ended begins anew: "next_step", "same_step" or "disabled", or one of
            Gymnasium's `AutoresetMode`.

    Examples:
        >>> envs = FindTargetVectorEnv(cache, {0: (40, 60, 72, 92), 1: (10, 10, 50, 50)}, num_envs=64, observe="views")
        >>> obs, info = envs.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> obs.shape, info["iou"].shape
        ((64, 5), (64,))
    """

    def __init__(
        self,
        cache: Cache | PathLike,
        targets: TargetBoxes | None = None,
        size: int | tuple[int, int] = 64,
        *,
        num_envs: int = 1,
        rows: ArrayLike | None = None,
        overlap: float = 0.5,
        max_steps: int = 30,
        aspect: bool = False,
        stop: bool = False,
        observe: str = "pixels",
        render_mode: str | None = None,
        autoreset_mode: str | AutoresetMode = "next_step",
    ) -> None:
        self.cache = as_cache(cache)
        self.num_envs = whole("num_envs", num_envs)
        self.render_mode = render_mode
        self._mode = autoreset_name("autoreset_mode", autoreset_mode)
        self.metadata = FindTargetEnv.metadata | {"autoreset_mode": AutoresetMode[self._mode.upper()]}
        self._searches = Searches(self.cache, targets, rows, overlap, max_steps, aspect, stop, self.num_envs)
        self._view_space = ViewSpace(self.cache)
        self._camera = Camera(self.cache, parse_size(size), observe, self._view_space)
        self.rows = self._searches.rows
        self.actions = self._searches.actions
        self.single_observation_space = self._camera.space
        self.single_action_space = gymnasium.spaces.Discrete(len(self.actions))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._has_ended = np.zeros(self.num_envs, bool)  # and is yet to be reset

    def reset(self, *, seed: int | None = None, options: StepInfo | None = None) -> tuple[NDArray, StepInfo]:
        """Begin all episodes anew, or those where `options["reset_mask"]` is True.

        `options["row"]` chooses the image: one for all environments, or one for each.
        """
        options = options or {}
        chosen = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if chosen.dtype != bool or chosen.shape != (self.num_envs,):
            raise SettingError(f"reset_mask must be True or False for each of the {self.num_envs} environments.")
        super().reset(seed=None if seed is None else whole("seed", seed, 0))
        self._searches.begin(np.flatnonzero(chosen), self.np_random, options.get("row"))
        self._has_ended &= ~chosen
        return self._observe(chosen)

    def step(self, actions: Column) -> tuple[NDArray, NDArray, NDArray, NDArray, StepInfo]:
        """Take one of `actions` in each environment, by its number."""
        numbers = as_array("action", actions) if np.shape(actions) == (self.num_envs,) else None
        if numbers is None:
            raise SettingError(f"actions must be {self.num_envs} numbers, not of shape {tuple(np.shape(actions))}.")
        resetting = np.flatnonzero(self._has_ended)
        if resetting.size and self._mode == "disabled":
            raise SettingError(
                f"The episode of environment {resetting[0]} has ended. Call reset(options={{'reset_mask': ended}})."
            )
        reward, terminated, truncated = self._searches.step(numbers)
        if resetting.size:  # their actions count for nothing
            self._searches.begin(resetting, self.np_random)
            reward[resetting] = terminated[resetting] = truncated[resetting] = 0
        ended = terminated | truncated
        finals = {}
        if self._mode != "same_step":
            self._has_ended = ended
        elif ended.any():
            final_obs, final_info = self._observe(ended)
            finals = {
                "final_obs": final_obs,
                "_final_obs": ended,
                "final_info": final_info,
                "_final_info": ended.copy(),
            }
            self._searches.begin(np.flatnonzero(ended), self.np_random)
        obs, info = self._observe(np.ones(self.num_envs, bool))
        return obs, reward, terminated, truncated, info | finals

    def _observe(self, is_given: NDArray[np.bool_]) -> tuple[NDArray, StepInfo]:
        """All observations, and an info whose masks say that it is of some environments."""
        views = np.empty((self.num_envs, 5), np.float32)
        views[:, 0] = self._view_space.mark(self._searches.shown_rows)
        views[:, 1:] = self._searches.boxes
        info = {"view": views.copy()} | _scores(self._searches)
        return self._camera.of_boxes(views), info | {f"_{name}": is_given.copy() for name in info}

    def render(self) -> Any:
        """Draw each environment's plane, with the targets in green and the box in yellow."""
        if self.render_mode is None:
            return None
        searches = self._searches
        envs = range(self.num_envs)
        return tuple(drawing.draw_step(self.cache, searches.targets_of(env), _view_of(searches, env)) for env in envs)


def _view_of(searches: Searches, episode: int) -> View:
    return View(searches.shown_rows.item(episode), tuple(searches.boxes[episode].tolist()))


def _scores(searches: Searches) -> dict[str, NDArray]:
    return {"iou": searches.ious.copy(), "is_success": searches.are_found, "has_target": searches.have_targets}
