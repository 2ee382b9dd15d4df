"""The errors that bad input can cause."""

from dicomprep.redaction import redact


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


class NothingToPredict(DicomprepError):
    """A model was left without any input."""


class Skip(DicomprepError):
    """One file yields no planes. `reason` is a key of `dicomprep.glossary.REASONS`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = redact(detail)

    def __str__(self) -> str:
        return self.detail


def cause(error: BaseException) -> str:
    """What another library's exception says, on one short line and without a full stop."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(redact(text).split())[:300].rstrip(".") or type(error).__name__
