"""Where a frame lies in the patient, and how large its pixels are."""

import numpy as np

from dicomprep.readers.dicom.header import FrameHeader, Header

Spacing = tuple[float, float]
_TWO_DIMENSIONAL = 1  # of an ultrasound region, C.8.5.5.1
_CENTIMETRES = 3


def spacing(groups: FrameHeader) -> Spacing | None:
    """The distance between rows and between columns, in millimetres."""
    return (
        positive_pair(groups.numbers("PixelMeasuresSequence", "PixelSpacing"))
        or positive_pair(groups.numbers("FramePixelDataPropertiesSequence", "ImagerPixelSpacing"))
        or positive_pair(groups.top.numbers("NominalScannedPixelSpacing"))
        or positive_pair(groups.top.numbers("ImagePlanePixelSpacing"))
        or _region_spacing(groups.top)
    )


def positive_pair(numbers: tuple[float, ...]) -> Spacing | None:
    return (numbers[0], numbers[1]) if len(numbers) == 2 and min(numbers) > 0 else None


def _region_spacing(header: Header) -> Spacing | None:
    """That of an ultrasound image's 2D regions, if they agree. Traces and spectra have other axes."""
    found = set()
    for region in header.items("SequenceOfUltrasoundRegions"):
        units = {region.integer(f"PhysicalUnits{axis}Direction") for axis in "XY"}
        if region.integer("RegionSpatialFormat") == _TWO_DIMENSIONAL and units == {_CENTIMETRES}:
            found.add(tuple(round(10 * abs(region.number(f"PhysicalDelta{axis}") or 0), 9) for axis in "YX"))
    return positive_pair(found.pop()) if len(found) == 1 else None


def cosines(groups: FrameHeader) -> list[float] | None:
    """The directions of a row and of a column (C.7.6.2.1.1)."""
    found = groups.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    if not found and (detector := _detector(groups)):
        found = detector.numbers("ImageOrientationPatient")
    return list(found) if _is_orientation(found) else None


def position(groups: FrameHeader, directions: list[float] | None) -> list[float] | None:
    """The centre of the first pixel of a frame with those `cosines`."""
    found = groups.numbers("PlanePositionSequence", "ImagePositionPatient")
    if not found and (detector := _detector(groups)) and _is_tomogram(groups.top):
        found = detector.numbers("ImagePositionPatient")
    if directions is None or len(found) != 3:
        return None
    offset = _offset_in_volume(groups)
    if not offset and groups.index:
        offset = _offset(groups)
    if offset:
        return (found + np.cross(directions[:3], directions[3:]) * offset).tolist()
    return list(found)


def _detector(groups: FrameHeader) -> Header | None:
    """Nuclear medicine gives its geometry for each detector (C.8.4.11)."""
    detectors = groups.top.items("DetectorInformationSequence")
    number = int(groups.in_vector("DetectorVector") or 1)
    return detectors[min(max(number, 1), len(detectors)) - 1] if detectors else None


def _is_orientation(cosines: tuple[float, ...]) -> bool:
    if len(cosines) != 6:
        return False
    a, b, c, d, e, f = cosines
    return 0.9 < a * a + b * b + c * c < 1.1 and 0.9 < d * d + e * e + f * f < 1.1


def _is_tomogram(header: Header) -> bool:
    return "RECON" in (header.text("ImageType") or "").upper() or bool(header.numbers("SliceVector"))


def _offset(groups: FrameHeader) -> float | None:
    """Along the normal from the first frame, in files that give one position for all their frames."""
    header = groups.top
    if groups.index < len(offsets := header.numbers("GridFrameOffsetVector")):  # RT Dose, C.8.8.3.2
        return offsets[groups.index] - offsets[0]
    if header.text("Modality") == "NM" and _is_tomogram(header):  # C.8.4.15: a negative spacing stacks them backwards
        gap = header.number("SpacingBetweenSlices") or header.number("SliceThickness") or 0
        return gap * ((groups.in_vector("SliceVector") or groups.index + 1) - 1)
    return None


def _offset_in_volume(groups: FrameHeader) -> float | None:
    """A frame's offset in a file that places only its first slice, as dental CT does. The standard has no rule."""
    header = groups.top
    if (header.integer("NumberOfFrames") or 1) < 2 or groups.items("PlanePositionSequence"):
        return None
    modality = header.text("Modality")
    if modality == "NM" or header.raw("GridFrameOffsetVector"):
        return None
    gap = header.number("SpacingBetweenSlices") or (header.number("SliceThickness") if modality == "CT" else None)
    locations = header.numbers("SliceLocationVector")
    if len(set(locations)) > 1 and (location := groups.in_vector("SliceLocationVector")) is not None:
        offset = location - locations[0]
    elif gap and not _is_clip(header):
        offset = gap * groups.index
    else:
        return None
    header.repairs.add("the frames have one position, and are taken to follow it along the normal")
    return offset


def _is_clip(header: Header) -> bool:
    """Whether a file's frames follow one another in time."""
    is_timed = any(any(header.numbers(keyword)) for keyword in ("FrameTime", "FrameTimeVector", "CineRate"))
    phases = (header.integer(keyword) or 1 for keyword in ("NumberOfTemporalPositions", "CardiacNumberOfImages"))
    return is_timed or max(phases) > 1
