"""The mean and standard deviation that a transform normalises with, and where networks keep theirs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dicomprep.errors import SettingError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

PerChannel = tuple[float, ...]
Statistic = float | Sequence[float]


def parse_statistics(mean: Statistic, std: Statistic) -> tuple[PerChannel, PerChannel]:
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
    """Read the mean and std of torchvision weights, a timm model or config, or a Hugging Face processor or config."""
    found = source.transforms() if hasattr(source, "transforms") else getattr(source, "pretrained_cfg", source)
    if isinstance(found, Mapping):
        values = found.get("pretrained_cfg", found)
    else:
        values = found.to_dict() if hasattr(found, "to_dict") else getattr(found, "__dict__", {})
    if "mean" in values and "std" in values:
        return values["mean"], values["std"]
    if statistics := processor_statistics(values):
        return statistics
    raise SettingError(
        f"{type(source).__name__} has no mean and std. Give torchvision weights, a timm model or config, "
        "a Hugging Face image processor or its config, or a Cache."
    )


def processor_statistics(config: Mapping[str, Any]) -> tuple[PerChannel, PerChannel] | None:
    """The net mean and std of a Hugging Face image processor's steps, on the scale 0..1, if its config gives them."""
    normalises = config.get("do_normalize") is not False
    if normalises and (config.get("image_mean") is None or config.get("image_std") is None):
        return None
    mean = np.array(config["image_mean"] if normalises else 0, np.float64)
    std = np.array(config["image_std"] if normalises else 1, np.float64)
    if config.get("include_top"):  # EfficientNet's divides by the std once more
        std = std * config["image_std"]
    white = 255.0
    if config.get("do_rescale") is not False:
        white = round(white * config.get("rescale_factor", 1 / 255), 6)
        mean = mean + bool(config.get("rescale_offset"))
    channels = np.size(config.get("image_mean")) if np.ndim(config.get("image_mean")) else 3  # type: ignore[arg-type]
    return tuple(np.resize(mean / white, channels).tolist()), tuple(np.resize(std / white, channels).tolist())
