"""Each command and each public call, on a small input and a large one, with the first time apart from later ones.

The small input is sample_data/. The large one has 500 real radiographs in a zip, 500 short series of real CT
slices, and the corpus's files of mixed syntaxes. It has no peers: it shows where to look for a gap.
"""

import compileall
import csv
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.commands import COMMAND, apart
from benchmarks.harness import heading, line

ROOT = Path(__file__).parent.parent
CHESTS = inputs.CORPUS.with_name("chests") / "chests.zip"
PATIENTS, SLICES = 500, 8
ARCHIVES = ("series", "series.zip", "chests.zip", "mixed")

#: Each runs in its input's folder, after `out` was removed. `spare` is a copy of the cache that may be changed.
COMMANDS = [
    "--help",
    "recipes",
    "ingest in -o out",
    "ingest in -o out --dry-run",
    "ingest in -o spare",
    "ingest in -o out --recipe mr",
    "info cache",
    "verify cache",
    "preview cache -o out/page.html",
    "preview cache -o out/sheet.png",
    "preview in -o out/sheet.png",
    "audit cache -o out/page.html",
    "export cache -o out",
    "export cache -o out/index.csv",
    "export ct -o out --format nifti",
    "copy cache -o out",
    "copy cache -o out --key key",
    "reveal cache --key key",
    "erase spare --rows rows.txt --dry-run",
    "erase spare --rows rows.txt --yes",
    "readmit spare --rows rows.txt",
    "embed cache --weights weights.safetensors --rows some.txt -o out/features.npy",
    "predict model.safetensors cache -o out/scores.csv",
    "predict model.safetensors in -o out/scores.csv",
    "predict ct.safetensors ct --pool series --report out",
    "evaluate model.safetensors cache --labels labels.csv --target finding -o out/page.html",
]
#: Each is timed in a process of its own, after the statements that it needs.
CACHE = "cache = dp.Cache('cache'); "
LABELS = CACHE + "labels = dp.join_labels(cache, 'labels.csv', 'finding'); "
CT = "ct = dp.Cache('ct'); masks = dp.Masks.load('masks.npz'); stack = ct.stacks()[0]; "
TORCH = "import torch; transform = dp.BatchTransform(); "
REPLAY = CACHE + TORCH + "buffer = dp.ReplayBuffer(10**5, transform=transform, cache=cache, size=224); "
STEPS = "[buffer.add(dp.View(row), 0, 1.0, dp.View(row), False) for row in cache.rows]"
CALLS = [
    ("", "dp.preprocess(first)"),
    ("", "dp.ingest(first, 'out', progress=False)"),
    ("", "dp.verify('cache')"),
    ("", "dp.Cache('cache')[0]"),
    (CACHE, "cache.take(cache.rows)"),
    (CACHE, "cache.select('PatientAge>=18', 'Modality=CR,DX')"),
    ("", "dp.Cache('cache').stacks()"),
    (CACHE, "cache.mean_std()"),
    (CT, "[ct.resample(stack, 2) for stack in ct.stacks()[:20]]"),
    (CT, "dp.to_hu(ct.take(ct.rows[:1000]))"),
    (CACHE, "dp.join_labels(cache, 'labels.csv', 'finding')"),
    (CACHE, "dp.join_boxes(cache, 'labels.csv', ['x', 'y', 'width', 'height'])"),
    (CT, "dp.join_masks(ct, 'drawn')"),
    (CT, "dp.export_masks(ct, stack.rows, masks.take(stack.rows), 'out/a.nii.gz')"),
    (CT, "dp.export_masks(ct, stack.rows, masks.take(stack.rows), 'out/a.dcm')"),
    (CT, "masks.boxes()"),
    (LABELS, "dp.split(cache, labels=labels, by='path')"),
    (LABELS, "dp.kfold(cache, labels=labels, by='path')"),
    (CACHE, "dp.audit(cache, progress=False)"),
    (LABELS, "dp.subgroups(cache, labels)"),
    (LABELS, "dp.evaluate(cache, 'scores.csv', labels)"),
    (CACHE, "dp.write_preview(cache, 'out/page.html')"),
    (CACHE, "dp.copy_cache(cache, 'out', key='key')"),
    (CACHE, "dp.reveal(cache, 'key')"),
    (CACHE, "dp.erase(cache, rows=[0], dry_run=True)"),
    (CACHE + TORCH, "transform(cache[:32])"),
    (CACHE + TORCH, "dp.Resident(cache, 'cpu')"),
    (LABELS + TORCH, "all(dp.Loader(cache, 32, transform=transform, labels=labels))"),
    (CACHE + TORCH, "all(dp.Loader(cache, 32, True, dp.BatchTransform(augment=dp.Augment(rotate=10))))"),
    (CACHE + TORCH, "all(map(len, torch.utils.data.DataLoader(dp.CacheDataset(cache, transform), 32)))"),
    (CT + TORCH, "all(dp.Loader(ct, 8, transform=transform, labels=masks, sample=dp.Patches(32, 2.0)))"),
    (CT + TORCH, "all(dp.Loader(ct, 8, transform=transform, sample=dp.Slices(4)))"),
    (CT + TORCH, "all(dp.Loader(ct, 8, transform=transform, sample=dp.Groups('series_uid')))"),
    (REPLAY, STEPS),
    (REPLAY + STEPS, "buffer.sample(32)"),
    (REPLAY + STEPS, "buffer.save('out/replay')"),
    (TORCH, "dp.load_resnet('weights.safetensors')"),
    (TORCH, "dp.Classifier.load('model.safetensors')"),
    (TORCH + "model = dp.Classifier.load('model.safetensors')", "model.predict(first)"),
]


def large_archive(folder: Path) -> None:
    slices = inputs.ct_slices()
    for patient in range(PATIENTS):
        data = slices[patient % len(slices)]
        data.PatientID = f"P{patient}"
        data.StudyInstanceUID = data.FrameOfReferenceUID = f"2.25.{patient}"
        data.SeriesInstanceUID = f"2.25.{patient}.1"
        normal = np.cross(*np.reshape(data.ImageOrientationPatient, (2, 3)))
        (folder / f"series/{patient}").mkdir(parents=True)
        for number in range(SLICES):
            data.SOPInstanceUID = f"2.25.{patient}.1.{number}"
            data.ImagePositionPatient = (2 * number * normal).round(4).tolist()
            inputs.save(data, folder / f"series/{patient}/{number}.dcm")
    shutil.copy(CHESTS, folder)
    shutil.copytree(inputs.CORPUS / "single", folder / "mixed")


def prepare(folder: Path, ct_source: str) -> None:
    """Make the caches, tables, masks and networks that the calls take."""
    import torch
    import torchvision
    from safetensors.torch import save_file

    import dicomprep as dp

    os.chdir(folder)
    warnings.simplefilter("ignore")
    dp.ingest("in", "cache", progress=False)
    dp.ingest(ct_source, "ct", dp.Recipe(window="hu"), progress=False)
    shutil.copytree("cache", "spare")
    cache, ct = dp.Cache("cache"), dp.Cache("ct")
    with open("labels.csv", "w") as table:
        uids = filter(None, dict.fromkeys(cache.index["sop_uid"].to_pylist()))
        lines = ([uid, number % 2, 1, 1, 2, 2] for number, uid in enumerate(uids))
        csv.writer(table).writerows([["sop_uid", "finding", "x", "y", "width", "height"], *lines])
    Path("rows.txt").write_text("3\n")
    np.savetxt("some.txt", cache.rows[:256], "%d")
    masks = dp.join_masks(ct, dp.to_hu(ct.take(ct.rows))[:, None] > 300, ["bone"], rows=ct.rows)
    masks.save("masks.npz")
    for number, stack in enumerate(ct.stacks()[:100]):
        dp.export_masks(ct, stack.rows, masks.take(stack.rows), f"drawn/{number}.dcm", names=["bone"])
    save_file(torchvision.models.resnet18().state_dict(), "weights.safetensors")
    torch.manual_seed(0)
    small = dp.BatchTransform(size=32)  # so that the network doesn't hide the rest
    dp.Classifier(torchvision.models.resnet18(num_classes=2), cache.recipe, small, ["0", "1"]).save("model.safetensors")
    dp.Classifier(torchvision.models.resnet18(num_classes=2), ct.recipe, small, ["0", "1"]).save("ct.safetensors")
    dp.copy_cache(cache, "out", key="key")
    subprocess.run([*COMMAND, "predict", "model.safetensors", "cache", "-o", "scores.csv"], capture_output=True)


def time_command(folder: Path, command: str) -> float:
    shutil.rmtree(folder / "out", ignore_errors=True)
    started = time.perf_counter()
    result = subprocess.run([*COMMAND, *shlex.split(command)], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return time.perf_counter() - started


def time_call(folder: Path, setup: str, call: str) -> tuple[float, float]:
    import dicomprep as dp

    os.chdir(folder)
    warnings.simplefilter("ignore")
    names = {"dp": dp, "first": min(Path("in").rglob("*.dcm"))}
    exec(setup, names)
    seconds = []
    for _ in range(3):
        shutil.rmtree("out", ignore_errors=True)
        started = time.perf_counter()
        eval(call, names)
        seconds.append(time.perf_counter() - started)
    return seconds[0], min(seconds[1:])


def shown(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"


def sweep(small: Path, large: Path, words: list[str]) -> None:
    def is_wanted(text: str) -> bool:
        return not words or any(word in text for word in words)

    heading("Commands, each in a new process", "Command", "Small", "Large")
    for command in filter(is_wanted, COMMANDS):
        line(f"`{command}`", *(shown(time_command(folder, command)) for folder in (small, large)))
    heading("Archives of real files", "Archive", "Ingest", "Again")
    for name in filter(is_wanted, ARCHIVES):
        source = name if name == "series.zip" else f"in/{name}"
        shutil.rmtree(large / "again", ignore_errors=True)
        line(name, *(shown(time_command(large, f"ingest {source} -o again")) for _ in range(2)))
    heading("Calls", "Call", "Small, first", "Later", "Large, first", "Later")
    for setup, call in (pair for pair in CALLS if is_wanted(pair[1])):
        line(f"`{call}`", *(shown(one) for folder in (small, large) for one in apart(time_call, folder, setup, call)))


def make_inputs(small: Path, large: Path) -> None:
    shutil.copytree(ROOT / "sample_data", small / "in")
    large_archive(large / "in")
    with zipfile.ZipFile(large / "series.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted((large / "in/series").glob("1*/*")):
            archive.write(path, path.relative_to(large))
    apart(prepare, small, "in/ct")
    apart(prepare, large, "in/series")


if __name__ == "__main__":
    if not CHESTS.exists():
        print(f"\nThe suite sweep is skipped: the real files are not at {CHESTS.parent.parent}.")
        sys.exit()
    compileall.compile_dir(ROOT / "dicomprep", quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as scratch:
        make_inputs(Path(scratch, "small"), Path(scratch, "large"))
        sweep(Path(scratch, "small"), Path(scratch, "large"), sys.argv[1:])
