"""Masks on planes, written back on the grid of their sources."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.cache.writer import safe_output
from dicomprep.checks import one_of
from dicomprep.disk import PathLike, filling, replacing
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.export.colours import PALETTE
from dicomprep.export.nifti import GRIDS, NoVolume, grid_of, write_volume
from dicomprep.glossary import Record
from dicomprep.labels.masks.storage import LabelMap, Masks, as_masks
from dicomprep.labels.patterns import without_suffix
from dicomprep.space import geometry, raster
from dicomprep.space.patient import source_shape
from dicomprep.space.raster import Mask
from dicomprep.urls import is_pacs

_VOLUMES = (".nii", ".nii.gz", ".nrrd")


def export_masks(
    cache: Cache | PathLike,
    rows: ArrayLike,
    masks: Masks | LabelMap | ArrayLike,
    path: PathLike,
    *,
    names: Sequence[str] | None = None,
    grid: str = "source",
    storage_options: dict[str, object] | None = None,
) -> None:
    """Write masks on the grid of their source images.

    Args:
        cache: A `Cache` or its folder.
        rows: The rows that the masks are of. For a volume they are of one stack, and for a SEG of one series.
        masks: Joined `Masks`, or their label map; or on the cache's planes, (rows, classes, H, W) of bools or a label
            map (rows, H, W) with 0 for none.
        path: Its suffix chooses the format. `.nii.gz`, `.nii` and `.nrrd` get a label map of the whole stack, in which
            the classes count from 1. `.dcm` gets a DICOM SEG, which needs the source files and the extra `seg`. `.png`
            gets one row's label map, and a new folder one for each row, at its source's path. The URL of a PACS
            is sent a SEG.
        names: The names of an array's classes. Only a SEG keeps them.
        grid: A volume's grid: "source" or "planes", as for `dicomprep export`, whose images it pairs with.
        storage_options: Options for fsspec, where a SEG's sources are remote.

    Examples:
        >>> rows = ct.stacks()[0].rows
        >>> bone = dp.to_hu(ct.take(rows))[:, None] > 300
        >>> dp.export_masks(ct, rows, bone, "skull.dcm", names=["Skull"])
        >>> dp.join_masks(ct, "skull.dcm").names
        ['Skull']
    """
    cache = up_to_date(cache)
    pacs = str(path) if is_pacs(path) else None
    path = Path("a SEG.dcm") if pacs else safe_output(path, cache)
    grid = one_of("grid", grid, GRIDS)
    rows = cache.check_rows(rows)
    if rows.ndim != 1 or not rows.size or len(np.unique(rows)) < len(rows):
        raise SettingError(f"rows must be a flat list of different rows, not {rows.tolist()!r:.100}.")
    if isinstance(masks, Masks | LabelMap):
        masks.check_cache(cache)
    if isinstance(masks, LabelMap):
        masks = as_masks(cache, rows, masks.take(rows), masks.names)
    elif not isinstance(masks, Masks):
        masks = as_masks(cache, rows, masks, [names] if isinstance(names, str) else names)
    records = cache.index.take(rows).to_pylist()
    name = path.name.lower()
    if name.endswith(_VOLUMES):
        _write_volume(cache, records, masks, path, grid)
    elif name.endswith(".dcm"):
        from dicomprep.export.delivery import Delivery
        from dicomprep.export.dicom_seg import make_seg, write_seg
        from dicomprep.sources.base import Access

        overlap = _overlap(masks, records)
        frames = [_labels(masks, record, overlap) for record in records]
        access = Access(dict(storage_options or {}))
        delivery = Delivery(pacs, access) if pacs else None
        seg = make_seg(cache, records, frames, masks.names, access)
        if delivery:
            delivery.send(seg)
            delivery.check()
        else:
            write_seg(seg, path)
    elif name.endswith(".png") and len(rows) == 1:
        with replacing(path) as temporary:
            _picture(masks, records[0]).save(temporary, "PNG")
    elif path.suffix and not path.is_dir():
        raise SettingError(f"{path} must end in .nii.gz, .nii, .nrrd, .dcm or, for one row, .png; or be a folder.")
    else:
        _write_pictures(cache, records, masks, path)


def _classes_of(masks: Masks, row: int) -> Iterator[tuple[int, Mask]]:
    """The classes that a row has, one at a time."""
    return ((kind, masks.take(row, [kind])[0]) for kind in np.flatnonzero(masks.present(row)).tolist())


def _overlap(masks: Masks, records: list[Record]) -> bool:
    classes = np.arange(len(masks.names)) + 1
    return any(
        any(masks.painted(record["row"], classes, len(classes), np.zeros(masks.shape, np.uint16))) for record in records
    )


def _blank(masks: Masks, shape: tuple[int, ...], overlap: bool) -> NDArray[np.unsignedinteger]:
    """An empty label map; or where classes overlap, an empty mask for each along a first axis."""
    if overlap:
        return np.zeros((len(masks.names), *shape), np.uint8)
    return np.zeros(shape, np.uint8 if len(masks.names) < 256 else np.uint16)


def _paint(labels: NDArray, kind: int, mask: Mask) -> None:
    if labels.ndim > mask.ndim:
        labels[kind] = mask
    else:
        labels[mask] = kind + 1


def _labels(masks: Masks, record: Record, overlap: bool, grid: str = "source") -> NDArray[np.unsignedinteger]:
    """One row's masks on its source frame or on its plane, in the form of `_blank`."""
    shape = source_shape(record) if grid == "source" else masks.shape
    labels = _blank(masks, shape, overlap)
    for kind, mask in _classes_of(masks, record["row"]):
        _paint(labels, kind, raster.to_source(mask, geometry.geometry_of(record), shape) if grid == "source" else mask)
    return labels


def _write_volume(cache: Cache, records: list[Record], masks: Masks, path: Path, grid: str) -> None:
    index = cache.stack_index
    rows = np.array([record["row"] for record in records])
    numbers = np.unique(index.number[rows])
    if len(numbers) > 1:
        raise SettingError(f"A volume holds one stack, but these rows are of {len(numbers)}. Export each by itself.")
    stack = index.stacks[numbers[0]]
    places = index.place[rows] - index.starts[numbers[0]]
    try:
        voxel_grid = grid_of(cache, stack, cache.index.take(stack.rows).to_pylist(), grid)
    except NoVolume as problem:
        raise DicomprepError(
            f"A volume can't have the grid of {records[0]['path']!r}: {problem}. Write a .dcm or pictures."
        ) from None
    if overlap := _overlap(masks, records):
        warnings.warn(f"Some classes overlap, so {path} has a mask for each in place of one label map.", stacklevel=3)
    voxels = _blank(masks, voxel_grid.shape, overlap)
    if voxel_grid.irregular:
        from dicomprep.pixels.volumes import sample_mask

        placed = cache.stack_index.geometry(stack)
        planes = np.zeros((len(stack), *masks.shape), bool)
        for kind in np.flatnonzero(masks.present(rows).any(axis=0)).tolist():
            planes[places] = masks.take(rows, [kind])[:, 0]
            _paint(
                voxels,
                kind,
                sample_mask(planes, 0, placed.slices, placed.grids(voxel_grid.affine[None, :3])[0], voxel_grid.shape),
            )
    else:
        for place, record in zip(places.tolist(), records, strict=True):
            voxels[..., place, :, :] = _labels(masks, record, overlap, grid)
    write_volume(voxels, voxel_grid.affine, path)


def _write_pictures(cache: Cache, records: list[Record], masks: Masks, folder: Path) -> None:
    files = cache.columns("source", "path").take(cache.rows)
    frames = Counter(zip(*(column.to_pylist() for column in files.columns), strict=True))
    paths = []
    for record in records:
        parts = [part for part in PurePosixPath(without_suffix(record["path"])).parts if part not in ("/", "..")]
        frame = f".frame{record['frame']}" if frames[record["source"], record["path"]] > 1 else ""
        paths.append(folder.joinpath(*parts[:-1], f"{parts[-1]}{frame}.png"))
    if twice := [path for path, number in Counter(paths).items() if number > 1]:
        raise DicomprepError(
            f"Several images would be written to {twice[0]}. Export each source to a folder of its own."
        )
    with filling(folder):
        for path, record in zip(paths, records, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            _picture(masks, record).save(path)


def _picture(masks: Masks, record: Record) -> Image.Image:
    """One row's label map. Its values are the labels, and a palette makes them visible."""
    if _overlap(masks, [record]):
        raise DicomprepError("Some classes overlap, which a picture can't show. Export one at a time, or write a SEG.")
    labels = _labels(masks, record, overlap=False)
    picture = Image.fromarray(labels)
    if labels.itemsize == 1:
        picture.putpalette(np.concatenate([[0, 0, 0], np.resize(PALETTE, 3 * 255)]).tolist())
    return picture
