"""What the buffer needs of any store of observations."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.planner import Planner
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.engine.renderer import Output, Renderer
from dicomprep.engine.transfer import CPU, Parcel
from dicomprep.replay.saving import Reader, Writer

#: An observation that `accept` has checked.
Obs = TypeVar("Obs")


class Store(ABC, Generic[Obs]):
    """Keeps observations by the ring's frame numbers, and renders them. Without a transform, it gives integers."""

    def __init__(self, transform: BatchTransform | None, device: torch.device | None) -> None:
        self.transform = transform
        self._device = device or CPU
        self._renderer = transform.renderer if transform else Renderer()

    @property
    def planner(self) -> Planner:
        return self.transform.planner if self.transform else Planner()

    @property
    def augments(self) -> bool:
        transform = self.transform
        return transform is not None and transform.augment is not None and transform.training

    @property
    def output(self) -> Output:
        return self.transform.output if self.transform else Output(self._device)

    @abstractmethod
    def accept(self, obs: object, name: str, like: Obs | None = None) -> Obs:
        """Check an observation, and change nothing. `like` is one that is yet to be written."""

    @abstractmethod
    def make_room(self, frames: int, example: Obs) -> None: ...

    @abstractmethod
    def write(self, frame: int, obs: Obs) -> None: ...

    @abstractmethod
    def equals(self, frame: int, obs: Obs) -> bool: ...

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Warp | None:
        """A random warp for `count` samples, or None if nothing is augmented."""

    @abstractmethod
    def render(self, frames: NDArray[np.int64], warp: Warp | None, parcel: Parcel | None) -> Tensor:
        """A batch in which each sample shows one line of the (B, K) frames, as channels."""

    @abstractmethod
    def observe(self, earlier: NDArray[np.int64], obs: Obs, repeats: int) -> Tensor:
        """One unaugmented sample of the frames `earlier`, and then of `obs`, which is not stored, `repeats` times."""

    @abstractmethod
    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        """`held` says of each frame whether it is in use."""

    @abstractmethod
    def restore(self, reader: Reader, frames: int) -> None: ...

    def describe(self, frames: NDArray[np.int64]) -> NDArray[np.float32] | None:
        """The views of (B,) frames as numbers, or None if the observations are no views."""
        return None

    @property
    def stages(self) -> bool:
        """Whether it pays to call `stage`."""
        return False

    def stage(self, frames: NDArray[np.int64]) -> None:
        """Get ready to render frames that will probably be asked for next."""
