"""What sampling returns."""

from typing import Any, NamedTuple

import numpy as np
import torch

from dicomprep.engine.planes import to_words, upload


class ReplayBatch(NamedTuple):
    """Tensors that begin with (B,), or with (B, length) for sequences. All are the caller's own.

    The target of Q-learning is always `reward + discount * value(next_obs)`.
    """

    obs: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor  #: the discounted sum over the k steps taken
    next_obs: torch.Tensor  #: after those k steps
    discount: torch.Tensor  #: gamma ** k, or 0 after a terminal step
    terminated: torch.Tensor
    weight: torch.Tensor  #: (B,) importance weights; all 1 when sampling is uniform
    #: (B,) on the CPU, for `update_priorities`: how many transitions were added before
    index: torch.Tensor  # type: ignore[assignment]
    mask: torch.Tensor  #: False past a sequence's end, where all else is 0
    extras: dict[str, torch.Tensor]  #: as added with the first step
    last_extras: dict[str, torch.Tensor]  #: as added with the last of the k steps, which led to `next_obs`


def as_sequences(steps: ReplayBatch, mask: np.ndarray) -> ReplayBatch:
    """Fold a batch of single steps into the (B, length) of `mask`, with zeros where that is False."""
    unused = upload(np.flatnonzero(~mask), steps.obs.device)

    def fold(tensor: torch.Tensor) -> torch.Tensor:
        to_words(tensor).index_fill_(0, unused, 0)
        return tensor.unflatten(0, mask.shape)

    changes: dict[str, Any] = {"index": steps.index[:: mask.shape[1]].clone()}
    for name in ("obs", "action", "reward", "next_obs", "discount", "terminated", "mask"):
        changes[name] = fold(getattr(steps, name))
    for name in ("extras", "last_extras"):
        changes[name] = {key: fold(tensor) for key, tensor in getattr(steps, name).items()}
    return steps._replace(**changes)
