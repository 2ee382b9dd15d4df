"""Distinguishing errors caused by a bad file from bugs in dicomprep."""

import re
import traceback
import zipfile
import zlib
from struct import error as StructError
from types import TracebackType

from dicomprep.errors import Skip, cause

#: The libraries that are handed a file's bytes, or that fetch them. They raise every kind of exception on bad input.
_PARSERS = {
    *("imagecodecs", "PIL", "SimpleITK", "nibabel", "pydicom"),
    *("zipfile", "tarfile", "gzip", "_compression", "compression"),
}
_STORES = {"fsspec", "s3fs", "gcsfs", "adlfs", "paramiko"}


class blaming_the_file:
    """A block in which exceptions become a `Skip`: the file's fault where it can be, and else "internal-error"."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, Skip):
            raise _as_skip(error) from error


def _as_skip(error: Exception) -> Skip:
    if isinstance(error, EOFError):
        return Skip("truncated", f"the file is truncated: {cause(error)}")
    if isinstance(error, zipfile.BadZipFile | zlib.error):
        return Skip("damaged", f"the compressed data is damaged: {cause(error)}")
    if isinstance(error, MemoryError):
        return Skip("over-limit", "there is not enough memory to decode it")
    if (isinstance(error, OSError) and error.errno) or _library_called(error) in _STORES:
        return Skip("unreadable", cause(error))
    if isinstance(error, StructError) or raised_by_a_parser(error):
        return Skip("damaged", f"the file can't be read: {cause(error)}")
    return internal_error(error)


def internal_error(error: Exception) -> Skip:
    """The skip for a fault of dicomprep's own. After its first line comes the traceback."""
    trace = "".join(traceback.format_exception(error))
    return Skip("internal-error", f"dicomprep itself failed, with {type(error).__name__}: {cause(error)}\n{trace}")


def raised_by_a_parser(error: Exception) -> bool:
    return _library_called(error) in _PARSERS


def _library_called(error: Exception) -> str | None:
    """The first parser or store that was entered after dicomprep's own code last ran."""
    called = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__") or frame.f_code.co_filename  # compiled modules have only the second
        package = re.split(r"[./]", module)[0]
        if package == "dicomprep":
            called = None
        elif called is None and package in _PARSERS | _STORES:
            called = package
    return called
