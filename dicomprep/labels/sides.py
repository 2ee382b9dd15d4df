"""A stored split: the file that says the side of each patient and of each image, and what follows for a cache.

It knows patients by a hash of their IDs, and images by their identities. So it also holds for a
cache of the same patients under another recipe. Its lines don't say which image is whose, but a guessed ID can be
tested against them. So a copy includes a file of its own.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Rows
from dicomprep.cache.erasures import SPLIT_COLUMNS, split_key
from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache
from dicomprep.checks import check_version
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.labels.owners import NOBODY, Owners
from dicomprep.labels.tables import Table, read_table
from dicomprep.text import printable, write_table

FORMAT = "dicomprep-split"
VERSION = 1
OPEN = -1  # the side of a newcomer
TORN = -2  # the side of one who belongs with several
_COLUMNS = ("key", "value")


class StoredSplit:
    """A split's file, which need not exist yet, as it bears on the owners of one cache.

    Attributes:
        sides: The part of each owner, or `OPEN` or `TORN`. The caller fills in those that are open.
        of_images: For each row, the stored part of its image, or `OPEN`.
        is_torn: For each row, whether it would put one image or one patient on two sides.
    """

    def __init__(self, path: Path, parts: int | None, cache: Cache, owners: Owners) -> None:
        self._path = path
        self._parts = parts
        self._owners = owners
        self._cache = cache
        self._stored = _read(path, parts)[1] if path.exists() else {}
        self._owner_keys = [split_key(owners.by, name) for name in owners.ids]
        self._telling = np.flatnonzero(owners.is_telling)
        self._image_keys = list(map(identity_text, cache.identities(self._telling).tolist()))
        self.of_images = np.full(len(cache), OPEN)
        self.of_images[self._telling] = self._look_up(self._image_keys)
        self.sides = self._sides_of_owners(self.of_images)
        self.is_torn = self._torn_rows(self.of_images)

    def _look_up(self, keys: list[str]) -> Rows:
        return np.array([self._stored.get(key, OPEN) for key in keys], np.int64)

    def _sides_of_owners(self, of_images: Rows) -> Rows:
        """An owner's side is its own, or else that of its images, or else that of those whom it is tied to."""
        owners = self._owners
        sides = self._look_up(self._owner_keys)
        sides = np.where(sides == OPEN, _common_sides(owners.of_row, of_images, len(sides)), sides)
        return np.where(sides == OPEN, _common_sides(owners.leaders, sides, len(sides))[owners.leaders], sides)

    def _torn_rows(self, of_images: Rows) -> NDArray[np.bool_]:
        of_owners = np.where(self._owners.of_row == NOBODY, OPEN, self.sides[self._owners.of_row])
        is_torn = (of_owners == TORN) | ((of_images != OPEN) & (of_images != of_owners))
        for rows in self._owners.shared:
            if len(set(of_owners[rows].tolist())) > 1:
                is_torn[rows] |= of_images[rows] == OPEN  # a new image, which patients of two sides have
        return is_torn

    def save(self) -> None:
        """Add the owners that have got a side, with their images, and drop the erased, if there are any."""
        of_rows = np.where(self.is_torn, OPEN, self.sides[self._owners.of_row])[self._telling]
        pairs = zip([*self._owner_keys, *self._image_keys], [*self.sides.tolist(), *of_rows.tolist()], strict=True)
        sides = {key: side for key, side in pairs if side >= 0} | self._stored
        for key in self._erased_keys(sides):
            del sides[key]
        if sides != self._stored:
            _write(self._path, self._parts, sides)

    def _erased_keys(self, keys: Iterable[str]) -> set[str]:
        """Those of some keys that stand for erased patients and images, and for nobody who is still in the cache."""
        cache = self._cache
        erasures = cache.erasure_tokens()
        if not erasures.tokens and not cache.is_absent().any():
            return set()
        images = set(map(identity_text, cache.erased_identities().tolist()))
        erased = {key for key in keys if key in images or erasures.has_split_key(key)}
        present = map(identity_text, cache.identities(np.flatnonzero(cache.has_pixels())).tolist())
        return erased.difference(present, self._owner_keys)


def copy_split(path: Path, source: Cache, copy: Cache, numbers: Rows, output: Path) -> int:
    """Write the sides of a copy's patients and images, and of no others, under the names that they have there.

    Args:
        path: A stored split of the source.
        source: The cache that was copied.
        copy: The copy.
        numbers: For each row of the source, its row in the copy, or -1.
        output: The file to write.

    Returns:
        How many rows of the copy have a side.
    """
    parts, stored = _read(path, None)
    rows = np.flatnonzero(numbers >= 0)
    sides = {}
    with_side = set()
    for old_keys, new_keys in zip(_keys_of(source, rows), _keys_of(copy, numbers[rows]), strict=True):
        for row, old, new in zip(rows.tolist(), old_keys, new_keys, strict=True):
            if new and old in stored:
                sides[new] = stored[old]
                with_side.add(row)
    _write(output, parts, sides)
    return len(with_side)


def _keys_of(cache: Cache, rows: Rows) -> Iterator[list[str | None]]:
    """The keys that some rows may have in a file: those of their images, and those of their owners by each column."""
    yield list(map(identity_text, cache.identities(rows).tolist()))
    for by, column in zip(SPLIT_COLUMNS, cache.columns(*SPLIT_COLUMNS).take(rows).columns, strict=True):
        keys = {name: split_key(by, name) for name in column.unique().drop_null().to_pylist()}
        yield list(map(keys.get, column.to_pylist()))


def is_split(path: Path) -> bool:
    """Whether a file is a stored split, whole or not."""
    try:
        return _names_the_format(read_table(path, _COLUMNS))
    except DicomprepError:
        return False


def _names_the_format(table: Table) -> bool:
    return all(map(table.has, _COLUMNS)) and FORMAT in table.column("key")


def _write(path: Path, parts: int | None, sides: dict[str, int]) -> None:
    head = [(FORMAT, VERSION), ("parts", parts), ("keys", len(sides))]
    write_table(path, _COLUMNS, [*head, *sorted(sides.items())])


def _common_sides(groups: Rows, sides: Rows, count: int) -> Rows:
    """For each of so many groups, the one side that its members have; or `OPEN` if none, or `TORN` if several."""
    lowest = np.full(count, np.iinfo(np.int64).max)
    highest = np.full(count, np.iinfo(np.int64).min)
    is_known = sides != OPEN
    np.minimum.at(lowest, groups[is_known], sides[is_known])
    np.maximum.at(highest, groups[is_known], sides[is_known])
    return np.select([lowest == highest, lowest < highest], [lowest, TORN], OPEN)


def _read(path: Path, parts: int | None) -> tuple[int, dict[str, int]]:
    """The number of parts, and the part of each key. Raises unless the file is a whole split into so many parts."""
    table = read_table(path, _COLUMNS)
    if not _names_the_format(table):
        raise SettingError(f"{path} is not a split that dicomprep stored. Name such a file, or a new one.")
    sides: dict[str, int] = {}
    for record, (key, value) in enumerate(zip(*map(table.column, _COLUMNS), strict=True)):
        if not value.isdecimal() or sides.setdefault(key, int(value)) != int(value):
            raise DicomprepError(
                printable(f"{table.at(record)}: {key[:40]} can't be {value[:40]!r}. Restore the file.")
            )
    check_version(path, sides.pop(FORMAT), VERSION)
    stored = sides.pop("parts", 0)
    if sides.pop("keys", None) != len(sides) or max(sides.values(), default=0) >= stored:
        raise DicomprepError(f"{path} has lost lines, or was changed. Restore it.")
    if parts not in (None, stored):
        raise SettingError(f"{path} has a split into {stored} parts, not {parts}. For another, name a new file.")
    return stored, sides
