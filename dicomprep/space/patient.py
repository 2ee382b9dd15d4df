"""Where a plane lies in the patient. Patient coordinates are DICOM's: LPS, in millimetres."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dicomprep.arrays import Floats
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.space import geometry
from dicomprep.space.boxes import as_floats

#: From patient coordinates to NIfTI's, and back.
RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: The index columns that place a plane.
COLUMNS = ("row", "path", "position", "orientation", "spacing_y", "spacing_x", "flags", *geometry.COLUMNS)


class Placement(NamedTuple):
    """A grid of pixels in the patient: the point (x, y), along pixel edges, lies at `corner + (x, y) @ steps`."""

    corner: Floats  #: (3,)
    steps: Floats  #: (2, 3)

    @property
    def normal(self) -> Floats:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)

    def to_patient(self, points: ArrayLike) -> Floats:
        return self.corner + _points(points, 2) @ self.steps

    def from_patient(self, points: ArrayLike) -> Floats:
        """Project points on to the grid."""
        return (_points(points, 3) - self.corner) @ np.linalg.pinv(self.steps)


def _points(given: ArrayLike, axes: int) -> Floats:
    try:
        points = as_floats(given)
        if points.shape[-1:] == (axes,):
            return points
    except (TypeError, ValueError):
        pass
    raise SettingError(f"Points must be numbers of shape (..., {axes}), not {given!r:.100}.")


def is_placed(record: Mapping[str, Any]) -> bool:
    """Whether an index record says where its frame lies."""
    return (
        bool(record["position"] and record["orientation"] and record["spacing_x"]) and "mosaic" not in record["flags"]
    )


def grid_placement(position: ArrayLike, orientation: ArrayLike, spacing: tuple[float, float]) -> Placement:
    """From the centre of the first pixel, the directions of a row and a column, and the spacing of rows and columns."""
    steps = np.reshape(orientation, (2, 3)) * np.array(spacing[::-1])[:, None]
    return Placement(np.asarray(position) - steps.sum(axis=0) / 2, steps)


def source_shape(record: Mapping[str, Any]) -> tuple[int, int]:
    """The height and the width of a row's source frame."""
    return record["source_height"], record["source_width"]


def source_placement(record: Mapping[str, Any]) -> Placement:
    """The placement of a row's source frame."""
    if not is_placed(record):
        lacks = {"Image Position (Patient)": "position", "Pixel Spacing": "spacing_x"}
        missing = " and no ".join(name for name, column in lacks.items() if not record[column])
        problem = f"its file gives no {missing}" if missing else "it is a mosaic of slices"
        raise DicomprepError(f"Row {record['row']} ({record['path']!r}) has no patient coordinates: {problem}.")
    return grid_placement(record["position"], record["orientation"], (record["spacing_y"], record["spacing_x"]))


def plane_placement(record: Mapping[str, Any]) -> Placement:
    """The placement of a row's plane."""
    source = source_placement(record)
    corner, right, below = source.to_patient(geometry.geometry_of(record).to_source([(0, 0), (1, 0), (0, 1)]))
    return Placement(corner, np.array([right - corner, below - corner]))
