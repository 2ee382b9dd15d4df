"""Files that appear whole or not at all, and read-only maps that hold no file descriptor."""

import ctypes
import errno
import glob
import mmap
import os
import re
import shutil
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.temporary import removing

if TYPE_CHECKING:
    import numpy as np

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

PathLike = str | os.PathLike[str]
#: A file, given by its path or by its content.
File = PathLike | bytes


def bundled(name: str) -> Path:
    """A data folder of the project: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def output_path(path: PathLike) -> Path:
    """The path of something to write. Raises for a URL, which would become a local folder such as "s3:"."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise SettingError(f"Can't write to {os.fspath(path).partition(':')[0]}://. Name a local path, and copy that.")
    return Path(path).expanduser()


@contextmanager
def replacing(path: PathLike, over_dicom: bool = False) -> Iterator[Path]:
    """Yield a temporary name with the same suffix; when the block ends, sync it and rename it to `path`.

    Temporary files that killed writers left for this path are removed first. A DICOM file is replaced only under
    `over_dicom`.
    """
    path = output_path(path)
    if path.exists() and not path.is_file():
        raise DicomprepError(f"Can't write {path}: it is a folder or a device. Name a file.")
    name = path.name[-80:]
    try:
        if not over_dicom and _is_dicom(path):
            raise SettingError(f"{path} is a DICOM file, which is never overwritten. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(f".tmp-{'[0-9a-f]' * 12}-{glob.escape(name)}"):
            _remove_if_abandoned(leftover)
        with _claimed(path.parent, name) as temporary:
            yield temporary
            sync(temporary)
            os.replace(temporary, path)
            sync(path.parent)
    except OSError as error:
        raise DicomprepError(f"Can't write {path}: {cause(error)}.") from error


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """A block that writes into a new or empty folder. If it fails, the folder is left empty."""
    if output_path(folder).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DicomprepError(f"{folder} is not an empty folder. Name a new one, so that nothing is overwritten.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, DicomprepError) as error:
        for path in folder.glob("*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if isinstance(error, OSError):
            raise DicomprepError(f"Can't write to {folder}: {cause(error)}.") from error
        raise


def _is_dicom(path: Path) -> bool:
    with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
        return read_at(file, 128, 4) == b"DICM"
    return False


@contextmanager
def _claimed(folder: Path, name: str) -> Iterator[Path]:
    """A new temporary file, claimed by a lock that the system drops when its holder dies.

    The lock is on a file beside it. On an SMB share, a lock on the file itself would keep its writer out.
    """
    temporary = folder / f".tmp-{uuid.uuid4().hex[:12]}-{name}"
    with removing(_lock_of(temporary)), removing(temporary), _lock_of(temporary).open("xb") as lock:
        if fcntl is not None:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX)
        temporary.touch(exist_ok=False)
        yield temporary


def _lock_of(temporary: Path) -> Path:
    return temporary.with_name(temporary.name + ".lock")


def _remove_if_abandoned(temporary: Path) -> None:
    if fcntl is not None:
        with suppress(OSError), _lock_of(temporary).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            temporary.unlink(missing_ok=True)
            _lock_of(temporary).unlink()


def sync(path: Path) -> None:
    """Flush a file to the disk; or the names in a folder, where its file system can."""
    try:
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not path.is_dir() or error.errno in (errno.EIO, errno.ENOSPC):
            raise


def read_at(file: IO[bytes], offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Mapping:
    """Python's own mmap keeps a descriptor per map, and thousands of shards would use them all up."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: PathLike) -> "np.ndarray":
    """The bytes of a file as a read-only array, unmapped when the last view of it goes."""
    with open(path, "rb", buffering=0) as file:
        return map_open_file(file.fileno())


def map_open_file(descriptor: int) -> "np.ndarray":
    """Like `map_file`. The descriptor may then be closed, and its `flock` still lasts as long as the map."""
    import numpy as np

    size = os.fstat(descriptor).st_size
    if not size:
        return np.empty(0, np.uint8)
    if not hasattr(mmap, "PROT_READ"):  # Windows
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(descriptor, size))
