"""A short way through the slices of a series, whose headers would otherwise cost more than their pixels.

A slice that matches the pattern of the last is converted by its template. Whatever is unusual is left to the long way,
`Tasks.convert`, which gives the same results and names the faults.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dicomprep.cache.records import Record
from dicomprep.pipeline.workers.jobs import Outcome
from dicomprep.pipeline.workers.records import Measures, add_measures, identity, make_plane, with_steps
from dicomprep.pipeline.workers.tasks import Tasks
from dicomprep.pipeline.workers.template import Template, learn
from dicomprep.pixels.render import prepare
from dicomprep.readers.blob import Digest, digest_apart
from dicomprep.readers.decode.fragments import STREAM_STARTS
from dicomprep.readers.slices.own import OWN_TAGS, OwnColumns
from dicomprep.readers.slices.pattern import Pattern
from dicomprep.sources.items import Item

_LARGEST = 1 << 20  # bytes. In a larger file the header hardly counts, and mapping saves more.
_PATIENCE = 8  # files in a row that no template is reused for, as in MR with a window for each slice
_PERIOD = 64  # from then on, two files are tried in so many


class Draft(NamedTuple):
    """A slice whose plane is stored, and whose record is yet to be made."""

    steady: Record
    own: OwnColumns
    values: bytes  #: of its own elements
    digest: Digest
    measures: Measures
    slot: int

    def finish(self) -> Outcome | None:
        """Its outcome, or None if it must go the long way after all."""
        try:
            record = self.steady | self.own.read(self.values)
        except ValueError:
            return None
        add_measures(record, self.measures)
        record["slot"] = self.slot
        return Outcome(records=[record], digest=self.digest, identity=identity([record], [self.digest.of_pixels]))


class Shortcut:
    """Drafts small uncompressed slices by the template of the last one."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self._pattern: Pattern | None = None
        self._template: Template | None = None
        self._misses = 0  # files since the last one that a template was reused for

    def draft(self, item: Item, store: Callable[[np.ndarray], int]) -> Draft | None:
        """Make and store an item's plane, unless it must go the long way."""
        if item.skip or item.known_digest or not 0 < item.size <= _LARGEST:
            return None
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _PERIOD > 1:
            return None
        try:
            with self.tasks.reading:
                data = self.tasks.opener.read(item)
            if len(data) != item.size:
                return None
            draft = self._draft(item, data, store)
        except OSError:  # reading errors are skips by now, so this is the cache's disk
            raise
        except Exception:  # the long way will meet it too, and report it
            return None
        if draft is None and item.member is not None:  # so that it isn't inflated twice
            item.data = data
        return draft

    def _draft(self, item: Item, data: bytes, store: Callable[[np.ndarray], int]) -> Draft | None:
        found = self._pattern and self._pattern.match(data)
        if found and self._template:
            self._misses = 0
        if not (found := found or self._learn(data)) or not self._template:
            return None
        start, values = found
        frame, record, own, steps, oddly_turned = self._template
        stop = start + frame.words.nbytes
        if start % 2 or start > self.tasks.job.limits.header_bytes or stop > len(data):
            return None
        if data.startswith(STREAM_STARTS, start):
            return None

        digest = digest_apart(data, start, stop)
        words = np.ndarray(frame.words.shape, frame.words.dtype, data, start)
        if steps is None:
            words, steps = prepare(replace(frame, words=words), self.tasks.job.recipe, (item.ranges or {}).get(0))
            record = with_steps(record, steps, oddly_turned)
        plane, measures = make_plane(steps, words)
        return Draft(record, own, values, digest, measures, store(plane))

    def _learn(self, data: bytes) -> tuple[int, bytes] | None:
        """Take the pattern and the template from a file, and match it."""
        with self.tasks.reading:
            lesson = learn(data, self.tasks.job)
        if lesson is None:
            return None
        shared, self._template = lesson
        self._pattern = Pattern(data, shared, OWN_TAGS)
        return self._pattern.match(data)
