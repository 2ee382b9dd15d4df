"""Random access to a file's bytes, wherever they are."""

import io
import mmap
import zlib
from contextlib import suppress
from typing import IO, NamedTuple

import xxhash

from dicomprep.errors import Skip

IN_MEMORY = 32 << 20  # smaller files are read in one go; larger ones frame by frame
WORTH_MAPPING = 1 << 20
_CHUNK = 4 << 20


class Digest(NamedTuple):
    """A hash of a file's bytes, and where its pixels lie if they were hashed on their own."""

    value: int
    pixels_start: int | None = None
    pixels_end: int | None = None
    of_pixels: int | None = None

    @property
    def pixels(self) -> slice | None:
        return None if self.pixels_start is None else slice(self.pixels_start, self.pixels_end)


class Blob:
    """A seekable stream and, where it is small, all of its bytes.

    `size` is None for a stream that is inflated as it is read. `path` is set for a whole local file, which
    may be `mapped`. That saves a copy, but makes a SIGBUS of a read error, so only a worker can afford it.
    """

    def __init__(self, stream: IO[bytes], size: int | None, path: str | None = None, mapped: bool = False) -> None:
        self._file = stream
        self.data: bytes | mmap.mmap | None = None
        if mapped and size is not None and WORTH_MAPPING <= size <= IN_MEMORY:
            with suppress(OSError, ValueError):  # not every file system can
                flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
                self.data = mmap.mmap(stream.fileno(), size, flags, mmap.PROT_READ)
        if self.data is None and size is not None and size <= IN_MEMORY:
            self.data = stream.read()
            stream = io.BytesIO(self.data)
            size = len(self.data)
        self.stream = stream
        self.size = size
        self.path = path

    def __enter__(self) -> "Blob":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def peek(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes."""
        if self.data is not None:
            return self.data[offset : offset + length]
        self.stream.seek(offset)
        return self.stream.read(length)

    def read(self, offset: int, length: int) -> bytes | memoryview:
        """Exactly `length` bytes, without a copy where they are in memory."""
        self.require(offset + length)
        if self.data is not None:
            return memoryview(self.data)[offset : offset + length]
        data = self.peek(offset, length)
        if len(data) < length:
            raise Skip("truncated", f"the data ends {length - len(data):,} bytes early")
        return data

    def require(self, end: int) -> None:
        """Raise `Skip` if the file is known to be shorter than `end`."""
        if self.size is not None and end > self.size:
            raise Skip("truncated", f"the file is truncated: it has {self.size:,} of at least {end:,} bytes")

    def digest(self, pixels: slice | None = None) -> Digest:
        """Hash all the bytes. A span of `pixels` is hashed on its own, and its hash seeds that of the rest."""
        if pixels is not None and self.data is not None:
            view = memoryview(self.data)
            of_pixels = xxhash.xxh3_64_intdigest(view[pixels])
            state = xxhash.xxh3_64(view[: pixels.start], of_pixels)
            state.update(view[pixels.stop :])
            return Digest(state.intdigest(), pixels.start, pixels.stop, of_pixels)
        if self.data is not None:
            return Digest(xxhash.xxh3_64_intdigest(self.data))
        state = xxhash.xxh3_64()
        self.stream.seek(0)
        while chunk := self.stream.read(_CHUNK):
            state.update(chunk)
        return Digest(state.intdigest())

    def finish(self) -> None:
        """Read the last of an inflated stream, which checks its CRC. A bomb behind the pixels is left alone."""
        if self.size is None:
            self.stream.read(_CHUNK)


class DerivedStream(io.RawIOBase):
    """A seekable stream computed from the bytes of another."""

    position = 0
    size = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        return self.position


class _Span(DerivedStream):
    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        self.stream = stream
        self.start = start
        self.size = size

    def close(self) -> None:
        self.stream.close()
        super().close()

    def readall(self) -> bytes:
        return self._take(self.size)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, length: int) -> bytes:
        self.stream.seek(self.start + self.position)
        data = self.stream.read(max(0, min(length, self.size - self.position)))
        self.position += len(data)
        return data


class _Inflated(DerivedStream):
    """A stream that is inflated as it is read, so a bomb behind the pixels costs nothing. Going back starts over."""

    def __init__(self, blob: Blob, start: int, window_bits: int) -> None:
        self.blob = blob
        self.start = start
        self.window_bits = window_bits
        self._rewind()

    def _rewind(self) -> None:
        self.inflater = zlib.decompressobj(self.window_bits)
        self.consumed = self.start
        self.produced = 0

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self.position < self.produced:
            self._rewind()
        while self.produced < self.position:
            if not self._inflate(min(self.position - self.produced, _CHUNK)):
                return 0
        data = self._inflate(min(len(buffer), _CHUNK))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _inflate(self, most: int) -> bytes:
        while most and not self.inflater.eof:
            packed = self.inflater.unconsumed_tail
            if not packed:
                packed = self.blob.peek(self.consumed, 1 << 16)
                self.consumed += len(packed)
            data = self.inflater.decompress(packed, most)
            if data or not packed:
                self.produced += len(data)
                return data
        return b""


def span(stream: IO[bytes], start: int, size: int) -> IO[bytes]:
    """Part of a stream, as a stream. Closing it closes the whole."""
    return io.BufferedReader(_Span(stream, start, size))


def inflate(blob: Blob, start: int = 0, *, gzip: bool = False) -> Blob:
    """The content of a gzip file, or of the raw deflate stream that begins at `start`."""
    return Blob(io.BufferedReader(_Inflated(blob, start, 31 if gzip else -15), 1 << 16), None)
