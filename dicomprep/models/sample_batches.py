"""The batches that a prediction runs on."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dicomprep.arrays import Int64s, Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.loader import Loader
from dicomprep.batches.samplers import Slices
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache
from dicomprep.checks import whole
from dicomprep.errors import DicomprepError
from dicomprep.models.obstacles import Units
from dicomprep.models.running import placing_of

_USUAL_IMAGES = 32  # in a batch


class SampleBatch(NamedTuple):
    """Some samples that have equally many images."""

    images: Tensor
    present: Tensor | None  #: (B, N), for samples of several images
    rows: Rows  #: (B,), or (B, N) with -1 for an empty slot
    numbers: Int64s  #: of the samples


class SampleBatches:
    """The samples of some rows, just as a training loader makes them in evaluation, but never padded at their end.

    So a sample's outputs don't depend on the others in its batch.

    Attributes:
        owners: The sample of each of the rows.
    """

    def __init__(
        self,
        cache: Cache,
        rows: Rows,
        transform: BatchTransform,
        sample: Slices | Groups | None,
        levels: list[Units],
        network: nn.Module,
        batch_size: int | None,
    ) -> None:
        """`levels` are those of `usable_rows`. By default a batch has as many samples as have about 32 images."""
        fixed = sample.n if isinstance(sample, Slices) else sample.slot_count if sample else 1
        largest = fixed or np.bincount(levels[0].numbers[rows]).max()
        device, dtype = placing_of(network, transform)
        if dtype != transform.dtype:
            transform = copy.deepcopy(transform).to(dtype)
        batch_size = max(_USUAL_IMAGES // largest, 1) if batch_size is None else whole("batch_size", batch_size)
        ahead = 2 if len(rows) > batch_size else 0
        self._loader = Loader(
            cache,
            batch_size,
            False,
            transform,
            device,
            rows=rows,
            sample=sample,
            train=False,
            world_size=1,
            prefetch=ahead,
        )
        self._samples = self._loader.samples
        self._of_rows = np.full(len(cache), -1)
        for some in (self._samples.rows, rows):
            self._of_rows[some] = self._samples.sample_of(some)
        self.owners = self._of_rows[rows]

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[SampleBatch]:
        done = 0
        for batch in self._loader:
            rows = batch.rows.numpy()
            done += len(rows)
            if self._samples.image_axis is None:
                yield SampleBatch(batch.images, None, rows, self._of_rows[rows])
                continue
            sizes = (rows >= 0).sum(axis=1) if self._samples.pads else np.full(len(rows), rows.shape[1])
            for size in np.unique(sizes).tolist():
                (places,) = np.nonzero(sizes == size)
                images = batch.images if len(places) == len(rows) else batch.images[torch.from_numpy(places)]
                shown = rows[places, :size]
                present = torch.from_numpy(shown >= 0).to(images.device)
                images = images.narrow(self._samples.image_axis, 0, size)
                images = images if size == rows.shape[1] else images.contiguous()
                yield SampleBatch(images, present, shown, self._of_rows[shown.max(axis=1)])
        if done != len(self._samples):
            raise DicomprepError(f"Rows were erased from {self._loader.cache.path} while it was being read. Try again.")
