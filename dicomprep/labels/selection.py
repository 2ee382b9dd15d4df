"""The rows that a loader or a dataset serves, and their labels."""

from typing import Any

import numpy as np

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.labels.join import Labels


def select(cache: Cache, rows: Any, labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Checked rows, and a label for each. `labels` is a `Labels`, or an array with an entry for every row."""
    if isinstance(labels, Labels) and not cache.columns("path")[0][: len(labels.paths)].equals(labels.paths):
        raise SettingError(f"These labels were joined to other rows than those of {cache.path}. Join them to it.")
    if rows is None:
        rows = np.intersect1d(labels.rows, cache.rows) if isinstance(labels, Labels) else cache.rows
    rows = cache._check(rows)
    if rows.ndim != 1 or not rows.size:
        raise SettingError(f"There must be a flat list of at least one row to load, not one of shape {rows.shape}.")
    if labels is None or isinstance(labels, Labels):
        return rows, None if labels is None else labels[rows]
    values = np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.shape[:1] != (len(cache),):
        raise SettingError(
            f"labels must come from dp.join_labels, or be numbers for each of the cache's {len(cache)} rows, "
            f"not {values.dtype} of shape {values.shape}."
        )
    return rows, values[rows].astype(np.float32 if values.dtype.kind == "f" else np.int64)
