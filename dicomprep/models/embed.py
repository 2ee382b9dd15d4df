"""A network's features for every row of a cache."""

from collections.abc import Callable
from itertools import chain, repeat
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor, nn
from torchvision.models import ResNet

from dicomprep.batches.statistics import IMAGENET_MEAN, IMAGENET_STD
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.levels import members_of
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.models import inputs, running, transformers_models
from dicomprep.models.checkpoints import is_checkpoint
from dicomprep.models.classifier import Classifier
from dicomprep.models.left_out import LeftOut, Note
from dicomprep.models.load_network import load_network
from dicomprep.models.named_networks import set_channels, unwrapped
from dicomprep.models.obstacles import usable_rows
from dicomprep.models.sample_batches import SampleBatches

#: Units fill a sliver of their range, which a pretrained network would see as black.
_WINDOWS: dict[object, list[str | tuple[float, float]]] = {
    "hu": ["soft-tissue", "lung", "bone"],
    "suv": [(1.25, 2.5), (2.5, 5), (7.5, 15)],
}


class Features(nn.Module):
    """A feature extractor: it returns the input of a network's last layer, averaged over any depth, height and width.

    The features of an ensemble's networks follow one another.
    """

    def __init__(self, networks: list[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, images: Tensor, present: Tensor | None = None) -> Tensor:
        features = [_features_of(network, images, present) for network in self.networks]
        if wrong := [tuple(part.shape) for part in features if part.ndim != 2 or len(part) != len(images)]:
            raise DicomprepError(
                f"The network's last layer takes {wrong[0]} for a batch of {tuple(images.shape)}, which is not one "
                "vector for each sample."
            )
        return torch.cat(features, dim=1)


def _features_of(network: nn.Module, images: Tensor, present: Tensor | None) -> Tensor:
    if hasattr(network, "forward_head"):  # timm's
        return network.forward_head(network.forward_features(images), pre_logits=True)  # type: ignore[operator]
    inner = unwrapped(network)
    if transformers_models.is_transformers(inner) and not transformers_models.has_head(type(inner).__name__):
        return running.call(inner, images)
    last: list[Tensor] = []

    def remember(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last[:] = inputs[:1]

    layers = (module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d))
    hooks = [layer.register_forward_pre_hook(remember) for layer in layers]
    try:
        running.call(network, images, present)
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        raise DicomprepError("The network has no linear or convolutional layer whose input could be its features.")
    return last[0].flatten(2).mean(2) if last[0].ndim > 3 else last[0].squeeze(1) if last[0].ndim == 3 else last[0]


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
    batch_size: int | None,
    device: torch.device,
    done: Callable[[int], None],
    model: nn.Module | None = None,
    note: Note | None = None,
) -> tuple[int, int]:
    """Write a float32 `.npy` with the features of each row's sample, or NaN if it has none. Returns its shape."""
    if path.suffix != ".npy":
        raise SettingError(f"Features are written as a NumPy file, so {path} must end in .npy.")
    left_out = LeftOut()
    sample = None
    if is_checkpoint(weights):
        classifier = Classifier.load(weights, model)
        networks, transform, recipe, sample = (
            getattr(classifier, name) for name in ("networks", "transform", "recipe", "sample")
        )
    elif model is None:
        model, transform = _pretrained(cache, weights)
        networks, recipe = [model], cache.recipe
    else:
        raise SettingError(f"A model of your own goes with a checkpoint of dp.Classifier, and {weights} is none.")
    extractor = Features(networks).to(device)
    with inputs.opened(cache, recipe, None, left_out) as opened, running.evaluating(extractor):
        transform.check_predicting_on(cache)
        rows, levels = usable_rows(opened, transform, sample, None, left_out)
        if not rows.size:
            raise DicomprepError(f"There is no image to embed. {left_out.in_short()}".strip())
        batches = SampleBatches(cache, rows, transform, sample, levels, extractor, batch_size)
        members = members_of(batches.owners, rows)
        features = ((batch, extractor(batch.images, batch.present).float().cpu().numpy()) for batch in batches)
        first = next(features)
        shape = len(cache), first[1].shape[1]
        with replacing(path) as temporary, temporary.open("wb") as file:
            start = _fill_with_nan(file, shape)
            for batch, lines in chain([first], features):
                for number, line in zip(batch.numbers.tolist(), lines, strict=True):
                    for row in members[number].tolist():
                        file.seek(start + row * line.nbytes)
                        file.write(line.tobytes())
                    done(len(members[number]))
    left_out.tell(note)
    return shape


def _fill_with_nan(file: IO[bytes], shape: tuple[int, int]) -> int:
    """Write a float32 `.npy` of NaN, and return where its values begin."""
    npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    start = file.tell()
    file.writelines(repeat(np.full(shape[1], np.nan, np.float32).tobytes(), shape[0]))
    return start
