"""Masks as a DICOM Segmentation (PS3.3 A.51) that refers to its source images.

highdicom gives the patient, the study and the segments. The frames are described here, from the cache's index, which
has the place of each row in one form for classic, enhanced and NM files alike.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import xxhash
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage
from pydicom.valuerep import format_number_as_ds

from dicomprep import __version__
from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.export.colours import PALETTE
from dicomprep.export.delivery import steady_uid
from dicomprep.export.originals import long_string, read_headers
from dicomprep.glossary import Record
from dicomprep.sources.base import Access
from dicomprep.space.patient import is_placed, source_shape

_LONGEST_LABEL = 64
#: The indices of a frame, each with the functional group that holds it.
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "StackID": "FrameContentSequence",
    "InStackPositionNumber": "FrameContentSequence",
}


class _Source(NamedTuple):
    """A source frame with its masks."""

    record: Record
    header: Dataset  #: of its file
    stack: Stack
    mask: NDArray[np.unsignedinteger]  #: a label map, or (classes, H, W)

    def segments(self) -> list[int]:
        """The numbers of the segments that have a pixel on it. They count from 1."""
        if self.mask.ndim == 3:
            return (np.flatnonzero(self.mask.any(axis=(1, 2))) + 1).tolist()
        return np.unique(self.mask[self.mask > 0]).tolist()

    def pixels(self, segment: int) -> NDArray[np.bool_]:
        return self.mask[segment - 1] > 0 if self.mask.ndim == 3 else self.mask == segment


class _Frame(NamedTuple):
    """A frame of the SEG: one segment on one source frame. Its numbers are those of `_DIMENSIONS`, and count from 1."""

    segment: int
    stack: int
    place: int
    source: _Source


def seg_series_uid(model_sha256: str, study_uid: str, series_uid: str) -> str:
    """The Series Instance UID of all SEG files that one model makes of one source series."""
    return steady_uid("SEG series of a model", model_sha256, study_uid, series_uid)


def make_seg(
    cache: Cache,
    records: list[Record],
    masks: list[NDArray[np.unsignedinteger]],
    names: list[str],
    access: Access,
    model: Record | None = None,
) -> Dataset:
    """A binary SEG with a segment for each name. The same masks of one model on the same images get the same UIDs.

    Args:
        cache: The cache of the source images.
        records: The index records of some rows of one series, in any order.
        masks: For each record, a label map or (classes, H, W), on its source frame.
        names: The names of the classes.
        access: How the source files are reached.
        model: The `model` and `model_sha256` of the checkpoint that predicted the masks. Without it they are manual.
    """
    try:
        import highdicom  # noqa: F401
    except ImportError as error:
        raise DicomprepError("Writing a SEG needs highdicom. Install dicomprep with its seg extra.") from error
    _check(records, names)
    stacks = _sources_by_stack(cache, records, masks, access)
    sources = [source for stack in stacks for source in stack]
    frames = _frames(stacks)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")  # about UIDs that are copied from the images
            seg = _new_instance(sources[0], _content(sources, names), names, model)
            seg.SegmentSequence = _segments(names, model)
            _add_references(seg, sources)
            _add_frames(seg, frames, _frame_of_reference(sources))
            _add_pixels(seg, frames, sources)
    except (AttributeError, ValueError, TypeError, KeyError) as error:
        raise DicomprepError(
            f"No SEG can be made for {records[0]['path']!r} and its series: {cause(error)}."
        ) from error
    return seg


def write_seg(seg: Dataset, path: Path) -> None:
    """Save a SEG. It may replace an earlier SEG, but no other DICOM file."""
    with replacing(path, over_dicom=_is_seg(path)) as temporary:
        seg.save_as(temporary)


def _is_seg(path: Path) -> bool:
    return path.is_file() and pydicom.dcmread(path, specific_tags=["Modality"], force=True).get("Modality") == "SEG"


def _check(records: list[Record], names: list[str]) -> None:
    """Raise unless one SEG can hold these images and names."""
    if not all(record[column] for record in records for column in ("study_uid", "series_uid", "sop_uid")):
        raise SettingError("A SEG refers to DICOM images, and these have no UIDs. Write NIfTI, as with --format nifti.")
    if len({(record["patient_id"], record["study_uid"], record["series_uid"]) for record in records}) > 1:
        raise SettingError("A SEG refers to the DICOM images of one series. Export each series by itself.")
    if len(shapes := {source_shape(record) for record in records}) > 1:
        raise SettingError(f"A SEG's images have one size, unlike {sorted(shapes)}. Export each size by itself.")
    if not names:
        raise SettingError("A SEG has at least one class, and these masks have none. Name one with names=.")
    for name in names:
        if not name.strip() or len(name) > _LONGEST_LABEL or "\\" in name or not name.isprintable():
            raise SettingError(
                f"A SEG's names have 1 to {_LONGEST_LABEL} characters and no backslash, unlike {name!r}."
            )


def _sources_by_stack(
    cache: Cache, records: list[Record], masks: list[NDArray[np.unsignedinteger]], access: Access
) -> list[list[_Source]]:
    """The source frames of each stack, in spatial order."""
    headers = read_headers(cache, records, access, "A SEG")
    index = cache.stack_index
    stacks = defaultdict(list)
    for record, mask in sorted(zip(records, masks, strict=True), key=lambda pair: index.place[pair[0]["row"]]):
        number = index.number[record["row"]]
        stacks[number].append(_Source(record, headers[record["source"], record["path"]], index.stacks[number], mask))
    return list(stacks.values())


def _frames(stacks: list[list[_Source]]) -> list[_Frame]:
    """The frames that aren't empty. A stack without any keeps one, which shows that it was annotated."""
    frames = []
    for stack_number, stack in enumerate(stacks, 1):
        drawn = [(source, segments) for source in stack if (segments := source.segments())]
        for place, (source, segments) in enumerate(drawn or [(stack[0], [1])], 1):
            frames += [_Frame(segment, stack_number, place, source) for segment in segments]
    return sorted(frames, key=lambda frame: frame[:3])


def _content(sources: list[_Source], names: list[str]) -> list[object]:
    """The facts that tell one set of masks from another. Careless anonymisers give many patients the same UIDs."""
    record, header = sources[0].record, sources[0].header
    patient = [record["patient_id"], record["issuer"], header.PatientName or "", header.PatientBirthDate or ""]
    drawn = []
    for source in sources:
        digest = xxhash.xxh3_128()
        for segment in source.segments():
            digest.update(segment.to_bytes(4) + np.packbits(source.pixels(segment)).tobytes())
        drawn.append((source.record["sop_uid"], source.record["frame"], digest.hexdigest()))
    return [*patient, record["study_uid"], record["series_uid"], *names, *sorted(drawn)]


def _new_instance(first: _Source, content: list[object], names: list[str], model: Record | None) -> Dataset:
    """A SEG without segments or frames, in a series of its own, with the patient and the study of a source."""
    import highdicom

    record = first.record
    if model:
        instance_uid = steady_uid("SEG", model["model_sha256"], *content)
        series_uid = seg_series_uid(model["model_sha256"], record["study_uid"], record["series_uid"])
        description = f"Unverified masks of {model['model']}"
    else:
        instance_uid = steady_uid("SEG", "manual", *content)
        series_uid = steady_uid("SEG series", *content)
        description = f"Masks: {', '.join(names)}"
    seg = highdicom.SOPClass(
        study_instance_uid=record["study_uid"],
        series_instance_uid=series_uid,
        series_number=300,
        series_description=long_string(description),
        sop_instance_uid=instance_uid,
        sop_class_uid=SegmentationStorage,
        instance_number=first.stack.time_point + 1,
        modality="SEG",
        manufacturer="dicomprep",
        manufacturer_model_name="dicomprep",
        software_versions=__version__,
        device_serial_number="0",
        transfer_syntax_uid=ExplicitVRLittleEndian,
        specific_character_set="ISO_IR 192",
    )
    # highdicom copies the modules of the header's SOP class, which may be a private one that it doesn't know.
    header = Dataset({element.tag: element for element in first.header})
    header.add_new("SOPClassUID", "UI", SegmentationStorage)
    seg.copy_patient_and_study_information(header)
    seg.copy_specimen_information(header)
    seg.ImageType = ["DERIVED", "PRIMARY"]
    seg.ContentLabel = "SEGMENTATION"
    seg.ContentDescription = seg.SeriesDescription
    seg.ContentCreatorName = None
    return seg


def _segments(names: list[str], model: Record | None) -> list[Dataset]:
    """The description of each class, with the colour that it has in pictures and previews.

    `labels/masks/seg.py` knows a prediction by the source of its algorithm.
    """
    import highdicom

    algorithm = None
    if model:
        family = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
        algorithm = highdicom.AlgorithmIdentificationSequence(
            long_string(model["model"]), family, version=model["model_sha256"], source="dicomprep"
        )
    kind = "AUTOMATIC" if model else "MANUAL"
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments: list[Dataset] = []
    for number, name in enumerate(names, 1):
        colour = highdicom.color.CIELabColor.from_rgb(*PALETTE[(number - 1) % len(PALETTE)])
        segments.append(
            highdicom.seg.SegmentDescription(number, name, tissue, tissue, kind, algorithm, display_color=colour)
        )
    return segments


def _add_references(seg: Dataset, sources: list[_Source]) -> None:
    """List all source images and frames, also those whose masks are empty (PS3.3 C.12.2 and C.12.4)."""
    files = defaultdict(list)
    for source in sources:
        files[source.record["sop_uid"]].append(source)
    seg.SourceImageSequence = [_image_reference(of_file) for of_file in files.values()]
    instances = [_instance_reference(of_file[0]) for of_file in files.values()]
    series_uid = sources[0].record["series_uid"]
    seg.ReferencedSeriesSequence = [_item(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=instances)]


def _instance_reference(source: _Source) -> Dataset:
    return _item(ReferencedSOPClassUID=source.header.SOPClassUID, ReferencedSOPInstanceUID=source.record["sop_uid"])


def _image_reference(sources: list[_Source]) -> Dataset:
    """A reference to some frames of one file. Only those of a multi-frame file have numbers (PS3.3 10.3)."""
    reference = _instance_reference(sources[0])
    numbers = sorted({source.record["frame"] + 1 for source in sources})
    if numbers != [1] or int(sources[0].header.get("NumberOfFrames") or 1) > 1:
        reference.ReferencedFrameNumber = numbers
    return reference


def _frame_of_reference(sources: list[_Source]) -> str | None:
    """The Frame of Reference UID, if all source frames have a place in the same one."""
    uids = {source.record["frame_of_reference_uid"] if is_placed(source.record) else None for source in sources}
    return uids.pop() if len(uids) == 1 else None


def _add_frames(seg: Dataset, frames: list[_Frame], frame_of_reference: str | None) -> None:
    """Say what each frame shows and where it lies. Without a frame of reference, it just lies on its source frame."""
    groups = [_frame_groups(frame) for frame in frames]
    if frame_of_reference:
        for own, frame in zip(groups, frames, strict=True):
            _add_geometry(own, frame.source)
    shared = Dataset()
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        if keyword in groups[0] and all(own.get(keyword) == groups[0].get(keyword) for own in groups):
            shared.add(groups[0][keyword])
            for own in groups:
                del own[keyword]
    seg.SharedFunctionalGroupsSequence = [shared]
    seg.PerFrameFunctionalGroupsSequence = groups

    header = frames[0].source.header
    if frame_of_reference:
        seg.FrameOfReferenceUID = frame_of_reference
        seg.PositionReferenceIndicator = header.get("PositionReferenceIndicator")
    else:
        stated = header.get("PatientOrientation")
        is_alike = all(frame.source.header.get("PatientOrientation") == stated for frame in frames)
        seg.PatientOrientation = stated if is_alike else None

    organization = steady_uid("SEG dimensions", seg.SOPInstanceUID)
    seg.DimensionOrganizationSequence = [_item(DimensionOrganizationUID=organization)]
    seg.DimensionIndexSequence = [
        _item(
            DimensionOrganizationUID=organization,
            DimensionIndexPointer=Tag(keyword),
            FunctionalGroupPointer=Tag(group),
            DimensionDescriptionLabel=keyword,
        )
        for keyword, group in _DIMENSIONS.items()
    ]


def _frame_groups(frame: _Frame) -> Dataset:
    """The functional groups that give a frame's segment, its indices and its source frame (PS3.3 A.51.5)."""
    image = _image_reference([frame.source])
    image.PurposeOfReferenceCodeSequence = [_code("121322", "Source image for image processing operation")]
    image.SpatialLocationsPreserved = "YES"
    derivation = _item(SourceImageSequence=[image], DerivationCodeSequence=[_code("113076", "Segmentation")])
    content = _item(StackID=str(frame.stack), InStackPositionNumber=frame.place, DimensionIndexValues=list(frame[:3]))
    return _item(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[content],
        SegmentIdentificationSequence=[_item(ReferencedSegmentNumber=frame.segment)],
    )


def _add_geometry(groups: Dataset, source: _Source) -> None:
    """Give a frame the pixel size, the position and the orientation of its source frame."""
    record, stack = source.record, source.stack
    thickness = abs(record["slice_thickness"] or stack.spacing or 1.0)  # a SEG must state one, and an image need not
    measures = _item(
        PixelSpacing=_decimals([record["spacing_y"], record["spacing_x"]]), SliceThickness=_decimals([thickness])
    )
    if stack.spacing and stack.even:  # viewers need it to put the empty frames back
        measures.SpacingBetweenSlices = _decimals([stack.spacing])
    groups.PixelMeasuresSequence = [measures]
    groups.PlaneOrientationSequence = [_item(ImageOrientationPatient=_decimals(record["orientation"]))]
    groups.PlanePositionSequence = [_item(ImagePositionPatient=_decimals(record["position"]))]


def _add_pixels(seg: Dataset, frames: list[_Frame], sources: list[_Source]) -> None:
    """Add the frames at one bit for each pixel, with the attributes that describe them (PS3.3 C.8.20.2)."""
    seg.SegmentationType = "BINARY"
    overlaps = any(source.mask.ndim == 3 and np.count_nonzero(source.mask, axis=0).max() > 1 for source in sources)
    seg.SegmentsOverlap = "YES" if overlaps else "NO"
    seg.NumberOfFrames = len(frames)
    seg.Rows, seg.Columns = source_shape(sources[0].record)
    seg.SamplesPerPixel = 1
    seg.PhotometricInterpretation = "MONOCHROME2"
    seg.PixelRepresentation = 0
    seg.BitsAllocated = 1
    seg.BitsStored = 1
    seg.HighBit = 0
    is_lossy = any(source.header.get("LossyImageCompression") == "01" for source in sources)
    seg.LossyImageCompression = "01" if is_lossy else "00"
    # Nothing pads a frame (PS3.5 8.1.1), but eight frames always end with a whole byte.
    parts = []
    for start in range(0, len(frames), 8):
        pixels = [frame.source.pixels(frame.segment) for frame in frames[start : start + 8]]
        parts.append(np.packbits(pixels, bitorder="little").tobytes())
    data = b"".join(parts)
    seg.add_new("PixelData", "OB", data + bytes(len(data) % 2))


def _item(**values: Any) -> Dataset:
    """A sequence item with some attributes, by their keywords."""
    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _code(value: str, meaning: str) -> Dataset:
    """A code of PS3.16."""
    return _item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _decimals(numbers: Iterable[float]) -> list[str]:
    """Numbers as decimal strings, which have at most 16 characters."""
    return [format_number_as_ds(round(float(number), 12)) for number in numbers]
