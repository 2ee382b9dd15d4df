"""The segments of a DICOM Segmentation (PS3.3 C.8.20): binary, fractional or a label map."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dicomprep.labels.classes import Classes
from dicomprep.labels.masks.canvas import Canvas, source_shape
from dicomprep.labels.masks.catalogue import Catalogue, Misfit, PlacedStack
from dicomprep.readers.dicom import DicomImage
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.header.place import cosines, position, spacing
from dicomprep.recipe import Recipe
from dicomprep.space.patient import Floats, grid_placement
from dicomprep.space.raster import Mask
from dicomprep.text import count

_SAME_PLACE = 0.05  # of a gap


def read_seg(image: DicomImage, catalogue: Catalogue, classes: Classes, notes: list[str]) -> Canvas:
    """Draw the chosen segments: by position, or else on the images that their frames refer to."""
    header = image.header
    is_label_map = header.text("SegmentationType") == "LABELMAP"
    segments = {item.integer("SegmentNumber"): item.text("SegmentLabel") for item in header.items("SegmentSequence")}
    background = (header.integer("PixelPaddingValue") or 0) if is_label_map else None
    chosen = {
        n: classes.of(label or str(n), str(n)) for n, label in segments.items() if n is not None and n != background
    }
    frames = [Groups(header, index) for index in range(image.frames)]
    affines = [_affine(groups) for groups in frames]
    if any(affine is None for affine in affines):
        return _by_reference(image, frames, catalogue, chosen)
    return _by_position(image, frames, np.array(affines), catalogue, chosen, notes)


def _masks(image: DicomImage, groups: Groups, chosen: dict[int, list[str]]) -> Iterator[tuple[list[str], Mask]]:
    """The chosen segments of one frame that aren't empty, each with its classes."""
    header = image.header
    kind = header.text("SegmentationType")
    number = groups.number("SegmentIdentificationSequence", "ReferencedSegmentNumber")
    if kind != "LABELMAP" and number not in chosen and len(chosen) != 1:
        raise Misfit(f"frame {groups.index + 1} is of none of its segments")
    own = chosen if kind == "LABELMAP" or number not in chosen else {int(number): chosen[int(number)]}
    if not any(own.values()):
        return
    values: NDArray = image.frame(groups.index, Recipe()).stored()
    least = (header.number("MaximumFractionalValue") or 255) / 2 if kind == "FRACTIONAL" else 1
    for segment, names in own.items():
        if names and (mask := values == segment if kind == "LABELMAP" else values >= least).any():
            yield names, mask


def _affine(groups: Groups) -> Floats | None:
    """From the indices of a frame's pixels to the patient. The third axis is its normal, of one millimetre."""
    directions = cosines(groups)
    origin = position(groups, directions)
    if origin is None or directions is None or (steps := spacing(groups)) is None:
        return None
    placement = grid_placement(origin, directions, steps)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*placement.steps, placement.normal, origin])
    return affine


def _sources(groups: Groups) -> list[Header]:
    return [source for item in groups.items("DerivationImageSequence") for source in item.items("SourceImageSequence")]


def _instances(header: Header) -> set[str | None]:
    series = header.items("ReferencedSeriesSequence")
    return {
        image.text("ReferencedSOPInstanceUID") for item in series for image in item.items("ReferencedInstanceSequence")
    }


def _by_position(
    image: DicomImage,
    frames: list[Groups],
    affines: Floats,
    catalogue: Catalogue,
    chosen: dict[int, list[str]],
    notes: list[str],
) -> Canvas:
    header = image.header
    images = {source.text("ReferencedSOPInstanceUID") for groups in frames for source in _sources(groups)}
    images = images or _instances(header)
    series = {item.text("SeriesInstanceUID") for item in header.items("ReferencedSeriesSequence")}
    if not catalogue.with_uid(images) and any(catalogue.named("sop_uid", uid) for uid in images if uid):
        return _by_reference(image, frames, catalogue, chosen)  # its images have no place
    stacks, named = catalogue.referenced(images, series, header.text("FrameOfReferenceUID"), header.text("PatientID"))
    if not named:
        stacks = [stack for stack in stacks if _lies_on_slices(stack, affines)] or stacks
    thicknesses = [_thickness(stack, affines, frames[0]) for stack in stacks]
    canvas = Canvas()
    total = lost = 0
    for stack in stacks:
        canvas.annotate(stack.records)
    for groups, affine in zip(frames, affines, strict=True):
        for names, mask in _masks(image, groups, chosen):
            slabs = [affine * (1, 1, thickness, 1) for thickness in thicknesses]
            drawn = [
                stack.draw_voxels(canvas, names, mask[None], slab) for stack, slab in zip(stacks, slabs, strict=True)
            ]
            centre = affine[:3] @ (*np.argwhere(mask).mean(axis=0)[::-1], 0, 1)
            total += 1
            lost += not any(drawn) and not any(stack.overlaps(centre[None]) for stack in stacks)
    if lost == total > 0:
        raise Misfit("it lies outside its images")
    if lost:
        notes.append(f"it has {count(lost, 'frame')} outside its images")
    return canvas


def _lies_on_slices(stack: PlacedStack, affines: Floats) -> bool:
    """Whether all frames within a stack lie on slices of it."""
    depths = affines[:, :3, 3] @ stack.normal
    inside = depths[(depths > stack.depths[0] - stack.gap / 2) & (depths < stack.depths[-1] + stack.gap / 2)]
    parallel = np.abs(affines[:, :3, 2] @ stack.normal).min() > 0.9999
    misses = np.abs(inside[:, None] - stack.depths).min(axis=1)
    return bool(parallel and inside.size and misses.max() <= _SAME_PLACE * stack.gap)


def _thickness(stack: PlacedStack, affines: Floats, groups: Groups) -> float:
    """How far a frame reaches. One that was drawn on a slice reaches no other, whatever the header says."""
    gaps = np.diff(np.sort(affines[:, :3, 3] @ affines[0, :3, 2]))
    least = float(gaps[gaps > 0.01].min(initial=np.inf))
    between, thick = (
        groups.number("PixelMeasuresSequence", name) for name in ("SpacingBetweenSlices", "SliceThickness")
    )
    if _lies_on_slices(stack, affines) and (_sources(groups) or not between):
        return stack.gap
    thickness = min(abs(between or thick or np.inf), least)
    return stack.gap if np.isinf(thickness) else thickness


def _by_reference(
    image: DicomImage, frames: list[Groups], catalogue: Catalogue, chosen: dict[int, list[str]]
) -> Canvas:
    """For images without a place in the patient, such as radiographs."""
    canvas = Canvas()
    for uid in filter(None, _instances(image.header)):
        canvas.annotate(catalogue.named("sop_uid", uid))
    for groups in frames:
        for source in _sources(groups) or image.header.items("SourceImageSequence"):
            records = catalogue.named("sop_uid", source.text("ReferencedSOPInstanceUID") or "")
            canvas.annotate(records)
            numbers = source.numbers("ReferencedFrameNumber")
            for record in (record for record in records if not numbers or record["frame"] + 1 in numbers):
                for names, mask in _masks(image, groups, chosen):
                    if mask.shape != source_shape(record):
                        raise Misfit(
                            f"it has the wrong size: {mask.shape}, where {record['path']} has {source_shape(record)}"
                        )
                    canvas.draw(record, names, mask)
    if not canvas.records:
        raise Misfit("it matches no series: it has no positions, and refers to no image of the cache")
    return canvas
