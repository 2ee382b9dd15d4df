"""A short way for plain uncompressed images, whose headers would otherwise cost as much as their pixels.

A file that matches the pattern of the last one shares its template. And since pixels push Python out of the CPU's
caches, where it runs at half its speed or less, a group of files takes each step together. Whatever is unusual is left
to the long way, `Tasks.convert`, which gives the same results and names the faults.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from mmap import mmap
from typing import NamedTuple

import numpy as np

from dicomprep.cache.records import Record
from dicomprep.pipeline.workers.jobs import Outcome
from dicomprep.pipeline.workers.records import Measures, add_measures, identity, make_plane, with_steps
from dicomprep.pipeline.workers.tasks import Store, Tasks
from dicomprep.pipeline.workers.template import Template, learn
from dicomprep.pixels.render import prepare
from dicomprep.readers.blob import IN_MEMORY, WORTH_MAPPING, Digest, digest_apart
from dicomprep.readers.decode.fragments import STREAM_STARTS
from dicomprep.readers.slices.own import OWN_TAGS, OwnColumns
from dicomprep.readers.slices.pattern import Pattern
from dicomprep.sources.items import Item

_GROUP_FILES = 32
_GROUP_BYTES = 40 << 20
_PATIENCE = 8  # files in a row that the short way doesn't help, as in MR with a window for each slice
_PERIOD = 64  # from then on, two files are tried in so many


class _Matched(NamedTuple):
    """A file after the first step, which reads its header."""

    data: bytes | mmap
    header: bytes  # a copy of all before its words, since a mapped file can change
    values: bytes  # of its own elements
    template: Template


class _Drawn(NamedTuple):
    """A file after the second step, which stores its plane. The third makes its record."""

    steady: Record
    own: OwnColumns
    values: bytes
    digest: Digest
    measures: Measures
    slot: int


class Shortcut:
    """Converts items, by the short way where it can."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self._pattern: Pattern | None = None
        self._template: Template | None = None
        self._misses = 0  # files since the last one that was helped

    def convert(self, items: Iterable[Item], store: Store, long_way: Callable[[Item], Outcome]) -> Iterator[Outcome]:
        """The outcome of each item, in order."""
        group: list[tuple[Item, _Matched | _Drawn | None]] = []
        size = 0
        for item in items:
            state: _Matched | _Drawn | None = self._match(item)
            if isinstance(state, _Matched) and item.size < WORTH_MAPPING:  # while its bytes are in the caches
                state = self._draw(item, state, store)
            group.append((item, state))
            size += item.size
            if state is None or len(group) == _GROUP_FILES or size > _GROUP_BYTES:
                yield from self._finish(group, store, long_way)
                group = []
                size = 0
        yield from self._finish(group, store, long_way)

    def _finish(
        self, group: list[tuple[Item, _Matched | _Drawn | None]], store: Store, long_way: Callable[[Item], Outcome]
    ) -> Iterator[Outcome]:
        states = [self._draw(item, state, store) if isinstance(state, _Matched) else state for item, state in group]
        for (item, _), drawn in zip(group, states, strict=True):
            yield (drawn and _outcome(drawn)) or long_way(item)
            item.data = None

    def _match(self, item: Item) -> _Matched | None:
        if item.skip or item.known_digest or not 0 < item.size <= IN_MEMORY:
            return None
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _PERIOD > 1:
            return None
        try:
            data = self._read(item)
            reused = self._pattern and self._pattern.match(data)
            if not (found := reused or self._learn(data)) or not (template := self._template):
                return None
            start, values = found
            if not reused or self._misses > 1:  # so that a whole series of odd values isn't drawn in vain
                template.own.read(values)
        except Exception:  # the long way will meet it too, and report it
            return None
        if reused or item.size >= WORTH_MAPPING:  # for large files, the groups alone are worth it
            self._misses = 0
        whole = start + template.frame.words.nbytes <= len(data) == item.size
        if not whole or start % 2 or start > self.tasks.job.limits.header_bytes:
            return None
        if data[start : start + 8].startswith(STREAM_STARTS):
            return None
        return _Matched(data, data[:start], values, template)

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

    def _draw(self, item: Item, matched: _Matched, store: Store) -> _Drawn | None:
        data, header, values, (frame, record, own, steps, oddly_turned) = matched
        start = len(header)
        try:
            words = np.ndarray(frame.words.shape, frame.words.dtype, data, start)
            digest = digest_apart(data, start, start + words.nbytes)  # before the plane, as on the long way
            if data[:start] != header:
                return None
            if steps is None:
                words, steps = prepare(replace(frame, words=words), self.tasks.job.recipe, (item.ranges or {}).get(0))
                record = with_steps(record, steps, oddly_turned)
            plane, measures = make_plane(steps, words)
        except Exception:  # as above
            return None
        return _Drawn(record, own, values, digest, measures, store(plane))


def _outcome(drawn: _Drawn) -> Outcome | None:
    try:
        record = drawn.steady | drawn.own.read(drawn.values)
    except ValueError:
        return None
    add_measures(record, drawn.measures)
    record["slot"] = drawn.slot
    return Outcome(records=[record], digest=drawn.digest, identity=identity([record], [drawn.digest.of_pixels]))
