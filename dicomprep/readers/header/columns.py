"""The index columns that come from a DICOM header. None holds a name, a birth date or an address."""

from typing import Any

import numpy as np

from dicomprep.readers.header.display import spacing
from dicomprep.readers.header.groups import Groups

_TEXT = {
    "patient_id": "PatientID",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "sop_uid": "SOPInstanceUID",
    "modality": "Modality",
    "body_part": "BodyPartExamined",
    "view_position": "ViewPosition",
}
_COMPONENTS = {"M": "MAGNITUDE", "P": "PHASE", "R": "REAL", "I": "IMAGINARY"}
_FRAME_TYPES = ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence")
_MACROS = (
    "PixelMeasuresSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "FrameAnatomySequence",
    "FrameVOILUTSequence",
    "PixelValueTransformationSequence",
    "MRTimingAndRelatedParametersSequence",
    "MREchoSequence",
    "CTXRayDetailsSequence",
    "CTReconstructionSequence",
    "CTExposureSequence",
    "CTAcquisitionDetailsSequence",
    "MRDiffusionSequence",
    "MRModifierSequence",
    "MRAveragesSequence",
    "MRReceiveCoilSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
    "SegmentIdentificationSequence",
    *_FRAME_TYPES,
)


def describe(groups: Groups, index: int) -> dict[str, Any]:
    """The columns of frame `index`."""
    header = groups.top
    record: dict[str, Any] = {column: header.text(keyword) for column, keyword in _TEXT.items()}
    kinds = "\\".join(filter(None, [header.text("ImageType"), *(groups.text(m, "FrameType") for m in _FRAME_TYPES)]))
    words = [word.strip() for word in kinds.upper().split("\\")]
    record["spacing_y"], record["spacing_x"] = spacing(groups) or (None, None)
    record["position"], record["orientation"] = _place(groups, index)
    record.update(
        instance_number=header.integer("InstanceNumber"),
        laterality=header.text("ImageLaterality")
        or header.text("Laterality")
        or groups.text("FrameAnatomySequence", "FrameLaterality"),
        slice_thickness=groups.number("PixelMeasuresSequence", "SliceThickness"),
        acquisition=header.integer("AcquisitionNumber"),
        echo=header.integer("EchoNumbers"),
        echo_time=groups.number("MREchoSequence", "EffectiveEchoTime") or header.number("EchoTime"),
        time_point=groups.number("FrameContentSequence", "TemporalPositionIndex")
        or header.number("TemporalPositionIdentifier"),
        component=_component(groups, words) if record["modality"] == "MR" else None,
    )
    marks = {
        "localizer": not {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW", "REF_SURVIEW"}.isdisjoint(words),
        "mosaic": "MOSAIC" in words,
        "burned-in": (header.text("BurnedInAnnotation") or "").upper() == "YES",
    }
    record["flags"] = [flag for flag, marked in marks.items() if marked]
    return record


def attribute(groups: Groups, keyword: str) -> str | None:
    """Any attribute of a frame as text, also where an enhanced file keeps it in a functional group."""
    items = (item for macro in _MACROS for item in groups.items(macro))
    return next(filter(None, (item.text(keyword) for item in items)), None) or groups.top.text(keyword)


def _component(groups: Groups, words: list[str]) -> str | None:
    stated = groups.text("MRImageFrameTypeSequence", "ComplexImageComponent")
    return stated or next((_COMPONENTS[word] for word in words[2:] if word in _COMPONENTS), None)


def _place(groups: Groups, index: int) -> tuple[list[float] | None, list[float] | None]:
    """The centre of the first pixel, and the directions of a row and a column (C.7.6.2.1.1)."""
    header = groups.top
    position = groups.numbers("PlanePositionSequence", "ImagePositionPatient")
    orientation = groups.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    if len(orientation) != 6 or not all(0.9 < sum(v * v for v in orientation[i : i + 3]) < 1.1 for i in (0, 3)):
        return None, None
    if len(position) != 3:
        return None, list(orientation)
    if index and index < len(offsets := header.numbers("GridFrameOffsetVector")):  # RT Dose, C.8.8.3.2
        normal = np.cross(orientation[:3], orientation[3:])
        return (position + normal * (offsets[index] - offsets[0])).tolist(), list(orientation)
    return list(position), list(orientation)
