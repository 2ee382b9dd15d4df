"""The index columns that come from a DICOM header. None holds a name, a birth date or an address."""

from dicomprep.cache.records import Record
from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups
from dicomprep.readers.header.place import cosines, position, spacing
from dicomprep.readers.header.reuse import reused
from dicomprep.readers.header.volumes import acquired, volume_columns
from dicomprep.space import orientation
from dicomprep.space.geometry import Turn

_TEXT = {
    "patient_id": "PatientID",
    "issuer": "IssuerOfPatientID",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "frame_of_reference_uid": "FrameOfReferenceUID",
    "modality": "Modality",
    "body_part": "BodyPartExamined",
    "view_position": "ViewPosition",
}
_LOCALIZERS = {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW", "REF_SURVIEW"}
_MOSAICS = {"MOSAIC", "VFRAME"}  # of Siemens and of UIH
_FRAME_TYPES = ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence", "PETFrameTypeSequence")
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


def own_columns(groups: Groups, directions: list[float] | None) -> Record:
    """The columns that change from slice to slice. `directions` is the steady column `orientation`."""
    return {
        "sop_uid": groups.top.text("SOPInstanceUID"),
        "instance_number": groups.top.integer("InstanceNumber"),
        "acquisition": groups.top.integer("AcquisitionNumber"),
        "position": position(groups, directions),
        "acquired": acquired(groups),
    }


@reused
def steady_columns(header: Header, index: int) -> Record:
    """The columns that mostly stay the same from slice to slice."""
    groups = Groups(header, index)
    record: Record = {column: header.text(keyword) for column, keyword in _TEXT.items()}
    kinds = [header.text("ImageType"), *(groups.text(macro, "FrameType") for macro in _FRAME_TYPES if groups.enhanced)]
    terms = [word.strip() for kind in kinds if kind for word in kind.upper().split("\\")]
    record["spacing_y"], record["spacing_x"] = spacing(groups) or (None, None)
    record["orientation"] = cosines(groups)
    record["laterality"] = laterality(groups)
    record["slice_thickness"] = groups.number("PixelMeasuresSequence", "SliceThickness")
    record.update(volume_columns(groups, record["modality"], terms))
    marks = {
        "localizer": not _LOCALIZERS.isdisjoint(terms),
        "mosaic": not _MOSAICS.isdisjoint(terms) and _has_room_for_tiles(groups),
        "burned-in": (header.text("BurnedInAnnotation") or "").upper() == "YES",
        "segmentation": record["modality"] == "SEG",
    }
    record["flags"] = [flag for flag, marked in marks.items() if marked]
    return record


def laterality(groups: Groups) -> str | None:
    header = groups.top
    return (
        header.text("ImageLaterality")
        or header.text("Laterality")
        or groups.text("FrameAnatomySequence", "FrameLaterality")
    )


@reused
def display_turn(header: Header, index: int) -> Turn:
    """The turn that shows a frame as images of its plane usually are."""
    groups = Groups(header, index)
    directions = cosines(groups)
    letters = header.text("PatientOrientation") or ""
    if header.text("Modality") == "MG":
        return orientation.of_mammogram(
            orientation.letters_of(directions) if directions else letters, laterality(groups)
        )
    return orientation.from_cosines(directions) if directions else orientation.from_letters(letters)


def _has_room_for_tiles(groups: Groups) -> bool:
    """Slices that were cut out of a mosaic often keep its label. A mosaic is at least two tiles wide."""
    header = groups.top
    frames = [Groups(header, index) for index in (0, 1)] if groups.enhanced else []
    if len({own.numbers("PlanePositionSequence", "ImagePositionPatient") for own in frames} - {()}) > 1:
        return False
    side = max(header.integer("Rows") or 0, header.integer("Columns") or 0)
    return side >= 2 * max(header.numbers("AcquisitionMatrix"), default=0)


def attribute(groups: Groups, keyword: str) -> str | None:
    """Any attribute of a frame as text, also where an enhanced file keeps it in a functional group."""
    items = (item for macro in _MACROS for item in groups.items(macro))
    return next(filter(None, (item.text(keyword) for item in items)), None) or groups.top.text(keyword)


def code_meanings(groups: Groups, keyword: str) -> str | None:
    """A code sequence as text: the meaning of each item, or else its value."""
    holders = (item for macro in _MACROS for item in groups.items(macro))
    codes = next(filter(None, (holder.items(keyword) for holder in holders)), None) or groups.top.items(keyword)
    return "\\".join(filter(None, (code.text("CodeMeaning") or code.text("CodeValue") for code in codes))) or None
