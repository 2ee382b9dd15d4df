"""An archive of chest phantoms, with one fault of each kind."""

import io

import numpy as np
from PIL import Image

from examples import phantoms
from tests.builders import dicom
from tests.common import write

CLEAN = 40
#: By row: the finding, and its other row.
FAULTS = {3: ("inverted", None), 7: ("turned", None), 9: ("outlier", None), 40: ("copy", 5), 41: ("near-copy", 6)}


def textured(rng, side=96):
    """A chest with markings of its own, as real lungs have."""
    markings = Image.fromarray(rng.normal(0, 0.06, (32, 32)).astype(np.float32)).resize((side, side), Image.BICUBIC)
    return np.rint(255 * (phantoms.chest(rng, (side, side), mass=False)[0] * 0.8 + 0.1 + markings).clip(0, 1)).astype(
        np.uint8
    )


def altered(image, rng):
    """Cropped a little, resized, shaded and compressed."""
    side = len(image)
    box = [*rng.uniform(0, 0.03 * side, 2), *rng.uniform(0.97 * side, side, 2)]
    cropped = np.asarray(Image.fromarray(image).resize((130, 130), Image.BICUBIC, box))
    file = io.BytesIO()
    Image.fromarray(np.uint8(255 * (cropped / 255) ** rng.uniform(0.7, 1.3))).save(file, "JPEG", quality=70)
    return np.asarray(Image.open(file))


def radiograph(image, number, **elements):
    usual = {"Modality": "CR", "BodyPartExamined": "CHEST", "ViewPosition": "PA", "PatientID": f"P{number:02d}"}
    usual |= {"PatientSex": "FM"[number % 2], "PatientAge": f"{20 + number:03d}Y", "SeriesDescription": "Thorax"}
    return dicom(np.ascontiguousarray(image), **usual | {"WindowCenter": 128, "WindowWidth": 256} | elements)


def write_faulty(folder):
    """Its labels.csv calls every fourth patient ill, and all of those are men."""
    rng = np.random.default_rng(0)
    images = [textured(rng) for _ in range(CLEAN)]
    images += [images[5], altered(images[6], rng)]
    images[3] = 255 - images[3]
    images[7] = np.rot90(images[7])
    images[9] = rng.integers(256, size=(96, 96), dtype=np.uint8)
    for number, image in enumerate(images):
        write(folder / f"{number:02d}.dcm", radiograph(image, number))
    lines = [f"{number:02d}.dcm,{'ill' if number % 4 == 1 else 'fine'}" for number in range(len(images))]
    write(folder / "labels.csv", "\n".join(["path,finding", *lines]).encode())
    return folder
