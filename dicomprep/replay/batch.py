"""A batch of transitions, and assembling it in new tensors or in the reused tensors of an earlier batch."""

import math
import weakref
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.warp import Warp
from dicomprep.engine.integers import as_int16
from dicomprep.engine.renderer import OutError, check_out
from dicomprep.engine.transfer import Destination, DeviceUpload, form_of, upload
from dicomprep.errors import SettingError
from dicomprep.replay.stores import Store
from dicomprep.replay.transitions import Drawn

_SMALL_FIELDS = ("action", "reward", "discount", "terminated", "weight", "mask")
_traits = attrgetter("shape", "dtype", "requires_grad")
_ONE_TRUE = np.ones(1, bool)  # repeating these takes a third of the time of `np.ones`
_ONE_WEIGHT = np.ones(1, np.float32)


class ReplayBatch(NamedTuple):
    """A batch of transitions from a `ReplayBuffer`.

    Its tensors begin with (B,), or with (B, length) for sequences. All are the caller's own: no later call changes
    them, unless it is given the batch as `out`.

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


class Runs(NamedTuple):
    """The padding mask and the burn-in length of a batch of sequences."""

    mask: NDArray[np.bool_]  #: (B, steps): False where a sequence has no step
    burn_in: int


def add_details(drawn: Drawn, store: Store, warp: Warp | None) -> None:
    """Add the extras of `details=True`."""
    flips = warp.flips if warp else np.zeros((len(drawn.serials), 2), bool)
    details = {"index": drawn.serials.copy(), "flips": flips} | store.details(drawn.frames)
    if taken := details.keys() & drawn.extras.keys():
        raise SettingError(f"details=True adds the extra {taken.pop()!r}, but the buffer has one of that name.")
    drawn.extras.update(details)


def as_sequences(drawn: Drawn, runs: Runs, details: bool) -> Drawn:
    """Reshape per-step values to the (B, steps) of the sequence mask, with zeros where there is no step."""
    mask = runs.mask

    def fold(values: NDArray) -> NDArray:
        folded = values.reshape(*mask.shape, *values.shape[1:]).copy()
        folded[~mask] = 0
        return folded

    extras = {name: fold(values) for name, values in drawn.extras.items()}
    if details:
        extras["index"][~mask] = -1
    serials = drawn.serials.reshape(mask.shape)[:, runs.burn_in].copy()
    last_extras = {name: fold(values) for name, values in drawn.last_extras.items()}
    return Drawn(drawn.frames, serials, [fold(values) for values in drawn.steps], extras, last_extras)


def make_batch(
    store: Store,
    maker: BatchMaker,
    drawn: Drawn,
    weights: NDArray[np.float32] | None,
    warp: Warp | None,
    runs: Runs | None,
    out: ReplayBatch | None,
) -> ReplayBatch:
    """Build a batch. `obs` and `next_obs` are rendered together, and the rest is uploaded with the renderer's table."""
    frames, serials, steps, extras, last_extras = drawn
    count = serials.size
    present = runs.mask if runs else _ONE_TRUE.repeat(count)
    arrays = [*steps, _ONE_WEIGHT.repeat(count) if weights is None else weights, present]
    if extras:
        arrays += [*extras.values(), *last_extras.values()]
    device = maker.output.device
    if out is None:
        along = DeviceUpload(arrays)
        both = None
    else:
        refill = _refill_of(out, store, drawn, arrays, device)
        along = DeviceUpload(arrays, refill.small)
        both = refill.images
    if warp is not None:
        warp = warp.take(np.tile(np.arange(len(warp)), 2))
    images = store.render(maker, frames, warp, along, both)
    action, reward, discount, terminated, weight, mask, *rest = along.tensors or along.send(device)
    if store.agents:
        images = store.by_agent(images)
    if runs:
        (absent,) = upload([np.flatnonzero(np.tile(~present.ravel(), 2))], device)
        with torch.inference_mode():  # the only mode in which tensors of either mode may be written
            as_int16(images).index_fill_(0, absent, 0)
        images = images.unflatten(0, (-1, present.shape[1]))
    if out is not None:
        refill.index[...] = serials
        increment_version([out.obs, out.next_obs, out.index, action, reward, discount, terminated, weight, mask, *rest])
        return out
    obs, next_obs = images.unsafe_split_with_sizes([count, count])  # these don't share a version counter
    index = torch.from_numpy(serials)
    first = dict(zip(extras, rest, strict=False)) if rest else {}
    last = dict(zip(last_extras, rest[len(first) :], strict=True)) if rest else {}
    return ReplayBatch(obs, action, reward, next_obs, discount, terminated, weight, index, mask, first, last)


class _Refill(NamedTuple):
    """The tensors of an earlier batch, checked and ready to be overwritten with a new one."""

    state: tuple[object, ...]  #: all that was checked
    images: Tensor  #: its `obs` and `next_obs` as one tensor of samples
    small: Destination  #: the tensors that take the arrays
    index: NDArray[np.int64]  # type: ignore[assignment]


_refills: dict[int, _Refill] = {}  # by the id of a batch's `obs`, for as long as that lives


def _refill_of(out: ReplayBatch, store: Store, drawn: Drawn, arrays: list[NDArray], device: torch.device) -> _Refill:
    """Prepare an earlier batch to take `arrays` and their images. It is checked once, and again if it has changed."""
    if not isinstance(out, ReplayBatch):
        raise OutError(f"It is a {type(out).__name__}.")
    if (out.extras.keys(), out.last_extras.keys()) != (drawn.extras.keys(), drawn.last_extras.keys()):
        raise OutError(f"Its extras are {sorted(out.extras)}, and this batch's are {sorted(drawn.extras)}.")
    small: list[Any] = [out.action, out.reward, out.discount, out.terminated, out.weight, out.mask]
    small += [*map(out.extras.get, drawn.extras), *map(out.last_extras.get, drawn.last_extras)]
    tensors = out.obs, out.next_obs, out.index, *small
    try:
        addresses = [*map(Tensor.data_ptr, tensors)]
    except TypeError:
        raise OutError("One of its fields is no tensor.") from None
    state = addresses, [*map(_traits, tensors)], [*map(form_of, arrays)], device, store.agents
    refill = _refills.get(id(out.obs))
    if refill and refill.state == state:
        return refill
    names = [*_SMALL_FIELDS, *drawn.extras, *drawn.last_extras]
    for name, tensor, array in zip(names, small, arrays, strict=True):
        check_out(tensor, array.shape, _in_torch(array.dtype), device, f"Its {name}", channels_last=False)
    index = torch.from_numpy(drawn.serials)
    check_out(out.index, index.shape, index.dtype, index.device, "Its index")
    filled = [tensor.data_ptr() for tensor in (out.index, *small) if tensor.numel()]
    if len(set(filled)) < len(filled):
        raise OutError("Two of its fields are one tensor.")
    images = _both_observations(out, store, tuple(out.mask.shape)).detach()  # a view would keep `obs` alive
    if refill is None:
        weakref.finalize(out.obs, _refills.pop, id(out.obs), None)
    _refills[id(out.obs)] = _Refill(state, images, Destination(small), out.index.numpy())
    return _refills[id(out.obs)]


@cache
def _in_torch(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _both_observations(out: ReplayBatch, store: Store, axes: tuple[int, ...]) -> Tensor:
    """An earlier batch's `obs` and `next_obs`, which lie side by side, as one tensor of samples."""
    obs = store.as_samples(out.obs, *axes)
    next_obs = store.as_samples(out.next_obs, *axes)
    sample = math.prod(obs.shape[1:])
    are_halves = (
        (obs.shape, obs.dtype, obs.stride()) == (next_obs.shape, next_obs.dtype, next_obs.stride())
        and (len(obs) == 1 or obs.stride(0) == sample)
        and next_obs.data_ptr() == obs.data_ptr() + obs.nbytes
        and next_obs.untyped_storage().data_ptr() == obs.untyped_storage().data_ptr()
    )
    if not are_halves or obs.requires_grad or next_obs.requires_grad:
        raise OutError("Its obs and next_obs are not the very tensors that the buffer gave, or they need a gradient.")
    return obs.as_strided((2 * len(obs), *obs.shape[1:]), (sample, *obs.stride()[1:]))
