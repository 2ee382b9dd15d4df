"""Observations of several agents at once."""

from collections.abc import Sequence, Sized

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.batches.warp import Warp
from dicomprep.engine.transfer import Parcel
from dicomprep.engine.words import from_words, to_words
from dicomprep.errors import SettingError
from dicomprep.replay.saving import Reader, Writer
from dicomprep.replay.stores.base import Obs, Store
from dicomprep.replay.views import View
from dicomprep.space.views import VolumeView


class TeamStore(Store[Sequence[Obs]]):
    """Wraps a store, in which agent a's part of frame f is frame `f * agents + a`. Batches are (B, agents, ...)."""

    def __init__(self, store: Store[Obs], agents: int) -> None:
        super().__init__(store.transform, store.output.device)
        self._store = store
        self._agents = agents

    def __str__(self) -> str:
        return f"x {self._agents} {self._store}"

    def accept(self, obs: object, name: str, like: Sequence[Obs] | None = None) -> Sequence[Obs]:
        if isinstance(obs, View | VolumeView) or not isinstance(obs, Sized) or len(obs) != self._agents:
            raise SettingError(f"{name} must be a list with one observation for each of the {self._agents} agents.")
        checked: list[Obs] = []
        for own in obs:  # type: ignore[attr-defined]
            checked.append(self._store.accept(own, name, next(iter(like or checked), None)))
        return checked

    def make_room(self, frames: int, example: Sequence[Obs]) -> None:
        self._store.make_room(frames * self._agents, example[0])

    def write(self, frame: int, obs: Sequence[Obs]) -> None:
        for agent, own in enumerate(obs):
            self._store.write(frame * self._agents + agent, own)

    def equals(self, frame: int, obs: Sequence[Obs]) -> bool:
        return all(self._store.equals(frame * self._agents + agent, own) for agent, own in enumerate(obs))

    def draw(self, count: int, rng: np.random.Generator) -> Warp | None:
        return self._store.draw(count, rng)

    def _own_frames(self, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        """From (B, K) to (B * agents, K)."""
        return (frames[:, None] * self._agents + np.arange(self._agents)[:, None]).reshape(-1, frames.shape[1])

    def render(self, frames: NDArray[np.int64], warp: Warp | None, parcel: Parcel | None) -> Tensor:
        warp = warp and warp.take(np.arange(len(warp)).repeat(self._agents))
        return self._store.render(self._own_frames(frames), warp, parcel).unflatten(0, (-1, self._agents))

    def observe(self, earlier: NDArray[np.int64], obs: Sequence[Obs], repeats: int) -> Tensor:
        seen = [self._store.observe(earlier * self._agents + agent, own, repeats) for agent, own in enumerate(obs)]
        return from_words(torch.stack([to_words(own) for own in seen], dim=1))

    def describe(self, frames: NDArray[np.int64]) -> NDArray[np.float32] | None:
        views = self._store.describe(self._own_frames(frames[:, None]).ravel())
        return None if views is None else views.reshape(len(frames), self._agents, -1)

    @property
    def stages(self) -> bool:
        return self._store.stages

    def stage(self, frames: NDArray[np.int64]) -> None:
        self._store.stage(self._own_frames(frames))

    def save(self, writer: Writer, held: NDArray[np.bool_]) -> None:
        writer.settings["agents"] = self._agents
        self._store.save(writer, held.repeat(self._agents))

    def restore(self, reader: Reader, frames: int) -> None:
        self._store.restore(reader, frames * self._agents)
