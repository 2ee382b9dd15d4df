"""Videos for tests. The program ffmpeg makes them, and says which frames they show."""

import io
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pydicom
import pytest

from tests.builders import dicom

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
MPEG2 = "-c:v mpeg2video -q:v 2 -g 6 -bf 2"
H264 = "-c:v libx264 -preset veryfast -g 6 -x264-params scenecut=0:b-adapt=0:open-gop=1"
HEVC = "-c:v libx265 -preset ultrafast -g 6 -x265-params log-level=none:pools=none:frame-threads=1"
GREY = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PlanarConfiguration": ...}


def ffmpeg(arguments, stream=b""):
    """The file that ffmpeg writes. In `arguments`, the file IN holds `stream`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "IN").write_bytes(stream)
        subprocess.run(["ffmpeg", "-v", "fatal", "-nostdin", *arguments.split(), "OUT"], cwd=folder, check=True)
        return Path(folder, "OUT").read_bytes()


@cache
def encoded(flags, size="64x48", more_input=""):
    """20 frames of a moving pattern in colour, at 25 in a second."""
    return ffmpeg(f"-f lavfi -i testsrc2=s={size}:r=25:d=0.8 {more_input} -threads 1 {flags}")


@cache
def shown(stream, grey=False):
    """The luma of the frames that ffmpeg shows, from 0 to 255: of their colours, or with `grey` as it is stored."""
    form = "-pix_fmt gray16be -c:v pgm" if grey else "-pix_fmt rgb24 -c:v ppm"
    data = ffmpeg(f"-threads 1 -i IN -an -vsync passthrough {form} -f image2pipe", stream)
    head = b"\n".join(data.split(b"\n", 3)[:3])
    width, height = map(int, head.split()[1:3])
    frames = np.frombuffer(data, np.uint8).reshape(-1, len(head) + 1 + height * width * (2 if grey else 3))
    samples = frames[:, len(head) + 1 :].reshape(len(frames), height, width, -1)
    return samples @ ([256 / 257, 1 / 257] if grey else [0.299, 0.587, 0.114])


def wrapped(stream, fragments=2, **elements):
    """The bytes of a DICOM file around a stream. Its header says 20 frames of 48 x 64 in colour."""
    usual = {"Rows": 48, "Columns": 64, "NumberOfFrames": 20, "Modality": "ES"}
    usual |= {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_PARTIAL_420", "PlanarConfiguration": 0}
    seed = np.frombuffer(stream, np.uint8)[None, :, None]  # of the UID
    seed = seed.repeat(3, -1)[None] if (usual | elements)["SamplesPerPixel"] == 3 else seed
    data = dicom(seed, "jpeg", streams=[stream], fragments=fragments, table=False, **usual | elements)
    file = pydicom.dcmread(io.BytesIO(data))
    file.file_meta.TransferSyntaxUID = pydicom.uid.MPEG4HP41F  # the stream itself says which codec it is
    saved = io.BytesIO()
    file.save_as(saved)
    return saved.getvalue()


def field_coded(frames):
    """H.264 in which each field of (N, 32, 16) luma is a picture of one uncompressed macroblock. x264 writes none."""

    def golomb(*numbers):
        return "".join(f"{number + 1:b}".zfill(2 * (number + 1).bit_length() - 1) for number in numbers)

    def packed(bits):
        size = -(-len(bits) // 8)
        return int(bits.ljust(8 * size, "0"), 2).to_bytes(size)

    # 7.3.2.1.1 and 7.3.2.2: Main profile, pictures in the order of their decoding, and CAVLC.
    units = [b"\x67\x4d\x00\x1e" + packed(golomb(0, 4, 2, 1) + "0" + golomb(0, 0) + "001001")]
    units.append(b"\x68" + packed(golomb(0, 0) + "00" + golomb(0, 0, 0) + "000" + golomb(0, 0, 0) + "0001"))
    for number, frame in enumerate(frames):
        for bottom in (0, 1):
            is_first = not number and not bottom
            header = golomb(0, 7, 0) + f"{number:08b}1{bottom}" + (golomb(0) + "00" if is_first else "0") + golomb(0)
            samples = frame[bottom::2].tobytes() + b"\x80" * 128
            units.append((b"\x65" if is_first else b"\x61") + packed(header + golomb(25)) + samples + b"\x80")
    return b"".join(b"\0\0\0\1" + unit for unit in units)
