"""A buffer's store of observations that are planes, which it copies."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.arrays import Pixels
from dicomprep.batches.maker import USUAL_STD, BatchMaker, channel_tones
from dicomprep.batches.transform import BatchTransform, refuse_colour_picture
from dicomprep.batches.warp import Warp
from dicomprep.engine.devices import CPU
from dicomprep.engine.integers import as_int16, as_uint16
from dicomprep.engine.sources import ArraySource, Integers, PlaneSource, as_integers, in_order
from dicomprep.engine.transfer import DeviceUpload, gather, move
from dicomprep.errors import SettingError
from dicomprep.pixels.planes import Planes
from dicomprep.replay.plane_pool import FilePool, PlanePool
from dicomprep.replay.ring import NONE
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.shrinking import Shrinker
from dicomprep.replay.steps import Column, is_array, named
from dicomprep.replay.stores import Frames, Store
from dicomprep.replay.views import View
from dicomprep.space.volume_views import VolumeView

_CHUNK_BYTES = 16 << 20
_RAW_BITS = 12  # uint16 planes that stay within these bits look like a scanner's raw values

#: The shape of one agent's observation, and the bytes in a pixel.
FrameForm = tuple[tuple[int, ...], int]


class PlaneStore(Store):
    """Observations that are planes. The first that is added fixes the shape, (H, W) or (C, H, W), and the dtype.

    With a `size`, planes of any height and width are resized to that as they come.
    """

    def __init__(
        self,
        capacity: int,
        size: tuple[int, int] | None,
        transform: BatchTransform | None,
        device: torch.device | None,
        agents: int | None,
        directory: Path | None,
    ) -> None:
        if transform and transform.slices:
            raise SettingError("The transform's slices need a cache to look in. Store views, or (C, H, W) planes.")
        super().__init__(transform, device, agents)
        self._capacity = capacity
        self._directory = directory
        self._shrinker = Shrinker(size) if size else None
        self._form: FrameForm | None = None
        self._usual: tuple[tuple[int, ...], np.dtype] | None = None  # of a frame that needs no more checks
        self._may_be_raw = bool(transform and not transform.windows and min(transform.std) > USUAL_STD)
        self.pool: PlanePool

    def __str__(self) -> str:
        return f"planes of {self._form[0]} uint{8 * self._form[1]}" if self._form else "planes"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pool.shape[1:]

    def expect(self, shape: Sequence[int], dtype: str) -> None:
        """Make room now for observations of this form, or raise."""
        example = np.zeros((1, self.agents, *shape) if self.agents else (1, *shape), dtype)
        self.make_room(1, self.accept(example, "shape and dtype"))

    def accept(self, column: Any, name: str, envs: range | None = None, like: Integers | None = None) -> Integers:
        if (
            type(column) is list
            and len(column) == 1
            and type(column[0]) is np.ndarray
            and not column[0].dtype.hasobject
        ):
            column = column[0][None]
        if type(column) is np.ndarray and self._usual == (column.shape[1:], column.dtype) and column.flags.c_contiguous:
            return column
        if is_array(column):
            return self._check(as_integers(column, name), name, envs, like)
        checked: list[Integers] = []
        for place, obs in enumerate(column):
            subject = named(name, place, len(column))
            frame = self._as_frame(obs, subject)[None]
            checked.append(self._check(frame, subject, envs and envs[place : place + 1], like))
            like = checked[0]
        return _joined(checked)

    def accept_early(self, column: Column, name: str, envs: range, like: Integers | None = None) -> Column:
        return self.accept(column, name, envs, like)

    def on_host(self, obs: Integers) -> Pixels:
        return _on_host(obs)

    def stays_on_gpu(self, obs: Integers) -> bool:
        return isinstance(obs, Tensor)

    def _as_frame(self, obs: Any, name: str) -> Integers:
        """One environment's observation as one array."""
        if not self.agents:
            return _as_planes(obs, name)
        self._check_agents(obs, name)
        parts = [_as_planes(part, name)[None] for part in obs]
        if len({(*part.shape, part.itemsize) for part in parts}) > 1:
            raise SettingError(f"The agents' observations in {name} differ in shape or dtype.")
        return _joined(parts)

    def _form_of(self, frames: Integers) -> FrameForm:
        return tuple(frames.shape[2:] if self.agents else frames.shape[1:]), frames.itemsize

    def _check(self, frames: Integers, name: str, envs: range | None, like: Integers | None) -> Integers:
        if isinstance(frames, Tensor) and frames.is_cpu:
            frames = frames.numpy()
        if self.agents:
            self._check_agents(frames[0] if frames.ndim > 1 else None, name)
        expected = self._form or (None if like is None else self._form_of(like))
        shape, itemsize = self._form_of(frames)
        if expected is None or self._shrinker:
            self._check_form(shape, itemsize, name)
        if self._shrinker:
            refuse_colour_picture(shape, "planes (C, H, W)", "picture.transpose(2, 0, 1)")
            if len(shape) == 3 and shape[2] == 1 < shape[1]:
                raise SettingError(f"{name} has shape {shape}, with its channel last. Pass frame[..., 0].")
            frames = self._shrinker(frames, envs)
        if expected not in (None, self._form_of(frames)):
            raise SettingError(
                f"{name} has shape {shape} and dtype uint{8 * itemsize}, but the buffer's "
                f"observations have shape {expected[0]} and dtype uint{8 * expected[1]}."
            )
        return frames

    def _check_form(self, shape: tuple[int, ...], itemsize: int, name: str) -> None:
        if len(shape) not in (2, 3) or 0 in shape:
            raise SettingError(f"{name} must have shape (H, W) or (C, H, W), not {shape}.")
        if transform := self.transform:
            channel_tones(transform.mean, transform.std, transform.windows, transform.units, itemsize)
            if len(shape) == 3 and shape[0] not in (1, len(transform.mean)):
                raise SettingError(
                    f"{name} has shape {shape}, but the transform takes (C, H, W) with "
                    f"{' or '.join(map(str, sorted({1, len(transform.mean)})))} for C."
                )

    def make_room(self, frames: int, example: Integers) -> None:
        if self._form is None:
            height, width = example.shape[-2:]
            layout = self._capacity, (math.prod(example.shape[1:-2]), height, width), example.itemsize
            pool = FilePool(*layout, self._directory) if self._directory else PlanePool(*layout, self._device)
            pool.make_room(frames)
            self.pool = pool
            self._form = self._form_of(example)
            self._usual = tuple(example.shape[1:]), np.dtype(f"u{example.itemsize}")
        if frames > self.pool.room:
            self.pool.make_room(frames)
        if self._may_be_raw:
            self._check_scale(_on_host(example))

    def _check_scale(self, pixels: Pixels) -> None:
        """Warn if the first uint16 observations that aren't black look like raw 10- or 12-bit values."""
        brightest = int(pixels.max())
        self._may_be_raw = brightest == 0
        if pixels.itemsize == 2 and 0 < brightest < 1 << _RAW_BITS:
            warnings.warn(
                f"The first uint16 observation reaches only {brightest}, and the transform takes 65535 as white, so it "
                "will be nearly black. If these are raw 10- or 12-bit values, scale them up, or use dp.preprocess.",
                stacklevel=2,
            )

    def write(self, frames: Frames, obs: Integers) -> None:
        self.pool.write(frames, _on_host(obs))

    def equals(self, frames: Frames, obs: Integers) -> NDArray[np.bool_]:
        return self.pool.equals(frames, _on_host(obs)) if self._form else np.zeros(len(frames), bool)

    def render(
        self,
        maker: BatchMaker,
        frames: Frames,
        warp: Warp | None,
        along: DeviceUpload | None,
        out: Tensor | None,
        source: PlaneSource | None = None,
    ) -> Tensor:
        assert self._form is not None
        stream = self.pool.turns.wait(to_write=False)
        try:
            return self._render(maker, source or self.pool, frames, self._form, warp, along, out)
        finally:
            self.pool.turns.done(stream, wrote=False)

    def _render_with(self, maker: BatchMaker, frames: Frames | None, obs: Integers, out: Tensor | None) -> Tensor:
        if frames is None:
            return self._render(maker, ArraySource(obs), in_order(len(obs), 1), self._form_of(obs), None, None, out)
        begins = np.flatnonzero(frames[:, 0] == NONE)
        if len(begins) == len(obs):
            repeated = begins[:, None].repeat(frames.shape[1], axis=1)
            return self._render(maker, ArraySource(obs), repeated, self._form_of(obs), None, None, out)
        if not begins.size:
            return self.render(maker, frames, None, None, out)
        frames = frames.copy()
        frames[begins] = self.pool.room + np.arange(len(begins))[:, None]
        return self.render(maker, frames, None, None, out, _PoolAndMore(self.pool, _on_host(obs)[begins]))

    def observe_histories(self, histories: Tensor, out: Tensor | None) -> Tensor:
        count, history = histories.shape[:2]
        samples = None if out is None else self.as_samples(out, count)
        form = self._form_of(histories[0])
        images = self._render(self.maker(), ArraySource(histories), in_order(count, history), form, None, None, samples)
        return self.by_agent(images) if out is None else out

    def _render(
        self,
        maker: BatchMaker,
        source: PlaneSource,
        frames: Frames,
        form: FrameForm,
        warp: Warp | None,
        along: DeviceUpload | None,
        out: Tensor | None,
    ) -> Tensor:
        """Render frames as a batch. Within a frame, the planes are ordered by agent and then by channel."""
        *channels, height, width = form[0]
        history = frames.shape[1]
        planes = frames
        if self.agents or channels:
            within = np.arange((self.agents or 1) * math.prod(channels)).reshape(self.agents or 1, 1, -1)
            planes = (frames[:, None, :, None] * within.size + within).reshape(len(frames) * len(within), -1)
        if maker.integers and not channels and history == 1:  # then they come as they were added, without a channel
            planes = planes[:, 0]
        if warp is not None:
            warp = self._for_each_agent(warp)
        return maker.planes(source, planes, ((height, width), form[1]), warp, history=history, out=out, along=along)

    def copy_frames(self, frames: Frames, device: torch.device) -> Tensor:
        assert self._usual is not None
        count = self.pool.shape[0]
        planes = self.pool.locate(frames.reshape(-1, 1) * count + np.arange(count))
        stream = self.pool.turns.wait(to_write=False)
        try:
            return gather(planes, device).view(*frames.shape, *self._usual[0])
        finally:
            self.pool.turns.done(stream, wrote=False)

    def stored(self, frames: Frames) -> NDArray:
        return self.copy_frames(frames, CPU).numpy()

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        if self._shrinker:
            writer.settings["size"] = self._shrinker.size
        if self._form:
            shape, itemsize = self._form
            dtype = np.dtype(f"uint{8 * itemsize}")
            writer.settings.update(shape=shape, dtype=dtype.name)
            writer.put_chunks("planes", dtype, (len(held) * (self.agents or 1), *shape), self._chunks(len(held)))

    def _chunks(self, frames: int) -> Iterator[NDArray]:
        step = max(1, _CHUNK_BYTES // self.pool.frame_bytes)
        for start in range(0, frames, step):
            yield self.stored(np.arange(start, min(start + step, frames)))

    def restore(self, reader: Reader, frames: int) -> None:
        if not frames:
            return
        self._may_be_raw = False
        saved = zip(*[reader.get_each("planes")] * (self.agents or 1), strict=True)
        for frame, planes in zip(range(frames), saved, strict=True):
            obs = self.accept([planes if self.agents else planes[0]], "A saved plane")
            self.make_room(frame + 1, obs)
            self.write(np.array([frame]), obs)


class _PoolAndMore:
    """A plane source for a pool's frames plus some unstored frames, which are numbered after the pool's capacity."""

    def __init__(self, pool: PlanePool, more: Pixels) -> None:
        self._pool = pool
        self._first = pool.room * pool.shape[0]
        self._more = move(ArraySource(more).locate(in_order(len(more), pool.shape[0])), pool.device)

    def locate(self, numbers: NDArray[np.int64]) -> Planes:
        is_more = numbers >= self._first
        planes = self._pool.locate(np.where(is_more, 0, numbers))
        planes.addresses[is_more] = self._more.addresses.ravel()[numbers[is_more] - self._first]
        return planes._replace(memory=[*planes.memory, *self._more.memory])


def _as_planes(obs: Any, name: str) -> Integers:
    if obs is None:
        raise SettingError(f"{name} is None. After an episode's end, begin the next with a reset.")
    if isinstance(obs, View | VolumeView):
        raise SettingError(f"{name} is a {type(obs).__name__}, which needs ReplayBuffer(..., cache=cache).")
    return as_integers(obs, name)


def _joined(parts: list[Any]) -> Integers:
    """Concatenate arrays or tensors along their first axis. The result stays on a GPU if all parts are there."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Tensor) and part.device == parts[0].device for part in parts):
        return as_uint16(torch.cat([as_int16(part) for part in parts]))
    return np.concatenate([_on_host(part) for part in parts])


def _on_host(pixels: Integers) -> Pixels:
    return pixels if isinstance(pixels, np.ndarray) else as_uint16(as_int16(pixels).cpu()).numpy()
