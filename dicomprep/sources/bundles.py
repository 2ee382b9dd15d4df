"""Downloading bundles, such as the series of a PACS, on a few threads."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dicomprep.errors import Skip
from dicomprep.glossary import ARCHIVE
from dicomprep.limits import Limits
from dicomprep.sources.base import Inbox, SourceFile

_LONGEST_WAIT = 0.5  # seconds in one round, in all


class Bundle(NamedTuple):
    """A bundle that is to be downloaded."""

    file: SourceFile
    cached: Mapping[str, bool] = {}  #: by path, the files that a cache has of it, and whether each is up to date


def download(bundles: Sequence[Bundle], limits: Limits) -> Iterator[Iterator[SourceFile]]:
    """The files of some bundles as they arrive, in rounds. Each round must be read to its end.

    After its last file comes the bundle itself. Its `skip` says how it went, and if it came whole, its `address` lists
    the paths of all its files. A round ends when the network has kept it waiting, so that the caller can finish
    what it has begun. An error that ends all downloads is raised after the round in which it happened.
    """
    inbox = Inbox(limits)
    waiting = deque(bundles)
    errors: list[Exception] = []
    left = len(bundles)

    def one_round() -> Iterator[SourceFile]:
        nonlocal left
        patience = _LONGEST_WAIT
        while left and patience > 0:
            started = time.monotonic()
            arrived = inbox.take(patience)
            patience -= time.monotonic() - started
            if not arrived:
                return
            left -= arrived[0].is_bundle
            yield arrived.pop()  # which leaves no reference here to its bytes

    for _ in range(min((bundle.file.source.connections for bundle in bundles), default=0)):
        threading.Thread(target=_work, args=(waiting, inbox, errors), daemon=True).start()
    try:
        while left:
            has_failed = bool(errors)
            yield one_round()
            if has_failed:
                raise errors[0]
    finally:
        inbox.close()


def _work(waiting: deque[Bundle], inbox: Inbox, errors: list[Exception]) -> None:
    """Download bundles until none is left, or an error ends them all."""
    try:
        while not errors:
            try:
                file, cached = waiting.popleft()
            except IndexError:
                return
            inbox.put(file if file.skip else _downloaded(file, cached, inbox))
    except Exception as error:
        errors.append(error)


def _downloaded(file: SourceFile, cached: Mapping[str, bool], inbox: Inbox) -> SourceFile:
    try:
        paths = file.source.members(file, cached, inbox)
    except Skip as failure:
        return file._replace(skip=Skip(failure.reason, failure.detail), address=None, packed_size=0)
    return file._replace(skip=Skip(ARCHIVE, "read file by file"), address=paths, packed_size=0)
