"""`dp.Groups`: samples of several images, such as a study, a series, or the four views of a mammography."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
from torch import Tensor

from dicomprep.arrays import Int64s, Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.mask_source import MaskSource
from dicomprep.batches.samplers import (
    DetectionTarget,
    Sample,
    Sampled,
    Samples,
    boxes_of_several,
    draw_warp,
    masks_of_several,
    padded_images,
    padded_rows,
    plane_images,
)
from dicomprep.batches.warp import Warp
from dicomprep.cache.levels import group_numbers, members_of
from dicomprep.cache.parquet import INDEX, SERIES_DAY_SINCE, booleans
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import Record
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.text import count, printable

SlotValue = str | int
_POSITION = "position"
_TIMING = ("study_date", "series_day", "acquired", "instance_number", "frame", "checksum")


@dataclass(frozen=True)
class Groups(Sample):
    """Each sample is all rows of one patient that share their values in some index columns.

    Images are (B, N, C, H, W), where N is the size of the batch's largest group, or the number of slots. A missing
    image is zeros, and has -1 in `rows`, so `batch.rows >= 0` is the mask. One warp serves all images of a sample.

    Args:
        by: The column, such as "study_uid" or "series_uid"; or several, such as ("study_uid", "laterality").
        order: Columns by which a group's images are sorted. Otherwise, and for "position", the slices of a stack come
            in spatial order, and other images by row.
        slots: In place of `order`, a fixed place for each kind of image: by column, the values that have one. There is
            a slot for each combination, and the last column changes fastest. A list of values shares a slot, as in
            [["PA", "AP"], "LL"]. Of several images for one slot, the last one acquired counts. An image that fits no
            slot is left out.

    Examples:
        >>> batch = next(iter(dp.Loader(ct, sample=dp.Groups("study_uid"))))
        >>> is_image = batch.rows >= 0
        >>> is_image.sum(dim=1)
        tensor([12])
        >>> views = dp.Groups("study_uid", slots={"view_position": [["PA", "AP"], "LL"]})
        >>> next(iter(dp.Loader(cache, 2, sample=views))).rows.tolist()
        [[0, -1], [1, -1]]
    """

    by: str | Sequence[str] = "study_uid"
    order: Sequence[str] = ()
    _: KW_ONLY
    slots: Mapping[str, Sequence[SlotValue | Sequence[SlotValue]]] | None = None

    def __post_init__(self) -> None:
        if not _is_list_of(self.columns, str) or not self.columns or not _is_list_of(self.order, str):
            raise SettingError(f"by must name one index column or several, and order be a list of them, not {self}.")
        vars(self).update(by=self.by if isinstance(self.by, str) else tuple(self.by), order=tuple(self.order))
        if self.slots is None:
            return
        if self.order:
            raise SettingError("slots give each image its place, so they take no order.")
        is_dict = isinstance(self.slots, Mapping) and bool(self.slots)
        if not is_dict or not all(_is_list_of(values, object) and values for values in self.slots.values()):
            raise SettingError(f"slots must look like {{'view_position': ['CC', 'MLO']}}, not {self.slots!r}.")
        self._places()

    @property
    def columns(self) -> Sequence[str]:
        """The columns of `by`."""
        return (self.by,) if isinstance(self.by, str) else self.by

    @property
    def tags(self) -> list[str]:
        """The DICOM keywords among the columns that it reads, which an ingest has to add to the index."""
        return [name for name in (*self.columns, *self.order, *(self.slots or ())) if name not in INDEX.names]

    @property
    def slot_count(self) -> int | None:
        """How many slots a sample has, if it has any."""
        return math.prod(map(len, self.slots.values())) if self.slots else None

    def _places(self) -> dict[str, dict[str, int]]:
        """For each column of the slots, the place of each value."""
        places: dict[str, dict[str, int]] = {}
        for column, values in (self.slots or {}).items():
            places[column] = {}
            for place, alike in enumerate(values):
                for value in alike if isinstance(alike, list | tuple) else [alike]:
                    if places[column].setdefault(_plain(value), place) != place:
                        raise SettingError(f"The {column} {value!r} has two slots.")
        return places

    def slot_of(self, cache: Cache, rows: Rows) -> Int64s:
        """The slot of each of some rows, or -1 if it fits none."""
        slots = np.zeros(len(rows), np.int64)
        fits = np.ones(len(rows), bool)
        for column, places in self._places().items():
            values = cache.columns(column)[0].take(rows).to_pylist()
            found = np.array([places.get(_plain(value), -1) for value in values], np.int64)
            slots = slots * (max(places.values()) + 1) + found
            fits &= found >= 0
        return np.where(fits, slots, -1)

    def bind(self, cache: Cache, rows: Rows, masks: list[Masks | LabelMap]) -> Samples:
        rows = self._sorted(cache, self._fitting(cache, np.unique(rows)))
        owners = group_numbers(cache, rows, self.columns)
        if (owners < 0).any():
            raise DicomprepError(
                f"Row {rows[owners < 0][0]} has no {' or no '.join(self.columns)} to group it by. "
                "Leave it out with rows=."
            )
        if not self.slot_count:
            return _GroupSamples(cache, rows, owners, members_of(owners, rows), pads=True)
        table = np.full((owners.max() + 1, self.slot_count), -1)
        slots = self.slot_of(cache, rows)
        _check_repeats(cache, rows, owners * self.slot_count + slots)
        timings = list(map(_timing, cache.columns(*_TIMING).take(rows).to_pylist()))
        for place in sorted(range(len(rows)), key=timings.__getitem__):
            table[owners[place], slots[place]] = rows[place]
        return _GroupSamples(cache, rows, owners, list(table), pads=False)

    def _fitting(self, cache: Cache, rows: Rows) -> Rows:
        """The rows that fit a slot. It warns of the others, and raises if none is left."""
        misfits = rows[self.slot_of(cache, rows) < 0]
        if not misfits.size:
            return rows
        (record,) = cache.columns(*self.slots or ()).take(misfits[:1]).to_pylist()
        example = printable(f"such as row {misfits[0]} with {record}")
        if len(misfits) == len(rows):
            raise SettingError(f"No image fits a slot, {example}.")
        warnings.warn(f"Left out {count(len(misfits), 'image')} without a slot, {example}.", stacklevel=5)
        return np.setdiff1d(rows, misfits)

    def _sorted(self, cache: Cache, rows: Rows) -> Rows:
        """Some rising rows, by `order` and then in spatial order."""
        rows = _in_spatial_order(cache, rows)
        if not self.order:
            return rows
        table = cache.columns(*self.order).take(rows)
        ranks = pa.array(np.arange(len(rows)))
        keys = {name: ranks if name == _POSITION else table[name] for name in self.order}
        if lists := [name for name, key in keys.items() if pa.types.is_list(key.type)]:
            raise SettingError(f"The column {lists[0]} holds lists, so images can't be sorted by it.")
        keyed = pa.table(keys | {"row": rows})
        return keyed.sort_by([(name, "ascending") for name in keys])["row"].to_numpy()  # Arrow's sort is stable


def _is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _plain(value: object) -> str:
    """A value of the index or of a slot, so that case doesn't count, and 1.0 is 1."""
    return f"{value:g}" if isinstance(value, float) else "" if value is None else str(value).strip().upper()


def _check_repeats(cache: Cache, rows: Rows, places: Int64s) -> None:
    """Refuse rows that compete for a place if the index can't tell which was acquired last."""
    is_repeated = np.bincount(places)[places] > 1
    if (undated := rows[is_repeated & cache.read_before(SERIES_DAY_SINCE)[rows]]).size:
        raise DicomprepError(
            f"Row {undated.min()} shares its slot with another image, and an earlier release read it without the date "
            "of its series. Run its ingest again with --renew, or choose one image for each slot with rows=."
        )


def _timing(record: Record) -> tuple:
    """A key that sorts images by when they were acquired. Where headers don't say, their numbers decide.

    The pixels' checksum comes last, since it is the same in every copy and in any order of the files.
    """
    day = (record["study_date"] or date.min) - date.min + timedelta(days=record["series_day"] or 0)
    moment = day + timedelta(seconds=record["acquired"] or 0)
    number = -math.inf if record["instance_number"] is None else record["instance_number"]
    return moment, record["acquired"] is not None, number, record["frame"], record["checksum"]


def _in_spatial_order(cache: Cache, rows: Rows) -> Rows:
    """Some rising rows, among which the slices of each stack are brought together at its first row, and sorted."""
    is_placed = booleans(cache.columns(_POSITION)[0].is_valid())[rows]
    if not is_placed.any():
        return rows
    index = cache.stack_index
    _, firsts, stacks = np.unique(index.number[rows], return_index=True, return_inverse=True)
    return rows[np.lexsort((index.place[rows], np.where(is_placed, rows[firsts][stacks], rows)))]


class _GroupSamples(Samples[Warp | None]):
    channel_axis = 2
    image_axis = 1

    def __init__(self, cache: Cache, rows: Rows, owners: Rows, groups: list[Rows], pads: bool) -> None:
        super().__init__(cache, rows, owners)
        self._groups = groups
        self.pads = pads

    def draw(self, samples: Rows, maker: BatchMaker, rng: np.random.Generator, training: bool) -> Sampled[Warp | None]:
        rows = padded_rows([self._groups[sample] for sample in samples])
        return Sampled(rows, draw_warp(maker, len(samples), self.cache.recipe.shape, rng))

    def images(self, drawn: Sampled[Warp | None], maker: BatchMaker, cache: Cache) -> Tensor:
        present = drawn.rows >= 0
        warp = drawn.warp and drawn.warp.take(present.nonzero()[0])
        images = plane_images(maker, cache, maker.rows_shown(cache, drawn.rows[present]), cache.recipe, warp)
        return padded_images(images, present)

    def masks(self, drawn: Sampled[Warp | None], maker: BatchMaker, source: MaskSource) -> Tensor:
        return masks_of_several(drawn.rows[..., None], drawn.warp, maker, source)

    def boxes(self, drawn: Sampled[Warp | None], boxes: Boxes) -> list[DetectionTarget]:
        return boxes_of_several(drawn.rows[..., None], boxes, drawn.warp, self.cache.recipe.shape)
