"""Samples of several slices through a stack."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.planner import Planner
from dicomprep.batches.samples.base import (
    Drawn,
    Maker,
    Rows,
    Sample,
    Samples,
    Target,
    boxes_of_several,
    members_of,
    move_masks,
)
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine.sources import ArraySource, in_order
from dicomprep.engine.transfer import gather
from dicomprep.errors import whole
from dicomprep.labels.boxes.store import Boxes
from dicomprep.labels.masks.store import Masks


@dataclass(frozen=True)
class Slices(Sample):
    """Each sample is `n` slices, spread evenly through one stack. A short stack repeats slices.

    Images are (B, C, n, H, W), masks (B, K, n, H, W) and `rows` (B, n). One warp serves all slices of a sample.

    Args:
        n: How many slices.
        slab: Show each as the maximum over this many neighbouring slices: a maximum intensity projection.
        jitter: In training, take a random slice from each n-th of the stack, and not the middle one.

    Examples:
        >>> loader = dp.Loader(cache, 8, transform=transform, labels=labels, sample=dp.Slices(32))
    """

    n: int
    slab: int = 1
    jitter: bool = False

    def __post_init__(self) -> None:
        whole("n", self.n)
        whole("slab", self.slab)

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks]) -> Samples:
        rows = cache.snapshot.without_holes(rows)
        cache.snapshot.check_aligned(rows)
        return _SliceSamples(self, cache, rows)


class _SliceSamples(Samples[Warp | None]):
    def __init__(self, settings: Slices, cache: Cache, rows: Rows) -> None:
        index = cache.snapshot.stacks
        rows = index.order[np.unique(index.place[rows])]
        super().__init__(cache, rows, np.unique(index.number[rows], return_inverse=True)[1])
        self._settings = settings
        self.augments = settings.jitter
        self._stacks = members_of(self.owners, rows)

    def _slabs(self, rows: Rows) -> Rows:
        slab = self._settings.slab
        return self.cache.snapshot.stacks.neighbours(rows, np.arange(slab) - slab // 2)

    def needed(self, planner: Planner) -> Rows:
        return self._slabs(super().needed(planner))

    def draw(self, samples: Rows, maker: Maker, rng: np.random.Generator) -> Drawn[Warp | None]:
        n = self._settings.n
        warp = maker.draw(len(samples), self.cache.recipe.shape, rng)
        within = (
            rng.random((len(samples), n))
            if self._settings.jitter and maker.training
            else np.full((len(samples), n), 0.5)
        )
        stacks = [self._stacks[sample] for sample in samples]
        rows = [
            stack[((np.arange(n) + own) * len(stack) / n).astype(int)]
            for stack, own in zip(stacks, within, strict=True)
        ]
        return Drawn(np.array(rows), warp)

    def images(self, drawn: Drawn[Warp | None], maker: Maker) -> Tensor:
        samples, n = drawn.rows.shape
        shown = maker.planner.rows_shown(self.cache, drawn.rows.ravel())
        warp = drawn.warp and drawn.warp.take(np.arange(samples).repeat(n))
        if self._settings.slab == 1:
            images = maker.planes(maker.cache, shown, warp)
        else:
            images = maker.planes(ArraySource(self._project(shown, maker)), in_order(*shown.shape), warp)
        images = images.unflatten(0, (samples, n))
        if maker.integers:
            return images
        layout = torch.channels_last_3d if maker.output.channels_last else torch.contiguous_format
        return images.transpose(1, 2).contiguous(memory_format=layout)

    def _project(self, rows: Rows, maker: Maker) -> Tensor:
        """The maximum over each row's slab, as words."""
        brightest = None
        for layer in np.moveaxis(self._slabs(rows), -1, 0):
            words = gather(maker.cache.locate(layer), maker.output.device)
            sign = -32768 if words.dtype == torch.int16 else 0  # without it, int16 is in another order than uint16
            brightest = words if brightest is None else torch.maximum(brightest ^ sign, words ^ sign) ^ sign
        assert brightest is not None
        return brightest

    def masks(self, drawn: Drawn[Warp | None], masks: Masks) -> NDArray[np.bool_]:
        slabs = masks.take(self._slabs(drawn.rows)).max(axis=2)
        return move_masks(np.ascontiguousarray(slabs.swapaxes(1, 2)), drawn.warp)

    def boxes(self, drawn: Drawn[Warp | None], boxes: Boxes) -> list[Target]:
        return boxes_of_several(list(self._slabs(drawn.rows)), boxes, drawn.warp, self.cache.recipe.shape)
