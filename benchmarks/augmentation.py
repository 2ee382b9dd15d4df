"""Augmented batches of 32 at 224 from planes of 256, beside peers that take the same steps for each image.

The draws differ from library to library, so results are compared by their statistics.
"""

import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai import data as monai_data
from monai import transforms as monai
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import dicomprep as dp
from benchmarks.floors import BATCH, make_planes
from benchmarks.harness import OURS, check_alike, compare, heading, race
from benchmarks.normalise import V2, normalise
from benchmarks.synthetic import write_cache

SIZE = 224
GEOMETRY = {"scale": (0.5, 1), "hflip": 0.5, "rotate": 15}
RIGID = GEOMETRY | {"zoom_out": 0.2, "translate": 0.1, "shear": 10}
TONES = {"contrast": 0.2, "brightness": 0.1, "gamma": 0.2, "noise": 0.03, "cutout": 0.5}
#: MONAI makes the crop, zoom, turn, shift and shear in one resampling, which is its fastest way.
MONAI_AFFINE = {"prob": 1, "rotate_range": np.radians(15), "spatial_size": (SIZE, SIZE), "padding_mode": "zeros"}


def with_torchvision(elastic: bool) -> Callable:
    """It stays in uint8 for as long as it can."""
    return v2.Compose(
        [
            v2.RandomResizedCrop(SIZE, (0.5, 1), (1, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomAffine(15, (0.1, 0.1), (1 / 1.2, 1), 10, v2.InterpolationMode.BILINEAR),
            *[v2.ElasticTransform(50, 5)] * elastic,
            v2.ToDtype(torch.float32, scale=True),
            v2.ColorJitter(0.2, 0.2),
            lambda image: v2.functional.adjust_gamma(image, 1.2 ** np.random.uniform(-1, 1)),
            v2.GaussianNoise(sigma=0.015),
            v2.RandomErasing(0.5, (1 / 16, 1 / 16), (1, 1)),
        ]
    )


def with_monai(elastic: bool) -> Callable:
    affine = MONAI_AFFINE | {"translate_range": (25, 25), "shear_range": 0.17, "scale_range": [(-0.2, 0.37)] * 2}
    return monai.Compose(
        [
            lambda image: image / 255,
            monai.Rand2DElastic(56, (0, 1), **affine) if elastic else monai.RandAffine(**affine, cache_grid=True),
            monai.RandFlip(0.5, 1),
            monai.RandScaleIntensity(0.2, 1),
            monai.RandShiftIntensity(0.1, prob=1),
            monai.RandAdjustContrast(1, (1 / 1.2, 1.2)),
            monai.RandGaussianNoise(1, std=0.03),
            monai.RandCoarseDropout(1, SIZE // 4, fill_value=0, prob=0.5),
        ]
    )


def images(planes: np.ndarray, elastic: bool) -> None:
    batch = torch.from_numpy(planes[:BATCH, None])
    ours = dp.BatchTransform(size=SIZE, augment=dp.Augment(**RIGID, **TONES, elastic=0.03 * elastic), seed=0)

    def one_by_one(steps: Callable) -> torch.Tensor:
        return normalise(torch.stack([steps(image) for image in batch]))

    rivals = {OURS: partial(ours, batch)}
    rivals |= {V2: partial(one_by_one, with_torchvision(elastic)), "MONAI": partial(one_by_one, with_monai(elastic))}
    expected = ours(batch)
    for name, work in rivals.items():
        found = work()
        check_alike(name, [*found.shape, found.mean()], [*expected.shape, expected.mean()], 0.1)
    compare("all of `Augment`" + " but `elastic`" * (not elastic), race(rivals, 11, 2), 5)


def with_masks(planes: np.ndarray, folder: Path) -> None:
    """An epoch, with one mask for each image. MONAI gets its best number of workers."""
    planes = np.tile(planes[:256], (2, 1, 1))
    regions = planes[:, None] > np.percentile(planes[0], 80)
    cache = write_cache(folder / "cache", planes.shape[-1], planes)
    transform = dp.BatchTransform(size=SIZE, augment=dp.Augment(**GEOMETRY, contrast=0.2, brightness=0.1))
    loader = dp.Loader(cache, BATCH, True, transform, labels=dp.join_masks(cache, regions))
    both = ["image", "mask"]
    steps = [
        monai.ScaleIntensityRanged("image", 0, 255, 0, 1),
        monai.CastToTyped("mask", torch.float32),
        monai.RandAffined(
            both, **MONAI_AFFINE, scale_range=[(-0.2, 0.14)] * 2, mode=("bilinear", "nearest"), cache_grid=True
        ),
        monai.RandFlipd(both, 0.5, 1),
        monai.RandScaleIntensityd("image", 0.2, 1),
        monai.RandShiftIntensityd("image", 0.1, prob=1),
    ]
    items = [{"image": plane[None], "mask": mask.view(np.uint8)} for plane, mask in zip(planes, regions, strict=True)]
    dataset = monai_data.CacheDataset(items, monai.Compose(steps), progress=False, copy_cache=False)

    def ours() -> list[float]:
        return share_set((batch.images, batch.labels) for batch in loader)

    def theirs(batches: DataLoader) -> list[float]:
        return share_set((normalise(batch["image"]), batch["mask"]) for batch in batches)

    rivals = {OURS: ours}
    for workers in (0, 2):
        batches = DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
        rivals[f"MONAI CacheDataset ({workers} workers)"] = partial(theirs, batches)
    for name, work in rivals.items():
        check_alike(name, work(), ours(), 0.1)
    compare(f"an epoch of {len(planes)} images with masks", race(rivals, 7), 4)


def share_set(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[float]:
    """Go through all batches, and give the shapes of the last, and the share of its masks that is set."""
    ((images, masks),) = deque(batches, maxlen=1)
    return [*images.shape, *masks.shape, 8 * float(masks.float().mean())]


def main() -> None:
    warnings.simplefilter("ignore")
    monai_data.set_track_meta(False)
    heading(f"Augmentation, wall time, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as name:
        planes = make_planes(Path(name), 256)
        images(planes, elastic=True)
        images(planes, elastic=False)
        with_masks(planes, Path(name))


if __name__ == "__main__":
    main()
