"""The store that a buffer's settings ask for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from dicomprep.batches.transform import BatchTransform, check_transform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.engine.memory import as_device
from dicomprep.engine.resident import Resident
from dicomprep.engine.transfer import CPU
from dicomprep.errors import SettingError, one_of, whole
from dicomprep.recipe import parse_view_size
from dicomprep.replay.stores.base import Store
from dicomprep.replay.stores.planes import PlaneStore
from dicomprep.replay.stores.team import TeamStore
from dicomprep.replay.stores.views import ViewStore


def choose_store(
    frames: int,
    transform: BatchTransform | None,
    cache: Cache | PathLike | None,
    size: int | Sequence[int] | None,
    shape: Sequence[int] | None = None,
    dtype: str = "uint8",
    device: torch.device | str | None = None,
    directory: PathLike | None = None,
    agents: int | None = None,
) -> Store:
    """A store for about `frames` frames, to whose device the transform moves. The rest is as for `ReplayBuffer`."""
    transform = check_transform(transform)
    cache = None if cache is None else as_cache(cache)
    agents = None if agents is None else whole("agents", agents)
    if device is None and isinstance(cache, Resident) and cache.device != CPU:
        device = cache.device
    device = None if device is None else as_device(device)
    store: Store
    if cache is not None:
        if shape is not None or directory is not None:
            raise SettingError("A buffer of views stores no planes, so it takes no shape or directory.")
        store = ViewStore(cache, cache.recipe.shape if size is None else parse_view_size(size), transform, device)
    elif size is not None or (device is not None and directory is not None):
        raise SettingError("size needs a cache, and planes lie either on a device or in a directory.")
    else:
        folder = None if directory is None else Path(directory).expanduser()
        store = PlaneStore(frames * (agents or 1), transform, device, folder)
        if shape is not None:
            name = one_of("dtype", str(getattr(dtype, "__name__", dtype)).removeprefix("torch."), ("uint8", "uint16"))
            store.make_room(1, store.accept(np.zeros(shape, name), "shape and dtype"))
    if transform and device:
        transform.to(device)
    return TeamStore(store, agents) if agents else store
