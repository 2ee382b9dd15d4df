"""Views in 3D."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomprep.errors import SettingError
from dicomprep.space.boxes import as_floats

#: A volume view as numbers, after its row: the centre, the spacing, and the rotation row by row.
CENTRE = slice(0, 3)
SPACING = slice(3, 6)
ROTATION = slice(6, 15)
POSE = 15
FARTHEST = 1e6  # mm
_ORTHONORMAL = 1e-3


class VolumeView(NamedTuple):
    """A grid of any position, spacing and rotation in a stack: a 3D patch or an oblique plane that costs a few bytes.

    In a view of `n = (W, H, D)` voxels, the voxel `i = (x, y, z)` lies at
    `centre + rotation @ (spacing * (i - (n - 1) / 2))`. For a batch of views, give the fields a leading axis.

    Attributes:
        row: Any row of the stack.
        centre: (x, y, z) in patient coordinates: LPS, in millimetres.
        spacing: Millimetres between voxels: one number, or (x, y, z).
        rotation: A 3 x 3 matrix whose columns are the view's axes; by default the patient's own.

    Examples:
        >>> transform = dp.BatchTransform(windows=["bone"])
        >>> view = dp.VolumeView(6, ct.to_patient(6, (112, 112)), spacing=1.5)
        >>> transform.render(ct, [view], size=(45, 45, 45)).shape
        torch.Size([1, 3, 45, 45, 45])
    """

    row: int | ArrayLike
    centre: ArrayLike
    spacing: float | ArrayLike = 1.0
    rotation: ArrayLike | None = None


def as_poses(views: VolumeView | list[VolumeView] | tuple[VolumeView, ...]) -> tuple[NDArray, NDArray[np.float64]]:
    """The (B,) rows and the checked (B, POSE) numbers of a list of views, or of one whose fields may be batched."""
    listed = [views] if isinstance(views, VolumeView) else views
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(view, VolumeView) for view in listed):
        raise SettingError("views must be a dp.VolumeView, or a list of at least one.")
    rows, poses = (np.concatenate(parts) for parts in zip(*map(_unpack, listed), strict=True))
    check_poses(poses)
    return rows, poses


def _unpack(view: VolumeView) -> tuple[NDArray, NDArray[np.float64]]:
    try:
        row = np.asarray(view.row.cpu() if hasattr(view.row, "cpu") else view.row)
        centre = as_floats(view.centre)
        spacing = as_floats(view.spacing)
        rotation = np.eye(3) if view.rotation is None else as_floats(view.rotation)
        batch = np.broadcast_shapes(row.shape, centre.shape[:-1], rotation.shape[:-2])
        if centre.shape[-1:] != (3,) or rotation.shape[-2:] != (3, 3) or len(batch) > 1:
            raise ValueError
        if batch and spacing.shape == batch:  # one number for each view
            if batch == (3,) and len(set(spacing.tolist())) > 1:
                raise SettingError("For three views, three spacings read both ways. Give shape (3, 1) or (1, 3).")
            spacing = spacing[:, None]
        poses = np.empty((*(batch or (1,)), POSE))
        poses[:, CENTRE] = centre
        poses[:, SPACING] = spacing
        poses[:, ROTATION] = rotation.reshape(-1, 9)
        return np.full(len(poses), row), poses
    except SettingError:
        raise
    except (TypeError, ValueError):
        raise SettingError(
            "A VolumeView needs a row, a centre (x, y, z), one spacing or three, and a 3 x 3 rotation or None; "
            f"for a batch, each may have a leading axis. This one is {view!r:.300}."
        ) from None


def check_poses(poses: NDArray[np.floating]) -> None:
    """Raise unless each line is a finite centre, a positive spacing and a rotation."""
    rotations = poses[:, ROTATION].reshape(-1, 3, 3)
    with np.errstate(invalid="ignore"):
        orthonormal = np.abs(rotations @ rotations.mT - np.eye(3)).max(axis=(1, 2)) < _ORTHONORMAL
        upright = np.linalg.det(rotations) > 0
    rules = [
        ("centre", CENTRE, (np.abs(poses[:, CENTRE]) < FARTHEST).all(axis=1), "three finite numbers of millimetres"),
        ("spacing", SPACING, ((poses[:, SPACING] > 0) & (poses[:, SPACING] < FARTHEST)).all(axis=1), "positive"),
        ("rotation", ROTATION, orthonormal & upright, "a rotation: unit axes at right angles, with determinant 1"),
    ]
    for name, columns, good, rule in rules:
        if not good.all():
            raise SettingError(f"A view's {name} must be {rule}, not {poses[good.argmin(), columns].tolist()}.")


def random_rotations(count: int, degrees: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """(count, 3, 3) rotations by up to `degrees`, each about a random axis."""
    axes = rng.normal(size=(count, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    angles = np.radians(rng.uniform(-degrees, degrees, (count, 1, 1)))
    cross = np.cross(np.eye(3), axes[:, None])
    return np.eye(3) + np.sin(angles) * cross + (1 - np.cos(angles)) * cross @ cross  # Rodrigues' formula
