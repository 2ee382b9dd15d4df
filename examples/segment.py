"""Train a small U-Net to outline bleeds in head phantoms, and write an unseen patient's as a DICOM SEG.

python examples/segment.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import phantoms
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import dicomprep as dp


def write_patients(folder: Path, count: int) -> None:
    """For each patient a CT series under images/, and a picture of each slice's mask under masks/."""
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for patient in map(str, range(count)):
        bleed = [*rng.uniform(-0.3, 0.3, 3), *rng.uniform(0.12, 0.25, 2), rng.uniform(0.4, 0.6)]
        for number, z in enumerate(np.linspace(-0.7, 0.7, 10)):
            name = f"{patient}-{number}"
            hu = phantoms.head(rng, 128, z, bleed) + rng.normal(0, 12, (128, 128))
            data = phantoms.ct_slice(hu, name, patient, patient, number, gap=10)
            data.save_as(folder / "images" / f"{name}.dcm", enforce_file_format=True)
            Image.fromarray(phantoms.ball(128, z, bleed) > 0.5).save(folder / "masks" / f"{name}.png")


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.fine = block(channels, 8)
        self.coarse = nn.Sequential(block(8, 16, stride=2), block(16, 16), nn.ConvTranspose2d(16, 8, 2, 2))
        self.head = nn.Sequential(block(16, 8), nn.Conv2d(8, classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        return self.head(torch.cat([fine, self.coarse(fine)], dim=1))


def dice(predicted: Tensor, masks: Tensor) -> Tensor:
    return 2 * (predicted * masks).sum() / (predicted.sum() + masks.sum())


def train(model: nn.Module, loader: dp.Loader, epochs: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            logits = model(batch.images)
            masks = batch.labels.float()
            loss = F.binary_cross_entropy_with_logits(logits, masks) - dice(logits.sigmoid(), masks)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=40, help="of which a quarter are held out")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--output", default="bleed.dcm")
    args = parser.parse_args()
    torch.manual_seed(0)
    started = time.monotonic()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_patients(folder, args.patients)
        dp.ingest(folder / "images", folder / "cache", dp.Recipe(size=96, window="hu"), progress=False)
        cache = dp.Cache(folder / "cache")
        masks = dp.join_masks(cache, folder / "masks", classes={"bleed": "1"})
        seen, unseen = dp.split(cache, (0.75, 0.25), labels=masks)

        augment = dp.Augment(scale=(0.7, 1), hflip=0.5, rotate=20, elastic=0.03, window_jitter=5)
        transform = dp.BatchTransform([0.5] * 2, 0.25, windows=["brain", "subdural"], augment=augment).to(device)
        model = UNet(channels=2, classes=len(masks.names)).to(device)
        train(model, dp.Loader(cache, 8, shuffle=True, transform=transform, labels=masks, rows=seen), args.epochs)

        model.eval()
        transform.eval()
        with torch.no_grad():
            predicted = (model(transform.gather(cache, unseen)) > 0).cpu()
        score = dice(predicted, torch.from_numpy(masks.take(unseen)))
        print(f"Dice on {len(unseen)} slices of unseen patients: {score:.3f}, after {time.monotonic() - started:.0f} s")

        stack = next(stack for stack in cache.stacks() if stack.rows[0] in unseen)
        checkpoint = folder / "unet.safetensors"  # which the SEG names, so that it doesn't pass for drawn by hand
        dp.Segmenter(model, cache, transform, masks.names).save(checkpoint)
        of_stack = predicted[np.searchsorted(unseen, stack.rows)]
        dp.export_masks(cache, stack.rows, of_stack, args.output, names=["bleed"], model=checkpoint)
        print(f"Wrote {args.output}.")


if __name__ == "__main__":
    main()
