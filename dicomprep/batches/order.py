"""The order in which one rank sees its samples in one epoch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Int64s

_MIXED_BLOCKS = 8


class Chunks(NamedTuple):
    """Which chunks of a packed cache the samples read, and how many chunks are shuffled together."""

    homes: Int64s  #: each sample's first chunk
    widths: Int64s  #: for each chunk, the number of chunks read by the samples that start in it
    window: int | None  #: how many chunks are mixed at a time; None for all


@dataclass(frozen=True)
class Order:
    """Samples are counted from 0 to `count`. Every rank computes the same epoch and takes its own share."""

    count: int
    batch_size: int
    shuffle: bool
    block: int | None
    drop_last: bool
    seed: int
    rank: int
    world_size: int

    @property
    def share(self) -> int:
        """The number of samples per rank.

        It is equal for all ranks, or one would wait for ever. So the epoch is cut short, or wraps round.
        """
        return self.count // self.world_size if self.drop_last else -(-self.count // self.world_size)

    def __len__(self) -> int:
        return self.share // self.batch_size if self.drop_last else -(-self.share // self.batch_size)

    def batches(self, epoch: int, balance: NDArray | None = None, chunks: Chunks | None = None) -> list[Int64s]:
        """The samples of each batch. `balance` has each sample's class, its multilabel targets, or its float weight."""
        rng = np.random.default_rng([self.seed, epoch])
        samples = np.arange(self.count) if balance is None else _balanced(balance, rng)
        shuffles = self.shuffle or balance is not None
        if chunks:
            mine = self._by_chunks(rng.permutation(samples) if shuffles else samples, chunks, rng if shuffles else None)
        else:
            if self.block:
                samples = _shuffled_in_blocks(np.sort(samples), self.block, rng)
            elif shuffles:
                samples = rng.permutation(samples)
            mine = np.resize(samples, self.share * self.world_size)[self.rank :: self.world_size]
        return [mine[i * self.batch_size :][: self.batch_size] for i in range(len(self))]

    def _by_chunks(self, samples: Int64s, chunks: Chunks, rng: np.random.Generator | None) -> Int64s:
        """Shuffle samples within a sliding window of chunks. A rank has the same chunks in every epoch."""
        if rng:
            dealt = np.random.default_rng(self.seed).permutation(len(chunks.widths))
            samples = samples[np.argsort(dealt[chunks.homes[samples]], kind="stable")]
        mine = np.resize(samples, (self.world_size, self.share))[self.rank]
        if not rng:
            return mine
        if chunks.window is None:
            return rng.permutation(mine)
        turns = rng.permutation(np.unique(chunks.homes[mine]))
        entries = np.zeros(len(chunks.widths))
        entries[turns] = chunks.widths[turns].cumsum()
        return mine[np.argsort(entries[chunks.homes[mine]] + chunks.window * rng.random(len(mine)))]


def _balanced(balance: NDArray, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw a class-balanced epoch of the usual length. No sample repeats before the rest of its class has come."""
    count = len(balance)
    if balance.ndim == 1 and balance.dtype.kind == "f":  # evenly spaced marks give each its share, rounded
        order = rng.permutation(count)
        ends = np.cumsum(balance[order], dtype=np.float64)
        return order[np.searchsorted(ends, (np.arange(count) + rng.random()) / count * ends[-1], side="right")]
    if balance.ndim == 1:
        classes = [np.flatnonzero(balance == label) for label in np.unique(balance)]
    else:  # the samples without any finding are a class too
        positive = balance >= 0.5
        classes = [np.flatnonzero(column) for column in (*positive.T, ~positive.any(axis=1)) if column.any()]
    shares = map(len, np.array_split(balance, len(classes)))
    turns = rng.permutation(len(classes))
    return np.concatenate(
        [np.resize(rng.permutation(classes[turn]), share) for turn, share in zip(turns, shares, strict=True)]
    )


def _shuffled_in_blocks(samples: np.ndarray, block: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffle blocks of neighbouring samples, and mix a few blocks at a time, so that disk reads stay sequential."""
    turn = rng.permutation(-(-len(samples) // block)) // _MIXED_BLOCKS
    return samples[np.argsort(np.repeat(turn, block)[: len(samples)] + rng.random(len(samples)))]
