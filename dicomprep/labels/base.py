"""What labels, boxes and masks have in common: their rows, their files, and the choice of their classes."""

import json
import os
import re
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.arrays import Booleans, Int64s, Rows
from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.writer import safe_output
from dicomprep.checks import check_version, one_of, suggest
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.recipe import Recipe
from dicomprep.text import printable
from dicomprep.urls import is_url

#: The version of each kind of file that is written.
VERSIONS = {"labels": 1, "boxes": 1, "masks": 3}
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError)


ClassName = str | int
#: What `classes=` takes: the names to keep, in order; or for each class, the names that it is made of.
ClassChoice = ClassName | Sequence[ClassName] | Mapping[str, ClassName | Sequence[ClassName]] | None


class RowAnnotations(ABC):
    """Labels, boxes or masks for some rows of a cache.

    Attributes:
        names: The names of the classes.
        rows: The annotated rows, rising. A row that was annotated as empty is among them.
        images: Which images those rows show, so that another cache is refused.
    """

    names: list[str]
    rows: Rows
    images: RowIdentities

    def __len__(self) -> int:
        return len(self.rows)

    def check_cache(self, cache: Cache) -> None:
        """Raise unless the annotated rows of a cache show the images that were annotated."""
        if problem := self.images.mismatch(cache):
            raise SettingError(
                f"These {self._noun} were joined to another cache than {cache.path}: {problem}. Join them to it."
            )

    @abstractmethod
    def moved_to(self, cache: Cache, rows: Rows) -> Self:
        """The same annotations on other rows of a cache: one for each of `self.rows`, or -1 to drop it."""

    @abstractmethod
    def classes_in_use(self) -> Booleans:
        """For each class, whether any row has it."""

    @property
    def _noun(self) -> str:
        return type(self).__name__.lower()

    def _loaded_for(self, cache: Cache | PathLike | None) -> Self:
        """The annotations without the rows that a cache no longer has. Raises if it is another cache."""
        if cache is None:
            return self
        cache = as_cache(cache)
        self.check_cache(cache)
        return self.moved_to(cache, np.where(cache.is_erased(self.rows), -1, self.rows))

    def _places(self, given: ArrayLike) -> Int64s:
        """Where some rows are among `rows`. Raises for one that isn't."""
        rows = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if rows.size and rows.dtype.kind not in "iu":
            raise SettingError(f"{type(self).__name__} are looked up by row numbers, not by {rows.dtype}.")
        places = np.searchsorted(self.rows, rows).clip(max=len(self) - 1)
        if (lacking := self.rows[places] != rows).any():
            problem = "was never annotated" if isinstance(self, Regions) else "has no label"
            raise DicomprepError(f"Row {rows[lacking].flat[0]} {problem}. Keep to `{self._noun}.rows`.")
        return places


class Regions(RowAnnotations):
    """Boxes or masks: annotations that lie on the planes, and move with them."""

    def __init__(self, names: list[str], images: RowIdentities) -> None:
        self.names = names
        self.rows = images.rows.astype(np.int64)
        self.images = images

    @abstractmethod
    def present(self, rows: ArrayLike) -> Booleans:
        """Say which classes some rows have, as (rows, classes).

        Args:
            rows: A flat list of annotated rows.
        """

    def _order_on(self, new_rows: Rows, rows_of_items: Rows) -> tuple[Int64s, Rows]:
        """For `moved_to`: the places of the boxes or pieces that are kept, in their new order, and their new rows."""
        moved = new_rows[np.searchsorted(self.rows, rows_of_items)]
        order = np.argsort(moved, kind="stable")
        order = order[moved[order] >= 0]
        return order, moved[order]


#: What `labels=` takes: joined labels, masks or boxes, or numbers with an entry for each row of the cache.
Annotation = RowAnnotations | ArrayLike
Annotations = Annotation | Mapping[str, Annotation]


def select_rows(cache: Cache, rows: ArrayLike | None, annotations: Iterable[Annotation | None]) -> Rows:
    """The rows to load or to split: the given ones, checked; or all that have every annotation and aren't erased."""
    selected = rows_of_version(cache, rows, annotations)
    return selected if rows is not None else rows_of_version(cache, selected[~cache.is_erased(selected)], ())


def rows_of_version(cache: Cache, rows: ArrayLike | None, annotations: Iterable[Annotation | None]) -> Rows:
    """Like `select_rows`, but it ignores erasures since the cache was opened, so that all workers get the same rows."""
    joined = [annotation for annotation in annotations if isinstance(annotation, RowAnnotations)]
    for annotation in joined:
        annotation.check_cache(cache)
    if rows is None:
        cache.check_not_empty()
        rows = reduce(np.intersect1d, (annotation.rows for annotation in joined), cache.rows)
    rows = cache.check_rows(rows)
    if rows.ndim != 1 or not rows.size:
        raise SettingError(f"There must be a flat list of at least one row to load, not one of shape {rows.shape}.")
    return rows


def values_of(cache: Cache, rows: Rows, labels: Annotation) -> NDArray:
    """The label of each row, as int64 or float32."""
    if isinstance(labels, RowAnnotations) and not isinstance(labels, Regions):
        return labels[rows]  # type: ignore[index]
    values = np.empty(0, object) if isinstance(labels, Regions | Mapping) else np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.shape[:1] != (len(cache),):
        found = type(labels).__name__ if values.dtype == object else f"{values.dtype} of shape {values.shape}"
        raise SettingError(
            f"labels must come from dp.join_labels, or be numbers for each of the cache's {len(cache)} rows, "
            f"not {found}.{' For those, use dp.Loader.' * isinstance(labels, Regions)}"
        )
    return values[rows].astype(np.float32 if values.dtype.kind == "f" else np.int64)


def select(cache: Cache, rows: ArrayLike | None, labels: Annotation | None) -> tuple[Rows, NDArray | None]:
    """The rows that `select_rows` gives, and a label for each."""
    rows = select_rows(cache, rows, [labels])
    return rows, None if labels is None else values_of(cache, rows, labels)


class Saved(NamedTuple):
    """An open file of labels, boxes or masks."""

    about: dict[str, Any]
    images: RowIdentities
    arrays: Mapping[str, NDArray]


def save(path: PathLike, kind: str, images: RowIdentities, about: dict[str, Any], **arrays: NDArray) -> None:
    """Write labels, boxes or masks, whole or not at all: a compressed zip of arrays, with their images."""
    recipe, rows, identities, frames, revisions = images
    head = {"format": f"dicomprep-{kind}", "version": VERSIONS[kind], "recipe": recipe and recipe.to_dict()}
    of_images = {"rows": rows, "identities": identities, "fingerprints": frames, "revisions": revisions}
    arrays |= {name: array for name, array in of_images.items() if array is not None}
    with replacing(safe_output(path)) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, about=json.dumps(head | about), **arrays)  # type: ignore[arg-type]


@contextmanager
def loading(path: PathLike, kind: str) -> Iterator[Saved]:
    """A block that reads a file of one kind. Whatever shows that it is damaged becomes one error."""
    if is_url(os.fspath(path)):
        raise DicomprepError(f"Can't load {path}: download it first, or copy its cache to a folder.")
    try:
        with np.load(Path(path).expanduser(), allow_pickle=False) as file:
            about = json.loads(file["about"].item())
            if about["format"] != f"dicomprep-{kind}":
                raise ValueError(f"it is of the format {about['format']!r}")
            check_version(path, about["version"], VERSIONS[kind])
            yield Saved(about, _images(about, file), file)
    except _DAMAGE as error:
        raise DicomprepError(f"Can't load {path} as {kind}: {cause(error)}.") from error


def kind_of(path: Path) -> str | None:
    """Whether a file says that it holds "labels", "boxes" or "masks"; or None."""
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as file, file.open("about.npy") as about:
        kind = json.loads(np.load(about, allow_pickle=False).item())["format"].removeprefix("dicomprep-")
        return kind if kind in VERSIONS else None
    return None


def _images(about: Mapping[str, Any], file: Mapping[str, NDArray]) -> RowIdentities:
    """The images of a file. Version 1 of the masks file knew only frames, so its revisions match none."""
    rows = file["rows"]
    if "identities" not in file:
        return RowIdentities(None, rows, np.zeros(len(rows), np.uint64), file["fingerprints"], np.full(len(rows), -1))
    recipe = about["recipe"] and Recipe(**about["recipe"])
    return RowIdentities(recipe, rows, file["identities"], file["fingerprints"], file.get("revisions"))


class Classes:
    """What `classes=` says: which classes each structure belongs to. It notes the structures that it is asked about."""

    def __init__(self, choice: ClassChoice) -> None:
        self._chosen = None if choice is None else _parse_classes(choice)
        self.is_chosen = choice is not None
        self._seen: dict[str, str] = {}  # each name as it was first spelled
        self._found: set[str] = set()

    def wants(self, *spellings: str) -> bool:
        """Whether a structure with these names belongs to any class."""
        return self._chosen is None or any(
            members & set(map(_plain_class, spellings)) for members in self._chosen.values()
        )

    @property
    def wants_values(self) -> bool:
        """Whether a value of a label map or a colour of a picture may belong to a class."""
        return self._chosen is None or any(map(self.has_a_value, self._chosen))

    def members(self, name: str, *aliases: str) -> list[tuple[str, str]]:
        """The classes of a structure, each with the name under which it belongs to that.

        Case doesn't count. `classes=` may also call the structure by one of its aliases.
        """
        name = self._seen.setdefault(_plain_class(name), name)
        if self._chosen is None:
            return [(name, name)]
        spellings = [_plain_class(spelling) for spelling in (name, *aliases)]
        found = {title: one for one in spellings[::-1] for title, members in self._chosen.items() if one in members}
        self._found.update(found)
        return list(found.items())

    def of(self, name: str) -> list[str]:
        """The classes of a structure."""
        return [title for title, _ in self.members(name)]

    @staticmethod
    def is_value(name: str) -> bool:
        """Whether a name is that of a label map's value or a picture's colour."""
        return bool(re.fullmatch(r"-?\d+|#[0-9a-f]{6}", name))

    def has_a_value(self, title: str) -> bool:
        """Whether a class is made of a label map's value or a picture's colour, among other things."""
        return any(map(self.is_value, self._chosen[title] if self._chosen else [title]))

    def names(self, origin: object, may_lack: Callable[[str], bool]) -> list[str]:
        """The classes in their order: as chosen; or else as they came, unless all are numbers.

        Raises if nothing has a chosen class, as when its name is misspelt, unless `may_lack` allows that.
        """
        seen = list(self._seen.values())
        if self._chosen is None:
            return sorted(seen, key=int) if all(name.isdecimal() for name in seen) else seen
        if seen and (absent := [title for title in self._chosen if title not in self._found and not may_lack(title)]):
            raise DicomprepError(
                printable(f"{origin} has nothing for the classes {absent}. {suggest(absent[0], seen, 60)} ")
                + "To merge names, write classes={'tumour': ['GTV-1', 'gtv_primary']}. "
                "If an absent structure is empty, pass absent='empty'."
            )
        return list(self._chosen)


def absent_is_empty(absent: str) -> bool:
    """Whether `absent=` says that a class is empty where a file or a table doesn't have it."""
    return one_of("absent", absent, ("unknown", "empty")) == "empty"


def _plain_class(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def several(names: ClassName | Iterable[ClassName]) -> list[ClassName]:
    """One name or several as a list."""
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def _parse_classes(
    choice: ClassName | Sequence[ClassName] | Mapping[str, ClassName | Sequence[ClassName]],
) -> dict[str, set[str]]:
    pairs = list(choice.items()) if isinstance(choice, Mapping) else [(str(name), name) for name in several(choice)]
    chosen = {str(title): set(map(_plain_class, several(members))) for title, members in pairs}
    if not chosen or len(chosen) < len(pairs):
        raise SettingError(f"classes must name at least one class, and none twice, not {choice!r}.")
    return chosen
