"""The files of labels, boxes and masks: compressed zips of arrays, with the images that their rows showed."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.identity import RowIdentities
from dicomprep.cache.writer import safe_output
from dicomprep.checks import check_version
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, cause
from dicomprep.recipe import Recipe
from dicomprep.urls import is_url

VERSIONS = {"labels": 1, "boxes": 1, "masks": 2}
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError)


class Saved(NamedTuple):
    """An open file."""

    about: dict[str, Any]
    images: RowIdentities
    arrays: Mapping[str, NDArray]


def save(path: PathLike, kind: str, images: RowIdentities, about: dict[str, Any], **arrays: NDArray) -> None:
    """Write a file of one of `VERSIONS`, whole or not at all."""
    recipe, rows, identities, frames, revisions = images
    head = {"format": f"dicomprep-{kind}", "version": VERSIONS[kind], "recipe": recipe and recipe.to_dict()}
    own = {"rows": rows, "identities": identities, "fingerprints": frames, "revisions": revisions}
    arrays |= {name: array for name, array in own.items() if array is not None}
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
    """Which of `VERSIONS` a file says that it is, if any."""
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as file, file.open("about.npy") as about:
        kind = json.loads(np.load(about, allow_pickle=False).item())["format"].removeprefix("dicomprep-")
        return kind if kind in VERSIONS else None
    return None


def _images(about: Mapping[str, Any], file: Mapping[str, NDArray]) -> RowIdentities:
    """Version 1 of the masks file knew images by their frames alone, so it gets revisions that match none."""
    rows = file["rows"]
    if "identities" not in file:
        return RowIdentities(None, rows, np.zeros(len(rows), np.uint64), file["fingerprints"], np.full(len(rows), -1))
    recipe = about["recipe"] and Recipe(**about["recipe"])
    return RowIdentities(recipe, rows, file["identities"], file["fingerprints"], file.get("revisions"))
