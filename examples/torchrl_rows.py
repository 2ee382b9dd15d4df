"""TorchRL's own replay buffer holding rows and boxes, with dicomprep fetching the pixels of each batch.

python examples/torchrl_rows.py CACHE
"""

import sys

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import dicomprep as dp
from dicomprep.replay.torchrl import RenderViews


def make_buffer(cache: dp.Cache, transform: dp.BatchTransform, capacity: int) -> TensorDictReplayBuffer:
    render = RenderViews(cache, transform, in_keys=["row", ("next", "row")], box_key="box")
    return TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), transform=render)  # it runs when sampling


def zooming_steps(cache: dp.Cache) -> TensorDict:
    """For each row, one step from the whole plane to its top left quarter."""
    rows = torch.from_numpy(cache.rows)
    (height, width) = cache.recipe.shape
    whole = torch.tensor([0.0, 0.0, width, height]).repeat(len(rows), 1)
    following = {"row": rows, "box": whole / 2, "reward": torch.ones(len(rows), 1)}
    return TensorDict({"row": rows, "box": whole, "action": torch.zeros_like(rows), "next": following}, [len(rows)])


if __name__ == "__main__":
    cache = dp.Cache(sys.argv[1])
    buffer = make_buffer(cache, dp.BatchTransform(size=224), 100_000)
    buffer.extend(zooming_steps(cache))
    print(buffer.sample(32))
