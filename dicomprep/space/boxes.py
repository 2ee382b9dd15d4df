"""Checks on boxes: (x0, y0, x1, y1), in pixels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.errors import SettingError

FARTHEST = 1 << 16  # how far a box may reach, in pixels


def as_floats(values: ArrayLike) -> NDArray[np.float64]:
    """Numbers as an array, also from a tensor on any device."""
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


def as_boxes(boxes: ArrayLike, count: int) -> NDArray[np.float64]:
    """`count` checked boxes, from as many or from one."""
    try:
        boxes = np.broadcast_to(as_floats(boxes), (count, 4))
    except (ValueError, TypeError):
        raise SettingError(f"boxes must have shape ({count}, 4) or (4,), as (x0, y0, x1, y1).") from None
    good = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & (np.abs(boxes) <= FARTHEST).all(axis=1)
    if not good.all():
        raise bad_box(boxes[good.argmin()].tolist())
    return boxes


def is_box(x0: float, y0: float, x1: float, y1: float) -> bool:
    return -FARTHEST <= x0 < x1 <= FARTHEST and -FARTHEST <= y0 < y1 <= FARTHEST


def bad_box(box: object) -> SettingError:
    return SettingError(
        f"The box {box} is empty or out of range. A box is (x0, y0, x1, y1) in pixels, "
        f"with x0 < x1 and y0 < y1, all within {FARTHEST:,} of 0."
    )
