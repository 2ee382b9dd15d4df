"""Two-channel patches and whole predictions, from a CT of 512 x 512 x 110 and a PET of 128 x 128 x 44."""

import tempfile
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torchio
from monai import data as monai_data
from monai import inferers
from monai import transforms as monai
from scipy.spatial.transform import Rotation

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, check_alike, compare, heading, race
from benchmarks.synthetic import write_cache

BATCH = 8
SIDE = 64
SPACING = 2.0
VOXELS = {"CT": np.array([0.7, 0.7, 1.25]), "PT": np.array([2.8, 2.8, 3.125])}  # mm along x, y and z
TRANSFORM = dp.BatchTransform([0], [1], windows=[(0.5, 2001)])


def make(folder: str, modality: str, step: int, slices: int) -> dp.Cache:
    plane = dp.preprocess(inputs.save(inputs.ct(), f"{folder}/a.dcm"), dp.Recipe(512 // step, window="hu"))[0]
    x, y, z = VOXELS[modality].tolist()

    def place(row: int) -> dict:
        series = {"patient_id": "a", "series_uid": modality, "frame_of_reference_uid": "1", "modality": modality}
        return series | {"position": [0, 0, row * z], "orientation": [1, 0, 0, 0, 1, 0], "spacing_x": x, "spacing_y": y}

    planes = (np.roll(plane, row // step, axis=1) for row in range(slices))
    return write_cache(f"{folder}/{modality}", dp.Recipe(512 // step, window="hu"), planes, place)


def in_memory(cache: dp.Cache, modality: str) -> monai_data.MetaTensor:
    """As (1, X, Y, Z), and already windowed, which is in the peers' favour."""
    voxels = TRANSFORM.gather(cache, cache.rows).permute(1, 3, 2, 0).contiguous()
    return monai_data.MetaTensor(voxels, affine=torch.from_numpy(np.diag([*VOXELS[modality], 1])))


def patches(ct: dp.Cache, pet: dp.Cache, volumes: list[monai_data.MetaTensor]) -> None:
    """The peers have both volumes on the patches' spacing beforehand, and turn only the patch."""
    sample = dp.Patches(SIDE, SPACING, count=4 * BATCH, rotate=(30, 30, 30))
    loader = dp.Loader(ct, BATCH, True, TRANSFORM, sample=sample, beside=[dp.Channel(pet, TRANSFORM)])
    both = on_one_grid(volumes).as_tensor()
    rng = np.random.default_rng(0)

    def matrix() -> np.ndarray:
        affine = np.eye(4)
        affine[:3, :3] = Rotation.from_euler("xyz", rng.uniform(-30, 30, 3), degrees=True).as_matrix()
        affine[:3, 3] = rng.uniform(-1, 1, 3) * (np.array(both.shape[1:]) - SIDE) / 2
        return affine

    def with_monai() -> torch.Tensor:
        return monai.Affine(affine=matrix(), spatial_size=[SIDE] * 3, image_only=True)(both)

    def with_torchio() -> torch.Tensor:
        affine = matrix()
        affine[:3] *= SPACING
        affine[:3, 3] += (np.array(both.shape[1:]) - 1) * SPACING / 2 - affine[:3, :3] @ np.full(3, (SIDE - 1) / 2)
        image = torchio.ScalarImage(tensor=both, affine=np.diag([SPACING] * 3 + [1]))
        return torchio.Resample(((SIDE,) * 3, affine), copy=False)(image).data

    def epoch_of(patch: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        return [torch.stack([patch() for _ in range(BATCH)]) for _ in range(4)]

    ways = {
        OURS: lambda: list(loader),
        "MONAI": lambda: epoch_of(with_monai),
        "TorchIO": lambda: epoch_of(with_torchio),
    }
    ours = torch.cat([batch.images for batch in loader]).mean()
    for peer in ("MONAI", "TorchIO"):  # random draws differ, so the mean stands for the patches
        check_alike(peer, torch.cat(ways[peer]()).mean(), ours, 0.1)
    compare(f"{4 * BATCH} rotated two-channel patches of {SIDE}³", race(ways, 3), 4)


def on_one_grid(volumes: list[monai_data.MetaTensor]) -> monai_data.MetaTensor:
    first = monai.Spacing(SPACING, dtype=torch.float32)(volumes[0])
    return torch.cat([first, monai.ResampleToMatch(dtype=torch.float32)(volumes[1], first)])


class Free(torch.nn.Module):
    """A network that costs nearly nothing, so that the rest is what is timed."""

    def __init__(self) -> None:
        super().__init__()
        self.level = torch.nn.Parameter(torch.tensor(0.4), requires_grad=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images[:, :1] - self.level


def prediction(ct: dp.Cache, pet: dp.Cache, volumes: list[monai_data.MetaTensor]) -> None:
    """From both series to a mask on the CT's own grid."""
    segmenter = dp.Segmenter(Free(), ct, TRANSFORM, ["a"], dp.Patches(SIDE, SPACING), [dp.Channel(pet, TRANSFORM)])

    def ours() -> np.ndarray:
        return next(segmenter.predict([ct, pet])).masks[:, 0]

    def theirs() -> np.ndarray:
        both = on_one_grid(volumes)
        logits = inferers.sliding_window_inference(both[None].as_tensor(), SIDE, 4, Free(), 0.25, "gaussian")[0]
        back = monai.Resize(volumes[0].shape[1:], mode="trilinear", align_corners=True)(logits)  # its fastest way
        return (back.as_tensor()[0] > 0).numpy().T

    check_alike("MONAI", (theirs() != ours()).mean(), 0, 0.02)
    compare("Predicting the stack, without a network", race({OURS: ours, "MONAI": theirs}, 2), 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    heading(f"Several series, wall time, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        caches = make(scratch, "CT", 1, 110), make(scratch, "PT", 4, 44)
        tensors = [in_memory(cache, modality) for cache, modality in zip(caches, VOXELS, strict=True)]
        patches(*caches, tensors)
        prediction(*caches, tensors)
