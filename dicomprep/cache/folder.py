"""Claiming a folder for writing: one writer at a time, and never among other people's files."""

import os
import re
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from dicomprep.cache.manifest import NAME, PART_NAME, Manifest
from dicomprep.errors import DicomprepError
from dicomprep.recipe import Recipe, differences

LOCK = ".lock"
STAGING = ".staging"
_TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{12}-(manifest\.json|index\.parquet|files\.parquet|planes-\d+\.npy)(\.lock)?")
_HARMLESS = {LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def inspect(folder: Path, recipe: Recipe | None, overwrite: bool = False) -> Manifest | None:
    """The manifest of the cache in `folder`, or None where there is room for one. Raises for all else."""
    if recipe is None or (folder / NAME).exists():
        manifest = Manifest.read(folder)
        if recipe not in (None, manifest.recipe) and not overwrite:
            assert recipe is not None
            raise DicomprepError(
                f"{folder} holds a cache of another recipe: {differences(manifest.recipe, recipe)}. "
                "Choose another folder, use the cache's recipe, or replace it with --overwrite."
            )
        return manifest
    if folder.exists() and not folder.is_dir():
        raise DicomprepError(f"{folder} is a file. Name a new or empty folder for the cache.")
    names = sorted(os.listdir(folder)) if folder.exists() else []
    if foreign := [name for name in names if name not in _HARMLESS and not _TEMPORARY.fullmatch(name)]:
        raise DicomprepError(
            f"{folder} is not a cache and is not empty: it holds {foreign[0]!r}. Name a new or empty folder."
        )
    return None


def lock(folder: Path) -> FileLock:
    """Take the folder's lock. The system drops it when its holder dies."""
    held = FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise DicomprepError(
            f"{folder} is locked: another ingest or repair is writing to it. Wait for that to end."
        ) from None
    return held


def sweep(folder: Path, manifest: Manifest) -> None:
    """Remove the cache's own files that the manifest doesn't name. Nothing else is touched."""
    needed = {part.file for part in manifest.parts}
    for name in os.listdir(folder):
        if name not in needed and (PART_NAME.fullmatch(name) or _TEMPORARY.fullmatch(name)):
            (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / STAGING, ignore_errors=True)
