"""Checks of the values that users give as settings. Each returns the value, or raises an error that names it."""

import difflib
import math
import numbers
from collections.abc import Iterable

from dicomprep.errors import DicomprepError, SettingError


def suggest(value: object, valid: Iterable[str], most: int = 16) -> str:
    """A sentence that names the valid word nearest to `value`, and the others if they are few."""
    words = {word.lower(): word for word in valid}
    nearest = difflib.get_close_matches(str(value).lower(), words, n=1, cutoff=0.5)
    hint = f"Did you mean {words[nearest[0]]!r}? " if nearest else ""
    return (hint + (f"Choose from: {', '.join(words.values())}." if len(words) <= most else "")).strip()


def one_of(name: str, value: object, valid: Iterable[str]) -> str:
    """`value` as one of the `valid` words, whatever its case and padding."""
    valid = list(valid)
    word = str(value).strip().lower()
    if word not in valid:
        raise SettingError(f"{name} can't be {value!r}. {suggest(value, valid)}")
    return word


def yes_or_no(name: str, value: object) -> bool:
    """A truth value, which may be spelled out as on a command line."""
    return one_of(name, str(value).lower(), ("true", "false", "yes", "no", "1", "0")) in ("true", "yes", "1")


def whole(name: str, value: object, least: int = 1) -> int:
    """`value` as an int of at least `least`."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def within(name: str, value: object, low: float, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not low <= float(value) <= high:
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise SettingError(f"{name} must be a number {span}, not {value!r}.")
    return float(value)


def span(name: str, pair: object, most: float) -> tuple[float, float]:
    """`pair` as a lowest and a highest positive number, up to `most`."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise SettingError(f"{name} must be a lowest and a highest value, not {pair!r}.")
    low = within(f"The lowest {name}", pair[0], 1e-4, most)
    return low, within(f"The highest {name}", pair[1], low, most)


def check_version(path: object, found: int, known: int) -> None:
    """Refuse what a later release stored in a format that this one doesn't know."""
    if found > known:
        raise DicomprepError(
            f"{path} has format version {found}, and this dicomprep reads up to version {known}. Upgrade dicomprep."
        )
