"""The memory that a large label map takes, and how the time of a join grows with the number of pictures."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

import dicomprep as dp
from benchmarks.harness import heading, line, race, status, verdict
from benchmarks.synthetic import write_cache

SHAPE = (40, 512, 512)
CLASSES = 104
MOST_MEGABYTES = 300
SLICES = 10


def stacks(folder: Path, patients: int, shape: tuple[int, ...]) -> dp.Cache:
    """A stack for each patient. All have the same file names."""

    def place(row: int) -> dict:
        patient, z = divmod(row, shape[0])
        names = {"patient_id": f"P{patient}", "series_uid": str(patient), "path": f"P{patient}/{z}.dcm"}
        grid = {"position": [0, 0, z], "orientation": [1, 0, 0, 0, 1, 0], "spacing_x": 1, "spacing_y": 1}
        return names | grid

    planes = (np.zeros(shape[1:], np.uint8) for _ in range(patients * shape[0]))
    return write_cache(str(folder), dp.Recipe(shape[1:]), planes, place)


def use_label_map(folder: Path) -> dp.Masks:
    cache = dp.Cache(folder / "cache")
    masks = dp.join_masks(cache, folder / "P0.nii.gz")
    for _ in dp.Loader(cache, 1, labels=masks, sample=dp.Patches(64, count=4, foreground=1)):
        pass
    dp.export_masks(cache, cache.rows, masks, folder / "out.nii.gz")
    return masks


def measure(folder: Path) -> None:
    """In a process of its own. A small label map first brings in all libraries and kernels."""
    use_label_map(folder / "small")
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    start = time.perf_counter()
    masks = use_label_map(folder / "large")
    seconds = time.perf_counter() - start
    peak = status("VmHWM") - before
    given, written = (np.asarray(nibabel.load(folder / "large" / name).dataobj) for name in ("P0.nii.gz", "out.nii.gz"))
    assert len(masks.names) == CLASSES and np.array_equal(given, written)
    work = f"Joining, 4 patches of 64³ and exporting {CLASSES} classes"
    line(work, f"{peak:.0f} MB, {seconds:.1f} s", verdict(f"under {MOST_MEGABYTES} MB", peak < MOST_MEGABYTES))


def label_maps(folder: Path) -> None:
    """Each class has cubes all over the volume, so that no bounding box is small."""
    for name, shape in {"small": (8, 16, 16), "large": SHAPE}.items():
        stacks(folder / name / "cache", 1, shape)
        cubes = np.random.default_rng(0).integers(0, CLASSES + 1, np.array(shape) // 8, np.uint8)
        voxels = cubes.repeat(8, 0).repeat(8, 1).repeat(8, 2)
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([-1, -1, 1, 1])), folder / name / "P0.nii.gz")
    subprocess.run([sys.executable, "-m", "benchmarks.masks", str(folder)], check=True)


def pictures(folder: Path) -> None:
    joins = {}
    for patients in (1000, 10_000):
        cache = stacks(folder / f"cache{patients}", patients, (SLICES, 16, 16))
        masks = folder / "masks" / str(patients)
        for patient in range(patients):
            (masks / f"P{patient}").mkdir(parents=True)
            for z in range(SLICES):
                Image.fromarray(np.eye(16, dtype=bool)).save(masks / f"P{patient}/{z}.png")
        assert len(dp.join_masks(cache, masks)) == len(cache)
        joins[f"{len(cache):,}"] = lambda cache=cache, masks=masks: dp.join_masks(cache, masks)
    few, many = race(joins, rounds=3).values()
    ratio = many.median / few.median
    line("10,000 and 100,000 pictures", f"{few} and {many}: {ratio:.1f}x", verdict("about 10x", ratio < 11))


def main() -> None:
    heading("Masks", "Work", "Measured", "Target")
    with tempfile.TemporaryDirectory() as folder:
        label_maps(Path(folder))
        pictures(Path(folder))


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
