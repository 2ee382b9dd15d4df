"""The files in an answer of WADO-RS, one at a time as they arrive."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from dicomprep.sources.pacs.server import Interrupted

_LONGEST_HEAD = 1 << 16  # of a part


def whole(blocks: Iterable[bytes], make_room: Callable[[int], None]) -> Iterator[bytes]:
    """The one file of an answer that has no parts."""
    body = io.BytesIO()
    for block in blocks:
        body.write(block)
        make_room(body.tell())
    yield body.getvalue()


def parts_of(blocks: Iterable[bytes], boundary: bytes, make_room: Callable[[int], None]) -> Iterator[bytes]:
    """The bodies of a multipart message (RFC 2046 5.1.1), which must end with its closing delimiter.

    `make_room` is told the size of a body as it grows. Each is written once, and never copied.
    """
    delimiter = b"\r\n--" + boundary
    blocks = iter(blocks)
    held = b"\r\n"
    start = 0

    def read_more(keep_from: int) -> None:
        nonlocal held, start
        if (block := next(blocks, None)) is None:
            raise Interrupted("The server's answer ends early.")
        held = held[keep_from:] + block
        start = 0

    def read_until(mark: bytes, check: Callable[[int], None]) -> bytes:
        nonlocal start
        body = io.BytesIO()
        while (end := held.find(mark, start)) < 0:
            # Mostly nothing could be the start of the mark, and then the next block needn't be joined to anything.
            ends = range(max(len(held) - len(mark), start), len(held) + 1)
            safe = next(place for place in ends if mark.startswith(held[place:]))
            body.write(memoryview(held)[start:safe])
            check(body.tell())
            read_more(safe)
        body.write(memoryview(held)[start:end])
        check(body.tell())
        start = end + len(mark)
        return body.getvalue()

    def check_head(size: int) -> None:
        if size > _LONGEST_HEAD:
            raise Interrupted("A part of the server's answer has no headers.")

    read_until(delimiter, check_head)
    while True:
        while len(held) - start < 2:
            read_more(start)
        if held.startswith(b"--", start):
            with suppress(Interrupted):
                read_more(start)  # to the end of the answer, so that its connection is used again
            return
        read_until(b"\r\n\r\n", check_head)
        yield read_until(delimiter, make_room)
