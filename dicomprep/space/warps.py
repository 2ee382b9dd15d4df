"""The numbers that describe a 2D warp, shared by the renderer and by the annotations that follow its images.

A *place* is a box (x0, y0, x1, y1), two flips, and a 2 x 2 matrix. The box is resized to the output's size and
flipped. The output pixel at `p` then shows that picture at `centre + matrix @ (p + bend(p) - centre)`.

A *bend* is a smooth shift in output pixels, which is 0 along the output's edges. Along x or y it is the sum of
`weights[i, j] * sin((i + 1) pi y / height) * sin((j + 1) pi x / width)`.
"""

import numpy as np
from numpy.typing import NDArray

BOX = slice(0, 4)
FLIPS = slice(4, 6)
TURN = slice(6, 10)
PLACE = 10
UNTURNED = np.array([1.0, 0.0, 0.0, 1.0])
MODES = 4
_ROUNDS = 40  # of the fixed-point iteration that undoes a bend


def turn_matrices(angles: NDArray[np.float64], shears: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """The (B, 2, 2) matrices for pictures that are sheared along x and then rotated anticlockwise, in degrees."""
    radians = np.radians(angles)
    matrices = np.empty((len(angles), 2, 2))
    matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(radians)
    matrices[:, 1, 0] = np.sin(radians)
    matrices[:, 0, 1] = -matrices[:, 1, 0]
    if shears is not None:
        matrices[:, 0] += np.tan(np.radians(shears))[:, None] * matrices[:, 1]
    return matrices


def bend_at(points: NDArray[np.float64], bends: NDArray[np.float32], size: tuple[int, ...]) -> NDArray[np.float64]:
    """The shift at (B, N, 2) points of the output. It is 0 outside."""
    shares = (points / size[::-1]).clip(0, 1)
    waves = np.sin(np.pi * shares[..., None] * np.arange(1, MODES + 1))
    return np.einsum("baij,bni,bnj->bna", bends, waves[:, :, 1], waves[:, :, 0])


def unbend(bent: NDArray[np.float64], bends: NDArray[np.float32], size: tuple[int, ...]) -> NDArray[np.float64]:
    """The points `p` for which `p + bend(p)` is `bent`."""
    points = bent
    for _ in range(_ROUNDS):
        points = bent - bend_at(points, bends, size)
    return points
