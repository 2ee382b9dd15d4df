"""A short way for plain uncompressed images, whose headers would otherwise cost as much as their pixels.

A file that matches the pattern of the last one shares its template. And since pixels push Python out of the CPU's
caches, where it runs at half its speed or less, a group of files takes each step together. Whatever is unusual is left
to the long way, `Tasks.convert`, which gives the same results and names the faults.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from mmap import mmap
from typing import NamedTuple

import numpy as np

from dicomprep.cache.records import Record
from dicomprep.cache.shards import plane_bytes
from dicomprep.pipeline.workers.jobs import Outcome
from dicomprep.pipeline.workers.records import add_measures, identity, with_steps
from dicomprep.pipeline.workers.tasks import Store, Tasks
from dicomprep.pipeline.workers.template import Template, learn
from dicomprep.pixels.render import prepare
from dicomprep.readers.blob import IN_MEMORY, WORTH_MAPPING, Digest, digest_apart
from dicomprep.readers.decode.fragments import STREAM_STARTS
from dicomprep.readers.slices.own import OWN_TAGS, OwnColumns
from dicomprep.readers.slices.pattern import Pattern
from dicomprep.sources.items import Item
from dicomprep.sources.peeking import Peeked, Peeker, can_peek

_GROUP_FILES = 64
_GROUP_BYTES = 40 << 20
_GROUP_PLANE_BYTES = 8 << 20
_STREAM_START_BYTES = 8
_PATIENCE = 8  # files in a row that the short way doesn't help, as in MR with a window for each slice
_PERIOD = 64  # from then on, two files are tried in so many


class _Matched(NamedTuple):
    """A file after the first step, which reads its header."""

    data: bytes | mmap | Peeked
    header: bytes  # a copy of all before its words, since a file can change
    values: bytes  # of its own elements
    template: Template


class _Drawn(NamedTuple):
    """A file after the second step, which makes its plane. The third stores that, and makes its record."""

    steady: Record
    own: OwnColumns
    values: bytes
    digest: Digest
    plane: np.ndarray
    picture: np.ndarray


_Group = list[tuple[Item, _Matched | _Drawn | None]]


class Shortcut:
    """Converts items, by the short way where it can."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self._peeker = Peeker()
        self._pattern: Pattern | None = None
        self._template: Template | None = None
        self._misses = 0  # files since the last one that was helped
        recipe = tasks.job.recipe
        most = min(max(_GROUP_PLANE_BYTES // plane_bytes(recipe), 1), _GROUP_FILES)
        self._planes = list(np.empty((most, *recipe.shape), recipe.dtype))  # one for each file of a group

    def convert(self, items: Iterable[Item], store: Store, long_way: Callable[[Item], Outcome]) -> Iterator[Outcome]:
        """The outcome of each item, in order."""
        items = iter(items)
        while True:
            with closing(self._peeker):
                group = self._next_group(items)
                states = [
                    self._draw(item, state, plane) if isinstance(state, _Matched) else state
                    for (item, state), plane in zip(group, self._planes, strict=False)
                ]
            if not group:
                return
            for (item, _), drawn in zip(group, states, strict=True):
                yield (drawn and _outcome(drawn, store)) or long_way(item)
                item.data = None

    def _next_group(self, items: Iterator[Item]) -> _Group:
        group: _Group = []
        size = 0
        for plane, item in zip(self._planes, items, strict=False):
            state: _Matched | _Drawn | None = self._match(item)
            if isinstance(state, _Matched) and isinstance(state.data, bytes):  # while they are in the caches
                state = self._draw(item, state, plane)
            group.append((item, state))
            size += item.size
            if state is None or size > _GROUP_BYTES:
                break
        return group

    def _match(self, item: Item) -> _Matched | None:
        if item.skip or item.known_digest or not 0 < item.size <= IN_MEMORY:
            return None
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _PERIOD > 1:
            return None
        try:
            peeked = self._peek(item)
            data = peeked.head if peeked else self._read(item)
            reused = self._pattern and self._pattern.match(data)
            if peeked and not reused:  # learning takes the whole file
                peeked = None
                data = self._read(item)
            if not (found := reused or self._learn(data)) or not (template := self._template):
                return None
            start, values = found
            if not reused or self._misses > 1:  # so that a whole series of odd values isn't drawn in vain
                template.own.read(values)
        except Exception:  # the long way will meet it too, and report it
            return None
        if reused or item.size >= WORTH_MAPPING:  # for large files, the groups alone are worth it
            self._misses = 0
        whole = start + template.frame.words.nbytes <= item.size
        if not whole or start % 2 or start > self.tasks.job.limits.header_bytes:
            return None
        if data[start : start + _STREAM_START_BYTES].startswith(STREAM_STARTS):
            return None
        return _Matched(peeked or data, data[:start], values, template)

    def _peek(self, item: Item) -> Peeked | None:
        """A small local file, as far as the last template's words would have to begin."""
        if not self._template or not can_peek(item) or item.size < self._template.frame.words.nbytes:
            return None
        with self.tasks.reading:
            return self._peeker.peek(item, item.size - self._template.frame.words.nbytes + _STREAM_START_BYTES)

    def _read(self, item: Item) -> bytes | mmap:
        if item.size >= WORTH_MAPPING and item.is_whole_file:
            with self.tasks.blob(item) as blob:
                return blob.data or b""
        with self.tasks.reading:
            data = self.tasks.opener.read(item)
        if item.member is not None and len(data) == item.size:  # so that the long way needn't inflate it again
            item.data = data
        return data

    def _learn(self, data: bytes | mmap) -> tuple[int, bytes] | None:
        """Take the pattern and the template from a file, and match it."""
        with self.tasks.reading:
            lesson = learn(data, self.tasks.job)
        if lesson is None:
            return None
        self._pattern = Pattern(data, lesson.tags, OWN_TAGS)
        self._template = lesson.template
        return self._pattern.match(data)

    def _draw(self, item: Item, matched: _Matched, plane: np.ndarray) -> _Drawn | None:
        source, header, values, (frame, record, own, steps, oddly_turned) = matched
        start = len(header)
        try:
            if isinstance(source, Peeked):
                with self.tasks.reading:
                    data = self._peeker.read(source, item.size + 1, start)
            else:
                data = memoryview(source)
            words = np.ndarray(frame.words.shape, frame.words.dtype, data, start)
            digest = digest_apart(data, start, start + words.nbytes)  # before the plane, as on the long way
            if len(data) != item.size or data[:start].tobytes() != header:
                return None
            if steps is None:
                words, steps = prepare(replace(frame, words=words), self.tasks.job.recipe, (item.ranges or {}).get(0))
                record = with_steps(record, steps, oddly_turned)
            return _Drawn(record, own, values, digest, *steps.apply(words, plane))
        except Exception:  # as above
            return None


def _outcome(drawn: _Drawn, store: Store) -> Outcome | None:
    try:
        record = drawn.steady | drawn.own.read(drawn.values)
        add_measures(record, drawn.plane, drawn.picture)
    except Exception:  # as above
        return None
    record["slot"] = store(drawn.plane)
    return Outcome(records=[record], digest=drawn.digest, identity=identity([record], [drawn.digest.of_pixels]))
