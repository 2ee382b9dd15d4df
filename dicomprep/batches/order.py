"""The order in which one rank sees its samples in one epoch."""

from dataclasses import dataclass

import numpy as np

_MIXED_BLOCKS = 8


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
        """Equal for all ranks, or one would wait for ever: the epoch is cut short or wraps round."""
        return self.count // self.world_size if self.drop_last else -(-self.count // self.world_size)

    def __len__(self) -> int:
        return self.share // self.batch_size if self.drop_last else -(-self.share // self.batch_size)

    def batches(self, epoch: int, classes: np.ndarray | None = None) -> list[np.ndarray]:
        """With `classes`, each class comes equally often."""
        rng = np.random.default_rng([self.seed, epoch])
        samples = np.arange(self.count) if classes is None else _balanced(classes, rng)
        if self.block:
            samples = _shuffled_in_blocks(np.sort(samples), self.block, rng)
        elif self.shuffle or classes is not None:
            samples = rng.permutation(samples)
        mine = np.resize(samples, self.share * self.world_size)[self.rank :: self.world_size]
        return [mine[i * self.batch_size :][: self.batch_size] for i in range(len(self))]


def _balanced(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """No sample comes again before the rest of its class has come."""
    present = rng.permutation(np.unique(classes))
    shares = [len(part) for part in np.array_split(classes, len(present))]
    members = (rng.permutation(np.flatnonzero(classes == label)) for label in present)
    return np.concatenate([np.resize(part, share) for part, share in zip(members, shares, strict=True)])


def _shuffled_in_blocks(samples: np.ndarray, block: int, rng: np.random.Generator) -> np.ndarray:
    """Runs of neighbours in random order, mixed a few at a time, so that the disk reads them in stretches."""
    turn = rng.permutation(-(-len(samples) // block)) // _MIXED_BLOCKS
    return samples[np.argsort(np.repeat(turn, block)[: len(samples)] + rng.random(len(samples)))]
