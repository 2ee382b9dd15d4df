"""How a view that is given as numbers tells which cache it is of.

RL libraries pass observations around as bare float32 arrays. The first number of a view is its row plus a fraction
below one half, the *mark*, which fills the bits that the row leaves free: 13 or more below row 1,024, and 3 at a
million. The mark is a hash of the identities of the cache's first rows, so it survives moving and appending to it.

A whole number has no mark. It was written by hand or by version 0.1, and is a row of the cache that it is used with.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.commit import Opening
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import checksum
from dicomprep.errors import DicomprepError, SettingError

Floats = NDArray[np.floating]

#: A row's mark hashes the rows up to it, and no more than these. Were all rows' marks independent, some of any two
#: large caches would agree by chance. Stored observations depend on this number.
_HASHED_ROWS = 64
_FLOAT_BITS = 24

_marked_rows: WeakKeyDictionary[object, NDArray[np.float32]] = WeakKeyDictionary()
_open_caches: WeakValueDictionary[int, Cache] = WeakValueDictionary()  # by their id, the newest last
_openings: dict[Path | str, Opening] = {}


def marked_rows(cache: Cache) -> NDArray[np.float32]:
    """Each row of a cache with its mark."""
    if cache.commit not in _marked_rows:
        rows = np.arange(len(cache))
        first = cache.identities(rows[:_HASHED_ROWS]).astype("<u8")
        hashes = np.array([checksum(first[: row + 1].data) >> 1 for row in range(len(first))], np.int64)
        steps = 1 << (_FLOAT_BITS - np.frexp(rows)[1].astype(np.int64)).clip(0)  # of a float32, from row to row + 1
        choices = steps // 2 - 1
        marks = np.where(choices > 0, 1 + hashes[rows.clip(max=_HASHED_ROWS - 1)] % choices.clip(1), 0)
        _marked_rows[cache.commit] = (rows + marks / steps).astype(np.float32)
    return _marked_rows[cache.commit]


def remember(cache: Cache) -> None:
    """Let `caches_of` find a cache whose views this process may be given."""
    _open_caches.pop(id(cache), None)
    _open_caches[id(cache)] = cache
    _openings[cache.path] = cache.opening


def check_mark(cache: Cache, number: float) -> None:
    """Raise if the first number of a view has the mark of another cache."""
    if number % 1 and (number >= len(cache) or marked_rows(cache)[int(number)] != number):
        raise SettingError(
            f"This view of row {int(number)} is of another cache than {cache.path}. Give the buffer, the observer or "
            "the space the cache that the environment has."
        )


def caches_of(numbers: Floats, own: Cache | None = None) -> tuple[list[Cache], NDArray[np.int64]]:
    """The caches that some views are of, given their first numbers; and for each view, its cache's place in that list.

    Among caches that show the same image, `own` is preferred, and then the newest. Views without a mark are of `own`,
    or else have the place -1.
    """
    caches = [] if own is None else [own]
    for more in (reversed(list(_open_caches.values())), _reopened()):
        caches += [cache for cache in more if cache is not own]
        places = _match(numbers, caches)
        unknown = (places < 0) & (numbers % 1 != 0)
        if not unknown.any():
            return caches, places if own is None else places.clip(0)
    raise DicomprepError(
        f"A view of row {int(numbers[unknown][0])} is of a cache that this process has no space or environment for, or "
        "that has been rebuilt with other images. Make a ViewSpace of the cache that it came from."
    )


def _reopened() -> Iterator[Cache]:
    """Observations may outlive their environment, and with it its `Cache`."""
    for opening in list(_openings.values()):
        with suppress(DicomprepError):
            yield Cache(**vars(opening))


def _match(numbers: Floats, caches: Iterable[Cache]) -> NDArray[np.int64]:
    """For each view, the place of the first cache that has its mark, or -1. Raises if two have it on other images."""
    rows = numbers.astype(np.int64)
    places = np.full(rows.shape, -1)
    shown = np.zeros(rows.shape, np.uint64)
    for place, cache in enumerate(caches):
        if not len(cache):
            continue
        within = rows.clip(0, len(cache) - 1)
        fits = marked_rows(cache)[within] == numbers
        if (torn := fits & (places >= 0) & (cache.identities(within) != shown)).any():
            raise DicomprepError(
                f"A view of row {rows[torn][0]} could be of {cache.path} or of another open cache, which has the same "
                "marks. Split one cache with rows=, or use load_agent(..., cache=) in a process that opens only one."
            )
        new = fits & (places < 0)
        places[new] = place
        shown[new] = cache.identities(within[new])
    return places
