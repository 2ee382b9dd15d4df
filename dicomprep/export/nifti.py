"""Stacks as NIfTI volumes that lie where their sources lie in the patient."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from dicomprep.cache.reader import Cache
from dicomprep.cache.records import Record
from dicomprep.cache.stacks import Stack
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, cause
from dicomprep.export.files import check_empty, write_table
from dicomprep.pixels.units import SCALES, to_units
from dicomprep.space import patient
from dicomprep.space.patient import Floats, Placement

_OFF_GRID = 0.05  # of a voxel: how far a slice may lie from where the volume puts it


class Irregular(Exception):
    """A stack is not a regular grid. The message is a clause that says why."""


class NoVolume(Irregular):
    """Nor can it be resampled."""


def write_volumes(cache: Cache, folder: Path, note: Callable[[str], None]) -> int:
    """Write each stack, and `stacks.csv`. Those that are resampled or refused are named through `note`."""
    check_empty(folder)
    index = cache.columns(*patient.COLUMNS, "slice_thickness", "window_low", "window_high")
    listing = []
    for stack in cache.stacks():
        records = index.take(stack.rows).to_pylist()
        name = f"stack-{min(stack.rows):07d}.nii.gz"
        title = f"the stack of {records[0]['path']} (series {stack.series_uid})"
        try:
            affine = regular_affine(stack, records, patient.plane_placement, cache.recipe.shape)
            voxels = cache.volume(stack)
        except NoVolume as problem:
            note(f"Refused {title}: {problem}.")
            continue
        except Irregular as problem:
            voxels, affine = cache.resample(stack, _own_spacing(cache, stack))
            note(f"Resampled {title} along the patient's axes: {problem}.")
        if (
            len({(record["window_low"], record["window_high"]) for record in records}) > 1
            and cache.recipe.window != "suv"
        ):
            note(f"The slices of {name} were windowed differently. For one scale, use the recipe ct-hu or mr.")
        window = str(cache.recipe.window)
        write_volume(to_units(voxels, window) if window in SCALES else voxels, affine, folder / name)
        listing.append([name, stack.series_uid, records[0]["path"], stack.echo, stack.time_point, stack.rows])
    if listing:
        write_table(folder / "stacks.csv", ["file", "series_uid", "path", "echo", "time_point", "rows"], listing)
    return len(listing)


def _own_spacing(cache: Cache, stack: Stack) -> list[float]:
    """Along each of the patient's axes, about the spacing that a stack has in that direction."""
    steps = cache.snapshot.solid(stack.rows).steps
    steps[2] *= np.percentile(stack.gaps, 25) / np.mean(stack.gaps)
    return (1 / np.linalg.norm(np.linalg.inv(steps), axis=1)).tolist()


def regular_affine(
    stack: Stack, records: list[Record], place: Callable[[Record], Placement], shape: tuple[int, int]
) -> Floats:
    """From the indices (x, y, z) of a stack's pixels, as `place` lays them, to the patient. Raises `Irregular`."""
    first = records[0]
    if "mosaic" in first["flags"]:
        raise NoVolume("it is a mosaic of slices")
    if not all(map(patient.is_placed, records)):
        raise NoVolume("it has no position, orientation or pixel spacing")
    if len(stack) > 1 and (not stack.gaps or min(stack.gaps) <= 0):
        raise NoVolume("its slices all lie at one position")
    if not stack.even:
        raise Irregular(f"its spacing is uneven, from {min(stack.gaps):.4g} to {max(stack.gaps):.4g} mm")
    corners = np.array([place(record).to_patient([(0.5, 0.5), (1.5, 0.5), (0.5, 1.5)]) for record in records])
    gap = float(np.mean(stack.gaps)) if stack.gaps else abs(first["slice_thickness"] or 1.0)
    axes = np.array([*(corners[0, 1:] - corners[0, 0]), patient.source_placement(first).normal * gap])
    if abs(axes[0] @ axes[1]) > 1e-3 * np.linalg.norm(axes[:2], axis=1).prod():
        raise (Irregular if stack.gaps else NoVolume)("its rows and columns are not at right angles")
    misses = (corners - corners[0] - np.arange(len(stack))[:, None, None] * axes[2]) @ np.linalg.inv(axes)
    if np.abs(misses).max() > _OFF_GRID or np.abs(misses - misses[:, :1]).max() * max(shape) > 0.5:
        if stack.tilt and stack.tilt > 0.01:
            raise Irregular(f"it is tilted by {stack.tilt:.3g} degrees")
        raise Irregular("its slices are shifted, cropped or scaled differently")
    return np.vstack([np.column_stack([*axes, corners[0, 0]]), (0, 0, 0, 1)])


def write_volume(voxels: NDArray, affine: Floats, path: Path) -> None:
    """Write (D, H, W), or (D, H, W, components), as NIfTI; or as NRRD if the path ends so."""
    volume = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    volume.SetOrigin(affine[:3, 3].tolist())
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    as_nrrd = path.suffix.lower() == ".nrrd"
    with replacing(path) as temporary:
        try:
            sitk.WriteImage(volume, str(temporary), as_nrrd, imageIO="NrrdImageIO" if as_nrrd else "NiftiImageIO")
        except RuntimeError as error:
            raise DicomprepError(f"Can't write {path}: {cause(error)}.") from error
