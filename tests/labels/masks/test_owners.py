"""Whose an annotation is. All stacks here share one grid, so that only UIDs and names tell them apart."""

import csv
import warnings

import numpy as np
import pytest

import dicomprep as dp
from tests.annotations import SHAPE, label_map, rectangle, rtstruct, save_picture, seg, write_stack
from tests.builders import cached, column, dicom, item
from tests.common import noise, write

ONES = np.ones((4, *SHAPE), np.uint8)
SQUARE = [rectangle(2, 4, 8, 10, 2)]


def cohort(folder, ids, **elements):
    for number, patient in enumerate(ids, 1):
        write_stack(folder / "in" / patient, number, PatientID=patient, **elements)
    return cached(folder / "in", folder / "cache", dp.Recipe(SHAPE))


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return cohort(tmp_path_factory.mktemp("one"), ["PAT001"])


@pytest.mark.parametrize(
    "name",
    [
        "mask.nii.gz",
        "liver.nrrd",
        "PAT001_followup.nii",
        "pat001/x.nii",
        "PAT001_2020-01-31.nii",
        "PAT001_L.nii",
        "PAT001/PAT001_1.nii",
    ],
)
def test_a_label_map_on_the_exact_grid_of_one_stack_joins(one, tmp_path, name):
    assert dp.join_masks(one, label_map(tmp_path / name, ONES)).take(one.rows).all()


@pytest.mark.parametrize(
    "name",
    [
        "PAT002.nii.gz",
        "PAT0010.nii",
        "PAT002/a.nii",
        "seg_pat7.nii",
        "PAT001_2.nii",
        "PAT001/PAT002.nii",
        "PAT002/ct/seg/mask.nii",
        "PAT001b.nii",
        "PAT_002.nii",
        "maskPAT002.nii",
        "1.2.3.4.5.nii",
    ],
)
def test_a_label_map_named_after_somebody_else_is_refused_until_it_is_tied(one, tmp_path, name):
    path = label_map(tmp_path / name, ONES)
    for source in (path, [path]):
        with pytest.raises(dp.DicomprepError, match="not in the cache.*ties="):
            dp.join_masks(one, source)
    masks = dp.join_masks(one, path, ties={path: one.stacks()[0]})
    assert masks.take(one.rows).all() and masks.report["evidence"].to_pylist() == ["ties"]


@pytest.mark.parametrize(
    ("name", "origin", "joins"),
    [
        ("PAT001.nii", (3, 4.5, 3), True),
        ("PAT001/mask.nii", (3, 4.5, 3), True),
        ("PAT001/followup.nii", (3, 4.5, 3), False),
        ("lung.nii", (3, 4.5, 3), False),
        ("PAT001_followup.nii", (3, 4.5, 3), False),
        ("PAT001.nii", (-20, 4.5, 3), False),
    ],
)
def test_a_grid_of_its_own_needs_an_outright_name_and_must_lie_within(one, tmp_path, name, origin, joins):
    path = label_map(tmp_path / name, np.ones((1, 3, 2), np.uint8), origin, (3, 2, 4))
    if joins:
        assert dp.join_masks(one, path).areas(one.rows).ravel().tolist() == [0, 36, 36, 0]
    else:
        with pytest.raises(dp.DicomprepError, match="grid of its own.*ties="):
            dp.join_masks(one, path)


def test_the_longest_id_in_a_name_counts(tmp_path):
    cache = cohort(tmp_path, ["P-1", "P-1-2"])
    for name in ("P-1", "P-1-2"):
        rows = dp.join_masks(cache, label_map(tmp_path / f"{name}.nii.gz", ONES)).rows
        assert {column(cache, "patient_id")[row] for row in rows} == {name}


@pytest.mark.parametrize(
    ("images", "label"),
    [
        (["imagesTr/case_{}_0000", "imagesTr/case_{}_0001"], "labelsTr/case_{}"),
        (["BraTS_{0}/BraTS_{0}_t1ce", "BraTS_{0}/BraTS_{0}_flair"], "BraTS_{0}/BraTS_{0}_seg"),
        (["volume-{}"], "segmentation-{}"),
        (["img{}"], "label{}"),
        (["p{0}/p{0}_frame01"], "p{0}/p{0}_frame01_gt"),
        (["s{}/ct"], "s{}/segmentations/liver"),
    ],
)
def test_nifti_images_are_joined_by_name(tmp_path, images, label):
    for number, case in enumerate(["001", "002", "003"], 1):
        for channel, image in enumerate(images * (case != "003")):
            label_map(tmp_path / "in" / f"{image.format(case)}.nii.gz", noise(10 * number + channel, ONES.shape))
        label_map(tmp_path / "labels" / f"{label.format(case)}.nii.gz", number * ONES)
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE), formats="nifti")
    with pytest.warns(UserWarning, match="003.* is left out"):
        masks = dp.join_masks(cache, tmp_path / "labels")
    assert masks.present(cache.rows).tolist() == [[True, False]] * 4 * len(images) + [[False, True]] * 4 * len(images)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("rs", {"series": "2.1", "PatientID": "bob"}, "another Patient ID"),
        ("rs", {"series": "2.2", "images": ["4.1.1"]}, "but to the series of"),
        ("bob/rs", {"series": "2.1"}, "named after the patient of case2"),
    ],
)
def test_evidence_that_contradicts_itself(study, tmp_path, name, data, message):
    path = write(tmp_path / name, rtstruct([("a", SQUARE)], **data))
    with pytest.raises(dp.DicomprepError, match=f"{message}.*ties="):
        dp.join_masks(study, path)
    assert dp.join_masks(study, tmp_path, ties={tmp_path: [4, 5, 6, 7]}).areas([4, 5]).tolist() == [[0], [36]]


def test_a_tie_must_name_a_mask(study, tmp_path):
    with pytest.raises(dp.DicomprepError, match="ties names .*typo"):
        dp.join_masks(study, label_map(tmp_path / "ann.nii", ONES), ties={"typo.nii": [0]})


def test_an_absent_structure_is_unknown_and_the_report_says_so(study, tmp_path):
    write(tmp_path / "m/=a.dcm", rtstruct([("GTV-1", SQUARE)]))
    write(tmp_path / "m/b.dcm", rtstruct([("GTV1", SQUARE)], frame="3.2"))
    write(tmp_path / "m/notes.txt", b"hello")
    with pytest.warns(
        UserWarning, match=r"b.dcm is left out: it has nothing for \['GTV-1'\], only \['GTV1'\].*absent="
    ):
        masks = dp.join_masks(study, tmp_path / "m", ["GTV-1"], report=tmp_path / "report.csv")
    assert masks.rows.tolist() == [0, 1, 2, 3]
    lines = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert [(line["placed"], line["evidence"], line["rows"], line["structures"]) for line in lines] == [
        ("True", "frame of reference", "0 1 2 3", "GTV-1"),
        ("False", "frame of reference", "", "GTV1"),
        ("False", "", "", ""),
    ]
    assert masks.report["series_uid"].to_pylist() == ["2.1", None, None]
    assert dp.join_masks(study, tmp_path / "m", ["GTV-1"], absent="empty").areas([1, 5]).tolist() == [[36], [0]]


def test_open_contours_make_no_negative(study, tmp_path):
    write(tmp_path / "a.dcm", rtstruct([("GTV", SQUARE)]))
    write(tmp_path / "b.dcm", rtstruct([("GTV", SQUARE)], frame="3.2", kind="OPEN_PLANAR"))
    with pytest.warns(UserWarning, match="b.dcm is left out: 'GTV' has only open contours"):
        assert dp.join_masks(study, tmp_path).rows.tolist() == [0, 1, 2, 3]


def test_raters_are_merged_only_as_the_user_says(study, tmp_path):
    for width in (1, 2, 4):
        write(tmp_path / f"rater{width}.dcm", rtstruct([("GTV", [rectangle(0, 0, width, 1, 0)])]))
    with pytest.raises(dp.DicomprepError, match="rater1.dcm and .*rater2.dcm both draw 'GTV'.*merge="):
        dp.join_masks(study, tmp_path)
    merged = {
        merge: dp.join_masks(study, tmp_path, merge=merge).areas(0).item() for merge in ("any", "majority", "all")
    }
    assert merged == {"any": 4, "majority": 2, "all": 1}
    copy = write(tmp_path / "copy.dcm", (tmp_path / "rater2.dcm").read_bytes())
    assert dp.join_masks(study, [tmp_path / "rater2.dcm", copy]).areas(0).item() == 2


def test_files_of_one_structure_each_are_named_after_it(study, tmp_path):
    for name, voxels in {"ann/liver": ONES, "ann/spleen": 0 * ONES, "bob/liver": 0 * ONES}.items():
        label_map(tmp_path / "real" / f"{name}.nii.gz", voxels)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/all").symlink_to(tmp_path / "real")
    (tmp_path / "real/loop").symlink_to(tmp_path / "real")
    with pytest.warns(UserWarning, match=r"bob/liver.nii.gz is left out: it has nothing for \['spleen'\]"):
        masks = dp.join_masks(study, tmp_path / "linked")
    assert (masks.names, masks.present(masks.rows).tolist()) == (["liver", "spleen"], [[True, False]] * 4)
    assert dp.join_masks(study, tmp_path / "real", "liver").present([0, 4]).tolist() == [[True], [False]]


ID_FAMILIES = [
    ["P-1", "P-1-2", "P-12", "P-2", "P-2-1"],
    ["PAT1", "PAT10", "PAT1_2", "PAT1-B", "PAT100"],
    ["1", "12", "123", "21", "2"],
    ["ann", "anna", "joanna", "bob", "bobby"],
]


def annotate(format, folder, patient, number, slices):
    """Patient `number` marks as many pixels of each slice's first column. Returns lines for a table."""
    mask = np.zeros((slices, *SHAPE), np.uint8)
    mask[:, :number, 0] = 1
    places = [(0, 0, 2 * k) for k in range(slices)]
    if format == "rtstruct":  # every patient has one frame of reference, as after a careless anonymiser
        contours = [rectangle(0, 0, 1, number, z) for _, _, z in places]
        write(folder / f"{number}.dcm", rtstruct([("one", contours)], frame="3.0", PatientID=patient))
    elif format == "seg":
        series = [item(SeriesInstanceUID=f"2.{number}")]
        write(
            folder / f"{number}.dcm", seg(mask, places, frame="3.0", PatientID=patient, ReferencedSeriesSequence=series)
        )
    elif format == "png":
        for k in range(slices):
            save_picture(folder / patient / f"{k}.png", mask[k])
    elif format != "table":
        label_map(folder / format.format(patient), mask)
    return [(f"{patient}/{k}.png", f"1 {number}") for k in range(slices)]


@pytest.mark.parametrize("seed", range(12))
def test_no_annotation_lands_on_another_patient(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(ID_FAMILIES[seed % 4]).tolist()
    slices = rng.integers(2, 5, len(ids)).tolist()
    in_cache = ids[: rng.integers(1, 4)]
    for number, patient in enumerate(in_cache, 1):
        depths = range(0, 2 * slices[number - 1], 2)
        write_stack(tmp_path / "in" / patient, number, depths, PatientID=patient, FrameOfReferenceUID="3.0")
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE))
    own_numbers = [ids.index(patient) + 1 for patient in column(cache, "patient_id")]
    for place, format in enumerate(["rtstruct", "seg", "png", "{}.nii.gz", "{}/mask.nrrd", "{}_seg.mha", "table"]):
        folder = tmp_path / f"masks/{'abcdefg'[place]}"
        lines = [
            line for n, patient in enumerate(ids, 1) for line in annotate(format, folder, patient, n, slices[n - 1])
        ]
        options = {}
        if format == "table":
            folder = {"id": [key for key, _ in lines], "rle": [runs for _, runs in lines]}
            options = {"format": "kaggle", "on": "path"}
        with warnings.catch_warnings(action="ignore"):
            masks = dp.join_masks(cache, folder, **options)
        assert masks.areas(cache.rows)[:, 0].tolist() == own_numbers, format


def test_a_table_of_stems_heeds_their_folders(one):
    table = {"id": ["PAT002/1.png", "PAT001/2.png"], "rle": ["1 1", "1 1"]}
    with pytest.warns(UserWarning, match="1 key without a row, such as 'PAT002/1.png'"):
        assert dp.join_masks(one, table, format="kaggle", on="stem").rows.tolist() == [2]


def test_a_picture_is_not_the_only_candidates(tmp_path):
    write_stack(tmp_path / "in/ann", 1, PatientID="ann")
    write_stack(tmp_path / "in/bob", 2, (0, 2), PatientID="bob")
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE))
    for name in ("bob/3.png", "carl/3.png", "masks/3.png"):
        with pytest.raises(dp.DicomprepError, match="matches no image|its folder names none"):
            dp.join_masks(cache, save_picture(tmp_path / name, ONES[0]))


@pytest.mark.parametrize("name", ["17/lesion_2.nii", "17_lesion_2.nii", "case17_rater_2.nii", "patient17/lesion_2.nii"])
def test_a_lesions_number_is_not_a_patients(tmp_path, name):
    with pytest.raises(dp.DicomprepError, match="not in the cache"):
        dp.join_masks(cohort(tmp_path, ["2"]), label_map(tmp_path / "m" / name, ONES))


def test_an_unnamed_grid_must_have_the_stacks_slices(one, tmp_path):
    with pytest.raises(dp.DicomprepError, match="grid of its own"):
        dp.join_masks(one, label_map(tmp_path / "mask.nii", np.ones((9, *SHAPE), np.uint8)))


def test_masks_that_were_ingested_with_their_images(tmp_path):
    for number in (1, 2):
        label_map(tmp_path / f"in/case_{number}/imaging.nii.gz", noise(number, ONES.shape))
        label_map(tmp_path / f"in/case_{number}/segmentation.nii.gz", number * ONES)
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(SHAPE), formats="nifti")
    masks = dp.join_masks(cache, tmp_path / "in")
    assert (masks.rows[::4].tolist(), masks.present([0, 8]).tolist()) == ([0, 8], [[True, False], [False, True]])


@pytest.mark.parametrize(
    ("files", "options", "names"),
    [
        ({"ann_final": 1, "bob_corrected": 255}, {}, ["255"]),
        ({"train/ann": 1, "test/bob": 255}, {"classes": "1"}, ["1"]),
        ({"liver/ann": 1, "spleen/ann": 1, "liver/bob": 1, "Spleen/bob": 1}, {}, ["Spleen", "liver"]),
        ({"liver/ann": 1, "liver/bob": 1}, {"classes": "liver"}, ["liver"]),
        ({"ann/rater1": 1, "ann/rater2": 1, "bob/rater1": 1}, {"merge": "all"}, ["1"]),
    ],
)
def test_which_words_of_a_path_are_classes(study, tmp_path, files, options, names):
    for name, value in files.items():
        label_map(tmp_path / f"{name}.nii", value * ONES)
    masks = dp.join_masks(study, tmp_path, **options)
    assert masks.names == names and masks.take(range(8)).all()


def test_an_empty_label_map_is_a_negative_and_case_makes_no_class(study, tmp_path):
    assert dp.join_masks(study, label_map(tmp_path / "ann.nii", 0 * ONES), ["1"]).areas([0]).tolist() == [[0]]
    files = [
        write(tmp_path / f"{n}.dcm", rtstruct([(name, SQUARE)], frame=f"3.{n}")) for n, name in ((1, "GTV"), (2, "gtv"))
    ]
    masks = dp.join_masks(study, files)
    assert (masks.names, masks.areas([1, 5]).tolist()) == (["GTV"], [[36], [36]])


def test_a_lost_label_map_leaves_the_values_that_it_may_have_had_unknown(tmp_path):
    """Each patient has the values 1 and 2 in a file each. PAT002's file of the value 2 is cut short."""
    cache = cohort(tmp_path, ["PAT001", "PAT002"])
    for patient in ("PAT001", "PAT002"):
        for value in (1, 2):
            path = label_map(tmp_path / f"masks/{patient}/part{value}.nii", value * ONES)
    path.write_bytes(path.read_bytes()[:400])
    with pytest.warns(UserWarning, match="left out"):
        masks = dp.join_masks(cache, tmp_path / "masks", ["1", "2"])
    assert masks.rows.tolist() == [0, 1, 2, 3] and masks.take(masks.rows).all()


def test_a_picture_names_its_frame(tmp_path):
    cache = cached(write(tmp_path / "in/clip.dcm", dicom(noise(0, (3, *SHAPE)))), tmp_path / "cache", dp.Recipe(SHAPE))
    assert dp.join_masks(cache, save_picture(tmp_path / "clip.frame1.png", ONES[0])).rows.tolist() == [1]
