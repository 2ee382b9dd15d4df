"""Plans: what the renderer is to make of planes, of masks, and of a network's scores.

A `Plan` says which planes make up a batch, with what geometry and in what tones.
A batch has B samples of S *images* each, and an image fills `channels_each` channels. Every back end takes these
steps for each image:

1. Geometry. With `Crops`, resample a box of its plane with an antialiased bilinear filter, and flip it. Only pixels
   that the box touches count, as when torchvision crops and then resizes. Then bend and turn the result by bilinear
   sampling. With `Grids`, sample a stack instead. Whatever lies outside is 0.
2. For each channel, `unit = clip(value * gain + offset, 0, 1)`.
3. With `effects`, `unit = clip(unit ** gamma + noise, 0, 1)`, and 0 inside the cutout.
4. Write `unit * scale + shift`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.space.warps import TURN, UNTURNED

#: The columns of `Plan.effects`. Noise has the deviation NOISE and is a hash of SEED and the pixel's number.
GAMMA, NOISE, SEED = range(3)
CUTOUT = slice(3, 7)
EFFECT = 8
#: The hash multiplies by these in turn, modulo 2**32. The sum of its four bytes is close to normal.
HASH = 0x61C88647, 0x2C1B3C6D, 0x297A2D39
HASH_MEAN = 510.0
HASH_DEVIATION = ((256**2 - 1) / 3) ** 0.5
#: Of a pixel. A centre on the edge between two pixels of a mask takes the second, and float32 may miss that by so much.
NUDGE = 5e-4


class Crops(NamedTuple):
    """The geometry of images that each come from one plane. `space/warps.py` explains both tables."""

    places: NDArray[np.float64]  #: (images, PLACE)
    bends: NDArray[np.float32] | None  #: (images, 2, MODES, MODES)
    turns: bool  #: whether any image is sampled a second time, to rotate, shear or bend it

    @classmethod
    def of(cls, places: NDArray[np.float64], bends: NDArray[np.float32] | None = None) -> "Crops":
        return cls(places, bends, bends is not None or bool((places[:, TURN] != UNTURNED).any()))

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for geometries that one compiled kernel serves."""
        return "crops", self.turns, self.bends is not None

    def take(self, images: NDArray[np.int64]) -> "Crops":
        return Crops.of(self.places[images], None if self.bends is None else self.bends[images])


class Grids(NamedTuple):
    """The geometry of images that are each sampled from a stack. `space/stack_geometry.py` explains both tables."""

    grids: NDArray[np.float64]  #: (B, S, GRID)
    slices: NDArray[np.float64]  #: (planes, SLICE)
    bends: NDArray[np.float32] | None = None  #: (B, 3, WAVES, WAVES, WAVES), where S is 1

    @property
    def kind(self) -> tuple[object, ...]:
        return "grids", self.bends is not None

    def take(self, samples: list[int]) -> "Grids":
        return Grids(self.grids[samples], self.slices, None if self.bends is None else self.bends[samples])


class Plan(NamedTuple):
    """What the renderer is to make of a plane source."""

    planes: NDArray[np.int64]  #: by number in the source. (B, S), each image's plane; for `Grids`, (N,) slices
    size: tuple[int, ...]  #: of an output image
    tones: NDArray[np.float32]  #: (N, channels_each, 4): gain, offset, scale and shift. Image i takes line i % N
    geometry: Crops | Grids | None = None  #: None keeps the planes as they are
    effects: NDArray[np.float32] | None = None  #: (images, EFFECT)
    constant: bool = False  #: `tones` and `geometry` are shared and never change, so a device may keep a copy

    @property
    def counts(self) -> tuple[int, ...]:
        """B and S."""
        samples, channels, *_ = self.shape
        return samples, channels // self.channels_each

    @property
    def channels_each(self) -> int:
        """The channels that one image fills."""
        return self.tones.shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        samples, each = self.geometry.grids.shape[:2] if type(self.geometry) is Grids else self.planes.shape
        return samples, each * self.tones.shape[1], *self.size

    def take(self, samples: list[int]) -> "Plan":
        """The plan of some of the samples."""
        each = self.counts[1]
        images = (np.array(samples)[:, None] * each + np.arange(each)).ravel()
        tones = self.tones[images % len(self.tones)]
        effects = None if self.effects is None else self.effects[images]
        if isinstance(self.geometry, Grids):
            return Plan(self.planes, self.size, tones, self.geometry.take(samples), effects)
        return Plan(self.planes[samples], self.size, tones, self.geometry and self.geometry.take(images), effects)


class MaskPlan(NamedTuple):
    """What the renderer is to make of the tiled planes of masks: a mask for each class, or a label map.

    With `Crops`, a pixel takes the code of the plane's pixel that its centre lies in. The planes of a slab are first
    laid over each other: their bits unite, and of labels the highest stays.

    With `Grids`, a class's share of a voxel is its mask, sampled as the image is. The voxel is inside from a half on.
    In a label map it takes the class with the largest share, where the classes together have a half. So no background
    opens where three of them meet. Of equal shares, the higher label wins.
    """

    planes: NDArray[np.int64]  #: by number in the source. (B, slab); for `Grids`, (N,) slices
    size: tuple[int, ...]  #: of an output image
    bits: int  #: how many classes have a mask each, or 0 for a label map
    geometry: Crops | Grids | None = None  #: None keeps the planes as they are

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch. A label map has one channel."""
        samples = len(self.geometry.grids if isinstance(self.geometry, Grids) else self.planes)
        return samples, self.bits or 1, *self.size

    def take(self, samples: list[int]) -> "MaskPlan":
        """The plan of some of the samples."""
        if isinstance(self.geometry, Grids):
            return self._replace(geometry=self.geometry.take(samples))
        return self._replace(
            planes=self.planes[samples], geometry=self.geometry and self.geometry.take(np.array(samples))
        )


class ScorePlan(NamedTuple):
    """How the renderer is to bring a network's scores on to planes.

    The scores are weighted sums on a regular grid, as (K + 1, ring, H, W), with the weights in the last channel. The
    grid's slice `z` lies at `z % ring`. A pixel's scores are trilinear in the means of the eight voxels around it. The
    outer voxels hold their value up to their edges. Only pixels in the grid whose lower slice is in `slab` are written.
    """

    matrices: NDArray[np.float64]  #: (planes, 3, 4): from a pixel's indices (x, y, 0, 1) to the grid's (x, y, z)
    depth: int  #: of the whole grid
    slab: tuple[int, int]  #: its first slice, and its end
    decision: int  #: SCORES, LABEL or BITS of `pixels/scores.py`
    threshold: float  #: the score above which a bit is set
