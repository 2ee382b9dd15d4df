"""ResNet features for every row of a cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy

from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import SettingError
from dicomprep.models.classifier import Classifier, is_checkpoint, outputs
from dicomprep.models.resnet import load_resnet

_CT_CHANNELS = ("soft-tissue", "lung", "bone")


def write_features(
    cache: Cache,
    path: Path,
    weights: PathLike,
    batch_size: int,
    device: torch.device,
    done: Callable[[int], None],
) -> tuple[int, int]:
    """Write a float32 `.npy` with one line for each row, batch by batch. Stale rows get NaN. Returns its shape."""
    if path.suffix != ".npy":
        raise SettingError(f"Features are written as a NumPy file, so {path} must end in .npy.")
    if is_checkpoint(weights):
        classifier = Classifier.load(weights)
        classifier.check_cache(cache)
        model = classifier.model
        transform = classifier.transform
    else:  # Hounsfield units fill a sliver of their range, which a pretrained model would see as black
        model = load_resnet(weights, channels=3)
        transform = BatchTransform(windows=_CT_CHANNELS if cache.recipe.window == "hu" else None)
    shape = len(cache), model.get_parameter("fc.weight").shape[1]
    model.fc = torch.nn.Identity()
    gap = np.full(shape[1], np.nan, np.float32).tobytes()
    written = 0
    with replacing(path) as temporary, temporary.open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for rows, features in outputs(model.to(device), transform, cache, None, batch_size):
            for row, line in zip(rows.tolist(), features.numpy(), strict=True):
                file.write(gap * (row - written) + line.tobytes())
                written = row + 1
                done(1)
        file.write(gap * (shape[0] - written))
    return shape
