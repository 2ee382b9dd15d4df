"""Fine-tune a pretrained ResNet: cache, labels, split, augment, train, evaluate, save.

python examples/finetune.py                                   # on the sample phantoms
python examples/finetune.py archive/ labels.csv diagnosis     # on your own files
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

import dicomprep as dp

SAMPLES = Path(__file__).parent.parent / "sample_data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default=SAMPLES)
    parser.add_argument("labels", nargs="?", default=SAMPLES / "labels.csv")
    parser.add_argument("target", nargs="?", default="finding", help="the table's column of classes")
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--size", type=int, default=224, help="of the network's input")
    parser.add_argument("--cache", default="cache/finetune")
    parser.add_argument("--output", default="model.safetensors")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    dp.ingest(args.source, args.cache, dp.Recipe(size=args.size * 8 // 7))
    cache = dp.Cache(args.cache)
    labels = dp.join_labels(cache, args.labels, args.target, kind="classes")
    train, test = dp.split(cache, (0.75, 0.25), labels=labels)

    transform = dp.BatchTransform(crop=args.size, augment=dp.Augment(random_crop=True, rotate=5, contrast=0.2))
    loader = dp.Loader(cache, 32, shuffle=True, transform=transform, device=device, labels=labels, rows=train)
    model = dp.load_resnet(args.weights, outputs=len(labels.names)).to(device).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for epoch in range(args.epochs):
        total = torch.zeros((), device=device)
        for batch in loader:
            loss = F.cross_entropy(model(batch.images), batch.labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"Epoch {epoch + 1}: loss {total / len(loader):.3f}")
    # After few steps, batch normalisation's running statistics are still mostly ImageNet's.
    torch.optim.swa_utils.update_bn(loader, model)

    classifier = dp.Classifier(model, cache, transform, labels.names)
    right = classifier.predict(cache, test).argmax(axis=1) == labels[test]
    print(f"Accuracy on {len(test)} images of other patients: {right.mean():.0%}")
    classifier.save(args.output)
    print(f"Next: dicomprep predict {args.output} FILES...")


if __name__ == "__main__":
    main()
