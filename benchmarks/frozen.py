"""Whether this checkout gives the very results of an earlier commit: python -m benchmarks.frozen COMMIT

Each side records, through the public interface alone, its caches of the shared DICOM files, seeded batches and replay
samples. The records are then compared bit for bit.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
#: By name: the sources under `SHARED`, a recipe's settings, and the options of the ingest.
INGESTS = {
    "corpus": (["corpus", "cases"], {"size": 64}, {"formats": "all", "tags": "PatientSex,SliceLocation"}),
    "suspect": (["corpus/single"], {"size": 48, "decode": "faster", "orient": True}, {"keep_suspect": True}),
    "series": (["corpus/series"], {"size": 32, "window": "percentile", "scope": "series"}, {}),
    "trimmed": (["corpus/single", "corpus/xray"], {"size": 32, "trim": True, "flip": "left"}, {"localizers": False}),
    "suv": (["spatial", "cases"], {"size": 32, "window": "suv"}, {"modality": "PT"}),
    "hu": (["corpus/series/ct_sarcoma_STS_002"], {"size": 64, "window": "hu"}, {}),
    "archive": (["chests/chests.zip"], {"size": 64}, {}),
}

Result = tuple[str, object]


def ingests(folder: Path) -> Iterator[Result]:
    import dicomprep as dp

    for name, (sources, settings, options) in INGESTS.items():
        for run in ("first", "second"):
            paths = [SHARED / source for source in sources]
            report = dp.ingest(paths, folder / name, dp.Recipe(**settings), progress=False, **options)
            yield f"{name}: {run} report", report.to_dict() | {"seconds": 0, "cache": ""}
        cache = dp.Cache(folder / name)
        yield f"{name}: planes", cache[:]
        yield f"{name}: skipped", cache.skipped.to_pylist()
        yield f"{name}: stacks", cache.stacks()
        for column in cache.index.column_names:
            yield f"{name}: {column}", cache.index[column].to_pylist()
    yield "preprocess", dp.preprocess(sorted((SHARED / "spatial/mr_sarcoma_STS_012").rglob("*.dcm"))[:8], dp.Recipe(32))


def batches(folder: Path) -> Iterator[Result]:
    import dicomprep as dp

    cache = dp.Cache(folder / "hu")
    masks = dp.join_masks(cache, SHARED / "spatial/ct_sarcoma_STS_002/rtstruct.dcm")
    yield "masks", masks.take(masks.rows)
    yield "resampled", cache.resample(cache.stacks()[0], 8.0)
    varied = dp.Augment(scale=(0.5, 1), hflip=0.5, rotate=10, gamma=0.2, noise=0.1, cutout=0.5, window_jitter=20)
    transforms = {
        "integers": None,
        "fixed": dp.BatchTransform(windows=["bone"], crop=48, size=32),
        "varied": dp.BatchTransform(windows=["bone", "lung", "brain"], size=32, augment=varied, seed=3),
    }
    samples = {
        "rows": None,
        "slices": dp.Slices(4, slab=3, jitter=True),
        "groups": dp.Groups("series_uid"),
        "patches": dp.Patches(16, 6.0, count=4, rotate=15, foreground=0.5),
    }
    labels = {"masks": masks, "boxes": masks.boxes()}
    for kind, transform in transforms.items():
        for name, sample in samples.items():
            yield f"loader: {kind}, {name}", list(dp.Loader(cache, 8, True, transform, labels=labels, sample=sample))
        yield from replays(kind, cache, transform)
    slices = dp.BatchTransform(windows=["bone"], slices=(-1, 0, 1))
    yield "gathered", slices.gather(cache, [0, 5], boxes=[(0, 0, 30, 30), (5, 6, 60, 50)])
    yield (
        "rendered",
        transforms["varied"].render(cache, dp.VolumeView(9, cache.to_patient(9, (30, 30)), 5.0), (8, 8, 8)),
    )


def replays(kind: str, cache: object, transform: object) -> Iterator[Result]:
    import dicomprep as dp

    centre = cache.to_patient(9, (30, 30))
    observations = {
        "planes": ({}, lambda step: cache[step % 20]),
        "views": ({"cache": cache, "size": 24}, lambda step: dp.View(step % 20, (step % 7, 3, 50.5, 60))),
        "volumes": ({"cache": cache, "size": (6, 8, 8)}, lambda step: dp.VolumeView(9, centre + step, 5.0)),
    }
    for name, (settings, single) in observations.items():
        for agents, history in ((None, 1), (None, 3), (2, 3)):

            def observation(step: int, agents: int | None = agents, single: object = single) -> object:
                return [single(step + agent) for agent in range(agents)] if agents else single(step)

            buffer = dp.ReplayBuffer(
                40, transform, 3, 0.9, 1, history=history, agents=agents, prioritized=history > 1, **settings
            )
            seen = []
            for step in range(60):
                seen.append(buffer.observe(observation(step)))
                action, reward = ([step, 1], [0.5, step]) if agents else (step, step / 8)
                buffer.add(
                    observation(step), action, reward, observation(step + 1), step % 11 == 10, extras={"n": step}
                )
            drawn = [buffer.sample(8, details=True), buffer.sample_sequences(4, 5, burn_in=2), buffer.take([30, 59])]
            yield f"replay: {kind}, {name}, {agents} agents, history {history}", [seen, drawn]


def plain(value: object) -> object:
    """A value as JSON can hold it, with a hash in place of each array."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()[:16]]
    if is_dataclass(value):
        value = {name: field for name, field in vars(value).items() if field is not None}
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def record(path: Path) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        results = {label: plain(value) for part in (ingests, batches) for label, value in part(Path(name))}
    path.write_text(json.dumps(results, default=str))


def recorded_by(root: Path, path: Path) -> dict[str, object]:
    environment = os.environ | {"PYTHONPATH": str(root)}
    subprocess.run([sys.executable, "-P", __file__, "--record", path], env=environment, check=True)
    return json.loads(path.read_text())


def main(commit: str) -> None:
    from benchmarks.against import checked_out

    if not SHARED.is_dir():
        sys.exit(f"The DICOM files of {SHARED} are absent.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        then = recorded_by(checked_out(commit, folder / "then"), folder / "then.json")
        now = recorded_by(ROOT, folder / "now.json")
    different = [label for label in then if then[label] != now.get(label)]
    print(f"{len(then) - len(different)} of {len(then)} results equal those of {commit}.")
    sys.exit("\n".join(different) or None)


if __name__ == "__main__":
    record(Path(sys.argv[2])) if sys.argv[1] == "--record" else main(sys.argv[1])
