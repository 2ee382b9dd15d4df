"""Stacks as NIfTI volumes that lie where their sources lie in the patient. Images and masks share one grid."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dicomprep.arrays import Floats
from dicomprep.cache.reader import Cache
from dicomprep.cache.resampling import covering_grid
from dicomprep.cache.stacks import Stack
from dicomprep.disk import filling, replacing
from dicomprep.errors import DicomprepError, cause
from dicomprep.glossary import Record
from dicomprep.pixels.units import SCALES, to_units
from dicomprep.readers.sniff import VOLUMES
from dicomprep.space import geometry, patient
from dicomprep.space.patient import source_shape
from dicomprep.text import write_table

GRIDS = ("source", "planes")
_OFF_GRID = 0.05  # of a voxel: how far a slice may lie from where the volume puts it


class NoVolume(Exception):
    """A stack can't be written as a volume. The message is a clause that says why."""


class VolumeGrid(NamedTuple):
    """The voxels on which a stack's image and its masks are written."""

    affine: Floats  #: from the indices (x, y, z) of voxel centres to the patient
    shape: tuple[int, ...]  #: (D, H, W)
    irregular: str | None = None  #: a clause that says why the stack is resampled along the patient's axes
    is_reversed: bool = False  #: the stack is of one volume file, which has its slices in the other order

    def as_stored(self, voxels: NDArray) -> tuple[NDArray, Floats]:
        """Voxels of this grid and their affine, in the order of the source file, so that the two arrays match."""
        if not self.is_reversed:
            return voxels, self.affine
        from_the_end = np.diag([1.0, 1.0, -1.0, 1.0])
        from_the_end[2, 3] = self.shape[0] - 1
        return voxels[..., ::-1, :, :], self.affine @ from_the_end


def write_volumes(cache: Cache, folder: Path, note: Callable[[str], None], grid: str = "source") -> int:
    """Write each stack, and `stacks.csv`. Those that are resampled or refused are named through `note`."""
    listing = []
    with filling(folder):
        for stack in cache.stacks():
            records = cache.index.take(stack.rows).to_pylist()
            name = f"stack-{min(stack.rows):07d}.nii.gz"
            title = f"the stack of {records[0]['path']} (series {stack.series_uid})"
            try:
                voxel_grid = grid_of(cache, stack, records, grid)
            except NoVolume as problem:
                note(f"Refused {title}: {problem}.")
                continue
            if voxel_grid.irregular:
                note(f"Resampled {title} along the patient's axes: {voxel_grid.irregular}.")
                voxels = cache.resample(stack, np.diag(voxel_grid.affine)[:3].tolist()).voxels
            elif grid == "source":
                voxels = np.array([_on_source(cache[record["row"]], record) for record in records])
            else:
                voxels = cache.volume(stack)
            window = str(cache.recipe.window)
            if len({(record["window_low"], record["window_high"]) for record in records}) > 1 and window != "suv":
                note(f"The slices of {name} were windowed differently. For one scale, use the recipe ct-hu or mr.")
            write_volume(*voxel_grid.as_stored(to_units(voxels, window) if window in SCALES else voxels), folder / name)
            rows = stack.rows[::-1] if voxel_grid.is_reversed else stack.rows
            listing.append([name, stack.series_uid, records[0]["path"], stack.echo, stack.time_point, rows])
        if listing:
            write_table(folder / "stacks.csv", ["file", "series_uid", "path", "echo", "time_point", "rows"], listing)
    return len(listing)


def _on_source(plane: NDArray, record: Record) -> NDArray:
    """A plane on the pixels of its source frame, bilinearly. What the recipe cut off is 0."""
    placement = geometry.geometry_of(record)
    picture = Image.fromarray(placement.turn.undo(placement.picture_in(plane)).astype(np.float32))
    matrix = (
        placement.scale_x,
        0,
        -placement.crop_x0 * placement.scale_x,
        0,
        placement.scale_y,
        -placement.crop_y0 * placement.scale_y,
    )
    moved = picture.transform(source_shape(record)[::-1], Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.rint(np.asarray(moved)).astype(plane.dtype)


def grid_of(cache: Cache, stack: Stack, records: list[Record], grid: str) -> VolumeGrid:
    """The grid of a stack's source frames or of its planes; or if that isn't regular, one that covers the stack."""
    first = records[0]
    if "mosaic" in first["flags"]:
        raise NoVolume("it is a mosaic of slices")
    if not all(map(patient.is_placed, records)):
        raise NoVolume("it has no position, orientation or pixel spacing")
    if len(stack) > 1 and (not stack.gaps or min(stack.gaps) <= 0):
        raise NoVolume("its slices all lie at one position")
    if stack.holes and not cache.bridge:
        gap = stack.gaps[stack.holes[0]]
        raise NoVolume(f"it has a gap of {gap:.4g} mm; to fill that, use --bridge or dp.Cache(path, bridge=True)")
    place = patient.source_placement if grid == "source" else patient.plane_placement
    shape = source_shape(first) if grid == "source" else cache.recipe.shape
    corners = np.array([place(record).to_patient([(0.5, 0.5), (1.5, 0.5), (0.5, 1.5)]) for record in records])
    gap = float(np.mean(stack.gaps)) if stack.gaps else abs(first["slice_thickness"] or 1.0)
    axes = np.array([*(corners[0, 1:] - corners[0, 0]), patient.source_placement(first).normal * gap])
    if (irregular := _irregularity(stack, corners, axes, max(shape))) is None:
        affine = np.vstack([np.column_stack([*axes, corners[0, 0]]), (0, 0, 0, 1)])
        is_reversed = first["encoding"] in VOLUMES and first["frame"] > records[-1]["frame"]
        return VolumeGrid(affine, (len(stack), *shape), is_reversed=is_reversed)
    if len(stack) == 1:
        raise NoVolume(irregular)
    placed = cache.stack_index.geometry(stack)
    steps = placed.steps
    steps[2] *= np.percentile(stack.gaps, 25) / np.mean(stack.gaps)
    covering_shape, affine = covering_grid(placed, 1 / np.linalg.norm(np.linalg.inv(steps), axis=1))
    return VolumeGrid(affine, covering_shape, irregular)


def _irregularity(stack: Stack, corners: Floats, axes: Floats, side: int) -> str | None:
    """Why slices, each given by three pixels, are not a grid of those axes."""
    if not stack.even:
        return f"its spacing is uneven, from {min(stack.gaps):.4g} to {max(stack.gaps):.4g} mm"
    if abs(axes[0] @ axes[1]) > 1e-3 * np.linalg.norm(axes[:2], axis=1).prod():
        return "its rows and columns are not at right angles"
    misses = (corners - corners[0] - np.arange(len(stack))[:, None, None] * axes[2]) @ np.linalg.inv(axes)
    if np.abs(misses).max() <= _OFF_GRID and np.abs(misses - misses[:, :1]).max() * side <= 0.5:
        return None
    if stack.tilt and stack.tilt > 0.01:
        return f"it is tilted by {stack.tilt:.3g} degrees"
    return "its slices are shifted, cropped or scaled differently"


def write_volume(voxels: NDArray, affine: Floats, path: Path) -> None:
    """Write (D, H, W), or (components, D, H, W), as NIfTI; or as NRRD if the path ends so."""
    with replacing(path) as temporary:
        if path.suffix.lower() == ".nrrd":
            _write_nrrd(voxels, affine, temporary, path)
            return
        image = nibabel.Nifti1Image(voxels.T if voxels.ndim == 3 else voxels.T[:, :, :, None], None)
        image.header.set_xyzt_units("mm")
        image.header.set_intent("none" if voxels.ndim == 3 else "vector")
        image.set_sform(patient.RAS @ affine, "scanner")
        image.set_qform(patient.RAS @ affine, "scanner")
        data = image.to_bytes()
        # libdeflate is over three times as fast as zlib, and its files are no larger.
        temporary.write_bytes(imagecodecs.gzip_encode(data, level=1) if path.suffix.lower() == ".gz" else data)


def _write_nrrd(voxels: NDArray, affine: Floats, temporary: Path, path: Path) -> None:
    """ITK doesn't notice a write that fails, so the file is read back."""
    import SimpleITK as sitk

    voxels = voxels if voxels.ndim == 3 else np.moveaxis(voxels, 0, -1)
    volume = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    volume.SetOrigin(affine[:3, 3].tolist())
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    try:
        sitk.WriteImage(volume, str(temporary), True, imageIO="NrrdImageIO")
        with temporary.open("ab") as file:  # a full disk says so now
            file.write(b"\0")
            file.truncate(file.tell() - 1)
        written = sitk.ReadImage(str(temporary), imageIO="NrrdImageIO")
    except RuntimeError as error:
        raise DicomprepError(f"Can't write {path} whole. Is the disk full? ITK says: {cause(error)}.") from error
    if not np.array_equal(sitk.GetArrayViewFromImage(written), voxels):
        raise DicomprepError(f"Can't write {path} whole. Is the disk full?")
