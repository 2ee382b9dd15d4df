import numpy as np
import pandas as pd
import pytest

import dicomprep as dp
from tests.builders import cached, column, dicom, write_images
from tests.common import noise, write

pytestmark = pytest.mark.filterwarnings("ignore:Not everything matched")
CLEAN = "patient_id,finding,score\n007,Ödem,1.5\n7,normal,2.25\n"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Rows: a/1.2.3 and its second frame, a/x.dcm, b/x.dcm. c/copy.dcm is a copy of a/x.dcm."""
    folder = tmp_path_factory.mktemp("labels")
    write(folder / "in/a/1.2.3", dicom(noise(0, (2, 8, 8)), PatientID="007", StudyInstanceUID="1.1"))
    for name in ("a/x.dcm", "c/copy.dcm"):
        write(folder / "in" / name, dicom(noise(1), PatientID="7", StudyInstanceUID="1.10"))
    write(folder / "in/b/x.dcm", dicom(noise(2), PatientID="8"))
    return cached(folder / "in", folder / "out")


def named(labels):
    return {row: labels.names[value] for row, value in zip(labels.rows.tolist(), labels.values, strict=True)}


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("Ö", "O\u0308").replace("normal", "ｎｏｒｍａｌ").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("Findings, exported 2020, by ward, all\n\n" + CLEAN.replace("\n7", "\n,,\n\n7")).encode(),
        CLEAN.replace("patient_id,finding", " Patient ID , FINDING").replace("007,", '="007", ').encode(),
    ],
)
def test_a_table_as_people_save_it(cache, tmp_path, data):
    path = write(tmp_path / "labels.csv", data)
    assert named(dp.join_labels(cache, path, "finding")) == {0: "Ödem", 1: "Ödem", 2: "normal"}
    scores = dp.join_labels(cache, path, "score")
    assert (scores.kind, scores.values.tolist()) == ("numbers", [[1.5], [1.5], [2.25]])


def test_frames_and_parquet_and_several_targets(cache, tmp_path):
    frame = pd.DataFrame({"study": ["1.10", "1.1"], "a": [1, 0], "b": [np.nan, 1]})
    frame.to_parquet(tmp_path / "t.parquet")
    for table in (frame, frame.set_index("study"), tmp_path / "t.parquet"):
        labels = dp.join_labels(cache, table, ["a", "b"], on="study_uid", key="study")
        assert (labels.kind, labels.names) == ("multilabel", ["a", "b"])
        assert np.array_equal(labels[[2, 0]], [[1, np.nan], [0, 1]], equal_nan=True)


@pytest.mark.parametrize(
    ("table", "on", "expected"),
    [
        ({"path": [".\\b\\x.dcm", "a/1.2.3"]}, None, {0: "10", 1: "10", 3: "9"}),
        ({"path": ["c/copy.dcm", "b/x.dcm"]}, None, {2: "9", 3: "10"}),
        ({"stem": ["1.2.3", "copy.png"]}, None, {0: "9", 1: "9", 2: "10"}),
        ({"path": ["a/1.2.3"] * 2, "frame": [1, 0]}, ("path", "frame"), {0: "10", 1: "9"}),
    ],
)
def test_ways_to_name_a_row(cache, table, on, expected):
    labels = dp.join_labels(cache, table | {"y": [9, 10]}, "y", on=on)
    assert (named(labels), labels.names) == (expected, ["9", "10"])


def test_what_did_not_match_is_reported_on_both_sides(cache):
    table = {"path": [f"{cache.sources[0]}/b/x.dcm", "gone.dcm", "a/x.dcm"], "y": ["a", "b", "N/A"]}
    with pytest.warns(UserWarning, match="3 rows without a label; 1 key without a row, such as 'gone.dcm'"):
        labels = dp.join_labels(cache, table, "y")
    assert (labels.unlabelled_rows.tolist(), labels.unmatched_keys) == ([0, 1, 2], ["gone.dcm"])
    with pytest.raises(dp.DicomprepError, match="Row 2 has no label"):
        dp.Loader(cache, labels=labels, rows=[2, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient_id,y\n7,a\n8,b\n7,b", "lines 2 and 4: conflicting labels for '7'"),
        ("path,y\na/x.dcm,a\nc/copy.dcm,b", "'a/x.dcm' and its copy 'c/copy.dcm'"),
        ("stem,y\nx,a", "'x' names different files"),
        ("patient_id,yy\n7,a", "no column 'y'. Did you mean 'yy'"),
        ("who,y\n7,a", "Pass on="),
        ("patient_id,y\n07,a", "looks like '07'"),
        ("path,y\nset/a/x.dcm,a", "Pass prefix='set/'"),
        ("patient_id,y\n7,1,5", "line 2: there are more cells"),
        ('patient_id,y\n7,"a\n8,b\n007,c', "line 2: a quote"),
        ("patient_id;y\n7;1,234", "line 2: y '1,234' could be"),
        ("patient_id,y\n7,1.5\n8,2.5\n007,high", "line 4: y 'high' is not a number"),
        ("patient_id,y\n7,Mass\n8,mass", "both 'Mass' and 'mass'"),
        ("patient_id,y\n7,mass\n8,mass.", "both 'mass' and 'mass.'"),
        ("patient_id,y\n7,\n8,NA", "no label at all under y"),
        ("", "no rows"),
    ],
)
def test_what_cannot_be_read_one_way_is_refused(cache, tmp_path, text, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.join_labels(cache, write(tmp_path / "t.csv", text.encode()), "y")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """50 patients with one to three images each; every fifth is ill."""
    folder = tmp_path_factory.mktemp("cohort")
    for patient in range(50):
        write(folder / f"in/{patient}", dicom(noise(patient, (patient % 3 + 1, 4, 4)), PatientID=str(patient)))
    cache = cached(folder / "in", folder / "out")
    patients = np.array(column(cache, "patient_id"), int)
    return cache, patients, (patients % 5 == 0).astype(int)


@pytest.mark.parametrize("seed", range(8))
def test_splits_keep_patients_apart_and_classes_even(cohort, seed):
    cache, patients, ill = cohort
    parts = dp.split(cache, (0.6, 0.2, 0.2), labels=ill, seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(len(cache)))
    assert sum(len(set(patients[part])) for part in parts) == 50
    for part, share in zip(parts, (0.6, 0.2, 0.2), strict=True):
        assert len(part) == pytest.approx(share * len(cache), abs=4)
        assert ill[part].sum() == pytest.approx(share * ill.sum(), abs=2)
    assert np.array_equal(parts[1], dp.split(cache, (0.6, 0.2, 0.2), labels=ill, seed=seed)[1])
    assert not np.array_equal(parts[1], dp.split(cache, (0.6, 0.2, 0.2), labels=ill, seed=seed + 1)[1])


def test_folds(cohort):
    cache, patients, ill = cohort
    folds = dp.kfold(cache, 5, labels=ill)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(cache)))
    for train, test in folds:
        assert len(train) + len(test) == len(cache) and ill[test].any()
        assert not set(patients[train]) & set(patients[test])


def test_splits_say_when_patient_ids_are_of_no_use(tmp_path):
    with pytest.raises(dp.DicomprepError, match="'ANON' for all rows alike"):
        dp.split(cached(write_images(tmp_path / "a", 4, PatientID="ANON"), tmp_path / "1"))
    nameless = cached(write_images(tmp_path / "b", 4, PatientID=""), tmp_path / "2")
    with pytest.raises(dp.DicomprepError, match="patient_id is missing for 4 of 4 rows.*by=.*groups="):
        dp.split(nameless, (0.5, 0.5))
    assert [len(part) for part in dp.split(nameless, (0.5, 0.5), by="path")] == [2, 2]


def test_one_id_of_two_issuers_is_two_patients(tmp_path):
    for number, issuer in enumerate("AB"):
        write_images(tmp_path / "in", 2, 2 * number, PatientID="7", IssuerOfPatientID=issuer)
    cache = cached(tmp_path / "in", tmp_path / "out")
    assert sorted(part.tolist() for part in dp.split(cache, (0.5, 0.5))) == [[0, 1], [2, 3]]
    assert next(iter(dp.Loader(cache, 2, sample=dp.Groups("patient_id")))).rows.tolist() == [[0, 1], [2, 3]]
    table = {"patient_id": ["7", "7"], "issuer": ["B", "A"], "sick": [1, 0]}
    with pytest.raises(dp.DicomprepError, match="several issuers.*'issuer'"):
        dp.join_labels(cache, table, "sick")
    assert dp.join_labels(cache, table, "sick", on=("patient_id", "issuer")).values.tolist() == [0, 0, 1, 1]


def test_classes_can_be_pinned_and_labels_know_their_cache(cache, samples):
    table = {"patient_id": ["8"], "y": ["mass"]}
    labels = dp.join_labels(cache, table, "y", names=["normal", "mass"])
    assert list(labels) == [1]
    for call, message in [
        (lambda: dp.join_labels(cache, table, "y", names=["a", "b"]), "class 'mass'"),
        (lambda: labels[np.ones(4, bool)], "row numbers"),
        (lambda: dp.Loader(samples, labels=labels), "another cache"),
    ]:
        with pytest.raises(dp.DicomprepError, match=message):
            call()


def test_groups_of_ones_own(cohort):
    cache, patients, ill = cohort
    sites = [f"site {patient % 10}" for patient in patients]
    for train, test in [
        dp.split(cache, (0.7, 0.3), groups=sites),
        *dp.kfold(cache, 3, labels={"ill": ill}, groups=sites),
    ]:
        assert len(train) + len(test) == len(cache) and not set(patients[train] % 10) & set(patients[test] % 10)
    for groups, message in [(sites[1:], "each of the cache's"), ([None, *sites[1:]], "no value for row 0")]:
        with pytest.raises(dp.DicomprepError, match=message):
            dp.split(cache, groups=groups)
