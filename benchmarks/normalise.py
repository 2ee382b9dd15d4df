"""The last step of every peer: integer planes to normalised floats, through torchvision."""

import numpy as np
import torch
from torchvision.transforms import v2

from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD

V2 = "torchvision v2"
normalise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])


def with_v2(planes: torch.Tensor | np.ndarray) -> torch.Tensor:
    """Its fastest form: Normalize broadcasts one channel to three, so nothing is repeated first."""
    return normalise(torch.as_tensor(planes).reshape(len(planes), 1, *planes.shape[-2:]))
