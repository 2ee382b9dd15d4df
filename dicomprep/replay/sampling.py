"""Drawing transitions, and making a batch of them."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dicomprep.batches.warp import Warp
from dicomprep.engine.transfer import Parcel
from dicomprep.engine.words import to_words
from dicomprep.errors import DicomprepError, SettingError, whole, within
from dicomprep.replay.batch import ReplayBatch
from dicomprep.replay.fields import ACTION
from dicomprep.replay.ring import NONE
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.stores.base import Store
from dicomprep.replay.transitions import REWARD, Transitions


class Request(NamedTuple):
    count: int  # type: ignore[assignment]
    beta: float | None = None
    length: int | None = None  #: of sequences; None for single steps
    burn_in: int = 0


class Draw(NamedTuple):
    slots: NDArray[np.int64]  #: (B,); or (B, steps) for sequences, with NONE where there is no step
    weights: NDArray[np.float32]
    warp: Warp | None = None
    burn_in: int = 0


class Picked(NamedTuple):
    """A copy of all that makes a batch but for its pixels. It needs the lock no more, so long as `frames` are held."""

    frames: NDArray[np.int64]  #: those of each `obs`, and then those of each `next_obs`
    warp: Warp | None
    index: NDArray[np.int64]  # type: ignore[assignment]
    core: list[NDArray]  #: action, reward, discount, terminated, weight and mask
    extras: dict[str, NDArray]
    last_extras: dict[str, NDArray]


class Sampler:
    """Draws slots and warps from one generator, and follows the slots for `n_step` steps."""

    def __init__(self, n_step: int, gamma: float, seeds: list[int]) -> None:
        self.n_step = whole("n_step", n_step)
        self.gamma = within("gamma", gamma, 0, 1)
        self._rng = np.random.default_rng(seeds or None)

    def draw(self, held: Transitions, request: Request) -> Draw:
        held.check_links()
        slots, weights = _draw_slots(held, request, self._rng)
        # One warp serves a sample's history, its next_obs and its whole sequence, so they stay in register.
        return Draw(slots, weights, held.store.draw(request.count, self._rng), request.burn_in)

    def stage_next(self, held: Transitions, request: Request) -> None:
        """Tell the store what the same request would draw now. The steps added meanwhile mostly show the same rows."""
        slots = _draw_slots(held, request, copy.deepcopy(self._rng))[0]
        held.store.stage(held.ring.follow(slots[slots != NONE], self.n_step, self.gamma).frames)

    def pick(self, held: Transitions, draw: Draw, details: bool) -> Picked:
        """Copy what a batch needs, and hold its frames in the ring. The caller releases them."""
        slots, weights, warp, burn_in = draw
        mask = slots != NONE
        if slots.ndim == 2:
            slots = np.where(mask, slots, slots[:, burn_in, None]).ravel()
            warp = warp and warp.take(np.arange(len(mask)).repeat(mask.shape[1]))
        frames, last, reward, discount, terminated, index = held.ring.follow(slots, self.n_step, self.gamma)
        if held.cleared:
            index += held.cleared
        extras = {}
        last_extras = {}
        for name, array in held.fields.arrays.items():
            if name == REWARD and held.agents:
                reward = held.ring.discounted_sums(array, slots, self.n_step, self.gamma)
            elif name != ACTION:
                extras[name] = array[slots]
                last_extras[name] = array[last]
        if details:
            extras |= _details(held.store, frames, warp, index, extras)
        if held.agents:  # shaped like the rewards, so that one formula gives the targets
            discount = discount[:, None].repeat(held.agents, axis=1)
            terminated = terminated[:, None].repeat(held.agents, axis=1)
        steps = [held.fields.arrays[ACTION][slots], reward, discount, terminated]
        if mask.ndim == 2:
            steps = [_fold(values, mask) for values in steps]
            extras = {name: _fold(values, mask) for name, values in extras.items()}
            last_extras = {name: _fold(values, mask) for name, values in last_extras.items()}
            index = index.reshape(mask.shape)[:, burn_in].copy()
            if details:
                extras["index"][~mask] = -1
        if warp is not None:
            warp = warp.take(np.tile(np.arange(len(warp)), 2))
        held.ring.hold(frames)
        return Picked(frames, warp, index, [*steps, weights, mask], extras, last_extras)

    def save(self, writer: Writer) -> None:
        writer.settings.update(n_step=self.n_step, gamma=self.gamma)
        writer.state["rng"] = self._rng.bit_generator.state

    def restore(self, reader: Reader) -> None:
        self._rng.bit_generator.state = reader.state["rng"]


def _draw_slots(
    held: Transitions, request: Request, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    count, beta, length, burn_in = request
    if not held.ring.added:
        raise DicomprepError("Can't sample from an empty buffer. Add a transition first.")
    if held.priorities:
        beta = held.priorities.beta if beta is None else within("beta", beta, 0, 1)
    if length:
        starts, weights = held.sequences.starts(length).draw(count, rng, beta or 0.0)
        return held.sequences.chains(starts, length, burn_in), weights
    if held.priorities:
        return held.priorities.tree.draw(count, rng, beta or 0.0)
    return rng.integers(len(held.ring), size=count), np.ones(count, np.float32)


def _details(
    store: Store, frames: NDArray[np.int64], warp: Warp | None, index: NDArray[np.int64], extras: dict[str, NDArray]
) -> dict[str, NDArray]:
    found: dict[str, NDArray] = {
        "index": index.copy(),
        "flips": warp.flips if warp else np.zeros((len(index), 2), bool),
    }
    if (views := store.describe(frames[:, -1])) is not None:
        found["view"], found["next_view"] = np.split(views, 2)
    if taken := found.keys() & extras.keys():
        raise SettingError(f"details=True adds the extra {taken.pop()!r}, but the buffer has one of that name.")
    return found


def _fold(values: NDArray, mask: NDArray[np.bool_]) -> NDArray:
    """Shape the values of single steps as sequences, with zeros where there is no step."""
    folded = values.reshape(*mask.shape, *values.shape[1:]).copy()
    folded[~mask] = 0
    return folded


def make_batch(store: Store, picked: Picked) -> ReplayBatch:
    """Render `obs` and `next_obs` together. All else travels to the device with the renderer's table."""
    frames, warp, index, core, extras, last_extras = picked
    sequences = core[-1].shape if core[-1].ndim == 2 else None
    arrays = [*core, *extras.values(), *last_extras.values()] if extras else core
    if sequences:
        arrays = [*arrays, np.flatnonzero(np.tile(~core[-1].ravel(), 2))]
    parcel = Parcel(arrays)
    images = store.render(frames, warp, parcel)
    action, reward, discount, terminated, weight, mask, *rest = parcel.receive(images.device)
    if sequences:
        to_words(images).index_fill_(0, rest.pop(), 0)
        images = images.unflatten(0, (-1, sequences[1]))
    obs, next_obs = images.unsafe_split_with_sizes([len(index)] * 2)  # these don't share a version counter
    first = dict(zip(extras, rest, strict=False)) if rest else {}
    last = dict(zip(last_extras, rest[len(first) :], strict=True)) if rest else {}
    return ReplayBatch(
        obs, action, reward, next_obs, discount, terminated, weight, torch.from_numpy(index), mask, first, last
    )
