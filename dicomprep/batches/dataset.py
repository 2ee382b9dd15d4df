"""A cache as a dataset for torch's own DataLoader."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike, NDArray
from torch.utils.data._utils.collate import default_collate_fn_map  # as the docs of `default_collate` name it

from dicomprep.batches.labelling import refuse_masks
from dicomprep.batches.transform import BatchTransform, check_transform, maker_of
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU
from dicomprep.errors import DicomprepError, ErasedError, RowError, SettingError
from dicomprep.labels.base import Annotation, select

DatasetItem = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass
class AllErased:
    """A placeholder for a batch whose items were all erased. torch's default `collate_fn` makes empty tensors of it."""

    empty: torch.Tensor | list[torch.Tensor]

    def __getitem__(self, part: int) -> NoReturn:
        raise ErasedError("All items of this batch were erased, and only torch's own collate_fn can do without any.")


default_collate_fn_map[AllErased] = lambda batch, **_: batch[0].empty


class CacheDataset(torch.utils.data.Dataset):
    """A cache as a dataset for torch's `DataLoader`. Its items are planes as tensors, or (plane, label) pairs.

    Workers map the same shards, so they share one copy. Items keep their numbers when rows are erased, since samplers
    and subsets hold those. A `DataLoader`'s batches then come without the erased items, and one may be empty.

    Args:
        cache: A `Cache`, or its folder.
        transform: It is fastest to leave this out, and apply it to each batch in the main process. One with `slices`
            must be given here, since it needs the cache.
        labels: From `join_labels`, or an array with an entry for each row of the cache.
        rows: A subset; by default the labelled rows, or all.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> loader = torch.utils.data.DataLoader(dp.CacheDataset(cache, labels=labels), 8)
        >>> planes, targets = next(iter(loader))
        >>> dp.BatchTransform()(planes).shape
        torch.Size([8, 3, 224, 224])
    """

    def __init__(
        self,
        cache: Cache | PathLike,
        transform: BatchTransform | None = None,
        *,
        labels: Annotation | None = None,
        rows: ArrayLike | None = None,
    ) -> None:
        self.cache = as_cache(cache)
        self.transform = check_transform(transform)
        selected, self._labels = select(self.cache, rows, labels)
        if transform and maker_of(transform, CPU, True).moves(self.cache.recipe.shape):
            refuse_masks("labels", self._labels, self.cache.recipe.shape)
        self._length = len(selected)
        self._rows = None if np.array_equal(selected, np.arange(self._length)) else selected  # keeps pickles small
        self._images_hash = self._hash_of_images()
        self._checked = self.cache.version_tag  # a refresh, or a pickle that a worker opens, gives another

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> DatasetItem:
        places, rows = self._find([index])
        if self._are_lost(rows, lately=True).any():
            raise ErasedError(f"Item {index} shows a row that was erased. Make the dataset again.")
        return self._items(places, rows)[0]

    def __iter__(self) -> Iterator[DatasetItem]:
        places, rows = self._find(range(self._length))
        return map(self.__getitem__, places[~self._are_lost(rows, lately=False)].tolist())

    def __getitems__(self, indices: Sequence[int]) -> list[DatasetItem] | list[AllErased]:
        places, rows = self._find(indices)
        is_erased = self._are_lost(rows, lately=True)
        if not is_erased.any():
            return self._items(places, rows)
        warnings.warn(
            f"Rows were erased from {self.cache.path}, so some batches are short, or empty. Make the dataset again.",
            stacklevel=2,
        )
        places = places[~is_erased]
        rows = rows[~is_erased]
        if places.size:
            return self._items(places, rows)
        images = self._images(rows)
        return [AllErased(images if self._labels is None else [images, torch.from_numpy(self._labels[places])])]

    def _hash_of_images(self) -> int | None:
        rows = np.arange(self._length) if self._rows is None else self._rows
        return xxhash.xxh3_64_intdigest(self.cache.lineage[rows].tobytes()) if rows.max() < len(self.cache) else None

    def _are_lost(self, rows: NDArray[np.int64], lately: bool) -> NDArray[np.bool_]:
        """Which of some rows may no longer be shown. Raises if the cache is another than the labels were made for."""
        cache = self.cache
        if self._checked is not cache.version_tag:
            if self._hash_of_images() != self._images_hash:
                raise DicomprepError(f"{cache.path} was replaced: it holds other images now. Make the dataset again.")
            self._checked = cache.version_tag
        shows_neighbours = bool(self.transform and self.transform.slices)
        return cache.is_erased(rows, shows_neighbours, lately=lately) | ~cache.has_pixels(rows)

    def _find(self, indices: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The checked numbers of some items, and their rows."""
        places = np.asarray(indices)
        if places.ndim != 1 or places.dtype.kind not in "iu":
            raise SettingError(
                f"A dataset's items are numbered one by one, not as {indices!r}. For a subset, use rows=."
            )
        if (outside := (places >= self._length) | (places < -self._length)).any():
            raise RowError(f"Item {places[outside][0]} is outside the dataset, which has {self._length:,}.")
        places = places % self._length
        return places, places if self._rows is None else self._rows[places]

    def _images(self, rows: NDArray[np.int64]) -> torch.Tensor:
        return self.transform.gather(self.cache, rows) if self.transform else torch.from_numpy(self.cache.take(rows))

    def _items(self, places: NDArray[np.int64], rows: NDArray[np.int64]) -> list[DatasetItem]:
        images = self._images(rows)
        if self._labels is None:
            return list(images)
        return list(zip(images, torch.from_numpy(self._labels[places]), strict=True))
