"""Compiling kernels with numba."""

from collections.abc import Callable
from typing import TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable)


def kernel(**options: object) -> Callable[[Function], Function]:
    """`numba.njit`, which keeps the machine code on disk where it finds a folder that it may write to."""

    def compile_later(function: Function) -> Function:
        try:
            return cast(Function, njit(cache=True, **options)(function))  # type: ignore[call-overload]
        except RuntimeError:  # a read-only install without a home folder
            return cast(Function, njit(**options)(function))  # type: ignore[call-overload]

    return compile_later
