"""A short way through the slices of a series, whose headers would otherwise cost more than their pixels.

What follows from one slice's header is kept as a template. It serves each next slice that has the same bytes in every
element that was looked at, so such a slice needs only its own UID, number, position and time. Whatever is unusual is
left to the long way of `tasks.py`, which gives the same results and names the faults.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dicomprep.cache.records import Record
from dicomprep.errors import Skip
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.pipeline.workers.records import add_plane, identity, with_steps
from dicomprep.pixels.curves import Ramp
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.render import Steps, is_settled, prepare
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode.fragments import STREAM_STARTS
from dicomprep.readers.dicom import DicomImage
from dicomprep.readers.header.dictionary import tag_for
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.parse import Parsed
from dicomprep.readers.header.scan import scan
from dicomprep.readers.header.walk import Head
from dicomprep.readers.slices.own import KEYWORDS, OwnColumns, are_classic
from dicomprep.readers.slices.pattern import Pattern

_LONGEST_PAUSE = 64  # files between two attempts at a template, where none has been of use


class Template(NamedTuple):
    """All that the slices which match one pattern have in common."""

    frame: Frame  #: its words give only their shape and type
    record: Record  #: the steady columns, and those of `steps`
    own: OwnColumns
    steps: Steps | None  #: None where they depend on the pixels
    oddly_turned: bool


class Shortcut:
    """Converts uncompressed slices by the template of the last one. `guard` is the block for reading a new header."""

    def __init__(self, job: Job, guard: AbstractContextManager[None]) -> None:
        self._job = job
        self._guard = guard
        self._pattern: Pattern | None = None
        self._template: Template | None = None  # None for files that must go the long way
        self._misses = 0  # in a row

    def convert(self, blob: Blob, stack_range: Ramp | None) -> tuple[Outcome, np.ndarray] | None:
        """The file's outcome and its plane, or None if it must go the long way."""
        if (data := blob.data) is None:
            return None
        if found := self._pattern and self._pattern.match(data):
            self._misses = 0
        else:
            found = self._learn(blob)
        if not found or not self._template:
            return None
        start, values = found
        frame, record, own_columns, steps, oddly_turned = self._template
        stop = start + frame.words.nbytes
        if start % 2 or start > self._job.limits.header_bytes or stop > len(data):
            return None
        if data[start : start + 8].startswith(STREAM_STARTS):
            return None
        try:
            record = record | own_columns.read(values)
        except ValueError:
            return None
        if not record["sop_uid"]:
            return None

        digest = blob.digest(slice(start, stop))
        words = np.ndarray(frame.words.shape, frame.words.dtype, data, start)
        if steps is None:
            words, steps = prepare(replace(frame, words=words), self._job.recipe, stack_range)
            record = with_steps(record, steps, oddly_turned)
        plane = add_plane(record, steps, words)
        return Outcome(records=[record], digest=digest, identity=identity([record], [digest.of_pixels])), plane

    def _learn(self, blob: Blob) -> tuple[int, list[str]] | None:
        """Take the pattern and the template from a file, and match it. Where each file differs, that is done seldom."""
        assert blob.data is not None
        self._misses += 1
        if self._misses.bit_count() > 1 and self._misses % _LONGEST_PAUSE:
            return None
        if (found := scan(blob.data)) is None:
            return None
        header, pixels = found
        if pixels.offset + pixels.length > len(blob.data):  # as for an undefined length
            return None
        watched, shared = header.watched()
        try:
            with self._guard:
                template = self._make_template(watched, pixels, blob)
        except Skip:
            template = None
        self._template = None if watched.repairs else template
        self._pattern = Pattern(blob.data, shared, [tag_for(keyword) for keyword in KEYWORDS])
        return self._pattern.match(blob.data)

    def _make_template(self, header: Header, pixels: Head, blob: Blob) -> Template | None:
        recipe = self._job.recipe
        image = DicomImage(blob, self._job.limits, Parsed(header, header, pixels, blob))
        self._job.selection.check(image)
        if image.words_at is None or not are_classic(header):
            return None
        frame = image.frame(0, recipe)
        tags = {keyword: image.tag(keyword) for keyword in self._job.tags}
        record = image.steady_columns(0) | tags | {"frame": 0}
        own_columns = OwnColumns(header, oriented=record["orientation"] is not None)
        oddly_turned = not recipe.orient and any(image.display_turn(0))
        steps = prepare(frame, recipe)[1] if is_settled(frame, recipe) else None
        if steps:
            record = with_steps(record, steps, oddly_turned)
        frame.words = np.broadcast_to(frame.words[0, 0], frame.words.shape)  # so that the file's bytes are let go
        return Template(frame, record, own_columns, steps, oddly_turned)
