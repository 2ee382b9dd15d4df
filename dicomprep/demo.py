"""The whole way on the sample data: ingest, replay, and a pretrained ResNet."""

import logging
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import dicomprep as dp
from dicomprep import temporary
from dicomprep.disk import bundled
from dicomprep.text import printable


def run_demo() -> None:
    """Print each step's result and time."""
    with temporary.Folder() as folder:
        started = time.perf_counter()
        for number, line in enumerate(_steps(folder), 1):
            print(printable(f"{number}. {line} [{time.perf_counter() - started:.2f} s]"), flush=True)
            started = time.perf_counter()
    print("Next, on your own files: dicomprep ingest FOLDER -o cache && dicomprep preview cache")


def _steps(folder: Path) -> Iterator[str]:
    report = dp.ingest(bundled("sample_data"), folder, progress=False)
    cache = dp.Cache(folder)
    yield f"Ingested {report.images} phantoms from sample_data/ into planes of {cache[0].shape} {cache.recipe.dtype}."

    import torch

    from dicomprep.models.fetch_weights import DEFAULT_WEIGHTS

    yield f"Loaded torch {torch.__version__}."

    buffer = dp.ReplayBuffer(1000, transform=dp.BatchTransform(), seed=0)
    for step, (obs, next_obs) in enumerate(pairwise(cache)):
        buffer.add(obs, step % 4, 1.0, next_obs, terminated=step == len(cache) - 2)
    yield f"Filled a replay buffer with {len(buffer)} transitions."

    batch = buffer.sample(8)
    yield f"Sampled a batch: obs is {tuple(batch.obs.shape)} {batch.obs.dtype}, normalised for ImageNet."

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        model = dp.load_resnet(DEFAULT_WEIGHTS)
    except dp.DicomprepError as error:
        yield f"Skipped the pretrained ResNet-18. {error}"
        return
    with torch.no_grad():
        logits = model(batch.obs)
    yield f"Ran ResNet-18 pretrained as {DEFAULT_WEIGHTS}: logits {tuple(logits.shape)}, at most {logits.max():.2f}."
