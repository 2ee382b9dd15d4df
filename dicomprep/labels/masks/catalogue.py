"""The images of a cache that a mask file may belong to."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.errors import DicomprepError
from dicomprep.labels.keys import Key, rows_by_key
from dicomprep.labels.masks.canvas import Canvas, source_shape
from dicomprep.space import patient, raster
from dicomprep.space.patient import Floats

_COLUMNS = (
    *patient.COLUMNS,
    *("source", "frame", "source_height", "source_width", "slice_thickness", "modality"),
    *("patient_id", "study_uid", "series_uid", "sop_uid", "frame_of_reference_uid"),
)
_NOT_IMAGES = ("SEG", "RTDOSE")


class Misfit(DicomprepError):
    """A mask file can't be placed. The message is a clause that says why."""


class OfOtherRows(Misfit):
    """A mask file is of images that `rows=` leaves out, which in a folder is no fault."""

    def __init__(self, path: str) -> None:
        super().__init__(f"it is of {path}, which is not among rows=")


class PlacedStack:
    """The source frames of one stack in the patient."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.first = records[0]
        self.normal = patient.source_placement(self.first).normal
        self.depths = np.array([record["position"] for record in records]) @ self.normal
        gaps = np.diff(self.depths)
        self.gap = float(gaps[gaps > 0].min()) if (gaps > 0).any() else abs(self.first["slice_thickness"] or 1.0)

    @property
    def frame(self) -> tuple[str | None, ...]:
        """What stacks have in common whose coordinates are known to mean the same."""
        own = self.first["series_uid"] or self.first["path"]
        return self.first["patient_id"], self.first["frame_of_reference_uid"] or own

    @cached_property
    def bounds(self) -> Floats:
        """The lowest and the highest patient coordinates of its slices, with their thickness."""
        ends = [patient.source_placement(record) for record in (self.first, self.records[-1])]
        height, width = source_shape(self.first)
        points = np.concatenate([end.to_patient([(0, 0), (width, 0), (0, height), (width, height)]) for end in ends])
        reach = np.abs(self.normal) * self.gap / 2
        return np.array([points.min(axis=0) - reach, points.max(axis=0) + reach])

    def overlaps(self, points: Floats) -> bool:
        return bool((points.min(axis=0) < self.bounds[1]).all() and (points.max(axis=0) > self.bounds[0]).all())

    def draw_voxels(self, canvas: Canvas, classes: Sequence[str], voxels: NDArray[np.bool_], affine: Floats) -> bool:
        """Draw a grid of voxels on the slices that cut it. Returns whether any pixel was set."""
        spans = [np.flatnonzero(voxels.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
        if not spans[0].size:
            return False
        voxels = voxels[tuple(slice(span[0], span[-1] + 1) for span in spans)]
        affine = affine.copy()
        affine[:3, 3] += affine[:3, :3] @ [span[0] for span in spans[::-1]]
        reach = raster.corners(affine, voxels.shape) @ self.normal
        drawn = False
        for place in np.flatnonzero((self.depths > reach.min() - 0.01) & (self.depths < reach.max() + 0.01)):
            record = self.records[place]
            mask = raster.sample_voxels(voxels, affine, patient.source_placement(record), source_shape(record))
            drawn |= canvas.draw(record, classes, mask)
        return drawn


class Catalogue:
    """Some rows of a cache, with ways to look them up."""

    def __init__(self, cache: Cache, rows: NDArray[np.int64]) -> None:
        self.cache = cache
        self._count = len(np.unique(rows))
        records = cache.columns(*_COLUMNS).take(rows).to_pylist()
        self.records = {record["row"]: record for record in records if record["modality"] not in _NOT_IMAGES}
        self._keys: dict[str, dict[Key, list[int]]] = {}

    @cached_property
    def whole(self) -> "Catalogue":
        """All rows of the cache. A file's owner is sought among those, or it could pass for another's."""
        rows = self.cache.rows
        return self if self._count == len(rows) else Catalogue(self.cache, rows)

    def named(self, on: str, name: str) -> list[Record]:
        """The records of the rows that `join_labels` would find under one key."""
        if on not in self._keys:
            self._keys[on] = rows_by_key(self.cache, [on])
        return [self.records[row] for row in self._keys[on].get((name,), ()) if row in self.records]

    @cached_property
    def stacks(self) -> list[PlacedStack]:
        chosen = ([self.records[row] for row in stack.rows if row in self.records] for stack in self.cache.stacks())
        return [PlacedStack(records) for records in chosen if records and all(map(patient.is_placed, records))]

    @cached_property
    def _stacks_by_uid(self) -> dict[str, set[int]]:
        found = defaultdict(set)
        for number, stack in enumerate(self.stacks):
            for uid in (
                stack.first["series_uid"],
                stack.first["frame_of_reference_uid"],
                *(r["sop_uid"] for r in stack.records),
            ):
                found[uid].add(number)
        return found

    def with_uid(self, uids: Collection[str | None]) -> list[PlacedStack]:
        """The stacks that have one of some UIDs: of an image, of their series or of their frame of reference."""
        numbers = {number for uid in uids if uid for number in self._stacks_by_uid.get(uid, ())}
        return [self.stacks[number] for number in sorted(numbers)]

    def referenced(
        self, images: Collection[str | None], series: Collection[str | None], frame: str | None, patient_id: str | None
    ) -> tuple[list[PlacedStack], bool]:
        """The stacks that a DICOM object may lie on, and whether it names them, or only shares their coordinates."""
        named = self.with_uid(images) or self.with_uid(series)
        stacks = named or [stack for stack in self.with_uid([frame]) if "localizer" not in stack.first["flags"]]
        if not stacks:
            unknown = any(stack.first["frame_of_reference_uid"] is None for stack in self.stacks)
            hint = " (a cache of an earlier release knows frames of reference only after `ingest --renew`)" * unknown
            raise Misfit(f"it matches no series: it names none of the cache, and has another frame of reference{hint}")
        if len({stack.first["patient_id"] for stack in stacks}) > 1 or not named:  # anonymisers give many one UID
            stacks = [stack for stack in stacks if not patient_id or stack.first["patient_id"] in (patient_id, None)]
        if len({stack.first["patient_id"] for stack in stacks}) != 1:
            raise Misfit("it matches no series of its own patient alone; choose the rows with rows=")
        for stack in stacks:
            if frame and stack.first["frame_of_reference_uid"] not in (None, frame):
                raise Misfit(f"it has another frame of reference than its images, such as {stack.first['path']}")
        return stacks, bool(named)
