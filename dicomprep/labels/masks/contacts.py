"""How the classes of some masks meet on their source frames. A label map needs that, and the planes don't show it.

Where a frame is scaled, a plane's pixel may be half of one class and half of another, so that both masks have it though
the classes don't overlap. Another pixel may be a third of each of three classes, so that no mask has it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dicomprep.arrays import Int64s
from dicomprep.space import raster
from dicomprep.space.geometry import Geometry
from dicomprep.space.raster import Mask


class Contacts(NamedTuple):
    """Two tables, each in the order of its rows."""

    overlaps: Int64s = np.empty((0, 3), np.int64)  #: a row, and two classes that share pixels of its source frame
    junctions: Int64s = np.empty((0, 4), np.int64)  #: a row, a class, x and y; see `raster.junctions_on_plane`

    @classmethod
    def of_row(cls, row: int, masks: Mapping[int, Mask], covered: Mask, geometry: Geometry) -> "Contacts":
        """Those of one row. Where its classes overlap, their shares don't add up, and it has no junctions.

        Args:
            row: Its number.
            masks: By class, on its source frame.
            covered: The pixels of its plane that some class has.
            geometry: Of that plane.
        """
        labels = np.zeros(next(iter(masks.values())).shape, np.uint16)
        for kind, mask in masks.items():
            np.copyto(labels, kind + 1, where=mask)
        if np.count_nonzero(labels) < sum(map(np.count_nonzero, masks.values())):
            return cls(overlaps=np.insert(overlapping_pairs(masks), 0, row, axis=1))
        junctions = raster.junctions_on_plane(labels, covered, geometry)
        ys, xs = np.nonzero(junctions)
        return cls(junctions=np.column_stack([np.full_like(ys, row), junctions[ys, xs] - 1, xs, ys]))

    @classmethod
    def joined(cls, parts: Sequence["Contacts"]) -> "Contacts":
        """Those of several rows, which come in order."""
        return cls(*map(np.concatenate, zip(cls(), *parts, strict=True)))

    def overlaps_in(self, row: int) -> Int64s:
        """(N, 2): the pairs of classes that overlap in a row."""
        return _lines_of(self.overlaps, row)

    def junctions_in(self, row: int) -> Int64s:
        """(N, 3): the class, x and y of each of a row's junctions."""
        return _lines_of(self.junctions, row)


def _lines_of(table: Int64s, row: int) -> Int64s:
    rows = table[:, 0]
    return table[bisect_left(rows, row) : bisect_right(rows, row), 1:]


def overlapping_pairs(masks: Mapping[int, Mask]) -> Int64s:
    """(N, 2): the pairs of classes whose masks share a pixel."""
    counts = np.zeros(next(iter(masks.values())).shape, np.uint16)
    for mask in masks.values():
        counts += mask
    shared = np.flatnonzero(counts > 1)
    members = np.array([mask.ravel()[shared] for mask in masks.values()], np.float32)
    return np.array(list(masks))[np.argwhere(np.triu(members @ members.T, 1))]
