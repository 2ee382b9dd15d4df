"""From planes to the patient and back, under any recipe."""

import numpy as np
import pytest

import dicomprep as dp
from dicomprep.space import raster
from dicomprep.space.geometry import Turn, fit_box
from tests.builders import cached, column, ct_slice, dicom
from tests.common import noise, write
from tests.stacks import SmoothStack

RECIPES = [
    {"size": (31, 40), "fit": "pad"},
    {"size": (24, 17), "fit": "crop", "flip": "left"},
    {"size": 30, "orient": True, "trim": True, "flip": "right"},
    {"size": (20, 50), "orient": True, "spacing": 0.8},
]


@pytest.mark.filterwarnings("ignore:.*has gaps")
@pytest.mark.parametrize("seed", range(len(RECIPES)))
def test_each_pixel_has_the_value_of_its_place_in_the_patient(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stack = SmoothStack(rng, uneven=True)
    cache = stack.ingest(tmp_path, rng, **RECIPES[seed])
    for row in cache.rows:
        x, y = pixels = np.floor(cache.to_plane(row, rng.uniform(8, 12, (9, 2)) + (3, 0))).astype(int).T
        points = cache.to_patient(row, pixels.T + 0.5)
        assert dp.to_hu(cache[row])[y, x] == pytest.approx(stack.value(points), abs=1)
        assert cache.from_patient(row, points + 3 * stack.axes[2]) == pytest.approx(pixels.T + 0.5, abs=1e-6)
    steps = np.linalg.norm(cache.to_patient(0, [(0, 1), (1, 0)]) - cache.to_patient(0, (0, 0)), axis=1)
    assert cache.plane_spacing(0) == pytest.approx(steps)
    if cache.recipe.spacing:
        assert steps == pytest.approx([0.8, 0.8])
    views = dp.VolumeView(0, points := stack.points(rng, 20, 0.4))
    found = dp.BatchTransform(0, 1).render(cache, views, (1, 1, 1)).ravel().numpy() * 65535 / 8 - 1024
    assert found == pytest.approx(stack.value(points), abs=1)


USUAL = {"axial": ([1, 0, 0], [0, 1, 0]), "coronal": ([1, 0, 0], [0, 0, -1]), "sagittal": ([0, 1, 0], [0, 0, -1])}


def turned(picture, right, down):
    """A picture stored in all eight ways, each with the directions of its rows and columns."""
    for pixels, across, along in ((picture, right, down), (picture.T, down, right)):
        for x in (1, -1):
            for y in (1, -1):
                yield np.ascontiguousarray(pixels[::y, ::x]), x * np.array(across), y * np.array(along)


@pytest.mark.parametrize("plane", USUAL)
@pytest.mark.parametrize("by_letters", [False, True])
def test_orient_shows_every_way_of_storing_alike(plane, by_letters):
    recipe = dp.Recipe((24, 20), dtype="uint16", window="full", orient=True)
    for pixels, *directions in turned(noise(0), *USUAL[plane]):
        letters = [("LPH" if axis.sum() > 0 else "RAF")[np.abs(axis).argmax()] for axis in directions]
        data = (
            dicom(pixels, PatientOrientation=letters)
            if by_letters
            else ct_slice(pixels, 0, ImageOrientationPatient=np.concatenate(directions).tolist())
        )
        assert np.array_equal(dp.preprocess(data, recipe)[0], noise(0)), letters


def test_odd_orientations_are_flagged_and_a_radiograph_has_no_place(tmp_path):
    for name, data in enumerate(
        [ct_slice(noise(0), 0), ct_slice(noise(1), 0, ImageOrientationPatient=[-1, 0, 0, 0, -1, 0]), dicom(noise(2))]
    ):
        write(tmp_path / f"in/{name}", data)
    cache = cached(tmp_path / "in", tmp_path / "out")
    assert ["odd-orientation" in flags for flags in column(cache, "flags")] == [False, True, False]
    assert cache.plane_spacing(2) is None
    with pytest.raises(dp.DicomprepError, match="no patient coordinates.*Image Position"):
        cache.to_patient(2, [(0, 0)])


def test_spacing_crops_and_pads_about_the_centre():
    data = ct_slice(noise(0), 0, PixelSpacing=[0.5, 0.5])
    plane = dp.preprocess(data, dp.Recipe((16, 26), dtype="uint16", window="full", spacing=0.5))[0]
    assert np.array_equal(plane, np.pad(noise(0)[4:-4], ((0, 0), (3, 3))))
    with pytest.raises(dp.DicomprepError, match="PixelSpacing"):
        dp.preprocess(dicom(noise(0)), dp.Recipe(spacing=1))


@pytest.mark.parametrize("seed", range(8))
def test_a_plane_pixel_is_set_when_half_of_its_area_is(seed):
    """Thirds of pixels are counted by hand: 12 x 15 source pixels make 9 x 9 of the plane."""
    mask = np.random.default_rng(seed).random((12, 15)) < 0.5
    shares = mask.repeat(3, 0).repeat(3, 1).reshape(9, 4, 9, 5).mean(axis=(1, 3))
    turn = Turn(*(bool(seed >> bit & 1) for bit in range(3)))
    assert np.array_equal(
        raster.to_plane(mask, fit_box((0, 0, 15, 12), 1, (9, 9), "stretch", turn), (9, 9)), turn.apply(shares >= 0.5)
    )
