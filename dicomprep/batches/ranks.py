"""How the ranks of a distributed job agree on what an epoch may show.

Each rank asks its cache by itself, and an erasure may fall between their questions. So the first rank to begin an epoch
leaves its answer in the process group's store, and all plan that epoch by it. Nobody waits for another rank.
"""

import json
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class PassState(NamedTuple):
    """What all ranks must agree on for one pass of a loader: the rows left out, and the chunk layout."""

    lost: NDArray[np.bool_]  #: for each of the loader's rows, whether it is left out
    layout: str  #: the name of the upload whose chunks give the order, or "" for a cache that isn't packed


def is_distributed() -> bool:
    """Whether this process belongs to a process group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def first_answer(name: str, local_state: PassState) -> PassState:
    """The `PassState` of the first rank to begin an epoch. `name` identifies that epoch, and is equal on all ranks."""
    group = torch.distributed.group.WORLD if is_distributed() else None
    if group is None:
        return local_state
    offered = json.dumps([local_state.layout, zlib.compress(np.packbits(local_state.lost).data).hex()])
    with suppress(torch.distributed.DistError):  # the rank that had the store has ended, and agrees with nobody
        taken = group.get_group_store().compare_set(f"dicomprep/{name}", "", offered)
        layout, packed = json.loads(taken)
        bits = np.frombuffer(zlib.decompress(bytes.fromhex(packed)), np.uint8)
        return PassState(np.unpackbits(bits, count=len(local_state.lost)).view(bool), layout)
    return local_state
