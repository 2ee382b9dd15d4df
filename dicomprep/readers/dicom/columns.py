"""The index columns that come from a DICOM header. None holds a name, a birth date or an address."""

import math
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta

import numpy as np
import xxhash

from dicomprep.attributes import tag_for
from dicomprep.cache.conditions import age_in_years
from dicomprep.glossary import Record
from dicomprep.readers.dicom import clock
from dicomprep.readers.dicom.header import FrameHeader, Header
from dicomprep.readers.dicom.place import cosines, position, spacing
from dicomprep.readers.dicom.scan import ScannedElements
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
    "sex": "PatientSex",
    "manufacturer": "Manufacturer",
    "model": "ManufacturerModelName",
    "series_description": "SeriesDescription",
    "sop_class": "SOPClassUID",
}
_SLICE_KEYWORDS = (
    "SOPInstanceUID",
    "InstanceNumber",
    "AcquisitionNumber",
    "ImagePositionPatient",
    "AcquisitionTime",
    "AcquisitionDateTime",
    "ContentTime",
)
_SLICE_TAGS = np.array([tag_for(keyword) for keyword in _SLICE_KEYWORDS], np.int64)
_LONGEST_INTEGER = 12  # characters, by PS3.5 6.2
_LAST_DUMMY_BIRTH = date(1901, 1, 1)  # anonymisers write this day, or an earlier one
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
_COMPONENTS = {"M": "MAGNITUDE", "P": "PHASE", "R": "REAL", "I": "IMAGINARY"}
#: Where makers keep the b-value and the direction in classic files.
_PRIVATE_DIFFUSION = {
    "SIEMENS": ("0019,100C", "0019,100E"),
    "GE": ("0043,1039", "0019,10BB", "0019,10BC", "0019,10BD"),
    "PHILIPS": ("2001,1003", "2005,10B0", "2005,10B1", "2005,10B2"),
}
_CYCLES = ("Cardiac", "Respiratory")
_NM_VECTORS = {"EnergyWindowVector": "energy window", "DetectorVector": "detector", "RRIntervalVector": "interval"}


def slice_columns(groups: FrameHeader, directions: list[float] | None) -> Record:
    """The columns that change from slice to slice. `directions` is the steady column `orientation`."""
    return {
        "sop_uid": groups.top.text("SOPInstanceUID"),
        "instance_number": groups.top.integer("InstanceNumber"),
        "acquisition": groups.top.integer("AcquisitionNumber"),
        "position": position(groups, directions),
        "acquired": acquired(groups),
    }


class SliceColumnReader:
    """The fast twin of `slice_columns`, for the classic slices that have the dates of `header`."""

    def __init__(self, header: Header) -> None:
        of_detectors = header.items("DetectorInformationSequence") or header.raw("DetectorVector")
        self._is_classic = not FrameHeader(header, 0).enhanced and not of_detectors
        self._first_day = clock.first_day(header)
        self._acquisition_day = clock.day_of(header, "Acquisition")
        self._content_day = clock.day_of(header, "Content")

    def read(self, elements: ScannedElements, directions: list[float] | None) -> Record | None:
        """Read the columns that change from slice to slice; or None if any value is unusual or needs a repair."""
        if not self._is_classic or (texts := elements.texts(_SLICE_TAGS)) is None:
            return None
        uid, number, acquisition, place, time, date_time, content_time = texts
        try:
            numbers = [int(text) if text else None for text in (number, acquisition)]
            position = list(map(float, place.split("\\"))) if place else None
        except ValueError:
            return None
        if max(len(number), len(acquisition)) > _LONGEST_INTEGER:
            return None
        if position and (len(position) != 3 or not math.isfinite(sum(position))):
            return None
        when: datetime | None
        if (seconds := clock.seconds(time)) is not None:
            when = self._acquisition_day + timedelta(seconds=seconds)
        elif not (when := clock.from_date_time(date_time)) and (seconds := clock.seconds(content_time)) is not None:
            when = self._content_day + timedelta(seconds=seconds)
        return {
            "sop_uid": uid or None,
            "instance_number": numbers[0],
            "acquisition": numbers[1],
            "position": None if directions is None else position,
            "acquired": clock.since_midnight(when, self._first_day) if when else None,
        }


def steady_columns(header: Header, index: int) -> Record:
    """The columns that mostly stay the same from slice to slice."""
    groups = FrameHeader(header, index)
    record: Record = {column: header.text(keyword) for column, keyword in _TEXT.items()}
    kinds = [header.text("ImageType"), *(groups.text(macro, "FrameType") for macro in _FRAME_TYPES if groups.enhanced)]
    terms = [word.strip() for kind in kinds if kind for word in kind.upper().split("\\")]
    record["spacing_y"], record["spacing_x"] = spacing(groups) or (None, None)
    record["orientation"] = cosines(groups)
    record["age"] = age_in_years(age(header))
    record["study_date"] = clock.true_date(header.text("StudyDate"))
    record["series_day"] = clock.series_day(header)
    record["laterality"] = laterality(groups)
    record["slice_thickness"] = groups.number("PixelMeasuresSequence", "SliceThickness")
    record.update(_volume_columns(groups, record["modality"], terms))
    marks = {
        "localizer": not _LOCALIZERS.isdisjoint(terms),
        "mosaic": not _MOSAICS.isdisjoint(terms) and _has_room_for_tiles(groups),
        "burned-in": (header.text("BurnedInAnnotation") or "").upper() == "YES",
        "recognizable": (header.text("RecognizableVisualFeatures") or "").upper() == "YES",
        "segmentation": record["modality"] == "SEG",
        "lossy": says_lossy(header),
    }
    record["flags"] = [flag for flag, marked in marks.items() if marked]
    return record


def header_columns(header: Header, names: Iterable[str]) -> Record:
    """Some text columns that say whose image a file is and of what kind; `localizer`; or its number of `frames`."""
    readers: dict[str, Callable[[], object]] = {
        "sop_uid": lambda: header.text("SOPInstanceUID"),
        "laterality": lambda: laterality(FrameHeader(header, 0)),
        "localizer": lambda: (
            not _LOCALIZERS.isdisjoint(map(str.strip, (header.text("ImageType") or "").upper().split("\\")))
        ),
        "frames": lambda: header.integer("NumberOfFrames"),
    }
    return {name: readers[name]() if name in readers else header.text(_TEXT[name]) for name in names}


def age(header: Header) -> str | None:
    """Patient's Age; or where the header lacks it, the same from the dates of birth and of the study."""
    if stated := header.text("PatientAge"):
        return stated
    born, studied = (clock.true_date(header.text(keyword)) for keyword in ("PatientBirthDate", "StudyDate"))
    if not born or not studied or not _LAST_DUMMY_BIRTH < born < studied:
        return None
    months = 12 * (studied.year - born.year) + studied.month - born.month - (studied.day < born.day)
    return (
        f"{months // 12:03d}Y" if months >= 24 else f"{months:03d}M" if months >= 2 else f"{(studied - born).days:03d}D"
    )


def frame_time(header: Header, index: int) -> float | None:
    """The milliseconds from a clip's first frame to one of its frames (PS3.3 C.7.6.5.1)."""
    if index < len(steps := header.numbers("FrameTimeVector")):
        return sum(steps[1 : index + 1])
    step = header.number("FrameTime")
    return index * step if step else None


def says_lossy(header: Header) -> bool:
    """Whether the header says that the pixels were once compressed with loss."""
    return header.text("LossyImageCompression") == "01"


def laterality(groups: FrameHeader) -> str | None:
    header = groups.top
    return (
        header.text("ImageLaterality")
        or header.text("Laterality")
        or groups.text("FrameAnatomySequence", "FrameLaterality")
    )


def display_turn(header: Header, index: int) -> Turn:
    """The turn that shows a frame as images of its plane usually are."""
    groups = FrameHeader(header, index)
    directions = cosines(groups)
    letters = header.text("PatientOrientation") or ""
    if header.text("Modality") == "MG":
        return orientation.of_mammogram(
            orientation.letters_of(directions) if directions else letters, laterality(groups)
        )
    return orientation.from_cosines(directions) if directions else orientation.from_letters(letters)


def _has_room_for_tiles(groups: FrameHeader) -> bool:
    """Slices that were cut out of a mosaic often keep its label. A mosaic is at least two tiles wide."""
    header = groups.top
    frames = [FrameHeader(header, index) for index in (0, 1)] if groups.enhanced else []
    if len({frame.numbers("PlanePositionSequence", "ImagePositionPatient") for frame in frames} - {()}) > 1:
        return False
    side = max(header.integer("Rows") or 0, header.integer("Columns") or 0)
    return side >= 2 * max(header.numbers("AcquisitionMatrix"), default=0)


def attribute(groups: FrameHeader, keyword: str) -> str | None:
    """Any attribute of a frame as text, also where an enhanced file keeps it in a functional group."""
    items = (item for macro in _MACROS for item in groups.items(macro))
    return next(filter(None, (item.text(keyword) for item in items)), None) or groups.top.text(keyword)


def code_meanings(groups: FrameHeader, keyword: str) -> str | None:
    """A code sequence as text: the meaning of each item, or else its value."""
    holders = (item for macro in _MACROS for item in groups.items(macro))
    codes = next(filter(None, (holder.items(keyword) for holder in holders)), None) or groups.top.items(keyword)
    return "\\".join(filter(None, (code.text("CodeMeaning") or code.text("CodeValue") for code in codes))) or None


def _volume_columns(groups: FrameHeader, modality: str | None, frame_type: list[str]) -> Record:
    """The columns that tell the volumes of one series apart, for `cache/grouping.py`."""
    header = groups.top
    record: Record = {
        "echo": header.integer("EchoNumbers"),
        "echo_time": groups.number("MREchoSequence", "EffectiveEchoTime") or header.number("EchoTime"),
        "time_point": groups.number("FrameContentSequence", "TemporalPositionIndex")
        or header.number("TemporalPositionIdentifier"),
        "frame_type": "\\".join(frame_type) or None,
        "trigger_time": header.number("TriggerTime"),
        "stack_id": groups.text("FrameContentSequence", "StackID") if groups.enhanced else None,
    }
    if groups.enhanced and record["trigger_time"] is None:
        record["trigger_time"] = groups.number("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime")
    if record["trigger_time"] is None:  # gated CT states its phase as a share of the cycle
        phases = (
            groups.number(f"{cycle}SynchronizationSequence", f"NominalPercentageOf{cycle}Phase") for cycle in _CYCLES
        )
        record["trigger_time"] = next((phase for phase in phases if phase is not None), None)
    if modality == "MR":
        stated = groups.text("MRImageFrameTypeSequence", "ComplexImageComponent")
        record["component"] = stated or next(
            (_COMPONENTS[word] for word in frame_type[2:] if word in _COMPONENTS), None
        )
        record["diffusion"] = _diffusion(groups)
    elif modality == "PT":
        record["reference_time"] = header.number("FrameReferenceTime")
    elif modality == "NM":
        record["time_point"] = groups.in_vector("TimeSlotVector") or record["time_point"]
        parts = [(name, groups.in_vector(keyword)) for keyword, name in _NM_VECTORS.items()]
        record["component"] = ", ".join(f"{name} {value:g}" for name, value in parts if value) or None
    elif modality == "SEG" and (segment := groups.number("SegmentIdentificationSequence", "ReferencedSegmentNumber")):
        record["component"] = f"segment {segment:g}"
    return record


def acquired(groups: FrameHeader) -> float | None:
    """Seconds from the midnight before the series, so that they tell no date."""
    header = groups.top
    when = (
        (groups.enhanced and clock.from_date_time(groups.text("FrameContentSequence", "FrameAcquisitionDateTime")))
        or clock.moment(header, "Acquisition")
        or clock.from_date_time(header.text("AcquisitionDateTime"))
        or clock.moment(header, "Content")
    )
    return clock.since_midnight(when, clock.first_day(header)) if when else None


def _diffusion(groups: FrameHeader) -> str | None:
    """The b-value and the direction; or where they are private, a hash of them."""
    for header in groups.within("MRDiffusionSequence"):
        if (b_value := header.number("DiffusionBValue")) is not None:
            holder = next(iter(header.items("DiffusionGradientDirectionSequence")), header)
            direction = (f"{round(value, 3) + 0:g}" for value in holder.numbers("DiffusionGradientOrientation"))
            return " ".join([f"b={b_value:g}", *direction])
    maker = (groups.top.text("Manufacturer") or "").upper()
    tags = next((tags for name, tags in _PRIVATE_DIFFUSION.items() if maker.startswith(name)), ())
    values = [element[1] for element in map(groups.top.raw, tags) if element]
    return xxhash.xxh32_hexdigest(b"|".join(values)) if values else None
