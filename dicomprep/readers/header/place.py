"""Where a frame lies in the patient, and how large its pixels are."""

import numpy as np

from dicomprep.readers.header.elements import Header
from dicomprep.readers.header.groups import Groups

Pair = tuple[float, float]
_TWO_DIMENSIONAL, _CENTIMETRES = 1, 3  # of an ultrasound region, C.8.5.5.1


def spacing(groups: Groups) -> Pair | None:
    """The distance between rows and between columns, in millimetres."""
    return (
        positive_pair(groups.numbers("PixelMeasuresSequence", "PixelSpacing"))
        or positive_pair(groups.numbers("FramePixelDataPropertiesSequence", "ImagerPixelSpacing"))
        or positive_pair(groups.top.numbers("NominalScannedPixelSpacing"))
        or positive_pair(groups.top.numbers("ImagePlanePixelSpacing"))
        or _region_spacing(groups.top)
    )


def positive_pair(numbers: tuple[float, ...]) -> Pair | None:
    return (numbers[0], numbers[1]) if len(numbers) == 2 and min(numbers) > 0 else None


def _region_spacing(header: Header) -> Pair | None:
    """That of an ultrasound image's 2D regions, if they agree. Traces and spectra have other axes."""
    found = set()
    for region in header.items("SequenceOfUltrasoundRegions"):
        units = {region.integer(f"PhysicalUnits{axis}Direction") for axis in "XY"}
        if region.integer("RegionSpatialFormat") == _TWO_DIMENSIONAL and units == {_CENTIMETRES}:
            found.add(tuple(round(10 * abs(region.number(f"PhysicalDelta{axis}") or 0), 9) for axis in "YX"))
    return positive_pair(found.pop()) if len(found) == 1 else None


def place(groups: Groups) -> tuple[list[float] | None, list[float] | None]:
    """The centre of the first pixel, and the directions of a row and a column (C.7.6.2.1.1)."""
    header = groups.top
    position = groups.numbers("PlanePositionSequence", "ImagePositionPatient")
    orientation = groups.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    if not orientation and (detectors := header.items("DetectorInformationSequence")):  # NM, C.8.4.11
        detector = detectors[min(max(int(groups.in_vector("DetectorVector") or 1), 1), len(detectors)) - 1]
        orientation = detector.numbers("ImageOrientationPatient")
        position = detector.numbers("ImagePositionPatient") if _is_tomogram(header) else ()
    if not _is_orientation(orientation):
        return None, None
    if len(position) != 3:
        return None, list(orientation)
    if groups.index and (offset := _offset(groups)):
        return (position + np.cross(orientation[:3], orientation[3:]) * offset).tolist(), list(orientation)
    return list(position), list(orientation)


def _is_orientation(cosines: tuple[float, ...]) -> bool:
    if len(cosines) != 6:
        return False
    a, b, c, d, e, f = cosines
    return 0.9 < a * a + b * b + c * c < 1.1 and 0.9 < d * d + e * e + f * f < 1.1


def _is_tomogram(header: Header) -> bool:
    return "RECON" in (header.text("ImageType") or "").upper() or bool(header.numbers("SliceVector"))


def _offset(groups: Groups) -> float | None:
    """Along the normal from the first frame, in files that give one position for all their frames."""
    header = groups.top
    if groups.index < len(offsets := header.numbers("GridFrameOffsetVector")):  # RT Dose, C.8.8.3.2
        return offsets[groups.index] - offsets[0]
    if header.text("Modality") == "NM" and _is_tomogram(header):  # C.8.4.15: a negative spacing stacks them backwards
        gap = header.number("SpacingBetweenSlices") or header.number("SliceThickness") or 0
        return gap * ((groups.in_vector("SliceVector") or groups.index + 1) - 1)
    return None
