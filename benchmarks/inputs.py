"""Files to measure on: real images from the corpus, encoded as needed, or phantoms where it is absent."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

from examples import phantoms

CORPUS = Path(__file__).parent.parent.parent / "shared" / "corpus"
ORIGIN = "images from the corpus" if CORPUS.is_dir() else "phantoms, since the corpus is absent"
_ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels, bits: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bits),
    uid.JPEGLSLossless: lambda pixels, bits: imagecodecs.jpegls_encode(pixels),
    uid.JPEG2000Lossless: lambda pixels, bits: imagecodecs.jpeg2k_encode(
        pixels, codecformat="j2k", reversible=True, bitspersample=bits
    ),
    uid.JPEGBaseline8Bit: lambda pixels, bits: imagecodecs.jpeg8_encode(pixels, 75),
}


def _real(name: str) -> pydicom.Dataset:
    data = pydicom.dcmread(CORPUS / name)
    if data.file_meta.TransferSyntaxUID.is_compressed:
        data.decompress(generate_instance_uid=False)
    return data


def _phantom(side: int) -> pydicom.Dataset:
    return phantoms.radiograph(phantoms.chest(np.random.default_rng(0), (side, side), True)[0], "a", "a")


def radiograph() -> pydicom.Dataset:
    """1760 x 1760, with a window."""
    return _real("xray/RG3_J2KR.dcm") if CORPUS.is_dir() else _phantom(1760)


def radiographs() -> list[pydicom.Dataset]:
    """Copies of that one. As in an archive, each has a patient, a series and a window of its own."""
    copies = [copy.deepcopy(data) for data in [radiograph()] * 16]
    for number, data in enumerate(copies):
        data.PatientID = str(number)
        data.SeriesInstanceUID = f"2.25.{number + 1}"
        data.WindowCenter += number
    return copies


def ct() -> pydicom.Dataset:
    """512 x 512, with a scanner's full header."""
    return _real("series/ct_phantom_with_localizer/S2010/I140") if CORPUS.is_dir() else _phantom(512)


def ct_slices(repeats: int = 1) -> list[pydicom.Dataset]:
    """The slices of four series from three makers. The corpus has 4 to 28 of each, which `repeats` multiplies."""
    if not CORPUS.is_dir():
        return [_phantom(512) for _ in range(8)] * repeats
    slices = []
    for name in ("ct_phantom_with_localizer/S2010", "ct_phantom_tilted", "ct_same_position", "ct_uneven_spacing"):
        paths = sorted((CORPUS / "series" / name).iterdir())
        slices += [_real(str(path)) for path in paths if path.stat().st_size > 2 * 512 * 512] * repeats
    return slices


def mammogram(*kept: str) -> pydicom.Dataset:
    """3062 x 2394, with a linear window and those of "lut", "sigmoid" and "padding" that are `kept`."""
    data = _real("xray/GH133.dcm") if CORPUS.is_dir() else _phantom(2400)
    for name, keyword in {"lut": "VOILUTSequence", "sigmoid": "VOILUTFunction", "padding": "PixelPaddingValue"}.items():
        if name not in kept:
            data.pop(keyword, None)
    return data


def eight_bit() -> pydicom.Dataset:
    """1024 x 1024, without a window, as the public chest X-ray sets ship."""
    if CORPUS.is_dir():
        return _real("xray/normal (2).dcm")
    data = _phantom(1024)
    data.set_pixel_data((data.pixel_array >> 4).astype(np.uint8), "MONOCHROME2", 8)
    del data.WindowCenter, data.WindowWidth
    return data


def save(data: pydicom.Dataset, path: Path, syntax: uid.UID | None = None) -> Path:
    if syntax:
        data.PixelData = encapsulate([bytes(_ENCODERS[syntax](data.pixel_array, data.BitsStored))])
        data.file_meta.TransferSyntaxUID = syntax
        data["PixelData"].VR = "OB"
    data.save_as(path, enforce_file_format=True)
    return path


def distinct_copies(
    originals: Sequence[pydicom.Dataset], folder: Path, count: int, syntax: uid.UID | None = None
) -> list[Path]:
    """Files that take turns through the originals and differ in their UID, a thousand to a folder."""
    mark = b"2.25.1" + b"7" * 20
    folder.mkdir(parents=True)
    templates = []
    for data in originals:
        data.SOPInstanceUID = data.file_meta.MediaStorageSOPInstanceUID = mark.decode()
        templates.append(save(data, folder / "template", syntax).read_bytes())
    (folder / "template").unlink()
    paths = [folder / f"{number // 1000:03d}" / f"{number:06d}.dcm" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(templates[number % len(templates)].replace(mark, b"2.25.1%020d" % number, 2))
    os.sync()
    return paths
