"""Ways of calling a buffer that would lose steps or store wrong ones. Each is refused before it changes anything."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.errors import DicomprepError, SettingError
from dicomprep.replay.fields import to_numpy
from dicomprep.replay.ring import Tail
from dicomprep.replay.views import View
from dicomprep.space.views import VolumeView

_RECENT = 0xFFFF  # a bit for each of an environment's last steps
_TOO_MANY = 8  # breaks among those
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
    """Notices environments that take turns under one `env`.

    A *break* is a step that doesn't go on from the step before, though no episode has ended. A reset by hand makes one
    too. So the signs are that half of all steps are breaks, or that breaks keep resuming episodes that were cut off.
    """

    def __init__(self) -> None:
        self.recent: dict[int, int] = {}  #: by environment: a bit for each of its last steps that was a break
        self._cut_off = deque[Tail](maxlen=_MOST_CUT_OFF)
        self._resumed = 0  # the last breaks in a row that did so

    def note_step(self, env: int, broke: bool) -> None:
        if bits := (self.recent.pop(env, 0) << 1 | broke) & _RECENT:
            self.recent[env] = bits

    def note_break(self, cut_off: Tail, resumes: Callable[[Tail], bool]) -> None:
        resumed = next(filter(resumes, self._cut_off), None)
        self._resumed = 0 if resumed is None else self._resumed + 1
        if resumed is not None:
            self._cut_off.remove(resumed)
        self._cut_off.append(cut_off)

    def check(self) -> None:
        if self._resumed >= _TOO_MANY_RESUMED or any(own.bit_count() >= _TOO_MANY for own in self.recent.values()):
            raise SettingError(
                "Many steps don't begin on the last step's next_obs, so n-step returns, history and sequences would be "
                "cut short. If several environments take turns, give each its own env=. If the steps are unrelated, "
                "pass truncated=True. Call clear() to drop those that were added."
            )


class Overwrites:
    """Notices an environment that writes each observation into one array, so that `obs` has become `next_obs`.

    One array for both is no fault by itself, since a step may change nothing. It is one if that array then changes.
    """

    def __init__(self) -> None:
        self._last: dict[int, list[tuple[Any, NDArray]]] = {}  # by environment: each shared array, with its values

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
        for own in obs:
            yield from _arrays(own)


def _is_same_memory(one: object, other: object) -> bool:
    return one is other or (address_of(one) is not None and address_of(one) == address_of(other))


def address_of(values: object) -> int | None:
    """Where an array or a tensor begins; None for anything else."""
    if isinstance(values, Tensor):
        return values.data_ptr()
    return values.ctypes.data if isinstance(values, np.ndarray) else None


def copy_of(obs: Any) -> Any:
    """A copy of a checked observation, made without waiting for its device."""
    if isinstance(obs, list):
        return [copy_of(own) for own in obs]
    if isinstance(obs, Tensor):
        return obs.clone()
    return obs.copy() if isinstance(obs, np.ndarray) else obs


def are_equal(one: Any, other: Any) -> bool:
    """Whether two checked observations are the same."""
    if isinstance(one, list):
        return all(map(are_equal, one, other))
    return one == other if isinstance(one, tuple) else np.array_equal(to_numpy(one), to_numpy(other))
