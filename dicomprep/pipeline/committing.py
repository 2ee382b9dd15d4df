"""When a run commits: soon after it starts, then less often, and when it is interrupted."""

import shutil
import time
import warnings
from pathlib import Path

from dicomprep.cache.writer import CacheWriter
from dicomprep.text import byte_size

FIRST_COMMIT = 1.0
COMMIT_EVERY = 10.0  # seconds; the gap doubles from one to the other


class Committer:
    """Commits a writer now and then, but never while a file is half recorded, which a `with` block marks."""

    def __init__(self, writer: CacheWriter) -> None:
        self._writer = writer
        self._whole = True
        self._committed = 0
        self._warned = False
        self._gap = FIRST_COMMIT
        self._due_at = time.monotonic() + self._gap

    def __enter__(self) -> None:
        """Begin a block that must be committed whole or not at all."""
        self._whole = False

    def __exit__(self, kind: type | None, *details: object) -> None:
        """If the block was interrupted, nothing more is committed."""
        self._whole = kind is None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def commit(self, recorded: int) -> None:
        """Commit, if the count of recorded files has grown."""
        if recorded == self._committed:
            self._due_at = time.monotonic() + FIRST_COMMIT
            return
        with self:
            self._writer.commit()
        self._committed = recorded
        self._gap = min(2 * self._gap, COMMIT_EVERY)
        self._due_at = time.monotonic() + self._gap

    def save_what_is_whole(self) -> None:
        if self._whole:
            self._writer.commit()

    def expect(self, size: int) -> None:
        """Warn, once in a run, if `size` more bytes won't fit."""
        self._warned = self._warned or warn_of_space(self._writer.folder, size)


def warn_of_space(folder: Path, needed: int) -> bool:
    """Warn if `needed` more bytes won't fit in `folder`, which need not exist yet. Returns whether it did."""
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if needed > free:
        warnings.warn(
            f"The disk of {folder} looks too small: the cache needs about {byte_size(needed)} more, and "
            f"{byte_size(free)} is free. Make room, or choose a smaller size or another disk.",
            stacklevel=2,
        )
    return needed > free
