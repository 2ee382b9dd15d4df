"""A TorchRL transform that renders views or rows when its buffers are sampled."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs.transforms import Transform

from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.errors import SettingError
from dicomprep.recipe import parse_view_size
from dicomprep.replay.views import are_erased, render_vectors
from dicomprep.space.boxes import as_floats
from dicomprep.space.volume_views import POSE


class RenderViews(Transform):
    """Adds model input to each sampled batch of a TorchRL buffer, whose storage then holds no pixel.

    One draw of augmentation serves all keys of a sample, and all its steps if the batch has a second axis. TorchRL's
    storage keeps the steps of a patient who is erased. Their pixels are all zeros, and the key "erased" marks them.

    Args:
        cache: The `Cache` or `Resident` that the views point into.
        transform: Makes the model input.
        size: At which views are shown: (H, W), or (D, H, W) for volume views. By default, the planes' size.
        in_keys: Where the observations are: integer rows, or floats of a `ViewSpace` or a `VolumeViewSpace`. An axis
            between the batch's and the last holds history, which becomes channels.
        out_keys: Where their images go.
        box_key: For integer rows, the name of the entry beside each that holds its box; by default the whole plane.
        same_for: Samples with one value under this key, such as the steps of a `SliceSampler`'s episode, share a draw.

    Examples:
        >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> from tensordict import TensorDict
        >>> render = RenderViews(cache, dp.BatchTransform(), size=64)
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), transform=render)
        >>> _ = buffer.extend(TensorDict({"view": [0, 1], "next": {"view": [1, 2]}}, [2]))
        >>> buffer.sample(4)["pixels"].shape
        torch.Size([4, 3, 64, 64])
    """

    def __init__(
        self,
        cache: Cache | PathLike,
        transform: BatchTransform,
        size: int | Sequence[int] | None = None,
        in_keys: Sequence[NestedKey] = ("view", ("next", "view")),
        out_keys: Sequence[NestedKey] = ("pixels", ("next", "pixels")),
        *,
        box_key: str | None = None,
        same_for: NestedKey | None = None,
    ) -> None:
        if not isinstance(transform, BatchTransform) or len(in_keys) != len(out_keys):
            raise SettingError("RenderViews needs a dp.BatchTransform, and as many out_keys as in_keys.")
        super().__init__(in_keys=list(in_keys), out_keys=list(out_keys))
        self.cache = as_cache(cache)
        self.batch_transform = transform
        self.size = self.cache.recipe.shape if size is None else parse_view_size(size)
        self.box_key = box_key
        self.same_for = same_for

    def train(self, mode: bool = True) -> Self:
        """Leave the mode of `transform` as it is. TorchRL's buffers call `eval`, which would end its augmentation."""
        self.training = mode
        return self

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Render a sampled batch."""
        batch = tuple(tensordict.batch_size)
        vectors = np.concatenate([self._vectors(tensordict, key) for key in self.in_keys])
        maker = self.batch_transform.maker()
        is_erased = are_erased(vectors[..., 0], self.cache, stacks=vectors.shape[-1] > POSE or bool(maker.slices))
        of_samples = np.asarray(is_erased.reshape(len(self.in_keys), *batch, -1).any(axis=(0, -1)))
        tensordict.set("erased", torch.from_numpy(of_samples))
        warp = None
        if maker.augment:
            draws = np.indices(batch or (1,))[0].ravel()
            if self.same_for is not None:
                draws = np.unique(as_floats(tensordict[self.same_for]).ravel(), return_inverse=True)[1]
            warp = self.batch_transform.draw(draws.max() + 1, self.size[-2:]).take(np.tile(draws, len(self.in_keys)))
        images = render_vectors(maker, self.cache, vectors, self.size, warp)
        for key, part in zip(self.out_keys, images.unsafe_chunk(len(self.in_keys)), strict=True):
            tensordict.set(key, part.view(*batch, *part.shape[1:]))
        return tensordict

    def _vectors(self, tensordict: TensorDictBase, key: NestedKey) -> np.ndarray:
        """The views under a key, as (samples, history, numbers)."""
        values = tensordict.get(key, None)
        if values is None:
            raise SettingError(f"The batch has no {key!r}. Say where the views are with in_keys=.")
        samples = max(tensordict.numel(), 1)
        if values.is_floating_point():
            return as_floats(values).reshape(samples, -1, values.shape[-1])
        rows = as_floats(values).reshape(samples, -1, 1)
        boxes = np.array([0, 0, *self.cache.recipe.shape[::-1]], np.float64)
        if self.box_key:
            beside = (self.box_key,) if isinstance(key, str) else (*key[:-1], self.box_key)
            boxes = as_floats(tensordict[beside]).reshape(samples, -1, 4)
        return np.concatenate([rows, np.broadcast_to(boxes, (*rows.shape[:2], 4))], axis=2)
