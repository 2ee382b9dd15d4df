"""`dp.Segmenter`: a segmentation network bundled with its preprocessing, which goes from DICOM files to masks."""

import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from dicomprep import temporary
from dicomprep.arrays import Rows
from dicomprep.batches.channels import SEVERAL, Channel, Partner, check_channels, find_partners, maker_beside
from dicomprep.batches.loader import Batch
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.patches import Patches
from dicomprep.batches.samplers import RowSamples, Sampled, Samples, with_channels
from dicomprep.batches.stitcher import Stitcher
from dicomprep.batches.transform import BatchTransform
from dicomprep.cache.conditions import Where, parse_conditions
from dicomprep.cache.packed.pack import names_a_cache
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.resampling import parse_spacing
from dicomprep.cache.stacks import Stack
from dicomprep.checks import check_version, whole
from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.glossary import ERASED, FAILURES
from dicomprep.models import checkpoints
from dicomprep.models.channel_filters import Input, learn_inputs
from dicomprep.recipe import differences
from dicomprep.text import commonest, count, printable

VERSION = 1
_OVERLAP = 0.25  # of the crops of a 2D network

SegmenterSources = Cache | PathLike | Sequence[Cache | PathLike]
#: Runs the network on some samples, and gives the probabilities of the classes.
_Run = Callable[[Samples, Sampled], Tensor]


class Segmentation(NamedTuple):
    """The masks of one stack, as the first arguments of `export_masks`.

    Examples:
        >>> network = torch.nn.Conv2d(1, 1, 1)
        >>> segmenter = dp.Segmenter(network, ct, dp.BatchTransform(zscore=True), ["bone"])
        >>> [found.masks.shape for found in segmenter.predict(ct)]
        [(12, 1, 224, 224)]
    """

    cache: Cache  #: where the sources were files, it lasts only as long as the loop
    rows: Rows
    masks: NDArray[np.bool_]  #: (rows, classes, H, W)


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
            the modality tells, or else the echo, or else the series descriptions that were seen in training.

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
            (channel.cache, channel.transform, channel.cache.rows if channel.rows is None else channel.rows)
            for channel in check_channels(beside)
        ]
        taken = [channel_rows for other, _, channel_rows in trained if other.path == first.cache.path]
        free = np.setdiff1d(first.cache.rows, np.concatenate([np.empty(0, np.int64), *taken]))
        rows = first.rows if first.rows is not None else free if free.size else first.cache.rows
        self._set_up(model, learn_inputs([(first.cache, transform, rows), *trained], where), names, patches)

    def _set_up(self, model: nn.Module, inputs: list[Input], names: Sequence[str], patches: Patches | None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not isinstance(patches, Patches | None):
            raise SettingError("model must be a torch.nn.Module, and patches a dp.Patches or None.")
        self.model = model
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
        tried = checkpoints.try_copy(model, *self._input)[1]
        if tried is None or tried.outputs.ndim != 2 + len(size):
            raise SettingError(f"The model gives no map of logits for {self._input[0]} channels of {size}.")
        if tried.outputs.shape[1] - len(self.names) not in (0, 1) or not 0 < len(set(self.names)) == len(self.names):
            raise SettingError(
                f"The model has {tried.outputs.shape[1]} outputs, so it needs as many different names, or one fewer "
                f"where the first is the background; not {self.names[:20]}."
            )
        self._has_background = tried.outputs.shape[1] > len(self.names)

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
            cls._set_up(segmenter, checkpoints.unpack(state, about, model, path), inputs, about["names"], patches)
            return segmenter.eval()

    def predict(
        self,
        sources: SegmenterSources,
        rows: ArrayLike | None = None,
        batch_size: int = 4,
        *,
        where: Where = (),
        note: Callable[[str], None] = warnings.warn,
        **options: Any,
    ) -> Iterator[Segmentation]:
        """Segment one stack at a time, without augmentation. A stack that lacks a channel is left out and counted.

        Args:
            sources: What `ingest` takes; or a cache, or a list of caches, that have the recipes of the input.
            rows: For caches: only the stacks of these rows, of the first series' cache.
            batch_size: Patches or planes in each batch.
            where: Only the stacks that pass these tests, as `Cache.select` takes them.
            note: Is told what was left out.
            **options: For `ingest`, such as `workers`.
        """
        left_out: Counter[str] = Counter()
        done = 0
        with self._caches(sources, rows is not None, options) as (cache, *others):
            chosen = cache.select(where, rows=self.inputs[0].rows_in(cache))
            chosen = chosen if rows is None else np.intersect1d(chosen, cache.check_rows(rows))
            pairs = zip(others, self.inputs[1:], strict=True)
            partners = [find_partners(cache, chosen, other, series.rows_in(other)) for other, series in pairs]
            for number in np.unique(cache.stack_index.number[chosen]).tolist():
                stack = cache.stack_index.stacks[number]
                is_erased = cache.is_erased(stack.rows, lately=True).any()
                if obstacle := ERASED if is_erased else self._obstacle(stack, cache, partners):
                    left_out[obstacle] += 1
                    continue
                with checkpoints.evaluating(self.model), torch.no_grad():
                    masks = self._segment(stack, cache, partners, whole("batch_size", batch_size))
                done += 1
                yield Segmentation(cache, np.array(stack.rows), masks)
            if rows is None and not where:
                left_out += Counter({"without the first series": self._unused(partners)})
        account = f"Left out {count(left_out.total(), 'stack')}: {commonest(left_out)}." if left_out else ""
        if not done:
            wanted = " with ".join(",".join(map(str, series.values["modality"])) for series in self.inputs)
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
        from dicomprep.pipeline.ingest import ingest  # only now, since segmenting a cache needs no decoder

        with temporary.Folder() as scratch:
            made = {}
            for number, recipe in enumerate(dict.fromkeys(series.recipe for series in self.inputs)):
                modalities = [
                    name for series in self.inputs if series.recipe == recipe for name in series.values["modality"]
                ]
                tags = [keyword for series in self.inputs if series.where for keyword in _keywords(series.where)]
                settings = {"progress": False, "modality": modalities if all(modalities) else (), "tags": tags}
                ingest(given, scratch / str(number), recipe, **settings | options)  # type: ignore[arg-type]
                made[recipe] = Cache(scratch / str(number))
            failed = {
                skip["path"]
                for cache in made.values()
                for skip in cache.skipped.to_pylist()
                if skip["reason"] in FAILURES
            }
            if failed:  # a series that lacks its last slices would pass for whole
                raise DicomprepError(
                    printable(f"{count(len(failed), 'file')} can't be read, such as {min(failed)}. ")
                    + "A series may be incomplete without them. Mend them, or leave their studies out of the sources."
                )
            yield [made[series.recipe] for series in self.inputs]

    def _unused(self, partners: list[Partner]) -> int:
        """Count the stacks of the further series that were paired with no stack of the first.

        A series is not counted if any stack had several possible partners in it.
        """
        return sum(
            np.setdiff1d(
                other.stack_index.number[series.rows_in(other)], other.stack_index.number[rows[rows >= 0]]
            ).size
            for series, (other, rows) in zip(self.inputs[1:], partners, strict=True)
            if SEVERAL not in rows
        )

    def _obstacle(self, stack: Stack, cache: Cache, partners: list[Partner]) -> str | None:
        """The reason why a stack can't be segmented, if there is one."""
        found = [(other, int(rows[stack.rows[0]])) for other, rows in partners]
        if missing := [row for _, row in found if row < 0]:
            return "with several possible partners" if SEVERAL in missing else "without a channel"
        try:
            for other, row in found + [(cache, stack.rows[0])] * bool(self.patches):
                other.stack_index.volume_of(row)
        except DicomprepError:
            return "no whole volume"
        return None

    def _segment(self, stack: Stack, cache: Cache, partners: list[Partner], batch_size: int) -> NDArray[np.bool_]:
        weight = next(self.model.parameters())
        maker = self.inputs[0].transform.maker(False)
        maker = maker._replace(output=maker.output._replace(device=weight.device, dtype=weight.dtype))
        makers = [maker_beside(series.transform, maker, False) for series in self.inputs[1:]]
        beside = list(zip(makers, partners, strict=True))

        def run(samples: Samples, drawn: Sampled) -> Tensor:
            logits = self(with_channels(samples.images(drawn, maker, cache), samples, drawn, beside, None)).float()
            return logits.softmax(1) if self._has_background else logits.sigmoid()

        by = self._by_patches if self.patches else self._by_planes
        masks = np.empty((len(stack), len(self.names), *cache.recipe.shape), bool)
        for out, scores in zip(masks, by(stack, cache, maker, run, batch_size), strict=True):
            if self._has_background:
                np.equal(scores.argmax(axis=0), np.arange(1, len(scores))[:, None, None], out=out)
            else:
                np.greater(scores, 0.5, out=out)
        return masks

    def _by_patches(self, stack: Stack, cache: Cache, maker: BatchMaker, run: _Run, size: int) -> Iterator[NDArray]:
        """The probabilities on each plane of a stack, from overlapping 3D patches."""
        assert self.patches
        samples = self.patches.bind(cache, np.array(stack.rows), [])
        stitcher = Stitcher(cache)
        for numbers in np.split(np.arange(len(samples)), range(size, len(samples), size)):
            drawn = samples.draw(numbers, maker, np.random.default_rng(0), False)
            scores = run(samples, drawn)
            stitcher.add(Batch(scores, None, torch.from_numpy(drawn.rows), drawn.warp), scores)
        return stitcher.each_plane(stack)

    def _by_planes(self, stack: Stack, cache: Cache, maker: BatchMaker, run: _Run, size: int) -> Iterator[NDArray]:
        """The probabilities on each plane of a stack, from a 2D network.

        If the network was trained on crops, overlapping crops cover the plane.
        """
        shape = cache.recipe.shape
        crop = np.array(maker.crop or shape)
        starts = (
            np.linspace(0, spare, 1 + int(np.ceil(spare / (side * (1 - _OVERLAP))))).round()
            if spare > 0
            else [spare // 2]
            for spare, side in zip(shape - crop, crop, strict=True)
        )
        corners = np.array(list(itertools.product(*starts)), np.int64)
        y, x = (np.sin((np.arange(side) + 0.5) * np.pi / side).astype(np.float32) for side in crop)
        samples = RowSamples(cache, np.array(stack.rows))
        for rows in np.split(samples.rows, range(size, len(stack), size)):
            sums = np.zeros((len(rows), len(self.names) + self._has_background, *shape), np.float32)
            weights = np.zeros(shape, np.float32)
            for corner in corners:
                boxes = np.tile([*corner[::-1], *(corner + crop)[::-1]], (len(rows), 1))
                scores = run(samples, Sampled(rows, maker.draw(len(rows), shape, boxes)))
                values = F.interpolate(scores, crop.tolist(), mode="bilinear", antialias=True).cpu().numpy()
                (top, left), (bottom, right) = np.maximum(corner, 0), np.minimum(corner + crop, shape)
                down, across = slice(top - corner[0], bottom - corner[0]), slice(left - corner[1], right - corner[1])
                sums[..., top:bottom, left:right] += (values * y[:, None] * x)[..., down, across]
                weights[top:bottom, left:right] += y[down, None] * x[across]
            yield from sums / weights


def _keywords(test: str) -> list[str]:
    return [condition.keyword for condition in parse_conditions(test)]


def _cache_for(series: Input, caches: list[Cache]) -> Cache:
    """The one among some caches that has a series under its recipe."""
    fitting = [cache for cache in caches if cache.recipe == series.recipe]
    if not fitting:
        raise DicomprepError(
            f"No cache has the recipe of the model's {series.values['modality']}: "
            f"{differences(caches[0].recipe, series.recipe)}. Give a cache for each series, or the DICOM files."
        )
    holding = [cache for cache in fitting if series.rows_in(cache).size]
    if len(holding) > 1:
        raise SettingError(f"{holding[0].path} and {holding[1].path} hold the same kind of series. Give one of them.")
    return (holding or fitting)[0]
