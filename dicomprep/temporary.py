"""Temporary folders, and their end. All that may hold pixels or identifiers lie in one private place under TMPDIR.

A folder is in use while some program holds a shared `flock` on its lock file. The last to let go removes it: when its
work is done, when it exits, or on SIGTERM. The system drops the lock of a program that is killed, and so `sweep` finds
that program's folders free.

A thread can't catch SIGTERM, and a DataLoader's worker ends before its program does. Each of those starts a *keeper*:
a small process that runs this file, waits for the program's end, and sweeps.
"""

import atexit
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from dicomprep.errors import DicomprepError, cause

try:
    import fcntl
except ImportError:  # Windows, where a killed program's folders stay
    fcntl = None  # type: ignore[assignment]

_LOCK = ".in-use"
_KEEPERS_PAUSE = 0.02  # seconds between two looks at the program
_HANDLERS_TIME = 0.5  # seconds in which the main thread may answer SIGTERM itself
_TERMINATED = 128 + signal.SIGTERM  # the exit status, as a shell gives it

#: By path: what removes each folder or file that this process has to clear away.
_removers: dict[Path, Callable[[], None]] = {}
#: The descriptors of the locks that this process holds.
_locks: set[int] = set()
#: The descriptor to which Python writes the signals that arrive, once a thread watches those.
_wakeups: list[int] = []
_ending = threading.RLock()


class Folder:
    """A new temporary folder for one piece of work. As a context manager, it gives its path and then removes it.

    Examples:
        >>> with Folder() as path:
        ...     _ = (path / "notes.txt").write_text("gone in a moment")
        >>> path.exists()
        False
    """

    def __init__(self) -> None:
        holder = _place() / uuid.uuid4().hex
        self.path = holder / "files"  # apart from the lock file, so that it is empty
        with _explaining():
            _remove_at_the_end(holder, _hold(holder))
            self._finalizer = weakref.finalize(self, _remove_now, holder)
            self.path.mkdir(0o700)

    def remove(self) -> None:
        """Remove it with all that it holds."""
        self._finalizer()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def lasting_folder(name: str) -> Path:
    """The temporary folder of a name, which lasts until the program ends.

    A program's workers get the same folder, however they were started. So do the user's other programs that ask for
    this name, such as the ranks of a machine; it then goes with the last of them.
    """
    import multiprocessing

    folder = _place() / name
    if folder in _removers and folder.exists():
        return folder
    process = multiprocessing.current_process()
    program = hashlib.blake2b(process.authkey, digest_size=8).hexdigest()  # workers inherit this key
    with _explaining():
        in_use = _hold(folder)
        claim = _lock(folder / f".kept-for-{program}", exclusive=True)  # None if the program has the folder already
        locks = [in_use] if claim is None else [in_use, claim]
        if process.name == "MainProcess":
            _remove_at_the_end(folder, *locks)
            _watch_for_sigterm()
            return folder
        if claim is not None:
            parent = multiprocessing.parent_process()  # None while a spawned worker loads its arguments
            _start_keeper(getattr(parent, "pid", os.getppid()), *locks)
    for lock in locks:
        _close(lock)
    return folder


@contextmanager
def removing(path: Path) -> Iterator[None]:
    """A block at whose end a file is removed, and on SIGTERM too. It is for one that has to lie beside an output."""
    _removers[path] = partial(path.unlink, missing_ok=True)
    _set_sigterm_handler()
    try:
        yield
    finally:
        _remove_now(path)


def sweep() -> None:
    """Remove the folders that killed programs have left."""
    with suppress(OSError, DicomprepError):
        place = _place()
        if fcntl is not None and place.exists():
            check_private(place)
            for folder in place.iterdir():
                _remove_if_free(folder)


def check_private(folder: Path) -> None:
    """Raise a `PermissionError` unless a folder is the user's own, and closed to all others."""
    status = folder.lstat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError(f"others own {folder} or can read it")


def _place() -> Path:
    with _explaining():
        return Path(tempfile.gettempdir(), f"dicomprep-temporary-{os.getuid() if os.name == 'posix' else 'files'}")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DicomprepError(
            f"Can't make a temporary folder in {tempfile.tempdir or 'TMPDIR'}: {cause(error)}. "
            "Set TMPDIR to another folder."
        ) from error


# Locks


def _hold(folder: Path) -> int:
    """Make a folder if it is missing, and return the lock that marks it as in use."""
    if not _locks:
        sweep()
    while True:
        with suppress(FileExistsError):
            folder.parent.mkdir(0o700)
        with suppress(FileNotFoundError):  # another program has just removed it
            check_private(folder.parent)
            with suppress(FileExistsError):
                folder.mkdir(0o700)
            if (lock := _lock(folder / _LOCK, exclusive=False)) is not None:
                return lock


def _lock(path: Path, exclusive: bool) -> int | None:
    """Lock a file, and return its descriptor. None if it is gone by then, or if it can't be had exclusively at once."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    _locks.add(descriptor)
    with suppress(BlockingIOError, FileNotFoundError):
        if fcntl is not None:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    _close(descriptor)
    return None


def _close(lock: int) -> None:
    _locks.discard(lock)
    os.close(lock)


def _remove_if_free(folder: Path) -> None:
    """Remove a folder unless it is in use. It is renamed first, so that a worker which still runs can't add to it."""
    with suppress(OSError):
        if (lock := _lock(folder / _LOCK, exclusive=True)) is None:
            return
        if fcntl is None:  # Windows renames no folder with an open file
            _close(lock)
        try:
            shutil.rmtree(folder.rename(folder.with_name(uuid.uuid4().hex)), ignore_errors=True)
        finally:
            if fcntl is not None:
                _close(lock)
        folder.parent.rmdir()  # if it is empty now


# The end of a program


def _remove_at_the_end(folder: Path, *locks: int) -> None:
    def let_go() -> None:
        for lock in locks:
            _close(lock)
        _remove_if_free(folder)

    _removers[folder] = let_go
    _set_sigterm_handler()
    if threading.current_thread() is not threading.main_thread():
        _start_own_keeper(os.getpid())


def _remove_now(path: Path) -> None:
    if remove := _removers.pop(path, None):
        remove()
    _set_sigterm_handler()


@atexit.register
def _remove_all() -> None:
    with _ending:  # so that the thread that watches ends no program in the middle of this
        for path in list(_removers):
            with suppress(OSError):
                _remove_now(path)


def _set_sigterm_handler() -> None:
    """Catch SIGTERM for as long as there is something to remove, unless the program has a handler of its own."""
    before, after = (signal.SIG_DFL, _on_sigterm) if _removers else (_on_sigterm, signal.SIG_DFL)
    if signal.getsignal(signal.SIGTERM) is before and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, after)


def _on_sigterm(*_: object) -> None:
    """Clear away, and end as without a handler. Called from a later handler, as Lightning does, it does nothing."""
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        _remove_all()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(_TERMINATED)  # the first process of a container survives that signal


def _watch_for_sigterm() -> None:
    """Have a thread end the program on SIGTERM, should the main one be stuck outside Python, where no handler runs.

    The ranks of a job that has lost one are stuck so, and that is just when they get SIGTERM.
    """
    if _wakeups or fcntl is None or threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if (earlier := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:  # an event loop has it
        signal.set_wakeup_fd(earlier)
    _wakeups.append(writer)

    def watch() -> None:
        while signal.SIGTERM not in os.read(reader, 64) or signal.getsignal(signal.SIGTERM) is not _on_sigterm:
            pass
        time.sleep(_HANDLERS_TIME)
        _remove_all()
        os._exit(_TERMINATED)

    threading.Thread(target=watch, name="dicomprep-sigterm", daemon=True).start()


def _reset_after_fork() -> None:
    """A forked child neither removes its parent's folders, nor keeps them in use, nor passes its signals on."""
    if _wakeups and threading.current_thread() is threading.main_thread():
        signal.set_wakeup_fd(-1)
    _wakeups.clear()
    _removers.clear()
    for lock in list(_locks):
        _close(lock)
    _set_sigterm_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


# The keeper


def _start_keeper(program: int, *locks: int) -> None:
    """Start a process that holds some locks until a program has ended, and then sweeps."""
    if fcntl is None:
        return
    path = os.pathsep.join(filter(None, map(str, sys.path)))
    subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(program), *map(str, locks)],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "TMPDIR": tempfile.gettempdir()},
        pass_fds=locks,
        start_new_session=True,  # so that a signal to the program's group spares it
    )


_start_own_keeper = cache(_start_keeper)


def _keep(program: int, *locks: int) -> None:
    import psutil

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all of a job's processes
    if os.fork():  # so that the keeper is nobody's child, and whoever started it can go on
        os._exit(0)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(program)
        # A program that has ended is a zombie until its parent asks, and has its locks until its last thread is gone.
        while process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
            time.sleep(_KEEPERS_PAUSE)
    for lock in locks:
        os.close(lock)
    sweep()


if __name__ == "__main__":
    _keep(*map(int, sys.argv[1:]))
