"""The interface of a buffer's observation store, which `PlaneStore` and `ViewStore` implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.transform import BatchTransform, maker_of
from dicomprep.batches.warp import Warp
from dicomprep.engine.devices import CPU
from dicomprep.engine.renderer import OutError, describe
from dicomprep.engine.transfer import DeviceUpload
from dicomprep.errors import SettingError
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.steps import Column, Info
from dicomprep.replay.views import View
from dicomprep.space.volume_views import VolumeView

#: Numbers of frames. -1 stands for none.
Frames = NDArray[np.int64]
#: Checked observations, one for each environment, as `write` takes them. Only planes may be a tensor, on a GPU.
Checked = Any


class Store(ABC):
    """Keeps observations by the ring's frame numbers, and renders them. Without a transform, it gives integers.

    Every method takes the observations of any number of environments at once. With several agents a frame has one more
    axis, first, and each agent's observation is a sample of its own.
    """

    def __init__(self, transform: BatchTransform | None, device: torch.device | None, agents: int | None) -> None:
        self.transform = transform
        self.agents = agents
        self._device = device or CPU
        self._integers = maker_of(None, self._device)

    def maker(self) -> BatchMaker:
        """The `BatchMaker` for the transform's present settings."""
        return self._integers if self.transform is None else self.transform.maker()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The height and width at which the transform sees an observation."""

    # Adding

    @abstractmethod
    def accept(self, column: Column, name: str, envs: range | None = None, like: Checked = None) -> Checked:
        """Check some observations.

        Args:
            column: The observations.
            name: What an error calls them.
            envs: Their environments, if each has one.
            like: Checked ones that are yet to be written, and whose kind these must have.
        """

    def accept_early(self, column: Column, name: str, envs: range, like: Checked = None) -> Checked:
        """Run those checks of `accept` that need not wait for a GPU."""
        return column

    def on_host(self, obs: Checked) -> NDArray:
        """Checked observations as an array. This waits for a GPU that they are on."""
        return obs

    def last_observations(self, finals: Info) -> Column:
        """Choose between a vector environment's final observations and its final views, by what the store keeps."""
        return finals["obs"]

    @abstractmethod
    def make_room(self, frames: int, example: Checked) -> None:
        """Have room for so many frames, or raise."""

    @abstractmethod
    def write(self, frames: Frames, obs: Checked) -> None:
        """Store each observation in its frame, if it has one."""

    @abstractmethod
    def equals(self, frames: Frames, obs: Checked) -> NDArray[np.bool_]:
        """For each observation, whether its frame holds it."""

    # Showing

    @abstractmethod
    def render(
        self, maker: BatchMaker, frames: Frames, warp: Warp | None, along: DeviceUpload | None, out: Tensor | None
    ) -> Tensor:
        """A batch in which each agent's sample shows one line of the (B, K) frames, as channels."""

    @abstractmethod
    def _render_with(self, maker: BatchMaker, frames: Frames | None, obs: Checked, out: Tensor | None) -> Tensor:
        """The samples of `observe`, with the agents among them."""

    def observe(self, frames: Frames | None, obs: Checked, out: Tensor | None) -> Tensor:
        """A policy's input, which is never augmented.

        Args:
            frames: (N, K): the history of each environment, or -1 throughout where its observation stands for all.
                None shows each observation alone.
            obs: One checked observation for each environment.
            out: A tensor to fill instead of a new one.
        """
        images = self._render_with(self.maker(), frames, obs, None if out is None else self.as_samples(out, len(obs)))
        return self.by_agent(images) if out is None else out

    def stays_on_gpu(self, obs: Checked) -> bool:
        """Whether some observations are planes on a GPU, whose history is then kept there by the next two methods."""
        return False

    def copy_frames(self, frames: Frames, device: torch.device) -> Tensor:
        """A copy of some frames on a device, each shaped as it was added, with uint16 as int16."""
        raise NotImplementedError

    def observe_histories(self, histories: Tensor, out: Tensor | None) -> Tensor:
        """As `observe`, given the (N, K, ...) frames of each environment's history."""
        raise NotImplementedError

    def by_agent(self, images: Tensor) -> Tensor:
        """Split the agents from the samples."""
        return images.unflatten(0, (-1, self.agents)) if self.agents else images

    def as_samples(self, out: object, *axes: int) -> Tensor:
        """A tensor to fill, with its leading `axes` and that of the agents merged into one of samples."""
        axes = (*axes, self.agents) if self.agents else axes
        if isinstance(out, Tensor) and out.ndim > len(axes) and out.shape[: len(axes)] == axes:
            samples = out.flatten(0, len(axes) - 1)
            if samples.data_ptr() == out.data_ptr():  # or it is a copy
                return samples
        raise OutError(f"out must be a contiguous tensor whose shape begins with {axes}, not {describe(out)}.")

    def details(self, frames: Frames) -> dict[str, NDArray]:
        """The extras that `details=True` adds for the frames of a batch."""
        return {}

    #: Whether pixels come to the device batch by batch, so that `stage` should be told of the next one.
    stages = False

    def stage(self, frames: Frames) -> None:
        """Begin to bring the pixels that some frames show to the device."""
        raise NotImplementedError

    # Erasing and saving

    #: Given what some frames hold, says which show an erased row. None where frames point into no cache.
    are_erased: Callable[[NDArray], NDArray[np.bool_]] | None = None

    @abstractmethod
    def stored(self, frames: Frames) -> NDArray:
        """A copy of what (N,) frames hold."""

    @abstractmethod
    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        """Write the frames to a buffer's file. `held` says of each whether it is in use."""

    @abstractmethod
    def restore(self, reader: Reader, frames: int) -> None:
        """Read so many frames from a buffer's file."""

    def _check_agents(self, obs: object, name: str) -> None:
        if isinstance(obs, View | VolumeView) or not isinstance(obs, Sized) or len(obs) != self.agents:
            raise SettingError(f"{name} must be a list with one observation for each of the {self.agents} agents.")

    def _for_each_agent(self, warp: Warp) -> Warp:
        return warp.take(np.arange(len(warp)).repeat(self.agents)) if self.agents else warp
