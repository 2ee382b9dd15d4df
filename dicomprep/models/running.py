"""Running networks for a prediction: on the samples of some rows, one network or several, flipped or not."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dicomprep.arrays import Int64s, Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.loader import Loader
from dicomprep.batches.patches import Patches
from dicomprep.batches.samplers import Slices
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache
from dicomprep.checks import whole
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.models.named_networks import unwrapped
from dicomprep.models.transformers_models import as_tensor

#: One network, or those of an ensemble.
Networks = nn.Module | Sequence[nn.Module]
#: The axes of a batch that are mirrored together, counted from the last.
Flip = tuple[int, ...]

_USUAL_IMAGES = 32  # in a batch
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
    arguments = {}
    if present is not None:
        for second in list(inspect.signature(inner.forward).parameters.values())[1:2]:
            is_named = second.kind in (second.POSITIONAL_OR_KEYWORD, second.KEYWORD_ONLY)
            if is_named and (second.default is second.empty or second.name in _MASKS):
                arguments[second.name] = present
    outputs = network(images, **arguments)
    return outputs["out"] if isinstance(outputs, dict) and "out" in outputs else as_tensor(outputs, inner)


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


class _LastActivation(TorchFunctionMode):
    """Notes the result of the last sigmoid or softmax, unless that is changed in place."""

    name: str | None = None
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in ("sigmoid", "softmax"):
            self.name = name
            self.result = result
        elif result is self.result and name not in ("float", "to", "contiguous", "flatten", "squeeze"):
            self.result = None
        return result


def with_final_activation(run: Callable[[], Any]) -> tuple[Any, str | None]:
    """A network's outputs; and if they come straight from a "sigmoid" or a "softmax", and so are no logits, which."""
    with _LastActivation() as last:
        outputs = run()
    if last.result is None or not isinstance(outputs, Tensor):
        return outputs, None
    is_final = last.result.untyped_storage().data_ptr() == outputs.untyped_storage().data_ptr()
    return outputs, last.name if is_final else None


class SampleBatch(NamedTuple):
    """Some samples that have equally many images."""

    images: Tensor
    present: Tensor | None  #: (B, N), for samples of several images
    rows: Rows  #: (B,), or (B, N) with -1 for an empty slot
    numbers: Int64s  #: of the samples


class SampleBatches:
    """The samples of some rows, just as a training loader makes them in evaluation, but never padded at their end.

    So a sample's outputs don't depend on the others in its batch.

    Attributes:
        owners: The sample of each of the rows.
    """

    def __init__(
        self,
        cache: Cache,
        rows: Rows,
        transform: BatchTransform,
        sample: Slices | Groups | None,
        network: nn.Module,
        batch_size: int | None,
        largest: int = 1,
    ) -> None:
        """`largest` is the most images that a sample has. By default a batch has about 32 of those."""
        device, dtype = placing_of(network, transform)
        if dtype != transform.dtype:
            transform = copy.deepcopy(transform).to(dtype)
        batch_size = max(_USUAL_IMAGES // largest, 1) if batch_size is None else whole("batch_size", batch_size)
        ahead = 2 if len(rows) > batch_size else 0
        self._loader = Loader(
            cache,
            batch_size,
            False,
            transform,
            device,
            rows=rows,
            sample=sample,
            train=False,
            world_size=1,
            prefetch=ahead,
        )
        self._samples = self._loader.samples
        self._of_rows = np.full(len(cache), -1)
        for some in (self._samples.rows, rows):
            self._of_rows[some] = self._samples.sample_of(some)
        self.owners = self._of_rows[rows]

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[SampleBatch]:
        done = 0
        for batch in self._loader:
            rows = batch.rows.numpy()
            done += len(rows)
            if self._samples.image_axis is None:
                yield SampleBatch(batch.images, None, rows, self._of_rows[rows])
                continue
            sizes = (rows >= 0).sum(axis=1) if self._samples.pads else np.full(len(rows), rows.shape[1])
            for size in np.unique(sizes).tolist():
                (places,) = np.nonzero(sizes == size)
                images = batch.images if len(places) == len(rows) else batch.images[torch.from_numpy(places)]
                shown = rows[places, :size]
                present = torch.from_numpy(shown >= 0).to(images.device)
                images = images.narrow(self._samples.image_axis, 0, size)
                images = images if size == rows.shape[1] else images.contiguous()
                yield SampleBatch(images, present, shown, self._of_rows[shown.max(axis=1)])
        if done != len(self._samples):
            raise DicomprepError(f"Rows were erased from {self._loader.cache.path} while it was being read. Try again.")
