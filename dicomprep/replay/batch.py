"""A batch of transitions, and putting it together from the parts that a buffer has copied."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.warp import Warp
from dicomprep.engine.integers import as_int16
from dicomprep.engine.transfer import Upload
from dicomprep.replay.stores import Store


class ReplayBatch(NamedTuple):
    """A batch of transitions from a `ReplayBuffer`.

    Its tensors begin with (B,), or with (B, length) for sequences. All are the caller's own.

    Examples:
        >>> buffer = dp.ReplayBuffer(1000, dp.BatchTransform(), cache=cache, size=64, gamma=0.5)
        >>> for step in range(10):
        ...     buffer.add(dp.View(step), 0, 1.0, dp.View(step + 1), terminated=False)
        >>> batch = buffer.sample(2)
        >>> next_value = torch.full((2,), 4.0)  # a network would make it of batch.next_obs
        >>> batch.reward + batch.discount * next_value
        tensor([3., 3.])
    """

    obs: Tensor  #: the transform's output, or integers without one
    action: Tensor  #: shaped like the first that was added
    reward: Tensor  #: the discounted sum over the k steps taken
    next_obs: Tensor  #: after those k steps
    discount: Tensor  #: gamma ** k, or 0 after a terminal step
    terminated: Tensor  #: whether the last of those steps was terminal
    weight: Tensor  #: (B,) importance weights; all 1 when sampling is uniform
    #: (B,) on the CPU, for `update_priorities` and `take`: how many transitions were added before
    index: Tensor  # type: ignore[assignment]
    mask: Tensor  #: False where a sequence has no step, and all else is 0
    extras: dict[str, Tensor]  #: as added with the first step
    last_extras: dict[str, Tensor]  #: as added with the last of the k steps, which led to `next_obs`


class BatchParts(NamedTuple):
    """A copy of all that makes a batch but for its pixels. It needs no lock, so long as the ring holds its frames."""

    frames: NDArray[np.int64]  #: those of each `obs`, and then those of each `next_obs`
    warp: Warp | None
    index: NDArray[np.int64]  # type: ignore[assignment]
    steps: list[NDArray]  #: action, reward, discount and terminated
    weight: NDArray[np.float32]
    mask: NDArray[np.bool_]
    extras: dict[str, NDArray]
    last_extras: dict[str, NDArray]

    def as_sequences(self, burn_in: int, details: bool) -> "BatchParts":
        """Shape the values of single steps like `mask`, with zeros where there is no step."""
        mask = self.mask

        def fold(values: NDArray) -> NDArray:
            folded = values.reshape(*mask.shape, *values.shape[1:]).copy()
            folded[~mask] = 0
            return folded

        extras = {name: fold(values) for name, values in self.extras.items()}
        if details:
            extras["index"][~mask] = -1
        return self._replace(
            index=self.index.reshape(mask.shape)[:, burn_in].copy(),
            steps=[fold(values) for values in self.steps],
            extras=extras,
            last_extras={name: fold(values) for name, values in self.last_extras.items()},
        )

    def render(self, store: Store, maker: BatchMaker) -> ReplayBatch:
        """Render `obs` and `next_obs` together. All else travels to the device with the renderer's table."""
        frames, warp, index, steps, weights, present, extras, last_extras = self
        arrays = [*steps, weights, present, *extras.values(), *last_extras.values()]
        if present.ndim == 2:
            arrays.append(np.flatnonzero(np.tile(~present.ravel(), 2)))
        along = Upload(arrays)
        images = store.render(maker, frames, warp and warp.take(np.tile(np.arange(len(warp)), 2)), along)
        action, reward, discount, terminated, weight, mask, *rest = along.receive(images.device)
        if present.ndim == 2:
            as_int16(images).index_fill_(0, rest.pop(), 0)
            images = images.unflatten(0, (-1, present.shape[1]))
        obs, next_obs = images.unsafe_split_with_sizes([len(index)] * 2)  # these don't share a version counter
        first = dict(zip(extras, rest, strict=False)) if rest else {}
        last = dict(zip(last_extras, rest[len(first) :], strict=True)) if rest else {}
        return ReplayBatch(
            obs, action, reward, next_obs, discount, terminated, weight, torch.from_numpy(index), mask, first, last
        )
