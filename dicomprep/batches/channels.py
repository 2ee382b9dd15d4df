"""Further series as channels: finding each stack's partner series, and resampling it on the grid of a sample."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.transform import BatchTransform, maker_of
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.engine.integers import as_int16
from dicomprep.engine.sources import ArraySource
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.pixels.planes import Planes
from dicomprep.recipe import Recipe
from dicomprep.space.patient import plane_placement

NONE, SEVERAL = -1, -2  #: in place of a partner's row
_NAMING = ("row", "patient_id", "issuer", "study_uid", "frame_of_reference_uid", "position")


@dataclass(eq=False)
class Channel:
    """A further series for `Loader(beside=...)`, which is shown on the grid of each sample.

    A stack's partner is the stack of the same patient that has its Frame of Reference UID. Nothing is registered.

    Args:
        cache: A `Cache` or its folder. It may be the loader's own.
        transform: Gives its channels their values, and varies their intensities. The geometry is the loader's.
        rows: The rows among which partners are looked for; by default all.

    Examples:
        >>> soft = dp.Channel(ct, dp.BatchTransform(zscore=True))
        >>> len(soft.transform.mean)
        1
    """

    cache: Cache
    transform: BatchTransform
    rows: Rows | None

    def __init__(self, cache: Cache | PathLike, transform: BatchTransform, rows: ArrayLike | None = None) -> None:
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"A channel's transform must be a dp.BatchTransform, not {transform!r:.100}.")
        self.cache = as_cache(cache)
        self.transform = transform
        self.rows = None if rows is None else self.cache.check_rows(rows).ravel()
        transform.maker().check_recipe(self.cache.recipe)


class Partner(NamedTuple):
    """A channel's cache, and the stack in it that is paired with each row of the loader's cache."""

    cache: Cache
    rows: Rows  #: for each row of that other cache, the first row of its partner's stack; or NONE, or SEVERAL


def check_channels(beside: object) -> list[Channel]:
    channels = [beside] if isinstance(beside, Channel) else beside or []
    if not isinstance(channels, list | tuple) or not all(isinstance(channel, Channel) for channel in channels):
        raise SettingError(f"beside must be a list of dp.Channel, not {beside!r:.100}.")
    return list(channels)


def find_partners(cache: Cache, rows: Rows, other: Cache, among: Rows | None) -> Partner:
    """Pair the stack of each of `rows` with a volume of the same patient and frame of reference.

    The candidates are the rows `among` of `other`, which may be the same cache.
    """
    among = other.rows if among is None else among
    candidates = defaultdict(list)
    for record in _firsts(other, among[~other.is_erased(among, stacks=True)]):
        if record["position"] and other.stack_index.stack_of(record["row"]).spacing:
            candidates[_place(record)].append(record)
    candidates.pop(None, None)
    index = cache.stack_index
    found = np.full(len(index.stacks) + 1, NONE)
    for record in _firsts(cache, rows):
        itself = record["row"] if other.path == cache.path else None
        near = candidates.get(_place(record), ())
        fitting = [
            candidate["row"] for candidate in near if candidate["row"] != itself and _of_one_issuer(record, candidate)
        ]
        if fitting and record["position"]:
            found[index.number[record["row"]]] = fitting[0] if len(fitting) == 1 else SEVERAL
    return Partner(other, found[index.number])


def _firsts(cache: Cache, rows: Rows) -> list[Record]:
    """The first record of each stack that holds any of some rows."""
    index = cache.stack_index
    return cache.columns(*_NAMING).take(index.order[index.starts[np.unique(index.number[rows])]]).to_pylist()


def _place(record: Record) -> tuple | None:
    """A key for a stack's patient and frame of reference. Without a Patient ID, the study stands for the patient."""
    whose = ("patient", record["patient_id"]) if record["patient_id"] else ("study", record["study_uid"])
    return (*whose, record["frame_of_reference_uid"]) if whose[1] and record["frame_of_reference_uid"] else None


def _of_one_issuer(one: Record, other: Record) -> bool:
    """Whether the Patient IDs of two stacks are comparable: they have the same issuer, or are in the same study."""
    return one["issuer"] == other["issuer"] or bool(one["study_uid"] and one["study_uid"] == other["study_uid"])


def maker_beside(transform: BatchTransform, first: BatchMaker, training: bool) -> BatchMaker:
    """The `BatchMaker` of a further channel's transform, with the device and the dtype of the first series."""
    return transform.maker(training)._replace(output=first.output)


def warp_with_new_tones(
    shared: Warp | None, maker: BatchMaker, count: int, shape: tuple[int, ...], rng: np.random.Generator | None
) -> Warp:
    """A warp that keeps the geometry and cutouts shared by all channels, with intensity changes drawn by `maker`."""
    shared = shared or maker._replace(size=None, crop=None).draw(count, shape)
    tones = maker.draw(count, shape, None, rng)
    return replace(
        shared, **{name: getattr(tones, name) for name in ("contrast", "brightness", "windows", "gamma", "noise")}
    )


class PartnerPlanes:
    """A plane source that gives, for each row of a cache, the partner series resampled on that row's plane."""

    def __init__(self, cache: Cache, partner: Partner, maker: BatchMaker) -> None:
        self._cache = cache
        self._partner = partner
        self._integers = maker_of(None, maker.output.device)
        self.recipe = Recipe(cache.recipe.shape, dtype=partner.cache.recipe.dtype)

    def statistics(self, rows: Rows) -> NDArray[np.float64]:
        return self._partner.cache.statistics(self._partner.rows[rows])

    def locate(self, numbers: Rows) -> Planes:
        rows, places = np.unique(numbers, return_inverse=True)
        affines = plane_affines(self._cache, rows)
        other, partners = self._partner
        planes = self._integers.volumes(other, partners[rows], affines, (1, *self.recipe.shape), None)
        return ArraySource(as_int16(planes)[:, 0, 0]).locate(places.reshape(numbers.shape))


def plane_affines(cache: Cache, rows: Rows) -> NDArray[np.float64]:
    """The (N, 3, 4) matrices from the indices (x, y, 0, 1) of some planes' pixels to patient coordinates."""
    affines = np.zeros((len(rows), 3, 4))
    for affine, record in zip(affines, cache.placings(rows), strict=True):
        corner, steps = plane_placement(record)
        affine[:, :2] = steps.T
        affine[:, 3] = corner + steps.sum(axis=0) / 2
    return affines
