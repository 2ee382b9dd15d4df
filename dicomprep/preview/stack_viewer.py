"""A stack as the data of the page's viewer, which windows it and cuts it along the patient's three planes."""

from contextlib import suppress

import numpy as np

from dicomprep.cache.reader import Cache
from dicomprep.cache.stacks import Stack
from dicomprep.errors import DicomprepError
from dicomprep.glossary import Record
from dicomprep.preview.overlay import Overlay
from dicomprep.preview.tiles import deflated, fitted, packed_values, shortened
from dicomprep.text import count

_SIDE = 320
_SLICES = 320
_FEWEST_SLICES = 16


def pack_series(cache: Cache, stack: Stack, records: list[Record], overlay: Overlay, most_bytes: int) -> Record:
    """What `stack_viewer.js` needs of a stack, with fewer and smaller slices where needed to stay within `most_bytes`.

    `records` have the path and the modality of each of its rows.
    """
    marked = np.flatnonzero(np.isin(stack.rows, overlay.rows))
    shown = min(len(stack), _SLICES)
    side: float = min(max(cache.recipe.shape), _SIDE)
    size = fitted(cache.recipe.shape, side)
    length = shown * len(packed_values(cache, [stack.rows[len(stack) // 2]], size))
    while True:
        if length > most_bytes:
            shrink = 0.97 * (most_bytes / length) ** (1 / 3)
            side *= shrink
            shown = max(min(shown, _FEWEST_SLICES), int(shown * shrink))
        places = _places(len(stack), shown, marked)
        rows = [stack.rows[place] for place in places]
        size = fitted(cache.recipe.shape, side)
        length = len(voxels := packed_values(cache, rows, size))
        if length <= most_bytes or max(size) == 1:
            break
    layers = np.stack([overlay.layer(row, size) for row in rows]) if marked.size else np.zeros((len(rows), 1, 1))
    start = int(np.count_nonzero(layers, axis=(1, 2)).argmax()) if layers.any() else len(rows) // 2
    space = _space(cache, stack, rows, size)
    if space and layers.any():
        middle = np.argwhere(layers[start]).mean(axis=0)[::-1] + 0.5
        space["focus"] = cache.to_patient(rows[start], middle / size * cache.recipe.shape[::-1]).tolist()
    return {
        "about": shortened(_about(stack, records[0]["modality"], len(rows))),
        "all": stack.rows,
        "places": places,
        "paths": [shortened(records[place]["path"]) for place in places],
        "captions": [list(map(shortened, overlay.captions(row))) for row in rows],
        "width": size[0],
        "height": size[1],
        "start": start,
        "space": space,
        "voxels": voxels,
        "layers": deflated(layers) if layers.any() else None,
    }


def _places(length: int, shown: int, marked: np.ndarray) -> list[int]:
    """Evenly spaced slices, and the annotated ones. Where those are many, each run of them still has its ends."""
    even = np.linspace(0, length - 1, shown).round().astype(int)
    ends = marked[(np.diff(marked, prepend=-2) > 1) | (np.diff(marked, append=length + 1) > 1)]
    return np.union1d(even, marked if len(marked) <= shown else ends).tolist()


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
