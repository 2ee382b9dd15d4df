"""Random changes for training, drawn for each sample."""

from dataclasses import dataclass

import numpy as np

from dicomprep.batches.warp import Warp
from dicomprep.errors import SettingError, within


@dataclass(frozen=True, kw_only=True)
class Augment:
    """What a `BatchTransform` varies in training mode. By default, nothing.

    >>> dp.BatchTransform(size=224, augment=dp.Augment(scale=(0.6, 1), hflip=0.5, rotate=10))
    """

    random_crop: bool = False  #: put the transform's `crop` anywhere, not in the centre
    scale: tuple[float, float] = (1.0, 1.0)  #: the share of the area that a resized crop keeps
    ratio: tuple[float, float] = (1.0, 1.0)  #: the factor by which it changes width over height
    hflip: float = 0.0  #: the chance of a flip from left to right
    vflip: float = 0.0
    rotate: float = 0.0  #: up to this many degrees either way
    contrast: float = 0.0  #: narrows or widens the window by up to this share
    brightness: float = 0.0  #: moves the window by up to this share of its width

    def __post_init__(self) -> None:
        object.__setattr__(self, "random_crop", bool(self.random_crop))
        for name, most in {"hflip": 1, "vflip": 1, "rotate": 180, "contrast": 1, "brightness": 1}.items():
            object.__setattr__(self, name, within(name, getattr(self, name), 0, most))
        for name, most in {"scale": 1, "ratio": 100}.items():
            pair = getattr(self, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise SettingError(f"{name} must be a lowest and a highest value, not {pair!r}.")
            low = within(f"The lowest {name}", pair[0], 1e-4, most)
            object.__setattr__(self, name, (low, within(f"The highest {name}", pair[1], low, most)))

    def draw(self, boxes: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> Warp:
        """A warp within each of the (B, 4) boxes."""
        count = len(boxes)
        if self.scale != (1, 1) or self.ratio != (1, 1):
            area = rng.uniform(*self.scale, count)
            ratio = np.exp(rng.uniform(np.log(self.ratio[0]), np.log(self.ratio[1]), count)).clip(
                area, 1 / area
            )  # so that it fits
            sides = boxes[:, 2:] - boxes[:, :2]
            kept = sides * np.sqrt(np.stack([area * ratio, area / ratio], axis=1))
            corner = boxes[:, :2] + (sides - kept) * rng.random((count, 2))
            boxes = np.concatenate([corner, corner + kept], axis=1)
        flips = rng.random((count, 2)) < (self.hflip, self.vflip)
        angles, contrast, brightness = rng.uniform(-1, 1, (3, count))
        return Warp(
            size,
            boxes,
            flips,
            angles * self.rotate,
            1 + contrast * self.contrast,
            brightness * self.brightness,
        )
