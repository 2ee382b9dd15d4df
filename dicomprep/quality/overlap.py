"""How well a predicted mask matches the true one: their Dice coefficient, and the distances between their surfaces."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from dicomprep.arrays import Booleans, Floats

METRICS = ("dice", "surface_distance", "hausdorff_95")


def compare_masks(
    predicted: Booleans, truth: Booleans, depths: Floats, spacing: tuple[float, float] | None
) -> tuple[float, float, float]:
    """The `METRICS` of two (D, H, W) masks, with NaN for those that are not defined.

    Dice needs a voxel in either mask, and the distances need one in both.

    Args:
        predicted: The model's.
        truth: The annotated one.
        depths: The millimetres from the first slice to each.
        spacing: The millimetres between rows and between columns, if they are known.
    """
    sizes = np.count_nonzero(predicted), np.count_nonzero(truth)
    if not any(sizes):
        return np.nan, np.nan, np.nan
    (box,) = ndimage.find_objects((predicted | truth).view(np.uint8))
    dice = 2 * np.count_nonzero(predicted[box] & truth[box]) / sum(sizes)
    if not all(sizes) or spacing is None:
        return dice, np.nan, np.nan
    ours, theirs = (_surface(mask[box], depths[box[0]], spacing, len(mask) > 1) for mask in (predicted, truth))
    distances = KDTree(theirs).query(ours, workers=-1)[0], KDTree(ours).query(theirs, workers=-1)[0]
    return (
        dice,
        float(np.concatenate(distances).mean()),
        max(float(np.percentile(one_way, 95)) for one_way in distances),
    )


def _surface(mask: Booleans, depths: Floats, spacing: tuple[float, float], is_volume: bool) -> Floats:
    """The centres of the voxels that share a face with one outside the mask, in millimetres."""
    neighbours = ndimage.generate_binary_structure(3, 1) if is_volume else ndimage.generate_binary_structure(2, 1)[None]
    z, y, x = np.nonzero(mask & ~ndimage.binary_erosion(mask, neighbours))
    return np.column_stack([depths[z], y * spacing[0], x * spacing[1]])
