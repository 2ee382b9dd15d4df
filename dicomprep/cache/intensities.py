"""The mean and the deviation of planes and of stacks without their padding, from the index alone."""

import math

import numpy as np
from numpy.typing import NDArray

from dicomprep.cache.snapshot import Snapshot
from dicomprep.space import geometry


def mean_and_std(snapshot: Snapshot, rows: NDArray[np.int64], groups: NDArray[np.int64]) -> NDArray[np.float64]:
    """(N, 2) on the scale 0..1: for each of some rows, the two of all those rows that have its number in `groups`."""
    table = snapshot.columns("mean", "std", *geometry.COLUMNS).take(rows)
    mean, std, *placing = (column.to_numpy().astype(np.float64) for column in table.columns)
    _, firsts, kinds = np.unique(np.column_stack(placing), axis=0, return_index=True, return_inverse=True)
    shown = np.array([math.prod(geometry.geometry_of(record).inner) for record in table.take(firsts).to_pylist()])
    groups = np.unique(groups, return_inverse=True)[1]
    # Padding is 0, so it adds to neither sum, but only to the number of pixels.
    shares = np.bincount(groups, shown[kinds.ravel()] / math.prod(snapshot.manifest.recipe.shape))
    means = np.bincount(groups, mean) / shares
    variances = np.bincount(groups, std**2 + mean**2) / shares - means**2
    return np.column_stack([means, np.sqrt(variances.clip(0))])[groups]
