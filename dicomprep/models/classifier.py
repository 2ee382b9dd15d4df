"""`dp.Classifier`: a network bundled with its preprocessing, so that inference can't differ from training."""

import copy
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from dicomprep.batches.loader import Loader
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import Texts, split_commas
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache
from dicomprep.checks import one_of
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.labels import KINDS
from dicomprep.models import checkpoints, inputs
from dicomprep.models.architectures import LIBRARIES, Architecture, first_convolution, on_cpu, unwrapped
from dicomprep.models.hugging_face import TransformersNetwork, as_tensor
from dicomprep.pipeline.selection import Selection
from dicomprep.recipe import Recipe, as_recipe, differences

ScoreArray = NDArray[np.float32]


class Classifier(nn.Module):
    """A model bundled with its preprocessing and class names. Called on planes, it gives logits.

    A model that can't be saved is refused here, and not after training.

    Args:
        model: Any network with one output for each name. Those of timm, torchvision and transformers are saved by
            name, and any other is given back to `load`.
        recipe: The cache that it is trained on, from which it remembers the recipe and the modalities. Or a recipe
            alone.
        transform: The one that it is trained with.
        names: The names of the classes or targets.
        kind: "classes" gives softmax scores, "multilabel" sigmoid scores, and "numbers" the outputs as they are.
        own: Never save the model by name. One of timm's or torchvision's needs this if its strides or pooling were
            changed.
        modalities: Those that `predict` scores, such as "CR,DX". By default those in the cache; with a recipe, all.

    Examples:
        >>> model = dp.load_resnet("timm/resnet18.a1_in1k", outputs=2)
        >>> dp.Classifier(model, cache, dp.BatchTransform(), ["mass", "normal"]).save("model.safetensors")
        >>> dp.Classifier.load("model.safetensors").predict(cache, [0, 1, 2]).shape
        (3, 2)
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Cache | Recipe | PathLike,
        transform: BatchTransform,
        names: Sequence[str],
        kind: str = "classes",
        *,
        own: bool = False,
        modalities: Texts | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"transform must be the dp.BatchTransform used in training, not {transform!r}.")
        if not isinstance(model, nn.Module):
            raise SettingError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(recipe, str | os.PathLike) and names_a_cache(recipe):
            recipe = Cache(recipe)
        self.transform = transform.as_trained_on(recipe) if isinstance(recipe, Cache) else transform
        self.model = model
        self.recipe = recipe.recipe if isinstance(recipe, Cache) else as_recipe(recipe)
        self.modalities = _parse_modalities(modalities, recipe if isinstance(recipe, Cache) else None)
        self.names = [str(name) for name in names]
        self.kind = one_of("kind", kind, KINDS)
        self.own = own
        transform.maker().check_recipe(self.recipe)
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
        """The architecture under which the model is saved.

        Raises if the model can't be saved, or doesn't fit the transform and the names.
        """
        checkpoints.check_state(self.model)
        channels, size = self._input
        model, tried = checkpoints.try_copy(self.model, channels, size)
        layer = first_convolution(model)
        if tried is None and layer and layer.in_channels != channels:
            raise SettingError(f"The model takes {layer.in_channels} channels, but the transform gives {channels}.")
        if tried is None and type(unwrapped(model)).__module__.startswith(LIBRARIES) and not self.own:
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
        return as_tensor(self.model(self.transform(planes)))

    def _about(self) -> dict[str, object]:
        return {
            "recipe": self.recipe.to_dict(),
            "transform": self.transform.to_dict(),
            "names": self.names,
            "kind": self.kind,
            "modalities": self.modalities,
        }

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whose metadata holds the recipe, the transform and the names.

        Args:
            path: Such as "model.safetensors".
        """
        state, network = checkpoints.pack(self.model, self._network(), *self._input)
        checkpoints.write(path, state, network | self._about())

    @classmethod
    def load(cls, path: PathLike, model: nn.Module | None = None) -> "Classifier":
        """Open a checkpoint: on the CPU, in float32 and in evaluation mode.

        Args:
            path: What `save` wrote.
            model: A module of the kind that was saved, to fill with the weights. Only your own kinds need it.
        """
        with checkpoints.reading(path) as (state, about):
            if "segmenter" in about:
                raise DicomprepError(f"{path} holds a segmenter. Open it with dp.Segmenter.load.")
            network = checkpoints.unpack(state, about, model, path)
            transform = BatchTransform.from_dict(about["transform"]).float()
            is_user_module = about.get("network", {}).get("library") == checkpoints.OWN
            classifier = cls(
                network, Recipe(**about["recipe"]), transform, about["names"], about["kind"], own=is_user_module
            )
            classifier.modalities = about.get("modalities")  # versions 1 and 2 don't say
            return classifier.eval()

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
            nn.Sequential(on_cpu(self.transform), TransformersNetwork(on_cpu(self.model))).eval(),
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
    def predict(
        self,
        cache: inputs.Images,
        rows: ArrayLike | None = None,
        batch_size: int = 32,
        *,
        modality: Texts = (),
        formats: Texts = (),
    ) -> ScoreArray: ...

    @overload
    def predict(
        self,
        cache: inputs.Images,
        rows: ArrayLike | None = None,
        batch_size: int = 32,
        *,
        pool: str,
        reduce: str = "mean",
        modality: Texts = (),
        formats: Texts = (),
    ) -> dict[str, ScoreArray]: ...

    def predict(
        self,
        cache: inputs.Images,
        rows: ArrayLike | None = None,
        batch_size: int = 32,
        *,
        pool: str | None = None,
        reduce: str = "mean",
        modality: Texts = (),
        formats: Texts = (),
    ) -> ScoreArray | dict[str, ScoreArray]:
        """Score images, without augmentation.

        Segmentations, and images of other modalities than the model's, are left out, and a warning counts them.

        Args:
            cache: A cache of the model's recipe, or its folder. Or files: paths or bytes, one or a list, whose frames
                are scored in that order. A folder or an archive is scored in the order of its cache.
            rows: A subset of a cache; by default all rows that have pixels.
            batch_size: Images in each batch.
            pool: "series", "study" or "patient", for one line of scores for each. Unlike modalities are never pooled.
            reduce: How scores are pooled: "mean" or "max".
            modality: Leave out all but these, such as "CR,DX".
            formats: For files: formats to read besides DICOM, such as "png".

        Returns:
            An array (images, names), with NaN for those that were left out. With `pool`, a dict from each UID or ID to
            an array (names,).
        """
        if pool is not None:  # a wrong word is told before a long ingest
            inputs.columns_of(pool)
        inputs.reduction(reduce)
        with inputs.opened(cache, self.recipe, formats=formats, progress=False) as (images, ingested):
            self.check_cache(images)
            if ingested and rows is not None:
                raise SettingError("rows are those of a cache. For files, give only the ones to be scored.")
            rows = inputs.rows_in_order(images, ingested) if ingested else images.rows if rows is None else rows
            rows = images.check_rows(rows)
            if rows.ndim != 1:
                raise SettingError(f"rows must be a flat list, not of shape {rows.shape}.")
            chosen, left_out = inputs.choose(images, rows, self.modalities, Selection.parse(modality=modality))
            account = inputs.describe_left_out(left_out, self.modalities) if left_out else ""
            if not chosen.any():
                raise DicomprepError(f"There is no image to predict on. {account}".strip())
            if left_out.keys() - {inputs.FILTERED}:
                warnings.warn(account if pool else f"{account} Their scores are NaN.", stacklevel=2)
            if pool is not None:
                scored = np.unique(rows[chosen]) if ingested else rows[chosen]
                return inputs.pool_by_name(images, scored, self._scores(images, scored, batch_size), pool, reduce)
            scores = np.full((len(rows), len(self.names)), np.nan, np.float32)
            scores[chosen] = self._scores(images, rows[chosen], batch_size)
            return scores

    def _scores(self, cache: Cache, rows: NDArray[np.int64], batch_size: int) -> ScoreArray:
        logits = torch.cat([out for _, out in outputs(self.model, self.transform, cache, rows, batch_size)])
        if len(logits) != len(rows):
            raise DicomprepError(f"Rows were erased from {cache.path} while it was being scored. Predict again.")
        logits = logits.reshape(len(logits), -1)
        return {"classes": logits.softmax(1), "multilabel": logits.sigmoid(), "numbers": logits}[self.kind].numpy()

    def check_cache(self, cache: Cache) -> None:
        """Raise unless a cache has the model's recipe, and can give its z-scores."""
        self.transform.check_predicting_on(cache)
        if cache.recipe != self.recipe:
            raise DicomprepError(
                f"{cache.path} was made with another recipe than the model's: "
                f"{differences(cache.recipe, self.recipe)}. Predict from the DICOM files instead."
            )


def _parse_modalities(given: Texts | None, cache: Cache | None) -> list[str] | None:
    """The modalities that a model is for: those given, else those of the training cache, else None."""
    if given is not None:
        if not split_commas(given):
            raise SettingError("modalities must name at least one, such as 'CR,DX'.")
        return sorted({word.upper() for word in split_commas(given)})
    found = set() if cache is None else set(inputs.modalities_of(cache, cache.rows)) - {inputs.SEGMENTATION}
    return sorted(found) if found - {inputs.UNKNOWN} else None


def outputs(
    model: nn.Module, transform: BatchTransform, cache: Cache, rows: ArrayLike | None, batch_size: int
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch's rows and float32 outputs, without augmentation. The model's mode is left as it was."""
    weight = next(model.parameters())
    transform = copy.deepcopy(transform).eval().to(weight.dtype)
    with checkpoints.evaluating(model):
        for batch in Loader(cache, batch_size, transform=transform, device=weight.device, rows=rows, world_size=1):
            with torch.no_grad():
                out = as_tensor(model(batch.images)).float().cpu()
            yield batch.rows.numpy(), out
