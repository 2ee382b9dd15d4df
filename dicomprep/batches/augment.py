"""Random changes for training, drawn for each sample."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dicomprep.batches.warp import Warp
from dicomprep.checks import span, within
from dicomprep.space.warps import MODES

_HIGHEST = {
    **dict.fromkeys(("hflip", "vflip", "contrast", "brightness", "translate", "noise", "cutout", "cutout_size"), 1),
    **{"rotate": 180, "zoom_out": 10, "shear": 60, "elastic": 0.1, "window_jitter": 1000, "gamma": 4},
}
_FREQUENCIES = np.hypot(*np.indices((MODES, MODES)) + 1)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """What a `BatchTransform` varies at random in training mode. By default, nothing.

    Args:
        random_crop: Put the transform's `crop` anywhere, not in the centre.
        scale: The lowest and highest share of the area that a resized crop keeps.
        ratio: The lowest and highest factor by which that crop changes width over height.
        hflip: The chance of a flip from left to right.
        vflip: The chance of a flip from top to bottom.
        rotate: Up to this many degrees either way.
        contrast: Narrows or widens the window by up to this share.
        brightness: Moves the window by up to this share of its width.
        zoom_out: Widens the field of view by up to this share.
        translate: Shifts the image by up to this share of each side.
        shear: Slants the image by up to this many degrees either way.
        elastic: Bends the image smoothly, by at most this share of its shorter side. Up to 0.1, where it can't fold.
        window_jitter: Changes the centre and width of the transform's `windows` by up to this many Hounsfield units.
        gamma: Raises values to a power from 1 / (1 + gamma) to 1 + gamma.
        noise: Adds noise with a standard deviation of up to this, on the scale 0..1.
        cutout: The chance of a black rectangle.
        cutout_size: That rectangle's sides, as a share of the image's.

    Examples:
        >>> augment = dp.Augment(scale=(0.6, 1), hflip=0.5, rotate=10, gamma=0.2)
        >>> dp.BatchTransform(size=128, augment=augment)(cache[:4]).shape
        torch.Size([4, 3, 128, 128])
    """

    random_crop: bool = False
    scale: tuple[float, float] = (1.0, 1.0)
    ratio: tuple[float, float] = (1.0, 1.0)
    hflip: float = 0.0
    vflip: float = 0.0
    rotate: float = 0.0
    contrast: float = 0.0
    brightness: float = 0.0
    zoom_out: float = 0.0
    translate: float = 0.0
    shear: float = 0.0
    elastic: float = 0.0
    window_jitter: float = 0.0
    gamma: float = 0.0
    noise: float = 0.0
    cutout: float = 0.0
    cutout_size: float = 0.25

    def __post_init__(self) -> None:
        settings = vars(self)
        settings["random_crop"] = bool(self.random_crop)
        for name, most in _HIGHEST.items():
            settings[name] = within(name, settings[name], 0, most)
        settings["scale"] = span("scale", self.scale, 1)
        settings["ratio"] = span("ratio", self.ratio, 100)

    @property
    def moves(self) -> bool:
        """Whether it moves pixels, and doesn't only change their values."""
        amounts = self.hflip, self.vflip, self.rotate, self.zoom_out, self.translate, self.shear, self.elastic
        return any(amounts) or self.scale != (1, 1) or self.ratio != (1, 1)

    def draw(self, boxes: NDArray[np.float64], size: tuple[int, int], rng: np.random.Generator) -> Warp:
        """Draw a warp that starts from each of the (B, 4) boxes and gives images of `size`.

        Args:
            boxes: (B, 4), in plane pixels.
            size: The images' height and width.
            rng: The generator to draw from.
        """
        # A seed must go on giving the same result: an option draws only if it is on, and new ones draw last.
        count = len(boxes)
        if self.scale != (1, 1) or self.ratio != (1, 1):
            boxes = self._resized_crops(boxes, rng)
        flips = rng.random((count, 2)) < (self.hflip, self.vflip)
        angles, contrast, brightness = rng.uniform(-1, 1, (3, count))
        warp = Warp(
            size, boxes, flips, angles * self.rotate, 1 + contrast * self.contrast, brightness * self.brightness
        )
        if self.zoom_out or self.translate:
            sides = (boxes[:, 2:] - boxes[:, :2]) * rng.uniform(1, 1 + self.zoom_out, (count, 1))
            centres = (boxes[:, 2:] + boxes[:, :2]) / 2 + sides * rng.uniform(-1, 1, (count, 2)) * self.translate
            warp.boxes = np.concatenate([centres - sides / 2, centres + sides / 2], axis=1)
        if self.shear:
            warp.shears = rng.uniform(-self.shear, self.shear, count)
        if self.elastic:
            weights = rng.normal(size=(count, 2, MODES, MODES)) / _FREQUENCIES**2
            weights /= np.abs(weights).sum(axis=(2, 3), keepdims=True)
            warp.bends = (weights * self.elastic * min(size)).astype(np.float32)
        if self.window_jitter:
            warp.windows = rng.uniform(-self.window_jitter, self.window_jitter, (count, 2))
        if self.gamma:
            warp.gamma = (1 + self.gamma) ** rng.uniform(-1, 1, count)
        if self.noise:
            warp.noise = np.stack([rng.uniform(0, self.noise, count), rng.integers(1 << 24, size=count)], axis=1)
        if self.cutout:
            warp.cutouts = self._cutouts(count, size, rng)
        return warp

    def _resized_crops(self, boxes: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
        area = rng.uniform(*self.scale, len(boxes))
        ratio = np.exp(rng.uniform(np.log(self.ratio[0]), np.log(self.ratio[1]), len(boxes)))
        ratio = ratio.clip(area, 1 / area)  # so that the crop fits
        sides = boxes[:, 2:] - boxes[:, :2]
        kept = sides * np.sqrt(np.stack([area * ratio, area / ratio], axis=1))
        corner = boxes[:, :2] + (sides - kept) * rng.random((len(boxes), 2))
        return np.concatenate([corner, corner + kept], axis=1)

    def _cutouts(self, count: int, size: tuple[int, int], rng: np.random.Generator) -> NDArray[np.float64]:
        extent = np.array(size[::-1])
        sides = np.round(extent * self.cutout_size).astype(int)
        corners = rng.integers(extent - sides + 1, size=(count, 2))
        chosen = rng.random((count, 1)) < self.cutout
        return np.concatenate([corners, corners + sides * chosen], axis=1, dtype=np.float64)
