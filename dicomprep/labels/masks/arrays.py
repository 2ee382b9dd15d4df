"""Masks that are given as arrays on a cache's planes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.labels.masks.store import Masks, Piece


def as_masks(cache: Cache, rows: NDArray[np.int64], given: ArrayLike, names: Sequence[object] | None) -> Masks:
    """Masks from (rows, classes, H, W), or from a label map (rows, H, W) with 0 for none."""
    if hasattr(given, "detach"):  # NumPy has no bfloat16
        given = given.detach().cpu().float() if given.is_floating_point() else given.detach().cpu()  # type: ignore[union-attr]
    array = np.asarray(given)
    shape = cache.recipe.shape
    fits = array.ndim in (3, 4) and len(array) == len(rows) and array.shape[-2:] == shape
    if not fits or array.dtype.kind not in "biuf":
        raise SettingError(
            f"Masks must be numbers on the cache's planes, of shape {(len(rows), 'classes', *shape)} or "
            f"{(len(rows), *shape)}, not {array.dtype} of shape {array.shape}. Undo a transform's crop or size with "
            "its warp's inverse()."
        )
    values = [np.array([0, 1]) if array.dtype == bool else np.unique(own) for own in array]
    found = np.unique(np.concatenate([[0], *values]))
    as_picture = found.tolist() == [0, 255]
    highest = 1 if as_picture else max(int(np.nan_to_num(found, posinf=0).max()), 1)
    top = 1 if array.ndim == 4 else highest if names is None else len(names)
    if not as_picture and not np.isin(found, np.arange(top + 1)).all():
        raise SettingError(
            f"These masks may hold only whole numbers from 0 to {top}. Threshold scores first, as in p > 0.5."
        )
    classes = array.shape[1] if array.ndim == 4 else top
    titles = [str(name) for name in (range(1, classes + 1) if names is None else names)]
    if len(set(titles)) != classes or len(titles) != classes:
        raise SettingError(f"There are {classes} masks for each row, which need as many names, not {titles[:20]}.")
    pieces: dict[tuple[int, int], Piece] = {}
    for row, own, present in zip(rows.tolist(), array, values, strict=True):
        if array.ndim == 4:
            masks = ((kind, mask != 0) for kind, mask in enumerate(own))
        else:
            masks = ((0 if as_picture else int(value) - 1, own == value) for value in present if value)
        pieces.update(((row, kind), piece) for kind, mask in masks if (piece := Piece.of(mask)))
    return Masks.of_pieces(cache, titles, rows, pieces)
