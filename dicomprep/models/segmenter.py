"""`dp.Segmenter`: a segmentation network bundled with its preprocessing, which goes from DICOM files to masks."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from dicomprep import machine, temporary
from dicomprep.arrays import Rows
from dicomprep.batches.channels import Channel, check_channels, maker_beside
from dicomprep.batches.partners import AMBIGUOUS, NONE, Partner, find_partners, why_unpaired
from dicomprep.batches.patches import Patches
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import PATH, Where, parse_conditions, split_commas
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.resampling import parse_spacing
from dicomprep.cache.stacks import Stack
from dicomprep.checks import check_version, whole
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.glossary import ERASED, FAILURES
from dicomprep.labels.masks.mask_array import MaskArray
from dicomprep.models import checkpoints
from dicomprep.models.architectures import on_cpu
from dicomprep.models.channel_filters import Input, check_one_series_each, learn_inputs
from dicomprep.models.sliding_window import SlidingWindow
from dicomprep.recipe import differences
from dicomprep.text import commonest, count, printable

VERSION = 2
_USUAL_LOGITS = 512_000_000  # bytes in a batch
_LARGEST_ARRAY = 1 << 30  # bytes of a stack's masks. Larger ones stay packed
_KEEP_THE_SIZE = "Pad its convolutions, or upsample or crop its output to its input's size in its `forward`"

SegmenterSources = Cache | PathLike | Sequence[Cache | PathLike]


class Segmentation(NamedTuple):
    """The masks of one stack, as the first arguments of `export_masks`.

    Masks that would take over 1 GiB, or half of the free memory, stay packed in a read-only stand-in for their array.
    That unpacks only what you index, such as `masks[:, 0]`. `export_masks` and `label_map` never need it whole.

    Examples:
        >>> network = torch.nn.Conv2d(1, 1, 1)
        >>> segmenter = dp.Segmenter(network, ct, dp.BatchTransform(zscore=True), ["bone"])
        >>> [found.masks.shape for found in segmenter.predict(ct)]
        [(12, 1, 224, 224)]
    """

    cache: Cache  #: where the sources were files, it lasts only as long as the loop
    rows: Rows
    masks: NDArray[np.bool_]  #: (rows, classes, H, W)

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
        model: A 2D or 3D network. With an output for each name, classes may overlap, and each has a sigmoid. With one
            more, the first is the background, and a softmax chooses.
        cache: The one that it is trained on. It remembers the recipe and the modality.
        transform: The one that it is trained with.
        names: The names of the classes.
        patches: For a 3D network, those that it is trained on. Their size, spacing and overlap count.
        beside: The loader's further series.
        rows: The rows that it is trained on; by default those that no channel has taken.
        where: For each series, the first included, a test by which to know it among new images, or None. By default
            the modality tells, or else the echo, or else the series descriptions that were seen in training. NIfTI
            files are known by the ends of their names, such as `_0001` or `_flair`.

    Examples:
        >>> transform = dp.BatchTransform([0.5], [0.25], windows=["bone"])
        >>> dp.Segmenter(torch.nn.Conv3d(1, 1, 1), ct, transform, ["bone"], dp.Patches(32, 4.0)).save("a.safetensors")
        >>> dp.Segmenter.load("a.safetensors", model=torch.nn.Conv3d(1, 1, 1)).names
        ['bone']
    """

    def __init__(
        self,
        model: nn.Module,
        cache: Cache | PathLike,
        transform: BatchTransform,
        names: Sequence[str],
        patches: Patches | None = None,
        beside: Sequence[Channel] = (),
        *,
        rows: ArrayLike | None = None,
        where: Sequence[str | None] | None = None,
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
        self._set_up(model, learn_inputs([(first, rows), *trained], where), names, patches)

    def _set_up(
        self,
        model: nn.Module,
        inputs: list[Input],
        names: Sequence[str],
        patches: Patches | None,
        may_stretch: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not isinstance(patches, Patches | None):
            raise SettingError("model must be a torch.nn.Module, and patches a dp.Patches or None.")
        self.model = model
        self._may_stretch = may_stretch
        self.inputs = inputs
        self.names = [names] if isinstance(names, str) else [str(name) for name in names]
        self.patches = patches and Patches(
            patches.shape, parse_spacing(patches.spacing).tolist(), grid=True, overlap=patches.overlap
        )
        first = inputs[0].transform
        if patches and (first.size or first.crop or any(series.transform.slices for series in inputs)):
            raise SettingError("With patches, the transform takes no size, crop or slices. The patches have the size.")
        size = patches.shape if patches else first.size or first.crop or inputs[0].recipe.shape
        self._input = sum(len(series.transform.mean) for series in inputs), size
        checkpoints.check_state(model)
        outputs = _count_outputs(model, *self._input, may_stretch)
        if outputs - len(self.names) not in (0, 1) or not 0 < len(set(self.names)) == len(self.names):
            raise SettingError(
                f"The model has {outputs} outputs, so it needs as many different names, or one fewer "
                f"where the first is the background; not {self.names[:20]}."
            )
        self._usual_batch_size = min(max(_USUAL_LOGITS // (4 * outputs * math.prod(size)), 1), 4)
        self._has_background = outputs > len(self.names)

    def forward(self, images: Tensor) -> Tensor:
        """Give the logits of a loader's images."""
        return checkpoints.logits_of(self.model(images))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whose metadata holds all but the network's code.

        Args:
            path: Such as "model.safetensors".
        """
        state, network = checkpoints.pack(self.model, checkpoints.OWN, *self._input)
        patches = self.patches and {name: getattr(self.patches, name) for name in ("size", "spacing", "overlap")}
        settings = {"version": VERSION, "inputs": [series.to_dict() for series in self.inputs], "patches": patches}
        settings["may_stretch"] = self._may_stretch
        checkpoints.write(path, state, network | {"names": self.names, "segmenter": settings})

    @classmethod
    def load(cls, path: PathLike, model: nn.Module | None = None) -> "Segmenter":
        """Open a checkpoint: on the CPU, in float32 and in evaluation mode.

        Args:
            path: What `save` wrote.
            model: A module of the kind that was saved, to fill with the weights.
        """
        with checkpoints.reading(path) as (state, about):
            if (settings := about.get("segmenter")) is None:
                raise DicomprepError(f"{path} holds a classifier. Open it with dp.Classifier.load.")
            check_version(path, settings["version"], VERSION)
            segmenter = cls.__new__(cls)
            inputs = list(map(Input.from_dict, settings["inputs"]))
            patches = settings["patches"] and Patches(**settings["patches"])
            network = checkpoints.unpack(state, about, model, path)
            # Version 1 took a 2D network with a smaller output, and stretched that over the plane.
            may_stretch = settings.get("may_stretch", settings["version"] == 1 and not patches)
            cls._set_up(segmenter, network, inputs, about["names"], patches, may_stretch)
            return segmenter.eval()

    def predict(
        self,
        sources: SegmenterSources,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        where: Where = (),
        note: Callable[[str], None] = warnings.warn,
        **options: Any,
    ) -> Iterator[Segmentation]:
        """Segment one stack at a time, without augmentation. A stack that lacks a channel is left out and counted.

        Args:
            sources: What `ingest` takes; or a cache, or a list of caches, that have the recipes of the input.
            rows: For caches: only the stacks of these rows, of the first series' cache.
            batch_size: Patches or planes in each batch; by default 4, or fewer if their logits would take over 512 MB.
            where: Only the stacks that pass these tests, as `Cache.select` takes them.
            note: Is told what was left out.
            **options: For `ingest`, such as `workers`.
        """
        left_out: Counter[str] = Counter()
        done = 0
        batch_size = self._usual_batch_size if batch_size is None else whole("batch_size", batch_size)
        with self._caches(sources, rows is not None, options) as (cache, *others):
            for series, its_cache in zip(self.inputs, (cache, *others), strict=True):
                series.transform.check_predicting_on(its_cache)
            chosen = cache.select(where, rows=self.inputs[0].rows_in(cache))
            chosen = chosen if rows is None else np.intersect1d(chosen, cache.check_rows(rows))
            pairs = zip(others, self.inputs[1:], strict=True)
            partners = [
                find_partners(cache, chosen, other, series.rows_in(other), series.on) for other, series in pairs
            ]
            for number in np.unique(cache.stack_index.number[chosen]).tolist():
                stack = cache.stack_index.stacks[number]
                is_erased = cache.is_erased(stack.rows, lately=True).any()
                if obstacle := ERASED if is_erased else self._obstacle(stack, cache, partners):
                    left_out[obstacle] += 1
                    continue
                with checkpoints.evaluating(self.model), torch.no_grad():
                    masks = self._segment(stack, cache, partners, batch_size)
                done += 1
                yield Segmentation(cache, np.array(stack.rows), masks)
            if rows is None and not where:
                left_out += Counter({"without the first series": self._unused(partners)})
        account = f"Left out {count(left_out.total(), 'stack')}: {commonest(left_out)}." if left_out else ""
        if not done:
            wanted = " with ".join(series.describe() for series in self.inputs)
            raise DicomprepError(f"There is no stack to segment. The model takes {wanted}. {account}".strip())
        if left_out:
            note(account)

    @contextmanager
    def _caches(self, sources: SegmenterSources, has_rows: bool, options: dict[str, Any]) -> Iterator[list[Cache]]:
        """Yield a cache for each input. Files are ingested just as a training cache is, once for each recipe."""
        given = [sources] if isinstance(sources, Cache | str | os.PathLike) else list(sources)
        storage = options.get("storage_options")
        if all(isinstance(source, Cache) or names_a_cache(source, storage) for source in given):
            caches = [
                source if isinstance(source, Cache) else Cache(source, storage_options=storage) for source in given
            ]
            yield [_cache_for(series, caches) for series in self.inputs]
            return
        if has_rows or any(isinstance(source, Cache) for source in given):
            raise SettingError("Give either caches, or DICOM sources. rows are those of a cache.")
        with temporary.Folder() as scratch:
            made: dict[object, Cache] = {}
            for key in dict.fromkeys(map(_ingest_key, self.inputs)):
                alike = [series for series in self.inputs if _ingest_key(series) == key]
                made[key] = _ingest(given, scratch / str(len(made)), alike, options)
            yield [made[_ingest_key(series)] for series in self.inputs]

    def _unused(self, partners: list[Partner]) -> int:
        """Count the stacks of the further series that were paired with no stack of the first.

        A series is not counted if any stack had no clear partner in it.
        """
        return sum(
            np.setdiff1d(
                other.stack_index.number[series.rows_in(other)], other.stack_index.number[rows[rows >= 0]]
            ).size
            for series, (other, rows) in zip(self.inputs[1:], partners, strict=True)
            if not np.isin(rows, list(AMBIGUOUS)).any()
        )

    def _obstacle(self, stack: Stack, cache: Cache, partners: list[Partner]) -> str | None:
        """The reason why a stack can't be segmented, if there is one."""
        found = [(other, int(rows[stack.rows[0]])) for other, rows in partners]
        for series, (_, row) in zip(self.inputs[1:], found, strict=True):
            if row < 0:
                return "without a channel" if row == NONE else why_unpaired(row, series.on)
        try:
            for other, row in found + [(cache, stack.rows[0])] * bool(self.patches):
                other.stack_index.volume_of(row)
        except DicomprepError:
            return "no whole volume"
        for series, (other, row) in zip(self.inputs, [(cache, stack.rows[0]), *found], strict=True):
            needs_one_scale = series.transform.zscore and not series.transform.count_padding
            if needs_one_scale and not other.stack_index.has_one_scale[row]:
                return "with slices that were windowed differently"
        return None

    def _segment(self, stack: Stack, cache: Cache, partners: list[Partner], batch_size: int) -> NDArray[np.bool_]:
        weight = next(self.model.parameters())
        maker = self.inputs[0].transform.maker(False)
        maker = maker._replace(output=maker.output._replace(device=weight.device, dtype=weight.dtype))
        makers = [maker_beside(series.transform, maker, False) for series in self.inputs[1:]]
        window = SlidingWindow(cache, stack, self.patches, maker, list(zip(makers, partners, strict=True)))
        codes = window.run(self._checked_logits, len(self.names), self._has_background, batch_size)
        masks = MaskArray(codes, len(self.names), as_bits=not self._has_background)
        if len(self.names) == 1:
            return codes.view(bool)
        stays_packed = masks.nbytes > min(_LARGEST_ARRAY, machine.free_memory() // 2)
        return cast(NDArray[np.bool_], masks) if stays_packed else masks[:]

    def _checked_logits(self, images: Tensor) -> Tensor:
        """A network that kept the size of a small input may still change another, such as an odd one."""
        logits = self(images)
        if not _lies_on(logits, images.shape, self._may_stretch):
            raise SettingError(f"The model gives {tuple(logits.shape)} for {tuple(images.shape)}. {_KEEP_THE_SIZE}.")
        return logits


def _lies_on(logits: Tensor, shape: Sequence[int], may_stretch: bool) -> bool:
    """Whether logits have a value for each pixel of an input of some shape."""
    return logits.ndim == len(shape) and (may_stretch or logits.shape[2:] == tuple(shape[2:]))


def _count_outputs(model: nn.Module, channels: int, size: tuple[int, ...], may_stretch: bool) -> int:
    """How many logits a network gives each pixel. Raises unless they lie on its input's pixels, or `may_stretch`."""
    # A small input spares time. Two samples keep a 3D network from taking a 2D batch for one volume.
    for shape in ((2, channels, *checkpoints.SMALL[len(size)]), (4 - len(size), channels, *size)):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                logits = checkpoints.logits_of(on_cpu(model)(torch.zeros(shape, device="cpu")))
        except Exception as error:  # networks object to an input in every way
            problem = f"it fails with: {cause(error)}. Check `beside` for its channels, and `patches` for 2D or 3D"
            continue
        if not isinstance(logits, Tensor):
            problem = f"it gives a {type(logits).__name__}. Wrap it in a module that returns one tensor"
        elif not _lies_on(logits, shape, may_stretch):
            problem = f"it gives {tuple(logits.shape)}. {_KEEP_THE_SIZE}"
        else:
            return logits.shape[1]
    raise SettingError(f"The model gives no map of logits for an input of {shape}: {problem}.")


def _path_test(series: Input) -> str | None:
    """An input's test, if that is one of its files' paths."""
    return series.where if series.where and parse_conditions(series.where)[0].keyword == PATH else None


def _ingest_key(series: Input) -> object:
    """Equal for the inputs that share one ingest."""
    return series.recipe, _path_test(series)


def _ingest(sources: list, folder: Path, alike: list[Input], options: dict[str, Any]) -> Cache:
    """Cache the files of some inputs that have one `_ingest_key`. Raises if any of those can't be read."""
    from dicomprep.pipeline.ingest import ingest  # only now, since segmenting a cache needs no decoder

    modalities = [name for series in alike for name in series.values["modality"]]
    conditions = [condition for series in alike if series.where for condition in parse_conditions(series.where)]
    path_test = _path_test(alike[0])
    settings: dict[str, Any] = {
        "progress": False,
        "modality": modalities if all(modalities) else (),
        "tags": [condition.keyword for condition in conditions if condition.keyword != PATH],
        "where": path_test or (),
    }
    formats = [*split_commas(options.get("formats")), *(name for series in alike for name in series.formats)]
    settings |= options
    settings["formats"] = formats
    ingest(sources, folder, alike[0].recipe, **settings)
    cache = Cache(folder)
    failed = [skip for skip in cache.skipped.to_pylist() if skip["reason"] in FAILURES]
    if path_test:
        failed = [skip for skip in failed if conditions[0].holds(skip["path"])]
    if failed:  # a series that lacks its last slices would pass for whole
        first = min(failed, key=lambda skip: skip["path"])
        raise DicomprepError(
            printable(f"{count(len(failed), 'file')} can't be read, such as {first['path']}: {first['detail']}. ")
            + "A series may be incomplete without them. Mend them, or leave their studies out of the sources."
        )
    return cache


def _cache_for(series: Input, caches: list[Cache]) -> Cache:
    """The one among some caches that has a series under its recipe."""
    fitting = [cache for cache in caches if cache.recipe == series.recipe]
    if not fitting:
        raise DicomprepError(
            f"No cache has the recipe of the model's {series.describe()}: "
            f"{differences(caches[0].recipe, series.recipe)}. Give a cache for each series, or the DICOM files."
        )
    holding = [cache for cache in fitting if series.rows_in(cache).size]
    if len(holding) > 1:
        raise SettingError(f"{holding[0].path} and {holding[1].path} hold the same kind of series. Give one of them.")
    return (holding or fitting)[0]
