"""Train a small 3D U-Net on PET with CT, and measure it on the SEG files that `dicomprep predict` writes.

python examples/pet_ct.py

Each phantom has dense balls, hot balls, and lesions, which are both. So neither series alone can tell a lesion.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import phantoms
import torch
import torch.nn.functional as F
from PIL import Image
from pydicom import uid
from torch import Tensor, nn

import dicomprep as dp

#: Pixels along a side, slices, and the millimetres between them. Both series are 224 mm wide.
GRIDS = {"CT": (56, 24, 4.0), "PT": (32, 14, 7.0)}
KINDS = ("dense", "hot", "lesion") * 2


def write_patient(folder: Path, masks: Path, patient: str) -> None:
    """Both series, and a picture of each CT slice's lesions."""
    rng = np.random.default_rng(int(patient))
    turns = (rng.permutation(6) + rng.random()) * np.pi / 3
    centres = np.column_stack([np.cos(turns) * 62, np.sin(turns) * 62, rng.uniform(25, 65, 6)])
    radii = rng.uniform(13, 20, 6)
    for modality, (side, slices, gap) in GRIDS.items():
        y, x = np.indices((side, side)) * 224 / side - 112
        for number in range(slices):
            depths = radii - np.linalg.norm(np.dstack([x, y, 0 * x + number * gap])[:, :, None] - centres, axis=-1)
            body = np.hypot(x, y) < 105
            name = f"{patient}-{modality}-{number}"
            if modality == "CT":
                dense = (depths[..., np.not_equal(KINDS, "hot")] > 0).any(axis=-1)
                values = np.where(body, 30 + 90 * dense + rng.normal(0, 15, body.shape), -1000)
                Image.fromarray((depths[..., np.equal(KINDS, "lesion")] > 0).any(axis=-1)).save(masks / f"{name}.png")
            else:
                heat = (depths[..., np.not_equal(KINDS, "dense")].max(axis=-1) / 10 + 0.7).clip(0, 1)
                values = 100 * body * (1 + 6 * heat + rng.normal(0, 0.2, body.shape)) - 1024
            data = phantoms.ct_slice(values, name, patient + modality, patient, number, gap)
            data.FrameOfReferenceUID = data.StudyInstanceUID
            if modality == "PT":
                data.SOPClassUID = uid.PositronEmissionTomographyImageStorage
                data.update({"Modality": "PT", "Units": "GML", "RescaleSlope": 0.01, "RescaleIntercept": 0})
            data.save_as(folder / f"{name}.dcm", enforce_file_format=True)


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = block(2, 8)
        self.coarse = nn.Sequential(block(8, 16, stride=2), block(16, 16), nn.ConvTranspose3d(16, 8, 2, 2))
        self.head = nn.Sequential(block(16, 8), nn.Conv3d(8, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        return self.head(torch.cat([fine, self.coarse(fine)], dim=1))


def train(model: nn.Module, loader: dp.Loader, epochs: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            logits = model(batch.images)
            masks = batch.labels.float()
            dice = 2 * (logits.sigmoid() * masks).sum() / (logits.sigmoid().sum() + masks.sum())
            optimiser.zero_grad()
            (F.binary_cross_entropy_with_logits(logits, masks) - dice).backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=16, help="of which a quarter are held out")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--output", default="lesions", help="a new folder for the SEG files")
    args = parser.parse_args()
    torch.manual_seed(0)
    started = time.monotonic()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("seen", "unseen", "masks"):
            (folder / part).mkdir(parents=True)
        for patient in range(args.patients):
            write_patient(folder / ("seen" if patient % 4 else "unseen"), folder / "masks", str(patient))
        both = [folder / "seen", folder / "unseen"]
        dp.ingest(both, folder / "ct", dp.Recipe(56, window="hu"), modality="CT", progress=False)
        dp.ingest(both, folder / "pet", dp.Recipe(32, window="suv"), modality="PT", progress=False)
        ct = dp.Cache(folder / "ct")
        masks = dp.join_masks(ct, folder / "masks", classes={"lesion": "1"})
        is_seen = ct.index["source"].to_numpy() == 0

        transform = dp.BatchTransform([0.5], [0.25], windows=["soft-tissue"])
        pet = dp.Channel(folder / "pet", dp.BatchTransform([0.2], [0.25], windows=[(5, 10)], units="suv"))
        patches = dp.Patches(20, 4.0, count=4, flip=0.5, rotate=(10, 10, 180), elastic=3, foreground=0.5)
        settings = {"labels": masks, "rows": ct.rows[is_seen], "sample": patches, "beside": [pet]}
        model = UNet().to(device)
        train(model, dp.Loader(ct, 4, True, transform, device, **settings), args.epochs)
        dp.Segmenter(model, ct, transform, masks.names, patches, [pet]).save(folder / "model.safetensors")

        output = Path(args.output).absolute()
        command = ["predict", folder / "model.safetensors", folder / "unseen", "-o", output, "--model", "pet_ct:UNet"]
        subprocess.run([sys.executable, "-m", "dicomprep", *command], cwd=Path(__file__).parent, check=True)
        unseen = ct.rows[~is_seen]
        predicted, true = dp.join_masks(ct, output).take(unseen), masks.take(unseen)
        dice = 2 * (predicted & true).sum() / (predicted.sum() + true.sum())
        print(f"Dice of the SEG files of unseen patients: {dice:.3f}, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
