"""Samples of several images: by several columns, in slots, in spatial order, and with a label for each image."""

import numpy as np
import pytest
import torch

import dicomprep as dp
from tests.builders import cached, ct_slice, dicom
from tests.common import write

SLOTS = {"laterality": ["L", "R"], "view_position": ["CC", "MLO"]}
#: Study, side, view and time of each row. The second study repeats R-CC, and has a view without a slot.
MAMMOGRAMS = [
    (1, "R", "MLO", "0900"),
    (1, "L", "CC", "0901"),
    (1, "R", "cc", "0902"),
    (1, "L", "MLO", "0903"),
    (2, "R", "CC", "1010"),
    (2, "R", "CC", "1005"),
    (2, "L", "ML", "1001"),
]


@pytest.fixture(scope="module")
def breasts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breasts")
    for row, (study, side, view, time) in enumerate(MAMMOGRAMS):
        own = {"StudyInstanceUID": f"1.{study}", "ImageLaterality": side, "ViewPosition": view, "AcquisitionTime": time}
        write(folder / "in" / str(row), dicom(np.full((4, 4), row + 1, "u1"), PatientID="7", InstanceNumber=row, **own))
    return cached(folder / "in", folder / "cache", dp.Recipe(4, window="full"))


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """Two series of one study, whose files are in no order. A slice's grey is 10 times its series, plus its z."""
    folder = tmp_path_factory.mktemp("shuffled")
    for name, grey in enumerate([12, 21, 10, 20, 11]):
        own = {"SeriesInstanceUID": f"2.{grey // 10}", "StudyInstanceUID": "1.1", "PatientID": "7"}
        write(folder / "in" / str(name), ct_slice(np.full((4, 4), grey, "u1"), grey % 10, **own))
    return cached(folder / "in", folder / "cache", dp.Recipe(4, window="full"))


def first(cache, sample, **options):
    return next(iter(dp.Loader(cache, sample=sample, **options)))


def test_several_columns(breasts):
    rows = first(breasts, dp.Groups(("study_uid", "laterality"))).rows
    assert rows.tolist() == [[0, 2], [1, 3], [4, 5], [6, -1]]


def test_each_view_has_its_slot_and_the_last_one_acquired_counts(breasts):
    with pytest.warns(UserWarning, match="Left out 1 image without a slot, such as row 6"):
        batch = first(breasts, dp.Groups("study_uid", slots=SLOTS))
    assert batch.rows.tolist() == [[1, 3, 2, 0], [-1, -1, 4, -1]]
    assert torch.equal(batch.images[..., 0, 0], (batch.rows + 1).byte())
    shared = dp.Groups(slots={"view_position": [["ML", "MLO"], "CC"]})
    assert first(breasts, shared).rows.tolist() == [[3, 2], [6, 4]]


#: The Study Date, Series Date, Acquisition Date and time of a view, and of its repeat in another series.
REPEATS = {
    "past midnight": [("20231231", "20231231", "20231231", "2358"), ("20231231", "20240101", "20240101", "0003")],
    "without series dates": [("20231231", "", "20231231", "2358"), ("20231231", "", "20240101", "0003")],
    "without acquisition dates": [("20231231", "20231231", "", "2358"), ("20231231", "20240101", "", "0003")],
    "in an older study": [("20240102", "20240102", "", "1000"), ("20240101", "20240103", "", "0900")],
    "in an older series": [("20240102", "20240102", "", "1000"), ("20240101", "20240101", "20240103", "0900")],
}


@pytest.mark.parametrize("case", REPEATS)
def test_a_repeat_on_a_later_day_counts_also_in_a_copy_with_a_key(tmp_path, case):
    for row, when in enumerate(REPEATS[case]):
        own = dict(zip(("StudyDate", "SeriesDate", "AcquisitionDate", "AcquisitionTime"), when, strict=True))
        own |= {"PatientID": "7", "ViewPosition": "PA", "InstanceNumber": 2 - row, "Modality": "DX"}
        write(tmp_path / "in" / str(row), dicom(np.full((4, 4), row + 1, "u1"), **own))
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(4, window="full"))
    key = write(tmp_path / "sample.key", b"ab" * 32)
    key.chmod(0o600)
    dp.copy_cache(cache, tmp_path / "copy", key=key, allow=["secondary-capture"])
    for each in (cache, dp.Cache(tmp_path / "copy")):
        batch = first(each, dp.Groups("patient_id", slots={"view_position": ["PA"]}))
        assert batch.images[..., 0, 0].tolist() == [[2]]


def test_the_day_of_a_series_tells_nothing_of_a_shifted_study_date(tmp_path):
    for row, day in enumerate(["20240228", "20240301", "20240601", "20230601"]):
        write(tmp_path / "in" / str(row), dicom(np.full((4, 4), row, "u1"), StudyDate="20240228", SeriesDate=day))
    cache = cached(tmp_path / "in", tmp_path / "cache", dp.Recipe(4, window="full"))
    assert cache.columns("series_day")[0].to_pylist() == [0, 2, None, None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slots": {"view_position": "CC"}}, "slots must look like"),
        ({"slots": {"view_position": ["CC", ["MLO", "cc"]]}}, "has two slots"),
        ({"slots": SLOTS, "order": ["laterality"]}, "take no order"),
        ({"slots": {"view_position": ["PA"]}}, "No image fits a slot"),
        ({"slots": {"view": ["CC"]}}, "only these columns"),
        ({"order": ["flags"]}, "holds lists"),
        ({"by": ()}, "by must name"),
    ],
)
def test_wrong_settings_are_refused(breasts, settings, message):
    with pytest.raises(dp.DicomprepError, match=message):
        first(breasts, dp.Groups(**settings))


@pytest.mark.parametrize("order", [(), ("position",), ("series_uid", "position")])
def test_a_series_comes_in_spatial_order(shuffled, order):
    assert first(shuffled, dp.Groups("series_uid", order)).images[..., 0, 0].tolist() == [[10, 11, 12], [20, 21, 0]]
    assert first(shuffled, dp.Groups("study_uid", order)).images[..., 0, 0].tolist() == [[10, 11, 12, 20, 21]]


def test_a_stack_can_come_whole_with_its_masks_and_boxes(shuffled):
    masks = dp.join_masks(shuffled, shuffled[:][:, None] % 10 == 1, ["second"])
    batch = first(
        shuffled, dp.Slices(None), transform=dp.BatchTransform(0, 1 / 255), labels={"m": masks, "b": masks.boxes()}
    )
    assert batch.rows.tolist() == [[2, 4, 0], [3, 1, -1]]
    assert batch.images[:, 0, :, 0, 0].round().tolist() == [[10, 11, 12], [20, 21, 0]]
    assert batch.labels["m"][:, 0, :, 0, 0].tolist() == [[False, True, False]] * 2
    assert [target["image"].tolist() for target in batch.labels["b"]] == [[1], [1]]


def test_labels_for_each_image(breasts):
    table = {"row": range(7), "kind": list("abbaabb"), "size": np.arange(7) + 0.5, "study": [0] * 4 + [1] * 3}
    kind, size, study = (dp.join_labels(breasts, table, name, on="row") for name in ("kind", "size", "study"))
    labels = first(
        breasts, dp.Groups(), labels={"kind": kind.per_image(), "size": size.per_image(), "study": study}
    ).labels
    assert labels["kind"].tolist() == [[0, 1, 1, 0], [0, 1, 1, -100]] and labels["study"].tolist() == [0, 1]
    assert labels["size"][1, :, 0].tolist() == pytest.approx([4.5, 5.5, 6.5, np.nan], nan_ok=True)
    with pytest.raises(dp.DicomprepError, match="labels differ.*per_image"):
        first(breasts, dp.Groups(), labels=kind)
