"""Running a segmentation network over one stack, tile by tile, and finishing its masks a slab at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Floats32, Int64s, Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.partners import Partner
from dicomprep.batches.patches import Patches
from dicomprep.batches.samplers import RowSamples, Sampled, Samples, with_channels
from dicomprep.batches.stitcher import ScoreGrid, ScoreSums
from dicomprep.cache.reader import Cache
from dicomprep.cache.resampling import parse_spacing
from dicomprep.cache.shards import plane_bytes
from dicomprep.cache.stacks import Stack
from dicomprep.engine import backends
from dicomprep.engine.devices import CPU, check_room
from dicomprep.engine.integers import as_uint16, storage_dtype
from dicomprep.engine.resident import Resident
from dicomprep.pixels.scores import BITS, LABEL, SCORES
from dicomprep.pixels.tiles import LAYER
from dicomprep.text import count

#: From a batch of images to its logits.
Network = Callable[[Tensor], Tensor]
#: The first voxels (z, y, x) of some tiles, and their (K, D, H, W) logits.
_Tiles = tuple[Int64s, Tensor]

_OVERLAP = 0.25  # of the crops of a 2D network
_PLAIN_COPIES = 5  # of a plane's scores, which plain torch holds while it samples them


class Marking(NamedTuple):
    """How a network's outputs become masks."""

    classes: int
    activation: Callable[[Tensor], Tensor]  #: from a tile's outputs to probabilities, with any background's first
    as_bits: bool  #: each class is marked where it is above the threshold; or else the likeliest is chosen
    threshold: float
    with_probabilities: bool


class SlidingWindow:
    """Covers one stack with the tiles that a network takes: 3D patches; or without those, planes or crops of them.

    Args:
        cache: That holds the stack.
        stack: What is segmented.
        patches: A grid of them, for a 3D network.
        maker: Of the first series' images, on the network's device.
        beside: The further series.
    """

    def __init__(
        self,
        cache: Cache,
        stack: Stack,
        patches: Patches | None,
        maker: BatchMaker,
        beside: list[tuple[BatchMaker, Partner]],
    ) -> None:
        self._cache = cache
        self._rows = np.array(stack.rows)
        self._patches = patches
        self._maker = maker
        self._beside = beside
        self._grid = ScoreGrid(cache, stack, parse_spacing(patches.spacing) if patches else None)

    def run(self, network: Network, marking: Marking, batch_size: int) -> tuple[NDArray, Floats32 | None]:
        """The codes of the stack's planes, as a `MaskArray` takes them; and if they are wanted, its probabilities."""
        classes = marking.classes
        device = self._maker.output.device
        tile = self._patches.shape if self._patches else (batch_size, *self._crop)
        ring = tile[0] + 1
        kept = classes + (not marking.as_bits)  # only the choice of a label needs the background's scores
        layers = -(-classes // LAYER) if marking.as_bits else 1
        dtype = storage_dtype(1 if marking.as_bits or classes < 256 else 2)
        wanted = {BITS if marking.as_bits else LABEL: (layers, dtype)}
        if marking.with_probabilities:
            wanted[SCORES] = kept, torch.float32
        pixel_bytes = sum(channels * dtype.itemsize for channels, dtype in wanted.values())
        self._check_room(kept, ring, batch_size, len(self._rows) * math.prod(self._grid.plane) * pixel_bytes)
        if device != CPU:
            self._keep_planes(device)
        results = {
            decision: torch.zeros((len(self._rows), channels, *self._grid.plane), dtype=dtype, device=device)
            for decision, (channels, dtype) in wanted.items()
        }
        sums = ScoreSums(self._grid, kept, ring, device, self._maker.output.backend)

        def activation(outputs: Tensor) -> Tensor:
            return marking.activation(outputs)[-kept:]

        for corners, logits in (self._of_patches if self._patches else self._of_planes)(network, batch_size):
            for number, corner in enumerate(corners.tolist()):
                sums.finish(corner[0], results, marking.threshold)
                if self._patches:
                    sums.add(corner, logits[number], activation)
                else:
                    sums.add(corner, self._resized(activation(logits[number].float())))
            del logits  # or two batches would be held while the network runs
        sums.finish(self._grid.shape[0], results, marking.threshold)
        codes, *scores = (result.to(CPU) for result in results.values())
        return as_uint16(codes).numpy(), scores[0].numpy()[:, -classes:] if scores else None

    def _stacks(self) -> list[tuple[Cache, Rows]]:
        """The cache and the rows of each series, the first included."""
        stacks = [(self._cache, self._rows)]
        for _, (other, partners) in self._beside:
            stacks.append((other, np.array(other.stack_index.stack_of(partners[self._rows[0]]).rows)))
        return stacks

    def _keep_planes(self, device: torch.device) -> None:
        """Copy each series to the device once. Otherwise every batch would take its slices along."""
        self._cache, *others = (
            cache if isinstance(cache, Resident) else Resident(cache, device, rows) for cache, rows in self._stacks()
        )
        self._beside = [
            (maker, partner._replace(cache=other)) for (maker, partner), other in zip(self._beside, others, strict=True)
        ]

    @property
    def _crop(self) -> tuple[int, int]:
        return self._maker.crop or self._grid.plane

    def _resized(self, scores: Tensor) -> Tensor:
        """The (K, planes, h, w) scores of a 2D network, on the pixels of the crop that it was shown."""
        if scores.shape[2:] == self._crop:
            return scores
        return F.interpolate(scores, self._crop, mode="bilinear", antialias=True)

    def _check_room(self, outputs: int, ring: int, batch_size: int, code_bytes: int) -> None:
        """Raise unless all fits, but for what the network needs within."""
        maker = self._maker
        device = maker.output.device
        voxels = (
            math.prod(self._patches.shape) if self._patches else max(map(math.prod, (self._crop, maker.size or ())))
        )
        channels = len(maker.mean) + sum(len(other.mean) for other, _ in self._beside)
        images = 2 * channels * batch_size  # they are there twice while their channels are joined
        working = outputs * (2 if self._patches else 3 * batch_size)  # a tile as float32, its scores, and those resized
        batch = 4 * voxels * (images + outputs * batch_size + working)
        planes = sum(len(rows) * plane_bytes(cache.recipe) for cache, rows in self._stacks()) * (device != CPU)
        is_fused = backends.choose(maker.output.backend, device) == "cpu"  # others are, or are checked by, plain torch
        sampling = 0 if is_fused else _PLAIN_COPIES * 4 * (outputs + 1) * math.prod(self._grid.plane) + 2 * code_bytes
        size = ScoreSums.size(self._grid, outputs, ring) + batch + planes + sampling + code_bytes
        what = f"Segmenting the stack of row {self._rows[0]} into {count(outputs, 'output')}"
        mend = "Take a smaller batch_size, smaller patches or a larger spacing, or do without probabilities."
        check_room(size, device, what, mend)
        check_room(code_bytes, CPU, what, "Segment it in parts.")

    def _images(self, samples: Samples, drawn: Sampled) -> Tensor:
        return with_channels(samples.images(drawn, self._maker, self._cache), samples, drawn, self._beside, None)

    def _of_patches(self, network: Network, batch_size: int) -> Iterator[_Tiles]:
        """Overlapping 3D patches, in order of depth."""
        assert self._patches
        samples = self._patches.bind(self._cache, self._rows, [])
        for numbers in np.split(np.arange(len(samples)), range(batch_size, len(samples), batch_size)):
            drawn = samples.draw(numbers, self._maker, np.random.default_rng(0), False)
            yield self._grid.corners(drawn.warp.affines), network(self._images(samples, drawn))

    def _of_planes(self, network: Network, batch_size: int) -> Iterator[_Tiles]:
        """A batch of planes is one tile. If the network was trained on crops, overlapping crops cover them."""
        shape = self._grid.plane
        height, width = self._crop
        samples = RowSamples(self._cache, self._rows)
        for first in range(0, len(self._rows), batch_size):
            rows = self._rows[first : first + batch_size]
            for top, left in itertools.product(_starts(shape[0], height), _starts(shape[1], width)):
                boxes = np.tile([left, top, left + width, top + height], (len(rows), 1))
                logits = network(self._images(samples, Sampled(rows, self._maker.draw(len(rows), shape, boxes))))
                yield np.array([[first, top, left]]), logits.transpose(0, 1)[None]


def _starts(length: int, side: int) -> list[int]:
    """Where crops of a side begin that cover a length. One that is too large lies about its middle."""
    spare = length - side
    if spare <= 0:
        return [spare // 2]
    return np.linspace(0, spare, 1 + math.ceil(spare / (side * (1 - _OVERLAP)))).round().astype(int).tolist()
