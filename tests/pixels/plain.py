"""The slow twin of the fused kernel: one step after another, in float64."""

import numpy as np

from dicomprep.pixels.curves import Tone
from dicomprep.pixels.filters import FILTERS
from dicomprep.pixels.frame import Frame
from dicomprep.recipe import Recipe
from dicomprep.space.geometry import Geometry


def render_plainly(frame: Frame, tone: Tone, geometry: Geometry, recipe: Recipe) -> np.ndarray:
    """The plane on its dtype's scale, before rounding."""
    height, width = geometry.inner
    rows = _matrix(frame.shape[0], geometry.crop_y0, geometry.crop_y1, height, recipe.filter)
    columns = _matrix(frame.shape[1], geometry.crop_x0, geometry.crop_x1, width, recipe.filter)
    picture = np.clip(rows @ tone(frame.stored()) @ columns.T, 0, 1)
    if geometry.flipped:
        picture = picture[:, ::-1]
    below, right = recipe.shape[0] - height - geometry.pad_y, recipe.shape[1] - width - geometry.pad_x
    return np.pad(picture, ((geometry.pad_y, below), (geometry.pad_x, right))) * np.iinfo(recipe.dtype).max


def _matrix(length: int, low: float, high: float, size: int, filter: str) -> np.ndarray:
    step = (high - low) / size
    distances = np.arange(length) + 0.5 - (low + (np.arange(size)[:, None] + 0.5) * step)
    weights = FILTERS[filter][0](np.abs(distances) / max(step, 1))
    return weights / weights.sum(axis=1, keepdims=True)
