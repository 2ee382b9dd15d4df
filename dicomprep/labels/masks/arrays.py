"""Masks that are given as arrays on a cache's planes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.errors import SettingError


def as_masks(
    given: ArrayLike, rows: int, shape: tuple[int, int], names: Sequence[str] | None
) -> tuple[NDArray[np.bool_], list[str]]:
    """(rows, classes, H, W) and the classes' names, from that or from a label map (rows, H, W) with 0 for none."""
    array = np.asarray(given.detach().cpu().float() if hasattr(given, "detach") else given)
    if array.ndim not in (3, 4) or len(array) != rows or array.shape[-2:] != shape or array.dtype.kind not in "biuf":
        raise SettingError(
            f"Masks must be numbers on the cache's planes, of shape {(rows, 'classes', *shape)} or {(rows, *shape)}, "
            f"not {array.dtype} of shape {array.shape}. Undo a transform's crop or size with its warp's inverse()."
        )
    if array.max(initial=0) == 255 and np.isin(array, (0, 255)).all():  # as pictures have them
        array = array > 0
    top = 1 if array.ndim == 4 else len(names) if names is not None else max(int(np.nanmax(array, initial=0)), 1)
    if array.dtype != bool and not np.isin(array, np.arange(top + 1)).all():
        raise SettingError(
            f"These masks may hold only whole numbers from 0 to {top}. Threshold scores first, as in p > 0.5."
        )
    masks = array != 0 if array.ndim == 4 else array[:, None] == np.arange(1, top + 1)[:, None, None]
    names = [str(name) for name in (range(1, masks.shape[1] + 1) if names is None else names)]
    if len(set(names)) != masks.shape[1] or len(names) != masks.shape[1]:
        raise SettingError(
            f"There are {masks.shape[1]} masks for each row, which need as many names, not {names[:20]}."
        )
    return masks, names
