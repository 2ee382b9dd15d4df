import sys

import pytest

import dicomprep as dp
from dicomprep.pipeline.selection import Selection
from tests.builders import cached, column, dicom, item, write_images
from tests.common import noise, write


@pytest.mark.parametrize(
    ("test", "kept", "dropped"),
    [
        ("PatientAge>=18", ["045Y", "018Y", "216M", "45", "45Y"], ["017Y", "018M", "030D", "", "old"]),
        ("PatientAge<=17", ["210M", "002W"], ["018Y"]),
        ("PatientAge<6M", ["005M", "020W", "000Y"], ["006M", "001Y"]),
        ("PatientAge=18-65,90", ["018Y", "065Y", "090Y"], ["066Y", "020M"]),
        ("StudyDate=20210101-20231231", ["20210101", "2023.12.31"], ["20201231", "20240101", "", "***"]),
        ("StudyDate=2021-01-01..2021-06-30", ["20210630"], ["20210701"]),
        ("StudyDate=2021-01-01-2021-06-30", ["20210630"], ["20210701"]),
        ("StudyDate=2021-2022", ["20210101", "20221231"], ["20230101"]),
        ("StudyDate=20210101-", ["20300101"], ["20201231"]),
        ("StudyDate=-2020", ["20201231"], ["20210101"]),
        ("StudyDate>2021-03-10", ["20210311"], ["20210310"]),
        ("StudyDate=2021-03-10", ["20210310"], ["20210311"]),
        ("StudyDate!=2021-03", ["20210401", ""], ["20210310"]),
        ("StudyDate=2021*", ["20210310"], ["20220310"]),
        ("StudyTime<12:00", ["0930", "115959.9", "09"], ["120000", "1300"]),
        ("StudyTime=2200-6:00", ["2300", "053000"], ["1200"]),
        ("AcquisitionDateTime>=2021-03-10T08:00", ["20210310080000.5+0100", "20210311"], ["202103100759"]),
        ("SliceThickness<=2.5", ["2.50", "1"], ["10", ""]),
        ("SliceThickness=1-3", ["1", "2.5"], ["3.5", ""]),
        ("PatientID=007", ["007"], ["7"]),
    ],
)
def test_values_compare_as_what_they_are(test, kept, dropped):
    (condition,) = Selection.parse(where=test).conditions
    assert [value for value in kept + dropped if condition.holds(value)] == kept


@pytest.mark.parametrize(
    "test",
    [
        "StudyDate>=31/12/2021",
        "StudyDate=31122021",
        "PatientAge>adult",
        "Rows>many",
        "PixelData=1",
        "ContentSequence=x",
    ],
)
def test_a_test_that_cannot_be_read_is_refused(test):
    with pytest.raises(dp.DicomprepError, match=test[:4]):
        Selection.parse(where=test)


def test_a_filtered_file_leaves_no_value_behind(tmp_path):
    write_images(tmp_path / "in", 1, PatientID="MRN123")
    (record,) = cached(tmp_path / "in", tmp_path / "out", where="PatientID!=MRN123").skipped.to_pylist()
    assert (record["reason"], record["detail"]) == ("filtered", "it fails the test on PatientID")


def test_a_code_sequence_gives_its_meaning(tmp_path):
    codes = [item(CodeValue="399162004", CodingSchemeDesignator="SCT", CodeMeaning="cranio-caudal")]
    path = write(tmp_path / "a", dicom(noise(0), "implicit", ViewCodeSequence=codes))
    cache = cached(path, tmp_path / "out", tags="ViewCodeSequence", where="ViewCodeSequence=cranio*")
    assert column(cache, "ViewCodeSequence") == ["cranio-caudal"]


def test_ingest_without_a_console(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert dp.ingest(write_images(tmp_path / "in", 2), tmp_path / "out", workers=1, progress=True).rows == 2
