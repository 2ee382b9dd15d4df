import pickle

import numpy as np
import pytest
import SimpleITK as sitk

import dicomprep as dp
from benchmarks.synthetic import write_cache
from dicomprep.cache.summary import Summary
from tests.annotations import write_stack
from tests.builders import AXIAL, cached
from tests.common import noise
from tests.stacks import SmoothStack, random_rotation

pytestmark = pytest.mark.filterwarnings("ignore:The stack.*has gaps")


def stack_of(folder, planes, depths, cosines=AXIAL):
    def place(k):
        origin = (5, -7, 9) + depths[k] * np.cross(cosines[:3], cosines[3:])
        return {"position": origin.tolist(), "orientation": list(cosines), "spacing_y": 1.0, "spacing_x": 1.0}

    cache = write_cache(folder, dp.Recipe(planes.shape[1:], dtype="uint16"), planes, place)
    return cache, cache.stacks()[0]


@pytest.mark.parametrize("seed", range(12))
def test_a_smooth_function_comes_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stack = SmoothStack(rng, uneven=seed % 2, shifted=seed % 3 == 0)
    cache = stack.write_planes(tmp_path)
    voxels, affine = cache.resample(cache.stacks()[0], rng.uniform(0.7, 1.5, 3))
    indices = np.rint((stack.points(rng, 200) - affine[:3, 3]) / affine.diagonal()[:3]).astype(int)
    expected = stack.value(indices * affine.diagonal()[:3] + affine[:3, 3])
    assert dp.to_hu(voxels)[tuple(indices.T[::-1])] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_even_stacks_agree_with_simpleitk(tmp_path, seed):
    axes = random_rotation(np.random.default_rng(seed)) if seed else np.eye(3)
    planes = noise(seed, (6, 14, 18), 60000)
    cache, stack = stack_of(tmp_path, planes, 2.5 * np.arange(6), axes[:2].ravel().tolist())
    voxels, affine = cache.resample(stack, (0.9, 1.3, 1.1))
    image = sitk.GetImageFromArray(planes.astype(np.float64))
    image.SetOrigin((5, -7, 9))
    image.SetSpacing((1, 1, 2.5))
    image.SetDirection(axes.T.ravel().tolist())
    expected = sitk.GetArrayFromImage(
        sitk.Resample(image, voxels.shape[::-1], sitk.Transform(), sitk.sitkLinear, affine[:3, 3], (0.9, 1.3, 1.1))
    )
    assert (np.abs(voxels - expected) > 1).mean() < 1e-3  # voxels on the very faces may fall either way


def test_the_grid_is_the_smallest_and_is_centred(tmp_path):
    """The stack reaches from (4.5, -7.5, 8) to (14.5, -1.5, 16)."""
    cache, stack = stack_of(tmp_path, noise(0, (4, 6, 10)), [0, 2, 4, 6])
    voxels, affine = cache.resample(stack, 3)
    assert (voxels.shape, affine[:3, 3].tolist()) == ((3, 2, 4), [5, -6, 9])
    assert np.array_equal(cache.resample(stack, (1, 1, 2)).voxels, cache[:])


def test_antialiasing_averages(tmp_path):
    planes = noise(0, (6, 6, 6))
    cache, stack = stack_of(tmp_path, planes, range(6))
    assert cache.resample(stack, 3, antialias=True).voxels == pytest.approx(
        planes.reshape(2, 3, 2, 3, 2, 3).mean((1, 3, 5)), abs=0.51
    )


def test_bad_input(tmp_path):
    cache, stack = stack_of(tmp_path / "a", noise(0, (4, 6, 6)), [0, 1, 2, 3])
    single, flat = stack_of(tmp_path / "b", noise(0, (1, 6, 6)), [0])
    render = dp.BatchTransform().render
    for call, message in [
        (lambda: single.resample(flat), "one slice"),
        (lambda: cache.resample(stack, 1e-4), "needs .* of memory"),
        (lambda: cache.resample(stack, (1, 0, 1)), "spacing"),
        (lambda: render(single, dp.VolumeView(0, (0, 0, 0)), (2, 2, 2)), "one slice"),
        (lambda: render(cache, dp.VolumeView(0, (0, np.nan, 0)), (2, 2, 2)), "centre"),
        (lambda: render(cache, dp.VolumeView(0, (0, 0, 0), rotation=np.diag([1, 1, -1])), (2, 2, 2)), "rotation"),
        (lambda: render(cache, dp.VolumeView(0, (0, 0, 0), rotation=2 * np.eye(3)), (2, 2, 2)), "rotation"),
        (lambda: render(cache, dp.VolumeView(0, (0, 0, 0)), (16000, 16000, 16000)), "memory"),
    ]:
        with pytest.raises(dp.DicomprepError, match=message):
            call()


@pytest.mark.parametrize(
    ("depths", "thicknesses", "holes"),
    [
        ([0, 1, 2, 4, 5, 6], [1] * 6, ()),
        ([0, 1, 2, 5, 6, 7], [1] * 6, (2,)),
        ([0, 1, 2, 22, 42, 43, 44], [1] * 7, (2, 3)),
        ([0, 1, 2, 3, 6, 11], [1, 1, 1, 1, 5, 5], ()),
        ([0, 1, 2, 3, 8, 13, 18], [None] * 7, ()),
        ([0, 1, 2, 42, 82, 122], [1] * 6, (2, 3, 4)),
        ([0, 10, 20, 30], [1] * 4, ()),
    ],
)
def test_holes(tmp_path, depths, thicknesses, holes):
    write_stack(tmp_path / "in", 1, depths, SliceThickness=thicknesses.__getitem__)
    assert [stack.holes for stack in cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(4)).stacks()] == [holes]


def test_a_hole_is_filled_only_on_request(tmp_path):
    write_stack(tmp_path / "in/a", 1, (0, 1, 2, 42))
    write_stack(tmp_path / "in/b", 2)
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe((12, 16)))
    broken = cache.stacks()[0]
    for call in (
        lambda: cache.resample(broken),
        lambda: dp.BatchTransform().render(cache, [dp.VolumeView(0, (0, 0, 20))], (2, 2, 2)),
        lambda: dp.export_masks(cache, [0], np.ones((1, 12, 16), bool), tmp_path / "a.nii"),
        lambda: dp.Loader(cache, rows=broken.rows, sample=dp.Slices(2)),
    ):
        with pytest.raises(dp.DicomprepError, match="gap of 40 mm.*bridge=True"):
            call()
    bridged = pickle.loads(pickle.dumps(dp.Resident(dp.Cache(cache.path, bridge=True), "cpu")))
    for sample in (dp.Slices(2), dp.Patches(2)):
        with pytest.warns(UserWarning, match="1 stack with a gap"):
            assert [batch.rows.min() >= 4 for batch in dp.Loader(cache, 1, sample=sample)] == [True]
        assert len(dp.Loader(bridged, 1, sample=sample)) == 2
    assert (cache.neighbours([2, 3]).tolist(), bridged.neighbours(2).tolist()) == ([[1, 2, 2], [3, 3, 3]], [1, 2, 3])
    assert len(bridged.resample(broken).voxels) > 42 and Summary.of(cache).flags["gap"] == 4
