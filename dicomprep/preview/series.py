"""A stack as the data of the page's viewer, which windows it and cuts it along the patient's three planes."""

import base64
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.errors import DicomprepError
from dicomprep.pixels.units import SCALES
from dicomprep.preview.overlay import Overlay
from dicomprep.text import count

_SIDE = 320
_SLICES = 320
#: The page holds a plane's integers divided by these: whole Hounsfield units, and SUV in steps of 1/64.
_DIVISORS = {"hu": 8, "suv": 4}


class Series(NamedTuple):
    """What the template and `series.js` need of a stack."""

    about: str
    path: str
    facts: dict[str, object]  #: for the script, as JSON
    voxels: str  #: the differences of successive int16 values, deflated, in base 64
    layers: str  #: the overlay's bytes likewise, or nothing


def pack_series(cache: Cache, stack: Stack, overlay: Overlay, most_bytes: int) -> Series:
    """Pack a stack, with fewer and smaller slices where that is needed to stay within `most_bytes`."""
    height, width = cache.recipe.shape
    zoom = min(1, _SIDE / max(height, width))
    shown = min(len(stack), _SLICES)
    while True:
        places = np.linspace(0, len(stack) - 1, shown).round().astype(int).tolist()
        rows = [stack.rows[place] for place in places]
        size = max(1, round(width * zoom)), max(1, round(height * zoom))
        voxels = _deflated(np.diff(_values(cache, rows, size), prepend=0).astype("<i2"))
        if len(voxels) <= most_bytes or shown == 2:
            break
        shrink = 0.97 * (most_bytes / len(voxels)) ** (1 / 3)
        zoom *= shrink
        shown = max(2, int(shown * shrink))
    marked = np.isin(rows, overlay.rows)
    layers = np.stack([overlay.layer(row, size) for row in rows]) if marked.any() else np.zeros((shown, 1, 1))
    start = int(np.count_nonzero(layers, axis=(1, 2)).argmax()) if layers.any() else shown // 2
    space = _space(cache, stack, rows, size)
    if space and layers.any():
        middle = np.argwhere(layers[start]).mean(axis=0)[::-1] + 0.5
        space["focus"] = cache.to_patient(rows[start], middle / size * (width, height)).tolist()
    facts: dict[str, object] = {"width": size[0], "height": size[1], "rows": rows, "places": places}
    facts |= {"slices": len(stack), "start": start, "space": space}
    facts |= {"scale": _scale(cache), "captions": [overlay.captions(row) for row in rows]}
    record = cache.columns("path", "modality").slice(stack.rows[0], 1).to_pylist()[0]
    about = _about(stack, record["modality"], shown)
    return Series(about, record["path"], facts, voxels, _deflated(layers) if layers.any() else "")


def _values(cache: Cache, rows: list[int], size: tuple[int, int]) -> NDArray[np.int32]:
    divisor = _DIVISORS.get(str(cache.recipe.window), np.iinfo(cache.recipe.dtype).max / 255)
    planes = [Image.fromarray(cache[row].astype(np.float32)).resize(size, Image.Resampling.BILINEAR) for row in rows]
    return np.rint(np.array(planes) / divisor).astype(np.int32).ravel()


def _scale(cache: Cache) -> dict[str, object]:
    """The value that 0 stands for, the step to the next, and their unit."""
    window = str(cache.recipe.window)
    if window not in SCALES:
        return {"low": 0, "step": 1, "unit": ""}
    return {"low": SCALES[window].low, "step": _DIVISORS[window] / SCALES[window].steps, "unit": window.upper()}


def _deflated(values: NDArray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes(), 4)).decode()


def _space(cache: Cache, stack: Stack, rows: list[int], size: tuple[int, int]) -> dict[str, object] | None:
    """Where the slices lie in the patient, or None if they make no volume.

    Each map is two lines of four numbers, which take (x, y, z, 1) to a slice's own x and y.
    """
    with suppress(DicomprepError):
        low, high = cache.stack_index.geometry(stack).bounds()
        corner, right, below = cache.to_patient(rows[0], [(0, 0), (1, 0), (0, 1)])
        normal = np.cross(right - corner, below - corner)
        normal /= np.linalg.norm(normal)
        depths = np.array([cache.to_patient(row, (0, 0)) @ normal for row in rows])
        sign = np.sign(depths[-1] - depths[0])
        zoom = np.divide(size, cache.recipe.shape[::-1])
        maps = []
        for row in rows:
            *ends, origin = cache.from_patient(row, np.eye(4, 3)) * zoom
            maps.append(np.column_stack([*(end - origin for end in ends), origin]).ravel().tolist())
        arrays = {"low": low, "high": high, "normal": sign * normal, "depths": sign * depths}
        return {name: values.tolist() for name, values in arrays.items()} | {"maps": maps}
    return None


def _about(stack: Stack, modality: str | None, shown: int) -> str:
    parts = [modality or "unknown", count(len(stack), "slice") + f" ({shown} shown)" * (shown < len(stack))]
    if stack.gaps:
        parts.append(f"{stack.spacing:.3g} mm apart" + ", unevenly" * (not stack.even))
    if (stack.tilt or 0) >= 0.1:
        parts.append(f"tilted {stack.tilt:.1f}°")
    return ", ".join(parts)
