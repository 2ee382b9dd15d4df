"""Predicting and evaluating: their time, how often the intervals cover the truth, and a run on real radiographs."""

import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from sklearn import metrics
from torchvision.models import resnet18

import dicomprep as dp
from benchmarks import inputs
from benchmarks.harness import heading, line, race, verdict
from benchmarks.synthetic import write_cache
from dicomprep.quality.figures import FindingFigures, with_intervals

CHESTS = inputs.CORPUS.parent / "chests"
NAMES = ["normal", "ill"]
DRAWS = 2000


def simulated_cases(
    rng: np.random.Generator, people: int, separation: float = 1.2, prevalence: float = 0.35
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores, their truth and their patients. Each has one to five images, which share the truth and most noise.

    The logits are normal, with a deviation of 1.5, and `separation` deviations between the two classes.
    """
    patients = np.repeat(np.arange(people), rng.integers(1, 6, people))
    truth = (rng.random(people) < prevalence)[patients]
    noise = 0.8 * rng.normal(size=people)[patients] + 0.6 * rng.normal(size=len(patients))
    return expit(1.5 * (separation * truth + noise) - separation), truth, patients


def true_figures(separation: float, prevalence: float = 0.35) -> dict[str, float]:
    """The figures of the simulation's population, from so many patients that their own error doesn't count."""
    scores, truth, _ = simulated_cases(np.random.default_rng(99), 150_000, separation, prevalence)
    calls = scores >= 0.5
    return {
        "auc": metrics.roc_auc_score(truth, scores),
        "average_precision": metrics.average_precision_score(truth, scores),
        "sensitivity": calls[truth].mean(),
        "specificity": 1 - calls[~truth].mean(),
        "ppv": truth[calls].mean(),
        "npv": 1 - truth[~calls].mean(),
        "brier": np.mean((scores - truth) ** 2),
        "calibration_bias": np.mean(scores - truth),
        "calibration_slope": separation / 1.5,
    }


def coverage() -> None:
    metrics_in_order = list(true_figures(1))
    heading(
        f"How often {DRAWS:,} intervals of 95% cover the truth", "Patients", "Ill", "AUC", *metrics_in_order, "Target"
    )
    rng = np.random.default_rng(1)
    for people, prevalence, separation in (
        (50, 0.35, 1.2),
        (500, 0.35, 1.2),
        (100, 0.3, 2.8),
        (300, 0.07, 1.8),
        (300, 0.07, 2.8),
    ):
        truths = true_figures(separation, prevalence)
        covered = defaultdict(list)
        for seed in range(DRAWS):
            scores, truth, patients = simulated_cases(rng, people, separation, prevalence)
            (found,) = with_intervals([FindingFigures(scores, truth, scores >= 0.5, patients, people)], people, seed)
            for figure in (figure for figure in found if figure.low is not None):
                covered[figure.metric].append(figure.low <= truths[figure.metric] <= figure.high)
        shares = [np.mean(covered[metric]) for metric in truths]
        judged = verdict("92 to 98%", 0.92 <= min(shares) <= max(shares) <= 0.98)
        line(people, f"{prevalence:.0%}", f"{truths['auc']:.2f}", *(f"{share:.1%}" for share in shares), judged)


def predicting(folder: Path) -> None:
    recipe = dp.Recipe()
    network = resnet18(num_classes=2).eval()
    transform = dp.BatchTransform()
    classifier = dp.Classifier(network, recipe, transform, NAMES)
    heading("Scoring files with a ResNet-18", "Work", "predict", "Its parts", "Beyond them", "Target")
    path = inputs.save(inputs.radiograph(), folder / "one.dcm")
    with torch.no_grad():
        parts = {"parts": lambda: network(transform(dp.preprocess(path, recipe)))}
        times = race({"predict": partial(classifier.predict, path), **parts}, 25)
    more = 1000 * (times["predict"].median - times["parts"].median)
    line(
        "One radiograph",
        times["predict"],
        f"`preprocess` and the network {times['parts']}",
        f"{more:.1f} ms",
        verdict("20 ms", more <= 20),
    )

    inputs.distinct_copies([inputs.eight_bit()], folder / "many", 1000)
    numbers = count()
    batch = transform(np.zeros((32, *recipe.shape), np.uint8))

    def by_parts() -> None:
        dp.ingest(folder / "many", cache := folder / f"cache-{next(numbers)}", recipe, progress=False)
        shutil.rmtree(cache)
        with torch.no_grad():
            for start in range(0, 1000, 32):
                network(batch[: 1000 - start])

    times = race({"predict": partial(classifier.predict, folder / "many"), "parts": by_parts}, 3)
    ratio = times["predict"].median / times["parts"].median
    line(
        "A folder of 1,000",
        times["predict"],
        f"`ingest` and the network {times['parts']}",
        f"{ratio:.2f}x",
        verdict("1.2x", ratio <= 1.2),
    )


def evaluating(folder: Path) -> None:
    rng = np.random.default_rng(0)
    scores, truth, patients = (values[:100_000] for values in simulated_cases(rng, 40_000))

    def columns(row: int) -> dict[str, object]:
        patient = int(patients[row])
        own = {"patient_id": str(patient), "sex": "FM"[patient % 2], "age": patient % 90, "model": f"M{patient % 7}"}
        return own | {"view_position": ["PA", "AP"][row % 2]}

    cache = write_cache(folder / "scored", 2, rng.integers(256, size=(100_000, 2, 2), dtype=np.uint8), columns)
    findings = {f"finding {number}": np.roll(truth, number) * 1 for number in range(14)}
    heading("Evaluating 100,000 images in 17 groups, with the page", "Scores", "Time", "Target")
    for work, values, target in (
        ("Two classes", np.column_stack([1 - scores, scores]), ["finding 0"]),
        ("14 findings", np.column_stack([np.roll(scores, number) for number in range(14)]), list(findings)),
    ):
        labels = dp.join_labels(cache, {"row": cache.rows} | findings, target, on="row")
        started = time.perf_counter()
        dp.evaluate(cache, values, labels, page=folder / "page.html")
        seconds = time.perf_counter() - started
        line(work, f"{seconds:.1f} s", verdict("60 s", seconds < 60) if len(target) == 1 else "")


def on_chests(folder: Path, page: Path) -> None:
    """The steps of docs/validating.md: three folds, a calibrated ensemble, and its evaluation on other patients."""
    torch.manual_seed(0)
    dp.ingest(CHESTS / "chests.zip", folder / "chests", dp.Recipe(128), progress=False)
    cache = dp.Cache(folder / "chests")
    labels = dp.join_labels(cache, CHESTS / "labels.csv", "Target", on="stem", key="patientId")
    develop, validation, test = dp.split(cache, (0.5, 0.2, 0.3), labels=labels)
    transform = dp.BatchTransform(augment=dp.Augment(hflip=0.5, scale=(0.8, 1), rotate=7))
    folds = []
    for train, _ in dp.kfold(cache, 3, rows=develop, labels=labels):
        network = dp.load_resnet(outputs=2).train()
        optimiser = torch.optim.AdamW(network.parameters(), 3e-4)
        loader = dp.Loader(cache, 16, True, transform, labels=labels, rows=train)
        for batch in (batch for _ in range(6) for batch in loader):
            optimiser.zero_grad()
            F.cross_entropy(network(batch.images), batch.labels).backward()
            optimiser.step()
        folds.append(network)
    classifier = dp.Classifier(folds, cache, transform, labels.names, rows=develop)
    classifier.calibrate(cache, labels, validation, sensitivity=0.9, tta=True)
    table = dp.evaluate(cache, classifier, labels, test, positive="1", page=page)
    heading(
        f"An ensemble on {len(test)} real radiographs, set to a sensitivity of 0.9", "Metric", "Value", "95% interval"
    )
    for record in table.to_pylist():
        if record["group"] == "all":
            line(record["metric"], f"{record['value']:.2f}", f"{record['low']:.2f} to {record['high']:.2f}")


def main() -> None:
    """An argument names a file to keep the page of the real radiographs in."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        predicting(folder)
        with warnings.catch_warnings(action="ignore"):
            evaluating(folder)
        coverage()
        if CHESTS.is_dir():
            on_chests(folder, Path(sys.argv[1]) if sys.argv[1:] else folder / "chests.html")
        else:
            print(f"\nThe real radiographs are skipped, since there is no {CHESTS}.")


if __name__ == "__main__":
    main()
