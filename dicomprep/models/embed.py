"""A network's features for every row of a cache."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor, nn
from torchvision.models import ResNet

from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.models import hugging_face
from dicomprep.models.architectures import set_channels, unwrapped
from dicomprep.models.checkpoints import is_checkpoint
from dicomprep.models.classifier import Classifier, outputs
from dicomprep.models.networks import load_network

#: Units fill a sliver of their range, which a pretrained network would see as black.
_WINDOWS: dict[object, list[str | tuple[float, float]]] = {
    "hu": ["soft-tissue", "lung", "bone"],
    "suv": [(1.25, 2.5), (2.5, 5), (7.5, 15)],
}


class Features(nn.Module):
    """A feature extractor: it returns the input of a network's last layer, averaged over any height and width."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        if hasattr(self.model, "forward_head"):  # timm's
            return self.model.forward_head(self.model.forward_features(images), pre_logits=True)  # type: ignore[operator]
        inner = unwrapped(self.model)
        if hugging_face.is_transformers(inner) and not hugging_face.has_head(type(inner).__name__):
            return hugging_face.as_tensor(inner(images))
        last: list[Tensor] = []

        def remember(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            last[:] = inputs[:1]

        layers = (module for module in self.model.modules() if isinstance(module, nn.Linear | nn.Conv2d))
        hooks = [layer.register_forward_pre_hook(remember) for layer in layers]
        try:
            self.model(images)
        finally:
            for hook in hooks:
                hook.remove()
        if not last:
            raise DicomprepError("The network has no linear or convolutional layer whose input could be its features.")
        return last[0].mean((2, 3)) if last[0].ndim == 4 else last[0].flatten(1)


def _pretrained(cache: Cache, weights: PathLike) -> tuple[nn.Module, BatchTransform]:
    """Load a pretrained network and its transform.

    Planes are resized to the input size in the weights' config. Only the usual ResNets get them at their own size.
    """
    model = load_network(weights)
    about = getattr(model, "pretrained_cfg", {})
    is_bare_file = isinstance(model, ResNet) and Path(weights).expanduser().is_file()  # and so made for ImageNet
    if "mean" not in about and not is_bare_file:
        raise DicomprepError(
            f"The config of {weights} doesn't give the mean and std of its input. Put its config files "
            "beside the weights, or save it with its transform in a dp.Classifier."
        )
    size = tuple(about.get("input_size", ())[1:]) or None
    if isinstance(model, ResNet) and size == (224, 224):
        size = None
    mean, std = (
        np.resize(about.get(name, usual), 3).tolist()
        for name, usual in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD))
    )
    set_channels(model, 3)
    window = cache.recipe.window
    return model, BatchTransform(
        mean, std, size=size, windows=_WINDOWS.get(window), units="suv" if window == "suv" else "hu"
    )


def write_features(
    cache: Cache,
    path: Path,
    weights: PathLike,
    batch_size: int,
    device: torch.device,
    done: Callable[[int], None],
    model: nn.Module | None = None,
) -> tuple[int, int]:
    """Write a float32 `.npy` with one line for each row, of NaN if it isn't in `cache.rows`. Returns its shape."""
    if path.suffix != ".npy":
        raise SettingError(f"Features are written as a NumPy file, so {path} must end in .npy.")
    if is_checkpoint(weights):
        classifier = Classifier.load(weights, model)
        classifier.check_cache(cache)
        model = classifier.model
        transform = classifier.transform
    elif model is None:
        model, transform = _pretrained(cache, weights)
    else:
        raise SettingError(f"A model of your own goes with a checkpoint of dp.Classifier, and {weights} is none.")
    batches = outputs(Features(model).to(device), transform, cache, None, batch_size)
    first = next(batches)
    shape = len(cache), first[1].shape[1]
    gap = np.full(shape[1], np.nan, np.float32).tobytes()
    written = 0
    with replacing(path) as temporary, temporary.open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for rows, features in chain([first], batches):
            for row, line in zip(rows.tolist(), features.numpy(), strict=True):
                file.write(gap * (row - written) + line.tobytes())
                written = row + 1
                done(1)
        file.write(gap * (shape[0] - written))
    return shape
