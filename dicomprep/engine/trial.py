"""Choosing the faster of several ways to one result, by timing the first few calls."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

Way = TypeVar("Way")
_CALLS = 5  # of each way, in a row, so that the later ones meet the cache as that way leaves it


class Trial(Generic[Way]):
    """Times each way for each kind of work, and from then on takes the fastest."""

    def __init__(self, ways: Sequence[Way]) -> None:
        self._ways = ways
        self._seconds: dict[Hashable, list[tuple[float, int]]] = {}

    def run(self, kind: Hashable, work: Callable[[Way], None]) -> None:
        timed = self._seconds.setdefault(kind, [])
        turn = len(timed) // _CALLS
        if turn >= len(self._ways):
            work(self._ways[min(timed)[1]])
            return
        started = time.perf_counter()
        work(self._ways[turn])
        timed.append((time.perf_counter() - started, turn))
