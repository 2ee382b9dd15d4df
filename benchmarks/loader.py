"""An epoch of model-ready batches of 32, with every cache warm."""

import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai import data as monai_data
from monai import transforms as monai
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import OURS, check_alike, compare, heading, race
from benchmarks.normalise import with_v2
from benchmarks.synthetic import write_cache

IMAGES = 2048
BATCH = 32
WORKERS = (0, 1, 2)


def read_png(path: Path) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.open(path)))[None]


class Mapped(Dataset):
    def __init__(self, items: Dataset | list, then: Callable) -> None:
        self.items = items
        self.then = then

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.then(self.items[index])


def peers(paths: list[Path], folder: Path) -> dict[str, Dataset]:
    """Each caches uint8 planes as plain tensors, which is kinder to them than their usual floats."""
    load = monai.Compose([monai.Lambda(read_png, track_meta=False)])
    return {
        "MONAI CacheDataset": monai_data.CacheDataset(paths, load, progress=False, copy_cache=False),
        "MONAI PersistentDataset": monai_data.PersistentDataset(paths, load, folder / "persistent"),
        "PNG folder": Mapped(paths, read_png),
    }


def epoch(batches: Iterable, finish: Callable) -> None:
    if sum(len(finish(batch)) for batch in batches) != IMAGES:
        raise SystemExit("An epoch came out short.")


def measure(name: str, folder: Path, side: int, transform: dp.BatchTransform, augment: Callable | None) -> None:
    folder.mkdir()
    plane = dp.preprocess(inputs.save(inputs.radiograph(), folder / "a.dcm"), dp.Recipe(side))[0]
    planes = [np.roll(plane, step, axis=1) for step in range(IMAGES)]
    paths = [folder / f"{number}.png" for number in range(IMAGES)]
    for path, pixels in zip(paths, planes, strict=True):
        Image.fromarray(pixels).save(path, compress_level=1)
    loader = dp.Loader(write_cache(folder / "cache", side, planes), BATCH, shuffle=True, transform=transform)
    rivals = {OURS: partial(epoch, loader, lambda batch: batch.images)}
    ours = next(iter(loader))
    for peer, dataset in peers(paths, folder).items():
        first = dataset[int(ours.rows[0])]
        if ours.warp:  # the box that was drawn for us, to whole pixels
            x0, y0, x1, y1 = ours.warp.boxes[0].round().astype(int).tolist()
            first = v2.functional.resized_crop(first, y0, x0, y1 - y0, x1 - x0, [224, 224])
        check_alike(peer, with_v2(first[None])[0], ours.images[0], 0.05 if augment else 1e-6)
        dataset = Mapped(dataset, augment) if augment else dataset
        forms = {
            f"{peer} ({workers} workers)": partial(
                epoch, DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0), with_v2
            )
            for workers in WORKERS
        }
        trial = race(forms, rounds=1)
        best = min(trial, key=lambda form: trial[form].median)
        rivals[best] = forms[best]
    compare(name, race(rivals, rounds=5), 5)


def main() -> None:
    warnings.simplefilter("ignore")
    monai_data.set_track_meta(False)
    heading(f"An epoch of {IMAGES:,} images, wall time")
    with tempfile.TemporaryDirectory() as name:
        measure("plain, 224", Path(name, "plain"), 224, dp.BatchTransform(), None)
        ours = dp.BatchTransform(size=224, augment=dp.Augment(scale=(0.5, 1), ratio=(3 / 4, 4 / 3)), seed=0)
        measure("random resized crop, 256 to 224", Path(name, "crop"), 256, ours, v2.RandomResizedCrop(224, (0.5, 1)))


if __name__ == "__main__":
    main()
