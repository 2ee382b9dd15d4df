"""Batches from a cache, made ahead of the training loop on threads."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch

from dicomprep.batches.order import Order
from dicomprep.batches.transform import BatchTransform
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.disk import PathLike
from dicomprep.engine import planes as plane_sources
from dicomprep.engine.memory import as_device, check_room
from dicomprep.engine.planes import Planes, TensorPlanes, upload, word_dtype
from dicomprep.engine.threads import side_by_side
from dicomprep.errors import SettingError, one_of, whole
from dicomprep.labels.selection import select


class Batch(NamedTuple):
    images: torch.Tensor  #: the transform's output, or else the planes as (B, H, W) integers
    labels: torch.Tensor | None
    rows: torch.Tensor  #: on the CPU
    warp: Warp | None  #: the geometry, if the transform crops, resizes or augments


class Loader:
    """Each pass is the next epoch.

    >>> for batch in dp.Loader(cache, 64, shuffle=True, transform=dp.BatchTransform(), labels=labels):
    ...     loss = cross_entropy(model(batch.images), batch.labels)

    Args:
        transform: Its mode, training or not, is read at the start of each epoch.
        device: Where batches arrive; by default the transform's device.
        labels: From `join_labels`, or an array with an entry for each row of the cache.
        rows: A subset; by default the labelled rows, or all.
        balance: Draw each class equally often.
        block: Shuffle runs of this many neighbouring rows, for a cache larger than RAM.
        keep: "disk" reads the mapped shards; "ram" and "device" copy the rows there once.
        rank, world_size: By default those of torch.distributed, if it is running.
        prefetch: Batches made ahead; 0 uses no thread.
    """

    def __init__(
        self,
        cache: Cache | PathLike,
        batch_size: int = 64,
        shuffle: bool = False,
        transform: BatchTransform | None = None,
        device: torch.device | str | None = None,
        *,
        labels: Any = None,
        rows: Any = None,
        balance: bool = False,
        block: int | None = None,
        drop_last: bool = False,
        keep: str = "disk",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
    ) -> None:
        self.cache = as_cache(cache)
        self.transform = check_transform(transform)
        self.device = as_device(device or (transform.device if transform else "cpu"))
        self.rows, self._labels = select(self.cache, rows, labels)
        if balance and (self._labels is None or self._labels.ndim != 1 or self._labels.dtype.kind != "i"):
            raise SettingError("balance needs labels of one class for each row.")
        if block is not None and not (shuffle or balance):
            raise SettingError("block is a way to shuffle, so it needs shuffle=True.")
        self._classes = self._labels if balance else None
        self._prefetch = whole("prefetch", prefetch, 0)
        block = None if block is None else whole("block", block)
        self._order = Order(
            len(self.rows),
            whole("batch_size", batch_size),
            shuffle,
            block,
            drop_last,
            whole("seed", seed, 0),
            *_ranks(rank, world_size),
        )
        if not len(self._order):
            raise SettingError(f"With drop_last, {len(self.rows)} rows make no batch of {batch_size}.")
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._sources = self.rows[:, None]
        if transform:
            transform._check_recipe(self.cache.recipe)
            self._sources = transform._rows_of(self.cache, self.rows)
        self._pool = self._load(one_of("keep", keep, ("disk", "ram", "device")))
        self._epoch = self._batch = 0
        self._begun = False  # the position belongs to a pass, and was not set from outside

    def __len__(self) -> int:
        return len(self._order)

    def __repr__(self) -> str:
        return f"Loader({len(self.rows):,} rows in {len(self):,} batches to {self.device}, epoch {self._epoch})"

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A position that `load_state_dict` set within it stays."""
        if whole("epoch", epoch, 0) != self._epoch or self._begun:
            self._epoch = epoch
            self._batch = 0
            self._begun = False

    def state_dict(self) -> dict[str, int]:
        """Where the next batch would come from. It is the same on all ranks."""
        done = self._begun and self._batch >= len(self)
        position = {"epoch": self._epoch + done, "batch": 0 if done else self._batch}
        settings = {name: int(value or 0) for name, value in vars(self._order).items() if name != "rank"}
        return position | settings | {"balance": int(self._classes is not None)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from there, with the augmentation that would have come."""
        for name, own in self.state_dict().items():
            if name not in state or (name not in ("epoch", "batch") and state[name] != own):
                raise SettingError(f"The state's {name} is {state.get(name)}, but this loader's is {own}.")
        self._epoch = state["epoch"]
        self._batch = state["batch"]
        self._begun = False

    def __iter__(self) -> Iterator[Batch]:
        if self._begun:
            self._epoch = self._epoch + 1
            self._batch = 0
        self._begun = True
        # A copy, which neither moves the caller's transform nor sees its mode change in mid-epoch.
        transform = self.transform and copy.deepcopy(self.transform, {id(r := self.transform._recycler): r})
        return self._pass(self._epoch, self._batch, transform and transform.to(self.device))

    def _pass(self, epoch: int, start: int, transform: BatchTransform | None) -> Iterator[Batch]:
        batches = self._order.batches(epoch, self._classes)
        stream = self._stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream(self.device))  # for a pool that was just uploaded

        def make(number: int) -> tuple[Batch, torch.cuda.Event | None]:
            seed = [self._order.seed, epoch, number, self._order.rank, 1]
            if stream is None:
                return self._make(batches[number], transform, seed), None
            with torch.cuda.stream(stream):
                return self._make(batches[number], transform, seed), stream.record_event()

        threads = side_by_side(self._prefetch if self.device.type == "cpu" else 1, "dicomprep-loader")
        ahead = deque[Future]()
        try:
            for number in range(start, len(batches)):
                while self._prefetch and len(ahead) <= self._prefetch and number + len(ahead) < len(batches):
                    ahead.append(threads.submit(make, number + len(ahead)))
                batch, ready = ahead.popleft().result() if ahead else make(number)
                if ready:
                    self._hand_over(batch, ready)
                if epoch == self._epoch:
                    self._batch = number + 1
                yield batch
        finally:
            threads.shutdown(cancel_futures=True)

    def _make(self, samples: np.ndarray, transform: BatchTransform | None, seed: list[int]) -> Batch:
        planes = self._planes(self._sources[samples])
        warp = None
        if transform is None:
            images = planes.to(self.device).integers(flat=True)
        else:
            if transform._warps:
                warp = transform.draw(len(samples), planes.shape, rng=np.random.default_rng(seed))
            images = transform._run(planes, warp)
        labels = None if self._labels is None else upload(self._labels[samples], self.device)
        return Batch(images, labels, torch.from_numpy(self.rows[samples]), warp)

    def _hand_over(self, batch: Batch, ready: torch.cuda.Event) -> None:
        """The caller's stream waits for the batch, and the allocator learns that this stream uses it."""
        current = torch.cuda.current_stream(self.device)
        current.wait_event(ready)
        for tensor in (batch.images, batch.labels):
            if tensor is not None:
                tensor.record_stream(current)

    def _planes(self, sources: np.ndarray) -> Planes:
        if self._pool is None:
            return plane_sources.in_cache(self.cache, sources)
        if self._pool.device.type == "cpu":
            return plane_sources.in_array(self._pool.numpy(), sources, self.cache.recipe.shape)
        return TensorPlanes.at(self._pool, sources)

    def _load(self, keep: str) -> torch.Tensor | None:
        """Copy the rows that are needed, and count `_sources` within the copy from now on."""
        if keep == "disk":
            return None
        recipe = self.cache.recipe
        device = self.device if keep == "device" else torch.device("cpu")
        rows, places = np.unique(self._sources, return_inverse=True)
        check_room(len(rows) * plane_bytes(recipe), device, f"Keeping {len(rows):,} planes", "Use keep='disk'.")
        pool = torch.empty((len(rows), *recipe.shape), dtype=word_dtype(np.dtype(recipe.dtype).itemsize), device=device)
        step = max(1, (64 << 20) // plane_bytes(recipe))
        for start in range(0, len(rows), step):
            pool[start : start + step] = plane_sources.in_cache(self.cache, rows[start : start + step]).gather()
        self._sources = places.reshape(self._sources.shape)
        return pool


def check_transform(transform: Any) -> BatchTransform | None:
    if transform is not None and not isinstance(transform, BatchTransform):
        raise SettingError(
            f"transform must be a dp.BatchTransform or None, not {type(transform).__name__}. "
            "Apply anything else to the batches that come out."
        )
    return transform


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if running else 1
    if rank is None:
        rank = torch.distributed.get_rank() if running and world_size > 1 else 0
    if whole("rank", rank, 0) >= whole("world_size", world_size):
        raise SettingError(f"rank {rank} must be below world_size {world_size}.")
    return rank, world_size
