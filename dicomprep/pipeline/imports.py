"""Loading libraries quickly, in a worker or in the command's own process."""

import gc
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class _Hiding:
    """An import finder that refuses some packages."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def quickly(*, without: Collection[str]) -> Iterator[None]:
    """Import with no garbage collection, and as if the optional packages in `without` were not installed.

    A library remembers what it found, so this must never run in a caller's process.
    """
    hiding = _Hiding(without)
    sys.meta_path.insert(0, hiding)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        sys.meta_path.remove(hiding)
