"""Where a frame lies in its plane.

Coordinates are (x, y) and run along pixel edges: the first pixel spans 0 to 1, with its centre at 0.5.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Floats
from dicomprep.errors import SettingError

Box = tuple[float, float, float, float]


class Turn(NamedTuple):
    """One of the eight ways to mirror and turn a picture. The mirrors come first."""

    flipped: bool = False  #: left to right
    flipped_y: bool = False  #: top to bottom
    transposed: bool = False

    def apply(self, picture: NDArray) -> NDArray:
        """A view of a picture, (..., H, W), turned this way."""
        picture = picture[..., :: -1 if self.flipped_y else 1, :: -1 if self.flipped else 1]
        return picture.swapaxes(-2, -1) if self.transposed else picture

    def undo(self, picture: NDArray) -> NDArray:
        """A view of a turned picture as it was before."""
        return self._replace(transposed=False).apply(picture.swapaxes(-2, -1) if self.transposed else picture)

    def mirrored(self) -> "Turn":
        """This turn, followed by a mirror from left to right."""
        return (
            self._replace(flipped_y=not self.flipped_y) if self.transposed else self._replace(flipped=not self.flipped)
        )


class Geometry(NamedTuple):
    """How a source frame became a plane: its crop box was scaled, turned, and placed at (`pad_x`, `pad_y`).

    Examples:
        >>> geometry = cache.geometry(7)
        >>> geometry.to_plane(geometry.to_source([(112, 112)])).round().tolist()
        [[112.0, 112.0]]
    """

    crop_x0: float
    crop_y0: float
    crop_x1: float
    crop_y1: float
    scale_x: float  #: plane pixels for each source pixel, along the source's x
    scale_y: float
    pad_x: int
    pad_y: int
    flipped: bool  #: left to right
    flipped_y: bool  #: top to bottom; this and the next are set only under `Recipe(orient=True)`
    transposed: bool

    @property
    def turn(self) -> Turn:
        """The mirrors and the transposition."""
        return Turn(self.flipped, self.flipped_y, self.transposed)

    @property
    def scaled(self) -> tuple[int, int]:
        """The height and width of the picture before it is turned."""
        height = round((self.crop_y1 - self.crop_y0) * self.scale_y)
        return height, round((self.crop_x1 - self.crop_x0) * self.scale_x)

    @property
    def inner(self) -> tuple[int, int]:
        """The height and width that the picture takes up in the plane."""
        return self.scaled[::-1] if self.turn.transposed else self.scaled

    def picture_in(self, plane: NDArray) -> NDArray:
        """The part of a plane, (..., H, W), that is not padding."""
        height, width = self.inner
        return plane[..., self.pad_y : self.pad_y + height, self.pad_x : self.pad_x + width]

    def to_plane(self, coordinates: ArrayLike) -> Floats:
        """Points (..., 2) or boxes (..., 4) of the source, in the plane."""
        return _move(coordinates, *self.affine())

    def to_source(self, coordinates: ArrayLike) -> Floats:
        """Points (..., 2) or boxes (..., 4) of the plane, in the source."""
        linear, shift = self.affine()
        back = np.linalg.inv(linear).astype(np.float64)
        return _move(coordinates, back, -back @ shift)

    def affine(self) -> tuple[Floats, Floats]:
        """The matrix and the shift that take points of the source to the plane."""
        flip_x, flip_y, transposed = self.turn
        linear = np.diag([-self.scale_x if flip_x else self.scale_x, -self.scale_y if flip_y else self.scale_y])
        linear = linear[::-1] if transposed else linear
        corner = self.crop_x1 if flip_x else self.crop_x0, self.crop_y1 if flip_y else self.crop_y0
        return linear, np.array([self.pad_x, self.pad_y]) - linear @ corner

    def columns(self) -> dict[str, object]:
        """The index columns that `geometry_of` reads."""
        return self._asdict()


#: The index columns of a geometry.
COLUMNS = Geometry._fields


def geometry_of(record: Mapping[str, Any]) -> Geometry:
    """The geometry in an index record. The first release stored nulls for `flipped_y` and `transposed`."""
    values = [record[name] for name in COLUMNS]
    return Geometry._make((*values[:-3], *map(bool, values[-3:])))


def _move(coordinates: ArrayLike, linear: Floats, shift: Floats) -> Floats:
    given = np.asarray(coordinates, np.float64)
    if given.shape[-1:] == (2,):
        return given @ linear.T + shift
    if given.shape[-1:] != (4,):
        raise SettingError(f"Give points (x, y) or boxes (x0, y0, x1, y1), not shape {given.shape}.")
    one = given[..., :2] @ linear.T + shift
    other = given[..., 2:] @ linear.T + shift
    return np.concatenate([np.minimum(one, other), np.maximum(one, other)], axis=-1)


@lru_cache(maxsize=64)
def fit_box(box: Box, aspect: float, shape: tuple[int, int], fit: str, turn: Turn = Turn()) -> Geometry:  # noqa: B008
    """Fit a box of a frame, whose pixels are `aspect` times as tall as wide, into a plane of `shape`."""
    x0, y0, x1, y1 = box
    height, width = shape[::-1] if turn.transposed else shape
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
        box = x0 + cut_x, y0 + cut_y, x1 - cut_x, y1 - cut_y
    return _centred(box, (height, width), shape, turn)


def scale_box(box: Box, scale: tuple[float, float], shape: tuple[int, int], turn: Turn) -> Geometry:
    """Put the centre of a box on that of a plane, at `scale` plane pixels for each source row and column."""
    sides = []
    spans = []
    rooms = shape[::-1] if turn.transposed else shape
    for room, zoom, (low, high) in zip(rooms, scale, (box[1::2], box[::2]), strict=True):
        margin = max(round((room - (high - low) * zoom) / 2), 0)
        side = max(room - 2 * margin, 2 - room % 2)
        sides.append(side)
        spans.append(((low + high - side / zoom) / 2, (low + high + side / zoom) / 2))
    (y0, y1), (x0, x1) = spans
    return _centred((x0, y0, x1, y1), (sides[0], sides[1]), shape, turn)


def _centred(box: Box, scaled: tuple[int, int], shape: tuple[int, int], turn: Turn) -> Geometry:
    x0, y0, x1, y1 = box
    height, width = scaled[::-1] if turn.transposed else scaled
    pads = (shape[1] - width) // 2, (shape[0] - height) // 2
    return Geometry._make((*box, scaled[1] / (x1 - x0), scaled[0] / (y1 - y0), *pads, *turn))
