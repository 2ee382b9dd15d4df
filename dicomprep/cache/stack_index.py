"""The stacks of a cache: where each row stands among them, which of them can be sampled, and their geometry."""

import math
import warnings
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Rows
from dicomprep.cache.grouping import COLUMNS, group_rows
from dicomprep.cache.parquet import PADDING_SINCE, booleans
from dicomprep.cache.snapshot import Snapshot
from dicomprep.cache.stacks import Stack
from dicomprep.errors import DicomprepError
from dicomprep.recipe import UNITS
from dicomprep.space import geometry
from dicomprep.space.stack_geometry import StackGeometry
from dicomprep.text import count


class StackIndex:
    """All stacks of one version of a cache. A copy of a row has the place of its original.

    Args:
        snapshot: Its tables.
        bridge: Take the slices on either side of a hole for neighbours.

    Attributes:
        stacks: The stacks, in the order of `Cache.stacks()`.
        order: Their rows, end to end.
        starts: Where each stack begins in `order`, and then where the last one ends.
        place: Where each row is in `order`.
        number: Each row's stack.
    """

    def __init__(self, snapshot: Snapshot, bridge: bool) -> None:
        self._snapshot = snapshot
        self._statistics: dict[bool, NDArray[np.float64]] = {}
        self._bridge = bridge
        self._geometries: dict[int, StackGeometry] = {}
        batches = snapshot.columns(*COLUMNS).take(snapshot.live_rows).to_batches(4096)
        stacks, copies = group_rows(record for batch in batches for record in batch.to_pylist())
        lengths = np.array([len(stack) for stack in stacks], np.int64)
        self.stacks = stacks
        self.order = np.array([row for stack in stacks for row in stack.rows], np.int64)
        self.starts = np.concatenate([[0], np.cumsum(lengths)])
        self.place = np.zeros(snapshot.manifest.rows, np.int64)
        self.place[self.order] = np.arange(len(self.order))
        self.number = np.zeros(snapshot.manifest.rows, np.int64)
        self.number[self.order] = np.repeat(np.arange(len(stacks)), lengths)
        for column in (self.place, self.number):
            column[list(copies)] = column[list(copies.values())]
        self._is_broken = np.array([bool(stack.holes) and not bridge for stack in stacks], bool)
        cuts = [self.starts[n] + hole + 1 for n in np.flatnonzero(self._is_broken) for hole in stacks[n].holes]
        self._ends = np.union1d(self.starts, cuts).astype(np.int64)

    def stack_of(self, row: int) -> Stack:
        """The stack that holds a row."""
        return self.stacks[self.number[row]]

    def statistics(self, count_padding: bool) -> NDArray[np.float64]:
        """(rows, 2): the mean and the deviation of each row's stack, or of its own plane if it has no position."""
        if count_padding not in self._statistics:
            self._statistics[count_padding] = self._find_statistics(count_padding or not self.knows_padding)
        return self._statistics[count_padding]

    @cached_property
    def knows_padding(self) -> bool:
        """Whether the index has the pixel padding of all rows. Until it does, that counts in all of them alike."""
        from dicomprep.cache.selecting import read_before

        return not read_before(self._snapshot, PADDING_SINCE)[self._snapshot.live_rows].any()

    def _find_statistics(self, count_padding: bool) -> NDArray[np.float64]:
        rows = self._snapshot.live_rows
        is_placed = booleans(self._snapshot.columns("position")[0].is_valid())
        counted = rows[~is_placed[rows] | (self.order[self.place[rows]] == rows)]  # a copy is not counted again
        found = np.zeros((len(self.place), 2))
        groups = np.where(is_placed[counted], self.number[counted], -1 - counted)
        found[counted] = mean_and_std(self._snapshot, counted, groups, count_padding)
        copies = np.setdiff1d(rows, counted)
        found[copies] = found[self.order[self.place[copies]]]
        return found

    @cached_property
    def has_one_scale(self) -> NDArray[np.bool_]:
        """For each row, whether the slices of its stack share one window. A row without a position stands alone."""
        if self._snapshot.manifest.recipe.window in UNITS:
            return np.ones(len(self.number), bool)
        position, *ends = self._snapshot.columns("position", "window_low", "window_high").columns
        is_placed = booleans(position.is_valid())
        windows = np.column_stack([self.number, *(end.to_numpy() for end in ends)])
        stacks = np.unique(windows[is_placed & ~np.isnan(windows).any(axis=1)], axis=0)[:, 0]
        return ~is_placed | ~np.isin(self.number, stacks[1:][np.diff(stacks) == 0])

    def whole_stacks(self, rows: Rows) -> Rows:
        """All rows of the stacks that hold some rows."""
        return self.order[np.isin(self.number[self.order], self.number[rows])]

    def neighbours(self, rows: Rows, offsets: Rows) -> Rows:
        """For each row, the rows at `offsets` from it. The slices at its stack's ends, and at a hole, repeat."""
        places = self.place[rows][..., None]
        run = np.searchsorted(self._ends, places, "right")
        return self.order[np.clip(places + offsets, self._ends[run - 1], self._ends[run] - 1)]

    def aligned_neighbours(self, rows: Rows, offsets: Rows) -> Rows:
        """The rows at `offsets` from some rows in their stacks, to be laid on them. Raises unless they line up."""
        if offsets.any():
            self.check_aligned(rows)
        return self.neighbours(rows, offsets)

    def are_unaligned(self, rows: Rows) -> NDArray[np.bool_]:
        """For each of some rows, whether the slices of its stack were trimmed or flipped differently."""
        recipe = self._snapshot.manifest.recipe
        return (
            self._unaligned[self.number[rows]] if recipe.trim or recipe.flip != "none" else np.zeros(rows.shape, bool)
        )

    def have_holes(self, rows: Rows) -> NDArray[np.bool_]:
        """For each of some rows, whether its stack has a hole that isn't bridged."""
        return self._is_broken[self.number[rows]]

    def check_aligned(self, rows: Rows) -> None:
        """Raise if the slices of any of these rows' stacks were trimmed or flipped differently."""
        folder = self._snapshot.name
        if (wrong := self.are_unaligned(rows)).any():
            raise DicomprepError(
                f"The slices of the stack of row {rows[wrong][0]} of {folder} were each trimmed or flipped by "
                "themselves, so they don't line up. Ingest without trim and flip, or use dp.Patches, which places each "
                "slice in the patient. If they are the frames of one file, ingest with --renew."
            )

    @cached_property
    def _unaligned(self) -> NDArray[np.bool_]:
        """For each stack, whether its slices differ in their crop or flip."""
        rows = self._snapshot.live_rows
        firsts = self.order[self.starts[self.number[rows]]]
        unaligned = np.zeros(len(self.stacks), bool)
        for column in self._snapshot.columns(*geometry.COLUMNS).columns:
            values = column.to_numpy()
            unaligned[self.number[rows[values[rows] != values[firsts]]]] = True
        return unaligned

    def check_whole(self, stack: Stack) -> None:
        """Raise if a stack has a hole, which would be filled with made-up tissue."""
        if stack.holes and not self._bridge:
            hole = stack.holes[0]
            folder = self._snapshot.name
            raise DicomprepError(
                f"The stack of row {stack.rows[0]} of {folder} has a gap of {stack.gaps[hole]:.4g} mm after row "
                f"{stack.rows[hole]}, where slices are missing. Ingest those, or to fill the gap "
                "from the slices beside it, open the cache with dp.Cache(path, bridge=True)."
            )

    def without_holes(self, rows: Rows) -> Rows:
        """Some rows without those whose stacks have holes. It warns of those, and raises if none is left."""
        broken = self.have_holes(rows)
        if broken.all():
            self.check_whole(self.stacks[self.number[rows[0]]])
        if broken.any():
            left_out = count(len(np.unique(self.number[rows[broken]])), "stack")
            warnings.warn(
                f"{left_out} with a gap of several slices, such as that of row {rows[broken][0]}, can't be sampled. "
                "To fill such gaps, open the cache with dp.Cache(path, bridge=True).",
                stacklevel=4,
            )
        return rows[~broken]

    def geometry(self, stack: Stack) -> StackGeometry:
        """The geometry of any stack, with or without holes. Raises unless it is a volume."""
        records = self._snapshot.geometries.take(self._snapshot.check_rows(stack.rows)).to_pylist()
        return StackGeometry(records).checked(self._snapshot.manifest.recipe.shape)

    def volume_of(self, row: int) -> StackGeometry:
        """The geometry of a row's stack, to be sampled. Raises unless that is a volume without holes."""
        number = self.number.item(row)
        if number not in self._geometries:
            self.check_whole(self.stacks[number])
            self._geometries[number] = self.geometry(self.stacks[number])
        return self._geometries[number]


def mean_and_std(
    snapshot: Snapshot, rows: NDArray[np.int64], groups: NDArray[np.int64], count_padding: bool = False
) -> NDArray[np.float64]:
    """The mean and the deviation of groups of rows, from the index alone.

    The margin around a picture never counts, and its pixel padding only with `count_padding`.

    Returns:
        (N, 2) on the scale 0..1: for each row, those of all rows that have its number in `groups`.
    """
    table = snapshot.columns("mean", "std", "padding", "inner_mean", "inner_std", *geometry.COLUMNS).take(rows)
    mean, std, padding, inner_mean, inner_std, *placing = (
        column.to_numpy().astype(np.float64) for column in table.columns
    )
    _, firsts, kinds = np.unique(np.column_stack(placing), axis=0, return_index=True, return_inverse=True)
    shown = np.array([math.prod(geometry.geometry_of(record).inner) for record in table.take(firsts).to_pylist()])
    is_padded = ~np.isnan(padding) & (not count_padding)
    # The share of each plane that counts. The margin around its picture is 0, so it adds to neither sum.
    counted = shown[kinds.ravel()] / math.prod(snapshot.manifest.recipe.shape) * np.where(is_padded, 1 - padding, 1)
    sums = np.where(is_padded, inner_mean * counted, mean)
    squares = np.where(is_padded, (inner_std**2 + inner_mean**2) * counted, std**2 + mean**2)
    groups = np.unique(groups, return_inverse=True)[1]
    shares = np.bincount(groups, counted).clip(min=np.finfo(float).tiny)
    means = np.bincount(groups, sums) / shares
    variances = np.bincount(groups, squares) / shares - means**2
    return np.column_stack([means, np.sqrt(variances.clip(0))])[groups]
