"""What every back end is told to do with a batch.

For each plane, in this order:

1. Resample its box to `size` with an antialiased bilinear filter. Only pixels that the box touches count,
   as when torchvision crops and then resizes. Those outside the plane are 0.
2. Flip, then rotate about the centre by bilinear sampling, with 0 beyond the edge.
3. For each of its `fan` output channels, `clip(value * gain + offset, 0, 1) * scale + shift`.
"""

from typing import NamedTuple

import numpy as np

from dicomprep.batches.warp import Warp, as_boxes


class Plan(NamedTuple):
    size: tuple[int, int]
    fan: int
    tone: np.ndarray  # (N, fan, 4) float32: gain, offset, scale, shift. Plane i takes number i % N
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


def fixed_plan(tones: np.ndarray, shape: tuple[int, ...], fan: int) -> Plan:
    """Planes of `shape` keep their geometry, and fill the channels that `tones` has in turn."""
    return Plan((shape[0], shape[1]), fan, tones.astype(np.float32).reshape(-1, fan, 4), None)


def warped_plan(tones: np.ndarray, warp: Warp, each: int, fan: int, boxes: np.ndarray | None) -> Plan:
    """Samples have `each` planes. `boxes`, (samples, each, 4), replace the warp's where planes have their own."""
    tone = np.empty((len(warp), each * fan // len(tones), *tones.shape), np.float32)
    contrast = warp.contrast[:, None, None]
    brightness = warp.brightness[:, None, None]
    tone[..., 0] = tones[:, 0] * contrast
    tone[..., 1] = tones[:, 1] * contrast + (1 - contrast) / 2 + brightness
    tone[..., 2:] = tones[:, 2:]
    place = np.empty((len(warp), each, 8))
    radians = np.radians(warp.angles)[:, None]
    place[..., :4] = as_boxes(warp.boxes, len(warp))[:, None] if boxes is None else boxes
    place[..., 4:6] = warp.flips[:, None]
    place[..., 6] = np.cos(radians)
    place[..., 7] = np.sin(radians)
    return Plan(warp.size, fan, tone.reshape(-1, fan, 4), place.reshape(-1, 8))
