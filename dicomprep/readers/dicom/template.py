"""The series template: what follows from a header is worked out once, and reused for the slices that agree with it.

A template has *parts*, such as the layout, the steady index columns, and the display with its render steps. Each part
is a function of the header, and remembers the elements that it looked at. So no list of tags has to be kept in step
with the code, and a series that changes one element, as MR does with its windows, renews only the parts that read it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.scan import ScannedElements

T = TypeVar("T")
_MOST_PARTS = 64  # more come only from a program that reads one series under many recipes


class _Part(NamedTuple):
    tags: NDArray[np.int64]  # that its function looked at
    elements: bytes  # which those held
    repairs: set[str]
    result: Any


class _Pattern(NamedTuple):
    """Parts that all hold for a header which has `elements` in `tags`. It never changes, so threads can share it."""

    parts: dict[Hashable, _Part]
    tags: NDArray[np.int64]
    elements: bytes


_last = _Pattern({}, np.empty(0, np.int64), b"")


class Template:
    """The template of one file. It takes its parts from the last file's wherever they hold for this one too.

    Args:
        header: The file's header.
        elements: The same as the scanner found it. Without these, headers can't be compared, and nothing is reused.
    """

    def __init__(self, header: Header, elements: ScannedElements | None) -> None:
        self._header = header
        self._elements = elements
        self._parts: dict[Hashable, _Part] = {}
        self._compared: _Pattern | None = None

    def part(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """The result of `function(header, *arguments)`. Other files share it, so nobody may change it."""
        key = function, arguments
        part = self._parts.get(key)
        if part is None:
            if self._elements is None:
                return function(self._header, *arguments)
            self._adopt(_last, self._elements)
            part = self._parts.get(key) or self._work_out(key, self._elements)
        if part.repairs:
            self._header.repairs |= part.repairs
        return part.result

    def _adopt(self, pattern: _Pattern, elements: ScannedElements) -> None:
        """Take the parts of another file's template that hold for this file too."""
        if pattern is self._compared or len(pattern.parts) > _MOST_PARTS:
            return
        self._compared = pattern
        parts = pattern.parts
        if elements.packed(pattern.tags) != pattern.elements:
            parts = {key: part for key, part in parts.items() if elements.packed(part.tags) == part.elements}
        self._parts = self._parts | parts if self._parts else parts

    def _work_out(self, key: tuple[Callable, tuple], elements: ScannedElements) -> _Part:
        global _last
        function, arguments = key
        watched, seen = self._header.watched()
        result = function(watched, *arguments)
        tags = np.array(sorted(seen), np.int64)
        part = _Part(tags, elements.packed(tags), watched.repairs, result)
        self._parts = self._parts | {key: part}
        all_tags = np.unique(np.concatenate([part.tags for part in self._parts.values()]))
        _last = self._compared = _Pattern(self._parts, all_tags, elements.packed(all_tags))
        return part
