"""The segments of a DICOM Segmentation (PS3.3 C.8.20): binary, fractional or a label map."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats
from dicomprep.labels.masks.mask_file import (
    Choose,
    MaskFile,
    Section,
    Structure,
    nested,
    references,
    texts,
)
from dicomprep.labels.masks.storage import Piece
from dicomprep.labels.match import PlacementError, Reference, Uids
from dicomprep.readers.dicom.dicom_image import DicomImage
from dicomprep.readers.dicom.header import FrameHeader, Header
from dicomprep.readers.dicom.place import cosines, position, spacing
from dicomprep.recipe import Recipe
from dicomprep.space.patient import grid_placement


class SegFile(MaskFile):
    """A DICOM SEG file."""

    annotates_listed = True

    def __init__(self, image: DicomImage) -> None:
        super().__init__()
        self._image = image
        header = image.header
        self._kind = header.text("SegmentationType")
        self._frames = [FrameHeader(header, index) for index in range(image.frames)]
        self._affines = [_affine(groups) for groups in self._frames]
        listed = nested(header, "ReferencedSeriesSequence", "ReferencedInstanceSequence")
        self.uids = Uids(
            drawn_on=frozenset().union(*map(_sources, self._frames)),
            listed=references(header.items("SourceImageSequence")) or references(listed),
            series=texts(header.items("ReferencedSeriesSequence"), "SeriesInstanceUID"),
            frames_of_reference=texts([header], "FrameOfReferenceUID"),
            patient_id=header.text("PatientID"),
            issuer=header.text("IssuerOfPatientID"),
        )
        self.is_flat = any(affine is None for affine in self._affines)
        segments = header.items("SegmentSequence")
        automatic = [segment for segment in segments if segment.text("SegmentAlgorithmType") == "AUTOMATIC"]
        self.algorithms = frozenset(segment.text("SegmentAlgorithmName") or "unnamed" for segment in automatic)
        checkpoints = [_checkpoint(segment) for segment in automatic]
        if checkpoints and len(checkpoints) == len(segments) and all(checkpoints):
            self.model = checkpoints[0]

    def planes(self) -> Floats:
        return np.reshape([affine[:3, 3] for affine in self._affines if affine is not None], (-1, 3))

    def drawings(self, choose: Choose, phases: int) -> Iterator[Section]:
        header = self._image.header
        is_label_map = self._kind == "LABELMAP"
        background = (header.integer("PixelPaddingValue") or 0) if is_label_map else None
        segments = {
            number: Structure(item.text("SegmentLabel") or str(number), (str(number),), number)
            for item in header.items("SegmentSequence")
            if (number := item.integer("SegmentNumber")) is not None and number != background
        }
        chosen = {number: structure for number, structure in segments.items() if choose(structure)}
        for groups, affine in zip(self._frames, self._affines, strict=True):
            in_frame = chosen
            if not is_label_map:
                stated = groups.number("SegmentIdentificationSequence", "ReferencedSegmentNumber")
                if stated not in segments and len(segments) != 1:
                    raise PlacementError(f"frame {groups.index + 1} is of none of its segments")
                in_frame = {number: chosen[number] for number in chosen if number == stated or len(segments) == 1}
            if not in_frame:
                continue
            values = self._values(groups.index)
            between, thick = (
                abs(groups.number("PixelMeasuresSequence", name) or 0) or None
                for name in ("SpacingBetweenSlices", "SliceThickness")
            )
            for number, structure in in_frame.items():
                if pixels := Piece.of(values == number if is_label_map else values >= self._least):
                    yield Section(structure, _sources(groups), None, pixels, values.shape, affine, between, thick)

    def _values(self, index: int) -> NDArray:
        return self._image.frame(index, Recipe()).stored()

    @cached_property
    def _least(self) -> float:
        """The value from which a pixel is inside. Some fractional files hold only 0 and 1, whatever their maximum."""
        if self._kind != "FRACTIONAL" or all(self._values(index).max() <= 1 for index in range(self._image.frames)):
            return 1
        return (self._image.header.number("MaximumFractionalValue") or 255) / 2


def _checkpoint(segment: Header) -> str | None:
    """The name of the checkpoint that a segment is from, as `export/dicom_seg.py` states it.

    The type AUTOMATIC doesn't tell. Many programs give it to every segment, and so did dicomprep 0.2.
    """
    for algorithm in segment.items("SegmentationAlgorithmIdentificationSequence"):
        if algorithm.text("AlgorithmSource") == "dicomprep":
            return algorithm.text("AlgorithmName")
    return None


def _affine(groups: FrameHeader) -> Floats | None:
    """From the indices of a frame's pixels to the patient. The third axis is its normal, of one millimetre."""
    directions = cosines(groups)
    origin = position(groups, directions)
    if origin is None or directions is None or (steps := spacing(groups)) is None:
        return None
    placement = grid_placement(origin, directions, steps)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*placement.steps, placement.normal, origin])
    return affine


def _sources(groups: FrameHeader) -> frozenset[Reference]:
    """The images that one frame was drawn on."""
    derivations = groups.items("DerivationImageSequence")
    return references([source for item in derivations for source in item.items("SourceImageSequence")])
