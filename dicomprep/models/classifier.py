"""A network together with all that its input went through, so that inference can't differ from training."""

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dicomprep.batches.loader import Loader
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError, cause, check_version, one_of
from dicomprep.labels.targets import KINDS
from dicomprep.models import checkpoints, pooling
from dicomprep.models.architectures import Architecture, first_convolution, on_cpu, unwrapped
from dicomprep.recipe import Recipe, as_recipe, differences

VERSION = 2
Scores = NDArray[np.float32]


class Classifier(nn.Module):
    """A model bundled with its preprocessing and class names. Called on planes, it gives logits.

    A model that can't be saved is refused here, and not after training.

    Args:
        model: Any network with one output for each name. Those of timm and torchvision are saved by name, and any
            other is given back to `load`.
        recipe: That of the cache that it is trained on.
        transform: The one that it is trained with.
        names: Of the classes or targets.
        kind: "classes" gives softmax scores, "multilabel" sigmoid scores, and "numbers" the outputs as they are.
        own: Never save the model by name. One of timm's or torchvision's needs this if its strides or pooling were
            changed.

    Examples:
        >>> dp.Classifier(model, cache.recipe, transform, labels.names).save("model.safetensors")
        >>> dp.Classifier.load("model.safetensors").predict(cache)
    """

    own = False  # pickles of version 0.1 lack it

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe | PathLike,
        transform: BatchTransform,
        names: Sequence[str],
        kind: str = "classes",
        *,
        own: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"transform must be the dp.BatchTransform used in training, not {transform!r}.")
        if not isinstance(model, nn.Module):
            raise SettingError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.transform = transform
        self.model = model
        self.recipe = as_recipe(recipe)
        self.names = [str(name) for name in names]
        self.kind = one_of("kind", kind, KINDS)
        self.own = own
        transform.planner.check_recipe(self.recipe)
        self._network()
        if self.kind == "classes" and len(self.names) < 2:
            raise SettingError(
                "One class would always score 1. For a single output, use kind 'multilabel' or 'numbers'."
            )

    @property
    def _input(self) -> tuple[int, tuple[int, int]]:
        """The channels and the size of what the model is given."""
        return len(self.transform.mean), self.transform.size or self.transform.crop or self.recipe.shape

    def _network(self) -> Architecture | str:
        """How the model is saved. Raises if it can't be, or doesn't fit the transform and the names."""
        checkpoints.check_state(self.model)
        channels, size = self._input
        model, tried = checkpoints.try_copy(self.model, channels, size)
        layer = first_convolution(model)
        if tried is None and layer and layer.in_channels != channels:
            raise SettingError(f"The model takes {layer.in_channels} channels, but the transform gives {channels}.")
        if tried is None and type(unwrapped(model)).__module__.startswith(("timm.", "torchvision.")) and not self.own:
            raise SettingError(
                f"The model gives no logits for images of {size}. Give the transform the size that it takes."
            )
        outputs = len(self.names) if tried is None else tried.outputs.numel()
        if len(set(self.names)) != len(self.names) or outputs != len(self.names):
            raise SettingError(
                f"The model has {outputs} outputs, so it needs as many different names, not {self.names[:20]}."
            )
        return checkpoints.OWN if self.own or tried is None else checkpoints.recognise(model, tried)

    def forward(self, planes: ArrayLike | Tensor) -> Tensor:
        """Give the logits of integer planes, as `BatchTransform` takes them."""
        return self.model(self.transform(planes))

    def _about(self) -> dict[str, object]:
        return {
            "recipe": self.recipe.to_dict(),
            "transform": self.transform.to_dict(),
            "names": self.names,
            "kind": self.kind,
        }

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whose metadata holds the recipe, the transform and the names.

        Args:
            path: Such as "model.safetensors".
        """
        state, network = checkpoints.pack(self.model, self._network(), *self._input)
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(save(dict(state), {checkpoints.KEY: json.dumps(network | self._about())}))

    @classmethod
    def load(cls, path: PathLike, model: nn.Module | None = None) -> "Classifier":
        """Open a checkpoint: on the CPU, in float32 and in evaluation mode.

        Args:
            path: What `save` wrote.
            model: A module of the kind that was saved, to fill with the weights. Only your own kinds need it.
        """
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                if checkpoints.KEY not in (metadata := file.metadata() or {}):
                    raise DicomprepError(f"{path} holds weights but no recipe. Save it with dp.Classifier.save.")
                about = json.loads(metadata[checkpoints.KEY])
                check_version(path, about["version"], VERSION)
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            network = checkpoints.unpack(state, about, model, path)
            transform = BatchTransform.from_dict(about["transform"]).float()
            own = about.get("network", {}).get("library") == checkpoints.OWN
            return cls(network, Recipe(**about["recipe"]), transform, about["names"], about["kind"], own=own).eval()
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DicomprepError(f"Can't load the checkpoint {path}: {cause(error)}.") from error

    def export_onnx(self, path: PathLike) -> None:
        """Write the transform and the model as one ONNX file. This needs the extra `onnx`.

        Its input `planes` has the cache's dtype and the shape (B, H, W), or (B, S, H, W) for a transform with
        `slices`. Its output is `logits`, and its metadata has what a checkpoint's has.

        Args:
            path: Such as "model.onnx".
        """
        try:
            import onnxscript  # noqa: F401
        except ImportError as error:
            raise DicomprepError("Export to ONNX needs onnxscript. Install dicomprep with its onnx extra.") from error
        slices = (len(self.transform.slices),) if self.transform.slices else ()
        example = torch.from_numpy(np.zeros((2, *slices, *self.recipe.shape), self.recipe.dtype))
        program = torch.onnx.export(
            nn.Sequential(on_cpu(self.transform), on_cpu(self.model)).eval(),
            (example,),
            input_names=["planes"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props[checkpoints.KEY] = json.dumps(self._about())
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(program.model_proto.SerializeToString())

    @overload
    def predict(self, cache: Cache | PathLike, rows: ArrayLike | None = None, batch_size: int = 32) -> Scores: ...

    @overload
    def predict(
        self,
        cache: Cache | PathLike,
        rows: ArrayLike | None = None,
        batch_size: int = 32,
        *,
        pool: str,
        reduce: str = "mean",
    ) -> dict[str, Scores]: ...

    def predict(
        self,
        cache: Cache | PathLike,
        rows: ArrayLike | None = None,
        batch_size: int = 32,
        *,
        pool: str | None = None,
        reduce: str = "mean",
    ) -> Scores | dict[str, Scores]:
        """Score the rows of a cache, without augmentation.

        Args:
            cache: One of the model's recipe.
            rows: A subset; by default all that have pixels.
            batch_size: Images in each batch.
            pool: "series", "study" or "patient", for one line of scores for each.
            reduce: How scores are pooled: "mean" or "max".

        Returns:
            An array (rows, names); or with `pool`, a dict from each UID or ID to an array (names,).
        """
        cache = as_cache(cache)
        self.check_cache(cache)
        rows = cache.rows if rows is None else cache.check_rows(rows)
        groups = None if pool is None else pooling.groups_of(cache, rows, pool)
        reduction = pooling.reduction(reduce)
        logits = torch.cat([out for _, out in outputs(self.model, self.transform, cache, rows, batch_size)])
        logits = logits.reshape(len(logits), -1)
        scores = {"classes": logits.softmax(1), "multilabel": logits.sigmoid(), "numbers": logits}[self.kind].numpy()
        return (
            scores if groups is None else {name: reduction(scores[places], axis=0) for name, places in groups.items()}
        )

    def check_cache(self, cache: Cache) -> None:
        """Raise unless a cache has the model's recipe."""
        if cache.recipe != self.recipe:
            raise DicomprepError(
                f"{cache.path} was made with another recipe than the model's: "
                f"{differences(cache.recipe, self.recipe)}. Predict from the DICOM files instead."
            )


def outputs(
    model: nn.Module, transform: BatchTransform, cache: Cache, rows: ArrayLike | None, batch_size: int
) -> Iterator[tuple[np.ndarray, Tensor]]:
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
