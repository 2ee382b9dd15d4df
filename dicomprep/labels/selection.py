"""The rows that a loader, a dataset or a split serves, and their labels."""

from collections.abc import Iterable, Mapping
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.labels.join import Labels
from dicomprep.labels.rows import Annotated

#: What `labels=` takes: joined labels, masks or boxes, or numbers with an entry for each row of the cache.
Annotation = Labels | Annotated | ArrayLike
Annotations = Annotation | Mapping[str, Annotation]


def select_rows(cache: Cache, rows: ArrayLike | None, annotations: Iterable[Annotation | None]) -> NDArray[np.int64]:
    """The given rows, checked; by default, those that have all the annotations, and were not erased meanwhile."""
    selected = rows_of_version(cache, rows, annotations)
    return selected if rows is not None else rows_of_version(cache, selected[~cache.is_erased(selected)], ())


def rows_of_version(
    cache: Cache, rows: ArrayLike | None, annotations: Iterable[Annotation | None]
) -> NDArray[np.int64]:
    """Like `select_rows`, but by the open version alone, so that all processes which have it find the same."""
    joined = [annotation for annotation in annotations if isinstance(annotation, Labels | Annotated)]
    for annotation in joined:
        annotation.check_cache(cache)
    if rows is None:
        cache.check_not_empty()
        rows = reduce(np.intersect1d, (annotation.rows for annotation in joined), cache.rows)
    rows = cache.check_rows(rows)
    if rows.ndim != 1 or not rows.size:
        raise SettingError(f"There must be a flat list of at least one row to load, not one of shape {rows.shape}.")
    return rows


def values_of(cache: Cache, rows: NDArray[np.int64], labels: Annotation) -> NDArray:
    """The label of each row, as int64 or float32."""
    if isinstance(labels, Labels):
        return labels[rows]
    values = np.empty(0, object) if isinstance(labels, Annotated | Mapping) else np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.shape[:1] != (len(cache),):
        found = type(labels).__name__ if values.dtype == object else f"{values.dtype} of shape {values.shape}"
        raise SettingError(
            f"labels must come from dp.join_labels, or be numbers for each of the cache's {len(cache)} rows, "
            f"not {found}."
        )
    return values[rows].astype(np.float32 if values.dtype.kind == "f" else np.int64)


def select(cache: Cache, rows: ArrayLike | None, labels: Annotation | None) -> tuple[NDArray[np.int64], NDArray | None]:
    """Checked rows, and a label for each."""
    rows = select_rows(cache, rows, [labels])
    return rows, None if labels is None else values_of(cache, rows, labels)
