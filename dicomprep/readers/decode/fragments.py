"""Encapsulated pixel data (PS3.5 A.4): which bytes belong to which frame."""

import struct

from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.readers.blob import Blob

ITEM = b"\xfe\xff\x00\xe0"
STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")


class Fragments:
    """The compressed frames of a file, found without reading them."""

    def __init__(self, blob: Blob, offset: int, declared_frames: int | None, limits: Limits, streams: bool) -> None:
        """`streams` says that frames begin with the marker of a JPEG family."""
        self._blob = blob
        opening = []
        self._spans: list[tuple[int, int]] = []  # the offset and length of each fragment
        while (head := blob.peek(offset, 16)).startswith(ITEM) and len(head) >= 8:
            (length,) = struct.unpack_from("<I", head, 4)
            offset += 8 + length
            blob.require(offset)
            if blob.size is None:
                limits.check("inflated_bytes", offset)
            if length or not self._spans:
                self._spans.append((offset - length, length))
                opening.append(streams and head[8:].startswith(STREAM_STARTS))
        if len(self._spans) < 2:
            raise Skip("truncated", "the pixel data is truncated: it holds no fragment")
        table = self._spans[0]
        self._spans = self._spans[1:]
        by_marker = [i for i, opens in enumerate(opening[1:]) if opens]
        by_table = self._from_table(*table)
        self.frames = max(declared_frames or 1, len(by_marker) or len(by_table))
        for starts in (list(range(len(self._spans))), by_table, by_marker, [0]):
            if len(starts) == self.frames and starts[0] == 0:
                self._bounds = [*starts, len(self._spans)]
                return
        found = len(by_marker) or len(self._spans)
        raise Skip(
            "truncated" if found < self.frames else "damaged",
            f"NumberOfFrames is {self.frames}, but the pixel data holds {found}",
        )

    def _from_table(self, offset: int, length: int) -> list[int]:
        """The first fragment of each frame by the Basic Offset Table; none if it is empty or wrong."""
        if length > 4 * len(self._spans):
            return []
        places = {start - self._spans[0][0]: i for i, (start, _) in enumerate(self._spans)}
        starts = [places.get(at, -1) for at in struct.unpack_from(f"<{length // 4}I", self._blob.read(offset, length))]
        return starts if -1 not in starts and starts == sorted(set(starts)) else []

    def stream(self, index: int) -> bytes:
        """The compressed bytes of one frame."""
        spans = self._spans[self._bounds[index] : self._bounds[index + 1]]
        return b"".join(self._blob.read(*span) for span in spans)


class BareStream:
    """The one compressed frame of a file whose writer didn't encapsulate it."""

    frames = 1

    def __init__(self, blob: Blob, offset: int, length: int) -> None:
        self._data = bytes(blob.read(offset, length))

    def stream(self, index: int) -> bytes:
        return self._data
