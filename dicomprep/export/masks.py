"""Masks on planes, written back on the grid of their sources."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from dicomprep import machine
from dicomprep.arrays import Rows
from dicomprep.cache.reader import Cache, up_to_date
from dicomprep.cache.writer import safe_output
from dicomprep.checks import one_of
from dicomprep.disk import PathLike, filling, replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.export.colours import PALETTE
from dicomprep.export.nifti import GRIDS, NoVolume, VolumeGrid, grid_of, write_volume
from dicomprep.glossary import Record
from dicomprep.labels.masks.storage import LabelMap, Masks, as_masks
from dicomprep.labels.patterns import without_suffix
from dicomprep.sources.base import Access
from dicomprep.space import geometry, raster
from dicomprep.space.patient import source_shape
from dicomprep.urls import is_pacs

if TYPE_CHECKING:
    from pydicom import Dataset

_VOLUMES = (".nii", ".nii.gz", ".nrrd")


def export_masks(
    cache: Cache | PathLike,
    rows: ArrayLike,
    masks: Masks | LabelMap | ArrayLike,
    path: PathLike,
    *,
    names: Sequence[str] | None = None,
    model: PathLike | Record | None = None,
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
        model: The checkpoint file of the model that predicted the masks, or a dict of its name as "model" and its
            SHA-256 as "model_sha256". A SEG then names that model, and `join_masks` doesn't take it for ground truth.
            Without a model, a SEG is marked as drawn by hand.
        grid: A volume's grid: "source" or "planes", as for `dicomprep export`, whose images it pairs with.
        storage_options: Options for fsspec or for a PACS, where a SEG's sources or its target are remote.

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
    model = None if model is None else _model_record(model)
    masks, records = _checked(cache, rows, masks, names)
    name = path.name.lower()
    if name.endswith(_VOLUMES):
        _write_volume(cache, records, masks, path, grid)
    elif name.endswith(".dcm"):
        from dicomprep.export.delivery import Delivery
        from dicomprep.export.dicom_seg import write_seg

        with closing(Access(dict(storage_options or {}))) as access:
            for source in cache.sources:
                access.admit(source)
            delivery = Delivery(pacs, access) if pacs else None
            seg = _seg(cache, records, masks, model, access)
            if delivery:
                delivery.send(seg)
                delivery.check()
            else:
                write_seg(seg, path)
    elif name.endswith(".png") and len(records) == 1:
        with replacing(path) as temporary:
            _picture(masks, records[0]).save(temporary, "PNG")
    elif path.suffix and not path.is_dir():
        raise SettingError(f"{path} must end in .nii.gz, .nii, .nrrd, .dcm or, for one row, .png; or be a folder.")
    else:
        _write_pictures(cache, records, masks, path)


def _checked(
    cache: Cache, rows: ArrayLike, masks: Masks | LabelMap | ArrayLike, names: Sequence[str] | None
) -> tuple[Masks | LabelMap, list[Record]]:
    """The masks of some rows, as a label map unless they overlap there; and the index records of those rows."""
    rows = cache.check_rows(rows)
    if rows.ndim != 1 or not rows.size or len(np.unique(rows)) < len(rows):
        raise SettingError(f"rows must be a flat list of different rows, not {rows.tolist()!r:.100}.")
    if isinstance(masks, Masks | LabelMap):
        masks.check_cache(cache)
    else:
        masks = as_masks(cache, rows, masks, [names] if isinstance(names, str) else names)
    if isinstance(masks, Masks) and not any(masks.overlaps(rows)):
        masks = masks.label_map(order=masks.names)  # whatever overlaps in other rows
    return masks, cache.index.take(rows).to_pylist()


def as_seg(
    cache: Cache,
    rows: ArrayLike,
    masks: Masks | LabelMap | ArrayLike,
    names: Sequence[str] | None,
    model: Record | None,
    access: Access,
) -> "Dataset":
    """The DICOM SEG that `export_masks` writes or sends."""
    masks, records = _checked(cache, rows, masks, names)
    return _seg(cache, records, masks, model, access)


def _seg(
    cache: Cache, records: list[Record], masks: Masks | LabelMap, model: Record | None, access: Access
) -> "Dataset":
    from dicomprep.export.dicom_seg import make_seg

    _check_room(masks, sum(math.prod(source_shape(record)) for record in records), copies=2)
    return make_seg(cache, records, [_frame(masks, record) for record in records], masks.names, access, model=model)


def _model_record(model: PathLike | Record) -> Record:
    """The name and the SHA-256 of a checkpoint, from what `model=` was given."""
    if isinstance(model, str | os.PathLike):
        from dicomprep.models.predictions import name_model

        try:
            return name_model(Path(model))
        except OSError as error:
            raise SettingError(f"Can't read the checkpoint {model} that model= names: {cause(error)}.") from error
    is_named = isinstance(model, Mapping) and isinstance(model.get("model"), str)
    if not is_named or not re.fullmatch("[0-9a-f]{64}", str(model.get("model_sha256"))):
        raise SettingError(
            "model must be the path of a checkpoint, or a dict of its name as 'model' and the hex digest of its "
            f"SHA-256 as 'model_sha256', not {model!r:.100}."
        )
    return model


def _check_room(masks: Masks | LabelMap, pixels: int, copies: int = 1) -> None:
    """Raise unless there is memory for a mask of each class, which only classes that overlap need."""
    if isinstance(masks, Masks):
        what = "Some classes overlap, so each needs a mask of its own. That"
        mend = "Export fewer classes at a time, or a label map: label_map(order=...)."
        machine.check_memory(copies * pixels * len(masks.names), what, mend)


def _dtype_of(masks: Masks | LabelMap) -> np.dtype:
    return np.min_scalar_type(len(masks.names) if isinstance(masks, LabelMap) else 1)


def _frame(masks: Masks | LabelMap, record: Record, grid: str = "source") -> NDArray[np.unsignedinteger]:
    """One row on its source frame or on its plane: a label map, or masks as (classes, H, W)."""
    plane: NDArray = masks.take(record["row"])
    placing = geometry.geometry_of(record), source_shape(record)
    if isinstance(masks, LabelMap):
        return raster.labels_to_source(plane, *placing) if grid == "source" else plane
    return np.array([raster.to_source(mask, *placing) for mask in plane] if grid == "source" else plane, np.uint8)


def _write_volume(cache: Cache, records: list[Record], masks: Masks | LabelMap, path: Path, grid: str) -> None:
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
    if isinstance(masks, Masks):
        _check_room(masks, math.prod(voxel_grid.shape))
        warnings.warn(f"Some classes overlap, so {path} has a mask for each in place of one label map.", stacklevel=3)
    if voxel_grid.irregular:
        voxels = _resampled(cache, rows, masks, voxel_grid)
    else:
        classes = (len(masks.names),) if isinstance(masks, Masks) else ()
        voxels = np.zeros((*classes, *voxel_grid.shape), _dtype_of(masks))
        for place, record in zip(places.tolist(), records, strict=True):
            voxels[..., place, :, :] = _frame(masks, record, grid)
    write_volume(*voxel_grid.as_stored(voxels), path)


def _resampled(cache: Cache, rows: Rows, masks: Masks | LabelMap, grid: VolumeGrid) -> NDArray[np.unsignedinteger]:
    """Some rows of a stack on a grid along the patient's axes, as a loader's patch has them."""
    from dicomprep.batches.maker import stack_grids  # only now, since these load torch
    from dicomprep.batches.mask_source import MaskSource
    from dicomprep.batches.transform import maker_of
    from dicomprep.engine.devices import CPU

    slices, grids = stack_grids(cache, rows[:1, None], grid.affine[None, None, :3], grid.shape)
    shown = np.where(np.isin(slices, rows), slices, -1)
    own = masks.moved_to(cache, np.where(np.isin(masks.rows, rows), masks.rows, -1))  # or all stacks would be tiled
    voxels = MaskSource(own, rows).volumes(maker_of(None, CPU), shown, grid.shape, grids)[0].numpy()
    return voxels.view(np.uint8) if isinstance(masks, Masks) else voxels.astype(_dtype_of(masks))


def _write_pictures(cache: Cache, records: list[Record], masks: Masks | LabelMap, folder: Path) -> None:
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


def _picture(masks: Masks | LabelMap, record: Record) -> Image.Image:
    """One row's label map. Its values are the labels, and a palette makes them visible."""
    if isinstance(masks, Masks):
        raise DicomprepError("Some classes overlap, which a picture can't show. Export one at a time, or write a SEG.")
    labels = _frame(masks, record)
    picture = Image.fromarray(labels)
    if labels.itemsize == 1:
        picture.putpalette(np.concatenate([[0, 0, 0], np.resize(PALETTE, 3 * 255)]).tolist())
    return picture
