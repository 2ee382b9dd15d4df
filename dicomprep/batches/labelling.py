"""The labels of a loader's batches: classes and numbers, masks and boxes, alone or by name."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.mask_source import MaskSource
from dicomprep.batches.samplers import RowSamples, Sampled, Samples
from dicomprep.batches.transform import maker_of
from dicomprep.engine.devices import CPU
from dicomprep.engine.transfer import upload_by_dtype
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.base import Annotation, Annotations, values_of
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.labels import ImageLabels
from dicomprep.labels.masks.storage import LabelMap, Masks

#: A batch's labels: a tensor, a list of detection targets, or a dict of those.
BatchLabels = Any


def by_name(labels: Annotations | None) -> dict[str | None, Annotation]:
    """A loader's labels as a dict, in which None names those that were given alone."""
    if isinstance(labels, Mapping):
        return dict(labels.items())
    return {} if labels is None else {None: labels}


def refuse_masks(name: str, values: Any, plane: tuple[int, int]) -> None:
    """Raise for an array that lies on the planes, with channels first or last, since it wouldn't move with them."""
    if plane in pairwise(np.shape(values)[1:]):
        raise SettingError(
            f"{name} looks like masks. To move it with the images, pass it through dp.join_masks to a dp.Loader. "
            "For a map of floats on planes, index it by batch.rows, and move it with batch.warp.move_masks."
        )


class Labelling:
    """Makes the labels of some samples. With a device to keep them on, masks are copied there once."""

    def __init__(self, labels: Annotations | None, samples: Samples, keep_on: torch.device | None = None) -> None:
        self._samples = samples
        self._named = isinstance(labels, Mapping)
        self._parts: dict[str | None, MaskSource | Boxes | ImageLabels | NDArray] = {}
        for name, part in by_name(labels).items():
            if isinstance(part, Masks | LabelMap | Boxes):
                needed = samples.needed(maker_of(None, CPU))
                if (lacking := np.setdiff1d(needed, part.rows)).size:
                    raise DicomprepError(
                        f"Row {lacking[0]} was never annotated. Keep to the rows of the masks or boxes, and for "
                        "patches and slabs to stacks that are annotated throughout."
                    )
                self._parts[name] = part if isinstance(part, Boxes) else MaskSource(part, needed, keep_on)
            elif isinstance(part, ImageLabels) and not isinstance(samples, RowSamples):
                if samples.image_axis is None:
                    raise SettingError("A patch has no single images to label. Use dp.Groups or dp.Slices.")
                part[samples.rows]  # raises now for a row without a label, and not in the middle of an epoch
                self._parts[name] = part
            else:
                if self._named:
                    refuse_masks(f"labels[{name!r}]", getattr(part, "values", part), samples.cache.recipe.shape)
                values = values_of(samples.cache, samples.rows, part)
                if not isinstance(samples, RowSamples):
                    refuse_masks("labels", values, samples.cache.recipe.shape)
                self._parts[name] = per_sample(samples, values)

    @property
    def values(self) -> list[NDArray]:
        """The per-sample values of each kind of label other than masks and boxes."""
        return [part for part in self._parts.values() if isinstance(part, np.ndarray)]

    def check_moving(self, maker: BatchMaker) -> None:
        """Raise if the maker moves the images, and a plain array that lies on them would stay behind."""
        plane = self._samples.cache.recipe.shape
        for values in self.values if maker.moves(plane) else ():
            refuse_masks("labels", values, plane)

    def batch(self, numbers: Rows, drawn: Sampled, maker: BatchMaker) -> tuple[BatchLabels, list[Tensor]]:
        """The labels of some samples on the maker's device, and all the tensors in them."""
        masks: dict[str | None, Tensor] = {}
        found: dict[str | None, Any] = {}  # these go to the device together
        arrays = []
        for name, part in self._parts.items():
            if isinstance(part, MaskSource):
                masks[name] = self._samples.masks(drawn, maker, part)
            elif isinstance(part, Boxes):
                found[name] = targets = self._samples.boxes(drawn, part)
                arrays += [array for target in targets for array in target.values()]
            else:
                found[name] = part.padded(drawn.rows) if isinstance(part, ImageLabels) else part[numbers]
                arrays.append(found[name])
        tensors = upload_by_dtype(arrays, maker.output.device)
        arrived = iter(tensors)
        labels = {name: masks[name] if name in masks else _replace(found[name], arrived) for name in self._parts}
        return labels if self._named else labels.get(None), [*tensors, *masks.values()]


def _replace(part: NDArray | list[dict[str, NDArray]], tensors: Iterator[Tensor]) -> BatchLabels:
    return [{name: next(tensors) for name in target} for target in part] if isinstance(part, list) else next(tensors)


def per_sample(samples: Samples, values: NDArray) -> NDArray:
    """Reduce one value per row to one value per sample. Raises if the rows of a sample differ."""
    firsts = np.unique(samples.owners, return_index=True)[1]
    shared = values[firsts][samples.owners]
    differs = ((values != shared) & ~(np.isnan(values) & np.isnan(shared))).reshape(len(values), -1).any(axis=1)
    if differs.any():
        place = differs.argmax()
        raise DicomprepError(
            f"Rows {samples.rows[firsts[samples.owners[place]]]} and {samples.rows[place]} are in one sample, but "
            "their weights or labels differ. Join labels at the sample's level, as with on='series_uid'; or for one "
            "on each image, pass labels.per_image(). Masks go through dp.join_masks."
        )
    return values[firsts][samples.units]
