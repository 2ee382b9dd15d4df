"""The geometry and tones drawn for a batch, so that annotations can follow the images."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.arrays import Floats
from dicomprep.errors import SettingError
from dicomprep.pixels.crops import pick_nearest
from dicomprep.space import warps
from dicomprep.space.boxes import as_boxes, as_floats

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
_STEPS = np.linspace(0, 1, 8, endpoint=False)[:, None]  # along each side of a box that is bent


class Mover(ABC):
    """Moves annotations from one set of images to another: a `Warp`, or its inverse."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, samples: ArrayLike) -> "Mover": ...

    @abstractmethod
    def _points(self, points: Floats) -> Floats:
        """Move (B, N, 2) points."""

    @abstractmethod
    def _masks(self, masks: NDArray) -> NDArray:
        """Move (B, K, H, W) masks."""

    def move_points(self, points: ArrayLike) -> Floats:
        """Move points with their images.

        Args:
            points: (B, ..., 2), as (x, y).
        """
        points = self._per_sample(points, "points", 2)
        return self._points(points.reshape(len(self), -1, 2)).reshape(points.shape)

    def move_boxes(self, boxes: ArrayLike | Sequence[ArrayLike]) -> Floats | list[Floats]:
        """Move boxes with their images. Each comes out upright around its moved outline, and is not clipped.

        Args:
            boxes: (B, ..., 4); or a list of (n, 4) arrays of differing lengths, which gives such a list.
        """
        if isinstance(boxes, list | tuple) and len({np.shape(sample_boxes) for sample_boxes in boxes}) > 1:
            return self._move_ragged_boxes(boxes)
        return self._move_boxes(self._per_sample(boxes, "boxes", 4))

    def _move_boxes(self, boxes: Floats) -> Floats:
        corners = boxes[..., _CORNERS][..., None, :]
        outline = corners + (np.roll(corners, -1, axis=-3) - corners) * _STEPS
        moved = self._points(outline.reshape(len(self), outline[0].size // 2, 2)).reshape(outline.shape)
        return np.concatenate([moved.min(axis=(-3, -2)), moved.max(axis=(-3, -2))], axis=-1)

    def _move_ragged_boxes(self, boxes: Sequence[ArrayLike]) -> list[Floats]:
        arrays = [as_floats(sample_boxes) for sample_boxes in boxes]
        if len(arrays) != len(self) or any(
            sample_boxes.size and sample_boxes.shape[1:] != (4,) for sample_boxes in arrays
        ):
            raise SettingError(f"boxes must be {len(self)} arrays of shape (n, 4), not {[a.shape for a in arrays]}.")
        padded = np.zeros((len(self), max(map(len, arrays)), 4))
        for line, sample_boxes in zip(padded, arrays, strict=True):
            line[: len(sample_boxes)] = sample_boxes.reshape(-1, 4)
        return [line[: len(sample_boxes)] for line, sample_boxes in zip(self._move_boxes(padded), arrays, strict=True)]

    @overload
    def move_masks(self, masks: Tensor) -> Tensor: ...
    @overload
    def move_masks(self, masks: NDArray) -> NDArray: ...
    def move_masks(self, masks: NDArray | Tensor) -> NDArray | Tensor:
        """Move masks or label maps with their images, by nearest neighbour. They are 0 where an image shows nothing.

        Args:
            masks: (B, ..., H, W) of any dtype, as large as the images.
        """
        if isinstance(masks, Tensor):
            return torch.from_numpy(self.move_masks(masks.numpy(force=True))).to(masks.device)
        masks = np.ascontiguousarray(masks)
        if masks.ndim < 3 or len(masks) != len(self):
            raise SettingError(f"masks must have shape ({len(self)}, ..., H, W), not {masks.shape}.")
        moved = self._masks(masks.reshape(len(self), -1, *masks.shape[-2:]))
        return moved.reshape(*masks.shape[:-2], *moved.shape[-2:])

    def _per_sample(self, given: ArrayLike | Sequence[ArrayLike], name: str, last: int) -> Floats:
        wanted = f"{name} must have shape ({len(self)}, ..., {last})"
        try:
            values = as_floats(given)  # type: ignore[arg-type]
        except ValueError:
            raise SettingError(f"{wanted}, but their parts differ in shape.") from None
        if values.ndim < 2 or len(values) != len(self) or values.shape[-1] != last:
            raise SettingError(f"{wanted}, not {values.shape}.")
        return values


@dataclass(eq=False)  # not frozen, since Lightning rebuilds the dataclasses in a batch
class Warp(Mover):
    """The crop, flips, rotation and other changes that were drawn for each sample of a batch.

    A sample's box is resized to `size`, flipped, sheared, rotated about the centre and bent, in that order. The
    fields from `shears` on are None where `Augment` doesn't ask for them.

    Examples:
        >>> transform = dp.BatchTransform(augment=dp.Augment(hflip=1))
        >>> warp = transform.draw(1, (224, 224))
        >>> images = transform(cache[:1], warp=warp)
        >>> warp.move_points([[24, 50]]).tolist()
        [[200.0, 50.0]]
    """

    size: tuple[int, int]  #: the output's height and width
    boxes: Floats  #: (B, 4): x0, y0, x1, y1 in the plane
    flips: NDArray[np.bool_]  #: (B, 2): left to right, and top to bottom
    angles: Floats  #: (B,): degrees anticlockwise
    contrast: Floats  #: (B,): a factor about mid-grey
    brightness: Floats  #: (B,): added on the scale 0..1
    shape: tuple[int, ...] | None = None  #: the planes' height and width
    shears: Floats | None = None  #: (B,): degrees
    bends: NDArray[np.float32] | None = None  #: (B, 2, 4, 4): the weights of the elastic warp's sine waves, in pixels
    windows: Floats | None = None  #: (B, 2): Hounsfield units added to each window's centre and width
    gamma: Floats | None = None  #: (B,): the exponent
    noise: Floats | None = None  #: (B, 2): its standard deviation on the scale 0..1, and its seed
    cutouts: Floats | None = None  #: (B, 4): a box of the output that is black, or an empty one

    def __len__(self) -> int:
        return len(self.boxes)

    def take(self, samples: ArrayLike) -> "Warp":
        """The warp of some samples, by their numbers.

        Args:
            samples: Places in the batch.
        """
        taken = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(taken, name, value[np.asarray(samples)])
        return taken

    def inverse(self) -> Mover:
        """The way back: its `move_points`, `move_boxes` and `move_masks` go from the output to the planes.

        Examples:
            >>> warp = dp.BatchTransform(size=112).draw(1, (224, 224))
            >>> warp.inverse().move_boxes([[10, 10, 20, 30]]).tolist()
            [[20.0, 20.0, 40.0, 60.0]]
        """
        return _Inverse(self)

    def places(self) -> Floats:
        """The geometry as the renderer takes it."""
        places = np.empty((len(self), warps.PLACE))
        places[:, warps.BOX] = as_boxes(self.boxes, len(self))
        places[:, warps.FLIPS] = self.flips
        places[:, warps.TURN] = warps.turn_matrices(self.angles, self.shears).reshape(-1, 4)
        return places

    def affine(self) -> tuple[Floats, Floats]:
        """The (B, 2, 2) matrices and (B, 2) shifts that take points of the output to the planes, but for the bend."""
        size = np.array(self.size[::-1])
        zoom = (self.boxes[:, 2:] - self.boxes[:, :2]) / size * np.where(self.flips, -1, 1)
        linear = zoom[..., None] * warps.turn_matrices(self.angles, self.shears)
        return linear, (self.boxes[:, :2] + self.boxes[:, 2:]) / 2 - linear @ (size / 2)

    def move_affines(self, affines: Floats) -> Floats:
        """Warp the (B, S, 3, 4) matrices that lead from the voxels of volume views to patient coordinates.

        Args:
            affines: Those of the views before the warp.
        """
        linear, shift = self.affine()
        to_view = np.tile(np.eye(4), (len(self), 1, 1))
        to_view[:, :2, :2] = linear
        to_view[:, :2, 3] = shift + linear.sum(axis=2) / 2 - 0.5  # from pixel edges to indices
        return affines @ to_view[:, None]

    def _points(self, points: Floats) -> Floats:
        linear, shift = self.affine()
        points = (points - shift[:, None]) @ np.linalg.inv(linear).mT
        return points if self.bends is None else warps.unbend(points, self.bends, self.size)

    def _masks(self, masks: NDArray) -> NDArray:
        if self.shape not in (None, masks.shape[-2:]):
            raise SettingError(
                f"The masks are {masks.shape[-2:]}, but the planes are {self.shape}. A mask of the source's size must "
                "first be brought on to the cache's planes, which dp.join_masks does."
            )
        moved = np.empty((*masks.shape[:2], *self.size), masks.dtype)
        bits = f"u{masks.itemsize}"  # so that one compiled kernel serves all dtypes of a size
        bends = np.empty((len(self), 0, warps.MODES, warps.MODES), np.float32) if self.bends is None else self.bends
        for sample_masks, place, bend, out in zip(
            masks.view(bits), self.places(), bends, moved.view(bits), strict=True
        ):
            pick_nearest(sample_masks, place, bend, out)
        return moved


class _Inverse(Mover):
    def __init__(self, warp: Warp) -> None:
        self._warp = warp

    def __len__(self) -> int:
        return len(self._warp)

    def take(self, samples: ArrayLike) -> Mover:
        return _Inverse(self._warp.take(samples))

    def _points(self, points: Floats) -> Floats:
        warp = self._warp
        if warp.bends is not None:
            points = points + warps.bend_at(points, warp.bends, warp.size)
        linear, shift = warp.affine()
        return points @ linear.mT + shift[:, None]

    def _masks(self, masks: NDArray) -> NDArray:
        warp = self._warp
        if warp.shape is None or masks.shape[-2:] != warp.size:
            raise SettingError(f"The masks must be {warp.size}, as the images are, and the warp one from `draw`.")
        height, width = warp.shape
        centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
        moved = np.zeros((*masks.shape[:2], height, width), masks.dtype)
        for i, box in enumerate(warp.boxes):
            points = warp.take([i]).move_points(centres[None])[0]
            shown = (points >= 0) & (points < warp.size[::-1]) & (centres >= box[:2]) & (centres < box[2:])
            inside = shown.all(axis=-1)
            x, y = points[inside].astype(int).T
            moved[i][:, inside] = masks[i][:, y, x]
        return moved
