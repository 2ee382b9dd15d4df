"""A stored split: the file that says the side of each patient and of each image, and what follows for a cache.

It knows patients by a hash of their IDs, and images by their identities. So it also holds for a pseudonymised copy, and
for a cache of the same patients under another recipe. Its lines don't say which image is whose.
"""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.identity import identity_text
from dicomprep.cache.reader import Cache
from dicomprep.errors import DicomprepError, SettingError, check_version
from dicomprep.labels.owners import NOBODY, Owners, Rows
from dicomprep.labels.tables import read_table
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
        self._stored = _read(path, parts) if path.exists() else {}
        self._owner_keys = [_owner_key(owners.by, name) for name in owners.ids]
        self._telling = np.flatnonzero(owners.is_telling)
        self._image_keys = list(map(identity_text, cache.identities(self._telling).tolist()))
        of_images = np.full(len(cache), OPEN)
        of_images[self._telling] = self._look_up(self._image_keys)
        self.sides = self._sides_of_owners(of_images)
        self.is_torn = self._torn_rows(of_images)

        self.of_images = of_images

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
        """Add the owners that have got a side, with their images. The file is left alone if there are none."""
        of_rows = np.where(self.is_torn, OPEN, self.sides[self._owners.of_row])[self._telling]
        pairs = zip([*self._owner_keys, *self._image_keys], [*self.sides.tolist(), *of_rows.tolist()], strict=True)
        sides = {key: side for key, side in pairs if side >= 0} | self._stored
        if len(sides) > len(self._stored):
            head = [(FORMAT, VERSION), ("parts", self._parts), ("keys", len(sides))]
            write_table(self._path, _COLUMNS, [*head, *sorted(sides.items())])


def _common_sides(groups: Rows, sides: Rows, count: int) -> Rows:
    """For each of so many groups, the one side that its members have; or `OPEN` if none, or `TORN` if several."""
    lowest = np.full(count, np.iinfo(np.int64).max)
    highest = np.full(count, np.iinfo(np.int64).min)
    is_known = sides != OPEN
    np.minimum.at(lowest, groups[is_known], sides[is_known])
    np.maximum.at(highest, groups[is_known], sides[is_known])
    return np.select([lowest == highest, lowest < highest], [lowest, TORN], OPEN)


def _owner_key(by: str, name: object) -> str:
    """Stored splits depend on this, so it never changes."""
    return "owner-" + hashlib.blake2b(f"{by}={name}".encode(), digest_size=8).hexdigest()


def _read(path: Path, parts: int | None) -> dict[str, int]:
    """The part of each key. Raises unless the file is a whole split into so many parts."""
    table = read_table(path, _COLUMNS)
    if not all(map(table.has, _COLUMNS)) or FORMAT not in table.column("key"):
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
    return sides
