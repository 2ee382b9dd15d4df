"""What sampling returns."""

from typing import NamedTuple

from torch import Tensor


class ReplayBatch(NamedTuple):
    """A batch of transitions from a `ReplayBuffer`.

    Its tensors begin with (B,), or with (B, length) for sequences. All are the caller's own.

    Examples:
        >>> batch = buffer.sample(32)
        >>> target = batch.reward + batch.discount * value(batch.next_obs)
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
