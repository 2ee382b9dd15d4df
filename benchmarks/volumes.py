"""3D patches and resampling, from a CT of 512 x 512 x 200."""

import tempfile
import warnings
from collections.abc import Callable

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from monai import data as monai_data
from monai import transforms as monai
from scipy import ndimage
from scipy.spatial.transform import Rotation

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, check_alike, compare, heading, race
from benchmarks.synthetic import write_cache

BATCH = 32
SIDE = 45
VOXEL = np.array([0.7, 0.7, 1.25])  # mm along x, y and z
MEAN = 0.4
STD = 0.25


def make_ct(folder: str) -> dp.Cache:
    """One real slice, shifted a little further in each plane."""
    recipe = dp.Recipe(512, window="hu")
    plane = dp.preprocess(inputs.save(inputs.ct(), f"{folder}/a.dcm"), recipe)[0]

    def place(row: int) -> dict:
        series = {"patient_id": "a", "series_uid": "1", "spacing_x": VOXEL[0], "spacing_y": VOXEL[1]}
        return series | {"position": [0, 0, row * VOXEL[2]], "orientation": [1, 0, 0, 0, 1, 0]}

    return write_cache(f"{folder}/cache", recipe, (np.roll(plane, row - 100, axis=1) for row in range(200)), place)


def as_image(voxels: np.ndarray) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(VOXEL.tolist())
    return image


def patches(cache: dp.Cache, name: str, spacing: float, rotated: bool, target: float) -> None:
    """Each peer has the volume in memory, in float32 Hounsfield units, and windows and normalises whole batches."""
    rng = np.random.default_rng(0)
    units = dp.to_hu(cache[:])
    image = as_image(units)
    tensor = torch.from_numpy(units)[None, None]
    transform = dp.BatchTransform([MEAN], [STD], windows=["soft-tissue"])
    indices = F.affine_grid(torch.eye(3, 4)[None], [1, 1, SIDE, SIDE, SIDE], align_corners=True) * (SIDE - 1) / 2
    sides = np.array(units.shape[::-1])

    def draw() -> tuple[np.ndarray, np.ndarray]:
        rotations = Rotation.random(BATCH, rng).as_matrix() if rotated else np.tile(np.eye(3), (BATCH, 1, 1))
        return rng.uniform(0.3, 0.7, (BATCH, 3)) * sides * VOXEL, rotations

    def finish(batch: np.ndarray | torch.Tensor) -> torch.Tensor:
        values = torch.as_tensor(batch).view(BATCH, 1, SIDE, SIDE, SIDE)
        return values.clamp_(-160, 239).sub_(-160 + 399 * MEAN).div_(399 * STD)

    def ours(centres: np.ndarray, rotations: np.ndarray) -> torch.Tensor:
        return transform.render(cache, dp.VolumeView(0, centres, spacing, rotations), (SIDE,) * 3)

    def with_simpleitk(centres: np.ndarray, rotations: np.ndarray) -> torch.Tensor:
        out = np.empty((BATCH, SIDE, SIDE, SIDE), np.float32)
        for patch, centre, rotation in zip(out, centres, rotations, strict=True):
            origin = centre - rotation @ np.full(3, spacing * (SIDE - 1) / 2)
            grid = origin.tolist(), [spacing] * 3, rotation.ravel().tolist()
            resampled = sitk.Resample(image, [SIDE] * 3, sitk.Transform(), sitk.sitkLinear, *grid)
            patch[...] = sitk.GetArrayViewFromImage(resampled)
        return finish(out)

    def with_scipy(centres: np.ndarray, rotations: np.ndarray) -> torch.Tensor:
        out = np.empty((BATCH, SIDE, SIDE, SIDE), np.float32)
        for patch, centre, rotation in zip(out, centres, rotations, strict=True):
            matrix = (rotation * spacing / VOXEL[:, None])[::-1, ::-1]
            offset = (centre / VOXEL)[::-1] - matrix @ np.full(3, (SIDE - 1) / 2)
            ndimage.affine_transform(units, matrix if rotated else matrix.diagonal(), offset, output=patch, order=1)
        return finish(out)

    def with_grid_sample(centres: np.ndarray, rotations: np.ndarray) -> torch.Tensor:
        per_millimetre = 2 / (VOXEL * (sides - 1))
        matrices = torch.from_numpy(rotations * spacing * per_millimetre[:, None]).float()
        grid = torch.baddbmm(
            torch.from_numpy(centres * per_millimetre - 1).float()[:, None],
            indices.view(1, -1, 3).expand(BATCH, -1, 3),
            matrices.mT,
        )
        return finish(
            F.grid_sample(
                tensor.expand(BATCH, -1, -1, -1, -1), grid.view(BATCH, SIDE, SIDE, SIDE, 3), align_corners=True
            )
        )

    def with_monai(centres: np.ndarray, rotations: np.ndarray) -> torch.Tensor:
        out = []
        for centre, rotation in zip(centres, rotations, strict=True):
            affine = np.eye(4)
            affine[:3, :3] = (rotation * spacing / VOXEL[:, None])[::-1, ::-1]
            affine[:3, 3] = (centre / VOXEL - (sides - 1) / 2)[::-1]
            out.append(monai.Affine(affine=affine, spatial_size=[SIDE] * 3, image_only=True)(tensor[0]))
        return finish(torch.stack(out))

    ways: dict[str, Callable] = {OURS: ours, "SimpleITK": with_simpleitk, "scipy": with_scipy}
    ways |= {"grid_sample": with_grid_sample, "MONAI": with_monai}
    views = draw()
    for peer, work in ways.items():
        check_alike(peer, work(*views), ours(*views), 1e-3)
    compare(name, race({peer: lambda work=work: work(*draw()) for peer, work in ways.items()}, 11, 3), target)


def resampling(cache: dp.Cache, spacing: float) -> None:
    (stack,) = cache.stacks()
    image = as_image(cache[:])
    voxels, affine = cache.resample(stack, spacing)

    def theirs() -> sitk.Image:
        return sitk.Resample(
            image, voxels.shape[::-1], sitk.Transform(), sitk.sitkLinear, affine[:3, 3].tolist(), [spacing] * 3
        )

    check_alike("SimpleITK", sitk.GetArrayFromImage(theirs()), voxels, 1)  # it truncates where we round
    compare(
        f"`resample` to {spacing:g} mm", race({OURS: lambda: cache.resample(stack, spacing), "SimpleITK": theirs}), 2
    )


def main() -> None:
    warnings.simplefilter("ignore")
    monai_data.set_track_meta(False)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    heading(f"Volumes, wall time, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        cache = make_ct(folder)
        patches(cache, f"{BATCH} rotated patches of {SIDE}³ at 1 mm", 1, True, 5)
        patches(cache, f"{BATCH} axis-aligned patches at 1.5 mm", 1.5, False, 10)
        for spacing in (1, 2):
            resampling(cache, spacing)


if __name__ == "__main__":
    main()
