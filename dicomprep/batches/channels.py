"""Further series as channels: their settings, and resampling them on the grid of a sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Rows
from dicomprep.batches.maker import BatchMaker
from dicomprep.batches.partners import Partner, check_on
from dicomprep.batches.transform import BatchTransform, maker_of
from dicomprep.batches.warp import Warp
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.disk import PathLike
from dicomprep.engine.integers import as_int16
from dicomprep.engine.sources import ArraySource
from dicomprep.errors import SettingError
from dicomprep.pixels.planes import Planes
from dicomprep.recipe import Recipe
from dicomprep.space.patient import plane_placement


@dataclass(eq=False)
class Channel:
    """A further series for `Loader(beside=...)`, which is shown on the grid of each sample.

    A stack's partner is the stack of the same patient, study and Frame of Reference UID that overlaps it. Files without
    those, such as NIfTI, are paired by `on`. Nothing is registered.

    Args:
        cache: A `Cache` or its folder. It may be the loader's own.
        transform: Gives its channels their values, and varies their intensities. The geometry is the loader's.
        rows: The rows among which partners are looked for; by default all.
        on: What partners have in common instead, as one name or several: "folder"; "case", which is a file's name
            without an ending such as `_0001` or `_flair`; "stem"; or any column of the index.

    Examples:
        >>> soft = dp.Channel(ct, dp.BatchTransform(zscore=True))
        >>> len(soft.transform.mean)
        1
    """

    cache: Cache
    transform: BatchTransform
    rows: Rows | None
    on: tuple[str, ...]

    def __init__(
        self,
        cache: Cache | PathLike,
        transform: BatchTransform,
        rows: ArrayLike | None = None,
        *,
        on: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(transform, BatchTransform):
            raise SettingError(f"A channel's transform must be a dp.BatchTransform, not {transform!r:.100}.")
        self.cache = as_cache(cache)
        self.transform = transform
        self.rows = None if rows is None else self.cache.check_rows(rows).ravel()
        if self.rows is not None and not self.rows.size:
            raise SettingError(f"rows is empty, so no series of {self.cache.path} is chosen.")
        self.on = tuple(on) if isinstance(on, list | tuple) else () if on is None else (str(on),)
        check_on(self.on, self.cache)
        transform.maker().check_recipe(self.cache.recipe)


def check_channels(beside: object) -> list[Channel]:
    channels = [beside] if isinstance(beside, Channel) else beside or []
    if not isinstance(channels, list | tuple) or not all(isinstance(channel, Channel) for channel in channels):
        raise SettingError(f"beside must be a list of dp.Channel, not {beside!r:.100}.")
    return list(channels)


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
        self.stack_index = cache.stack_index  # for `slices`, a row's neighbours are those in the first series
        self.recipe = Recipe(cache.recipe.shape, dtype=partner.cache.recipe.dtype)

    def statistics(self, rows: Rows, count_padding: bool) -> NDArray[np.float64]:
        return self._partner.cache.statistics(self._partner.rows[rows], count_padding)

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
