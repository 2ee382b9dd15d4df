"""Masks as a DICOM SEG that refers to its source images, written by highdicom."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray

from dicomprep import __version__
from dicomprep.attributes import standard_vr
from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, SettingError, Skip, cause
from dicomprep.limits import Limits
from dicomprep.readers.blame import blaming_the_file
from dicomprep.sources.base import Access, Key
from dicomprep.sources.listing import find_files

#: The standard wants these, even if empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName"),
)
_CLOCKS = {"DA": pydicom.valuerep.DA, "TM": pydicom.valuerep.TM, "DT": pydicom.valuerep.DT}
_CHECKED_VRS = ("AS", "DS", "IS", *_CLOCKS)
_LONGEST_LABEL = 64


def write_seg(
    cache: Cache,
    records: list[Record],
    masks: list[NDArray[np.unsignedinteger]],
    names: list[str],
    path: Path,
    options: dict[str, object],
) -> None:
    """Write a binary SEG with a segment for each name. Each record has a label map, or (classes, H, W)."""
    try:
        import highdicom
    except ImportError as error:
        raise DicomprepError("Writing a SEG needs highdicom. Install dicomprep with its seg extra.") from error
    if len({record["series_uid"] for record in records}) > 1 or not all(record["sop_uid"] for record in records):
        raise SettingError("A SEG refers to the DICOM images of one series. Export each series by itself.")
    for name in names:
        if not name.strip() or len(name) > _LONGEST_LABEL or "\\" in name or not name.isprintable():
            raise SettingError(
                f"A SEG's names have 1 to {_LONGEST_LABEL} characters and no backslash, unlike {name!r}."
            )
    images = _source_images(cache, records, options)
    firsts = dict(zip(images, np.cumsum([0, *map(_frames, images.values())]).tolist(), strict=False))
    masks = [np.moveaxis(own, 0, -1) if own.ndim == 3 else own for own in masks]
    pixels = np.zeros((sum(map(_frames, images.values())), *masks[0].shape), masks[0].dtype)
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    family = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence("dicomprep", family, __version__)
    try:
        for record, own in zip(records, masks, strict=True):
            pixels[firsts[record["source"], record["path"]] + record["frame"]] = own
        segments = [
            highdicom.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
            for number, name in enumerate(names, 1)
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* intended person name")  # it would print the patient's
            seg = highdicom.seg.Segmentation(
                list(images.values()),
                pixels,
                "BINARY",
                segments,
                series_instance_uid=highdicom.UID(),
                series_number=300,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer="dicomprep",
                manufacturer_model_name="dicomprep",
                software_versions=__version__,
                device_serial_number="0",
                omit_empty_frames=bool(pixels.any()),
                specific_character_set="ISO_IR 192",
            )
    except (AttributeError, ValueError, TypeError, KeyError) as error:
        raise DicomprepError(
            f"No SEG can be made for {records[0]['path']!r} and its series: {cause(error)}."
        ) from error
    with replacing(path, over_dicom=_is_seg(path)) as temporary:
        seg.save_as(temporary)


def _is_seg(path: Path) -> bool:
    return path.is_file() and pydicom.dcmread(path, specific_tags=["Modality"], force=True).get("Modality") == "SEG"


def _frames(image: pydicom.Dataset) -> int:
    return int(image.get("NumberOfFrames") or 1)


def _source_images(cache: Cache, records: list[Record], options: dict[str, object]) -> dict[Key, pydicom.Dataset]:
    """The header of each file, in the order of the records."""
    if cache.commit.manifest.withheld is not None:
        raise DicomprepError("A SEG needs its source images. Export it with the cache that this copy was made from.")
    wanted = {(record["source"], record["path"]): record for record in records}
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for file in find_files(wanted, cache.sources, Access(options, Path(scratch)), Limits()):
            try:
                with blaming_the_file(), file.open() as stream:
                    found[file.key] = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
            except Skip as skip:
                raise DicomprepError(
                    f"A SEG needs its source images, but {file.path!r} can't be read: {skip}."
                ) from skip
    for key, record in wanted.items():
        if key not in found or found[key].get("SOPInstanceUID") != record["sop_uid"]:
            raise DicomprepError(f"A SEG needs its source images, but {record['path']!r} is gone or has changed.")
        for keyword in _MAY_BE_EMPTY:
            found[key].setdefault(keyword, None)
        _empty_invalid_values(found[key])
        _share_geometry(found[key])
        shared = found[key].get("SharedFunctionalGroupsSequence") or [{}]
        for holder in shared[0].get("PixelMeasuresSequence") or [found[key]]:
            if record["position"] and not holder.get("SliceThickness"):
                holder.SliceThickness = _thickness(cache, record)
    return {key: found[key] for key in wanted}


def _thickness(cache: Cache, record: Record) -> float:
    """A SEG must state one, and an image need not."""
    return round(cache.stack_index.stack_of(record["row"]).spacing or 1.0, 6)


def _empty_invalid_values(image: pydicom.Dataset) -> None:
    """Anonymisers write such as *** for dates and numbers, which a SEG would inherit."""
    for tag in [tag for tag in image.keys() if standard_vr(tag) in _CHECKED_VRS]:  # noqa: SIM118
        vr = standard_vr(tag)
        try:
            with warnings.catch_warnings(action="ignore"):
                value = image[tag].value
            if value and vr in _CLOCKS:
                _CLOCKS[vr](str(value))
            elif isinstance(value, str) and value:
                pydicom.valuerep.validate_value(vr, value, pydicom.config.RAISE)
        except ValueError:
            image[tag] = pydicom.DataElement(tag, vr, None)
    if image.PatientSex not in ("M", "F", "O"):
        image.PatientSex = None


def _share_geometry(image: pydicom.Dataset) -> None:
    """Some scanners repeat in each frame what highdicom looks for among the shared groups."""
    frames = image.get("PerFrameFunctionalGroupsSequence")
    shared = image.get("SharedFunctionalGroupsSequence")
    if not frames or not shared:
        return
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        if keyword in frames[0] and all(frame.get(keyword) == frames[0].get(keyword) for frame in frames):
            shared[0][keyword] = frames[0][keyword]
