"""Classify whole studies with attention pooling: train, calibrate, evaluate, save.

python examples/studies.py                                   # on phantom studies of one to three radiographs
python examples/studies.py archive/ labels.csv diagnosis     # on your own files, with a label for each study_uid
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from phantoms import chest, radiograph
from torch import Tensor, nn

import dicomprep as dp


class AttentionPool(nn.Module):
    """Encodes each image, and classifies their weighted mean. The weights are learnt (Ilse et al., 2018)."""

    def __init__(self, classes: int = 2, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in ((1, 8), (8, 16), (16, width)):
            layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        self.encoder = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())
        self.attention = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 1))
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        """Logits for (B, N, 1, H, W) images, of which the (B, N) mask says which are there."""
        encoded = self.encoder(images[mask])
        features = encoded.new_zeros(*mask.shape, encoded.shape[1])
        features[mask] = encoded
        weights = self.attention(features).masked_fill(~mask[..., None], -torch.inf).softmax(dim=1)
        return self.head((weights * features).sum(dim=1))


def write_studies(folder: Path, patients: int) -> None:
    """Every other study has a mass, which only one of its images shows."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    lines = [["study_uid", "finding"]]
    for patient in range(patients):
        images = rng.integers(1, 4)
        with_mass = rng.integers(images) if patient % 2 else None
        for number in range(images):
            name = f"{patient}-{number}.dcm"
            data = radiograph(chest(rng, (64, 64), mass=number == with_mass)[0], name, str(patient))
            data.save_as(folder / name, enforce_file_format=True)
        lines.append([data.StudyInstanceUID, "normal" if with_mass is None else "mass"])
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?")
    parser.add_argument("labels", nargs="?", default="phantom-studies/labels.csv")
    parser.add_argument("target", nargs="?", default="finding", help="the table's column of classes")
    parser.add_argument("--positive", help="the class to look for, unless the other is called normal or 0")
    parser.add_argument("--patients", type=int, default=400, help="of the phantoms")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--cache", default="cache/studies")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.source is None:
        write_studies(Path("phantom-studies"), args.patients)

    dp.ingest(args.source or "phantom-studies", args.cache, dp.Recipe(size=args.size))
    cache = dp.Cache(args.cache)
    labels = dp.join_labels(cache, args.labels, args.target, on="study_uid", kind="classes")
    train, validation, test = dp.split(cache, (0.6, 0.2, 0.2), labels=labels)

    studies = dp.Groups("study_uid")
    transform = dp.BatchTransform(0.5, 0.25, augment=dp.Augment(hflip=0.5, translate=0.05))
    loader = dp.Loader(cache, 16, True, transform, device, labels=labels, rows=train, sample=studies)
    model = AttentionPool(len(labels.names)).to(device)
    classifier = dp.Classifier(model, cache, transform, labels.names, sample=studies, rows=train)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        total = torch.zeros((), device=device)
        for batch in loader:
            loss = F.cross_entropy(model(batch.images, (batch.rows >= 0).to(device)), batch.labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"Epoch {epoch + 1}: loss {total / len(loader):.3f}")

    classifier.calibrate(cache, labels, validation, sensitivity=0.9, positive=args.positive, tta=True)
    classifier.save("studies.safetensors")
    (finding,) = classifier.thresholds
    for record in dp.evaluate(cache, classifier, labels, test, positive=finding, page="studies.html").to_pylist():
        if record["group"] == "all" and record["metric"] in ("auc", "sensitivity", "specificity"):
            print(f"{record['metric']} on {record['cases']} studies of other patients: {record['value']:.3f}")
    print("Wrote studies.safetensors, and its evaluation to studies.html.")


if __name__ == "__main__":
    main()
