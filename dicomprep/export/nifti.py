"""Stacks as NIfTI volumes that lie where their sources lie in the patient."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.disk import replacing
from dicomprep.errors import DicomprepError, cause
from dicomprep.export.files import check_empty, write_table
from dicomprep.pixels.units import to_hu
from dicomprep.space import geometry

_COLUMNS = ("path", "position", "orientation", "spacing_y", "spacing_x", "slice_thickness", "flags")
_OFF_GRID = 0.05  # of a voxel: how far a slice may lie from where the volume puts it


class _Refused(Exception):
    """The stack is not a regular grid."""


def write_volumes(cache: Cache, folder: Path, note: Callable[[str], None]) -> int:
    """Write each regular stack, and `stacks.csv`. The others are refused by name, through `note`."""
    check_empty(folder)
    index = cache.columns(*_COLUMNS, "window_low", "window_high", *geometry.COLUMNS)
    listing = []
    for stack in cache.stacks():
        records = index.take(stack.rows).to_pylist()
        name = f"stack-{min(stack.rows):07d}.nii.gz"
        try:
            volume = _volume(cache, stack, records)
        except _Refused as refusal:
            note(f"Refused the stack of {records[0]['path']} (series {stack.series_uid}): {refusal}.")
            continue
        if len({(record["window_low"], record["window_high"]) for record in records}) > 1:
            note(f"The slices of {name} were windowed differently. For one scale, use the recipe ct-hu or mr.")
        with replacing(folder / name) as temporary:
            try:
                sitk.WriteImage(volume, str(temporary), imageIO="NiftiImageIO")
            except RuntimeError as error:
                raise DicomprepError(f"Can't write {folder / name}: {cause(error)}.") from error
        listing.append([name, stack.series_uid, records[0]["path"], stack.echo, stack.time_point, stack.rows])
    if listing:
        write_table(folder / "stacks.csv", ["file", "series_uid", "path", "echo", "time_point", "rows"], listing)
    return len(listing)


def _volume(cache: Cache, stack: Stack, records: list[dict[str, Any]]) -> sitk.Image:
    first = records[0]
    if first["position"] is None or stack.pixel_spacing is None:
        raise _Refused("it has no position, orientation or pixel spacing")
    if "mosaic" in first["flags"]:
        raise _Refused("it is a mosaic of slices")
    if len(stack) > 1 and not stack.gaps:
        raise _Refused("its slices all lie at one position")
    if not stack.even:
        raise _Refused(f"its spacing is uneven, from {min(stack.gaps):.4g} to {max(stack.gaps):.4g} mm")
    corners = np.array([_corners(record) for record in records])  # (slices, 3 points, xyz)
    origin = corners[0, 0]
    axes = corners[0, 1:] - corners[0, 0]
    normal = np.cross(first["orientation"][:3], first["orientation"][3:])
    gap = float(np.mean(stack.gaps)) if stack.gaps else abs(first["slice_thickness"] or 1.0)
    axes = np.array([*axes, normal / np.linalg.norm(normal) * gap])
    spacing = np.linalg.norm(axes, axis=1)
    if abs(axes[0] @ axes[1]) > 1e-3 * spacing[0] * spacing[1]:
        raise _Refused("its rows and columns are not at right angles")
    misses = (corners - corners[0] - np.arange(len(stack))[:, None, None] * axes[2]) @ np.linalg.inv(axes)
    if np.abs(misses).max() > _OFF_GRID or np.abs(misses - misses[:, :1]).max() * max(cache.recipe.shape) > 0.5:
        if stack.tilt and stack.tilt > 0.01:
            raise _Refused(f"it is tilted by {stack.tilt:.3g} degrees")
        raise _Refused("its slices are shifted, cropped or scaled differently")
    voxels = cache.volume(stack)
    volume = sitk.GetImageFromArray(to_hu(voxels) if cache.recipe.window == "hu" else voxels)
    volume.SetOrigin(origin.tolist())
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((axes / spacing[:, None]).T.ravel().tolist())
    return volume


def _corners(record: dict[str, Any]) -> np.ndarray:
    """In patient coordinates, the centres of the plane's first pixel and of those right of it and below it."""
    in_source = geometry.geometry_of(record).to_source([(0.5, 0.5), (1.5, 0.5), (0.5, 1.5)]) - 0.5
    spacing = record["spacing_x"] or 0.0, record["spacing_y"] or 0.0
    return record["position"] + in_source * spacing @ np.reshape(record["orientation"], (2, 3))
