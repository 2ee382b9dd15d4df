"""The geometry and contrast drawn for a batch, so that annotations can follow the images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dicomprep.errors import SettingError

_FARTHEST = 1 << 16  # how far a box may reach, in pixels


def as_boxes(boxes: Any, count: int) -> np.ndarray:
    """`count` checked boxes (x0, y0, x1, y1), from as many or from one."""
    try:
        boxes = np.broadcast_to(_numbers(boxes), (count, 4))
    except (ValueError, TypeError):
        raise SettingError(f"boxes must have shape ({count}, 4) or (4,), as (x0, y0, x1, y1).") from None
    good = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & (np.abs(boxes) <= _FARTHEST).all(axis=1)
    if not good.all():
        raise bad_box(boxes[good.argmin()].tolist())
    return boxes


def is_box(x0: float, y0: float, x1: float, y1: float) -> bool:
    return -_FARTHEST <= x0 < x1 <= _FARTHEST and -_FARTHEST <= y0 < y1 <= _FARTHEST


def bad_box(box: object) -> SettingError:
    return SettingError(
        f"The box {box} is empty or out of range. A box is (x0, y0, x1, y1) in pixels, "
        f"with x0 < x1 and y0 < y1, all within {_FARTHEST:,} of 0."
    )


def _numbers(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values, np.float64)


@dataclass(frozen=True, eq=False)
class Warp:
    """For each sample: its box is resized to `size`, then flipped, then rotated about the centre.

    >>> warp = transform.draw(len(planes), planes.shape[-2:])
    >>> images, masks = transform(planes, warp=warp), warp.move_masks(masks)
    """

    size: tuple[int, int]
    boxes: np.ndarray  #: (B, 4): x0, y0, x1, y1 in the plane
    flips: np.ndarray  #: (B, 2): left to right, and top to bottom
    angles: np.ndarray  #: (B,): degrees anticlockwise
    contrast: np.ndarray  #: (B,): a factor about mid-grey
    brightness: np.ndarray  #: (B,): added on the scale 0..1

    def __len__(self) -> int:
        return len(self.boxes)

    def take(self, samples: np.ndarray) -> "Warp":
        parts = (self.boxes, self.flips, self.angles, self.contrast, self.brightness)
        return Warp(self.size, *(part[samples] for part in parts))

    def move_points(self, points: Any) -> np.ndarray:
        """Points (x, y) of the planes, as (B, ..., 2), in the output."""
        points = self._per_sample(_numbers(points), "points", 2)
        linear, shift = self._affine()
        return (points.reshape(len(self), -1, 2) @ linear.mT + shift[:, None]).reshape(points.shape)

    def move_boxes(self, boxes: Any) -> np.ndarray:
        """Boxes of the planes, as (B, ..., 4), in the output: upright around their corners, and not clipped."""
        boxes = self._per_sample(_numbers(boxes), "boxes", 4)
        corners = self.move_points(boxes[..., [[0, 1], [2, 1], [0, 3], [2, 3]]])
        return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)

    def move_masks(self, masks: Any) -> Any:
        """Label images (B, ..., H, W) in the output, by nearest neighbour, with 0 where the image has none."""
        if isinstance(masks, torch.Tensor):
            return torch.from_numpy(self.move_masks(masks.cpu().numpy())).to(masks.device)
        masks = self._per_sample(np.asarray(masks), "masks", None)
        height, width = masks.shape[-2:]
        linear, shift = self._affine()
        centres = np.stack(np.meshgrid(np.arange(self.size[1]), np.arange(self.size[0])), axis=-1) + 0.5
        moved = np.empty((*masks.shape[:-2], *self.size), masks.dtype)
        for i, (x0, y0, x1, y1) in enumerate(self.boxes):
            x, y = np.moveaxis((centres - shift[i]) @ np.linalg.inv(linear[i]).T + 1e-9, -1, 0)
            inside = (x >= max(x0, 0)) & (x < min(x1, width)) & (y >= max(y0, 0)) & (y < min(y1, height))
            moved[i] = masks[i][..., y.astype(int).clip(0, height - 1), x.astype(int).clip(0, width - 1)]
            moved[i][..., ~inside] = 0
        return moved

    def _per_sample(self, values: np.ndarray, name: str, last: int | None) -> np.ndarray:
        if values.ndim < (2 if last else 3) or len(values) != len(self) or last not in (None, values.shape[-1]):
            raise SettingError(f"{name} must have shape ({len(self)}, ..., {last or 'H, W'}), not {values.shape}.")
        return values

    def _affine(self) -> tuple[np.ndarray, np.ndarray]:
        size = np.array(self.size[::-1])
        radians = np.radians(self.angles)
        zoom = size / (self.boxes[:, 2:] - self.boxes[:, :2]) * np.where(self.flips, -1, 1)
        cos = np.cos(radians)
        sin = np.sin(radians)
        linear = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2) * zoom[:, None]
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        return linear, size / 2 - (linear @ centres[..., None])[..., 0]
