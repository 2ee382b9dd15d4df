"""A tuned script of dicomsdl and OpenCV on a process pool.

python -m benchmarks.dicomsdl_script IN OUT WORKERS
"""

import sys
from functools import cache, partial
from multiprocessing import Pool
from pathlib import Path

import cv2
import dicomsdl
import numpy as np

SIZE = (224, 224)
CHUNK = 64  # planes in each .npy file

cv2.setNumThreads(1)


@cache
def _table(
    bits: int, signed: bool, slope: float, intercept: float, low: float, high: float, invert: bool
) -> np.ndarray:
    values = np.arange(2**bits).astype(f"{'i' if signed else 'u'}{bits // 8}") * slope + intercept
    unit = ((values - low) / (high - low)).clip(0, 1)
    return np.rint(255 * (1 - unit if invert else unit)).astype(np.uint8)


def windowed(path: Path) -> np.ndarray:
    """A file's pixels as uint8, at their own size."""
    data = dicomsdl.open(str(path))
    pixels = data.pixelData(storedvalue=True)
    info = data.getPixelDataInfo()
    slope = info["RescaleSlope"] or 1.0
    intercept = info["RescaleIntercept"] or 0.0
    if info["WindowWidth"]:
        centre, width = (np.ravel(info[name])[0] for name in ("WindowCenter", "WindowWidth"))
        low = centre - width / 2
        high = centre + width / 2 - 1
    else:
        low, high = (value * slope + intercept for value in cv2.minMaxLoc(pixels)[:2])
    invert = info["PhotometricInterpretation"] == "MONOCHROME1"
    table = _table(8 * pixels.itemsize, pixels.dtype.kind == "i", slope, intercept, low, high, invert)
    return cv2.LUT(pixels.view(f"u{pixels.itemsize}"), table)


def with_dicomsdl(path: Path) -> np.ndarray:
    return cv2.resize(windowed(path), SIZE, interpolation=cv2.INTER_AREA)


def convert(paths: list[Path], output: Path) -> None:
    np.save(output / f"{paths[0].stem}.npy", np.stack([with_dicomsdl(path) for path in paths]))


if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).rglob("*.dcm"))
    Path(sys.argv[2]).mkdir()
    with Pool(int(sys.argv[3])) as pool:
        chunks = [files[start : start + CHUNK] for start in range(0, len(files), CHUNK)]
        pool.map(partial(convert, output=Path(sys.argv[2])), chunks, chunksize=1)
