"""`dp.Segmenter`: a segmentation network bundled with its preprocessing, which goes from DICOM files to masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from dicomprep import machine
from dicomprep.arrays import Floats32, Rows
from dicomprep.batches.channels import Channel, check_channels, maker_beside
from dicomprep.batches.partners import Partner
from dicomprep.batches.patches import Patches
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import Texts, Where
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.resampling import parse_spacing
from dicomprep.cache.stacks import Stack
from dicomprep.checks import check_version, one_of, whole, within
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, NothingToPredict, SettingError, cause
from dicomprep.labels.masks.mask_array import MaskArray
from dicomprep.models import checkpoints, inputs, obstacles, running
from dicomprep.models.activations import (
    ACTIVATIONS,
    by_the_count,
    is_background,
    settle_activation,
    with_final_activation,
)
from dicomprep.models.channel_filters import Input, allowing, check_one_series_each, learn_inputs
from dicomprep.models.checkpoints import InputForm
from dicomprep.models.left_out import LeftOut, Note
from dicomprep.models.named_networks import on_cpu
from dicomprep.models.population import cohort_of
from dicomprep.models.running import Flip, Networks
from dicomprep.models.sliding_window import Marking, SlidingWindow
from dicomprep.models.stack_choice import StackChoice
from dicomprep.pipeline.selection import Selection

VERSION = 2
_USUAL_LOGITS = 512_000_000  # bytes in a batch
_LARGEST_ARRAY = 1 << 30  # bytes of a stack's masks. Larger ones stay packed
_KEEP_THE_SIZE = "Pad its convolutions, or upsample or crop its output to its input's size in its `forward`"

SegmenterSources = inputs.Images | Sequence[Cache | PathLike]


class _StackMasks(NamedTuple):
    cache: Cache
    rows: Rows
    masks: NDArray[np.bool_]


class Segmentation(_StackMasks):
    """The masks of one stack, as the first arguments of `export_masks`.

    Masks that would take over 1 GiB, or half of the free memory, stay packed in a read-only stand-in for their array.
    That unpacks only what you index, such as `masks[:, 0]`. `export_masks` and `label_map` never need it whole.

    Attributes:
        cache: Where the sources were files, it lasts only as long as the loop.
        rows: Those of the stack.
        masks: (rows, classes, H, W).
        names: Those of the classes. They and the probabilities are no part of the tuple.
        probabilities: The same as `masks` in floats, if `predict` was asked for them.

    Examples:
        >>> network = torch.nn.Conv2d(1, 1, 1)
        >>> segmenter = dp.Segmenter(network, ct, dp.BatchTransform(zscore=True), ["bone"])
        >>> [found.masks.shape for found in segmenter.predict(ct)]
        [(12, 1, 224, 224)]
    """

    names: list[str]
    probabilities: Floats32 | None = None

    def label_map(self) -> NDArray[np.unsignedinteger]:
        """One integer for each pixel, as (rows, H, W). The classes count from 1. Raises if they overlap."""
        masks: Any = self.masks
        if isinstance(masks, MaskArray) and not masks.as_bits:
            return masks.codes[:, 0].copy()
        labels = np.zeros((len(masks), *masks.shape[2:]), np.min_scalar_type(masks.shape[1]))
        for row, plane, of_row in zip(self.rows, labels, masks, strict=True):
            for label, mask in enumerate(of_row, 1):
                np.copyto(plane, label, where=mask)
            if np.count_nonzero(plane) < np.count_nonzero(of_row):
                raise DicomprepError(f"Some classes overlap in row {row}, so they make no label map. Use `masks`.")
        return labels


class Segmenter(nn.Module):
    """A segmentation network bundled with its preprocessing, its series and its class names.

    Args:
        model: A 2D or 3D network; or a list of them, such as those of several folds, whose probabilities are averaged.
        cache: The one that it is trained on. It remembers the recipe.
        transform: The one that it is trained with.
        names: The names of the classes.
        patches: For a 3D network, those that it is trained on. Their size, spacing and overlap count.
        beside: The loader's further series.
        rows: The rows that it is trained on; by default those that no channel has taken. It remembers their modalities,
            body parts and views; and their kind of series, if their patients have others.
        where: For each series, the first included, a test by which to know it among new images, or None. By default
            the modality tells, or else the echo, or else the series descriptions that were seen in training. NIfTI
            files are known by the ends of their names, such as `_0001` or `_flair`.
        activation: What turns its outputs into probabilities. With "sigmoid" there is an output for each name, and
            classes may overlap. With "softmax" the first output is the background, which `names` leave out or call
            "background". "none" is for a network that ends in either. By default the number of outputs tells.
        threshold: Mark each class wherever its probability is above this. By default it is a half; or with a
            background, the likeliest class is chosen.

    Examples:
        >>> transform = dp.BatchTransform([0.5], [0.25], windows=["bone"])
        >>> dp.Segmenter(torch.nn.Conv3d(1, 1, 1), ct, transform, ["bone"], dp.Patches(32, 4.0)).save("a.safetensors")
        >>> dp.Segmenter.load("a.safetensors", model=torch.nn.Conv3d(1, 1, 1)).names
        ['bone']
    """

    def __init__(
        self,
        model: Networks,
        cache: Cache | PathLike,
        transform: BatchTransform,
        names: Sequence[str],
        patches: Patches | None = None,
        beside: Sequence[Channel] = (),
        *,
        rows: ArrayLike | None = None,
        where: Sequence[str | None] | None = None,
        activation: str | None = None,
        threshold: float | None = None,
    ) -> None:
        first = Channel(as_cache(cache), transform, rows)
        trained = [
            (channel, channel.cache.rows if channel.rows is None else channel.rows)
            for channel in check_channels(beside)
        ]
        taken = [channel_rows for channel, channel_rows in trained if channel.cache.path == first.cache.path]
        free = np.setdiff1d(first.cache.rows, np.concatenate([np.empty(0, np.int64), *taken]))
        rows = first.rows if first.rows is not None else free if free.size else first.cache.rows
        if first.rows is None and trained:
            check_one_series_each(first.cache, rows)
        if not isinstance(patches, Patches | None):
            raise SettingError(f"patches must be the dp.Patches used in training, or None, not {patches!r}.")
        series = learn_inputs([(first, rows), *trained], where)
        for population in (one.population for one in series):
            population.check_anonymous(paths=True)
        names = [names] if isinstance(names, str) else [str(name) for name in names]
        outputs, last = self._set_up(running.as_networks(model), series, patches)
        activation = activation and one_of("activation", activation, ACTIVATIONS)
        self._take_names(names, outputs, settle_activation(activation, names, outputs, last))
        self.threshold = _parse_threshold(threshold)
        self.cohort: dict[str, int] | None = cohort_of(first.cache, rows)
        self._flipped_axes = running.flips_of(transform, patches)

    def _set_up(
        self, networks: list[nn.Module], series: list[Input], patches: Patches | None, may_stretch: bool = False
    ) -> tuple[int, str | None]:
        """Returns how many outputs the networks have, and the activation that they end in, if any."""
        super().__init__()
        self.model = networks[0] if len(networks) == 1 else nn.ModuleList(networks)
        self._may_stretch = may_stretch
        self.inputs = series
        self.patches = patches and Patches(
            patches.shape, parse_spacing(patches.spacing).tolist(), grid=True, overlap=patches.overlap
        )
        first = series[0].transform
        if patches and (first.size or first.crop or any(one.transform.slices for one in series)):
            raise SettingError("With patches, the transform takes no size, crop or slices. The patches have the size.")
        size = patches.shape if patches else first.size or first.crop or series[0].recipe.shape
        self._form = InputForm(sum(len(one.transform.mean) for one in series), size)
        for network in networks:
            checkpoints.check_state(network)
        (outputs, last), *others = {_describe_outputs(network, self._form, may_stretch) for network in networks}
        if others:
            raise SettingError("The networks of an ensemble must have equally many outputs, and end alike.")
        self._usual_batch_size = min(max(_USUAL_LOGITS // (4 * outputs * math.prod(size)), 1), 4)
        return outputs, last

    def _take_names(self, names: list[str], outputs: int, activation: str) -> None:
        self.activation = activation
        names_the_background = activation != "sigmoid" and len(names) == outputs > 1 and is_background(names[0])
        self.names = names[names_the_background:]
        self._has_background = outputs > len(self.names)
        allowed = {"sigmoid": [0], "softmax": [1], "none": [0, 1]}[activation]
        if outputs - len(self.names) not in allowed or not 0 < len(set(self.names)) == len(self.names):
            raise SettingError(
                f"The model has {outputs} outputs, so it needs as many different names under a sigmoid, or one fewer "
                f"under a softmax, whose first output is the background; not {names[:20]}."
            )

    @property
    def networks(self) -> list[nn.Module]:
        """The one network, or those of the ensemble."""
        return running.as_networks(self.model)

    def forward(self, images: Tensor) -> Tensor:
        """Give the network's outputs for a loader's images. An ensemble gives its mean probabilities."""
        return self._outputs(images, [()])

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whose metadata holds all but the network's code.

        Args:
            path: Such as "model.safetensors".
        """
        state, networks = checkpoints.pack(self.networks, [checkpoints.OWN] * len(self.networks), self._form)
        settings = {
            "version": VERSION,
            "inputs": [series.to_dict() for series in self.inputs],
            "patches": self.patches and {name: getattr(self.patches, name) for name in ("size", "spacing", "overlap")},
            "may_stretch": self._may_stretch,
            "activation": self.activation,
            "threshold": self.threshold,
            "flipped_axes": self._flipped_axes,
        }
        checkpoints.write(path, state, networks | {"names": self.names, "cohort": self.cohort, "segmenter": settings})

    @classmethod
    def load(cls, path: PathLike, model: Networks | None = None) -> "Segmenter":
        """Open a checkpoint: on the CPU, in float32 and in evaluation mode.

        Args:
            path: What `save` wrote.
            model: A module of the kind that was saved, to fill with the weights. For an ensemble it is copied; or give
                a list.
        """
        with checkpoints.reading(path) as (state, about):
            if (settings := about.get("segmenter")) is None:
                raise DicomprepError(f"{path} holds a classifier. Open it with dp.Classifier.load.")
            check_version(path, settings["version"], VERSION)
            self = cls.__new__(cls)
            series = list(map(Input.from_dict, settings["inputs"]))
            patches = settings["patches"] and Patches(**settings["patches"])
            # Version 1 took a 2D network with a smaller output, and stretched that over the plane.
            may_stretch = settings.get("may_stretch", settings["version"] == 1 and not patches)
            outputs, last = cls._set_up(
                self, checkpoints.unpack(state, about, model, path), series, patches, may_stretch
            )
            unstated = "none" if last else by_the_count(outputs, about["names"])
            self._take_names(about["names"], outputs, settings.get("activation", unstated))
            self.threshold = settings.get("threshold")
            self.cohort = about.get("cohort")
            self._flipped_axes = settings.get("flipped_axes", running.flips_of(series[0].transform))
            return self.eval()

    def predict(
        self,
        sources: SegmenterSources,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        where: Where = (),
        allow: Where = (),
        threshold: float | None = None,
        tta: bool = False,
        probabilities: bool = False,
        strict: bool = False,
        note: Note | None = None,
        **options: Any,
    ) -> Iterator[Segmentation]:
        """Segment one stack at a time, without augmentation.

        A stack that lacks a channel, or has a file that fails, is left out. A warning counts those after the last one.

        Args:
            sources: What `ingest` takes; or a cache, or a list of caches, that have the recipes of the input.
            rows: For caches: only the stacks of these rows, of the first series' cache.
            batch_size: Patches or planes in each batch; by default 4, or fewer if their logits would take over 512 MB.
            where: Only the stacks that pass these tests, as `Cache.select` takes them.
            allow: Tests that replace the first series' own of the same attribute, such as "BodyPartExamined=*".
                One for a further series begins with its number, as in "1:SeriesDescription=PET AC".
            threshold: In place of the segmenter's own.
            tta: Average over the flips that training used.
            probabilities: Give each result its `probabilities` too. They take 4 bytes for each voxel and class.
            strict: Raise if any file or stack fails.
            note: Is told of each that was left out, with its reason, in place of the warning.
            **options: For `ingest`, such as `workers`.
        """
        left_out = LeftOut()
        options |= {"where": where, "allow": allow, "threshold": threshold, "tta": tta, "probabilities": probabilities}
        yield from self.segmenting(sources, left_out, rows, batch_size, strict=strict, **options)
        left_out.tell(note)

    def segmenting(
        self,
        sources: SegmenterSources,
        left_out: LeftOut,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        modality: Texts = (),
        where: Where = (),
        allow: Where = (),
        threshold: float | None = None,
        tta: bool = False,
        probabilities: bool = False,
        strict: bool = False,
        only: Callable[[Cache, Rows], Rows] | None = None,
        **options: Any,
    ) -> Iterator[Segmentation]:
        """The results of `predict`, for the commands and for `evaluate`. They keep the account of what is left out.

        `only` chooses among the stacks, by their first rows.
        """
        batch_size = self._usual_batch_size if batch_size is None else whole("batch_size", batch_size)
        flips = running.mirrorings(self._flipped_axes if tta else ())
        marking = self._marking(_parse_threshold(threshold) or self.threshold, len(flips), probabilities)
        filters = Selection.parse(modality=modality, where=where).conditions
        choice = StackChoice(allowing(self.inputs, allow), bool(self.patches), left_out)
        done = 0
        with choice.opened(sources, rows, filters, options) as (cache, stacks, partners):
            if only:
                chosen = set(only(cache, np.array([stack.rows[0] for stack in stacks], np.int64)).tolist())
                stacks = [stack for stack in stacks if stack.rows[0] in chosen]
            for stack in stacks:
                if strict:
                    left_out.check_strict()
                is_erased = cache.is_erased(stack.rows, lately=True).any()
                found = None if is_erased else self._segment(stack, cache, partners, marking, flips, batch_size)
                if found is None:
                    obstacle = obstacles.ERASURE if is_erased else obstacles.NOT_A_NUMBER
                    left_out.omissions += obstacles.omissions_of(cache, {stack.rows[0]: obstacle}, "stack")
                    continue
                done += 1
                yield found
        if not done:
            left_out.purpose = left_out.purpose or choice.purpose
            raise NothingToPredict(f"There is no stack to segment. {left_out.in_short()}")
        if strict:
            left_out.check_strict()

    def _marking(self, threshold: float | None, flips: int, with_probabilities: bool) -> Marking:
        is_averaged = flips * len(self.networks) > 1
        activation = (lambda scores: scores) if is_averaged else partial(self._probabilities, axis=0)
        as_bits = threshold is not None or not self._has_background
        return Marking(len(self.names), activation, as_bits, threshold or 0.5, with_probabilities)

    def _probabilities(self, outputs: Tensor, axis: int) -> Tensor:
        if self.activation == "none":
            return outputs
        return outputs.softmax(axis) if self.activation == "softmax" else outputs.sigmoid()

    def _outputs(self, images: Tensor, flips: list[Flip]) -> Tensor:
        """The outputs of the one network; or of several networks or flips, their mean probabilities."""
        runs = len(self.networks) * len(flips)
        total: Any = 0
        for flip, outputs in running.each_output(self.networks, flips, images):
            if not _lies_on(outputs, images.shape, self._may_stretch):  # as some do only for an odd size
                raise SettingError(
                    f"The model gives {tuple(outputs.shape)} for {tuple(images.shape)}. {_KEEP_THE_SIZE}."
                )
            if runs == 1:
                return outputs
            total = total + self._probabilities(outputs.float(), 1).flip(flip)
        return total / runs

    def _segment(
        self, stack: Stack, cache: Cache, partners: list[Partner], marking: Marking, flips: list[Flip], batch_size: int
    ) -> Segmentation | None:
        """The masks of a stack, or None if the network gives NaN."""
        device, dtype = running.placing_of(self.networks[0], self.inputs[0].transform)
        maker = self.inputs[0].transform.maker(False)
        maker = maker._replace(output=maker.output._replace(device=device, dtype=dtype))
        makers = [maker_beside(series.transform, maker, False) for series in self.inputs[1:]]
        window = SlidingWindow(cache, stack, self.patches, maker, list(zip(makers, partners, strict=True)))
        extremes: list[Tensor] = []  # they are looked at last, so that a GPU is never waited for

        def network(images: Tensor) -> Tensor:
            outputs = self._outputs(images, flips)
            extremes.extend(outputs.aminmax() if self.activation == "none" else [outputs.amax()])
            return outputs

        with running.evaluating(self.model):
            codes, probabilities = window.run(network, marking, batch_size)
        low, high = map(float, torch.stack(extremes).float().aminmax())
        if not math.isfinite(high):
            return None
        if self.activation == "none" and not -0.01 <= low <= high <= 1.01:
            raise SettingError(
                f"With activation='none' the network must give probabilities, but it gives {low:.3g} to {high:.3g}."
            )
        masks: Any = MaskArray(codes, len(self.names), marking.as_bits)
        if len(self.names) == 1:
            masks = codes.view(bool)
        elif masks.nbytes <= min(_LARGEST_ARRAY, machine.free_memory() // 2):
            masks = masks[:]
        found = Segmentation(cache, np.array(stack.rows), cast(NDArray[np.bool_], masks))
        found.names = list(self.names)
        found.probabilities = probabilities
        return found


def _parse_threshold(threshold: float | None) -> float | None:
    if threshold is not None and not 0 < within("threshold", threshold, 0, 1) < 1:
        raise SettingError(f"A threshold of {threshold} would mark every voxel or none. Give one between 0 and 1.")
    return threshold and float(threshold)


def _lies_on(logits: Tensor, shape: Sequence[int], may_stretch: bool) -> bool:
    """Whether logits have a value for each pixel of an input of some shape."""
    return logits.ndim == len(shape) and (may_stretch or logits.shape[2:] == tuple(shape[2:]))


def _describe_outputs(model: nn.Module, form: InputForm, may_stretch: bool) -> tuple[int, str | None]:
    """How many outputs a network gives each pixel, and the activation that it ends in, if any.

    Raises unless they lie on its input's pixels, or `may_stretch`.
    """
    model = on_cpu(model)
    # Two samples keep a 3D network from taking a 2D batch for one volume.
    for shape in (next(form.shapes(2)), (4 - len(form.size), form.channels, *form.size)):
        try:
            logits, last = with_final_activation(model, partial(checkpoints.run_fixed, model, shape))
        except Exception as error:  # networks object to an input in every way
            problem = f"it fails with: {cause(error)}. Check `beside` for its channels, and `patches` for 2D or 3D"
            continue
        if not isinstance(logits, Tensor):
            problem = f"it gives a {type(logits).__name__}. Wrap it in a module that returns one tensor"
        elif not _lies_on(logits, shape, may_stretch):
            problem = f"it gives {tuple(logits.shape)}. {_KEEP_THE_SIZE}"
        else:
            return logits.shape[1], last
    raise SettingError(f"The model gives no map of logits for an input of {shape}: {problem}.")
