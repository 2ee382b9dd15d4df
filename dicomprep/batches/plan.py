"""What every back end is told to do with a batch.

For each plane, in this order:

1. Resample its box to `size` with an antialiased bilinear filter. Only pixels that the box touches count,
   as when torchvision crops and then resizes. Those outside the plane are 0.
2. Flip, then rotate about the centre by bilinear sampling, with 0 beyond the edge.
3. For each of its `fan` output channels, `clip(value * gain + offset, 0, 1) * scale + shift`.
"""

from typing import NamedTuple

import numpy as np


class Plan(NamedTuple):
    size: tuple[int, int]
    fan: int
    tone: np.ndarray  # (planes, fan, 4) float32: gain, offset, scale, shift
    place: np.ndarray | None  # (planes, 8) float64: x0, y0, x1, y1, flip x, flip y, cos, sin; None skips 1 and 2

    @property
    def rotates(self) -> bool:
        return self.place is not None and bool((self.place[:, 6:] != (1, 0)).any())

    @property
    def taps(self) -> tuple[int, int]:
        """The most source pixels that one output pixel draws on, down and across."""
        assert self.place is not None
        steps = (self.place[:, [3, 2]] - self.place[:, [1, 0]]).max(axis=0) / self.size
        down, across = np.ceil(2 * np.maximum(steps, 1)).astype(int).tolist()
        return down, across
