"""Masks on planes, written back on the grid of their sources."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from dicomprep.cache.reader import Cache, as_cache
from dicomprep.cache.records import Record
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.export.colours import PALETTE
from dicomprep.export.files import check_empty
from dicomprep.labels.keys import without_suffix
from dicomprep.labels.masks.arrays import as_masks
from dicomprep.labels.masks.catalogue import source_shape
from dicomprep.space import geometry, patient, raster

_VOLUMES = (".nii", ".nii.gz", ".nrrd")
Masks = NDArray[np.bool_]


def export_masks(
    cache: Cache | PathLike,
    rows: ArrayLike,
    masks: ArrayLike,
    path: PathLike,
    *,
    names: Sequence[str] | None = None,
    storage_options: dict[str, object] | None = None,
) -> None:
    """Write masks on the grid of their source images.

    Args:
        cache: A `Cache` or its folder.
        rows: The rows that the masks are of. For a volume they are of one stack, and for a SEG of one series.
        masks: On the cache's planes: (rows, classes, H, W) of bools, or a label map (rows, H, W) with 0 for none.
        path: Its suffix chooses the format. `.nii.gz`, `.nii` and `.nrrd` get a label map of the whole stack, in which
            the classes count from 1. `.dcm` gets a DICOM SEG, which needs the source files and the extra `seg`. `.png`
            gets one row's label map, and a new folder one for each row, at its source's path.
        names: Of the classes. Only a SEG keeps them.
        storage_options: For fsspec, where a SEG's sources are remote.

    Examples:
        >>> dp.export_masks(cache, stack.rows, logits > 0, "tumour.dcm", names=masks.names)
    """
    cache = as_cache(cache)
    rows = cache.check_rows(rows)
    if rows.ndim != 1 or not rows.size or len(np.unique(rows)) < len(rows):
        raise SettingError(f"rows must be a flat list of different rows, not {rows.tolist()!r:.100}.")
    planes, titles = as_masks(masks, len(rows), cache.recipe.shape, [names] if isinstance(names, str) else names)
    records = cache.index.take(rows).to_pylist()
    sources = [
        np.array([raster.to_source(mask, geometry.geometry_of(record), source_shape(record)) for mask in own])
        for record, own in zip(records, planes, strict=True)
    ]
    path = Path(path).expanduser()
    name = path.name.lower()
    if name.endswith(_VOLUMES):
        _write_volume(cache, records, sources, path)
    elif name.endswith(".dcm"):
        from dicomprep.export.seg import write_seg

        write_seg(cache, records, sources, titles, path, storage_options or {})
    elif name.endswith(".png") and len(rows) == 1:
        _write_picture(_label_map(sources[0]), path)
    elif path.suffix and not path.is_dir():
        raise SettingError(f"{path} must end in .nii.gz, .nii, .nrrd, .dcm or, for one row, .png; or be a folder.")
    else:
        _write_pictures(cache, records, sources, path)


def _label_map(masks: Masks) -> NDArray[np.unsignedinteger]:
    """From (classes, ...) to the number of each pixel's class, from 1."""
    if _overlap(masks):
        raise DicomprepError("Some classes overlap, which a picture can't show. Export one at a time, or write a SEG.")
    return ((masks.argmax(axis=0) + 1) * masks.any(axis=0)).astype(np.uint8 if len(masks) < 256 else np.uint16)


def _overlap(masks: Masks) -> bool:
    return bool((masks.sum(axis=0, dtype=np.uint16) > 1).any())


def _write_volume(cache: Cache, records: list[Record], masks: list[Masks], path: Path) -> None:
    from dicomprep.export.nifti import Irregular, regular_affine, write_volume

    index = cache.snapshot.stacks
    rows = [record["row"] for record in records]
    numbers = np.unique(index.number[rows])
    if len(numbers) > 1:
        raise SettingError(f"A volume holds one stack, but these rows are of {len(numbers)}. Export each by itself.")
    stack = index.stacks[numbers[0]]
    whole = cache.index.take(stack.rows).to_pylist()
    shape = source_shape(whole[0])
    try:
        affine = regular_affine(stack, whole, patient.source_placement, shape)
    except Irregular as problem:
        raise DicomprepError(
            f"A volume can't have the grid of {whole[0]['path']!r}: {problem}. Write a .dcm or pictures."
        ) from None
    voxels = np.zeros((len(masks[0]), len(stack), *shape), bool)
    for place, own in zip(index.place[rows] - index.starts[numbers[0]], masks, strict=True):
        voxels[:, place] |= own
    if overlap := _overlap(voxels):
        warnings.warn(f"Some classes overlap, so {path} has a mask for each in place of one label map.", stacklevel=3)
    write_volume(np.moveaxis(voxels, 0, -1).astype(np.uint8) if overlap else _label_map(voxels), affine, path)


def _write_pictures(cache: Cache, records: list[Record], masks: list[Masks], folder: Path) -> None:
    check_empty(folder)
    frames = Counter(zip(*(column.to_pylist() for column in cache.columns("source", "path").columns), strict=True))
    paths = []
    for record in records:
        parts = [part for part in PurePosixPath(without_suffix(record["path"])).parts if part not in ("/", "..")]
        frame = f".frame{record['frame']}" if frames[record["source"], record["path"]] > 1 else ""
        paths.append(folder.joinpath(*parts[:-1], f"{parts[-1]}{frame}.png"))
    if twice := [path for path, number in Counter(paths).items() if number > 1]:
        raise DicomprepError(
            f"Several images would be written to {twice[0]}. Export each source to a folder of its own."
        )
    for path, labels in zip(paths, [_label_map(own) for own in masks], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        _picture(labels).save(path)


def _write_picture(labels: NDArray, path: Path) -> None:
    with replacing(path) as temporary:
        _picture(labels).save(temporary, "PNG")


def _picture(labels: NDArray) -> Image.Image:
    """Its values are the labels. A palette makes them visible."""
    picture = Image.fromarray(labels)
    if labels.itemsize == 1:
        picture.putpalette(np.concatenate([[0, 0, 0], np.resize(PALETTE, 3 * 255)]).tolist())
    return picture
