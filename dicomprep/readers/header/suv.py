"""The factor from a PET frame's modality values to body-weight SUV. docs/volumes.md gives the rules."""

import math
from datetime import datetime, timedelta

from dicomprep.errors import Skip
from dicomprep.readers.header import clock
from dicomprep.readers.header.dictionary import tag_for
from dicomprep.readers.header.elements import Header

_PHILIPS_TO_SUV = "7053,1000"
_PHILIPS_TO_ACTIVITY = "7053,1009"
_GE_SCAN_TIME = "0009,100D"
_LARGEST_IN_MBQ = 1e4  # doses are hundreds of MBq, and so hundreds of millions of Bq
_EARLY_START = timedelta(hours=1)  # by which a dynamic scan may begin before its injection
_TALLEST = 3  # metres; a larger Patient's Size is in centimetres


def suv_factor(header: Header) -> float:
    """Raises `Skip`, with the name of the tag, if the file lacks what is needed."""
    units = (header.text("Units") or "").upper()
    if units == "CNTS" and (factor := header.number(_PHILIPS_TO_SUV)):
        return factor
    if units == "CNTS" and (factor := header.number(_PHILIPS_TO_ACTIVITY)):
        return factor * 1000 * _positive(header, "PatientWeight") / _dose(header)
    if units == "BQML":
        return 1000 * _positive(header, "PatientWeight") / _dose(header)
    if units == "GML":
        kind = (header.text("SUVType") or "BW").upper()
        return 1.0 if kind == "BW" else _positive(header, "PatientWeight") / _mass(header, kind)
    if units == "CM2ML":
        weight = _positive(header, "PatientWeight")
        return 1000 * weight / (71.84 * _height(header) ** 0.725 * weight**0.425)
    if units == "CNTS":
        raise Skip(
            "missing-tag", f"SUV from counts needs Philips' factor ({_PHILIPS_TO_SUV}) or ({_PHILIPS_TO_ACTIVITY})"
        )
    raise _unusable("Units", units)


def _unusable(keyword: str, value: object = None) -> Skip:
    tag = tag_for(keyword)
    state = f"is {value!r:.40}" if value else "is missing"
    return Skip("missing-tag", f"SUV needs {keyword} ({tag >> 16:04X},{tag & 0xFFFF:04X}), which {state}")


def _positive(header: Header, keyword: str) -> float:
    value = header.number(keyword)
    if value is None or value <= 0:
        raise _unusable(keyword, header.text(keyword))
    return value


def _height(header: Header) -> float:
    """In centimetres."""
    size = _positive(header, "PatientSize")
    return size if size > _TALLEST else 100 * size


def _mass(header: Header, kind: str) -> float:
    """The lean or ideal mass in kg, by which a file's SUV is scaled."""
    weight = _positive(header, "PatientWeight")
    height = _height(header)
    ratio = (weight / height) ** 2
    index = 1e4 * weight / height**2
    male_and_female = {
        "LBMJAMES128": (1.10 * weight - 128 * ratio, 1.07 * weight - 148 * ratio),
        "LBM": (1.10 * weight - 120 * ratio, 1.07 * weight - 148 * ratio),
        "LBMJANMA": (9270 * weight / (6680 + 216 * index), 9270 * weight / (8780 + 244 * index)),
        "IBW": (48.0 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
    }
    if kind not in male_and_female:
        raise _unusable("SUVType", kind)
    male, female = male_and_female[kind]
    sex = (header.text("PatientSex") or "").upper()
    mass = {"M": male, "F": female, "O": (male + female) / 2}.get(sex)
    if mass is None:
        raise _unusable("PatientSex", sex)
    if mass <= 0:
        raise _unusable("PatientSize", header.text("PatientSize"))
    return mass


def _dose(header: Header) -> float:
    """In Bq, decayed to the moment that the pixels describe."""
    drug = next(iter(header.items("RadiopharmaceuticalInformationSequence")), None)
    if drug is None:
        raise _unusable("RadiopharmaceuticalInformationSequence")
    dose = _positive(drug, "RadionuclideTotalDose")
    dose *= 1e6 if dose < _LARGEST_IN_MBQ else 1
    correction = (header.text("DecayCorrection") or "").upper()
    if correction == "ADMIN":
        return dose
    if correction not in ("START", "NONE"):
        raise _unusable("DecayCorrection", correction)
    rate = math.log(2) / _positive(drug, "RadionuclideHalfLife")
    scan = _scan_start(header, rate) if correction == "START" else _mean_moment(header, rate)
    decays = rate * (scan - _injection(drug, scan)).total_seconds()
    if abs(decays) > 14 * math.log(2):  # an anonymiser has moved one date and not the other
        raise _unusable("RadiopharmaceuticalStartDateTime", "too many half-lives from the scan")
    return dose * math.exp(-decays)


def _acquisition(header: Header) -> datetime | None:
    return clock.moment(header, "Acquisition") or clock.from_date_time(header.text("AcquisitionDateTime"))


def _mean_moment(header: Header, rate: float) -> datetime:
    """When the frame had its mean activity, which is a little before its middle."""
    if (start := _acquisition(header)) is None:
        raise _unusable("AcquisitionTime")
    decays = rate * _positive(header, "ActualFrameDuration") / 1000
    return start + timedelta(seconds=min(math.log(decays / -math.expm1(-decays)) / rate, 1e7))


def _scan_start(header: Header, rate: float) -> datetime:
    if header.text("0009,0010") in (None, "GEMS_PETD_01") and (
        start := clock.from_date_time(header.text(_GE_SCAN_TIME))
    ):
        return start
    series = clock.moment(header, "Series")
    acquisition = _acquisition(header)
    if series and (acquisition is None or series <= acquisition):  # later processing rewrites it
        return series
    if (reference := header.number("FrameReferenceTime")) is None or abs(reference) > 1e10:
        raise _unusable("FrameReferenceTime" if acquisition else "SeriesTime")
    return _mean_moment(header, rate) - timedelta(milliseconds=reference)


def _injection(drug: Header, scan: datetime) -> datetime:
    if stated := clock.from_date_time(drug.text("RadiopharmaceuticalStartDateTime")):
        return stated
    if (time := clock.seconds(drug.text("RadiopharmaceuticalStartTime"))) is None:
        raise _unusable("RadiopharmaceuticalStartTime")
    same_day = datetime(scan.year, scan.month, scan.day) + timedelta(seconds=time)
    return same_day - timedelta(days=1) if same_day > scan + _EARLY_START else same_day
