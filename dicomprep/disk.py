"""Files that appear whole or not at all, and read-only maps that hold no file descriptor."""

import ctypes
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dicomprep.errors import DicomprepError, cause

if TYPE_CHECKING:
    import numpy as np

PathLike = str | os.PathLike[str]


def bundled(name: str) -> Path:
    """A data folder of the project: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name with the same suffix; when the block ends, sync it and rename it to `path`."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise DicomprepError(f"Can't write {path}: it is a folder or a device. Name a file.")
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex[:12]}-{path.name[-80:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        try:
            yield temporary
            sync(temporary)
            os.replace(temporary, path)
            sync(path.parent)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise DicomprepError(f"Can't write {path}: {cause(error)}.") from error


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Mapping:
    """Python's own mmap keeps a descriptor per map, and thousands of shards would use them all up."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: PathLike) -> "np.ndarray":
    """The bytes of a file as a read-only array, unmapped when the last view of it goes."""
    import numpy as np

    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return np.asarray(_Mapping(file.fileno(), size)) if size else np.empty(0, np.uint8)
