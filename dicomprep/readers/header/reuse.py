"""Working something out from a header only once for a whole series, whose slices repeat most of their values."""

import functools
from collections.abc import Callable
from typing import Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from dicomprep.readers.header.elements import Header

T = TypeVar("T")
Arguments = ParamSpec("Arguments")


class _Call(NamedTuple, Generic[T]):
    arguments: object
    tags: np.ndarray  # that the function looked at
    values: bytes  # of those
    repairs: set[str]
    result: T


def reused(function: Callable[Concatenate[Header, Arguments], T]) -> Callable[Concatenate[Header, Arguments], T]:
    """Give a function's last result again if its arguments, and every element that it looked at, are the same.

    The result is shared, so nobody may change it.
    """
    last: _Call[T] | None = None

    @functools.wraps(function)
    def reusing(header: Header, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> T:
        nonlocal last
        if header.gather is None:
            return function(header, *arguments, **named)
        call = last
        if call is None or call.arguments != (arguments, named) or header.gather(call.tags) != call.values:
            watched, seen = header.watched()
            result = function(watched, *arguments, **named)
            tags = np.array(sorted(seen), np.int64)
            call = last = _Call((arguments, named), tags, header.gather(tags), watched.repairs, result)
        header.repairs |= call.repairs
        return call.result

    return reusing
