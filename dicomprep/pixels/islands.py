"""The connected parts of a mask."""

import numpy as np
from numpy.typing import NDArray

from dicomprep.jit import kernel


@kernel(nogil=True)
def island_boxes(mask: NDArray[np.bool_]) -> list[tuple[int, int, int, int]]:
    """The box around each part, in reading order. Pixels that touch at a corner are connected."""
    height, width = mask.shape
    unseen = mask.copy()
    boxes = []
    for top, first in np.ndindex(height, width):
        if not unseen[top, first]:
            continue
        unseen[top, first] = False
        pending = [(top, first)]
        left = right = first
        bottom = top
        while pending:
            y, x = pending.pop()
            left = min(left, x)
            right = max(right, x)
            bottom = max(bottom, y)
            for row in range(max(y - 1, 0), min(y + 2, height)):
                for column in range(max(x - 1, 0), min(x + 2, width)):
                    if unseen[row, column]:
                        unseen[row, column] = False
                        pending.append((row, column))
        boxes.append((left, top, right + 1, bottom + 1))
    return boxes
