import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import dicomprep as dp
from tests.annotations import SHAPE
from tests.builders import CORPUS, cached, column, needs_corpus, tree
from tests.stacks import SmoothStack

NAMES = ["Leber ü", "../=x"]


@pytest.fixture(
    scope="module", params=[{}, {"orient": True, "size": 52, "fit": "pad", "flip": "right"}], ids=["plain", "turned"]
)
def oblique(request, tmp_path_factory):
    """An oblique stack on planes of its own size, or turned and twice as large; and labels on its source's grid."""
    rng = np.random.default_rng(5)
    stack = SmoothStack(rng, tilt=0, slices=4)
    stack.spacing[:] = 0.75
    folder = tmp_path_factory.mktemp("oblique")
    stack.write_files(folder / "in", rng, StudyInstanceUID="1.2", SOPClassUID="1.2.840.10008.5.1.4.1.1.2")
    cache = cached(folder / "in", folder / "cache", dp.Recipe(**{"size": stack.shape} | request.param))
    rows = cache.stacks()[0].rows
    labels = rng.integers(0, 3, (4, *stack.shape))
    centres = np.stack(np.meshgrid(*map(np.arange, cache.recipe.shape[::-1])), axis=-1) + 0.5
    on_planes = []
    for row, own in zip(rows, labels, strict=True):
        x, y = np.moveaxis(np.floor(cache.to_source(row, centres)).astype(int) + 30, -1, 0)
        on_planes.append(np.pad(own, 30)[y, x])
    return stack, cache, rows, labels, np.array(on_planes)


@pytest.mark.parametrize("name", ["out.nii.gz", "out.nrrd", "out.dcm", "pictures"])
def test_export_and_then_join_returns_the_mask(oblique, tmp_path, name):
    _, cache, rows, _, on_planes = oblique
    masks = on_planes[:, None] == np.array([1, 2])[:, None, None]
    dp.export_masks(cache, rows[::-1], masks[::-1], tmp_path / name, names=NAMES)
    again = dp.join_masks(cache, tmp_path / name)
    assert again.names == (NAMES if name == "out.dcm" else ["1", "2"])
    assert np.array_equal(again.take(rows), masks)


def test_other_programs_read_what_is_written(oblique, tmp_path):
    stack, cache, rows, labels, on_planes = oblique
    for name in ("a.nii.gz", "a.dcm", "pictures"):
        dp.export_masks(cache, rows, on_planes, tmp_path / name)
    volume = sitk.ReadImage(tmp_path / "a.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(volume), labels)
    assert volume.TransformIndexToPhysicalPoint((5, 7, 3)) == pytest.approx(stack.at(3, (5.5, 7.5)), abs=1e-3)
    uids = [column(cache, "sop_uid")[row] for row in rows]
    assert np.array_equal(
        highdicom.seg.segread(tmp_path / "a.dcm").get_pixels_by_source_instance(uids, combine_segments=True), labels
    )
    picture = Image.open((tmp_path / "pictures" / column(cache, "path")[rows[2]]).with_suffix(".png"))
    assert np.array_equal(picture, labels[2])


def test_overlapping_classes_and_radiographs(study, tmp_path):
    masks = np.random.default_rng(0).random((4, 2, *SHAPE)) < 0.5
    with pytest.warns(UserWarning, match="overlap"):
        dp.export_masks(study, range(4), masks, tmp_path / "ann.nii.gz")
    assert np.array_equal(dp.join_masks(study, tmp_path / "ann.nii.gz").take(range(4)), masks)
    dp.export_masks(study, [8], masks[:1], tmp_path / "xray.dcm")
    again = dp.join_masks(study, tmp_path / "xray.dcm")
    assert again.rows.tolist() == [8] and np.array_equal(again.take([8]), masks[:1])


def test_an_empty_seg(study, tmp_path):
    dp.export_masks(study, range(4), np.zeros((4, 1, *SHAPE), bool), tmp_path / "a.dcm", names=["none"])
    assert dp.join_masks(study, tmp_path / "a.dcm").areas(range(4)).tolist() == [[0]] * 4


@pytest.mark.parametrize(
    ("rows", "masks", "name", "message"),
    [
        ([0], np.ones((1, 1, 4, 4), bool), "a.nii", "on the cache's planes"),
        ([0], np.full((1, 1, *SHAPE), 0.7), "a.nii", "Threshold"),
        ([0, 4], np.ones((2, *SHAPE), bool), "a.nii", "one stack"),
        ([0, 4], np.ones((2, *SHAPE), bool), "a.dcm", "one series"),
        ([8], np.ones((1, *SHAPE), bool), "a.nii", "no position"),
        ([8], np.ones((1, 2, *SHAPE), bool), "folder", "overlap"),
        ([8], np.ones((1, *SHAPE), bool), "a.xyz", "must end in"),
    ],
)
def test_mistakes_write_nothing(study, tmp_path, rows, masks, name, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.export_masks(study, rows, masks, tmp_path / name)
    assert not tree(tmp_path)


@needs_corpus
def test_a_seg_of_an_enhanced_file_with_its_spacing_in_each_frame(tmp_path):
    cache = cached(CORPUS / "series/mr_enhanced_4d", tmp_path / "cache", dp.Recipe(32))
    rows = cache.stacks()[0].rows
    masks = np.zeros((len(rows), 1, 32, 32), bool)
    masks[1, 0, 8:16, 12:20] = True
    dp.export_masks(cache, rows, masks, tmp_path / "seg.dcm")
    assert np.array_equal(dp.join_masks(cache, tmp_path / "seg.dcm").take(rows), masks)
