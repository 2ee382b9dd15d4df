"""DICOM files for tests, written by pydicom, and the corpus's place."""

import csv
import gzip
import io
import tarfile
import zipfile
import zlib

import imagecodecs
import numpy as np
import pytest
from pydicom import DataElement, Dataset, config, dcmwrite, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

import dicomprep as dp
from dicomprep.sources.base import Access, SourceFile
from dicomprep.sources.local import LocalFolder
from tests.common import ROOT, noise, write

config.settings.writing_validation_mode = config.IGNORE  # many tests write broken values
config.settings.reading_validation_mode = config.IGNORE

SAMPLES = ROOT / "sample_data"
CORPUS = ROOT.parent / "shared" / "corpus"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason=f"the corpus of real files is not at {CORPUS}")
CASES = CORPUS.with_name("cases")
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason=f"the hard cases are not at {CASES}")
SPATIAL = CORPUS.with_name("spatial")
needs_spatial = pytest.mark.skipif(not SPATIAL.is_dir(), reason=f"the real series with masks are not at {SPATIAL}")
AXIAL = [1, 0, 0, 0, 1, 0]

#: For each encapsulated syntax, its UID and how to encode a frame of so many bits.
ENCODERS = {
    "jpeg-lossless": (
        uid.JPEGLosslessSV1,
        lambda a, bits: imagecodecs.jpeg8_encode(unsigned(a), lossless=True, bitspersample=8 * a.itemsize),
    ),
    "jpeg-ls": (uid.JPEGLSLossless, lambda a, bits: imagecodecs.jpegls_encode(unsigned(a), out=2 * a.nbytes + 1024)),
    "jpeg-2000": (
        uid.JPEG2000Lossless,
        lambda a, bits: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True, bitspersample=bits),
    ),
    "htj2k": (uid.HTJ2KLossless, lambda a, bits: imagecodecs.htj2k_encode(a, reversible=True)),
    "deflated-frames": ("1.2.840.10008.1.2.8.1", lambda a, bits: zlib.compress(a.tobytes(), wbits=-15)),
    "jpeg": (
        uid.JPEGBaseline8Bit,
        lambda a, bits: imagecodecs.jpeg8_encode(a, 95, bitspersample=8 if a.itemsize == 1 else 12),
    ),
}
NATIVE = {
    "implicit": uid.ImplicitVRLittleEndian,
    "explicit": uid.ExplicitVRLittleEndian,
    "big-endian": uid.ExplicitVRBigEndian,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
}
LOSSLESS = [*NATIVE, "rle", *(name for name in ENCODERS if name != "jpeg")]


def unsigned(array):
    return array.view(f"u{array.itemsize}")


def item(**elements):
    data = Dataset()
    for keyword, value in elements.items():
        if isinstance(value, DataElement):
            data.add(value)
        elif isinstance(value, tuple):  # a VR and a value
            data.add_new(keyword, *value)
        elif value is ...:
            data.pop(keyword, None)
        else:
            setattr(data, keyword, value)
    return data


def dicom(pixels, syntax="explicit", *, streams=None, fragments=1, table=True, **elements):
    """The bytes of a file. `pixels` is (H, W) or (frames, H, W); with SamplesPerPixel=3, one axis more.

    An element whose value is `...` is left out. `streams` stand in for the encoded frames.
    """
    pixels = np.asarray(pixels, None if isinstance(pixels, np.ndarray) else np.uint16)
    frames = pixels if pixels.ndim == 3 + (elements.get("SamplesPerPixel") == 3) else pixels[None]
    usual = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "SOPInstanceUID": uid.generate_uid(
            entropy_srcs=[str(zlib.crc32(pixels.tobytes())), repr(sorted(elements.items(), key=lambda e: e[0]))]
        ),
        "Modality": "OT",
        "Rows": frames.shape[1],
        "Columns": frames.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
    }
    usual |= {"NumberOfFrames": len(frames)} if len(frames) > 1 else {}
    usual |= {"PlanarConfiguration": 0} if frames.ndim == 4 else {}
    bits = (usual | elements)["BitsStored"]
    data = item(**usual | {"HighBit": ... if bits is ... else bits - 1} | elements)
    data.file_meta = FileMetaDataset()
    if syntax in ENCODERS:
        data.file_meta.TransferSyntaxUID, encode = ENCODERS[syntax]
        streams = streams or [bytes(encode(frame, bits)) for frame in frames]
        data.add_new("PixelData", "OB", encapsulate(streams, fragments, table))
        data["PixelData"].is_undefined_length = True
    else:
        data.file_meta.TransferSyntaxUID = NATIVE.get(syntax, uid.ExplicitVRLittleEndian)
        raw = (frames.byteswap() if syntax == "big-endian" else frames).tobytes()
        if pixels.dtype.kind == "f":
            setattr(data, "FloatPixelData" if pixels.itemsize == 4 else "DoubleFloatPixelData", raw)
        elif "PixelData" not in elements:
            data.add_new("PixelData", "OB" if pixels.itemsize == 1 else "OW", raw + bytes(len(raw) % 2))
    if syntax == "rle":
        data.compress(uid.RLELossless, encoding_plugin="pydicom", generate_instance_uid=False)
    data.preamble, file = bytes(128), io.BytesIO()
    data.file_meta.MediaStorageSOPClassUID = data.get("SOPClassUID", "1.2")
    dcmwrite(file, data, implicit_vr=syntax == "implicit", little_endian=syntax != "big-endian", force_encoding=True)
    return file.getvalue()


def write_images(folder, count, first=0, shape=(24, 20), **elements):
    """Files 0000.dcm and on, of noise seeded by their number, each of its own patient."""
    for number in range(first, first + count):
        write(folder / f"{number:04d}.dcm", dicom(noise(number, shape), **{"PatientID": f"{number:03d}"} | elements))
    return folder


def pack(kind, members):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return gzip.compress(file.getvalue()) if kind == "tar.gz" else file.getvalue()


def corrupt_tar_gz(members, victim):
    """A tar.gz in which the first bytes of `victim` were overwritten after it was packed."""
    return gzip.compress(pack("tar", members), 0).replace(victim[:16], bytes(16), 1)


def ct_slice(pixels, z, **elements):
    place = {"ImagePositionPatient": [0, 0, z], "ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1]}
    return dicom(pixels, **{"Modality": "CT", "SeriesInstanceUID": "1.2.3"} | place | elements)


def unit(data, shape, **settings):
    """A file's frames at their own size, on the scale 0..1."""
    return dp.preprocess(data, dp.Recipe(size=shape, fit="stretch", dtype="uint16", **settings)) / 65535


def cached(source, folder, recipe=None, **options):
    dp.ingest(source, folder, recipe or dp.Recipe(size=16), **{"workers": 1, "progress": False} | options)
    return dp.Cache(folder)


def column(cache, name):
    return cache.index[name].to_pylist()


def reasons(cache):
    return {skip["path"]: skip["reason"] for skip in cache.skipped.to_pylist()}


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def expected_planes():
    path = CORPUS / "expected" / "planes.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def in_memory(data):
    return SourceFile(LocalFolder("", 0, Access()), "a", size=len(data), data=data)


def on_disk(path, size=None):
    return SourceFile(LocalFolder("", 0, Access()), path.name, str(path), size or path.stat().st_size)
