"""The mean and standard deviation that a transform normalises with, and where networks keep theirs."""

from collections.abc import Mapping, Sequence

import numpy as np

from dicomprep.batches.tones import Numbers
from dicomprep.errors import SettingError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Statistic = float | Sequence[float]


def parse_statistics(mean: Statistic, std: Statistic) -> tuple[Numbers, Numbers]:
    """A mean and a standard deviation for each channel."""
    try:
        means = np.asarray(mean, np.float64).ravel()
        stds = np.broadcast_to(np.asarray(std, np.float64).ravel(), means.shape)
        if means.size and (np.abs(means) <= 1).all() and (np.isfinite(stds) & (stds > 0)).all():
            return tuple(means.tolist()), tuple(stds.tolist())
    except (TypeError, ValueError):
        pass
    raise SettingError(
        f"mean and std must be equally many numbers on the scale 0..1, and std positive, not {mean!r} and {std!r}."
    )


def find_statistics(source: object) -> tuple[Statistic, Statistic]:
    """Those of torchvision weights, a timm model or config, or a Hugging Face image processor or its config."""
    found = source.transforms() if hasattr(source, "transforms") else getattr(source, "pretrained_cfg", source)
    values = found.get("pretrained_cfg", found) if isinstance(found, Mapping) else getattr(found, "__dict__", {})
    for mean, std in (("mean", "std"), ("image_mean", "image_std")):
        if mean in values and std in values:
            return values[mean], values[std]
    raise SettingError(
        f"{type(source).__name__} has no mean and std. Give torchvision weights, a timm model or config, "
        "a Hugging Face image processor or its config, or a Cache."
    )
