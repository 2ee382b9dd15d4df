"""A linear function of (x, y, z), written as stacks of any obliquity, tilt and spacing.

Linear interpolation gives such a function back exactly, wherever the slices lie. So its values are known everywhere.
"""

import numpy as np
from scipy.spatial.transform import Rotation

import dicomprep as dp
from benchmarks.synthetic import write_cache
from tests.common import write


def random_rotation(rng):
    return Rotation.random(random_state=int(rng.integers(2**31))).as_matrix()


class SmoothStack:
    def __init__(self, rng, uneven=False, shifted=False, oblique=True, tilt=None, slices=7, shape=(20, 26)):
        self.shape, self.spacing = shape, rng.uniform(0.6, 1.4, 2).round(3)  # of rows, and of columns
        self.axes = (random_rotation(rng) if oblique else np.eye(3)).round(9)
        depths = np.cumsum(rng.uniform(1, 4, slices) if uneven else np.full(slices, 2.5))
        slant = rng.uniform(-0.3, 0.3, 2) if tilt is None else np.array([0, tilt])
        offsets = np.column_stack([depths[:, None] * slant + shifted * rng.uniform(-1, 1, (slices, 2)), depths])
        self.origins = (rng.uniform(-200, 200, 3) + offsets @ self.axes).round(6)
        self.gradient = rng.uniform(8, 15, 3) * rng.choice([-1, 1], 3)
        self.middle = self.at(slices // 2, np.array(shape[::-1]) / 2)

    def at(self, k, xy):
        """The patient coordinates of points of slice k's source, along pixel edges."""
        return self.origins[k] + ((np.asarray(xy) - 0.5) * self.spacing[::-1]) @ self.axes[:2]

    def value(self, xyz):
        """In Hounsfield units."""
        return 1000 + (xyz - self.middle) @ self.gradient

    def pixels(self, k):
        return self.value(self.at(k, np.stack(np.meshgrid(*map(np.arange, self.shape[::-1])), axis=-1) + 0.5))

    def points(self, rng, count, margin=0.25):
        """Random points, `margin` of each side away from the stack's faces."""
        xy = rng.uniform(margin, 1 - margin, (count, 2)) * self.shape[::-1]
        along = rng.uniform(margin, 1 - margin, (count, 1))
        return self.at(0, xy) * (1 - along) + self.at(-1, xy) * along

    def write_files(self, folder, rng, **elements):
        """In random order, in steps of 1/8 HU."""
        from tests.builders import dicom  # only here, since the tests in gpu/ have no pydicom

        for name, k in enumerate(rng.permutation(len(self.origins))):
            place = {
                "ImagePositionPatient": [f"{v:.6f}" for v in self.origins[k]],
                "ImageOrientationPatient": [f"{v:.9f}" for v in self.axes[:2].ravel()],
                "PixelSpacing": self.spacing.tolist(),
            }
            usual = {
                "Modality": "CT",
                "SeriesInstanceUID": "1.2.3",
                "FrameOfReferenceUID": "1.2.4",
                "RescaleSlope": 0.125,
            }
            write(folder / f"{name}.dcm", dicom(np.rint(self.pixels(k) * 8).astype("i2"), **usual | place | elements))
        return folder

    def ingest(self, folder, rng, **settings):
        from tests.builders import cached

        recipe = dp.Recipe(**{"size": self.shape, "fit": "stretch", "window": "hu"} | settings)
        return cached(self.write_files(folder / "in", rng), folder / "cache", recipe)

    def write_planes(self, folder, deep=True):
        """The cache that `ingest` would give, without starting a worker."""
        units = [self.pixels(k) for k in range(len(self.origins))]
        planes = [np.rint((u + 1024) * 8).astype("u2") if deep else (u / 8).astype("u1") for u in units]

        def place(k):
            spacing = {"spacing_y": self.spacing[0], "spacing_x": self.spacing[1]}
            return {"position": self.origins[k].tolist(), "orientation": self.axes[:2].ravel().tolist()} | spacing

        return write_cache(folder, dp.Recipe(self.shape, window="hu" if deep else "auto"), planes, place)
