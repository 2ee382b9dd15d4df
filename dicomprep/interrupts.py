"""Ctrl-C that is neither lost nor tears a step apart.

Python drops a `KeyboardInterrupt` that it raises in a finalizer, and libraries take one during an import for a missing
package. So the signal is remembered too, and `check` raises it again. All of this concerns the main thread alone.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class _State:
    signals: int = 0  # that have come
    is_held: bool = False


_state = _State()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_signal(*_: object) -> None:
    _state.signals += 1
    if not _state.is_held or _state.signals > 1:  # a step may hang, as on a dead disk
        raise KeyboardInterrupt


def check() -> None:
    """Raise a `KeyboardInterrupt` if one has come within `remembering`."""
    if _state.signals and _is_main_thread():
        raise KeyboardInterrupt


@contextmanager
def remembering() -> Iterator[None]:
    """A block that ends in a `KeyboardInterrupt` if one came. It leaves alone any handler of the program's own."""
    if not _is_main_thread():
        yield
        return
    stops = (signal.SIGINT, signal.SIGTERM)
    taken = [number for number in stops if signal.getsignal(number) is signal.default_int_handler]
    is_outermost = all(signal.getsignal(number) is not _on_signal for number in stops)
    complain = sys.unraisablehook

    def complain_of_others(lost: Any) -> None:
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            complain(lost)

    try:
        sys.unraisablehook = complain_of_others if taken else complain
        for number in taken:
            signal.signal(number, _on_signal)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.default_int_handler)
        sys.unraisablehook = complain
        was_interrupted = bool(_state.signals)
        if is_outermost:
            _state.signals = 0
        if was_interrupted and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt from None


@contextmanager
def held() -> Iterator[None]:
    """A short step within `remembering`, which a first interrupt doesn't stop. That is left for the next `check`."""
    was_held = _state.is_held
    _state.is_held = was_held or _is_main_thread()
    try:
        yield
    finally:
        if _is_main_thread():
            _state.is_held = was_held
