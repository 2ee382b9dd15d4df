"""The contours of an RT Structure Set (PS3.3 C.8.8.5 and C.8.8.6)."""

from collections.abc import Iterator

import numpy as np

from dicomprep.arrays import Floats
from dicomprep.labels.masks.mask_file import (
    Choose,
    MaskFile,
    Section,
    Structure,
    Truncated,
    nested,
    references,
    texts,
)
from dicomprep.labels.match import PlacementError, Uids
from dicomprep.readers.dicom.header import Header
from dicomprep.readers.dicom.parse import CUT_SHORT
from dicomprep.text import count

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


class StructureSet(MaskFile):
    """An RTSTRUCT file."""

    def __init__(self, header: Header) -> None:
        super().__init__()
        self._header = header
        rois = header.items("StructureSetROISequence")
        frames = "ReferencedFrameOfReferenceSequence"
        series = (frames, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
        self.uids = Uids(
            drawn_on=references(nested(header, "ROIContourSequence", "ContourSequence", "ContourImageSequence")),
            listed=references(nested(header, *series, "ContourImageSequence")),
            series=texts(nested(header, *series), "SeriesInstanceUID"),
            frames_of_reference=texts(rois, "ReferencedFrameOfReferenceUID")
            or texts(header.items(frames), "FrameOfReferenceUID"),
            patient_id=header.text("PatientID"),
            issuer=header.text("IssuerOfPatientID"),
        )
        if CUT_SHORT in header.repairs:
            raise Truncated(self.uids)

    def planes(self) -> Floats:
        items = nested(self._header, "ROIContourSequence", "ContourSequence")
        return np.reshape([point for item in items if _is_closed(item) and (point := _first_point(item))], (-1, 3))

    def drawings(self, choose: Choose, phases: int) -> Iterator[Section]:
        contours: dict[int | None, list[Header]] = {}
        for item in self._header.items("ROIContourSequence"):
            contours.setdefault(item.integer("ReferencedROINumber"), []).extend(item.items("ContourSequence"))
        for roi in self._header.items("StructureSetROISequence"):
            number = roi.integer("ROINumber")
            structure = Structure(roi.text("ROIName") or str(number), number=number or 0)
            items = contours.get(number, [])
            closed = [item for item in items if _is_closed(item)]
            if items and not closed:  # it has no inside, which doesn't say that it is absent
                self.notes.append(f"{structure.name!r} has only open contours or points, and is left out")
            elif choose(structure):
                if len(closed) < len(items):
                    left = count(len(items) - len(closed), "open contour")
                    self.notes.append(f"{structure.name!r} has {left} or points, which are left out")
                frame = roi.text("ReferencedFrameOfReferenceUID")
                yield from (_section(structure, item)._replace(frame_of_reference=frame) for item in closed)


def _is_closed(item: Header) -> bool:
    return (item.text("ContourGeometricType") or "").upper() in _CLOSED


def _first_point(item: Header) -> tuple[float, ...]:
    numbers = item.numbers("ContourData")
    return numbers[:3] if len(numbers) >= 3 else ()


def _section(structure: Structure, item: Header) -> Section:
    numbers = item.numbers("ContourData")
    if not numbers or len(numbers) % 3:
        raise PlacementError(f"a contour of {structure.name!r} is damaged: its Contour Data is not a list of points")
    return Section(
        structure,
        references(item.items("ContourImageSequence")),
        contour=np.reshape(numbers, (-1, 3)),
        thickness=item.number("ContourSlabThickness"),
    )
