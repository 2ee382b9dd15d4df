"""PNG, JPEG and TIFF as an `Image`."""

from collections.abc import Callable
from typing import IO

import imagecodecs
import numpy as np
from PIL import ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.luma import luma_frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.decode import codecs, streams
from dicomprep.readers.image import Image, note_repairs
from dicomprep.recipe import Recipe

_OPENERS: dict[str, Callable[[IO[bytes]], ImageFile.ImageFile]] = {
    "png": PngImagePlugin.PngImageFile,
    "jpeg": JpegImagePlugin.JpegImageFile,
    "tiff": TiffImagePlugin.TiffImageFile,
}
_GREY_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_PHOTOMETRIC_TAG = 262
_WHITE_IS_ZERO = 0


class Picture(Image):
    def __init__(self, blob: Blob, kind: str, limits: Limits) -> None:
        blob.stream.seek(0)
        self._blob = blob
        self._kind = kind
        self._limits = limits
        self._picture = _OPENERS[kind](blob.stream)
        self._repairs: set[str] = set()
        self._shape = self._picture.height, self._picture.width
        limits.check("pixels", self._shape[0] * self._shape[1])
        self.frames = getattr(self._picture, "n_frames", 1) if kind == "tiff" else 1
        limits.check("frames", self.frames)

    def frame(self, index: int, recipe: Recipe) -> Frame:
        picture = self._picture
        picture.seek(index)
        self._limits.check("pixels", picture.height * picture.width)
        deep_colour = self._kind == "png" and picture.mode.startswith("RGB") and self._blob.peek(24, 1) == b"\x10"
        if deep_colour or self._kind == "jpeg":
            data = self._blob.peek(0, self._blob.size or self._limits.header_bytes)
        if deep_colour:  # Pillow would keep only the high byte
            samples = imagecodecs.png_decode(data)
            if samples.shape[2] == 2:
                return Frame(np.ascontiguousarray(samples[..., 0]), 16)
            return luma_frame(samples, 16)
        stream = streams.inspect(data) if self._kind == "jpeg" and picture.mode != "CMYK" else None
        if stream:
            codecs.check_jpeg(stream, self._repairs)
        upright = ImageOps.exif_transpose(picture)
        self._shape = upright.height, upright.width
        if upright.mode in ("1", "LA"):
            upright = upright.convert("L")
        if upright.mode not in _GREY_MODES:
            return luma_frame(np.asarray(upright.convert("RGB")), 8)
        words = np.asarray(upright)
        words = words.astype(words.dtype.newbyteorder("="), copy=False)
        if words.ndim != 2:
            raise Skip("unsupported", f"pictures of mode {upright.mode} are not supported")
        # Pillow undoes TIFF's white-is-zero only up to 8 bits.
        inverted = self._kind == "tiff" and picture.getexif().get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
        return Frame(words, 8 * words.itemsize, words.dtype.kind == "i", invert=inverted and words.itemsize > 1)

    def describe(self, index: int) -> Record:
        record = {
            "encoding": self._kind,
            "source_height": self._shape[0],
            "source_width": self._shape[1],
            "flags": ["lossy"] if self._kind == "jpeg" else [],
        }
        return note_repairs(record, self._repairs)
