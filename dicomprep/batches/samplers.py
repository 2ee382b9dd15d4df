"""Samplers, which define what one sample of a loader is: their interface, a row, and slices through a stack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Rows
from dicomprep.batches.channels import PartnerPlanes, warp_with_new_tones
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.mask_source import MaskSource
from dicomprep.batches.partners import Partner
from dicomprep.batches.warp import Warp
from dicomprep.cache.levels import members_of
from dicomprep.cache.reader import Cache
from dicomprep.checks import whole
from dicomprep.engine.integers import as_int16, as_uint16
from dicomprep.engine.sources import ArraySource, PlaneSource, in_order
from dicomprep.engine.transfer import gather, upload
from dicomprep.errors import SettingError
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.recipe import Recipe

#: One sample's "boxes" and "labels", as torchvision's detection models take them.
DetectionTarget = dict[str, NDArray]
W = TypeVar("W")
_SLIVER = 0.01  # pixels; a box that is no wider or taller has left the image


class Sampled(NamedTuple, Generic[W]):
    """The rows and the warp that were drawn for a batch. They become the batch's `rows` and `warp`."""

    rows: Rows
    warp: W


class Samples(ABC, Generic[W]):
    """A sampler bound to a cache's rows: it numbers the samples, and makes their images, masks and boxes."""

    augments = False  #: whether they are varied at random in training, whatever the transform does
    channel_axis = 1  #: of their images
    image_axis: int | None = None  #: along which a sample's planes follow one another, as in its `rows`
    pads = False  #: whether a batch pads its samples at their end, to the size of the largest

    def __init__(self, cache: Cache, rows: Rows, owners: Rows, units: Rows | None = None) -> None:
        self.cache = cache
        self.rows = rows
        #: Rows with one number here make a unit, such as a stack. All rows of a unit share their labels.
        self.owners = owners
        self.units = np.arange(owners.max() + 1) if units is None else units  #: of each sample

    def __len__(self) -> int:
        return len(self.units)

    def sample_of(self, rows: Rows) -> Rows:
        """The unit that each of some rows belongs to, or -1. Unless they are patches, that is its sample."""
        units = np.full(len(self.cache), -1)
        units[self.rows] = self.owners
        return units[rows]

    def needed(self, maker: BatchMaker) -> Rows:
        """All rows that may be read."""
        return maker.rows_shown(self.cache, self.rows)

    def shows_neighbours(self, maker: BatchMaker) -> bool:
        """Whether a sample may show other rows of its stack than those that it was made of."""
        return bool(maker.slices)

    @abstractmethod
    def draw(self, samples: Rows, maker: BatchMaker, rng: np.random.Generator, training: bool) -> Sampled[W]:
        """Choose the rows and the warp of some samples, by their numbers."""

    @abstractmethod
    def images(self, drawn: Sampled[W], maker: BatchMaker, cache: Cache) -> Tensor:
        """Make the images of the drawn samples. `cache` may be a `Resident` copy of the samples' cache."""

    def images_beside(
        self, drawn: Sampled, maker: BatchMaker, partner: Partner, rng: np.random.Generator | None
    ) -> Tensor:
        """Make the images of the same samples in a partner series, with that series' maker.

        The partner is first resampled on the planes of the samples.
        """
        warp = warp_with_new_tones(drawn.warp, maker, len(drawn.rows), self.cache.recipe.shape, rng)
        return self.images(drawn._replace(warp=warp), maker, cast(Cache, PartnerPlanes(self.cache, partner, maker)))

    @abstractmethod
    def masks(self, drawn: Sampled[W], maker: BatchMaker, source: MaskSource) -> Tensor:
        """The masks of the drawn samples, warped like their images."""

    @abstractmethod
    def boxes(self, drawn: Sampled[W], boxes: Boxes) -> list[DetectionTarget]:
        """The boxes of the drawn samples, warped like their images."""


class Sample(ABC):
    """The interface of the samplers that `Loader(sample=...)` takes."""

    @abstractmethod
    def bind(self, cache: Cache, rows: Rows, masks: list[Masks | LabelMap]) -> Samples:
        """The samples of some checked rows. `masks` are those among the loader's labels."""


class RowSamples(Samples[Warp | None]):
    """Each row is a sample."""

    def __init__(self, cache: Cache, rows: Rows) -> None:
        super().__init__(cache, rows, np.arange(len(rows)))

    def draw(self, samples: Rows, maker: BatchMaker, rng: np.random.Generator, training: bool) -> Sampled[Warp | None]:
        return Sampled(self.rows[samples], draw_warp(maker, len(samples), self.cache.recipe.shape, rng))

    def images(self, drawn: Sampled[Warp | None], maker: BatchMaker, cache: Cache) -> Tensor:
        return plane_images(maker, cache, maker.rows_shown(cache, drawn.rows), cache.recipe, drawn.warp)

    def masks(self, drawn: Sampled[Warp | None], maker: BatchMaker, source: MaskSource) -> Tensor:
        return source.planes(maker, drawn.rows[:, None], drawn.warp)

    def boxes(self, drawn: Sampled[Warp | None], boxes: Boxes) -> list[DetectionTarget]:
        return move_boxes(boxes.take(drawn.rows), boxes.classes(drawn.rows), drawn.warp, self.cache.recipe.shape)


def draw_warp(maker: BatchMaker, count: int, shape: tuple[int, ...], rng: np.random.Generator) -> Warp | None:
    """The warp of a batch, or None if the maker neither crops, resizes nor augments."""
    return maker.draw(count, shape, None, rng) if maker.warps else None


def plane_images(
    maker: BatchMaker,
    source: PlaneSource,
    numbers: Rows,
    recipe: Recipe,
    warp: Warp | None,
    statistics: NDArray | None = None,
) -> Tensor:
    """The images of (B, S) planes. Without a transform they have no axis for channels."""
    images = maker.planes(source, numbers, (recipe.shape, recipe.itemsize), warp, statistics=statistics)
    return images[:, 0] if maker.integers else images


def move_boxes(
    boxes: list[NDArray], classes: list[Rows], warp: Warp | None, shape: tuple[int, ...], **more: list[Rows]
) -> list[DetectionTarget]:
    """Warp each sample's boxes into a detection target. `more` has further numbers for each box, by name."""
    if warp is not None:  # first to what the crop shows, since a rotation brings no more than that into view
        boxes = [
            np.clip(sample_boxes, np.tile(crop[:2], 2), np.tile(crop[2:], 2))
            for sample_boxes, crop in zip(boxes, warp.boxes, strict=True)
        ]
    shown = [
        (sample_boxes[:, 2] > sample_boxes[:, 0]) & (sample_boxes[:, 3] > sample_boxes[:, 1]) for sample_boxes in boxes
    ]
    if warp is not None:
        boxes = list(warp.move_boxes(boxes))
    return [
        clipped(
            sample_boxes,
            classes[i],
            warp.size if warp else shape,
            shown[i],
            **{name: values[i] for name, values in more.items()},
        )
        for i, sample_boxes in enumerate(boxes)
    ]


def clipped(
    boxes: NDArray, classes: Rows, size: tuple[int, ...], shown: NDArray[np.bool_] | bool = True, **more: Rows
) -> DetectionTarget:
    """A detection target of 2D or 3D boxes, clipped to an image of `size`, without the boxes that are outside it."""
    boxes = boxes.clip(0, np.tile(size[::-1], 2)).astype(np.float32)
    kept = shown & (boxes[:, len(size) :] - boxes[:, : len(size)] > _SLIVER).all(axis=1)
    columns = {"boxes": boxes, "labels": classes + 1, **more}  # class 0 is torchvision's background
    return {name: values[kept] for name, values in columns.items()}


def padded_rows(samples: list[Rows]) -> Rows:
    """The rows of some samples as one array, with -1 after the end of the shorter ones."""
    rows = np.full((len(samples), max(map(len, samples))), -1)
    for line, members in zip(rows, samples, strict=True):
        line[: len(members)] = members
    return rows


def padded_images(images: Tensor, present: NDArray[np.bool_]) -> Tensor:
    """Some images in the (B, N) places that are present, and zeros in the others."""
    if not present.all():
        words = as_int16(images)
        (places,) = upload([np.flatnonzero(present)], words.device)
        images = as_uint16(words.new_zeros(present.size, *words.shape[1:]).index_copy_(0, places, words))
    return images.unflatten(0, present.shape)


def masks_of_several(rows: Rows, warp: Warp | None, maker: BatchMaker, source: MaskSource) -> Tensor:
    """The masks of samples with several images, whose rows are (B, N, slab). They begin with the axes B and N."""
    samples, images, slab = rows.shape
    warp = warp and warp.take(np.arange(samples).repeat(images))
    return source.planes(maker, rows.reshape(-1, slab), warp).unflatten(0, (samples, images))


def boxes_of_several(rows: Rows, boxes: Boxes, warp: Warp | None, shape: tuple[int, ...]) -> list[DetectionTarget]:
    """The detection targets of samples with several images.

    Each image shows one line of a sample's (N, slab) rows, and a box's "image" is the number of that line.
    """
    found: list[NDArray] = []
    classes = []
    images = []
    for lines in rows:
        present = lines >= 0
        boxes_by_row = boxes.take(lines[present])
        found.append(np.concatenate(boxes_by_row))
        classes.append(np.concatenate(boxes.classes(lines[present])))
        images.append(np.repeat(present.nonzero()[0], list(map(len, boxes_by_row))))
    return move_boxes(found, classes, warp, shape, image=images)


@dataclass(frozen=True)
class Slices(Sample):
    """Each sample is `n` slices, spread evenly through one stack. A short stack repeats slices.

    Images are (B, C, n, H, W), masks (B, K, n, H, W), label maps (B, n, H, W) and `rows` (B, n). One warp serves all
    slices of a sample.

    Args:
        n: How many slices; or None for all. A batch is then padded with zeros, and with -1 in `rows`.
        slab: Show each as the maximum over this many neighbouring slices: a maximum intensity projection.
        jitter: In training, take a random slice from each n-th of the stack, and not the middle one.

    Examples:
        >>> transform = dp.BatchTransform(windows=["bone"])
        >>> next(iter(dp.Loader(ct, transform=transform, sample=dp.Slices(4)))).images.shape
        torch.Size([1, 3, 4, 224, 224])
    """

    n: int | None
    slab: int = 1
    jitter: bool = False

    def __post_init__(self) -> None:
        if self.n is not None:
            whole("n", self.n)
        elif self.jitter:
            raise SettingError("A whole stack leaves no slice to choose, so it takes no jitter.")
        whole("slab", self.slab)

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks | LabelMap]) -> Samples:
        for labels in masks:
            if self.slab > 1 and isinstance(labels, LabelMap) and len(labels.names) - len(labels.order) > 1:
                raise SettingError(
                    "A slab lays its slices over each other, so the classes of a label map overlap in it. Give the "
                    "order of all, as in masks.label_map(order=masks.names)."
                )
        rows = cache.stack_index.without_holes(rows)
        cache.stack_index.check_aligned(rows)
        return _SliceSamples(self, cache, rows)


class _SliceSamples(Samples[Warp | None]):
    image_axis = 2

    def __init__(self, settings: Slices, cache: Cache, rows: Rows) -> None:
        index = cache.stack_index
        rows = index.order[np.unique(index.place[rows])]
        super().__init__(cache, rows, np.unique(index.number[rows], return_inverse=True)[1])
        self._settings = settings
        self.augments = settings.jitter
        self.pads = settings.n is None
        self._stacks = members_of(self.owners, rows)

    def sample_of(self, rows: Rows) -> Rows:
        index = self.cache.stack_index
        return super().sample_of(index.order[index.place[rows]])  # a copy of a slice goes with its original

    def _slabs(self, rows: Rows) -> Rows:
        slab = self._settings.slab
        neighbours = self.cache.stack_index.neighbours(rows, np.arange(slab) - slab // 2)
        return np.where(rows[..., None] < 0, -1, neighbours)

    def needed(self, maker: BatchMaker) -> Rows:
        return self._slabs(super().needed(maker))

    def shows_neighbours(self, maker: BatchMaker) -> bool:
        return self._settings.slab > 1 or super().shows_neighbours(maker)

    def draw(self, samples: Rows, maker: BatchMaker, rng: np.random.Generator, training: bool) -> Sampled[Warp | None]:
        n = self._settings.n
        warp = draw_warp(maker, len(samples), self.cache.recipe.shape, rng)
        stacks = [self._stacks[sample] for sample in samples]
        if n is None:
            return Sampled(padded_rows(stacks), warp)
        within = (
            rng.random((len(samples), n)) if self._settings.jitter and training else np.full((len(samples), n), 0.5)
        )
        rows = [
            stack[((np.arange(n) + offsets) * len(stack) / n).astype(int)]
            for stack, offsets in zip(stacks, within, strict=True)
        ]
        return Sampled(np.array(rows), warp)

    def images(self, drawn: Sampled[Warp | None], maker: BatchMaker, cache: Cache) -> Tensor:
        present = drawn.rows >= 0
        shown = maker.rows_shown(self.cache, drawn.rows[present])
        warp = drawn.warp and drawn.warp.take(present.nonzero()[0])
        if self._settings.slab == 1:
            images = plane_images(maker, cache, shown, cache.recipe, warp)
        else:
            projected = ArraySource(self._project(shown, maker, cache))
            statistics = cache.statistics(shown, maker.count_padding) if maker.zscore else None
            images = plane_images(maker, projected, in_order(*shown.shape), cache.recipe, warp, statistics)
        images = padded_images(images, present)
        if maker.integers:
            return images
        layout = torch.channels_last_3d if maker.output.channels_last else torch.contiguous_format
        return images.transpose(1, 2).contiguous(memory_format=layout)

    def _project(self, rows: Rows, maker: BatchMaker, cache: Cache) -> Tensor:
        """The maximum intensity projection of each row's slab, as stored integers."""
        brightest = None
        for layer in np.moveaxis(self._slabs(rows), -1, 0):
            words = gather(cache.locate(layer), maker.output.device)
            sign = -32768 if words.dtype == torch.int16 else 0  # without it, int16 is in another order than uint16
            brightest = words if brightest is None else torch.maximum(brightest ^ sign, words ^ sign) ^ sign
        assert brightest is not None
        return brightest

    def masks(self, drawn: Sampled[Warp | None], maker: BatchMaker, source: MaskSource) -> Tensor:
        masks = masks_of_several(self._slabs(drawn.rows), drawn.warp, maker, source)
        return masks.movedim(1, -3).contiguous()

    def boxes(self, drawn: Sampled[Warp | None], boxes: Boxes) -> list[DetectionTarget]:
        return boxes_of_several(self._slabs(drawn.rows), boxes, drawn.warp, self.cache.recipe.shape)


def with_channels(
    images: Tensor,
    samples: Samples,
    drawn: Sampled,
    beside: list[tuple[BatchMaker, Partner]],
    rng: np.random.Generator | None,
) -> Tensor:
    """The images of some samples, followed by the channels of each further series."""
    if not beside:
        return images
    return torch.cat(
        [images, *(samples.images_beside(drawn, *channel, rng) for channel in beside)], samples.channel_axis
    )
