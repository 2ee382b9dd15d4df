"""How well a predicted mask matches the true one: their Dice coefficient, and the distances between their surfaces."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from dicomprep.arrays import Booleans, Floats, Int64s

METRICS = ("dice", "surface_distance", "hausdorff_95")


def compare_masks(
    predicted: Booleans, truth: Booleans, depths: Floats | None, spacing: tuple[float, float] | None
) -> tuple[float, float, float]:
    """The `METRICS` of two (D, H, W) masks, with NaN for those that are not defined.

    Dice needs a voxel in either mask, and the distances need one in both.

    Args:
        predicted: The model's.
        truth: The annotated one.
        depths: The millimetres from the first slice to each; or None for images that are no volume, such as a clip.
            Distances are then measured within each image that has both masks.
        spacing: The millimetres between rows and between columns, if they are known.
    """
    sizes = np.count_nonzero(predicted), np.count_nonzero(truth)
    if not any(sizes):
        return np.nan, np.nan, np.nan
    (box,) = ndimage.find_objects((predicted | truth).view(np.uint8))
    dice = 2 * np.count_nonzero(predicted[box] & truth[box]) / sum(sizes)
    if not all(sizes) or spacing is None:
        return dice, np.nan, np.nan
    if depths is None or len(depths) == 1:
        pairs = [pair for pair in zip(predicted[box], truth[box], strict=True) if all(map(np.any, pair))]
        surfaces = [[_surface(mask) * spacing for mask in pair] for pair in pairs]
    else:
        voxels = (_surface(mask[box]) for mask in (predicted, truth))
        surfaces = [[np.column_stack([depths[box[0]][one[:, 0]], one[:, 1:] * spacing]) for one in voxels]]
    if not surfaces:
        return dice, np.nan, np.nan
    there = np.concatenate([KDTree(theirs).query(ours, workers=-1)[0] for ours, theirs in surfaces])
    back = np.concatenate([KDTree(ours).query(theirs, workers=-1)[0] for ours, theirs in surfaces])
    return (
        dice,
        float(np.concatenate([there, back]).mean()),
        float(max(np.percentile(there, 95), np.percentile(back, 95))),
    )


def _surface(mask: Booleans) -> Int64s:
    """The indices of the pixels or voxels that share a face with one outside the mask."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask))
