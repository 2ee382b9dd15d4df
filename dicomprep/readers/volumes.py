"""NIfTI, NRRD and MetaImage as an `Image`, through SimpleITK. Slices come as they are stored."""

import math
import os
import re
import shutil
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dicomprep.cache.records import Record
from dicomprep.errors import Skip
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame, luma_frame
from dicomprep.readers.blob import Blob
from dicomprep.readers.image import Image
from dicomprep.recipe import Recipe
from dicomprep.space import orientation
from dicomprep.space.geometry import Turn

_READERS = {
    "nifti": ("NiftiImageIO", ".nii"),
    "nrrd": ("NrrdImageIO", ".nrrd"),
    "metaimage": ("MetaImageIO", ".mha"),
}
_DATA_FILE = re.compile(rb"^\s*(?:ElementDataFile\s*=|data ?file\s*:)\s*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)


class VolumeImage(Image):
    """Its frames are the volume's slices, time point by time point."""

    def __init__(self, blob: Blob, kind: str, limits: Limits) -> None:
        self._blob = blob
        self._kind = kind
        self._limits = limits
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name, "volume" + _READERS[kind][1])  # SimpleITK goes by the suffix
        head = blob.peek(0, 1 << 20)
        self._path.write_bytes(head)
        if kind != "nifti":
            self._link_data_file(head)
        self._reader = reader = sitk.ImageFileReader()
        reader.SetImageIO(_READERS[kind][0])
        reader.SetFileName(str(self._path))
        reader.ReadImageInformation()
        self._size = (*reader.GetSize(), 1)
        self.frames = math.prod(self._size[2:])
        limits.check("pixels", self._size[0] * self._size[1])
        limits.check("frames", self.frames)
        width = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        limits.check("inflated_bytes", math.prod(self._size) * width * reader.GetNumberOfComponents())

    def _link_data_file(self, head: bytes) -> None:
        """A detached header may name one data file, which must lie beside it."""
        match = _DATA_FILE.search(head)
        if not match or match[1].upper() == b"LOCAL":
            return
        name = os.fsdecode(match[1]).removeprefix("./")
        if self._blob.path is None or re.search(r"[/\\%]|^LIST|^\.\.$", name):
            raise Skip("unsupported", f"the data file {name!r} must be one file beside a header on a local disk")
        Path(self._folder.name, name).symlink_to(Path(self._blob.path).absolute().with_name(name))

    @property
    def affine(self) -> np.ndarray | None:
        """From the indices (x, y, z) of voxel centres to the patient; None for a flat picture."""
        axes = self._reader.GetDimension()
        if axes < 3:
            return None
        affine = np.eye(4)
        affine[:3, :3] = (np.reshape(self._reader.GetDirection(), (axes, axes)) * self._reader.GetSpacing())[:3, :3]
        affine[:3, 3] = self._reader.GetOrigin()[:3]
        return affine

    @property
    def metadata(self) -> dict[str, str]:
        return {key: self._reader.GetMetaData(key) for key in self._reader.GetMetaDataKeys()}

    @property
    def volumes(self) -> np.ndarray:
        """All voxels, as (volumes, D, H, W, components)."""
        return self._voxels.reshape(-1, self._size[2], *self._voxels.shape[1:])

    @cached_property
    def _voxels(self) -> np.ndarray:
        with self._path.open("wb") as copy:
            self._blob.stream.seek(0)
            if self._kind == "nifti":  # its reader fills what is missing with zeros
                offset, bits = (float(self._reader.GetMetaData(key)) for key in ("vox_offset", "bitpix"))
                vector = int(self._reader.GetMetaData("dim[5]")) if int(self._reader.GetMetaData("dim[0]")) >= 5 else 1
                end = int(offset + math.prod(self._size) * vector * bits // 8)
                self._limits.check("inflated_bytes", end)
                for start in range(0, end, 1 << 22):
                    copy.write(self._blob.read(start, min(1 << 22, end - start)))
            elif self._blob.size is None:
                raise Skip("unsupported", f"a gzipped {self._kind} file is not supported; unpack it")
            else:
                shutil.copyfileobj(self._blob.stream, copy)
        voxels = sitk.GetArrayFromImage(self._reader.Execute())
        self._folder.cleanup()
        return voxels.reshape(self.frames, self._size[1], self._size[0], -1)

    def frame(self, index: int, recipe: Recipe) -> Frame:
        samples = self._voxels[index]
        if samples.shape[2] == 1 and samples.dtype.kind != "c":
            frame = Frame(samples[..., 0], 8 * samples.itemsize, samples.dtype.kind == "i")
        elif samples.shape[2] in (3, 4) and samples.dtype == np.uint8:
            frame = luma_frame(samples, 8)
        else:
            raise Skip("unsupported", f"voxels of {samples.shape[2]} x {samples.dtype} are not supported")
        across, down = self._reader.GetSpacing()[:2]
        frame.spacing = down, across
        frame.aspect = down / across
        if recipe.orient:
            frame.turn = self.display_turn(index)
        return frame

    def display_turn(self, index: int) -> Turn:
        cosines = self.describe(index).get("orientation")
        return orientation.from_cosines(cosines) if cosines else Turn()

    def describe(self, index: int) -> Record:
        spacing = self._reader.GetSpacing()
        axes = self._reader.GetDimension()
        record: Record = {
            "encoding": self._kind,
            "source_height": self._size[1],
            "source_width": self._size[0],
            "spacing_y": spacing[1],
            "spacing_x": spacing[0],
            "flags": [],
        }
        if axes >= 3:
            direction = np.reshape(self._reader.GetDirection(), (axes, axes))[:3]
            time_point, slice_ = divmod(index, self._size[2])
            record.update(
                position=(self._reader.GetOrigin()[:3] + direction[:, 2] * spacing[2] * slice_).tolist(),
                orientation=direction[:, :2].T.ravel().tolist(),
                slice_thickness=spacing[2],
                time_point=time_point + 1 if axes > 3 else None,
            )
        return record
