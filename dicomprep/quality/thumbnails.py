"""Planes shrunk to small squares, without their padding. The audit compares these."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from dicomprep.arrays import Floats32, Rows
from dicomprep.cache.parquet import booleans, integers
from dicomprep.cache.reader import Cache
from dicomprep.cache.shards import plane_bytes
from dicomprep.jit import kernel
from dicomprep.machine import usable_cpus
from dicomprep.pixels.units import SCALES
from dicomprep.space import geometry

T = TypeVar("T")
_CHUNK_BYTES = 4 << 20
_MOST_IN_A_CHUNK = 256
#: Physical units are cut off here, or metal and the bladder would outweigh all anatomy.
_HIGHEST = {"hu": 1000, "suv": 10}


class Thumbnails:
    """Makes thumbnails of a cache's rows. Threads may share it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._boxes = _picture_boxes(cache)
        window = str(cache.recipe.window)
        scale = SCALES.get(window)
        self._top = (_HIGHEST[window] - scale.low) * scale.steps if scale else np.iinfo(cache.recipe.dtype).max

    def of(self, rows: Rows, side: int, crops: NDArray | None = None) -> Floats32:
        """Make (rows, side, side) thumbnails on the scale 0..1. Each picture is stretched to the square.

        `crops` are the shares to cut from the left, top, right and bottom of each, and must be small.
        """
        boxes = self._boxes[rows]
        if crops is not None:
            boxes += (crops * np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [1, 1, -1, -1]).astype(np.int64)
        thumbnails = np.empty((len(rows), side, side), np.float32)
        _shrink(self._cache.take(rows), boxes, np.float32(self._top), thumbnails)
        return thumbnails

    def in_chunks(self, work: Callable[[slice], T], count: int) -> Iterator[tuple[slice, T]]:
        """Run `work` over `count` rows on all cores, in chunks that fit the CPU's caches, and yield the results."""
        step = min(max(_CHUNK_BYTES // plane_bytes(self._cache.recipe), 1), _MOST_IN_A_CHUNK)
        chunks = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        threads = ThreadPoolExecutor(usable_cpus())
        try:
            yield from zip(chunks, threads.map(work, chunks), strict=True)
        finally:
            threads.shutdown(cancel_futures=True)


def _picture_boxes(cache: Cache) -> NDArray[np.int64]:
    """For each row, the box of its plane that is not padding."""
    index = cache.columns(*geometry.COLUMNS)
    column = {name: np.nan_to_num(index[name].to_numpy()) for name in geometry.COLUMNS[:6]}
    sides = np.stack([(column[f"crop_{a}1"] - column[f"crop_{a}0"]) * column[f"scale_{a}"] for a in "xy"], axis=1)
    sides = np.where(booleans(index["transposed"])[:, None], sides[:, ::-1], sides).round().astype(np.int64)
    corners = np.stack([integers(index[name], missing=0) for name in ("pad_x", "pad_y")], axis=1)
    return np.hstack([corners, np.minimum(corners + sides.clip(1), cache.recipe.shape[::-1])])


@kernel(nogil=True, fastmath=True)
def _shrink(planes: NDArray, boxes: NDArray[np.int64], top: np.float32, out: Floats32) -> None:
    """Downsample a box of each plane, by averaging over the area of each thumbnail pixel."""
    side = out.shape[1]
    for number in range(len(planes)):
        x0, y0, x1, y1 = boxes[number]
        step_x = (x1 - x0) / side
        step_y = (y1 - y0) / side
        sums = np.empty(x1 - x0, np.float32)
        for y in range(side):
            sums[:] = 0
            for line in range(int(y * step_y), min(int((y + 1) * step_y) + 1, y1 - y0)):
                share = np.float32(min(line + 1, (y + 1) * step_y) - max(line, y * step_y))
                values = planes[number, y0 + line, x0:x1]
                for column in range(len(sums)):
                    sums[column] += share * min(np.float32(values[column]), top)
            for x in range(side):
                total = 0.0
                for column in range(int(x * step_x), min(int((x + 1) * step_x) + 1, len(sums))):
                    total += sums[column] * (min(column + 1, (x + 1) * step_x) - max(column, x * step_x))
                out[number, y, x] = total / (step_x * step_y * top)
