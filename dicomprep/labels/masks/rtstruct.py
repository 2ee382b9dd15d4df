"""The contours of an RT Structure Set (PS3.3 C.8.8.5 and C.8.8.6)."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dicomprep.labels.classes import Classes
from dicomprep.labels.masks.canvas import Canvas, source_shape
from dicomprep.labels.masks.catalogue import Catalogue, Misfit, PlacedStack
from dicomprep.readers.header.elements import Header
from dicomprep.space import raster
from dicomprep.space.patient import Floats, source_placement
from dicomprep.text import count

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_OFF_SLICE = 0.3  # of the gap: how far from its slice a contour may lie


class Structure(NamedTuple):
    name: str
    classes: list[str]
    contours: list[Floats]


def read_rtstruct(header: Header, catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    """Draw the chosen structures. Every slice of their series counts as annotated."""
    rois = {item.integer("ROINumber"): item for item in header.items("StructureSetROISequence")}
    names = {number: roi.text("ROIName") or str(number) for number, roi in rois.items()}
    chosen = {number: classes.of(name) for number, name in names.items()}
    by_frame: dict[str | None, list[Structure]] = {
        roi.text("ReferencedFrameOfReferenceUID"): [] for roi in rois.values()
    }
    images = set()
    for item in header.items("ROIContourSequence"):
        contours = item.items("ContourSequence")
        images |= {
            image.text("ReferencedSOPInstanceUID") for c in contours for image in c.items("ContourImageSequence")
        }
        if chosen.get(number := item.integer("ReferencedROINumber")):
            structure = Structure(names[number], chosen[number], _closed(names[number], contours, notes))
            by_frame[rois[number].text("ReferencedFrameOfReferenceUID")].append(structure)
    canvas = Canvas()
    for frame, structures in (by_frame or {None: []}).items():
        stacks, named = catalogue.referenced(images, _series(header, frame), frame, header.text("PatientID"))
        fitting = [
            stack for stack in stacks if not any(_lies_between(stack, c) for s in structures for c in s.contours)
        ]
        if not fitting:
            which = "its series" if named else "any series in its frame of reference"
            raise Misfit(f"its contours don't lie on the slices of {which}")
        for stack in fitting:
            canvas.annotate(stack.records)
        _draw_all(canvas, fitting, structures, notes)
    return canvas


def _series(header: Header, frame: str | None) -> set[str | None]:
    frames = header.items("ReferencedFrameOfReferenceSequence")
    own = [item for item in frames if item.text("FrameOfReferenceUID") == frame] or frames
    studies = [study for item in own for study in item.items("RTReferencedStudySequence")]
    return {
        series.text("SeriesInstanceUID") for study in studies for series in study.items("RTReferencedSeriesSequence")
    }


def _closed(name: str, items: list[Header], notes: list[str]) -> list[Floats]:
    contours = []
    for item in items:
        numbers = item.numbers("ContourData")
        if not numbers or len(numbers) % 3:
            raise Misfit(f"a contour of {name!r} is damaged: its Contour Data is not a list of points")
        if (item.text("ContourGeometricType") or "").upper() in _CLOSED and len(numbers) >= 9:
            contours.append(np.reshape(numbers, (-1, 3)))
    if len(contours) < len(items):
        notes.append(f"{name!r} has {count(len(items) - len(contours), 'open contour')} or points, which are left out")
    return contours


def _nearest_slice(stack: PlacedStack, contour: Floats) -> int | None:
    depths = contour @ stack.normal
    place = int(np.abs(stack.depths - depths.mean()).argmin())
    return place if np.abs(depths - stack.depths[place]).max() <= _OFF_SLICE * stack.gap else None


def _lies_between(stack: PlacedStack, contour: Floats) -> bool:
    """Whether a contour is within a stack but on no slice, not even on a missing one."""
    depths = contour @ stack.normal
    if np.ptp(depths) > 2 * _OFF_SLICE * stack.gap:
        return True
    gaps = np.abs(stack.depths - depths.mean()).min() / stack.gap
    return bool(stack.depths[0] < depths.mean() < stack.depths[-1] and _OFF_SLICE < gaps < 1 - _OFF_SLICE)


def _draw_all(canvas: Canvas, stacks: list[PlacedStack], structures: list[Structure], notes: list[str]) -> None:
    drawn = False
    for structure in structures:
        placed: set[int] = set()
        for stack in stacks:
            by_slice = defaultdict(list)
            for number, contour in enumerate(structure.contours):
                if (place := _nearest_slice(stack, contour)) is not None and stack.overlaps(contour):
                    by_slice[place].append(contour)
                    placed.add(number)
            for place, contours in by_slice.items():
                record = stack.records[place]
                outlines = map(source_placement(record).from_patient, contours)
                canvas.draw(record, structure.classes, raster.fill_contours(outlines, source_shape(record)))
        drawn |= bool(placed)
        if lost := len(structure.contours) - len(placed):
            notes.append(f"{structure.name!r} has {count(lost, 'contour')} outside its images")
    if not drawn and any(structure.contours for structure in structures):
        raise Misfit("it lies outside its images")
