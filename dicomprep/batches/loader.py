"""Batches from a cache, made ahead of the training loop on threads."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dicomprep.arrays import Int64s
from dicomprep.batches.channels import Channel, check_channels, maker_beside
from dicomprep.batches.labelling import BatchLabels, Labelling, by_name, per_sample
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.order import Order
from dicomprep.batches.partners import AMBIGUOUS, Partner, find_partners, why_unpaired
from dicomprep.batches.patches import PatchWarp
from dicomprep.batches.ranks import PassState, first_answer, is_distributed
from dicomprep.batches.samplers import RowSamples, Sample, Samples, with_channels
from dicomprep.batches.streaming import ChunkStream
from dicomprep.batches.transform import BatchTransform, check_transform, maker_of
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.checks import one_of, whole
from dicomprep.disk import PathLike
from dicomprep.engine.devices import CPU, as_device
from dicomprep.engine.prefetch import prefetched
from dicomprep.engine.resident import Resident
from dicomprep.errors import DicomprepError, ErasedError, SettingError
from dicomprep.labels.base import Annotations, Regions, rows_of_version
from dicomprep.labels.labels import Labels
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.text import count

if TYPE_CHECKING:
    from dicomprep.cache.packed.chunks import ChunkLayout


class Batch(NamedTuple):
    """A batch from a `Loader`. All its parts are the caller's own.

    Examples:
        >>> images, labels, rows, warp = next(iter(dp.Loader(cache, 3)))
        >>> rows
        tensor([0, 1, 2])
    """

    images: Tensor  #: the transform's output, or else the planes as integers
    labels: BatchLabels  #: None; a tensor; for boxes, a list of targets; or a dict of those, as the loader was given
    rows: Tensor  #: on the CPU
    warp: Warp | PatchWarp | None  #: the geometry, if the transform crops, resizes or augments


class Loader:
    """Iterate over a cache in batches, prefetched on threads. Each pass is the next epoch.

    A pass shows one version of the cache, without the rows that were erased before it began.

    Args:
        cache: A `Cache`, its folder or URL, or a `Resident`.
        batch_size: Samples in each batch.
        shuffle: Take them in a new random order in each epoch.
        transform: Makes model input. Without one, batches hold integers.
        device: Where batches arrive; by default the device of a `Resident`, or else of the transform.
        labels: From `join_labels`, `join_masks`, `Masks.label_map` or `join_boxes`, or an array with an entry for each
            row of the cache; or a dict of such, by name. Masks and boxes move with their images.
        rows: A subset; by default the rows that have all the labels.
        sample: `Slices`, `Patches` or `Groups`; by default each row is a sample.
        beside: Further series, each a `Channel`, whose channels follow the transform's own. A stack that lacks a
            partner is left out, and `unpaired` counts those.
        train: False for evaluation, with nothing random, and True to augment. By default the transform's mode at the
            start of each epoch. A loader that would augment without shuffling has to be told which.
        balance: True draws each class, or each multilabel target, equally often. Or a weight for each row of the cache.
        block: Shuffle runs of this many neighbouring samples, for a plain cache larger than RAM.
        drop_last: Leave out a last batch that is short.
        keep: "disk" reads the mapped shards; "ram" and "device" copy the rows there once, and "device" their masks too.
        seed: With the epoch, it fixes the order; and with the transform's own seed too, the augmentation.
        rank: This process's number; by default that of `torch.distributed` when an epoch starts.
        world_size: The processes that share each epoch; by default likewise.
        prefetch: Batches made ahead; 0 uses no thread.

    Examples:
        >>> labels = dp.join_labels(cache, "archive/labels.csv", "finding")
        >>> for batch in dp.Loader(cache, 10, shuffle=True, transform=dp.BatchTransform(), labels=labels):
        ...     print(batch.images.shape, batch.labels.shape)
        torch.Size([10, 3, 224, 224]) torch.Size([10])
        torch.Size([6, 3, 224, 224]) torch.Size([6])
    """

    batch_sampler = None  # Lightning looks for one wherever there is a `sampler`

    def __init__(
        self,
        cache: Cache | PathLike,
        batch_size: int = 64,
        shuffle: bool = False,
        transform: BatchTransform | None = None,
        device: torch.device | str | None = None,
        *,
        labels: Annotations | None = None,
        rows: ArrayLike | None = None,
        sample: Sample | None = None,
        beside: Sequence[Channel] = (),
        train: bool | None = None,
        balance: bool | ArrayLike = False,
        block: int | None = None,
        drop_last: bool = False,
        keep: str = "disk",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
    ) -> None:
        self.cache = as_cache(cache)
        self.transform = check_transform(transform)
        if device is None and isinstance(self.cache, Resident) and self.cache.device != CPU:
            device = self.cache.device
        self.device = as_device(device or (transform.device if transform else CPU))
        if sample is not None and not isinstance(sample, Sample):
            raise SettingError(f"sample must be dp.Slices(...), dp.Patches(...) or dp.Groups(...), not {sample!r}.")
        self._given = labels, sample, balance
        self._channels = check_channels(beside)
        self._partners: list[Partner] = []
        if self._channels and transform is None:
            raise SettingError("With beside, the loader needs a transform of its own too.")
        self._keep = one_of("keep", keep, ("disk", "ram", "device"))
        self._take_version()
        self._first_rows = self._paired(rows_of_version(self.cache, rows, by_name(labels).values()))
        self._lineage = self.cache.lineage[self._first_rows]  # by which a refreshed cache is known to be the same
        self._bind(self.cache.is_erased(self._first_rows) & (rows is None))
        if block is not None and not shuffle and self._balance is None:
            raise SettingError("block is a way to shuffle, so it needs shuffle=True.")
        self._train = train
        self._ranks = rank, world_size
        self._prefetch = whole("prefetch", prefetch, 0)
        block = None if block is None else whole("block", block)
        sizes = len(self._samples), whole("batch_size", batch_size)
        self._whole_order = Order(*sizes, shuffle, block, drop_last, whole("seed", seed, 0), rank=0, world_size=1)
        self._order()
        maker = maker_of(transform, self.device, train)
        maker.check_recipe(self.cache.recipe)
        self._labelling.check_moving(maker)
        self._check_z_scores()
        self._keep_planes(maker)
        if self._keep != "disk":
            self._partners = [self._kept(partner) for partner in self._partners]
        self._layout: ChunkLayout | None = self._source.store.layout()  # whose chunks give an epoch its order
        self._last_stream: tuple[tuple, ChunkStream] | None = None
        self._windows: dict[int, int] = {}  # by epoch
        self._epoch = 0
        self._batch = 0
        self._begun = False  # the position belongs to a pass, and was not set from outside

    def _paired(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Find the partners of some rows, and return those rows that have one in each channel."""
        self._partners = [
            find_partners(self.cache, rows, channel.cache, channel.rows, channel.on) for channel in self._channels
        ]
        has_all = np.ones(len(rows), bool)
        reasons = []
        for number, (channel, partner) in enumerate(zip(self._channels, self._partners, strict=True)):
            found = partner.rows[rows]
            for reason in np.unique(found[found < 0]).tolist():
                example = f"{why_unpaired(reason, channel.on)}, such as that of row {rows[found == reason][0]}"
                if reason in AMBIGUOUS:
                    raise DicomprepError(f"For beside[{number}], there is a stack {example}. {AMBIGUOUS[reason]}")
                stacks = np.unique(self.cache.stack_index.number[rows[has_all & (found == reason)]])
                reasons += [f"{count(len(stacks), 'stack')} {example}"] if stacks.size else []
            has_all &= found >= 0
        self.unpaired = 0 if has_all.all() else len(np.unique(self.cache.stack_index.number[rows[~has_all]]))
        if not has_all.any():
            raise DicomprepError(
                f"No stack has a partner in each channel: {'; '.join(reasons)}. A channel's on= says what partners "
                "have in common. For NIfTI that is 'case', 'folder' or 'stem'."
            )
        if self.unpaired:
            warnings.warn(f"Left out {'; and '.join(reasons)}.", stacklevel=3)
        for other, partners in self._partners:
            for row in np.unique(partners[rows[has_all]]).tolist():
                other.stack_index.volume_of(row)  # raises now, and not in the middle of an epoch
        return rows[has_all]

    def _check_z_scores(self) -> None:
        """Raise now, and not in the middle of an epoch, if a stack has none."""
        series = [(self.transform, self.cache, self.rows)]
        for channel, (other, partners) in zip(self._channels, self._partners, strict=True):
            series.append((channel.transform, other, partners[self.rows]))
        for transform, cache, rows in series:
            if transform and transform.zscore:
                cache.statistics(rows, transform.count_padding)

    def _take_version(self) -> None:
        """Pin the cache's present version, so that a `refresh` changes no pass that is running."""
        self._version_tag = self.cache.version_tag
        # A `Resident` frees its planes when it is refreshed, so there is no version to keep.
        self._version = self.cache if isinstance(self.cache, Resident) else Cache(self.cache)
        self._source = self._version  # of the planes

    def _keep_planes(self, maker: BatchMaker) -> None:
        needed = self._samples.needed(maker)  # raises now if slices don't line up, and not in the middle of an epoch
        if self._keep != "disk" and not isinstance(self._source, Resident):
            self._source = Resident(self._version, self._keeping_device, needed)

    @property
    def _keeping_device(self) -> torch.device:
        return self.device if self._keep == "device" else CPU

    def _kept(self, partner: Partner) -> Partner:
        if isinstance(partner.cache, Resident):
            return partner
        rows = partner.cache.stack_index.whole_stacks(partner.rows[self.rows])
        return partner._replace(cache=Resident(partner.cache, self._keeping_device, rows))

    def _bind(self, lost: NDArray[np.bool_]) -> None:
        """Build the samples and labels from the loader's original rows, without those that are lost."""
        if lost.all():
            raise ErasedError(f"All rows of this loader were erased from {self.cache.path}.")
        self._lost = lost
        rows = self._first_rows[~lost]
        labels, sample, balance = self._given
        masks = [part for part in by_name(labels).values() if isinstance(part, Masks | LabelMap)]
        self.rows = rows
        self._samples: Samples = sample.bind(self._version, rows, masks) if sample else RowSamples(self._version, rows)
        self._labelling = Labelling(labels, self._samples, self.device if self._keep == "device" else None)
        self._balance = self._parse_balance(balance)

    def _are_lost(self, cache: Cache, rows: NDArray[np.int64], maker: BatchMaker) -> NDArray[np.bool_]:
        """Which rows may no longer be shown, or would be shown together with a row that may not."""
        lost = cache.is_erased(rows, self._samples.shows_neighbours(maker))
        for other, partners in self._partners:
            lost |= other.is_erased(partners[rows], stacks=True)
        return lost

    def _begin_pass(self, maker: BatchMaker, epoch: int) -> None:
        """Ask which rows may still be shown, agree on that with the other ranks, and make the samples of those."""
        local_state = self._ask(maker)
        agreed = first_answer(self._name_of_epoch(epoch), local_state) if self._order().world_size > 1 else local_state
        is_refreshed = self.cache.version_tag is not self._version_tag
        # A refresh waits for a pass whose rows all have pixels in the new version.
        if follows := is_refreshed and self.cache.has_pixels(self._first_rows[~agreed.lost]).all():
            self._follow_refresh()
        lost = agreed.lost | ~self._version.has_pixels(self._first_rows)
        if follows or not np.array_equal(lost, self._lost):
            self._rebind(lost, maker)
        if self._layout is None or self._layout.name != agreed.layout:
            if local_state.layout != agreed.layout:  # the first rank has seen a later upload
                self._ask(maker)
            self._layout = self._source.store.layout()

    def _ask(self, maker: BatchMaker) -> PassState:
        """This rank's `PassState`: which of the loader's rows are lost now, and which upload gives the chunk order."""
        cache = self.cache
        rows = self._first_rows
        if rows.max() >= len(cache) or not np.array_equal(self._lineage, cache.lineage[rows]):
            raise DicomprepError(f"{cache.path} was replaced: it holds other images now. Make the loader again.")
        lost = self._are_lost(cache, rows, maker) | ~cache.has_pixels(rows)
        layout = cache.store.layout()
        return PassState(lost, layout.name if layout else "")

    def _name_of_epoch(self, epoch: int) -> str:
        """A key for an epoch that is equal on all ranks, and differs between loaders of different images."""
        images = xxhash.xxh3_64_hexdigest(self._first_rows.tobytes() + self._lineage.tobytes())
        return f"{images}/{epoch}"

    def _follow_refresh(self) -> None:
        """Go on with the cache's new version. Raises if the labels don't fit it, as masks don't fit a revised plane."""
        labels, sample, balance = self._given
        rows_of_version(self.cache, None, by_name(labels).values())
        grown = {name: _padded(part, len(self.cache)) for name, part in by_name(labels).items()}
        labels = grown if isinstance(labels, Mapping) else grown.get(None)  # type: ignore[assignment]
        self._given = labels, sample, _padded(balance, len(self.cache))
        self._partners = [partner._replace(rows=_padded(partner.rows, len(self.cache))) for partner in self._partners]
        self._take_version()
        self._layout = None

    def _rebind(self, lost: NDArray[np.bool_], maker: BatchMaker) -> None:
        batches = len(self)
        self._bind(lost)
        self._keep_planes(maker)
        self._whole_order = replace(self._whole_order, count=len(self._samples))
        if len(self) != batches:
            warnings.warn(
                f"Rows of {self.cache.path} are gone, so an epoch now has {len(self):,} batches and not {batches:,}. "
                "Lightning then skips validation, unless it has reload_dataloaders_every_n_epochs=1.",
                stacklevel=4,
            )

    def _without_lost(self, samples: Samples, batches: list[Int64s], maker: BatchMaker) -> list[Int64s]:
        """The batches of a pass, without the samples that were lost after it was planned.

        All ranks must have as many batches, so one that would be empty repeats a sample of this rank.
        """
        lost_rows = self._are_lost(samples.cache, samples.rows, maker)
        if not lost_rows.any():
            return batches
        is_lost = np.isin(samples.units, samples.owners[lost_rows])
        left = [batch[~is_lost[batch]] for batch in batches]
        stand_ins = np.concatenate(left)
        if not stand_ins.size:
            raise ErasedError(f"All rows of this pass were erased from {self.cache.path}.")
        return [batch if batch.size else stand_ins[[number % stand_ins.size]] for number, batch in enumerate(left)]

    def _parse_balance(self, balance: bool | ArrayLike) -> NDArray | None:
        if balance is None or np.ndim(balance) == 0:
            if not balance:
                return None
            values = self._labelling.values
            classes = len(values) == 1 and values[0].ndim == 1 and values[0].dtype.kind == "i"
            multilabel = len(values) == 1 and values[0].ndim == 2 and not ((values[0] < 0) | (values[0] > 1)).any()
            if not classes and not multilabel:
                raise SettingError("balance=True needs labels of one class, or of multilabel targets, for each row.")
            return values[0]
        weights = np.asarray(balance)
        if weights.shape != (len(self.cache),) or weights.dtype.kind not in "biuf":
            raise SettingError(f"balance must be True, or a weight for each of the cache's {len(self.cache)} rows.")
        weights = per_sample(self._samples, weights[self._samples.rows].astype(np.float64))
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
            raise SettingError("The weights of balance must be finite and not negative, and some must be positive.")
        return weights

    def _order(self) -> Order:
        """The order for this process. Trainers start their process group long after a loader is made."""
        rank, world_size = self._ranks
        running = is_distributed()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if running else 1
        if rank is None:
            rank = torch.distributed.get_rank() if running and world_size > 1 else 0
        if whole("rank", rank, 0) >= whole("world_size", world_size):
            raise SettingError(f"rank {rank} must be below world_size {world_size}.")
        order = replace(self._whole_order, rank=rank, world_size=world_size)
        if not len(order):
            raise SettingError(f"With drop_last, {order.share} samples make no batch of {order.batch_size}.")
        return order

    def _stream(self) -> ChunkStream | None:
        """The `ChunkStream` of the samples, or None unless their planes come from a packed cache."""
        layout = self._layout or self._source.store.layout()  # a pickle has none
        if layout is None:
            return None
        key = layout, self._samples, self._order().world_size
        if self._last_stream is None or self._last_stream[0] != key:
            self._last_stream = key, ChunkStream(*key)
        return self._last_stream[1]

    def _window(self, stream: ChunkStream) -> int:
        """How many chunks are mixed at a time. A resumed epoch keeps its window, even if the mirror was resized."""
        return self._windows.setdefault(self._epoch, stream.window)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last_stream": None, "_layout": None}

    def __len__(self) -> int:
        return len(self._order())

    def __repr__(self) -> str:
        return f"Loader({len(self.rows):,} rows in {len(self):,} batches to {self.device}, epoch {self._epoch})"

    @property
    def samples(self) -> Samples:
        """The sampler as it is bound to the loader's rows. It serves the other layers, and not users."""
        return self._samples

    @property
    def sampler(self) -> Self:
        """The loader itself, since trainers call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A position that `load_state_dict` set within it stays.

        Args:
            epoch: Its number, from 0.
        """
        if whole("epoch", epoch, 0) != self._epoch or self._begun:
            self._epoch = epoch
            self._batch = 0
            self._begun = False

    def state_dict(self) -> dict[str, int]:
        """Say where the next batch would come from. That is the same on all ranks."""
        done = self._begun and self._batch >= len(self)
        position = {"epoch": self._epoch + done, "batch": 0 if done else self._batch}
        settings = {name: int(value or 0) for name, value in vars(self._order()).items() if name != "rank"}
        if stream := self._stream():
            position["window"] = stream.window if done else self._window(stream)
        return position | settings | {"balance": int(self._balance is not None)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a `state_dict`, with the augmentation that would have come.

        Args:
            state: What `state_dict` returned.
        """
        current = self.state_dict()
        if ("window" in current) != ("window" in state) and state.get("batch"):
            raise SettingError("An epoch has another order on a packed cache than on a plain one, so it can't go on.")
        # Between epochs the number of samples may differ, as it does after an erasure.
        for name in (name for name in current if name != "window" and (name != "count" or state.get("batch"))):
            if name not in state or (name not in ("epoch", "batch") and state[name] != current[name]):
                raise SettingError(f"The state's {name} is {state.get(name)}, but this loader's is {current[name]}.")
        self._epoch = state["epoch"]
        self._batch = state["batch"]
        self._windows = {self._epoch: state["window"]} if "window" in state else {}
        self._begun = False

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so nothing is settled before the first batch is asked for. Lightning sets the epoch in between.
        training = self._is_training()
        maker = maker_of(self.transform, self.device, training)
        self._labelling.check_moving(maker)
        self._begin_pass(maker, self._epoch + self._begun)
        makers = [maker_beside(channel.transform, maker, training) for channel in self._channels]
        beside = list(zip(makers, self._partners, strict=True))
        if self._begun:
            self._epoch += 1
            self._batch = 0
        self._begun = True
        epoch = self._epoch
        samples = self._samples
        labelling = self._labelling
        order = self._order()
        source = self._source
        if stream := self._stream():
            stream.measure_room()
        batches = order.batches(epoch, self._balance, stream.chunks(epoch, self._window(stream)) if stream else None)
        # The first rank may have planned before an erasure that this one has seen.
        shown = list(self._without_lost(samples, batches, maker) if order.world_size > 1 else batches)
        # A seed of 0 adds nothing, so that it gives the batches that it gave when only the loader's seed counted.
        transform_seed = (
            [self.transform.seed] if self.transform and self.transform.seeded and self.transform.seed else []
        )

        def make_of(chosen: Int64s, number: int) -> tuple[Batch, list[Tensor]]:
            rng = np.random.default_rng([order.seed, epoch, number, order.rank, 1, *transform_seed])
            drawn = samples.draw(chosen, maker, rng, training)
            images = with_channels(samples.images(drawn, maker, source), samples, drawn, beside, rng)
            labels, tensors = labelling.batch(chosen, drawn, maker)
            return Batch(images, labels, torch.from_numpy(drawn.rows), drawn.warp), [images, *tensors]

        def make(number: int) -> tuple[Batch, list[Tensor]]:
            with suppress(ErasedError):
                return make_of(shown[number], number)
            shown[:] = self._without_lost(samples, batches, maker)  # an upload has taken planes from under the pass
            return make_of(shown[number], number)

        numbers = range(self._batch, len(batches))
        with closing(prefetched(make, numbers, self._prefetch, self.device)) as made:
            steps = stream.fetching(batches, numbers, self._prefetch) if stream else numbers
            for number, batch in zip(steps, made, strict=True):
                if epoch == self._epoch:
                    self._batch = number + 1
                yield batch

    def _is_training(self) -> bool:
        transform = self.transform
        training = (transform is None or transform.training) if self._train is None else bool(self._train)
        transforms = [transform, *(channel.transform for channel in self._channels)]
        augments = self._samples.augments or any(
            channel_transform is not None and channel_transform.augment is not None for channel_transform in transforms
        )
        if training and augments and self._train is None and not self._whole_order.shuffle and self._balance is None:
            raise SettingError(
                "This loader would augment, but it doesn't shuffle, so it may be meant for evaluation. Pass "
                "train=False if it is, or train=True to augment."
            )
        return training


def _padded(values: Any, rows: int) -> Any:
    """An array with an entry for each row of a cache, padded for rows that were added since and are never read."""
    if isinstance(values, Labels | Regions) or np.ndim(values) == 0 or len(values) == rows:
        return values
    return np.resize(np.asarray(values), (rows, *np.shape(values)[1:]))
