"""A ResNet together with all that its input went through, so that inference can't differ from training."""

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from dicomprep.batches.loader import Loader
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError, cause, check_version, one_of
from dicomprep.labels.targets import KINDS
from dicomprep.models.resnet import from_state
from dicomprep.recipe import Recipe, as_recipe, differences

VERSION = 1
_KEY = "dicomprep"


class Classifier(torch.nn.Module):
    """Called on planes, it gives logits.

    >>> dp.Classifier(model, cache.recipe, transform, labels.names).save("model.safetensors")
    >>> dp.Classifier.load("model.safetensors").predict(cache)

    Args:
        model: A ResNet of `load_resnet`, with one output for each name.
        kind: "classes" gives softmax scores, "multilabel" sigmoid scores, and "numbers" the outputs as they are.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        transform: BatchTransform,
        names: Sequence[str],
        kind: str = "classes",
    ) -> None:
        super().__init__()
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"transform must be the dp.BatchTransform used in training, not {transform!r}.")
        self.transform = transform
        self.model = model
        self.recipe = as_recipe(recipe)
        self.names = [str(name) for name in names]
        self.kind = one_of("kind", kind, KINDS)
        outputs = next((len(p) for name, p in model.named_parameters() if name.endswith("fc.weight")), None)
        if len(set(self.names)) != len(self.names) or outputs not in (None, len(self.names)):
            raise SettingError(
                f"The model has {outputs} outputs, so it needs as many different names, not {self.names[:20]}."
            )
        if self.kind == "classes" and len(self.names) < 2:
            raise SettingError(
                "One class would always score 1. For a single output, use kind 'multilabel' or 'numbers'."
            )
        channels = next((p.shape[1] for p in model.parameters() if p.ndim == 4), len(transform.mean))
        if channels != len(transform.mean):
            raise SettingError(f"The model takes {channels} channels, but the transform gives {len(transform.mean)}.")
        transform.planner.check_recipe(self.recipe)

    def forward(self, planes: Any) -> torch.Tensor:
        return self.model(self.transform(planes))

    def save(self, path: PathLike) -> None:
        """One safetensors file, whose metadata holds the recipe, the transform and the names."""
        state = _as_it_will_load(self.model).state_dict()
        about = {"version": VERSION, "recipe": self.recipe.to_dict(), "transform": self.transform.to_dict()}
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(save(state, {_KEY: json.dumps(about | {"names": self.names, "kind": self.kind})}))

    @classmethod
    def load(cls, path: PathLike) -> "Classifier":
        """On the CPU, in float32 and in evaluation mode."""
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                if _KEY not in (metadata := file.metadata() or {}):
                    raise DicomprepError(f"{path} holds weights but no recipe. Save it with dp.Classifier.save.")
                about = json.loads(metadata[_KEY])
                check_version(path, about["version"], VERSION)
                model = from_state({name: file.get_tensor(name) for name in file.keys()}, path)  # noqa: SIM118
            transform = BatchTransform.from_dict(about["transform"]).float()
            return cls(model, Recipe(**about["recipe"]), transform, about["names"], about["kind"]).eval()
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DicomprepError(f"Can't load the checkpoint {path}: {cause(error)}.") from error

    def predict(self, cache: Cache | PathLike, rows: Any = None, batch_size: int = 32) -> np.ndarray:
        """Scores, (rows, names), for all rows of a cache that have pixels, or for `rows`."""
        cache = as_cache(cache)
        self.check_cache(cache)
        logits = torch.cat([out for _, out in outputs(self.model, self.transform, cache, rows, batch_size)])
        return {"classes": logits.softmax(1), "multilabel": logits.sigmoid(), "numbers": logits}[self.kind].numpy()

    def check_cache(self, cache: Cache) -> None:
        """Raise unless the cache has the model's recipe."""
        if cache.recipe != self.recipe:
            raise DicomprepError(
                f"{cache.path} was made with another recipe than the model's: "
                f"{differences(cache.recipe, self.recipe)}. Predict from the DICOM files instead."
            )


def _as_it_will_load(model: torch.nn.Module) -> torch.nn.Module:
    """Weights don't show a changed stride, dilation or pooling, so the two networks are tried on one input."""
    model = getattr(model, "_orig_mod", model)  # out of torch.compile's wrapper, and then DistributedDataParallel's
    own = copy.deepcopy(getattr(model, "module", model)).float().cpu().eval()
    plain = from_state(own.state_dict(), "The model")
    x = torch.randn(1, plain.conv1.in_channels, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        if not torch.allclose(own(x), plain(x), rtol=1e-3, atol=1e-4, equal_nan=True):
            raise DicomprepError("The model is not a plain ResNet: it would load as another network. Use torch.save.")
    return plain


def is_checkpoint(path: PathLike) -> bool:
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def outputs(
    model: torch.nn.Module, transform: BatchTransform, cache: Cache, rows: Any, batch_size: int
) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    """Each batch's rows and float32 outputs, without augmentation. The model's mode is left as it was."""
    weight = next(model.parameters())
    modes = [(module, module.training) for module in model.modules()]
    transform = copy.deepcopy(transform).eval().to(weight.dtype)
    model.eval()
    try:
        for batch in Loader(cache, batch_size, transform=transform, device=weight.device, rows=rows, world_size=1):
            with torch.no_grad():
                out = model(batch.images).float().cpu()
            yield batch.rows.numpy(), out
    finally:
        for module, training in modes:
            module.training = training
