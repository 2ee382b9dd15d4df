"""Detecting misuse of a buffer that would lose steps or store wrong ones. It is refused before anything changes."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.errors import DicomprepError, SettingError
from dicomprep.replay.steps import in_both, is_array, to_numpy
from dicomprep.replay.views import View
from dicomprep.space.volume_views import VolumeView

_TOO_MANY = 8  # breaks among an environment's last 16 steps
_TOO_MANY_RESUMED = 3
_MOST_CUT_OFF = 32


class HomeProcess:
    """The process that may change a buffer. Its children, forked or spawned, have only copies.

    Args:
        pickled_in: For an unpickled buffer, the process that pickled it. It may since have ended, as for a saved agent.
    """

    def __init__(self, pickled_in: int | None = None) -> None:
        self._own = os.getpid()
        self._pickled_in = pickled_in

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return HomeProcess, (os.getpid(),)

    def check(self) -> None:
        parent = self._pickled_in and multiprocessing.parent_process()  # not yet known while a child unpickles
        if os.getpid() != self._own or (parent and parent.pid == self._pickled_in):
            raise DicomprepError(
                "This process was forked or spawned from the one that has the buffer, so it would change a copy, and "
                "the steps would never reach the learner. Send them to the learner's process, or use threads. For a "
                "buffer of this process's own, make or load one here."
            )


class Breaks:
    """Detects several environments that take turns under one `env` number, and so cut off each other's episodes.

    A *break* is a step that doesn't go on from the step before, though no episode has ended. A reset by hand makes one
    too, and is allowed. So the signs are that half of an environment's steps are breaks, or that breaks keep resuming
    episodes that were cut off.
    """

    def __init__(self) -> None:
        self.are_recent = False
        self.are_many = False  #: whether there is either sign
        self.keep_resuming = False
        self._recent = np.zeros(0, np.uint16)  # by lane: a bit for each of its last steps that was a break
        self._cut_off = deque[int](maxlen=_MOST_CUT_OFF)  # the serial of the last step of each
        self._resumed = 0  # the last breaks in a row that did so

    def note_steps(self, lanes: NDArray[np.int64], broke: NDArray[np.bool_]) -> None:
        if (lacking := lanes.max() + 1 - len(self._recent)) > 0:
            self._recent = np.pad(self._recent, (0, lacking))
        self._recent[lanes] = self._recent[lanes] << 1 | broke
        most = int(np.bitwise_count(self._recent).max())
        self.are_recent = most > 0
        self.keep_resuming &= self.are_recent
        self.are_many = most >= _TOO_MANY or self.keep_resuming

    def note_break(self, cut_off: int, resumes: Callable[[int], bool]) -> None:
        """Note the last step of an episode that was cut off. `resumes` says whether the new one goes on from a step."""
        resumed = next(filter(resumes, self._cut_off), None)
        self._resumed = 0 if resumed is None else self._resumed + 1
        if resumed is not None:
            self._cut_off.remove(resumed)
        self._cut_off.append(cut_off)
        self.keep_resuming = self._resumed >= _TOO_MANY_RESUMED
        self.are_many |= self.keep_resuming

    def check(self) -> None:
        if self.are_many:
            raise SettingError(
                "Many steps don't begin on the last step's next_obs, so n-step returns, history and sequences would be "
                "cut short. If several environments take turns, give each its own env=, and give each vector a "
                "buffer of its own. If the steps are unrelated, pass truncated=True. Call clear() to drop those that "
                "were added."
            )


class Overwrites:
    """Notices an environment that writes each observation into one array, so that `obs` has become `next_obs`.

    One array for both is no fault by itself, since a step may change nothing. It is one if that array then changes.
    """

    def __init__(self) -> None:
        self._last: dict[int, list[tuple[Any, NDArray]]] = {}  # by environment: each shared array, with its values

    def check_vector(self, obs: Any, next_obs: Any) -> None:
        """Check the columns of a vector environment, in which something always changes."""
        if is_array(obs) and is_array(next_obs):
            if _is_same_memory(obs, next_obs):
                raise SettingError(
                    "obs and next_obs are one array, so the step has overwritten obs. Make the vector environment with "
                    "copy=True, or copy obs before each step."
                )
        elif next_obs is not None:
            for env, pair in enumerate(zip(obs, next_obs, strict=True)):
                self.check(env, *pair)

    def check(self, env: int, obs: object, next_obs: object) -> None:
        if type(obs) is np.ndarray and type(next_obs) is np.ndarray and not np.may_share_memory(obs, next_obs):
            return
        pairs = zip(_arrays(obs), _arrays(next_obs), strict=False)
        shared = [(one, to_numpy(one).copy()) for one, other in pairs if _is_same_memory(one, other)]
        if not shared:
            return
        for (array, values), (earlier, earlier_values) in zip(shared, self._last.get(env, ()), strict=False):
            if _is_same_memory(array, earlier) and not np.array_equal(values, earlier_values):
                raise SettingError(
                    "obs and next_obs are one array, which each step overwrites. Copy obs before the step, and call "
                    "clear() to drop the step that was added so."
                )
        self._last[env] = shared


def _arrays(obs: object) -> Iterator[Any]:
    """The parts of an observation that can be changed in place."""
    if isinstance(obs, np.ndarray | Tensor):
        yield obs
    elif isinstance(obs, View | VolumeView):
        yield from (part for part in obs if isinstance(part, np.ndarray | Tensor | list))
    elif isinstance(obs, list | tuple):  # of several agents
        for part in obs:
            yield from _arrays(part)


def _is_same_memory(one: object, other: object) -> bool:
    return one is other or (_address_of(one) is not None and _address_of(one) == _address_of(other))


def _address_of(values: object) -> int | None:
    """The memory address of an array or a tensor; None for anything else."""
    if isinstance(values, Tensor):
        return values.data_ptr()
    return values.ctypes.data if isinstance(values, np.ndarray) else None


class LastObserved:
    """The observation that each environment passed to `observe` since its last step was added."""

    def __init__(self) -> None:
        self._seen: dict[range, tuple[Any, NDArray[np.bool_]]] = {}  # the observations, and which are still pending

    def note(self, envs: range, obs: Any) -> None:
        """Keep a copy of some checked observations, without waiting for their device."""
        self.forget(envs)
        self._seen[envs] = obs.clone() if isinstance(obs, Tensor) else obs.copy(), np.ones(len(envs), bool)

    def forget(self, envs: range) -> None:
        if self._seen and self._seen.pop(envs, None) is None:
            for held, theirs, _ in self._overlaps(envs):
                self._seen[held][1][theirs] = False
                if not self._seen[held][1].any():
                    del self._seen[held]

    def are_pending(self, envs: range) -> bool:
        return any(self._seen[held][1][theirs].any() for held, theirs, _ in self._overlaps(envs))

    def last(self, envs: range, default: NDArray, on_host: Callable[[Any], NDArray]) -> NDArray:
        """The pending observation of each environment, or else its line of `default`."""
        last = default.copy()
        for held, theirs, ours in self._overlaps(envs):
            seen, is_pending = self._seen[held]
            if seen.shape[1:] == last.shape[1:]:
                last[ours][is_pending[theirs]] = on_host(seen)[theirs][is_pending[theirs]]
        return last

    def _overlaps(self, envs: range) -> list[tuple[range, slice, slice]]:
        """The stored ranges of environments that overlap `envs`, with the overlap as a slice of each of the two."""
        overlaps = []
        for held in self._seen:
            if shared := in_both(held, envs):
                theirs = slice(shared.start - held.start, shared.stop - held.start)
                ours = slice(shared.start - envs.start, shared.stop - envs.start)
                overlaps.append((held, theirs, ours))
        return overlaps
