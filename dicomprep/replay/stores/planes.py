"""Observations that are planes, of which the buffer keeps a copy."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.planner import USUAL_STD
from dicomprep.batches.tones import channel_tones
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.engine.sources import ArraySource, Integers, PlaneSource, as_integers, in_order
from dicomprep.engine.transfer import CPU, Parcel, gather
from dicomprep.engine.words import from_words, to_words
from dicomprep.errors import SettingError
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.stores.base import Store
from dicomprep.replay.stores.pools import FilePool, Pixels, Pool
from dicomprep.replay.stores.rendering import fan
from dicomprep.replay.views import View
from dicomprep.space.views import VolumeView

_CHUNK_BYTES = 16 << 20
_RAW_BITS = 12  # uint16 planes that stay within these bits look like a scanner's raw values


class PlaneStore(Store[Integers]):
    """The first observation that is added fixes the shape, (H, W) or (C, H, W), and the dtype."""

    def __init__(
        self, capacity: int, transform: BatchTransform | None, device: torch.device | None, directory: Path | None
    ) -> None:
        if transform and transform.slices:
            raise SettingError("The transform's slices need a cache to look in. Store views, or (C, H, W) planes.")
        super().__init__(transform, device)
        self._capacity = capacity
        self._directory = directory
        self._form: tuple[tuple[int, ...], int] | None = None  # the shape, and the bytes in a pixel
        self._usual: tuple[tuple[int, ...], np.dtype] | None = None  # the same, of an array that needs no more checks
        self._may_be_raw = bool(transform and not transform.windows and min(transform.std) > USUAL_STD)
        self.pool: Pool

    def __str__(self) -> str:
        return f"planes of {self._form[0]} uint{8 * self._form[1]}" if self._form else "planes"

    def accept(self, obs: object, name: str, like: Integers | None = None) -> Integers:
        if type(obs) is np.ndarray and self._is_usual(obs):
            return obs
        if isinstance(obs, View | VolumeView):
            raise SettingError(f"{name} is a {type(obs).__name__}, which needs ReplayBuffer(..., cache=cache).")
        pixels = as_integers(obs, name)  # type: ignore[arg-type]
        expected = self._form or (None if like is None else (like.shape, like.itemsize))
        if expected is None:
            self._check_first(tuple(pixels.shape), pixels.itemsize, name)
        elif (pixels.shape, pixels.itemsize) != expected:
            raise SettingError(
                f"{name} has shape {tuple(pixels.shape)} and dtype uint{8 * pixels.itemsize}, but the buffer's "
                f"observations have shape {tuple(expected[0])} and dtype uint{8 * expected[1]}."
            )
        return pixels

    def _is_usual(self, obs: NDArray) -> bool:
        return self._usual == (obs.shape, obs.dtype) and obs.flags.c_contiguous

    def _check_first(self, shape: tuple[int, ...], itemsize: int, name: str) -> None:
        if len(shape) not in (2, 3) or 0 in shape:
            raise SettingError(f"{name} must have shape (H, W) or (C, H, W), not {shape}.")
        if transform := self.transform:
            channel_tones(transform.mean, transform.std, transform.planner.windows, itemsize)
            if len(shape) == 3 and shape[0] not in (1, len(transform.mean)):
                raise SettingError(
                    f"{name} has shape {shape}, but the transform takes (C, H, W) with "
                    f"1 or {len(transform.mean)} channels."
                )

    def make_room(self, frames: int, example: Integers) -> None:
        if self._form is None:
            layout = self._capacity, (1, *example.shape)[-3:], example.itemsize
            pool = FilePool(*layout, self._directory) if self._directory else Pool(*layout, self._device)
            pool.make_room(frames)
            self.pool = pool
            self._form = tuple(example.shape), example.itemsize
            self._usual = tuple(example.shape), np.dtype(f"u{example.itemsize}")
        self.pool.make_room(frames)
        if self._may_be_raw:
            self._check_scale(_on_host(example))

    def _check_scale(self, pixels: Pixels) -> None:
        """Look at the first observation that isn't black."""
        brightest = int(pixels.max())
        self._may_be_raw = brightest == 0
        if pixels.itemsize == 2 and 0 < brightest < 1 << _RAW_BITS:
            warnings.warn(
                f"The first uint16 observation reaches only {brightest}, and the transform takes 65535 as white, so it "
                "will be nearly black. If these are raw 10- or 12-bit values, scale them up, or use dp.preprocess.",
                stacklevel=2,
            )

    def write(self, frame: int, obs: Integers) -> None:
        self.pool.write(frame, _on_host(obs))

    def equals(self, frame: int, obs: Integers) -> bool:
        return self.pool.equals(frame, _on_host(obs))

    def draw(self, count: int, rng: np.random.Generator) -> Warp | None:
        return self.planner.draw(count, self.pool.shape[1:], None, rng) if self.augments else None

    def render(self, frames: NDArray[np.int64], warp: Warp | None, parcel: Parcel | None) -> Tensor:
        assert self._form is not None
        return self.pool.read(partial(self._render, self.pool, self.pool.numbers(frames), *self._form, warp, parcel))

    def observe(self, earlier: NDArray[np.int64], obs: Integers, repeats: int) -> Tensor:
        planes = np.tile(np.arange((1, *obs.shape)[-3]), (1, repeats))
        if not earlier.size:
            return self._render(ArraySource(obs), planes, tuple(obs.shape), obs.itemsize)
        newest = gather(ArraySource(obs).locate(planes), self._device).view(repeats, *obs.shape)
        return self.show(torch.cat([self.words(earlier, self._device), newest]))

    def words(self, frames: NDArray[np.int64], device: torch.device) -> Tensor:
        """A copy of (K,) frames on a device, each shaped as it was added."""
        assert self._form is not None
        planes = self.pool.locate(self.pool.numbers(frames[None]))
        return self.pool.read(partial(gather, planes, device)).view(-1, *self._form[0])

    def show(self, words: Tensor) -> Tensor:
        """One unaugmented sample of K frames that are given as a tensor."""
        shape = tuple(words.shape[1:])
        return self._render(ArraySource(words), in_order(1, len(words) * (1, *shape)[-3]), shape, words.itemsize)

    def _render(
        self,
        source: PlaneSource,
        planes: NDArray[np.int64],
        shape: tuple[int, ...],
        itemsize: int,
        warp: Warp | None = None,
        parcel: Parcel | None = None,
    ) -> Tensor:
        """`shape` is that of one observation."""
        if self.transform is None:
            flat = len(shape) == 2 and planes.shape[1] == 1
            return from_words(gather(source.locate(planes.ravel() if flat else planes), self._device))
        planner = self.transform.planner
        per_frame = (1, *shape)[-3]
        channels = fan(planner, per_frame, planes.shape[1] // per_frame)
        plan = planner.plan(planes, (shape[-2], shape[-1]), itemsize, warp, channels)
        return self._renderer.render(source, plan, self.transform.output, None, parcel)

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        if self._form:
            shape, itemsize = self._form
            dtype = np.dtype(f"uint{8 * itemsize}")
            writer.settings.update(shape=shape, dtype=dtype.name)
            writer.put_chunks("planes", dtype, (len(held), *shape), self._chunks(len(held)))

    def _chunks(self, frames: int) -> Iterator[NDArray]:
        step = max(1, _CHUNK_BYTES // self.pool.frame_bytes)
        for start in range(0, frames, step):
            yield self.words(np.arange(start, min(start + step, frames)), CPU).numpy()

    def restore(self, reader: Reader, frames: int) -> None:
        if not frames:
            return
        self._may_be_raw = False
        for frame, plane in zip(range(frames), reader.get_each("planes"), strict=True):
            self.make_room(frame + 1, plane)
            self.write(frame, self.accept(plane, "A saved plane"))


def _on_host(pixels: Integers) -> Pixels:
    return pixels if isinstance(pixels, np.ndarray) else from_words(to_words(pixels).cpu()).numpy()
