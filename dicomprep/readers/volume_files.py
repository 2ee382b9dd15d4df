"""NIfTI, NRRD and MetaImage files as an `Image`. Slices come as they are stored."""

import math
import os
import re
import shutil
from abc import abstractmethod
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep import temporary
from dicomprep.arrays import Floats
from dicomprep.errors import Skip
from dicomprep.glossary import Record
from dicomprep.limits import Limits
from dicomprep.pixels.frame import Frame
from dicomprep.pixels.luma import luma_frame
from dicomprep.pixels.units import SCALES
from dicomprep.readers.blob import Blob
from dicomprep.readers.image import Image
from dicomprep.recipe import Recipe
from dicomprep.space import orientation
from dicomprep.space.geometry import Turn
from dicomprep.space.patient import RAS

_ITK_READERS = {"nrrd": ("NrrdImageIO", ".nrrd"), "metaimage": ("MetaImageIO", ".mha")}
_DATA_FILE = re.compile(rb"^\s*(?:ElementDataFile\s*=|data ?file\s*:)\s*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI's code for metres and for micrometres
_CHUNK = 1 << 22
_MOST_BEYOND_SUV = 0.005  # of a volume's voxels, as at the site of an injection


def open_volume(blob: Blob, kind: str, limits: Limits) -> "VolumeImage":
    """Open a NIfTI, NRRD or MetaImage file."""
    return _NiftiImage(blob, limits) if kind == "nifti" else _ItkImage(blob, kind, limits)


class VolumeImage(Image):
    """A volume, whose frames are its slices, time point by time point.

    Args:
        size: Along x, y and any further axes.
        affine: The matrix from the indices (x, y, z) of voxel centres to the patient.
        voxel_bytes: With all components.
    """

    def __init__(self, kind: str, size: tuple[int, ...], affine: Floats, voxel_bytes: int, limits: Limits) -> None:
        self._kind = kind
        self.axes = len(size)  #: a file with two has no place in the patient
        self.affine = affine
        self.shape = (*size, 1)[2::-1]  #: (D, H, W)
        self.frames = math.prod(size[2:])
        self.metadata: dict[str, str] = {}
        self._spacing = np.linalg.norm(affine[:3, :3], axis=0)
        limits.check("pixels", size[0] * size[1])
        limits.check("frames", self.frames)
        limits.check("inflated_bytes", math.prod(size) * voxel_bytes)

    @abstractmethod
    def _read(self) -> NDArray:
        """All voxels, with x running fastest but for their components."""

    @cached_property
    def volumes(self) -> NDArray:
        """All voxels, as (volumes, D, H, W, components)."""
        return self._read().reshape(self.frames // self.shape[0], *self.shape, -1)

    def frame(self, index: int, recipe: Recipe) -> Frame:
        samples = self.volumes[divmod(index, self.shape[0])]
        if samples.shape[2] == 1 and samples.dtype.kind != "c":
            frame = Frame(samples[..., 0], 8 * samples.itemsize, samples.dtype.kind == "i")
        elif samples.shape[2] in (3, 4) and samples.dtype == np.uint8:
            frame = luma_frame(samples, 8)
        else:
            raise Skip("unsupported", f"voxels of {samples.shape[2]} x {samples.dtype} are not supported")
        if recipe.window == "suv":
            frame.suv_factor = self._suv_factor
        across, down = self._spacing[:2].tolist()
        frame.spacing = down, across
        frame.aspect = down / across
        if recipe.orient:
            frame.turn = self.display_turn(index)
        return frame

    @cached_property
    def _suv_factor(self) -> float:
        """Such a file states no units, so the recipe says that they are SUV. Refused where they plainly are not."""
        highest = SCALES["suv"].high
        beyond = np.count_nonzero(self.volumes > highest) + np.count_nonzero(self.volumes < -highest)
        if beyond > _MOST_BEYOND_SUV * self.volumes.size:
            share = f"{beyond / self.volumes.size:.0%} of its voxels are beyond ±{highest:.0f}"
            raise Skip("unsupported", f"it is not in SUV, since {share}; convert it from Bq/ml, or leave it out")
        return 1.0

    def display_turn(self, index: int) -> Turn:
        cosines = self.describe(index).get("orientation")
        return orientation.from_cosines(cosines) if cosines else Turn()

    def describe(self, index: int) -> Record:
        spacing = self._spacing.tolist()
        record: Record = {
            "encoding": self._kind,
            "source_height": self.shape[1],
            "source_width": self.shape[2],
            "spacing_y": spacing[1],
            "spacing_x": spacing[0],
            "flags": [],
        }
        if self.axes >= 3:
            time_point, place = divmod(index, self.shape[0])
            record.update(
                position=(self.affine[:3] @ (0, 0, place, 1)).tolist(),
                orientation=(self.affine[:3, :2] / spacing[:2]).T.ravel().tolist(),
                slice_thickness=spacing[2],
                time_point=time_point + 1 if self.axes > 3 else None,
            )
        return record


class _NiftiImage(VolumeImage):
    """NIfTI-1 or NIfTI-2, placed by its sform, or without one by its qform."""

    def __init__(self, blob: Blob, limits: Limits) -> None:
        import nibabel

        self._blob = blob
        self._limits = limits
        kind = nibabel.Nifti2Header if blob.peek(4, 4) == b"n+2\0" else nibabel.Nifti1Header
        self._header = header = kind(bytes(blob.read(0, kind.sizeof_hdr)), check=False)
        size = [*header.get_data_shape(), 1, 1, 1, 1]
        if min(size) < 1:
            raise Skip("damaged", f"the header gives the size {header.get_data_shape()}")
        self._components = math.prod(size[4:])
        axes = 4 if size[3] > 1 else min(max(int(header["dim"][0]), 2), 3)
        voxel_bytes = header.get_data_dtype().itemsize * self._components
        super().__init__("nifti", tuple(size[:axes]), self._find_affine(), voxel_bytes, limits)

    def _find_affine(self) -> Floats:
        header = self._header
        steps = np.abs(header["pixdim"][1:4])
        header["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, *np.where(steps > 0, steps, 1)
        if header["sform_code"] > 0 or header["qform_code"] > 0:
            affine = RAS @ (header.get_sform() if header["sform_code"] > 0 else header.get_qform())
        else:
            affine = np.diag([*header["pixdim"][1:4], 1.0])
        affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
        if not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise Skip("damaged", "the header's sform or qform is not a grid in space")
        return affine + 0.0  # without negative zeros

    def _read(self) -> NDArray:
        header = self._header
        stored = np.empty(self.frames * math.prod(self.shape[1:]) * self._components, header.get_data_dtype())
        offset = max(header.get_data_offset(), header.sizeof_hdr + 4)
        self._limits.check("inflated_bytes", offset + stored.nbytes)
        data = stored.view(np.uint8).data
        for start in range(0, len(data), _CHUNK):
            data[start : start + _CHUNK] = self._blob.read(offset + start, min(_CHUNK, len(data) - start))
        self._blob.finish()
        if stored.dtype.names:  # colours
            return stored.view(np.uint8)
        voxels = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        if voxels.dtype.kind == "f":
            np.nan_to_num(voxels, copy=False, posinf=0, neginf=0)
        slope, intercept = header.get_slope_inter()
        if slope is not None and (slope, intercept) != (1, 0):
            voxels = (voxels * np.float64(slope) + intercept).astype(np.float32)
        return voxels.reshape(self._components, -1).T


class _ItkImage(VolumeImage):
    """NRRD or MetaImage, through SimpleITK, which reads only files and goes by their suffix."""

    def __init__(self, blob: Blob, kind: str, limits: Limits) -> None:
        import SimpleITK as sitk

        if blob.size is None:
            raise Skip("unsupported", f"a gzipped {kind} file is not supported; unpack it")
        self._blob = blob
        self._folder = temporary.Folder()
        self._path = self._folder.path / f"volume{_ITK_READERS[kind][1]}"
        head = blob.peek(0, 1 << 20)
        self._path.write_bytes(head)
        self._link_data_file(head)
        self._reader = reader = sitk.ImageFileReader()
        reader.SetImageIO(_ITK_READERS[kind][0])
        reader.SetFileName(str(self._path))
        reader.ReadImageInformation()
        axes = reader.GetDimension()
        spatial = slice(min(axes, 3))
        affine = np.eye(4)
        steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
        affine[spatial, spatial] = steps[spatial, spatial]
        affine[spatial, 3] = reader.GetOrigin()[spatial]
        width = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        super().__init__(kind, reader.GetSize(), affine, width * reader.GetNumberOfComponents(), limits)
        self.metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}

    def _link_data_file(self, head: bytes) -> None:
        """A detached header may name one data file, which must lie beside it."""
        match = _DATA_FILE.search(head)
        if not match or match[1].upper() == b"LOCAL":
            return
        name = os.fsdecode(match[1]).removeprefix("./")
        if self._blob.path is None or re.search(r"[/\\%]|^LIST|^\.\.$", name):
            raise Skip("unsupported", f"the data file {name!r} must be one file beside a header on a local disk")
        (self._folder.path / name).symlink_to(Path(self._blob.path).absolute().with_name(name))

    def _read(self) -> NDArray:
        import SimpleITK as sitk

        with self._path.open("wb") as copy:
            self._blob.stream.seek(0)
            shutil.copyfileobj(self._blob.stream, copy)
        voxels = sitk.GetArrayFromImage(self._reader.Execute())
        self._folder.remove()
        return voxels
