"""The mirror: a local folder of unpacked chunks and tables, within a budget, which a machine's processes share.

A chunk is in use while any process has it mapped, which holds a shared `flock` on it. The least recently opened of the
others are evicted. Files are checked when a process first opens them, so none needs to be synced.
"""

import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from dicomprep import temporary
from dicomprep.checks import whole
from dicomprep.disk import PathLike, map_open_file, output_path
from dicomprep.errors import DicomprepError, cause

Bytes = NDArray[np.uint8]
_LEDGER = "ledger"  # holds a number that the mirror's bytes don't exceed, so that few writes need a scan
_SPARED = 0.01  # of the budget, which one scan frees beyond its need
_RESERVE = 1 << 30  # bytes that are left free on the disk without a budget, unless that is over half of its room


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_in_use(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Mirror:
    """One cache's part of a mirror. The budget is for all parts together.

    Args:
        folder: By default a temporary one for this cache alone, which goes when the program ends.
        budget: In bytes; by default a quarter to a half of the room on the disk.
        cache: The path of the packed cache.
    """

    def __init__(self, folder: PathLike | None, budget: int | None, cache: str) -> None:
        name = f"cache-{xxhash.xxh3_128_hexdigest(os.fsencode(cache))}"
        if folder is None:
            self._root = temporary.lasting_folder(f"mirror-of-{name}")
        else:
            self._root = output_path(folder).absolute() / f"dicomprep-{os.getuid()}"
        self.folder = self._root / name
        self._checked: set[tuple[str, int]] = set()  # names and inodes
        self._in_memory: WeakValueDictionary[str, Bytes] = WeakValueDictionary()
        self._reserve = 0
        try:
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._root.mkdir(0o700, exist_ok=True)
            temporary.check_private(self._root)
            self.folder.mkdir(0o700, exist_ok=True)
            if budget is None:  # a power of two, so that it seldom differs between runs
                room = shutil.disk_usage(self._root).free + sum(size for _, size, _ in self._files())
                budget = 1 << max(room.bit_length() - 2, 0)
                self._reserve = min(_RESERVE, room // 2)
            self.budget = whole("budget, in bytes,", budget)
        except OSError as error:
            raise DicomprepError(f"Can't keep a mirror in {self._root}: {cause(error)}.") from error

    def room(self) -> int:
        """The bytes that this cache can have now: within the budget and the disk, beside what other caches use."""
        try:
            free = shutil.disk_usage(self._root).free
        except OSError:
            return 0
        files = list(self._files())
        held = sum(size for _, size, _ in files)
        taken = sum(size for _, size, path in files if path.parent != self.folder and _is_in_use(path))
        return min(self.budget, held + free - self._reserve) - taken

    def get(self, name: str, fetch: Callable[[], NDArray], is_right: Callable[[Bytes], bool]) -> tuple[Bytes, bool]:
        """A file's bytes, which are fetched if no process has yet; and whether they are mapped from the mirror.

        Where the budget or the disk has no room for them, they stay in memory.
        """
        if (data := self._mapped(name, is_right)) is not None:
            return data, True
        with self._locked(f"lock-{xxhash.xxh3_64_hexdigest(name.encode())[:3]}"):
            if (data := self._mapped(name, is_right)) is not None:
                return data, True
            if (data := self._in_memory.get(name)) is not None:  # another thread has just fetched it
                return data, False
            data = fetch().reshape(-1).view(np.uint8)
            if (mapped := self._store(name, data)) is not None:
                return mapped, True
            self._in_memory[name] = data
            return data, False

    def keep_only(self, names: Collection[str]) -> None:
        """Drop the cache's other files, in use or not, and get within the budget."""
        with self._locked(_LEDGER) as ledger, suppress(OSError):
            for path in self.folder.iterdir():
                if path.name.removesuffix(".tmp") not in names:
                    path.unlink(missing_ok=True)
            if ledger is not None:
                os.pwrite(ledger, self._evict(self.budget).to_bytes(8), 0)

    def _mapped(self, name: str, is_right: Callable[[Bytes], bool]) -> Bytes | None:
        with suppress(FileNotFoundError), open(self.folder / name, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            data = map_open_file(file.fileno())
            status = os.fstat(file.fileno())
            if (name, status.st_ino) in self._checked or is_right(data):
                self._checked.add((name, status.st_ino))
                os.utime(file.fileno())
                return data
            (self.folder / name).unlink()
        return None

    def _store(self, name: str, data: Bytes) -> Bytes | None:
        unfinished = self.folder / f"{name}.tmp"
        try:
            with self._locked(_LEDGER) as ledger:
                if ledger is None or not self._make_room(ledger, len(data)):
                    return None
                file = open(unfinished, "w+b", opener=_private)  # noqa: SIM115
                fcntl.flock(file, fcntl.LOCK_SH)
                file.truncate(len(data))  # from now on a scan counts it
            with file:
                file.write(data.data)
                file.flush()
                with self._locked(_LEDGER):  # or a scan could miss it under both names
                    unfinished.replace(self.folder / name)
                self._checked.add((name, os.fstat(file.fileno()).st_ino))
                return map_open_file(file.fileno())
        except OSError:  # such as a full disk
            unfinished.unlink(missing_ok=True)
            return None

    def _make_room(self, ledger: int, size: int) -> bool:
        held = int.from_bytes(os.pread(ledger, 8, 0))
        lacking = size + self._reserve - shutil.disk_usage(self._root).free
        if held + size > self.budget or lacking > 0:
            held = self._evict(min(int(self.budget * (1 - _SPARED)) - size, held - lacking))
        fits = held + size <= self.budget and size + self._reserve <= shutil.disk_usage(self._root).free
        os.pwrite(ledger, (held + size * fits).to_bytes(8), 0)
        return fits

    def _evict(self, most: int) -> int:
        """Remove unused files until at most so many bytes are left, if that can be. Returns how many are."""
        files = sorted(self._files())
        held = sum(size for _, size, _ in files)
        for _, size, path in files:
            if held <= most:
                break
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                held -= size
        return held

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        """When each file of any cache was last opened, its size, and its path."""
        for path in self._root.glob("cache-*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, path

    @contextmanager
    def _locked(self, name: str) -> Iterator[int | None]:
        """A block under the lock of a file, with its descriptor; or with None where the disk has no room for one."""
        try:
            descriptor = _private(str(self._root / name), os.O_RDWR | os.O_CREAT)
        except OSError:
            descriptor = None
        if descriptor is None:
            yield None
            return
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a forked child has it too
            os.close(descriptor)
