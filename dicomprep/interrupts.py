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
    blocks: int = 0  # of `remembering`, one within the other
    signals: int = 0  # that have come in them
    is_held: bool = False


_state = _State()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_signal(*_: object) -> None:
    if not _state.blocks:  # the handler is just being put back
        raise KeyboardInterrupt
    _state.signals += 1
    if not _state.is_held or _state.signals > 1:  # a step may hang, as on a dead disk
        raise KeyboardInterrupt


def has_come() -> bool:
    """Whether an interrupt has come within `remembering`."""
    return bool(_state.blocks and _state.signals) and _is_main_thread()


def check() -> None:
    """Raise a `KeyboardInterrupt` if one has come."""
    if has_come():
        raise KeyboardInterrupt


@contextmanager
def remembering() -> Iterator[None]:
    """A block that ends in a `KeyboardInterrupt` if one came. It leaves alone any handler of the program's own."""
    if not _is_main_thread():
        yield
        return
    stops = (signal.SIGINT, signal.SIGTERM)
    outer_blocks = _state.blocks
    free = (signal.default_int_handler, *([] if outer_blocks else [_on_signal]))  # ours may have been left behind
    taken = [number for number in stops if signal.getsignal(number) in free]
    complain = sys.unraisablehook

    def complain_of_others(lost: Any) -> None:
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            complain(lost)

    if not outer_blocks:
        _state.signals = 0
        _state.is_held = False
    is_raised = False
    try:
        _state.blocks += 1
        sys.unraisablehook = complain_of_others if taken else complain
        for number in taken:
            signal.signal(number, _on_signal)
        yield
    except KeyboardInterrupt:
        is_raised = True
        raise
    finally:
        _state.blocks = outer_blocks
        sys.unraisablehook = complain
        for number in taken:
            signal.signal(number, signal.default_int_handler)
        if _state.signals and not is_raised:
            raise KeyboardInterrupt from None


@contextmanager
def held() -> Iterator[None]:
    """A short step within `remembering`, which a first interrupt doesn't stop. That is left for the next `check`."""
    if not _is_main_thread():
        yield
        return
    was_held = _state.is_held
    try:
        _state.is_held = True
        yield
    finally:
        _state.is_held = was_held
