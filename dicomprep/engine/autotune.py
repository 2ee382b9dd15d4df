"""Choosing the faster of several ways to one result, by timing the first few calls."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

Way = TypeVar("Way")
_CALLS = 5  # of each way, in a row, so that the later ones meet the cache as that way leaves it
_ROUNDS = 3  # the first pays for loading kernels and for fresh memory, and a busy machine may spoil another


class Autotuner(Generic[Way]):
    """Times each way for each kind of work, and from then on takes the fastest."""

    def __init__(self, ways: Sequence[Way]) -> None:
        self._ways = ways
        self._seconds: dict[Hashable, list[tuple[float, int]]] = {}
        self._winners: dict[Hashable, Way] = {}

    def run(self, kind: Hashable, work: Callable[[Way], None]) -> None:
        if kind in self._winners:
            work(self._winners[kind])
            return
        timed = self._seconds.setdefault(kind, [])
        turn = len(timed) // _CALLS % len(self._ways)
        started = time.perf_counter()
        work(self._ways[turn])
        timed.append((time.perf_counter() - started, turn))
        if len(timed) >= _ROUNDS * _CALLS * len(self._ways):
            self._winners[kind] = self._ways[min(timed)[1]]
