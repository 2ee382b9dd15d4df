"""What the loader needs of any kind of sample, and the plain kind: one row."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.planner import Planner
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache
from dicomprep.engine.renderer import Output, Renderer
from dicomprep.engine.sources import PlaneSource
from dicomprep.engine.transfer import gather
from dicomprep.engine.words import from_words
from dicomprep.labels.boxes.store import Boxes
from dicomprep.labels.masks.store import Masks

Rows = NDArray[np.int64]
#: One sample's "boxes" and "labels", as torchvision's detection models take them.
Target = dict[str, NDArray]
W = TypeVar("W")
_SLIVER = 0.01  # pixels; a box that is no wider or taller has left the image


class Maker(NamedTuple):
    """How one pass of a loader makes its images."""

    cache: Cache  #: to render from, which may be a `Resident`
    planner: Planner
    output: Output
    renderer: Renderer
    integers: bool  #: there is no transform
    training: bool

    def draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator) -> Warp | None:
        return self.planner.draw(count, shape, None, rng) if self.planner.warps else None

    def planes(self, source: PlaneSource, numbers: Rows, warp: Warp | None) -> Tensor:
        """Transform (B, S) planes, or else copy them as (B, H, W) integers."""
        if self.integers:
            return from_words(gather(source.locate(numbers[:, 0]), self.output.device))
        recipe = self.cache.recipe
        return self.renderer.render(
            source, self.planner.plan(numbers, recipe.shape, recipe.itemsize, warp), self.output
        )


class Drawn(NamedTuple, Generic[W]):
    """What was chosen for a batch. It becomes the batch's `rows` and `warp`."""

    rows: Rows
    warp: W


class Samples(ABC, Generic[W]):
    """The numbered samples that one kind makes of a cache's rows."""

    augments = False  #: whether they are varied at random in training, whatever the transform does

    def __init__(self, cache: Cache, rows: Rows, owners: Rows, units: Rows | None = None) -> None:
        self.cache = cache
        self.rows = rows
        #: Rows with one number here make a unit, such as a stack. All rows of a unit share their labels.
        self.owners = owners
        self.units = np.arange(owners.max() + 1) if units is None else units  #: of each sample

    def __len__(self) -> int:
        return len(self.units)

    def needed(self, planner: Planner) -> Rows:
        """All rows that may be read."""
        return planner.rows_shown(self.cache, self.rows)

    @abstractmethod
    def draw(self, samples: Rows, maker: Maker, rng: np.random.Generator) -> Drawn[W]: ...

    @abstractmethod
    def images(self, drawn: Drawn[W], maker: Maker) -> Tensor: ...

    @abstractmethod
    def masks(self, drawn: Drawn[W], masks: Masks) -> NDArray[np.bool_]: ...

    @abstractmethod
    def boxes(self, drawn: Drawn[W], boxes: Boxes) -> list[Target]: ...


class Sample(ABC):
    """What `Loader(sample=...)` takes."""

    @abstractmethod
    def bind(self, cache: Cache, rows: Rows, masks: list[Masks]) -> Samples:
        """The samples of some checked rows. `masks` are those among the loader's labels."""


class RowSamples(Samples[Warp | None]):
    """Each row is a sample."""

    def __init__(self, cache: Cache, rows: Rows) -> None:
        super().__init__(cache, rows, np.arange(len(rows)))

    def draw(self, samples: Rows, maker: Maker, rng: np.random.Generator) -> Drawn[Warp | None]:
        return Drawn(self.rows[samples], maker.draw(len(samples), self.cache.recipe.shape, rng))

    def images(self, drawn: Drawn[Warp | None], maker: Maker) -> Tensor:
        return maker.planes(maker.cache, maker.planner.rows_shown(self.cache, drawn.rows), drawn.warp)

    def masks(self, drawn: Drawn[Warp | None], masks: Masks) -> NDArray[np.bool_]:
        return move_masks(masks.take(drawn.rows), drawn.warp)

    def boxes(self, drawn: Drawn[Warp | None], boxes: Boxes) -> list[Target]:
        return move_boxes(boxes.take(drawn.rows), boxes.classes(drawn.rows), drawn.warp, self.cache.recipe.shape)


def move_masks(masks: NDArray[np.bool_], warp: Warp | None) -> NDArray[np.bool_]:
    return masks if warp is None else warp.move_masks(masks)


def move_boxes(
    boxes: list[NDArray], classes: list[Rows], warp: Warp | None, shape: tuple[int, ...], **more: list[Rows]
) -> list[Target]:
    """Each sample's target. `more` has further numbers for each box, by name."""
    if warp is not None:  # first to what the crop shows, since a rotation brings no more than that into view
        boxes = [
            np.clip(own, np.tile(crop[:2], 2), np.tile(crop[2:], 2))
            for own, crop in zip(boxes, warp.boxes, strict=True)
        ]
    shown = [(own[:, 2] > own[:, 0]) & (own[:, 3] > own[:, 1]) for own in boxes]
    if warp is not None:
        boxes = list(warp.move_boxes(boxes))
    return [
        clipped(
            own,
            classes[i],
            warp.size if warp else shape,
            shown[i],
            **{name: values[i] for name, values in more.items()},
        )
        for i, own in enumerate(boxes)
    ]


def clipped(
    boxes: NDArray, classes: Rows, size: tuple[int, ...], shown: NDArray[np.bool_] | bool = True, **more: Rows
) -> Target:
    """A target of boxes in 2D or 3D, clipped to an image of `size`, without those that have left it."""
    boxes = boxes.clip(0, np.tile(size[::-1], 2)).astype(np.float32)
    kept = shown & (boxes[:, len(size) :] - boxes[:, : len(size)] > _SLIVER).all(axis=1)
    columns = {"boxes": boxes, "labels": classes + 1, **more}  # class 0 is torchvision's background
    return {name: values[kept] for name, values in columns.items()}


def members_of(owners: Rows, rows: Rows) -> list[Rows]:
    """The rows of each unit, in the order in which they are given."""
    order = np.argsort(owners, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(owners[order])) + 1)


def boxes_of_several(rows: list[Rows], boxes: Boxes, warp: Warp | None, shape: tuple[int, ...]) -> list[Target]:
    """For samples of several images, each of which shows a line of rows. A box's "image" counts those lines."""
    found: list[NDArray] = []
    classes = []
    images = []
    for lines in rows:
        own = boxes.take(lines.ravel())
        found.append(np.concatenate(own))
        classes.append(np.concatenate(boxes.classes(lines.ravel())))
        images.append(np.repeat(np.arange(lines.size) // lines.shape[1], list(map(len, own))))
    return move_boxes(found, classes, warp, shape, image=images)
