"""Samples of all images that share a value, such as the four mammograms of a study."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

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
from dicomprep.cache.identity import patients
from dicomprep.cache.reader import Cache
from dicomprep.engine.transfer import upload
from dicomprep.engine.words import from_words, to_words
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.boxes.store import Boxes
from dicomprep.labels.masks.store import Masks


@dataclass(frozen=True)
class Groups(Sample):
    """Each sample is all rows of one patient that share a value of an index column.

    Images are (B, N, C, H, W), where N is the size of the batch's largest group. Smaller ones are padded with zeros,
    and with -1 in `rows`, so `batch.rows >= 0` is the mask. One warp serves all images of a sample.

    Args:
        by: The column, such as "study_uid" or "patient_id".
        order: Columns by which a group's images are sorted, such as ("laterality", "view_position"); else by row.

    Examples:
        >>> for batch in dp.Loader(cache, 8, transform=transform, labels=labels, sample=dp.Groups("study_uid")):
        ...     mask = batch.rows >= 0
    """

    by: str = "study_uid"
    order: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.by, str) or not isinstance(self.order, tuple | list):
            raise SettingError(f"by must name one index column, and order be a list of them, not {self}.")

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks]) -> Samples:
        rows = np.unique(rows)
        if self.order:
            table = cache.columns("row", *self.order).take(rows)
            rows = table.sort_by([(name, "ascending") for name in (*self.order, "row")])["row"].to_numpy()
        values = cache.columns(self.by)[0].take(rows).to_pylist()
        people = np.array(patients(cache), object)[rows]
        if None in values:
            raise DicomprepError(
                f"Row {rows[values.index(None)]} has no {self.by} to group it by. Leave it out with rows=."
            )
        numbers: dict[object, int] = {}
        owners = [numbers.setdefault(key, len(numbers)) for key in zip(people, map(repr, values), strict=True)]
        return _GroupSamples(cache, rows, np.array(owners))


class _GroupSamples(Samples[Warp | None]):
    def __init__(self, cache: Cache, rows: Rows, owners: Rows) -> None:
        super().__init__(cache, rows, owners)
        self._groups = members_of(owners, rows)

    def draw(self, samples: Rows, maker: Maker, rng: np.random.Generator) -> Drawn[Warp | None]:
        groups = [self._groups[sample] for sample in samples]
        rows = np.full((len(groups), max(map(len, groups))), -1)
        for line, group in zip(rows, groups, strict=True):
            line[: len(group)] = group
        return Drawn(rows, maker.draw(len(groups), self.cache.recipe.shape, rng))

    def images(self, drawn: Drawn[Warp | None], maker: Maker) -> Tensor:
        present = drawn.rows >= 0
        warp = drawn.warp and drawn.warp.take(present.nonzero()[0])
        images = to_words(maker.planes(maker.cache, maker.planner.rows_shown(self.cache, drawn.rows[present]), warp))
        if not present.all():
            (places,) = upload([np.flatnonzero(present)], images.device)
            images = images.new_zeros(present.size, *images.shape[1:]).index_copy_(0, places, images)
        return from_words(images).unflatten(0, present.shape)

    def masks(self, drawn: Drawn[Warp | None], masks: Masks) -> NDArray[np.bool_]:
        present = drawn.rows >= 0
        padded = np.zeros((*present.shape, len(masks.names), *masks.shape), bool)
        padded[present] = masks.take(drawn.rows[present])
        return move_masks(padded, drawn.warp)

    def boxes(self, drawn: Drawn[Warp | None], boxes: Boxes) -> list[Target]:
        rows = [line[line >= 0, None] for line in drawn.rows]
        return boxes_of_several(rows, boxes, drawn.warp, self.cache.recipe.shape)
