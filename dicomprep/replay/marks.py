"""Marks: how a view that is encoded as numbers identifies its cache.

RL libraries pass observations around as bare float32 arrays. The first number of a view is its row plus a fraction
below one half, the *mark*, which fills the bits that the row leaves free: 13 or more below row 1,024, 3 at a million,
and none from 4 million on. It is a hash of the identities of all the cache's rows.

So few bits can't prove anything by themselves. Therefore each space registers its cache and its marks when it is made
or unpickled. A view is shown only if all registered caches that could have given its numbers hold the same images.
A whole number was written by hand, and is a row of the cache that it is used with.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.parquet import NO_SHARD, integers
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import SHARD_BYTES, checksum, plane_bytes
from dicomprep.errors import DicomprepError, SettingError

_FLOAT_BITS = 24
EXACT_ROWS = 1 << _FLOAT_BITS  #: float32 holds the whole numbers up to this
#: In place of a cache's length: the marks of version 0.2, which hash only its first rows. Stored views have them.
FIRST_ROWS_ONLY = 0
_FIRST_ROWS = 64
_MOST_EARLIER_LENGTHS = 4


class _Numbering:
    """The marked row numbers of one version of a cache, at its present length and at earlier ones."""

    def __init__(self, cache: Cache) -> None:
        self.address = cache.address
        rows = np.arange(min(len(cache), EXACT_ROWS + 1))
        identities = cache.lineage[rows]
        #: For each row, a hash of the images up to it. Stored views depend on this formula.
        self.fingerprints = np.cumsum(identities * (2 * rows.astype(np.uint64) + 1))
        self._first_identities = identities[:_FIRST_ROWS].astype("<u8")
        self._numbers: dict[int, NDArray[np.float32]] = {}
        self.length = len(rows)
        self._earlier_lengths: list[int] | None = None

    def earlier_lengths(self, cache: Cache) -> list[int]:
        """The cache's row counts after earlier ingests. They are computed only once a stored view needs them."""
        if self._earlier_lengths is None:
            self._earlier_lengths = [length for length in _ends_of_ingests(cache) if length < self.length]
        return self._earlier_lengths

    def key(self, length: int) -> tuple[int, int]:
        """The registry key at a length. It is equal for caches that give the same numbers to the same images."""
        return length, int(self.fingerprints[length - 1]) if self.length else 0

    def agrees_with(self, other: "_Numbering") -> bool:
        """Whether two caches hold the same images in all the rows that both have."""
        shared = min(self.length, other.length)
        return not shared or self.fingerprints[shared - 1] == other.fingerprints[shared - 1]

    def numbers(self, length: int) -> NDArray[np.float32]:
        """Each row with its mark, as of the time when the cache had `length` rows."""
        if length not in self._numbers:
            rows = np.arange(length or self.length)
            if length == FIRST_ROWS_ONLY:
                first = self._first_identities
                each = np.array([checksum(first[: row + 1].data) >> 1 for row in range(len(first))], np.int64)
                hashes = each[rows.clip(max=_FIRST_ROWS - 1)]
            else:
                hashes = np.array(self.fingerprints[length - 1] >> np.uint64(_FLOAT_BITS), np.int64)
            steps = 1 << (_FLOAT_BITS - np.frexp(rows)[1].astype(np.int64)).clip(0)  # of a float32, to the next row
            choices = steps // 2 - 1
            fractions = np.where(choices > 0, 1 + hashes % choices.clip(1), 0) / steps
            self._numbers[length] = (rows + fractions).astype(np.float32)
        return self._numbers[length]

    def matches(self, length: int, rows: NDArray[np.int64], firsts: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Which views' first numbers carry this cache's marks, as of the time when it had `length` rows."""
        numbers = self.numbers(length)
        return numbers.take(rows, mode="clip") == firsts if numbers.size else np.zeros(rows.shape, bool)


class _Registration(NamedTuple):
    """A cache whose views this process may be given, with the marks that it has at one length."""

    numbering: _Numbering
    length: int
    cache: Callable[[], Cache | None]  #: a weak reference, since observations may outlive their environment

    def open(self) -> Cache:
        cache = self.cache()
        if cache is None or not _numbering(cache).agrees_with(self.numbering):
            with suppress(DicomprepError):
                cache = Cache(**vars(self.numbering.address))
        if cache is None or not _numbering(cache).agrees_with(self.numbering):
            raise DicomprepError("A view is of a cache that is gone, or that has been rebuilt with other images.")
        return cache


_registered: dict[tuple[int, int], _Registration] = {}
_numberings = weakref.WeakKeyDictionary[object, _Numbering]()  # by version, so that each is worked out once


def _numbering(cache: Cache) -> _Numbering:
    if cache.version_tag not in _numberings:
        _numberings[cache.version_tag] = _Numbering(cache)
    return _numberings[cache.version_tag]


def _ends_of_ingests(cache: Cache) -> list[int]:
    """The lengths that a cache had after its last few ingests. Each left a shard that isn't full."""
    shards, from_end, counts = np.unique(integers(cache.columns("shard")[0])[::-1], True, return_counts=True)
    is_last_of_run = (shards != NO_SHARD) & ((counts + 1) * plane_bytes(cache.recipe) <= SHARD_BYTES)
    return sorted(set((len(cache) - from_end[is_last_of_run]).tolist()))[-_MOST_EARLIER_LENGTHS - 1 :]


def register(cache: Cache, lengths: Iterable[int] = ()) -> NDArray[np.float32]:
    """Register a cache whose views this process may be given. Returns each row with its present mark.

    Args:
        cache: The cache.
        lengths: What `registered_lengths` said of it in the process that earlier views come from.
    """
    numbering = _numbering(cache)
    for length in (*lengths, numbering.length):
        if length <= numbering.length:
            _registered[numbering.key(length)] = _Registration(numbering, length, weakref.ref(cache))
    return numbering.numbers(numbering.length)


def registered_lengths(cache: Cache) -> list[int]:
    """The lengths of a cache whose marks this process may have been given. A pickle takes them along."""
    numbering = _numbering(cache)
    return sorted(
        {length for length, _ in [*_registered] if length <= numbering.length and numbering.key(length) in _registered}
    )


def caches_of(firsts: NDArray[np.floating], default_cache: Cache | None) -> tuple[list[Cache], NDArray[np.int64]]:
    """Find the caches that some views belong to, given their first numbers; and each view's index in that list.

    `default_cache` comes first, and stands for all caches that hold its images. Without it, whole numbers have
    the place -1.
    """
    others, places = _match(firsts, default_cache)
    if (unknown := (places < 0) & (firsts % 1 != 0)).any():
        raise DicomprepError(
            f"A view of row {int(firsts[unknown][0])} is of a cache that this process has no space or environment for, "
            "or that has been rebuilt with other images. Make a ViewSpace of the cache that it came from. And let no "
            "wrapper change the numbers of views: give VecNormalize norm_obs=False."
        )
    caches = [registration.open() for registration in others]
    return (caches, places) if default_cache is None else ([default_cache, *caches], places.clip(0))


def are_of(cache: Cache, firsts: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Which views belong to a cache, given their first numbers."""
    places = _match(firsts, cache)[1]
    return (places == 0) | ((places < 0) & (firsts % 1 == 0))


def check_are_of(cache: Cache, firsts: NDArray[np.floating]) -> None:
    """Raise unless all views belong to a cache, given their first numbers."""
    if not (is_of_cache := are_of(cache, firsts)).all():
        raise SettingError(
            f"This view of row {int(firsts[~is_of_cache][0])} is of another cache than {cache.path}. Give the buffer, "
            "the observer or the space the cache that the environment has."
        )


def _match(firsts: NDArray[np.floating], default_cache: Cache | None) -> tuple[list[_Registration], NDArray[np.int64]]:
    """Match views to registered caches by their marks.

    Returns the caches found other than `default_cache`, and each view's index among `default_cache` and those, or -1.
    """
    rows = firsts.clip(0, EXACT_ROWS).astype(np.int64)
    places = np.full(rows.shape, -1)
    known = [] if default_cache is None else [_numbering(default_cache)]
    for numbering in known:
        is_whole = (firsts == rows) & (rows < numbering.length)
        marked = numbering.matches(numbering.length, rows, firsts) | numbering.matches(FIRST_ROWS_ONLY, rows, firsts)
        places[is_whole | marked] = 0
    others = []
    for registration in [*_registered.values()]:
        numbering = registration.numbering
        fits = numbering.matches(registration.length, rows, firsts)
        if not fits.any():
            continue
        for place, earlier in enumerate(known):
            if earlier.agrees_with(numbering):
                places[fits & (places < 0) & (rows < earlier.length)] = place
            elif (ambiguous := fits & (places == place)).any():
                raise DicomprepError(
                    f"A view of row {rows[ambiguous][0]} could be of {earlier.address.path} or of "
                    f"{numbering.address.path}, whose marks are the same there. Split one cache with rows=, or use "
                    "each in a process of its own. Or give a buffer dp.View tuples, which are rows of its own cache."
                )
        if (new := fits & (places < 0)).any():
            places[new] = len(known)
            known.append(numbering)
            others.append(registration)
    if default_cache is not None and (places < 0).any():  # they may have been stored before the cache grew
        for length in known[0].earlier_lengths(default_cache):
            places[(places < 0) & known[0].matches(length, rows, firsts)] = 0
    return others, places


class UnambiguousNumbers:
    """A cache's rows with their marks, and NaN where a row has no pixels or another registered cache has its mark."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._registrations = -1  # how many there were when `_numbers` was made
        self._numbers = np.empty(0, np.float32)

    def __call__(self) -> NDArray[np.float32]:
        if self._registrations != len(_registered):
            registrations = [*_registered.values()]
            cache_numbering = _numbering(self._cache)
            numbers = cache_numbering.numbers(cache_numbering.length)
            rows = np.arange(cache_numbering.length)
            is_unambiguous = np.isin(rows, self._cache.rows)
            for numbering, length, _ in registrations:
                if not cache_numbering.agrees_with(numbering):
                    shared = slice(numbering.length)
                    is_unambiguous[shared] &= ~numbering.matches(length, rows[shared], numbers[shared])
            self._numbers = np.where(is_unambiguous, numbers, np.float32("nan"))
            self._registrations = len(registrations)
        return self._numbers
