"""`dp.Classifier`: networks bundled with their preprocessing, so that inference can't differ from training."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from dicomprep.arrays import Rows
from dicomprep.batches.groups import Groups
from dicomprep.batches.samplers import Slices
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import Texts, Where, split_commas
from dicomprep.cache.levels import group_numbers
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.labels import KINDS, ClassNames, Labels
from dicomprep.models import calibration, checkpoints, inputs, running
from dicomprep.models.activations import with_final_activation
from dicomprep.models.calibration import Aim, Calibration
from dicomprep.models.checkpoints import InputForm, Probe
from dicomprep.models.left_out import LeftOut, Note
from dicomprep.models.named_networks import LIBRARIES, Architecture, first_convolution, on_cpu, unwrapped
from dicomprep.models.population import SEGMENTATION, Population, cohort_of, of_modalities, stated_values
from dicomprep.models.predictions import ScoreArray
from dicomprep.models.running import Networks
from dicomprep.models.scorer import Scorer
from dicomprep.quality.scores import check_labels, check_names, shared_targets
from dicomprep.recipe import Recipe, as_recipe, preset_name

_SAMPLES: dict[str, Any] = {"slices": Slices, "groups": Groups}
_TRIED_IMAGES = {Slices: 32, Groups: 3}  # in a sample of any length


class Classifier(nn.Module):
    """A model bundled with its preprocessing, its class names and what it is for. Called on planes, it gives logits.

    A model that can't be saved is refused here, and not after training.

    Args:
        model: Any network with one logit for each name; or a list of them, such as those of several folds, whose
            probabilities are averaged. Those of timm, torchvision and transformers are saved by name, and any other is
            given back to `load`.
        recipe: The cache that it is trained on, or a recipe alone.
        transform: The one that it is trained with.
        names: The names of the classes or targets.
        kind: "classes" gives softmax scores, "multilabel" sigmoid scores, and "numbers" the outputs as they are.
        own: Never save the model by name. One of timm's or torchvision's needs this if its strides or pooling were
            changed, and so does a network of samples that can't run on a CPU.
        modalities: Those that `predict` scores, such as "CR,DX". By default those of `rows`; with a recipe, all.
        sample: The `Slices` or `Groups` that it is trained on. A network whose `forward` has a second argument that is
            required, or is called `mask`, gets `batch.rows >= 0` there.
        rows: Those that it is trained on; by default the whole cache. It remembers their modalities, body parts and
            views, and `predict` leaves out an image that says it is something else.
        where: Further tests of that kind, such as "PatientAge>=18". One of a body part or a view replaces what `rows`
            show.

    Attributes:
        cohort: How many images, studies and patients it was trained on; or None if that is not known.

    Examples:
        >>> model = dp.load_resnet("timm/resnet18.a1_in1k", outputs=2)
        >>> dp.Classifier(model, cache, dp.BatchTransform(), ["mass", "normal"]).save("model.safetensors")
        >>> dp.Classifier.load("model.safetensors").predict(cache, [0, 1, 2]).shape
        (3, 2)
    """

    def __init__(
        self,
        model: Networks,
        recipe: Cache | Recipe | PathLike,
        transform: BatchTransform,
        names: Sequence[str],
        kind: str = "classes",
        *,
        own: bool = False,
        modalities: Texts | None = None,
        sample: Slices | Groups | None = None,
        rows: ArrayLike | None = None,
        where: Where = (),
    ) -> None:
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"transform must be the dp.BatchTransform used in training, not {transform!r}.")
        if not isinstance(sample, Slices | Groups | None):
            raise SettingError(f"sample must be the dp.Slices or the dp.Groups used in training, not {sample!r}.")
        if isinstance(recipe, str | os.PathLike) and names_a_cache(recipe):
            recipe = Cache(recipe)
        cache = recipe if isinstance(recipe, Cache) else None
        if cache is None and rows is not None:
            raise SettingError("rows are those of a cache. Give the cache in place of its recipe.")
        self._set_up(
            running.as_networks(model),
            recipe.recipe if isinstance(recipe, Cache) else as_recipe(recipe),
            transform if cache is None else transform.as_trained_on(cache),
            ClassNames(map(str, names), getattr(names, "target", None)),
            one_of("kind", kind, KINDS),
            sample,
        )
        self.own = own
        self.population = Population(() if modalities is None else (of_modalities(_parse_modalities(modalities)),))
        if cache is not None:
            self._remember(cache, cache.rows if rows is None else cache.check_rows(rows).ravel())
        self.population = self.population.replacing(where)
        self.population.check_anonymous()
        transform.maker().check_recipe(self.recipe)
        for network in self.networks:
            self._architecture(network, is_new=True)
        if self.kind == "classes" and len(self.names) < 2:
            raise SettingError(
                "One class would always score 1. For a single output, use kind 'multilabel' or 'numbers'."
            )

    def _set_up(
        self,
        networks: list[nn.Module],
        recipe: Recipe,
        transform: BatchTransform,
        names: list[str],
        kind: str,
        sample: Slices | Groups | None,
    ) -> None:
        super().__init__()
        self.transform = transform
        self.model = networks[0] if len(networks) == 1 else nn.ModuleList(networks)
        self.recipe = recipe
        self.names = names
        self.kind = kind
        self.sample = sample
        self.population = Population()
        self.cohort: dict[str, int] | None = None
        self.calibration: Calibration | None = None
        self._scores_each_image = False  # of a group

    @classmethod
    def _unchecked(cls, *parts: Any) -> Self:
        """A classifier of the arguments of `_set_up`, which have been checked before."""
        self = cls.__new__(cls)
        self._set_up(*parts)
        return self

    def _remember(self, cache: Cache, rows: Rows) -> None:
        """Take the population and the size of the cohort from the training rows."""
        if not rows.size:
            raise SettingError(f"There is no row of {cache.path} that the model could have been trained on.")
        rows = rows[~np.array(Population().why_not(cache, rows), bool)]
        if isinstance(self.sample, Groups) and (group_numbers(cache, rows, self.sample.columns) < 0).all():
            raise SettingError(
                f"No training row has the {' and the '.join(self.sample.columns)} to group it by. For whole stacks "
                "without UIDs, as in NIfTI, use dp.Slices(None)."
            )
        self.cohort = cohort_of(cache, rows)
        seen = stated_values(cache, rows, "modality") - {SEGMENTATION}
        if self.modalities is None and seen - {""}:
            self.population = Population((of_modalities(seen),))
        is_of_stacks = isinstance(self.sample, Slices) or bool(self.sample and "series_uid" in self.sample.columns)
        self.population = self.population.with_anatomy_of(cache, rows).with_kinds_of(cache, rows, is_of_stacks)
        if is_of_stacks:
            self.population = self.population.with_series_of(cache, rows, rows)

    @property
    def networks(self) -> list[nn.Module]:
        """The one network, or those of the ensemble."""
        return running.as_networks(self.model)

    @property
    def modalities(self) -> list[str] | None:
        """Those that the model is for, or None for all."""
        return self.population.modalities

    @property
    def thresholds(self) -> dict[str, float]:
        """By class or finding, the lowest score that counts as positive. `calibrate` sets them."""
        return dict(self.calibration.thresholds) if self.calibration else {}

    def scorer(self) -> Scorer:
        """The classifier's present parts, for the commands and for `evaluate`."""
        parts = self.model, self.transform, self.recipe, self.names, self.kind, self.sample
        return Scorer(*parts, self.population, self.calibration, self._scores_each_image)

    # Saving

    @property
    def _fixed_images(self) -> int | None:
        """How many images each sample has, unless that varies."""
        return self.sample.n if isinstance(self.sample, Slices) else self.sample.slot_count if self.sample else 1

    @property
    def _form(self) -> InputForm:
        form = InputForm(len(self.transform.mean), self.transform.size or self.transform.crop or self.recipe.shape)
        if self.sample is None:
            return form
        images = self._fixed_images or _TRIED_IMAGES[type(self.sample)]
        return form._replace(image_axis=2 if isinstance(self.sample, Slices) else 1, images=images)

    def _architecture(self, network: nn.Module, is_new: bool = False) -> Architecture | str:
        """The architecture under which a network is saved.

        Raises if it can't be saved, or doesn't fit the transform, the sample and the names.
        """
        checkpoints.check_state(network)
        if is_new and isinstance(self.sample, Groups) and self.sample.slots:
            running.check_takes_mask(network)
        form = self._form
        model, tried = checkpoints.try_copy(network, form)
        if isinstance(tried, str):
            self._refuse_misfit(model, tried)
        outputs = len(self.names)
        if isinstance(tried, Probe):
            self._scores_each_image = form.image_axis == 1 and tried.outputs.shape == (1, form.images, outputs)
            outputs = outputs if self._scores_each_image else tried.outputs.numel()
        if len(set(self.names)) != len(self.names) or outputs != len(self.names):
            raise SettingError(
                f"The model has {outputs} outputs, so it needs as many different names, not {self.names[:20]}."
            )
        if not isinstance(tried, Probe):
            return checkpoints.OWN
        run = partial(checkpoints.run_fixed, model, tried.shape, form.image_axis)
        if is_new and self.kind != "numbers" and (last := with_final_activation(model, run)[1]):
            raise SettingError(
                f"The model ends in a {last}, and its scores would go through another. Leave that layer out."
            )
        return checkpoints.OWN if self.own or self.sample else checkpoints.recognise(model, tried)

    def _refuse_misfit(self, model: nn.Module, problem: str) -> None:
        """Raise if a network that fails on the CPU surely doesn't fit. Another may still work on its own device."""
        form = self._form
        layer = first_convolution(model)
        if layer and layer.in_channels != form.channels and not self.sample:
            raise SettingError(
                f"The model takes {layer.in_channels} channels, but the transform gives {form.channels}."
            )
        if not layer and not self.sample and any(isinstance(module, nn.Conv3d) for module in model.modules()):
            raise SettingError("A 3D network needs the sample that it is trained on, such as sample=dp.Slices(32).")
        if self.sample and self._fixed_images and not self.own:
            raise SettingError(f"The model gives no logits for a batch of {self.sample}: {problem}.")
        if type(unwrapped(model)).__module__.startswith(LIBRARIES) and not self.own:
            mend = "Wrap it in a module that pools them" if self.sample else "Give the transform the size that it takes"
            raise SettingError(f"The model gives no logits for these images: {problem}. {mend}.")

    def _about(self) -> dict[str, object]:
        sample = self.sample and {"kind": type(self.sample).__name__.lower()} | dataclasses.asdict(self.sample)
        return {
            "recipe": self.recipe.to_dict(),
            "recipe_name": preset_name(self.recipe),
            "transform": self.transform.to_dict(),
            "names": self.names,
            "target": ClassNames(self.names).target,
            "kind": self.kind,
            "modalities": self.modalities,
            "population": self.population.to_dict(),
            "cohort": self.cohort,
            "sample": sample,
            "scores_each_image": self._scores_each_image,
            "calibration": self.calibration and self.calibration._asdict(),
        }

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whose metadata holds all that `predict` goes by. It names no patient.

        Args:
            path: Such as "model.safetensors".
        """
        state, networks = checkpoints.pack(self.networks, list(map(self._architecture, self.networks)), self._form)
        checkpoints.write(path, state, networks | self._about())

    @classmethod
    def load(cls, path: PathLike, model: Networks | None = None) -> "Classifier":
        """Open a checkpoint: on the CPU, in float32 and in evaluation mode.

        Args:
            path: What `save` wrote.
            model: A module of the kind that was saved, to fill with the weights. Only your own kinds need it. For an
                ensemble it is copied; or give a list.
        """
        with checkpoints.reading(path) as (state, about):
            if "segmenter" in about:
                raise DicomprepError(f"{path} holds a segmenter. Open it with dp.Segmenter.load.")
            networks = checkpoints.unpack(state, about, model, path)
            transform = BatchTransform.from_dict(about["transform"]).float()
            settings = dict(about.get("sample") or {})
            sample = _SAMPLES[settings.pop("kind")](**settings) if settings else None
            names = ClassNames(about["names"], about.get("target"))
            self = cls._unchecked(networks, Recipe(**about["recipe"]), transform, names, about["kind"], sample)
            parts = about.get("ensemble", [about])
            self.own = any(part.get("network", {}).get("library") == checkpoints.OWN for part in parts)
            self.population = population_in(about)
            self.cohort = about.get("cohort")
            self.calibration = Calibration(**about["calibration"]) if about.get("calibration") else None
            self._scores_each_image = about.get("scores_each_image", False)
            return self.eval()

    def export_onnx(self, path: PathLike) -> None:
        """Write the transform, the networks and any calibration as one ONNX file. This needs the extra `onnx`.

        Its input `planes` has the cache's dtype and the shape (B, H, W), or (B, S, H, W) for a transform with
        `slices`. Its output is `logits`, and its metadata has what a checkpoint's has.

        Args:
            path: Such as "model.onnx".
        """
        try:
            import onnxscript  # noqa: F401
        except ImportError as error:
            raise DicomprepError("Export to ONNX needs onnxscript. Install dicomprep with its onnx extra.") from error
        self._refuse_samples("exported")
        slices = (len(self.transform.slices),) if self.transform.slices else ()
        example = torch.from_numpy(np.zeros((2, *slices, *self.recipe.shape), self.recipe.dtype))
        transform: Any = on_cpu(self.transform)
        twin = self._unchecked(list(map(on_cpu, self.networks)), self.recipe, transform, self.names, self.kind, None)
        twin.calibration = self.calibration
        program = torch.onnx.export(
            twin.eval(),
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

    # Predicting

    def forward(self, planes: ArrayLike | Tensor) -> Tensor:
        """Give the logits of integer planes, as `BatchTransform` takes them. Their softmax or sigmoid is the score."""
        self._refuse_samples("called on planes")
        scorer = self.scorer()
        logits = scorer.logits(self.transform(planes), None, scorer.flips(None))
        return self.calibration.apply(logits.reshape(logits.shape[0], -1)) if self.calibration else logits

    def _refuse_samples(self, what: str) -> None:
        if self.sample:
            raise SettingError(
                f"A classifier of {self.sample} needs their headers, so it can't be {what}. Use predict."
            )

    @overload
    def predict(
        self,
        cache: inputs.Images,
        rows: ArrayLike | None = ...,
        batch_size: int | None = ...,
        *,
        pool: str,
        **more: Any,
    ) -> dict[str, ScoreArray]: ...

    @overload
    def predict(
        self, cache: inputs.Images, rows: ArrayLike | None = ..., batch_size: int | None = ..., **more: Any
    ) -> ScoreArray: ...

    def predict(
        self,
        cache: inputs.Images,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        pool: str | None = None,
        reduce: str = "mean",
        tta: bool | None = None,
        modality: Texts = (),
        where: Where = (),
        allow: Where = (),
        strict: bool = False,
        note: Note | None = None,
        **options: Any,
    ) -> ScoreArray | dict[str, ScoreArray]:
        """Score images, or the samples that they make, without augmentation and with any calibration.

        An image that the model isn't for is left out, and so is a sample with a file that fails. A warning counts them.

        Args:
            cache: A cache of the model's recipe, or its folder. Or files: paths or bytes, one or a list, whose frames
                are scored in that order. A folder or an archive is scored in the order of its cache.
            rows: A subset of a cache; by default all rows that have pixels. Samples are made of these alone.
            batch_size: Samples in each batch; by default as many as have 32 images.
            pool: "series", "study" or "patient", for one line of scores for each. Unlike modalities are never pooled.
            reduce: How scores are pooled: "mean" or "max".
            tta: Average over the flips that training used. By default only if the model was calibrated so.
            modality: Leave out all but these, such as "CR,DX".
            where: Leave out all but the images that pass these tests, as `ingest` takes them.
            allow: Tests that replace the model's own of the same attribute, such as "BodyPartExamined=CHEST,THORAX".
            strict: Raise if any file or sample fails.
            note: Is told of each that was left out, with its reason, in place of the warning.
            **options: For files, those of `ingest`, such as `formats="png"` or `workers`.

        Returns:
            An array (images, names), in which each image has its sample's scores, or NaN if it was left out. With
            `pool`, a dict from each UID or ID to an array (names,). One that has unlike modalities has a key for each,
            such as "1.2.3/US".
        """
        left_out = LeftOut()
        options |= {"rows": rows, "batch_size": batch_size, "modality": modality, "where": where, "allow": allow}
        scorer = self.scorer()
        with scorer.predicting(cache, left_out, scorer.rule(), pool=pool, reduce=reduce, tta=tta, **options) as found:
            if strict:
                left_out.check_strict()
            scores = found.by_name() if pool else found.for_each_row()
        left_out.tell(note, "" if pool else "Their scores are NaN.")
        return scores

    def calibrate(
        self,
        cache: Cache | PathLike,
        labels: Labels,
        rows: ArrayLike | None = None,
        *,
        sensitivity: Aim | None = None,
        specificity: Aim | None = None,
        positive: str | None = None,
        tta: bool = False,
        batch_size: int | None = None,
    ) -> Self:
        """Fit the scores to how often they are right, and choose a threshold. `predict` and `save` then follow both.

        Call it after training, on patients that were not trained on. It replaces any earlier calibration.

        Args:
            cache: A cache of the model's recipe, or its folder.
            labels: From `join_labels`.
            rows: The validation rows; by default all that have a label.
            sensitivity: The threshold is the most specific one that finds at least this share of the positives there.
                For findings, it may be a dict by name. Without this or `specificity`, no threshold is set.
            specificity: Instead, the threshold is the most sensitive one that spares this share of the negatives.
            positive: The class or finding that gets the threshold. By default each finding does; or of two classes,
                the one that is not called "normal", "0" or the like.
            tta: Average over the flips that training used, now and in `predict`.
            batch_size: As for `predict`.

        Returns:
            The classifier itself.
        """
        aims = calibration.parse_aims(self.scorer().rule(positive), sensitivity, specificity)
        cache = as_cache(cache)
        rows = check_labels(cache, labels, rows)
        check_names(labels, self.names, self.kind)
        left_out = LeftOut()
        with self.scorer().scoring(cache, left_out, rows, batch_size, tta=tta) as (opened, owners, logits, *_):
            targets = shared_targets(labels, self.names, self.kind, opened.rows, owners)
        left_out.tell(None)
        self.calibration = calibration.calibrate(logits.double(), targets, self.names, self.kind, aims, bool(tta))
        return self


def population_in(about: Mapping[str, Any]) -> Population:
    """The population in a checkpoint's metadata. Version 3 has only its modalities, and earlier ones nothing."""
    if "population" in about:
        return Population.from_dict(about["population"])
    return Population((of_modalities(about["modalities"]),) if about.get("modalities") else ())


def _parse_modalities(given: Texts) -> list[str]:
    if not split_commas(given):
        raise SettingError("modalities must name at least one, such as 'CR,DX'.")
    return split_commas(given)
