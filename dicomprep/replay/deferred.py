"""Calls whose tensors are still on a GPU, carried out later so that the caller doesn't wait for it.

When a call is carried out depends only on the order of calls, and never on timing. So one seed gives one result.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dicomprep.engine.integers import as_int16
from dicomprep.engine.transfer import Download
from dicomprep.errors import DicomprepError

_MOST_CALLS = 32
_ON_THE_HOST = {np.ndarray, int, float, bool, type(None)}


def on_gpu(value: object) -> bool:
    return not getattr(value, "is_cpu", True)


def any_on_gpu(values: Iterable[object]) -> bool:
    """Whether any of the values, or of those in a dict or a list among them, is a tensor on a GPU."""
    for value in values:
        if type(value) in _ON_THE_HOST:
            continue
        inner = value.values() if isinstance(value, dict) else value if type(value) is list else None
        if on_gpu(value) if inner is None else any_on_gpu(inner):
            return True
    return False


class _Call(NamedTuple):
    function: Callable[..., None]
    arguments: list[Any]
    steps: int
    round: int


class Backlog:
    """A queue of calls. Each `sample` begins a round, and carries out the calls from before the last one."""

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

    @property
    def has_updates(self) -> bool:
        """Whether a call waits that adds no step."""
        return bool(self.calls) and any(not call.steps for call in self.calls)

    def next_round(self) -> None:
        """Carry out what is due before a sample."""
        while self.calls and self.calls[0].round < self._round:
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


def _snapshot(value: object) -> object:
    if isinstance(value, Tensor):
        return Download(value)
    if isinstance(value, Mapping):
        return {name: _snapshot(own) for name, own in value.items()}
    return [_snapshot(own) for own in value] if type(value) is list else copy.deepcopy(value)


def _arrived(value: object) -> object:
    if isinstance(value, Download):
        return value.wait()
    if isinstance(value, dict):
        return {name: _arrived(own) for name, own in value.items()}
    return [_arrived(own) for own in value] if type(value) is list else value


class GpuHistory:
    """An environment's last frames, kept on the GPU so that `observe` needn't wait for the backlog.

    Whether an observation goes on with the episode is decided there too, by the rules that the ring will follow.
    """

    def __init__(self, frames: Tensor, under_way: bool) -> None:
        self._frames = frames  # (history, ...) words
        self._under_way = torch.full((), under_way, device=frames.device)
        self._resetting = torch.full((), False, device=frames.device)

    def _is_last(self, obs: Tensor) -> Tensor:
        return (self._frames[-1] == as_int16(obs)).all()

    def ending_in(self, obs: Tensor) -> Tensor:
        """The frames that are shown for `obs`."""
        return torch.where(self._under_way & self._is_last(obs), self._frames, as_int16(obs))

    def step(self, obs: Tensor, next_obs: Tensor, flags: Iterable[Any], drop_resets: bool) -> None:
        ended = torch.zeros_like(self._under_way)
        for flag in flags:
            ended |= flag.reshape(()).bool() if on_gpu(flag) else bool(flag)
        dropped = self._resetting & self._is_last(obs) & drop_resets
        self._frames = torch.cat([self.ending_in(obs)[1:], as_int16(next_obs)[None]])
        self._under_way = ~ended & ~dropped
        self._resetting = ended & ~dropped & drop_resets
