"""The index columns that tell the volumes of one series apart. `cache/stacks.py` uses them."""

import xxhash

from dicomprep.cache.records import Record
from dicomprep.readers.header import clock
from dicomprep.readers.header.groups import Groups

_COMPONENTS = {"M": "MAGNITUDE", "P": "PHASE", "R": "REAL", "I": "IMAGINARY"}
#: Where makers keep the b-value and the direction in classic files.
_PRIVATE_DIFFUSION = {
    "SIEMENS": ("0019,100C", "0019,100E"),
    "GE": ("0043,1039", "0019,10BB", "0019,10BC", "0019,10BD"),
    "PHILIPS": ("2001,1003", "2005,10B0", "2005,10B1", "2005,10B2"),
}
_CYCLES = ("Cardiac", "Respiratory")
_NM_VECTORS = {"EnergyWindowVector": "energy window", "DetectorVector": "detector", "RRIntervalVector": "interval"}


def volume_columns(groups: Groups, modality: str | None, frame_type: list[str]) -> Record:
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


def acquired(groups: Groups) -> float | None:
    """Seconds from the midnight before the series, so that the index holds no date."""
    header = groups.top
    when = (
        (groups.enhanced and clock.from_date_time(groups.text("FrameContentSequence", "FrameAcquisitionDateTime")))
        or clock.moment(header, "Acquisition")
        or clock.from_date_time(header.text("AcquisitionDateTime"))
        or clock.moment(header, "Content")
    )
    return clock.since_midnight(when, clock.first_day(header)) if when else None


def _diffusion(groups: Groups) -> str | None:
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
