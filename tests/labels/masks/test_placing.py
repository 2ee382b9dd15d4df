"""Where a drawing lands: among phases, slices of another thickness and other series, and when it is tiny."""

import nibabel
import numpy as np
import pytest
from PIL import Image, ImageDraw

import dicomprep as dp
from tests.annotations import SHAPE, label_map, rectangle, rtstruct, save_picture, seg, write_stack
from tests.builders import cached, dicom, item
from tests.common import noise, write

pytestmark = pytest.mark.filterwarnings("error", "ignore:Implicitly cleaning up:ResourceWarning")
RAS = np.diag([-1, -1, 1, 1])


def stack_at(folder, depths, **elements):
    return cached(write_stack(folder / "in", 1, depths, **elements), folder / "cache", dp.Recipe(SHAPE))


def areas(cache, path, data=None, **options):
    masks = dp.join_masks(cache, path if data is None else write(path, data), **options)
    return dict(zip(masks.rows.tolist(), masks.areas(masks.rows)[:, 0].tolist(), strict=True))


def squares(depths):
    return [("a", [rectangle(2, 2, 6, 6, z) for z in depths])]


def test_points_on_a_contour_are_inside_and_a_copy_counts_once(study, tmp_path):
    outer = [(1, 1, 0), (7, 1, 0), (7, 7, 0), (1, 7, 0)]
    hole = [(3, 3, 0), (5, 3, 0), (5, 5, 0), (3, 5, 0)]
    triangle = np.array([(0, 0, 2), (4, 0, 2), (0, 4, 2)]) + (0.004, -0.004, 0)
    contours = [outer, hole, outer[::-1], triangle, [(3, 3, 4), (5, 3, 4)]]
    assert areas(study, tmp_path / "rs", rtstruct([("a", contours)])) == {0: 49 - 1, 1: 15, 2: 3, 3: 0}


@pytest.mark.parametrize("format", ["rtstruct", "seg"])
@pytest.mark.parametrize(
    ("drawn", "thickness", "expected"),
    [
        ([4.5, 9.5], 5, [0, 16, 16, 16, 16, 16, 0, 0]),  # thicker: from 2 to 12
        ([4, 10], 6, [0, 16, 16, 16, 16, 16, 16, 0]),  # thicker, and on slices: from 1 to 13
        (np.arange(3.25, 7, 0.5), 0.5, [0, 0, 16, 16, 0, 0, 0, 0]),  # thinner: from 3 to 7
        ([4.5, 4.75], 0.25, [0, 0, 16, 0, 0, 0, 0, 0]),  # between two slices, and nearer to the first
    ],
)
def test_slices_of_another_thickness(tmp_path, format, drawn, thickness, expected):
    cache = stack_at(tmp_path, range(0, 16, 2))
    frames = np.ones((len(drawn), 4, 4))
    data = (
        rtstruct(squares(drawn), series="2.9")
        if format == "rtstruct"
        else seg(frames, [(2, 2, z) for z in drawn], between=thickness)
    )
    assert list(areas(cache, tmp_path / "mask", data).values()) == expected


def test_slices_that_were_skipped_on_the_series_itself_stay_empty(tmp_path):
    found = areas(stack_at(tmp_path, range(0, 10, 2)), tmp_path / "rs", rtstruct(squares([0, 4, 8]), series="2.1"))
    assert list(found.values()) == [16, 0, 16, 0, 16]


def test_another_series_of_the_frame_of_reference(tmp_path):
    """The coronal slices lie at y = 1, 3 and 5, and their rows at z = 11 down to 0."""
    write_stack(tmp_path / "in/axial", 1, range(0, 12, 2), PatientID="ann")
    coronal = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": lambda k: [0, 1 + 2 * k, 11]}
    write_stack(tmp_path / "in/coronal", 2, range(3), PatientID="ann", FrameOfReferenceUID="3.1", **coronal)
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE))
    path = write(tmp_path / "rs", rtstruct(squares([4, 6]), series="2.1"))
    assert areas(cache, path) == {0: 0, 1: 0, 2: 16, 3: 16, 4: 0, 5: 0}
    assert areas(cache, path, rows=[6, 7, 8]) == {6: 0, 7: 16, 8: 16}
    data = rtstruct(squares([4, 6]), images=lambda points: [f"4.1.{points[0][2] // 2}"])
    assert list(areas(cache, path, data, ties={path: cache.stacks()}).values()) == [0, 0, 16, 16, 0, 0, 0, 16, 16]


@pytest.mark.parametrize("slices", [1, 2])
def test_each_phase_gets_its_own_drawing(tmp_path, slices):
    cache = stack_at(tmp_path, [0, 2][:slices] * 3, Modality="MR", TriggerTime=lambda k: 100 * (k // slices))
    last = 2 * slices
    contours = [rectangle(0, 0, 1, 1, 0), rectangle(0, 0, 3, 1, 0)]
    data = rtstruct([("a", contours)], images=lambda points: [f"4.1.{last * (points[1][0] > 1)}"])
    empty = dict.fromkeys([1, last + 1] * (slices - 1), 0)
    assert areas(cache, tmp_path / "rs", data) == {0: 1, last: 3} | empty
    with pytest.raises(dp.DicomprepError, match="several phases.*ties="):
        areas(cache, tmp_path / "rs", rtstruct([("a", contours[:1])], series="2.1"))
    assert areas(cache, tmp_path / "rs", ties={tmp_path / "rs": range(slices)})[0] == 1

    voxels = np.zeros((*SHAPE[::-1], slices, 3), np.uint8)
    for phase in range(3):
        voxels[: phase + 1, 0, :, phase] = 1
    nibabel.save(nibabel.Nifti1Image(voxels, RAS @ np.diag([1, 1, 2, 1])), path := tmp_path / "mask.nii.gz")
    assert list(areas(cache, path).values()) == np.repeat([1, 2, 3], slices).tolist()
    nibabel.save(nibabel.Nifti1Image(voxels[..., 0], RAS @ np.diag([1, 1, 2, 1])), path)
    with pytest.raises(dp.DicomprepError, match="several phases"):
        areas(cache, path)


def test_one_mask_serves_all_frames_of_a_dynamic_pet(tmp_path):
    cache = stack_at(tmp_path, [0, 2] * 2, Modality="PT", FrameReferenceTime=lambda k: 1000 * (k // 2))
    assert areas(cache, tmp_path / "rs", rtstruct(squares([2]))) == {0: 0, 1: 16, 2: 0, 3: 16}


def test_a_finding_smaller_than_a_pixel_keeps_its_best_one(study, tmp_path):
    write(tmp_path / "in/big.dcm", dicom(noise(0, (160, 160))))
    mask = np.zeros((160, 160), bool)
    mask[58:64, 96:102] = True
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(16))
    assert np.argwhere(dp.join_masks(cache, save_picture(tmp_path / "big.png", mask)).take(0)[0]).tolist() == [[6, 9]]
    speck = [(3.1, 5.1, 2), (3.3, 5.1, 2), (3.3, 5.3, 2)]
    fine = label_map(tmp_path / "ann.nii", np.ones((1, 1, 1), np.uint8), (3.2, 5.2, 2.6), (0.1, 0.1, 0.1))
    for path in (write(tmp_path / "rs", rtstruct([("a", [speck])])), fine):
        assert np.argwhere(dp.join_masks(study, path).take([0, 1, 2, 3])[:, 0]).tolist() == [[1, 5, 3]]


def test_rows_whose_masks_a_crop_cuts_are_counted(tmp_path):
    cache = cached(write_stack(tmp_path / "in", 1), tmp_path / "cache", dp.Recipe(12, "crop"))
    contours = [rectangle(0, 0, 4, 4, 0), rectangle(2, 0, 14, 12, 2)]
    with pytest.warns(UserWarning, match="cuts its masks on 1 row"):
        masks = dp.join_masks(cache, write(tmp_path / "rs", rtstruct([("a", contours)])))
    assert (masks.report["rows_cut"].to_pylist(), masks.areas([0, 1]).ravel().tolist()) == ([1], [8, 144])


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_is_placed_by_its_sform_as_a_mask_and_as_an_image(tmp_path, kind):
    """A tilted CT, whose slices move by 1 mm along y. The qform is stale."""
    cache = stack_at(tmp_path, range(4), ImagePositionPatient=lambda k: [5, k, 2 * k])
    voxels = noise(0, (*SHAPE[::-1], 4), 2).astype(np.int16)
    image = kind(voxels, None)
    image.set_qform(np.eye(4), 1)
    image.set_sform(RAS @ [[1, 0, 0, 5], [0, 1, 1, 0], [0, 0, 2, 0], [0, 0, 0, 1]], 2)
    image.header.set_slope_inter(2.9999999, 0)
    nibabel.save(image, path := tmp_path / "mask.nii.gz")
    assert np.array_equal(dp.join_masks(cache, path, ["3"]).take(cache.rows)[:, 0], voxels.T)
    as_image = cached(path, tmp_path / "image", dp.Recipe(SHAPE), formats="nifti")
    assert as_image.index["position"].to_pylist() == [[5, k, 2 * k] for k in range(4)]
    assert np.array_equal(as_image[:], 255 * voxels.T)


def test_a_label_map_that_lost_its_place(tmp_path):
    cache = stack_at(tmp_path, range(1, 5), PatientID="ann")
    nibabel.save(nibabel.Nifti1Image(np.ones((*SHAPE[::-1], 4), np.uint8), RAS), path := tmp_path / "ann.nii")
    with pytest.raises(dp.DicomprepError, match="but not their place"):
        dp.join_masks(cache, path)


def test_segs_as_they_are_written(study, tmp_path):
    frames = noise(0, (4, 3, 3), 2).astype(np.uint8)
    places = [(0, 0, 2 * k) for k in range(4)]
    expected = dict(enumerate(frames.sum(axis=(1, 2)).tolist()))
    assert areas(study, tmp_path / "ones", seg(frames, places, top=255)) == expected
    padded = b"".join(np.packbits(frame, bitorder="little").tobytes() for frame in frames)
    bits = {"BitsAllocated": 1, "BitsStored": 1, "PixelData": padded}
    assert areas(study, tmp_path / "padded", seg(frames, places, "BINARY", **bits)) == expected
    sources = [item(ReferencedSOPInstanceUID="4.2.0")]
    assert list(areas(study, tmp_path / "top", seg(frames, places, frame=..., SourceImageSequence=sources))) == [
        4,
        5,
        6,
        7,
    ]


@pytest.fixture(scope="module")
def radiograph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("radiograph")
    return cached(write(folder / "in/a.dcm", dicom(noise(0, (64, 64)))), folder / "cache", dp.Recipe(64))


def disc(colour, mode="RGB", scale=1):
    picture = Image.new(mode, (64 * scale, 64 * scale))
    ImageDraw.Draw(picture).ellipse(np.multiply((12, 16, 48, 52), scale).tolist(), colour)
    return picture.reduce(scale)


PICTURES = {
    "adaptive.png": lambda: disc("white").convert("P", palette=Image.Palette.ADAPTIVE),
    "red.jpg": lambda: disc("red"),
    "blue.jpg": lambda: disc("blue"),
    "ones.jpg": lambda: disc(1, "L"),
    "web.png": lambda: disc("white").convert("P"),
    "ringing.png": lambda: disc(200, "L", 4).resize((256, 256)).resize((64, 64), Image.Resampling.LANCZOS),
    "antialiased.png": lambda: disc(255, "L", 4),
    "barely antialiased.png": lambda: disc(255, "L", 2),
    "antialiased in colour.png": lambda: disc("red", "RGB", 4),
    "antialiased on clear.png": lambda: disc("green", "RGBA", 4),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures_as_they_are_saved(radiograph, tmp_path, kind):
    masks = dp.join_masks(radiograph, save_picture(tmp_path / f"a{kind[-4:]}", PICTURES[kind](), quality=95))
    y, x = np.indices((64, 64)) + 0.5
    radius = np.hypot(x - 30.25, y - 34.25)
    (mask,) = masks.take(0)
    assert mask[radius < 16].all() and not mask[radius > 20.5].any()


def test_greys_that_are_labels_stay_classes(radiograph, tmp_path):
    labels = np.asarray(disc(255, "L")).copy()
    labels[30:34, 30:34] = 128
    labels[2, 2:40] = 64
    assert dp.join_masks(radiograph, save_picture(tmp_path / "a.png", labels)).names == ["64", "128", "255"]


def test_run_lengths_in_any_order_and_with_gaps(study):
    lines = [("xray", "b", "1 5"), ("xray", "a", "NaN"), ("4.1.0", "a", "NA")]
    for ordered in (lines[:2], lines[1::-1]):
        masks = dp.join_masks(
            study, dict(zip(["id", "class", "rle"], zip(*ordered, strict=True), strict=True)), format="kaggle"
        )
        assert (masks.names, masks.areas(8).tolist()) == (["a", "b"], [0, 5])


@pytest.mark.parametrize("cached_too", [True, False])
def test_a_choice_of_classes_changes_no_thickness(tmp_path, cached_too):
    """Two nodules of one CT slice each, 4 mm apart, on a PET of 2 mm."""
    write_stack(tmp_path / "in/a", 2, range(0, 16, 2), PatientID="ann", FrameOfReferenceUID="3.1")
    write_stack(tmp_path / "in/b", 1, range(16 * cached_too), PatientID="ann")
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE))
    body = [] if cached_too else [("body", [rectangle(0, 0, 9, 9, z) for z in range(15)])]
    data = rtstruct(squares([4, 8]) + body, series="2.1")
    assert list(areas(cache, tmp_path / "rs", data, classes="a", rows=range(8)).values()) == [0, 0, 16, 0, 16, 0, 0, 0]


def test_gated_series_are_phases_and_a_contrast_series_is_not(tmp_path):
    for phase in (1, 2):
        write_stack(
            tmp_path / f"in/{phase}",
            phase,
            PatientID="ann",
            FrameOfReferenceUID="3.1",
            NominalPercentageOfCardiacPhase=40 * phase,
        )
    with pytest.raises(dp.DicomprepError, match="several phases"):
        areas(cached(tmp_path / "in", tmp_path / "gated", dp.Recipe(SHAPE)), tmp_path / "rs", rtstruct(squares([2])))
    cache = stack_at(tmp_path / "dynamic", [0, 2] * 2, TriggerTime=lambda k: 60_000 * (k // 2))
    assert areas(cache, tmp_path / "rs") == {0: 0, 1: 16, 2: 0, 3: 16}


def test_pictures_that_have_lost_their_labels(radiograph, tmp_path):
    shades = np.zeros((64, 64), np.uint8)
    shades[4:24, 4:24] = 255
    shades[36:56, 36:56] = 100
    with pytest.raises(dp.DicomprepError, match="several shades"):
        dp.join_masks(radiograph, save_picture(tmp_path / "a.jpg", shades))


def test_a_phase_that_is_not_cached_lends_its_contours_to_no_other(tmp_path):
    contours = [rectangle(0, 0, 1, 1, 0), rectangle(4, 0, 7, 1, 0)]
    data = rtstruct([("a", contours)], images=lambda points: ["4.1.0" if points[0][0] < 0 else "4.1.9"])
    with pytest.warns(UserWarning, match="part of 'a' lies outside its images"):
        assert areas(stack_at(tmp_path, [0, 2]), tmp_path / "rs", data) == {0: 1, 1: 0}


def test_a_structure_that_is_drawn_across_echoes_is_whole_on_each(tmp_path):
    cache = stack_at(tmp_path, [0, 2] * 2, Modality="MR", EchoNumbers=lambda k: 1 + k // 2)
    data = rtstruct(squares([0, 2]), images=lambda points: ["4.1.3" if points[0][2] else "4.1.0"])
    assert areas(cache, tmp_path / "rs", data) == dict.fromkeys(range(4), 16)


def test_a_slice_under_a_contour_of_an_unknown_image_is_no_negative(tmp_path):
    data = rtstruct(squares([0, 2]), images=lambda points: ["4.1.9" if points[0][2] else "4.1.0"])
    with pytest.warns(UserWarning, match="part of 'a' lies outside its images"):
        assert areas(stack_at(tmp_path, [0, 2, 4]), tmp_path / "rs", data) == {0: 16, 2: 0}


@pytest.mark.parametrize("offset", [-2.4, -2, 1.6, 2, 2.5])
def test_a_contour_within_the_slice_that_it_refers_to_is_on_it(tmp_path, offset):
    cache = stack_at(tmp_path, [0, 5, 10, 15])
    contours = [rectangle(0, 0, k + 1, 1, 5 * k + offset) for k in (0, 1, 3)]
    data = rtstruct([("a", contours)], images=lambda points: [f"4.1.{round((points[0][2] - offset) / 5)}"])
    assert areas(cache, tmp_path / "rs", data) == {0: 1, 1: 2, 2: 0, 3: 4}


def test_contours_on_two_planes_of_one_slice_do_not_cancel_out(tmp_path):
    with pytest.raises(dp.DicomprepError, match="don't lie on the slices"):
        areas(stack_at(tmp_path, [0, 5, 10]), tmp_path / "rs", rtstruct(squares([3, 7]), images=["4.1.1"]))
