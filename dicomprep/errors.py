"""The errors that bad input can cause, and the checks on settings that raise them."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable

#: Finds the password of a URL. Digits and a slash after the colon are a port.
PASSWORD = re.compile(r"(://[^/\s:]*):(?!\d+(?:[/\s]|$)|:)(\S*)@")
#: Finds a parameter that signs a URL, with the ? or & before it.
SIGNATURE = re.compile(
    r"[?&](x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|key|keyid|passw(or)?d|secret)|sig|expires)=[^&\s'\"]*",
    re.I,
)


def redact(text: str) -> str:
    """`text` without the passwords and signatures of its URLs."""
    return SIGNATURE.sub("", PASSWORD.sub(r"\1@", text)) if "://" in text else text


class DicomprepError(Exception):
    """Something in the user's files, settings or data can't be used. The message says what, and the mend."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class SettingError(DicomprepError, ValueError):
    """An argument or setting has a value that it can't take."""


class RowError(DicomprepError, IndexError):
    """A row is not in the cache."""


class ErasedError(DicomprepError):
    """A row may no longer be shown."""


class Skip(DicomprepError):
    """One file yields no planes. `reason` is a key of `dicomprep.glossary.REASONS`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = redact(detail)

    def __str__(self) -> str:
        return self.detail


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


def cause(error: BaseException) -> str:
    """What another library's exception says, on one short line and without a full stop."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(redact(text).split())[:300].rstrip(".") or type(error).__name__
