"""SimpleITK, for greyscale streams that imagecodecs refuses.

It gets one frame under a bare header, so that it can neither invert nor rescale. It runs in a process of its
own, since it aborts on some input, and any complaint counts as failure, since it returns partial images.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from dicomprep.readers.decode.fragments import ITEM
from dicomprep.readers.decode.streams import Stream

_SCRIPT = (
    "import sys, numpy, SimpleITK as s; "
    "numpy.save(sys.argv[2], s.GetArrayFromImage(s.ReadImage(sys.argv[1], imageIO='GDCMImageIO'))[0])"
)
_SECONDARY_CAPTURE = b"1.2.840.10008.5.1.4.1.1.7"


def decode(stream: Stream, seconds: float) -> np.ndarray | None:
    """The samples, or None if SimpleITK can't decode them cleanly either."""
    if stream.samples != 1 or stream.end_missing or stream.codec == "htj2k" or stream.precision > 16:
        return None
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "frame.dcm")
        target = Path(folder, "frame.npy")
        source.write_bytes(_wrap(stream))
        try:
            command = [sys.executable, "-P", "-c", _SCRIPT, str(source), str(target)]
            result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds)
        except subprocess.TimeoutExpired:
            return None
        if result.returncode or result.stderr or result.stdout:
            return None
        words = np.load(target)
    return words if words.shape == stream.shape else None


def _wrap(stream: Stream) -> bytes:
    def element(group: int, number: int, vr: bytes, value: bytes | int) -> bytes:
        if isinstance(value, int):
            value = value.to_bytes(4 if vr == b"UL" else 2, "little")
        value += b"\0" * (len(value) % 2)
        return struct.pack("<HH2sH", group, number, vr, len(value)) + value

    process = {"jpeg": (57, 51), "jpegls": (80, 81), "jpeg2000": (90, 91)}[stream.codec][stream.lossy]
    allocated = 8 if stream.precision <= 8 else 16
    meta = (
        element(2, 0x02, b"UI", _SECONDARY_CAPTURE)
        + element(2, 0x03, b"UI", b"1.2")
        + element(2, 0x10, b"UI", b"1.2.840.10008.1.2.4.%d" % process)
    )
    data = stream.data + b"\0" * (len(stream.data) % 2)
    return b"".join(
        [
            bytes(128) + b"DICM" + element(2, 0, b"UL", len(meta)) + meta,
            element(0x08, 0x16, b"UI", _SECONDARY_CAPTURE),
            element(0x08, 0x18, b"UI", b"1.2"),
            element(0x28, 0x02, b"US", 1),
            element(0x28, 0x04, b"CS", b"MONOCHROME2 "),
            element(0x28, 0x10, b"US", stream.shape[0]),
            element(0x28, 0x11, b"US", stream.shape[1]),
            element(0x28, 0x100, b"US", allocated),
            element(0x28, 0x101, b"US", stream.precision),
            element(0x28, 0x102, b"US", stream.precision - 1),
            element(0x28, 0x103, b"US", int(stream.signed)),
            b"\xe0\x7f\x10\x00OB\0\0\xff\xff\xff\xff" + ITEM + bytes(4),
            ITEM + struct.pack("<I", len(data)) + data,
            b"\xfe\xff\xdd\xe0" + bytes(4),
        ]
    )
