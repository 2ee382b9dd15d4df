"""The labels, masks, boxes and splits that a copy includes: cut down to its rows, and renumbered to fit."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dicomprep.arrays import Rows
from dicomprep.cache.copying import read_included
from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.manifest import can_be_included
from dicomprep.cache.reader import Cache
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import SettingError
from dicomprep.labels.base import kind_of
from dicomprep.labels.boxes import Boxes
from dicomprep.labels.labels import Labels
from dicomprep.labels.masks.storage import Masks
from dicomprep.splits import copy_split, is_split, stored_parts
from dicomprep.text import printable

Loaded = Labels | Masks | Boxes
_LOADERS: dict[str | None, Callable[..., Loaded]] = {
    "labels": Labels.load,
    "masks": Masks.load,
    "boxes": Boxes.load,
}


class Included(NamedTuple):
    """A file of labels, masks, boxes or a split that is to be included in a copy."""

    path: Path
    cache: Cache  #: whose rows it is about
    annotations: Loaded | None  #: what it holds, or None for a split

    def write(self, copy: Cache, numbers: Rows, output: Path) -> int:
        """Write the file cut down to a copy's rows, and return how many of those rows it covers.

        In a pseudonymised copy, a class that none of its rows has loses its name, which only other rows could tell.

        Args:
            copy: The copy.
            numbers: For each row of `self.cache`, its row in the copy, or -1.
            output: The file to write.
        """
        if self.annotations is None:
            return copy_split(self.path, self.cache, copy, numbers, output)
        holds = self.annotations.images.are_shown_by(self.cache)
        rows = np.full(len(holds), -1)
        rows[holds] = numbers[self.annotations.rows[holds]]
        moved = self.annotations.moved_to(copy, rows)
        if copy.is_pseudonymised:
            for number in np.flatnonzero(~moved.classes_in_use()).tolist():
                moved.names[number] = f"withheld-{number}"
        moved.save(output)
        return len(moved)

    def write_for_the_same_rows(self, copy: Cache, output: Path) -> int:
        """Like `write`, for a file that is about an earlier version of the copy itself."""
        numbers = np.full(len(copy), -1)
        numbers[copy.rows] = copy.rows
        return self._replace(cache=copy).write(copy, numbers, output)


def given_files(include: PathLike | Iterable[PathLike], cache: Cache) -> dict[str, Included]:
    """Open the files given as `include`, by file name. Raises unless dicomprep saved each of them for this cache."""
    files = {}
    for given in [include] if isinstance(include, str | os.PathLike) else include:
        if not isinstance(given, str | os.PathLike):
            raise SettingError(f"include takes the paths of saved files, not {type(given).__name__}. Save it first.")
        path = Path(given).expanduser()
        if not path.is_file():
            raise SettingError(printable(f"There is no file {path} to include."))
        if path.name in files or not can_be_included(path.name):
            raise SettingError(printable(f"A copy can't include another file by the name {path.name!r}. Rename it."))
        files[path.name] = file = _open(path, cache)
        if file.annotations is None:
            stored_parts(cache, path)
        else:
            file.annotations.check_cache(cache)
    return files


def files_in(copy: Cache, names: Iterable[str], scratch: Path) -> dict[str, Included]:
    """Fetch some of a copy's included files into a scratch folder, and open them. Missing files are skipped."""
    files = {}
    for name in names:
        if (data := read_included(copy, name)) is not None:
            with replacing(scratch / name) as fetched:
                fetched.write_bytes(data)
            files[name] = _open(scratch / name, copy, f"{copy.path}/{name}")
            annotations = files[name].annotations
            if annotations is not None and _is_of_another_cache(annotations.images, copy):
                raise SettingError(
                    printable(f"{copy.path}/{name} was replaced by a file of another cache. Move it away.")
                )
    return files


def _is_of_another_cache(images: RowIdentities, copy: Cache) -> bool:
    """Whether an included file refers to other images than the copy has.

    After an interrupted copy, some of the file's rows may be erased or revised, but each is still the same image.
    """
    rows = images.rows
    if (rows >= len(copy)).any():
        return True
    return bool(((copy.identities(rows) != images.identities) & ~copy.is_absent(rows)).any())


def _open(path: Path, cache: Cache, origin: str | None = None) -> Included:
    if load := _LOADERS.get(kind_of(path)):
        return Included(path, cache, load(path))
    if is_split(path):
        return Included(path, cache, None)
    mend = "Restore it, or delete it." if origin else "Join a table to the cache, and include what `save` writes of it."
    raise SettingError(
        printable(f"{origin or path} holds no labels, masks, boxes or split that dicomprep saved. ")
        + f"Nothing else can be cut down to a copy's rows. {mend}"
    )
