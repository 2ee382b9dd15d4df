"""The images of a cache that an annotation may belong to, by their UIDs and as stacks in the patient."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.cache.reader import Cache
from dicomprep.glossary import Record
from dicomprep.labels.masks.annotation import Grid, Reference
from dicomprep.readers.sniff import VOLUMES
from dicomprep.space import patient, raster
from dicomprep.space.patient import source_placement
from dicomprep.space.stack_geometry import StackGeometry

_UIDS = ("sop_uid", "series_uid", "frame_of_reference_uid")
_COLUMNS = (
    *patient.COLUMNS,
    *_UIDS,
    *("source", "frame", "source_height", "source_width", "slice_thickness", "modality", "encoding"),
    *("patient_id", "issuer", "trigger_time"),
)
_NOT_IMAGES = ("SEG", "RTDOSE")
_LONGEST_CYCLE = 8000  # ms, of a heartbeat or a breath
_ON_GRID = 0.05  # of a voxel


def source_shape(record: Record) -> tuple[int, int]:
    return record["source_height"], record["source_width"]


class StackPhase(StackGeometry):
    """A stack at one phase, with the tests of whether a mask's grid fits it. Each frame of a cine loop is a phase."""

    def __init__(self, records: list[Record], phase: int, in_loop: bool) -> None:
        super().__init__(records)
        self.first = records[0]
        self.phase = phase
        self.in_loop = in_loop

    @property
    def series(self) -> object:
        return self.first["series_uid"] or (self.first["source"], self.first["path"])

    @property
    def coordinate_system(self) -> object:
        """The key of its coordinate system: a Frame of Reference UID, or else the series."""
        return self.first["frame_of_reference_uid"] or self.series

    def moves_against(self, other: "StackPhase") -> bool:
        """Whether two stacks are phases of a movement. Those of a dynamic or a diffusion scan show one anatomy."""
        is_later = self.series == other.series and self.phase != other.phase
        if is_later and (self.in_loop or self.first["encoding"] in VOLUMES):
            return True
        times = self.first["trigger_time"], other.first["trigger_time"]
        if None in times or self.first["modality"] == "PT" or not (is_later or self.series != other.series):
            return False
        return 0 < abs(times[0] - times[1]) < _LONGEST_CYCLE

    @cached_property
    def _source_bounds(self) -> Floats:
        """The lowest and the highest patient coordinates of its slices, with their thickness."""
        height, width = source_shape(self.first)
        corners = [(0, 0), (width, 0), (0, height), (width, height)]
        points = np.concatenate([source_placement(r).to_patient(corners) for r in (self.first, self.records[-1])])
        reach = np.abs(self.normal) * self.half_widths[[0, -1]].max()
        return np.array([points.min(axis=0) - reach, points.max(axis=0) + reach])

    def encloses(self, grid: Grid, wholly: bool) -> bool:
        """Whether a grid lies within the stack, give or take a voxel or two; or if `wholly`, has its very extent."""
        corners = raster.corners(*grid)
        voxel = max(np.abs(grid.affine[:3, :3]).max(), self.thinnest)
        margins = (
            np.array([corners.min(axis=0) - self._source_bounds[0], self._source_bounds[1] - corners.max(axis=0)])
            / voxel
        )
        return bool(np.abs(margins).max() <= 1 if wholly else margins.min() > -2)

    def shares_voxels(self, grid: Grid) -> bool:
        """Whether a grid is the stack's own, or that cropped or padded, in any order of axes."""
        return self._indices_in(grid) is not None

    def has_grid(self, grid: Grid) -> bool:
        """Whether a grid has the very voxels of the stack, and no more but for slices that the stack lacks within."""
        if (indices := self._indices_in(grid)) is None:
            return False
        return not indices.min(axis=(0, 1)).any() and (indices.max(axis=(0, 1)) + 1).tolist() == list(grid.shape[::-1])

    def _indices_in(self, grid: Grid) -> Floats | None:
        """The voxels at three corners of each slice, if pixels and slices are neighbouring voxels of a grid."""
        indices = (self._corners - grid.affine[:3, 3]) @ np.linalg.inv(grid.affine[:3, :3]).T
        whole = indices.round()
        if np.abs(indices - whole).max() > _ON_GRID:
            return None
        sides = np.abs(whole[0, 1:] - whole[0, 0]).sum(axis=1)
        steps = np.abs(np.diff(whole[:, 0], axis=0)).sum(axis=1)
        is_dense = (sides + 1).tolist() == list(source_shape(self.first)[::-1]) and (not steps.size or steps.min() >= 1)
        return whole if is_dense else None

    @cached_property
    def _corners(self) -> Floats:
        height, width = source_shape(self.first)
        centres = [(0.5, 0.5), (width - 0.5, 0.5), (0.5, height - 0.5)]
        return np.array([source_placement(record).to_patient(centres) for record in self.records])


class Catalogue:
    """The rows of a cache that show images, with ways to look them up."""

    def __init__(self, cache: Cache, masks: Container[str] = ()) -> None:
        """`masks` are the paths of mask files, which an ingest of their folder may have taken for images."""
        self.cache = cache
        roots = cache.sources
        records = cache.columns(*_COLUMNS).take(cache.rows).to_pylist()
        self.records = {
            record["row"]: record
            for record in records
            if record["modality"] not in _NOT_IMAGES
            and os.path.join(roots[record["source"]], record["path"]) not in masks
        }

    @cached_property
    def _rows_by_uid(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for row, record in self.records.items():
            for uid in {record[column] for column in _UIDS}:
                found[uid].append(row)
        return found

    def with_uid(self, column: str, uids: Iterable[str]) -> set[int]:
        """The rows that have one of some UIDs in a column."""
        return {row for uid in uids for row in self._rows_by_uid.get(uid, ()) if self.records[row][column] == uid}

    def referenced(self, references: Iterable[Reference]) -> set[int]:
        return {
            row
            for uid, frame in references
            for row in self.with_uid("sop_uid", [uid])
            if frame in (None, self.records[row]["frame"])
        }

    @cached_property
    def stacks(self) -> list[StackPhase]:
        found = []
        for stack in self.cache.stacks():
            records = [self.records[row] for row in stack.rows if row in self.records]
            if not records or not all(map(patient.is_placed, records)):
                continue
            if stack.gaps or len(records) == 1:
                found.append(StackPhase(records, stack.time_point, in_loop=False))
            else:
                found += [StackPhase([record], phase, in_loop=True) for phase, record in enumerate(records)]
        return found

    @cached_property
    def _stack_numbers(self) -> dict[int, int]:
        return {row: number for number, stack in enumerate(self.stacks) for row in stack.rows.tolist()}

    def stacks_of(self, rows: Iterable[int]) -> list[StackPhase]:
        """The stacks that hold some rows. A row without a place in the patient is in none."""
        numbers = {self._stack_numbers[row] for row in rows if row in self._stack_numbers}
        return [self.stacks[number] for number in sorted(numbers)]
