"""Masks as a DICOM SEG that refers to its source images, written by highdicom."""

import warnings
from pathlib import Path

import numpy as np
import pydicom
import xxhash
from numpy.typing import NDArray

from dicomprep import __version__
from dicomprep.cache.reader import Cache
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.export.delivery import steady_uid
from dicomprep.export.originals import read_headers
from dicomprep.glossary import Record
from dicomprep.sources.base import Access, FileKey

_LONGEST_LABEL = 64


def make_seg(
    cache: Cache,
    records: list[Record],
    masks: list[NDArray[np.unsignedinteger]],
    names: list[str],
    access: Access,
) -> pydicom.Dataset:
    """A binary SEG with a segment for each name. Each record has a label map, or (classes, H, W).

    The same masks on the same images get the same UIDs.
    """
    try:
        import highdicom
    except ImportError as error:
        raise DicomprepError("Writing a SEG needs highdicom. Install dicomprep with its seg extra.") from error
    if not all(record["sop_uid"] for record in records):
        raise SettingError("A SEG refers to DICOM images, and these have no UIDs. Write NIfTI, as with --format nifti.")
    if len({record["series_uid"] for record in records}) > 1:
        raise SettingError("A SEG refers to the DICOM images of one series. Export each series by itself.")
    for name in names:
        if not name.strip() or len(name) > _LONGEST_LABEL or "\\" in name or not name.isprintable():
            raise SettingError(
                f"A SEG's names have 1 to {_LONGEST_LABEL} characters and no backslash, unlike {name!r}."
            )
    images = _source_images(cache, records, access)
    firsts = dict(zip(images, np.cumsum([0, *map(_frames, images.values())]).tolist(), strict=False))
    masks = [np.moveaxis(mask, 0, -1) if mask.ndim == 3 else mask for mask in masks]
    pixels = np.zeros((sum(map(_frames, images.values())), *masks[0].shape), masks[0].dtype)
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    family = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence("dicomprep", family, __version__)
    try:
        for record, mask in zip(records, masks, strict=True):
            pixels[firsts[record["source"], record["path"]] + record["frame"]] = mask
        content = [*(image.SOPInstanceUID for image in images.values()), *names, xxhash.xxh3_128_hexdigest(pixels.data)]
        segments = [
            highdicom.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
            for number, name in enumerate(names, 1)
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* intended person name")  # it would print the patient's
            warnings.filterwarnings("ignore", module="pydicom")  # about values that are copied from the images
            seg = highdicom.seg.Segmentation(
                list(images.values()),
                pixels,
                "BINARY",
                segments,
                series_instance_uid=steady_uid("SEG series", *content),
                series_number=300,
                sop_instance_uid=steady_uid("SEG", *content),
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
    return seg


def write_seg(seg: pydicom.Dataset, path: Path) -> None:
    with replacing(path, over_dicom=_is_seg(path)) as temporary:
        seg.save_as(temporary)


def _is_seg(path: Path) -> bool:
    return path.is_file() and pydicom.dcmread(path, specific_tags=["Modality"], force=True).get("Modality") == "SEG"


def _frames(image: pydicom.Dataset) -> int:
    return int(image.get("NumberOfFrames") or 1)


def _source_images(cache: Cache, records: list[Record], access: Access) -> dict[FileKey, pydicom.Dataset]:
    """The header of each file, in the order of the records."""
    headers = read_headers(cache, records, access, "A SEG")
    for record in records:
        header = headers[record["source"], record["path"]]
        _share_geometry(header)
        shared = header.get("SharedFunctionalGroupsSequence") or [{}]
        for holder in shared[0].get("PixelMeasuresSequence") or [header]:
            if record["position"] and not holder.get("SliceThickness"):
                holder.SliceThickness = _thickness(cache, record)
    return headers


def _thickness(cache: Cache, record: Record) -> float:
    """A SEG must state one, and an image need not."""
    return round(cache.stack_index.stack_of(record["row"]).spacing or 1.0, 6)


def _share_geometry(image: pydicom.Dataset) -> None:
    """Some scanners repeat in each frame what highdicom looks for among the shared groups."""
    frames = image.get("PerFrameFunctionalGroupsSequence")
    shared = image.get("SharedFunctionalGroupsSequence")
    if not frames or not shared:
        return
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        if keyword in frames[0] and all(frame.get(keyword) == frames[0].get(keyword) for frame in frames):
            shared[0][keyword] = frames[0][keyword]
