"""Streams of remote files: one that survives a broken connection, and one that fetches each byte only once."""

import io
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from dicomprep.errors import Skip, cause
from dicomprep.readers.blob import Derived
from dicomprep.sources.access import original, retrying

_BLOCK = 1 << 20


class Resuming(Derived):
    """A remote file that is opened again, at the same place, when a read fails.

    Args:
        connect: Opens the file, at a given offset if it can, and says at which it stands.
        size: None if the store doesn't say. The file is then read until it ends.
    """

    def __init__(self, connect: Callable[[int], tuple[IO[bytes], int]], size: int | None, can_seek: bool) -> None:
        self.size = sys.maxsize if size is None else size
        self._is_sized = size is not None
        self._can_seek = can_seek
        self._connect = connect
        self._file: IO[bytes] | None = None
        self._at = 0  # where `_file` stands

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = retrying(lambda: self._read(len(buffer))) if self.position < self.size else b""
        except Exception as error:
            raise Skip("unreadable", f"the download failed: {cause(original(error))}") from error
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _read(self, length: int) -> bytes:
        try:
            if self._file is None:
                self._file, self._at = self._connect(self.position)
            if self._can_seek:
                self._file.seek(self.position)
                self._at = self.position
            while self._at < self.position and (passed := self._file.read(min(self.position - self._at, _BLOCK))):
                self._at += len(passed)
            data = self._file.read(length)
            if not data and (self._is_sized or self._at < self.position):
                raise ConnectionError(f"it ended after {self._at:,} of {self.size:,} bytes")
        except Exception:
            self._disconnect()
            raise
        self._at += len(data)
        return data

    def _disconnect(self) -> None:
        if self._file is not None:
            with suppress(Exception):
                self._file.close()
            self._file = None

    def close(self) -> None:
        self._disconnect()
        super().close()


class Copied(Derived):
    """A stream that is copied to a local file as far as it is read, so that going back costs no download."""

    def __init__(self, stream: IO[bytes], size: int | None, copy: IO[bytes]) -> None:
        if size is None:  # only its end tells
            shutil.copyfileobj(stream, copy, _BLOCK)
        self.size = copy.tell() if size is None else size
        self._stream = stream
        self._copy = copy

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        missing = self.position + len(buffer) - self._copy.seek(0, io.SEEK_END)
        while missing > 0 and (block := self._stream.read(_BLOCK)):
            missing -= self._copy.write(block)
        self._copy.seek(self.position)
        data = self._copy.read(len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
