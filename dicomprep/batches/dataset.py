"""A cache as a dataset for torch's own DataLoader."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import RowError, SettingError
from dicomprep.labels.selection import Annotation, select

Item = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class CacheDataset(torch.utils.data.Dataset):
    """A cache as a dataset for torch's `DataLoader`. Its items are planes as tensors, or (plane, label) pairs.

    Workers map the same shards, so they share one copy.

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
        self._length = len(selected)
        self._rows = None if np.array_equal(selected, np.arange(self._length)) else selected  # keeps pickles small

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        places = np.asarray(indices)
        if places.ndim != 1 or places.dtype.kind not in "iu":
            raise SettingError(
                f"A dataset's items are numbered one by one, not as {indices!r}. For a subset, use rows=."
            )
        if (outside := (places >= self._length) | (places < -self._length)).any():
            raise RowError(f"Item {places[outside][0]} is outside the dataset, which has {self._length:,}.")
        places = places % self._length
        rows = places if self._rows is None else self._rows[places]
        images = self.transform.gather(self.cache, rows) if self.transform else torch.from_numpy(self.cache.take(rows))
        if self._labels is None:
            return list(images)
        return list(zip(images, torch.from_numpy(self._labels[places]), strict=True))
