"""Deferring buffer calls whose tensors are still on a GPU, so that the caller doesn't wait for the GPU.

When a call is carried out depends only on the order of calls, and never on timing. So one seed gives one result.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine.integers import as_int16
from dicomprep.engine.transfer import Download, upload
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.replay.steps import Steps, as_flags

_MOST_CALLS = 32
_ON_THE_HOST = {np.ndarray, int, float, bool, str, range, type(None)}


def on_gpu(value: object) -> bool:
    return not getattr(value, "is_cpu", True)


def any_on_gpu(values: Iterable[Any]) -> bool:
    """Whether any of the values, or of those in a dict or a list among them, is a tensor on a GPU."""
    for value in values:
        if type(value) in _ON_THE_HOST:
            continue
        inner = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else None
        if on_gpu(value) if inner is None else any_on_gpu(inner):
            return True
    return False


class _Call(NamedTuple):
    function: Callable[..., None]
    arguments: list[Any]
    steps: int
    round: int


class Backlog:
    """A queue of deferred calls. Each `sample` begins a round, and runs the calls from before the previous `sample`."""

    def __init__(self) -> None:
        self.calls: deque[_Call] = deque()
        self.steps = 0  #: transitions that are yet to be added
        self._round = 0

    def put(self, function: Callable[..., None], arguments: Iterable[object], steps: int = 0) -> None:
        """Queue a call, with its arguments as they are now."""
        if len(self.calls) >= _MOST_CALLS:
            self._run_oldest()
        self.calls.append(_Call(function, [_snapshot(value) for value in arguments], steps, self._round))
        self.steps += steps

    def run_updates(self) -> None:
        """Run all queued calls if any of them is an update, which is a call that adds no step."""
        if any(not call.steps for call in self.calls):
            self.run_all()

    def next_round(self, run_all: bool) -> None:
        """Begin a round: run the calls that are due before a sample, or with `run_all` every call."""
        while self.calls and (run_all or self.calls[0].round < self._round):
            self._run_oldest()
        self._round += 1

    def run_all(self) -> None:
        """Carry out every call, which may wait for the GPU."""
        while self.calls:
            self._run_oldest()

    def _run_oldest(self) -> None:
        call = self.calls.popleft()
        self.steps -= call.steps
        try:
            call.function(*map(_arrived, call.arguments))
        except DicomprepError as error:
            raise type(error)(
                f"A previous call with CUDA tensors failed and was dropped: {error} Repeat the present call."
            ) from error


def _snapshot(value: Any) -> object:
    if isinstance(value, Tensor):
        return Download(value)
    if isinstance(value, Mapping):
        return {name: _snapshot(part) for name, part in value.items()}
    return [_snapshot(part) for part in value] if type(value) in (list, tuple) else copy.deepcopy(value)


def _arrived(value: object) -> object:
    if isinstance(value, Download):
        return value.wait()
    if isinstance(value, dict):
        return {name: _arrived(part) for name, part in value.items()}
    return [_arrived(part) for part in value] if type(value) is list else value


class GpuHistory(NamedTuple):
    """The last frames of some environments, kept on the GPU so that `observe` needn't wait for the backlog.

    Whether an observation goes on with its episode is decided there too, by the rules that the ring will follow.
    """

    frames: Tensor  #: (N, history, ...) words
    is_under_way: Tensor
    is_resetting: Tensor
    lacks_last: Tensor  #: where the buffer has dropped the last frame, so that any step may be the reset

    @classmethod
    def of(cls, frames: Tensor, *flags: NDArray[np.bool_]) -> "GpuHistory":
        return cls(frames, *upload(flags, frames.device))

    def _is_last(self, obs: Tensor) -> Tensor:
        return (self.frames[:, -1] == as_int16(obs)).flatten(1).all(dim=1)

    def ending_in(self, obs: Tensor) -> Tensor:
        """The frames that are shown for each environment's observation."""
        goes_on = (self.is_under_way & self._is_last(obs)).view(-1, *[1] * obs.ndim)
        return torch.where(goes_on, self.frames, as_int16(obs)[:, None]).contiguous()

    def after(self, steps: Steps) -> "GpuHistory":
        """The frame history after adding some steps, whose observations must already be checked."""
        device = self.frames.device
        ended = _flags_on(device, "terminated", steps.terminated)
        if steps.truncated is not None:
            ended = ended | _flags_on(device, "truncated", steps.truncated)
        drops_resets = steps.autoreset == "next_step"
        is_kept = ~(self.is_resetting & (self.lacks_last | self._is_last(steps.obs)) & ~ended & drops_resets)
        frames = torch.cat([self.ending_in(steps.obs)[:, 1:], as_int16(steps.next_obs)[:, None]], dim=1)
        return GpuHistory(frames, is_kept & ~ended, is_kept & ended & drops_resets, torch.zeros_like(ended))


def _flags_on(device: torch.device, name: str, column: Any) -> Tensor:
    """A column of flags on a device. The values of those that are there already are checked when they arrive."""
    if not any_on_gpu([column]):
        return upload([as_flags(name, column)], device)[0]
    if not isinstance(column, Tensor):
        return torch.cat([_flags_on(device, name, flag[None] if on_gpu(flag) else [flag]) for flag in column])
    if column.numel() != len(column):
        raise SettingError(f"{name} must be True or False, not a tensor of shape {tuple(column.shape[1:])}.")
    return column.flatten().bool()
