import json

import numpy as np
import pytest

import dicomprep as dp
from tests.annotations import SHAPE, SLICES, label_map, rectangle, rtstruct, save_picture, seg
from tests.common import python, write

pytestmark = pytest.mark.filterwarnings("error", "ignore:Implicitly cleaning up:ResourceWarning")
ANN = list(range(SLICES))


def painted(*boxes):
    """(slices, H, W) with some boxes, each (x0, y0, x1, y1, slice), combined by exclusive or."""
    mask = np.zeros((SLICES, *SHAPE), bool)
    for x0, y0, x1, y1, k in boxes:
        mask[k, y0:y1, x0:x1] ^= True
    return mask


BLOCK = painted((2, 4, 8, 10, 1), (2, 4, 8, 10, 2))
SQUARE = [("GTV", [rectangle(2, 4, 8, 10, z) for z in (2, 4)])]


def join(study, tmp_path, data, *arguments, **options):
    return dp.join_masks(study, write(tmp_path / "mask", data), *arguments, **options)


@pytest.mark.parametrize("references", [{}, {"series": "2.1"}, {"images": ["4.1.1"]}, {"series": "7.7"}])
def test_contours_with_holes_keyholes_and_islands(study, tmp_path, references):
    outer, inner = rectangle(1, 1, 9, 9, 4), rectangle(3, 3, 6, 6, 4)
    keyhole = [*outer, outer[0], *inner[::-1][-1:], *inner[::-1]]
    contours = [rectangle(1, 1, 9, 9, 2.03), rectangle(3, 3, 6, 6, 2.03), rectangle(12, 0, 20, 2, 2.03), keyhole]
    masks = join(study, tmp_path, rtstruct([("<b>=Körper", contours)], **references))
    expected = painted((1, 1, 9, 9, 1), (3, 3, 6, 6, 1), (12, 0, 16, 2, 1), (1, 1, 9, 9, 2), (3, 3, 6, 6, 2))
    assert (masks.names, masks.rows.tolist()) == (["<b>=Körper"], ANN)
    assert np.array_equal(masks.take(ANN)[:, 0], expected)


def test_a_pixel_is_inside_when_its_centre_is(study, tmp_path):
    turns = np.linspace(0, 2 * np.pi, 720, endpoint=False)
    circle = np.column_stack([7.3 + 4.6 * np.cos(turns), 5.2 + 4.6 * np.sin(turns), 0 * turns])
    y, x = np.indices(SHAPE)
    assert np.array_equal(
        join(study, tmp_path, rtstruct([("a", [circle])])).take(0)[0], np.hypot(x - 7.3, y - 5.2) < 4.6
    )


def test_classes_choose_order_and_merge_and_equal_names_unite(study, tmp_path):
    parts = {"GTV-1": (0, 0, 4, 4), "gtv_primary": (2, 2, 6, 6), "Cord": (8, 8, 9, 9), "Body": (0, 0, 16, 12)}
    data = rtstruct(
        [*((name, [rectangle(*box, 0)]) for name, box in parts.items()), ("Cord", [rectangle(8, 8, 10, 9, 0)])]
    )
    assert join(study, tmp_path, data).names == list(parts)
    masks = join(study, tmp_path, data, {"cord": "cord", "tumour": ["GTV-1", "GTV_primary"]})
    assert (masks.names, masks.areas(0).tolist()) == (["cord", "tumour"], [2, 28])
    with pytest.raises(dp.DicomprepError, match=r"nothing for the classes \['GTV1'\]. Did you mean 'GTV-1'"):
        join(study, tmp_path, data, ["Body", "GTV1"])
    assert join(study, tmp_path, data, ["Body", "liver"], absent="empty").areas(0).tolist() == [192, 0]
    with pytest.raises(dp.DicomprepError, match="nothing for the classes"):
        join(study, tmp_path, data, ["liver"])


def test_open_contours_points_and_contours_past_the_images_are_left_out(study, tmp_path):
    data = rtstruct([("GTV", [*SQUARE[0][1], [(3, 3, 0)], rectangle(0, 0, 4, 4, 8)])])
    with (
        pytest.warns(UserWarning, match="1 open contour or points"),
        pytest.warns(UserWarning, match="part of 'GTV' lies outside"),
    ):
        assert np.array_equal(join(study, tmp_path, data).take(ANN)[:, 0], BLOCK)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (rtstruct(SQUARE, frame="3.9"), "matches no series"),
        (rtstruct(SQUARE, frame="3.2", series="2.1"), "another frame of reference"),
        (rtstruct([("a", [rectangle(2, 4, 8, 10, 40)])]), "lies outside its images"),
        (rtstruct([("a", [rectangle(52, 4, 58, 10, 2)])]), "lies outside its images"),
        (rtstruct([("a", [rectangle(2, 4, 8, 10, 3)])]), "don't lie on the slices"),
        (rtstruct(SQUARE)[:-30], "truncated"),
        (seg(BLOCK, [(0, 0, 40 + 2 * k) for k in ANN]), "lies outside its images"),
        (seg(BLOCK, [(0, 0, 2 * k) for k in ANN], frame="3.9"), "another frame of reference"),
        (b"some notes", "no RTSTRUCT"),
    ],
    ids=range(9),
)
def test_a_file_that_does_not_fit_is_named_with_the_cause(study, tmp_path, data, message):
    with pytest.raises(dp.DicomprepError, match=f"Can't place the mask .*mask: .*{message}"):
        join(study, tmp_path, data)


SEGS = {
    "frames left out": lambda: seg(BLOCK[1:3], [(0, 0, 2), (0, 0, 4)]),
    "fractions": lambda: seg(np.where(BLOCK, 50, 49), [(0, 0, 2 * k) for k in ANN], top=100),
    "a label map": lambda: seg(BLOCK[2:0:-1], [(0, 0, 4), (0, 0, 2)], "LABELMAP"),
    "cropped and coarser": lambda: seg(np.ones((1, 3, 2)), [(3, 4.5, 3)], spacing=(2, 3), between=4),
    "finer": lambda: seg(
        np.ones((8, 12, 12)), [(1.75, 3.75, 1.25 + k / 2) for k in range(8)], spacing=(0.5, 0.5), between=0.5
    ),
    "sagittal": lambda: seg(
        np.ones((6, 2, 6)), [(x, 4, 4) for x in range(2, 8)], spacing=(2, 1), between=1, cosines=[0, 1, 0, 0, 0, -1]
    ),
}


@pytest.mark.parametrize("kind", SEGS)
def test_segs(study, tmp_path, kind):
    masks = join(study, tmp_path, SEGS[kind]())
    assert (masks.names, masks.rows.tolist()) == (["one", "two"], ANN)
    assert np.array_equal(masks.take(ANN), np.stack([BLOCK, BLOCK & False], axis=1))


@pytest.mark.parametrize(("name", "axes"), [("ann.nii.gz", None), ("2.1/seg.nrrd", "RSA"), ("case1_mask.nii", "IPL")])
def test_label_maps_in_any_orientation_find_their_series_by_name(study, tmp_path, name, axes):
    labels = (10 * BLOCK + 2 * painted((0, 0, 1, 1, 0))).astype(np.uint8)
    masks = dp.join_masks(study, label_map(tmp_path / name, labels, axes=axes))
    assert (masks.names, masks.rows.tolist()) == (["2", "10"], ANN)
    assert np.array_equal(masks.take(ANN), np.stack([labels == 2, labels == 10], axis=1))


def test_a_label_map_on_a_grid_of_its_own_is_never_placed_by_guesswork(study, tmp_path):
    path = label_map(tmp_path / "x.nii", np.ones((1, 3, 2), np.float32), (3, 4.5, 3), (3, 2, 4))
    with pytest.raises(dp.DicomprepError, match="matches no image.*ties="):
        dp.join_masks(study, path)
    assert np.array_equal(dp.join_masks(study, path, rows=[4, 5, 6, 7]).take([4, 5, 6, 7])[:, 0], BLOCK)
    for voxels, origin, message in [
        (np.ones((2, 2, 2)), (0, 0, 90), "outside"),
        (np.full((2, 2, 2), 0.3), (0, 0, 0), "no label map"),
    ]:
        with pytest.raises(dp.DicomprepError, match=message):
            dp.join_masks(study, label_map(tmp_path / "ann.nii", voxels, origin))
    with pytest.warns(UserWarning, match="part of '1' lies outside"):
        dp.join_masks(study, label_map(tmp_path / "ann.nii", np.ones((9, 2, 2))))


def test_a_folder_of_all_kinds(study, tmp_path):
    write(tmp_path / "rs.dcm", rtstruct(SQUARE))
    write(tmp_path / "stranger.dcm", rtstruct(SQUARE, frame="3.9"))
    write(tmp_path / "notes.txt", b"hello")
    label_map(tmp_path / "bob/liver.nii.gz", BLOCK[::-1, ::-1].astype("u1"))
    save_picture(tmp_path / "xray_mask.png", 255 * BLOCK[1].astype("u1"))
    with pytest.warns(UserWarning, match="stranger.dcm is left out: it matches no series"):
        masks = dp.join_masks(study, tmp_path, {"all": ["GTV", "liver", 255]})
    assert np.array_equal(masks.take(study.rows)[:, 0], np.concatenate([BLOCK, BLOCK[:, ::-1], BLOCK[1:2]]))


@pytest.mark.parametrize(
    ("name", "array", "row", "title"),
    [
        ("5.1.png", BLOCK[1], 8, "1"),
        ("case2/1.tif", 300 * BLOCK[1].astype("u2"), 5, "300"),
        ("xray.png", BLOCK[1, ..., None] * np.uint8([255, 0, 16]), 8, "#ff0010"),
        ("xray.jpg", 255 * BLOCK[1].astype("u1"), 8, "255"),
    ],
)
def test_pictures(study, tmp_path, name, array, row, title):
    masks = dp.join_masks(study, save_picture(tmp_path / name, array))
    assert (masks.names, masks.rows.tolist()) == ([title], [row]) and np.array_equal(masks.take(row)[0], BLOCK[1])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("xray", (6, 8), "wrong size: 6 x 8"), ("1", SHAPE, "several images"), ("y", SHAPE, "no image")],
)
def test_pictures_that_do_not_fit(study, tmp_path, name, shape, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.join_masks(study, save_picture(tmp_path / f"{name}.png", np.ones(shape, bool)))


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("\ufeffImageId, EncodedPixels\n5.1, 3 2 4 1\n5.1, 191 1\n4.1.0, -1", None),
        ("5.1,3 2 4 1 181 1\n4.1.0,-1", None),
        ("id,rle\nxray.png,4 2 10 1 192 1\n", None),
        ("id,rle\n5.1,4 2 10 1\n5.1,192 1\n4.1.0,", None),
        ("id;segmentation\n5.1;3 2\n5.1;9 1\n5.1;191 1", "siim"),
    ],
)
def test_run_lengths(study, tmp_path, text, format):
    """Pixels 3, 4, 9 and 191, counted column by column."""
    masks = dp.join_masks(study, write(tmp_path / "t.csv", text.encode()), format=format)
    assert np.argwhere(masks.take(8)[0]).tolist() == [[3, 0], [4, 0], [9, 0], [11, 15]]
    assert masks.rows.tolist() == ([0, 8] if "4.1.0" in text else [8])


@pytest.mark.parametrize(
    ("runs", "message"), [("4 2", "read both ways"), ("190 9", "line 1.*wrong size"), ("4 2 7", "line 1.*not pairs")]
)
def test_run_lengths_that_cannot_be_read_one_way(study, runs, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.join_masks(study, {"id": ["5.1"], "rle": [runs]})


def test_run_lengths_with_classes(study):
    table = {"id": ["xray"] * 2, "class": ["b", "a"], "segmentation": ["1 5", ""]}
    masks = dp.join_masks(study, table, ["a", "b"], format="kaggle")
    assert masks.areas(8).tolist() == [0, 5]


def test_saving_and_empty_rows_and_other_caches(study, hu, tmp_path):
    join(study, tmp_path, rtstruct(SQUARE)).save(path := tmp_path / "masks.npz")
    masks = dp.Masks.load(path, study)
    assert np.array_equal(masks.take(ANN)[:, 0], BLOCK) and not masks.take(0).any()
    assert [own.tolist() for own in masks.boxes().take([0, 1])] == [[], [[2, 4, 8, 10]]]
    for call, message in [
        (lambda: masks.take([4]), "never annotated"),
        (lambda: dp.Masks.load(path, hu), "another cache"),
        (lambda: dp.Loader(hu, labels=masks), "another cache"),
    ]:
        with pytest.raises(dp.DicomprepError, match=message):
            call()
    script = f"import sys, dicomprep as dp; dp.Masks.load({str(path)!r}).take([1]); dp.join_masks; print(*sys.modules)"
    assert not {"pydicom", "imagecodecs", "SimpleITK", "torch"} & set(python("-c", script).stdout.split())
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"about": json.dumps(json.loads(arrays["about"].item()) | {"version": 4})})
    with pytest.raises(dp.DicomprepError, match="format version 4"):
        dp.Masks.load(path)


def test_islands_get_a_box_each(study):
    labels = painted((0, 0, 2, 2, 0), (2, 2, 3, 3, 0), (8, 1, 9, 5, 0))[:1]
    masks = dp.join_masks(study, labels, ["a"], rows=[8])
    assert sorted(masks.boxes().take([8])[0].tolist()) == [[0, 0, 3, 3], [8, 1, 9, 5]]
    assert masks.boxes(islands=False).take([8])[0].tolist() == [[0, 0, 9, 5]]


@pytest.mark.parametrize("kind", ["nii", "png"])
def test_another_patients_mask_never_lands_on_this_one(study, tmp_path, kind):
    """Ann and Bob lie in the same place, and the patient of case3 is not in the cache."""
    for number, mask in enumerate([BLOCK, ~BLOCK, ~BLOCK], 1):
        (folder := tmp_path / f"case{number}").mkdir()
        if kind == "nii":
            label_map(folder / "mask.nii", mask.astype(np.uint8))
        for k in range(SLICES * (kind == "png")):
            save_picture(folder / f"{k}.png", mask[k])
    with pytest.warns(UserWarning, match="case3.* is left out") as caught:
        masks = dp.join_masks(study, tmp_path, rows=ANN)
    assert np.array_equal(masks.take(ANN)[:, 0], BLOCK)
    assert not any("case2" in str(warning.message) for warning in caught)
    with pytest.raises(dp.DicomprepError, match="is of case2/.*not among rows="):
        dp.join_masks(study, min((tmp_path / "case2").iterdir()), rows=ANN)


def test_an_array_of_0_and_255_is_one_mask(study):
    assert np.array_equal(dp.join_masks(study, BLOCK * np.uint8(255), rows=ANN).take(ANN), BLOCK[:, None])


def test_patches_of_a_partly_annotated_stack_are_refused_at_once(study):
    masks = dp.join_masks(study, BLOCK[:2], rows=[0, 1])
    with pytest.raises(dp.DicomprepError, match="Row 2 .* annotated throughout"):
        dp.Loader(study, labels=masks, sample=dp.Patches(4))
