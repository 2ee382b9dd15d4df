"""Where a frame lies in its plane.

Coordinates are (x, y) and run along pixel edges: the first pixel spans 0 to 1, with its centre at 0.5.
"""

from typing import Any, NamedTuple

import numpy as np

from dicomprep.errors import SettingError

Box = tuple[float, float, float, float]


class Geometry(NamedTuple):
    """The crop box is mirrored if `flipped`, then scaled, then placed at (`pad_x`, `pad_y`)."""

    crop_x0: float
    crop_y0: float
    crop_x1: float
    crop_y1: float
    scale_x: float
    scale_y: float
    pad_x: int
    pad_y: int
    flipped: bool

    @property
    def inner(self) -> tuple[int, int]:
        """The height and width that the picture takes up in the plane."""
        return (
            round((self.crop_y1 - self.crop_y0) * self.scale_y),
            round((self.crop_x1 - self.crop_x0) * self.scale_x),
        )

    def to_plane(self, coordinates: Any) -> np.ndarray:
        """Points (..., 2) or boxes (..., 4) of the source, in the plane."""
        scale, shift = self._affine()
        return _move(coordinates, scale, shift)

    def to_source(self, coordinates: Any) -> np.ndarray:
        """Points (..., 2) or boxes (..., 4) of the plane, in the source."""
        scale, shift = self._affine()
        return _move(coordinates, 1 / scale, -shift / scale)

    def _affine(self) -> tuple[np.ndarray, np.ndarray]:
        scale = np.array([-self.scale_x if self.flipped else self.scale_x, self.scale_y])
        origin = np.array([self.crop_x1 if self.flipped else self.crop_x0, self.crop_y0])
        return scale, np.array([self.pad_x, self.pad_y]) - origin * scale


def _move(coordinates: Any, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    given = np.asarray(coordinates, np.float64)
    if given.shape[-1:] == (2,):
        return given * scale + shift
    if given.shape[-1:] != (4,):
        raise SettingError(f"Give points (x, y) or boxes (x0, y0, x1, y1), not shape {given.shape}.")
    a = given[..., :2] * scale + shift
    b = given[..., 2:] * scale + shift
    return np.concatenate([np.minimum(a, b), np.maximum(a, b)], axis=-1)


def fit_box(box: Box, aspect: float, shape: tuple[int, int], fit: str, flipped: bool = False) -> Geometry:
    """Fit a box of a frame, whose pixels are `aspect` times as tall as wide, into a plane of `shape`."""
    x0, y0, x1, y1 = box
    height, width = shape
    zoom_y = height / ((y1 - y0) * aspect)
    zoom_x = width / (x1 - x0)
    if fit == "pad":
        zoom = min(zoom_y, zoom_x)
        height = max(1, round(height * zoom / zoom_y))
        width = max(1, round(width * zoom / zoom_x))
    elif fit == "crop":
        zoom = max(zoom_y, zoom_x)
        cut_y = (y1 - y0) * (1 - zoom_y / zoom) / 2
        cut_x = (x1 - x0) * (1 - zoom_x / zoom) / 2
        x0 = x0 + cut_x
        y0 = y0 + cut_y
        x1 = x1 - cut_x
        y1 = y1 - cut_y
    pad_y = (shape[0] - height) // 2
    pad_x = (shape[1] - width) // 2
    return Geometry(x0, y0, x1, y1, width / (x1 - x0), height / (y1 - y0), pad_x, pad_y, flipped)
