"""Loading a worker's libraries quickly."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def quickly(*, without: Iterable[str]) -> Iterator[None]:
    """Import with no garbage collection, and as if the optional packages in `without` were not installed.

    A library remembers what it found, so this must never run in a caller's process.
    """
    hidden = [name for name in without if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
