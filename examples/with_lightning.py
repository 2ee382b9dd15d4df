"""From a cache and a CSV to a checkpoint and an ONNX file, trained by Lightning.

dicomprep ingest sample_data -o cache --modality CR
python examples/with_lightning.py cache sample_data/labels.csv finding
"""

import argparse

import lightning
import torch
import torch.nn.functional as F

import dicomprep as dp


class Task(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dp.Batch) -> torch.Tensor:
        return F.cross_entropy(self.model(batch.images), batch.labels)

    def validation_step(self, batch: dp.Batch) -> None:
        right = self.model(batch.images).argmax(dim=1) == batch.labels
        self.log("accuracy", right.float().mean(), batch_size=len(right), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("cache", "labels", "target"):
        parser.add_argument(name)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    lightning.seed_everything(0)

    cache = dp.Cache(args.cache)
    labels = dp.join_labels(cache, args.labels, args.target, kind="classes")
    train, test = dp.split(cache, (0.75, 0.25), labels=labels)
    model = dp.load_network(args.weights, outputs=len(labels.names)).train()
    transform = dp.BatchTransform(augment=dp.Augment(scale=(0.8, 1), rotate=5, contrast=0.2))
    classifier = dp.Classifier(model, cache, transform, labels.names)

    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(
        Task(model),
        dp.Loader(cache, 32, shuffle=True, transform=transform, labels=labels, rows=train),
        dp.Loader(cache, 32, transform=transform, labels=labels, rows=test, train=False),
    )
    if trainer.is_global_zero:
        classifier.save("model.safetensors")
        classifier.export_onnx("model.onnx")
        print(f"Accuracy on other patients: {trainer.callback_metrics['accuracy']:.0%}")
