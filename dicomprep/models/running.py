"""Calling networks for a prediction: one or several, on flipped images or not, with a mask if they take one."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dicomprep.batches.patches import Patches
from dicomprep.batches.transform import BatchTransform
from dicomprep.errors import SettingError
from dicomprep.models.named_networks import unwrapped
from dicomprep.models.transformers_models import as_tensor

#: One network, or those of an ensemble.
Networks = nn.Module | Sequence[nn.Module]
#: The axes of a batch that are mirrored together, counted from the last.
Flip = tuple[int, ...]

_MASKS = ("mask", "present")  # names of a network's second argument


def as_networks(given: object) -> list[nn.Module]:
    """One network or several as a list."""
    networks: list[Any] = list(given) if isinstance(given, list | tuple | nn.ModuleList) else [given]
    wrong = [type(network).__name__ for network in networks if not isinstance(network, nn.Module)]
    if wrong or not networks:
        raise SettingError(f"model must be a torch.nn.Module or a list of them, not {wrong[0] if wrong else 'none'}.")
    if len(set(networks)) < len(networks):
        raise SettingError("The list has one network twice. Build a new one for each fold.")
    return networks


def call(network: nn.Module, images: Tensor, present: Tensor | None = None) -> Tensor:
    """A network's logits, also from a transformers object or a torchvision segmenter's dict.

    `present` says which images of each sample are there. The network gets it if its `forward` has a second argument
    that is required, or is called `mask` or `present`.
    """
    inner = unwrapped(network)
    second = None if present is None else _second_argument(inner)
    outputs = network(images, **({second.name: present} if second and _is_mask(second) else {}))
    return outputs["out"] if isinstance(outputs, dict) and "out" in outputs else as_tensor(outputs, inner)


def _second_argument(network: nn.Module) -> inspect.Parameter | None:
    arguments = inspect.signature(network.forward).parameters.values()
    named = [one for one in arguments if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return named[1] if len(named) > 1 else None


def _is_mask(argument: inspect.Parameter) -> bool:
    return argument.default is argument.empty or argument.name in _MASKS


def check_takes_mask(network: nn.Module) -> None:
    """Raise if a network may take its mask under a name that `call` doesn't know, and so wouldn't get it."""
    second = _second_argument(unwrapped(network))
    if second and second.default is None and not _is_mask(second):
        raise SettingError(
            f"The network's second argument, {second.name}, may be the mask of the empty slots. If it is, call it "
            "`mask`, and take true for an image. If it isn't, put `mask=None` before it."
        )


def flips_of(transform: BatchTransform, patches: Patches | None = None) -> list[int]:
    """The axes along which training flips images, counted from the last."""
    augment = transform.augment
    chances = np.zeros(3) + (patches.flip if patches else 0) + ((augment.hflip, augment.vflip, 0) if augment else 0)
    return [-1 - axis for axis in np.flatnonzero(chances).tolist()]


def mirrorings(axes: Sequence[int]) -> list[Flip]:
    """Each combination of flips along some axes. The first is none."""
    return [flip for number in range(len(axes) + 1) for flip in combinations(axes, number)]


def each_output(
    networks: Sequence[nn.Module], flips: Sequence[Flip], images: Tensor, present: Tensor | None = None
) -> Iterator[tuple[Flip, Tensor]]:
    """What each network gives for each mirroring of some images. Each gets its own copy, which it may change."""
    is_alone = len(networks) * len(flips) == 1
    for flip in flips:
        for network in networks:
            yield flip, call(network, images if is_alone else images.flip(flip) if flip else images.clone(), present)


def placing_of(network: nn.Module, transform: BatchTransform) -> tuple[torch.device, torch.dtype]:
    """The device and the dtype of a network's input."""
    weights = (tensor for tensor in chain(network.parameters(), network.buffers()) if tensor.is_floating_point())
    first: Any = next(weights, transform)
    return first.device, first.dtype


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A block without gradients, with a network in evaluation mode. Each of its modules then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
